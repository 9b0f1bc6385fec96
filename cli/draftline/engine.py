"""The public API."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from draftline.answer import Answer
from draftline.errors import RunError
from draftline.placement.pair import fetch_pair
from draftline.reply import Reply
from draftline.reporting import Reporter
from draftline.request import Completion, Request
from draftline.runtime import Runtime
from draftline.settings.resolve import engine_settings, request_settings
from draftline.settings.schema import Settings
from draftline.stream import AsyncStream, Stream
from draftline.text.messages import Prompt
from draftline.text.streaming import Piece

__all__ = ["AsyncStream", "Engine", "Piece", "Stream", "pull"]

Profile = str | os.PathLike[str] | None


def pull(
    profile: Profile = None, *, reporter: Reporter | None = None, **options: object
) -> tuple[Path, Path | None]:
    """Download (and convert) a pair without loading it. Returns the main model's file and the draft's."""
    pair = fetch_pair(engine_settings(profile, options), reporter or Reporter(), with_draft=True)
    return pair.main.path, pair.draft.path if pair.draft else None


class Engine:
    """A loaded pair. Any number of threads and tasks may use it at once, and their requests share its passes.

    Options are the command line's long names, with underscores: `Engine(model="a.gguf", draft_max=8)`.
    """

    _is_closed: bool

    def __init__(
        self, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> None:
        self._start(engine_settings(profile, options), reporter or Reporter(), crowd=1)

    @classmethod
    def from_profile(
        cls, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> Self:
        """Load a profile, by name or path, with `options` on top. Models are downloaded if need be."""
        return cls(profile, reporter=reporter, **options)

    @classmethod
    def from_settings(cls, settings: Settings, reporter: Reporter, *, crowd: int = 1) -> Self:
        """Not public. For the commands, which have resolved their settings. See `Runtime` for `crowd`."""
        engine = cls.__new__(cls)
        engine._start(settings, reporter, crowd)
        return engine

    @property
    def context_size(self) -> int:
        """The most tokens of a prompt and its answer together."""
        return self._runtime.main.context_size

    @property
    def has_chat_template(self) -> bool:
        return bool(self._settings.chat_template or self._runtime.vocabulary.chat_template)

    def generate(self, prompt: Prompt, **options: object) -> Reply:
        """Answer a prompt, or a list of messages. `options` hold for this request only."""
        stream = self.stream(prompt, **options)
        try:
            for _ in stream:
                pass
        finally:
            stream.close()
        return stream.reply

    def stream(self, prompt: Prompt, **options: object) -> Stream:
        """Like `generate`, piece by piece.

        It cuts off this thread's earlier stream, if that is unfinished.
        """
        stream = self._stream(prompt, options)
        self._cut_off_own_stream()
        self._of_thread.stream = weakref.ref(stream)
        return stream

    async def agenerate(self, prompt: Prompt, **options: object) -> Reply:
        """`generate` for asyncio. Cancelling it stops the request."""
        stream = self.astream(prompt, **options)
        async for _ in stream:
            pass
        return stream.reply

    def astream(self, prompt: Prompt, **options: object) -> AsyncStream:
        """`stream` for asyncio. It cuts off no other, and is cut off by none."""
        return AsyncStream(lambda: self._stream(prompt, options))

    def submit(self, prompt: Prompt, **options: object) -> Answer:
        """Not public. Queue a request that goes on whether or not it is read."""
        answer = self.prepare(self.request(prompt, options))
        answer.waits_for_reader = answer.is_followed = False
        self.begin(answer)
        return answer

    # The same in steps, for the server. None of these is public.

    def request(self, prompt: Prompt | Completion, options: Mapping[str, object]) -> Request:
        return Request.of(prompt, self.with_model_defaults(request_settings(self._settings, options)))

    def prepare(self, request: Request) -> Answer:
        with self._open() as runtime:
            return runtime.prepare(request)

    def count_tokens(self, request: Request) -> int:
        """Even of a prompt that is too long."""
        with self._open() as runtime:
            return len(runtime.tokenize(request, must_fit=False))

    def begin(self, answer: Answer) -> None:
        """This and `cancel` never wait, not even for another thread's `prepare`."""
        if self._is_closed:
            raise RunError("This engine is closed: make a new one.")
        self._runtime.passes.submit(answer.job)

    def cancel(self, answer: Answer) -> None:
        self._runtime.passes.cancel(answer.job)

    @property
    def can_reason(self) -> bool:
        return self._runtime.can_reason

    @property
    def model_name(self) -> str:
        return self._runtime.model_name

    def with_model_defaults(self, settings: Settings) -> Settings:
        """Not public. What a request with these settings would run with."""
        return settings.with_defaults(self._runtime.sampling_defaults)

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `generate` would read for the same arguments, template included."""
        with self._open() as runtime:
            return runtime.tokenize(self.request(prompt, options))

    def reset(self) -> None:
        """Forget all that has been read and learnt, so that the next request runs as the first one did."""
        self._cut_off_own_stream()
        with self._lock:
            if not self._is_closed:
                self._runtime.reset()

    def close(self) -> None:
        with self._lock:
            for stream in [*self._streams]:
                stream._cut_off()
            if not self._is_closed:
                self._is_closed = True
                self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Whoever pressed Ctrl-C does not want to wait for the disk.
        if kind and not issubclass(kind, Exception):
            self._runtime.prompt_cache.is_written = False
        self.close()

    def _start(self, settings: Settings, reporter: Reporter, crowd: int) -> None:
        self._settings, self._reporter = settings, reporter
        self._runtime = Runtime(settings, reporter, crowd)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._of_thread = threading.local()
        self._is_closed = False

    @contextmanager
    def _open(self) -> Iterator[Runtime]:
        # After a fork, a thread that held the lock is gone, and would never release it.
        is_forked = os.getpid() != self._process
        if self._runtime.passes.is_orphan or (is_forked and not self._lock.acquire(blocking=False)):
            raise RunError("This process was forked while the engine was busy: make a new Engine in it.")
        if is_forked:
            self._process = os.getpid()
            self._lock.release()
        with self._lock:
            if self._is_closed:
                raise RunError("This engine is closed: make a new one.")
            yield self._runtime

    def _stream(self, prompt: Prompt, options: dict[str, object]) -> Stream:
        with self._open() as runtime:
            stream = Stream(
                runtime.prepare(self.request(prompt, options)), runtime.passes, self._reporter, self
            )
            self._streams.add(stream)
        return stream

    def _cut_off_own_stream(self) -> None:
        if (earlier := getattr(self._of_thread, "stream", None)) and (stream := earlier()):
            stream._cut_off()
