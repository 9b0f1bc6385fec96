"""`Engine`, the public API: it loads a pair of models, and takes requests from any thread."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from draftline.engine.handle import Handle
from draftline.engine.input_processor import InputProcessor, check_options
from draftline.engine.loaded_pair import LoadedPair
from draftline.engine.loop import forked_while_busy
from draftline.engine.notes import Notes
from draftline.engine.output import Output
from draftline.engine.reply import Reply
from draftline.engine.request import Completion, Request
from draftline.engine.stream import AsyncStream, Stream
from draftline.errors import InputError, RunError
from draftline.placement.pair import fetch_pair, pair_to_load
from draftline.reporting import Reporter
from draftline.settings.resolve import engine_settings, request_settings
from draftline.settings.schema import Settings
from draftline.text.messages import Prompt, check_text

__all__ = ["AsyncStream", "Engine", "Handle", "Stream", "pull"]

Profile = str | os.PathLike[str] | None


def pull(
    profile: Profile = None, *, reporter: Reporter | None = None, **options: object
) -> tuple[Path, Path | None]:
    """Download (and convert) a pair without loading it. Returns the main model's file and the draft's."""
    pair = fetch_pair(engine_settings(profile, options), reporter or Reporter(), with_draft=True)
    return pair.main.path, pair.draft.path if pair.draft else None


class Engine:
    """A loaded pair. Any number of threads and tasks may use it at once, and their requests share its passes.

    Options are the command line's long names, with underscores:

        with Engine("smollm2", ctx_size=2048) as engine:
            print(engine.generate("Why is the sky blue?", max_tokens=100).text)
    """

    def __init__(
        self, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> None:
        self._load(engine_settings(profile, options), reporter or Reporter(), batch_size=1)

    @classmethod
    def from_profile(
        cls, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> Self:
        """Load a profile, by name or path, with `options` on top. Models are downloaded if need be."""
        return cls(profile, reporter=reporter, **options)

    @classmethod
    def from_settings(cls, settings: Settings, reporter: Reporter, *, batch_size: int = 1) -> Self:
        """Load resolved settings. The caches get room for `batch_size` requests, unless `parallel` is set."""
        engine = cls.__new__(cls)
        engine._load(settings, reporter, batch_size)
        return engine

    @classmethod
    def sharing(cls, pair: LoadedPair, settings: Settings, notes: Notes, release: Callable[[], None]) -> Self:
        """One of several engines on a pool's pair. Closing it only calls `release`, and stops no request."""
        engine = cls.__new__(cls)
        engine._attach(pair, settings, notes, release)
        return engine

    @property
    def context_size(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._pair.main.context_size

    @property
    def model_name(self) -> str:
        return self._pair.model_name

    @property
    def has_chat_template(self) -> bool:
        return self._inputs.usual_template is not None

    @property
    def chat_template(self) -> str:
        """The template's Jinja source. It is empty if there is none."""
        return template.source if (template := self._inputs.usual_template) else ""

    @property
    def can_reason(self) -> bool:
        """Whether the chat template has a place for reasoning."""
        return bool(self._inputs.usual_template and self._inputs.usual_template.reasoning)

    def submit(
        self,
        prompt: Prompt | Completion,
        *,
        owner: object = "",
        share_drafts: object = True,
        **options: object,
    ) -> Handle:
        """Queue a prompt, or a list of messages. `options` hold for this request only.

        Bad input raises here. The answer is written in the background, whether or not anybody reads it.
        It shares cached prompts only with requests of the same `owner`, and drafts too if `share_drafts`.
        None stands for the default owner, with no drafts shared.
        """
        if not (owner is None or isinstance(owner, str)):
            raise InputError("owner must be text or None: give a name such as the user's.")
        if not isinstance(share_drafts, bool):
            raise InputError("share_drafts must be True or False: give one of the two.")
        with self._open():
            handle = Handle(output := self._prepare(prompt, options), self._pair.loop, self._notes, self)
            output.job.owner, output.job.shares_drafts = owner or "", share_drafts and owner is not None
            try:
                self._pair.loop.submit(output.job)
            except BaseException:
                handle.cancel()
                raise
            return handle

    def generate(self, prompt: Prompt, **options: object) -> Reply:
        """Submit a request, and wait for its reply."""
        return self.submit(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: object) -> Stream:
        """Submit a request that keeps pace with its reader, and stops if the stream is dropped."""
        return Stream(self.submit(prompt, **options))

    async def agenerate(self, prompt: Prompt, **options: object) -> Reply:
        """`generate` for asyncio. Cancelling it stops the request."""
        stream = self.astream(prompt, **options)
        async for _ in stream:
            pass
        return stream.reply

    def astream(self, prompt: Prompt, **options: object) -> AsyncStream:
        """`stream` for asyncio."""
        return AsyncStream(lambda: self.stream(prompt, **options))

    def validate(self, prompt: Prompt, **options: object) -> None:
        """Raise whatever `submit` would, without starting a request."""
        with self._open():
            self._prepare(prompt, options)

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `submit` would read for the same arguments, template included."""
        with self._open():
            return self._inputs.encode(self._request(prompt, options)).tokens

    def count_tokens(self, prompt: Prompt | Completion, **options: object) -> int:
        """The length of a prompt, even of one that is too long for the context."""
        with self._open():
            return len(self._inputs.encode(self._request(prompt, options), must_fit=False).tokens)

    def encode(self, text: str, *, with_bos: bool = False, parse_control: bool = False) -> list[int]:
        """The ids of a bare text. `with_bos` starts them as a prompt would be started."""
        check_text(text)
        with self._open():
            vocabulary = self._pair.main.weights.vocabulary
            first = [vocabulary.leading_token] if with_bos and vocabulary.leading_token is not None else []
            return first + vocabulary.tokenize(text, parse_control=parse_control)

    def decode(self, tokens: Sequence[int]) -> bytes:
        """The bytes of some ids. A control token gives its name."""
        with self._open():
            vocabulary = self._pair.main.weights.vocabulary
            if not all(0 <= token < vocabulary.size for token in tokens):
                raise InputError(f"An id is no token of this model: use 0 to {vocabulary.size - 1}.")
            pieces = {
                token: vocabulary.piece(token) or vocabulary.name(token).encode() for token in {*tokens}
            }
        return b"".join(map(pieces.__getitem__, tokens))

    def with_model_defaults(self, settings: Settings) -> Settings:
        """Fill in the sampling options that `settings` leave to the model."""
        return settings.with_defaults(self._pair.sampling_defaults)

    def reset(self) -> None:
        """Forget all that has been read and learnt, so that the next request runs as the first one did."""
        if not self._is_closed:
            with self._open():
                self._pair.reset()

    def close(self) -> None:
        """Stop every request, and free the models."""
        self._is_closed = True
        caller = _this_thread()
        with self._closing:
            while any(other[0] == caller[0] for other in self._callers - {caller}):
                time.sleep(0.001)
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Whoever pressed Ctrl-C does not want to wait for the disk.
        if kind and not issubclass(kind, Exception):
            self._pair.prompt_cache.is_written = False
        self.close()

    def _load(self, settings: Settings, reporter: Reporter, batch_size: int) -> None:
        check_options(settings)
        notes = Notes(reporter)
        pair = LoadedPair(settings, pair_to_load(settings, notes), notes, batch_size)
        self._attach(pair, settings, notes, pair.close)

    def _attach(
        self, pair: LoadedPair, settings: Settings, notes: Notes, release: Callable[[], None]
    ) -> None:
        self._pair, self._settings, self._notes, notes.of_pair = pair, settings, notes, pair.notes
        self._is_closed, self._closing = False, threading.RLock()
        self._callers: set[tuple[int, int]] = set()
        """The threads that are preparing a request. They use the vocabulary, so `close` waits for them."""
        with ExitStack() as undo:
            undo.callback(notes.flush)
            undo.callback(release)
            notes.flush()
            self._inputs = InputProcessor(pair, settings, notes)
            self._resources = undo.pop_all()

    def _request(self, prompt: Prompt | Completion, options: Mapping[str, object]) -> Request:
        return Request.of(prompt, self.with_model_defaults(request_settings(self._settings, options)))

    def _prepare(self, prompt: Prompt | Completion, options: Mapping[str, object]) -> Output:
        self._pair.main.weights.check()  # Every pass checks this too, but here it fails sooner.
        output = self._inputs.prepare(request := self._request(prompt, options))
        self._pair.ready_drafters(request.settings, output.job.prompt_length, self._notes)
        return output

    @contextmanager
    def _open(self) -> Iterator[None]:
        """Keeps the engine open. It takes no lock, so a large request holds up no other."""
        caller = _this_thread()
        if self._pair.loop.is_orphan or any(other[0] != caller[0] for other in self._callers.copy()):
            raise forked_while_busy()
        try:
            self._callers.add(caller)
            if self._is_closed:
                raise RunError("This engine is closed: make a new one.")
            yield
        finally:
            self._callers.discard(caller)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
