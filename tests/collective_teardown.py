"""The `litcache` command, with gloo made to end as NCCL does: no rank gets through the teardown alone."""

import atexit
import sys

import torch.distributed as dist

from litcache.cli import main

init, destroy = dist.init_process_group, dist.destroy_process_group


def destroy_together():
    if dist.is_initialized():
        dist.barrier()
        print("torn down", file=sys.stderr, flush=True)
        destroy()


def init_as_fabric_does_for_nccl(*arguments, **options):
    init(*arguments, **options)
    atexit.register(destroy_together)


dist.init_process_group, dist.destroy_process_group = init_as_fabric_does_for_nccl, destroy_together
sys.exit(main())
