"""A Hub on the loopback interface, for the real huggingface_hub client to talk to."""

import hashlib
import json
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_LFS_BYTES, _MOST_HASHED = 2**20, 2**32


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, dict[str, Mapping[str, Path]]] = {}
        self.failures: dict[str, tuple[int, str]] = {}
        """The HTTP status and error code to fail with, for a repo or for one of its files as `repo/name`."""
        self.busy_every = 0
        """If it is set, only one request in this many is answered. The others are told to come again."""
        self.requests: list[tuple[str, str]] = []
        """The method and path of each request. A request for part of a file has the method RANGE."""
        self.seconds_per_file = 0.0
        self.bytes_sent = 0
        self.resumed: list[int] = []
        """The start offset of each request that resumed a download."""
        self.ignores_ranges = False
        self.stall_at: int | None = None
        """If set, sending stops at this offset in a file, and the connection stays open."""
        self.break_after: int | None = None
        """Each connection is closed after so many bytes."""
        self.damaged: dict[str, Path] = {}
        """Maps a file's name to the damaged copy that is sent in its place."""
        self.extra_headers: dict[str, str] = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, repo: str, files: Mapping[str, Path], revision: str = "main") -> None:
        """`files` maps a name in the repo to a path on disk."""
        self.repos.setdefault(repo, {})[revision] = files

    def downloads(self) -> list[str]:
        return sorted(
            path.split("/", 5)[5] for verb, path in self.requests if verb == "GET" and "/resolve/" in path
        )

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: LoopbackHub

    def do_GET(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(("RANGE" if "Range" in self.headers else self.command, unquote(path)))
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()", path) or re.fullmatch(
            r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path
        )
        if not found:
            return self._start(404, {})
        repo, revision, name = found[1], unquote(found[2] or "main"), unquote(found[3])
        if failure := hub.failures.get(repo) or hub.failures.get(f"{repo}/{name}"):
            return self._start(failure[0], {"X-Error-Code": failure[1], "Retry-After": 0})
        if hub.busy_every and len(hub.requests) % hub.busy_every:
            return self._start((408, 429)[len(hub.requests) % 2], {"RateLimit": '"api";r=0;t=0'})
        if (files := hub.repos.get(repo, {}).get(revision)) is None:
            return self._start(
                404, {"X-Error-Code": "RevisionNotFound" if repo in hub.repos else "RepoNotFound"}
            )
        commit = _digest(f"{repo} {revision} {sorted(files)}")[:40]
        if name in files:
            return self._send_file(files[name], hub.damaged.get(name, files[name]), commit)
        if name:
            return self._start(404, {"X-Error-Code": "EntryNotFound"})
        listing = json.dumps({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        self._start(200, {"Content-Length": len(listing)})
        self.wfile.write(listing.encode())
        return None

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_: object) -> None:
        pass

    def _send_file(self, path: Path, sent: Path, commit: str) -> None:
        hub, start, end = self.server, 0, (size := (found := path.stat()).st_size)
        etag = _checksum(path, size, found.st_mtime_ns)
        headers: dict[str, object] = {"X-Repo-Commit": commit, "ETag": f'"{etag}"', **hub.extra_headers}
        wanted = "" if hub.ignores_ranges else self.headers.get("Range", "")
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", wanted):
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._start(206 if asked else 200, headers | {"Content-Length": end - start})
        if self.command != "GET":
            return
        if is_rest := start > 0 and end == size:
            hub.resumed.append(start)
        last = min(end, hub.stall_at or end, start + (hub.break_after or size))
        middle = (start + last + 1) // 2
        with suppress(ConnectionError), sent.open("rb") as file:
            for first, count in ((start, middle - start), (middle, last - middle)):
                if count > 0:
                    hub.bytes_sent += count
                    self.connection.sendfile(file, first, count)
                time.sleep(hub.seconds_per_file if first == start and (is_rest or not asked) else 0)
            if last == hub.stall_at:
                self.connection.recv(1)

    def _start(self, status: int, headers: Mapping[str, object]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": 0, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _checksum(path: Path, size: int, modified: int) -> str:
    """Returns the ETag that the Hub would give: Git's own hash for a small file, SHA-256 for one in LFS."""
    if size > _MOST_HASHED:  # Such a file is sparse, and only its size matters.
        return f"{size}-{modified}"
    start = hashlib.sha1(b"blob %d\0" % size) if size < _LFS_BYTES else hashlib.sha256()
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()
