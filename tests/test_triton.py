"""All that can be shown of the GPU path without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import oracles
import pytest
import tiny
import torch
from tiny import assert_close

from litcache import ops
from litcache.ops import gpu
from litcache.ops.delta_rule import Gates

triton = pytest.importorskip("triton")

INTERPRETED = """
import warnings, gpu_cases, stores
from litcache.runtime import trial
from litcache.ops import gpu
warnings.filterwarnings("error", "The GPU kernels")

def for_short_steps(name):  # the interpreter would take minutes over the prefills
    return lambda self, x, *rest: getattr(gpu.Operators if x.size(1) > 8 else gpu.GPUOperators, name)(self, x, *rest)

Interpreted = type("Interpreted", (gpu.GPUOperators,), {name: for_short_steps(name) for name in ("norm", "rope")})
gpu.operators_for = lambda device: Interpreted(constants={})
gpu._MAX_SPLITS, trial._TRIAL_STEPS = 2, (1,)
stores.check_ragged_store(gpu.GPUOperators(), [(37, 0), (1, 70)], [(2, 0), (1, 1)], ("float32", "float16"))
stores.check_ragged_store(gpu.GPUOperators(), [(37, 0)], [(1, 1)], capped=True)
for name in gpu_cases.CASES:
    gpu_cases.check_case(name, "cpu", layers={"hybrid": 3, "recurrent": 3, "windowed": 2, "shared": 2}.get(name, 1))
"""
TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int64: "i64"}


def test_kernels_equal_the_reference_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.fixture
def launches(monkeypatch):
    """Runs the GPU operators on any device, and only notes their launches."""
    noted = {}

    def note(self, name, grid, *arguments, **constants):
        types = [
            f"*{TYPES[x.dtype]}" if torch.is_tensor(x) else "fp32" if isinstance(x, float) else "i32" for x in arguments
        ]
        noted[name, str(constants), str(types)] = types, constants

    monkeypatch.setattr(gpu.GPUOperators, "_launch", note)
    monkeypatch.setattr(gpu, "operators_for", lambda device: gpu.GPUOperators(constants={}))
    return noted


def step_on_meta(model):
    model.to("meta", torch.bfloat16)
    model.set_kv_caches(batch_size=2)
    runner = model.executor.runner
    model.executor._needs_trial = False
    assert model.step({0: [1, 2, 3], 1: [4]})[0].shape == (3, model.config.vocab_size) and runner.backend == "cuda"


def test_a_step_of_the_gpu_operators_reads_nothing_back(kind, launches):
    step_on_meta(tiny.model(kind, n_expert=4, n_expert_per_token=2, moe_intermediate_size=8, shared_expert_size=4))
    assert launches


@pytest.mark.compiles
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_for_gpus(capability, launches, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from litcache.ops import triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    step_on_meta(tiny.model("hybrid", head_size=256, delta_key_size=128, delta_value_size=128, n_layer=3))
    step_on_meta(tiny.model("dense", n_layer=1, attention_logit_softcapping=50, attention_sinks=True))
    for (name, *_), (types, constants) in launches.items():
        kernel = getattr(triton_kernels, name)
        signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, {x: signature[x] for x in kernel.arg_names}, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"] and compiled.metadata.shared < 99 * 1024  # what every such GPU has
    public = {name for name, x in vars(triton_kernels).items() if isinstance(x, triton.JITFunction) and name[0] != "_"}
    assert {name for name, *_ in launches} == public


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_fast_path_falls_back(fault, monkeypatch):
    def launch(self, name, grid, out, *arguments, **constants):
        if fault == "raises":
            raise RuntimeError("no such architecture")
        out.fill_(1)

    monkeypatch.setattr(gpu.GPUOperators, "_launch", launch)
    monkeypatch.setattr(gpu, "operators_for", lambda device: gpu.GPUOperators(constants={}))
    llm = tiny.llm("hybrid")
    with pytest.warns(UserWarning, match="no such architecture" if fault == "raises" else "logits are off"):
        reply = llm.complete([1, 2, 3], max_new_tokens=4)
    assert (reply.backend, reply.token_ids) == ("torch", tiny.greedy(llm.model, [1, 2, 3], 4))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("gated_delta_rule", [(4, 1)] * 3), ("kda", [(4, 8), (4, 1), (4, 1)]), ("gdn2", [(2, 8), (2, 8), (4, 6)])],
)
def test_long_steps_call_flash_linear_attention_as_it_expects(name, shapes, monkeypatch):
    naive = oracles.fla_recurrence(name, f"naive_recurrent_{name}")

    def kernel(q, k, v, *gates, use_qk_l2norm_in_kernel, **options):
        assert use_qk_l2norm_in_kernel and q.dtype == torch.float16
        q, k = (torch.nn.functional.normalize(x.float(), dim=-1) for x in (q, k))
        return naive(q, k, v, *(gates[::-1] if name == "gated_delta_rule" else gates), **options)

    monkeypatch.setattr(gpu, "_fla_kernel", {name: kernel}.get)
    decay, erase, write = (torch.rand(1, 70, *shape) for shape in shapes)
    gates = Gates(-decay / 10, erase, write if name == "gdn2" else erase, None)
    inputs = *torch.randn(2, 1, 70, 2, 8), torch.randn(1, 70, 4, 6), gates, torch.randn(1, 4, 8, 6), torch.float16
    for actual, expected in zip(gpu.GPUOperators().delta_rule(*inputs), ops.REFERENCE.delta_rule(*inputs), strict=True):
        assert_close(actual, expected, 5e-3)
        assert not torch.equal(actual, expected)
