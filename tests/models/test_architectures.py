"""Each convertible architecture, against what llama.cpp's converter and Transformers made of it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from draftline import Engine, InputError, pull
from draftline.backend.solo import Solo
from draftline.models.convert.architectures import ARCHITECTURES
from draftline.models.convert.writing import predict_header, write_gguf
from draftline.models.header import read_model
from draftline.models.sampling_defaults import sampling_defaults
from tests.rigs import checkpoints

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())
YARN = checkpoints.CASES["qwen2-yarn"][1]["rope_scaling"]
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

every_case = pytest.mark.parametrize("case", checkpoints.CASES)


def converted(folder):
    write_gguf(folder, ["model.safetensors"], "m", folder / "m.gguf", lambda *_: None)
    return folder / "m.gguf"


def change_tokenizer(folder, **changes):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_every_row_has_a_case():
    assert {row.source for row in ARCHITECTURES} == {name.lower() for name, _ in checkpoints.CASES.values()}


@every_case
def test_the_tensors_and_metadata_are_those_of_llama_cpps_converter(tmp_path, case):
    found = checkpoints.described(converted(checkpoints.write(tmp_path, case)))
    assert found["tensors"] == REFERENCES[case]["tensors"]
    # llama.cpp does not read this key for SmolLM3, whose pattern it has built in.
    expected = {
        key: value for key, value in REFERENCES[case]["metadata"].items() if "rope_pattern" not in key
    }
    assert {key: found["metadata"].get(key) for key in expected} == expected


@every_case
def test_the_logits_are_those_of_transformers(tmp_path, case):
    model = Solo.load(converted(checkpoints.write(tmp_path, case)), context_size=256, threads=1, kernels=None)
    logits = model.extend(checkpoints.TOKENS, 0, 1)[-1, :32].copy()
    model.close()
    expected = np.array(REFERENCES[case]["logits"])
    assert np.abs(logits - expected).max() < 0.05 * expected.std()


def test_a_mixture_is_quantized_as_predicted_and_runs(tmp_path):
    folder = checkpoints.write(tmp_path, "granite-moe")
    path, _ = pull(model=f"{folder}:Q8_0")
    assert predict_header(folder, "m", "Q8_0", path).matrices == read_model(path).matrices
    with Engine(model=path, kernels="off") as engine:
        assert len(engine.generate("Hi", max_tokens=3, temperature=0).tokens) == 3


@pytest.mark.parametrize(
    ("case", "changes", "length"),
    [
        ("mistral", {"sliding_window": 64}, 64),
        ("mistral", {"sliding_window": 4096}, 256),
        ("qwen2", {"use_sliding_window": True}, 16),
        ("smollm3", {"sliding_window": 32, "layer_types": ["sliding_attention"] * 4}, 32),
        ("llama", {"sliding_window": 64, "use_sliding_window": True}, 256),
    ],
)
def test_the_context_ends_where_a_window_would_begin_to_slide(tmp_path, case, changes, length):
    path = converted(checkpoints.write(tmp_path, case, **changes))
    assert read_model(path).number("context_length") == length


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3", {"architectures": ["Qwen3MoeForCausalLM"]}, "only Llama, Mistral, Qwen 2"),
        (
            "qwen3",
            {"rope_scaling": {"rope_type": "llama3"}},
            "llama3 RoPE, which cannot be converted for Qwen 3",
        ),
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic RoPE"),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.0}}, "its own attention_factor"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4}}, "no original_max_position_embeddings"),
        ("qwen3", {"rope_parameters": {"full_attention": YARN}}, "its own full_attention"),
        ("qwen3", {"is_causal": False}, "attention to later tokens"),
        ("qwen2", {"head_dim": 64}, "head_dim of its own"),
        ("mistral", {"partial_rotary_factor": 0.5}, "part of each head"),
        ("mistral", {"hidden_act": "gelu"}, "gelu in place of silu"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("granite-moe", {"num_experts_per_tok": 5}, "more experts"),
        ("granite-moe", {"num_local_experts": 2}, "router.layer.weight of shape [2, 128]"),
        ("granite-moe", {"tie_word_embeddings": False}, "has no lm_head.weight"),
        ("qwen2", {"edit": lambda found: found.pop("model.layers.3.self_attn.k_proj.bias")}, "k_proj.bias"),
        ("qwen3", {"edit": lambda found: found.pop("model.layers.0.self_attn.q_norm.weight")}, "q_norm"),
        ("granite-biases", {"architectures": ["SmolLM3ForCausalLM"]}, "a tensor that SmolLM3 does not"),
    ],
)
def test_a_variant_that_llama_cpp_would_get_wrong_is_refused(tmp_path, case, changes, message):
    with pytest.raises(InputError, match=f"{re.escape(message)}.*use a GGUF"):
        converted(checkpoints.write(tmp_path, case, **changes))


@pytest.mark.parametrize(
    ("case", "pattern", "name"),
    [
        ("llama", LLAMA3_SPLIT, "llama-bpe"),
        ("smollm3", LLAMA3_SPLIT, "smaug-bpe"),
        ("qwen3", LLAMA3_SPLIT.replace("{1,3}", ""), "qwen2"),
        ("mistral", TEKKEN_SPLIT, "tekken"),
    ],
    ids=lambda value: value[:9],
)
def test_the_pre_tokenizer_has_llama_cpps_name(tmp_path, case, pattern, name):
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    folder = checkpoints.write(tmp_path, case)
    change_tokenizer(folder, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    assert read_model(converted(folder)).text("tokenizer.ggml.pre") == name


@pytest.mark.parametrize(("token", "name"), [("~~", "refact"), ("42", "gpt-2")])
def test_granite_splits_digits_off_unless_it_has_longer_numbers(tmp_path, token, name):
    path = checkpoints.write(tmp_path, "granite") / "tokenizer.json"
    path.write_text(path.read_text().replace('"~~"', f'"{token}"'))
    assert read_model(converted(tmp_path)).text("tokenizer.ggml.pre") == name


def test_qwens_normalizer_is_recorded_and_any_other_is_refused(tmp_path):
    folder = change_tokenizer(checkpoints.write(tmp_path, "qwen3"), normalizer={"type": "NFC"})
    assert read_model(converted(folder)).metadata["tokenizer.ggml.normalizer.nfc"] is True
    change_tokenizer(folder, normalizer={"type": "Sequence", "normalizers": [{"type": "Lowercase"}]})
    with pytest.raises(InputError, match="rewrites text with Lowercase"):
        converted(folder)


def test_a_template_file_wins_over_the_tokenizers_config(tmp_path):
    (checkpoints.write(tmp_path, "smollm3") / "chat_template.jinja").write_text("{{ messages }}")
    assert read_model(converted(tmp_path)).text("tokenizer.chat_template") == "{{ messages }}"


@pytest.mark.parametrize(("case", "expected"), [("qwen3", {"temperature": 0.6, "top_k": 20}), ("llama", {})])
def test_the_makers_sampling_settings_come_along(tmp_path, case, expected):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": None}
    (checkpoints.write(tmp_path, case) / "generation_config.json").write_text(json.dumps(settings))
    assert sampling_defaults(read_model(converted(tmp_path))) == expected


def test_sampling_settings_make_a_new_version_only_if_they_were_read(tmp_path):
    def pulled(folder, temperature):
        (folder / "generation_config.json").write_text(json.dumps({"temperature": temperature}))
        return pull(model=f"{folder}:Q8_0")[0]

    old, new = (checkpoints.write(tmp_path / name, "qwen3") for name in ("old", "new"))
    as_released, _ = pull(model=f"{old}:Q8_0")
    assert pulled(old, 0.5) == as_released
    assert pulled(new, 0.5) != pulled(new, 0.25)
