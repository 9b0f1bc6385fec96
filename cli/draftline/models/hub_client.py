"""Requests to Hugging Face, and what their failures mean. A warm run never imports this."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants as hf_constants
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from draftline.errors import DraftlineError, InputError, RunError, brief
from draftline.reporting import Advance

_TIMEOUT = 30


class Client:
    """For one revision of a repo."""

    def __init__(self, repo: str, revision: str) -> None:
        self._repo, self._revision = repo, revision

    def listing(self) -> tuple[str, list[str]]:
        """The commit, and its files."""
        with _explained(self._repo, self._revision):
            info = hf.HfApi().model_info(self._repo, revision=self._revision, timeout=_TIMEOUT)
        return info.sha or self._revision, [sibling.rfilename for sibling in info.siblings or ()]

    def cached(self, name: str, commit: str) -> Path | None:
        with _explained(self._repo, self._revision):
            path = hf.try_to_load_from_cache(self._repo, name, revision=commit)
        return Path(path) if isinstance(path, str) else None

    def size(self, name: str) -> int:
        with _explained(self._repo, self._revision):
            return hf.get_hf_file_metadata(self._url(name), timeout=_TIMEOUT).size or 0

    def read(self, name: str, start: int, count: int) -> bytes:
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{start + count - 1}",
            "Accept-Encoding": "identity",
        }
        request = hf.get_session().stream(
            "GET", self._url(name), headers=headers, follow_redirects=True, timeout=_TIMEOUT
        )
        with _explained(self._repo, self._revision), request as response:
            hf_raise_for_status(response)
            # A server that ignores the range is not read to its end either.
            skipped, data = 0 if response.status_code == 206 else start, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + count:
                    break
            return bytes(data[skipped : skipped + count])

    def download(self, name: str, advance: Advance) -> Path:
        with _explained(self._repo, self._revision):
            bar = _bar_class(advance)
            return Path(hf.hf_hub_download(self._repo, name, revision=self._revision, tqdm_class=bar))

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self._repo, name, revision=self._revision)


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
