"""One request in flight: the loop's tokens become text, and then a `Reply`."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Self

from draftline.errors import RunError
from draftline.reply import FinishReason, Reply
from draftline.settings.schema import Settings
from draftline.speculation.loop import Loop, Tally
from draftline.text.streaming import THINK, Piece, TextStreamer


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
        width_matters: Callable[[], bool] = lambda: True,
    ) -> None:
        """`width_matters` is asked at the end: whether a pass's width may have changed its bits."""
        self._width_matters = width_matters
        self.tally = Tally()
        self._reply: Reply | None = None
        self._superseded = False
        self._pieces = self._run(loop, prompt, settings, piece, kernels)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if not piece.thinking)

    def pieces(self) -> Iterator[Piece]:
        """The same stream in more detail, thinking included."""
        while not self._superseded:
            if (piece := next(self._pieces, None)) is None:
                return
            yield piece
        raise RunError("This stream was cut off by a newer request, or by closing: read one at a time.")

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
    ) -> Generator[Piece, None, None]:
        room = loop.main.context_size - len(prompt)
        opened = b"".join(map(piece, prompt[-16:])).rstrip().endswith(THINK.encode())
        streamer = TextStreamer(settings.stop, None if settings.raw or settings.constrained else opened)
        tally = self.tally
        tokens: list[int] = []
        pieces: list[Piece] = []
        start = first = last = loop.clock()
        with closing(loop.run(prompt, min(room, settings.max_tokens or room), tally)) as source:
            for token in source:
                last = loop.clock()
                first = first if tokens else last
                tokens.append(token.id)
                if token.id not in loop.end_tokens:
                    pieces += (ready := streamer.push(piece(token.id), token.source))
                    yield from ready
                if streamer.stopped:
                    break

        pieces += (ready := streamer.finish())
        yield from ready
        reason: FinishReason = "length" if len(tokens) == settings.max_tokens else "context"
        if streamer.stopped or tokens[-1] in loop.end_tokens:
            reason = "stop"
        self._reply = Reply(
            text="".join(one.text for one in pieces if not one.thinking),
            thinking="".join(one.text for one in pieces if one.thinking),
            tokens=tokens,
            finish_reason=reason,
            seed=loop.sampler.seed,
            strategy=settings.strategy,
            accept=settings.accept,
            kernels=kernels,
            repeatable=settings.accept == "exact" and not self._width_matters(),
            prompt_tokens=len(prompt),
            cached_tokens=tally.cached,
            rounds=len(tally.passes) - 1,
            drafted=tally.drafted.total(),
            accepted=tally.accepted.total(),
            drafters={
                name: {"drafted": count, "accepted": tally.accepted[name]}
                for name, count in sorted(tally.drafted.items())
            },
            prompt_seconds=first - start,
            decode_seconds=last - first,
        )
