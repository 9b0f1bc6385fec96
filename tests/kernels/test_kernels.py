"""Each kernel against the plain reference: inside ggml, on every instruction set, and under sanitizers."""

import re
import shutil
import subprocess
from contextlib import closing

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from draftline.backend.kernels import build, probe, reference
from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.instruction_sets import SETS, available, flags_for
from draftline.backend.kernels.reference import Variant
from draftline.backend.kernels.selftest import ATTENTION_TOLERANCE, PRODUCT_TOLERANCE
from tests.rigs import instruction_sets
from tests.rigs.process import json_of
from tests.rigs.tensors import attention_inputs

every_format = pytest.mark.parametrize("kind", [GGMLQuantizationType[name] for name in FORMATS], ids=FORMATS)


class InsideGgml:
    def __init__(self, kernels):
        self.product = lambda *arguments: self._taken(probe.product(kernels, *arguments))
        self.attention = lambda *arguments: self._taken(probe.attention(kernels, *arguments))
        self.small_ops = lambda *arguments: self._taken(probe.small_ops(kernels, *arguments))

    @staticmethod
    def _taken(result):
        assert result.taken
        return result.values


def build_named(name, *more):
    """A set that this CPU lacks is emulated, and that is slow, like the sanitizers."""
    return pytest.param(name, *more, marks=[] if name in available() else pytest.mark.slow)


@pytest.fixture(scope="module", params=["ggml", *map(build_named, [*SETS, "sanitized"])])
def runner(request, kernels, tmp_path_factory):
    if request.param == "ggml":
        yield InsideGgml(kernels)
        return
    with closing(instruction_sets.Harness(request.param, tmp_path_factory.mktemp(request.param))) as harness:
        yield harness


def test_clang_builds_them_as_on_a_mac_and_they_give_the_same_text(kernels, request, monkeypatch, main_gguf):
    instruction_sets.need(shutil.which("clang"), "clang")
    asked = (
        "run",
        "A prompt that takes several blocks. " * 4,
        "-m",
        main_gguf,
        "--seed",
        1,
        "--logprobs",
        2,
        "-n",
        40,
    )
    expected = json_of(*asked, "--kernels", "on")["logprobs"]
    monkeypatch.setenv("CC", f"clang -U__linux__ {' '.join(instruction_sets.WARNINGS)}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept := request.config.cache.mkdir("clang")))
    assert json_of(*asked, "--kernels", "on")["logprobs"] == expected
    assert b"clang version" in next(kept.rglob(f"{build.fingerprint()}.so")).read_bytes()


@pytest.mark.parametrize("name", [build_named("neon"), build_named("neon-i8mm")])
def test_clang_compiles_them_for_arm(tmp_path, name):
    instruction_sets.need(shutil.which("clang"), "clang")
    instruction_sets.toolchain("aarch64")  # For its headers.
    flags = [
        "--target=aarch64-linux-gnu",
        *SETS[name].flags,
        *instruction_sets.WARNINGS,
        *instruction_sets.QUICKLY,
        "-Wno-pass-failed",  # Without inlining, some loops have no known length to be unrolled to.
    ]
    instruction_sets.compile_all(["clang", *flags], tmp_path)
    assert (tmp_path / "attention.o").exists()


@pytest.mark.parametrize("source", instruction_sets.USERS_OF_GGML)
def test_the_sources_that_use_ggml_compile_without_a_warning(tmp_path, source):
    """The other sources get the same check from each set's harness."""
    flags = [*build.FLAGS, *flags_for("auto"), *instruction_sets.WARNINGS, f"-I{build._headers()}"]
    subprocess.run(["cc", *flags, "-c", build.SOURCES / source], cwd=tmp_path, check=True)
    assert (tmp_path / source).with_suffix(".o").exists()


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        build_named("avx-vnni", r"vpdpbusd\s.*%ymm"),
        build_named("avx512", r"vpmaddubsw\s.*%zmm"),
        build_named("avx512-vnni", r"vpdpbusd\s.*%zmm"),
        build_named("neon-i8mm", "smmla"),
    ],
)
def test_a_set_compiles_to_its_real_instructions_even_where_it_cannot_run(tmp_path, name, instruction):
    compiler, _ = instruction_sets.toolchain(SETS[name].machine)
    instruction_sets.compile_all([*compiler, *SETS[name].flags, *instruction_sets.WARNINGS], tmp_path)
    objdump = "objdump" if compiler == ["cc"] else compiler[0].replace("gcc", "objdump")
    for built in ("formats_32.o", "blocks.o", "limits.o"):
        assert re.search(instruction, subprocess.check_output([objdump, "-d", tmp_path / built], text=True))


@every_format
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (7, 3), (32, 8), (99, 9)])
def test_products_of_odd_shapes_have_the_same_bits_at_any_width_on_any_threads(runner, kind, rows, blocks):
    rng = np.random.default_rng(rows)
    columns = blocks * gguf.GGML_QUANT_SIZES[kind][0]
    weights = reference.random_weights(rng, kind, rows, columns)
    x = rng.standard_normal((32, columns), np.float32)
    whole = runner.product(kind, weights, x, 1)
    assert (
        reference.error(whole.reshape(1, -1), reference.product(kind, weights, x).reshape(1, -1))
        < PRODUCT_TOLERANCE
    )
    for width in range(1, 20) if rows == 99 else (1, 5, 13):
        assert np.array_equal(runner.product(kind, weights, x[-width:], 1 + width % 7), whole[-width:])


@every_format
def test_every_weight_is_unpacked_to_its_own_column(runner, kind):
    weights = reference.random_weights(np.random.default_rng(0), kind, 19, 256)
    x = np.eye(256, dtype=np.float32)
    expected = reference.product(kind, weights, x)
    assert np.allclose(runner.product(kind, weights, x, 2), expected, rtol=0.005, atol=1e-5 * expected.max())


@every_format
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_weights_cannot_overflow_a_sum(runner, kind, byte):
    rng = np.random.default_rng(0)
    x = np.abs(rng.standard_normal((40, 256), np.float32))
    x[:20] = rng.uniform(0.97, 1, (20, 256))
    x[10:30] *= rng.random((20, 256)) < 0.5
    x[::2] *= -1
    weights = reference.random_weights(rng, kind, 16, 256, fill=byte)
    expected = reference.product(kind, weights, x)
    assert np.abs(runner.product(kind, weights, x, 2) - expected).max() <= 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_no_weights_can_overflow_a_run_of_the_largest_activations(runner, name):
    """Every activation has the same size, and every weight is the one that is furthest from zero."""
    rng, kind = np.random.default_rng(0), GGMLQuantizationType[name]
    weights = reference.random_weights(rng, kind, 16, 256, fill=0xFF if name == "Q4_K" else 0)
    weights[:, 192:208] = 0x80  # Q6_K's largest scales. A row of Q4_K ends before them.
    x = np.repeat(np.float32([1, -1]), 8 * 256).reshape(16, 256)
    for width in (1, 16):
        expected = reference.product(kind, weights, x[:width])
        assert reference.error(runner.product(kind, weights, x[:width], 1), expected) < PRODUCT_TOLERANCE


def test_weights_with_the_signs_of_the_activations_cannot_overflow_a_sum(runner):
    rng, kind = np.random.default_rng(0), GGMLQuantizationType.Q8_0
    x = rng.standard_normal((60, 64), np.float32)
    x[:30] = np.sign(x[:30]) * rng.uniform(0.97, 1, (30, 64))
    blocks = np.empty((120, 2, 34), np.uint8)
    blocks[..., :2] = np.array([1], np.float16).view(np.uint8)
    blocks[..., 2:] = np.where(np.concatenate([x, -x]) > 0, 127, 128).reshape(120, 2, 32)
    weights = blocks.reshape(120, -1)
    assert (
        reference.error(runner.product(kind, weights, x, 2), reference.product(kind, weights, x))
        < PRODUCT_TOLERANCE
    )


@every_format
def test_activations_of_any_size(runner, kind):
    rng = np.random.default_rng(0)
    weights = reference.random_weights(rng, kind, 64, 256)
    x = rng.standard_normal((5, 256), np.float32) * np.float32([[1e-15], [1e15], [1], [1], [0]])
    x[2, 7], x[3, 32:] = 30_000, 0
    values = runner.product(kind, weights, x, 2)
    assert reference.error(values[:4], reference.product(kind, weights, x[:4])) < PRODUCT_TOLERANCE
    assert not values[4].any()


@pytest.mark.parametrize("name", ["Q4_K", "MXFP4", "F16"])
@pytest.mark.parametrize("inputs", [1, 3], ids=["one input", "an input for each choice"])
def test_experts_give_the_bits_of_plain_products_whoever_else_chose_them(runner, name, inputs):
    rng, kind = np.random.default_rng(0), GGMLQuantizationType[name]
    weights = reference.random_weights(rng, kind, 7 * 37, 512).reshape(7, 37, -1)
    x = rng.standard_normal((30, inputs, 512), np.float32)
    # Expert 0 is popular, 6 is never chosen, and -1 chooses none.
    odds = np.array([1, 20, 3, 3, 1, 1, 1]) / 30
    chosen = np.array([rng.choice(7, 3, replace=False, p=odds) - 1 for _ in x], np.int32)
    whole = runner.product(kind, weights, x, 2, chosen)
    assert reference.error(whole, reference.experts(kind, weights, x, chosen)) < PRODUCT_TOLERANCE
    assert (chosen < 0).any()
    assert not whole[chosen < 0].any()
    own_inputs = np.broadcast_to(x, (30, 3, 512))[chosen == 2]
    assert np.array_equal(whole[chosen == 2], runner.product(kind, weights[2], own_inputs, 1))
    for width in (1, 4, 13):
        part = runner.product(kind, weights, x[-width:], 1 + width % 5, chosen[-width:])
        assert np.array_equal(part, whole[-width:])


@pytest.mark.parametrize(
    ("heads", "cache_heads", "size"),
    [(5, 5, 64), (9, 3, 64), (8, 2, 128), (64, 1, 256), (4, 4, 80), (6, 2, 96), (2, 2, 100), (2, 1, 512)],
)
def test_attention_has_the_same_bits_at_any_width_on_any_threads(runner, heads, cache_heads, size):
    queries, cache, mask = attention_inputs(heads=heads, cache_heads=cache_heads, size=size)
    mask[np.tri(*mask.shape, 30, dtype=bool)] = -np.inf  # A sliding window.
    whole = runner.attention(queries, cache, mask, 1)
    assert reference.error(whole, reference.attention(queries, cache, mask)) < ATTENTION_TOLERANCE
    for width in (1, 2, 3, 4, 8, 17):
        part = runner.attention(queries[-width:], cache, mask[-width:], 1 + width % 5)
        assert np.array_equal(part, whole[-width:])


SINKS = np.float32([-30, 0, 3, 8, 12, 40])


@pytest.mark.parametrize(
    ("variant", "value_size"),
    [
        (Variant(soft_cap=5), 64),
        (Variant(sinks=SINKS), 64),
        (Variant(max_bias=8), 64),
        (Variant(soft_cap=50, sinks=SINKS), 40),
    ],
    ids=["soft cap", "sinks", "ALiBi", "together, with shorter values"],
)
def test_the_variants_of_attention(runner, variant, value_size):
    queries, cache, mask = attention_inputs(value_size=value_size)
    if variant.max_bias:
        mask -= np.abs(np.subtract.outer(np.arange(100, 150), np.arange(256))).astype(np.float16)
    whole = runner.attention(queries, cache, mask, 1, variant)
    assert reference.error(whole, reference.attention(queries, cache, mask, variant)) < ATTENTION_TOLERANCE
    assert reference.error(whole, reference.attention(queries, cache, mask)) > 0.1
    for width in (1, 5):
        assert np.array_equal(
            runner.attention(queries[-width:], cache, mask[-width:], 3, variant), whole[-width:]
        )


@pytest.mark.parametrize(("heads", "cache_heads", "size"), [(14, 2, 64), (4, 1, 256), (2, 2, 80)])
def test_attention_has_the_same_bits_on_more_threads_than_heads(runner, heads, cache_heads, size):
    queries, cache, mask = attention_inputs(cells=1024, heads=heads, cache_heads=cache_heads, size=size)
    whole = runner.attention(queries, cache, mask, 1)
    for width, threads in [(1, 16), (1, 23), (3, 16), (50, 16)]:
        assert np.array_equal(
            runner.attention(queries[-width:], cache, mask[-width:], threads), whole[-width:]
        )


def test_attention_does_not_depend_on_where_its_cells_lie_in_a_segment(runner):
    """In a tree, a node's ancestors have other branches between them, which other nodes see."""
    queries, cache, mask = attention_inputs()
    results = []
    for rng in map(np.random.default_rng, (1, 2)):
        _, spread, _ = attention_inputs(cells=512)
        places = np.concatenate([first + np.sort(rng.choice(128, 64, False)) for first in range(0, 512, 128)])
        spread_mask = np.full((50, 512), -np.inf, np.float16)
        spread[0][places], spread[1][places], spread_mask[:, places] = *cache, mask
        spread_mask[0] = np.where(rng.random(512) < 0.5, 0, -np.inf)
        results.append(runner.attention(queries, spread, spread_mask, 2)[1:])
    assert np.array_equal(*results)
    assert reference.error(results[0], reference.attention(queries, cache, mask)[1:]) < ATTENTION_TOLERANCE


@pytest.mark.parametrize("size", [32, 64, 96, 128])
def test_attention_over_a_cache_in_q8_0(runner, size):
    queries, cache, mask = attention_inputs(size=size)
    stored = [gguf.quantize(part.astype(np.float32), GGMLQuantizationType.Q8_0) for part in cache]
    # The kernel rounds the cache's numbers to F16.
    rounded = [gguf.dequantize(part, GGMLQuantizationType.Q8_0).astype(np.float16) for part in stored]
    whole, expected = runner.attention(queries, stored, mask, 1), reference.attention(queries, rounded, mask)
    assert reference.error(whole, expected) < ATTENTION_TOLERANCE
    for width in (1, 7):
        assert np.array_equal(runner.attention(queries[-width:], stored, mask[-width:], 3), whole[-width:])


@pytest.mark.parametrize("row", [64, 96, 576])
def test_the_operations_between_products(runner, row):
    if isinstance(runner, InsideGgml):
        x = np.random.default_rng(row).standard_normal((9, row // 32, 64), np.float32)
        assert reference.error(runner.small_ops(x, 3), probe.small_ops(None, x, 1).values) < 0.005
        return
    a, b = 4 * np.random.default_rng(0).standard_normal((2, 7, row), np.float32)
    a[0, :2] = -200, 200
    x = a.astype(np.float64)
    expected = {
        "ADD": x + b,
        "MULTIPLY": x * b,
        "WEIGH": x * b[:, :1],
        "SCALE": x / 4,
        "NORMALIZE": x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 0.25),
        "SWIGLU": x / (1 + np.exp(-x)) * b,
        "GEGLU": x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) * b,
    }
    for kind, values in expected.items():
        assert np.allclose(runner.row_op(kind, a, b), values, rtol=1e-5, atol=1e-5), kind
    for by_halves, (real, imaginary) in enumerate([np.s_[:32:2, 1:32:2], np.s_[:16, 16:32]]):
        turned, values = (x[:, real] + 1j * x[:, imaginary]) * (b[:, real] + 1j * b[:, imaginary]), x.copy()
        values[:, real], values[:, imaginary] = turned.real, turned.imag
        assert np.allclose(runner.row_op("ROTATE", a, b, 32, by_halves), values, rtol=1e-5, atol=1e-4)
    stored = runner.row_op("STORE", a, b).reshape(-1).view(np.float16)
    assert np.array_equal(stored[: a.size], a.reshape(-1).astype(np.float16))
