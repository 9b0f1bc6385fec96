"""Estimates the memory that a model takes, layer by layer, from its header alone."""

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


class Layer(NamedTuple):
    """The memory of one layer, in bytes."""

    weights: int
    experts: int
    """The part of `weights` that belongs to experts."""
    cache: int


@dataclass(frozen=True)
class Footprint:
    layers: Sequence[Layer]
    """The last layer is the output matrix."""
    working: int
    """The working memory that a pass needs on each device that holds a layer."""
    scores: int
    """The memory for the logits, on the device that holds the last layer."""
    staging: int = 0
    """Extra device memory if any weights are on the CPU: a wide pass copies them over, a few at a time."""

    def on_device(self, layers: range, cpu_experts: int) -> int:
        if not layers:
            return 0
        scores = self.scores if layers.stop == len(self.layers) else 0
        staging = self.staging if layers.start or cpu_experts else 0
        return self.weights_in(layers, cpu_experts) + self.cache_in(layers) + self.working + scores + staging

    def weights_in(self, layers: range, cpu_experts: int) -> int:
        on_cpu = sum(self.layers[at].experts for at in layers if at < cpu_experts)
        return sum(self.layers[at].weights for at in layers) - on_cpu

    def cache_in(self, layers: range) -> int:
        return sum(self.layers[at].cache for at in layers)


def footprint(header: Header, context: int, layout: Layout, *, on_gpu: bool) -> Footprint:
    caches = _caches(header, context, layout, on_gpu=on_gpu)
    weights, experts, largest = [0] * len(caches), [0] * len(caches), 0
    for name, matrix in header.matrices.items():
        if (found := re.match(r"blk\.(\d{1,9})\.", name)) and (at := int(found[1])) < len(caches):
            weights[at] += matrix.size
            largest = max(largest, matrix.size)
            if re.search(EXPERTS, name):
                experts[at] += matrix.size
    output = header.matrices.get("output.weight") or header.matrices.get("token_embd.weight")
    layers = [*map(Layer, weights, experts, caches), Layer(output.size if output else 0, 0, 0)]

    # For each token, the widest pass holds a few rows of the embedding width and of the feed-forward width,
    # and a row of the mask.
    used, width = header.number("expert_used_count"), header.number("embedding_length")
    hidden = max([*header.per_layer("feed_forward_length"), 2 * header.number("ssm.inner_size")])
    hidden = max(hidden, used * ((header.number("expert_feed_forward_length") or hidden) + width))
    working = layouts.widest_pass(on_gpu=on_gpu) * (16 * (width + hidden) + 8 * max(context, layout.cells))
    return Footprint(layers, working, 4 * MAX_WIDTH * len(header.tokens), 2 * largest)


def state_bytes(header: Header) -> int:
    """Returns the size of the states of all the model's recurrent layers."""
    return sum(_states(header))


def sliding_window(header: Header) -> int:
    """Returns the size of the sliding window, or 0 unless it is known which layers use it."""
    is_known = any(_slides(header)) and not header.is_recurrent
    return header.number("attention.sliding_window") if is_known else 0


def _caches(header: Header, context: int, layout: Layout, *, on_gpu: bool) -> list[int]:
    cells = in_window = layouts.padded(max(context, layout.cells, layouts.widest_pass(on_gpu=on_gpu)))
    if layout.windows:
        in_window = min(cells, layouts.window_cells(sliding_window(header), layout.windows, on_gpu=on_gpu))
    states = layout.sequences * (1 + layout.snapshots)
    rows = {False: _row_bytes(header, layout, ""), True: _row_bytes(header, layout, "_swa")}
    return [
        round(heads * rows[slides] * (in_window if slides else cells)) + state * states
        for heads, slides, state in zip(_cached_heads(header), _slides(header), _states(header), strict=True)
    ]


def _row_bytes(header: Header, layout: Layout, suffix: str) -> float:
    """Returns the bytes that one head's key and value take for one token."""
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


def _layer_count(header: Header) -> int:
    return min(header.number("block_count"), _MOST_LAYERS)


def _cached_heads(header: Header) -> list[int]:
    """Returns each layer's number of KV heads: 0 if the layer is recurrent or reads another's cache."""
    heads = header.per_layer("attention.head_count_kv") or header.per_layer("attention.head_count")
    interval = header.number("full_attention_interval") or 1
    own = min(_layer_count(header) - header.number("attention.shared_kv_layers"), len(heads))
    return [heads[at] if at < own and (at + 1) % interval == 0 else 0 for at in range(_layer_count(header))]


def _slides(header: Header) -> list[bool]:
    key, layers = "attention.sliding_window_pattern", range(_layer_count(header))
    if len(each := header.array(f"{header.architecture}.{key}")) == len(layers):
        return list(map(bool, each))
    if period := _WINDOW_PERIODS.get(header.architecture):
        return [(at + 1) % (header.number(key) or period) > 0 for at in layers]
    return [False] * len(layers)


def _states(header: Header) -> list[int]:
    numbers = header.number("ssm.state_size") + 2 * header.number("ssm.conv_kernel")
    state, heads = 4 * header.number("ssm.inner_size") * numbers, _cached_heads(header)
    # If every layer has attention, each has a recurrent state too. Otherwise only those without do.
    return [state if all(heads) or not own else 0 for own in heads]
