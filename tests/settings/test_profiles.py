from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import InputError
from draftline.settings import profiles
from draftline.settings.resolve import request_settings, resolve
from draftline.settings.schema import OPTIONS

LLAMA_1B = "bartowski/Llama-3.2-1B-Instruct-GGUF:Q8_0"
BUNDLED = {
    "commit-message": (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0",
        "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
    ),
    "smollm2": ("HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0", "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B:Q4_K_M", "auto"),
    "llama-3.1-8b": ("bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q8_0", LLAMA_1B),
    "article": ("bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q8_0", LLAMA_1B),
    "llama-3.3-70b": ("bartowski/Llama-3.3-70B-Instruct-GGUF:Q4_K_M", LLAMA_1B),
    "qwen2.5-coder-7b": (
        "Qwen/Qwen2.5-Coder-7B-Instruct-GGUF:Q4_K_M",
        "Qwen/Qwen2.5-Coder-0.5B-Instruct-GGUF:Q8_0",
    ),
    "qwen3-8b": ("Qwen/Qwen3-8B-GGUF:Q4_K_M", "Qwen/Qwen3-0.6B-GGUF:Q8_0"),
    "qwen3.5-9b": ("unsloth/Qwen3.5-9B-MTP-GGUF:UD-Q4_K_XL", "auto"),
    "qwen3.6-35b-a3b": ("unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_XL", "auto"),
    "qwen3.8-27b": ("ggml-org/Qwen3.8-27B-GGUF:Q4_K_M", "auto"),
    "gemma-4-e4b": ("unsloth/gemma-4-E4B-it-qat-GGUF:UD-Q4_K_XL", "auto"),
    "gemma-4-26b-a4b": ("unsloth/gemma-4-26B-A4B-it-GGUF:UD-Q4_K_XL", "auto"),
    "gpt-oss-20b": ("ggml-org/gpt-oss-20b-GGUF:MXFP4", "auto"),
    "gemma-3-12b": ("ggml-org/gemma-3-12b-it-GGUF:Q4_K_M", "ggml-org/gemma-3-270m-it-GGUF:Q8_0"),
}


@pytest.fixture
def personal(tmp_path, monkeypatch):
    folder = tmp_path / "draftline" / "profiles"
    folder.mkdir(parents=True)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def write(name, text, encoding="utf-8"):
        (folder / f"{name}.toml").write_bytes(text.encode(encoding))
        return folder / f"{name}.toml"

    return write


def test_the_bundled_profiles():
    assert {
        name: (resolve(name, {}).model, resolve(name, {}).draft) for name in profiles.available()
    } == BUNDLED
    article = resolve("article", {})
    assert (article.ctx_size, article.strategy, article.draft_max, article.draft_p_min) == (
        4096,
        "fixed",
        16,
        0.9,
    )


def test_a_flag_beats_the_profile_beats_its_parent_beats_the_default(personal):
    personal("mine", 'extends = "article"\ndraft-max = 8\ntop-k = 5\nstop = "END"')
    settings = resolve("mine", {"top_k": "7"})
    assert (settings.top_k, settings.draft_max, settings.draft_p_min, settings.top_p) == (7, 8, 0.9, 0.95)
    assert settings.stop == ("END",)


def test_the_default_profile(monkeypatch):
    assert resolve(None, {}) == resolve("smollm2", {})
    monkeypatch.setenv("DRAFTLINE_PROFILE", "article")
    assert resolve(None, {}) == resolve("article", {})


def test_a_model_given_with_no_profile_does_not_inherit_a_draft():
    assert resolve(None, {"model": "a.gguf"}).draft is None
    assert resolve("smollm2", {"model": "a.gguf"}).draft == BUNDLED["smollm2"][1]
    assert resolve("smollm2", {"draft": "None"}).draft is None


def test_shaping_the_draft_beats_only_a_lower_strategy(personal):
    personal("plain", 'extends = "smollm2"\nstrategy = "off"')
    assert resolve("plain", {}).strategy == "off"
    assert resolve("plain", {"draft_max": 3}).strategy == "fixed"
    assert resolve("article", {"strategy": "off"}).strategy == "off"
    assert resolve("article", {"strategy": "off", "draft_max": 3}).strategy == "off"


def test_a_personal_profile_shadows_and_may_extend_a_bundled_one(personal):
    personal("llama-3.1-8b", 'extends = "llama-3.1-8b"\nthreads = 3')
    settings = resolve("article", {})
    assert (settings.threads, settings.draft) == (3, LLAMA_1B)


def test_paths_are_relative_to_the_profile(tmp_path, monkeypatch):
    (tmp_path / "set" / "local" / "folder").mkdir(parents=True)
    (tmp_path / "base.toml").write_text('model = "models/a.gguf"\nfile = "p.txt"')
    (tmp_path / "set" / "p.toml").write_text('extends = "../base.toml"\ndraft = "local/folder:F16"')
    monkeypatch.chdir("/")
    settings = resolve(tmp_path / "set" / "p.toml", {})
    assert (Path(settings.model), settings.file) == (tmp_path / "models/a.gguf", tmp_path / "p.txt")
    assert settings.draft == f"{tmp_path}/set/local/folder:F16"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_as_people_save_it(personal, encoding):
    personal("clean", 'extends = "smollm2"\nstrategy = "off"\ndraft-max = 8\ntemperature = 0.5')
    personal(
        "Saved", '\r\nExtends = "SmolLM2"\r\nstrategy = "OFF"\r\n\r\nDRAFT_MAX = "8"\r\ntemp = 0.5', encoding
    )
    assert resolve("saved", {}) == resolve("clean", {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "a/b"\ndraft-maxx = 4', "line 2, draft-maxx is not a known key: did you mean draft-max"),
        ('\n\ntop-p = "high"', "line 3, top-p must be a number from 0 to 1, not 'high'"),
        ("threads = true", "threads must be a whole number"),
        ("draft-max = 2.5", "draft-max must be a whole number"),
        ("temp = 1\ntemperature = 2", "line 2.*a second time"),
        ("[sampling]\ntemp = 1", "line 1, sampling starts a table"),
        ("model = a/b", "not valid TOML.*line 1"),
        ("extends = 3", "extends must be text"),
        ('extends = "nope"', r"no profile named 'nope', which .*bad\.toml extends"),
        ('extends = "bad"', "circle"),
        ("temp = 1", "No main model"),
    ],
)
def test_a_bad_profile_is_explained(personal, text, message):
    personal("bad", text)
    with pytest.raises(InputError, match=message):
        resolve("bad", {})


def test_llama_cpp_s_names_are_keys(personal):
    personal("theirs", 'hf-repo = "a/b"\nn_predict = 5\nsys = "Be brief"')
    personal("ours", 'model = "a/b"\nmax-tokens = 5\nsystem = "Be brief"')
    assert resolve("theirs", {}) == resolve("ours", {})


def test_llama_cpp_spellings_of_no_limit():
    flags = {"max_tokens": "-1", "seed": -1, "threads": "-1", "gpu_layers": "auto"}
    assert resolve("smollm2", flags) == resolve("smollm2", {})


def test_a_request_cannot_change_what_is_loaded():
    with pytest.raises(InputError, match="ctx_size cannot change for one request"):
        request_settings(resolve("smollm2", {}), {"ctx_size": 99})


scalars = st.one_of(st.integers(), st.floats(), st.booleans(), st.text(max_size=8), st.none())


@given(st.dictionaries(st.sampled_from(list(OPTIONS)), scalars | st.lists(scalars, max_size=2), max_size=2))
def test_any_value_is_in_range_or_clearly_refused(flags):
    try:
        settings = resolve("smollm2", flags)
    except InputError:
        return
    for name, option in OPTIONS.items():
        if option.low is not None and getattr(settings, name) is not None:
            assert option.low <= getattr(settings, name) <= (option.high or float("inf"))
