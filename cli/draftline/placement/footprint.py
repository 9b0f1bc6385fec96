"""The memory that a model takes, layer by layer.

It is worked out from the header, so `check` needs no weights.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftline.backend import layout as layouts
from draftline.backend.layout import Layout
from draftline.backend.weights import EXPERTS
from draftline.decoding.model import MAX_WIDTH
from draftline.models.formats import SIZES
from draftline.models.header import Header

# In these architectures, every so many layers one sees the whole context, and the others a sliding window.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4}
_MOST_LAYERS = 2**12
_USUAL = Layout()


class Layer(NamedTuple):
    """In bytes."""

    weights: int
    experts: int
    """Of the weights."""
    cache: int


@dataclass(frozen=True)
class Footprint:
    layers: Sequence[Layer]
    """The last is the output matrix."""
    working: int
    """What a pass needs on a device that has any layer."""
    scores: int
    """What it needs more on the device of the last."""
    staging: int = 0
    """And more if any weights are on the CPU: llama.cpp copies those to a GPU for a wide pass, a few at a
    time.
    """

    def on_device(self, layers: range, cpu_experts: int) -> int:
        if not layers:
            return 0
        ends = self.scores * (layers.stop == len(self.layers)) + self.staging * bool(
            layers.start or cpu_experts
        )
        return self.weights_in(layers, cpu_experts) + self.cache_in(layers) + self.working + ends

    def weights_in(self, layers: range, cpu_experts: int) -> int:
        return sum(self.layers[at].weights - self.layers[at].experts * (at < cpu_experts) for at in layers)

    def cache_in(self, layers: range) -> int:
        return sum(self.layers[at].cache for at in layers)


def footprint(header: Header, context: int, layout: Layout, *, on_gpu: bool) -> Footprint:
    caches = _caches(header, context, layout, on_gpu=on_gpu)
    weights, experts = [0] * len(caches), [0] * len(caches)
    for name, matrix in header.matrices.items():
        if (found := re.match(r"blk\.(\d{1,9})\.", name)) and (at := int(found[1])) < len(caches):
            weights[at] += matrix.size
            experts[at] += matrix.size * bool(re.search(EXPERTS, name))
    output = header.matrices.get("output.weight") or header.matrices.get("token_embd.weight")
    layers = [*map(Layer, weights, experts, caches), Layer(output.size if output else 0, 0, 0)]

    # The widest pass holds a few rows of the model's width and of its hidden width for each token, and a
    # mask.
    used, width = header.number("expert_used_count"), header.number("embedding_length")
    hidden = max([*header.per_layer("feed_forward_length"), 2 * header.number("ssm.inner_size")])
    hidden = max(hidden, used * ((header.number("expert_feed_forward_length") or hidden) + width))
    working = layouts.widest_pass(on_gpu=on_gpu) * (16 * (width + hidden) + 8 * max(context, layout.cells))
    largest = max(
        (matrix.size for name, matrix in header.matrices.items() if name.startswith("blk.")), default=0
    )
    return Footprint(layers, working, 4 * MAX_WIDTH * len(header.array("tokenizer.ggml.tokens")), 2 * largest)


def cache_bytes(header: Header, context: int, layout: Layout = _USUAL) -> int:
    """On a CPU."""
    return sum(_caches(header, context, layout, on_gpu=False))


def state_bytes(header: Header) -> int:
    """Of all of a model's recurrent layers."""
    return sum(_states(header))


def sliding_window(header: Header) -> int:
    """0 unless it is known which layers have it."""
    is_known = any(_slides(header)) and not header.is_recurrent
    return header.number("attention.sliding_window") * is_known


def _caches(header: Header, context: int, layout: Layout, *, on_gpu: bool) -> list[int]:
    cells = in_window = layouts.padded(max(context, layout.cells, layouts.widest_pass(on_gpu=on_gpu)))
    if layout.windows:
        in_window = min(cells, layouts.window_cells(sliding_window(header), layout.windows, on_gpu=on_gpu))
    rows = {slides: _row_bytes(header, layout, "_swa" * slides) for slides in (False, True)}
    return [
        round(heads * rows[slides] * (in_window if slides else cells)) + state * (1 + layout.snapshots)
        for heads, slides, state in zip(_cached_heads(header), _slides(header), _states(header), strict=True)
    ]


def _row_bytes(header: Header, layout: Layout, suffix: str) -> float:
    """Of one head's key and value."""
    usual = header.number("embedding_length") // max([*header.per_layer("attention.head_count"), 1])
    key, value = (
        header.number(f"attention.{part}_length{suffix}")
        or header.number(f"attention.{part}_length")
        or usual
        for part in ("key", "value")
    )
    if header.number("attention.kv_lora_rank") and header.number("attention.key_length_mla"):
        value = 0  # Its values are a part of its keys.
    sizes = SIZES[layout.key_type.upper()], SIZES[layout.value_type.upper()]
    return sum(length * size.bytes / size.weights for length, size in zip((key, value), sizes, strict=True))


def _count(header: Header) -> int:
    return min(header.number("block_count"), _MOST_LAYERS)


def _cached_heads(header: Header) -> list[int]:
    """0 for a layer that is recurrent, or that reads another's cache."""
    heads = header.per_layer("attention.head_count_kv") or header.per_layer("attention.head_count")
    interval = header.number("full_attention_interval") or 1
    own = min(_count(header) - header.number("attention.shared_kv_layers"), len(heads))
    return [heads[at] if at < own and (at + 1) % interval == 0 else 0 for at in range(_count(header))]


def _slides(header: Header) -> list[bool]:
    key, layers = "attention.sliding_window_pattern", range(_count(header))
    if len(each := header.array(f"{header.architecture}.{key}")) == len(layers):
        return list(map(bool, each))
    if period := _WINDOW_PERIODS.get(header.architecture):
        return [(at + 1) % (header.number(key) or period) > 0 for at in layers]
    return [False] * len(layers)


def _states(header: Header) -> list[int]:
    numbers = header.number("ssm.state_size") + 2 * header.number("ssm.conv_kernel")
    state, heads = 4 * header.number("ssm.inner_size") * numbers, _cached_heads(header)
    # If every layer attends, each has both kinds side by side.
    return [state if all(heads) or not own else 0 for own in heads]
