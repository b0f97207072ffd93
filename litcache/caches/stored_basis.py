"""Into the basis that a slot stores its keys and values in, and back.

Floats are stored as they are given. Codes lose far less once outliers are spread out, so they are stored after a
Hadamard transform, or for keys in the layer's own `KeyBasis`, if it has one.
"""

from collections.abc import Callable

from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec
from litcache.caches.tail import Side


def change_basis(operators: ops.Operators, layer: LayerSpec, side: Side, x: Tensor) -> Tensor:
    """The Hadamard transform, if this side is stored as codes. It is its own inverse, and all that values need."""
    return operators.hadamard(x) if layer.codecs[side].bits else x


def stored_keys(operators: ops.Operators, layer: LayerSpec, k: Tensor) -> Tensor:
    """Keys, [tokens, heads, size], in the basis that they are stored in."""
    if layer.key_basis is None:
        return change_basis(operators, layer, Side.KEYS, k)
    return layer.key_basis.stored_keys(operators, k)


def stored_queries(operators: ops.Operators, layer: LayerSpec, q: Tensor) -> Tensor:
    """Queries, [tokens, heads, size], as they must be to meet stored keys."""
    if layer.key_basis is None:
        return change_basis(operators, layer, Side.KEYS, q)
    return layer.key_basis.stored_queries(operators, q)


def given_keys(layer: LayerSpec, stored: Tensor) -> Tensor:
    """The inverse of `stored_keys`."""
    if layer.key_basis is None:
        return change_basis(ops.REFERENCE, layer, Side.KEYS, stored)
    return layer.key_basis.given_keys(stored)


def given_queries(layer: LayerSpec, stored: Tensor) -> Tensor:
    """The inverse of `stored_queries`."""
    if layer.key_basis is None:
        return change_basis(ops.REFERENCE, layer, Side.KEYS, stored)
    return layer.key_basis.given_queries(stored)


def in_stored_basis(
    operators: ops.Operators,
    layer: LayerSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Calls `attend` in the basis that keys and values are stored in, and brings its output back."""
    q = stored_queries(operators, layer, q)
    k = stored_keys(operators, layer, k)
    v = change_basis(operators, layer, Side.VALUES, v)
    return change_basis(operators, layer, Side.VALUES, attend(q, k, v))


def queries_in_stored_basis(
    operators: ops.Operators, layer: LayerSpec, q: Tensor, attend: Callable[[Tensor], Tensor]
) -> Tensor:
    """The same for an `attend` that stores nothing."""
    return change_basis(operators, layer, Side.VALUES, attend(stored_queries(operators, layer, q)))
