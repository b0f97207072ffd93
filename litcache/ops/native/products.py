"""Products with weights on a CPU, as floats or as codes: lookups, linear layers, adapters and experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litcache import ops
from litcache.ops.experts import Experts, Projection, Routing
from litcache.ops.formats import Floats, Format
from litcache.ops.lossless import LosslessPanels
from litcache.ops.low_rank import AdapterBank
from litcache.ops.native.base import FLOAT_TYPES, KernelCaller, is_weight, require, row_count
from litcache.ops.packed import FORMAT_INDICES, GROUP, Packed, Panels, Weight
from litcache.ops.program import Program
from litcache.ops.screening import MOST_ROWS, Screen


def _is_matrix(weight: Weight, stack: int, rows: int, columns: int) -> bool:
    """Whether the weight is `stack` matrices of this shape, as floats or as codes."""
    if isinstance(weight, Tensor):
        return is_weight(weight, stack * rows, columns)
    return weight.shape == (rows, columns) and all(part.has_shape(stack, columns) for part in weight.parts)


def _group_bytes(format: Format) -> int:
    """The size of a `Group` in csrc/groups.h: a scale, two sums, and the activations as the format takes them."""
    if isinstance(format.codes, Floats):
        return 12 + 4 * GROUP
    return 12 + (2 if format.codes.signed else 1) * GROUP


class _PackedRows(NamedTuple):
    """Activations, and their form for products with weights of one format."""

    x: Tensor
    format: Format
    packed: Tensor


class NativeProductOperators(KernelCaller):
    """The operators that read large weights."""

    _latest_packed: _PackedRows | None = None

    def lookup(self, table: Weight, indices: Tensor) -> Tensor:
        if isinstance(table, Packed):
            is_plain = len(table.parts) == 1 and table.parts[0].order is None
            require(is_plain and _is_matrix(table, 1, table.rows, table.columns), "lookup", table)
        else:
            require(table.ndim == 2 and table.dtype in FLOAT_TYPES, "lookup", table)
        require(indices.dtype == torch.int64, "lookup", indices)
        out = self.new(*indices.shape, table.shape[1])
        if isinstance(table, Tensor):
            self.emit("lookup", out, table, indices.view(-1))
        elif isinstance(table.parts[0], LosslessPanels):
            self.emit("lossless_lookup", out, table.parts[0].codes[0], indices.view(-1), table.rows)
        else:
            format, rows, codes, _ = table.parts[0]
            self.emit("packed_lookup", out, codes[0], indices.view(-1), rows, FORMAT_INDICES[format.name])
        return out

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        outputs = weight.shape[0]
        require(_is_matrix(weight, 1, outputs, x.size(-1)) and is_weight(bias, outputs), "linear", x, weight, bias)
        out = self.new(*x.shape[:-1], outputs)
        self._multiply(out, self.activation(x), weight, bias)
        return out

    def _multiply(
        self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, groups: Tensor | None = None
    ) -> None:
        """Emits a matrix product; or with experts' `groups` of rows, one for each group."""
        kernel, last = ("linear", []) if groups is None else ("grouped_linear", [groups])
        if isinstance(weight, Tensor):
            self.emit(kernel, out, x, weight, bias, *last, work=x.numel() * out.size(-1))
            return
        if isinstance(weight.parts[0], LosslessPanels):
            self.emit(f"lossless_{kernel}", out, x, weight.parts[0].codes, bias, *last, work=x.numel() * weight.rows)
            return
        for first, part in weight.placed_parts():
            format = FORMAT_INDICES[part.format.name]
            packed_x = self._packed_rows(x, part)
            outputs = slice(first, first + part.rows)
            own_out = out.view(-1, weight.rows)[:, outputs]
            own_bias = None if bias is None else bias[..., outputs]
            arguments = (own_out, packed_x, part.codes, own_bias, format, *last)
            self.emit(f"packed_{kernel}", *arguments, work=x.numel() * part.rows)

    def _packed_rows(self, x: Tensor, part: Panels) -> Tensor:
        """Rounds x into the groups that `part`'s format takes. Consecutive layers with one input share the result."""
        latest = self._latest_packed
        if latest is not None and latest.x is x and latest.format is part.format and part.order is None:
            return latest.packed
        packed = self.new(row_count(x), part.stored_columns // GROUP * _group_bytes(part.format), dtype=torch.uint8)
        self.emit("pack_rows", packed, x, part.order, FORMAT_INDICES[part.format.name])
        # Outside a recording, a user's code could change x between two calls.
        may_keep = isinstance(self.target, Program) and part.order is None
        self._latest_packed = _PackedRows(x, part.format, packed) if may_keep else None
        return packed

    def screened_linear(self, x: Tensor, weight: Weight, key: object) -> Tensor:
        if isinstance(weight, Tensor) or not isinstance(weight.parts[0], LosslessPanels) or row_count(x) > MOST_ROWS:
            return self.linear(x, weight)
        require(_is_matrix(weight, 1, weight.rows, x.size(-1)), "linear", x, weight)
        screen = ops.constant(key, lambda: Screen.of(weight))
        (copy,) = screen.copy.parts

        x = self.activation(x)
        rounded_x = self._packed_rows(x, copy)
        estimates = self.new(row_count(x), weight.rows)
        self.emit("packed_linear", estimates, rounded_x, copy.codes, None, FORMAT_INDICES[copy.format.name])
        out = self.new(*x.shape[:-1], weight.rows)
        # These are the fields of `Screened` in csrc/screening.h: a product with no bias, the estimates, and `Terms`.
        shared = (out, x, weight.parts[0].codes, None, estimates, self.new(row_count(x), 3))
        self.emit("set_bar", *shared, rounded_x, screen.mean)
        self.emit("compute_contenders", *shared, screen.errors, screen.norms)
        return out

    def linear_per_head(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        heads, outputs, inputs = weights.shape
        fits = x.shape[-2:] == (heads, inputs) and is_weight(weights, *weights.shape)
        require(fits and is_weight(bias, heads, outputs), "linear_per_head", x, weights, bias)
        out = self.new(*x.shape[:-1], outputs)
        self.emit("linear_per_head", out, self.activation(x), weights, bias, heads, work=x.numel() * outputs)
        return out

    def add_products(self, y: Tensor, products: Sequence[tuple[int, Tensor, Tensor]]) -> Tensor:
        y = self.activation(y)
        for start, x, weight in products:
            out = y.view(-1, y.size(-1))[:, start : start + weight.size(1)]
            require(
                weight.shape == (x.size(-1), out.size(1)) and row_count(x) == len(out), "add_products", y, x, weight
            )
            self.emit("add_product", out, self.activation(x), self.activation(weight))
        return y

    def adapt_rows(self, y: Tensor, x: Tensor, bank: AdapterBank, choices: Tensor) -> Tensor:
        y = self.activation(y)
        if x.is_floating_point():
            x = self.activation(x)
            fits = x.size(-1) == bank.inputs
        else:  # an embedding's input is token ids
            x = x.view(-1, 1)
            fits = x.dtype == torch.int64
        fits = fits and y.size(-1) == bank.outputs and row_count(x) == row_count(y) == len(choices)
        require(fits, "adapt_rows", y, x, choices)
        self.emit("adapt_rows", y, x, choices, bank.table, bank.inputs)
        return y

    def transform_heads(self, x: Tensor, matrices: Tensor, centres: Tensor | None = None) -> Tensor:
        tokens, heads, size = x.shape
        count = len(matrices)
        fits = heads % count == 0 and is_weight(matrices, count, size, size) and is_weight(centres, count, size)
        require(fits, "transform_heads", x, matrices, centres)
        if centres is not None:
            centres = self.activation(centres)
        out = self.new(tokens, heads * size)
        self.emit("transform_heads", out, self.heads_side_by_side(x), self.activation(matrices), centres)
        return out.view(x.shape)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """Sorts the tokens' choices by expert, so that each projection is one grouped product, and mixes them back."""
        tokens = row_count(x)
        width = x.size(-1)
        count = scores.size(-1)
        top_k = routing.top_k
        vectors = (routing.selection_bias, routing.expert_scales)
        fits = row_count(scores) == tokens and 0 < top_k <= count and all(is_weight(each, count) for each in vectors)
        require(fits and routing.groups > 0 and count % routing.groups == 0, "experts", x, scores, *vectors)

        rows = tokens * top_k  # one for each choice
        sources = self.new(rows, dtype=torch.int64)  # the token of each row
        places = self.new(tokens, top_k, dtype=torch.int64)  # the row of each choice
        shares = self.new(tokens, top_k)  # the weight of each choice
        groups = self.new(min(count, rows), 3, dtype=torch.int64)  # each chosen expert, and its range of rows
        rule = (routing.sigmoid, routing.groups, routing.top_groups)
        weighting = (routing.renormalize, float(routing.eps), float(routing.scale))
        self.emit("route", sources, places, shares, groups, self.activation(scores), *vectors, *rule, *weighting)

        def project(inputs: Tensor, layer: Projection) -> Tensor:
            weight, bias = layer
            outputs = weight.rows if isinstance(weight, Packed) else len(weight) // count
            fits = _is_matrix(weight, count, outputs, inputs.size(1)) and is_weight(bias, count * outputs)
            require(fits, "experts", inputs, weight, bias)
            out = self.new(rows, outputs)
            self._multiply(out, inputs, weight, bias if bias is None else bias.view(count, -1), groups)
            return out

        by_expert = self.lookup(self.activation(x).view(tokens, width), sources)
        results = self.through_experts(by_expert, experts, project)
        require(results.size(1) == width, "experts", x, results)
        mixed = self.new(*x.shape)
        self.emit("mix_experts", mixed, results, places, shares)
        return mixed
