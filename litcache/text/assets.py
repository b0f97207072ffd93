"""What a checkpoint brings for text beside its weights: tokenizer, stop tokens and sampling defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, is_integer
from litcache.files import decode_text, read_json_object
from litcache.text.gguf.reading import VocabularyReader
from litcache.text.tokenizer import TOKENIZER_FILE, Tokenizer
from litcache.text.tokenizer_config import (
    ADDED_TOKENS_FILE,
    DEFAULT_TEMPLATE,
    SETTINGS_FILE,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
)

_GENERATION_FILE = "generation_config.json"
_TOKENIZER_FILES = (TOKENIZER_FILE, SETTINGS_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE)


@dataclass
class TextAssets:
    """A model's tokenizer, if it has one, its generation_config.json, and the ids that end a reply."""

    tokenizer: Tokenizer | None = None
    generation_config: dict[str, Any] = field(default_factory=dict)
    stop_ids: frozenset[int] = frozenset()
    _tokenizer_files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(
        cls, folder: Path | None, tokenizer_folder: Path | None, chat_template: str | None, overlay: Path | None = None
    ) -> "TextAssets":
        """Reads the assets of the model in `folder`, which may have no tokenizer.

        Args:
            folder: The model's folder, if it has one.
            tokenizer_folder: Where to take the tokenizer from instead.
            chat_template: Replaces the tokenizer's templates.
            overlay: An adapter's folder, whose generation_config.json has the last word.
        """
        assets = cls()
        if folder is not None:
            for place in filter(None, (folder, overlay)):
                assets.generation_config |= read_json_object(place / _GENERATION_FILE, optional=True)
            assets.stop_ids = _configured_stop_ids(folder, assets.generation_config)
            if tokenizer_folder is None and (folder / TOKENIZER_FILE).exists():
                tokenizer_folder = folder
        if tokenizer_folder is not None:
            assets._read_tokenizer(tokenizer_folder, chat_template)
        return assets

    @classmethod
    def from_gguf(
        cls,
        metadata: Mapping[str, Any],
        source: object,
        tokenizer_folder: Path | None = None,
        overlay: Path | None = None,
    ) -> "TextAssets":
        """As `read`, from the metadata of the GGUF file that `source` names."""
        reader = VocabularyReader(metadata, source)
        assets = cls(generation_config=reader.generation_config())
        if overlay is not None:
            assets.generation_config |= read_json_object(overlay / _GENERATION_FILE, optional=True)
            assets.stop_ids = _configured_stop_ids(overlay, assets.generation_config)
        if tokenizer_folder is None:
            assets.tokenizer = reader.tokenizer()
        else:
            assets._read_tokenizer(tokenizer_folder, None)
        assets._stop_also_at(reader.stop_ids(assets.tokenizer))
        return assets

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise LitCacheError(
                f"This model has no {TOKENIZER_FILE}, so it takes and gives only token ids. Give a tokenizer_dir."
            )
        return self.tokenizer

    def token_ids(self) -> dict[str, Any]:
        """The special ids for a config.json. Left out, they would be a family's defaults, which may not exist here."""
        ends = sorted(self.stop_ids)
        return {
            "bos_token_id": self.tokenizer.bos_id if self.tokenizer else None,
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
            "pad_token_id": None,
        }

    def files(self) -> dict[str, bytes]:
        """The files from which `read` gives the same again, by name."""
        generation = {**self.generation_config, "eos_token_id": self.token_ids()["eos_token_id"]}
        generation.pop("_from_model_config", None)
        if self.tokenizer is not None and not self._tokenizer_files:
            self._tokenizer_files = _files_of(self.tokenizer)
        files = self._tokenizer_files | {_GENERATION_FILE: json.dumps(generation, indent=2).encode()}
        return files | self._template_files()

    def _read_tokenizer(self, folder: Path, chat_template: str | None) -> None:
        self.tokenizer = Tokenizer(folder)
        if chat_template is not None:
            self.tokenizer.set_bare_template(chat_template)
        self._stop_also_at(self.tokenizer.end_ids)
        paths = [folder / name for name in _TOKENIZER_FILES]
        self._tokenizer_files = {path.name: path.read_bytes() for path in paths if path.exists()}

    def _stop_also_at(self, ids: frozenset[int]) -> None:
        self.stop_ids |= ids
        if self.tokenizer is not None:
            self.tokenizer.end_ids = self.stop_ids

    def _template_files(self) -> dict[str, bytes]:
        """The file with the chat templates. One gets a file of its own; several go in tokenizer_config.json."""
        tokenizer = self.tokenizer
        if tokenizer is None or tokenizer.chat_template is None:
            return {}
        if not (tokenizer.chat_template and tokenizer.other_templates):
            return {TEMPLATE_FILE: tokenizer.chat_template.encode()}
        templates = {DEFAULT_TEMPLATE: tokenizer.chat_template, **tokenizer.other_templates}
        settings = json.loads(decode_text(self._tokenizer_files.get(SETTINGS_FILE, b"{}"), SETTINGS_FILE))
        settings["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
        return {SETTINGS_FILE: json.dumps(settings, indent=2).encode()}


def _files_of(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Makes the files of a tokenizer that was not read from a folder, such as a GGUF file's."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.named_tokens}
    return {TOKENIZER_FILE: tokenizer.core.to_str().encode(), SETTINGS_FILE: json.dumps(settings, indent=2).encode()}


def _configured_stop_ids(folder: Path, generation_config: dict[str, Any]) -> frozenset[int]:
    """Every eos_token_id in a model's configs. They often disagree, and a reply may end with any of them."""
    config = read_json_object(folder / "config.json", optional=True)
    ends: list[Any] = []
    for source in (config, config.get("text_config") or {}, generation_config):
        given = source.get("eos_token_id")
        ends += given if isinstance(given, list) else [given]
    ids = [end for end in ends if end is not None]
    if not all(map(is_integer, ids)):
        raise LitCacheError(f"An eos_token_id in {folder} is not a token id or a list of them. Repair it.")
    return frozenset(ids)
