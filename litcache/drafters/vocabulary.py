"""A draft vocabulary: the only tokens that a drafter proposes, so that it needs only those rows of the head."""

import json
from collections.abc import Sequence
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

_ROWS_AT_ONCE = 1024  # of the head are widened to float32 while it is copied


def rows_of(head: Weight, vocabulary: Sequence[int], device: torch.device) -> Tensor:
    """A copy of the head's rows for these tokens, as floats."""
    ids = torch.tensor(vocabulary, device=device)
    rows = [ops.REFERENCE.lookup(head, part).to(head.dtype) for part in ids.split(_ROWS_AT_ONCE)]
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
