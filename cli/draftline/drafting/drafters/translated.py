"""Guesses from a small model that has another vocabulary. The two models meet in the text.

The draft reads each of the main model's tokens as its own spelling of the same bytes. Each token that it then
favours counts for the main model's token that starts the same text. That is close to the token-level
intersection of Timor et al. (arXiv 2502.05202). The main model checks every guess, so its tokens stay exact.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.job import Job
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import Logits
from draftline.decoding.sampler import likeliest
from draftline.decoding.slot import Reading
from draftline.drafting.drafters.draft_model import DraftModel, DraftSequence
from draftline.drafting.drafters.drafter import Ask
from draftline.drafting.drafters.likely_tokens import LikelyTokens

_LONGEST_SPELLING = 6
"""The most draft tokens that spell one guessed token. Any more are left out until it is committed."""
_TRANSLATED = 32
"""How many of the draft's likeliest tokens are translated in each row."""
_FAR_BELOW = 40.0

_Top = tuple[NDArray[np.intp], Logits]


class Translation(Protocol):
    """Maps tokens between the two vocabularies. `text/translation.py` implements it."""

    def text_to_draft(self, tokens: Sequence[int]) -> list[int]: ...

    def to_draft(self, token: int) -> Sequence[int]:
        """Returns the draft's spelling of a token of the main model. It is never empty."""
        ...

    def to_main(self, token: int) -> int | None: ...


class TranslatedModel(DraftModel):
    def __init__(
        self, cache: KvCache, main_vocab_size: int, likely: LikelyTokens | None, translation: Translation
    ) -> None:
        super().__init__(cache, main_vocab_size, likely)
        self.translation = translation

    def _new_drafter(self, job: Job) -> DraftSequence:
        return _TranslatedDrafter(self, job)


class _TranslatedDrafter(DraftSequence):
    """Its `history` is in the draft's tokens.

    A tree node may take several of the draft's rows, or share rows with another node.
    """

    def __init__(self, source: TranslatedModel, job: Job) -> None:
        super().__init__(source, job)
        self._translation, self._prompt_length = source.translation, job.prompt_length
        self._ends: list[int] = []
        """Its `length` after the prompt, and after each later token of the main model's."""
        self._grown: dict[tuple[int, int], int] = {}
        """The rows of this round's tree, by parent and token. The root is 0; earlier rows are negative."""
        self._tops: dict[int, _Top] = {}
        self._scored: range = range(0)
        self._wanted: list[int] = []

    @property
    def room(self) -> int:
        return max(super().room + len(self._rows) - len(self._grown) - 1, 0) // _LONGEST_SPELLING

    def follow(self, history: Sequence[int]) -> None:
        super().follow(history)
        self._grown.clear()
        self._tops.clear()

    def own_length(self, length: int) -> int:
        if length <= self._prompt_length:
            return length * self._ends[0] // self._prompt_length
        return self._ends[length - self._prompt_length]

    def _shortest_window(self) -> int:
        """It also holds the tokens of a probe, however many of the draft's spell them."""
        return super()._shortest_window() + self.length - self._ends[-self._source.most_probed - 1 :][0]

    def reading(self, ask: Ask) -> Reading:
        assert self.slot
        first, tokens, parents = len(self._grown) + 1, [], []
        for node in ask.nodes:
            self._rows[node] = row = self._rows[node.parent] if node.parent else 0
            for token in (
                self._translation.to_draft(node.recent[-1])[:_LONGEST_SPELLING] if node.parent else ()
            ):
                if (row, token) not in self._grown:
                    self._grown[row, token] = len(self._grown) + 1
                    tokens.append(token)
                    parents.append(row)
                self._rows[node] = row = self._grown[row, token]
        earlier = [end - self.length for end in self._ends[-ask.earlier - 1 : -1]]
        self._wanted = [*earlier, *(self._rows[node] for node in ask.nodes)]
        if ask.nodes[0].parent:
            self._scored = range(first, first + len(tokens))
            return self.slot.growing(tokens, parents)
        self._scored = range(self._wanted[0], first + len(tokens))
        return self.slot.scoring(self.history, 1 - self._wanted[0], tokens, parents)

    def for_main(self, logits: Logits) -> Logits:
        for row, scores in zip(self._scored, logits, strict=True):
            self._tops[row] = (tokens := likeliest(scores, _TRANSLATED)), scores[tokens]
        rows = np.empty((len(self._wanted), self._source.main_vocab_size), np.float32)
        for out, (tokens, scores) in zip(rows, map(self._tops.__getitem__, self._wanted), strict=True):
            out.fill(scores[-1] - _FAR_BELOW)
            for token, score in zip(map(self._translation.to_main, tokens.tolist()), scores, strict=True):
                if token is not None:
                    out[token] = np.logaddexp(out[token], score)
        return rows

    def _new_tokens(self, history: Sequence[int]) -> list[int]:
        """The prompt is tokenized as a whole.

        Later tokens are spelt one by one, as they were when guessed.
        """
        new = [] if self._ends else self._translation.text_to_draft(history[: self._prompt_length])
        self._ends = self._ends or [len(new)]
        for token in history[self._prompt_length + len(self._ends) - 1 :]:
            new += self._translation.to_draft(token)
            self._ends.append(self.length + len(new))
        return new
