"""A draft vocabulary: the only tokens that a drafter proposes, so that it needs only those rows of `lm_head`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from litcache import ops
from litcache.checkpoint.hub import DRAFT_VOCABULARY_FILE
from litcache.errors import LitCacheError, check_integer
from litcache.files import read_json_object
from litcache.ops.packed import Weight

FORMAT = "litcache.draft_vocabulary"
VERSION = 1

_ROWS_AT_ONCE = 1024  # of lm_head are widened to float32 while it is copied


class AdaptiveVocabulary:
    """A draft vocabulary that needs no training data, since it follows the text.

    BPE numbers its tokens roughly from frequent to rare, so the lowest ids are always in it. The spare places start
    with the highest ids, among which are the special tokens. They go to the other tokens that the text has, first
    in, first out.

    Attributes:
        tokens: The token in each place. The list is changed in place.
    """

    COMMON = 24_576
    SPARE = 8_192

    def __init__(self, model_vocab_size: int) -> None:
        self.tokens = [*range(self.COMMON), *range(model_vocab_size - self.SPARE, model_vocab_size)]
        self._members = set(self.tokens)
        self._admitted = 0

    @classmethod
    def if_worthwhile(cls, model_vocab_size: int) -> "AdaptiveVocabulary | None":
        """One that at least halves the rows of `lm_head`, or None."""
        return cls(model_vocab_size) if model_vocab_size >= 2 * (cls.COMMON + cls.SPARE) else None

    def admit(self, text: Iterable[int]) -> list[int]:
        """Takes in the tokens that it lacks, and returns the places that have changed."""
        changed = set()
        for token in text:
            if token in self._members:
                continue
            place = self.COMMON + self._admitted % self.SPARE
            self._members.remove(self.tokens[place])
            self._members.add(token)
            self.tokens[place] = token
            self._admitted += 1
            changed.add(place)
        return sorted(changed)


def rows_of(lm_head: Weight, vocabulary: Sequence[int], device: torch.device) -> Tensor:
    """A copy of the rows of `lm_head` for these tokens, as floats."""
    ids = torch.tensor(vocabulary, device=device)
    rows = [ops.REFERENCE.lookup(lm_head, part).to(lm_head.dtype) for part in ids.split(_ROWS_AT_ONCE)]
    return torch.cat(rows).detach()


def vocabulary_files(vocabulary: Sequence[int] | None) -> dict[str, bytes]:
    """Its part of a drafter's folder, by file name."""
    if vocabulary is None:
        return {}
    stored = {"format": FORMAT, "version": VERSION, "token_ids": list(vocabulary)}
    return {DRAFT_VOCABULARY_FILE: (json.dumps(stored) + "\n").encode()}


def read_vocabulary(folder: Path, size: int) -> list[int] | None:
    """The token ids that the drafter may propose, or None if it may propose all."""
    path = folder / DRAFT_VOCABULARY_FILE
    if not path.exists():
        return None
    stored = read_json_object(path)
    check_integer(f"In {path}, version", stored.get("version"))
    if stored["version"] > VERSION:
        raise LitCacheError(f"{path} has format version {stored['version']}, newer than {VERSION}. Upgrade litcache.")
    ids = stored.get("token_ids")
    if not isinstance(ids, list) or not ids or not all(type(token) is int and 0 <= token < size for token in ids):
        raise LitCacheError(f"In {path}, token_ids must list ids from 0 to {size - 1}. Repair it, or delete it.")
    return ids
