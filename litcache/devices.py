"""Reads Lightning Fabric's names for precisions and accelerators, without the seconds that importing it takes."""

import torch

from litcache.errors import LitCacheError, check_choice

# Mixed precision differs from true only in the float32 copy that training updates.
_PRECISIONS = {
    "32-true": torch.float32,
    "32": torch.float32,
    "bf16-true": torch.bfloat16,
    "bf16-mixed": torch.bfloat16,
    "bf16": torch.bfloat16,
    "16-true": torch.float16,
    "16-mixed": torch.float16,
    "16": torch.float16,
}


def weight_dtype(precision: str | int | None) -> torch.dtype | None:
    """The type of the weights at this precision, or None if no precision is asked for."""
    if precision is None:
        return None
    check_choice("precision", str(precision), _PRECISIONS)
    return _PRECISIONS[str(precision)]


def choose_device(accelerator: str) -> torch.device:
    """The device that an accelerator's name stands for. "auto" is CUDA if there is one, and otherwise the CPU.

    MPS is never chosen unasked, since the CPU has kernels and MPS only the reference operators.
    """
    check_choice("accelerator", accelerator, ("auto", "cpu", "cuda", "mps"))
    if accelerator == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not torch.get_device_module(accelerator).is_available():
        raise LitCacheError(
            f"PyTorch finds no {accelerator} device here. Use accelerator 'cpu', or a PyTorch built for it."
        )
    return torch.device(accelerator)
