"""Chooses the layers that the main model skips when it drafts for itself (`-md self`), once for each file.

Each layer is skipped alone, to rank the layers by how little the logits change. Then two kinds of set are
tried at several sizes: the least needed layers, and the last layers (an early exit). The set that promises
the most speed wins.
"""

from collections.abc import Sequence

import numpy as np

from draftline.backend.context import Context
from draftline.backend.solo import Solo
from draftline.backend.weights import Weights
from draftline.decoding.model import Logits
from draftline.drafting.cost_model import GENTLE
from draftline.placement.draft_quant import best_rate
from draftline.placement.footprint import Footprint
from draftline.reporting import Reporter
from draftline.storage import records

_SAMPLE = (
    "To make tea, first boil some water. Then pour it over the leaves, wait for three minutes, and add "
    "milk if you like.\n\ndef total(prices):\n    return sum(price for price in prices)\n"
)
_RANKED_ON = 24
"""The number of the sample's tokens on which single layers are ranked."""
_SHARES = (0.2, 0.35, 0.5, 0.65)
_LONGEST_CHAIN = 6


def layers_to_skip(weights: Weights, model: Footprint, threads: int, reporter: Reporter) -> list[int]:
    record = records.path_for("skipped", records.file_identity(weights.path.resolve()))
    count = len(model.layers) - 1
    match records.read(record):
        case [*layers] if layers and all(isinstance(layer, int) and 0 <= layer < count for layer in layers):
            return layers
    with reporter.progress("Choosing the layers that the draft skips") as advance, weights.scope():
        probe = _Probe(weights, threads)
        harm = []
        for layer in range(count):
            advance(layer, count + 4 * len(_SHARES))
            harm.append(probe.divergence([layer]))
        ranked = sorted(range(count), key=harm.__getitem__)
        sizes = sorted({max(min(round(share * count), count - 1), 1) for share in _SHARES})
        tried = [sorted(order[:size]) for size in sizes for order in (ranked, range(count)[::-1])]
        rates = []
        for at, layers in enumerate(tried):
            advance(count + 2 * at, count + 4 * len(_SHARES))
            rates.append(_rate(probe.agreement(layers), layers, model))
    records.write(record, best := tried[int(np.argmax(rates))])
    return best


class _Probe:
    def __init__(self, weights: Weights, threads: int) -> None:
        vocabulary = weights.vocabulary
        leading = [] if vocabulary.leading_token is None else [vocabulary.leading_token]
        self._tokens = [*leading, *vocabulary.tokenize(_SAMPLE, parse_control=False)][:64]
        self._model = Solo(Context(weights, context_size=256, threads=threads))
        self._whole = self._log_probabilities((), len(self._tokens))

    def divergence(self, layers: Sequence[int]) -> float:
        whole, skipped = self._whole[:_RANKED_ON], self._log_probabilities(layers, _RANKED_ON)
        return float(np.nan_to_num((np.exp(whole) * (whole - skipped)).sum(), nan=np.inf))

    def agreement(self, layers: Sequence[int]) -> float:
        skipped = self._log_probabilities(layers, len(self._tokens))
        return float((skipped.argmax(axis=1) == self._whole.argmax(axis=1)).mean())

    def _log_probabilities(self, layers: Sequence[int], count: int) -> Logits:
        self._model.truncate(0)
        self._model.context.skip_layers(layers)
        logits = self._model.extend(tokens := self._tokens[:count], 0, len(tokens))
        shifted = logits - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def _rate(agreement: float, layers: Sequence[int], model: Footprint) -> float:
    """Returns the speedup over plain decoding. At least one token is drafted, so losing sets still rank."""
    skipped_bytes = sum(model.layers[layer].weights for layer in layers)
    step = 1 - skipped_bytes / sum(layer.weights for layer in model.layers)
    passes = {width: 1 + GENTLE * (width - 1) for width in range(2, _LONGEST_CHAIN + 2)}
    return best_rate(passes, step, min(agreement, 0.99))
