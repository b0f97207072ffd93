"""Starting processes through Lightning Fabric, so that none outlives a failure of another."""

import atexit
import logging
import os
import subprocess
import sys
import threading
import time
from typing import Any

from lightning_fabric import Fabric

from litcache.errors import LitCacheError, first_line
from litcache.ranks import CHILDREN, LOST_RANK, stop_children

_PARENT = "LITCACHE_PARENT_PID"
_POLL_SECONDS, _GRACE_SECONDS = 0.2, 5
_FINISHING_SECONDS = 120


def launch_fabric(**options: Any) -> Fabric:
    """Unless torchrun or SLURM has started the other processes, each is this program again."""
    logger = logging.getLogger("lightning_fabric")
    level = logger.level
    logger.setLevel(logging.WARNING)  # it announces every step of the launch
    try:
        try:
            fabric = Fabric(**options)
        except Exception as error:  # Fabric refuses with several types
            raise LitCacheError(f"Fabric cannot run so: {first_line(error)} Change the devices or strategy.") from error
        _check_program(fabric)
        if os.environ.get(_PARENT) == str(os.getppid()):
            threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
        started = getattr(fabric.strategy.launcher, "procs", [])
        if fabric.strategy.launcher is not None:
            os.environ[_PARENT] = str(os.getpid())
            threading.Thread(target=_watch_children, args=(started,), daemon=True).start()
        try:
            fabric.launch()
        except ValueError as error:
            raise LitCacheError(f"Fabric cannot run so: {first_line(error)}") from error
        finally:
            CHILDREN.extend(started)
            started.clear()  # or Fabric would kill this process too, before it can say why
    finally:
        logger.setLevel(level)
    if CHILDREN:
        atexit.register(_wait_for_children)
    return fabric


def _wait_for_children() -> None:
    """Their failure is this program's too."""
    failed = hasattr(sys, "last_value")  # with a traceback, which has said why
    if not stop_children(1 if failed else _FINISHING_SECONDS) and not failed:
        print(f"litcache: Another rank failed, or was still running {_FINISHING_SECONDS} s later.", file=sys.stderr)
        sys.stdout.flush()
        os._exit(1)


def _check_program(fabric: Fabric) -> None:
    environment = getattr(fabric.strategy, "cluster_environment", None)
    if (
        environment
        and not environment.creates_processes_externally
        and not hasattr(sys.modules["__main__"], "__file__")
    ):
        raise LitCacheError("Several devices need a program that can be started again. Run it as a script.")


def _follow_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _watch_children(starting: list["subprocess.Popen[bytes]"]) -> None:
    """A collective on the CPU fails by itself when a peer dies. One on a GPU, or the rendezvous, would wait."""
    while not any(child.poll() for child in (*starting, *CHILDREN)):
        time.sleep(_POLL_SECONDS)
    time.sleep(0 if starting else _GRACE_SECONDS)
    print(f"litcache: {LOST_RANK}", file=sys.stderr, flush=True)
    CHILDREN.extend(starting)
    stop_children()
    os._exit(1)
