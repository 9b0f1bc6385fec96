from contextlib import suppress
from enum import StrEnum

import numpy as np
import pytest
from pydantic import ConfigDict, TypeAdapter

from draftline.settings.coercion import coerced, seconds
from draftline.settings.schema import FILES, TYPES
from draftline.text.files import Text

TEXTS = [
    "",
    "a",
    "4",
    " 4 ",
    "+4",
    "-4",
    "4.0",
    "4.5",
    ".5",
    "1e3",
    "1_000",
    "0x1",
    "nan",
    "inf",
    "auto",
    "f16",
]
TEXTS += [
    "1",
    "0",
    "yes",
    "No",
    "ON",
    "t",
    "false",
    "maybe",
    Text("a"),
    StrEnum("Word", ["auto"]).auto,
    b"4",
    b"\xff",
]
NUMBERS = [0, 1, 2, -3, 1.0, 0.5, 10**30, 10**400, float("nan"), float("inf"), np.int64(4), np.float32(0.5)]
OTHERS = [None, True, False, object(), [], ["a", "b"], ("1", 2.5), {"a"}, {"a": 1}, [["a"]], [None], 1j]


def outcome(convert, *arguments):
    with suppress(ValueError):
        return type(result := convert(*arguments)), result
    return "refused"


@pytest.mark.parametrize("kind", sorted({TYPES[name] for name in TYPES.keys() - FILES}, key=str), ids=str)
def test_values_are_read_as_pydantic_reads_them(kind):
    reference = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python
    values = (*TEXTS, *NUMBERS, *OTHERS)
    assert [one for one in values if outcome(coerced, kind, one) != outcome(reference, one)] == []


def test_durations():
    assert [*map(seconds, ("90s", " 1.5H", "1h30m", "5", "m", "5m3", 7))] == [
        90,
        5400,
        5400,
        "5",
        "m",
        "5m3",
        7,
    ]
