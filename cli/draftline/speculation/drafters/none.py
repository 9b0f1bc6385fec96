"""Plain decoding: every draft is empty."""

from collections.abc import Sequence

from draftline.speculation.draft import Draft


class NoDrafter:
    def read(self, prompt: Sequence[int]) -> None:
        pass

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        return Draft()

    def finish(self, history: Sequence[int]) -> None:
        pass
