"""The results file: one JSON object a line, in the order of the input."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from draftline.errors import InputError, brief

Result = dict[str, Any]

_OPENING = b'{"id": '


class Results:
    """Open, and locked against another run."""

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
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), self._file:
            if self._is_new and not self.path.stat().st_size:
                self.path.unlink()

    def read(self) -> Iterator[Result]:
        """All but a last line that a killed run left half written."""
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
        """All at once, so that a run which is killed meanwhile loses none."""
        path = self.path.resolve()
        partial = path.with_name(f".{path.name}.partial")
        file = _locked(partial, "a+b")
        try:
            file.truncate(0)
            file.writelines(map(_line, results))
            _sync(file)
            shutil.copymode(path, partial)
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file, self._whole = file, file.tell()

    def tidy(self) -> None:
        """Keep only what `read` has given, which is nothing if that was not called."""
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
