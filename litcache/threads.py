"""How many CPU threads to compute on."""

import functools
import os

import torch

MAX_THREADS = 1024

_is_forked_child = False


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
