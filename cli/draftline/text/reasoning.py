"""How each family of models marks its reasoning off from its answer. A new family is a row of `FORMATS`."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Format(NamedTuple):
    sign: str
    """A chat template that has this is of the family."""
    opens: str
    closes: str
    before_answer: str = ""
    """What the model writes between `closes` and its answer."""
    skip: str = ""
    """For a family whose templates have no switch: a prompt that ends in this gets no reasoning."""
    # Where a reply is a series of messages: what starts another, and what is around each one's header.
    next_message: str = ""
    header_opens: str = ""
    header_closes: str = ""

    def is_open_in(self, reply: str) -> bool:
        return reply.lstrip().startswith(self.opens) and self.closes not in reply

    def before_a_call(self) -> "Format":
        """A call that is a message of its own has its own header, and not the answer's."""
        return self._replace(before_answer=self.next_message or self.before_answer)


_FINAL = "<|channel|>final<|message|>"

FORMATS = {
    "gpt-oss": Format(
        sign="<|channel|>",
        opens="<|channel|>analysis<|message|>",
        closes="<|end|>",
        before_answer=f"<|start|>assistant{_FINAL}",
        skip=_FINAL,
        next_message="<|start|>assistant",
        header_opens="<|channel|>",
        header_closes="<|message|>",
    ),
    "Gemma 4": Format(sign="<|channel>", opens="<|channel>thought", closes="<channel|>"),
    "Mistral": Format(sign="[THINK]", opens="[THINK]", closes="[/THINK]", skip="[THINK][/THINK]"),
    "think": Format(sign="<think>", opens="<think>", closes="</think>", before_answer="\n\n"),
}


def format_of(template: str) -> Format | None:
    usual = FORMATS["think"] if "enable_thinking" in template else None
    return next((one for one in FORMATS.values() if one.sign in template), usual)


def mark_of(token: int) -> str:
    """Stands for a control token in a reply's text.

    It is two lone surrogates, which no real text can have.
    """
    return chr(0xD800 + token // 1024) + chr(0xDC00 + token % 1024)


class Marks:
    """The control tokens that some texts name. They have no text of their own, so they are matched by id."""

    def __init__(self, control_tokens: Mapping[str, int], texts: Iterable[str]) -> None:
        joined = "\0".join(texts)
        self._ids = {name: token for name, token in control_tokens.items() if name and name in joined}
        self._names = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self.tokens = frozenset(self._ids.values())

    def in_text(self, text: str) -> str:
        return self._names.sub(lambda name: mark_of(self._ids[name[0]]), text)

    def in_format(self, plain: Format) -> Format:
        return Format(*map(self.in_text, plain))
