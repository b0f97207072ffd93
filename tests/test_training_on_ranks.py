"""Training in two processes gives the weights that one does. Starting them is slow, so one launch serves all cases."""

import json
import subprocess
import sys

import pytest
import tiny
from test_finetune import command, trained
from tiny import assert_close

from litcache.cli import main
from litcache.finetune import bounded, recomputing

PAIRS = [{"prompt": "ab" * (n % 5 + 1), "completion": "xyz"[n % 3] * (n + 1)} for n in range(11)]
TEXTS = [{"text": "word " * count} for count in (70, 1, 10)]  # two chunks; no eviction; one chunk
UNEVEN_BATCHES = "--train.max_steps 3 --train.global_batch_size 5 --train.micro_batch_size 2"
BOUNDED = "--kv_cache h2o --kv_budget 128 --train.max_steps 2 --eval.max_new_tokens 0 --precision 32-true"
CASES = {  # the rows, the flags and the tolerance
    "ddp": (PAIRS, f"--method lora {UNEVEN_BATCHES}", 1e-4),
    "fsdp": (PAIRS, f"--method full --strategy fsdp {UNEVEN_BATCHES}", 1e-4),
    "bounded": (TEXTS, BOUNDED, 1e-3),
}
SCRIPT = """
from litcache.cli import main

for arguments in {commands!r}:
    assert main([*arguments, "--devices", "2"]) == 0
"""


def command_for(case, folder, out_dir):
    return command(folder / "model", folder / f"{case}.json", out_dir, *CASES[case][1].split())


@pytest.fixture(scope="module")
def on_two(tmp_path_factory, tokenizer_dir):
    """A folder with the model, and for each case its rows and what two processes have made of them."""
    folder = tmp_path_factory.mktemp("on_two")
    tiny.llm("hybrid", tokenizer_dir).save(folder / "model")
    for case, (rows, _, _) in CASES.items():
        (folder / f"{case}.json").write_text(json.dumps(rows))
    commands = [command_for(case, folder, folder / case) for case in CASES]
    (folder / "script.py").write_text(SCRIPT.format(commands=commands))
    result = subprocess.run([sys.executable, folder / "script.py"], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stderr.count("Saved in") == len(CASES), result.stderr
    return folder


def test_two_processes_match_one(on_two, tmp_path, monkeypatch):
    monkeypatch.setattr(bounded, "_CHUNK_TOKENS_ON_CPU", 50)  # nor may the size of a chunk matter
    monkeypatch.setattr(recomputing, "_PARTS", 2)
    for case, (_, _, tolerance) in CASES.items():  # not parametrised, since xdist would then launch in every worker
        assert main(command_for(case, on_two, tmp_path / case)) == 0
        assert_close(trained(on_two / case), trained(tmp_path / case), tolerance)
