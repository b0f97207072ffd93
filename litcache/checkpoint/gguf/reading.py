"""From a GGUF file to a config, and to a model whose values are still in the file."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from litcache.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from litcache.checkpoint.gguf.files import GgufFiles
from litcache.checkpoint.gguf.header import damaged
from litcache.checkpoint.gguf.mtp import find_gguf_mtp
from litcache.checkpoint.gguf.parts import MTP_BLOCKS
from litcache.checkpoint.gguf.settings import FileFacts
from litcache.checkpoint.gguf.source import GgufSource, TensorView
from litcache.checkpoint.gguf.tensors import same_shape, tensor_table
from litcache.checkpoint.mtp import StoredMtp
from litcache.checkpoint.table import TableEntry
from litcache.checkpoint.weights import StoredWeights, listed, parameter_shapes
from litcache.errors import LitCacheError
from litcache.gpt import GPT

_OTHER_KINDS = {
    "adapter": "is a LoRA in llama.cpp's format. Give its base model, with the LoRA's PEFT folder as the adapter.",
    "mmproj": "is a projector for images or audio. Give the language model's file.",
    "imatrix": "is an importance matrix. Give a model's file.",
}
_ROTATED_WEIGHTS = "prism.hadamard."
_INPUT_NORMS = ("attn_norm.weight", "ffn_norm.weight", "output_norm.weight")
_MISMATCH = "Its tensors do not match its metadata, or the model is a variant that is not supported."


class GgufCheckpoint:
    """A model's file, whose header has been read and checked."""

    def __init__(self, path: Path) -> None:
        self.files = GgufFiles(path)
        self.architecture = self._find_architecture()
        self._shapes = {name: tensor.shape for name, tensor in self.files.tensors.items()}
        facts = FileFacts(self.architecture.name, self.files.metadata, self._shapes, self.files.values)
        with self._naming_the_file():
            self.config = self.architecture.read(facts)
        self.mtp_blocks: int = facts.get(MTP_BLOCKS, int, 0)
        self._settings_tensors = facts.vectors_read

    @torch.inference_mode(False)
    def plan(self, dtype: torch.dtype | None) -> tuple[GPT, StoredWeights]:
        """Builds the model on the meta device, and finds its values in the file."""
        with self._naming_the_file():
            self._check_not_larger_than_file()
            with torch.device("meta"):
                model = GPT(self.config)
            views = self._views(model)
        self._check_download_finished()
        source = GgufSource(self.files, views)
        entries = {name: TableEntry(view.arrangement.runs, view.shape) for name, view in views.items()}
        stored = StoredWeights(entries, source, {name: name for name in views})
        stored.set_types(model, dtype)
        if source.widened:
            changes = ", ".join(f"{kind} to {wider}" for kind, wider in sorted(source.widened.items()))
            warnings.warn(
                f"{self.files.path} has types that litcache has no kernel for, so they are rounded again, to wider "
                f"ones: {changes}. That takes time and memory. A file such as Q4_K_M or Q3_K_M runs as it is.",
                stacklevel=1,
            )
        return model.eval(), stored

    def mtp(self) -> StoredMtp | None:
        """The head for multi-token prediction, if the file has one that we can read."""
        is_readable = self.architecture.family.has_mtp and self.mtp_blocks == 1
        return find_gguf_mtp(self.files, self.config) if is_readable else None

    def _find_architecture(self) -> Architecture:
        metadata = self.files.metadata
        name = str(metadata.get("general.architecture"))[:60]
        kind = "mmproj" if name == "clip" else str(metadata.get("general.type"))
        if kind in _OTHER_KINDS:
            raise LitCacheError(f"{self.files.path} {_OTHER_KINDS[kind]}")
        if name not in ARCHITECTURES:
            raise LitCacheError(
                f"{self.files.path} has the architecture {name!r}, which is not supported. "
                f"These are: {', '.join(sorted(ARCHITECTURES))}."
            )
        if rotated := [key for key in metadata if key.startswith(_ROTATED_WEIGHTS)]:
            raise LitCacheError(f"{self.files.path} has {rotated[0]}: rotated weights are not supported.")
        return ARCHITECTURES[name]

    def _check_not_larger_than_file(self) -> None:
        """Refuses absurd sizes before the model is built, which takes time and memory even on the meta device."""
        longest = max(max(shape) for shape in self._shapes.values())
        for name in ("n_embd", "head_size", "global_head_size", "n_expert"):
            if getattr(self.config, name) > longest:
                raise LitCacheError(f"its {name} of {getattr(self.config, name)} is more than any tensor has.")

    def _check_download_finished(self) -> None:
        """Refuses a file whose download has not finished.

        Some downloaders give a file its full size at once, and what they have not yet fetched reads as zeros. Norms
        show that: they are small, they lie all through the file, and no working model has one of only zeros.
        """
        for name, tensor in self.files.tensors.items():
            if name.endswith(_INPUT_NORMS) and not self.files.row_bytes(name, 0, 1).any():
                raise damaged(tensor.file, f"{name} is all zeros, as when a download has not finished")

    def _views(self, model: GPT) -> dict[str, TensorView]:
        """Matches the file's tensors to the model's parameters. Every one of both must be used."""
        ours = parameter_shapes(model)
        views = {}
        for name, tensor in tensor_table(self.config, ours, self.architecture.style, self._shapes):
            if name not in self._shapes:
                raise LitCacheError(f"it lacks {name}. {_MISMATCH}")
            if not same_shape(self._shapes[name], tensor.shape):
                raise LitCacheError(f"{name} is {list(self._shapes[name])}, not {list(tensor.shape)}. {_MISMATCH}")
            shape = (tensor.rows, *ours[tensor.runs[0].target][1:])
            views[name] = TensorView(name, shape, tensor)
        unused = self._shapes.keys() - views.keys() - self._settings_tensors
        if unknown := [name for name in unused if not self._is_spare(name)]:
            raise LitCacheError(f"it has the unknown {listed(unknown)}. {_MISMATCH}")
        return views

    def _is_spare(self, name: str) -> bool:
        """Whether a tensor is of an MTP block, or one that llama.cpp does not use either."""
        match = re.fullmatch(r"blk\.([0-9]{1,4})\.(\w+)\b.*", name)
        if match is None:
            return False
        block_idx = int(match[1])
        if block_idx >= self.config.n_layer:
            return block_idx < self.config.n_layer + self.mtp_blocks
        if match[2] in ("attn_k", "attn_v", "attn_k_norm"):
            return block_idx in self.config.kv_sources
        return match[2] == "attn_kv_b" and f"blk.{block_idx}.attn_k_b.weight" in self._shapes

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except LitCacheError as error:
            raise LitCacheError(f"{self.files.path} cannot be loaded: {error}") from error
