"""A real model's cache, fed by hand."""

from draftline.backend.context import Context
from draftline.backend.devices import Offload
from draftline.backend.weights import Weights
from draftline.decoding.kv_cache import KvCache


def cache_of(path, kernels, context_size=1024, threads=2, offload=None, **options):
    weights = Weights(path, kernels=kernels, offload=offload or Offload())
    return KvCache(Context(weights, context_size=context_size, threads=threads, **options))


class Text:
    """One slot, which has passes to itself."""

    def __init__(self, cache):
        self.cache, self.slot, self.width = cache, cache.acquire([]), 0
        self.rewind = self.slot.rewind

    def score(self, history, outputs, *tree):
        self.rewind(history[: len(history) - outputs])
        return self._run(self.slot.scoring(history, outputs, *tree))

    def grow(self, *arguments):
        return self._run(self.slot.growing(*arguments))

    def _run(self, reading):
        self.width = reading.width
        return self.cache.run([reading])[0].copy()
