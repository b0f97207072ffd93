"""The processes that run one model together. This module does not import PyTorch."""

import os
import re
import subprocess
import sys
import threading
import time
from typing import NoReturn

CHILDREN: list["subprocess.Popen[bytes]"] = []  # the ranks that this process has started
PARENT_VARIABLE = "LITCACHE_PARENT_PID"  # tells each of those which process started it
GIVEN_UP = threading.Event()  # this process has failed, so the others may never come to the teardown
INTERRUPTED = 130  # the exit status that a shell gives to a program which SIGINT has ended
LOST_RANK = "Another rank has died, so the run cannot go on. Look above for its error; if there is none, check memory."

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")  # as Fabric, torchrun and SLURM set them

_expected_processes = 1
_launched_rank: int | None = None
_owns_group = False


def expect_processes(count: int) -> None:
    """Notes how many processes the options ask for, before any has been launched or met."""
    global _expected_processes, _launched_rank
    _expected_processes = count
    _launched_rank = None


def note_rank(rank: int, made_group: bool) -> None:
    """Notes which process this has turned out to be, and whether the launch has made torch.distributed's group."""
    global _launched_rank, _owns_group
    _launched_rank = rank
    _owns_group = _owns_group or made_group


def owns_group() -> bool:
    """Whether litcache has made the default group, and so is the one to destroy it."""
    return _owns_group


def is_first_process() -> bool:
    """Whether this is the process that reads the input and prints the output.

    Job arrays and clusters also set rank variables for programs that run alone, so those count only if several
    processes were asked for, and only until the launch has settled the matter.
    """
    if _launched_rank is not None:
        return _launched_rank == 0
    if _expected_processes == 1 and not is_child_rank():
        return True
    return all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)


def is_child_rank() -> bool:
    """Whether another rank, rather than torchrun or SLURM, has started this process."""
    return os.environ.get(PARENT_VARIABLE) == str(os.getppid())


def is_lost_rank(error: RuntimeError) -> bool:
    """Whether the error is how gloo or NCCL says that another rank has gone."""
    return bool(re.search(r"Connection (closed|reset) by peer|Broken pipe|remote process exited", str(error)))


def wait_for_children(deadline: float) -> bool:
    """Kills the child ranks that have not ended by that `time.monotonic`. Returns whether all ended well."""
    statuses = []
    while CHILDREN:
        child = CHILDREN.pop()
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
        statuses.append(child.wait())
    return all(status == 0 for status in statuses)


def stop_children() -> None:
    """Kills the child ranks, for a run that has failed."""
    GIVEN_UP.set()
    wait_for_children(deadline=0)


def end_run(reason: str) -> NoReturn:
    """Ends this process and its children at once, from any thread."""
    print(f"litcache: {reason}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    stop_children()
    os._exit(1)
