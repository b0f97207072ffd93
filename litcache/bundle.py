"""A model with all that comes with it: where it is from, its tokenizer, and its adapter."""

from dataclasses import dataclass
from pathlib import Path

import torch

from litcache.adapters import lora
from litcache.adapters.base import Adapter
from litcache.adapters.folder import BASE_FOLDER, attach_adapter, find_adapter, split_off_adapter
from litcache.checkpoint.family import Family
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, CONFIG_FILE, locate
from litcache.checkpoint.load import load_pretrained, load_random
from litcache.checkpoint.save import check_vacant, save_model
from litcache.errors import LitCacheError
from litcache.files import as_path, replacing, staging
from litcache.model.config import Config
from litcache.model.gpt import GPT
from litcache.text.assets import TextAssets
from litcache.text.tokenizer import TOKENIZER_FILE


@dataclass
class Bundle:
    model: GPT
    family: Family | None
    assets: TextAssets
    source: str | None  # the id or path that the weights can be loaded from again, if there is one
    untrained: bool
    adapter: Adapter | None = None

    @classmethod
    def open(
        cls,
        name: str | Path | Config,
        random: bool = False,
        tokenizer_dir: str | Path | None = None,
        token: str | None = None,
        dtype: torch.dtype | None = None,
        adapter: str | Path | None = None,
    ) -> "Bundle":
        base, own_adapter = (name, None) if isinstance(name, Config) else split_off_adapter(name)
        if own_adapter and adapter is not None:
            raise LitCacheError(f"{name} is itself an adapter, and a model takes only one. Give its base model.")
        adapter = own_adapter or adapter
        folder = None if adapter is None else find_adapter(adapter, token)
        loaded = (load_random if random else load_pretrained)(base, token, dtype)
        overlay = folder if folder and (folder / TOKENIZER_FILE).exists() else None
        tokenizer_folder = overlay if tokenizer_dir is None else locate(tokenizer_dir, token, weights=False)
        assets = TextAssets.read(loaded.folder, tokenizer_folder, None if overlay else loaded.chat_template, overlay)
        path = as_path(str(base))
        source = None if random else str(path.resolve() if path.exists() else base)
        attached = None if folder is None or loaded.model.lm_head.weight.is_meta else attach_adapter(loaded, folder)
        return cls(loaded.model, loaded.family, assets, source, random, attached)

    def save(self, folder: Path) -> None:
        """The model or, if it has one, its adapter, as a new folder."""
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
        lora.merge(self.model)
        self.adapter = self.source = None

    def _save_model(self, folder: Path) -> None:
        save_model(self.model, folder, self.family, self.assets.token_ids(), self.assets.files())
