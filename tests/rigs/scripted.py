"""Scripted models. Their logits depend on all that is in their cache, so a bad rollback shows."""

import zlib
from array import array
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import count
from unittest.mock import Mock

import numpy as np

from draftline import Reporter
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.sampler import Sampler
from draftline.decoding.scheduler import Scheduler
from draftline.drafting.drafters.draft_model import DraftModel
from draftline.drafting.planner import Planner
from draftline.drafting.planner_state import Priors
from draftline.engine.handle import Handle
from draftline.engine.notes import Notes
from draftline.engine.output import ModelFacts, Output
from draftline.engine.stream import Stream
from draftline.settings.schema import Settings
from draftline.text.detokenizer import Detokenizer

VOCAB = 257
END = 256
PROMPT = [1, 2, 0]


@dataclass
class _Slot:
    tokens: list = field(default_factory=list)
    cells: list = field(default_factory=list)
    parents: list = field(default_factory=list)
    settled: int = 0

    def hold(self, source, length, path=()):
        """Keeps the first `length` cells of `source` and then those of `path`, which must form a chain."""
        assert length <= len(source.tokens)
        unsettled = [*range(min(source.settled, length), length), *path]
        above = [min(source.settled, length) - 1, *unsettled]
        assert [source.parents[cell] for cell in unsettled] == above[:-1], "not a chain"
        self.tokens = source.tokens[:length] + [source.tokens[at] for at in path]
        self.cells = source.cells[:length] + [source.cells[at] for at in path]
        self.settled, self.parents = len(self.tokens), list(range(-1, len(self.tokens) - 1))

    def down_to(self, cell):
        below = []
        while cell >= self.settled:
            below.insert(0, self.tokens[cell])
            cell = self.parents[cell]
        return self.tokens[: self.settled] + below


class ScriptedModel:
    """Refuses whatever would abort llama.cpp, and reuses its logits buffer as llama.cpp does.

    A pass takes `cost(width)` seconds, on no clock but `seconds`. `cache` is the latest slot's tokens.
    """

    can_branch, most_slots, chunk_size, spare_leaves, longest_shared_draft = True, 96, 128, 255, 256
    was_cold = False

    @property
    def most_busy(self):
        return self.most_slots

    def rest(self, slot):
        pass

    def __init__(self, script, *, context_size=512, vocab_size=VOCAB, cost=lambda width: 1, cells=0):
        self.script, self.context_size, self.vocab_size = script, context_size, vocab_size
        self.cost, self.cells = cost, cells or context_size
        self.widths, self.batch_sizes, self.seconds = [], [], 0
        self._slots, self._latest, self._numbers = {}, _Slot(), count()
        self._buffer, self._rows_used = np.empty((256, vocab_size), np.float32), 0

    @property
    def cache(self):
        return self._latest.tokens

    def open_slot(self):
        assert len(self._slots) < self.most_slots
        self._slots[number := next(self._numbers)] = _Slot()
        return number

    def close_slot(self, slot):
        del self._slots[slot]

    def usable(self, slot, length):
        return length

    def share(self, source, target, length):
        self._slots[target].hold(self._slots[source], length)

    def extend(self, reads):
        assert sum(read.outputs for read in reads) <= 256
        assert len({read.slot for read in reads}) == len(reads)
        self.widths.append(sum(len(read.tokens) for read in reads))
        self.batch_sizes.append(len(reads))
        self.seconds += self.cost(self.widths[-1])
        self._buffer[: self._rows_used].fill(np.nan)
        rows = count()
        for number, tokens, start, outputs, parents, *_ in reads:
            slot = self._latest = self._slots[number]
            assert start == len(slot.tokens), "a gap or an overlap in the cache"
            assert outputs <= len(tokens) <= self.context_size - start
            assert all(0 <= token < self.vocab_size for token in tokens)
            assert all(slot.settled - 1 <= parent < cell for cell, parent in enumerate(parents, start))
            slot.tokens += tokens
            slot.parents += parents
            slot.cells += [next(self._numbers) for _ in tokens]
            for cell in range(len(slot.tokens) - outputs, len(slot.tokens)):
                self._buffer[next(rows)] = self.script(slot.down_to(cell))
        held = [slot.cells for slot in self._slots.values()]
        assert sum(map(len, held)) <= self.cells or len(set().union(*held)) <= self.cells, "a full cache"
        self._rows_used = next(rows)
        return self._buffer[: self._rows_used]

    def truncate(self, number, length, path=()):
        slot = self._slots[number]
        slot.hold(slot, length, path)
        return slot.settled


def chaotic(salt=0, size=VOCAB):
    """Any change to the history changes every logit. It never ends its turn."""
    return lambda history: _noise(salt, digest(history), size).copy()


@lru_cache(maxsize=8192)
def _noise(salt, seed, size):
    """Tests answer one prompt in many ways, and drawing these numbers would take most of their time."""
    logits = 3 * np.random.default_rng([salt, seed]).standard_normal(size)
    logits[END : END + 1] = -50
    return logits


def reciting(tokens):
    """Says `tokens` after PROMPT. Once its history is anything else, it babbles."""
    full = [*PROMPT, *tokens]

    def script(history):
        logits = chaotic()(history)
        if len(history) < len(full) and history == full[: len(history)]:
            logits[full[len(history)]] = 100
        return logits

    return script


def useless(script):
    return lambda history: -script(history) - 100 * (np.arange(VOCAB) == END)


def sometimes(script, share=0.6):
    return lambda history: (script if digest(history) % 100 < 100 * share else chaotic(99))(history)


def nearly(script):
    """Its first guess is often wrong where a later one is right, which is what trees are for."""
    return lambda history: (logits := script(history)) + chaotic(98, len(logits))(history).clip(-9) / 2


def digest(history):
    return zlib.crc32(array("i", history))


class Queued(Output):
    def result(self):
        assert self.has_ended
        return Handle(self, Mock(), Notes(Reporter())).result()


class Rig:
    """The scheduler on scripted models, with no thread of its own. Token i is byte i.

    Time passes only in the models. `others` are further draft models, by name.
    """

    def __init__(self, main, draft=None, *, context_size=512, parallel=None, others=None):
        self.main = self._model(main, context_size, 1)
        self.draft = draft and self._model(draft, context_size, 0.05)
        self._drafts = ({"model": self.draft} if draft else {}) | (others or {})
        self.planner = Planner(self.main, self.clock)
        for name, model in self._drafts.items():
            self.planner.sources[name] = DraftModel(KvCache(model), self.main.vocab_size, name=name)
        self.planner.start_from(Priors())
        self.scheduler = Scheduler(KvCache(self.main), self.planner, self.clock, parallel)
        self._latest = None

    @staticmethod
    def _model(given, context_size, seconds):
        if isinstance(given, ScriptedModel):
            return given
        return ScriptedModel(
            given, context_size=context_size, cost=lambda width: seconds * (0.95 + width / 20)
        )

    def clock(self):
        return self.main.seconds + sum(model.seconds for model in self._drafts.values())

    def forget(self):
        self.scheduler.cache.forget()
        self.planner.forget()

    def answer(self, prompt=PROMPT, *, n=40, sampler=None, rule=None, **options):
        options = {"strategy": "fixed" if self.draft else "off", **asdict(sampler or Sampler()), **options}
        del options["constraint"], options["biases"]
        facts = ModelFacts(
            self.main.context_size, {END}, lambda token: bytes([token % 256]), (), False, lambda: True
        )
        answer = Queued(
            prompt, Settings(max_tokens=n, **options), facts, Detokenizer(options.get("stop", ()))
        )
        answer.job.rule = rule or answer.job.rule
        return answer

    def queue(self, *arguments, **options):
        """A request that goes on whether or not it is read."""
        answer = self.answer(*arguments, **options)
        self.scheduler.submit(answer.job)
        return answer

    def run(self):
        while self.scheduler.has_work:
            self.scheduler.step()

    # These three stand in for the engine loop.
    def check_process(self, job):
        self.wake()

    def wake(self):
        while self._latest.taken == len(self._latest.parts) and not self._latest.has_ended:
            self.scheduler.step()

    def cancel(self, job):
        job.cancelled = True
        self.scheduler.drop_cancelled()

    def stream(self, *arguments, **options):
        self._latest = self.queue(*arguments, **options)
        stream = Stream(Handle(self._latest, self, Notes(Reporter())))
        stream.tally = self._latest.tally
        return stream

    def reply(self, *arguments, **options):
        stream = self.stream(*arguments, **options)
        pieces = list(stream)
        assert "".join(pieces) == stream.reply.text
        return stream.reply


def by_hand(script, n=40, sampler=None, prompt=PROMPT):
    """Plain decoding, with no cache and none of the loop's code."""
    history = list(prompt)
    while len(history) < len(prompt) + n and history[-1] != END:
        history.append((sampler or Sampler()).pick(script(history).astype(np.float32), history))
    return history[len(prompt) :]
