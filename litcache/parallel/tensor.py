"""Each rank holds some of every block's heads and hidden units, and the results are summed twice in each block."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.lora import LowRank
from litcache.adapters.prefix import Prefix, Rescale
from litcache.caches.share import Share
from litcache.checkpoint.filling import WeightSpec
from litcache.gpt import GPT, Block
from litcache.model.config import DELTA_TYPES, Config
from litcache.model.layers import GatedMLP, Linear, MixtureOfExperts, Norm, PlainMLP
from litcache.model.mixers import CausalSelfAttention, GatedDeltaNet, Mixer
from litcache.model.recordable import recordable
from litcache.ops.packed import GROUP
from litcache.parallel.world import Neighbours, World


def divides(config: Config, count: int) -> bool:
    """Whether so many ranks can share the model. Several may have one key head between them."""
    pairs = {
        (config.delta_value_heads, config.delta_key_heads)
        if kind in DELTA_TYPES
        else (config.n_head, config.n_query_groups)
        for kind in config.layer_types
    }
    hidden = filter(None, (config.intermediate_size, config.moe_intermediate_size, config.shared_expert_size))
    return count <= min(hidden) and all(
        many % count == 0 and (few % count == 0 or count % few == 0) for many, few in pairs
    )


@recordable
class SumOverRanks(nn.Module):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().call(self._world.summed, [x], x.shape)


@recordable
class NormOverRanks(nn.Module):
    """A norm over all heads, of which each rank has as many."""

    def __init__(self, norm: Norm, world: World) -> None:
        super().__init__()
        self.weight, self.bias, self._world = norm.weight, norm.bias, world
        self._eps, self._centered, self._offset = norm.eps, norm.layer_norm, norm.offset

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().call(self._normalise, [x], x.shape)

    def _normalise(self, x: Tensor) -> Tensor:
        def mean(y: Tensor) -> Tensor:
            return self._world.summed(y.mean(-1, keepdim=True)) / self._world.count

        y = x.float() - mean(x.float()) if self._centered else x.float()
        y = y * torch.rsqrt(mean(y.square()) + self._eps) * (self.weight.float() + self._offset)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def _scaled(heads: range, size: int, offset: int = 0) -> range:
    return range(offset + heads.start * size, offset + heads.stop * size)


class Cutter:
    """Works out the `forms` of this rank's weights. Once they are filled, `finish` makes the modules fit them."""

    def __init__(self, model: GPT, world: World) -> None:
        self._world, self._neighbours = world, cache(Neighbours)
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self.forms: dict[str, WeightSpec] = {}
        self._changes: list[Callable[[], object]] = []
        for block in model.transformer.h:
            assert isinstance(block, Block)
            self._mixer(block.attn)
            self._mlp(block.mlp)
            self._set(block, sum_over_ranks=SumOverRanks(world))

    @torch.no_grad()
    def finish(self) -> None:
        for change in self._changes:
            change()

    def _set(self, module: nn.Module, **attributes: object) -> None:
        self._changes += [partial(setattr, module, name, value) for name, value in attributes.items()]

    def _keep(self, weight: Tensor | None, rows: Sequence[range] | None, columns: range | None = None) -> None:
        if weight is not None:
            self.forms[self._names[id(weight)]] = WeightSpec(rows, columns)

    def _heads(self, total: int) -> range:
        first = self._world.index * total // self._world.count
        return range(first, first + max(1, total // self._world.count))

    def _units(self, total: int) -> range:
        """In whole groups where it can, so that quantising a share gives the same codes as quantising all."""
        index, count = self._world.index, self._world.count
        step = GROUP if total % GROUP == 0 and total // GROUP >= count else 1
        return _scaled(range(index * (total // step) // count, (index + 1) * (total // step) // count), step)

    def _outputs(self, module: nn.Module | None, *rows: range) -> None:
        linear = module[-1] if isinstance(module, nn.Sequential) else module
        if not isinstance(linear, Linear):
            return
        rescale = linear.adapter.parameters() if isinstance(linear.adapter, Rescale) else ()
        for weight in (linear.weight, linear.bias, *rescale):
            self._keep(weight, rows)
        self._set(linear, out_features=sum(map(len, rows)))
        if isinstance(linear.adapter, LowRank):
            self._set(linear, adapter=linear.adapter.for_outputs([row for some in rows for row in some]))

    def _inputs(self, linear: Linear, columns: range) -> None:
        def count_biases_once() -> None:
            for bias in (linear.bias, getattr(linear.adapter, "adapter_bias", None)):
                if bias is not None and self._world.index:
                    bias.zero_()

        self._keep(linear.weight, None, columns)
        self._set(linear, in_features=len(columns))
        self._changes.append(count_biases_once)
        if isinstance(linear.adapter, LowRank):
            self._set(linear, adapter=linear.adapter.for_inputs(columns))

    def _mixer(self, mixer: Mixer) -> None:
        layer = mixer.layer
        heads = [self._heads(total) for total in (layer.query_heads, layer.key_heads, layer.value_heads)]
        sizes = layer.key_size, layer.key_size, layer.value_size
        own = [_scaled(*pair) for pair in zip(heads, sizes, strict=True)]
        rows = [_scaled(part, 1, sum(mixer.widths[:index])) for index, part in enumerate(own)]
        sharing = self._world.count // layer.key_heads if layer.kind == "attention" else 1
        share = Share(heads[0], heads[1], heads[2], rows, self._neighbours(sharing) if sharing > 1 else None)
        counts = dict(zip(("query_heads", "key_heads", "value_heads"), map(len, heads), strict=True))
        self._set(mixer, layer=replace(layer, **counts, _share=share), widths=list(map(len, own)))  # type: ignore[arg-type]
        self._outputs(mixer.qkv, *rows)
        if isinstance(mixer, CausalSelfAttention):
            self._attention(mixer, heads[0], own)
        elif isinstance(mixer, GatedDeltaNet):
            self._delta(mixer, heads, own, rows)

    def _attention(self, attn: CausalSelfAttention, queries: range, own: Sequence[range]) -> None:
        self._outputs(attn.gate, own[0])
        self._inputs(attn.proj, own[0])
        for name, channels in zip(("norm_q", "norm_k"), own, strict=False):
            if isinstance(norm := getattr(attn, name), Norm) and len(norm.weight) > attn.layer.key_size:
                for weight in norm.parameters():
                    self._keep(weight, [channels])
                self._changes.append(partial(self._spread_norm, attn, name))
        if isinstance(attn.adapter, Prefix):
            gates = attn.adapter.gating_factor.detach()[:, :, queries.start : queries.stop]
            self._set(attn.adapter, gating_factor=nn.Parameter(gates.clone()))

    def _spread_norm(self, owner: nn.Module, name: str) -> None:
        setattr(owner, name, NormOverRanks(getattr(owner, name), self._world))

    def _delta(self, delta: GatedDeltaNet, heads: Sequence[range], own: Sequence[range], rows: Sequence[range]) -> None:
        gate_heads = heads[2] if delta.write is None else heads[1]
        decays = _scaled(gate_heads, len(delta.dt_bias) // delta.gate_heads)
        self._set(delta, gate_heads=len(gate_heads))
        self._keep(delta.conv_weight, rows)
        self._keep(delta.A_log, [gate_heads])
        self._keep(delta.dt_bias, [decays])
        self._outputs(delta.decay, decays)
        self._outputs(delta.erase, heads[2] if delta.write is None else own[1])
        self._outputs(delta.write, own[2])
        self._outputs(delta.gate, own[2])
        self._inputs(delta.proj, own[2])

    def _mlp(self, mlp: nn.Module | None) -> None:
        if isinstance(mlp, GatedMLP | PlainMLP):
            units = self._units(mlp.proj.in_features)
            for linear in (mlp.fc_1, mlp.fc_2) if isinstance(mlp, GatedMLP) else (mlp.fc,):
                self._outputs(linear, units)
            self._inputs(mlp.proj, units)
        elif isinstance(mlp, MixtureOfExperts):
            units = self._units(mlp.hidden)
            rows = [_scaled(units, 1, start) for start in range(0, len(mlp.experts_fc_1), mlp.hidden)]
            self._keep(mlp.experts_fc_1, rows)
            self._keep(mlp.experts_fc_2, rows)
            self._keep(mlp.experts_proj, None, units)
            self._set(mlp, hidden=len(units))
            self._mlp(mlp.shared_expert)
