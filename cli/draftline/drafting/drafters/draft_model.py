"""The draft model: a small model whose likeliest tokens are the guesses."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import MAX_WIDTH, Logits
from draftline.decoding.sampler import Shortlist, likeliest
from draftline.decoding.slot import Reading, Slot
from draftline.drafting.drafters.drafter import SHORTLIST, Ask, Guess, ModelDrafter, Node, guesses_from
from draftline.drafting.drafters.likely_tokens import LikelyTokens

_CONFIDENCE_CANDIDATES = 10
_FAR_BEHIND = 64

_OPENING = 4
"""A text's first tokens are never left out, as attention relies on them (arXiv 2309.17453)."""
_SHORTEST_WINDOW, _LONGEST_WINDOW = 32, 1024
_WIDENING = 3
"""Taking old text back means reading it all again, so the window must grow this many times, or be whole."""
_CUTS_REMEMBERED = 16


class DraftModel:
    """Implements `drafter.Source`."""

    name = "model"
    reach, most_probed, can_start_late = 1, 12, True

    def __init__(
        self, cache: KvCache, main_vocab_size: int, likely: LikelyTokens | None = None, name: str = name
    ) -> None:
        self.cache, self.likely, self.name, self.width = cache, likely, name, 0
        self.main_vocab_size = main_vocab_size
        self._drafters: dict[Job, DraftSequence] = {}
        self.cuts: deque[tuple[str, int, list[int]]] = deque(maxlen=_CUTS_REMEMBERED)
        """The owner, start and first tokens of the latest windows. A chat's next turn starts there too."""

    @property
    def was_cold(self) -> bool:
        return self.cache.model.was_cold

    def join(self, job: Job) -> ModelDrafter:
        self._drafters[job] = self._new_drafter(job)
        return self._drafters[job]

    def leave(self, job: Job, *, store: bool) -> None:
        drafter = self._drafters.pop(job)
        if drafter.slot:
            drafter.follow(job.history)
            self.cache.release(drafter.slot, drafter.history, store=store and not drafter.left_out)

    def forget(self) -> None:
        self.cache.forget()
        self.cuts.clear()
        if self.likely:
            self.likely.forget()

    def read_prompts(self, lengths: Mapping[Job, int]) -> bool:
        readings: list[Reading] = []
        for job, length in lengths.items():
            drafter = self._drafters[job]
            if drafter.room > 0 and drafter.slot:
                start = self.cache.reuse(drafter.slot, drafter.history)
                readings.append(drafter.prompt_reading(start, drafter.own_length(length)))
        return bool(self._run([one for one in self._affordable(readings) if one.chain]))

    def score(self, asks: Sequence[Ask]) -> dict[Job, Logits]:
        drafters = {ask.job: self._drafters[ask.job] for ask in asks}
        afforded = self._affordable([drafters[ask.job].reading(ask) for ask in asks])
        self._limit_outputs(drafters)
        by_slot = dict(zip((one.slot for one in afforded), self._run(afforded), strict=True))
        scored = {drafter: by_slot[drafter.slot] for drafter in drafters.values() if drafter.slot in by_slot}
        for drafter in drafters.values():
            drafter.is_shut_out = drafter not in scored
        self._after_pass(scored)
        return {job: one.for_main(scored[one]) for job, one in drafters.items() if one in scored}

    def _new_drafter(self, job: Job) -> "DraftSequence":
        return DraftSequence(self, job)

    def _after_pass(self, scored: Mapping["DraftSequence", Logits]) -> None:
        """A hook for handing out a pass's other outputs. `scored` is in the order of the pass's rows."""

    def _limit_outputs(self, jobs: Iterable[Job]) -> None:
        """Scores only the likely tokens, if every job uses the exact rule and has no grammar.

        Under the other rules the text depends on the drafts, so these must not depend on other requests.
        """
        if self.likely and all(job.settings.accept == "exact" and not job.sampler.constraint for job in jobs):
            self.likely.follow(())
        elif self.likely:
            self.likely.score_all()

    def _affordable(self, readings: Sequence[Reading]) -> list[Reading]:
        model = self.cache.model
        cells, rows, leaves, afforded = self.cache.room, MAX_WIDTH, model.spare_leaves, []
        for one in readings:
            scored = one.outputs + len(one.tokens)
            forks = len(one.tokens) if model.can_branch else 0
            if one.width <= cells and scored <= rows and forks <= leaves:
                cells, rows, leaves = cells - one.width, rows - scored, leaves - forks
                afforded.append(one)
        return afforded

    def _run(self, readings: Sequence[Reading]) -> list[Logits]:
        self.width = sum(reading.width for reading in readings)
        return [np.asarray(rows) for rows in self.cache.run(readings)] if readings else []


class DraftSequence(ModelDrafter):
    def __init__(self, source: DraftModel, job: Job) -> None:
        self.name, self._source, self._model = source.name, source, source.cache.model
        self._owner = job.owner
        self._sampler, self._min_probability = job.sampler, job.settings.draft_p_min
        self.history: list[int] = []
        """The text that it reads: the job's, without the tokens `left_out` after the opening."""
        self.left_out: list[int] = []
        self.slot: Slot | None = None
        """This is None until it is needed, and while other requests have all of the model's slots."""
        self.is_shut_out = False
        """Whether the other requests have left it no room in this round."""
        self._rows: dict[Node, int] = {}
        self._guesses: dict[Node, list[Guess]] = {}

    @property
    def length(self) -> int:
        return len(self.history) + len(self.left_out)

    @property
    def room(self) -> int:
        room = min(self._model.context_size - self.length + 1, MAX_WIDTH) - len(self._rows)
        if room > 0 and not self.slot:
            self.slot = self._source.cache.acquire(self.history, self._owner)
        return room if self.slot and not self.is_shut_out else 0

    def follow(self, history: Sequence[int]) -> None:
        self.history += (new := self._new_tokens(history))
        if self._source.likely:
            self._source.likely.follow(new)
        self._rows.clear()
        self._guesses.clear()
        self.is_shut_out = False

    def settle(self) -> int:
        held = self.slot.advance(self.history, len(self.history)) if self.slot else 0
        if self.slot and len(self.history) - held > _FAR_BEHIND:  # Another request may have read its prompt.
            held = self._source.cache.reuse(self.slot, self.history)
        return len(self.history) - held

    def fewest_unread(self) -> int:
        return min(self.settle(), self._shortest_window())

    def read_at_most(self, tokens: int) -> int:
        tokens = max(min(tokens, _LONGEST_WINDOW), self._shortest_window())
        unread, has_cut = self.settle(), bool(self.left_out)
        if unread > tokens and not has_cut:
            for owner, cut, start in self._source.cuts:
                if owner == self._owner and self.history[cut : cut + len(start)] == start:
                    unread = self._cut_at(cut)
                    break
        can_widen = has_cut and tokens >= min(_WIDENING * len(self.history), self.length)
        if unread > tokens or can_widen:
            unread = self._cut_at(cut := max(self.length - tokens, 0) + _OPENING)
            if self.left_out:
                self._source.cuts.appendleft((self._owner, cut, self.history[_OPENING:_SHORTEST_WINDOW]))
        return unread

    def _shortest_window(self) -> int:
        return _SHORTEST_WINDOW if self._source.can_start_late else self.length

    def _cut_at(self, cut: int) -> int:
        """Leaves out the text from the opening up to `cut`. Returns how many tokens are then unread."""
        assert self.slot
        opening = self.history[:_OPENING]
        whole = [*opening, *self.left_out, *self.history[_OPENING:]]
        self.left_out, self.history = whole[_OPENING:cut], opening + whole[cut:]
        return len(self.history) - self._source.cache.reuse(self.slot, self.history)

    def own_length(self, length: int) -> int:
        """Converts a length in the main model's tokens to a length in the draft model's."""
        return length

    def prompt_reading(self, start: int, length: int) -> Reading:
        assert self.slot
        return Reading(self.slot, self.history[start:length], 0, more=length < len(self.history))

    def for_main(self, logits: Logits) -> Logits:
        """Returns the rows that were asked for, in the main model's vocabulary."""
        return logits[:, : self._source.main_vocab_size]

    def reading(self, ask: Ask) -> Reading:
        assert self.slot
        for node in ask.nodes:
            self._rows[node] = len(self._rows)
        below = [(node.recent[-1], self._rows[node.parent]) for node in ask.nodes if node.parent]
        tokens, parents = self._known([token for token, _ in below]), [row for _, row in below]
        if ask.nodes[0].parent:
            return self.slot.growing(tokens, parents)
        return self.slot.scoring(self.history, ask.earlier + 1, tokens, parents)

    def is_sure(self, logits: Logits) -> bool:
        return not self._min_probability or confidence(logits) >= self._min_probability

    def digest(self, node: Node, logits: Logits) -> Shortlist:
        scored = self._sampler.shortlist(logits, node.recent, SHORTLIST, node.position)
        sure = self.is_sure(logits)
        self._guesses[node] = guesses_from(scored, node.position, self._sampler) if sure else []
        return scored

    def has_read(self, node: Node) -> bool:
        return node in self._guesses

    def readable(self, nodes: Iterable[Node]) -> set[Node]:
        tip, found = next(reversed(self._rows), None), set()
        for node in nodes:
            if not self.has_read(node) and (self._model.can_branch or node.parent is tip):
                found.add(tip := node)
        return found

    def guess(self, node: Node) -> list[Guess]:
        return self._guesses.get(node, [])

    def _new_tokens(self, history: Sequence[int]) -> list[int]:
        return self._known(history[self.length :])

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Replaces ids that the draft's less padded vocabulary lacks with 0. That only worsens a guess."""
        size = self._model.vocab_size
        return [token if token < size else 0 for token in tokens]


def confidence(logits: Logits) -> float:
    """llama.cpp's draft probability: the top token's share among the top ten, at temperature 1."""
    top = logits[likeliest(logits, _CONFIDENCE_CANDIDATES)].astype(np.float64)
    return float(1 / np.exp(top - top[0]).sum())
