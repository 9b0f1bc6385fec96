"""The server's side of the engine: a bounded queue of answers that are written whether or not they are read.

So a slow reader holds nobody up. What it has not read waits in memory, and is at most a context long.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

from draftline.engine.embeddings import Embeddings
from draftline.engine.engine import Engine
from draftline.engine.handle import Handle
from draftline.errors import InputError, TooLongError
from draftline.server.catalog import Catalog, Served
from draftline.server.metrics import Metrics
from draftline.server.problems import RefusedError, stopping
from draftline.server.protocols.exchange import Exchange
from draftline.server.protocols.items import RecentItems
from draftline.server.protocols.tools import loosen
from draftline.settings.schema import MAX_SEED

T = TypeVar("T")

_OF_REASONING = ("think", "reasoning_effort", "reasoning_budget")
_THREADS = 16
_PATIENCE_SECONDS = 60
"""How long a request waits for busy models to give up the memory that its own model needs."""


class Service:
    """Only the event loop's thread changes it. `most` answers may be running or waiting."""

    def __init__(
        self, default: Served, most: int, catalog: Catalog | None = None, embeddings: Embeddings | None = None
    ) -> None:
        self.embeddings, self.embedding_turn, self.items = embeddings, asyncio.Lock(), RecentItems()
        self.default, self._catalog, self.metrics = default, catalog, Metrics()
        self._opening: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.threads = ThreadPoolExecutor(_THREADS, "draftline-server")
        self.is_stopping = self._has_stopped = False
        self._most = most
        self._preparing = 0
        """The answers that have a place in the queue, but no handle in `_handles` yet."""
        self._handles: set[Handle] = set()

    @property
    def counts(self) -> tuple[int, int]:
        """The number of answers that are running, and the number that wait."""
        unfinished = [one for one in self._handles.copy() if not one.done()]  # Another thread may ask too.
        running = sum(one.output.tally.unread is not None for one in unfinished)
        return running, self._preparing + len(unfinished) - running

    def model_named(self, name: object) -> Served:
        """Returns the model that a request's `model` picks. Call it in a thread, as also `models`."""
        if self._catalog and isinstance(name, str) and name != self.default.name:
            return self._catalog.named(name.removesuffix(":latest")) or self.default
        return self.default

    def models(self) -> list[Served]:
        others = self._catalog.offered() if self._catalog else []
        return [self.default, *(one for one in others if one.name != self.default.name)]

    @asynccontextmanager
    async def submitted(self, exchange: Exchange, model: Served) -> AsyncIterator[list[Handle]]:
        """Yields a handle for each answer. Those that have not ended are cancelled afterwards."""
        self.record_ended()
        if self.is_stopping:
            raise stopping()
        wanted, taken = len(exchange.prompts) * exchange.choices, sum(self.counts)
        if taken and taken + wanted > self._most:
            raise RefusedError(
                429, f"The queue of {self._most} answers is full: try again, or raise --max-queue."
            )
        handles: list[Handle] = []
        with ExitStack() as held:
            self._preparing += wanted
            try:
                engine = await self._engine_of(model, held)
                await self.in_thread(lambda: handles.extend(_submit_each(engine, exchange)))
            finally:
                self._handles.update(handles)
                self._preparing -= wanted
                for handle in handles:
                    held.callback(handle.cancel)
            if self._has_stopped:
                raise stopping()
            yield handles

    def record_ended(self) -> None:
        """Adds the answers that have ended to the metrics, and forgets them."""
        for handle in [one for one in self._handles if one.done()]:
            self._handles.remove(handle)
            self.metrics.record(handle.output)

    def end_all(self) -> None:
        self.is_stopping = self._has_stopped = True
        for handle in self._handles:
            handle.cancel()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Runs work that takes longer for a larger request, so that no other client waits for it."""
        return await asyncio.get_running_loop().run_in_executor(self.threads, work)

    async def with_engine(self, model: Served, work: Callable[[Engine], T]) -> T:
        with ExitStack() as held:
            return await self.in_thread(partial(work, await self._engine_of(model, held)))

    async def count_tokens(self, exchange: Exchange, model: Served) -> int:
        return await self.with_engine(
            model,
            lambda engine: _leniently(partial(engine.count_tokens, exchange.prompts[0]), engine, exchange),
        )

    async def _engine_of(self, served: Served, held: ExitStack) -> Engine:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        async with self._opening[served.name]:  # Requests that wait for one model take up only one thread.
            return await self.in_thread(lambda: held.enter_context(served.open(deadline)))


def _submit_each(engine: Engine, exchange: Exchange) -> Iterator[Handle]:
    """Submits a request for each choice. The seeds of a prompt's choices count up from the first."""
    submit = partial(engine.submit, owner=exchange.owner, share_drafts=exchange.may_be_kept)
    for prompt in exchange.prompts:
        yield (first := _leniently(partial(submit, prompt), engine, exchange))
        for at in range(1, exchange.choices):
            seed = (first.output.job.sampler.seed + at) % (MAX_SEED + 1)
            yield submit(prompt, **_options(engine, exchange) | {"seed": seed})


def _leniently(call: Callable[..., T], engine: Engine, exchange: Exchange) -> T:
    """Calls it with the request's options, and once more if a tool's schema has to be loosened first."""
    try:
        return call(**_options(engine, exchange))
    except InputError as error:
        if isinstance(error, TooLongError) or not loosen(exchange.fields, engine.context_size):
            raise
    return call(**_options(engine, exchange))


def _options(engine: Engine, exchange: Exchange) -> dict[str, object]:
    unusable = () if engine.can_reason else _OF_REASONING  # Clients send these to any model.
    options = exchange.options | ({"template_variables": None} if exchange.options.get("raw") else {})
    return {name: value for name, value in options.items() if name not in unusable or value is None}
