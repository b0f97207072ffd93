"""What version 2 of the saved cache adds for quantised keys: their basis, and the way from another to the model's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec
from litcache.caches.basis import KeyBasis
from litcache.caches.drivers import Driver
from litcache.caches.drivers.dense import DenseDriver
from litcache.caches.layout import TensorKey
from litcache.caches.segment import Segment
from litcache.caches.shard import Place, part_of
from litcache.caches.tail import Side

_TOLERANCE = 1e-4  # devices agree on a basis only up to rounding


def basis_parts(layer: LayerSpec) -> dict[str, tuple[Tensor, Place]]:
    """This rank's part of the slot's basis, if it has one, and where that belongs in the whole."""
    basis = layer.key_basis
    if basis is None:
        return {}
    return {"centres": (basis.centres.cpu(), _place(layer)), "matrices": (basis.for_keys.cpu(), _place(layer))}


class BasisChange:
    """Brings one slot of a file into the model's basis. That rounds its keys a second time."""

    def __init__(self, driver: Driver, old: KeyBasis, new: KeyBasis) -> None:
        self._layer = driver.layer
        self._evicts = driver.evicts
        self._old = old
        self._new = new

    @classmethod
    def needed(cls, driver: Driver, saved: Mapping[str, Tensor]) -> "BasisChange | None":
        """The change from the `saved` basis, or from the plain one if none was saved. None if that is the model's."""
        layer = driver.layer
        if not isinstance(driver, DenseDriver) or layer.device.type == "meta" or not (saved or layer.key_basis):
            return None
        plain = KeyBasis.plain(layer.key_heads, layer.key_size, layer.device)
        old = _read_basis(saved, layer) if saved else plain
        new = layer.key_basis or plain
        turn = old.for_queries.mT @ new.for_keys - torch.eye(layer.key_size, device=layer.device)
        shift = new.stored_keys(ops.REFERENCE, old.centres[None])
        return None if max(turn.abs().max(), shift.abs().max()) <= _TOLERANCE else cls(driver, old, new)

    def change_tensors(self, slot: int, copies: Sequence[dict[TensorKey, Tensor]]) -> None:
        """Replaces the slot's keys and queries in each copy of the state: the live one, and the checkpoints."""
        keys, scales, queries = (TensorKey(slot, name) for name in (*Side.KEYS.names, "queries"))
        for tensors in copies:
            if scales in tensors:
                tensors[keys], tensors[scales] = self._encoded_again(tensors[keys], tensors[scales])
            if self._evicts and queries in tensors:
                given = self._old.given_queries(tensors[queries].to(self._layer.device))
                tensors[queries] = self._new.stored_queries(ops.REFERENCE, given).contiguous()

    def changed_segment(self, segment: Segment) -> Segment:
        tensors = {name: segment.read(name) for name in segment.tensors}
        tensors["keys"], tensors["key_scales"] = self._encoded_again(tensors["keys"], tensors["key_scales"])
        held = segment.held()
        return Segment.from_entries({name: x[held] for name, x in tensors.items()}, segment.counts, segment.length)

    def _encoded_again(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The same keys as codes and scales in the new basis. All are [heads, entries, width]."""
        codec = self._layer.codecs[Side.KEYS]
        device = self._layer.device
        given = self._old.given_keys(codec.decode(codes.to(device), scales.to(device)).transpose(0, 1))
        new_codes, new_scales = codec.encode(self._new.stored_keys(ops.REFERENCE, given).transpose(0, 1))
        assert new_scales is not None
        return new_codes, new_scales


def _read_basis(saved: Mapping[str, Tensor], layer: LayerSpec) -> KeyBasis:
    """The inverse of `basis_parts`. Anything amiss raises a `ValueError` or a `LookupError`."""
    centres, matrices = (part_of(saved[name], _place(layer)) for name in ("centres", "matrices"))
    shape = (layer.key_heads, layer.key_size)
    fits = centres.shape == shape and matrices.shape == (*shape, layer.key_size) and layer.codecs[Side.KEYS].bits
    if not fits or not all(x.dtype == torch.float32 and x.isfinite().all() for x in (centres, matrices)):
        raise ValueError("the basis of its keys has the wrong shape or type")
    if (torch.linalg.matrix_rank(matrices.double()) < layer.key_size).any():
        raise ValueError("the basis of its keys has no inverse")
    return KeyBasis.of(centres, matrices, layer.device)


def _place(layer: LayerSpec) -> Place:
    return {} if layer.shard is None else {0: layer.shard.key_heads}
