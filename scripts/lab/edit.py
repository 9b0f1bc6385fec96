"""`scripts/bench edit`: the speed of an answer that matches its prediction except for three edits."""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine
from draftline.errors import RunError
from lab.fresh import PAIR_OPTIONS

_LINES = 60
_PROMPT = (
    "Write a Python module with a class Library that has the methods add_book, remove_book, find_by_title, "
    "find_by_author, lend, give_back, overdue, save and load. Give each method a docstring."
)


@with_options([name for name in PAIR_OPTIONS if name not in ("max_tokens", "json")])
def edit(
    profile: str | None,
    flags: dict[str, object],
    repeats: Annotated[int, typer.Option(min=1, help="Answers for each way.")] = 2,
) -> None:
    """Print tokens a second for writing 60 lines.

    The model never reads them: they are only its prediction.
    """
    reporter = TerminalReporter()
    with (
        Engine(profile, reporter=reporter, **for_engine(flags), seed=1) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        lines, length = _first_lines(engine)
        (prediction := Path(folder, "earlier.py")).write_text(_edited(lines))
        ways: dict[str, dict[str, object]] = {
            "off": {"strategy": "off"},
            "auto": {},
            "prediction": {"prediction": prediction},
        }
        seconds, passes = dict.fromkeys(ways, 0.0), {}
        for _ in range(repeats):
            for name, options in ways.items():
                engine.reset()
                reply = engine.generate(_PROMPT, max_tokens=length, **options)
                if not reply.text.startswith("".join(lines)):
                    raise RunError(
                        f"{name} gave another text, so the times cannot be compared: see `draftline check`."
                    )
                seconds[name] += reply.decode_seconds
                passes[name] = reply.rounds
    rates = {name: round(repeats * (length - 1) / spent, 1) for name, spent in seconds.items()}
    print(json.dumps({"tokens": length, "tokens_per_second": rates, "passes": passes}))


def _first_lines(engine: Engine) -> tuple[list[str], int]:
    """Returns the first lines of the model's answer, and how many tokens they take."""
    text, stream = "", engine.stream(_PROMPT)
    for count, piece in enumerate(stream, 1):
        if (text := text + piece).count("\n") >= _LINES:
            stream.close()
            return text.splitlines(keepends=True)[:_LINES], count
    raise RunError(f"The model wrote fewer than {_LINES} lines: choose a larger one.")


def _edited(lines: list[str]) -> str:
    """Returns the file before the edits: one line differs, one is missing, and two are extra."""
    changed, added, removed = (
        next(at for at in range(_LINES * quarter // 4, _LINES) if lines[at].strip()) for quarter in (1, 2, 3)
    )
    earlier = [*lines]
    earlier[changed] = "        raise NotImplementedError  # to do\n"
    earlier[added] = ""
    earlier[removed] += "        log.debug('state: %r', self.__dict__)\n        self.changed = True\n"
    return "".join(earlier)
