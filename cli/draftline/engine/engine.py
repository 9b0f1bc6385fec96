"""The public API."""

import os
import threading
import weakref
from pathlib import Path
from typing import Self

from draftline.engine.desk import Desk
from draftline.engine.reply import Reply
from draftline.engine.runtime import Runtime
from draftline.engine.stream import AsyncStream, Stream
from draftline.placement.pair import fetch_pair
from draftline.reporting import Reporter
from draftline.settings.resolve import engine_settings
from draftline.settings.schema import Settings
from draftline.text.detokenizer import Piece
from draftline.text.messages import Prompt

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

    def __init__(
        self, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> None:
        self._start(engine_settings(profile, options), reporter or Reporter(), batch_size=1)

    @classmethod
    def from_profile(
        cls, profile: Profile = None, *, reporter: Reporter | None = None, **options: object
    ) -> Self:
        """Load a profile, by name or path, with `options` on top. Models are downloaded if need be."""
        return cls(profile, reporter=reporter, **options)

    @property
    def context_size(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._runtime.main.context_size

    @property
    def has_chat_template(self) -> bool:
        return bool(self._desk.settings.chat_template or self._runtime.vocabulary.chat_template)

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
        """`stream` for asyncio. Unlike `stream`, it neither cuts off other streams nor is cut off by them."""
        return AsyncStream(lambda: self._stream(prompt, options))

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `generate` would read for the same arguments, template included."""
        return self._desk.tokenize(self._desk.request(prompt, options))

    def reset(self) -> None:
        """Forget all that has been read and learnt, so that the next request runs as the first one did."""
        self._cut_off_own_stream()
        with self._desk.lock:
            if not self._desk.is_closed:
                self._runtime.reset()

    def close(self) -> None:
        with self._desk.lock:
            for stream in [*self._streams]:
                stream._cut_off()
            if not self._desk.is_closed:
                self._desk.is_closed = True
                self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Whoever pressed Ctrl-C does not want to wait for the disk.
        if kind and not issubclass(kind, Exception):
            self._runtime.prompt_cache.is_written = False
        self.close()

    def _start(self, settings: Settings, reporter: Reporter, batch_size: int) -> None:
        self._reporter, self._runtime = reporter, Runtime(settings, reporter, batch_size)
        self._desk = Desk(self._runtime, settings)
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._of_thread = threading.local()

    def _stream(self, prompt: Prompt, options: dict[str, object]) -> Stream:
        with self._desk.opened():
            answer = self._desk.prepare(self._desk.request(prompt, options))
            self._streams.add(stream := Stream(answer, self._runtime.passes, self._reporter, self))
        return stream

    def _cut_off_own_stream(self) -> None:
        if (earlier := getattr(self._of_thread, "stream", None)) and (stream := earlier()):
            stream._cut_off()


def engine_with(settings: Settings, reporter: Reporter, *, batch_size: int = 1) -> Engine:
    """Makes an engine from settings that a command has already resolved. See `Runtime` for `batch_size`."""
    engine = Engine.__new__(Engine)
    engine._start(settings, reporter, batch_size)
    return engine


def desk_of(engine: Engine) -> Desk:
    """Returns the engine's desk, for commands that need more than the public API."""
    return engine._desk
