"""Requests to Hugging Face, and what their failures mean. A warm run never imports this."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants as hf_constants
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from draftline.errors import DraftlineError, InputError, RunError, brief
from draftline.models.download import InterruptionError, Remote, download
from draftline.models.hub_cache import repo_folder
from draftline.reporting import Advance

_TIMEOUT = 30
_LONGEST_RANGE = 2**32
"""The Hub does not serve a file of over 50 GB in one piece."""
_TRANSIENT_STATUSES = (500, 502, 503, 504)


class Client:
    """Makes the requests for one revision of a repo."""

    def __init__(self, repo: str, revision: str) -> None:
        self._repo, self._revision = repo, revision

    def listing(self) -> tuple[str, list[str]]:
        """Returns the revision's commit, and the names of its files."""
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
            # If the server ignores the range, skip to `start`, and still stop after `count` bytes.
            skipped, data = 0 if response.status_code == 206 else start, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + count:
                    break
            return bytes(data[skipped : skipped + count])

    def download(self, name: str, advance: Advance) -> Path:
        with _explained(self._repo, self._revision):
            about = hf.get_hf_file_metadata(self._url(name), timeout=_TIMEOUT)
            commit, etag = about.commit_hash or "", about.etag or ""
            # The commit, the ETag and the name all become parts of paths, so they must be safe there.
            is_plain = all(re.fullmatch(r"\w[\w.+=-]*", part) for part in (commit, etag))
            if not is_plain or about.size is None or {"", ".", ".."} & {*name.split("/")}:
                raise RunError(
                    f"{hf_constants.ENDPOINT} does not describe {name} as the Hub does: check HF_ENDPOINT."
                )
            remote = Remote(name, commit, etag, about.size)
            return download(
                repo_folder(self._repo), self._revision, remote, partial(self._stream, remote), advance
            )

    @contextmanager
    def _stream(self, remote: Remote, start: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """Stream a file by plain HTTP, which can resume at any byte. The Hub offers it for Xet files too."""
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if start or remote.size > _LONGEST_RANGE:
            headers["Range"] = f"bytes={start}-{min(start + _LONGEST_RANGE, remote.size) - 1}"
        timeout = max(hf_constants.HF_HUB_DOWNLOAD_TIMEOUT, _TIMEOUT)
        url = self._url(remote.name)
        try:
            with hf.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=timeout
            ) as response:
                if response.status_code in _TRANSIENT_STATUSES:
                    raise InterruptionError(f"HTTP {response.status_code}")
                hf_raise_for_status(response)
                is_part = response.status_code == 206
                if is_part and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    raise InterruptionError("the server sent another part than was asked for")
                if not is_part and response.headers.get("Content-Length") not in (None, str(remote.size)):
                    raise InterruptionError("the server sent something else than the file")
                yield start if is_part else 0, response.iter_bytes()
        except httpx2.TransportError as error:
            raise InterruptionError(brief(error)) from error

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self._repo, name, revision=self._revision)


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except InterruptionError as error:
        raise RunError(
            f"The download of {repo} broke off ({error}): "
            "check the network and run it again, to go on from there."
        ) from error
    except (OSError, ValueError, httpx2.HTTPError) as error:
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
