"""The tensors of a model's own head for multi-token prediction (MTP). They are no part of the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from litcache.checkpoint.sources import TensorSource

_HEAD_TENSOR = re.compile(r"(?:model\.)?(?:language_model\.)?(mtp\..+)")


@dataclass(frozen=True)
class StoredMtp:
    """Where in a checkpoint's files its head is. Nothing is read until it is asked for.

    Attributes:
        names: From each tensor's name, which begins with "mtp.", to the one that the files use.
    """

    source: TensorSource
    names: Mapping[str, str]


def find_mtp(source: TensorSource) -> StoredMtp | None:
    """The head in these files, if they have one."""
    names = {match[1]: name for name in source.shapes if (match := _HEAD_TENSOR.fullmatch(name))}
    return StoredMtp(source, names) if names else None
