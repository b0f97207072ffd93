"""The training loop: what it learns, what it leaves, and that no way of running it changes the result."""

import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import oracles
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.finetune import objective
from litcache.finetune.examples import Example
from litcache.finetune.state import RunFolder

ROOT = Path(__file__).parents[1]
ROWS = [{"prompt": f"Say {word}", "completion": word * 2} for word in ("a", "bee", "sea", "delta")]
QUIET = {"eval": {"max_new_tokens": 0}}


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": "ab" * (n % 5 + 1), "completion": "xyz"[n % 3] * (n + 1)} for n in range(11)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "data.jsonl"


def command(folder, data, out_dir, *flags):
    return list(map(str, ["finetune", folder, "--data", data, "--out_dir", out_dir, "--threads", 1, *flags]))


def trained(out_dir):
    tensors = load_file(out_dir / "training_state.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith("weights.")])


def test_the_loss_is_that_of_each_example_alone(kind, monkeypatch):
    monkeypatch.setattr(objective, "_LOGITS_AT_ONCE", 4 * tiny.VOCAB)
    model = tiny.model(kind)
    examples = [Example.of(tiny.tokens(n, n), [range(2, 3), range(n // 2, n - 1)]) for n in (19, 4, 9)]
    expected = 0
    for ids, mask in examples:
        ids = torch.from_numpy(ids.astype(np.int64))
        expected += F.cross_entropy(model(ids[None])[0, :-1][mask[1:]], ids[mask], reduction="sum")
    for checkpointing in (False, True):
        ours = objective.NextToken(model)
        ours.activation_checkpointing = checkpointing
        loss = ours(examples)
        assert_close(loss, expected)
        gradients = (torch.autograd.grad(x, list(model.parameters()), retain_graph=True) for x in (loss, expected))
        for actual, wanted in zip(*gradients, strict=True):
            assert_close(actual, wanted, 1e-3)


@pytest.mark.parametrize("method", ["lora", "adapter", "adapter_v2", "full"])
def test_generate_train_generate_train(method, folder, tmp_path):
    llm = LLM.load(folder, precision="32-true")
    replies = [llm.complete("Say a", max_new_tokens=3, logprobs=0)]
    for turn in range(2):
        llm.finetune(ROWS, tmp_path / str(turn), method=method, train={"max_steps": 3}, eval={"max_new_tokens": 2})
        state = load_file(tmp_path / f"{turn}/training_state.safetensors")
        assert all(x.any() for name, x in state.items() if name.startswith("exp_avg."))
        fresh = LLM.load(tmp_path / str(turn), precision="32-true").complete("Say a", max_new_tokens=3, logprobs=0)
        replies.append(llm.complete("Say a", max_new_tokens=3, logprobs=0))
        assert [x.logprob for x in fresh.logprobs] == pytest.approx([x.logprob for x in replies[-1].logprobs], abs=1e-4)
        assert replies[-1].logprobs != replies[-2].logprobs and fresh.backend == "native"
    covered = {name.split(".")[4] for name in state if ".attn." in name}
    assert covered == ({"2"} if method == "adapter" else {"0", "1", "2", "3"})


@pytest.mark.parametrize(("method", "template"), [("lora", tiny.CHATML), ("full", None)])
def test_a_moved_folder_gives_the_memorised_answer(method, template, tmp_path, capsys):
    tiny.llm("dense", tiny.write_tokenizer(tmp_path / "tokenizer", template=template)).save(tmp_path / "model")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = command(tmp_path / "model", tmp_path / "rows.json", tmp_path / "out", "--lr", 0.01, "--train.epochs", 70)
    assert main([f"finetune_{method}", *flags[1:], "--lora_head"]) == 0
    assert "Sample: 'aa'" in capsys.readouterr().err
    shutil.move(tmp_path / "out", tmp_path / "moved")
    assert main(["generate", str(tmp_path / "moved"), "--prompt", "Say bee"]) == 0
    out, err = capsys.readouterr()
    assert out == "beebee\n" and "| stop |" in err
    with (tmp_path / "moved/logs/metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == list(map(str, range(1, 71)))


def test_accumulation_weighs_by_tokens(folder, data, tmp_path):
    for size in (1, 3, 16):
        options = {"max_steps": 2, "global_batch_size": 16, "micro_batch_size": size}
        LLM.load(folder).finetune(data, tmp_path / str(size), train=options, **QUIET)
        assert_close(trained(tmp_path / str(size)), trained(tmp_path / "1"), 1e-3)


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_16_bit_weights_train(precision, folder, data, tmp_path):
    llm = LLM.load(folder, precision="bf16-true")
    log = llm.finetune(data, tmp_path / "out", precision=precision, lr=0.01, train={"max_steps": 8}, **QUIET)
    assert log[-1]["train_loss"] < 0.8 * log[0]["train_loss"]
    assert llm.model.lm_head.weight.dtype == torch.bfloat16


def test_a_gdn2_hybrid_learns_text_from_scratch(tokenizer_dir, tmp_path):
    text = "the quick brown fox jumps over the lazy dog. " * 60
    (tmp_path / "text.txt").write_text(text)
    llm = LLM.load(tiny.config("windowed_hybrid"), "random", tokenizer_dir, precision="32-true")
    log = llm.finetune(tmp_path / "text.txt", tmp_path / "out", train={"max_steps": 50, "max_seq_length": 24}, **QUIET)
    shares = np.unique(list(text), return_counts=True)[1] / len(text)
    assert log[-1]["val_loss"] < -0.5 * (shares * np.log(shares)).sum()
    loaded = LLM.load(tmp_path / "out", precision="32-true")
    reply = loaded.complete("the quick", max_new_tokens=9)
    assert reply.token_ids == tiny.greedy(loaded.model, loaded.tokenizer.encode("the quick"), 9)


def test_a_full_finetune_exports(data, tokenizer_dir, tmp_path):
    oracles.make("llama").save_pretrained(tmp_path / "base")
    llm = LLM.load(tmp_path / "base", tokenizer_dir=tokenizer_dir)
    llm.finetune(data, tmp_path / "out", method="full", train={"max_steps": 1}, **QUIET)
    assert main(["export", str(tmp_path / "out"), "--out_dir", str(tmp_path / "copy")]) == 0
    assert_close(oracles.logits(oracles.load(tmp_path / "copy"), [5, 6]), tiny.uncached(llm.model, [5, 6]))


def test_a_killed_run_resumes_to_the_same_weights(folder, data, tmp_path):
    flags = ["--train.max_steps", 14, "--train.global_batch_size", 3, "--train.save_interval", 2, "--lora_dropout", 0.1]
    assert main(command(folder, data, tmp_path / "whole", *flags)) == 0
    again, log = command(folder, data, tmp_path / "broken", *flags, "--resume"), tmp_path / "broken/logs/metrics.csv"
    with subprocess.Popen([sys.executable, "-m", "litcache", *again], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 5):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "broken/adapter_config.json").exists()
    assert main(again) == 0
    for name in ("adapter_model.safetensors", "training_state.safetensors"):
        whole, broken = (load_file(tmp_path / run / name) for run in ("whole", "broken"))
        assert all(torch.equal(whole[key], broken[key]) for key in whole)
    assert log.read_text().count("\n") == 15


def test_a_kill_while_the_result_is_written_loses_nothing(folder, data, tmp_path):
    flags = command(folder, data, tmp_path / "out", "--train.max_steps", 2, "--resume")
    assert main(flags) == 0
    weights = {name: x.clone() for name, x in load_file(tmp_path / "out/adapter_model.safetensors").items()}
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "out" / name).unlink()
    assert main(flags) == 0
    torch.testing.assert_close(load_file(tmp_path / "out/adapter_model.safetensors"), weights, rtol=0, atol=0)


def test_the_command_resumes_a_run_whose_lora_targets_were_one_string(folder, data, tmp_path):
    LLM.load(folder).finetune(data, tmp_path / "out", lora_targets="q_proj", train={"max_steps": 1}, **QUIET)
    flags = command(folder, data, tmp_path / "out", "--train.max_steps", 2, "--resume", "--lora_targets")
    assert main([*flags, "v_proj"]) == 1
    assert main([*flags, "q_proj"]) == 0


def test_nothing_is_overwritten(folder, data, tmp_path, capsys):
    flags = command(folder, data, tmp_path / "out", "--train.max_steps", 1)
    assert main(flags) == 0
    before = trained(tmp_path / "out")
    refused = {
        "not empty": flags,
        "had lr 0.001, not 0.5": [*flags, "--resume", "--lr", "0.5"],
        "had lora_r 16": [*flags, "--resume", "--lora_r", "2"],
        "no training_state": command(folder, data, folder, "--resume"),
    }
    for cause, arguments in refused.items():
        assert main(arguments) == 1 and cause in capsys.readouterr().err
    assert torch.equal(trained(tmp_path / "out"), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_targets": "q_proj,nothing"}, "'nothing', which matches no"),
        ({"max_steps": 3}, "is an option of train"),
        ({"dry_run": True}, "litcache finetune MODEL --data FILE --dry_run"),
        ({"train": {"epoch": 3}}, "Did you mean 'epochs'"),
        ({"method": "qlora"}, "method must be"),
        ({"lr": -1}, "lr must be"),
    ],
)
def test_bad_options_leave_no_trace(options, cause, folder, tmp_path):
    llm = LLM.load(folder)
    with pytest.raises(LitCacheError, match=cause):
        llm.finetune(ROWS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists() and llm.session.loaded.adapter is None


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("config_hub/finetune/*.yaml")), ids=lambda path: path.stem)
def test_recipes_parse(recipe, folder, data, capsys):
    assert main(["finetune", str(folder), "--config", str(recipe), "--data", str(data), "--dry_run"]) == 0
    assert capsys.readouterr().out.count('"target"') >= 11


def test_a_stored_run_resumes(tmp_path):
    fixtures = ROOT / "tests/fixtures"
    shutil.copytree(fixtures / "training-v1", tmp_path / "out")
    before = RunFolder(tmp_path / "out", True).read_state({})
    llm = LLM.load(fixtures / "model-v1", tokenizer_dir=fixtures / "letters")
    log = llm.finetune(
        ["abcabc"], tmp_path / "out", lora_r=1, lora_targets="v_proj", train={"max_steps": 3}, resume=True
    )
    assert before.step == 2 and log[:2] == before.history and len(log) == 3


def test_a_refused_resume_leaves_the_model_as_it_was(folder, tmp_path):
    options = {"method": "full", "train": {"max_steps": 2}, "resume": True, **QUIET}
    LLM.load(folder).finetune(ROWS, tmp_path / "full", **options)
    other = LLM.load(folder)
    tiny.randomize(other.model, seed=5)
    other.save(tmp_path / "other")
    llm = LLM.load(tmp_path / "other")
    with pytest.raises(LitCacheError, match="other first weights"):
        llm.finetune(ROWS, tmp_path / "full", **options)
    with pytest.raises(LitCacheError, match="had method full"):
        llm.finetune(ROWS, tmp_path / "full", **options | {"method": "lora", "lr": 2e-4})
    assert llm.session.loaded.adapter is None and not any(".adapter." in name for name in llm.model.state_dict())


def test_an_adapter_does_not_name_a_base_that_was_changed(folder, tmp_path):
    llm = LLM.load(folder)
    tiny.randomize(llm.model, seed=5)
    llm.finetune(ROWS, tmp_path / "out", train={"max_steps": 1}, **QUIET)
    assert_close(tiny.uncached(LLM.load(tmp_path / "out").model, [4, 5]), tiny.uncached(llm.model, [4, 5]))
