"""Bad model files, and pairs that do not match."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import Engine, InputError, pull
from draftline.models.header import read_model
from draftline.models.vocabularies import compare
from tests.rigs import tiny


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:10], "cut short"),
        (lambda data: data[:1000], "cut short"),
        (lambda data: data[:-1], "cut short, at"),
        (lambda data: data[:4] + b"\1" + data[5:], "GGUF version 1"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged header"),
        (lambda data: b"\n<!DOCTYPE html><html>", "web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: b"PK\3\4" + data, "not a GGUF"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "cannot load.*blk.1.ffn_up"),
        (lambda data: data.replace(b"llama", b"xlama"), "cannot load.*xlama"),
    ],
)
def test_a_damaged_file_is_named_for_what_it_is(tmp_path, main_gguf, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(main_gguf.read_bytes()))
    with pytest.raises(InputError, match=message):
        Engine(model=main_gguf, draft=tmp_path / "bad.gguf")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_type("mmproj"), "projector"),
        (lambda w: w.add_causal_attention(False), "embedding model"),
    ],
)
def test_a_model_of_another_kind(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        pull(model=tiny.write_gguf(tmp_path / "m.gguf", edit=edit))


def test_any_shard_names_a_split_model_and_a_missing_one_is_named(tmp_path):
    tiny.write_gguf(tmp_path / "m.gguf", split=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert pull(model=third)[0] == pull(model=tmp_path)[0] == first
    second.unlink()
    with pytest.raises(InputError, match=second.name):
        pull(model=first)


@given(st.integers(4, 6000), st.binary(min_size=1, max_size=8))
def test_any_damage_to_a_header_is_read_or_clearly_refused(tmp_path, main_gguf, at, junk):
    data = main_gguf.read_bytes()
    (tmp_path / "m.gguf").write_bytes(data[:at] + junk + data[at + len(junk) :])
    try:
        header = read_model(tmp_path / "m.gguf")
    except InputError:
        return
    assert header.matrices


def test_an_unrelated_vocabulary_gets_a_note_and_its_first_difference_is_found(tmp_path, main_gguf, notes):
    tokens = tiny.tokens()
    tokens[65], tokens[66] = tokens[66], tokens[65]
    pull(
        model=main_gguf,
        draft=(draft := tiny.write_gguf(tmp_path / "d.gguf", vocabulary=tokens)),
        reporter=notes,
    )
    assert ["another vocabulary" in note for note in notes.all] == [True]
    with pytest.raises(InputError, match="token 65 is 'B' in one and 'A' in the other"):
        compare(read_model(main_gguf), read_model(draft))


def test_other_bos_and_eos_ids_get_a_note(tmp_path, main_gguf, engine, notes):
    draft = tiny.write_gguf(tmp_path / "d.gguf", edit=lambda writer: writer.add_eos_token_id(tiny.BOS))
    with Engine(model=main_gguf, draft=draft, reporter=notes) as mixed:
        assert (
            mixed.generate("Hi", seed=1, max_tokens=9).tokens
            == engine.generate("Hi", seed=1, max_tokens=9).tokens
        )
    assert notes.all == ["The two models have EOS ids 259 and 257; the answer is unaffected."]


@pytest.mark.parametrize("strategy", ["fixed", "auto"])
def test_a_main_model_that_writes_ids_which_its_draft_lacks(tmp_path, main_gguf, kernels, strategy):
    padded = tiny.write_gguf(
        tmp_path / "m.gguf", vocabulary=tiny.tokens() + [f"[PAD{n}]" for n in range(300)]
    )
    wild = {"seed": 1, "max_tokens": 60, "temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0}
    with Engine(model=padded, draft=main_gguf, **wild) as mixed:
        tokens = mixed.generate("Hi", strategy=strategy).tokens
        assert (tokens, max(tokens) >= tiny.VOCAB) == (mixed.generate("Hi", strategy="off").tokens, True)


def test_padding_and_renamed_special_tokens_only_get_notes(tmp_path, main_gguf, engine, notes):
    tokens = [token.replace("<|bos|>", "<|begin|>") for token in tiny.tokens()] + ["[PAD1]", "[PAD2]"]
    padded = tiny.write_gguf(tmp_path / "d.gguf", vocabulary=tokens)
    with Engine(model=main_gguf, draft=padded, reporter=notes) as mixed:
        reply = mixed.generate("Hi", seed=1, max_tokens=20)
    assert reply.tokens == engine.generate("Hi", seed=1, max_tokens=20).tokens
    assert "special tokens" in notes.all[0]
    assert "swapped" in notes.all[1]
