"""The operators on a CUDA device: Triton kernels for short steps, and fused or chunked ones for long steps."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from litcache.errors import first_line
from litcache.ops.attention import AttentionOptions, attention, causal_mask
from litcache.ops.codec import Codec
from litcache.ops.convolution import split_like
from litcache.ops.delta_rule import CHUNK_SIZE, Gates
from litcache.ops.recurrence import Rule
from litcache.ops.reference import Operators

SHORT_STEP = 64  # the most tokens in a step that the Triton kernels serve

_PROGRAMS = 512  # enough to fill a large GPU
_MAX_SPLITS = 32  # shares of one head's entries
_CONVOLUTION_COLUMNS = 256  # channels for each program
_STATE_COLUMNS = 16  # of a delta-rule state, for each program


def operators_for(device: torch.device) -> "GPUOperators | None":
    """The GPU operators, or None without CUDA and Triton. PyTorch's CUDA builds for Linux bring Triton."""
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        return GPUOperators(constants={})
    return None


def _block(size: int, least: int = 1) -> int:
    """Rounds a size up to a power of two, as Triton's blocks must be."""
    return max(least, 1 << (size - 1).bit_length())


def _store_constants(q: Tensor, kv_heads: int, codecs: Sequence[Codec]) -> dict[str, object]:
    """What the kernels that write and read a store are compiled with."""
    import triton.language as tl

    _, heads, size = q.shape
    return {
        "SIZE": size,
        "SIZE_BLOCK": _block(size, 16),
        "GROUP": heads // kv_heads,
        "SEQUENCES_BLOCK": SHORT_STEP,
        "KEYS": getattr(tl, codecs[0].format),
        "VALUES": getattr(tl, codecs[1].format),
    }


@functools.cache
def _fla_kernel(name: str) -> Any:
    """A chunked kernel of flash-linear-attention, or None if that is not installed."""
    try:
        return getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    except ImportError:
        return None


def _fla_variant(gates: Gates) -> str:
    """The name of the flash-linear-attention operator that takes gates of these shapes."""
    if all(gate.size(-1) == 1 for gate in gates.per_token):
        return "gated_delta_rule"
    if gates.erase.size(-1) == 1:
        return "kda"
    return "gdn2"


class GPUOperators(Operators):
    """Replaces some of the reference operators with faster ones for CUDA. `Operators` says what each computes.

    Attributes:
        failures: While the kernels are on trial, this is a list, and a launch that fails is only noted in it. Raising
            would keep this rank from collectives at which the others wait.
    """

    failures: list[str] | None = None

    def _launch(self, name: str, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        """Runs a kernel of triton_kernels.py. The `constants` are compiled into it."""
        from litcache.ops import triton_kernels  # slow, and TRITON_INTERPRET is read as it is imported

        try:
            getattr(triton_kernels, name)[grid](*arguments, **constants)
        except Exception as error:
            if self.failures is None:
                raise
            self.failures.append(first_line(error))

    def reads_tables(self, tokens: int, codecs: Sequence[Codec]) -> bool:
        has_plain_floats = not any(codec.bits or codec.is_alias for codec in codecs)
        return tokens <= SHORT_STEP and has_plain_floats

    def has_kernels_for(self, rule: Rule) -> bool:
        return rule == "delta"

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool = False, offset: float = 0.0
    ) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        size = len(weight)
        grid = (x.numel() // size,)
        constants = {"BIASED": bias is not None, "CENTERED": centered, "SIZE": size, "SIZE_BLOCK": _block(size)}
        if bias is None:
            bias = weight  # the kernel takes a pointer, which it does not read
        self._launch("norm", grid, out, x, weight, bias, float(eps), float(offset), **constants)
        return out

    def rope(self, x: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        grid = (len(rotation), x.size(-1) // head_size)
        constants = {"HALF": rotation.size(-1) // 2, "SIZE": head_size, "SIZE_BLOCK": _block(head_size)}
        self._launch("rope", grid, out, x, rotation.contiguous(), **constants)
        return out

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Repeats the KV heads first: with a mask and grouped heads, PyTorch would fall back to holding every score."""
        from torch.nn.attention.bias import causal_lower_right  # imports the compiler

        if not options.is_plain:
            return super().causal_attention(q, k, v, options)
        if v is k and k.size(1) == 1:  # a latent, of which a copy for each head would be enormous
            k = v = k.to(q.dtype).expand(-1, q.size(1), -1, -1)
        else:
            k, v = (x.to(q.dtype).repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
        queries = q.size(2)
        keys = k.size(2)
        if options.window is not None and options.window < keys:
            mask = causal_mask(queries, keys, options.window, q.device)
        else:
            mask = causal_lower_right(queries, keys)
        return attention(q, k, v, options.scale, mask)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, state: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Long 16-bit steps go to flash-linear-attention, if it is installed, and the rest to the reference."""
        variant = _fla_variant(gates)
        suits_fla = q.size(1) >= CHUNK_SIZE and dtype.itemsize <= 2
        kernel = _fla_kernel(variant) if suits_fla else None
        if kernel is None:
            return super().delta_rule(q, k, v, gates, state, dtype)

        def for_each_value_head(x: Tensor) -> Tensor:
            return x.repeat_interleave(v.size(2) // x.size(2), dim=2)

        q, k, log_decay, erase, write = map(for_each_value_head, (q, k, *gates.per_token))
        # Only GDN2 erases and writes at different rates.
        rates = [erase.to(dtype), write.to(dtype)] if variant == "gdn2" else [erase.squeeze(-1).to(dtype)]
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        output, new_state = kernel(q.to(dtype), k.to(dtype), v.to(dtype), log_decay.squeeze(-1), *rates, **options)
        return output.float(), new_state

    def cached_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        slot: int,
        options: AttentionOptions,
        codecs: Sequence[Codec],
    ) -> Tensor:
        tokens, kv_heads, _ = k.shape
        q, k, v = (x.contiguous() for x in (q, k, v))
        constants = _store_constants(q, kv_heads, codecs)
        self._launch("store_keys_and_values", (tokens, kv_heads), q, k, v, table, len(table), slot, **constants)
        return self.stored_attention(q, kv_heads, table, slot, options, codecs)

    def stored_attention(
        self, q: Tensor, kv_heads: int, table: Tensor, slot: int, options: AttentionOptions, codecs: Sequence[Codec]
    ) -> Tensor:
        """Flash decoding: each head's entries are split into shares, which are attended to apart and then merged."""
        tokens, heads, size = q.shape
        q = q.contiguous()
        sizes = {"SIZE": size, "SIZE_BLOCK": _block(size, 16)}
        sinks = q if options.sinks is None else options.sinks  # the kernel takes a pointer, even if it reads none
        splits_to_fill_device = max(1, _PROGRAMS // (tokens * kv_heads))
        splits = min(_MAX_SPLITS, _block(splits_to_fill_device))
        parts = q.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        log_sums = q.new_empty(tokens, heads, splits, dtype=torch.float32)
        self._launch(
            "split_attention",
            (tokens, kv_heads, splits),
            *(parts, log_sums, q, table, len(table), slot, options.window or 0, float(options.scale), sinks),
            **_store_constants(q, kv_heads, codecs),
            SOFTCAP=float(options.softcap or 0),
            HAS_SINKS=options.sinks is not None,
            GROUP_BLOCK=_block(heads // kv_heads, 16),
            POSITIONS=32,
            PRECISION="ieee" if q.dtype == torch.float32 else "tf32",  # which holds any 16-bit value exactly
        )
        out = torch.empty_like(q)
        self._launch("merge_attention", (tokens * heads,), out, parts, log_sums, SPLITS=splits, **sizes)
        return out

    def cached_convolution(
        self,
        parts: Sequence[Tensor],
        weight: Tensor,
        table: Tensor,
        slot: int,
        bias: Tensor | None = None,
        activated: bool = True,
    ) -> list[Tensor]:
        assert bias is None and activated, "the kernel has only the delta rule's convolution"
        x = torch.cat([part.flatten(1) for part in parts], dim=1)
        channels, taps = weight.shape
        out = torch.empty_like(x, dtype=torch.float32)
        grid = (len(table), math.ceil(channels / _CONVOLUTION_COLUMNS))
        constants = {"TAPS": taps, "TAPS_BLOCK": _block(taps), "COLUMNS": _CONVOLUTION_COLUMNS}
        self._launch("convolution", grid, out, x, weight.contiguous(), table, slot, channels, **constants)
        return split_like(out, parts)

    def cached_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, slot: int) -> Tensor:
        _, key_heads, key_size = k.shape
        _, value_heads, value_size = v.shape
        constants = {
            "KEY_HEADS": key_heads,
            "KEY_SIZE": key_size,
            "KEY_BLOCK": _block(key_size),
            "VALUE_SIZE": value_size,
            "COLUMNS": _STATE_COLUMNS,
        }
        for name, gate in zip(("DECAY", "ERASE", "WRITE"), gates.per_token, strict=True):
            constants |= {f"{name}_HEADS": gate.size(1), f"{name}_WIDTH": gate.size(2)}
        inputs = [x.flatten(1) for x in (q, k, v)]  # views of the convolution's output
        strides = [x.stride(0) for x in inputs]
        gate_values = [gate.contiguous() for gate in gates.per_token]
        out = v.new_empty(v.shape)
        grid = (len(table), value_heads, math.ceil(value_size / _STATE_COLUMNS))
        self._launch("delta_rule", grid, out, *inputs, *strides, *gate_values, table, slot, **constants)
        return out
