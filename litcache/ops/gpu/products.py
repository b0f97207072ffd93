"""Quantised weights and experts on a GPU. Plain products of floats are left to PyTorch, and so to cuBLAS."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.ops.experts import Experts, Projection, Routing
from litcache.ops.gpu import launch
from litcache.ops.gpu.launch import block, blocks, with_strides
from litcache.ops.gpu.panels import PanelFormat, panel_format
from litcache.ops.packed import Packed, Weight
from litcache.ops.reference import Operators

_FEW_ROWS = 16  # up to here a product only streams its weights, and wants many narrow programs
_LOOKUP_COLUMNS = 256
_MIXED_COLUMNS = 512
_CHOICES_AT_ONCE = 1024
_GROUP_HEADER = 2  # an expert and a count


class _Grouping(NamedTuple):
    """A step's choices of experts, grouped as triton_kernels/experts.py describes."""

    table: Tensor
    choices: int
    experts: int


class ProductOperators(Operators):
    """Reads only the codes of a quantised weight, and of a mixture only the chosen experts. Nothing is read back."""

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, Packed):
            return super().linear(x, weight, bias)
        return _multiply(x, Projection(weight, bias), grouping=None).view(*x.shape[:-1], weight.rows)

    def lookup(self, table: Weight, indices: Tensor) -> Tensor:
        if not isinstance(table, Packed) or len(table.parts) > 1 or table.parts[0].order is not None:
            return super().lookup(table, indices)
        (part,) = table.parts
        out = indices.new_empty(*indices.shape, table.columns, dtype=table.dtype)
        launch.launch(
            ".products:lookup",
            (indices.numel(), blocks(table.columns, _LOOKUP_COLUMNS)),
            out=out,
            codes=part.codes,
            indices=indices.contiguous(),
            FORMAT=panel_format(part.format),
            WIDTH=table.columns,
            STORED=part.stored_columns,
            DEPTH=_LOOKUP_COLUMNS,
        )
        return out

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """Each projection is one grouped product, which reads an expert's matrix once for a block of its choices."""
        shares, chosen = _route(scores, routing)
        grouping = _group(chosen, scores.size(-1))
        results = self.through_experts(x, experts, lambda inputs, layer: _multiply(inputs, layer, grouping))
        return _mix(x.new_empty(x.shape), results, shares)


def _route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The shares and the indices of the chosen experts, both [tokens, top_k]."""
    tokens = math.prod(scores.shape[:-1])
    groups = routing.groups if routing.top_groups < routing.groups else 1
    members = scores.size(-1) // groups
    shares = scores.new_empty(tokens, routing.top_k, dtype=torch.float32)
    chosen = scores.new_empty(tokens, routing.top_k, dtype=torch.int32)
    launch.launch(
        ".experts:route",
        (tokens,),
        chosen=chosen,
        shares=shares,
        **with_strides(scores=scores),
        selection_bias=routing.selection_bias,
        expert_scales=routing.expert_scales,
        eps=float(routing.eps),
        scale=float(routing.scale),
        GROUPS=groups,
        MEMBERS=members,
        TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k,
        GROUPS_BLOCK=block(groups),
        MEMBERS_BLOCK=block(members),
        TOP_K_BLOCK=block(routing.top_k),
        SIGMOID=routing.sigmoid,
        RENORMALIZE=routing.renormalize,
        num_warps=1,
    )
    return shares, chosen


def _group(chosen: Tensor, experts: int) -> _Grouping:
    choices = chosen.numel()
    table = chosen.new_empty(min(choices, experts), _GROUP_HEADER + len(chosen))
    launch.launch(
        ".experts:group_choices",
        (len(table),),
        **with_strides(groups=table),
        chosen=chosen,
        choices=choices,
        BY_CHOICE=choices < experts,
        AT_ONCE=_CHOICES_AT_ONCE,
    )
    return _Grouping(table, choices, experts)


def _mix(out: Tensor, results: Tensor, shares: Tensor) -> Tensor:
    """Fills `out` with the sum of each token's results from its experts, each times its share."""
    tokens, top_k = shares.shape
    width = out.size(-1)
    launch.launch(
        ".experts:mix_experts",
        (tokens, blocks(width, _MIXED_COLUMNS)),
        out=out,
        results=results,
        shares=shares,
        width=width,
        TOP_K=top_k,
        COLUMNS=_MIXED_COLUMNS,
    )
    return out


def _multiply(x: Tensor, layer: Projection, grouping: _Grouping | None) -> Tensor:
    """x through the layer. The result has a row for each of x's or, with a `grouping`, for each choice of an expert.

    Each part of a quantised weight is one launch.
    """
    weight, bias = layer
    rows = math.prod(x.shape[:-1]) if grouping is None else grouping.choices
    if isinstance(weight, Tensor):
        assert grouping is not None
        matrices = weight.contiguous().unflatten(0, (grouping.experts, -1))
        out = x.new_empty(rows, matrices.size(1))
        _launch_product(out, x, matrices, bias, grouping, format=None, stored_columns=x.size(-1))
        return out

    out = x.new_empty(rows, weight.rows)
    for first, part in weight.placed_parts():
        inputs = x
        if part.order is not None:
            inputs = F.pad(x, (0, 1))[..., part.order]  # an unused column is -1, so gets the zero
        own_out = out[:, first : first + part.rows]
        own_bias = None if bias is None else bias[first:]
        _launch_product(own_out, inputs, part.codes, own_bias, grouping, panel_format(part.format), part.stored_columns)
    return out


def _launch_product(
    out: Tensor,
    x: Tensor,
    matrices: Tensor,
    bias: Tensor | None,
    grouping: _Grouping | None,
    format: PanelFormat | None,
    stored_columns: int,
) -> None:
    """`matrices` has one matrix, or one for each expert: codes of that `format`, or floats if it is None."""
    rows, outputs = out.shape
    rows_per_matrix = rows if grouping is None else rows // grouping.experts
    tiling = _tiling(rows_per_matrix, x.dtype, is_quantised=format is not None)
    groups = None if grouping is None else grouping.table
    row_programs = blocks(rows, tiling["ROWS"]) if groups is None else len(groups)
    launch.launch(
        ".products:multiply",
        (row_programs, blocks(outputs, tiling["OUTPUTS"])),
        out=out,
        out_stride=out.stride(0),
        **with_strides(x=x, groups=groups),
        tokens=rows,
        weight=matrices,
        matrix_stride=matrices.stride(0),
        outputs=outputs,
        bias=bias,
        FORMAT=format,
        STORED=stored_columns,
        INPUTS=x.size(-1),
        CHOICES_PER_ROW=rows // math.prod(x.shape[:-1]),
        **tiling,
        maxnreg=launch.ALL_REGISTERS,
    )


def _tiling(rows: int, dtype: torch.dtype, is_quantised: bool) -> dict[str, int]:
    """What a program takes at once. Its depth must hold the widest group of any format."""
    if dtype.itemsize > 2:  # no tensor cores, and twice the registers
        return {"ROWS": _FEW_ROWS, "OUTPUTS": 32, "DEPTH": 128, "STAGES": 1, "num_warps": 8}
    if rows <= _FEW_ROWS:
        return {"ROWS": _FEW_ROWS, "OUTPUTS": 32, "DEPTH": 256, "STAGES": 3, "num_warps": 4}
    return {"ROWS": 64, "OUTPUTS": 64, "DEPTH": 128, "STAGES": 2, "num_warps": 8 if is_quantised else 4}
