"""The operators as calls to the CPU kernels. Every shape is checked here, since the kernels check none."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.ops.attention import AttentionOptions
from litcache.ops.codec import FORMATS, Codec
from litcache.ops.convolution import split_like
from litcache.ops.delta_rule import Gates
from litcache.ops.experts import ClampedSwiGLU, Experts, Projection, Routing
from litcache.ops.formats import Floats, Format
from litcache.ops.lossless import LosslessPanels
from litcache.ops.low_rank import AdapterBank
from litcache.ops.packed import FORMAT_INDICES, GROUP, Packed, Panels, Weight
from litcache.ops.program import Immediate, Program
from litcache.ops.reference import ACTIVATIONS, Operators, SlotKind
from litcache.ops.screening import MOST_ROWS, Screen
from litcache.ops.state_space import StateSpaceGates

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_SPLIT_UP_TO_TOKENS = 16  # beyond, blocks of tokens keep the threads busy


def _require(condition: bool, operator: str, *operands: Weight | None) -> None:
    """Raises an error that lists the operands, unless the condition holds."""
    if not condition:
        found = ", ".join(f"{x.dtype} {list(x.shape)}" for x in operands if x is not None)
        raise ValueError(f"The operands of {operator} do not fit together: {found}.")


def _is_weight(weight: Tensor | None, *shape: int) -> bool:
    """Whether an optional weight is absent, or else holds contiguous floats of this shape."""
    return weight is None or (weight.shape == shape and weight.dtype in FLOAT_TYPES and weight.is_contiguous())


def _is_matrix(weight: Weight, stack: int, rows: int, columns: int) -> bool:
    """Whether the weight is `stack` matrices of this shape, as floats or as codes."""
    if isinstance(weight, Tensor):
        return _is_weight(weight, stack * rows, columns)
    return weight.shape == (rows, columns) and all(part.has_shape(stack, columns) for part in weight.parts)


def _group_bytes(format: Format) -> int:
    """The size of a `Group` in csrc/groups.h: a scale, two sums, and the activations as the format takes them."""
    if isinstance(format.codes, Floats):
        return 12 + 4 * GROUP
    return 12 + (2 if format.codes.signed else 1) * GROUP


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _codec_fields(codecs: Sequence[Codec]) -> list[int]:
    """The fields of a kernel's `Codec` for each, one after another."""
    return [field for codec in codecs for field in (FORMATS.index(codec.format), codec.size, codec.groups)]


class _PackedRows(NamedTuple):
    """Activations, and their form for products with weights of one format."""

    x: Tensor
    format: Format
    packed: Tensor


class NativeOperators(Operators):
    """Turns each operator into calls to the C++ kernels, which `target` either runs at once or records.

    `Operators` says what each computes. A recorded tensor has no values yet, so no method may read an activation or
    compute on it with PyTorch. Views are fine.
    """

    def __init__(self, target: Immediate) -> None:
        super().__init__(target.constants)
        self._target = target
        self._new = target.new
        self._activation = target.activation
        self._emit = target.emit
        self._latest_packed: _PackedRows | None = None

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return self._target.call(function, inputs, shape)

    def lookup(self, table: Weight, indices: Tensor) -> Tensor:
        if isinstance(table, Packed):
            is_plain = len(table.parts) == 1 and table.parts[0].order is None
            _require(is_plain and _is_matrix(table, 1, table.rows, table.columns), "lookup", table)
        else:
            _require(table.ndim == 2 and table.dtype in FLOAT_TYPES, "lookup", table)
        _require(indices.dtype == torch.int64, "lookup", indices)
        out = self._new(*indices.shape, table.shape[1])
        if isinstance(table, Tensor):
            self._emit("lookup", out, table, indices.view(-1))
        elif isinstance(table.parts[0], LosslessPanels):
            self._emit("lossless_lookup", out, table.parts[0].codes[0], indices.view(-1), table.rows)
        else:
            format, rows, codes, _ = table.parts[0]
            self._emit("packed_lookup", out, codes[0], indices.view(-1), rows, FORMAT_INDICES[format.name])
        return out

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        outputs = weight.shape[0]
        _require(_is_matrix(weight, 1, outputs, x.size(-1)) and _is_weight(bias, outputs), "linear", x, weight, bias)
        out = self._new(*x.shape[:-1], outputs)
        self._multiply(out, self._activation(x), weight, bias)
        return out

    def _multiply(
        self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, groups: Tensor | None = None
    ) -> None:
        """Emits a matrix product; or with experts' `groups` of rows, one for each group."""
        kernel, last = ("linear", []) if groups is None else ("grouped_linear", [groups])
        if isinstance(weight, Tensor):
            self._emit(kernel, out, x, weight, bias, *last, work=x.numel() * out.size(-1))
            return
        if isinstance(weight.parts[0], LosslessPanels):
            self._emit(f"lossless_{kernel}", out, x, weight.parts[0].codes, bias, *last, work=x.numel() * weight.rows)
            return
        for first, part in weight.placed_parts():
            format = FORMAT_INDICES[part.format.name]
            packed_x = self._packed_rows(x, part)
            outputs = slice(first, first + part.rows)
            own_out = out.view(-1, weight.rows)[:, outputs]
            own_bias = None if bias is None else bias[..., outputs]
            arguments = (own_out, packed_x, part.codes, own_bias, format, *last)
            self._emit(f"packed_{kernel}", *arguments, work=x.numel() * part.rows)

    def _packed_rows(self, x: Tensor, part: Panels) -> Tensor:
        """x as the product with `part` takes it. Layers that have the same input, one after another, share that."""
        latest = self._latest_packed
        if latest is not None and latest.x is x and latest.format is part.format and part.order is None:
            return latest.packed
        packed = self._new(_rows(x), part.stored_columns // GROUP * _group_bytes(part.format), dtype=torch.uint8)
        self._emit("pack_rows", packed, x, part.order, FORMAT_INDICES[part.format.name])
        # Outside a recording, a user's code could change x between two calls.
        may_keep = isinstance(self._target, Program) and part.order is None
        self._latest_packed = _PackedRows(x, part.format, packed) if may_keep else None
        return packed

    def screened_linear(self, x: Tensor, weight: Weight, key: object) -> Tensor:
        if isinstance(weight, Tensor) or not isinstance(weight.parts[0], LosslessPanels) or _rows(x) > MOST_ROWS:
            return self.linear(x, weight)
        _require(_is_matrix(weight, 1, weight.rows, x.size(-1)), "linear", x, weight)
        constants = self._target.constants
        if key not in constants:
            constants[key] = Screen.of(weight)
        screen: Screen = constants[key]
        (copy,) = screen.copy.parts

        x = self._activation(x)
        rounded_x = self._packed_rows(x, copy)
        estimates = self._new(_rows(x), weight.rows)
        self._emit("packed_linear", estimates, rounded_x, copy.codes, None, FORMAT_INDICES[copy.format.name])
        out = self._new(*x.shape[:-1], weight.rows)
        shared = (out, x, weight.parts[0].codes, None, estimates, self._new(_rows(x), 3))
        self._emit("set_bar", *shared, rounded_x, screen.mean)
        self._emit("compute_contenders", *shared, screen.errors, screen.norms)
        return out

    def linear_per_head(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        heads, outputs, inputs = weights.shape
        fits = x.shape[-2:] == (heads, inputs) and _is_weight(weights, *weights.shape)
        _require(fits and _is_weight(bias, heads, outputs), "linear_per_head", x, weights, bias)
        out = self._new(*x.shape[:-1], outputs)
        self._emit("linear_per_head", out, self._activation(x), weights, bias, heads, work=x.numel() * outputs)
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        _require(a.size(-1) == b.size(-1) and a.numel() == b.numel(), "add", a, b)
        out = self._new(*a.shape)
        self._emit("add", out, self._activation(a), self._activation(b))
        return out

    def add_products(self, y: Tensor, products: Sequence[tuple[int, Tensor, Tensor]]) -> Tensor:
        y = self._activation(y)
        for start, x, weight in products:
            out = y.view(-1, y.size(-1))[:, start : start + weight.size(1)]
            _require(weight.shape == (x.size(-1), out.size(1)) and _rows(x) == len(out), "add_products", y, x, weight)
            self._emit("add_product", out, self._activation(x), self._activation(weight))
        return y

    def adapt_rows(self, y: Tensor, x: Tensor, bank: AdapterBank, choices: Tensor) -> Tensor:
        y = self._activation(y)
        if x.is_floating_point():
            x = self._activation(x)
            fits = x.size(-1) == bank.inputs
        else:
            x = x.view(-1, 1)
            fits = x.dtype == torch.int64
        fits = fits and y.size(-1) == bank.outputs and _rows(x) == _rows(y) == len(choices)
        _require(fits, "adapt_rows", y, x, choices)
        self._emit("adapt_rows", y, x, choices, bank.table, bank.inputs)
        return y

    def affine(self, x: Tensor, gains: Tensor, shifts: Tensor | None = None) -> Tensor:
        fits = gains.shape == x.shape[-1:] and (shifts is None or shifts.shape == gains.shape)
        _require(fits, "affine", x, gains, shifts)
        out = self._new(*x.shape)
        if shifts is not None:
            shifts = self._activation(shifts)
        self._emit("affine", out, self._activation(x), self._activation(gains), shifts)
        return out

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        """The kernel serves only unmasked attention for one batch row, as to an adapter's prefix.

        Any other call comes from a user's code, which is never recorded, so PyTorch can serve it.
        """
        if mask is not None or causal or q.ndim != 4 or len(q) != 1 or k.shape != v.shape:
            return super().attention(q, k, v, scale, mask, causal)
        _, heads, tokens, size = q.shape
        _require(k.shape == (1, k.size(1), k.size(2), size) and heads % k.size(1) == 0, "attention", q, k, v)
        out = self._new(tokens, heads * size)
        rows = (self._activation(x[0].transpose(0, 1)).view(x.size(2), -1) for x in (q, k, v))
        self._emit("prefix_attention", out, *rows, size, float(scale))
        return out.view(1, tokens, heads, size).transpose(1, 2)

    def activate(self, x: Tensor, function: str, times: Tensor | None = None, factor: float = 1.0) -> Tensor:
        if times is not None:
            _require(_rows(x) == _rows(times) and x.size(-1) in (1, times.size(-1)), "activate", x, times)
            times = self._activation(times)
        shape = x.shape if times is None else times.shape
        out = self._new(*shape)
        self._emit("activate", out, self._activation(x), times, _ACTIVATION_CODES[function], float(factor))
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        out = self._new(*x.shape)
        self._emit("soft_cap", out, self._activation(x), float(cap))
        return out

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool = False, offset: float = 0.0
    ) -> Tensor:
        size = weight.size(0)
        fits = x.size(-1) % size == 0 and _is_weight(weight, size) and _is_weight(bias, size)
        _require(fits, "norm", x, weight, bias)
        out = self._new(*x.shape)
        self._emit("norm", out, self._activation(x), weight, bias, centered, float(eps), float(offset))
        return out

    def rotation(self, positions: Tensor, long: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        fits = positions.ndim == 1 and positions.shape == long.shape and positions.dtype == long.dtype == torch.int64
        _require(fits and frequencies.shape[:-1] == (2,), "rotation", positions, long, frequencies)
        out = self._new(len(positions), 2 * frequencies.size(1))
        self._emit("rotation", out, positions, long, self._activation(frequencies), float(amplitude))
        return out

    def rope(self, x: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        fits = x.size(-1) % head_size == 0 and rotation.size(-1) <= head_size and rotation.size(-1) % 2 == 0
        _require(fits and _rows(x) == _rows(rotation), "rope", x, rotation)
        out = self._new(*x.shape)
        self._emit("rope", out, self._activation(x), self._activation(rotation), head_size)
        return out

    def scale_by_position(self, x: Tensor, positions: Tensor, rate: float, interval: int) -> Tensor:
        fits = positions.shape == (_rows(x),) and positions.dtype == torch.int64 and interval > 0
        _require(fits, "scale_by_position", x, positions)
        out = self._new(*x.shape)
        self._emit("scale_by_position", out, self._activation(x), positions, float(rate), interval)
        return out

    def join_rotary(self, rotary: Tensor, rest: Tensor, interleaved: bool) -> Tensor:
        fits = rotary.shape[:-1] == rest.shape[:-1] and not (interleaved and rotary.size(-1) % 2)
        _require(fits, "join_rotary", rotary, rest)
        out = self._new(*rest.shape[:-1], rotary.size(-1) + rest.size(-1))
        self._emit("join_rotary", out, self._activation(rotary), self._activation(rest), interleaved)
        return out

    def hadamard(self, x: Tensor) -> Tensor:
        out = self._new(*x.shape)
        block = x.size(-1) & -x.size(-1)  # the largest power of two that divides the size
        self._emit("hadamard", out.view(len(x), -1), self._activation(x).view(len(x), -1), block)
        return out

    def transform_heads(self, x: Tensor, matrices: Tensor, centres: Tensor | None = None) -> Tensor:
        tokens, heads, size = x.shape
        count = len(matrices)
        fits = heads % count == 0 and _is_weight(matrices, count, size, size) and _is_weight(centres, count, size)
        _require(fits, "transform_heads", x, matrices, centres)
        if centres is not None:
            centres = self._activation(centres)
        out = self._new(tokens, heads * size)
        self._emit("transform_heads", out, self._heads_side_by_side(x), self._activation(matrices), centres)
        return out.view(x.shape)

    def log_decay(self, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        fits = bias.shape == x.shape[-1:] and log_rate.ndim == 1 and x.size(-1) % log_rate.size(0) == 0
        _require(fits, "log_decay", x, log_rate, bias)
        out = self._new(*x.shape)
        self._emit("log_decay", out, *map(self._activation, (x, log_rate, bias)))
        return out

    def clamped_swiglu(self, gate: Tensor, up: Tensor, clamp: ClampedSwiGLU) -> Tensor:
        _require(gate.shape == up.shape, "clamped_swiglu", gate, up)
        out = self._new(*gate.shape)
        self._emit("clamped_swiglu", out, self._activation(gate), self._activation(up), *map(float, clamp))
        return out

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """Sorts the tokens' choices by expert, so that each projection is one grouped product, and mixes them back."""
        tokens = _rows(x)
        width = x.size(-1)
        count = scores.size(-1)
        top_k = routing.top_k
        vectors = (routing.selection_bias, routing.expert_scales)
        fits = _rows(scores) == tokens and 0 < top_k <= count and all(_is_weight(each, count) for each in vectors)
        _require(fits and routing.groups > 0 and count % routing.groups == 0, "experts", x, scores, *vectors)

        rows = tokens * top_k  # one for each choice
        sources = self._new(rows, dtype=torch.int64)  # the token of each row
        places = self._new(tokens, top_k, dtype=torch.int64)  # the row of each choice
        shares = self._new(tokens, top_k)  # the weight of each choice
        groups = self._new(min(count, rows), 3, dtype=torch.int64)  # each chosen expert, and its range of rows
        rule = (routing.sigmoid, routing.groups, routing.top_groups)
        weighting = (routing.renormalize, float(routing.eps), float(routing.scale))
        self._emit("route", sources, places, shares, groups, self._activation(scores), *vectors, *rule, *weighting)

        def project(inputs: Tensor, layer: Projection) -> Tensor:
            weight, bias = layer
            outputs = weight.rows if isinstance(weight, Packed) else len(weight) // count
            fits = _is_matrix(weight, count, outputs, inputs.size(1)) and _is_weight(bias, count * outputs)
            _require(fits, "experts", inputs, weight, bias)
            out = self._new(rows, outputs)
            self._multiply(out, inputs, weight, bias if bias is None else bias.view(count, -1), groups)
            return out

        by_expert = self.lookup(self._activation(x).view(tokens, width), sources)
        results = self.through_experts(by_expert, experts, project)
        _require(results.size(1) == width, "experts", x, results)
        mixed = self._new(*x.shape)
        self._emit("mix_experts", mixed, results, places, shares)
        return mixed

    def has_kernels_for(self, kind: SlotKind) -> bool:
        return kind != "sharded_attention"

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
        tokens, heads, size = q.shape
        kv_heads = k.size(1)
        fits = k.shape == v.shape == (tokens, kv_heads, size) and heads % kv_heads == 0
        _require(fits and [codec.size for codec in codecs] == [size, size], "attention", q, k, v)
        rows = map(self._heads_side_by_side, (q, k))
        values = None if codecs[1].is_alias else self._heads_side_by_side(v)
        self._emit("store_keys_and_values", *rows, values, table, slot, *_codec_fields(codecs))
        return self.stored_attention(q, kv_heads, table, slot, options, codecs)

    def stored_attention(
        self, q: Tensor, kv_heads: int, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec]
    ) -> Tensor:
        tokens, heads, size = q.shape
        fits = heads % kv_heads == 0 and codecs[0].size == size and _is_weight(options.sinks, heads)
        _require(fits, "attention", q, options.sinks)
        q = self._heads_side_by_side(q)
        splits = self._attention_splits(tokens, tasks=table.size(0) * kv_heads)
        parts = self._new(splits * tokens, heads * size)
        log_sums = self._new(splits * tokens, heads)
        softcap = float(options.softcap or 0)
        values_are_keys = codecs[1].is_alias
        if values_are_keys:
            codecs = (codecs[0], Codec("float32", size))  # as the kernel decodes them
        settings = (*_codec_fields(codecs), float(options.scale), options.window or 0, softcap, options.sinks)
        self._emit("attention", parts, log_sums, q, table, slot, kv_heads, size, splits, *settings, values_are_keys)
        if splits == 1:
            return parts.view(tokens, heads, size)
        out = self._new(tokens, heads * size)
        self._emit("merge_attention", out, parts, log_sums)
        return out.view(tokens, heads, size)

    def _attention_splits(self, tokens: int, tasks: int) -> int:
        """Into how many shares each head's entries are split, so that every thread has as much to do."""
        if tokens > _SPLIT_UP_TO_TOKENS:
            return 1
        threads = self._target.threads
        return threads // math.gcd(threads, tasks)

    def cached_convolution(
        self,
        parts: Sequence[Tensor],
        weight: Tensor,
        table: Tensor,
        slot: int,
        bias: Tensor | None = None,
        activated: bool = True,
    ) -> list[Tensor]:
        inputs = list(map(self._heads_side_by_side, parts))
        tokens = len(inputs[0])
        channels = sum(x.size(1) for x in inputs)
        fits = len(inputs) <= 3 and all(len(x) == tokens for x in inputs) and _is_weight(bias, channels)
        _require(fits and _is_weight(weight, channels, weight.size(1)), "convolution", *parts, weight)
        constants = self._target.constants
        if weight not in constants:
            constants[weight] = weight.detach().float().T.contiguous()  # the kernel reads [taps, channels]
        out = self._new(tokens, channels)
        absent = [None] * (3 - len(inputs))
        wide_bias = None if bias is None else self._widened(bias)
        self._emit("convolution", out, *inputs, *absent, constants[weight], wide_bias, table, slot, activated)
        return split_like(out, parts)

    def cached_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, slot: int) -> Tensor:
        tokens, heads, value_size = v.shape
        key_size = k.size(2)
        fits = q.shape == k.shape and k.size(0) == tokens and heads % k.size(1) == 0
        _require(fits and q.dtype == k.dtype == v.dtype == torch.float32, "delta_rule", q, k, v)
        gate_arguments: list[Tensor | int] = []
        for gate, channels in zip(gates.per_token, (key_size, key_size, value_size), strict=True):
            fits = gate.size(0) == tokens and heads % gate.size(1) == 0 and gate.size(2) in (1, channels)
            _require(fits, "delta_rule", k, v, gate)
            gate_arguments += [self._heads_side_by_side(gate), gate.size(1)]
        inputs = [x.view(tokens, -1) for x in (q, k, v)]
        out = self._new(tokens, heads * value_size)
        self._emit("delta_rule", out, *inputs, *gate_arguments, table, slot, key_size, value_size)
        return out.view(tokens, heads, value_size)

    def cached_state_space(
        self, q: Tensor, k: Tensor, v: Tensor, gates: StateSpaceGates, table: Tensor, slot: int
    ) -> Tensor:
        tokens, heads, value_size = v.shape
        fits = q.shape == k.shape and k.size(0) == tokens and heads % k.size(1) == 0
        fits = fits and q.dtype == k.dtype == v.dtype == torch.float32 and gates.raw_dt.shape == (tokens, heads, 1)
        by_head = (gates.dt_bias, gates.A_log, gates.D)
        _require(fits and all(_is_weight(x, heads) for x in by_head), "state_space", q, k, v, gates.raw_dt, *by_head)
        inputs = [x.view(tokens, -1) for x in (q, k, v)]
        inputs += [self._heads_side_by_side(gates.raw_dt), *map(self._widened, by_head)]
        out = self._new(tokens, heads * value_size)
        self._emit("state_space", out, *inputs, table, slot, k.size(2), value_size)
        return out.view(tokens, heads, value_size)

    def _widened(self, weight: Tensor) -> Tensor:
        """A small weight as float32, which is kept until the weights change."""
        constants = self._target.constants
        if weight not in constants:
            constants[weight] = weight.detach().float()
        widened: Tensor = constants[weight]
        return widened

    def _heads_side_by_side(self, x: Tensor) -> Tensor:
        """Views [tokens, heads, size] as the matrix that the kernels take, [tokens, heads * size]."""
        return self._activation(x).view(x.size(0), -1)
