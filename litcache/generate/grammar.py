"""Replies that follow a JSON schema, by llguidance."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from litcache.errors import LitCacheError, first_line
from litcache.files import as_path, check_nesting, parse_json, read_json_object
from litcache.text.assets import TextAssets
from litcache.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any] | str | Path

_VOCABULARIES: WeakKeyDictionary[Tokenizer, "LLTokenizer"] = WeakKeyDictionary()
_LOCK = threading.Lock()


def read_schema(schema: Schema) -> str:
    """A dict, JSON text, or the path of a file."""
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        schema = parse_json(schema, "json_schema")
    elif isinstance(schema, str | Path):
        schema = read_json_object(as_path(schema))
    check_nesting(schema, "json_schema")
    try:
        return json.dumps({**schema}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise LitCacheError(f"json_schema must be a dict of plain data, its JSON or a file: {error}.") from error


def vocabulary(assets: TextAssets, size: int) -> "LLTokenizer":
    """Each token as bytes. It takes a moment to make, so it is kept."""
    from llguidance import LLTokenizer

    tokenizer = assets.require_tokenizer()
    with _LOCK:
        if tokenizer not in _VOCABULARIES:
            size, ends = max(size, tokenizer.core.get_vocab_size()), sorted(assets.stop_ids)
            try:
                _VOCABULARIES[tokenizer] = LLTokenizer(tokenizer.core.to_str(), size, ends or None)
            except ValueError as error:
                raise LitCacheError(f"llguidance cannot read this model's tokenizer: {first_line(error)}.") from error
        return _VOCABULARIES[tokenizer]


class Grammar:
    """Where one reply stands in its schema."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @classmethod
    def of(cls, schema: str, assets: TextAssets, vocab_size: int) -> "Grammar":
        from llguidance import LLMatcher

        if not assets.stop_ids:
            raise LitCacheError("json_schema needs an end-of-sequence token, and this model names none. Set one.")
        # With free whitespace, a small model may never write anything else.
        given, options = (
            json.loads(schema),
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        if isinstance(own := given.get("x-guidance", {}), dict):
            given["x-guidance"] = options | own
        # Forced text would be tokenised, and a string such as "<think>" in it taken for a special token.
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {json.dumps(given)}'
        return cls(LLMatcher(vocabulary(assets, vocab_size), grammar, log_level=0))._checked()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._checked()
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._checked()

    def _checked(self) -> "Grammar":
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:200]
            reason = "it has a oneOf whose options overlap, so use anyOf" if "coerce_one_of" in reason else reason
            raise LitCacheError(f"json_schema cannot be followed: {reason}. Simplify or repair it.")
        return self
