"""Render a model's chat template. Templates come from downloaded files, so they run in a sandbox."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftline.errors import InputError, brief

Message = dict[str, str]


class ChatTemplate:
    def __init__(self, source: str, *, bos: str, eos: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            bos_token=bos,
            eos_token=eos,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise _unusable(error) from error

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, ending where the assistant is to speak."""
        if [message["role"] for message in messages[:2]] != ["system", "user"]:
            return self._render(messages)
        system, user, *rest = messages
        try:
            text = self._render(messages)
            if system["content"].strip() in text:
                return text
        except InputError:
            pass
        # The template refused the system role, or dropped it: its text opens the first user turn.
        return self._render([user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest])

    def _render(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(messages=list(messages), add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can fail in any way that one can.
            raise _unusable(error) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _unusable(error: Exception) -> InputError:
    return InputError(
        f"The model's chat template failed ({brief(error)}): change the messages, or skip it with --raw."
    )
