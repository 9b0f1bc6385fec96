"""Download a file into Hugging Face's cache, so that it resumes between runs, and verify it.

huggingface_hub starts each download anew, and checks only the size. Here the part that has arrived is named
after the file's checksum, so a file that has changed on the server never goes on from an old part.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from glob import escape
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, SoftFileLock

from draftline.errors import RunError
from draftline.models.hub_cache import PARTS, part_path
from draftline.reporting import Advance

_RETRY_SECONDS = (0.5, 2.0, 5.0)
"""The waits between consecutive attempts that bring no new bytes. After the last, the download fails."""
_CHUNK = 2**22


class Remote(NamedTuple):
    name: str
    commit: str
    etag: str
    size: int


class InterruptionError(Exception):
    """The transfer broke off for a reason that may pass."""


Fetch = Callable[[int], AbstractContextManager[tuple[int, Iterator[bytes]]]]
"""Requests a file from a byte offset on.

Gives the offset that the server really starts at, and the chunks.
"""


def download(repo: Path, revision: str, remote: Remote, fetch: Fetch, advance: Advance) -> Path:
    """`repo` is the repo's folder in the cache. Returns the file's path in its snapshot."""
    pointer, blob = repo / "snapshots" / remote.commit / remote.name, repo / "blobs" / remote.etag
    with _lock(repo, remote.etag):
        if not (pointer.exists() or blob.exists()):
            part = _claim(repo, remote)
            _complete(part, remote, fetch, advance)
            blob.parent.mkdir(exist_ok=True)
            part.replace(blob)
        if not pointer.exists():
            _link(pointer, blob)
    with suppress(OSError):
        # A killed huggingface_hub leaves its part under a name that nothing will use again.
        for leftover in blob.parent.glob(f"{escape(blob.name)}*.incomplete"):
            leftover.unlink()
        if revision != remote.commit:
            (reference := repo / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(remote.commit)
    return pointer


def _lock(repo: Path, etag: str) -> FileLock | SoftFileLock:
    """Returns the same lock that huggingface_hub takes for this file."""
    (path := repo.parent / ".locks" / repo.name / f"{etag}.lock").parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path):
            return FileLock(path)
    except NotImplementedError:  # Some network folders have no locks.
        return SoftFileLock(path)


def _claim(repo: Path, remote: Remote) -> Path:
    """Returns the partial file to resume, and deletes those left from other versions of the file."""
    part = part_path(repo, remote.name, remote.etag)
    part.parent.mkdir(parents=True, exist_ok=True)
    for other in (repo / PARTS / remote.name).iterdir():
        if other != part and other.is_file():
            other.unlink(missing_ok=True)
    part.touch()
    return part


def _complete(part: Path, remote: Remote, fetch: Fetch, advance: Advance) -> None:
    """Download the rest of `part`, and verify it.

    If a resumed download is wrong, an earlier run may have left a damaged part, so it starts over once.
    """
    for is_last in (part.stat().st_size == 0, True):
        if _Transfer(part, remote, advance).finish(fetch):
            return
        part.write_bytes(b"")
        if is_last:
            break
    part.unlink()
    raise RunError(
        f"{remote.name} arrived damaged, as it does not match its checksum: try again, without any proxy "
        "or mirror if it recurs."
    )


class _Transfer:
    def __init__(self, part: Path, remote: Remote, advance: Advance) -> None:
        self._part, self._remote, self._advance = part, remote, advance
        self._start_over()
        with part.open("rb") as file:
            while chunk := file.read(_CHUNK):
                self._count(chunk)

    def finish(self, fetch: Fetch) -> bool:
        """Download what is missing. Returns whether the part then has the right size and checksum."""
        waits, furthest = iter(_RETRY_SECONDS), self._received
        while self._received < self._remote.size:
            try:
                before = self._received
                self._receive(fetch)
                if self._received <= before:
                    raise InterruptionError("the server sent less than the whole file")
            except InterruptionError:
                if self._received > furthest:
                    waits, furthest = iter(_RETRY_SECONDS), self._received
                if (wait := next(waits, None)) is None:
                    raise
                time.sleep(wait)
        # The Hub's ETag is the SHA-256 of a large file, and Git's own hash of a small one.
        etag = self._remote.etag
        is_checksum = re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag)
        return self._received == self._remote.size and (not is_checksum or self._hash.hexdigest() == etag)

    def _receive(self, fetch: Fetch) -> None:
        with fetch(self._received) as (start, chunks), self._part.open("r+b", buffering=0) as file:
            if start != self._received:  # The server ignores ranges.
                self._start_over()
            file.truncate(file.seek(self._received))
            for chunk in chunks:
                rest = memoryview(chunk)
                while rest:
                    rest = rest[file.write(rest) :]
                self._count(chunk)
                if self._received > self._remote.size:
                    return
            os.fsync(file.fileno())

    def _start_over(self) -> None:
        self._received, is_small = 0, len(self._remote.etag) == 40
        self._hash = hashlib.sha1(b"blob %d\0" % self._remote.size) if is_small else hashlib.sha256()

    def _count(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._received += len(chunk)
        self._advance(self._received, self._remote.size)


def _link(pointer: Path, blob: Path) -> None:
    pointer.parent.mkdir(parents=True, exist_ok=True)
    pointer.unlink(missing_ok=True)  # It may be a dangling link.
    try:
        pointer.symlink_to(os.path.relpath(blob, pointer.parent))
    except OSError:  # Some file systems, such as exFAT, have no symbolic links.
        blob.replace(pointer)
