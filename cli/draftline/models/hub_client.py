"""Makes the requests to Hugging Face, and explains their failures. A warm run never imports this."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants as hf_constants
from huggingface_hub import errors as hf_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from draftline.errors import DraftlineError, InputError, RunError, brief
from draftline.models.header import CutShortError, Header, parse_header

T = TypeVar("T")

_TIMEOUT = 30
_BUSY_SECONDS, _LONGEST_WAIT = (1, 2, 4, 8), 300
"""The Hub counts requests in windows of five minutes."""
_FIRST_RANGE, _MAX_HEADER_BYTES = 2**18, 2**28


def listing(repo: str, revision: str) -> tuple[str, list[str]]:
    """Returns the revision's commit, and the names of its files."""
    with explained(repo, revision):
        info = _patiently(lambda: hf.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT))
    return info.sha or revision, [sibling.rfilename for sibling in info.siblings or ()]


class RemoteFile:
    """A file on the Hub. Making one asks for its commit, its ETag and its size."""

    def __init__(self, repo: str, revision: str, name: str) -> None:
        self.repo, self.revision, self.name = repo, revision, name
        with explained(repo, revision):
            self._url = hf.hf_hub_url(repo, name, revision=revision)
            about = _patiently(lambda: hf.get_hf_file_metadata(self._url, timeout=_TIMEOUT))
        self.commit, self.etag, self.size = about.commit_hash or "", about.etag or "", about.size or 0
        # The commit, the ETag and the name all become parts of paths, so they must be safe there.
        is_plain = all(re.fullmatch(r"\w[\w.+=-]*", part) for part in (self.commit, self.etag))
        if not is_plain or about.size is None or {"", ".", ".."} & {*name.split("/")}:
            raise RunError(
                f"{hf_constants.ENDPOINT} does not describe {name} as the Hub does: check HF_ENDPOINT."
            )

    @contextmanager
    def get(self, span: range | None) -> Iterator[httpx2.Response]:
        """Streams a span of bytes, or the whole file, by plain HTTP. That works for Xet files too."""
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[-1]}"
        timeout = max(hf_constants.HF_HUB_DOWNLOAD_TIMEOUT, _TIMEOUT)

        def start() -> tuple[ExitStack, httpx2.Response]:
            with ExitStack() as opened:
                response = opened.enter_context(
                    hf.get_session().stream(
                        "GET", self._url, headers=headers, follow_redirects=True, timeout=timeout
                    )
                )
                hf_raise_for_status(response)
                return opened.pop_all(), response

        opened, response = _patiently(start)
        with opened:
            yield response

    def header(self) -> Header:
        """Read a GGUF's header without its weights, by requesting ever longer ranges until it is complete."""
        data = bytearray()
        while True:
            end = max(2 * len(data), _FIRST_RANGE)
            with explained(self.repo, self.revision), self.get(range(len(data), end)) as response:
                if response.status_code != 206:  # The server ignores ranges.
                    data.clear()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= end:
                        break
            try:
                return parse_header(Path(self.repo, self.name), bytes(data), self.size, {})
            except CutShortError:
                if not end <= len(data) < min(self.size, _MAX_HEADER_BYTES):
                    raise


def _patiently(ask: Callable[[], T]) -> T:
    """Asks again if the Hub is busy, after the seconds that it names or else after ever longer waits."""
    for usual in _BUSY_SECONDS:
        try:
            return ask()
        except hf_errors.HfHubHTTPError as error:
            headers = error.response.headers
            named = re.search(r"\bt=(\d+)\b", f"t={headers.get('Retry-After')} {headers.get('RateLimit')}")
            seconds = int(named[1]) if named else usual
            if error.response.status_code not in (408, 429) or seconds > _LONGEST_WAIT:
                raise
        time.sleep(seconds)
    return ask()


@contextmanager
def explained(repo: str, revision: str) -> Iterator[None]:
    """Turns a failed request, or a failure to save its answer, into one of our errors."""
    try:
        yield
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise _explain(error, repo, revision) from error


def _explain(error: BaseException, repo: str, revision: str) -> DraftlineError:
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
