"""The public API. It joins settings, models, text and the loop."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from draftline.backend.grammar import Grammars, State
from draftline.drafting import Drafting
from draftline.errors import InputError, RunError
from draftline.models.knowledge import PairMemory
from draftline.models.loader import Loader
from draftline.models.pair import Pair, fetch_pair
from draftline.reply import Reply
from draftline.reporting import Reporter
from draftline.settings.resolve import engine_settings, request_settings
from draftline.settings.schema import Settings
from draftline.speculation.constraint import Constraint
from draftline.speculation.drafters.likely_tokens import LikelyTokens
from draftline.speculation.model import CachedModel
from draftline.speculation.planning.costs import GENTLE, STEEP
from draftline.stream import Stream
from draftline.text.constraints import read_grammar
from draftline.text.prompts import Prompt, PromptEncoder, read_template, to_messages
from draftline.text.streaming import Piece
from draftline.text.template import Sandbox

__all__ = ["Engine", "Piece", "Stream", "pull"]

Profile = str | os.PathLike[str] | None


def pull(
    profile: Profile = None, *, reporter: Reporter | None = None, **options: object
) -> tuple[Path, Path | None]:
    """Download (and convert) a pair without loading it. Returns the main model's file and the draft's."""
    pair = fetch_pair(engine_settings(profile, options), reporter or Reporter(), with_draft=True)
    return pair.main.path, pair.draft.path if pair.draft else None


class Engine:
    """A loaded pair. It serves one request at a time, and reuses what it has read of the previous one.

    Options are the command line's long names, with underscores: `Engine(model="a.gguf", draft_max=8)`.
    """

    def __init__(
        self, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> None:
        self._settings = settings = engine_settings(profile, options)
        self._reporter = reporter or Reporter()
        self._noted: set[str] = set()
        self._active: Stream | None = None
        self._closed = False
        self._memory: PairMemory | None = None
        self._draft_sought = settings.drafts_with("model")
        self._models = ExitStack()
        try:
            # A mistake in these is found before any download.
            read_grammar(settings.grammar, settings.json_schema)
            if settings.chat_template:
                read_template(settings.chat_template)
            sandbox = Sandbox()
            self._models.callback(lambda: sandbox.close())
            pair = fetch_pair(settings, self._reporter, with_draft=settings.drafts_with("model"))
            self._loader = Loader(settings, self._reporter)
            self._model = self._loader.main(pair)
            self._models.callback(self._model.close)
            slope = GENTLE if self._model.uses_kernels or self._model.uses_gpu else STEEP
            self._drafting = Drafting(
                CachedModel(self._model), self._model.vocabulary.end_tokens, slope=slope
            )
            self._encoder = PromptEncoder(self._model.vocabulary, self._model.context_size, sandbox)
            self._grammar_start(settings)
            self._load_draft(pair)
            self._recall(pair)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_profile(
        cls, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> Self:
        """Load a profile, by name or path, with `options` on top. Models are downloaded if need be."""
        return cls(profile, reporter=reporter, **options)

    @property
    def context_size(self) -> int:
        """The most tokens of a prompt and its answer together."""
        return self._model.context_size

    @property
    def has_chat_template(self) -> bool:
        return bool(self._settings.chat_template or self._model.vocabulary.chat_template)

    def generate(self, prompt: Prompt, **options: object) -> Reply:
        """Answer a prompt, or a list of messages. `options` hold for this request only."""
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        return stream.reply

    def stream(self, prompt: Prompt, **options: object) -> Stream:
        """Like `generate`, piece by piece. It cuts off an earlier stream that is still unfinished."""
        settings = request_settings(self._settings, options)
        tokens = self._encode(prompt, settings)
        start = self._grammar_start(settings)
        self._end_request()
        settings = self._feasible(settings, len(tokens))
        self._active = Stream(
            self._drafting.loop(settings, Constraint(start, len(tokens)) if start else None),
            tokens,
            settings,
            piece=self._model.vocabulary.piece,
            kernels=self._model.uses_kernels,
            width_matters=lambda: self._model.node_left is not None,
        )
        return self._active

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `generate` would read for the same arguments, template included."""
        return self._encode(prompt, request_settings(self._settings, options))

    def reset(self) -> None:
        """Forget all that has been read and learnt, so that the next request runs as the first one did."""
        self._end_request()
        self._drafting.forget()

    def close(self) -> None:
        self._end_request()
        if not self._closed:
            self._keep_knowledge()
        self._closed = True
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, prompt: Prompt, settings: Settings) -> list[int]:
        if self._closed:
            raise RunError("This engine is closed: make a new one.")
        messages = to_messages(prompt, settings.system, settings.prompt_template)
        if settings.raw and not isinstance(prompt, str):
            raise InputError("Messages need the chat template, which raw skips: pass text, or drop raw.")
        template = None if settings.raw else self._encoder.template(settings.chat_template)
        if not (template or settings.raw):
            self._note_once("The model has no chat template, so it continues the prompt as plain text.")
        if settings.think is not None and not (template and template.knows_thinking):
            self._note_once(
                "--think and --no-think change nothing here, as the chat template has no such switch."
            )
        think = False if settings.constrained else settings.think
        return self._encoder.encode(messages, template, raw=settings.raw, think=think)

    def _grammar_start(self, settings: Settings) -> State | None:
        grammar = read_grammar(settings.grammar, settings.json_schema)
        return grammar and self._grammars.start(*grammar)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._model.vocabulary)

    def _end_request(self) -> None:
        if self._active:
            self._active._supersede()
            self._active = None

    def _load_draft(self, pair: Pair) -> None:
        if pair.draft:
            model = self._loader.draft(pair)
            self._models.callback(model.close)
            self._drafting.draft = CachedModel(model)
            always = self._model.vocabulary.basic_tokens()
            self._drafting.likely = LikelyTokens(model.vocab_size, always, model.limit_outputs)

    def _recall(self, pair: Pair) -> None:
        self._memory = PairMemory(pair, self._loader, self._model)
        self._drafting.start_from(self._memory.recall())

    def _keep_knowledge(self) -> None:
        if self._memory and self._drafting.experience.planner.main.timed:
            self._memory.keep(self._drafting.experience.knowledge())

    def _feasible(self, settings: Settings, prompt_length: int) -> Settings:
        """The settings that will really be used. Whatever keeps a drafter from its work is said once."""
        if settings.longest_draft == 0:
            return replace(settings, strategy="off")
        if settings.drafts_with("model") and settings.draft and not self._draft_sought:
            self._load_draft(pair := fetch_pair(settings, self._reporter, with_draft=True))
            self._draft_sought = True
            self._keep_knowledge()
            self._recall(pair)
        draft = self._drafting.draft if settings.drafts_with("model") else None
        if settings.strategy == "auto" and settings.draft_p_min and not draft:
            self._note_once("Under auto, --draft-p-min limits only a draft model, and none is in use.")
        sampled_chains = settings.accept == "rejection" and settings.temperature
        if draft and len({*settings.drafters}) > 1 and (settings.strategy == "fixed" or sampled_chains):
            self._note_once("A chain comes from the draft model alone, so the other --drafters are not used.")
        if draft:
            size = self._model.context_size
            if draft.context_size < min(size, prompt_length + (settings.max_tokens or size)):
                self._note_once(
                    f"The draft model's context holds {draft.context_size:,} tokens, so it will stop there."
                )
        return settings

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._reporter.note(text)
