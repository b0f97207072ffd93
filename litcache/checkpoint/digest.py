"""A digest of a checkpoint's weights, by which an adapter notices that its base has been replaced."""

import functools
import hashlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from litcache.checkpoint.weights import StoredWeights, base_parameters
from litcache.errors import LitCacheError
from litcache.gpt import GPT

_ROWS = 4


class FilesDigest:
    """The digest of the files that a model came from. Most models never need it, so it is read only when asked for."""

    def __init__(self, model: GPT, stored: StoredWeights) -> None:
        self._model = model
        self._stored = stored
        self._heights = _matrix_heights(model)  # now, since adapters and quantising change them

    @functools.cached_property
    def value(self) -> str:
        try:
            return _hash_rows(self._heights, lambda name, row: self._stored.read(name, row, row + 1))
        except LitCacheError:  # the files have been replaced or removed, and only the model still has their values
            return weights_digest(self._model)
        finally:
            self._stored.close()


def weights_digest(model: GPT) -> str:
    """The digest that the model's files will have, once it is saved."""
    return _hash_rows(_matrix_heights(model), lambda name, row: model.get_parameter(name).detach()[row])


def _matrix_heights(model: GPT) -> dict[str, int]:
    return {name: len(weight) for name, weight in base_parameters(model).items() if weight.ndim > 1}


def _hash_rows(heights: Mapping[str, int], read_row: Callable[[str, int], Tensor]) -> str:
    """Hashes a few rows of every matrix.

    The values are rounded to bfloat16, so a copy at that width or in other shards counts as the same. Adapters store
    the result, so it must not change.
    """
    digest = hashlib.sha256()
    for name, height in sorted(heights.items()):
        for index in range(_ROWS):
            values = read_row(name, index * (height - 1) // (_ROWS - 1))
            digest.update(values.to("cpu", torch.bfloat16).float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()
