"""Choosing a layer's `KeyBasis` from its weights.

Rounding a key moves a score in proportion to the length of the key times the length of the query. Biases can make both
hundreds of times longer than their product needs: keys by a constant part, and queries along directions in which keys
hardly vary. The product of the lengths is least once keys are centred, and have the same second moments as queries.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec, RopeSpec
from litcache.caches.basis import KeyBasis
from litcache.collectives import Ranks
from litcache.model.layers import Linear, Norm

_MIN_GAIN = 2.0  # a head keeps the plain basis unless its error would fall by this factor
_RIDGE = 1e-5  # no direction counts as having less than this share of the mean variance
_POSITIONS = 4096  # over which RoPE is averaged


class _Moments(NamedTuple):
    """The mean and the mean outer product of each head's vectors, in float64 on the CPU."""

    first: Tensor  # [heads, size]
    second: Tensor  # [heads, size, size]


def balanced_basis(
    layer: LayerSpec, projection: Linear, norm: Norm | None, horizon: int, ranks: Ranks
) -> KeyBasis | None:
    """The basis for a slot, or None if the plain one serves. It reads no text, so it is the same for every sequence.

    Args:
        projection: Its first rows give the slot's queries, and the next its keys. An adapter on it is left out, which
            is safe because every basis gives the same attention, up to rounding.
        norm: What the projection's input has been through.
        horizon: No position is beyond this.
    """
    has_bias = projection.bias is not None or (norm is not None and norm.bias is not None)
    if not has_bias or projection.weight.is_meta:
        return None
    moments = _projected(projection, norm, layer.query_heads + layer.key_heads, layer.key_size)
    if layer.rope is not None:
        moments = _rotated(moments, layer.rope, horizon)
    centres = moments.first[layer.query_heads :]
    if not layer.attention_options.is_plain:  # a centre shifts a query's scores, which a cap or a sink would notice
        centres = torch.zeros_like(centres)
    uncentred_keys = moments.second[layer.query_heads :]
    keys = _with_ridge(uncentred_keys - _outer(centres))
    queries = moments.second[: layer.query_heads].unflatten(0, (layer.key_heads, -1)).sum(1)
    queries = _with_ridge(_summed_over_peers(queries, layer, ranks))
    if not (keys.isfinite().all() and queries.isfinite().all()):
        return None

    # Whiten the keys, and then stretch each direction until they are as long in it as the queries.
    root, whitening = _powers(keys, 0.5, -0.5)
    balanced, stretch = _powers(root @ queries @ root, 0.5, 0.25)
    gain = (_trace(uncentred_keys) * _trace(queries)).sqrt() / _trace(balanced)
    gains_enough = (gain >= _MIN_GAIN)[:, None, None]
    if not gains_enough.any():
        return None
    to_unit_variance = (layer.key_size / _trace(balanced)).sqrt()[:, None, None]  # since scales have only 16 bits
    hadamard = KeyBasis.plain(layer.key_heads, layer.key_size, centres.device).for_keys.double()
    for_keys = torch.where(gains_enough, to_unit_variance * whitening @ stretch @ hadamard, hadamard)
    return KeyBasis.of(torch.where(gains_enough[..., 0], centres, 0), for_keys, layer.device)


def _projected(projection: Linear, norm: Norm | None, heads: int, size: int) -> _Moments:
    """The moments of the projection's first heads, if all directions are equally likely before the norm's weight."""
    gains = 1.0 if norm is None else _widened(norm.weight) + norm.offset
    means = []
    covariances = []
    for rows in torch.arange(heads * size, device=projection.weight.device).split(size):
        weight = _widened(ops.REFERENCE.lookup(projection.matrix, rows))
        mean = weight.new_zeros(size) if projection.bias is None else _widened(projection.bias[rows])
        if norm is not None and norm.bias is not None:
            mean = mean + weight @ _widened(norm.bias)
        weight = weight * gains
        if norm is not None and norm.layer_norm:
            weight = weight - weight.mean(1, keepdim=True)
        means.append(mean.cpu())
        covariances.append((weight @ weight.T).cpu())
    first = torch.stack(means)
    return _Moments(first, torch.stack(covariances) + _outer(first))


def _rotated(moments: _Moments, rope: RopeSpec, horizon: int) -> _Moments:
    """The moments after RoPE, averaged over positions. Only the slowest pairs and the unrotated keep their mean."""
    size = moments.first.size(1)
    steps = torch.arange(_POSITIONS, device="cpu")
    positions = steps**2 * horizon // _POSITIONS**2  # evenly spaced ones could fall in step with a frequency
    cos, sin = ops.REFERENCE.rotation(positions, steps % 2, rope.frequencies, rope.amplitude).double().chunk(2, dim=1)
    pairs = cos.size(1)
    ones = cos.new_ones(_POSITIONS, size - 2 * pairs)

    # Each rotated channel is a multiple of itself plus a multiple of its partner.
    own = torch.arange(size, device="cpu")
    partners = torch.cat([own[: 2 * pairs].roll(pairs), own[2 * pairs :]])
    sources = torch.cat([own, partners])
    factors = torch.cat([cos, cos, ones, -sin, sin, torch.zeros_like(ones)], dim=1)
    first = moments.first[:, sources] * factors.mean(0)
    second = moments.second[:, sources][:, :, sources] * (factors.T @ factors / _POSITIONS)
    return _Moments(first.view(-1, 2, size).sum(1), second.view(-1, 2, size, 2, size).sum((1, 3)))


def _summed_over_peers(queries: Tensor, layer: LayerSpec, ranks: Ranks) -> Tensor:
    """Sums the queries' moments over the ranks that share a KV head, which must agree on its basis."""
    count = 1 if layer.shard is None else layer.shard.ranks_per_head
    if count == 1:
        return queries
    first = ranks.index // count * count
    return torch.stack(ranks.collect(queries)[first : first + count]).sum(0)


def _widened(weight: Tensor) -> Tensor:
    """The weight in float64, since the directions that matter have a millionth of the variance of others.

    Apple's GPUs lack that type, so their weights go to the CPU.
    """
    return (weight.cpu() if weight.is_mps else weight).detach().double()


def _outer(vectors: Tensor) -> Tensor:
    return vectors[:, :, None] * vectors[:, None, :]


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1)


def _with_ridge(matrices: Tensor) -> Tensor:
    """Adds a little to the diagonals, so that they are invertible even for a head whose weights are all zero."""
    size = matrices.size(1)
    ridge = (_RIDGE * _trace(matrices) / size).clamp(min=_RIDGE**2)
    return matrices + torch.diag_embed(ridge[:, None].expand(-1, size))


def _powers(matrices: Tensor, *exponents: float) -> list[Tensor]:
    """The matrices to each of these powers. They must be symmetric, with positive eigenvalues."""
    values, vectors = torch.linalg.eigh(matrices)
    return [(vectors * values[:, None] ** exponent) @ vectors.mT for exponent in exponents]
