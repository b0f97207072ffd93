"""The processes that run one model together. This module does not import PyTorch."""

import os
import re
import subprocess
import time

CHILDREN: list["subprocess.Popen[bytes]"] = []  # the ranks that this process has started
LOST_RANK = "Another rank has died, so the run cannot go on. Look above for its error; if there is none, check memory."


def is_first_process() -> bool:
    """By the variables that Fabric, torchrun and SLURM set."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def is_lost_rank(error: RuntimeError) -> bool:
    """As gloo and NCCL put it."""
    return bool(re.search(r"Connection (closed|reset) by peer|Broken pipe|remote process exited", str(error)))


def stop_children(patience: float = 0) -> bool:
    """Returns whether all ended well by themselves."""
    deadline, well = time.monotonic() + patience, True
    while CHILDREN:
        child = CHILDREN.pop()
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
        well &= child.wait() == 0
    return well
