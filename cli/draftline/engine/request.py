"""A request's prompt and settings, with every file already read, so that later edits cannot change it."""

import secrets
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from draftline.errors import InputError
from draftline.settings.schema import Settings
from draftline.structured.gbnf import Grammar
from draftline.structured.options import read_grammar, read_offer
from draftline.text.files import read_setting
from draftline.text.messages import Message, Prompt, to_messages
from draftline.text.prompts import Template, read_template
from draftline.text.tools.definitions import Offer

if TYPE_CHECKING:
    from draftline.structured.schema.compiler import CompiledSchema


class Completion(NamedTuple):
    """A prompt that is continued as it is. With a `suffix`, the answer fills the gap between the two."""

    start: str | tuple[int, ...]
    suffix: str | None = None


class ScoredCompletion(Completion):
    """A prompt whose own tokens get log-probabilities too, so that none of them comes from a cache."""


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    completion: Completion | None
    """If it is set, it is the prompt, and there are no messages."""
    template: Template | None
    """If it is set, it replaces the model's own chat template."""
    grammar: "Grammar | CompiledSchema | None"
    offer: Offer | None
    prediction: str
    settings: Settings
    """These always have a seed. The options that were read into the fields above are cleared."""

    @classmethod
    def of(cls, prompt: Prompt | Completion, settings: Settings) -> Self:
        completion = prompt if isinstance(prompt, Completion) else None
        messages = (
            []
            if isinstance(prompt, Completion)
            else to_messages(prompt, settings.system, settings.prompt_template)
        )
        if settings.raw and not isinstance(prompt, str | Completion):
            raise InputError("Messages need the chat template, which raw skips: pass text, or drop raw.")
        return cls(
            tuple(messages),
            completion,
            read_template(settings.chat_template, settings.encoding) if settings.chat_template else None,
            read_grammar(settings),
            read_offer(settings, is_begun=any(one["role"] == "assistant" for one in messages[:-1])),
            read_setting(settings.prediction, "prediction", settings.encoding) if settings.prediction else "",
            replace(
                settings,
                seed=secrets.randbits(32) if settings.seed is None else settings.seed,
                strategy=settings.strategy if settings.longest_draft else "off",
                chat_template=None,
                grammar=None,
                json_schema=None,
                tools=None,
                prediction=None,
            ),
        )
