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
    ("text", "encoding", "name"),
    [
        ("What\u2019s a café?\n", "cp1252", "Windows-1252"),
        ("-café", "latin-1", "Windows-1252"),
        ("Größe und Maße ändern\n", "latin-1", "Windows-1252"),
        ("Søren, Irène, José and Müller paid £5 for 2 m³.\n", "cp1252", "Windows-1252"),
        ("Það er gott veður í dag, þú ert nýr.\n", "cp1252", "Windows-1252"),
        ("Przesyłka dotarła późno, więc proszę o zwrot pieniędzy.\n", "cp1250", "Windows-1250"),
        ("Zboží přišlo pozdě a poškozené. Děkuji, počkám.\n", "cp1250", "Windows-1250"),
        ("Ürün çok geç geldi, kutusu da aç\u0131lm\u0131şt\u0131. Beğenmedim.\n", "cp1254", "Windows-1254"),
        ("Prekė atėjo vėlai, ačiū už pagalbą.\n", "cp1257", "Windows-1257"),
        ("Привет! Расскажи, пожалуйста, какая сегодня погода в городе.\n", "cp1251", "Windows-1251"),
        ("こんにちは。今日の天気を教えてください。\n", "cp932", "Shift JIS"),
        ("你好。请告诉我今天的天气怎么样。我们下午去公园散步。\n", "gbk", "GB 18030"),
    ],
)
def test_a_legacy_encoding_is_read_with_a_note(tmp_path, caplog, text, encoding, name):
    (path := tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_text(path, "file", 2**20) == text
    assert f"read as {name}" in caplog.text


def test_a_diff_may_mix_utf_8_and_latin_1(tmp_path):
    (path := tmp_path / "f").write_bytes("-café\n".encode("latin-1") + "+café 天\n".encode())
    assert read_text(path, "file", 2**20) == "-café\n+café 天\n"


@pytest.mark.parametrize("packing", [gzip, bz2, lzma])
def test_a_compressed_file_is_unpacked_within_the_limit(tmp_path, packing):
    (path := tmp_path / "f").write_bytes(data := packing.compress(b"text\r\n" * 2**18))
    assert read_text(path, "file", 2**21) == "text\n" * 2**18
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(path, "file", 2**20)
    path.write_bytes(data[:-9])
    with pytest.raises(InputError, match="cannot be unpacked"):
        read_text(path, "file", 2**21)
