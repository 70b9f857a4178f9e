"""A mock of the Hugging Face hub on loopback, with the routes that its client calls."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """Set `silent` to answer nothing until it closes, and `broken` to refuse those files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.asked, self.broken, self.silent = {}, [], set(), False
        self.newest = None  # the commit that the model info names, as on a mirror that lags
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, files, revision="main"):
        """Commit `files`, a mapping of names to text or bytes. Returns the commit's hash."""
        files = {name: v.encode() if isinstance(v, str) else v for name, v in files.items()}
        sha = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits.setdefault(repository, {}).update({revision: (sha, files), sha: (sha, files)})
        return sha

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if hub.silent:
            hub.closing.wait()
            return self._send(404, b"", {})  # or the client would retry during later tests
        found = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if not found or found[1] not in hub.commits:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if (revision := unquote(found[3] or "main")) not in hub.commits[found[1]]:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        sha, files = hub.commits[found[1]][revision]
        if found[2] == "resolve":
            if (name := unquote(found[4])) in hub.broken:
                return self._send(403, b"", {})
            return self._send(200, files[name], {"X-Repo-Commit": sha, "ETag": _oid(files[name])})
        if found[2] == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}
                for name, content in files.items()
            ]
        else:
            siblings = [{"rfilename": name} for name in files]
            answer = {"id": found[1], "sha": hub.newest or sha, "siblings": siblings}
        return self._send(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()
