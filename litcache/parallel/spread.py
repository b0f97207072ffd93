"""Spreading a model over devices by one of the two strategies."""

import atexit
import gc
import weakref

import torch

from litcache.collectives import Ranks
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.loading import LoadedModel
from litcache.model.fingerprint import set_origin
from litcache.parallel.joining import join
from litcache.parallel.sequential import check_block_count, keep_own_blocks
from litcache.parallel.tensor import ShardPlanner, check_rank_count
from litcache.ranks import owns_group

STRATEGIES = ("sequential", "tensor_parallel")


def spread(
    loaded: LoadedModel,
    accelerator: str,
    devices: int,
    num_nodes: int,
    strategy: str,
    quantize: str | None,
    shards_head: bool,
) -> torch.device:
    """Launches or meets the other ranks, leaves only this rank's share of the model, and returns its device.

    With `shards_head`, tensor parallelism also cuts the head by rows.
    """
    model = loaded.model
    if strategy == "sequential":
        check_block_count(model.config, devices * num_nodes)
    else:
        check_rank_count(model, devices * num_nodes)
    loaded.require_whole(f"The strategy {strategy}", floats=strategy == "tensor_parallel")

    device = join(accelerator, devices, num_nodes)
    ranks = Ranks.launched(allows_graphs=owns_group())  # a program may destroy a group of its own at any time
    origin = loaded.origin()
    if any(other != origin for other in ranks.collect(origin)):
        raise LitCacheError("The ranks have different weights. Load the same files, or seed a random model alike.")
    if any(other != model.adapter_digests for other in ranks.collect(model.adapter_digests)):
        raise LitCacheError("The ranks have different named adapters. Give each the same.")
    # Weights that have been read may fill the device already, so their share is cut on the CPU.
    place = torch.device("cpu") if loaded.stored is None else device
    if strategy == "sequential":
        keep_own_blocks(model, ranks)
        loaded.realize(quantize, {}, place)
    else:
        planner = ShardPlanner(model, ranks)
        if shards_head:
            planner.shard_head(model, loaded.stored)
        loaded.realize(quantize, planner.specs, place)
        planner.finish()
    model.requires_grad_(False)  # no gradient crosses between ranks
    model.ranks = ranks
    set_origin(model, origin, loaded.quantize)
    atexit.register(_free_graphs, weakref.ref(model))  # later than the teardown was, and so it runs earlier
    return device


def _free_graphs(reference: "weakref.ref[GPT]") -> None:
    """Frees a model's graphs at exit, since NCCL's teardown waits for every one that holds a collective."""
    model = reference()
    if model is not None and model.executor is not None:
        model.executor.runner.free_recordings()
    if torch.cuda.is_initialized():
        gc.collect()  # for any in a cycle of garbage
