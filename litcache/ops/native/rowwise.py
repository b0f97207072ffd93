"""The CPU operators that treat each row alone: sums, activations, norms and RoPE."""

import torch
from torch import Tensor

from litcache.ops.experts import ClampedSwiGLU
from litcache.ops.native.base import KernelCaller, is_weight, require, row_count
from litcache.ops.reference import ACTIVATIONS

_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


class NativeRowOperators(KernelCaller):
    """The operators that have no state, and at most a small weight."""

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.size(-1) == b.size(-1) and a.numel() == b.numel(), "add", a, b)
        out = self.new(*a.shape)
        self.emit("add", out, self.activation(a), self.activation(b))
        return out

    def affine(self, x: Tensor, gains: Tensor, shifts: Tensor | None = None) -> Tensor:
        fits = gains.shape == x.shape[-1:] and (shifts is None or shifts.shape == gains.shape)
        require(fits, "affine", x, gains, shifts)
        out = self.new(*x.shape)
        if shifts is not None:
            shifts = self.activation(shifts)
        self.emit("affine", out, self.activation(x), self.activation(gains), shifts)
        return out

    def activate(self, x: Tensor, function: str, times: Tensor | None = None, factor: float = 1.0) -> Tensor:
        if times is not None:
            require(row_count(x) == row_count(times) and x.size(-1) in (1, times.size(-1)), "activate", x, times)
            times = self.activation(times)
        shape = x.shape if times is None else times.shape
        out = self.new(*shape)
        self.emit("activate", out, self.activation(x), times, _ACTIVATION_CODES[function], float(factor))
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        out = self.new(*x.shape)
        self.emit("soft_cap", out, self.activation(x), float(cap))
        return out

    def clamped_swiglu(self, gate: Tensor, up: Tensor, clamp: ClampedSwiGLU) -> Tensor:
        require(gate.shape == up.shape, "clamped_swiglu", gate, up)
        out = self.new(*gate.shape)
        self.emit("clamped_swiglu", out, self.activation(gate), self.activation(up), *map(float, clamp))
        return out

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool = False, offset: float = 0.0
    ) -> Tensor:
        size = weight.size(0)
        fits = x.size(-1) % size == 0 and is_weight(weight, size) and is_weight(bias, size)
        require(fits, "norm", x, weight, bias)
        out = self.new(*x.shape)
        self.emit("norm", out, self.activation(x), weight, bias, centered, float(eps), float(offset))
        return out

    def rotation(self, positions: Tensor, long: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        fits = positions.ndim == 1 and positions.shape == long.shape and positions.dtype == long.dtype == torch.int64
        require(fits and frequencies.shape[:-1] == (2,), "rotation", positions, long, frequencies)
        out = self.new(len(positions), 2 * frequencies.size(1))
        self.emit("rotation", out, positions, long, self.activation(frequencies), float(amplitude))
        return out

    def rope(self, x: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        fits = x.size(-1) % head_size == 0 and rotation.size(-1) <= head_size and rotation.size(-1) % 2 == 0
        require(fits and row_count(x) == row_count(rotation), "rope", x, rotation)
        out = self.new(*x.shape)
        self.emit("rope", out, self.activation(x), self.activation(rotation), head_size)
        return out

    def scale_by_position(self, x: Tensor, positions: Tensor, rate: float, interval: int) -> Tensor:
        fits = positions.shape == (row_count(x),) and positions.dtype == torch.int64 and interval > 0
        require(fits, "scale_by_position", x, positions)
        out = self.new(*x.shape)
        self.emit("scale_by_position", out, self.activation(x), positions, float(rate), interval)
        return out

    def join_rotary(self, rotary: Tensor, rest: Tensor, interleaved: bool) -> Tensor:
        fits = rotary.shape[:-1] == rest.shape[:-1] and not (interleaved and rotary.size(-1) % 2)
        require(fits, "join_rotary", rotary, rest)
        out = self.new(*rest.shape[:-1], rotary.size(-1) + rest.size(-1))
        self.emit("join_rotary", out, self.activation(rotary), self.activation(rest), interleaved)
        return out

    def hadamard(self, x: Tensor) -> Tensor:
        out = self.new(*x.shape)
        block = x.size(-1) & -x.size(-1)  # the largest power of two that divides the size
        self.emit("hadamard", out.view(len(x), -1), self.activation(x).view(len(x), -1), block)
        return out
