"""A model with all that comes with it: where it is from, its tokenizer, and its adapter."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from litcache.adapters import lora
from litcache.adapters.base import Adapter
from litcache.adapters.folder import BASE_FOLDER, attach_adapter, find_adapter, split_off_adapter
from litcache.checkpoint.family import Family
from litcache.checkpoint.filling import WeightSpec, fill
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, CONFIG_FILE, locate
from litcache.checkpoint.load import load_pretrained, load_random
from litcache.checkpoint.quantizing import quantized_specs
from litcache.checkpoint.save import check_vacant, config_to_save, save_model
from litcache.checkpoint.weights import StoredWeights
from litcache.errors import LitCacheError
from litcache.files import as_path, replacing, staging
from litcache.gpt import GPT
from litcache.model.config import Config
from litcache.model.fingerprint import samples_of, set_origin
from litcache.model.origin import WeightSamples, sample_values
from litcache.text.assets import TextAssets
from litcache.text.tokenizer import TOKENIZER_FILE


@dataclass
class LoadedModel:
    model: GPT
    family: Family | None
    assets: TextAssets
    source: str | None  # the id or path that the weights can be loaded from again, if there is one
    untrained: bool
    adapter: Adapter | None = None
    stored: StoredWeights | None = None  # until `realize`, the matrices are there, and on the meta device here
    quantize: str | None = None
    _sampled: torch.Tensor | None = None  # of the matrices, when `source` was known to hold them

    @classmethod
    def open(
        cls,
        name: str | Path | Config,
        random: bool = False,
        tokenizer_dir: str | Path | None = None,
        token: str | None = None,
        dtype: torch.dtype | None = None,
        adapter: str | Path | None = None,
    ) -> "LoadedModel":
        base, own_adapter = (name, None) if isinstance(name, Config) else split_off_adapter(name)
        if own_adapter and adapter is not None:
            raise LitCacheError(f"{name} is itself an adapter, and a model takes only one. Give its base model.")
        adapter = own_adapter or adapter
        folder = None if adapter is None else find_adapter(adapter, token)
        checkpoint = (load_random if random else load_pretrained)(base, token, dtype)
        overlay = folder if folder and (folder / TOKENIZER_FILE).exists() else None
        tokenizer_folder = overlay if tokenizer_dir is None else locate(tokenizer_dir, token, weights=False)
        assets = TextAssets.read(
            checkpoint.folder, tokenizer_folder, None if overlay else checkpoint.chat_template, overlay
        )
        path = as_path(str(base))
        source = None if random else str(path.resolve() if path.exists() else base)
        if checkpoint.stored is not None:
            fill(
                checkpoint.model,
                checkpoint.stored,
                {n: WeightSpec() for n, x in checkpoint.model.named_parameters() if x.ndim < 2},
            )
        without_values = checkpoint.model.transformer.ln_f.weight.is_meta
        attached = None if folder is None or without_values else attach_adapter(checkpoint, folder)
        return cls(checkpoint.model, checkpoint.family, assets, source, random, attached, checkpoint.stored)

    def origin(self) -> WeightSamples:
        """For the fingerprint: the whole model, with its weights as floats."""
        return samples_of(self.model, self.stored.pick if self.stored else None)

    def realize(self, quantize: str | None = None, shares: Mapping[str, WeightSpec] | None = None) -> None:
        """Reads what has not been read. With `shares`, it keeps only those parts of those weights."""
        self.check_source()
        origin = self.origin() if quantize and shares is None else None
        specs = {name: WeightSpec() for name, weight in self.model.named_parameters() if weight.is_meta} | dict(
            shares or {}
        )
        fill(self.model, self.stored, quantized_specs(self.model, specs, quantize) if quantize else specs)
        self.stored, self.quantize = None, quantize or self.quantize
        self.set_source(self.source)
        if origin:
            set_origin(self.model, origin, quantize)

    def set_source(self, source: str | None) -> None:
        self.source, self._sampled = source, self._sample()

    def check_source(self) -> None:
        """An adapter must not name a base whose weights the user has since replaced. A cast is no change."""
        if self.source is not None and self._sampled is not None:
            now = self._sample()
            if now.shape != self._sampled.shape or not torch.allclose(now, self._sampled, rtol=2**-7, atol=1e-6):
                self.source = None

    def remove_adapter(self) -> None:
        for module in list(self.model.modules()):
            if "adapter" in module._modules:
                module.register_module("adapter", None)
        self.adapter = None

    def save(self, folder: Path) -> None:
        """The model or, if it has one, its adapter, as a new folder."""
        self.check_source()
        self.require_whole("Saving", floats=self.adapter is None or self.source is None)
        if self.adapter is None:
            return self._save_model(folder)
        check_vacant(folder)
        with replacing(folder) as temporary:
            temporary.mkdir()
            if self.source is None:
                self._save_model(temporary / BASE_FOLDER)
            for name, content in (self.assets.files() | self.adapter.files(self.source or BASE_FOLDER)).items():
                (temporary / name).write_bytes(content)

    def save_into(self, folder: Path) -> None:
        """The same, beside the files of a run."""
        with staging(folder, last=(CONFIG_FILE, ADAPTER_CONFIG_FILE)) as temporary:
            self.save(temporary)

    def merge(self) -> None:
        if self.adapter is not None and self.adapter.method != "lora":
            raise LitCacheError(
                f"The method {self.adapter.method} adds modules that transformers does not have, so it cannot be "
                "merged. Run the folder with litcache, or train with lora or full."
            )
        self.realize()
        lora.merge(self.model)
        self.adapter = self.source = None

    def require_whole(self, action: str, floats: bool) -> None:
        if self.model.ranks.count > 1:
            raise LitCacheError(f"{action} needs the whole model, and this one is spread over devices. Load it again.")
        if floats and self.quantize:
            raise LitCacheError(f"{action} needs the weights as floats. Load the model without quantize.")

    def _sample(self) -> torch.Tensor:
        matrices = (x for name, x in self.model.named_parameters() if x.ndim > 1 and ".adapter." not in name)
        return torch.cat([sample_values(matrix, 8).cpu() for matrix in matrices])

    def _save_model(self, folder: Path) -> None:
        config = config_to_save(self.model, self.model.mha.scale)
        save_model(self.model, config, folder, self.family, self.assets.token_ids(), self.assets.files())
