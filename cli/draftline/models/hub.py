"""A Hugging Face repo, through huggingface_hub and its standard cache."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from glob import escape
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants as hf_constants
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from draftline import folders
from draftline.errors import DraftlineError, InputError, RunError, brief
from draftline.models.disk import Need
from draftline.models.header import CutShortError, Header, parse_header, read_header
from draftline.models.spec import HubSpec
from draftline.reporting import Advance, Reporter

_TIMEOUT = 30
_FIRST_RANGE, _MOST_HEADER = 2**18, 2**28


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
        with _explained(spec.repo, spec.revision):
            info = hf.HfApi().model_info(spec.repo, revision=spec.revision, timeout=_TIMEOUT)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        repo = cls(spec.repo, spec.revision, info.sha or spec.revision, files)
        with suppress(OSError):
            record = _records(spec) / f"{quote(repo.commit, safe='')}.json"
            record.parent.mkdir(parents=True, exist_ok=True)
            partial = record.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(asdict(repo)))
            partial.replace(record)
        return repo

    @classmethod
    def remembered(cls, spec: HubSpec) -> list[Self]:
        """Each commit that the revision has stood for, the latest first."""
        found = []
        for record in _records(spec).glob("*.json"):
            with suppress(OSError, ValueError, TypeError):
                found.append((record.stat().st_mtime_ns, cls(**json.loads(record.read_text()))))
        return [repo for _, repo in sorted(found, key=lambda entry: -entry[0])]

    @classmethod
    def in_cache(cls, spec: HubSpec) -> Self | None:
        """Only the files in the standard cache, whichever program put them there."""
        root = Path(hf_constants.HF_HUB_CACHE) / f"models--{spec.repo.replace('/', '--')}"
        try:
            reference = root / "refs" / spec.revision
            commit = reference.read_text().strip() if reference.is_file() else spec.revision
            snapshot = root / "snapshots" / commit
            files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        except (OSError, ValueError):
            return None
        return cls(spec.repo, spec.revision, commit, files) if files else None

    def cached(self, name: str) -> Path | None:
        with _explained(self.name, self.revision):
            path = hf.try_to_load_from_cache(self.name, name, revision=self.commit)
        return Path(path) if isinstance(path, str) else None

    def need(self, names: Sequence[str]) -> list[Need]:
        """The room for those that are not on disk. Asking also shows whether they may be downloaded."""
        if not (missing := [name for name in names if not self.cached(name)]):
            return []
        return [Need(Path(hf_constants.HF_HUB_CACHE), sum(map(self.size, missing)), "HF_HOME")]

    def size(self, name: str) -> int:
        """0 if the Hub does not tell."""
        if path := self.cached(name):
            return path.stat().st_size
        with _explained(self.name, self.revision):
            return hf.get_hf_file_metadata(self._url(name), timeout=_TIMEOUT).size or 0

    def header(self, name: str) -> Header:
        """Of a GGUF, without its weights: ever longer ranges are asked for until the header is whole."""
        if path := self.cached(name):
            return read_header(path)
        data, size = b"", self.size(name) or None
        while True:
            asked = max(len(data), _FIRST_RANGE)
            data += (more := self._read(name, len(data), asked))
            try:
                return parse_header(Path(self.name, name), data, size)
            except CutShortError:
                if len(more) < asked or len(data) == size or len(data) >= _MOST_HEADER:
                    raise

    def _read(self, name: str, start: int, count: int) -> bytes:
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{start + count - 1}",
            "Accept-Encoding": "identity",
        }
        request = hf.get_session().stream(
            "GET", self._url(name), headers=headers, follow_redirects=True, timeout=_TIMEOUT
        )
        with _explained(self.name, self.revision), request as response:
            hf_raise_for_status(response)
            # A server that ignores the range is not read to its end either.
            skipped, data = 0 if response.status_code == 206 else start, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + count:
                    break
            return bytes(data[skipped : skipped + count])

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self.name, name, revision=self.revision)

    def download(self, names: Sequence[str], reporter: Reporter) -> list[Path]:
        return [self.cached(name) or self._download(name, reporter) for name in names]

    def _download(self, name: str, reporter: Reporter) -> Path:
        label = f"Downloading {self.name.partition('/')[2]}/{name}"
        with _explained(self.name, self.revision), reporter.progress(label, in_bytes=True) as advance:
            bar = _bar_class(advance)
            path = Path(hf.hf_hub_download(self.name, name, revision=self.revision, tqdm_class=bar))
        # A download that was killed has left its part behind, under a name that nothing will use again.
        with suppress(OSError):
            blob = path.parent / path.readlink()
            for leftover in blob.parent.glob(f"{escape(blob.name)}*.incomplete"):
                leftover.unlink()
        return path


def offline_by_environment() -> bool:
    return hf_constants.HF_HUB_OFFLINE


def fetched_mark(repo: str, commit: str) -> Path:
    """It exists if a commit's safetensors were downloaded by draftline, and not by another program."""
    return folders.cache("listings") / "fetched" / quote(f"{repo}@{commit}", safe="@")


def _records(spec: HubSpec) -> Path:
    identity = f"{hf_constants.ENDPOINT} {spec.repo} {spec.revision}".encode(errors="replace")
    return folders.cache("listings") / hashlib.sha256(identity).hexdigest()[:24]


def _bar_class(advance: Advance) -> Any:
    class Bar:
        """As much of tqdm as a download uses, by plain HTTP or by Xet."""

        def __init__(self, total: float | None = None, initial: float = 0, **_: object) -> None:
            self.total, self.n = total, initial

        def update(self, amount: float = 1) -> None:
            self.n += amount
            advance(self.n, self.total)

        def __enter__(self) -> Self:
            return self

        def _ignore(self, *_: object, **__: object) -> None:
            pass

        __exit__ = close = refresh = set_postfix_str = _ignore
        update_transfer = set_transfer_postfix_str = _ignore

        @property
        def format_dict(self) -> dict[str, object]:
            return {}

    return Bar


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx2.HTTPError, hf_errors.XetDownloadError) as error:
        raise _explain(error, repo, revision) from error


def _explain(error: BaseException, repo: str, revision: str) -> DraftlineError:
    if isinstance(error, hf_errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    login = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case hf_errors.GatedRepoError():  # A kind of RepositoryNotFoundError, so it comes first.
            return InputError(f"{repo} is gated: accept its terms at huggingface.co/{repo}, then {login}.")
        case hf_errors.RepositoryNotFoundError():
            return InputError(
                f"Hugging Face has no repo {repo}: check the name or, if it is private, {login}."
            )
        case hf_errors.RevisionNotFoundError():
            return InputError(f"{repo} has no revision {revision}: name a branch, tag or commit of it.")
        case hf_errors.HFValidationError():
            return InputError(f"{repo} is not a valid Hugging Face name: write it as owner/repo.")
        case hf_errors.HfHubHTTPError():
            status = error.response.status_code
            if status in (401, 403, 404):
                return InputError(f"Hugging Face refused {repo} (HTTP {status}): check the name, or {login}.")
            if status == 429:
                return RunError(f"Hugging Face is limiting requests for {repo}: wait a while, or {login}.")
            return RunError(f"Hugging Face failed to serve {repo} (HTTP {status}): try again later.")
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return RunError(
                f"{repo} cannot be saved in {hf_constants.HF_HUB_CACHE} ({brief(error)}): "
                "free some space, or set HF_HOME to a folder that you can write to."
            )
    return RunError(f"{repo} could not be fetched ({brief(error)}): check the network and try again.")
