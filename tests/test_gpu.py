"""The GPU's path, on a CUDA device and on the pretend GPU. benchmarks/gpu.sh runs these, so they need no network."""

import contextlib
import importlib.util
import sys

import gpu_cases
import kernel_cases
import pretend_gpu
import pytest
import tiny
import torch
from tiny import assert_close

from litcache import LLM
from litcache.runtime.plan import Append, Plan

pytestmark = pytest.mark.filterwarnings("error:A GPU kernel", "error:A CUDA graph")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=[pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda]), "pretend"])
def on_gpu(request):
    """Gives a context, which gives the name of the device."""
    return pretend_gpu.as_device if request.param == "pretend" else lambda: contextlib.nullcontext("cuda")


@pytest.fixture
def fabric(monkeypatch):
    """A machine that was not set up for litcache may have Fabric only under its other name, lightning.fabric."""
    if importlib.util.find_spec("lightning_fabric") is None:
        importlib.import_module("lightning.fabric")
        for name, module in list(sys.modules.items()):
            if name.startswith("lightning.fabric"):
                monkeypatch.setitem(sys.modules, name.replace(".", "_", 1), module)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("name", kernel_cases.CASES)
def test_each_kernel_equals_the_reference(name):
    kernel_cases.check(name, "cuda")


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_steps_equal_the_reference(name, on_gpu):
    gpu_cases.check_case(name, on_gpu)


@pytest.mark.parametrize(
    ("name", "dtype"), [("hybrid", torch.bfloat16), ("int8", torch.bfloat16), ("mamba", torch.float16)]
)
def test_16_bit_steps_are_near_the_reference(name, dtype, on_gpu):
    gpu_cases.check_case(name, on_gpu, dtype, tolerance=0.1)


def test_a_prompt_too_long_for_a_graph(on_gpu):
    """With flash-linear-attention installed, a GPU takes it in chunks."""
    model, ids = tiny.model("hybrid", "torch", n_layer=3).half(), tiny.tokens(1100)
    expected = tiny.uncached(model, ids)[-2:]
    with on_gpu() as device:
        model.backend = "auto"
        model.to(device).set_kv_caches()
        actual = torch.cat([model.step({0: part}, logits="last")[0] for part in (ids[:-1], ids[-1:])]).cpu()
    assert_close(actual, expected, 0.02)


def test_a_graph_outlives_its_siblings(on_gpu):
    """The products are long and narrow, so that cuBLAS splits them, and needs its workspace."""
    model, ids = tiny.model("dense", "torch", n_layer=1, intermediate_size=16384), tiny.tokens(10)
    expected = tiny.uncached(model, ids)[-4:]
    with on_gpu() as device:
        model.backend = "auto"
        model.to(device).set_kv_caches()
        model.step({0: ids[:2]})
        model.step({0: ids[2:6]})
        recordings = model.executor.runner.recordings
        while len(recordings) > 1:
            recordings.popitem(last=False)
        torch.cuda.empty_cache()
        actual = model.step({0: ids[6:]})[0].cpu()
    assert_close(actual, expected, 5e-3)


def moved(llm, device):
    llm.model.backend = "auto"
    llm.distribute(device)
    return llm


@pytest.mark.parametrize(
    ("kind", "options"),
    [("hybrid", {}), ("windowed_hybrid", {"draft": "ngram", "draft_tokens": 3}), ("dense", {"quantize": "int8"})],
)
def test_graphs_decode_as_the_cpu_does(kind, options, on_gpu):
    """The prompts share a segment, and the replies outgrow their first storage."""
    prompts = [tiny.tokens(5) * 60 + [4], tiny.tokens(5) * 60 + [5, 6], [4]]
    settings = {"max_new_tokens": 24, "temperature": 0.7, "top_k": 3, "seed": 1}
    llm = tiny.llm(kind, backend="torch", **options)
    expected = [reply.token_ids for reply in llm.complete(prompts, **settings)]
    llm.model.clear_kv_caches()
    with on_gpu() as device:
        replies = moved(llm, device).complete(prompts, **settings)
    assert [reply.token_ids for reply in replies] == expected
    assert replies[0].backend == "cuda" and llm.model.executor.runner.recordings


def test_rows_with_different_adapters_share_a_graph(on_gpu, fabric, folder, tmp_path):
    for name in "ab":
        rows = [{"prompt": "x", "completion": name * 3}]
        LLM.load(folder, distribute=None).finetune(rows, tmp_path / name, lr=0.05, train={"max_steps": 1})
    adapters = {name: tmp_path / name for name in "ab"}
    llm = LLM.load(folder, adapters=adapters, backend="torch", precision="32-true", distribute=None)
    llm.distribute("cpu")

    def logits():
        executor = llm.session.executor()
        steps = [{0: "a", 1: None, 2: "b"}, {2: "b", 0: "a", 1: None}]
        with executor.access():
            plans = [
                Plan(appends={key: Append([7, 8], 1, adapter=name) for key, name in step.items()}) for step in steps
            ]
            return torch.cat([executor.run(plan).logits for plan in plans]).cpu()

    expected = logits()
    assert (expected[0] - expected[2]).abs().max() > 0.1
    llm.model.clear_kv_caches()
    with on_gpu() as device:
        moved(llm, device)
        assert_close(logits(), expected, 1e-3)
        assert [recording.choices is not None for recording in llm.model.executor.runner.recordings.values()][-1]


def test_a_model_whose_weights_were_joined_saves_as_before(on_gpu, tmp_path):
    llm = tiny.llm("hybrid", backend="torch")
    expected = tiny.uncached(llm.model, [1, 2, 3])
    with on_gpu() as device:
        moved(llm, device).complete([1], max_new_tokens=1)
    mlp = llm.model.transformer.h[0].mlp
    assert mlp.fc_2.weight.data_ptr() == mlp.fc_1.weight.data_ptr() + mlp.fc_1.weight.nbytes
    llm.save(tmp_path / "model")
    saved = LLM.load(tmp_path / "model", distribute=None)
    saved.distribute("cpu")
    assert torch.equal(tiny.uncached(saved.model, [1, 2, 3]), expected)


@pytest.mark.gpu
def test_finetuning_lowers_the_loss(fabric, tokenizer_dir, tmp_path):
    """Without a GPU it trains on the CPU, which shows that a bare checkout has all that training imports."""
    rows = [{"prompt": "a", "completion": "bbb"}]
    log = tiny.llm("hybrid", tokenizer_dir).finetune(rows, tmp_path / "out", lr=0.01, train={"max_steps": 10})
    assert log[-1]["train_loss"] < log[0]["train_loss"] / 2
