"""How many CPU threads to compute on, and what becomes of threads and locks when the process forks."""

import _thread
import functools
import os
import weakref
from typing import NoReturn

import torch

from litcache.errors import LitCacheError

MAX_THREADS = 1024

_is_forked_child = False
_model_locks: "weakref.WeakSet[ModelLock]" = weakref.WeakSet()


class ModelLock(_thread.RLock):  # type: ignore[misc]  # the stubs call it final, but CPython does not
    """A re-entrant lock that raises, rather than waits for ever, if its holder was lost in a fork."""

    def __init__(self) -> None:
        _model_locks.add(self)


class _LostLock(ModelLock):  # type: ignore[misc]
    """What a lock becomes in a forked child if another thread held it, and so may have left its work half done."""

    def __enter__(self, blocking: bool = True, timeout: float = -1) -> NoReturn:
        raise LitCacheError(
            "This process was forked while another thread was using the model. Load the model again here, or start "
            "processes with multiprocessing's 'spawn' method."
        )


def thread_count(requested: int | None) -> int:
    """What a model asks for, or else PyTorch's number. In a forked child it is always one."""
    if _is_forked_child:
        return 1
    return requested or torch.get_num_threads()


@functools.cache
def keep_forked_children_on_one_thread() -> None:
    """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_become_forked_child)


def _become_forked_child() -> None:
    global _is_forked_child
    _is_forked_child = True
    torch.set_num_threads(1)
    for lock in _model_locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock.__class__ = _LostLock  # in place, since the model, its caches and its session all refer to it
