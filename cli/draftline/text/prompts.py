"""From a prompt or a conversation to the token ids that the model reads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from draftline.errors import InputError, TooLongError
from draftline.text.files import read_setting
from draftline.text.reasoning import FORMATS
from draftline.text.streaming import answer_in
from draftline.text.template import ChatTemplate, Message, Sandbox, Thinking

Prompt = str | Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")


class Template(NamedTuple):
    source: str
    subject: str
    """What an error calls it."""


class Tokenizer(Protocol):
    chat_template: str | None
    bos_text: str
    eos_text: str
    leading_token: int | None
    """The BOS token, if the model wants one."""
    control_tokens: dict[str, int]
    longest_piece: int

    def tokenize(self, text: str, *, parse_control: bool) -> list[int]: ...


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, context_size: int, sandbox: Sandbox) -> None:
        self._tokenizer = tokenizer
        self._context_size = context_size
        self._sandbox = sandbox
        # The opening mark is hidden like a control token, in case a user's text has one.
        longest_first = sorted(filter(None, [*tokenizer.control_tokens, _OPEN]), key=len, reverse=True)
        self._control = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")

    def encode(
        self, messages: Sequence[Message], template: ChatTemplate | None, *, raw: bool, think: Thinking
    ) -> list[int]:
        """Tokens that leave room for at least one more in the context."""
        # No token covers more than the longest piece, so hopeless input is refused without tokenizing it.
        at_least = sum(len(message["content"]) for message in messages) // self._tokenizer.longest_piece
        if at_least >= self._context_size:
            raise self._too_long(f"more than {at_least:,}")

        if template is None:
            text = "\n\n".join(message["content"] for message in messages)
            tokens = self._tokenizer.tokenize(text, parse_control=raw)
        else:
            shown = [self._hide(_without_reasoning(item, template)) for item in messages]
            tokens = self._tokenize_chat(template.render(shown, think))

        leading = self._tokenizer.leading_token
        if leading is not None and tokens[:1] != [leading]:
            tokens.insert(0, leading)
        if not tokens:
            raise InputError("The prompt makes no tokens with this model: give another, or try --raw.")
        if len(tokens) >= self._context_size:
            raise self._too_long(f"{len(tokens):,}")
        return tokens

    def template(self, given: Template | None) -> ChatTemplate | None:
        """The one that is given, or else the model's own."""
        tokenizer = self._tokenizer
        source, subject = given or (tokenizer.chat_template, "The model's chat template")
        if not source:
            return None
        return ChatTemplate(source, subject, self._sandbox, tokenizer.bos_text, tokenizer.eos_text)

    def _hide(self, message: Message) -> Message:
        """Disguise control tokens in a message, so that only the template's own take effect."""
        content = self._control.sub(lambda hit: _OPEN + hit[0].encode().hex() + _CLOSE, message["content"])
        return message | {"content": content}

    def _tokenize_chat(self, text: str) -> list[int]:
        if _OPEN not in text:
            return self._tokenizer.tokenize(text, parse_control=True)
        controls = self._tokenizer.control_tokens
        tokens: list[int] = []
        plain = ""
        for part in [*self._control.split(text), None]:
            if part is not None and part not in controls:
                plain += part
                continue
            shown = _HIDDEN.sub(lambda hit: bytes.fromhex(hit[1]).decode(), plain)
            tokens += self._tokenizer.tokenize(shown, parse_control=False)
            tokens += [] if part is None else [controls[part]]
            plain = ""
        return tokens

    def _too_long(self, count: str) -> InputError:
        return TooLongError(
            f"The prompt has {count} tokens and the context holds {self._context_size:,}, answer "
            "included: shorten the prompt or raise --ctx-size."
        )


def _without_reasoning(message: Message, template: ChatTemplate) -> Message:
    """Templates that know `<think>` see to that themselves. Of the others, gpt-oss's even refuses it."""
    if message["role"] != "assistant" or (reasoning := template.reasoning) in (None, FORMATS["think"]):
        return message
    assert reasoning
    return message | {"content": answer_in(message["content"], reasoning)}


def read_template(file: Path) -> Template:
    source = read_setting(file, "chat template")
    if "messages" not in source or source.lstrip().startswith(('{"', "{\n")):
        raise InputError(f"The chat template {file} is not Jinja that reads `messages`: give a .jinja file.")
    return Template(source, f"The chat template {file}")


def to_messages(prompt: Prompt, system: str | None = None, wrapping: str | None = None) -> list[Message]:
    """Check a prompt and give it the OpenAI shape. A system message in it beats `system`.

    What the user says goes into `wrapping`, at `{input}`.
    """
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not all(map(_is_message, given)):
        raise InputError(
            'A prompt must be text, or a list like [{"role": "user", "content": "Hi"}] with the roles '
            f"{', '.join(_ROLES)}."
        )
    messages = [{"role": _ROLES[item["role"]], "content": _text_of(item["content"]) or ""} for item in given]
    if not any(item["content"].strip() for item in messages if item["role"] != "system"):
        raise InputError("The prompt is empty: give one as an argument, with --file, or through a pipe.")
    for item in messages:
        if wrapping and item["role"] == "user":
            item["content"] = wrapping.replace("{input}", item["content"])
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    try:
        for item in messages:
            item["content"].encode()
    except UnicodeEncodeError:
        raise InputError("The prompt holds bytes that are not text: give it as UTF-8.") from None
    return messages


def _is_message(item: object) -> bool:
    if not isinstance(item, Mapping):
        return False
    return item.get("role") in [*_ROLES] and _text_of(item.get("content")) is not None


def _text_of(content: object) -> str | None:
    """A message's content is text, or a list of parts that are."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [
        part["text"] for part in content if isinstance(part, Mapping) and isinstance(part.get("text"), str)
    ]
    return "\n".join(texts) if len(texts) == len(content) else None
