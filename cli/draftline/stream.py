"""One request in flight: the loop's tokens become text, and then a `Reply`."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Self

from draftline.errors import RunError
from draftline.reply import FinishReason, Reply
from draftline.settings.schema import Settings
from draftline.speculation.loop import Loop, Tally
from draftline.text.streaming import TextStreamer


class Stream:
    """Yields the answer as text, piece by piece. When that is exhausted, `reply` is the whole of it."""

    def __init__(
        self,
        loop: Loop,
        prompt: Sequence[int],
        settings: Settings,
        *,
        piece: Callable[[int], bytes],
        kernels: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._reply: Reply | None = None
        self._superseded = False
        self._pieces = self._run(loop, prompt, settings, piece, kernels, clock)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self._superseded:
            raise RunError("This stream was cut off by a newer request, or by closing: read one at a time.")
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        if self._reply is None:
            raise RunError("The stream has not ended, so there is no reply: read all of it first.")
        return self._reply

    def close(self) -> None:
        """Stop early. The engine is ready for its next request with or without this."""
        self._pieces.close()

    def _supersede(self) -> None:
        self._superseded = self._reply is None
        self.close()

    def _run(
        self,
        loop: Loop,
        prompt: Sequence[int],
        settings: Settings,
        piece: Callable[[int], bytes],
        kernels: bool,
        clock: Callable[[], float],
    ) -> Generator[str, None, None]:
        room = loop.main.context_size - len(prompt)
        streamer, tally = TextStreamer(settings.stop), Tally()
        tokens: list[int] = []
        text: list[str] = []
        start = first = last = clock()
        with closing(loop.run(prompt, min(room, settings.max_tokens or room), tally)) as source:
            for token in source:
                last = clock()
                first = first if tokens else last
                tokens.append(token.id)
                if token.id not in loop.end_tokens and (ready := streamer.push(piece(token.id))):
                    text.append(ready)
                    yield ready
                if streamer.stopped:
                    break

        reason: FinishReason = "length" if len(tokens) == settings.max_tokens else "context"
        if streamer.stopped or tokens[-1] in loop.end_tokens:
            reason = "stop"
        rest = streamer.finish()
        if rest:
            yield rest
        self._reply = Reply(
            text="".join(text) + rest,
            tokens=tokens,
            finish_reason=reason,
            seed=loop.sampler.seed,
            strategy=settings.strategy,
            accept=settings.accept,
            kernels=kernels,
            prompt_tokens=len(prompt),
            cached_tokens=tally.cached,
            rounds=tally.rounds,
            drafted=tally.drafted,
            accepted=tally.accepted,
            prompt_seconds=first - start,
            decode_seconds=last - first,
        )
