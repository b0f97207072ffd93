"""The training loop, for every method and for drafters."""

import hashlib
import math
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor
from tqdm import tqdm

from litcache.errors import LitCacheError
from litcache.finetune.examples import Example
from litcache.finetune.objective import Objective
from litcache.finetune.options import TrainingOptions
from litcache.finetune.replica import Replica
from litcache.finetune.schedule import Schedule
from litcache.finetune.state import Metrics, RunFolder

_COLUMNS = ("step", "epoch", "lr", "train_loss", "tokens", "tokens_per_second", "val_loss")
_SAVE_SECONDS = 120


class Task(ABC):
    """What is trained, on what, and what becomes of the weights."""

    objective: Objective
    train: Sequence[Example]
    validation: Sequence[Example]
    default_lr: float
    identity: Mapping[str, Any]  # what a resumed run must agree on
    columns: Sequence[str] = ()  # of the log, beside the usual ones

    @abstractmethod
    def review(self, weights: Mapping[str, Tensor], history: Sequence[Metrics]) -> Metrics:
        """At each validation, in the first process alone."""

    def is_finished(self, history: Sequence[Metrics]) -> bool:
        return False


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


@torch.inference_mode(False)
@torch.enable_grad()
def train(
    fabric: Fabric, task: Task, options: TrainingOptions, folder: RunFolder
) -> tuple[dict[str, Tensor], list[Metrics]]:
    """Returns the trained weights and the rows of the log."""
    lr, seed, first = options.loop.lr or task.default_lr, options.loop.seed, fabric.is_global_zero
    schedule, replica = Schedule(task.train, options.train, lr, seed), Replica(fabric, task.objective, options)
    identity = {"data": _digest(task.train), "lr": lr, "seed": seed, **task.identity}
    identity["train.global_batch_size"] = options.train.global_batch_size
    done, history = 0, list[Metrics]()
    if (state := folder.read_state(identity)) is not None:
        if state.step > schedule.steps:
            raise LitCacheError(f"The run in {folder.path} is already at step {state.step}. Ask for at least so many.")
        replica.restore(state)
        done, history, state = state.step, state.history, None
    fabric.barrier()
    if first:
        folder.start_log([*_COLUMNS, *task.columns], history)
        count = sum(weight.numel() for weight in task.objective.parameters() if weight.requires_grad)
        say(f"Training {count:,} weights on {len(task.train)} examples, from step {done} to {schedule.steps}.")
    save_at = time.monotonic() + _SAVE_SECONDS
    progress = tqdm(total=schedule.steps, initial=done, unit="step", disable=None if first else True)
    with (
        _naming_resume(first),
        progress,
        torch.random.fork_rng([fabric.device] if fabric.device.type == "cuda" else []),
    ):
        while done < schedule.steps and not task.is_finished(history):
            row = _step(replica, schedule, done, [seed, done, fabric.global_rank])
            done += 1
            progress.set_postfix_str(f"loss {row['train_loss']:.3f}, {row['tokens_per_second']:.0f} tokens/s", False)
            progress.update()
            validating = done % options.eval.interval == 0 or done == schedule.steps
            if validating:
                row |= {"val_loss": replica.validate(task.validation)} if task.validation else {}
                weights = replica.weights()
                if first:
                    losses = ", ".join(f"{name} {value:.4f}" for name, value in row.items() if "loss" in name)
                    say(f"Step {done}: {losses}")
                row |= fabric.broadcast(task.review(weights, [*history, row]) if first else {})
            if validating or done % options.train.log_interval == 0:
                history.append(row)
                if first:
                    folder.log(row)
            interval, began = options.train.save_interval, time.monotonic()
            due = done % interval == 0 if interval else fabric.broadcast(began > save_at)
            if due or done == schedule.steps or task.is_finished(history):
                state = replica.state(done, history)
                if first:
                    folder.write_state(state, identity)
                state, now = None, time.monotonic()
                save_at = now + max(_SAVE_SECONDS, 20 * (now - began))
    return replica.weights(), history


@contextmanager
def _naming_resume(speak: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if speak:
            say("With --resume, the same command carries on from the last saved state.")
        raise


def _step(replica: Replica, schedule: Schedule, step: int, randomness: list[int]) -> Metrics:
    torch.manual_seed(int(np.random.SeedSequence(randomness).generate_state(1)[0]))
    batch, lr, start = schedule.batch(step), schedule.lr(step), time.perf_counter()
    loss, tokens = replica.step(batch, lr), sum(len(example.ids) for example in batch)
    if not math.isfinite(loss):
        raise LitCacheError(f"The loss is not finite at step {step + 1}. Lower lr, or use precision 32-true.")
    values = (step + 1, step // schedule.steps_per_epoch + 1, lr, loss, tokens, tokens / (time.perf_counter() - start))
    return dict(zip(_COLUMNS, values, strict=False))


def _digest(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.ids.astype("<i4").tobytes() + example.trained.tobytes())
    return digest.hexdigest()
