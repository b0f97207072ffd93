"""Reading a LoRA from PEFT's files, so that the model gives the logits that it gives in PEFT."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from litcache.adapters.dora import DoRA, LayerReader
from litcache.adapters.lora import Pair, Target, adaptable_modules
from litcache.adapters.low_rank import LowRank
from litcache.adapters.peft import KEY_PREFIX, VERSION, VERSION_ENTRY, LoRA
from litcache.adapters.peft_settings import MERGE_IT, LoRASettings
from litcache.adapters.replaced import Replaced, is_tied, is_unchanged, replace_weights, stored_name
from litcache.checkpoint import layouts
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE
from litcache.checkpoint.load import OpenedModel
from litcache.checkpoint.sources import TensorSource
from litcache.checkpoint.weights import EMBEDDING, HEAD, listed, name_in_table, weight_table
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.model.adapting import Mixable
from litcache.model.layers import Embedding, Linear

_LORA_KEY = re.compile(r"(?P<module>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.default)?(\.weight)?")
# What PEFT's wrappers add to the name of a whole tensor.
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?:\.default)?(?=\.)")
_MAGNITUDE = "lora_magnitude_vector"
_CHECK_THE_MODEL = "Check that the adapter is for this model."


@dataclass
class _AdaptedModule:
    """The LoRA tensors of one module."""

    name_in_file: str
    keys: dict[str, str] = field(default_factory=dict)  # from a part, such as lora_A, to its key in the file


class LoRAFile:
    """The tensors of a LoRA's file, sorted by what they do to a model. Making it reads no values and changes nothing.

    Every tensor is used or the file is refused, apart from a vision tower's and those that PEFT itself leaves out.

    Attributes:
        vocab_size: The model's vocabulary once the adapter is attached.
    """

    def __init__(self, opened: OpenedModel, config: Mapping[str, Any], source: TensorSource) -> None:
        self._opened = opened
        self._source = source
        self._folder = source.path
        self._settings = LoRASettings(config, self._folder / ADAPTER_CONFIG_FILE)
        if source.metadata.get(VERSION_ENTRY, str(VERSION)) != str(VERSION):
            raise LitCacheError(f"{self._folder} has a format newer than version {VERSION}. Upgrade litcache.")

        self._adapted: dict[str, _AdaptedModule] = {}  # by the layout's name
        # The file's whole tensors, each as the layout's name for it and its key in the file. They are of two kinds.
        self._base_values: dict[str, str] = {}  # PEFT writes these over the base's own
        self._copies: dict[str, str] = {}  # these are of `modules_to_save`, and take the place of the base's modules
        self._saved_modules: set[str] = set()
        for key in sorted(source.shapes):
            self._classify(key)

        self._layout = opened.family.layout if opened.family else layouts.generic
        self._list_modules(opened.model.config.vocab_size)
        if VERSION_ENTRY in source.metadata and not self._adapted.keys() <= self._known.keys():
            self._layout = layouts.generic  # it was trained on a model of no family, which was then saved in one
            self._list_modules(opened.model.config.vocab_size)
        self._embedding = name_in_table(self._entries, EMBEDDING)
        self._head = name_in_table(self._entries, HEAD)
        self._stays_tied = is_tied(opened.model) and self._follow_tie()
        self.vocab_size = self._find_vocab_size()
        if self.vocab_size != opened.model.config.vocab_size:
            self._list_modules(self.vocab_size)

    def attach(self) -> LoRA:
        """Changes the model. Everything is checked first."""
        model = self._opened.model
        tensors = self.read_whole_tensors()
        pairs = self.read_pairs()
        replaced = Replaced({name: self._entries[name] for name in tensors}, self._saved_modules, self._settings.bias)
        if tensors:
            replace_weights(self._opened, replaced, tensors, self.vocab_size, self._stays_tied)
        lora = LoRA(model, pairs, self._known, self._settings.dropout, replaced)
        for name, adapter in with_magnitudes(self._opened, pairs, lora.low_ranks).items():
            model.get_submodule(name).adapter = adapter
        return lora

    def read_pairs(self) -> dict[str, Pair]:
        """The LoRA of each adapted module, by the layout's name for it."""
        return {name: self._read_pair(name) for name in self._targeted_modules()}

    def _layout_name(self, name: str) -> str | None:
        """The layout's name for one in the file, or None for a part that is skipped, as the base's is."""
        family = self._opened.family
        renamed = family.canonical_name(f"{name}.") if family else name
        return renamed and renamed.removesuffix(".").replace("language_model.", "")

    def _whole_keys(self) -> dict[str, str]:
        """The key in the file of each tensor that replaces one of the base's, by the layout's name."""
        return self._base_values | self._copies

    def _classify(self, key: str) -> None:
        """Notes a key of the file as a part of a LoRA, a saved module's copy, or a new value for the base."""
        name = key.removeprefix(KEY_PREFIX)
        lora_key = _LORA_KEY.fullmatch(name)
        name_in_file = lora_key["module"] if lora_key else _WRAPPER.sub("", name)
        layout_name = self._layout_name(name_in_file)
        if layout_name is None:
            return
        if lora_key:
            keys = self._adapted.setdefault(layout_name, _AdaptedModule(name_in_file)).keys
            if keys.setdefault(lora_key["part"], key) != key:
                raise LitCacheError(f"{self._folder} has both {keys[lora_key['part']]} and {key}. Remove one.")
            return
        wrappers = _WRAPPER.findall(name)
        saved_module = self._settings.saved_module(name_in_file)
        if saved_module and "original_module" not in wrappers:
            self._saved_modules.add(self._layout_name(saved_module) or saved_module)
            if not wrappers or layout_name not in self._copies:  # some files have it twice; PEFT reads the plain key
                self._copies[layout_name] = key
        elif "modules_to_save" not in wrappers or self._settings.ensure_weight_tying:
            self._base_values[layout_name] = key
        else:
            raise LitCacheError(f"{self._folder} has {key}, but modules_to_save does not name it. Restore its config.")

    def _list_modules(self, vocab_size: int) -> None:
        """Finds the tensors and the adaptable modules that the model has, with this vocabulary and a separate head."""
        with torch.device("meta"):
            plain = GPT(replace(self._opened.model.config, vocab_size=vocab_size, tie_embeddings=False))
        found = {name: self._source.shapes[key] for name, key in self._whole_keys().items()}
        self._entries = weight_table(plain, plain.config, self._layout, found)
        self._known = adaptable_modules(plain, self._entries)

    def _follow_tie(self) -> bool:
        """Gives a tied embedding and head what PEFT gives each, and returns whether they are still one tensor."""
        ends = (self._embedding, self._head)
        shared = self._base_values.get(self._head) or self._base_values.get(self._embedding)
        if self._settings.ensure_weight_tying and self._copies.keys() & ends:
            copy = self._copies.get(self._embedding) or self._copies[self._head]
            self._copies |= dict.fromkeys(ends, copy)
            self._saved_modules |= {name.removesuffix(".weight") for name in ends}
            return True
        if shared:
            self._base_values |= dict.fromkeys(ends, shared)
        return not self._copies.keys() & ends

    def _find_vocab_size(self) -> int:
        whole = self._whole_keys()
        base_size = self._opened.model.config.vocab_size

        def rows(name: str) -> int:
            return self._source.shapes[whole[name]][0] if name in whole else base_size

        in_embedding = rows(self._embedding)
        in_head = rows(self._head)
        if in_embedding != in_head:
            raise LitCacheError(
                f"{self._folder} leaves {in_embedding} tokens in the embedding and {in_head} in the head. "
                "Save it again with save_embedding_layers=True."
            )
        return in_head

    def _read(self, key: str) -> Tensor:
        if isinstance(self._source.dtypes[key], str):
            raise LitCacheError(f"{key} in {self._folder} is of type {self._source.dtypes[key]}. Save it as floats.")
        return self._source.read(key, 0, self._source.shapes[key][0])

    def read_whole_tensors(self) -> dict[str, Tensor]:
        """Reads the tensors that replace the base's, and leaves out mere copies of them."""
        tensors = {}
        for name, key in self._whole_keys().items():
            if name not in self._entries:
                raise self._no_place_for(key)
            entry = self._entries[name]
            if self._source.shapes[key] != entry.shape:
                raise LitCacheError(
                    f"{key} in {self._folder} is {list(self._source.shapes[key])}, where this model needs "
                    f"{list(entry.shape)}. {_CHECK_THE_MODEL}"
                )
            tensor = self._read(key)
            if name in self._copies or not is_unchanged(self._opened, entry, tensor):
                tensors[name] = tensor
        return tensors

    def _targeted_modules(self) -> list[str]:
        """The adapted modules, less any that the config does not target, as after an edit to switch some off."""
        targeted = []
        for name, module in self._adapted.items():
            if name not in self._known:
                raise self._no_place_for(min(module.keys.values()))
            follows_embedding = self._settings.ensure_weight_tying and f"{name}.weight" == self._head
            if follows_embedding or any(map(self._settings.is_targeted, (module.name_in_file, name))):
                targeted.append(name)
        if not targeted:
            raise LitCacheError(
                f"{self._folder} has no LoRA for the text model that its target_modules name. {_CHECK_THE_MODEL}"
            )
        if left_out := self._adapted.keys() - set(targeted):
            warnings.warn(
                f"{self._folder} has weights for {listed(left_out)}, which its config does not target. "
                "They are left out, as PEFT leaves them out.",
                stacklevel=1,
            )
        return targeted

    def _read_pair(self, name: str) -> Pair:
        module = self._adapted[name]
        target = self._known[name]
        rank, scale = self._settings.rank_and_scale(module.name_in_file)
        tensors = {part: self._read(key) for part, key in module.keys.items()}
        down, up = (tensors.pop(key.removesuffix(".weight"), torch.empty(0, 0)) for key in target.keys)
        if (down.shape, up.shape) != ((rank, target.inputs), (target.outputs, rank)):
            raise LitCacheError(
                f"{self._folder} has an A of {list(down.shape)} and a B of {list(up.shape)} for {name}, where this "
                f"model needs {[rank, target.inputs]} and {[target.outputs, rank]}. {_CHECK_THE_MODEL}"
            )
        pair = Pair.new(self._opened.model, target, target.runs, down, scale)
        pair.write_up(up)
        if self._settings.use_dora != (_MAGNITUDE in tensors):
            raise LitCacheError(
                f"{self._folder} has use_dora={self._settings.use_dora}, which does not fit its tensors for {name}. "
                "Restore its config."
            )
        if self._settings.use_dora:
            pair.write_magnitude(self._checked_magnitude(tensors.pop(_MAGNITUDE), name, target))
        if tensors:
            raise self._no_place_for(module.keys[min(tensors)])
        return pair

    def _checked_magnitude(self, magnitude: Tensor, name: str, target: Target) -> Tensor:
        if magnitude.shape != (target.outputs,):
            raise LitCacheError(
                f"{self._folder} has magnitudes of {list(magnitude.shape)} for {name}, where this model needs "
                f"{[target.outputs]}. {_CHECK_THE_MODEL}"
            )
        return magnitude

    def _no_place_for(self, key: str) -> LitCacheError:
        """The error for a tensor that has no place in the model, with the likeliest cause."""
        if self._settings.task_type != "CAUSAL_LM":
            return LitCacheError(
                f"{self._folder} has the task_type {str(self._settings.task_type)[:60]}, and so {key}, which a "
                "language model has no place for. Choose an adapter for CAUSAL_LM."
            )
        if re.search(r"(\.experts\.|conv1d\.).*lora_", key):
            return LitCacheError(
                f"{self._folder} has {key}, and LoRA on experts and on convolutions is not supported. {MERGE_IT}"
            )
        return LitCacheError(f"{self._folder} has {key}, for which this model has no place. {_CHECK_THE_MODEL}")


def with_magnitudes(
    opened: OpenedModel, pairs: Mapping[str, Pair], low_ranks: Mapping[str, LowRank]
) -> dict[str, Mixable]:
    """The LoRAs of our layers, by the layers' names, each turned into a DoRA if its pairs have magnitudes."""
    by_layer: dict[str, dict[int, nn.Parameter]] = {}
    for pair in pairs.values():
        for rows, magnitude in pair.magnitudes.items():
            by_layer.setdefault(rows.target, {})[rows.start] = magnitude
    parts: dict[str, Mixable] = dict(low_ranks)
    for name, magnitudes in by_layer.items():
        layer = opened.model.get_submodule(name)
        assert isinstance(layer, Linear | Embedding)
        reader = LayerReader(layer, stored_name(opened.model, f"{name}.weight"), opened.stored)
        parts[name] = DoRA(low_ranks[name], magnitudes, reader)
    return parts
