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
        (b"ok\nna\xefve", "line 2.*save it as UTF-8"),
        (b"ab\0\0\0\0cd", "binary"),
        (b"x" * (2**20 + 1), "1 MiB"),
    ],
    ids=["latin-1", "binary", "large"],
)
def test_what_cannot_be_read_is_explained(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "a", "file", 2**20)
