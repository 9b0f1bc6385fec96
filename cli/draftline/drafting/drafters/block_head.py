"""Guesses from a DFlash head, which fills in a whole block of masked tokens in one pass.

Its cache holds the main model's states for the text. The block is the last token followed by masks, and gives
one row for each depth, whichever branch leads there.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import MAX_WIDTH, Logits
from draftline.decoding.slot import Reading
from draftline.drafting.drafters.draft_model import DraftSequence
from draftline.drafting.drafters.drafter import Ask, Guess, Node
from draftline.drafting.drafters.head import Head, HeadDrafter, HeadModel
from draftline.drafting.drafters.hidden_states import HiddenStates
from draftline.drafting.drafters.likely_tokens import LikelyTokens


class BlockModel(HeadModel):
    """The `width` that it reports to the planner counts blocks, and not tokens."""

    most_probed = 2  # Each probed token takes a block of its own.

    def __init__(
        self,
        cache: KvCache,
        main_vocab_size: int,
        likely: LikelyTokens | None,
        head: Head,
        states: HiddenStates,
        *,
        block_size: int,
        mask_token: int,
    ) -> None:
        super().__init__(cache, main_vocab_size, likely, head, states)
        self.reach, self.mask_token = min(block_size, MAX_WIDTH) - 1, mask_token

    def score(self, asks: Sequence[Ask]) -> dict[Job, Logits]:
        drafters = {ask.job: self._drafters[ask.job] for ask in asks}
        self._limit_outputs(drafters)
        rows: dict[Job, list[Logits]] = {job: [] for job in drafters}
        at_root, blocks = [ask for ask in asks if not ask.nodes[0].parent], 0
        for back in reversed(range(max((ask.earlier + 1 for ask in at_root), default=0))):
            due = {ask.job: drafters[ask.job] for ask in at_root if ask.earlier >= back}
            blocks += self._fill([one for one in due.values() if isinstance(one, _BlockDrafter)], back)
            for job, one in due.items():
                assert isinstance(one, _BlockDrafter)
                if back and not one.is_shut_out:
                    rows[job].append(one.block[0])
        self.width = blocks
        return {
            job: np.array([*rows[job], *(one.block[node.position - len(job.history)] for node in nodes)])
            for job, nodes, _ in asks
            if isinstance(one := drafters[job], _BlockDrafter) and not one.is_shut_out
        }

    def _new_drafter(self, job: Job) -> DraftSequence:
        return _BlockDrafter(self, job)

    def _fill(self, drafters: Sequence["_BlockDrafter"], back: int) -> int:
        """Computes each drafter's block as of `back` tokens ago. Returns how many there was room for."""
        texts = {one: one.text_reading(back) for one in drafters}
        afforded = self._affordable([*texts.values()])
        self._run([reading for reading in afforded if reading.chain])
        blocks = {
            one: one.block_reading(back) for one in drafters if any(texts[one] is it for it in afforded)
        }
        afforded = self._affordable([*blocks.values()])
        scored = dict(zip((reading.slot for reading in afforded), self._run(afforded), strict=True))
        for one in drafters:
            one.is_shut_out |= one.slot not in scored
            if one.slot in scored:
                one.block = scored[one.slot][1:, : self.main_vocab_size].copy()
        return len(scored)


class _BlockDrafter(HeadDrafter):
    """Its `history` lacks the last token, which the main model has not read."""

    shift = 0

    def __init__(self, source: BlockModel, job: Job) -> None:
        super().__init__(source, job)
        self._masks = [source.mask_token] * min(source.reach, job.settings.longest_draft)
        self.block: Logits = np.empty((0, 0), np.float32)
        self._by_depth: dict[int, list[Guess]] = {}

    @property
    def room(self) -> int:
        return len(self._masks) if super().room > len(self._masks) + 1 else 0

    def follow(self, history: Sequence[int]) -> None:
        super().follow(history)
        self.block, self._by_depth = self.block[:0], {}

    def text_reading(self, back: int) -> Reading:
        assert self.slot
        self.slot.advance(self.history, len(self.slot.tokens))
        reading = self.slot.scoring(self.history[: len(self.history) - back], 0)
        return self._with_states(reading, len(self.slot.tokens))

    def block_reading(self, back: int) -> Reading:
        assert self.slot
        return self.slot.growing(
            [*self._known([self._text[-1 - back]]), *self._masks], range(len(self._masks) + 1)
        )

    def readable(self, nodes: Iterable[Node]) -> set[Node]:
        return {node for node in nodes if not node.parent and not len(self.block)}

    def has_read(self, node: Node) -> bool:
        """The depth is counted from `history`, because `_text` may have grown since the block was filled."""
        return node in self._guesses or 0 <= node.position - len(self.history) - 1 < len(self.block)

    def guess(self, node: Node) -> list[Guess]:
        if node in self._guesses or not self.has_read(node):
            return super().guess(node)
        if (depth := node.position - len(self.history) - 1) not in self._by_depth:
            self.digest(node, self.block[depth])
            self._by_depth[depth] = self._guesses[node]
        return self._by_depth[depth]

    def _new_tokens(self, history: Sequence[int]) -> list[int]:
        return self._known(history[len(self.history) : -1])
