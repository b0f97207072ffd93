"""LoRA, with one A and one B for each module of the checkpoint, whichever rows of our layers that module fills."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litcache.adapters.low_rank import EmbeddingLowRank, LowRank
from litcache.adapters.peft_settings import matches
from litcache.checkpoint import layouts
from litcache.checkpoint.family import Family
from litcache.checkpoint.table import RowRun, TableEntry
from litcache.checkpoint.weights import weight_table
from litcache.errors import LitCacheError, suggestion
from litcache.gpt import GPT
from litcache.model.layers import Embedding, Linear
from litcache.model.mixers import Mixer

ROLES = ("query", "key", "value", "projection", "mlp", "head")


class Target(NamedTuple):
    """A module of the checkpoint that a LoRA can adapt. An embedding counts as a linear one with one-hot inputs."""

    runs: Sequence[RowRun]  # the outputs of our modules that it fills, in the order of its own
    inputs: int
    transposed: bool = False
    is_embedding: bool = False

    @property
    def keys(self) -> tuple[str, str]:
        """PEFT's names for its A and its B."""
        return ("lora_embedding_A", "lora_embedding_B") if self.is_embedding else ("lora_A.weight", "lora_B.weight")

    @property
    def outputs(self) -> int:
        return sum(run.size for run in self.runs)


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
        """Makes one that adapts these `ranges` of our outputs, with B at zero. The model is not changed."""
        device = model.weights_device
        ups = {rows: nn.Parameter(torch.zeros(len(down), rows.size, device=device)) for rows in _joined(ranges)}
        return cls(target, scale, nn.Parameter(down.to(device, torch.float32, copy=True)), ups)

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


def low_ranks_by_layer(pairs: Mapping[str, Pair], dropout: float) -> dict[str, LowRank]:
    """Regroups the pairs into one module for each of our layers that they adapt, by that layer's name."""
    low_ranks: dict[str, LowRank] = {}
    for pair in pairs.values():
        kind = EmbeddingLowRank if pair.target.is_embedding else LowRank
        for rows, up in pair.ups.items():
            low_rank = low_ranks.setdefault(rows.target, kind(dropout))
            low_rank.attach(rows.start, pair.down, up, pair.scale)
    return low_ranks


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
            targets[name.removesuffix(".weight")] = Target(features, layer.num_embeddings, is_embedding=True)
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
    """The parts of a run of rows, each with its role. A mixer declares the roles of its own rows."""
    block, is_in_mixer, name = run.target.partition(".attn.")
    mixer = model.get_submodule(f"{block}.attn") if is_in_mixer else None
    if isinstance(mixer, Mixer):
        for role, rows in mixer.lora_roles().get(name, ()):
            begin = max(run.start, rows.start)
            end = min(run.stop, rows.stop)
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
