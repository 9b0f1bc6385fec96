"""A Hub on the loopback interface, for the real huggingface_hub client to talk to."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class LoopbackHub:
    def __init__(self):
        self.repos = {}
        self.failures = {}
        self.requests = []
        self.seconds_per_file = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, repo, files, revision="main"):
        """`files` maps a name in the repo to a path on disk."""
        self.repos.setdefault(repo, {})[revision] = {name: path.read_bytes() for name, path in files.items()}

    def downloads(self):
        return sorted(
            path.split("/", 5)[5] for verb, path in self.requests if verb == "GET" and "/resolve/" in path
        )

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path)))
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()", path) or re.fullmatch(
            r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path
        )
        if not found:
            return self._send(404)
        repo, revision, name = found[1], unquote(found[2] or "main"), unquote(found[3])
        if repo in hub.failures:
            status, code = hub.failures[repo]
            return self._send(status, {"X-Error-Code": code})
        if repo not in hub.repos:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in hub.repos[repo]:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.repos[repo][revision]
        commit = hashlib.sha1(f"{repo} {revision} {sorted(files)}".encode()).hexdigest()
        if not name:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, body=json.dumps(listing).encode())
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        etag = hashlib.sha256(files[name]).hexdigest()
        return self._send(
            200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name], hub.seconds_per_file
        )

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, headers=None, body=b"", seconds=0):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            time.sleep(seconds)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
