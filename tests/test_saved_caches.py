"""Cache files."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from litcache import LLM, CacheError

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT = tiny.tokens(90)


@pytest.fixture
def saved(tmp_path):
    llm = tiny.llm("hybrid")
    llm.complete(PROMPT, max_new_tokens=4)
    llm.save_cache(tmp_path / "doc.cache")
    return tmp_path / "doc.cache"


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [(PROMPT, 89), ([*PROMPT, 1, 1, 1], 89), ([*PROMPT[:-2], 1, 1], 74)],
    ids=["same", "longer", "edited"],
)
def test_another_model_object_on_another_backend_reuses_it(saved, backend, prompt, cached):
    llm = tiny.llm("hybrid", backend=backend, batch_size=1, max_seq_length=200)
    llm.complete([1, 2], max_new_tokens=1)
    llm.load_cache(saved)
    saved.write_bytes(b"")  # nothing may still depend on the file
    reply = llm.complete(prompt, max_new_tokens=4)
    assert (reply.token_ids, reply.cached_tokens) == (tiny.greedy(llm.model, prompt, 4), cached)


def rewrite(path, **metadata):
    with safe_open(path, "pt") as file:
        merged = file.metadata() | metadata
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, merged)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.write_text("Dear diary"), "not a saved cache"),
        (flip_a_bit, "checksum"),
        (lambda path: rewrite(path, sequence="{}"), "checksum"),
        (lambda path: rewrite(path, version="3"), "version 3.*Upgrade"),
        (lambda path: rewrite(path, format="pt"), "not a saved cache"),
        (Path.unlink, "no saved cache"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(saved, spoil, message):
    spoil(saved)
    llm = tiny.llm("hybrid", batch_size=1)
    llm.complete(PROMPT[::-1], max_new_tokens=1)
    llm.model.step({0: [1, 2]})
    before = llm.memory.nbytes
    for load in (llm.load_cache, lambda path: llm.memory.load(0, path)):
        with pytest.raises(CacheError, match=message) as caught:
            load(saved)
        assert saved.name in str(caught.value)
    assert (llm.memory.nbytes, llm.memory.length(0)) == (before, 2)
    assert llm.complete(PROMPT[::-1], max_new_tokens=1).cached_tokens == 89


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: tiny.model("hybrid", seed=1), {}, "another model"),
        (lambda: tiny.model("hybrid", rope_base=500), {}, "another model"),
        (lambda: tiny.model("dense"), {}, "another model"),
        (lambda: tiny.model("hybrid"), {"kv_dtype": "float16"}, "kv_dtype=float32.*kv_dtype=float16"),
        (lambda: tiny.model("hybrid"), {"kv_cache": "plain_cache.PlainCache"}, "PlainCache"),
        (lambda: tiny.model("hybrid"), {"max_seq_length": 50}, "93 tokens.* 50"),
    ],
)
def test_a_foreign_file_is_refused(saved, model, options, message):
    with pytest.raises(CacheError, match=message):
        model().set_kv_caches(**options).load(0, saved)


def test_saving_never_replaces_another_kind_of_file(folder):
    llm = LLM.load(folder, distribute=None)
    with pytest.raises(CacheError, match="no conversation"):
        llm.save_cache(folder / "new")
    llm.complete([1], max_new_tokens=1)
    for name in ("model.safetensors", "config.json"):
        with pytest.raises(CacheError, match="left alone"):
            llm.save_cache(folder / name)


KILLED_WHILE_SAVING = """
import os, signal, sys
from litcache import LLM
llm = LLM.load(sys.argv[1], distribute=None)
llm.complete([1, 2, 3], max_new_tokens=1)
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
llm.save_cache(sys.argv[2])
"""


def test_a_kill_during_a_save_keeps_the_old_file(folder, saved):
    before = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, folder, saved]).returncode == -9
    assert saved.read_bytes() == before


def test_version_1_of_both_stored_formats_opens(tmp_path, backend):
    """The fixtures are never made again: they stand for what users have on disk."""
    llm = LLM.load(
        shutil.copytree(FIXTURES / "model-v1", tmp_path / "moved"), distribute=None, backend=backend, kv_dtype="float32"
    )
    llm.load_cache(FIXTURES / "cache-v1.safetensors")
    for prompt, cached in ((list(range(40)), 39), ([*range(30), 1], 24)):
        reply = llm.complete(prompt, max_new_tokens=5)
        assert (reply.token_ids, reply.cached_tokens) == (tiny.greedy(llm.model, prompt, 5), cached)
    tiny.assert_close(
        tiny.uncached(llm.model, list(range(40)))[-1], load_file(FIXTURES / "logits-v1.safetensors")["last"]
    )
