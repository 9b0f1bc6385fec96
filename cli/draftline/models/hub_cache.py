"""Where things lie in Hugging Face's cache."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants as hf_constants

PARTS = "draftline-unfinished"
"""The folder for unfinished downloads, inside a repo's folder. It has a subfolder for each file."""


def repo_folder(repo: str) -> Path:
    return Path(hf_constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def repo_of(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/", 1)


def part_path(repo: Path, name: str, etag: str) -> Path:
    return repo / PARTS / name / etag


def parts() -> Iterator[tuple[str, str, Path]]:
    """Yields the repo, the file's name and the partial file's path for each unfinished download."""
    for folder in Path(hf_constants.HF_HUB_CACHE).glob(f"models--*/{PARTS}"):
        for path in filter(Path.is_file, folder.rglob("*")):
            yield repo_of(folder.parent), path.parent.relative_to(folder).as_posix(), path
