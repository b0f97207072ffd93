"""Counting the devices, and launching or meeting a process for each."""

import functools
import os

import torch
import torch.distributed as dist

from litcache.errors import LitCacheError, check_integer
from litcache.ranks import is_child_rank


def count_devices(device: torch.device, devices: int | str, num_nodes: int | None) -> tuple[int, int]:
    """The devices on each node, and the nodes. What is not given comes from torchrun or SLURM, or is all there is."""
    available = torch.cuda.device_count() if device.type == "cuda" else 1
    if devices == "auto":
        devices = _launched_count("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE") or available
    check_integer("devices", devices)
    per_node = int(devices)
    if device.type != "cpu" and per_node > available:
        raise LitCacheError(
            f"devices is {per_node}, but this machine has {available} of the type {device.type}. Lower it."
        )
    if num_nodes is None:
        processes = _launched_count("WORLD_SIZE", "SLURM_NTASKS") or 1
        num_nodes = max(1, processes // per_node)
    check_integer("num_nodes", num_nodes)
    return per_node, num_nodes


def own_device(device: torch.device) -> torch.device:
    """Where a model goes that is not spread yet. Each of a run's processes takes its own GPU, rather than the first."""
    if device.type != "cuda":
        return device
    local_rank = None
    if is_child_rank() or "LOCAL_WORLD_SIZE" in os.environ:
        local_rank = os.environ.get("LOCAL_RANK")
    elif (_launched_count("WORLD_SIZE", "SLURM_NTASKS") or 1) > 1:
        local_rank = os.environ.get("SLURM_LOCALID")
    if local_rank is None or torch.cuda.current_device() > 0:  # the program has chosen one
        return device
    return torch.device("cuda", int(local_rank) % torch.cuda.device_count())


def _launched_count(torchrun_variable: str, slurm_variable: str) -> int | None:
    """A number that torchrun or SLURM has put in the environment, or None if neither has."""
    for name in (torchrun_variable, slurm_variable):
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal():
                raise LitCacheError(f"The environment's {name} must be a whole number, not {value!r}. Unset it.")
            return int(value)
    return None


@functools.cache
def join(accelerator: str, devices: int, num_nodes: int) -> torch.device:
    """Launches the other processes, or meets them. Returns this process's device."""
    if dist.is_initialized():
        if dist.get_world_size() != devices * num_nodes:
            raise LitCacheError(f"This program already runs on {dist.get_world_size()} devices. Ask for that many.")
        return torch.device("cuda", torch.cuda.current_device()) if accelerator == "cuda" else torch.device(accelerator)

    from litcache.launching import launch_fabric  # Fabric is slow to import

    return launch_fabric(accelerator=accelerator, devices=devices, num_nodes=num_nodes, strategy="ddp").device
