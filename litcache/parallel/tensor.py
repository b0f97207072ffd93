"""Tensor parallelism: each rank holds some of every block's heads and units, and each mixer and MLP sums its result."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.prefix import Prefix
from litcache.checkpoint.filling import WeightSpec
from litcache.checkpoint.weights import HEAD, StoredWeights
from litcache.collectives import Ranks
from litcache.errors import LitCacheError
from litcache.model.adapting import Adaptable
from litcache.model.block import Block
from litcache.model.layers import Linear, Norm
from litcache.model.network import Network
from litcache.model.recordable import is_foreign, needs_python, recordable
from litcache.model.sharding import IndivisibleError, Rank, Shardable, Shards
from litcache.parallel.head import ShardedHead, own_rows

_MOST_RANKS_SUGGESTED = 128


@recordable
class SumOverRanks(nn.Module):
    """Adds up the ranks' parts of a result."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().call(self._ranks.summed, [x], x.shape)


@recordable
class NormOverRanks(nn.Module):
    """A norm over all heads, when they are shared out evenly over the ranks."""

    def __init__(self, norm: Norm, ranks: Ranks) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self._eps = norm.eps
        self._centered = norm.layer_norm
        self._offset = norm.offset
        self._ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().call(self._normalise, [x], x.shape)

    def _normalise(self, x: Tensor) -> Tensor:
        y = x.float()
        if self._centered:
            y = y - self._mean(y)
        y = y * torch.rsqrt(self._mean(y.square()) + self._eps) * (self.weight.float() + self._offset)
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _mean(self, x: Tensor) -> Tensor:
        return self._ranks.summed(x.mean(-1, keepdim=True)) / self._ranks.count


def check_rank_count(model: Network, count: int) -> None:
    """Refuses a number of ranks that the model cannot be shared out over, and names what they will each keep whole."""
    modules, whole = _sort_modules(model)

    def divides(total: int) -> bool:
        try:
            for module in modules:
                module.shards(Rank(0, total))
        except IndivisibleError:
            return False
        return True

    if not divides(count):
        sizes = ", ".join(str(size) for size in range(1, _MOST_RANKS_SUGGESTED + 1) if divides(size))
        raise LitCacheError(
            f"This model's heads cannot be shared out over {count} devices. "
            f"With tensor_parallel use {sizes}, or use sequential."
        )
    if whole:
        warnings.warn(
            f"Every device keeps all of {len(whole)} module(s), such as {whole[0]}: tensor_parallel cannot share out "
            "a module of your own, nor one with a hook inside.",
            stacklevel=5,
        )


def _sort_modules(model: Network) -> tuple[list[Shardable], list[str]]:
    """The mixers and MLPs that can be sharded, and the names of the others. A user's code may rely on whole weights."""
    modules = []
    whole = []
    for index, block in enumerate(model.transformer.h):
        if not isinstance(block, Block) or is_foreign(block):
            whole.append(f"transformer.h.{index}")
            continue
        for name in ("attn", "mlp", "experts"):
            module = getattr(block, name)
            if module is None:
                continue
            has_users_code = is_foreign(module) or any(map(needs_python, module.children()))
            if isinstance(module, Shardable) and not has_users_code:
                modules.append(module)
            else:
                whole.append(f"transformer.h.{index}.{name}")
    return modules, whole


class ShardPlanner:
    """Turns what the modules declare into `specs` for this rank's weights.

    Once the weights have been filled by those, `finish` makes the modules fit them.
    """

    def __init__(self, model: Network, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self.specs: dict[str, WeightSpec] = {}
        self._changes: list[Callable[[], object]] = []
        modules, _ = _sort_modules(model)
        for module in modules:
            self._plan(module, module.shards(Rank(ranks.index, ranks.count)))

    def shard_head(self, model: Network, stored: StoredWeights | None) -> None:
        """Also cuts the head by rows. One that is tied to the embedding, which stays whole, gets a copy of its rows."""
        head = model.lm_head
        rows = own_rows(head, self._ranks)
        if rows is None:
            return
        self._set(head, __class__=ShardedHead, ranks=self._ranks, vocab_size=head.out_features)  # so hooks stay
        name = self._names[id(head.weight)]
        if name != HEAD:
            head.weight = nn.Parameter(head.weight.detach())
            if stored is not None:
                stored.alias(HEAD, name)
        self.specs[HEAD] = WeightSpec([rows])
        if head.bias is not None:
            self.specs[self._names[id(head.bias)]] = WeightSpec([rows])
        self._set(head, out_features=len(rows))
        self._cut_adapters(head, lambda adapter: adapter.for_outputs(list(rows)))

    @torch.no_grad()
    def finish(self) -> None:
        for change in self._changes:
            change()

    def _plan(self, module: Shardable, shards: Shards) -> None:
        for name, rows in shards.outputs.items():
            self._keep_outputs(module, name, rows)
        for name, columns in shards.inputs.items():
            self._keep_inputs(attrgetter(name)(module), columns)
        self._set(module, sum_over_ranks=SumOverRanks(self._ranks), **shards.attributes)
        if shards.caches:
            self._set(module, caches=list(shards.caches))
        adapter = getattr(module, "adapter", None)
        if isinstance(adapter, Prefix):
            assert shards.caches[0].shard is not None
            self._set(module, adapter=adapter.for_heads(shards.caches[0].shard.query_heads))

    def _keep_outputs(self, owner: nn.Module, name: str, rows: Sequence[range]) -> None:
        """Plans to keep these rows of a parameter or a `Linear`, or these features of a norm."""
        part = attrgetter(name)(owner)
        weights = [part] if isinstance(part, nn.Parameter) else part.parameters(recurse=False)
        for weight in weights:
            self.specs[self._names[id(weight)]] = WeightSpec(rows)
        if isinstance(part, Norm):
            self._changes.append(lambda: owner.set_submodule(name, NormOverRanks(part, self._ranks)))
        elif isinstance(part, Linear):
            self._set(part, out_features=sum(map(len, rows)))
            kept = [row for some in rows for row in some]
            self._cut_adapters(part, lambda adapter: adapter.for_outputs(kept))

    def _keep_inputs(self, part: Linear | nn.Parameter, columns: range) -> None:
        """Plans to keep these columns, so that the part's output is this rank's term of a sum."""
        weight = part if isinstance(part, nn.Parameter) else part.weight
        self.specs[self._names[id(weight)]] = WeightSpec(columns=columns)
        if not isinstance(part, Linear):
            return
        is_first = self._ranks.index == 0
        self._set(part, in_features=len(columns))
        if part.bias is not None and not is_first:  # so that the sum has it once
            self._changes.append(lambda: part.bias.zero_())
        self._cut_adapters(part, lambda adapter: adapter.for_inputs(columns, is_first))

    def _cut_adapters(self, layer: Adaptable, cut: Callable[[Any], Any]) -> None:
        """Plans to cut all of a layer's adapters. `cut` gives this rank's share of one, or None if it has none."""
        if layer.adapter is not None:
            self._set(layer, adapter=cut(layer.adapter))
        shares = {name: cut(adapter) for name, adapter in layer.named_adapters.items()}
        self._set(layer, named_adapters={name: share for name, share in shares.items() if share is not None})

    def _set(self, module: nn.Module, **attributes: object) -> None:
        """Plans to set the attributes, in `finish`."""
        self._changes += [partial(setattr, module, name, value) for name, value in attributes.items()]
