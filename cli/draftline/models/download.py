"""Download a file into Hugging Face's cache, so that it resumes between runs, and verify it.

huggingface_hub starts each download anew, and checks only the size. Here the part that has arrived is named
after the file's checksum, so a file that has changed on the server never goes on from an old part.
"""

import hashlib
import os
import re
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

import httpx2
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from draftline.errors import RunError, brief
from draftline.models.hub_client import RemoteFile, explained
from draftline.reporting import Advance

_RETRY_SECONDS = (0.5, 2.0, 5.0)
"""The waits between consecutive attempts that bring no new bytes. After the last, the download fails."""
_PASSING_STATUSES = (500, 502, 503, 504)
_LONGEST_RANGE = 2**32
"""The Hub does not serve a file of over 50 GB in one piece."""
_CHUNK = 2**22


def download(remote: RemoteFile, repo: Path, parts: Path, advance: Advance) -> Path:
    """`repo` is the repo's folder in the cache, and `parts` the folder for this file while it is unfinished.

    Returns the file's path in its snapshot.
    """
    pointer, blob = repo / "snapshots" / remote.commit / remote.name, repo / "blobs" / remote.etag
    with explained(remote.repo, remote.revision):
        for folder in (pointer.parent, blob.parent, parts):
            folder.mkdir(parents=True, exist_ok=True)
        with _lock(remote, repo):
            if not (pointer.exists() or blob.exists()):
                _complete(remote, parts / remote.etag, advance).replace(blob)
            if not pointer.exists():
                pointer.unlink(missing_ok=True)  # It may be a dangling link.
                try:
                    pointer.symlink_to(os.path.relpath(blob, pointer.parent))
                except OSError:  # Some file systems, such as exFAT, have no symbolic links.
                    blob.replace(pointer)
    if remote.revision != remote.commit:
        with suppress(OSError):
            (reference := repo / "refs" / remote.revision).parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(remote.commit)
    return pointer


def download_to(remote: RemoteFile, repo: Path, target: Path, advance: Advance) -> Path:
    """Leaves the file out of the cache. While it is unfinished, it lies beside `target`."""
    with explained(remote.repo, remote.revision):
        target.parent.mkdir(parents=True, exist_ok=True)
        with _lock(remote, repo):
            if not target.exists():
                _complete(remote, target.with_name(remote.etag), advance).replace(target)
    return target


def _lock(remote: RemoteFile, repo: Path) -> AbstractContextManager[object]:
    path = repo.parent / ".locks" / repo.name / f"{remote.etag}.lock"  # huggingface_hub takes the same one.
    path.parent.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(path)


def _complete(remote: RemoteFile, part: Path, advance: Advance) -> Path:
    """Download the rest of `part`, and verify it. Parts of the file's other versions are deleted."""
    for other in {*part.parent.iterdir()} - {part}:
        other.unlink(missing_ok=True)
    # If a resumed download is wrong, an earlier run may have left a damaged part, so it starts over once.
    for _ in range(2 if part.exists() else 1):
        with part.open("a+b") as file:
            if _Transfer(remote, file, advance).finish():
                os.fsync(file.fileno())
                return part
        part.unlink()
    raise RunError(
        f"{remote.name} arrived damaged, as it does not match its checksum: try again, without any proxy "
        "or mirror if it recurs."
    )


class _Transfer:
    """Appends what is missing to a partial file, and hashes it on the way."""

    def __init__(self, remote: RemoteFile, file: BinaryIO, advance: Advance) -> None:
        self._remote, self._file, self._advance = remote, file, advance
        self._rewind()
        while chunk := file.read(_CHUNK):
            self._count(chunk)

    def finish(self) -> bool:
        """Returns whether the finished file has the right size and checksum."""
        remote, waits = self._remote, iter(_RETRY_SECONDS)
        furthest = self._received
        while self._received < remote.size:
            try:
                trouble = self._receive()
            except (httpx2.TransportError, HfHubHTTPError) as error:
                if isinstance(error, HfHubHTTPError) and error.response.status_code not in _PASSING_STATUSES:
                    raise
                trouble = brief(error)
            if self._received > furthest:
                waits, furthest = iter(_RETRY_SECONDS), self._received
            elif wait := next(waits, None):
                time.sleep(wait)
            else:
                raise RunError(
                    f"The download of {remote.repo} broke off ({trouble}): "
                    "check the network and run it again, to go on from there."
                )
        # The Hub's ETag is the SHA-256 of a large file, and Git's own hash of a small one.
        is_checksum = re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", remote.etag)
        return self._received == remote.size and (not is_checksum or self._hash.hexdigest() == remote.etag)

    def _receive(self) -> str:
        """Makes one request. Returns what to blame if the file is then still incomplete."""
        start, size = self._received, self._remote.size
        span = range(start, size)[:_LONGEST_RANGE]
        with self._remote.get(span if len(span) < size else None) as response:
            if response.status_code == 206:
                if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    return "the server sent another part than was asked for"
            elif response.headers.get("Content-Length", str(size)) != str(size):
                return "the server sent something else than the file"
            else:  # It sends the whole file, perhaps because it ignores ranges.
                self._rewind()
                self._file.truncate()
            for chunk in response.iter_bytes():
                self._file.write(chunk)
                self._file.flush()
                self._count(chunk)
                if self._received > size:
                    break
        return "the server sent less than the whole file"

    def _rewind(self) -> None:
        self._received, is_small = self._file.seek(0), len(self._remote.etag) == 40
        self._hash = hashlib.sha1(b"blob %d\0" % self._remote.size) if is_small else hashlib.sha256()

    def _count(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._received += len(chunk)
        self._advance(self._received, self._remote.size)
