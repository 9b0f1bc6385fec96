"""Parse the name of a model."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from draftline.errors import InputError, brief


@dataclass(frozen=True)
class LocalFile:
    path: Path


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    quant: str | None = None


@dataclass(frozen=True)
class HubSpec:
    repo: str
    revision: str = "main"
    quant: str | None = None
    path: str | None = None
    """A GGUF in the repo, or the folder to look in."""


Spec = LocalFile | LocalFolder | HubSpec

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_QUANT = r"(?::(?P<quant>\w[\w.-]*))?"
_HOST = r"(?i:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co))/"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/:]+|[^/:\s]+)"
_NAME = re.compile(rf"(?:{_HOST})?{_REPO}(?:@{_REVISION})?(?:/(?P<path>.+\.(?i:gguf)))?{_QUANT}/?", re.ASCII)
_PAGE = re.compile(rf"{_HOST}{_REPO}/(?:blob|resolve|tree)/{_REVISION}(?:/(?P<path>[^:]+?))?/?{_QUANT}")


def parse(text: str) -> Spec:
    """Parse a path, a Hub name or a link. A path that exists wins over a repo of the same name."""
    text = text.strip()
    if not text:
        raise InputError("A model's name is empty: give a .gguf file or owner/repo.")
    if local := _parse_local(text):
        return local

    text = re.sub(r"(?i)^hf://(?:models/(?=[^/]+/[^/]))?", "hf.co/", text)
    is_link = re.match(_HOST, text)
    name, _, query = text.partition("#")[0].partition("?") if is_link else (text, "", "")
    found = _PAGE.fullmatch(name) or _NAME.fullmatch(name)
    if found and not is_link and found["path"] and Path(found["repo"]).is_dir():
        found = None  # The "repo" is a local folder, so this is a mistyped file name.
    if found and not found["repo"].lower().endswith(".gguf"):
        viewed = re.search(r"(?:^|&)show_file_info=([^&]+)", query)
        path = viewed[1] if viewed else found["path"]
        path = unquote(path) if path and is_link else path
        quant = found["quant"] and found["quant"].upper()
        quant = None if quant == "LATEST" else quant  # Ollama's word for the default.
        if quant and path and path.lower().endswith(".gguf"):
            raise InputError(f"{text} names both a file and a quant: keep one of the two.")
        return HubSpec(found["repo"], unquote(found["revision"] or "main"), quant, path)

    if "://" in text or is_link:
        raise InputError(f"{text} is not a huggingface.co model page: link to a repo, or to a .gguf in it.")
    raise InputError(
        f"The model {text} does not exist: give the path of a .gguf file or a safetensors folder, "
        "or a Hugging Face name such as owner/repo:Q8_0."
    )


def _parse_local(text: str) -> LocalFile | LocalFolder | None:
    before, colon, quant = text.rpartition(":")
    try:
        whole, bare = Path(text).expanduser(), Path(before).expanduser()
        if whole.is_dir():
            return LocalFolder(whole)
        if whole.exists():
            return LocalFile(whole)
        if colon and before and bare.is_dir():
            return LocalFolder(bare, quant.upper() or None)
        if colon and bare.is_file():
            raise InputError(f"{bare} is a file, which has one format already: leave out :{quant}.")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"The model {text[:200]} cannot be read ({brief(error)}): check its path.") from None
    return None
