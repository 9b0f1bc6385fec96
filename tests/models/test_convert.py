"""Conversion, checked against the Llama architecture as Hugging Face defines it."""

import io
import json
import signal
import subprocess
import time

import numpy as np
import pytest
import sentencepiece

from draftline import Engine, InputError, pull
from draftline.backend.solo import Solo
from draftline.models.convert.writing import write_gguf
from draftline.models.header import read_model
from tests.rigs import tiny
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import DRAFTLINE

TOKENS = list(b"The order of a head's rows matters, and nothing but the logits shows it.")
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def frequencies(theta, scaling):
    for i in range(0, tiny.HEAD, 2):
        frequency = theta ** (-i / tiny.HEAD)
        if scaling == LLAMA3:
            kept = min(max((64 * frequency / (2 * np.pi) - 1) / 3, 0), 1)
            frequency *= kept + (1 - kept) / 8
        elif scaling:
            frequency /= scaling["factor"]
        yield frequency


def forward(tensors, theta=10000.0, scaling=None):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] * np.array(list(frequencies(theta, scaling)))
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate(
            [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1
        )

    x = tensors["model.embed_tokens.weight"][TOKENS].astype(np.float64)
    for layer in (f"model.layers.{i}" for i in range(tiny.LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(len(x), -1, tiny.HEAD) for p in "qkv")
        k, v = (np.repeat(part, tiny.HEADS // tiny.KV_HEADS, axis=1) for part in (k, v))
        shares = np.exp(np.einsum("thd,chd->htc", rotate(q), rotate(k)) / np.sqrt(tiny.HEAD)) * np.tri(len(x))
        mixed = np.einsum("htc,chd->thd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(
            gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj"
        )
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens")


def assert_converts(folder, tensors, expected, **config):
    """The quantizer is a process of its own, and would only copy the floats, so it is left out here."""
    tiny.write_folder(folder, tensors, dtype="F32", **config)
    write_gguf(folder, ["model.safetensors"], "m", folder / "m.gguf", lambda *_: None)
    assert_logits(folder / "m.gguf", expected)


def assert_logits(path, expected):
    model = Solo.load(path, context_size=256, threads=1, kernels=None)
    logits = model.extend(TOKENS, 0, len(TOKENS)).copy()
    model.close()
    assert np.abs(logits - expected).max() < 0.02 * expected.std()


@pytest.fixture
def tensors():
    """Rounded so that every stored format holds them exactly."""
    return {name: np.round(values * 64) / 64 for _, name, values in tiny.weights()}


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_logits_in_each_stored_format(tmp_path, tensors, dtype):
    path, _ = pull(model=f"{tiny.write_folder(tmp_path, tensors, dtype=dtype, shards=3)}:F32")
    assert_logits(path, forward(tensors))


@pytest.mark.parametrize("scaling", [LLAMA3, {"type": "linear", "factor": 4.0}])
def test_logits_with_scaled_rope(tmp_path, tensors, scaling):
    expected = forward(tensors, 500.0, scaling)
    assert_converts(tmp_path / "old", tensors, expected, rope_theta=500, rope_scaling=scaling)
    parameters = scaling | {"rope_theta": 500}
    assert_converts(tmp_path / "new", tensors, expected, rope_parameters=parameters)


def test_logits_with_tied_embeddings_and_biases(tmp_path, tensors):
    del tensors["lm_head.weight"]
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name.replace("weight", "bias")] = 4 * tensors[name][:, 0]
    assert_converts(tmp_path, tensors, forward(tensors), tie_word_embeddings=True)


def test_the_tokenizer_and_template_come_along(tmp_path):
    with Engine(model=f"{tiny.write_folder(tmp_path)}:q8_0") as engine:
        expected = [tiny.IM_START, *"user\né ".encode(), 256, tiny.IM_END, 10, tiny.IM_START, *b"assistant\n"]
        assert engine.tokenize("é ~~") == expected


def test_a_sentencepiece_model_gives_its_own_ids(tmp_path):
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the sky is blue because light is scattered by the air"] * 9),
        model_writer=stored,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    tiny.write_folder(tmp_path, {name: values for _, name, values in tiny.weights(vocab=304)}, vocab_size=304)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(stored.getvalue())
    text = "the light is blue 天"
    expected = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()).encode(text, add_bos=True)
    with Engine(model=f"{tmp_path}:Q8_0") as engine:
        assert engine.tokenize(text, raw=True) == expected


def test_a_changed_folder_is_converted_again(tmp_path):
    first, _ = pull(model=f"{tiny.write_folder(tmp_path)}:Q8_0")
    assert pull(model=f"{tmp_path}:Q8_0")[0] == first
    second, _ = pull(model=f"{tiny.write_folder(tmp_path, max_position_embeddings=99)}:Q8_0")
    assert read_model(second).number("context_length") == 99
    assert {matrix.format for matrix in read_model(second).matrices.values()} == {"Q8_0"}


def test_two_at_once_and_what_a_killed_one_left(tmp_path):
    name = f"{tiny.write_folder(tmp_path)}:Q8_0"
    path, _ = pull(model=name)
    whole = path.read_bytes()
    path.with_suffix(".partial").mkdir()
    path.rename(path.with_suffix(".partial") / "1-quantized")
    children = [
        subprocess.Popen([DRAFTLINE, "pull", "-m", name], stdout=subprocess.DEVNULL) for _ in range(2)
    ]
    assert [child.wait() for child in children] == [0, 0]
    assert path.read_bytes() == whole
    assert not path.with_suffix(".partial").exists()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_conversion_that_is_ended_leaves_nothing_that_models_does_not_show(tmp_path, monkeypatch, how):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    name = f"{tiny.write_folder(tmp_path / 'model')}:Q8_0"
    with subprocess.Popen(
        [DRAFTLINE, "pull", "-m", name], preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as child:
        while not [*tmp_path.glob("cache/**/*.partial/*")]:
            assert child.poll() is None
            time.sleep(0.002)
        child.send_signal(how)
    listed = [row["kind"] for row in json_of("models", "list") if row["spec"] == name]
    assert (child.returncode, listed) == (-how, ["unfinished"] * (how == signal.SIGKILL))
    assert not listed or draftline("models", "rm", name, "--yes").returncode == 0
    assert not [*tmp_path.glob("cache/**/*.partial")]


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


def other_splitting(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": {"type": "Whitespace"}}))


@pytest.mark.parametrize(
    ("config", "damage", "message"),
    [
        ({"architectures": ["Gemma3ForCausalLM"]}, None, "Gemma3ForCausalLM model, and only Llama"),
        ({"rope_scaling": {"type": "yarn"}}, None, "yarn RoPE"),
        ({"quantization_config": {"bits": 4}}, None, "already quantized"),
        ({"hidden_size": "wide"}, None, "no usable hidden_size"),
        ({"num_hidden_layers": 3}, None, "has no model.layers.2"),
        ({"num_hidden_layers": 1}, None, "a tensor that Llama does not"),
        ({"vocab_size": 100}, None, "does not fit"),
        ({}, cut_short, "cut short"),
        ({}, other_splitting, "no tokenizer that draftline can convert"),
        ({}, lambda folder: (folder / "config.json").unlink(), "config.json cannot be read"),
        ({}, lambda folder: (folder / "tokenizer.json").write_text("{"), "not a JSON object"),
        ({}, lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "LFS"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, config, damage, message):
    tiny.write_folder(tmp_path, **config)
    if damage:
        damage(tmp_path)
    with pytest.raises(InputError, match=message):
        pull(model=tmp_path)


def test_an_unknown_quant_lists_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"cannot be converted to Q9: .*Q4_K_M"):
        pull(model=f"{tiny.write_folder(tmp_path)}:Q9")
