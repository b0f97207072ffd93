"""The tensors of a model's own head for multi-token prediction (MTP). They are no part of the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from litcache.checkpoint.sources import TensorSource
from litcache.errors import LitCacheError

_HEAD_TENSOR = re.compile(r"(?:model\.)?(?:language_model\.)?(mtp\..+)")


@dataclass(frozen=True)
class StoredMtp:
    """Where in a checkpoint's files its head is. Nothing is read until it is asked for.

    Attributes:
        names: From each tensor's name, which begins with "mtp.", to the one that the files use.
        settings: What config.json says of the head, by which other libraries find it.
    """

    source: TensorSource
    names: Mapping[str, str]
    settings: Mapping[str, Any]

    def tensors(self) -> dict[str, Tensor]:
        """All of them as they are stored, by name. They may be views of the files."""
        tensors = {}
        try:
            for key, name in self.names.items():
                shape = self.source.shapes[name]
                if not shape or isinstance(self.source.dtypes[name], str):
                    raise LitCacheError(f"{name} in {self.source.path} is no vector or matrix of floats.")
                tensors[key] = self.source.read(name, 0, shape[0])
        finally:
            self.source.close()
        return tensors


def find_mtp(source: TensorSource, config_json: Mapping[str, Any]) -> StoredMtp | None:
    """The head in these files, if they have one."""
    names = {match[1]: name for name in source.shapes if (match := _HEAD_TENSOR.fullmatch(name))}
    text_config = config_json.get("text_config") or config_json
    settings = {key: value for key, value in text_config.items() if key.startswith("mtp_")}
    return StoredMtp(source, names, settings) if names else None
