"""Norms, activations and RoPE on a GPU."""

import math

import torch
from torch import Tensor

from litcache import ops
from litcache.ops.gpu import launch
from litcache.ops.gpu.launch import block, blocks, with_strides
from litcache.ops.reference import Normalisation, Operators

_COLUMNS = 1024  # of an activation, for each program
_FEATURES_PER_WARP = 512  # of a norm
_MAX_WARPS = 16


class RowOperators(Operators):
    """The operators that work on one token at a time. Each is one launch."""

    def activate(self, x: Tensor, function: str, times: Tensor | None = None, factor: float = 1.0) -> Tensor:
        out = x.new_empty(x.shape) if times is None else times.new_empty(times.shape, dtype=torch.result_type(x, times))
        width = out.size(-1)
        launch.launch(
            ".rowwise:activate",
            (out.numel() // width, blocks(width, _COLUMNS)),
            out=out,
            **with_strides(x=x, times=times),
            width=width,
            factor=float(factor),
            FUNCTION=function,
            HAS_ONE_FEATURE=x.size(-1) == 1,
            COLUMNS=_COLUMNS,
        )
        return out

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool = False, offset: float = 0.0
    ) -> Tensor:
        return _norm(x, Normalisation(weight, bias, eps, centered, offset), x.dtype)

    def add_and_norm(self, a: Tensor, b: Tensor, norm: Normalisation) -> tuple[Tensor, Tensor]:
        summed = a.new_empty(a.shape, dtype=torch.result_type(a, b))
        return summed, _norm(a, norm, summed.dtype, summed=summed, update=b)

    def gated_norm(self, x: Tensor, norm: Normalisation, gate: Tensor, function: str) -> Tensor:
        return _norm(x, norm, gate.dtype, gate=gate, function=function)

    def rotation(self, positions: Tensor, long: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        pairs = frequencies.size(1)
        out = frequencies.new_empty(*positions.shape, 2 * pairs)
        launch.launch(
            ".rowwise:rotation",
            (positions.numel(),),
            out=out,
            positions=positions.contiguous(),
            long=long.contiguous(),
            frequencies=frequencies.contiguous(),
            amplitude=float(amplitude),
            PAIRS=pairs,
            PAIRS_BLOCK=block(pairs),
        )
        return out

    def rope(self, x: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        if not _has_row_for_each(x, rotation):
            return super().rope(x, rotation, head_size)
        out, _ = _norm_and_rope(x, k=None, norms=None, rotation=rotation, head_size=head_size)
        return out

    def norm_and_rope(
        self,
        q: Tensor,
        k: Tensor,
        norms: tuple[Normalisation, Normalisation] | None,
        rotation: Tensor,
        head_size: int,
    ) -> tuple[Tensor, Tensor]:
        if not _has_row_for_each(q, rotation):
            return super().norm_and_rope(q, k, norms, rotation, head_size)
        q_out, k_out = _norm_and_rope(q, k, norms, rotation, head_size)
        assert k_out is not None
        return q_out, k_out

    def add_gumbel_noise(self, scores: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        rows, width = scores.shape
        out = scores.new_empty(rows, width)
        launch.launch(
            ".rowwise:add_gumbel_noise",
            (rows, blocks(width, _COLUMNS)),
            out=out,
            **with_strides(scores=scores, offsets=offsets, ids=ids),
            width=width,
            COLUMNS=_COLUMNS,
        )
        return out

    def hadamard(self, x: Tensor) -> Tensor:
        """It is one product with a matrix of signs, which any type holds exactly."""
        size = x.size(-1)
        factor = (size & -size) ** -0.5

        def make_signs() -> Tensor:
            return ops.REFERENCE.hadamard(torch.eye(size, dtype=torch.float32, device=x.device)).sign().to(x.dtype)

        signs = ops.constant(("hadamard", size, x.dtype), make_signs)
        out = x.new_empty(x.shape)
        by_token = signs.expand(len(x), size, size)  # as a batch, so that a slice of wider rows is not copied
        return out.baddbmm_(x, by_token, beta=0, alpha=factor)


def _norm(
    x: Tensor,
    norm: Normalisation,
    dtype: torch.dtype,
    summed: Tensor | None = None,
    update: Tensor | None = None,
    gate: Tensor | None = None,
    function: str = "identity",
) -> Tensor:
    """The norm of x. An `update` is added first, and that sum goes to `summed`. A `gate` multiplies the result."""
    out = x.new_empty(x.shape, dtype=dtype)
    size = len(norm.weight)
    launch.launch(
        ".rowwise:norm",
        (math.prod(x.shape[:-1]), x.size(-1) // size),
        out=out,
        summed=summed,
        **with_strides(x=x, update=update, gate=gate),
        weight=norm.weight,
        bias=norm.bias,
        eps=float(norm.eps),
        offset=float(norm.offset),
        CENTERED=norm.centered,
        FUNCTION=function,
        SIZE=size,
        SIZE_BLOCK=block(size),
        num_warps=min(_MAX_WARPS, max(1, block(size) // _FEATURES_PER_WARP)),
    )
    return out


def _has_row_for_each(x: Tensor, rotation: Tensor) -> bool:
    """Whether each token has a rotation of its own. Several rows of whole sequences share theirs."""
    return rotation.ndim == 2 and len(rotation) == math.prod(x.shape[:-1])


def _norm_and_rope(
    q: Tensor, k: Tensor | None, norms: tuple[Normalisation, Normalisation] | None, rotation: Tensor, head_size: int
) -> tuple[Tensor, Tensor | None]:
    """Rotates the queries and any keys in one launch, after their norms if there are any."""
    q_norm, k_norm = norms or (None, None)
    q_out = q.new_empty(q.shape)
    k_out = None if k is None else k.new_empty(k.shape)
    query_heads = q.size(-1) // head_size
    key_heads = 0 if k is None else k.size(-1) // head_size
    launch.launch(
        ".rowwise:norm_and_rope",
        (len(rotation), query_heads + key_heads),
        q_out=q_out,
        k_out=k_out,
        **with_strides(q=q, k=k),
        **_norm_arguments("q", q_norm),
        **_norm_arguments("k", k_norm),
        rotations=rotation.contiguous(),
        QUERY_HEADS=query_heads,
        PAIRS=rotation.size(-1) // 2,
        SIZE=head_size,
        SIZE_BLOCK=block(head_size),
        num_warps=1,
    )
    return q_out, k_out


def _norm_arguments(side: str, norm: Normalisation | None) -> dict[str, object]:
    """The norm of the `side` "q" or "k", as `norm_and_rope`'s kernel takes it. With no weight, it applies none."""
    weight, eps, offset = (None, 0, 0) if norm is None else (norm.weight, norm.eps, norm.offset)
    return {f"{side}_weight": weight, f"{side}_eps": float(eps), f"{side}_offset": float(offset)}
