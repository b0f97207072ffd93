"""What a tentative step gave a sequence's replayed slots, kept so that the tokens which stay can be run again."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.span import Span
from litcache.caches.table import SequenceTable


class StepLog:
    """A copy of each slot's inputs."""

    def __init__(self, log: Mapping[int, Inputs]) -> None:
        self.tokens = len(next(iter(log.values())).q)
        self._keep(log)

    @staticmethod
    def of(log: Mapping[int, Inputs]) -> "StepLog":
        return StepLog(log) if next(iter(log.values())).q.is_cpu else _JoinedStepLog(log)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for inputs in self._log.values() for tensor in inputs.per_token())

    def replay(self, span: Span, layout: Layout) -> None:
        """Runs only the caches, over the span, which has the first of the logged tokens."""
        table = SequenceTable([span], layout)
        for slot, inputs in self._by_slot().items():
            table.attend(inputs.rows(0, table.size), layout.drivers[slot].layer)

    def _keep(self, log: Mapping[int, Inputs]) -> None:
        self._log = {slot: inputs.map(torch.clone) for slot, inputs in log.items()}

    def _by_slot(self) -> Mapping[int, Inputs]:
        return self._log


class _JoinedStepLog(StepLog):
    """A GPU's log, which joins the inputs into one matrix for each type: one launch copies it, a graph replays it.

    Its inputs by slot are then on the meta device, and only say what the matrices' columns are.
    """

    def replay(self, span: Span, layout: Layout) -> None:
        operators = ops.current()
        table = SequenceTable([span], layout)
        if table.overflowing_slots or not all(layout.drivers[slot].uses_kernels(operators) for slot in self._log):
            return super().replay(span, layout)

        def run_kernels(rows: Tensor, *matrices: Tensor) -> None:
            for slot, inputs in self._views_of(matrices).items():  # the rows beyond the span count as padding
                layout.drivers[slot].run_kernels(operators, inputs, rows, slot)

        operators.repeat(("replay", self.tokens), run_kernels, [table.rows, *self._matrices])

    def _keep(self, log: Mapping[int, Inputs]) -> None:
        by_type: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        for inputs in log.values():
            for tensor in inputs.per_token():
                by_type[tensor.dtype].append(tensor.flatten(1))
        self._matrices = [torch.cat(parts, dim=1) for parts in by_type.values()]
        self._widths = [[part.size(1) for part in parts] for parts in by_type.values()]
        self._log = {
            slot: inputs.map(lambda tensor: torch.empty_like(tensor, device="meta")) for slot, inputs in log.items()
        }

    def _by_slot(self) -> Mapping[int, Inputs]:
        return self._views_of(self._matrices)

    def _views_of(self, matrices: Sequence[Tensor]) -> dict[int, Inputs]:
        parts = {x.dtype: iter(x.split(widths, dim=1)) for x, widths in zip(matrices, self._widths, strict=True)}
        return {
            slot: inputs.map(lambda like: next(parts[like.dtype]).view(like.shape))
            for slot, inputs in self._log.items()
        }
