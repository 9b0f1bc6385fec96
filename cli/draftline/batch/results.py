"""The results file: one JSON object a line, in the order of the input."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any, Self

from draftline.errors import InputError, brief

Result = dict[str, Any]

_OPENING = b'{"id": '


class Results:
    """The file of results, open and locked against another run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._whole = 0
        """The bytes up to the end of the last whole result."""
        if path.exists() and not path.is_file():
            raise InputError(
                f"The output {path} is not a plain file, so no rerun could continue it: name one."
            )
        self._is_new = not os.path.lexists(path)
        try:
            self._file = _locked(path, "a+b")
        except BlockingIOError:
            raise InputError(
                f"Another run is writing {path}: wait for it, or choose another --output."
            ) from None
        except (OSError, ValueError) as error:
            raise InputError(
                f"The output {path} cannot be written ({brief(error)}): check its path."
            ) from None

    def __enter__(self) -> Self:
        self._partial = self.path.resolve().with_name(f".{self.path.name}.partial")
        if self._partial.exists():  # A run was killed while it tried failed rows again.
            if self._is_new:
                self._partial.unlink()
            else:
                self._take_partial()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), self._file:
            if self._is_new and not self.path.stat().st_size:
                self.path.unlink()

    def read(self) -> Iterator[Result]:
        """Yields the stored results, except for a last line that a killed run left half written."""
        self._file.seek(0)
        self._whole = 0
        for number, line in enumerate(self._file, 1):
            try:
                result = json.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)]):
                    return
                result = {}
            if line.strip() and not (isinstance(result, dict) and isinstance(result.get("fingerprint"), str)):
                raise self.conflict(f"has something other than a batch result on line {number}")
            self._whole += len(line)
            if result:
                yield result

    def conflict(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} {cause}: choose another --output, or start it again with --overwrite."
        )

    def replace(self, results: Iterable[Result]) -> None:
        """Replaces the results of the first rows.

        The new ones are collected in a second file, and merged in at the end, even after an error.
        """
        try:
            with self._partial.open("wb") as file:
                for result in results:
                    file.write(_line(result))
                    file.flush()
        finally:
            self._take_partial()

    def _take_partial(self) -> None:
        file = _locked(self._partial, "a+b")
        file.seek(0)
        lengths = (len(line) for line in file if line.endswith(b"\n"))
        count, size = max(enumerate(accumulate(lengths), 1), default=(0, 0))
        file.truncate(size)
        self._file.seek(0)
        file.writelines(islice((line for line in self._file if line.strip()), count, None))
        _sync(file)
        shutil.copymode(self.path, self._partial)
        self._partial.replace(self.path.resolve())
        self._file.close()
        self._file = file

    def tidy(self, *, keep: bool) -> None:
        """Drops a last line that is half written. Without `keep`, it drops every line."""
        self._whole = 0
        for _ in self.read() if keep else ():
            pass
        self._file.truncate(self._whole)
        if self._whole and os.pread(self._file.fileno(), 1, self._whole - 1) != b"\n":
            self._file.write(b"\n")

    def append(self, result: Result) -> None:
        self._file.write(_line(result))
        _sync(self._file)


def _locked(path: Path, mode: str) -> IO[bytes]:
    file = path.open(mode)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise
    except OSError:  # A network folder may have no locks.
        pass
    return file


def _line(result: Result) -> bytes:
    return json.dumps(result).encode() + b"\n"


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
