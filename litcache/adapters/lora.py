"""LoRA, with one A and one B for each module of the checkpoint, whichever rows of our layers that module fills."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.base import Float32Module
from litcache.adapters.peft_settings import matches
from litcache.checkpoint import layouts
from litcache.checkpoint.family import Family
from litcache.checkpoint.table import RowRun, TableEntry
from litcache.checkpoint.weights import weight_table
from litcache.errors import LitCacheError, suggestion
from litcache.gpt import GPT
from litcache.model.adapting import Mixable
from litcache.model.layers import Embedding, Linear
from litcache.model.mixers import Mixer
from litcache.model.recordable import recordable
from litcache.ops.low_rank import LowRankUpdate

ROLES = ("query", "key", "value", "projection", "mlp", "head")


class Target(NamedTuple):
    """A module of the checkpoint that a LoRA can adapt. An embedding counts as a linear one with one-hot inputs."""

    runs: Sequence[RowRun]  # the outputs of our modules that it fills, in the order of its own
    inputs: int
    transposed: bool
    is_embedding: bool = False

    @property
    def keys(self) -> tuple[str, str]:
        """PEFT's names for its A and its B."""
        return ("lora_embedding_A", "lora_embedding_B") if self.is_embedding else ("lora_A.weight", "lora_B.weight")

    @property
    def outputs(self) -> int:
        return sum(run.size for run in self.runs)


@recordable
class LowRank(Float32Module, Mixable):
    """The LoRA of one `Linear`, which has an update for each of the checkpoint's modules that are fused in it.

    An update is the first output that it changes, A (`down`), B transposed (`up`), and a scale.
    """

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.starts: list[int] = []
        self.scales: list[float] = []

    def attach(self, start: int, down: nn.Parameter, up: nn.Parameter, scale: float) -> None:
        """Adds an update. They are sorted by `start`, so that their names do not depend on the order of a file."""
        updates = sorted([*self.updates(), (start, down, up, scale)], key=lambda update: update[0])
        self.starts = [update[0] for update in updates]
        self.scales = [update[3] for update in updates]
        for index, (_, down, up, _) in enumerate(updates):
            self.register_parameter(f"down_{index}", down)
            self.register_parameter(f"up_{index}", up)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.dropout and self.training and torch.is_grad_enabled():
            x = F.dropout(x, self.dropout)
        operators = ops.current()
        all_downs = ops.constant(self, lambda: torch.cat([down * scale for _, down, _, scale in self.updates()]))
        ups = [up for _, _, up, _ in self.updates()]
        narrow = operators.linear(x.to(all_downs.dtype), all_downs).split([len(up) for up in ups], dim=-1)
        return operators.add_products(y, list(zip(self.starts, narrow, ups, strict=True)))

    def merged(self, weight: Tensor, first_row: int = 0) -> Tensor:
        """A float32 copy of the layer's weight, or of its rows from `first_row` on, with the updates added."""
        result = weight.to(torch.float32, copy=True)
        for start, down, up, scale in self.updates():
            begin = max(start, first_row)
            end = min(start + up.size(1), first_row + len(weight))
            if begin < end:
                result[begin - first_row : end - first_row] += scale * up[:, begin - start : end - start].T @ down
        return result

    def for_outputs(self, rows: Sequence[int]) -> "LowRank | None":
        """The adapter for a layer that keeps only these outputs, in order; None if it changes none of them."""
        kept = torch.tensor(rows)
        part = LowRank(self.dropout).train(self.training)
        for start, down, up, scale in self.updates():
            inside = kept[(start <= kept) & (kept < start + up.size(1))]
            if len(inside):
                new_start = int((kept < start).sum())
                part.attach(new_start, down, nn.Parameter(up.detach()[:, inside - start]), scale)
        return part if part.starts else None

    def for_inputs(self, columns: range, first: bool) -> "LowRank":
        """The adapter for a layer that keeps only these inputs, and whose output is one part of a sum over ranks."""
        part = LowRank(self.dropout).train(self.training)
        for start, down, up, scale in self.updates():
            part.attach(start, nn.Parameter(down.detach()[:, columns.start : columns.stop].clone()), up, scale)
        return part

    def updates(self) -> Iterator[tuple[int, nn.Parameter, nn.Parameter, float]]:
        for index, (start, scale) in enumerate(zip(self.starts, self.scales, strict=True)):
            yield start, getattr(self, f"down_{index}"), getattr(self, f"up_{index}"), scale

    def as_updates(self) -> list[LowRankUpdate]:
        return [
            LowRankUpdate(start, down.detach().contiguous(), up.detach().contiguous(), scale)
            for start, down, up, scale in self.updates()
        ]

    def extra_repr(self) -> str:
        """Part of a saved cache's fingerprint."""
        return ", ".join(f"{start}: {scale:.6g}" for start, scale in zip(self.starts, self.scales, strict=True))


@recordable
class EmbeddingLowRank(LowRank):
    """The LoRA of an `Embedding`. It has one update, of whose A each token looks up its own column."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        ((_, down, up, scale),) = self.updates()
        operators = ops.current()
        table = ops.constant(self, lambda: (down * scale).T.contiguous())
        return operators.add_products(y, [(0, operators.lookup(table, x), up)])

    def merged(self, weight: Tensor, first_row: int = 0) -> Tensor:
        ((_, down, up, scale),) = self.updates()
        return weight.float() + scale * down[:, first_row : first_row + len(weight)].T @ up


def low_rank_class(target: Target) -> type[LowRank]:
    return EmbeddingLowRank if target.is_embedding else LowRank


@dataclass
class Pair:
    """The LoRA of one module of the checkpoint, which may be spread over several of our layers.

    Attributes:
        down: A, which all those layers share.
        ups: B transposed, in one piece for each run of our outputs that is adapted.
        magnitudes: For DoRA, in the same pieces; otherwise empty.
    """

    target: Target
    scale: float
    down: nn.Parameter
    ups: dict[RowRun, nn.Parameter]
    magnitudes: dict[RowRun, nn.Parameter] = field(default_factory=dict)

    @classmethod
    def new(cls, model: GPT, target: Target, ranges: Sequence[RowRun], down: Tensor, scale: float) -> "Pair":
        """Makes one with B at zero. It has no effect before `attach`."""
        device = model.weights_device
        ups = {rows: nn.Parameter(torch.zeros(len(down), rows.size, device=device)) for rows in _joined(ranges)}
        return cls(target, scale, nn.Parameter(down.to(device, torch.float32, copy=True)), ups)

    def attach(self, model: GPT, dropout: float) -> None:
        """Adds its updates to the adapters of our layers."""
        for rows, up in self.ups.items():
            layer = model.get_submodule(rows.target)
            adapter = layer.adapter
            if not isinstance(adapter, LowRank):
                adapter = low_rank_class(self.target)(dropout).train(layer.training)
                layer.adapter = adapter
            adapter.attach(rows.start, self.down, up, self.scale)

    def read_up(self) -> Tensor:
        """B as the checkpoint's module has it: [outputs, rank]."""
        whole = torch.zeros(self.target.outputs, len(self.down), dtype=torch.float32, device="cpu")
        for theirs, piece, ours in self._overlaps():
            whole[theirs] = self.ups[piece].detach()[:, ours].T
        return whole

    def write_up(self, whole: Tensor) -> None:
        for theirs, piece, ours in self._overlaps():
            self.ups[piece].detach()[:, ours] = whole[theirs].T

    def read_magnitude(self) -> Tensor:
        """The magnitudes as the checkpoint's module has them: [outputs]."""
        whole = torch.zeros(self.target.outputs, dtype=torch.float32, device="cpu")
        for theirs, piece, ours in self._overlaps():
            whole[theirs] = self.magnitudes[piece].detach()[ours]
        return whole

    def write_magnitude(self, whole: Tensor) -> None:
        self.magnitudes = {piece: nn.Parameter(up.new_zeros(piece.size)) for piece, up in self.ups.items()}
        for theirs, piece, ours in self._overlaps():
            self.magnitudes[piece].detach()[ours] = whole[theirs]

    def _overlaps(self) -> Iterator[tuple[slice, RowRun, slice]]:
        """Yields some outputs of the checkpoint's module, the piece that holds them, and where they are in it."""
        offset = 0
        for run in self.target.runs:
            for piece in self.ups:
                begin = max(run.start, piece.start)
                end = min(run.stop, piece.stop)
                if piece.target == run.target and begin < end:
                    theirs = slice(offset + begin - run.start, offset + end - run.start)
                    yield theirs, piece, slice(begin - piece.start, end - piece.start)
            offset += run.size


def adaptable_modules(model: GPT, entries: Mapping[str, TableEntry]) -> dict[str, Target]:
    """The linear modules and embeddings in a weight table, by their names in the checkpoint."""
    modules = dict(model.named_modules())
    targets = {}
    for name, entry in entries.items():
        runs = [run._replace(target=run.target.removesuffix(".weight")) for run in entry.runs]
        layer = modules.get(runs[0].target)
        if isinstance(layer, Linear):
            targets[name.removesuffix(".weight")] = Target(runs, layer.in_features, entry.transposed)
        elif isinstance(layer, Embedding):
            features = [RowRun(runs[0].target, 0, layer.embedding_dim)]
            targets[name.removesuffix(".weight")] = Target(features, layer.num_embeddings, False, is_embedding=True)
    return targets


def linear_targets(model: GPT, family: Family | None) -> dict[str, Target]:
    """The modules that a new LoRA may adapt. A model of no family takes Llama's and flash-linear-attention's names."""
    with torch.device("meta"):
        untied = GPT(replace(model.config, tie_embeddings=False))
    entries = weight_table(untied, untied.config, family.layout if family else layouts.generic, {})
    return {name: target for name, target in adaptable_modules(untied, entries).items() if not target.is_embedding}


def new_pairs(
    model: GPT,
    targets: Mapping[str, Target],
    names: Sequence[str],
    roles: Collection[str],
    rank: int,
    alpha: float,
    seed: int,
) -> dict[str, Pair]:
    """Starts a LoRA for the modules that end in `names` or, with none, for the rows that have one of the `roles`."""
    for pattern in names:
        if not any(matches(name, pattern) for name in targets):
            known = sorted({short_name(name) for name in targets})
            raise LitCacheError(
                f"lora_targets has {pattern!r}, which matches no linear layer. "
                f"This model has: {', '.join(known)}.{suggestion(pattern, known)}"
            )
    generator = torch.Generator().manual_seed(seed)
    pairs = {}
    for name, target in targets.items():
        ranges: list[RowRun] = []
        if any(matches(name, pattern) for pattern in names):
            ranges += target.runs
        elif not names:
            for run in target.runs:
                ranges += [rows for role, rows in _by_role(model, run) if role in roles]
        if ranges:
            # Uniform within 1 / sqrt(inputs), as PEFT starts A.
            down = (2 * torch.rand(rank, target.inputs, generator=generator) - 1) / math.sqrt(target.inputs)
            pairs[name] = Pair.new(model, target, ranges, down, alpha / rank)
    if not pairs:
        raise LitCacheError("LoRA has no layer to train. Turn on one of the lora_ options, such as lora_query.")
    return pairs


def short_name(name: str) -> str:
    """The last part of a module's name, such as q_proj; or the last two, as in f_proj.0."""
    *_, parent, last = ["", *name.split(".")]
    return f"{parent}.{last}" if last.isdigit() else last


def _joined(ranges: Sequence[RowRun]) -> list[RowRun]:
    """Sorts runs, and joins those that touch."""
    result: list[RowRun] = []
    for rows in sorted(ranges):
        if result and result[-1].target == rows.target and result[-1].stop == rows.start:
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
    """Folds each layer's LoRA or DoRA into its weight, and takes it off. A new parameter unties a tied head."""
    for layer in list(model.modules()):
        if isinstance(layer, Linear | Embedding) and hasattr(layer.adapter, "merged"):
            adapter: Any = layer.adapter
            layer.weight = nn.Parameter(adapter.merged(layer.weight).to(layer.weight.dtype))
            layer.adapter = None
