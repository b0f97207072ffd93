"""The operators on a CUDA device: Triton kernels for short steps, and fused or chunked ones for long steps."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.errors import first_line
from litcache.ops.attention import causal_mask
from litcache.ops.codec import Codec
from litcache.ops.delta_rule import CHUNK_SIZE, Gates
from litcache.ops.reference import Operators

SHORT_STEP = 64  # tokens

_PROGRAMS, _MAX_SPLITS = 512, 32  # enough of the former to fill a large GPU


def operators_for(device: torch.device) -> "GPUOperators | None":
    """PyTorch's CUDA builds for Linux bring Triton."""
    return GPUOperators(constants={}) if device.type == "cuda" and importlib.util.find_spec("triton") else None


def _block(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


@functools.cache
def _fla_kernel(name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    except ImportError:
        return None


class GPUOperators(Operators):
    failures: list[str] | None = None  # during a trial they are only noted, so that every rank reaches its collectives

    def _launch(self, name: str, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        from litcache.ops import triton_kernels  # slow, and TRITON_INTERPRET is read as it is imported

        try:
            getattr(triton_kernels, name)[grid](*arguments, **constants)
        except Exception as error:
            if self.failures is None:
                raise
            self.failures.append(first_line(error))

    def reads_storage(self, tokens: int, codecs: Sequence[Codec]) -> bool:
        return tokens <= SHORT_STEP and not any(codec.bits for codec in codecs)

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool = False, offset: float = 0.0
    ) -> Tensor:
        x, size = x.contiguous(), len(weight)
        out, operands = torch.empty_like(x), (x, weight, weight if bias is None else bias, float(eps), float(offset))
        constants = {"BIASED": bias is not None, "CENTERED": centered, "SIZE": size, "SIZE_BLOCK": _block(size)}
        self._launch("norm", (x.numel() // size,), out, *operands, **constants)
        return out

    def rope(self, x: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        x = x.contiguous()
        out, grid = torch.empty_like(x), (len(rotation), x.size(-1) // head_size)
        constants = {"HALF": rotation.size(-1) // 2, "SIZE": head_size, "SIZE_BLOCK": _block(head_size)}
        self._launch("rope", grid, out, x, rotation.contiguous(), **constants)
        return out

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """With a mask and grouped heads, PyTorch would fall back to holding every score."""
        from torch.nn.attention.bias import causal_lower_right  # imports the compiler

        k, v = (x.to(q.dtype).repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
        queries, keys = q.size(2), k.size(2)
        windowed = window is not None and window < keys
        mask = causal_mask(queries, keys, window, q.device) if windowed else causal_lower_right(queries, keys)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, state: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        per_head = [gate.size(-1) == 1 for gate in gates[:3]]
        name = "gated_delta_rule" if all(per_head) else "kda" if per_head[1] else "gdn2"
        if q.size(1) < CHUNK_SIZE or dtype.itemsize > 2 or (kernel := _fla_kernel(name)) is None:
            return super().delta_rule(q, k, v, gates, state, dtype)
        q, k, decay, erase, write = (x.repeat_interleave(v.size(2) // x.size(2), dim=2) for x in (q, k, *gates[:3]))
        rates = [erase.to(dtype), write.to(dtype)] if name == "gdn2" else [erase.squeeze(-1).to(dtype)]
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        output, new_state = kernel(*(x.to(dtype) for x in (q, k, v)), decay.squeeze(-1), *rates, **options)
        return output.float(), new_state

    def cached_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        layer: int,
        scale: float,
        window: int | None,
        codecs: Sequence[Codec],
    ) -> Tensor:
        import triton.language as tl

        (tokens, heads, size), kv_heads = q.shape, k.size(1)
        q, k, v = (x.contiguous() for x in (q, k, v))
        sizes = {"SIZE": size, "SIZE_BLOCK": _block(size, 16)}
        shared = sizes | {"GROUP": heads // kv_heads, "SEQUENCES_BLOCK": SHORT_STEP}
        shared |= {name: getattr(tl, codec.format) for name, codec in zip(("KEYS", "VALUES"), codecs, strict=True)}
        self._launch("store_keys_and_values", (tokens, kv_heads), q, k, v, table, len(table), layer, **shared)
        splits = min(_MAX_SPLITS, _block(max(1, _PROGRAMS // (tokens * kv_heads))))
        parts, log_sums = (q.new_empty(tokens, heads, splits, n, dtype=torch.float32) for n in (size, 1))
        self._launch(
            "split_attention",
            (tokens, kv_heads, splits),
            *(parts, log_sums, q, table, len(table), layer, window or 0, float(scale)),
            **shared,
            GROUP_BLOCK=_block(heads // kv_heads, 16),
            POSITIONS=32,
            PRECISION="ieee" if q.dtype == torch.float32 else "tf32",  # which holds any 16-bit value exactly
        )
        out = torch.empty_like(q)
        self._launch("merge_attention", (tokens * heads,), out, parts, log_sums, SPLITS=splits, **sizes)
        return out

    def cached_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, layer: int) -> Tensor:
        x, weight = torch.cat([part.flatten(1) for part in (q, k, v)], dim=1), gates.conv_weight.contiguous()
        (channels, taps), mixed = weight.shape, torch.empty_like(x, dtype=torch.float32)
        constants = {"TAPS": taps, "TAPS_BLOCK": _block(taps), "COLUMNS": 256}
        self._launch(
            "convolution", (len(table), -(-channels // 256)), mixed, x, weight, table, layer, channels, **constants
        )
        constants = {
            "KEY_HEADS": k.size(1),
            "KEY_SIZE": k.size(2),
            "KEY_BLOCK": _block(k.size(2)),
            "VALUE_SIZE": v.size(2),
        }
        for name, gate in zip(("DECAY", "ERASE", "WRITE"), gates, strict=False):
            constants |= {f"{name}_HEADS": gate.size(1), f"{name}_WIDTH": gate.size(2)}
        out, grid = mixed.new_empty(v.shape), (len(table), v.size(1), -(-v.size(2) // 16))
        operands = (gate.contiguous() for gate in gates[:3])
        self._launch("delta_rule", grid, out, mixed, *operands, table, layer, **constants, COLUMNS=16)
        return out
