"""The training loop, for every method and for drafters."""

import hashlib
import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor

from litcache.errors import LitCacheError, counted
from litcache.finetune.examples import Example
from litcache.finetune.interrupts import DeferredSignals
from litcache.finetune.objective import Objective
from litcache.finetune.options import TrainingOptions
from litcache.finetune.replica import Replica
from litcache.finetune.schedule import Schedule
from litcache.finetune.state import Metrics, RunFolder, TrainingState
from litcache.progress import ProgressReport, say

_COLUMNS = ("step", "epoch", "lr", "train_loss", "tokens", "tokens_per_second", "val_loss")
_SAVE_SECONDS = 120
_WORK_PER_SAVE = 20  # a slow save comes less often, so that saving takes at most a twentieth of the time


class Task(ABC):
    """A task says what is trained, on which examples, and what becomes of the weights."""

    objective: Objective
    train: Sequence[Example]
    validation: Sequence[Example]
    default_lr: float
    identity: Mapping[str, Any]  # what a resumed run must agree on
    columns: Sequence[str] = ()  # the task's own columns in the log

    @abstractmethod
    def review(self, weights: Mapping[str, Tensor], history: Sequence[Metrics]) -> Metrics:
        """Is called at each validation, in the first process alone. Returns the values of the task's `columns`."""

    @abstractmethod
    def finish(self, weights: Iterable[tuple[str, Tensor]], history: Sequence[Metrics], is_first: bool) -> None:
        """Is called in every process after the last step. The first one writes the result.

        The weights are gathered as they are read, so every process must read all of them, or none.
        """

    def is_finished(self, history: Sequence[Metrics]) -> bool:
        """Whether to stop before the schedule ends."""
        return False


@torch.inference_mode(False)
@torch.enable_grad()
def train(fabric: Fabric, task: Task, options: TrainingOptions, folder: RunFolder) -> list[Metrics]:
    """Trains from the folder's saved state, if it has one, to the end. Returns the rows of the log."""
    run = _Run(fabric, task, options, folder)
    run.start()
    seeded_devices = [fabric.device] if fabric.device.type == "cuda" else []
    with DeferredSignals(fabric) as signals, torch.random.fork_rng(seeded_devices):
        with ProgressReport("Training", run.schedule.steps, "steps", run.done) as progress:
            while not run.is_finished():
                row = run.step()
                progress.advance(note=f"loss {row['train_loss']:.3f}, {row['tokens_per_second']:.0f} tokens/s")
                run.record(row)
                if run.is_finished():
                    break
                if signals.is_pending():
                    run.save_before_stopping()
                    signals.deliver()
                elif run.is_save_due():
                    run.save()
        run.finish()
    return run.history


class _Run:
    """A run holds what the loop changes: the weights, the count of steps and the log. Each process has one."""

    def __init__(self, fabric: Fabric, task: Task, options: TrainingOptions, folder: RunFolder) -> None:
        self._fabric = fabric
        self._task = task
        self._options = options
        self._folder = folder
        lr = options.loop.lr or task.default_lr
        self.schedule = Schedule(task.train, options.train, lr, options.loop.seed)
        self._replica = Replica(fabric, task.objective, options)
        self._identity = {
            "data": _digest(task.train),
            "lr": lr,
            "seed": options.loop.seed,
            **task.identity,
            "train.global_batch_size": options.train.global_batch_size,
        }
        self.done = 0
        self.history: list[Metrics] = []
        self._saved_step = 0
        self._next_save_at = time.monotonic() + _SAVE_SECONDS

    def start(self) -> None:
        """Restores the saved state, if there is one, and begins the log."""
        state = self._folder.read_state(self._identity)
        if state is not None:
            if state.step > self.schedule.steps:
                raise LitCacheError(
                    f"The run in {self._folder.path} is already at step {state.step}. Ask for at least so many."
                )
            self._replica.restore(state)
            self.done = self._saved_step = state.step
            self.history = state.history
        self._fabric.barrier()
        if self._fabric.is_global_zero:
            self._folder.start_log([*_COLUMNS, *self._task.columns], self.history)
            count = sum(weight.numel() for weight in self._task.objective.parameters() if weight.requires_grad)
            examples = counted(len(self._task.train), "example")
            say(f"Training {count:,} weights on {examples}, from step {self.done} to {self.schedule.steps}.")

    def is_finished(self) -> bool:
        return self.done >= self.schedule.steps or self._task.is_finished(self.history)

    def step(self) -> Metrics:
        """Takes one optimiser step. Its batch, rate and dropout depend only on its number, so resuming is exact."""
        randomness = np.random.SeedSequence([self._options.loop.seed, self.done, self._fabric.global_rank])
        torch.manual_seed(int(randomness.generate_state(1)[0]))
        batch = self.schedule.batch(self.done)
        lr = self.schedule.lr(self.done)
        epoch = self.done // self.schedule.steps_per_epoch + 1
        started = time.perf_counter()
        loss = self._replica.step(batch, lr)
        seconds = time.perf_counter() - started
        self.done += 1
        if not math.isfinite(loss):
            raise LitCacheError(f"The loss is not finite at step {self.done}. Lower lr, or use precision 32-true.")
        tokens = sum(len(example.ids) for example in batch)
        return {
            "step": self.done,
            "epoch": epoch,
            "lr": lr,
            "train_loss": loss,
            "tokens": tokens,
            "tokens_per_second": tokens / seconds,
        }

    def record(self, row: Metrics) -> None:
        """Validates if that is due, and logs the step if that is."""
        validating = self.done % self._options.eval.interval == 0 or self.done == self.schedule.steps
        if validating:
            row = self._validated(row)
        if validating or self.done % self._options.train.log_interval == 0:
            self.history.append(row)
            if self._fabric.is_global_zero:
                self._folder.log(row)

    def is_save_due(self) -> bool:
        interval = self._options.train.save_interval
        if interval:
            return self.done % interval == 0
        return self._fabric.broadcast(time.monotonic() > self._next_save_at)  # by the first process's clock

    def save(self) -> None:
        started = time.monotonic()
        self._write_state(self._replica.state(self.done, self.history))
        now = time.monotonic()
        self._next_save_at = now + max(_SAVE_SECONDS, _WORK_PER_SAVE * (now - started))

    def save_before_stopping(self) -> None:
        self.save()
        if self._fabric.is_global_zero and self._saved_step == self.done:
            say(f"Saved step {self.done}. With --resume, the same command carries on from there.")
        self._fabric.barrier()  # a process that left sooner would take the first one down in the middle of its write

    def finish(self) -> None:
        """Writes the result, and then the state, which is larger and matters less."""
        state = self._replica.state(self.done, self.history)
        try:
            self._task.finish(self._replica.each_weight(), self.history, self._fabric.is_global_zero)
        finally:
            if self._saved_step != self.done:
                self._write_state(state)
        self._fabric.barrier()

    def _validated(self, row: Metrics) -> Metrics:
        if self._task.validation:
            row = row | {"val_loss": self._replica.validate(self._task.validation)}
        weights = self._replica.weights()
        reviewed: Metrics = {}
        if self._fabric.is_global_zero:
            losses = ", ".join(f"{name} {value:.4f}" for name, value in row.items() if "loss" in name)
            say(f"Step {self.done}: {losses}")
            reviewed = self._task.review(weights, [*self.history, row])
        return row | self._fabric.broadcast(reviewed)

    def _write_state(self, state: TrainingState) -> None:
        """A state that cannot be written does not stop the run, whose result may still fit."""
        if not self._fabric.is_global_zero:
            return
        try:
            self._folder.write_state(state, self._identity)
        except LitCacheError as error:
            warnings.warn(f"The state for resuming from step {state.step} is not saved. {error}", stacklevel=2)
        else:
            self._saved_step = state.step


def _digest(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.ids.astype("<i4").tobytes() + example.trained.tobytes())
    return digest.hexdigest()
