"""What a checkpoint brings for text beside its weights: tokenizer, stop tokens and sampling defaults."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, is_integer
from litcache.files import read_json_object
from litcache.text.tokenizer import TOKENIZER_FILE, Tokenizer

_GENERATION_FILE = "generation_config.json"
_TOKENIZER_FILES = (TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json")


@dataclass
class TextAssets:
    tokenizer: Tokenizer | None = None
    generation_config: dict[str, Any] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    _tokenizer_files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(
        cls, folder: Path | None, tokenizer_folder: Path | None, chat_template: str | None, overlay: Path | None = None
    ) -> "TextAssets":
        """A model without a tokenizer still takes token ids. The `overlay`, an adapter's folder, has the last word."""
        assets, ends = cls(), list[Any]()
        if folder is not None:
            config = read_json_object(folder / "config.json", optional=True)
            for place in filter(None, (folder, overlay)):
                assets.generation_config |= read_json_object(place / _GENERATION_FILE, optional=True)
            # They often disagree, and a reply may end with any of them.
            for source in (config, config.get("text_config") or {}, assets.generation_config):
                given = source.get("eos_token_id")
                ends += given if isinstance(given, list) else [given]
            if not all(end is None or is_integer(end) for end in ends):
                raise LitCacheError(f"An eos_token_id in {folder} is not a token id or a list of them. Repair it.")
        if tokenizer_folder is None and folder is not None and (folder / TOKENIZER_FILE).exists():
            tokenizer_folder = folder
        if tokenizer_folder is not None:
            assets.tokenizer = tokenizer = Tokenizer(tokenizer_folder)
            if chat_template is not None:
                tokenizer.set_bare_template(chat_template)
            ends.append(tokenizer.eos_id)
            paths = (tokenizer_folder / name for name in _TOKENIZER_FILES)
            assets._tokenizer_files = {path.name: path.read_bytes() for path in paths if path.exists()}
        assets.stop_ids = frozenset(end for end in ends if end is not None)
        return assets

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise LitCacheError(
                f"This model has no {TOKENIZER_FILE}, so it takes and gives only token ids. Give a tokenizer_dir."
            )
        return self.tokenizer

    def token_ids(self) -> dict[str, Any]:
        """For a config.json. Left out, they would take a family's defaults, which may not be in the vocabulary."""
        first = self.tokenizer.bos_id if self.tokenizer else None
        ends = sorted(self.stop_ids)
        return {
            "bos_token_id": first,
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
            "pad_token_id": None,
        }

    def files(self) -> dict[str, bytes]:
        """What `read` needs to give the same again."""
        generation = {**self.generation_config, "eos_token_id": self.token_ids()["eos_token_id"]}
        generation.pop("_from_model_config", None)
        files = self._tokenizer_files | {_GENERATION_FILE: json.dumps(generation, indent=2).encode()}
        if self.tokenizer is not None and self.tokenizer.chat_template is not None:
            files["chat_template.jinja"] = self.tokenizer.chat_template.encode()
        return files
