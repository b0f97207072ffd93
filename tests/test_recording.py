"""A recorded step must notice whatever would make its replay wrong."""

import pytest
import tiny
import torch
from tiny import assert_close
from torch import nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.model.mixers import CausalSelfAttention
from litcache.ops import library

IDS = tiny.tokens(6)


def one_by_one(model, memory):
    memory.free(0)
    return torch.cat([model.step({0: [token]})[0] for token in IDS])


def test_replays_do_not_run_the_model_and_their_results_are_the_callers(monkeypatch):
    model = tiny.model("hybrid")
    expected, memory = tiny.uncached(model, IDS), model.set_kv_caches()
    one_by_one(model, memory)
    monkeypatch.setattr(type(model), "run", None)
    assert_close(one_by_one(model, memory), expected)


class Doubling(MultiHeadSelfAttention):
    def __call__(self, *arguments):
        return 2 * super().__call__(*arguments)


class Shifting(CausalSelfAttention):
    def forward(self, x, step):
        return super().forward(x, step) + x.tanh()


CHANGES = {
    "hook": lambda m: m.transformer.h[1].mlp.proj.register_forward_hook(lambda module, x, y: y.flip(-1)),
    "pre-hook": lambda m: m.lm_head.register_forward_pre_hook(lambda module, x: (x[0].tanh(),)),
    "embedding hook": lambda m: m.transformer.wte.register_forward_hook(lambda module, x, y: y * 2),
    "foreign module": lambda m: setattr(m.transformer.h[0], "mlp", nn.Linear(40, 40)),
    "weightless module": lambda m: setattr(m.transformer.h[0], "post_mlp_norm", nn.Tanh()),
    "patched forward": lambda m: setattr(m.transformer.h[3].mlp, "forward", torch.sin),
    "subclass": lambda m: setattr(m.transformer.h[2].attn, "__class__", Shifting),
    "mha": lambda m: setattr(m, "mha", Doubling(m.mha.scale)),
    "scale": lambda m: setattr(m.mha, "scale", 2.0),
    "new parameter": lambda m: setattr(m.lm_head, "weight", nn.Parameter(torch.randn(tiny.VOCAB, 40))),
    "transposed parameter": lambda m: setattr(m.lm_head, "weight", nn.Parameter(torch.randn(40, tiny.VOCAB).T)),
    "cast": lambda m: m.half(),
    "state dict": lambda m: m.load_state_dict(tiny.model("hybrid", seed=1).state_dict(), assign=True),
}


@pytest.mark.filterwarnings("ignore:The weights have changed")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_recording_is_noticed(change):
    model = tiny.model("hybrid")
    memory = model.set_kv_caches(kv_dtype="float32")
    before = one_by_one(model, memory)
    CHANGES[change](model)
    after = one_by_one(model, memory)
    assert not torch.equal(before, after)
    assert_close(after, tiny.uncached(model, IDS))


def test_a_hook_sees_every_step_and_may_keep_what_it_sees():
    model, seen = tiny.model("hybrid"), []
    model.transformer.h[2].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    one_by_one(model, model.set_kv_caches())
    tiny.uncached(model, IDS)
    assert_close(torch.cat(seen[:-1], dim=1), seen[-1])


@pytest.mark.parametrize("fused", [False, True])
def test_new_weights_empty_a_users_sequences_with_a_warning(fused):
    model = tiny.model("hybrid")
    memory = model.set_kv_caches()
    model.step({0: IDS})
    model(torch.tensor([IDS])).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=fused).step()
    with pytest.warns(UserWarning, match="weights have changed"):
        assert memory.length(0) == 0


def test_threads_are_the_models_own(backend):
    model, before = tiny.model("hybrid", backend), torch.get_num_threads()
    model.threads = before + 3
    assert_close(one_by_one(model, model.set_kv_caches()), tiny.uncached(model, IDS))
    assert torch.get_num_threads() == before


def test_without_kernels_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(ops, "__path__", [])
    monkeypatch.setattr(library, "runnable_libraries", library.functools.cache(library.runnable_libraries.__wrapped__))
    with pytest.warns(UserWarning, match="hides any installed litcache. Install GCC or Clang") as caught:
        backends = [tiny.llm("hybrid").complete(IDS, max_new_tokens=2).backend for _ in range(2)]
    assert (backends, len(caught)) == (["torch", "torch"], 1)


def test_long_steps_reuse_each_others_memory_but_not_what_a_caller_still_holds():
    model = tiny.model("hybrid")
    ids = tiny.tokens(100)
    expected = tiny.uncached(model, ids)
    memory = model.set_kv_caches(kv_dtype="float32")
    results = []
    for length in (100, 90, 3, 70, 100):
        memory.reset()
        results.append(model.step({0: ids[:length]}, logits="all")[0])
    for logits in results:
        assert_close(logits, expected[: len(logits)])
