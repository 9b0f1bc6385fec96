"""Guesses what either model said the last time that it scored the same few tokens.

Most scored rows lie on branches that are rejected, and the phrases on them often fit a moment later. That
lengthens drafts for free, as in Ouroboros (arXiv 2402.13720) and Token Recycling (arXiv 2408.08696).
"""

from collections import OrderedDict

import numpy as np

from draftline.decoding.sampler import Sampler, Shortlist
from draftline.drafting.drafters.drafter import Drafter, Guess, Node, guesses_from

Pool = OrderedDict[tuple[int, ...], tuple[bytes, bytes, bool]]
"""Maps a text's last few tokens to the likely next tokens, their scores, and `by_main`.

The newest entry is last. Tokens and scores are kept as bytes, which take a quarter of the memory of arrays.
"""

_POOL_SIZE = 2**14
_KEPT = 6

# How far a phrase is trusted, by the number of tokens matched, longest first.
_TRUST = {4: 0.9, 2: 0.65, 1: 0.35}
_TRUST_IN_DRAFT = 0.7


class Phrases(Drafter):
    name, learns = "phrases", True

    def __init__(self, pool: Pool, sampler: Sampler) -> None:
        self._pool = pool
        self._sampler = sampler

    def guess(self, node: Node) -> list[Guess]:
        for length, trust in _TRUST.items():
            if found := self._pool.get(node.recent[-length:]):
                tokens, scores, by_main = found
                scored = Shortlist(np.frombuffer(tokens, np.intp), np.frombuffer(scores))
                return guesses_from(
                    scored, node.position, self._sampler, trust * (1 if by_main else _TRUST_IN_DRAFT)
                )
        return []

    def learn(self, node: Node, scored: Shortlist, *, by_main: bool) -> None:
        entry = scored.tokens[:_KEPT].tobytes(), scored.scores[:_KEPT].tobytes(), by_main
        for length in _TRUST:
            key = node.recent[-length:]
            if by_main or not self._pool.get(key, entry)[-1]:
                self._pool[key] = entry
                self._pool.move_to_end(key)
        while len(self._pool) > _POOL_SIZE:
            self._pool.popitem(last=False)
