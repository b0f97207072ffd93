"""What release 0.1.0 stored still opens, and what it computed is still computed. Only public names are used."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import released_cases as cases
import torch
from safetensors.torch import load_file
from tiny import assert_close, greedy, uncached

from litcache import LLM

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = FIXTURES / "released-0.1.0"
LOGITS = load_file(RELEASED / "logits.safetensors")

# A sum in another order can round a stored value the other way, which moves the logits by a part of that format's step.
ROUNDING = {
    "float16": 2e-4,
    "bfloat16": 1e-3,
    "int8": 5e-3,
    "window_int8": 5e-3,
    "int4": 2e-2,
    "int8_int4": 2e-2,
    "int8_weights": 1e-2,
    "int4_weights": 1e-2,
}


def test_the_fixtures_are_untouched():
    """A new version of a format adds files, and lines to SHA256SUMS."""
    lines = [line.split() for line in (FIXTURES / "SHA256SUMS").read_text().splitlines()]
    pinned = {FIXTURES / name: digest for digest, name in lines}
    stored = {path for pattern in ("*-v[0-9].*", "*-v[0-9]/*", "released-*/*") for path in FIXTURES.glob(pattern)}
    assert stored and stored <= set(pinned)
    assert {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in pinned} == pinned


@pytest.mark.parametrize(("model", "cache"), cases.LONG_RUNS)
def test_the_logits_are_the_released_ones(model, cache, backend):
    actual = cases.long_run(cases.load(model, cache, backend))
    assert_close(actual, LOGITS[cases.logits_key("long", model, cache, backend)], ROUNDING.get(cache, 1e-4))


@pytest.mark.parametrize(("model", "cache"), cases.SAVED)
def test_a_released_cache_carries_on(model, cache, backend):
    actual = cases.carry_on(cases.load(model, cache, backend), RELEASED / f"{model}.{cache}.cache")
    assert_close(actual, LOGITS[cases.logits_key("saved", model, cache, backend)], ROUNDING.get(cache, 1e-4))


@pytest.mark.parametrize("cache", ["exact", "int8", "h2o"])
def test_a_released_cache_serves_prompts(cache):
    llm = cases.load("windowed_hybrid", cache)
    llm.load_cache(RELEASED / f"windowed_hybrid.{cache}.cache")
    assert llm.complete(cases.IDS[:70], max_new_tokens=1).cached_tokens == cases.SAVED_LENGTH
    edited = [*cases.IDS[: cases.CHECKPOINT], *cases.IDS[100:107]]
    assert llm.complete(edited, max_new_tokens=1).cached_tokens == cases.CHECKPOINT


def test_version_1_of_a_model_and_its_cache(backend):
    llm = LLM.load(FIXTURES / "model-v1", distribute=None, backend=backend, kv_dtype="float32")
    prompt = list(range(40))
    assert_close(uncached(llm.model, prompt)[-1], load_file(FIXTURES / "logits-v1.safetensors")["last"])
    llm.load_cache(FIXTURES / "cache-v1.safetensors")
    reply = llm.complete(prompt, max_new_tokens=5)
    assert (reply.token_ids, reply.cached_tokens) == (greedy(llm.model, prompt, 5), 39)


@pytest.mark.parametrize("name", ["lora-v1", "adapter-v1"])
def test_version_1_of_an_adapter(name):
    llm = LLM.load(FIXTURES / "model-v1", distribute=None, precision="32-true", adapter=FIXTURES / name)
    expected = json.loads((FIXTURES / name / "logits.json").read_text())
    assert_close(uncached(llm.model, [1, 2, 3, 4])[-1], torch.tensor(expected))


def test_version_1_of_a_drafter():
    """test_dflash.py checks its logits, which no public name gives."""
    drafter = FIXTURES / "drafter-v1"
    llm = LLM.load(FIXTURES / "model-v1", distribute=None, precision="32-true", draft=drafter, draft_tokens=1)
    assert llm.complete([1, 2, 3], max_new_tokens=8).token_ids == greedy(llm.model, [1, 2, 3], 8)


def test_version_1_of_a_training_state(tmp_path):
    """The stored run took two of three steps. A run that began again would log them with other timings."""
    logs = []
    for name in ("first", "second"):
        out_dir = shutil.copytree(FIXTURES / "training-v1", tmp_path / name)
        llm = LLM.load(FIXTURES / "model-v1", tokenizer_dir=FIXTURES / "letters")
        options = {"lora_r": 1, "lora_targets": "v_proj", "train": {"max_steps": 3}, "eval": {"max_new_tokens": 0}}
        logs.append(llm.finetune(["abcabc"], out_dir, resume=True, **options))
    assert len(logs[0]) == 3 and logs[0][:2] == logs[1][:2]
    assert logs[0][0]["tokens_per_second"] > 0
