"""`scripts/bench copy`: the speed of an answer that quotes in JSON a file shown with line numbers."""

import json
import tempfile
import textwrap
from pathlib import Path

from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine
from draftline.settings.resolve import resolve
from lab.fresh import PAIR_OPTIONS

_FILE = textwrap.dedent("""\
    def load_prices(path):
        prices = {}
        with open(path, encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                name, _, price = line.partition(",")
                if not price:
                    raise ValueError(f"line {number} has no price")
                prices[name.strip()] = float(price)
        print("Loaded", len(prices), "prices")
        return prices

    def total(prices, basket):
        missing = [name for name in basket if name not in prices]
        if missing:
            raise KeyError("unknown items: " + ", ".join(missing))
        return sum(prices[name] * count for name, count in basket.items())
    """)
_SCHEMA = {"type": "object", "properties": {"content": {"type": "string"}}, "required": ["content"]}


@with_options([name for name in PAIR_OPTIONS if name not in ("max_tokens", "json")] + ["think"])
def copy(profile: str | None, flags: dict[str, object]) -> None:
    """Print tokens a second and passes: without `copies`, with it, and with the file as a prediction."""
    shown = "".join(f"{number:>6}\t{line}\n" for number, line in enumerate(_FILE.splitlines(), 1))
    prompt = (
        f"{shown}\nRename total to bill. Put the whole file, without line numbers, in the JSON field content."
    )
    options: dict[str, object] = {"json_schema": _SCHEMA, "max_tokens": 400}
    with (
        Engine(profile, reporter=TerminalReporter(), **for_engine(flags), seed=1) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        (prediction := Path(folder, "earlier.json")).write_text(json.dumps({"content": _FILE}))
        ways: dict[str, dict[str, object]] = {
            "without": {
                "drafters": "model,repeats,grammar"
                if resolve(profile, flags).draft
                else "repeats,phrases,grammar"
            },
            "auto": {},
            "prediction": {"prediction": prediction},
        }
        seconds, passes = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0)
        for name in [*ways, *reversed(ways)]:
            engine.reset()
            reply = engine.generate(prompt, **options, **ways[name])
            seconds[name] += reply.decode_seconds
            passes[name] = reply.rounds
    rates = {name: round(2 * (reply.generated_tokens - 1) / spent, 1) for name, spent in seconds.items()}
    print(json.dumps({"text": reply.text, "tokens_per_second": rates, "passes": passes}))
