"""The short list of tokens that a draft model scores."""

import numpy as np

from draftline.drafting.drafters.likely_tokens import LikelyTokens

SIZE = 150_000


class Listed:
    def __init__(self, always=()):
        self.likely = LikelyTokens(SIZE, always, self._limit)

    def _limit(self, capacity, rows):
        assert len({*rows.tolist()}) == len(rows) <= capacity
        self.rows = {*rows.tolist()}

    def after(self, tokens):
        self.likely.follow([int(token) for token in tokens])
        return self.rows


def common(count):
    return np.random.default_rng(0).integers(0, 20_000, count)


def test_it_holds_the_common_tokens_the_special_ones_and_those_of_the_text():
    rows = Listed(always=[149_999, 5, SIZE + 7]).after([*common(50), 90_000])
    assert rows == {*range(2**15), 149_999, 90_000}


def test_another_language_gets_the_whole_vocabulary_within_a_few_tokens_and_only_while_it_lasts():
    listed = Listed()
    assert listed.after(common(200))
    assert not listed.after(range(100_000, 100_004))
    assert 100_002 in listed.after(common(100))


def test_a_full_list_starts_again():
    listed = Listed()
    listed.after(range(50_000, 70_000))
    rows = listed.after(common(500))
    assert (69_999 in rows, 50_000 in rows) == (True, False)
