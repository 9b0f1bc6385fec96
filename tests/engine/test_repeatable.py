"""`repeatable`, in a reply and in `check`: true where the bits really are the same, and false elsewhere."""

import gguf
import numpy as np
import pytest

from draftline import Engine
from draftline.backend.solo import Solo
from tests.rigs import architectures, tiny
from tests.rigs.process import json_of


def with_matrices(path, kinds, head=tiny.HEAD):
    """The tiny model with attention of its own, and some matrices in other formats."""
    rng, width = np.random.default_rng(0), tiny.WIDTH
    shapes = {"attn_q": (tiny.HEADS * head, width), "attn_output": (width, tiny.HEADS * head)}
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (tiny.KV_HEADS * head, width))
    names = {f"blk.{layer}.{name}": shape for layer in range(tiny.LAYERS) for name, shape in shapes.items()}
    names |= {"output": (tiny.VOCAB, width)} if "output" in kinds else {}

    def add(writer):
        writer.add_key_length(head)
        writer.add_value_length(head)
        for name, shape in names.items():
            kind = gguf.GGMLQuantizationType[kinds.get(name.split(".")[-1], "Q8_0")]
            values = rng.standard_normal(shape, np.float32) / 10
            writer.add_tensor(f"{name}.weight", tiny.quantize(values, kind), raw_dtype=kind)

    return tiny.write_gguf(path, edit=add, without=(*shapes, *kinds))


MODELS = {
    "F16 attn_v and output": lambda path: with_matrices(path, {"attn_v": "F16", "output": "F16"}),
    "BF16 and MXFP4": lambda path: with_matrices(path, {"attn_q": "BF16", "attn_k": "MXFP4"}),
    "ternary": lambda path: with_matrices(path, {"attn_q": "TQ1_0", "attn_k": "TQ2_0"}),
    "a mix of IQ1 to IQ3": lambda path: with_matrices(
        path, {"attn_q": "IQ1_M", "attn_k": "IQ2_XS", "attn_v": "IQ3_S"}
    ),
    "heads of 80": lambda path: with_matrices(path, {}, head=80),
    "heads of 96": lambda path: with_matrices(path, {}, head=96),
    **{
        name: lambda path, name=name: architectures.write(path, name)
        for name in (*architectures.NAMES, "gemma2")
    },
}


def finding(path, *flags):
    (found,) = (one for one in json_of("check", "-m", path, *flags)["checks"] if one["name"] == "repeatable")
    return found["status"], found["reason"]


@pytest.mark.parametrize("name", MODELS)
def test_a_covered_model_is_repeatable_and_says_so(kernels, tmp_path, name):
    path, tokens = MODELS[name](tmp_path / "m.gguf"), list(range(100))
    wide, narrow = (Solo.load(path, context_size=256, threads=threads, kernels=kernels) for threads in (2, 1))
    one_by_one = [narrow.extend([token], token, 1)[0].copy() for token in tokens]
    assert np.array_equal(wide.extend(tokens, 0, 8), one_by_one[-8:])
    with Engine(model=path) as engine:
        assert engine.generate("Hi", max_tokens=3).repeatable is True
    assert "cannot change the text" in finding(path)[1]


def test_one_matrix_that_is_not_covered_is_enough_and_check_names_it(kernels, tmp_path):
    path = with_matrices(tmp_path / "m.gguf", {"attn_v": "NVFP4"})
    reply = json_of("run", "Hi", "-m", path, "-n", 3)
    assert (reply["kernels"], reply["repeatable"]) == (True, False)
    status, reason = finding(path)
    assert (status, "blk.0.attn_v.weight (nvfp4)" in reason) == ("warning", True)


def test_attention_that_is_not_covered_is_enough_too(kernels, tmp_path):
    path = with_matrices(tmp_path / "m.gguf", {}, head=1056)
    assert json_of("run", "Hi", "-m", path, "-n", 3)["repeatable"] is False
    assert "attention with heads of 1056" in finding(path)[1]


@pytest.mark.parametrize("setting", ['kernels = "off"', 'accept = "rejection"', 'accept = "lenient"'])
def test_other_kernels_and_other_rules_are_not(kernels, main_gguf, tmp_path, setting):
    (profile := tmp_path / "p.toml").write_text(setting)
    assert json_of("run", "Hi", "-m", main_gguf, "-n", 3, "-P", profile)["repeatable"] is False
    assert "can differ" in finding(main_gguf, "-P", profile)[1]
