import bz2
import gzip
import lzma

import pytest

from draftline import InputError
from draftline.text.files import read_text

TEXT = "naïve\n天空\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a", "file", 2**20) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("ok\nna".encode("utf-16") + b"v", "not UTF-16.*save it as UTF-8"),
        (b"ab\0\0\0\0cd", "binary"),
        (b"x" * (2**20 + 1), "1 MiB"),
    ],
    ids=["broken", "binary", "large"],
)
def test_what_cannot_be_read_is_explained(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "a", "file", 2**20)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("What\u2019s a café?\n", "cp1252"),
        ("-café", "latin-1"),
        ("Größe und Maße ändern\n", "latin-1"),
        ("Søren, Irène, José and Müller paid £5 for 2 m³.\n", "cp1252"),
        ("Það er gott veður í dag, þú ert nýr.\n", "cp1252"),
        ("Przesyłka dotarła późno, więc proszę o zwrot pieniędzy.\n", "cp1250"),
        ("Zboží přišlo pozdě a poškozené. Děkuji, počkám.\n", "cp1250"),
        ("Ürün çok geç geldi, kutusu da aç\u0131lm\u0131şt\u0131. Beğenmedim.\n", "cp1254"),
        ("Prekė atėjo vėlai, ačiū už pagalbą.\n", "cp1257"),
        ("Az árvízt\u0171r\u0151 tükörfúrógép kés\u0151n érkezett.\n", "cp1250"),
        ("Café crème\n", "mac-roman"),
        ("Größe\n", "cp850"),
        ("Привет! Расскажи, пожалуйста, какая сегодня погода в городе.\n", "cp1251"),
        ("こんにちは。今日の天気を教えてください。\n", "cp932"),
        ("你好。请告诉我今天的天气怎么样。我们下午去公园散步。\n", "gbk"),
    ],
)
def test_a_legacy_encoding_is_never_guessed(tmp_path, text, encoding):
    (path := tmp_path / "f").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read_text(path, "file", 2**20)
    assert read_text(path, "file", 2**20, encoding) == text


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_unicode_file_is_read_as_such_whatever_encoding_is_named(tmp_path, saved_as):
    for text in (TEXT, f"\a{TEXT}\x1b(B"):  # The second is as from a terminal.
        (path := tmp_path / "f").write_bytes(text.encode(saved_as))
        assert read_text(path, "file", 2**20, "cp1252") == text


@pytest.mark.parametrize(("packing", "name"), [(gzip, "f.gz"), (bz2, "f.bz2"), (lzma, "f.XZ")])
def test_a_compressed_file_is_unpacked_within_the_limit(tmp_path, packing, name):
    (path := tmp_path / name).write_bytes(data := packing.compress(b"text\r\n" * 2**18))
    assert read_text(path, "file", 2**21) == "text\n" * 2**18
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(path, "file", 2**20)
    path.write_bytes(data[:-9])
    with pytest.raises(InputError, match="damaged"):
        read_text(path, "file", 2**21)


def test_a_named_encoding_is_never_passed_over_in_silence(tmp_path, caplog):
    for text, encoding in [("こんにちは", "iso2022_jp"), ("Привет", "utf-16-le")]:
        (path := tmp_path / "f").write_bytes(text.encode(encoding))
        assert read_text(path, "file", 2**20, encoding) == text
    path.write_bytes("学习".encode("gbk"))  # This happens to be valid UTF-8 too.
    read_text(path, "file", 2**20, "gbk")
    assert ["not as gbk" in line for line in caplog.messages] == [True]
