"""A stand-in for the Hugging Face hub, on the loopback interface."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class Hub:
    """Serves the folder root/REPOSITORY/REVISION, and notes what is asked for."""

    def __init__(self, root, plain_404):
        self.root = root
        self.plain_404 = plain_404  # as a mirror answers
        self.asked = []
        self.endpoint = None  # its address, while it is served

    def folder(self, repository, revision="main"):
        return self.root / repository / revision

    def answer(self, path):
        """The status, the headers and the body."""
        self.asked.append(path)
        repository, _, rest = path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        for folder in (self.root / repository).glob("*"):
            commit = hashlib.sha1(str(folder).encode()).hexdigest()
            if unquote(revision) not in (folder.name, commit):
                continue
            if not (folder / name).is_file():
                return self._missing({"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            body = (folder / name).read_bytes()
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body
        return self._missing(
            {"X-Error-Code": "RevisionNotFound" if (self.root / repository).exists() else "RepoNotFound"}
        )

    def _missing(self, headers):
        return 404, {} if self.plain_404 else headers, b""


@contextlib.contextmanager
def serving(hub, cache, monkeypatch):
    """Runs the stand-in, and points this process's hub client at it, with an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = hub.endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()
