"""Several LoRAs in one step: a layer's updates for each adapter, and which adapter each row takes."""

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_UPDATE = struct.Struct("7qd")  # as `AdaptRows::Update` in csrc/adapters.h


class LowRankUpdate(NamedTuple):
    """What an adapter does to a layer's outputs from `start` on: y += scale * x @ down.T @ up.

    With DoRA they then become gains * y + shifts. All tensors are contiguous float32.
    """

    start: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs that it changes]
    scale: float
    gains: Tensor | None = None
    shifts: Tensor | None = None

    @property
    def outputs(self) -> slice:
        return slice(self.start, self.start + self.up.size(1))


class JoinedUpdates(NamedTuple):
    """All of a bank's updates as a single LoRA, whose rank is the sum of theirs."""

    down: Tensor  # [rank, inputs], scaled
    up: Tensor  # [rank, outputs]
    owners: Tensor  # [rank]: the adapter that each of those rows belongs to
    affine: tuple[Tensor, Tensor] | None  # gains and shifts, [adapters, outputs], if any adapter has them


class AdapterBank:
    """One layer's updates for each adapter, in the order of the adapters' numbers. Some may have none, but not all."""

    def __init__(self, by_adapter: Sequence[Sequence[LowRankUpdate]], inputs: int, outputs: int) -> None:
        self._by_adapter = by_adapter
        self.inputs = inputs
        self.outputs = outputs
        for updates in by_adapter:
            for update in updates:
                self._check(update)

    @cached_property
    def table(self) -> Tensor:
        """For the CPU kernel: a row for each adapter, with its updates' addresses and sizes, and then zeros."""
        row_bytes = max(map(len, self._by_adapter)) * _UPDATE.size
        rows = [b"".join(map(_packed, updates)).ljust(row_bytes, b"\0") for updates in self._by_adapter]
        return torch.frombuffer(bytearray().join(rows), dtype=torch.int64).view(len(rows), -1)

    @cached_property
    def joined(self) -> JoinedUpdates:
        """For PyTorch, which then needs two products however many adapters there are."""
        numbered = [(number, update) for number, updates in enumerate(self._by_adapter) for update in updates]
        down = torch.cat([update.down * update.scale for _, update in numbered])
        up = down.new_zeros(len(down), self.outputs)
        gains = down.new_ones(len(self._by_adapter), self.outputs)
        shifts = torch.zeros_like(gains)
        owners: list[int] = []
        for number, update in numbered:
            up[len(owners) : len(owners) + len(update.up), update.outputs] = update.up
            owners += [number] * len(update.up)
            if update.gains is not None and update.shifts is not None:
                gains[number, update.outputs] = update.gains
                shifts[number, update.outputs] = update.shifts
        has_gains = any(update.gains is not None for _, update in numbered)
        return JoinedUpdates(down, up, torch.tensor(owners, device=down.device), (gains, shifts) if has_gains else None)

    def _check(self, update: LowRankUpdate) -> None:
        """Refuses an update that does not fit the layer, since the kernel trusts the table."""
        rank, size = update.up.shape
        vectors = [x for x in (update.gains, update.shifts) if x is not None]
        fits = update.down.shape == (rank, self.inputs) and 0 <= update.start <= self.outputs - size
        has_both_or_neither = [x.shape for x in vectors] in ([], [(size,), (size,)])
        is_plain = all(x.dtype == torch.float32 and x.is_contiguous() for x in (update.down, update.up, *vectors))
        if not (fits and has_both_or_neither and is_plain):
            raise ValueError(f"An adapter does not fit its layer of {self.inputs} inputs and {self.outputs} outputs.")


class AdapterChoices:
    """The adapter of each row of a step, as a number: 0 is the default one, and the `names` follow from 1.

    It is data that `fill` replaces, so one recording serves every mix.
    """

    def __init__(self, names: Sequence[str], tokens: int, logit_rows: int, device: torch.device) -> None:
        self.names = names
        self._buffer = torch.empty(tokens + logit_rows, dtype=torch.int64, device=device)
        self.of_tokens = self._buffer[:tokens]
        self.of_logit_rows = self._buffer[tokens:]

    def fill(self, of_tokens: Sequence[int], of_logit_rows: Sequence[int]) -> None:
        numbers = torch.tensor([*of_tokens, *of_logit_rows], device="cpu")
        self._buffer.copy_(numbers, non_blocking=self._buffer.is_cuda)  # or it would wait for the previous pass


def _packed(update: LowRankUpdate) -> bytes:
    addresses = [0 if x is None else x.data_ptr() for x in (update.down, update.up, update.gains, update.shifts)]
    return _UPDATE.pack(*addresses, update.start, update.up.size(1), len(update.up), update.scale)
