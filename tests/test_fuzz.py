"""Whatever we parse ourselves gives a result or a clear error.

Batch files and GGUF headers are fuzzed beside their other tests.
"""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline import InputError
from draftline.commands.chat import store
from draftline.models.convert.safetensors import read_index
from draftline.models.spec import HubSpec, LocalFolder, parse
from draftline.settings.resolve import resolve
from draftline.settings.schema import OPTIONS, key
from draftline.structured.schema.compiler import compile_schema
from draftline.structured.schema.document import KEYWORDS

MANY = settings(max_examples=300)


def values(keys, words=()):
    leaves = st.none() | st.booleans() | st.integers(-3, 2**65) | st.floats() | st.text(max_size=3)
    return st.recursive(
        leaves | st.sampled_from([*words, 0, 1, 2]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner, max_size=4),
        max_leaves=8,
    )


@MANY
@given(
    st.lists(
        st.sampled_from(
            [*"/:@.~#?%\0 a\udcff", "owner/repo", "https://huggingface.co/", "blob", ".gguf", "Q8_0"]
        ),
        max_size=9,
    )
)
def test_model_names(tmp_path, monkeypatch, parts):
    monkeypatch.chdir(tmp_path)
    with suppress(InputError):
        spec = parse("".join(parts))
        assert spec.repo.count("/") == 1 if isinstance(spec, HubSpec) else isinstance(spec, LocalFolder)


@MANY
@given(
    st.dictionaries(
        st.sampled_from([*map(key, OPTIONS), "extends"]),
        values(["a"], ["", "~", "\0", "none", "p.toml"]),
        max_size=3,
    ),
    st.binary(max_size=2),
)
def test_profiles(tmp_path, table, junk):
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in ({"model": "a/b"} | table).items()]
    (tmp_path / "p.toml").write_bytes("".join(lines).encode() + junk)
    with suppress(InputError):
        assert resolve(tmp_path / "p.toml", {}).model


@MANY
@given(
    st.fixed_dictionaries(
        {
            name: values(["a"], [usual])
            for name, usual in [("dtype", "F16"), ("shape", [2]), ("data_offsets", [0, 4])]
        }
    ),
    st.integers(-2, 2),
)
def test_safetensors_headers(tmp_path, entry, error):
    header = json.dumps({"t": entry}).encode()
    (tmp_path / "m.safetensors").write_bytes((len(header) + error).to_bytes(8, "little") + header + b"    ")
    with suppress(InputError):
        assert read_index(tmp_path / "m.safetensors")["t"].read().nbytes <= 6


@MANY
@given(
    values(
        ["version", "settings", "messages", "forgotten", "role", "content", "text", "seed"],
        ["user", "system"],
    )
)
def test_saved_chats(tmp_path, data):
    (tmp_path / "c.json").write_text(json.dumps(data))
    with suppress(InputError):
        assert all(
            isinstance(message["content"], str) for message in store.read(tmp_path / "c.json")[0].messages
        )


@MANY
@given(
    values(
        [*sum(KEYWORDS.values(), ()), "type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "$schema"],
        [*KEYWORDS, "#", "^a*$"],
    )
)
def test_json_schemas(schema):
    with suppress(InputError):
        assert not compile_schema(json.dumps(schema), "It").start().is_complete


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_nesting(tmp_path, depth):
    (tmp_path / "deep.toml").write_text("stop = " + "[" * depth + "]" * depth)
    (tmp_path / "deep.json").write_text("[" * depth + "]" * depth)
    for read in (lambda: resolve(tmp_path / "deep.toml", {}), lambda: store.read(tmp_path / "deep.json")):
        with pytest.raises(InputError):
            read()
