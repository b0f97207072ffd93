"""Finetuning through a bounded cache, against one dense pass under the mask of what a real cache held."""

import json
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import oracles
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from test_finetune import trained
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.policies import WindowKVCache
from litcache.cli import main
from litcache.finetune import bounded, recomputing
from litcache.finetune.examples import Example
from litcache.finetune.options import CacheArgs
from litcache.kvcache import DenseKVCache, EvictingKVCache

FIXTURES = Path(__file__).parent / "fixtures"
BUDGET = 16
ROWS = [{"prompt": f"Say {word} " * 3, "completion": word * 4} for word in ("a", "bee", "sea", "delta")]
SHORT = {"train": {"max_steps": 1, "global_batch_size": 2}, "eval": {"max_new_tokens": 0}}
H2O = {"kv_cache": "h2o", "kv_budget": BUDGET}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """Chunks end inside intervals, and are computed again at several depths."""
    monkeypatch.setattr(bounded, "_CHUNK_TOKENS_ON_CPU", 11)
    monkeypatch.setattr(recomputing, "_PARTS", 2)


class OwnPolicy(EvictingKVCache):
    uses_inputs = True

    def score(self, entries):
        return entries.keys @ entries.inputs[-1, :12]


class RandomPolicy(EvictingKVCache):
    def score(self, entries):
        return torch.rand(entries.positions.shape)


class OwnAttention(DenseKVCache):
    def attend(self, q, k, v, state, positions):
        return 2 * super().attend(q, k, v, state, positions)


class Masked(MultiHeadSelfAttention):
    """Whole sequences, in which each head of each block sees what its mask says."""

    def __init__(self, model, masks, pinned):
        super().__init__(model.mha.scale)
        self.masks, self.pinned = masks, pinned
        self.angles = model.config.rope_base ** -(torch.arange(6) / 6)

    def __call__(self, inputs, layer, table=None):
        if layer.kind == "recurrent":
            return super().__call__(inputs, layer)
        mask = self.masks[layer.index].repeat_interleave(2, dim=0)
        q, k, v = inputs.q[0], inputs.k[0].repeat_interleave(2, dim=1), inputs.v[0].repeat_interleave(2, dim=1)
        scores = torch.einsum("qhd,khd->hqk", q, k)
        if self.pinned and not layer.window:  # moving the pinned keys up is the same as moving the query back
            evicted = torch.arange(1, len(q) + 1) - mask[0].sum(1)
            turn = torch.polar(torch.ones(()), -evicted[:, None, None] * self.angles)
            moved = torch.complex(*q.chunk(2, dim=-1)) * turn
            to_pinned = torch.einsum("qhd,khd->hqk", torch.cat([moved.real, moved.imag], dim=-1), k)
            scores = torch.where(torch.arange(len(q)) < self.pinned, to_pinned, scores)
        weights = (scores * self.scale).masked_fill(~mask, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v)[None]


def generated(model, ids, kv_cache):
    """The logits of decoding one token at a time, and for each block [heads, queries, keys]: what each token saw."""
    memory = model.set_kv_caches(kv_cache=kv_cache, kv_budget=None if is_function(kv_cache) else BUDGET)
    blocks = [index for index, kind in enumerate(model.config.layer_types) if "attention" in kind]
    masks = {block: torch.zeros(2, len(ids), len(ids), dtype=torch.bool) for block in blocks}
    logits = []
    for position, token in enumerate(ids):
        logits.append(model.step({0: [token]})[0])
        for block, mask in masks.items():
            for head, kept in enumerate(memory.kept(0, block)):
                mask[head, position, kept] = True
    model.clear_kv_caches()
    return torch.cat(logits), masks


def is_function(kv_cache):
    return callable(kv_cache) and not isinstance(kv_cache, type)


def exact_in_the_first_block(index):
    return OwnPolicy(BUDGET) if index else DenseKVCache()


def through(model, kv_cache, budget=BUDGET):
    given = CacheArgs(kv_cache, None if is_function(kv_cache) else budget)
    return bounded.NextTokenThroughCache(model, bounded.TrainingCache(model, given))


@pytest.mark.parametrize(
    ("model_kind", "kv_cache", "pinned"),
    [
        ("dense", "h2o", 0),
        ("dense", "window", 4),
        ("dense", exact_in_the_first_block, 0),
        ("hybrid", "h2o", 0),
        ("hybrid", "window(pinned=7)", 7),
        ("hybrid", OwnPolicy, 0),
        ("windowed", "snapkv", 0),
    ],
)
def test_gradients_equal_those_of_a_dense_pass_under_the_same_mask(model_kind, kv_cache, pinned):
    model = tiny.model(model_kind)
    examples = [Example.of(tiny.tokens(52), [range(2, 5), range(25, 52)]), Example.of(tiny.tokens(9), [range(3, 9)])]
    own_attention, weights = model.mha, list(model.parameters())
    expected = 0
    for ids, is_trained in examples:
        ids = torch.from_numpy(ids.astype(np.int64))
        decoded, masks = generated(model, ids[:-1].tolist(), kv_cache)
        model.mha = Masked(model, masks, pinned)
        logits = model(ids[None, :-1])[0]
        model.mha = own_attention
        assert_close(logits, decoded)
        assert len(ids) < BUDGET or (logits - tiny.uncached(model, ids[:-1].tolist())).abs().max() > 0.01
        expected += F.cross_entropy(logits[is_trained[1:]], ids[is_trained], reduction="sum")
    expected_gradients = torch.autograd.grad(expected, weights)

    ours = through(model, kv_cache)
    with torch.no_grad():
        assert_close(ours(examples), expected, 1e-5)
    for ours.activation_checkpointing in (False, True):
        for actual, wanted in zip(torch.autograd.grad(ours(examples), weights), expected_gradients, strict=True):
            assert_close(actual, wanted, 1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_chunk_is_computed_again_with_the_same_randomness_and_precision(autocast, monkeypatch):
    model = tiny.model("dense", n_layer=2)
    model.transformer.h[0].register_forward_hook(lambda module, inputs, output: F.dropout(output, 0.3))

    def gradient():
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            loss = through(model, RandomPolicy)([Example.of(tiny.tokens(50), [range(50)])])
        return torch.autograd.grad(loss, model.transformer.wte.weight)[0]

    def keeping_everything(advance, steps, carry, weights):
        for step in steps:
            carry = advance(step, carry)
        return carry

    recomputed = gradient()
    monkeypatch.setattr(bounded, "run_chain", keeping_everything)
    assert_close(recomputed, gradient(), 1e-5)


def peak_saved_bytes(model, length, budget):
    """The most that autograd holds at once for the backward pass, apart from the weights."""
    weights = {weight.data_ptr() for weight in model.parameters()}
    held = peak = 0

    def count(change):
        nonlocal held, peak
        held += change
        peak = max(peak, held)

    def pack(tensor):
        saved = tensor.detach()
        if tensor.data_ptr() not in weights:
            count(tensor.nbytes)
            weakref.finalize(saved, count, -tensor.nbytes)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        through(model, "h2o", budget)([Example.of(tiny.tokens(length + 1), [range(length + 1)])]).backward()
    return peak


def test_memory_follows_the_budget_and_not_the_length(monkeypatch):
    monkeypatch.setattr(bounded, "_CHUNK_TOKENS_ON_CPU", 32)
    model = tiny.model("dense", n_layer=1)
    short, long, larger = (peak_saved_bytes(model, *sizes) for sizes in [(128, 32), (1024, 32), (1024, 512)])
    assert long < 1.2 * short and larger > 2 * long


def logprobs(llm):
    reply = llm.complete("Say bee " * 5, max_new_tokens=3, logprobs=0, ignore_eos=True)
    return pytest.approx([token.logprob for token in reply.logprobs], abs=1e-4)


def load(folder, **options):
    return LLM.load(folder, precision="32-true", **options)


def same_replies(a, b):
    return logprobs(a).expected == logprobs(b)


@pytest.mark.parametrize("method", ["lora", "adapter", "adapter_v2", "full"])
def test_the_result_runs_and_is_validated_through_its_cache(method, folder, tmp_path, capsys):
    text = "One piece of text, and longer than the budget."
    (tmp_path / "val.jsonl").write_text(json.dumps({"text": text}))
    llm = load(folder)
    options = SHORT | {"eval": {"max_new_tokens": 20}, "val_data": tmp_path / "val.jsonl", "precision": "32-true"}
    log = llm.finetune(ROWS, tmp_path / "out", method=method, **H2O, **options)
    state = load_file(tmp_path / "out/training_state.safetensors")
    assert any(moment.any() for name, moment in state.items() if name.startswith("exp_avg."))

    result = load(tmp_path / "out")
    assert same_replies(result, llm) and same_replies(result, load(tmp_path / "out", **H2O))
    assert not same_replies(result, load(tmp_path / "out", kv_cache="dense"))
    ids = [*llm.tokenizer.encode(text), 2]
    assert f"Sample: {result.generate(ids[:16], max_new_tokens=20)!r}" in capsys.readouterr().err
    result.memory.reset()
    loss = F.cross_entropy(result.model.step({0: ids[:-1]})[0], torch.tensor(ids[1:]))
    assert log[-1]["val_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_each_option_overrides_the_remembered_one(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "tuned")
    shutil.copy(FIXTURES / "remembered-cache-v1/generation_config.json", tmp_path / "tuned")
    for given, meant in [
        ({}, {"kv_cache": "window(pinned=6)", "kv_budget": 16}),
        ({"kv_budget": 24}, {"kv_cache": "window(pinned=6)", "kv_budget": 24}),
        ({"kv_cache": "h2o"}, H2O),
        ({"kv_cache": "dense"}, {}),
    ]:
        assert same_replies(load(tmp_path / "tuned", **given), load(folder, **meant))


def test_a_further_finetune_keeps_the_cache_or_forgets_it(folder, tmp_path):
    load(folder).finetune(ROWS, tmp_path / "base", method="full", **H2O, **SHORT)
    kept = load(tmp_path / "base").finetune(ROWS, tmp_path / "kept", **SHORT)
    exact = load(tmp_path / "base").finetune(ROWS, tmp_path / "exact", kv_cache="dense", **SHORT)
    assert kept[0]["train_loss"] != exact[0]["train_loss"]
    assert same_replies(load(tmp_path / "kept"), load(tmp_path / "kept", **H2O))
    assert same_replies(load(tmp_path / "exact"), load(tmp_path / "exact", kv_cache="dense"))


def test_the_commands_and_transformers_run_the_result(tokenizer_dir, tmp_path, capsys):
    oracles.make("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "text.txt").write_text("word " * 150)
    flags = ["finetune", tmp_path / "base", "--tokenizer_dir", tokenizer_dir, "--data", tmp_path / "text.txt"]
    flags += ["--kv_cache", "snapkv(budget=16)", "--train.max_seq_length", 30, "--train.max_steps", 1]
    assert main([*map(str, flags), "--train.global_batch_size", "1", "--out_dir", str(tmp_path / "out")]) == 0
    assert main(["export", str(tmp_path / "out"), "--out_dir", str(tmp_path / "merged")]) == 0
    assert main(["generate", str(tmp_path / "merged"), "--prompt", "Hi", "--max_new_tokens", "1"]) == 0
    assert "--kv_cache snapkv --kv_budget 16" in capsys.readouterr().err
    assert oracles.load(tmp_path / "merged").generate(torch.tensor([[5, 6]]), max_new_tokens=1).shape == (1, 3)


def test_text_is_cut_into_pieces_of_four_budgets(folder, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("word " * 150)
    flags = ["--data", str(tmp_path / "text.txt"), "--kv_cache", "h2o", "--kv_budget", "100", "--dry_run"]
    assert main(["finetune", str(folder), *flags]) == 0
    assert len(json.loads(capsys.readouterr().out.splitlines()[0])["tokens"]) == 400


def test_a_built_in_object_is_remembered_with_its_options(folder, tmp_path):
    load(folder).finetune(ROWS, tmp_path / "out", kv_cache=WindowKVCache(BUDGET, pinned=6), **SHORT)
    assert same_replies(load(tmp_path / "out"), load(tmp_path / "out", kv_cache="window(pinned=6)"))
    assert not same_replies(load(tmp_path / "out"), load(tmp_path / "out", kv_cache="window"))


def test_a_remembered_import_path_is_only_reported(folder, tmp_path, monkeypatch):
    load(folder).finetune(ROWS, tmp_path / "out", kv_cache=OwnPolicy(BUDGET), **SHORT)
    with pytest.warns(UserWarning, match="test_bounded_training.OwnPolicy.*budget of 16"):
        unnamed = load(tmp_path / "out")
    assert same_replies(unnamed, load(tmp_path / "out", kv_cache="dense"))
    named = load(tmp_path / "out", kv_cache="test_bounded_training.OwnPolicy")
    assert same_replies(named, load(tmp_path / "out", kv_cache=OwnPolicy(BUDGET)))

    (tmp_path / "never_named.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    entry = {"version": 1, "kv_cache": "never_named.Policy(window=1)", "kv_budget": 16}
    tiny.edit_json(folder / "generation_config.json", litcache_kv_cache=entry)
    with pytest.warns(UserWarning, match="never_named"):
        load(folder).finetune(ROWS, tmp_path / "again", **SHORT)
    assert "never_named" not in sys.modules


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("h2o", "Repair"),
        ({"version": 1, "kv_cache": "h2o", "kv_budget": "many"}, "Repair"),
        ({"version": 2}, "Upgrade"),
    ],
)
def test_a_damaged_or_newer_entry_is_refused(entry, cause, folder):
    tiny.edit_json(folder / "generation_config.json", litcache_kv_cache=entry)
    with pytest.raises(LitCacheError, match=cause):
        LLM.load(folder)


def test_resuming_is_exact_and_needs_the_same_cache(folder, tmp_path):
    def run(name, steps, **cache):
        train = {"max_steps": steps, "global_batch_size": 1, "min_lr": 0.01}
        options = SHORT | {"train": train, "lr": 0.01, "lora_dropout": 0.2, "resume": True}
        load(folder).finetune(ROWS, tmp_path / name, **options, **cache)

    run("whole", 2, **H2O)
    run("parts", 1, **H2O)
    for other in ({}, H2O | {"kv_budget": 20}):
        with pytest.raises(LitCacheError, match=r"had kv_cache H2OKVCache\(budget=16"):
            run("parts", 2, **other)
    run("parts", 2, **H2O)
    assert torch.equal(trained(tmp_path / "parts"), trained(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache": "h2o"}, "needs a kv_budget"),
        ({"kv_budget": 16}, "needs a kv_cache"),
        ({"kv_cache": OwnAttention()}, "its own allocate or attend"),
        (H2O | {"devices": 2, "strategy": "fsdp"}, "Use ddp"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_trace(options, cause, folder, tmp_path):
    llm = load(folder)
    with pytest.raises(LitCacheError, match=cause):
        llm.finetune(ROWS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists() and same_replies(llm, load(folder))


@pytest.mark.parametrize(("budget", "cause"), [(200, "No example is longer"), (5000, "no effect")])
def test_a_budget_that_evicts_nothing_is_named(budget, cause, folder, tmp_path):
    with pytest.warns(UserWarning, match=cause):
        load(folder).finetune(ROWS, tmp_path / "out", kv_cache="h2o", kv_budget=budget, **SHORT)
