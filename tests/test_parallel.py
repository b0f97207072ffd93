"""Several CPU processes against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import oracles
import psutil
import pytest
import tiny
import torch
from safetensors.torch import save_file
from test_adapters import adapt
from test_docs import examples_of
from test_peft import train_in_peft
from test_recurrent_families import TINY_FLA, fla_weights

from litcache import LLM, LitCacheError
from litcache.checkpoint.sources import SafetensorsSource
from litcache.cli import main

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT}


@pytest.fixture(autouse=True)
def without_torchmetrics(tmp_path_factory, monkeypatch):
    """Fabric imports torchmetrics if it can, which takes two fifths of a rank's start. Only other tests need it."""
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("import sys; sys.modules['torchmetrics'] = None")
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")])))


def start(*arguments):
    return subprocess.Popen([sys.executable, *map(str, arguments)], stdin=subprocess.PIPE, **PIPES)


def output(process, given=""):
    out, err = process.communicate(given, timeout=400)
    assert process.returncode == 0, err[-3000:]
    return out, err


def save_flas_own_family(folder):
    """transformers cannot build it, so it is not among the oracles."""
    folder.mkdir()
    save_file(fla_weights(key_heads=2, value_heads=2, layers=3), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TINY_FLA | {"num_hidden_layers": 3}))
    (folder / "refusal").write_text("")


@pytest.mark.parametrize("devices", [2, 4])
def test_ranks_equal_one_process(devices, tmp_path):
    configs = {
        "dense": tiny.config("dense", n_layer=5, attn_bias=True, attn_proj_bias=True, mlp_bias=True),
        "hybrid": tiny.config("hybrid", attn_bias=True),
        "gdn2": tiny.config("windowed_hybrid", layer_types=["gdn2", "sliding_attention", "kda", "attention"]),
        "capped": tiny.config("dense", n_query_groups=1, attention_sinks=True, attention_logit_softcapping=2.0),
        "routed": tiny.config("dense", **tiny.ROUTED, mlp_bias=True),
    }
    for name, config in configs.items():
        llm = LLM.load(config, "random")
        tiny.randomize(llm.model)
        llm.save(tmp_path / name)
    for name, family in {"experts": "qwen3_next", "olmo": "olmo_hybrid", "neox": "gpt_neox"}.items():
        oracles.make(family).save_pretrained(tmp_path / name)
    for family in [*oracles.one_of_each_family(), "gemma4_text-moe"] if devices == 2 else ():
        oracles.make(family).save_pretrained(tmp_path / "families" / family)
        (tmp_path / "families" / family / "refusal").write_text(
            oracles.REFUSED.get(family, {}).get("tensor_parallel", "")
        )
    if devices == 2:
        save_flas_own_family(tmp_path / "families" / "gated_deltanet")
    for method in ("lora", "adapter_v2"):
        adapt(LLM.load(tmp_path / "hybrid"), method).save(tmp_path / method)
    oracles.make("qwen3_5-biased").save_pretrained(tmp_path / "biased")
    targets = ["embed_tokens", "q_proj", "v_proj", "o_proj", "in_proj_qkv", "out_proj", "down_proj"]
    settings = {"use_dora": True, "target_modules": targets, "modules_to_save": ["up_proj", "lm_head"]}
    train_in_peft(tmp_path / "biased", tmp_path / "dora", vocab_size=310, **settings)
    train_in_peft(tmp_path / "biased", tmp_path / "named-dora", use_dora=True, target_modules=targets)
    train_in_peft(tmp_path / "biased", tmp_path / "named-lora", r=3, target_modules="all-linear")
    out, _ = output(start(Path(__file__).with_name("on_ranks.py"), devices, tmp_path))
    assert out.count("passed") == out.count("no thread of gloo is left") == devices


@pytest.mark.hub
def test_the_manuals_three_ranks_on_a_real_model(tmp_path):
    logits = "llm.model.set_kv_caches(kv_dtype='float32')\nlogits = llm.model.step({0: list(range(5, 25))})[0]\n"
    saving = f"__import__('torch').save(logits, f'{tmp_path}/{{llm.model.ranks.index}}.pt')"
    (tmp_path / "example.py").write_text(examples_of("docs/several-devices.md") + logits + saving)
    out, _ = output(start(tmp_path / "example.py"))
    one = LLM.load(SMOL)
    assert out.count(one.generate("What do llamas eat?", max_new_tokens=8)) == 3
    for rank in range(3):
        tiny.assert_close(torch.load(tmp_path / f"{rank}.pt"), tiny.uncached(one.model, list(range(5, 25))))


def test_piped_text_is_answered_once(folder, tmp_path):
    flags = ["--devices", 2, "--prompt", "Why?", "--max_new_tokens", 6, "--prompt_cache", tmp_path / "cache"]
    out, err = output(start("-m", "litcache", "generate_sequentially", folder, *flags), "A text.")
    llm = LLM.load(folder)
    llm.load_cache(tmp_path / "cache")
    reply = llm.complete("A text.\n\nWhy?", max_new_tokens=6)
    assert (out, err.count("\n")) == (reply.text + "\n", 1) and reply.cached_tokens


def test_two_launches_join_as_two_nodes(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    command = ["-m", "litcache", "generate_tp", folder, "--prompt", "Hi", "--max_new_tokens", 6]
    nodes = [start(*torchrun, "--node-rank", rank, *command) for rank in range(2)]
    try:
        assert [output(node)[0] for node in nodes] == [LLM.load(folder).generate("Hi", max_new_tokens=6) + "\n", ""]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.parametrize("victim", ["first", "second"])
def test_a_dying_rank_ends_the_run(victim, folder):
    flags = ["--devices", 2, "--prompt", "Hi", "--max_new_tokens", 4000, "--ignore_eos", "--temperature", 1]
    process = start("-m", "litcache", "generate_tp", folder, *flags)
    process.stdin.close()
    assert process.stdout.read(1)
    (child,) = psutil.Process(process.pid).children()
    (process if victim == "first" else child).kill()
    error = process.stderr.read()  # it ends only when every process that has it is gone
    assert process.wait(20) != 0 and "Traceback" not in error
    assert victim == "first" or (process.returncode == 1 and "Another rank has died" in error)


def test_an_impossible_size_is_refused_before_weights_are_read(folder, capsys, monkeypatch):
    llm = LLM.load(folder, distribute=None)
    with monkeypatch.context() as patch:
        patch.setattr(SafetensorsSource, "read", None)
        with pytest.raises(LitCacheError, match="use 1, 2, 4, or"):
            llm.distribute("cpu", 3, generate_strategy="tensor_parallel")
    assert llm.generate("Hi", max_new_tokens=1) is not None
    assert main(["generate", str(folder), "--prompt", "Hi", "--devices", "5"]) == 1
    assert "Use 1 to 4" in capsys.readouterr().err
