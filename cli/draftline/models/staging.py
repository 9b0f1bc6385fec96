"""Holds the safetensors that are downloaded only to be converted, and deletes them afterwards.

They never enter a snapshot of Hugging Face's cache. So all that is in one belongs to someone else, and stays.
"""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from draftline.models import hub
from draftline.reporting import Reporter


class StagedWeights:
    """One conversion's claim on a commit's safetensors. The last claim to be released deletes them."""

    def __init__(self, repo: hub.Repo, names: Sequence[str]) -> None:
        self._repo, self._names = repo, names
        self._claim: int | None = None

    def __del__(self) -> None:
        self._let_go()

    def missing(self) -> list[str]:
        return [name for name in self._names if not self._path(name).is_file()]

    def size(self) -> int:
        missing = self.missing()
        return sum(
            self._repo.size(name) if name in missing else self._path(name).stat().st_size
            for name in self._names
        )

    def claim(self) -> None:
        """From now on, no other conversion deletes them, in this process or in another."""
        if self._claim is None:
            with suppress(OSError):  # Some network folders have no locks.
                self._claim = os.open(self._repo.folder, os.O_RDONLY)
                fcntl.flock(self._claim, fcntl.LOCK_SH)

    def fetch(self, reporter: Reporter) -> list[Path]:
        is_kept = os.environ.get("DRAFTLINE_KEEP_SAFETENSORS", "") not in ("", "0")
        for name in self.missing():
            if is_kept:
                self._mark_as_ours()
            self._repo.download(name, reporter, to=None if is_kept else self._repo.staged(name))
        return [self._path(name) for name in self._names]

    def release(self) -> None:
        """Call it once the conversion has succeeded. After a failure they stay, for the next try."""
        self._let_go()
        with suppress(OSError):  # If they cannot be deleted, `models list` shows them.
            self._claim = os.open(self._repo.folder, os.O_RDONLY)
            if not _is_claimed(self._claim):
                for name in self._names:
                    self._repo.staged(name).unlink(missing_ok=True)
        self._let_go()

    def _let_go(self) -> None:
        if self._claim is not None:
            os.close(self._claim)
            self._claim = None

    def _path(self, name: str) -> Path:
        return self._repo.path(name) if self._repo.has(name) else self._repo.staged(name)

    def _mark_as_ours(self) -> None:
        with suppress(OSError):
            mark = hub.fetched_mark(self._repo.name, self._repo.commit)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _is_claimed(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
