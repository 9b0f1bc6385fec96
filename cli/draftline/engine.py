"""The public API. It joins settings, models, text and the loop."""

import os
import secrets
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from draftline.errors import RunError
from draftline.models.loader import Loader
from draftline.models.pair import Pair, fetch_pair
from draftline.reply import Reply
from draftline.reporting import Reporter
from draftline.settings.resolve import engine_settings, request_settings
from draftline.settings.schema import Settings
from draftline.speculation.acceptance import RULES
from draftline.speculation.draft import Drafter
from draftline.speculation.drafters.chain import ChainDrafter
from draftline.speculation.drafters.none import NoDrafter
from draftline.speculation.loop import Loop
from draftline.speculation.model import CachedModel
from draftline.speculation.sampling import Sampler
from draftline.stream import Stream
from draftline.text.prompts import Prompt, PromptEncoder

__all__ = ["Engine", "Stream", "pull"]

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
        self._draft: CachedModel | None = None
        self._closed = False
        self._models = ExitStack()
        try:
            pair = fetch_pair(settings, self._reporter, with_draft=settings.strategy != "off")
            self._loader = Loader(settings, self._reporter)
            self._model = self._loader.main(pair.main)
            self._models.callback(self._model.close)
            self._main = CachedModel(self._model)
            self._encoder = PromptEncoder(self._model.vocabulary, self._model.context_size, self._reporter)
            self._load_draft(pair)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_profile(
        cls, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> Self:
        """Load a profile, by name or path, with `options` on top. Models are downloaded if need be."""
        return cls(profile, reporter=reporter, **options)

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
        self._end_request()
        sampler = _sampler(settings)
        drafter = self._drafter(settings, sampler, len(tokens))
        if drafter is None:
            settings = replace(settings, strategy="off")
        vocabulary = self._model.vocabulary
        loop = Loop(
            self._main, drafter or NoDrafter(), sampler, RULES[settings.accept], vocabulary.end_tokens
        )
        self._active = Stream(
            loop, tokens, settings, piece=vocabulary.piece, kernels=self._model.uses_kernels
        )
        return self._active

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `generate` would read for the same arguments, template included."""
        return self._encode(prompt, request_settings(self._settings, options))

    def reset(self) -> None:
        """Forget what has been read, so that the next prompt is read whole."""
        self._end_request()
        for model in filter(None, (self._main, self._draft)):
            model.clear()

    def close(self) -> None:
        self._end_request()
        self._closed = True
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, prompt: Prompt, settings: Settings) -> list[int]:
        if self._closed:
            raise RunError("This engine is closed: make a new one.")
        return self._encoder.encode(prompt, system=settings.system, raw=settings.raw)

    def _end_request(self) -> None:
        if self._active:
            self._active._supersede()
            self._active = None

    def _load_draft(self, pair: Pair) -> None:
        if pair.draft:
            model = self._loader.draft(pair.draft, self._model)
            self._models.callback(model.close)
            self._draft = CachedModel(model)

    def _drafter(self, settings: Settings, sampler: Sampler, prompt_length: int) -> Drafter | None:
        if settings.strategy == "off" or settings.draft_max == 0:
            return None
        if self._draft is None and settings.draft is not None:
            self._load_draft(fetch_pair(settings, self._reporter, with_draft=True))
        if self._draft is None:
            self._note_once("There is no draft model, so this is plain decoding: name one with --draft.")
            return None
        size = self._draft.context_size
        if size < min(
            self._main.context_size, prompt_length + (settings.max_tokens or self._main.context_size)
        ):
            self._note_once(f"The draft model's context holds {size:,} tokens, so drafting will stop there.")
        return ChainDrafter(
            self._draft,
            sampler,
            main_vocab_size=self._main.vocab_size,
            end_tokens=self._model.vocabulary.end_tokens,
            longest=settings.draft_max,
            shortest=settings.draft_min,
            min_probability=settings.draft_p_min,
        )

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._reporter.note(text)


def _sampler(settings: Settings) -> Sampler:
    return Sampler(
        seed=secrets.randbits(32) if settings.seed is None else settings.seed,
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        repeat_penalty=settings.repeat_penalty,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
    )
