"""How each family of models marks its reasoning off from its answer. A new family is a row of `FORMATS`."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Format(NamedTuple):
    sign: str
    """A chat template that contains this text belongs to the family."""
    opens: str
    closes: str
    before_answer: str = ""
    """What the model writes between `closes` and its answer."""
    skip: str = ""
    """If the family's templates cannot switch reasoning off, ending the prompt with this text does."""
    reopens: str = ""
    """Within the answer, this starts further reasoning."""
    # Some families reply in a series of messages. These start the next message, and enclose its header.
    next_message: str = ""
    header_opens: str = ""
    header_closes: str = ""

    def is_open_in(self, reply: str) -> bool:
        return reply.lstrip().startswith(self.opens) and self.closes not in reply

    def before_a_call(self) -> "Format":
        """Returns the format before a tool call. A call that is a message of its own has its own header."""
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
    "Gemma 4": Format(
        sign="<|channel>", opens="<|channel>thought", closes="<channel|>", reopens="<|channel>thought"
    ),
    "Mistral": Format(sign="[THINK]", opens="[THINK]", closes="[/THINK]", skip="[THINK][/THINK]"),
    "think": Format(sign="<think>", opens="<think>", closes="</think>", before_answer="\n\n"),
}


def format_of(template: str) -> Format | None:
    usual = FORMATS["think"] if "enable_thinking" in template else None
    return next((one for one in FORMATS.values() if one.sign in template), usual)


def mark_of(token: int) -> str:
    """Returns the mark that stands for a control token in a reply's text.

    It is two lone surrogates, which no real text can have.
    """
    return chr(0xD800 + token // 1024) + chr(0xDC00 + token % 1024)


class Marks:
    """Replaces the names of the control tokens that occur in `texts` with their marks.

    A control token has no text of its own in a reply, so it can only be matched by its id.
    """

    def __init__(self, control_tokens: Mapping[str, int], texts: Iterable[str]) -> None:
        joined = "\0".join(texts)
        self._ids = {name: token for name, token in control_tokens.items() if name and name in joined}
        self._names = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self.tokens = frozenset(self._ids.values())

    def in_text(self, text: str) -> str:
        return self._names.sub(lambda name: mark_of(self._ids[name[0]]), text)

    def in_format(self, plain: Format) -> Format:
        return Format(*map(self.in_text, plain))
