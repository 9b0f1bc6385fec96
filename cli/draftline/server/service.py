"""The server's side of the engine: a bounded queue of answers that are written whether or not they are read.

So a slow reader holds nobody up. What it has not read waits in memory, and is at most a context long.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from draftline.engine.engine import Engine
from draftline.engine.handle import Handle
from draftline.engine.reply import Reply
from draftline.errors import WorkerError
from draftline.server.metrics import Metrics
from draftline.server.problems import RefusedError, stopping
from draftline.server.protocols.exchange import Exchange
from draftline.settings.schema import MAX_SEED
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span

T = TypeVar("T")

Event = tuple[int, Span | CallPiece | Reply]
"""The number of a choice, and its next piece. Its `Reply` comes last."""

_OF_REASONING = ("think", "reasoning_effort", "reasoning_budget")
_PREPARING_THREADS = 16


class Service:
    """Only the event loop's thread uses it. `most` answers may be running or waiting."""

    def __init__(self, engine: Engine, model: str, most: int) -> None:
        self.engine, self.model, self.metrics = engine, model, Metrics()
        self.is_stopping = False
        self.on_lost_worker: Callable[[WorkerError], None] = lambda error: None
        self._most = most
        self._orders: set[Order] = set()
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "draftline-prepare")

    @property
    def counts(self) -> tuple[int, int]:
        """The number of answers that are running, and the number that wait."""
        orders = [*self._orders]  # With a copy, another thread may ask too.
        running = sum(
            not handle.done() and handle.output.tally.unread is not None
            for order in orders
            for handle in order.handles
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
            for handle in order.handles:
                self.metrics.record(handle.output)

    def end_all(self) -> None:
        self.is_stopping = True
        for order in [*self._orders]:
            order.cancel()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Runs work that takes longer for a larger request, so that no other client waits for it."""
        return await asyncio.get_running_loop().run_in_executor(self._preparing, work)

    def count_tokens(self, exchange: Exchange) -> int:
        return self.engine.count_tokens(exchange.prompts[0], **self._options(exchange))

    def submit_each(self, exchange: Exchange) -> Iterator[Handle]:
        """Submits a request for each choice. The seeds of a prompt's choices count up from the first."""
        options = self._options(exchange)
        for prompt in exchange.prompts:
            yield (first := self.engine.submit(prompt, **options))
            for at in range(1, exchange.choices):
                seed = (first.output.job.sampler.seed + at) % (MAX_SEED + 1)
                yield self.engine.submit(prompt, **options | {"seed": seed})

    def _options(self, exchange: Exchange) -> dict[str, object]:
        unusable = () if self.engine.can_reason else _OF_REASONING  # Clients send these to any model.
        return {
            name: value for name, value in exchange.options.items() if name not in unusable or value is None
        }


class Order:
    """The answers of one HTTP request."""

    def __init__(self, service: Service, exchange: Exchange) -> None:
        self.handles: list[Handle] = []
        self._service, self._exchange = service, exchange
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._is_woken = self._is_cancelled = False

    @property
    def unfinished(self) -> int:
        wanted = len(self._exchange.prompts) * self._exchange.choices
        return wanted - sum(handle.done() for handle in self.handles)

    async def start(self) -> None:
        await self._service.in_thread(self._submit)
        if self._is_cancelled:
            raise stopping()
        self._exchange.outputs = [handle.output for handle in self.handles]
        for handle in self.handles:
            handle.watch(self._notify, pieces=self._exchange.is_streamed)

    def _submit(self) -> None:
        for handle in self._service.submit_each(self._exchange):
            self.handles.append(handle)
            if self._is_cancelled:  # `cancel` may have missed this one.
                handle.cancel()
                return

    async def replies(self) -> list[Reply]:
        while self.unfinished and not self._is_cancelled:
            await self._changed.wait()
            self._changed.clear()
        return [self._reply(handle) for handle in self.handles]

    async def events(self, patience: float) -> AsyncIterator[list[Event]]:
        """Yields lists of new events, and an empty one after a silence of `patience` seconds."""
        unfinished, deadline = dict(enumerate(self.handles)), self._loop.time() + patience
        while unfinished:
            self._changed.clear()
            events: list[Event] = []
            for choice, handle in [*unfinished.items()]:
                has_ended = handle.done()  # Asked first, as the last pieces come before the end.
                events += ((choice, part) for part in iter(handle.poll, None))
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
        self._is_cancelled = bool(self.unfinished)
        for handle in self.handles:
            handle.cancel()
            handle.watch(self._notify)
        self._on_change()

    def _reply(self, handle: Handle) -> Reply:
        if not handle.done() or handle.output.outcome is None:
            raise stopping()
        try:
            return handle.result()
        except WorkerError as error:
            self._service.on_lost_worker(error)
            raise

    def _notify(self) -> None:
        """The engine loop calls this. It wakes the event loop at most once a round."""
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._on_change)

    def _on_change(self) -> None:
        self._is_woken = False
        self._changed.set()
        if (self._is_cancelled or not self.unfinished) and all(handle.done() for handle in self.handles):
            self._service.settle(self)
