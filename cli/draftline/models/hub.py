"""A Hugging Face repo, through huggingface_hub and its standard cache."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from huggingface_hub import constants as hf_constants

from draftline.models import hub_cache
from draftline.models.disk import Need
from draftline.models.header import CutShortError, Header, parse_header, read_header
from draftline.models.spec import HubSpec
from draftline.reporting import Reporter
from draftline.storage import folders, records

if TYPE_CHECKING:
    from draftline.models.hub_client import Client

_FIRST_RANGE, _MAX_HEADER_BYTES = 2**18, 2**28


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
        repo = cls(spec.repo, spec.revision, *_client(spec.repo, spec.revision).listing())
        records.write(_records(spec) / f"{quote(repo.commit, safe='')}.json", asdict(repo))
        return repo

    @classmethod
    def remembered(cls, spec: HubSpec) -> list[Self]:
        """Returns the saved listing of each commit that the revision has pointed to, the latest first."""
        found = []
        for record in _records(spec).glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                found.append((record.stat().st_mtime_ns, cls(**json.loads(record.read_text()))))
        return [repo for _, repo in sorted(found, key=lambda entry: -entry[0])]

    @classmethod
    def in_cache(cls, spec: HubSpec) -> Self | None:
        """Returns a listing of only the files in the standard cache, whichever program put them there."""
        root = hub_cache.repo_folder(spec.repo)
        try:
            reference = root / "refs" / spec.revision
            commit = reference.read_text().strip() if reference.is_file() else spec.revision
            snapshot = root / "snapshots" / commit
            files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        except (OSError, ValueError):
            return None
        return cls(spec.repo, spec.revision, commit, files) if files else None

    def cached(self, name: str) -> Path | None:
        if os.path.isfile(path := hub_cache.repo_folder(self.name) / "snapshots" / self.commit / name):  # noqa: PTH113
            return path
        return _client(self.name, self.revision).cached(name, self.commit)

    def need(self, names: Sequence[str]) -> list[Need]:
        """Returns the disk space for the files that are not cached.

        Raises if the Hub refuses access to one.
        """
        if not (missing := [name for name in names if not self.cached(name)]):
            return []
        begun = (part for repo, name, part in hub_cache.parts() if repo == self.name and name in missing)
        left = sum(map(self.size, missing)) - sum(part.stat().st_size for part in begun)
        return [Need(Path(hf_constants.HF_HUB_CACHE), max(left, 0), "HF_HOME")]

    def size(self, name: str) -> int:
        """Returns the file's size in bytes, or 0 if the Hub does not report it."""
        if path := self.cached(name):
            return path.stat().st_size
        return _client(self.name, self.revision).size(name)

    def header(self, name: str) -> Header:
        """Read a GGUF's header without its weights, by requesting ever longer ranges until it is complete."""
        if path := self.cached(name):
            return read_header(path)
        data, size = b"", self.size(name) or None
        while True:
            asked = max(len(data), _FIRST_RANGE)
            data += (more := _client(self.name, self.revision).read(name, len(data), asked))
            try:
                return parse_header(Path(self.name, name), data, size)
            except CutShortError:
                if len(more) < asked or len(data) == size or len(data) >= _MAX_HEADER_BYTES:
                    raise

    def download(self, names: Sequence[str], reporter: Reporter) -> list[Path]:
        return [self.cached(name) or self._download(name, reporter) for name in names]

    def _download(self, name: str, reporter: Reporter) -> Path:
        label = f"Downloading {self.name.partition('/')[2]}/{name}"
        with reporter.progress(label, in_bytes=True) as advance:
            return _client(self.name, self.revision).download(name, advance)


def offline_by_environment() -> bool:
    return hf_constants.HF_HUB_OFFLINE


def fetched_mark(repo: str, commit: str) -> Path:
    """Returns the path of a marker that exists if draftline itself downloaded this commit's safetensors."""
    return folders.cache("listings") / "fetched" / quote(f"{repo}@{commit}", safe="@")


def _client(repo: str, revision: str) -> "Client":
    from draftline.models.hub_client import Client

    return Client(repo, revision)


def _records(spec: HubSpec) -> Path:
    identity = f"{hf_constants.ENDPOINT} {spec.repo} {spec.revision}".encode(errors="replace")
    return folders.cache("listings") / hashlib.sha256(identity).hexdigest()[:24]
