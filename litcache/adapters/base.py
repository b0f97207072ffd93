"""What LoRA, adapter and adapter v2 have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

SCALE_SETTING = "litcache_attention_scale"  # in adapter_config.json
DIGEST_ENTRY = "litcache_base_digest"  # in the metadata of the weights' file, where PEFT does not look


class Float32Module(nn.Module):
    """A module that moves with the model, but is never cast: rounding would erase small updates."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def uncast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(uncast, recurse)  # type: ignore[no-untyped-call]


class BaseReference(NamedTuple):
    """What an adapter's files say about the model that they belong to.

    Attributes:
        name: Its Hugging Face id or its path.
        revision: The branch, tag or commit that was asked for, if one was.
        digest: A hash of its weights, by which loading notices that they have been replaced.
        multimodal_class: transformers' class for it, if its files keep the text model under `language_model`.
        changed_scale: `mha.scale`, if that is not what the base's own files give.
        peft_prefixes: A prefix of the layout's names and the one that PEFT has in its place, if they differ.
    """

    name: str
    revision: str | None
    digest: str
    multimodal_class: str | None
    changed_scale: float | None
    peft_prefixes: tuple[str, str] | None = None

    def settings(self) -> dict[str, Any]:
        """The base's entries in adapter_config.json. PEFT rightly warns of the scale, since it cannot honour it."""
        settings: dict[str, Any] = {"base_model_name_or_path": self.name}
        if self.revision is not None:
            settings["revision"] = self.revision
        if self.changed_scale is not None:
            settings[SCALE_SETTING] = self.changed_scale
        return settings

    def metadata(self) -> dict[str, str]:
        """The base's entries in the metadata of adapter_model.safetensors."""
        return {DIGEST_ENTRY: self.digest}


class Adapter(ABC):
    """A handle on the modules that one method has attached to a model."""

    method: str

    @abstractmethod
    def parameters(self) -> list[nn.Parameter]:
        """The parameters that training changes."""

    @abstractmethod
    def files(self, base: BaseReference) -> dict[str, bytes]:
        """The contents of its folder, by file name. The config comes last, since it marks the folder as whole."""

    def replaced_matrices(self) -> Collection[str]:
        """The names of the model's own parameters that hold this adapter's values instead of the base's."""
        return ()
