"""`scripts/bench schemas`: how many real schemas compile, and whether what they let through is valid."""

import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry

from draftline.errors import InputError
from draftline.structured.schema.compiler import JsonPrefix, compile_schema

_USUAL, _RARE = [*map(chr, range(32, 127))], [*map(chr, range(127, 256))]
_CLOSERS = ['"', "}", "]", ","]
_LONGEST = 6000


def schemas(
    folder: Annotated[Path, typer.Argument(help="Of .json schemas at any depth, such as JSONSchemaBench's.")],
    count: Annotated[int, typer.Option(min=1, help="How many to draw from it.")] = 1000,
    verbose: Annotated[bool, typer.Option("-v", help="Name each schema that fails, and say how.")] = False,
) -> None:
    """Compile a seeded sample. Then write a random text for each, and give it to a plain validator."""
    files = sorted(folder.rglob("*.json"))
    outcomes: Counter[str] = Counter()
    seconds = []
    for file in random.Random(1).sample(files, min(count, len(files))):
        text, began = file.read_text(), time.perf_counter()
        try:
            start = compile_schema(text, "The schema").start()
        except InputError as error:
            outcome, detail = "refused", str(error)
        else:
            seconds.append(time.perf_counter() - began)
            outcome, detail = _judged(random_text(start, random.Random(file.name)), json.loads(text))
        outcomes[outcome] += 1
        if verbose and outcome != "valid":
            print(f"{file.name}: {outcome}: {detail}")
    if not seconds:
        raise InputError(f"{folder} has no .json schema that compiles: name a folder of schemas.")
    seconds.sort()
    times = {"median_seconds": round(seconds[len(seconds) // 2], 3), "most_seconds": round(seconds[-1], 3)}
    print(json.dumps({"compiled": len(seconds), **outcomes, **times}))


def random_text(state: JsonPrefix, chance: random.Random) -> JsonPrefix:
    """Write a random text that the schema allows, with a bias to closing what is open.

    It may be unfinished.
    """
    while len(state.text) < _LONGEST and not (state.is_complete and chance.random() < 0.5):
        first = _CLOSERS if chance.random() < 0.25 else []
        choices = [*first, *chance.sample(_USUAL, len(_USUAL)), *_RARE]
        if not (following := next(filter(None, map(state.after, choices)), None)):
            break
        state = following
    return state


def _judged(end: JsonPrefix, schema: Any) -> tuple[str, str]:
    if not end.is_complete:
        return "too long" if len(end.text) >= _LONGEST else "dead end", repr(end.text[-100:])
    validator = validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())
    try:
        error = next(validator.iter_errors(json.loads(end.text)), None)
    except Exception as failure:  # The validator lacks some features, such as \p{L} in a pattern.
        return "not checked", repr(failure)[:200]
    return ("invalid", f"{error.json_path} {error.message[:200]}") if error else ("valid", "")
