"""Fabric's names for precisions and accelerators. Importing Lightning itself would take seconds."""

import torch

from litcache.errors import LitCacheError, check_choice

# Mixed precision differs from true only in the float32 copy that training updates.
_PRECISIONS = {
    **dict.fromkeys(("32-true", "32"), torch.float32),
    **dict.fromkeys(("bf16-true", "bf16-mixed", "bf16"), torch.bfloat16),
    **dict.fromkeys(("16-true", "16-mixed", "16"), torch.float16),
}


def weight_dtype(precision: str | int | None) -> torch.dtype | None:
    if precision is None:
        return None
    check_choice("precision", str(precision), _PRECISIONS)
    return _PRECISIONS[str(precision)]


def choose_device(accelerator: str) -> torch.device:
    """MPS is never chosen unasked, since the CPU has kernels and MPS only the reference operators."""
    check_choice("accelerator", accelerator, ("auto", "cpu", "cuda", "mps"))
    if accelerator == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not torch.get_device_module(accelerator).is_available():
        raise LitCacheError(
            f"PyTorch finds no {accelerator} device here. Use accelerator 'cpu', or a PyTorch built for it."
        )
    return torch.device(accelerator)
