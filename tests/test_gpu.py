"""On a CUDA device, with no network and no oracle libraries. benchmarks/gpu.sh runs these."""

import importlib.util
import sys

import gpu_cases
import pytest
import stores
import tiny
import torch

from litcache.ops.gpu import GPUOperators

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The GPU kernels")]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def fabric(monkeypatch):
    """A machine that was not set up for litcache may have Fabric only under its other name, lightning.fabric."""
    if importlib.util.find_spec("lightning_fabric") is None:
        importlib.import_module("lightning.fabric")
        for name, module in list(sys.modules.items()):
            if name.startswith("lightning.fabric"):
                monkeypatch.setitem(sys.modules, name.replace(".", "_", 1), module)


@needs_cuda
@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_steps_equal_the_reference(name):
    gpu_cases.check_case(name, "cuda", layers=4)


@needs_cuda
def test_segments_with_a_count_for_each_head():
    counts, steps = [(37, 0, 16), (1, 420, 5)], [(1, 0), (20, 3), (1, 1), (70, 0)]
    stores.check_ragged_store(GPUOperators(), counts, steps, ("float32", "float16"), "cuda")


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["dense", "hybrid", "recurrent"])
def test_16_bit_steps_are_near_the_reference(name, dtype):
    gpu_cases.check_case(name, "cuda", dtype, tolerance=0.1)


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"draft": "ngram", "draft_tokens": 3}, {"quantize": "int4"}], ids=str)
def test_graphs_decode_as_the_cpu_does(kind, options):
    llm, prompts = tiny.llm(kind, backend="torch", **options), [tiny.tokens(5) * 3, [4]]
    expected = [reply.token_ids for reply in llm.complete(prompts, max_new_tokens=70)]
    llm.model.backend = "auto"
    llm.distribute("cuda")
    replies = llm.complete(prompts, max_new_tokens=70)
    assert [reply.token_ids for reply in replies] == expected
    assert replies[0].backend == "cuda" and llm.model.executor.runner.recordings


def test_finetuning_lowers_the_loss(fabric, tokenizer_dir, tmp_path):
    """Without a GPU it trains on the CPU, which shows that a bare checkout has all that training imports."""
    rows = [{"prompt": "a", "completion": "bbb"}]
    log = tiny.llm("hybrid", tokenizer_dir).finetune(rows, tmp_path / "out", lr=0.01, train={"max_steps": 10})
    assert log[-1]["train_loss"] < log[0]["train_loss"] / 2
