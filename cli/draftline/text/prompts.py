"""Turns a prompt or a conversation into the token ids that the model reads."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from draftline.errors import InputError, TooLongError
from draftline.text.detokenizer import answer_in
from draftline.text.files import Text, read_setting, subject_of
from draftline.text.messages import Message, check_text, prefill_of
from draftline.text.reasoning import FORMATS
from draftline.text.template import ChatTemplate, Sandbox, Thinking
from draftline.text.tools import history
from draftline.text.tools.definitions import Tool

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")


class Template(NamedTuple):
    source: str
    subject: str
    """How an error message refers to the template."""


class Tokenizer(Protocol):
    chat_template: str | None
    bos_text: str
    eos_text: str
    leading_token: int | None
    """The BOS token, if the model wants one."""
    control_tokens: dict[str, int]
    longest_piece: int
    size: int

    @property
    def gap_tokens(self) -> tuple[int, ...]: ...

    def tokenize(self, text: str, *, parse_control: bool) -> list[int]: ...


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, context_size: int, sandbox: Sandbox, *, is_largest: bool = False
    ) -> None:
        """`is_largest` says that the context already has the full length that the model was trained for."""
        self._is_largest = is_largest
        self._tokenizer = tokenizer
        self._context_size = context_size
        self._sandbox = sandbox
        # The opening mark is hidden like a control token, in case a user's text has one.
        longest_first = sorted(filter(None, [*tokenizer.control_tokens, _OPEN]), key=len, reverse=True)
        self._control = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")

    def encode(
        self,
        messages: Sequence[Message],
        template: ChatTemplate | None,
        *,
        raw: bool,
        think: Thinking,
        tools: Sequence[Tool] = (),
        must_fit: bool = True,
    ) -> list[int]:
        """With `must_fit`, the tokens leave room for at least one more in the context."""
        if must_fit:
            self._refuse_if_surely_too_long(sum(len(message["content"]) for message in messages))
        if tools or any("tool_calls" in message for message in messages):
            if template and (form := template.calls):
                messages = history.as_trained(messages, form)
            else:
                messages, tools = history.as_plain_text(messages, tools), ()
        if template is None:
            text = "\n\n".join(message["content"] for message in messages)
            tokens = self._tokenizer.tokenize(text, parse_control=raw)
        else:
            tokens = self._tokenize_chat(self._rendered(messages, template, think, tools))
        return self._checked(self._with_bos(tokens), must_fit=must_fit)

    def encode_completion(self, start: str | Sequence[int], suffix: str | None) -> list[int]:
        """Encode a raw completion, or with `suffix` a fill-in-the-middle prompt. Given ids get no BOS."""
        tokenizer = self._tokenizer
        if isinstance(start, str):
            check_text(start + (suffix or ""))
            self._refuse_if_surely_too_long(len(start) + len(suffix or ""))
            tokens = tokenizer.tokenize(start, parse_control=suffix is None)
        elif not all(0 <= token < tokenizer.size for token in start):
            raise InputError(
                f"The prompt has an id that is no token of this model: use 0 to {tokenizer.size - 1}."
            )
        else:
            tokens = [*start]
        if suffix is not None:
            if not tokenizer.gap_tokens:
                raise InputError(
                    "This model has no tokens to fill in the middle: leave out suffix, or use a code model."
                )
            before, after, middle = tokenizer.gap_tokens
            tokens = [before, *tokens, after, *tokenizer.tokenize(suffix, parse_control=False), middle]
        return self._checked(self._with_bos(tokens) if isinstance(start, str) else tokens)

    def template(self, given: Template | None, variables: str | None = None) -> ChatTemplate | None:
        """Returns the given template, or else the model's own, or None if there is neither.

        `variables` is a JSON object.
        """
        tokenizer = self._tokenizer
        source, subject = given or (tokenizer.chat_template, "The model's chat template")
        if not source:
            return None
        own = self._hidden(json.loads(variables or "{}"))
        return ChatTemplate(source, subject, self._sandbox, tokenizer.bos_text, tokenizer.eos_text, own)

    def _rendered(
        self, messages: Sequence[Message], template: ChatTemplate, think: Thinking, tools: Sequence[Tool]
    ) -> str:
        prefill = prefill_of(messages)
        closed = messages if prefill is None else messages[:-1]
        shown = [self._hidden(_without_reasoning(message, template)) for message in closed]
        if (form := template.calls) and "tool_calls" not in template.source:  # It would drop earlier calls.
            shown = [message | {"content": history.with_calls(message, form)} for message in shown]
        text = template.render(shown, think, [self._hidden(tool.for_template(form)) for tool in tools])
        if form and form.syntax == "gemma":
            text = history.with_gemmas_turns_opened(text)
        if prefill and (reasoning := template.reasoning) and text.rstrip().endswith(reasoning.opens):
            prefill = prefill.lstrip().removeprefix(reasoning.opens).lstrip()
        return text + str(self._hidden(prefill or ""))

    def _hidden(self, value: Any) -> Any:
        """Disguise control tokens in every string, so that only the template's own take effect."""
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self._hidden, value)]
        if isinstance(value, str):
            return self._control.sub(lambda hit: _OPEN + hit[0].encode().hex() + _CLOSE, value)
        return value

    def _refuse_if_surely_too_long(self, characters: int) -> None:
        """Refuse a text without tokenizing it, if it would not fit even in tokens of the greatest length."""
        if (at_least := characters // self._tokenizer.longest_piece) >= self._context_size:
            raise self._too_long(at_least, "more than ")

    def _with_bos(self, tokens: list[int]) -> list[int]:
        leading = self._tokenizer.leading_token
        return tokens if leading is None or tokens[:1] == [leading] else [leading, *tokens]

    def _checked(self, tokens: list[int], *, must_fit: bool = True) -> list[int]:
        if not tokens:
            raise InputError("The prompt makes no tokens with this model: give another, or try --raw.")
        if must_fit and len(tokens) >= self._context_size:
            raise self._too_long(len(tokens))
        return tokens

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

    def _too_long(self, count: int, before: str = "") -> InputError:
        fix = ", as the model was trained for no more" if self._is_largest else " or raise --ctx-size"
        error = TooLongError(
            f"The prompt has {before}{count:,} tokens and the context holds {self._context_size:,}, answer "
            f"included: shorten the prompt{fix}."
        )
        error.tokens, error.context_size = count, self._context_size
        return error


def _without_reasoning(message: Message, template: ChatTemplate) -> Message:
    """Remove the reasoning from an earlier assistant message.

    Most templates that use `<think>` split it off themselves. The others do not, and gpt-oss's refuses it.
    """
    if message["role"] != "assistant" or not (reasoning := template.reasoning):
        return message
    if reasoning == FORMATS["think"] and ".split(" in template.source:
        return message
    message = message | {"content": answer_in(message["content"], reasoning)}
    if reasoning.next_message and "tool_calls" in message:
        # gpt-oss's template shows either reasoning or text before a call, and refuses to have both.
        thoughts = filter(None, [message.get("reasoning_content"), message["content"]])
        return message | {"content": "\n\n".join(thoughts)}
    return message


def read_template(file: Path | Text, encoding: str | None = None) -> Template:
    subject = subject_of(file, "chat template")
    # Such as chatml, which llama.cpp knows by name.
    if isinstance(file, Path) and not file.suffix and not os.path.lexists(file):
        raise InputError(
            f"{subject} does not exist, and none is built in: "
            "give a .jinja file, or leave the option out to use the model's own."
        )
    source = read_setting(file, "chat template", encoding)
    if "\n" not in source.strip():
        source = _unescaped(source)
    if "messages" not in source or source.lstrip().startswith(('{"', "{\n")):
        raise InputError(f"{subject} is not Jinja that reads `messages`: give a .jinja file.")
    return Template(source, subject)


def _unescaped(source: str) -> str:
    """Undo the JSON escapes of a template copied out of tokenizer_config.json, with or without its quotes."""
    line = source.strip()
    is_quoted = line.startswith('"')
    # A `\n` inside a Jinja tag is Jinja's own escape, so only one outside the tags is a sign of JSON.
    if is_quoted or "\\n" in re.sub(r"\{\{.*?\}\}|\{%.*?%\}", "", source):
        with suppress(ValueError):
            return str(json.loads(line.removesuffix(",") if is_quoted else f'"{line}"'))
    return source
