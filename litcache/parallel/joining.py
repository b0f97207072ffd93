"""Counting the devices, and launching or meeting a process for each."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from litcache.errors import LitCacheError, check_integer


def count_devices(device: torch.device, devices: int | str, num_nodes: int | None) -> tuple[int, int]:
    """On each node, and how many nodes. What is not given comes from torchrun or SLURM, or else is all there is."""
    available = torch.cuda.device_count() if device.type == "cuda" else 1
    launched = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE")
    each: Any = int(launched or available) if devices == "auto" else devices
    check_integer("devices", each)
    if device.type != "cpu" and each > available:
        raise LitCacheError(f"devices is {each}, but this machine has {available} of the type {device.type}. Lower it.")
    if num_nodes is None:
        num_nodes = max(1, int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1) // each)
    check_integer("num_nodes", num_nodes)
    return each, num_nodes


@functools.cache
def join(accelerator: str, devices: int, num_nodes: int) -> torch.device:
    """Launches the others, or meets them. Returns this process's device."""
    if dist.is_initialized():
        if dist.get_world_size() != devices * num_nodes:
            raise LitCacheError(f"This program already runs on {dist.get_world_size()} devices. Ask for that many.")
        return torch.device("cuda", torch.cuda.current_device()) if accelerator == "cuda" else torch.device(accelerator)

    from litcache.launching import launch_fabric  # Fabric is slow to import

    return launch_fabric(accelerator=accelerator, devices=devices, num_nodes=num_nodes, strategy="ddp").device
