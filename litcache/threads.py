"""How many CPU threads to compute on, and what becomes of threads and locks when the process forks."""

import _thread
import functools
import os
import weakref
from typing import NoReturn

import torch

from litcache.cores import online_cpus, physical_cores, quota_cores
from litcache.errors import LitCacheError

MAX_THREADS = 1024

# With any of these the user has chosen how many threads there are, or pinned them. Pinning narrows this thread's
# affinity, which then says nothing of the cores that the process may use.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
)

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


def fit_default_threads() -> None:
    """Lowers PyTorch's number of threads to the cores that this process can keep busy, unless the user chose it.

    PyTorch counts physical cores, but knows nothing of a quota, and without MKL nothing of the affinity. Threads
    beyond those spin while they wait, and so use up the time of the ones that work.
    """
    if not hasattr(os, "sched_getaffinity") or any(os.environ.get(name) for name in _THREAD_VARIABLES):
        return
    allowed = physical_cores(os.sched_getaffinity(0))
    usable = min(allowed, quota_cores() or allowed)
    current = torch.get_num_threads()
    # PyTorch does not tell whether its number was set, but by itself it picks one of these two.
    if current > usable and current in (allowed, physical_cores(online_cpus())):
        torch.set_num_threads(usable)


@functools.cache
def keep_forked_children_on_one_thread() -> None:
    """Limits every later fork to one thread: OpenMP's do not survive a fork, and a child would wait for them."""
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


# On import, so that a program's own `torch.set_num_threads` comes later and has the last word.
fit_default_threads()
