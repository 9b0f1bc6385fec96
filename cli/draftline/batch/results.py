"""A batch's results on disk, as JSON Lines.

For `--output out.jsonl` there are up to three files. `out.jsonl` has results in the order of the input.
`.out.jsonl.partial` has those that finished before their turn, until the batch ends. `out.jsonl.replaced`
has the answers of rows that have since been changed or deleted.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from draftline.errors import InputError, brief
from draftline.storage import folders

Result = dict[str, Any]

_OPENING = b'{"id": '


class ResultFile:
    """One file of results. It is created when the first is appended."""

    def __init__(self, path: Path, like: Path) -> None:
        self.path, self._like = path, like
        self._file: IO[bytes] | None = None
        self._whole: int | None = None
        """The bytes up to the end of the last whole result. A kill may leave half a line after it."""

    def open(self) -> IO[bytes]:
        if not self._file:
            self._file = self._locked(self.path)
        return self._file

    def close(self) -> None:
        if file := self._file:
            self._file = None
            with suppress(OSError):
                file.close()

    def entries(self) -> Iterator[tuple[int, Result]]:
        """Yields each result with its offset."""
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    result = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
                        break
                    result = {}
                if isinstance(result, dict) and isinstance(result.get("fingerprint"), str):
                    yield offset, result
                elif line.strip():
                    raise self.conflict(f"has something other than a batch result on line {number}")
                offset += len(line)
        self._whole = offset

    def __iter__(self) -> Iterator[Result]:
        return (result for _, result in self.entries())

    def at(self, offset: int) -> Result:
        (file := self.open()).seek(offset)
        return dict(json.loads(file.readline()))

    def append(self, result: Result) -> int:
        """Returns the result's offset. It is with the operating system at once, and on disk after `sync`."""
        file = self.open()
        if self._whole is not None:
            file.truncate(self._whole)
            if self._whole and os.pread(file.fileno(), 1, self._whole - 1) != b"\n":
                file.write(b"\n")
            self._whole = None
        offset = file.seek(0, os.SEEK_END)
        file.write(_line(result))
        file.flush()
        return offset

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def rewrite(self, results: Iterable[Result]) -> None:
        """Replaces the whole file in one step. `results` may be read from it meanwhile."""
        target = self.path.resolve()
        temporary = target.with_name(f".{target.name}.new")
        try:
            (file := self._locked(temporary)).truncate(0)
            file.writelines(map(_line, results))
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        self.close()
        self._file, self._whole = file, None

    def delete(self) -> None:
        self.close()
        self._whole = None
        self.path.unlink(missing_ok=True)

    def conflict(self, cause: str) -> InputError:
        fix = "start it again with --overwrite" if self.path == self._like else "move that file away"
        return InputError(f"{self.path} {cause}: choose another --output, or {fix}.")

    def _locked(self, path: Path) -> IO[bytes]:
        file = path.open("a+b")
        try:
            with suppress(OSError):  # Nobody may read here who may not read the results.
                shutil.copymode(self._like, path)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise
        except OSError:  # A network folder may have no locks.
            pass
        return file


class Results:
    """The three files, locked against another run."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(
                f"The output {path} is not a plain file, so no rerun could continue it: name one."
            )
        self.path, self._is_new = path, not os.path.lexists(path)
        self.ordered = ResultFile(path, path)
        try:
            self.ordered.open()
        except BlockingIOError:
            raise InputError(
                f"Another run is writing {path}: wait for it, or choose another --output."
            ) from None
        except (OSError, ValueError) as error:
            raise InputError(
                f"The output {path} cannot be written ({brief(error)}): check its path."
            ) from None
        self.early = ResultFile(self.hidden_file("partial"), path)
        self.replaced = ResultFile(path.with_name(f"{path.name}.replaced"), path)

    def __enter__(self) -> Self:
        if self._is_new:  # Whoever deleted the results wants to start again.
            self.early.delete()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            if self._is_new and not self.path.stat().st_size and not self.early.path.exists():
                self.path.unlink()
        for file in (self.early, self.replaced, self.ordered):
            file.close()

    def hidden_file(self, ending: str) -> Path:
        beside = self.path.resolve().with_name(f".{self.path.name}.{ending}")
        if os.access(beside.parent, os.W_OK):
            return beside
        (folder := folders.data("batches")).mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder / hashlib.sha256(bytes(beside)).hexdigest()[:32]


def _line(result: Result) -> bytes:
    return json.dumps(result).encode() + b"\n"
