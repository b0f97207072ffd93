"""A sequence as a safetensors file. docs/formats.md describes the format."""

import json
import operator
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from litcache.caches.history import Compression, SequenceKey
from litcache.caches.layout import Layout, TensorKey
from litcache.caches.pool import Pool
from litcache.caches.saved_basis import BasisChange, basis_parts
from litcache.caches.saved_compression import read_segment, segment_tensors
from litcache.caches.segment import Segment
from litcache.caches.sequence import Checkpoint, SequenceState
from litcache.caches.shard import Place, part_of, whole_of
from litcache.collectives import Ranks
from litcache.errors import CacheError, LitCacheError, first_line
from litcache.files import replacing

FORMAT = "litcache.cache"
VERSION = 2  # a sequence that is not compressed, and has no basis for its keys, is written as version 1
ADAPTER_MARK = "+lora:"  # in a fingerprint, before the digest of a named adapter

_BASIS = "key_basis."


class ModelIdentity(NamedTuple):
    """What a file must agree with, to be this model's."""

    fingerprint: str
    vocab_size: int
    adapter: str | None = None  # the present name of the adapter that the fingerprint covers; files do not hold it


class LoadedCache(NamedTuple):
    """What `load` found in a file."""

    tokens: list[int]
    note: bytes
    compression: Compression | None
    adapter: str | None


def save(pool: Pool, key: SequenceKey, path: Path, model: ModelIdentity, ranks: Ranks, note: bytes = b"") -> None:
    """Writes one sequence, with the parts of all ranks. The note is the caller's: a chat keeps its messages there."""
    if key not in pool.sequences:
        raise CacheError(f"There is nothing to save to {path}: the sequence is empty. Feed it some tokens first.")
    sequence = pool.sequences[key]
    everyone = ranks.gather(_own_parts(sequence))
    problem = None
    if ranks.index == 0:
        names = {name for parts in everyone for name in parts}
        tensors = {name: whole_of([parts[name] for parts in everyone if name in parts]) for name in names}
        try:
            _write(sequence, tensors, path, model, note)
        except CacheError as error:
            problem = str(error)
    if problem := ranks.decide(problem):
        raise CacheError(problem)
    sequence.tentative = None


def _own_parts(sequence: SequenceState) -> dict[str, tuple[Tensor, Place]]:
    """This rank's part of each tensor, by its name in the file, and where it belongs in the whole."""
    layout = sequence.layout
    parts = {}

    def add(tensors: Iterable[tuple[TensorKey, Tensor]], length: int, prefix: str) -> None:
        for key, tensor in tensors:
            if not tensor.is_meta:
                place = layout.drivers[key.slot].place(key.name, length)
                parts[prefix + tensor_name(layout, key)] = (tensor.cpu(), place)

    add(sequence.storage.read(layout.keys, len(sequence), sequence.min_rewind_length), len(sequence), "")
    for length, checkpoint in sequence.checkpoints.items():
        add(checkpoint.tensors.items(), length, _checkpoint_prefix(length))
    for slot, state in enumerate(sequence.storage.states):
        if state.segments and state.segments[0].is_compressed:
            prefix = _compressed_prefix(layout, slot)
            parts |= {prefix + name: (tensor, {}) for name, tensor in segment_tensors(state.segments[0]).items()}
        parts |= {_basis_prefix(layout, slot) + name: part for name, part in basis_parts(state.layer).items()}
    return parts


def _write(sequence: SequenceState, tensors: dict[str, Tensor], path: Path, model: ModelIdentity, note: bytes) -> None:
    _check_replaceable(path)
    tensors["tokens"] = torch.tensor(sequence.tokens)
    if note:
        tensors["note"] = torch.frombuffer(bytearray(note), dtype=torch.uint8)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    by_use = sorted(sequence.checkpoints.values(), key=lambda checkpoint: checkpoint.last_used)
    facts: dict[str, object] = {
        "floor": sequence.min_rewind_length,
        "long_rope": sequence.long_rope,
        "checkpoints": [checkpoint.length for checkpoint in by_use],
    }
    if sequence.compression is not None:
        facts["compressed"] = {"length": sequence.compression.length, "method": sequence.compression.method}
    has_basis = any(name.startswith(_BASIS) for name in tensors)
    metadata = {
        "format": FORMAT,
        "version": "1" if sequence.compression is None and not has_basis else str(VERSION),
        "model": model.fingerprint,
        "cache": describe_cache(sequence.layout),
        "sequence": json.dumps(facts),
    }
    metadata["crc32"] = _checksum(metadata["sequence"], tensors)
    try:
        with replacing(path) as temporary:
            save_file(tensors, temporary, metadata)
    except SafetensorError as error:
        raise CacheError(f"Cannot write {path}: {first_line(error)}. Choose another path, or make room.") from error
    except LitCacheError as error:
        raise CacheError(str(error)) from error


def _check_replaceable(path: Path) -> None:
    """Refuses to overwrite anything but a saved cache: a mistyped path must not cost a document, or weights."""
    try:
        with path.open("rb") as file:
            start = file.read(2**20)
    except FileNotFoundError:
        return
    except OSError as error:
        raise CacheError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    is_saved_cache = start[8:9] == b"{" and FORMAT.encode() in start
    if start and not is_saved_cache:
        raise CacheError(f"{path} exists and is not a saved cache, so it is left alone. Choose another path.")


class _Contents(NamedTuple):
    """A file's sequence, checked, and cut down to this rank's parts."""

    tokens: list[int]
    min_rewind_length: int
    long_rope: bool
    tensors: dict[TensorKey, Tensor]
    checkpoints: list[Checkpoint]  # least recently used first
    compressed: dict[int, tuple[Segment, ...]]  # by slot
    compressed_length: int
    method: str  # of compression


def load(pool: Pool, key: SequenceKey, path: Path, model: ModelIdentity, ranks: Ranks) -> LoadedCache:
    """Replaces the key's sequence. The whole file is checked before anything changes."""
    if not path.is_file():
        raise CacheError(f"There is no saved cache at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_origin(pool.layout, metadata, path, model)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
        if _checksum(metadata["sequence"], tensors) != metadata["crc32"]:
            raise ValueError("its checksum does not match")
        contents = _unpack(pool.layout, metadata["sequence"], tensors, path, model)
        _change_basis(pool.layout, tensors, contents, path)
    except (SafetensorError, OSError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise CacheError(
            f"{path} is cut off, damaged, or not a saved cache ({first_line(error)}). Use another path, or delete it "
            "if it was a cache."
        ) from error

    if contents.compressed and (pool.fixed or ranks.count > 1):
        raise CacheError(f"{path} is compressed, which needs one device and storage that is not fixed. Load it so.")
    length = len(contents.tokens)
    with pool.replacing(key, length, shared=contents.compressed) as sequence:
        if contents.compressed:
            sequence.compression = pool.new_compression(contents.compressed_length, contents.method)
        sequence.storage.write(contents.tensors.items(), length)
        sequence.tokens = contents.tokens
        sequence.min_rewind_length = contents.min_rewind_length
        sequence.long_rope = contents.long_rope
        sequence.adapter = model.adapter
        for checkpoint in contents.checkpoints:
            sequence.checkpoints[checkpoint.length] = checkpoint
            pool.touch_checkpoint(sequence, checkpoint.length)
    note = tensors["note"].numpy().tobytes() if "note" in tensors else b""
    return LoadedCache(list(contents.tokens), note, sequence.compression, model.adapter)


def adapter_digest_in(path: Path) -> str | None:
    """The digest of the named adapter that computed a file's sequence. None also for a file that `load` refuses."""
    _, _, digest = _metadata_in(path).get("model", "").partition(ADAPTER_MARK)
    return digest or None


def cache_description(path: Path) -> str:
    """The strategies and options that a file was saved with. It is empty for a file that `load` would refuse."""
    return _metadata_in(path).get("cache", "")


def _metadata_in(path: Path) -> dict[str, str]:
    """A file's metadata, or nothing if it cannot be read."""
    if not path.is_file():
        return {}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def _check_origin(layout: Layout, metadata: Mapping[str, str], path: Path, model: ModelIdentity) -> None:
    if metadata.get("format") != FORMAT:
        raise CacheError(f"{path} is a safetensors file, but not a saved cache. Choose another path.")
    if int(metadata["version"]) > VERSION:
        raise CacheError(
            f"{path} has format version {metadata['version']}, newer than this litcache's {VERSION}. Upgrade litcache."
        )
    if metadata["model"] != model.fingerprint:
        raise CacheError(f"{path} was saved by another model, or other weights. Use that model, or another file.")
    theirs = metadata["cache"].split("; ")
    ours = describe_cache(layout).split("; ")
    if theirs != ours:
        differences = (pair for pair in zip(theirs, ours, strict=False) if pair[0] != pair[1])
        there, here = next(differences, (theirs[-1], ours[-1]))
        raise CacheError(
            f"{path} was saved with other cache options (block {there[:100]}; here, block {here[:100]}). "
            "Use the same cache options and precision, or another file."
        )


def _unpack(
    layout: Layout, description: str, tensors: Mapping[str, Tensor], path: Path, model: ModelIdentity
) -> _Contents:
    """Checks a file's lengths and tensors against the layout. Damage raises `ValueError` or `LookupError`."""
    facts = json.loads(description)
    tokens = tensors["tokens"].tolist()
    length = len(tokens)
    min_rewind_length = facts["floor"]
    if length > layout.max_length:
        raise CacheError(f"{path} holds {length} tokens, but max_seq_length is {layout.max_length}. Raise it.")
    if not tokens or not all(type(token) is int and 0 <= token < model.vocab_size for token in tokens):
        raise ValueError("its token ids are not this model's")
    windows_are_whole = layout.min_rewind_length(length) <= min_rewind_length <= length
    compression = facts.get("compressed", {"length": 0, "method": ""})
    compressed_length = operator.index(compression["length"])
    checkpoints_fit = all(max(1, compressed_length) <= saved <= length for saved in facts["checkpoints"])
    if not windows_are_whole or not checkpoints_fit or not 0 <= compressed_length <= length:
        raise ValueError("its lengths disagree")

    def own_part(key: TensorKey, length: int, min_rewind_length: int, prefix: str) -> Tensor:
        driver = layout.drivers[key.slot]
        name = prefix + tensor_name(layout, key)
        tensor = part_of(tensors[name], driver.place(key.name, length))
        like = driver.marks[key.name].tensor
        shape = driver.shape_in_file(key.name, length, min_rewind_length, compressed_length)
        fits = tensor.ndim == like.ndim if shape is None else tensor.shape == tuple(shape)
        if not fits or tensor.dtype != like.dtype:
            raise ValueError(f"{name} has the wrong shape or type")
        return tensor

    checkpoints = []
    for saved in facts["checkpoints"]:
        copies = {}
        for key in layout.overwritten:
            part = own_part(key, saved, saved, _checkpoint_prefix(saved))
            copies[key] = part.to(layout.drivers[key.slot].layer.device, copy=True)  # it outlives the file
        checkpoints.append(Checkpoint(saved, copies, is_from_file=True))
    live = {key: own_part(key, length, min_rewind_length, "") for key in layout.keys}
    return _Contents(
        tokens=tokens,
        min_rewind_length=min_rewind_length,
        long_rope=bool(facts["long_rope"]),
        tensors=live,
        checkpoints=checkpoints,
        compressed=_compressed_segments(layout, tensors, compressed_length) if compressed_length else {},
        compressed_length=compressed_length,
        method=str(compression["method"]),
    )


def _compressed_segments(layout: Layout, tensors: Mapping[str, Tensor], length: int) -> dict[int, tuple[Segment, ...]]:
    segments: dict[int, tuple[Segment, ...]] = {}
    for slot, driver in enumerate(layout.drivers):
        if driver.shares_segments:
            own = _under(_compressed_prefix(layout, slot), tensors)
            segments[slot] = (read_segment(own, driver, length),)
    return segments


def _change_basis(layout: Layout, tensors: Mapping[str, Tensor], contents: _Contents, path: Path) -> None:
    """Brings the contents' keys into the model's basis, in each slot where the file has another."""
    changes = {}
    for slot, driver in enumerate(layout.drivers):
        own = _under(_basis_prefix(layout, slot), tensors)
        if change := BasisChange.needed(driver, own):
            changes[slot] = change
    for slot, change in changes.items():
        change.change_tensors(slot, [contents.tensors, *(checkpoint.tensors for checkpoint in contents.checkpoints)])
        if slot in contents.compressed:
            contents.compressed[slot] = tuple(map(change.changed_segment, contents.compressed[slot]))
    if changes:
        warnings.warn(
            f"{path} has its keys quantised in another basis than this model now uses, so they are rounded again, and "
            "keep the error that they had. For the best accuracy, delete it and read the text afresh.",
            stacklevel=2,
        )


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names begin with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def tensor_name(layout: Layout, key: TensorKey) -> str:
    return f"layers.{_slot_name(layout, key.slot)}.{key.name}"


def _slot_name(layout: Layout, slot: int) -> str:
    layer = layout.drivers[slot].layer
    return f"{layer.index}.{layer.part}" if layer.part else str(layer.index)


def _compressed_prefix(layout: Layout, slot: int) -> str:
    return f"compressed.layers.{_slot_name(layout, slot)}."


def _basis_prefix(layout: Layout, slot: int) -> str:
    return f"{_BASIS}layers.{_slot_name(layout, slot)}."


def _checkpoint_prefix(length: int) -> str:
    return f"checkpoints.{length}."


def describe_cache(layout: Layout) -> str:
    """Each slot's strategy and options. A run of equal slots is given once, under the name of its first."""
    runs = []
    previous = None
    for slot, driver in enumerate(layout.drivers):
        options = driver.strategy.options()
        if driver.layer.kind == "attention":
            formats = dict.fromkeys(codec.format for codec in driver.layer.codecs)
            options = options | {"kv_dtype": "/".join(formats)}
        listed = ", ".join(f"{name}={value}" for name, value in sorted(options.items()))
        description = f"{driver.name}({listed})"
        if description != previous:
            runs.append(f"{_slot_name(layout, slot)}: {description}")
        previous = description
    return "; ".join(runs)


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
