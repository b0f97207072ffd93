"""Evicting caches, against a naive implementation that keeps everything and masks what it has evicted."""

import pytest
import tiny
import torch
from tiny import assert_close

from litcache import CacheError
from litcache.caches.tail import moved_keys
from litcache.kvcache import EvictingKVCache, KVCache, Mutable

POLICIES = ["window", "h2o", "snapkv"]
BUDGET, INTERVAL = 24, 4


def naive_scores(policy, weights, held):
    """`weights` is one KV head's whole [queries, keys] matrix so far, and `held` the positions that it still has."""
    length = len(weights)
    if policy == "window":
        return [length if position < 4 else position for position in held]
    if policy == "h2o":
        return [9e9 if length - p <= BUDGET // 2 else weights[p:, p].mean().item() for p in held]
    earlier = [weights[-INTERVAL:, p].mean().item() for p in held[:-INTERVAL]]
    return [sum(earlier[max(0, i - 2) : i + 3]) / 5 for i in range(len(earlier))] + [9e9] * INTERVAL


class Naive(KVCache):
    """One token at a time, with a mask for each head."""

    def __init__(self, policy):
        self.policy = policy

    def allocate(self, layer, capacity):
        shapes = {
            "k": (2, capacity, 12),
            "v": (2, capacity, 12),
            "weights": (2, capacity, capacity),
            "gone": (2, capacity),
        }
        return {name: Mutable(torch.zeros(shape)) for name, shape in shapes.items()}

    def attend(self, q, k, v, state, positions):
        outputs = []
        for query, key, value, p in zip(q, k, v, positions.tolist(), strict=True):
            for head in range(2) if p % INTERVAL == 0 else ():
                held = [i for i in range(p) if not state["gone"][head, i]]
                if len(held) > BUDGET:
                    ranked = sorted(zip(naive_scores(self.policy, state["weights"][head, :p], held), held, strict=True))
                    state["gone"][head, [i for _, i in ranked[:-BUDGET]]] = 1
            state["k"][:, p], state["v"][:, p] = key, value
            scores = query.view(2, 2, 12) @ state["k"][:, : p + 1].mT * state.layer.scale
            weights = scores.masked_fill(state["gone"][:, None, : p + 1].bool(), -torch.inf).softmax(-1)
            state["weights"][:, p, : p + 1] = weights.mean(1)
            outputs.append((weights @ state["v"][:, : p + 1]).view(4, 12))
        return torch.stack(outputs)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_policies_agree_with_the_naive_implementation(policy, kind, backend):
    model = tiny.model(kind, backend, rope_base=None if policy == "window" else 100.0)  # the naive sinks do not move
    ids = tiny.tokens(90)
    model.set_kv_caches(kv_cache=Naive(policy))
    expected = model.step({0: ids})[0]
    assert (expected - tiny.uncached(model, ids)).abs().max() > 0.01
    memory = model.set_kv_caches(batch_size=2, kv_cache=policy, kv_budget=BUDGET)
    steps = [model.step({0: ids[a:b], 1: [7] * 5})[0] for a, b in [(0, 3), (3, 50), (50, 51), (51, 90)]]
    assert_close(torch.cat(steps), expected)
    assert memory.length(0) == 90


@pytest.mark.parametrize("policy", POLICIES)
def test_a_budget_that_covers_the_input_changes_nothing(policy, backend):
    model, ids = tiny.model("hybrid", backend), tiny.tokens(100)
    model.set_kv_caches()
    expected = model.step({0: ids})[0]
    model.set_kv_caches(kv_cache=policy, kv_budget=100)
    assert_close(model.step({0: ids})[0], expected, 1e-5 if policy == "h2o" else 0)  # h2o takes shorter steps


def test_the_window_runs_past_the_context_in_flat_memory(backend):
    # With one layer, an entry depends on no other token, so the cache equals a fresh pass over what it holds.
    model, ids = tiny.model("dense", backend, n_layer=1, block_size=64), tiny.tokens(402)
    memory = model.set_kv_caches(max_seq_length=500, kv_cache="window", kv_budget=BUDGET)
    model.step({0: ids[:60]})
    early = memory.nbytes
    assert_close(model.step({0: ids[60:]})[0][-1], tiny.uncached(model, ids[:4] + ids[400 - 20 :])[-1])
    assert memory.nbytes == early


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
@pytest.mark.parametrize("pinned", [1, 13, 20])
def test_a_pinned_beginning_outlives_the_context(pinned, kv_dtype, backend, tmp_path):
    model, ids = tiny.model("dense", backend, n_layer=1, block_size=32), tiny.tokens(203)
    options = {"max_seq_length": 500, "kv_budget": BUDGET, "kv_dtype": kv_dtype}
    memory = model.set_kv_caches(kv_cache=f"window(pinned={pinned})", **options)
    model.step({0: ids[:101]})
    memory.save(0, tmp_path / "saved")
    memory.reset()
    memory.load(0, tmp_path / "saved")
    held = ids[:pinned] + ids[200 - (BUDGET - pinned) :]
    assert_close(model.step({0: ids[101:]})[0][-1], tiny.uncached(model, held)[-1], 2e-2 if kv_dtype else 1e-4)
    with pytest.raises(CacheError, match=f"pinned={pinned}"):
        model.set_kv_caches(kv_cache="window", **options).load(0, tmp_path / "saved")


def test_a_lowered_budget_keeps_its_pinned_beginning():
    model, ids = tiny.model("dense", n_layer=1, block_size=64), tiny.tokens(200)
    with pytest.warns(UserWarning, match="lowered from 64 to 56"):
        model.set_kv_caches(max_seq_length=500, kv_cache="window(pinned=30)", kv_budget=64)
    assert_close(model.step({0: ids})[0][-1], tiny.uncached(model, ids[:30] + ids[-34:])[-1])


def test_generating_past_the_context():
    llm = tiny.llm("hybrid", kv_cache="window", kv_budget=256, max_seq_length=5000)
    assert len(llm.complete(tiny.tokens(4990), max_new_tokens=20).token_ids) == 10


class Shapeless(EvictingKVCache):
    def score(self, entries):
        return entries.positions[0]


class Forgetful(EvictingKVCache):
    def score(self, entries):
        return entries.received


@pytest.mark.parametrize(
    ("policy", "message"), [(Shapeless, r"score must return.*\[2, 10\]"), (Forgetful, "uses_received")]
)
def test_a_mistake_in_a_policy_is_named(policy, message):
    model = tiny.model("dense")
    model.set_kv_caches(kv_cache=policy, kv_budget=8)
    with pytest.raises(CacheError, match=message):
        model.step({0: tiny.tokens(20)})


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"kv_cache": "h2o"}, "needs a kv_budget"),
        ({}, {"kv_budget": 64}, "kv_budget needs a kv_cache"),
        ({}, {"kv_cache": "window", "kv_budget": 4}, "at least 8"),
        ({}, {"kv_cache": "window(pinned=49)", "kv_budget": 64}, "at most 48 tokens, not 49"),
        ({}, {"kv_cache": "window(pinned=all)", "kv_budget": 64}, "pinned must be a whole number"),
        ({}, {"kv_cache": "h2o", "kv_budget": 64, "max_seq_length": 5000}, "1 to 4096"),
        ({}, {"kv_cache": "window", "kv_budget": 4500, "max_seq_length": 5000}, "1 to 4096"),
        ({"learned_positions": True}, {"kv_cache": "window", "kv_budget": 64, "max_seq_length": 5000}, "1 to 4096"),
        (
            {"layer_types": ["sliding_attention"], "sliding_window_size": 99},
            {"kv_cache": "h2o", "kv_budget": 64},
            "99.*64",
        ),
        ({"head_size": 5, "rope_base": None}, {"kv_dtype": "int4"}, "even head size"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(overrides, options, message):
    with pytest.raises(CacheError, match=message):
        tiny.model("dense", **overrides).set_kv_caches(**options)


@pytest.mark.parametrize("budget", [49, 56, 57, 63, 64])
def test_no_distance_in_an_endless_window_passes_the_context(budget, recwarn):
    model = tiny.model("dense", n_layer=1, block_size=64)
    model.set_kv_caches(1, 400, kv_cache="window", kv_budget=budget)
    held = []
    for length, token in enumerate(tiny.tokens(200), start=1):
        model.step({0: [token]})
        held.append(length - model.executor.pool.sequences[0].storage.states[0].tail_offset)
    assert 56 <= max(held) <= 64  # the entries are at adjacent positions, so this bounds their distances
    assert any("kv_budget is lowered" in str(warning.message) for warning in recwarn) == (budget > 56)


def test_keys_before_rope_are_the_projections_own(backend):
    seen = []

    class Watching(EvictingKVCache):
        def score(self, entries):
            seen.append(entries.keys_before_rope)
            return entries.positions

    model = tiny.model("dense", backend, n_layer=1)
    projected = []
    hook = model.transformer.h[0].attn.qkv.register_forward_hook(lambda *call: projected.append(call[-1]))
    ids = tiny.tokens(25)
    tiny.uncached(model, ids)
    hook.remove()
    keys = projected[0].view(25, -1, 12)[:, 4:6].transpose(0, 1)  # after the 4 query heads

    model.set_kv_caches(kv_cache=Watching(16))
    model.step({0: ids})
    tiny.assert_close(seen[0], keys[:, :20])
    tiny.assert_close(seen[1], keys[:, 4:24])


def test_keys_can_be_moved_with_gradients_after_inference():
    model = tiny.model("dense", n_layer=1)
    model.set_kv_caches(kv_cache="window", kv_budget=16)
    layer = model.executor.pool.layout.drivers[0].layer
    keys = torch.randn(2, 3, 12, requires_grad=True)
    with torch.inference_mode():
        moved_keys(layer, keys, 5)
    moved_keys(layer, keys, 5).square().sum().backward()
    tiny.assert_close(keys.grad, 2 * keys.detach())  # a rotation keeps lengths
