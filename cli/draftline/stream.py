"""One request in flight: the loop's tokens become text, and then a `Reply`."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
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
    ) -> None:
        self.source: str | None = None
        """The drafter that foresaw the latest piece, if one did."""
        self._reply: Reply | None = None
        self._superseded = False
        self.tally = Tally()
        self._text: list[str] = []
        self._unreleased: deque[tuple[int, str | None]] = deque()
        """The length and the source of each token's text."""
        self._pieces = self._run(loop, prompt, settings, piece, kernels)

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
    ) -> Generator[str, None, None]:
        room = loop.main.context_size - len(prompt)
        streamer, tally = TextStreamer(settings.stop), self.tally
        tokens: list[int] = []
        start = first = last = loop.clock()
        with closing(loop.run(prompt, min(room, settings.max_tokens or room), tally)) as source:
            for token in source:
                last = loop.clock()
                first = first if tokens else last
                tokens.append(token.id)
                if token.id not in loop.end_tokens:
                    before, ready = streamer.decoded, streamer.push(piece(token.id))
                    self._unreleased.append((streamer.decoded - before, token.source))
                    yield from self._release(ready)
                if streamer.stopped:
                    break

        reason: FinishReason = "length" if len(tokens) == settings.max_tokens else "context"
        if streamer.stopped or tokens[-1] in loop.end_tokens:
            reason = "stop"
        yield from self._release(streamer.finish())
        self._reply = Reply(
            text="".join(self._text),
            tokens=tokens,
            finish_reason=reason,
            seed=loop.sampler.seed,
            strategy=settings.strategy,
            accept=settings.accept,
            kernels=kernels,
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

    def _release(self, text: str) -> Iterator[str]:
        """Text that was held back may be of several tokens, and each piece has one source."""
        while text:
            length, self.source = self._unreleased.popleft()
            if length > len(text):
                self._unreleased.appendleft((length - len(text), self.source))
            if length:
                self._text.append(text[:length])
                yield text[:length]
                text = text[length:]
