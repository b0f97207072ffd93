"""The stateless operators in PyTorch. They serve training and every device, and define what the kernels compute."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.collectives import PeerGroup
from litcache.ops.attention import AttentionOptions, attention, causal_attention, share_beside_sinks, soft_cap
from litcache.ops.codec import Codec
from litcache.ops.delta_rule import Gates, RawGates, delta_rule
from litcache.ops.experts import ClampedSwiGLU, Experts, Projection, Routing, route
from litcache.ops.low_rank import AdapterBank, AdapterChoices
from litcache.ops.noise import gumbel_noise
from litcache.ops.packed import Packed, Weight
from litcache.ops.recurrence import Rule
from litcache.ops.state_space import StateSpaceGates
from litcache.ops.widening import widening_linear

SlotKind = Rule | Literal["attention", "sharded_attention"]

_GATHERED_EXPERTS = 160  # the most choices in a step whose weights are copied: 16 tokens with 10 each

# In the order of `Activate::Function` in csrc/rowwise.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


class Normalisation(NamedTuple):
    """A norm as one value: the arguments of `Operators.norm` after its input."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool = False
    offset: float = 0.0


class Operators:
    """The operators that models are written in, computed by PyTorch. Subclasses send them to faster kernels.

    Activations are [..., features], with the heads of a token side by side.

    Attributes:
        fuses: Whether modules should use the fused operators, which pass over submodules: see model/fusing.py.
    """

    fuses = False

    def __init__(self, constants: dict[object, Any] | None = None) -> None:
        self.constants = constants  # see `ops.constant`
        self.adapter_choices: AdapterChoices | None = None

    def with_adapters(self, choices: AdapterChoices | None) -> "Operators":
        """The same operators, for a step whose rows have chosen these adapters. None is a step that names none."""
        if choices is None:
            return self
        operators = copy.copy(self)
        operators.adapter_choices = choices
        return operators

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Runs Python that cannot be recorded; its result has the given shape."""
        return function(*inputs)

    def recording(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """For `function(operators, *tensors)`, which only starts kernels, one that takes just the tensors.

        On the CPU kernels, it records the first call with each set of shapes, and replays that for later ones.
        """
        return lambda *tensors: function(self, *tensors)

    def repeat(self, key: Hashable, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        """Calls a function that only starts kernels. The key must decide all but the values of the inputs.

        A GPU then replays the first call's kernels in the place of later ones.
        """
        function(*inputs)

    def lookup(self, table: Weight, indices: Tensor) -> Tensor:
        """Rows of a table. On a CPU they become float32, which sets the type of all later activations."""
        rows = table.lookup(indices) if isinstance(table, Packed) else F.embedding(indices, table)
        return rows.to(torch.float32 if rows.is_cpu else table.dtype)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """x times the transposed weight, plus the bias. A weight of another type is widened a block at a time."""
        autocasts = x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
        if isinstance(weight, Tensor) and (weight.dtype == x.dtype or autocasts):
            return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
        y = widening_linear(x, weight)
        return y if bias is None else y + bias.to(y.dtype)

    def screened_linear(self, x: Tensor, weight: Weight, key: object) -> Tensor:
        """As `linear`, but any output below its row's largest may be -inf. `key` is the weight's, as for a constant."""
        return self.linear(x, weight)

    def linear_per_head(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each head of [..., heads, inputs] through its own layer: [heads, outputs, inputs], and [heads, outputs]."""
        y = torch.einsum("...hi,hoi->...ho", x, weights.to(x.dtype))
        return y if bias is None else y + bias.to(y.dtype)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def add_products(self, y: Tensor, products: Sequence[tuple[int, Tensor, Tensor]]) -> Tensor:
        """For each (start, x, weight), adds x @ weight to the features of y from `start` on. It may overwrite y."""
        pieces = []
        end = 0
        for start, x, weight in sorted(products, key=lambda product: product[0]):
            piece = x @ weight
            if start > end:
                piece = F.pad(piece, (start - end, 0))
            pieces.append(piece)
            end = start + weight.size(1)
        update = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
        if end != y.size(-1):
            update = F.pad(update, (0, y.size(-1) - end))
        return y + update.to(y.dtype)

    def adapt_rows(self, y: Tensor, x: Tensor, bank: AdapterBank, choices: Tensor) -> Tensor:
        """Applies to each row of a layer's output y the adapter that it has chosen. It may overwrite y.

        x is the layer's input, which for an embedding is its indices.
        """
        down, up, owners, affine = bank.joined
        narrow = F.linear(x.float(), down) if x.is_floating_point() else F.embedding(x, down.T)
        choices = choices.view(y.shape[:-1])
        adapted = y + torch.where(owners == choices.unsqueeze(-1), narrow, 0) @ up
        if affine is not None:
            gains, shifts = affine
            adapted = adapted * gains[choices] + shifts[choices]
        return adapted.to(y.dtype)

    def affine(self, x: Tensor, gains: Tensor, shifts: Tensor | None = None) -> Tensor:
        """gains * (x + shifts), with one gain and one shift for each feature."""
        shifted = x if shifts is None else x + shifts
        return (gains * shifted).to(x.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        """Attention with no cache. q, k and v are [batch, heads, tokens, size]."""
        return attention(q, k, v, scale, mask, causal)

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Attention for the last tokens among the keys. The keys go back no further than the first query's window."""
        return causal_attention(q, k, v, options)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, state: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the new state. `dtype` is the type that q, k and v had before their convolution."""
        return delta_rule(q, k, v, *gates.per_token, state)

    def has_kernels_for(self, kind: SlotKind) -> bool:
        """Whether the `cached_` operators serve this kind of cache slot. PyTorch has none.

        They find each sequence's state in a cache `slot` through a `table` (see table.py), and update it in place.
        Their inputs and outputs are [tokens, heads, size].
        """
        return False

    def cached_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        slot: int,
        options: AttentionOptions,
        codecs: Sequence[Codec],
    ) -> Tensor:
        """Appends k and v to each sequence's tail, then attends to its segments and its tail."""
        raise NotImplementedError

    def stored_attention(
        self, q: Tensor, kv_heads: int, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec]
    ) -> Tensor:
        """The second half of `cached_attention`: the step's keys and values are in the tails already."""
        raise NotImplementedError

    def store_entries(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        slot: int,
        codecs: Sequence[Codec],
        peers: PeerGroup | None,
    ) -> None:
        """The first half of `cached_attention`. Of `peers`, each keeps its own positions, as in caches/sharded.py."""
        raise NotImplementedError

    def share_of_attention(
        self, q: Tensor, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec], peers: PeerGroup
    ) -> Tensor:
        """Attends to this peer's entries of one KV head. Each float32 output is followed by its log-sum-exp."""
        raise NotImplementedError

    def merge_shares(self, shares: Tensor, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Attention's output, from what `share_of_attention` gave each peer: [peers, tokens, heads, size + 1]."""
        outputs = shares[..., :-1]
        log_sums = shares[..., -1:]
        merged = (log_sums.softmax(0) * outputs).sum(0)
        if sinks is not None:
            merged = merged * share_beside_sinks(log_sums.logsumexp(0), sinks[:, None])
        return merged.to(dtype)

    def cached_convolution(
        self,
        parts: Sequence[Tensor],
        weight: Tensor,
        table: Tensor,
        slot: int,
        bias: Tensor | None = None,
        activated: bool = True,
    ) -> list[Tensor]:
        """The causal convolution of convolution.py, which carries on from each sequence's latest inputs."""
        raise NotImplementedError

    def cached_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, slot: int) -> Tensor:
        """The delta rule of delta_rule.py, which carries on from each sequence's state."""
        raise NotImplementedError

    def cached_raw_delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: RawGates, table: Tensor, slot: int
    ) -> Tensor:
        """The same, fused with the gates' activations."""
        return self.cached_delta_rule(q, k, v, self.activate_gates(gates), table, slot)

    def cached_state_space(
        self, q: Tensor, k: Tensor, v: Tensor, gates: StateSpaceGates, table: Tensor, slot: int
    ) -> Tensor:
        """Mamba-2's recurrence of state_space.py, which carries on from each sequence's state."""
        raise NotImplementedError

    def activate(self, x: Tensor, function: str, times: Tensor | None = None, factor: float = 1.0) -> Tensor:
        """factor * function(x) * times, where x may have a single feature."""
        y = ACTIVATIONS[function](x)
        if factor != 1:
            y = y * factor
        return y if times is None else y * times

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)."""
        return soft_cap(x, cap)

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool = False, offset: float = 0.0
    ) -> Tensor:
        """RMSNorm, or LayerNorm if `centered`, over each group of len(weight) features, times offset + weight."""
        y: Tensor = x.float().unflatten(-1, (-1, len(weight)))
        if centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
        y = y * (weight.float() + offset)
        if bias is not None:
            y = y + bias
        return y.flatten(-2).to(x.dtype)

    def add_and_norm(self, a: Tensor, b: Tensor, norm: Normalisation) -> tuple[Tensor, Tensor]:
        """Fused: the sum, and its norm."""
        summed = self.add(a, b)
        return summed, self.norm(summed, *norm)

    def gated_norm(self, x: Tensor, norm: Normalisation, gate: Tensor, function: str) -> Tensor:
        """Fused: function(gate) * norm(x), in the type of the gate."""
        return self.activate(gate.float(), function, times=self.norm(x, *norm)).to(gate.dtype)

    def norm_and_rope(
        self,
        q: Tensor,
        k: Tensor,
        norms: tuple[Normalisation, Normalisation] | None,
        rotation: Tensor,
        head_size: int,
    ) -> tuple[Tensor, Tensor]:
        """Fused: `rope` of queries and keys, after their `norms`, which are RMSNorms over each head."""
        if norms is not None:
            q = self.norm(q, *norms[0])
            k = self.norm(k, *norms[1])
        return self.rope(q, rotation, head_size), self.rope(k, rotation, head_size)

    def rotation(self, positions: Tensor, long: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        """RoPE's angles at each position, as [positions, cosines | sines].

        `frequencies` has two rows, for LongRoPE's short and long texts, and `long` picks one for each position.
        """
        angles = positions.unsqueeze(-1) * frequencies[long]
        rotation = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return rotation if amplitude == 1 else rotation * amplitude

    def rope(self, x: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        """Rotates the start of each head in half-split pairs. `rotation` is [tokens, cosines | sines]."""
        cos, sin = rotation.unsqueeze(-2).chunk(2, dim=-1)
        half = cos.size(-1)
        heads = x.unflatten(-1, (-1, head_size))
        a, b, unrotated = heads.split([half, half, head_size - 2 * half], dim=-1)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1)
        return rotated.flatten(-2).to(x.dtype)

    def scale_by_position(self, x: Tensor, positions: Tensor, rate: float, interval: int) -> Tensor:
        """Multiplies each token by 1 + rate * log(1 + the number of whole intervals before its position)."""
        factors = 1 + rate * (positions // interval).float().log1p()
        return (x * factors.unsqueeze(-1)).to(x.dtype)

    def join_rotary(self, rotary: Tensor, rest: Tensor, interleaved: bool) -> Tensor:
        """[rotary | rest]. If `interleaved`, adjacent pairs become the half-split ones that `rope` turns."""
        parts = [rotary[..., 0::2], rotary[..., 1::2]] if interleaved else [rotary]
        return torch.cat([*parts, rest], dim=-1)

    def add_gumbel_noise(self, scores: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        """For sampling: float32 [rows, candidates] scores plus the noise of their ids, at [rows, 1] offsets."""
        return gumbel_noise(offsets, ids).add_(scores)

    def hadamard(self, x: Tensor) -> Tensor:
        """Spreads the outliers of [tokens, heads, size] over each head, and is its own inverse.

        It transforms blocks of the largest power of two that divides the size.
        """
        block = x.size(-1) & -x.size(-1)
        y: Tensor = x.float() * block**-0.5
        step = 1
        while step < block:
            a, b = y.unflatten(-1, (-1, 2, step)).unbind(-2)
            y = torch.stack([a + b, a - b], dim=-2).flatten(-3)
            step *= 2
        return y.to(x.dtype)

    def transform_heads(self, x: Tensor, matrices: Tensor, centres: Tensor | None = None) -> Tensor:
        """(x - centre) @ matrix for each head of [tokens, heads, size]. With fewer of those, adjacent heads share."""
        grouped = x.float().unflatten(1, (len(matrices), -1))
        if centres is not None:
            grouped = grouped - centres[:, None]
        return torch.einsum("thgi,hio->thgo", grouped, matrices).flatten(1, 2).to(x.dtype)

    def log_decay(self, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        """The delta rule's forget gate, in float32, with one rate for each head."""
        step: Tensor = F.softplus(x.float() + bias).unflatten(-1, (len(log_rate), -1))
        return (-log_rate.exp().unsqueeze(-1) * step).flatten(-2)

    def activate_gates(self, raw: RawGates) -> Gates:
        """The delta rule's gates, from their projections."""
        log_decay = self.log_decay(raw.decay.flatten(-2), raw.A_log, raw.dt_bias).view(raw.decay.shape)
        erase = self.activate(raw.erase.flatten(-2).float(), "sigmoid", factor=raw.erase_limit).view(raw.erase.shape)
        write = erase
        if raw.write is not None:
            write = self.activate(raw.write.flatten(-2).float(), "sigmoid").view(raw.write.shape)
        return Gates(log_decay, erase, write, raw.conv_weight)

    def clamped_swiglu(self, gate: Tensor, up: Tensor, clamp: ClampedSwiGLU) -> Tensor:
        """(up + 1) * gate * sigmoid(alpha * gate), with the gate cut off above the limit, and up on both sides."""
        gate = gate.clamp(max=clamp.limit)
        return (up.clamp(-clamp.limit, clamp.limit) + 1) * gate * torch.sigmoid(clamp.alpha * gate)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """Each token through the MLPs that its scores choose, and their results mixed."""
        tokens = x.flatten(0, -2)
        count = scores.size(-1)
        shares, chosen = route(scores.flatten(0, -2), routing)
        shares = shares.to(x.dtype)
        if not x.is_cpu and chosen.numel() <= _GATHERED_EXPERTS and not isinstance(experts.up.weight, Packed):
            return self._gathered_experts(tokens, shares, chosen, count, experts).view_as(x)

        gates = [None] * count if experts.gate is None else _unstack(experts.gate, count)
        ups = _unstack(experts.up, count)
        downs = _unstack(experts.down, count)
        y = torch.zeros_like(tokens)
        for index in chosen.unique().tolist():
            rows, rank = torch.where(chosen == index)
            expert = Experts(gates[index], ups[index], downs[index], experts.activation)
            result = self.through_experts(tokens[rows], expert, lambda x, layer: self.linear(x, *layer))
            y = y.index_add(0, rows, result * shares[rows, rank, None])
        return y.view_as(x)

    def through_experts(self, x: Tensor, experts: Experts, project: Callable[[Tensor, Projection], Tensor]) -> Tensor:
        """The experts' MLP. `project` applies to each row the right expert's share of a projection."""
        up = project(x, experts.up)
        if experts.gate is None:
            assert isinstance(experts.activation, str)
            hidden = self.activate(up, experts.activation)
        elif isinstance(experts.activation, ClampedSwiGLU):
            hidden = self.clamped_swiglu(project(x, experts.gate), up, experts.activation)
        else:
            hidden = self.activate(project(x, experts.gate), experts.activation, times=up)
        return project(hidden, experts.down)

    def _gathered_experts(self, x: Tensor, shares: Tensor, chosen: Tensor, count: int, experts: Experts) -> Tensor:
        """Serves few tokens on an accelerator, by copying the weights of each token's experts.

        That costs less than waiting for the device to tell Python which experts were chosen.
        """

        def project(inputs: Tensor, layer: Projection) -> Tensor:
            assert isinstance(layer.weight, Tensor)
            matrices: Tensor = layer.weight.unflatten(0, (count, -1))[chosen].to(x.dtype)
            outputs = (matrices @ inputs.unsqueeze(-1)).squeeze(-1)
            return outputs if layer.bias is None else outputs + layer.bias.view(count, -1)[chosen].to(x.dtype)

        results = self.through_experts(x[:, None], experts, project)
        return (results * shares.unsqueeze(-1)).sum(1)


def _unstack(stack: Projection, count: int) -> Sequence[Projection]:
    """Splits a stack of `count` layers into views of each."""
    weights: Sequence[Weight]
    if isinstance(stack.weight, Packed):
        weights = [stack.weight.matrix(index) for index in range(count)]
    else:
        weights = stack.weight.unflatten(0, (count, -1)).unbind()
    biases = [None] * count if stack.bias is None else stack.bias.view(count, -1).unbind()
    return [Projection(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
