"""A folder of tensor files that are all expendable: written in the background, checked, and kept within a budget.

Processes share it with no lock. A file is written under another name and then renamed, its name decides its contents,
and whatever is missing or damaged is simply not there.
"""

import os
import tempfile
import threading
import time
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from litcache.errors import LitCacheError, first_line

_MAX_PENDING_BYTES = 2**28  # beyond, whoever adds a file waits for the disk
_SLACK = 1 / 32  # the share of the budget that is freed in addition, so that a full folder is not listed each time
_CHECKSUM_BYTES = 4
_TEMPORARY = ".tmp"
_ABANDONED_SECONDS = 600  # after which a temporary file is taken for a killed writer's


class _Pending(NamedTuple):
    """A file that is waiting to be written."""

    tensors: Mapping[str, Tensor]
    used_at: int
    nbytes: int


class _Listed(NamedTuple):
    """A file on disk."""

    used_at: int
    name: str
    nbytes: int


class BoundedFolder:
    """Holds files by name, and evicts those that were used longest ago. Only its constructor raises errors.

    A file's time of use, in nanoseconds, is kept as its time of modification.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._pending: dict[str, _Pending] = {}
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None
        self._writers: list[threading.Thread] = []  # that one, and any that have not quite ended
        self._has_warned = False
        make_private(path)

    def has(self, name: str) -> bool:
        return name in self._pending or os.path.exists(os.path.join(self._path, name))

    def read(self, name: str) -> Mapping[str, Tensor] | None:
        """A file's tensors, which must not be changed. One that cannot be read is removed, and gives None."""
        if (pending := self._pending.get(name)) is not None:
            return pending.tensors
        try:
            with (self._path / name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                contents = file.read(max(0, min(size, self._max_bytes) - _CHECKSUM_BYTES))
                if file.read(_CHECKSUM_BYTES + 1) == _checksum(name, contents):
                    return safetensors.torch.load(contents)
        except (OSError, SafetensorError):
            pass
        self.remove(name)
        return None

    def touch(self, name: str, used_at: int) -> bool:
        """Marks a file as used. Returns whether it is there."""
        if name in self._pending:
            return True
        try:
            os.utime(self._path / name, ns=(used_at, used_at))
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        with self._changed:
            self._pending.pop(name, None)
            self._changed.notify_all()
        with suppress(OSError):
            (self._path / name).unlink()

    def write_later(self, name: str, tensors: Mapping[str, Tensor], used_at: int) -> None:
        """Queues a file, whose tensors must not change any more. It can be read at once."""
        with self._changed:
            self._pending[name] = _Pending(tensors, used_at, sum(tensor.nbytes for tensor in tensors.values()))
            self._start_writer()
        self._wait(_MAX_PENDING_BYTES)

    def flush(self) -> None:
        """Returns once all files are on disk and the writer has ended, or Python could abort while it exits."""
        self._wait(pending_bytes=-1)
        for writer in self._writers:
            if writer is not threading.current_thread() and writer.is_alive():
                writer.join()

    def _wait(self, pending_bytes: int) -> None:
        """Returns once at most so many bytes are left to write."""

        def is_far_enough() -> bool:
            return not self._pending or sum(each.nbytes for each in self._pending.values()) <= pending_bytes

        with self._changed:
            while not is_far_enough() and self._is_writer_another_thread():
                self._changed.wait(timeout=1)
            if is_far_enough():
                return
        self._write_pending()

    def _is_writer_another_thread(self) -> bool:
        """Whether there is a writer that this thread can wait for.

        There is none in a forked child, or while Python exits. And a finaliser may bring the writer itself here.
        """
        writer = self._writer
        return writer is not None and writer is not threading.current_thread() and writer.is_alive()

    def _start_writer(self) -> None:
        if self._writer is None or not self._writer.is_alive():
            self._writer = threading.Thread(target=self._write_pending, name="litcache-disk", daemon=False)
            self._writers = [*(writer for writer in self._writers if writer.is_alive()), self._writer]
            with suppress(RuntimeError):  # Python is exiting, so `flush` will do the writing
                self._writer.start()

    def _write_pending(self) -> None:
        """Writes until nothing is left. Listing the folder first shows what other processes have added."""
        listed = self._list()
        while (first := self._first_pending()) is not None:
            name, pending = first
            try:
                self._write(name, pending, listed)
            except (OSError, MemoryError) as error:
                self._warn(error)
            finally:
                with self._changed:
                    self._pending.pop(name, None)
                    self._changed.notify_all()

    def _first_pending(self) -> tuple[str, _Pending] | None:
        with self._changed:
            if not self._pending and self._writer is threading.current_thread():
                self._writer = None
            return next(iter(self._pending.items()), None)

    def _write(self, name: str, pending: _Pending, listed: list[_Listed]) -> None:
        contents = safetensors.torch.save(dict(pending.tensors))
        new = _Listed(pending.used_at, name, len(contents) + _CHECKSUM_BYTES)
        if not self._make_way_for(new, listed):
            return
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may have been deleted since
        descriptor, temporary = tempfile.mkstemp(suffix=_TEMPORARY, dir=self._path)
        try:
            with open(descriptor, "wb") as file:
                file.write(contents)
                file.write(_checksum(name, contents))
            os.replace(temporary, self._path / name)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        listed.append(new)
        with suppress(OSError):
            os.utime(self._path / name, ns=(new.used_at, new.used_at))

    def _make_way_for(self, new: _Listed, listed: list[_Listed]) -> bool:
        """Removes files that were used longer ago than the new one, until that fits. Returns whether it does."""
        if sum(each.nbytes for each in listed) + new.nbytes <= self._max_bytes:
            return True
        listed[:] = sorted(self._list(), reverse=True)  # some may have been used or removed since
        total = sum(each.nbytes for each in listed)
        newer = sum(each.nbytes for each in listed if each.used_at > new.used_at)
        fits = newer + new.nbytes <= self._max_bytes
        target = max(newer, self._max_bytes * (1 - _SLACK) - new.nbytes) if fits else self._max_bytes
        while total > target:
            oldest = listed.pop()
            total -= oldest.nbytes
            with suppress(OSError):
                (self._path / oldest.name).unlink()
        return fits

    def _list(self) -> list[_Listed]:
        """The files that are there, once what killed writers have left is removed."""
        listed = []
        with suppress(OSError), os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(OSError):
                    facts = entry.stat(follow_symlinks=False)
                    if entry.name.endswith(_TEMPORARY) and time.time() - facts.st_mtime > _ABANDONED_SECONDS:
                        os.unlink(entry.path)
                    else:
                        listed.append(_Listed(facts.st_mtime_ns, entry.name, facts.st_size))
        return listed

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            reason = getattr(error, "strerror", None) or first_line(error)
            warnings.warn(
                f"Cannot write to {self._path} ({reason}), so some prompts will be computed again. Make room there, "
                "or lower cache_dir_bytes.",
                stacklevel=1,
            )


def make_private(path: Path) -> None:
    """Makes a folder that only this user can enter, or says why it cannot be had."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "getuid") and path.lstat().st_uid != os.getuid():
            raise LitCacheError(f"{path} belongs to another user. Give a cache_dir of your own.")
        path.chmod(0o700)
    except OSError as error:
        raise LitCacheError(f"Cannot keep a cache in {path}: {error.strerror}. Give another cache_dir.") from error


def _checksum(name: str, contents: bytes) -> bytes:
    """A checksum of the contents and the name, so that a file is of no use under another name."""
    return zlib.crc32(contents, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
