"""A model with all that comes with it: where it is from, its tokenizer, and its adapter."""

import contextlib
import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from litcache.adapters import folder as adapter_folder
from litcache.adapters import lora, named
from litcache.adapters.base import Adapter, BaseReference
from litcache.adapters.finding import find_files
from litcache.adapters.folder import BASE_FOLDER
from litcache.checkpoint.digest import FilesDigest, weights_digest
from litcache.checkpoint.family import Family
from litcache.checkpoint.filling import LOSSLESS, WeightSpec, fill
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, CONFIG_FILE, is_on_disk, locate_tokenizer
from litcache.checkpoint.load import OpenedModel
from litcache.checkpoint.mtp import StoredMtp, find_mtp
from litcache.checkpoint.quantizing import quantized_specs
from litcache.checkpoint.save import check_vacant, choose_family, config_to_save, save_model
from litcache.checkpoint.sources import open_safetensors_folder
from litcache.checkpoint.weights import StoredWeights, base_parameters
from litcache.errors import LitCacheError, check_number, suggestion
from litcache.files import as_path, replacing, staging
from litcache.gpt import GPT
from litcache.model.config import Config
from litcache.model.fingerprint import samples_of, set_origin
from litcache.model.origin import WeightSamples, sample_values
from litcache.text.assets import TextAssets
from litcache.text.tokenizer import TOKENIZER_FILE
from litcache.text.tokenizer_config import SETTINGS_FILE, TEMPLATE_FILE

_CPU = torch.device("cpu")


class _BaseFiles(NamedTuple):
    """What an adapter must record about the files that `LoadedModel.source` names."""

    revision: str | None
    digest: FilesDigest | str
    multimodal_class: str | None
    attention_scale: float


@dataclass
class LoadedModel:
    """A model together with what is needed to talk to it, to finish loading it and to save it.

    Attributes:
        family: Whose names a LoRA takes, and which layout saving tries first.
        source: The id or path from which the weights can be loaded again, or None if they are stored nowhere.
        untrained: Whether the weights are random.
        stored: The matrices' values, until `realize` reads them. Till then, the model's are on the meta device.
        quantize: How the weights have been rounded, if they have.
        named_assets: Each named adapter's own tokenizer, template and defaults, by its name.
        mtp: Its head for multi-token prediction, if its files have one. That stays in the files.
        skips_mtp: Whether its files have such a head in a layout that is not read.
    """

    model: GPT
    family: Family | None
    assets: TextAssets
    source: str | None
    untrained: bool
    adapter: Adapter | None = None
    stored: StoredWeights | None = None
    quantize: str | None = None
    named_assets: dict[str, TextAssets] = field(default_factory=dict)
    mtp: StoredMtp | None = None
    skips_mtp: bool = False
    _base_files: _BaseFiles | None = None
    _sampled: torch.Tensor | None = None  # values of the matrices, from when `source` was known to hold them

    @classmethod
    def open(
        cls,
        name: str | Path | Config,
        *,
        random: bool = False,
        tokenizer_dir: str | Path | None = None,
        token: str | None = None,
        dtype: torch.dtype | None = None,
        adapter: str | Path | None = None,
        revision: str | None = None,
        adapters: Mapping[str, str | Path] | None = None,
    ) -> "LoadedModel":
        """Finds and checks all the files, and reads all but the base's matrices. The arguments are `LLM.load`'s."""
        found = find_files(name, adapter, random=random, token=token, dtype=dtype, revision=revision)
        opened = found.opened
        model = opened.model
        assets = _read_assets(opened, found.adapter_folder, tokenizer_dir, token)
        loaded = cls(model, opened.family, assets, source=None, untrained=random, stored=opened.stored)
        loaded.mtp = opened.mtp
        loaded.skips_mtp = opened.skips_mtp

        digest = None
        if opened.stored is not None:
            loaded.source = _lasting_name(str(found.base))
            digest = FilesDigest(model, opened.stored)
            loaded._base_files = _BaseFiles(
                found.revision, digest, opened.multimodal_class, model.config.attention_scale
            )
            vectors = [name for name, weight in model.named_parameters() if weight.ndim < 2]
            fill(model, opened.stored, dict.fromkeys(vectors, WeightSpec()))
        if found.adapter_folder is not None:
            if model.weights_device.type == "meta":  # a dry run, which only needs to tokenise
                adapter_folder.adopt_vocabulary(opened, found.adapter_folder)
            else:
                loaded.adapter = adapter_folder.attach_adapter(opened, found.adapter_folder, digest)
        if adapters:
            named.check_default_gives_way(model, loaded.adapter)
        for adapter_name, place in (adapters or {}).items():
            try:
                folder = adapter_folder.find_adapter(place, token)
                named.attach_named(opened, adapter_name, folder, digest)
                loaded._add_named_assets(adapter_name, _read_assets(opened, folder, tokenizer_dir, token))
            except LitCacheError as error:
                raise LitCacheError(f"The adapter {adapter_name!r} cannot be loaded. {error}") from error
        return loaded

    def assets_of(self, adapter: str | None) -> TextAssets:
        """The tokenizer, template and defaults that go with a named adapter; for None, the model's."""
        if adapter is None:
            return self.assets
        if adapter not in self.named_assets:
            known = ", ".join(self.named_assets) or "none"
            raise LitCacheError(
                f"There is no adapter called {adapter[:100]!r}.{suggestion(adapter, self.named_assets)} "
                f"Names are given with adapters= or --adapters when loading, and this model has: {known}."
            )
        return self.named_assets[adapter]

    @property
    def has_codes(self) -> bool:
        """Whether any of the weights that have been read is quantised."""
        return any(weight.dtype == torch.uint8 for weight in self.model.parameters())

    def origin(self) -> WeightSamples:
        """What the fingerprint is made from: the whole model, with its weights as floats."""
        return samples_of(self.model, self.stored.pick if self.stored else None)

    def realize(
        self,
        quantize: str | None = None,
        shares: Mapping[str, WeightSpec] | None = None,
        device: torch.device = _CPU,
        *,
        as_floats: bool = False,
    ) -> None:
        """Reads what has not been read. With `shares`, it keeps only those parts of those weights.

        Weights that the files have as codes stay so, unless they are wanted `as_floats`.
        """
        self.check_source()
        keeps_codes = self.stored is not None and self.stored.has_codes and not as_floats
        if quantize and (keeps_codes or self.has_codes):
            warnings.warn(
                f"This model is quantised already, so {quantize} applies only to the weights that it has as floats.",
                stacklevel=1,
            )
        origin = self.origin() if (quantize or keeps_codes) and shares is None else None
        specs = {name: WeightSpec() for name, weight in self.model.named_parameters() if weight.is_meta}
        specs |= shares or {}
        if not as_floats:  # an adapter's own matrices stay floats, so that it can still be trained and saved
            specs = quantized_specs(self.model, self.stored, specs, quantize, exempt=self._adapters_matrices())
        fill(self.model, self.stored, specs, device)
        if quantize == LOSSLESS and not self.has_codes:
            warnings.warn("quantize='lossless' changed nothing: it is for bfloat16 values, on a CPU.", stacklevel=1)
        if self.stored is not None:
            self.stored.close()
        self.stored = None
        self.quantize = quantize or self.quantize
        self._sampled = self._sample()
        if origin:
            set_origin(self.model, origin, quantize)

    def set_source(self, source: str) -> None:
        """Notes that the model, as it is now, has been saved in this folder."""
        config = config_to_save(self.model, self.model.mha.scale)
        self.source = source
        self.family = choose_family(config, self.family)[0]
        self._base_files = self._describe_saved(config)
        if self.mtp is not None:  # from now on the earlier files may go
            with contextlib.suppress(LitCacheError):  # another rank may still be writing
                self.mtp = find_mtp(open_safetensors_folder(Path(source)), self.mtp.settings) or self.mtp
        self._sampled = self._sample()

    def check_source(self) -> None:
        """Forgets `source` if the user has changed the weights, so that no adapter names it. A cast is no change."""
        if self.source is not None and self._sampled is not None:
            now = self._sample()
            if now.shape != self._sampled.shape or not torch.allclose(now, self._sampled, rtol=2**-7, atol=1e-6):
                self.source = None

    def remove_adapter(self) -> None:
        """Takes off a new adapter again."""
        for module in list(self.model.modules()):
            if "adapter" in dict(module.named_children()):
                module.register_module("adapter", None)
        self.adapter = None

    def save(self, folder: Path) -> None:
        """Writes the model or, if it has one, its adapter, as a new folder."""
        self.check_source()
        self.require_whole("Saving", floats=self.adapter is None or self.source is None)
        if self.adapter is None:
            self._save_model(folder, config_to_save(self.model, self.model.mha.scale))
            return
        check_vacant(folder)
        with replacing(folder) as temporary:
            temporary.mkdir()
            files = self.assets.files() | self.adapter.files(self._ensure_base(temporary))
            for name, content in files.items():
                (temporary / name).write_bytes(content)

    def save_into(self, folder: Path) -> None:
        """Writes what `save` does into a folder that already has the files of a run."""
        with staging(folder, last=(CONFIG_FILE, ADAPTER_CONFIG_FILE)) as temporary:
            self.save(temporary)

    def merge(self) -> None:
        """Folds a LoRA into the weights, which are then stored nowhere."""
        if self.adapter is not None and self.adapter.method != "lora":
            raise LitCacheError(
                f"The method {self.adapter.method} adds modules that transformers does not have, so it cannot be "
                "merged. Run the folder with litcache, or train with lora or full."
            )
        self.realize(as_floats=True)
        self.require_whole("Merging", floats=True)
        lora.merge(self.model)
        self.adapter = None
        self.source = None

    def require_whole(self, action: str, *, floats: bool) -> None:
        """Refuses `action` for a model that is spread over devices, and with `floats` also for a quantised one."""
        if self.model.ranks.count > 1:
            raise LitCacheError(f"{action} needs the whole model, and this one is spread over devices. Load it again.")
        if floats and self.quantize:
            raise LitCacheError(f"{action} needs the weights as floats. Load the model without quantize.")
        if floats and self.has_codes:
            raise LitCacheError(
                f"{action} needs the weights as floats, and these are quantised. Load the original model, or the "
                "folder that `litcache export` makes of this one."
            )

    def _add_named_assets(self, name: str, assets: TextAssets) -> None:
        """Keeps a named adapter's assets. Most bring a copy of the base's large tokenizer, which is kept once."""
        files = assets.files()
        equal = (other for other in (self.assets, *self.named_assets.values()) if other.files() == files)
        self.named_assets[name] = next(equal, assets)

    def _ensure_base(self, folder: Path) -> BaseReference:
        """Says where an adapter's base is. One that is stored nowhere is first saved inside the adapter's folder."""
        if self.source is not None and self._base_files is not None:
            name = self.source
            files = self._base_files
        else:
            name = BASE_FOLDER
            config = config_to_save(self.model, self.model.config.attention_scale)
            self._save_model(folder / BASE_FOLDER, config)
            files = self._describe_saved(config)
        scale = self.model.mha.scale
        check_number("To be saved, mha.scale", scale, above=True)
        changed_scale = None if math.isclose(scale, files.attention_scale) else float(scale)
        digest = files.digest if isinstance(files.digest, str) else files.digest.value
        prefixes = self.family.peft_prefixes if self.family else None
        return BaseReference(name, files.revision, digest, files.multimodal_class, changed_scale, prefixes)

    def _describe_saved(self, config: Config) -> _BaseFiles:
        """Describes the files that the model has just been saved as, with this config."""
        digest = weights_digest(self.model)
        return _BaseFiles(revision=None, digest=digest, multimodal_class=None, attention_scale=config.attention_scale)

    def _adapters_matrices(self) -> Collection[str]:
        """The names of the base's matrices that the adapter has replaced by its own."""
        return self.adapter.replaced_matrices() if self.adapter else ()

    def _sample(self) -> torch.Tensor:
        """A few values of each matrix of the base."""
        replaced = self._adapters_matrices()
        samples = [torch.empty(0, device="cpu")]
        for name, weight in base_parameters(self.model).items():
            if weight.ndim > 1 and name not in replaced:
                samples.append(sample_values(weight, 8).cpu())
        return torch.cat(samples)

    def _save_model(self, folder: Path, config: Config) -> None:
        if self.skips_mtp:
            warnings.warn("The model is saved without its MTP head, since only Qwen's can be read.", stacklevel=2)
        save_model(self.model, config, folder, self.family, self.assets.token_ids(), self.assets.files(), self.mtp)


def _lasting_name(name: str) -> str:
    """A name that leads to the same model from any working directory."""
    if not is_on_disk(name):
        return name
    path = as_path(name)
    if path.is_file():  # it may be a link, as in the hub's cache, and the parts of a GGUF file go by their names
        return str(path.parent.resolve() / path.name)
    return str(path.resolve())


def _read_assets(
    opened: OpenedModel, adapter: Path | None, tokenizer_dir: str | Path | None, token: str | None
) -> TextAssets:
    """Reads the text assets. The tokenizer is the one in `tokenizer_dir`, else the adapter's, else the model's."""
    overlay = adapter if adapter and (adapter / TOKENIZER_FILE).exists() else None
    tokenizer_folder = overlay
    if tokenizer_dir is not None:
        tokenizer_folder = locate_tokenizer(tokenizer_dir, token)
    elif adapter and not overlay and any((adapter / file).exists() for file in (SETTINGS_FILE, TEMPLATE_FILE)):
        warnings.warn(
            f"{adapter} has no {TOKENIZER_FILE}, so the base model's tokenizer and chat template are used in place "
            "of its own. Save its tokenizer again with transformers, or give a tokenizer_dir.",
            stacklevel=1,
        )
    if opened.gguf_metadata is not None:
        return TextAssets.from_gguf(opened.gguf_metadata, opened.folder, tokenizer_folder, overlay)
    chat_template = None if overlay else opened.chat_template
    return TextAssets.read(opened.folder, tokenizer_folder, chat_template, overlay)
