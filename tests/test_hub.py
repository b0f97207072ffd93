"""Downloading, from a stand-in for the hub on the loopback interface."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

from litcache import LLM
from litcache.checkpoint import save


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, tokenizer_dir, monkeypatch):
    monkeypatch.setattr(save, "SHARD_BYTES", 100_000)
    folder, asked = tmp_path / "served", []
    tiny.llm("hybrid", tokenizer_dir).save(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            file, known = folder / self.path.rpartition("/")[2], self.path.startswith("/test/model/")
            body = file.read_bytes() if known and file.is_file() else b""
            self.send_response(200 if body else 404)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            missing = {"X-Error-Code": "EntryNotFound" if known else "RepoNotFound"}
            if request.param == "mirror" and not body:
                headers, missing = {"Content-Length": 0}, {}
            for name, value in (headers | ({} if body else missing)).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    def generate(model, **variables):
        asked.clear()
        ours = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-m", "litcache", "generate", model, "--prompt", "Hi", "--max_new_tokens", "5"]
        return subprocess.run(command, env=os.environ | ours | variables, stdin=subprocess.DEVNULL, capture_output=True)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, asked, generate
        server.shutdown()


def test_a_sharded_model_is_downloaded_once_and_then_needs_no_network(hub, tmp_path):
    folder, asked, generate = hub
    first = generate("test/model", TQDM_POSITION="-1")  # the hub's client then draws its bars without a terminal
    assert first.stdout.decode() == LLM.load(folder).generate("Hi", max_new_tokens=5) + "\n"
    assert b"100%" in first.stderr
    assert (generate("test/model").stdout, asked) == (first.stdout, [])
    next(tmp_path.glob("cache/*/snapshots/*/chat_template.jinja")).unlink()  # as a selective download leaves it
    assert generate("test/model").stdout == first.stdout
    assert any("chat_template.jinja" in path for path in asked)


def test_a_wrong_name_and_a_wrong_architecture_fail_before_any_weights(hub):
    folder, asked, generate = hub
    tiny.edit_json(folder / "config.json", model_type="bert")
    for model, cause in (("test/typo", b"'test/typo' is neither"), ("test/model", b"'bert' is not supported")):
        result = generate(model)
        assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
        assert cause in result.stderr
        assert not any("safetensors" in path for path in asked)
