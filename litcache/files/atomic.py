"""Writing so that a reader, or a kill, never finds half a file.

What is being written lies in a hidden scratch folder, whose writer holds a lock on it. The system releases that lock
however the writer ends, so the next write in the same place can tell what was abandoned, and remove it.
"""

import errno
import glob
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from litcache.errors import LitCacheError, first_line

_SCRATCH_NAME = "litcache"
_LOCK = "lock"
_CONTENTS = "contents"  # made only once the lock is held
_UNLOCKED_SECONDS = 3600  # how long a temporary that has no lock may lie unchanged
_CONFIG_FILES = ("config.json", "adapter_config.json")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path for a file or a folder, which takes the place of `path` only once it is whole and on disk.

    A folder that is already there, which must be empty, stays: it may be the working directory or a mount point. The
    files move into it, and last of all the config, without which nothing loads the rest.
    """
    path = path.resolve()
    with _explaining(path):
        is_folder = path.is_dir()
        _remove_abandoned(path.parent, path.name)
        with _scratch(path if is_folder else path.parent) as scratch:
            temporary = scratch / _CONTENTS / (path.name or _CONTENTS)
            yield temporary
            _flush(temporary)
            if not (is_folder and temporary.is_dir()):
                temporary.replace(path)
            elif any(entry != scratch for entry in path.iterdir()):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
            else:
                _move_files(temporary, path, _CONFIG_FILES)


@contextmanager
def staging(folder: Path, last: Collection[str]) -> Iterator[Path]:
    """Yields a path for a folder, whose files then move into `folder` one by one, and those named `last` last."""
    with _explaining(folder), _scratch(folder) as scratch:
        temporary = scratch / _CONTENTS / _CONTENTS
        yield temporary
        _flush(temporary)
        _move_files(temporary, folder, last)


def check_writable(path: Path) -> None:
    """Refuses now a file that `replacing` would fail to write after long work. It leaves nothing behind."""
    with _explaining(path):
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        nearest = next(folder for folder in path.resolve().parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def is_vacant(folder: Path) -> bool:
    """Whether it is missing, or is an empty folder once what killed writers left in it is removed."""
    if not folder.is_dir():
        return not folder.exists()
    with _explaining(folder):
        _remove_abandoned(folder, _SCRATCH_NAME)
        return not any(folder.iterdir())


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or first_line(error)
        raise LitCacheError(f"Cannot write {path}: {reason}. Choose another path, or make room.") from error


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, locked while it is in use and removed afterwards."""
    _remove_abandoned(parent, _SCRATCH_NAME)
    scratch = parent / f".{_SCRATCH_NAME}.{secrets.token_hex(4)}.tmp"
    scratch.mkdir(parents=True)
    lock = FileLock(scratch / _LOCK)
    try:
        with suppress(OSError, NotImplementedError):  # where locks do not work, nobody can take this one either
            lock.acquire()
        (scratch / _CONTENTS).mkdir()
        yield scratch
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(parent: Path, name: str) -> None:
    """Removes the temporaries of this name that no writer is using.

    Version 0.1.0 named a temporary after its target, and did not lock it. Such a one is removed only when it is old.
    """
    pattern = f".{glob.escape(name)}.{'[0-9a-f]' * 8}.tmp"
    for temporary in list(parent.glob(pattern)):
        with suppress(OSError, NotImplementedError):  # it is in use, is another user's, or has just gone
            if (temporary / _CONTENTS).is_dir():
                with FileLock(temporary / _LOCK, timeout=0):
                    pass
            elif time.time() - temporary.stat().st_mtime < _UNLOCKED_SECONDS:
                continue
            if temporary.is_dir():
                shutil.rmtree(temporary)
            else:
                temporary.unlink()


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _flush(written: Path) -> None:
    for path in _files_in(written) if written.is_dir() else [written]:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _move_files(source: Path, folder: Path, last: Collection[str]) -> None:
    """Moves all files into `folder`. Those named in `last` come last, and among them the deepest first."""
    for file in sorted(_files_in(source), key=lambda file: (file.name in last, -len(file.parts))):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
