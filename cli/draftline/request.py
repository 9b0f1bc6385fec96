"""A request: frozen values that name no file, so that it means the same whenever its turn comes."""

import secrets
from dataclasses import dataclass, replace
from typing import Self

from draftline.errors import InputError
from draftline.settings.schema import Settings
from draftline.text.constraints import Grammar, read_grammar
from draftline.text.files import read_setting
from draftline.text.prompts import Prompt, Template, read_template, to_messages
from draftline.text.template import Message


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    template: Template | None
    """In place of the model's own."""
    grammar: Grammar | None
    prediction: str
    settings: Settings
    """With a seed, and without the paths that those above were read from."""

    @classmethod
    def of(cls, prompt: Prompt, settings: Settings) -> Self:
        messages = to_messages(prompt, settings.system, settings.prompt_template)
        if settings.raw and not isinstance(prompt, str):
            raise InputError("Messages need the chat template, which raw skips: pass text, or drop raw.")
        return cls(
            tuple(messages),
            read_template(settings.chat_template) if settings.chat_template else None,
            read_grammar(settings.grammar, settings.json_schema),
            read_setting(settings.prediction, "prediction") if settings.prediction else "",
            replace(
                settings,
                seed=secrets.randbits(32) if settings.seed is None else settings.seed,
                strategy=settings.strategy if settings.longest_draft else "off",
                chat_template=None,
                grammar=None,
                json_schema=None,
                prediction=None,
            ),
        )
