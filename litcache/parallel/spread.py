"""Spreading a model over devices by one of the two strategies."""

import torch

from litcache.errors import LitCacheError
from litcache.loading import LoadedModel
from litcache.model.fingerprint import set_origin
from litcache.parallel import sequential, tensor
from litcache.parallel.world import World, join

STRATEGIES = ("sequential", "tensor_parallel")


def spread(
    loaded: LoadedModel, accelerator: str, devices: int, num_nodes: int, strategy: str, quantize: str | None
) -> torch.device:
    """Leaves this rank's share on the CPU, and returns the device that it belongs on."""
    model = loaded.model
    _check_size(loaded, devices * num_nodes, strategy)
    loaded.require_whole(f"The strategy {strategy}", floats=strategy == "tensor_parallel")
    device = join(accelerator, devices, num_nodes)
    world = World() if strategy == "tensor_parallel" else sequential.Pipeline(model.config.n_layer)
    origin = loaded.origin()
    if any(other != origin for other in world.collect(origin)):
        raise LitCacheError("The ranks have different weights. Load the same files, or seed a random model alike.")
    if isinstance(world, sequential.Pipeline):
        sequential.keep_own_blocks(model, world)
        loaded.realize(quantize, {})
    else:
        cutter = tensor.Cutter(model, world)
        loaded.realize(quantize, cutter.forms)
        cutter.finish()
    model.requires_grad_(False)  # no gradient crosses between ranks
    model.ranks = world
    set_origin(model, origin, loaded.quantize)
    return device


def _check_size(loaded: LoadedModel, count: int, strategy: str) -> None:
    config = loaded.model.config
    if strategy == "sequential" and count > config.n_layer:
        raise LitCacheError(f"{config.n_layer} blocks cannot go on {count} devices. Use 1 to {config.n_layer}.")
    if strategy == "tensor_parallel" and not tensor.divides(config, count):
        sizes = [
            size for size in range(1, max(config.n_head, config.delta_value_heads) + 1) if tensor.divides(config, size)
        ]
        raise LitCacheError(
            f"This model's heads cannot be shared out over {count} devices. "
            f"With tensor_parallel use {', '.join(map(str, sizes))}, or use sequential."
        )
