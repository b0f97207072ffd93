"""Tokens a second and peak memory of LoRA training, beside transformers with peft, on the same batches."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from common import SMOL, in_new_process, peak_bytes
from data import e2e_file
from jsonargparse import auto_cli

from litcache import LLM
from litcache.finetune.dataset import encode_rows
from litcache.finetune.options import MethodArgs
from litcache.finetune.plan import read_plan
from litcache.finetune.schedule import Schedule


def options(steps: int) -> dict:
    columns = {"prompt_column": "ref", "response_column": "mr", "val_split_fraction": 0}
    return columns | {"train": {"max_steps": steps}, "eval": {"max_new_tokens": 0}}


def batches_of(model: str, data: Path, steps: int) -> list:
    """The batches that litcache trains on, so that transformers can be given the same."""
    llm = LLM.load(model)
    with tempfile.TemporaryDirectory() as folder:
        plan = read_plan(MethodArgs, data, Path(folder), options(steps))
    examples = encode_rows(plan.rows, llm.session.assets, llm.config, plan.options, False).train
    return list(map(Schedule(examples, plan.options.train, 1e-3, plan.options.loop.seed).batch, range(steps)))


def ours(model: str, data: Path, batches: list) -> tuple[float, int]:
    """Tokens a second after the first step, and the peak of memory in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        log = LLM.load(model).finetune(data, folder, **options(len(batches)))
    assert [row["tokens"] for row in log] == [sum(len(x.ids) for x in batch) for batch in batches]
    seconds = sum(row["tokens"] / row["tokens_per_second"] for row in log[1:])
    return sum(row["tokens"] for row in log[1:]) / seconds, peak_bytes()


def padded(rows: list) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row).long() for row in rows], batch_first=True)


def theirs(model: str, data: Path, batches: list) -> tuple[float, int]:
    """The same figures for transformers with peft."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lora = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    weights = [weight for weight in lora.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-3, fused=True)
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        ids = padded([example.ids for example in batch])
        trained = padded([example.trained for example in batch])
        mask = padded([[1] * len(example.ids) for example in batch])
        lora(ids, attention_mask=mask, labels=ids.where(trained == 1, -100), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return sum(len(x.ids) for batch in batches[1:] for x in batch) / sum(seconds[1:]), peak_bytes()


def main(data: Path | None = None, model: str = SMOL, steps: int = 6, runs: int = 3) -> None:
    """
    Args:
        data: A CSV file with the columns ref and mr. By default it is the E2E training split.
        steps: In each run; the first is not timed.
    """
    data = data or e2e_file("train")
    batches = in_new_process(batches_of, model, data, steps)
    # The peak of memory is a whole process's, so each measurement needs its own.
    results = [[in_new_process(side, model, data, batches) for side in (ours, theirs)] for _ in range(runs)]
    for name, side in zip(("litcache", "transformers + peft"), zip(*results, strict=True), strict=True):
        speeds, peaks = zip(*side, strict=True)
        print(f"{name}: {statistics.median(speeds):.0f} tokens a second, {max(peaks) / 2**30:.2f} GiB at the peak")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
