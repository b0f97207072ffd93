"""Starting processes through Lightning Fabric, so that none outlives a failure of another."""

import atexit
import logging
import os
import queue
import signal
import socket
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
from litcache.ranks import (
    CHILDREN,
    GIVEN_UP,
    INTERRUPTED,
    LOST_RANK,
    PARENT_VARIABLE,
    end_run,
    is_child_rank,
    note_rank,
    stop_children,
    wait_for_children,
)

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 5  # for this process to notice a dead rank by itself, and end in good order
_FINISHING_SECONDS = 120
_UNFINISHED = f"Another rank failed, or was still running {_FINISHING_SECONDS} s later."


def launch_fabric(**options: Any) -> Fabric:
    """Returns a launched Fabric. Unless torchrun or SLURM has started the other processes, each runs this program."""
    if options["devices"] * options["num_nodes"] == 1:
        options["plugins"] = [LightningEnvironment()]  # or Fabric would hold this process to a SLURM job's settings
    had_group = dist.is_initialized()
    with _quiet_fabric():
        try:
            fabric = Fabric(**options)
        except Exception as error:  # Fabric refuses with several types
            raise LitCacheError(f"Fabric cannot run so: {first_line(error)} Change the devices or strategy.") from error
        with _meeting_place(fabric, options["num_nodes"]):
            _launch(fabric)
    note_rank(fabric.global_rank, made_group=dist.is_initialized() and not had_group)
    if dist.is_initialized():
        atexit.register(_tear_down, _Alarm())  # later than Fabric's own for NCCL, and so it runs earlier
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


class _Alarm:
    """A timer that ends the run if a block of code takes too long. Its thread starts early, since at exit none may."""

    def __init__(self) -> None:
        self._setting: queue.SimpleQueue[tuple[float, str]] = queue.SimpleQueue()
        self._is_off = threading.Event()
        threading.Thread(target=self._wait, daemon=True).start()

    @contextmanager
    def after(self, seconds: float, reason: str) -> Iterator[None]:
        self._setting.put((seconds, reason))
        try:
            yield
        finally:
            self._is_off.set()

    def _wait(self) -> None:
        seconds, reason = self._setting.get()
        if not self._is_off.wait(seconds):
            end_run(reason)


def _tear_down(alarm: _Alarm) -> None:
    """Destroys the group as this program exits, and then waits for its children, whose failure is its own too.

    The order matters: under NCCL the teardown is a collective, so no child can end before its parent has come to it.
    """
    if hasattr(sys, "last_value") or GIVEN_UP.is_set():  # it has failed, and has said why
        wait_for_children(deadline=time.monotonic() + 1)
        with alarm.after(_GRACE_SECONDS, "Leaving without the other ranks."):
            _destroy_group()
    elif CHILDREN:
        deadline = time.monotonic() + _FINISHING_SECONDS
        with alarm.after(_FINISHING_SECONDS, _UNFINISHED):
            _destroy_group()
        if not wait_for_children(deadline):
            end_run(_UNFINISHED)
    else:
        _destroy_group()


def _destroy_group() -> None:
    """Destroys the group, and so ends gloo's threads: one that freed a tensor during shutdown would abort Python."""
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _meeting_place(fabric: Fabric, num_nodes: int) -> Iterator[None]:
    """For a process that starts the others: checks that they can meet, and keeps other machines out if none is due."""
    environment = getattr(fabric.strategy, "cluster_environment", None)
    store = None
    if environment is not None and not environment.creates_processes_externally:
        _check_launch(num_nodes)
        if num_nodes == 1 and environment.main_address in (_LOOPBACK, "localhost") and not dist.is_initialized():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            store = _loopback_store(environment.main_port)
    yield
    del store  # the group's own store keeps the server alive from here on


def _check_launch(num_nodes: int) -> None:
    """Refuses to start ranks that could not run this program, or could not find each other."""
    if not hasattr(sys.modules["__main__"], "__file__"):
        raise LitCacheError("Several devices need a program that can be started again. Run it as a script.")
    if num_nodes > 1 and "MASTER_PORT" not in os.environ:  # each node would pick its own, and wait for half an hour
        raise LitCacheError(
            f"num_nodes is {num_nodes}, but nothing says where the nodes meet. Start each with torchrun or SLURM, or "
            "set MASTER_ADDR, MASTER_PORT and NODE_RANK on each. For one machine, leave num_nodes out."
        )


def _loopback_store(port: int) -> object:
    """The server at which the ranks meet. `init_process_group` shares it, where its own would listen on every address.

    It asks for no key, and tells each rank where the others are, whose messages that rank then unpickles.
    """
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise LitCacheError(f"The ranks cannot meet at port {port}: {error}. Set MASTER_PORT to a free one.") from error
    return dist.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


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
    CHILDREN.extend(starting)
    if any(child.poll() in (INTERRUPTED, -signal.SIGINT) for child in starting):
        stop_children()  # it has said why; this rank got the Ctrl-C too, but cannot act on it inside the rendezvous
        os._exit(INTERRUPTED)
    end_run(LOST_RANK)
