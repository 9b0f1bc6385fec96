"""The choice of padding, on made-up GPUs."""

import numpy as np
import pytest

from draftline.backend.padding import Padding

REBUILD = 0.1


def run(cost, widths):
    """Returns the mean time of a pass, and the share of passes that reused their graph."""
    padding, last, times, reused = Padding(), None, [], 0
    for width in widths:
        sequences = 1 + width // 3
        padded = padding.choose(width, sequences, width)
        assert padded == 0 or padded > width
        shape = (padded, padded) if padded else (width, sequences)
        times.append(cost(shape[0]) + REBUILD * (shape != last))
        padding.record(width, padded, times[-1])
        last, reused = shape, reused + (shape == last)
    return np.mean(times), reused / len(times)


def trees(least, most, count=600):
    return np.random.default_rng(0).integers(least, most + 1, count).tolist()


@pytest.mark.parametrize("widths", [trees(2, 7), trees(5, 30), trees(20, 60)])
def test_on_a_flat_gpu_nearly_every_graph_is_reused(widths):
    assert run(lambda _: 1, widths)[1] > 0.95


@pytest.mark.parametrize("slope", [0.005, 0.03, 0.3])
@pytest.mark.parametrize("widths", [trees(2, 5), trees(3, 12), trees(5, 30)])
def test_on_a_steeper_one_it_costs_little_more_than_never_padding(slope, widths):
    def cost(width):
        return 1 + slope * width

    assert run(cost, widths)[0] < 1.03 * (np.mean([*map(cost, widths)]) + REBUILD)


def test_equal_passes_soon_go_without_it_and_very_wide_ones_always_do():
    padding = Padding()
    assert [padding.choose(5, 1, 5) for _ in range(12)] == [8] * 8 + [0] * 4
    assert padding.choose(64, 1, 64) == 0


def test_one_wide_pass_does_not_set_the_width_for_good():
    padding = Padding()
    chosen = [padding.choose(width, 1, width) for width in [40, *[3, 5] * 20]]
    assert (chosen[1], chosen[-1]) == (48, 8)
