"""LoRA, with one A and one B for each module of the checkpoint, whichever rows of our layers that module fills."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.base import Float32Module
from litcache.checkpoint import layouts
from litcache.checkpoint.family import Family
from litcache.checkpoint.table import RowRun
from litcache.checkpoint.weights import weight_table
from litcache.errors import LitCacheError, suggestion
from litcache.gpt import GPT
from litcache.model.layers import Linear
from litcache.model.mixers import Mixer
from litcache.model.recordable import recordable

ROLES = ("query", "key", "value", "projection", "mlp", "head")


class Target(NamedTuple):
    """A linear module of the checkpoint."""

    runs: Sequence[RowRun]  # of our `Linear` modules, in the order of its own rows
    inputs: int
    transposed: bool

    @property
    def outputs(self) -> int:
        return sum(run.size for run in self.runs)


@recordable
class LowRank(Float32Module):
    """The updates to one `Linear`: for each, the first column of the output that it changes, A, and B transposed."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.starts: list[int] = []
        self.scales: list[float] = []

    def attach(self, start: int, down: nn.Parameter, up: nn.Parameter, scale: float) -> None:
        """They are kept in order of `start`, so that their names do not depend on the order of a file."""
        updates = sorted([*self.updates(), (start, down, up, scale)], key=lambda update: update[0])
        self.starts, self.scales = [update[0] for update in updates], [update[3] for update in updates]
        for index, (_, down, up, _) in enumerate(updates):
            self.register_parameter(f"down_{index}", down)
            self.register_parameter(f"up_{index}", up)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.dropout and self.training and torch.is_grad_enabled():
            x = F.dropout(x, self.dropout)
        downs, ups = ([getattr(self, f"{side}_{i}") for i in range(len(self.starts))] for side in ("down", "up"))
        down = ops.constant(self, lambda: torch.cat([a * s for a, s in zip(downs, self.scales, strict=True)]))
        operators = ops.current()
        narrow = operators.linear(x.to(down.dtype), down).split([len(a) for a in downs], dim=-1)
        return operators.add_products(y, list(zip(self.starts, narrow, ups, strict=True)))

    def for_outputs(self, columns: Sequence[int]) -> "LowRank | None":
        """For a layer that keeps only these outputs, in order."""
        kept, part = torch.tensor(columns), LowRank(self.dropout).train(self.training)
        for start, down, up, scale in self.updates():
            inside = kept[(start <= kept) & (kept < start + up.size(1))]
            if len(inside):
                part.attach(int((kept < start).sum()), down, nn.Parameter(up.detach()[:, inside - start]), scale)
        return part if part.starts else None

    def for_inputs(self, columns: range, first: bool) -> "LowRank":
        """For a layer that keeps only these inputs, and whose output is one part of a sum over ranks."""
        part = LowRank(self.dropout).train(self.training)
        for start, down, up, scale in self.updates():
            part.attach(start, nn.Parameter(down.detach()[:, columns.start : columns.stop].clone()), up, scale)
        return part

    def updates(self) -> Iterator[tuple[int, nn.Parameter, nn.Parameter, float]]:
        for index, (start, scale) in enumerate(zip(self.starts, self.scales, strict=True)):
            yield start, getattr(self, f"down_{index}"), getattr(self, f"up_{index}"), scale

    def extra_repr(self) -> str:
        """Part of a saved cache's fingerprint."""
        return ", ".join(f"{start}: {scale:.6g}" for start, scale in zip(self.starts, self.scales, strict=True))


@dataclass
class Pair:
    """One checkpoint module's A, and its B in one piece for each range of our rows that is adapted."""

    target: Target
    scale: float
    down: nn.Parameter
    ups: dict[RowRun, nn.Parameter]

    @classmethod
    def new(cls, model: GPT, target: Target, ranges: Sequence[RowRun], down: Tensor, scale: float) -> "Pair":
        """With B at zero. It has no effect before `attach`."""
        device = model.weights_device
        ups = {rows: nn.Parameter(torch.zeros(len(down), rows.size, device=device)) for rows in joined(ranges)}
        return cls(target, scale, nn.Parameter(down.to(device, torch.float32, copy=True)), ups)

    def attach(self, model: GPT, dropout: float) -> None:
        for rows, up in self.ups.items():
            linear = model.get_submodule(rows.target)
            if not isinstance(update := linear.adapter, LowRank):
                linear.adapter = update = LowRank(dropout).train(linear.training)
            update.attach(rows.start, self.down, up, self.scale)

    def read_up(self) -> Tensor:
        """B as the checkpoint's module has it: [outputs, rank]."""
        whole = torch.zeros(self.target.outputs, len(self.down), dtype=torch.float32, device="cpu")
        for theirs, ours in self._overlaps():
            whole[theirs] = ours.T
        return whole

    def write_up(self, whole: Tensor) -> None:
        for theirs, ours in self._overlaps():
            ours.copy_(whole[theirs].T)

    def _overlaps(self) -> Iterator[tuple[slice, Tensor]]:
        offset = 0
        for run in self.target.runs:
            for rows, up in self.ups.items():
                begin, end = max(run.start, rows.start), min(run.start + run.size, rows.start + rows.size)
                if rows.target == run.target and begin < end:
                    theirs = slice(offset + begin - run.start, offset + end - run.start)
                    yield theirs, up.detach()[:, begin - rows.start : end - rows.start]
            offset += run.size


def linear_targets(model: GPT, family: Family | None) -> dict[str, Target]:
    """By their names in the checkpoint. A model of no family takes Llama's and flash-linear-attention's."""
    with torch.device("meta"):
        plain = GPT(replace(model.config, tie_embeddings=False))
    modules, targets = dict(plain.named_modules()), {}
    for name, entry in weight_table(plain, plain.config, family.layout if family else layouts.generic, {}).items():
        runs = [run._replace(target=run.target.removesuffix(".weight")) for run in entry.runs]
        if isinstance(first := modules.get(runs[0].target), Linear):
            targets[name.removesuffix(".weight")] = Target(runs, first.in_features, entry.transposed)
    return targets


def matches(name: str, pattern: str) -> bool:
    return name == pattern or name.endswith(f".{pattern}")


def new_pairs(
    model: GPT,
    targets: Mapping[str, Target],
    names: Sequence[str],
    roles: Collection[str],
    rank: int,
    alpha: float,
    seed: int,
) -> dict[str, Pair]:
    """For the modules that `names` end in or, with no names, for the rows that have one of the `roles`."""
    for pattern in names:
        if not any(matches(name, pattern) for name in targets):
            known = sorted({short_name(name) for name in targets})
            raise LitCacheError(
                f"lora_targets has {pattern!r}, which matches no linear layer. "
                f"This model has: {', '.join(known)}.{suggestion(pattern, known)}"
            )
    generator, pairs = torch.Generator().manual_seed(seed), {}
    for name, target in targets.items():
        if names:
            ranges = list(target.runs) if any(matches(name, pattern) for pattern in names) else []
        else:
            ranges = [rows for run in target.runs for role, rows in _by_role(model, run) if role in roles]
        if ranges:
            down = (2 * torch.rand(rank, target.inputs, generator=generator) - 1) / math.sqrt(target.inputs)
            pairs[name] = Pair.new(model, target, ranges, down, alpha / rank)
    if not pairs:
        raise LitCacheError("LoRA has no layer to train. Turn on one of the lora_ options, such as lora_query.")
    return pairs


def short_name(name: str) -> str:
    *_, parent, last = ["", *name.split(".")]
    return f"{parent}.{last}" if last.isdigit() else last


def joined(ranges: Sequence[RowRun]) -> list[RowRun]:
    result: list[RowRun] = []
    for rows in sorted(ranges):
        if result and (result[-1].target, result[-1].start + result[-1].size) == rows[:2]:
            result[-1] = result[-1]._replace(size=result[-1].size + rows.size)
        else:
            result.append(rows)
    return result


def _by_role(model: GPT, run: RowRun) -> Iterator[tuple[str, RowRun]]:
    """The parts of a run of rows, each with its role. A mixer says which its own rows have."""
    block, is_in_mixer, name = run.target.partition(".attn.")
    mixer = model.get_submodule(f"{block}.attn") if is_in_mixer else None
    if isinstance(mixer, Mixer):
        for role, rows in mixer.lora_roles().get(name, ()):
            begin = max(run.start, rows.start)
            end = min(run.start + run.size, rows.stop)
            if begin < end:
                yield role, RowRun(run.target, begin, end - begin)
    elif run.target == "lm_head":
        yield "head", run
    elif not run.target.endswith(".gate"):  # the router of a mixture of experts stays as it is
        yield "mlp", run


@torch.no_grad()
def merge(model: GPT) -> None:
    """Adds every update to its layer's weight, and takes it off the model."""
    for linear in [module for module in model.modules() if isinstance(module, Linear)]:
        if isinstance(update := linear.adapter, LowRank):
            weight = linear.weight.to(torch.float32, copy=True)
            for start, down, up, scale in update.updates():
                weight[start : start + up.size(1)] += scale * up.T @ down
            linear.weight, linear.adapter = nn.Parameter(weight.to(linear.weight.dtype)), None  # this unties a head
