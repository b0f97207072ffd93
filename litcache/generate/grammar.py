"""Constrained decoding: replies that follow a JSON schema, by llguidance."""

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

# With free whitespace, a small model may never write anything else.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_VOCABULARIES: WeakKeyDictionary[Tokenizer, "LLTokenizer"] = WeakKeyDictionary()
_LOCK = threading.Lock()


def read_schema(schema: Schema) -> str:
    """The JSON text of a schema, which is given as a dict, as JSON text, or as the path of a file."""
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
    """The bytes of each token, as llguidance needs them. That takes a moment to make, so it is kept."""
    from llguidance import LLTokenizer

    tokenizer = assets.require_tokenizer()
    with _LOCK:
        if tokenizer not in _VOCABULARIES:
            size = max(size, tokenizer.core.get_vocab_size())
            stop_ids = sorted(assets.stop_ids)
            try:
                _VOCABULARIES[tokenizer] = LLTokenizer(tokenizer.core.to_str(), size, stop_ids or None)
            except ValueError as error:
                raise LitCacheError(f"llguidance cannot read this model's tokenizer: {first_line(error)}.") from error
        return _VOCABULARIES[tokenizer]


class Grammar:
    """Tracks where one reply stands in its schema, and so which tokens may come next."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @classmethod
    def of(cls, schema: str, assets: TextAssets, vocab_size: int) -> "Grammar":
        """The grammar at the start of a reply. `schema` is JSON text."""
        from llguidance import LLMatcher

        if not assets.stop_ids:
            raise LitCacheError("json_schema needs an end-of-sequence token, and this model names none. Set one.")
        definition = _grammar_definition(schema)
        matcher = LLMatcher(vocabulary(assets, vocab_size), definition, log_level=0)
        _raise_if_failed(matcher)
        return cls(matcher)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for each token that the schema does not allow next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        _raise_if_failed(self._matcher)
        return np.where(allowed, logits, np.float32(-np.inf))

    def bitmask(self) -> bytes | None:
        """For sampling on a device: bit i % 8 of byte i // 8 says whether token i may come next. None allows all."""
        allowed = self._matcher.compute_bitmask()
        _raise_if_failed(self._matcher)
        return allowed

    def advance(self, token: int) -> None:
        """Moves past a token that the reply has taken."""
        self._matcher.consume_token(token)
        _raise_if_failed(self._matcher)


def _grammar_definition(schema: str) -> str:
    """The schema in llguidance's Lark syntax. Its own "x-guidance" options win over the defaults for whitespace."""
    parsed = json.loads(schema)
    own_options = parsed.get("x-guidance", {})
    if isinstance(own_options, dict):
        parsed["x-guidance"] = _WHITESPACE | own_options
    # Forced text would be tokenised, and a string such as "<think>" in it taken for a special token.
    return f'%llguidance {{"no_forcing": true}}\nstart: %json {json.dumps(parsed)}'


def _raise_if_failed(matcher: "LLMatcher") -> None:
    """A matcher raises no errors of its own, but keeps them until it is asked."""
    if not matcher.is_error():
        return
    reason = " ".join(matcher.get_error().split())[:200]
    if "coerce_one_of" in reason:
        reason = "it has a oneOf whose options overlap, so use anyOf"
    raise LitCacheError(f"json_schema cannot be followed: {reason}. Simplify or repair it.")
