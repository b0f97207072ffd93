"""A digest of a checkpoint's weights, by which an adapter notices that its base has been replaced."""

import hashlib

import torch

from litcache.checkpoint.weights import StoredWeights
from litcache.gpt import GPT

_ROWS = 4


def weights_digest(model: GPT, stored: StoredWeights | None) -> str:
    """Hashes a few rows of every matrix: those in the files, or with no `stored` those in the model.

    The values are rounded to bfloat16, so a copy at that width or in other shards counts as the same. Adapters store
    the result, so it must not change.
    """
    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        if weight.ndim < 2 or ".adapter." in name:
            continue
        for index in range(_ROWS):
            row = index * (len(weight) - 1) // (_ROWS - 1)
            values = weight.detach()[row] if stored is None else stored.read(name, row, row + 1)
            digest.update(values.to("cpu", torch.bfloat16).float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()
