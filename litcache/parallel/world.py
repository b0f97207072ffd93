"""The launched processes, and what passes between them."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from litcache.errors import LitCacheError, check_integer
from litcache.ranks import LOST_RANK, Ranks, Value, is_lost_rank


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


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_lost_rank(error):
            raise LitCacheError(LOST_RANK) from error
        raise


class World(Ranks):
    def __init__(self) -> None:
        self.count, self.index = dist.get_world_size(), dist.get_rank()

    @_communicating()
    def decide(self, value: Value) -> Value:
        box = [value if self.index == 0 else None]
        dist.broadcast_object_list(box, src=0)
        return box[0]  # type: ignore[return-value]

    @_communicating()
    def collect(self, value: Value) -> list[Value]:
        values = [value] * self.count
        dist.all_gather_object(values, value)
        return values

    @_communicating()
    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.count if self.index == 0 else None
        dist.gather_object(value, values, dst=0)
        return values or []

    @_communicating()
    def summed(self, x: Tensor) -> Tensor:
        total = x.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total)
        return total.to(x.dtype)

    @_communicating()
    def sent_to_all(self, x: Tensor, source: int) -> Tensor:
        x = x.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(x, source)
        return x


class Neighbours:
    """The run of `count` adjacent ranks that this one is in. Every rank must make its own at the same time."""

    def __init__(self, count: int) -> None:
        self.count, self.index = count, dist.get_rank() % count
        self._group, _ = dist.new_subgroups(count)

    @_communicating()
    def stacked(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.count, *x.shape)
        dist.all_gather(list(parts.unbind()), x.contiguous(), self._group)
        return parts
