"""Starting processes through Lightning Fabric, so that none outlives a failure of another."""

import atexit
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments.lightning import LightningEnvironment

from litcache.errors import LitCacheError, first_line
from litcache.ranks import CHILDREN, LOST_RANK, PARENT_VARIABLE, is_child_rank, note_rank, stop_children

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 5  # for this process to notice a dead rank by itself, and end in good order
_FINISHING_SECONDS = 120


def launch_fabric(**options: Any) -> Fabric:
    """Returns a launched Fabric. Unless torchrun or SLURM has started the other processes, each runs this program."""
    if options["devices"] * options["num_nodes"] == 1:
        options["plugins"] = [LightningEnvironment()]  # or Fabric would hold this process to a SLURM job's settings
    with _quiet_fabric():
        try:
            fabric = Fabric(**options)
        except Exception as error:  # Fabric refuses with several types
            raise LitCacheError(f"Fabric cannot run so: {first_line(error)} Change the devices or strategy.") from error
        _check_program(fabric)
        _launch(fabric)
    note_rank(fabric.global_rank)
    if CHILDREN:
        atexit.register(_wait_for_children)
    atexit.register(_stop_gloo)
    return fabric


@contextmanager
def _quiet_fabric() -> Iterator[None]:
    """Keeps Fabric from announcing every step of the launch."""
    logger = logging.getLogger("lightning_fabric")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _launch(fabric: Fabric) -> None:
    """Launches with a thread on each side that watches the other, and takes the children over from Fabric."""
    if is_child_rank():
        threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    started = getattr(fabric.strategy.launcher, "procs", [])  # Fabric appends each child to this list
    if fabric.strategy.launcher is not None:
        os.environ[PARENT_VARIABLE] = str(os.getpid())
        threading.Thread(target=_watch_children, args=(started,), daemon=True).start()
    try:
        fabric.launch()
    except ValueError as error:
        raise LitCacheError(f"Fabric cannot run so: {first_line(error)}") from error
    finally:
        CHILDREN.extend(started)
        started.clear()  # or Fabric would kill this process too, before it can say why


def _stop_gloo() -> None:
    """Ends gloo's threads. One that frees a tensor while Python is shutting down would abort the process."""
    if dist.is_initialized() and dist.get_backend() == "gloo":  # Fabric does this only for NCCL
        dist.destroy_process_group()


def _wait_for_children() -> None:
    """Waits for the other ranks as this program exits. Their failure is its failure too."""
    if hasattr(sys, "last_value"):  # this one has failed, with a traceback that has said why
        stop_children(patience=1)
    elif not stop_children(patience=_FINISHING_SECONDS):
        print(f"litcache: Another rank failed, or was still running {_FINISHING_SECONDS} s later.", file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)


def _check_program(fabric: Fabric) -> None:
    environment = getattr(fabric.strategy, "cluster_environment", None)
    starts_the_others = environment is not None and not environment.creates_processes_externally
    is_script = hasattr(sys.modules["__main__"], "__file__")
    if starts_the_others and not is_script:
        raise LitCacheError("Several devices need a program that can be started again. Run it as a script.")


def _follow_parent(parent: int) -> None:
    """Ends this process when the rank that started it has gone."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _watch_children(starting: list["subprocess.Popen[bytes]"]) -> None:
    """Ends the run when a child fails.

    A collective on the CPU fails by itself when a peer dies, but one on a GPU would wait, as would the rendezvous.
    """
    while not any(child.poll() for child in (*starting, *CHILDREN)):
        time.sleep(_POLL_SECONDS)
    if not starting:
        time.sleep(_GRACE_SECONDS)
    print(f"litcache: {LOST_RANK}", file=sys.stderr, flush=True)
    CHILDREN.extend(starting)
    stop_children()
    os._exit(1)
