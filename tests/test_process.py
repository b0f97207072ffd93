"""How the process behaves: after a fork, among another program's rank variables, and when memory or range runs out."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import tiny
import torch

from litcache import LLM, CacheError, LitCacheError
from litcache.cli import main
from litcache.errors import is_out_of_memory

RANK_VARIABLES = ["RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | variables
    run = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_replies_or_names_spawn():
    # With one thread as PyTorch's own number, the fork changes only what the model's `threads` comes to.
    by_backend = json.loads(python(Path(__file__).with_name("forking.py"), OMP_NUM_THREADS="1"))
    assert list(by_backend) == tiny.BACKENDS
    for results in by_backend.values():
        assert "'spawn'" in results.pop("child of a busy model")
        assert len(results["parent"]) == 4
        assert results == dict.fromkeys(results, results["parent"])


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi", "completion": "Hello"}\n' * 2)
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("variable", RANK_VARIABLES)
def test_a_rank_variable_changes_nothing_for_one_process(variable, folder, rows, tmp_path, capsys, monkeypatch):
    def run(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr()

    expected = LLM.load(folder).generate("Hi", max_new_tokens=4) + "\n"
    monkeypatch.setenv(variable, "1")
    if variable == "SLURM_PROCID":
        monkeypatch.setenv("SLURM_NTASKS", "2")
    for command in (["generate"], ["generate_tp", "--num_nodes", 1]):
        out, err = run(*command, folder, "--prompt", "Hi", "--max_new_tokens", 9, "--max_new_tokens", 4)
        assert out == expected and "Only the last" in err and "prompt tokens" in err
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    assert run("chat", folder, "--max_new_tokens", 4).out == expected
    assert "Hello" in run("finetune", folder, "--data", rows, "--dry_run").out
    assert "loss" in run("finetune", folder, "--data", rows, "--out_dir", tmp_path / "lora", "--train.max_steps", 1).err
    assert "Saved" in run("export", tmp_path / "lora", "--out_dir", tmp_path / "merged").err


def test_a_later_rank_of_several_prints_nothing(folder, rows, capsys, monkeypatch):
    command = ["finetune", str(folder), "--data", str(rows), "--dry_run"]
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert main([*command, "--devices", "2"]) == 0
    assert capsys.readouterr().out == ""
    assert main(command) == 0
    assert "Hello" in capsys.readouterr().out


def test_a_stray_rank_variable_does_not_silence_the_ranks_that_we_start(folder):
    flags = ["--devices", 2, "--prompt", "Hi", "--max_new_tokens", 4]
    out = python("-m", "litcache", "generate", folder, *flags, RANK="1", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    assert out == LLM.load(folder).generate("Hi", max_new_tokens=4) + "\n"


def test_the_remedy_for_an_overflowing_cache_works(tmp_path, backend, tokenizer_dir):
    source = tiny.llm("dense", tokenizer_dir, precision="bf16-true")
    values = source.config.n_query_groups * source.config.head_size
    with torch.no_grad():
        source.model.transformer.h[0].attn.qkv.weight[-values:] *= 2**20
        source.model.transformer.h[0].attn.proj.weight /= 2**20
    source.save(tmp_path / "model")
    prompt = tiny.tokens(9)

    with pytest.raises(LitCacheError, match="kv_dtype='bfloat16'"):
        LLM.load(tmp_path / "model", backend=backend).complete(prompt, max_new_tokens=1)

    mended = LLM.load(tmp_path / "model", backend=backend, kv_dtype="bfloat16")
    (first,) = mended.complete(prompt, max_new_tokens=1, logprobs=0).logprobs
    exact = tiny.uncached(LLM.load(tmp_path / "model", precision="32-true").model, prompt)[-1].log_softmax(-1)
    assert first.logprob == pytest.approx(float(exact[first.token_id]), abs=0.1)
    assert mended.model.lm_head.weight.dtype == torch.bfloat16


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def fault(*_, **__):
    raise RuntimeError(ILLEGAL_ACCESS)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (MemoryError(), True),
        (RuntimeError(ILLEGAL_ACCESS), False),
        (RuntimeError("unsupported memory format option"), False),
    ],
)
def test_which_errors_mean_out_of_memory(error, expected):
    assert is_out_of_memory(error) is expected


def test_the_command_line_says_out_of_memory_only_when_it_is(folder, capsys, monkeypatch):
    command = ["generate", str(folder), "--prompt", "Hi"]
    monkeypatch.setattr("litcache.runtime.executor.Executor.run", allocate_too_much)
    assert main(command) == 1
    assert "Out of memory" in capsys.readouterr().err
    monkeypatch.setattr("litcache.runtime.executor.Executor.run", fault)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        main(command)


@contextmanager
def spare_address_space(nbytes):
    """Makes larger allocations fail, whatever the system would otherwise promise."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_set_kv_caches_says_out_of_memory_only_when_it_is(backend, monkeypatch):
    model = tiny.model("dense", backend, block_size=2**24)
    with spare_address_space(2**29), pytest.raises(CacheError, match="do not fit in memory"):
        model.set_kv_caches(fixed=True)
    monkeypatch.setattr("litcache.runtime.executor.Pool", fault)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        model.set_kv_caches(max_seq_length=16, fixed=True)
