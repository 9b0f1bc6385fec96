"""The server's side of the engine: a bounded queue of answers that are written whether or not they are read.

So a slow reader holds nobody up. What it has not read waits in memory, and is at most a context long.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from draftline.engine.answer import Answer
from draftline.engine.desk import Desk
from draftline.engine.reply import Reply
from draftline.engine.request import Request
from draftline.errors import WorkerError
from draftline.server.metrics import Metrics
from draftline.server.problems import RefusedError, stopping
from draftline.server.protocols.exchange import Exchange
from draftline.settings.schema import MAX_SEED
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Piece

Event = tuple[int, Piece | CallPiece | Reply]
"""The number of a choice, and its next piece. Its `Reply` comes last."""

_OF_REASONING = ("think", "reasoning_effort", "reasoning_budget")


class Service:
    """Only the event loop's thread uses it. `most` answers may be running or waiting."""

    def __init__(self, desk: Desk, model: str, most: int) -> None:
        self.desk, self.model, self.metrics = desk, model, Metrics()
        self.is_stopping = False
        self.on_lost_worker: Callable[[WorkerError], None] = lambda error: None
        self._most = most
        self._orders: set[Order] = set()
        # Templates and schemas take time. On one thread, they cannot crowd out the passes.
        self._preparing = ThreadPoolExecutor(1, "draftline-prepare")

    @property
    def counts(self) -> tuple[int, int]:
        """The number of answers that are running, and the number that wait."""
        orders = [*self._orders]  # With a copy, another thread may ask too.
        running = sum(
            not answer.has_ended and answer.tally.unread is not None
            for order in orders
            for answer in order.answers
        )
        return running, sum(order.unfinished for order in orders) - running

    def admit(self, exchange: Exchange) -> "Order":
        order = Order(self, exchange)
        if self.is_stopping:
            raise stopping()
        if (taken := sum(one.unfinished for one in self._orders)) and taken + order.unfinished > self._most:
            raise RefusedError(
                429, f"The queue of {self._most} answers is full: try again, or raise --max-queue."
            )
        self._orders.add(order)
        return order

    def settle(self, order: "Order") -> None:
        """Frees an order's places, once all of its answers have ended."""
        if order in self._orders:
            self._orders.remove(order)
            for answer in order.answers:
                self.metrics.record(answer)

    def end_all(self) -> None:
        self.is_stopping = True
        for order in [*self._orders]:
            order.cancel()

    async def prepared(self, exchange: Exchange) -> list[Answer]:
        def prepare() -> list[Answer]:
            return [self.desk.prepare(request) for request in self._requests(exchange)]

        return await asyncio.get_running_loop().run_in_executor(self._preparing, prepare)

    async def count_tokens(self, exchange: Exchange) -> int:
        def count() -> int:
            return len(self.desk.tokenize(self._requests(exchange)[0], must_fit=False))

        return await asyncio.get_running_loop().run_in_executor(self._preparing, count)

    def _requests(self, exchange: Exchange) -> list[Request]:
        """Makes a request for each choice. The seeds of a prompt's choices count up from the first."""
        options = exchange.options
        if not self.desk.runtime.can_reason:  # Clients send these to any model.
            options = {
                name: value for name, value in options.items() if name not in _OF_REASONING or value is None
            }
        return [
            replace(
                first,
                settings=replace(first.settings, seed=((first.settings.seed or 0) + at) % (MAX_SEED + 1)),
            )
            for first in (self.desk.request(prompt, options) for prompt in exchange.prompts)
            for at in range(exchange.choices)
        ]


class Order:
    """The answers of one HTTP request."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        self.answers: list[Answer] = []
        self._service, self._exchange = service, exchange
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._is_woken = self._is_cancelled = False

    @property
    def unfinished(self) -> int:
        if not self.answers:
            return len(self._exchange.prompts) * self._exchange.choices
        return sum(not answer.has_ended for answer in self.answers)

    async def start(self) -> None:
        answers = await self._service.prepared(self._exchange)
        if self._is_cancelled:
            raise stopping()
        self._exchange.answers = self.answers = answers
        for answer in answers:
            answer.notify = self._notify
            self._service.desk.begin(answer, is_followed=self._exchange.is_streamed)

    async def replies(self) -> list[Reply]:
        while self.unfinished and not self._is_cancelled:
            await self._changed.wait()
            self._changed.clear()
        return [self._reply(answer) for answer in self.answers]

    async def events(self, patience: float) -> AsyncIterator[list[Event]]:
        """Yields lists of new events, and an empty one after a silence of `patience` seconds."""
        unfinished, deadline = dict(enumerate(self.answers)), self._loop.time() + patience
        while unfinished:
            self._changed.clear()
            events: list[Event] = []
            for choice, answer in [*unfinished.items()]:
                has_ended = answer.has_ended  # Asked first, as the last pieces come before the end.
                events += ((choice, answer.unread.popleft()) for _ in range(len(answer.unread)))
                if has_ended or self._is_cancelled:
                    events.append((choice, self._reply(unfinished.pop(choice))))
            if events or self._loop.time() >= deadline:
                yield events
                deadline = self._loop.time() + patience
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await self._changed.wait()

    def cancel(self) -> None:
        """Stops the answers that have not ended, which frees their places."""
        for answer in self.answers:
            if not answer.has_ended:
                self._service.desk.cancel(answer)
        self._is_cancelled = bool(self.unfinished)
        self._on_change()

    def _reply(self, answer: Answer) -> Reply:
        if not answer.has_ended or answer.job.cancelled:
            raise stopping()
        try:
            return answer.result()
        except WorkerError as error:
            self._service.on_lost_worker(error)
            raise

    def _notify(self) -> None:
        """The thread that makes the passes calls this. It wakes the event loop at most once a round."""
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._on_change)

    def _on_change(self) -> None:
        self._is_woken = False
        self._changed.set()
        if all(answer.has_ended for answer in self.answers):
            self._service.settle(self)
            for answer in self.answers:  # Or the two would keep each other alive until a garbage collection.
                answer.notify = answer.changed.ring
