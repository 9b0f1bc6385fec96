"""The one decoding loop. Each step is one pass of the main model, for all the requests that are running.

A step admits the requests that fit, gives each that is still reading a chunk of its prompt, asks the proposer
for the drafts of the others, runs the pass, and lets each request commit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftline.decoding.job import Job, Pass
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import MAX_WIDTH, AbortedError, Rows
from draftline.decoding.proposal import Proposal
from draftline.decoding.proposer import Load, Proposer
from draftline.decoding.queue import Queue
from draftline.decoding.slot import Reading, Slot, shared_length

ALIGNMENT = 32
"""Where it can, a prompt's chunk ends at a multiple of this, which is the prompt cache's block size."""
_LAST_CHUNK = 48
"""If at most this many tokens would be left after a chunk, they join it, as they are not worth a pass."""

_EXPECTED_ANSWER = 128
"""The cells reserved for an answer on admission. A longer answer may make another request wait."""
_WORTH_WAITING_FOR = 8
"""If an earlier request is about to read this many tokens of a prompt, the later one waits to share them."""

# A prompt is stored on disk if it has this many tokens, and would take this long to read without a cache.
_SLOW_TOKENS, _SLOW_SECONDS = 128, 1.0


@dataclass(eq=False)
class _Running:
    job: Job
    slot: Slot
    borrowed: int
    """How many tokens of its history are in cells that another running job has, or will have."""
    is_writing: bool = False

    def advance(self) -> int:
        """Keeps the drafts that were accepted. Returns how many tokens of the history are yet to be read."""
        history = self.job.history
        return len(history) - self.slot.advance(history, len(history) - 1)

    def cells_until(self, length: int) -> int:
        return max(length - max(len(self.slot.tokens), self.borrowed), 0)


class Scheduler:
    """Only one thread at a time may use it: see `draftline.engine.loop`.

    `parallel` is the most requests that run at once. If it is None, the proposer decides.
    """

    def __init__(
        self, cache: KvCache, proposer: Proposer, clock: Callable[[], float], parallel: int | None = None
    ) -> None:
        self.cache, self.proposer, self.clock, self._parallel = cache, proposer, clock, parallel
        self._waiting = Queue()
        self._running: list[_Running] = []  # The oldest first.
        self._prompt_tokens, self._prompt_seconds = 0, 0.0

    @property
    def running(self) -> list[Job]:
        return [one.job for one in self._running]

    @property
    def jobs(self) -> list[Job]:
        return [*self.running, *self._waiting]

    @property
    def has_work(self) -> bool:
        is_storing = bool(self.cache.store and self.cache.store.has_work)
        return is_storing or any(job.cancelled or not job.listener.is_behind for job in self.jobs)

    def submit(self, job: Job) -> None:
        self._waiting.add(job)

    def step(self) -> None:
        try:
            self.drop_cancelled()
            self._admit()
            for one in self._running:
                if not one.is_writing:  # Another job may have read more of its prompt by now.
                    self.cache.reuse(one.slot, one.job.reusable)
            self._preempt()
            if active := [one for one in self._running if not one.job.listener.is_behind]:
                self._run(active)
            # A prompt is stored a block at a time, and never while a request waits for its first token.
            if self.cache.store and all(one.is_writing for one in self._running):
                self.cache.store.write_some(is_idle=not active)
        except AbortedError:
            pass
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Fails every running job, as all were in the step. If none is running, fails the waiting jobs."""
        if not self._running:
            for job in self._waiting:
                self._waiting.remove(job)
                job.finish(error)
        for one in [*self._running]:
            self._finish(one, error)

    def drop_cancelled(self) -> None:
        for job in self._waiting:
            if job.cancelled:
                self._waiting.remove(job)
                job.finish(None)
        for one in [one for one in self._running if one.job.cancelled]:
            self._finish(one)

    def _admit(self) -> None:
        while any(self._waiting) and (job := self._next_with_room()):
            if job.tally.unread is None:
                job.tally.started = self.clock()
                job.tally.differs_at = self.cache.first_difference(job.history, job.owner)
            borrowed = self._borrowed(job)
            slot = self.cache.acquire(job.reusable, job.owner)
            assert slot
            self._waiting.remove(job)
            self._running.append(_Running(job, slot, borrowed))
            job.tally.unread = len(job.history) - len(slot.tokens)
            self.proposer.join(job)

    def _next_with_room(self) -> Job | None:
        """Returns the next waiting job if it fits. Paused jobs are set aside to make room for it."""
        most = min(self._parallel or self.proposer.useful_requests(), self.cache.model.most_busy)
        paused = [one for one in self._running if one.job.listener.is_behind]
        if len(self._running) - len(paused) >= most:
            return None
        cached = [(slot.owner, slot.tokens) for slot in self.cache.slots]
        job = self._waiting.peek([*cached, *((one.owner, one.history) for one in self.running)])
        while job and self._running and not (len(self._running) < most and self._has_room_for(job)):
            if not paused:
                return None
            self._set_aside(paused.pop())
        return job

    def _has_room_for(self, job: Job) -> bool:
        def expected_end(job: Job) -> int:
            return min(job.end, len(job.history) + _EXPECTED_ANSWER + job.fixed_width)

        promised = sum(one.cells_until(expected_end(one.job)) for one in self._running)
        rows = sum(one.fixed_width for one in (job, *self.running))
        needed = expected_end(job) - self._borrowed(job)
        needed = max(needed, self.cache.cells_to_resume(job.reusable, job.owner))
        return rows <= MAX_WIDTH and promised + needed <= self.cache.room

    def _borrowed(self, job: Job) -> int:
        others = self.running if self.cache.model.can_branch else []
        return max((_shareable(other, job) for other in others), default=0)

    def _preempt(self) -> None:
        """While the cache is too full, sends jobs back to the queue: paused ones first, then the youngest.

        They read their histories again when there is room.
        """
        while len(self._running) > 1 and self.cache.room < sum(
            one.cells_until(len(one.job.history)) for one in self._running
        ):
            self._set_aside(max(reversed(self._running), key=lambda one: one.job.listener.is_behind))

    def _run(self, active: Sequence[_Running]) -> None:
        writers = [one for one in active if one.is_writing]
        roots = sum(one.advance() for one in writers)
        room = self.cache.room - roots
        chunks = self._chunks([one for one in active if not one.is_writing], room, writers)
        read = sum(reading.width for _, reading in chunks)
        self.proposer.read_prompts(
            {one.job: len(one.slot.tokens) + reading.width for one, reading in chunks}, len(self._running)
        )
        scored = len(writers) + sum(reading.outputs for _, reading in chunks)
        load = Load(
            len(writers) + read,
            roots + read,
            min(room - read, MAX_WIDTH - scored),
            self.cache.model.spare_leaves,
        )
        proposals = self.proposer.propose([one.job for one in writers], load)
        readings = [
            one.slot.scoring(one.job.history, 1, proposal.tokens, proposal.parents)
            for one, proposal in zip(writers, proposals, strict=True)
        ] + [reading for _, reading in chunks]

        began = self.clock()
        all_rows = self.cache.run(readings)
        width, seconds = sum(reading.width for reading in readings), self.clock() - began
        self.proposer.observe(all_rows[: len(writers)], width, seconds, had_prompts=bool(chunks))

        if chunks:
            self._prompt_tokens += width
            self._prompt_seconds += seconds
        for one, reading in chunks:
            if not one.job.tally.passes:
                one.job.tally.read += reading.width
            one.job.tally.unread = len(one.job.history) - len(one.slot.tokens)
        everyone = [*zip(writers, proposals, strict=True), *((one, Proposal()) for one, _ in chunks)]
        for (one, proposal), rows in zip(everyone, all_rows, strict=True):
            if one.job.is_scoring_prompt:
                rows = one.job.score_prompt(rows, len(one.slot.tokens) - len(rows))
            if len(rows):
                self._commit(one, rows, proposal, Pass(width, seconds, proposal.depth))

    def _chunks(
        self, readers: Sequence[_Running], room: int, writers: Sequence[_Running]
    ) -> list[tuple[_Running, Reading]]:
        """Returns the prompt chunks for this pass: half as much if other jobs are writing."""
        quota = self.cache.model.chunk_size // (2 if writers else 1)
        spare_rows = MAX_WIDTH - len(readers) - sum(one.job.fixed_width for one in writers)
        chunks: list[tuple[_Running, Reading]] = []
        for at, one in enumerate(readers):
            if quota <= 0 or room <= 0:
                break
            history, start = one.job.history, len(one.slot.tokens)
            coming = (_shareable(other.job, one.job) for other in readers[:at])
            if max(coming, default=0) >= start + _WORTH_WAITING_FOR:
                continue
            end = max((start + quota) // ALIGNMENT, start // ALIGNMENT + 1) * ALIGNMENT
            end = min(len(history) if len(history) - end <= _LAST_CHUNK else end, start + room)
            if scores_all := one.job.is_scoring_prompt:
                end = min(end, start + 1 + spare_rows)
                spare_rows -= end - start - 1
            is_last = end == len(history)
            outputs = end - start if scores_all else int(is_last)
            chunks.append((one, Reading(one.slot, history[start:end], outputs, more=not is_last)))
            quota, room = quota - (end - start), room - (end - start)
        return chunks

    def _commit(self, one: _Running, rows: Rows, proposal: Proposal, this: Pass) -> None:
        one.is_writing, one.borrowed = True, 0
        try:
            goes_on = one.job.commit(rows, proposal, this, self.clock())
        except Exception as error:  # Such as a dead end in its grammar. The other jobs go on.
            self._finish(one, error)
            return
        if goes_on:
            one.advance()
        else:
            self._finish(one)

    def _finish(self, one: _Running, error: Exception | None = None) -> None:
        job = one.job
        job.finish(error)
        seconds = job.prompt_length * self._prompt_seconds / max(self._prompt_tokens, 1)
        self._leave(one, store=not error and job.prompt_length >= _SLOW_TOKENS and seconds >= _SLOW_SECONDS)

    def _set_aside(self, one: _Running) -> None:
        self._leave(one, store=False)
        self._waiting.add(one.job, first=True)

    def _leave(self, one: _Running, *, store: bool) -> None:
        self._running.remove(one)
        self.cache.release(one.slot, one.job.history, store=store)
        self.proposer.leave(one.job, store=store)


def _shareable(source: Job, job: Job) -> int:
    """Returns how many tokens `job` need not read once `source` has."""
    return shared_length(source.history, job.reusable) if source.owner == job.owner else 0
