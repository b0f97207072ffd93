"""The pretend GPU's twins of the Triton kernels. They find each sequence through the step's table, as those do."""

import weakref

import torch

from litcache import ops
from litcache.caches.inputs import Inputs
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.store import Store
from litcache.caches.tail import Side, Tail
from litcache.ops.attention import attention_weights
from litcache.ops.convolution import convolution
from litcache.ops.delta_rule import delta_rule
from litcache.ops.state_space import state_space
from litcache.ops.table import STATE_WIDTH, SpanRow, StateRow

TABLE_KERNELS = (
    *("store_entries", "stored_attention", "share_of_attention", "merge_shares"),
    *("cached_convolution", "cached_delta_rule", "cached_raw_delta_rule", "cached_state_space", "copy_states"),
)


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

    def store_entries(self, q, k, v, table, slot, codecs, peers):
        for rows, state in self.spans(table, slot):
            if peers is not None:
                ShardedKVCache(peers)._append(k[rows], v[rows], state)
                continue
            start = state.length - state.tail_offset
            Tail(state).encode(Side.KEYS, start, k[rows].transpose(0, 1))
            Tail(state).encode(Side.VALUES, start, v[rows].transpose(0, 1))
            if "queries" in state:
                positions = state.length + torch.arange(len(q[rows]))
                state["queries"][positions % len(state["queries"])] = q[rows].float()

    def share_of_attention(self, q, table, slot, options, codecs, peers):
        out = torch.full((*q.shape[:2], q.size(2) + 1), torch.nan)
        for rows, state in self.spans(table, slot):
            end = state.length + len(q[rows])
            own = torch.tensor(range(peers.index, end, peers.count), dtype=torch.int64)
            keys, values = (Tail(state).decode(side, 0, len(own))[0].float() for side in Side)
            is_seen = own <= torch.arange(state.length, end)[:, None, None]
            weights, log_sums = attention_weights(q[rows].float(), keys, options, is_seen)
            out[rows] = torch.cat([weights @ values, log_sums], dim=-1)
        return out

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
        return self.recur(
            lambda q, k, v, gates, state: delta_rule(q, k, v, *gates.per_token, state), (q, k, v, gates), table, slot
        )

    def cached_state_space(self, q, k, v, gates, table, slot):
        return self.recur(state_space, (q, k, v, gates), table, slot)

    def recur(self, rule, inputs, table, slot):
        inputs = Inputs(*inputs)
        out = torch.full(inputs.v.shape, torch.nan)
        for rows, state in self.spans(table, slot):
            q, k, v, gates, _ = inputs.rows(rows.start, rows.stop).map(lambda x: x[None])
            result, after = rule(q, k, v, gates, state["state"][None])
            out[rows], state["state"] = result[0], after[0]
        return out

    def copy_states(self, batch, table, slot, into_batch):
        states = [state["state"] for _, state in self.spans(table, slot)]
        if into_batch:
            return torch.stack(states)
        for state, row in zip(states, batch, strict=True):
            state.copy_(row)
        return batch
