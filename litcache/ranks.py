"""Which of a launch's processes this is, before PyTorch is imported."""

import os


def is_first_process() -> bool:
    """By the variables that Fabric, torchrun and SLURM set."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
