from pathlib import Path

import pytest

from draftline import InputError
from draftline.models.choose import choose
from draftline.models.sources import DRAFT_QUANTS, MAIN_QUANTS
from draftline.models.spec import HubSpec, LocalFile, LocalFolder, parse

PAGE = "https://huggingface.co/own/re.po"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("own/re.po", {}),
        (" own/re.po:q4_k_m ", {"quant": "Q4_K_M"}),
        ("own/re.po@v1.0", {"revision": "v1.0"}),
        ("own/re.po@refs/pr/3:F16", {"revision": "refs/pr/3", "quant": "F16"}),
        ("own/re.po/sub/a b.gguf", {"path": "sub/a b.gguf"}),
        ("own/re.po@dev/a.gguf", {"revision": "dev", "path": "a.gguf"}),
        (PAGE, {}),
        (f"{PAGE}/", {}),
        ("hf.co/own/re.po:Q8_0", {"quant": "Q8_0"}),
        ("hf.co/own/re.po:latest", {}),
        ("hf://own/re.po", {}),
        ("hf://own/re.po/x.gguf", {"path": "x.gguf"}),
        ("hf://models/own/re.po@dev/sub/x.gguf", {"revision": "dev", "path": "sub/x.gguf"}),
        (f"{PAGE}/tree/main", {}),
        (f"{PAGE}/tree/dev/Q8_0", {"revision": "dev", "path": "Q8_0"}),
        (f"{PAGE}/blob/main/sub/a%20b.gguf", {"path": "sub/a b.gguf"}),
        (f"{PAGE}/resolve/refs%2Fpr%2F3/a.gguf?download=true", {"revision": "refs/pr/3", "path": "a.gguf"}),
        (f"{PAGE}?show_file_info=a.gguf#top", {"path": "a.gguf"}),
    ],
)
def test_hub_names(name, fields):
    assert parse(name) == HubSpec("own/re.po", **fields)


def test_what_is_on_disk_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own/repo").mkdir(parents=True)
    Path("a.gguf").touch()
    assert parse("own/repo:q8_0") == LocalFolder(Path("own/repo"), "Q8_0")
    assert parse("a.gguf") == LocalFile(Path("a.gguf"))
    assert parse("hf.co/own/repo") == HubSpec("own/repo")
    with pytest.raises(InputError, match="does not exist"):
        parse("own/repo/mistyped.gguf")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "empty"),
        ("missing.gguf", "does not exist"),
        ("models/missing.gguf", "does not exist"),
        ("./a/b", "does not exist"),
        ("llama3", "owner/repo"),
        ("a\0b", "does not exist"),
        ("x" * 5000, "cannot be read"),
        ("ftp://elsewhere/a/b.gguf", "not a huggingface.co model page"),
        ("own/repo/a.gguf:Q8_0", "both a file and a quant"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        parse(name)


FILES = [
    *(f"M-{quant}.gguf" for quant in ("BF16", "f16", "Q4_0", "Q4_0_4_4", "Q4_K_M", "UD-Q4_K_XL", "Q6_K_L")),
    *("Q8_0/M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf", "M-Q5_0-00001-of-00002.gguf"),
    *("mmproj-M-Q8_0.gguf", "mtp-M-Q8_0.gguf", "imatrix-Q8_0.gguf", "README.md"),
]
SHARDS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("F16", ["M-f16.gguf"]),
        ("BF16", ["M-BF16.gguf"]),
        ("Q4_0", ["M-Q4_0.gguf"]),
        ("Q8_0", SHARDS),
        ("UD-Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
    ],
)
def test_a_quant_is_a_whole_word(quant, chosen):
    assert choose(FILES, quant, (), "repo") == chosen


def test_the_quant_when_none_is_named():
    assert choose(FILES, None, MAIN_QUANTS, "repo") == ["M-Q4_K_M.gguf"]
    assert choose(FILES, None, DRAFT_QUANTS, "repo") == choose(SHARDS, None, MAIN_QUANTS, "repo") == SHARDS
    assert choose(["only.gguf"], None, MAIN_QUANTS, "repo") == ["only.gguf"]


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("big-MXFP4.gguf", ["eagle3-big-Q8_0.gguf", "dflash-big-Q4_K_M.gguf", "DSpark-big-Q8_0.gguf"]),
        ("big-UD-Q5_K_XL.gguf", ["MTP/big-MTP-Q8_0.gguf", "heads/eagle3/big-Q4_K_M.gguf"]),
        ("x-MTP-IQ2_M.gguf", ["mtp-x-Q8_0.gguf"]),
        ("tiny-Q4_K_M-imatrix.gguf", ["tiny-imatrix.gguf", "tiny-F16.imatrix.gguf", "imatrix.gguf"]),
        ("imatrix/tiny-IQ3_M.gguf", ["imatrix/tiny_imatrix.gguf"]),
    ],
)
def test_heads_and_importance_matrices_are_not_taken_for_the_model(model, others):
    assert choose([model, *others], None, MAIN_QUANTS, "repo") == [model]


def test_a_model_offered_whole_and_split_is_one_model():
    assert choose([*SHARDS, "M-Q8_0.gguf"], "Q8_0", (), "repo") == ["M-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("files", "quant", "message"),
    [
        (
            FILES,
            "Q6_K",
            "no Q6_K file: name one of BF16, F16, Q4_0, Q4_0_4_4, Q4_K_M, Q4_K_XL, Q5_0, Q6_K_L, Q8_0",
        ),
        (FILES, "Q5_0", "lacks the shard M-Q5_0-00002-of-00002"),
        (["M-1B-Q8_0.gguf", "M-8B-Q8_0.gguf"], "Q8_0", "several Q8_0 models"),
    ],
)
def test_no_single_choice_is_explained(files, quant, message):
    with pytest.raises(InputError, match=message):
        choose(files, quant, (), "repo")
