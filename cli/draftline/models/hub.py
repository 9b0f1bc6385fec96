"""Lists a Hugging Face repo's files, and finds or puts them in Hugging Face's standard cache.

The modules that make requests are slow to import, so each is imported only where a request is needed.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

from huggingface_hub import constants as hf_constants

from draftline.models.disk import Need
from draftline.models.header import Header, read_header
from draftline.models.spec import HubSpec
from draftline.reporting import Reporter
from draftline.storage import folders, records

_PARTS = "draftline-unfinished"
"""The folder for unfinished downloads, inside a repo's folder. It has a subfolder for each file."""


@dataclass(frozen=True)
class Repo:
    """The files of one commit."""

    name: str
    revision: str
    commit: str
    files: list[str]

    @classmethod
    def fetch(cls, spec: HubSpec) -> Self:
        """Ask the Hub, and remember the answer so that a later run need not."""
        from draftline.models.hub_client import listing

        repo = cls(spec.repo, spec.revision, *listing(spec.repo, spec.revision))
        records.write(_listings(spec) / f"{quote(repo.commit, safe='')}.json", asdict(repo))
        return repo

    @classmethod
    def remembered(cls, spec: HubSpec) -> list[Self]:
        """Returns the saved listing of each commit that the revision has pointed to, the latest first."""
        found = []
        for record in _listings(spec).glob("*.json"):
            with suppress(OSError, TypeError):
                found.append((record.stat().st_mtime_ns, cls(**records.read(record))))
        return [repo for _, repo in sorted(found, key=lambda entry: -entry[0])]

    @classmethod
    def in_cache(cls, spec: HubSpec) -> list[Self]:
        """Returns a listing of only the files in the standard cache, whichever program put them there."""
        reference = _folder(spec.repo) / "refs" / spec.revision
        with suppress(OSError, ValueError):
            commit = reference.read_text().strip() if reference.is_file() else spec.revision
            return [cls(spec.repo, spec.revision, commit, files_in(_snapshot(spec.repo, commit)))]
        return []

    def path(self, name: str) -> Path:
        return _snapshot(self.name, self.commit) / name

    @property
    def folder(self) -> Path:
        return _folder(self.name)

    def staged(self, name: str) -> Path:
        """Returns where a whole file waits to be converted. It counts as an unfinished download."""
        return self.folder / _PARTS / name / f"{quote(self.commit, safe='')}-{name}"

    def has(self, *names: str) -> bool:
        """Whether these files are all in the cache."""
        return all(map(os.path.isfile, map(self.path, names)))

    def needs(self, names: Sequence[str]) -> list[Need]:
        """Returns the disk space for the files that are not cached. Raises if the Hub refuses one."""
        if not (missing := [name for name in names if not self.has(name)]):
            return []
        left = sum(map(self.size, missing))
        for repo, name, part in parts():
            if repo == self.name and name in missing:
                with suppress(FileNotFoundError):  # Another command has just finished it.
                    left -= part.stat().st_size
        return [Need(Path(hf_constants.HF_HUB_CACHE), max(left, 0), "HF_HOME")]

    def size(self, name: str) -> int:
        if self.has(name):
            return self.path(name).stat().st_size
        from draftline.models.hub_client import RemoteFile

        return RemoteFile(self.name, self.revision, name).size

    def header(self, name: str) -> Header:
        if self.has(name):
            return read_header(self.path(name))
        from draftline.models.hub_client import RemoteFile

        return RemoteFile(self.name, self.revision, name).header()

    def download(self, name: str, reporter: Reporter, to: Path | None = None) -> Path:
        """Puts the file in the cache, or else at `to`, which must be its `staged` path."""
        if self.has(name):
            return self.path(name)
        from draftline.models.download import download, download_to
        from draftline.models.hub_client import RemoteFile

        label, folder = f"Downloading {self.name.partition('/')[2]}/{name}", self.folder
        with reporter.progress(label, in_bytes=True) as advance:
            remote = RemoteFile(self.name, self.revision, name)
            if to:
                return download_to(remote, folder, to, advance)
            return download(remote, folder, folder / _PARTS / name, advance)


def offline_by_environment() -> bool:
    return hf_constants.HF_HUB_OFFLINE


def fetched_mark(repo: str, commit: str) -> Path:
    """Returns the path of a marker that exists if draftline put this commit's safetensors in the cache."""
    return folders.cache("listings") / "fetched" / quote(f"{repo}@{commit}", safe="@")


def parts() -> Iterator[tuple[str, str, Path]]:
    """Yields the repo, the file's name and the partial file's path for each unfinished download."""
    for repo, folder in in_each_repo(_PARTS):
        for part in files_in(folder):
            yield repo, part.rpartition("/")[0], folder / part


def in_each_repo(pattern: str) -> Iterator[tuple[str, Path]]:
    """Yields the repo's name and the path, for all that matches `pattern` in any cached repo's folder."""
    for folder in Path(hf_constants.HF_HUB_CACHE).glob("models--*"):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        yield from ((repo, path) for path in folder.glob(pattern))


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _folder(repo: str) -> Path:
    return Path(hf_constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _snapshot(repo: str, commit: str) -> Path:
    return _folder(repo) / "snapshots" / commit


def _listings(spec: HubSpec) -> Path:
    identity = f"{hf_constants.ENDPOINT} {spec.repo} {spec.revision}".encode(errors="replace")
    return folders.cache("listings") / hashlib.sha256(identity).hexdigest()[:24]
