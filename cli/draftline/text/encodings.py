"""Bytes to text, in whatever encoding they were saved. A guess is reported, and UTF-8 is never a guess."""

import codecs
import re

from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.text.latin_pages import latin_page

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LATIN = {
    "cp1252": "Windows-1252",
    "cp1250": "Windows-1250",
    "cp1254": "Windows-1254",
    "cp1257": "Windows-1257",
}
_OTHER_SCRIPTS = {
    "cp1251": "Windows-1251",
    "koi8_r": "KOI8-R",
    "cp1253": "Windows-1253",
    "cp1255": "Windows-1255",
    "cp1256": "Windows-1256",
    "cp932": "Shift JIS",
    "euc_jp": "EUC-JP",
    "gb18030": "GB 18030",
    "cp950": "Big5",
    "cp949": "EUC-KR",
}
_LEGACY = _LATIN | _OTHER_SCRIPTS
_CONTROLS = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_IN_A_RUN = re.compile(rb"[\x80-\xff]{4,}|(?:[\x81-\xff][\x40-\xff]){3,}")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("draftline-1252", _as_windows_1252)


class Decoder:
    """Decodes one file. `start` is its first bytes, and `subject` is what a note or an error calls it."""

    def __init__(self, start: bytes, subject: str) -> None:
        self._name, self._subject = _unicode_encoding(start), subject
        self._decoder = codecs.getincrementaldecoder(self._name)()
        self._line, self._is_ascii = 1, True

    def decode(self, data: bytes) -> str:
        """Returns the text of the next bytes. Empty `data` marks the end of the file."""
        held = self._decoder.getstate()[0]
        try:
            text = self._decoder.decode(data, not data)
        except UnicodeError as error:
            self._change(held + data, getattr(error, "start", 0))
            return self.decode(held + data) + ("" if data else self.decode(b""))
        if "\0" in text:
            raise self._binary()
        self._line, self._is_ascii = self._line + text.count("\n"), self._is_ascii and text.isascii()
        return text

    def _change(self, data: bytes, at: int) -> None:
        line = self._line + data.count(b"\n", 0, at)
        if self._name != "utf-8":
            name = _LEGACY.get(self._name, self._name.upper())
            raise InputError(f"{self._subject} is not {name} text (line {line}): save it as UTF-8.")
        if b"\0" in data or len(_CONTROLS.findall(data)) > len(data) / 100:
            raise self._binary()
        self._name = _legacy_encoding(data) if self._is_ascii else "cp1252"
        if self._name == "cp1252":  # Byte by byte, as a diff or a log may be in UTF-8 everywhere else.
            self._decoder = codecs.getincrementaldecoder("utf-8")("draftline-1252")
        else:
            self._decoder = codecs.getincrementaldecoder(self._name)()
        Reporter().note(
            f"{self._subject} is not UTF-8 (line {line}), so it is read as {_LEGACY[self._name]}. "
            "If that is wrong, save it as UTF-8."
        )

    def _binary(self) -> InputError:
        return InputError(f"{self._subject} holds binary data: give plain text, saved as UTF-8.")


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its Latin letters.
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return "utf-8"


def _legacy_encoding(data: bytes) -> str:
    """Guesses the encoding of text that is not UTF-8.

    In Latin script, bytes beyond ASCII stand alone. In other scripts, they make up whole words.
    """
    beyond = len(data) - len(data.decode("ascii", "ignore"))
    if sum(map(len, _IN_A_RUN.findall(data))) < beyond / 2:
        return latin_page(data)
    from charset_normalizer import from_bytes  # Slow to import.

    whole_lines = data[: data.rfind(b"\n") + 1] if len(data) > 2**15 else data
    pages = ["cp1252", *_OTHER_SCRIPTS]
    best = from_bytes(whole_lines or data, cp_isolation=pages, preemptive_behaviour=False).best()
    return best.encoding if best and best.encoding in _OTHER_SCRIPTS else latin_page(data)
