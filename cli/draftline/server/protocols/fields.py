"""Reads the fields of a request's JSON. An error names the field, and none is passed over in silence."""

import json
import re
import reprlib
from collections.abc import Collection, Iterator
from typing import Any, NoReturn, TypeVar

from draftline.errors import InputError, brief
from draftline.server.limits import MOST_ITEMS, check_count
from draftline.server.problems import RefusedError, unsupported
from draftline.settings.values import check_layer
from draftline.text.files import Text

T = TypeVar("T")

_KINDS: dict[type, str] = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_CANNOT_HONOUR: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"], (0,)),
    **dict.fromkeys(["min_tokens", "ignore_eos", "use_beam_search", "continue_final_message"], (0,)),
    **dict.fromkeys(["typical_p", "tfs_z", "length_penalty", "add_generation_prompt"], (1,)),
    **dict.fromkeys(["top_n_sigma", "adaptive_target"], (-1, 0)),
    **dict.fromkeys(["lora", "chat_template", "template", "context", "images", "audio", "prompt"], ("",)),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "bad_words", "mcp_servers"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["structured_outputs", "grammar", "json_schema", "response_format"], ()),
    "repeat_last_n": (64,),
}
"""Fields that would change the answer, each with the values that would not. Some routes do read a few."""
_MOST_NAMED = 32


class Fields:
    """A field that is null counts as absent.

    `options` collects the engine's options as they are read, and `passed_over` the names of all that is not
    used. Both are shared with the `outer` fields.
    """

    def __init__(self, value: object, path: str = "", outer: "Fields | None" = None) -> None:
        if not isinstance(value, dict):
            raise RefusedError(400, f"{path or 'The body'} must be a JSON object.", path or None)
        self._left = {name: item for name, item in value.items() if item is not None}
        self._path = path
        self.options: dict[str, object] = outer.options if outer else {}
        self.passed_over: list[str] = outer.passed_over if outer else []

    @classmethod
    def parsed(cls, body: bytes) -> "Fields":
        try:
            return cls(json.loads(body, parse_constant=_no_constant))
        except (ValueError, RecursionError) as error:
            raise RefusedError(400, f"The body is not valid JSON ({brief(error)}): correct it.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def any(self, name: str, default: object = None) -> Any:
        return self._left.pop(name, default)

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Returns a field's value. Without a default, the field is required."""
        value = self._left.pop(name, default)
        if value is None:
            raise RefusedError(400, f"{self.path(name)} is missing: add it.", self.path(name))
        if type(value) is not kind:
            raise self.wrong(name, _KINDS[kind], value)
        return value

    def choice(self, name: str, words: Collection[str], default: str | None = None) -> str:
        if (word := self.get(name, str, default)) not in words:
            raise unsupported(f"{self.path(name)} {word[:60]}", f"use {' or '.join(words)}")
        return word

    def inner(self, name: str) -> "Fields":
        return Fields(self.any(name, {}), self.path(name), self)

    def each(self, name: str) -> Iterator["Fields"]:
        check_count(len(items := self.get(name, list)), MOST_ITEMS, "items", self.path(name))
        for at, item in enumerate(items):
            yield Fields(item, f"{self.path(name)}[{at}]", self)

    def copies(self, *names: str) -> dict[str, Any]:
        """Returns those of the fields that are present, without marking them as read."""
        return {name: self._left[name] for name in names if name in self}

    def rest(self) -> dict[str, Any]:
        """Returns the fields that have not been read, and marks them as read."""
        left, self._left = self._left, {}
        return left

    def has_text(self, name: str) -> bool:
        return isinstance(self._left.get(name), str)

    def option(self, *names: str, setting: str | None = None) -> None:
        """Turns each field that is present into the engine's option `setting`, or that of its own name."""
        for name in names:
            if name in self:
                self.set(setting or name, self.any(name), name)

    def set(self, setting: str, value: object, name: str) -> None:
        """Checks and sets an option. An error calls it by `name`, the field that it came from."""
        try:
            self.options |= check_layer({setting: value}, lambda _: self.path(name))
        except InputError as error:
            raise RefusedError(400, str(error), self.path(name)) from None

    def set_json(self, setting: str, value: object) -> None:
        """Sets an option as `Text`, which is never taken for the name of a file."""
        self.options[setting] = Text(json.dumps(value))

    def only(self, name: str, *values: object) -> None:
        """Accepts a field only with a value that changes nothing."""
        if name in self and self.any(name) not in values:
            raise unsupported(self.path(name))

    def ignore(self, *names: str) -> None:
        """Drops fields that cannot change the answer."""
        for name in names:
            self.any(name)

    def finish(self) -> None:
        """Passes over each field that has not been read, unless it is known to change the answer."""
        for name, value in self._left.items():
            if value in ([], {}, *_CANNOT_HONOUR.get(name, ())) or (name, value) == ("verbosity", "medium"):
                continue
            if name in _CANNOT_HONOUR:
                raise unsupported(self.path(name))
            self.pass_over(self.path(name))

    def pass_over(self, what: str) -> None:
        """`what` comes from the client, and is made fit for a header and for the log."""
        if len(self.passed_over) < _MOST_NAMED:
            plain = re.sub(r"[^\w.$: -]", "?", re.sub(r"\[\d+\]", "", what[:200]), flags=re.ASCII).strip()
            self.passed_over += {plain[:100] or "?"} - {*self.passed_over}

    def wrong(self, name: str, wanted: str, value: object) -> RefusedError:
        return RefusedError(
            400, f"{self.path(name)} must be {wanted}, not {reprlib.repr(value)}.", self.path(name)
        )


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
