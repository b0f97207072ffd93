"""A sequence as a safetensors file. docs/caches.md describes the format."""

import json
import zlib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from litcache.caches.pool import Pool
from litcache.caches.sequence import Checkpoint, Sequence
from litcache.caches.share import Place, part_of, whole_of
from litcache.caches.storage import Key
from litcache.errors import CacheError, LitCacheError, first_line
from litcache.files import replacing

FORMAT = "litcache.cache"
VERSION = 1


class Loaded(NamedTuple):
    length: int
    note: bytes


def save(pool: Pool, key: Hashable, path: Path, note: bytes = b"") -> None:
    """The note is the caller's: a chat keeps its messages there."""
    if key not in pool.sequences:
        raise CacheError(f"There is nothing to save to {path}: the sequence is empty. Feed it some tokens first.")
    sequence, ranks, problem = pool.sequences[key], pool.model.ranks, None
    live = sequence.storage.read(pool.layout.keys, len(sequence), sequence.floor)
    own = [(key, None, tensor) for key, tensor in live]
    saved = [(key, length, x) for length, copy in sequence.checkpoints.items() for key, x in copy.tensors.items()]
    parts = {_name(key, at): (x.cpu(), _place(pool, key, x)) for key, at, x in (*own, *saved) if not x.is_meta}
    if everyone := ranks.gather(parts):
        names = {name for each in everyone for name in each}
        try:
            _write(pool, sequence, {n: whole_of([x[n] for x in everyone if n in x]) for n in names}, path, note)
        except CacheError as error:
            problem = str(error)
    if problem := ranks.decide(problem):
        raise CacheError(problem)
    sequence.tentative = None


def _place(pool: Pool, key: Key, tensor: Tensor) -> Place:
    layer = pool.layout.layers[key[0]]
    return pool.layout.strategies[key[0]]._place(layer, key[1], tensor.shape) if layer._share else {}


def _write(pool: Pool, sequence: Sequence, tensors: dict[str, Tensor], path: Path, note: bytes) -> None:
    check_replaceable(path)
    tensors["tokens"] = torch.tensor(sequence.tokens)
    if note:
        tensors["note"] = torch.frombuffer(bytearray(note), dtype=torch.uint8)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    by_use = sorted(sequence.checkpoints.values(), key=lambda checkpoint: checkpoint.last_used)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model": pool.model.fingerprint(),
        "cache": _describe_cache(pool),
        "sequence": json.dumps(
            {"floor": sequence.floor, "long_rope": sequence.long_rope, "checkpoints": [c.length for c in by_use]}
        ),
    }
    metadata["crc32"] = _checksum(metadata["sequence"], tensors)
    try:
        with replacing(path) as temporary:
            save_file(tensors, temporary, metadata)
    except SafetensorError as error:
        raise CacheError(f"Cannot write {path}: {first_line(error)}. Choose another path, or make room.") from error
    except LitCacheError as error:
        raise CacheError(str(error)) from error


def check_replaceable(path: Path) -> None:
    """A mistyped path must not cost the user a document, or a model's weights."""
    try:
        with path.open("rb") as file:
            start = file.read(2**20)
    except FileNotFoundError:
        return
    except OSError as error:
        raise CacheError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    if start and not (start[8:9] == b"{" and FORMAT.encode() in start):
        raise CacheError(f"{path} exists and is not a saved cache, so it is left alone. Choose another path.")


def load(pool: Pool, key: Hashable, path: Path) -> Loaded:
    if not path.is_file():
        raise CacheError(f"There is no saved cache at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_origin(pool, metadata, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
        if _checksum(metadata["sequence"], tensors) != metadata["crc32"]:
            raise ValueError("its checksum does not match")
        sequence = _rebuild(pool, metadata["sequence"], tensors, path)
    except (SafetensorError, OSError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise CacheError(
            f"{path} is cut off, damaged, or not a saved cache ({first_line(error)}). Delete it, or use another path."
        ) from error
    pool.put(key, sequence)
    return Loaded(len(sequence), tensors["note"].numpy().tobytes() if "note" in tensors else b"")


def _name(key: Key, checkpoint: int | None = None) -> str:
    return ("" if checkpoint is None else f"checkpoints.{checkpoint}.") + "layers.{}.{}".format(*key)


def _describe_cache(pool: Pool) -> str:
    descriptions = []
    for layer, strategy in zip(pool.layout.layers, pool.layout.strategies, strict=True):
        formats = "/".join(dict.fromkeys(codec.format for codec in layer._codecs))
        options = strategy.options() | ({"kv_dtype": formats} if layer.kind == "attention" else {})
        listed = ", ".join(f"{name}={value}" for name, value in sorted(options.items()))
        descriptions.append(f"{strategy._saved_name()}({listed})")
    # Each run of equal layers once, under the index of its first.
    runs = [f"{i}: {text}" for i, text in enumerate(descriptions) if i == 0 or text != descriptions[i - 1]]
    return "; ".join(runs)


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _check_origin(pool: Pool, metadata: Mapping[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise CacheError(f"{path} is a safetensors file, but not a saved cache. Choose another path.")
    if int(metadata["version"]) > VERSION:
        raise CacheError(
            f"{path} has format version {metadata['version']}, newer than this litcache's {VERSION}. Upgrade litcache."
        )
    if metadata["model"] != pool.model.fingerprint():
        raise CacheError(f"{path} was saved by another model, or other weights. Use that model, or another file.")
    theirs, ours = metadata["cache"].split("; "), _describe_cache(pool).split("; ")
    if theirs != ours:
        there, here = next(((a, b) for a, b in zip(theirs, ours, strict=False) if a != b), (theirs[-1], ours[-1]))
        raise CacheError(
            f"{path} was saved with other cache options (block {there[:100]}; here, block {here[:100]}). "
            "Use the same cache options and precision, or another file."
        )


def _rebuild(pool: Pool, description: str, tensors: Mapping[str, Tensor], path: Path) -> Sequence:
    layout, facts, tokens = pool.layout, json.loads(description), tensors["tokens"].tolist()
    length, floor = len(tokens), facts["floor"]
    if length > layout.max_length:
        raise CacheError(f"{path} holds {length} tokens, but max_seq_length is {layout.max_length}. Raise it.")
    if not tokens or not all(type(token) is int and 0 <= token < pool.model.vocab_size for token in tokens):
        raise ValueError("its token ids are not this model's")
    if not layout.floor_after(length) <= floor <= length or not all(0 < n <= length for n in facts["checkpoints"]):
        raise ValueError("its lengths disagree")
    sequence = pool.new_sequence(length)

    def checked(keys: list[Key], length: int, floor: int, checkpoint: int | None = None) -> dict[Key, Tensor]:
        found = {}
        for key, like in sequence.storage.read(keys, length, floor):
            tensor = part_of(tensors[_name(key, checkpoint)], _place(pool, key, like))
            # A user's cache may size a mutable tensor by its capacity.
            exact = layout.strategies[key[0]]._has_kernels() or key in layout.append_only
            if (tensor.dtype, tensor.ndim) != (like.dtype, like.ndim) or (exact and tensor.shape != like.shape):
                raise ValueError(f"{_name(key, checkpoint)} has the wrong shape or type")
            found[key] = tensor.to(like.device, copy=checkpoint is not None)  # a checkpoint outlives the file
        return found

    sequence.storage.write(checked(layout.keys, length, floor).items(), length)
    sequence.tokens, sequence.floor, sequence.long_rope = tokens, floor, bool(facts["long_rope"])
    for n in facts["checkpoints"]:
        sequence.checkpoints[n] = Checkpoint(n, checked(layout.overwritten, n, n, checkpoint=n))
        pool.touch(sequence, n)
    return sequence
