"""Recurrent slots on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from litcache.ops import chunked
from litcache.ops.convolution import split_like
from litcache.ops.delta_rule import Gates, RawGates
from litcache.ops.gpu import launch
from litcache.ops.gpu.launch import block, blocks, with_strides
from litcache.ops.reference import Operators
from litcache.ops.state_space import StateSpaceGates
from litcache.ops.table import SpanRow

LONGEST_GRAPH = 1024  # tokens; a longer step runs directly, and so may use kernels that a graph could not hold

_CONVOLUTION_COLUMNS = 128  # channels for each program
_CONVOLUTION_TOKENS = 16  # at once, in a prompt
_CELLS_IN_A_WARP = 2048  # of a state
_MANY_STATES = 512  # heads of all sequences
_COPIED_AT_ONCE = 4096  # cells of a state


@dataclass(frozen=True)
class HeadShape:
    """One token's heads in an input of a recurrence, as the kernels are compiled for them."""

    heads: int
    size: int
    block: int

    @classmethod
    def of(cls, x: Tensor) -> "HeadShape":
        return cls(x.size(1), x.size(2), block(x.size(2)))


class RecurrentOperators(Operators):
    """Each sequence's state goes token by token. Long steps of the delta rule go to flash-linear-attention."""

    _latest_boundaries: tuple[Tensor, chunked.Boundaries] | None = None  # with the table that they are from

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, state: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        return chunked.fastest_delta_rule(q, k, v, gates, state, dtype)

    def cached_convolution(
        self,
        parts: Sequence[Tensor],
        weight: Tensor,
        table: Tensor,
        slot: int,
        bias: Tensor | None = None,
        activated: bool = True,
    ) -> list[Tensor]:
        x = _side_by_side([part.flatten(1) for part in parts])
        channels, taps = weight.shape
        out = x.new_empty(x.shape, dtype=torch.float32)
        launch.launch(
            ".recurrent:convolution",
            (len(table), blocks(channels, _CONVOLUTION_COLUMNS)),
            out=out,
            **with_strides(x=x),
            weight=weight.contiguous(),
            bias=bias,
            table=table,
            slot=slot,
            channels=channels,
            ACTIVATED=activated,
            TAPS=taps,
            TAPS_BLOCK=block(taps),
            TOKENS=1 if len(x) == len(table) else _CONVOLUTION_TOKENS,
            COLUMNS=_CONVOLUTION_COLUMNS,
        )
        return split_like(out, parts)

    def cached_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, slot: int) -> Tensor:
        kernel = chunked.kernel_for(q, v, gates, gates.conv_weight.dtype) if len(q) > LONGEST_GRAPH else None
        if kernel is not None:
            return self._in_chunks(kernel, q, k, v, gates, table, slot)
        return _recur(".recurrent:delta_rule", q, k, v, table, slot, **_gate_arguments(gates))

    def cached_raw_delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: RawGates, table: Tensor, slot: int
    ) -> Tensor:
        if len(q) > LONGEST_GRAPH:
            return super().cached_raw_delta_rule(q, k, v, gates, table, slot)
        return _recur(".recurrent:delta_rule", q, k, v, table, slot, **_gate_arguments(gates))

    def cached_state_space(
        self, q: Tensor, k: Tensor, v: Tensor, gates: StateSpaceGates, table: Tensor, slot: int
    ) -> Tensor:
        arguments = with_strides(raw_dts=gates.raw_dt.flatten(1))
        arguments |= {"dt_biases": gates.dt_bias, "log_rates": gates.A_log, "skips": gates.D}
        return _recur(".recurrent:state_space", q, k, v, table, slot, **arguments)

    def _in_chunks(
        self, kernel: chunked.ChunkedKernel, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, slot: int
    ) -> Tensor:
        """Calls flash-linear-attention once for all sequences. It wants their states as one tensor."""
        room = v.new_empty(len(table), v.size(1), k.size(2), v.size(2))
        states = self.copy_states(room, table, slot, into_batch=True)
        per_token = [gate[None] for gate in gates.per_token]
        output, states = kernel(q[None], k[None], v[None], per_token, states, self._boundaries(table))
        self.copy_states(states.contiguous(), table, slot, into_batch=False)
        return output[0]

    def copy_states(self, batch: Tensor, table: Tensor, slot: int, into_batch: bool) -> Tensor:
        """Copies each sequence's matrices into its row of a batch, or back."""
        size = batch[0].numel()
        launch.launch(
            ".recurrent:copy_states",
            (len(table), blocks(size, _COPIED_AT_ONCE)),
            batch=batch,
            table=table,
            slot=slot,
            size=size,
            INTO_BATCH=into_batch,
            COLUMNS=_COPIED_AT_ONCE,
        )
        return batch

    def _boundaries(self, table: Tensor) -> chunked.Boundaries:
        """Reads the table back, once for all layers. It is at the start of the step, so there is little to wait for."""
        if self._latest_boundaries is None or self._latest_boundaries[0] is not table:
            spans = [SpanRow(*row) for row in table.tolist()]
            boundaries = chunked.Boundaries.of([span.size for span in spans], table.device)
            self._latest_boundaries = (table, boundaries)
        return self._latest_boundaries[1]


def _gate_arguments(gates: Gates | RawGates) -> dict[str, object]:
    """What the delta rule's kernel takes of the gates. It activates them itself if it is given `log_rates`."""
    activations: dict[str, object]
    if isinstance(gates, Gates):
        decay, erase, write = gates.per_token
        activations = {"log_rates": None, "decay_biases": None, "erase_limit": 1.0, "write_limit": 1.0}
    else:
        decay, erase = gates.decay, gates.erase
        write = erase if gates.write is None else gates.write
        activations = {
            "log_rates": gates.A_log,
            "decay_biases": gates.dt_bias,
            "erase_limit": float(gates.erase_limit),
            "write_limit": float(gates.erase_limit) if gates.write is None else 1.0,
        }
    shapes = {"DECAY": HeadShape.of(decay), "ERASE": HeadShape.of(erase), "WRITE": HeadShape.of(write)}
    rows = with_strides(decays=decay.flatten(1), erases=erase.flatten(1), writes=write.flatten(1))
    return rows | activations | shapes


def _recur(kernel: str, q: Tensor, k: Tensor, v: Tensor, table: Tensor, slot: int, **own_arguments: object) -> Tensor:
    """Starts a recurrence's kernel, which has a program for each strip of each state."""
    tokens, heads, value_size = v.shape
    out = v.new_empty(v.shape)
    strips = _strips(tokens, len(table), heads, k.size(2), value_size)
    launch.launch(
        kernel,
        (len(table), heads, blocks(value_size, strips["COLUMNS"])),
        out=out,
        **with_strides(queries=q.flatten(1), keys=k.flatten(1), values=v.flatten(1)),
        table=table,
        slot=slot,
        KEYS=HeadShape.of(k),
        VALUES=HeadShape.of(v),
        **strips,
        **own_arguments,
    )
    return out


def _strips(tokens: int, sequences: int, heads: int, key_size: int, value_size: int) -> dict[str, int]:
    """The columns of a state that a program takes, and its warps. Each warp holds as many cells as fit its registers.

    One warp needs no barrier between tokens. But when many sequences decode, a step is bound by memory, which gives
    wide strips three times as fast.
    """
    is_bound_by_memory = tokens == sequences and sequences * heads >= _MANY_STATES
    warps = 4 if is_bound_by_memory else 1
    columns = warps * min(16, max(1, _CELLS_IN_A_WARP // block(key_size)))
    return {"COLUMNS": min(columns, block(value_size)), "num_warps": warps}


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Joins matrices by their columns. If they were split from one, as they mostly are, it is a view of that."""
    first = parts[0]
    for left, right in pairwise(parts):
        follows = right.storage_offset() == left.storage_offset() + left.size(1)
        has_same_rows = len(left) == 1 or left.stride(0) == right.stride(0)
        is_dense = left.stride(1) == right.stride(1) == 1
        if not (follows and has_same_rows and is_dense and left.untyped_storage() is right.untyped_storage()):
            return torch.cat(list(parts), dim=1)
    return first.as_strided((len(first), sum(part.size(1) for part in parts)), first.stride())
