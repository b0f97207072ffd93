"""On PJRT's CPU device, in an environment of its own: see README.md."""

import sys
from pathlib import Path

import on_xla
import pytest
import torch_xla.debug.metrics as metrics

from litcache import LLM

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import tiny


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"It looked for {host}."))


def compilations():
    return (metrics.metric_data("CompileTime") or [0])[0]


@pytest.fixture(params=["dense", "hybrid", "windowed_hybrid"])
def folder(request, tmp_path):
    tiny.llm(request.param, tiny.write_tokenizer(tmp_path / "tokenizer")).save(tmp_path / "model")
    return tmp_path / "model"


def test_decoding_equals_the_cpu_and_compiles_nothing_for_later_tokens(folder):
    llm, prompt = on_xla.load(folder, 128), tiny.tokens(9)
    llm.complete(prompt, max_new_tokens=4)
    before = compilations()
    reply = llm.complete(prompt, max_new_tokens=70, ignore_eos=True)
    assert before and compilations() == before and llm.model.lm_head.weight.device.type == "xla"
    expected = LLM.load(folder, precision="32-true").complete(prompt, max_new_tokens=70, ignore_eos=True)
    assert reply.token_ids == expected.token_ids


def test_an_adapter_trains_as_on_the_cpu(folder, tmp_path):
    rows = [{"prompt": "a" * n, "completion": "bc" * n} for n in range(1, 5)]
    options, before = {"method": "adapter_v2", "train": {"max_steps": 12}}, compilations()
    log = on_xla.finetune(folder, rows, tmp_path / "xla", options)
    assert 0 < compilations() - before < 12
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}  # reading the loss
    expected = LLM.load(folder).finetune(rows, tmp_path / "cpu", **options)
    assert [row["train_loss"] for row in log] == pytest.approx([row["train_loss"] for row in expected], rel=1e-2)
    replies = [
        llm.generate("a", max_new_tokens=4) for llm in (on_xla.load(tmp_path / "xla"), LLM.load(tmp_path / "xla"))
    ]
    assert replies[0] == replies[1]
