"""The pretend GPU's twins of the Triton kernels. They find each sequence through the step's table, as those do."""

import weakref

import torch

from litcache import ops
from litcache.caches.store import Store
from litcache.caches.tail import Side, Tail
from litcache.ops.convolution import convolution
from litcache.ops.delta_rule import delta_rule
from litcache.ops.table import STATE_WIDTH, SpanRow, StateRow


class Twins(ops.Operators):
    """The reference operators, and for those that only kernels have, the same work one sequence at a time.

    Attributes:
        storages: By the address of their table of states.
    """

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakValueDictionary()

    def spans(self, table, slot):
        """Each sequence's rows of the step, and its state. Where a kernel would read freed memory, this raises."""
        for span in map(SpanRow._make, table.tolist()):
            if span.size == 0:
                continue
            storage = self.storages.get(span.states)
            assert storage is not None and storage.address() == span.states, "stale address of a table of states"
            state = storage.states[slot]
            on_device = StateRow._make(storage._table[slot * STATE_WIDTH :][:STATE_WIDTH].tolist())
            expected, _ = storage.layout.drivers[slot].rows(state)
            assert on_device._replace(segments_offset=0) == expected, "stale address of a state"
            state.length = span.past
            yield slice(span.start, span.start + span.size), state

    def cached_attention(self, q, k, v, table, slot, options, codecs):
        for rows, state in self.spans(table, slot):
            start = state.length - state.tail_offset
            Tail(state).encode(Side.KEYS, start, k[rows].transpose(0, 1))
            Tail(state).encode(Side.VALUES, start, v[rows].transpose(0, 1))
            if "queries" in state:
                positions = state.length + torch.arange(len(q[rows]))
                state["queries"][positions % len(state["queries"])] = q[rows].float()
        return self.stored_attention(q, k.size(1), table, slot, options, codecs)

    def stored_attention(self, q, kv_heads, table, slot, options, codecs):
        out = torch.full_like(q, torch.nan)
        with ops.using(ops.REFERENCE):
            for rows, state in self.spans(table, slot):
                out[rows] = Store(state).attend_again(q[rows].float())
        return out

    def cached_convolution(self, parts, weight, table, slot, bias=None, activated=True):
        outputs = [torch.full(part.shape, torch.nan) for part in parts]
        for rows, state in self.spans(table, slot):
            results, after = convolution(
                [part[None, rows] for part in parts], weight, state["conv"][None], bias, activated
            )
            state["conv"] = after[0]
            for output, result in zip(outputs, results, strict=True):
                output[rows] = result[0]
        return outputs

    def cached_delta_rule(self, q, k, v, gates, table, slot):
        out = torch.full(v.shape, torch.nan)
        for rows, state in self.spans(table, slot):
            result, after = delta_rule(*(x[None, rows] for x in (q, k, v, *gates.per_token)), state["state"][None])
            out[rows], state["state"] = result[0], after[0]
        return out
