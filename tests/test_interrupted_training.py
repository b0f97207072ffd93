"""A run that is stopped, or runs out of disk, loses no finished work."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from litcache import LLM, LitCacheError, progress
from litcache.cli import main
from litcache.finetune.replica import Replica
from litcache.finetune.state import RunFolder
from litcache.loading import LoadedModel

ROWS = [{"prompt": "ab" * (n + 1), "completion": "xyz"[n % 3] * (n + 1)} for n in range(7)]
QUIET = {"eval": {"max_new_tokens": 0}}


@pytest.fixture
def flags(folder, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return [str(folder), "--data", str(tmp_path / "rows.json"), "--threads", "1", "--train.global_batch_size", "2"]


def signal_in_step(monkeypatch, step, number):
    """Raises the signal between that step's backward pass and its update."""
    original, steps = Replica._mean_loss, []

    def mean_loss(self, examples):
        loss = original(self, examples)
        steps.append(loss)
        if len(steps) == step:
            signal.raise_signal(number)
        return loss

    monkeypatch.setattr(Replica, "_mean_loss", mean_loss)


def saved_step(out_dir):
    return RunFolder(out_dir, True).read_state({}).step


def assert_same_tensors(one, other, tolerance=0):
    names = sorted(path.name for path in one.glob("*.safetensors"))
    assert len(names) == 2
    for name in names:
        torch.testing.assert_close(load_file(other / name), load_file(one / name), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "command", [["finetune", "--lora_dropout", "0.1"], ["train_draft", "--max_new_tokens", "6"]], ids=lambda x: x[0]
)
def test_ctrl_c_saves_the_step_and_resuming_is_exact(command, flags, tmp_path, monkeypatch, capsys):
    command = [*command, *flags, "--train.max_steps", "6", "--resume", "--out_dir"]
    assert main([*command, str(tmp_path / "whole")]) == 0
    signal_in_step(monkeypatch, 2, signal.SIGINT)
    assert main([*command, str(tmp_path / "broken")]) == 130
    assert saved_step(tmp_path / "broken") == 2 and "Saved step 2" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert main([*command, str(tmp_path / "broken")]) == 0
    assert_same_tensors(tmp_path / "whole", tmp_path / "broken")


def test_loading_a_stopped_run_says_how_to_finish_it(flags, tmp_path, monkeypatch):
    signal_in_step(monkeypatch, 1, signal.SIGINT)
    assert main(["finetune", *flags, "--train.max_steps", "6", "--out_dir", str(tmp_path / "run")]) == 130
    with pytest.raises(LitCacheError, match=r"has not finished.*--resume"):
        LLM.load(tmp_path / "run")


def test_a_programs_own_handler_runs_once_the_step_is_saved(folder, tmp_path, monkeypatch):
    seen = []
    signal_in_step(monkeypatch, 1, signal.SIGTERM)
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_step(tmp_path / "out")))
    try:
        log = LLM.load(folder).finetune(ROWS, tmp_path / "out", train={"max_steps": 3}, **QUIET)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [1] and len(log) == 3


def test_ctrl_c_in_the_last_step_leaves_the_result(folder, tmp_path, monkeypatch):
    signal_in_step(monkeypatch, 2, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        LLM.load(folder).finetune(ROWS, tmp_path / "out", train={"max_steps": 2}, **QUIET)
    assert (tmp_path / "out/adapter_config.json").exists() and saved_step(tmp_path / "out") == 2


def test_sigterm_to_one_of_two_processes_saves_the_step(flags, tmp_path):
    command = ["finetune", *flags, "--train.max_steps", "30", "--eval.max_new_tokens", "0", "--resume", "--out_dir"]
    log = tmp_path / "broken/logs/metrics.csv"
    both = [sys.executable, "-m", "litcache", *command, str(tmp_path / "broken"), "--devices", "2"]
    with subprocess.Popen(both, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGTERM)
        report = process.communicate(timeout=200)[1]  # the pipe closes only when both have ended
    assert process.returncode == -signal.SIGTERM and "Traceback" not in report, report
    assert 2 <= saved_step(tmp_path / "broken") == log.read_text().count("\n") - 1 < 30
    for name in ("broken", "whole"):
        assert main([*command, str(tmp_path / name)]) == 0
    assert_same_tensors(tmp_path / "whole", tmp_path / "broken", tolerance=1e-3)  # two processes round differently


def full_disk(*_):
    raise LitCacheError("No space left on device.")


def test_a_state_that_does_not_fit_loses_no_result(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "write_state", full_disk)
    llm = LLM.load(folder)
    with pytest.warns(UserWarning, match=r"state for resuming from step [12] is not saved\. No space"):
        llm.finetune(ROWS, tmp_path / "out", train={"max_steps": 2, "save_interval": 1}, **QUIET)
    assert LLM.load(tmp_path / "out").generate("ab", max_new_tokens=4) == llm.generate("ab", max_new_tokens=4)


def test_the_result_is_tried_before_the_state_which_outlives_its_failure(folder, tmp_path, monkeypatch):
    def save_into(self, out_dir):
        assert not (out_dir / "training_state.safetensors").exists()
        full_disk()

    monkeypatch.setattr(LoadedModel, "save_into", save_into)
    with pytest.raises(LitCacheError, match="No space"):
        LLM.load(folder).finetune(ROWS, tmp_path / "out", train={"max_steps": 2}, **QUIET)
    assert saved_step(tmp_path / "out") == 2


def test_output_to_a_file_has_a_line_now_and_then(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_PAUSE_SECONDS", 0)
    LLM.load(folder).finetune(ROWS, tmp_path / "out", train={"max_steps": 3}, **QUIET)
    report = capsys.readouterr().err
    assert "Training: 1 of 3 steps, loss" in report and "\r" not in report
