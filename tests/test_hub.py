"""Downloading on the command line, from a stand-in for the hub on the loopback interface."""

import os
import subprocess
import sys

import pytest
import tiny
from hub_stand_in import Hub, serving

from litcache import LLM
from litcache.checkpoint import save


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, tokenizer_dir, monkeypatch):
    monkeypatch.setattr(save, "SHARD_BYTES", 100_000)
    hub = Hub(tmp_path / "served", plain_404=request.param == "mirror")
    folder = hub.folder("test/model")
    tiny.llm("hybrid", tokenizer_dir).save(folder)

    def generate(model, **variables):
        hub.asked.clear()
        ours = {
            "HF_ENDPOINT": hub.endpoint,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-m", "litcache", "generate", model, "--prompt", "Hi", "--max_new_tokens", "5"]
        return subprocess.run(command, env=os.environ | ours | variables, stdin=subprocess.DEVNULL, capture_output=True)

    with serving(hub, tmp_path / "cache", monkeypatch):
        yield folder, hub.asked, generate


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
