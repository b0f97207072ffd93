"""A program as a user of release 0.1.0 wrote it, which calls all that its reference promised.

Additions leave these tests passing. Never edit one to make it pass: a failure means that such a program has broken.
It uses only public names. test_released_commands.py has the commands, and test_released_files.py the stored formats.
"""

import dataclasses
import inspect
import operator
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from released_cases import IDS, OwnCache
from tiny import VOCAB, assert_close, uncached

from litcache import GPT, LLM, Block, CacheError, Completion, Config, LitCacheError
from litcache.attention import MultiHeadSelfAttention
from litcache.kvcache import (
    AppendOnly,
    Batch,
    DenseKVCache,
    Entries,
    EvictingKVCache,
    HybridKVCache,
    KVCache,
    LayerSpec,
    Memory,
    Mutable,
    RecurrentKVCache,
    State,
)
from litcache.testing import check_kv_cache

REPLY = "prompt, sys_prompt=None, max_new_tokens=256, temperature=None, top_k=None, top_p=None"
REPLY_KEYWORDS = """*, min_p=None, repetition_penalty=None, logits_processor=None, stop=None, seed=None, num_samples=1,
    raw=False, ignore_eos=False, template_kwargs=None, logprobs=None, json_schema=None"""
SIGNATURES = {
    "LLM.load": """model, init="pretrained", tokenizer_dir=None, access_token=None, distribute="auto", *,
        precision=None, quantize=None, backend="auto", threads=None, adapter=None, draft=None, draft_tokens=None,
        kv_cache=None, kv_budget=None, kv_dtype=None, max_seq_length=None, batch_size=8, prefix_reuse=True,
        checkpoint_bytes=None""",
    "llm.complete": f"{REPLY}, {REPLY_KEYWORDS}",
    "llm.generate": f"{REPLY}, return_as_token_ids=False, stream=False, {REPLY_KEYWORDS}",
    "llm.distribute": """accelerator="auto", devices="auto", precision=None, quantize=None, generate_strategy=None,
        fixed_kv_cache_size=None, *, num_nodes=None""",
    "llm.finetune": 'data, out_dir="out/finetune", **options',
    "llm.save": "out_dir",
    "llm.save_cache": "path",
    "llm.load_cache": "path",
    "llm.kv_cache_initialized": "",
    "llm.tokenizer.encode": "text, add_special_tokens=True",
    "llm.tokenizer.decode": "token_ids, skip_special_tokens=True",
    "GPT": "config, **mha_kwargs",
    "GPT.from_name": "name, **overrides",
    "llm.model.forward": "idx",
    "llm.model.set_kv_caches": """batch_size=1, max_seq_length=None, *, kv_cache=None, kv_budget=None, kv_dtype=None,
        checkpoint_bytes=None, fixed=False""",
    "llm.model.clear_kv_caches": "",
    "llm.model.step": 'tokens, *, tentative=False, logits="all", hidden_layers=()',
    "Block": "config, block_idx, kv_cache=None",
    "Config.from_name": "name, **overrides",
    "Config.from_file": "path, **overrides",
    "Config": """*, name="", block_size=4096, vocab_size=32000, n_layer=16, n_embd=1024, layer_types=("attention",),
        tie_embeddings=False, scale_embeddings=False, parallel_residual=False, norm_class_name="RMSNorm",
        norm_eps=1e-5, norm_unit_offset=False, norm_placement="pre", n_head=16, n_query_groups=0, head_size=0,
        attn_bias=False, attn_proj_bias=False, attn_output_gate=False, attention_scores_scalar=None, norm_qk=None,
        sliding_window_size=None, rope_base=10000.0, rotary_percentage=1.0, rope_scaling=None, rope_local_base=None,
        rope_local_scaling=None, learned_positions=False, delta_key_heads=0, delta_value_heads=0, delta_key_size=0,
        delta_value_size=0, delta_conv_size=4, delta_negative_eigenvalues=False, delta_output_gate=None,
        delta_norm_eps=None, intermediate_size=0, mlp_gated=True, mlp_activation="silu", mlp_bias=False, n_expert=0,
        n_expert_per_token=0, moe_intermediate_size=0, shared_expert_size=0, moe_renormalize=True,
        dense_mlp_layers=()""",
    "llm.memory.length": "seq",
    "llm.memory.reachable": "seq, n",
    "llm.memory.truncate": "seq, n",
    "llm.memory.checkpoint": "seq",
    "llm.memory.fork": "src, dst",
    "llm.memory.free": "seq",
    "llm.memory.keep": "seq",
    "llm.memory.reset": "",
    "llm.memory.shift": "seq, start, stop",
    "llm.memory.save": "seq, path",
    "llm.memory.load": "seq, path",
    "KVCache.allocate": "self, layer, capacity",
    "KVCache.attend": "self, q, k, v, state, positions",
    "KVCache.options": "self",
    "HybridKVCache": "attention=None, recurrent=None",
    "EvictingKVCache": "budget",
    "EvictingKVCache.score": "self, entries",
    "AppendOnly": "tensor, dim=0",
    "Mutable": "tensor",
    "MultiHeadSelfAttention": "scale, chunk_size=64",
    "llm.model.mha.scaled_dot_product_attention": "query, k_and_v, mask=None, *, is_causal=False",
    "check_kv_cache": "kv_cache, *, kv_budget=None, kv_dtype=None, exact=False, config=None",
}
SHORT = {"max_new_tokens": 6, "ignore_eos": True}


@pytest.fixture
def llm(tokenizer_dir):
    return tiny.llm("hybrid", tokenizer_dir)


def breaks(released, function):
    """The ways in which a call that fitted the released parameters could fail, or mean something else."""
    before = inspect.signature(eval(f"lambda {' '.join(released.split())}: None")).parameters
    now = inspect.signature(function).parameters
    found = []
    for position, old in enumerate(before.values()):
        new = now.get(old.name)
        if old.kind is old.VAR_KEYWORD:
            if not any(parameter.kind is old.kind for parameter in now.values()):
                found.append("other keywords are refused")
        elif new is None or new.kind is new.POSITIONAL_ONLY:
            found.append(f"{old.name} is gone")
        elif old.kind is not old.KEYWORD_ONLY and (new.kind is not old.kind or list(now).index(old.name) != position):
            found.append(f"{old.name} has moved")
        elif old.default is not old.empty and repr(new.default) != repr(old.default):
            found.append(f"{old.name} has another default")
    for new in now.values():
        variadic = new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        if new.name not in before and new.default is new.empty and not variadic:
            found.append(f"{new.name} is now required")
    return found


def test_the_check_of_signatures_sees_each_kind_of_break():
    released = "a, b=1, *, c=2"
    assert breaks(released, lambda a, b=1, new=0, *, newer=0, c=2: None) == []
    assert breaks(released, lambda a, b=1: None) == ["c is gone"]
    assert breaks(released, lambda a, new=0, b=1, *, c=2: None) == ["b has moved"]
    assert breaks(released, lambda a, *, b=1, c=2: None) == ["b has moved"]
    assert breaks(released, lambda a, b=1, *, c=3: None) == ["c has another default"]
    assert breaks(released, lambda a, b=1, *, c=2, new: None) == ["new is now required"]


def test_every_signature_takes_the_released_calls(llm):
    names = SimpleNamespace(**globals() | {"llm": llm})
    found = {name: breaks(released, operator.attrgetter(name)(names)) for name, released in SIGNATURES.items()}
    assert {name: reasons for name, reasons in found.items() if reasons} == {}


def test_loading_with_every_argument(folder, tokenizer_dir):
    llm = LLM.load(
        *(folder, "pretrained", tokenizer_dir, None, None),
        precision="32-true",
        quantize="int8",
        backend="torch",
        threads=1,
        adapter=None,
        draft="ngram",
        draft_tokens=2,
        kv_cache="h2o",
        kv_budget=16,
        kv_dtype=("int8", "int4"),
        max_seq_length=99,
        batch_size=3,
        prefix_reuse=False,
        checkpoint_bytes=2**20,
    )
    assert not llm.kv_cache_initialized()
    assert [llm.complete("Hello", **SHORT).cached_tokens for _ in range(2)] == [0, 0]
    assert llm.kv_cache_initialized()
    assert isinstance(llm.model, GPT) and isinstance(llm.memory, Memory) and isinstance(llm.config, Config)
    assert (llm.model.backend, llm.model.threads, llm.model.config) == ("torch", 1, llm.config)
    assert (llm.memory.batch_size, llm.memory.max_seq_length, llm.model.max_seq_length) == (3, 99, 99)


def test_distributing_with_every_argument(folder):
    llm = LLM.load(folder, distribute=None)
    llm.distribute("cpu", 1, "bf16-true", "int8", "sequential", 50, num_nodes=1)
    assert llm.memory.max_seq_length == 50 and llm.memory.nbytes > 0
    assert llm.model.transformer.ln_f.weight.dtype == torch.bfloat16
    assert len(llm.complete([5], max_new_tokens=99, ignore_eos=True).token_ids) in (49, 50)


def test_a_completion(llm):
    prompt = llm.tokenizer.encode("Hello there", True)
    assert isinstance(prompt, list) and llm.tokenizer.decode(prompt, True) == "Hello there"
    assert llm.tokenizer.decode([1], skip_special_tokens=False) == "<|im_start|>"
    reply = llm.complete("Hello there", None, 6, 0, raw=True, ignore_eos=True, logprobs=2)
    assert isinstance(reply, Completion)
    assert reply.token_ids == tiny.greedy(llm.model, prompt, 6)
    assert reply.text == llm.tokenizer.decode(reply.token_ids)
    assert (reply.finish_reason, reply.prompt_tokens, reply.cached_tokens, reply.steps) == ("length", 11, 0, 5)
    assert reply.prefill_seconds > 0 and reply.decode_seconds > 0 and reply.backend in ("native", "torch")
    first, expected = reply.logprobs[0], uncached(llm.model, prompt)[-1].log_softmax(-1).topk(2)
    assert (first.token_id, first.logprob) == (reply.token_ids[0], pytest.approx(expected.values[0].item(), abs=1e-3))
    alternatives = dict(zip(expected.indices.tolist(), expected.values.tolist(), strict=True))
    assert first.alternatives == pytest.approx(alternatives, abs=1e-3)


def test_generating_with_every_argument(llm):
    def only_letters(token_ids, logits):
        allowed = torch.tensor(llm.tokenizer.encode("abc"))
        return torch.full_like(logits, -torch.inf).index_copy(-1, allowed, logits[..., allowed])

    positional = ("Hi", "Be brief", 9, 0.9, 40, 0.95)
    keywords = {"min_p": 0.01, "repetition_penalty": 1.1, "logits_processor": only_letters, "seed": 3}
    keywords |= {"stop": ["z"], "ignore_eos": True, "template_kwargs": {"enable_thinking": False}}
    replies = llm.complete(*positional, num_samples=2, **keywords)
    assert [len(reply.text) for reply in replies] == [9, 9] and set(replies[0].text) <= set("abc")
    assert llm.generate(*positional, num_samples=2, **keywords) == [reply.text for reply in replies]
    reply = llm.complete(*positional, **keywords)
    assert torch.equal(llm.generate(*positional, True, **keywords), torch.tensor(reply.token_ids))
    assert llm.complete(*positional, **keywords | {"stop": reply.text[0]}).finish_reason == "stop"

    stream = llm.generate(*positional, False, True, **keywords)
    assert stream.completion is None
    assert "".join(stream) == reply.text == stream.completion.text
    stream = llm.generate(*positional, False, True, **keywords)
    assert isinstance(next(stream), str)
    stream.close()
    assert list(stream) == []
    assert llm.generate("Hi", json_schema={"type": "boolean"}).strip() in ("true", "false")


def test_each_kind_of_prompt(llm):
    conversation = [{"role": "user", "content": "Hi"}]
    ids = llm.tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    expected = tiny.greedy(llm.model, ids, 6)
    assert [reply.token_ids for reply in llm.complete(["Hi", conversation, ids], **SHORT)] == [expected] * 3


def test_finetuning_and_saving(folder, tmp_path):
    llm = LLM.load(folder, precision="32-true")
    rows = [{"prompt": "a", "completion": "bbb"}]
    options = {"method": "lora", "lora_r": 2, "lr": 0.02, "train": {"max_steps": 3}, "eval": {"max_new_tokens": 0}}
    log = llm.finetune(rows, tmp_path / "trained", **options)
    assert log[-1]["train_loss"] < log[0]["train_loss"]
    reply = llm.complete(IDS[:30], **SHORT)
    llm.save(tmp_path / "saved")
    llm.save_cache(tmp_path / "talk.cache")
    trained = LLM.load(tmp_path / "trained", precision="32-true")
    for later in (trained, LLM.load(folder, precision="32-true", adapter=tmp_path / "saved")):
        later.load_cache(tmp_path / "talk.cache")
        again = later.complete(IDS[:30], **SHORT)
        assert (again.token_ids, again.cached_tokens) == (reply.token_ids, 29)


def test_configs_and_errors(tmp_path):
    (tmp_path / "mine.yaml").write_text("n_layer: 2\nn_embd: 64\nn_head: 4\n")
    config = Config.from_file(tmp_path / "mine.yaml", vocab_size=10)
    assert config == Config(name="mine", n_layer=2, n_embd=64, n_head=4, vocab_size=10)
    assert (config.head_size, config.n_query_groups, config.intermediate_size) == (16, 4, 256)
    assert dataclasses.replace(config, block_size=7).block_size == 7
    model = GPT.from_name("gdn2-hybrid-tiny", vocab_size=10).eval()
    assert model.config == Config.from_name("gdn2-hybrid-tiny", vocab_size=10)
    model.max_seq_length = 3
    with pytest.raises(LitCacheError):
        model.forward(torch.ones(1, 4, dtype=torch.long))
    with pytest.raises(CacheError):
        model.step({0: [1]})
    assert issubclass(CacheError, LitCacheError) and inspect.isclass(Batch)


def test_weights_keep_their_names():
    names = set(tiny.model("dense").state_dict())
    assert {"transformer.wte.weight", "transformer.ln_f.weight", "lm_head.weight"} <= names
    for name in ("norm_1", "attn.qkv", "attn.proj", "norm_2", "mlp.fc_1", "mlp.fc_2", "mlp.proj"):
        assert f"transformer.h.0.{name}.weight" in names


def test_the_attention_object():
    model = GPT(tiny.config("hybrid"), scale=0.3, chunk_size=8)
    assert isinstance(model.mha, MultiHeadSelfAttention) and (model.mha.scale, model.mha.chunk_size) == (0.3, 8)
    q, (k, v) = torch.randn(1, 4, 5, 8), torch.randn(2, 1, 2, 5, 8)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    assert_close(model.mha.scaled_dot_product_attention(q, (k, v), is_causal=True), expected)
    assert_close(model.mha.scaled_dot_product_attention(q, (k, v), torch.ones(5, 5).tril().bool()), expected)


def test_stepping_and_the_memory(kind, backend, tmp_path):
    model = tiny.model(kind, backend)
    model.threads = 1
    expected = uncached(model, IDS[:30])
    memory = model.set_kv_caches(3, 64, kv_cache="hybrid", kv_dtype="float32", checkpoint_bytes=2**20, fixed=True)
    assert (memory.batch_size, memory.max_seq_length, memory.max_tentative) == (3, 64, 16) and memory.nbytes > 0

    output = model.step({0: IDS[:10], 2: torch.tensor(IDS[:4])})
    assert isinstance(output, dict) and set(output) == {0, 2}
    assert_close(output[0], expected[:10])
    memory.checkpoint(0)
    assert_close(model.step({0: IDS[10:20]}, logits="last")[0], expected[19:20])
    assert model.step({0: [*IDS[20:22], 7, 7]}, tentative=True, logits="none")[0].shape == (0, VOCAB)
    assert (memory.length(0), memory.reachable(0, 22), memory.reachable(0, 10)) == (24, 22, 10)
    memory.truncate(0, 22)
    memory.fork(0, 1)
    memory.save(0, tmp_path / "sequence.cache")
    memory.load(2, tmp_path / "sequence.cache")
    memory.truncate(0, 10)
    output = model.step({0: IDS[10:12], 1: IDS[22:24], 2: IDS[22:24]}, tentative={1})
    assert_close(torch.cat([output[0], output[1], output[2]]), expected[[10, 11, 22, 23, 22, 23]])

    memory.free(0)
    assert [memory.length(seq) for seq in range(3)] == [0, 24, 24]
    memory.keep(2)
    assert [memory.length(seq) for seq in range(3)] == [0, 0, 24]
    memory.reset()
    assert memory.length(2) == 0 and memory.can_shift == (kind == "dense")
    model.clear_kv_caches()
    with pytest.raises(CacheError):
        memory.length(0)


def test_shifting(backend):
    """With one block, no key depends on the tokens that are dropped, so the result is exact."""
    model = tiny.model("dense", backend, n_layer=1)
    memory = model.set_kv_caches()
    model.step({0: IDS[:20]})
    memory.shift(0, 3, 9)
    assert_close(model.step({0: IDS[20:21]})[0], uncached(model, IDS[:3] + IDS[9:21])[-1:])


def parts_of(model):
    return [model.transformer.wte, *model.transformer.h, model.transformer.ln_f, model.lm_head]


@torch.no_grad()
def test_calling_the_parts(kind, backend):
    model = tiny.model(kind, backend)
    blocks, calls = model.transformer.h, []
    hooks = [
        block.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True) for block in list(blocks)
    ]
    expected = uncached(model, IDS[:9])
    for hook in hooks:
        hook.remove()
    x = model.transformer.wte(torch.tensor([IDS[:9]]))
    for block, (arguments, keywords, output) in zip(blocks, calls, strict=True):
        assert isinstance(block, Block)
        x = block(x, *arguments[1:], **keywords)
        assert_close(x, output)
    assert_close(model.lm_head(model.transformer.ln_f(x))[0], expected)

    model.set_kv_caches()
    hidden = model.step({0: IDS[:9]}, hidden_layers=[0, 3]).hidden[0]
    assert hidden.shape == (9, 2, model.config.n_embd)
    assert_close(hidden[:, 0], calls[0][2][0])
    assert_close(model.lm_head(model.transformer.ln_f(hidden[:, 1])), expected)


@torch.no_grad()
def test_calling_the_blocks_by_hand():
    model = tiny.model("hybrid", rope_base=None)
    x = model.transformer.wte(torch.tensor([IDS[:9]]))
    for block in model.transformer.h:
        x = block(x, None, model.mha)
    assert_close(model.lm_head(model.transformer.ln_f(x))[0], uncached(model, IDS[:9]))


def test_hooks_see_and_change_every_part_in_every_step(backend):
    model, seen = tiny.model("hybrid", backend), {}
    plain = uncached(model, IDS[:9])

    def steer(part, arguments, output):
        seen.setdefault(part, []).append(output.reshape(-1, output.size(-1)).clone())
        return output + 0.1

    for part in parts_of(model):
        part.register_forward_hook(steer)
        part.register_forward_pre_hook(lambda _, arguments: (arguments[0].clone(), *arguments[1:]))
    expected = uncached(model, IDS[:9])
    assert not torch.allclose(expected, plain, atol=0.1)
    whole = {part: outputs.pop() for part, outputs in seen.items()}
    model.set_kv_caches()
    steps = [IDS[:5], *([token] for token in IDS[5:9])]
    assert_close(torch.cat([model.step({0: tokens})[0] for tokens in steps]), expected)
    for part in parts_of(model):
        assert_close(torch.cat(seen[part]), whole[part])


def test_choosing_strategies(backend):
    model = tiny.model("hybrid", backend)
    expected = uncached(model, IDS[:9])
    for choice in (
        HybridKVCache(),
        HybridKVCache(DenseKVCache(), RecurrentKVCache()),
        lambda index: DenseKVCache() if index == 2 else RecurrentKVCache(),
        "litcache.kvcache.DenseKVCache",
    ):
        model.set_kv_caches(kv_cache=choice)
        assert all(isinstance(block.attn.kv_cache, KVCache) for block in model.transformer.h)
        assert_close(model.step({0: IDS[:9]})[0], expected)

    model.set_kv_caches(kv_cache=OwnCache(span=2))
    narrow = model.step({0: IDS[:9]})[0]
    assert not torch.allclose(narrow, expected, atol=0.01)
    model.clear_kv_caches()
    own = OwnCache(span=2)
    block = Block(model.config, 2, own).eval()
    assert block.attn.kv_cache is own and Block(model.config, 2).attn.kv_cache is None
    block.load_state_dict(model.transformer.h[2].state_dict())
    model.transformer.h[2] = block
    model.set_kv_caches()
    assert_close(model.step({0: IDS[:9]})[0], narrow)


def test_what_a_whole_cache_is_given(backend, tmp_path):
    calls = []

    class Spy(OwnCache):
        def __init__(self, budget):
            super().__init__(span=budget)

        def attend(self, q, k, v, state, positions):
            calls.append((state, state.length, positions.tolist(), q.shape, k.shape, v.shape))
            return super().attend(q, k, v, state, positions)

    model = tiny.model("windowed", backend, n_layer=1)
    memory = model.set_kv_caches(kv_cache=Spy, kv_budget=9)
    model.step({0: IDS[:5]})
    model.step({0: IDS[5:7]})
    state, *rest = calls[-1]
    assert rest == [5, [5, 6], (2, 4, 12), (2, 2, 12), (2, 2, 12)]
    layer = state.layer
    assert isinstance(state, State) and isinstance(layer, LayerSpec)
    assert (layer.index, layer.kind, layer.window, layer.conv_size) == (0, "attention", 4, 0)
    assert (layer.query_heads, layer.key_heads, layer.value_heads) == (4, 2, 2)
    assert (layer.key_size, layer.value_size, layer.scale) == (12, 12, pytest.approx(12**-0.5))
    assert (layer.dtype, layer.device) == (torch.float32, torch.device("cpu"))
    assert (Spy(9).options(), Spy.layer_kinds) == ({"span": 9}, ("attention",))
    assert (AppendOnly(state["v"], 1).dim, Mutable(state["seen"]).tensor.item()) == (1, 7)

    memory.save(0, tmp_path / "spy.cache")
    with pytest.raises(CacheError):
        model.set_kv_caches(kv_cache=Spy, kv_budget=10).load(0, tmp_path / "spy.cache")


class OwnDeltaRule(KVCache):
    """A user's cache for recurrent layers, a token at a time."""

    layer_kinds = ("recurrent",)

    def allocate(self, layer, capacity):
        channels = (layer.query_heads + layer.key_heads) * layer.key_size + layer.value_heads * layer.value_size
        return {
            "inputs": Mutable(torch.zeros(layer.conv_size, channels)),
            "matrix": Mutable(torch.zeros(layer.value_heads, layer.key_size, layer.value_size)),
        }

    def attend(self, q, k, v, state, positions, gates):
        layer, outputs = state.layer, []
        log_decay, erase, write = (
            gate.repeat_interleave(layer.value_heads // gate.size(1), 1)  # some have one value for each key head
            for gate in (gates.log_decay, gates.erase, gates.write)
        )
        for token in range(len(q)):
            inputs = [x[token].flatten() for x in (q, k, v)]
            state["inputs"] = torch.cat([state["inputs"][1:], torch.cat(inputs)[None]])
            query, key, value = F.silu((state["inputs"] * gates.conv_weight.T).sum(0)).split(list(map(len, inputs)))
            query, key, value = self.as_heads(query, layer), self.as_heads(key, layer), value.view(v.shape[1:])
            matrix = state["matrix"] * log_decay[token].exp()[..., None]
            erased = torch.einsum("hk,hkv->hv", erase[token] * key, matrix)
            state["matrix"] = matrix + key[..., None] * (write[token] * value - erased)[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", query * layer.key_size**-0.5, state["matrix"]))
        return torch.stack(outputs)

    def as_heads(self, x, layer):
        x = x.view(layer.key_heads, layer.key_size)
        unit = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return unit.repeat_interleave(layer.value_heads // layer.key_heads, 0)


def test_a_whole_cache_for_recurrent_layers(backend):
    model = tiny.model("recurrent", backend)
    memory = model.set_kv_caches(kv_cache=OwnDeltaRule())
    rows = [model.step({0: IDS[:5]})[0], model.step({0: [IDS[5], 7]}, tentative=True)[0][:1]]
    memory.truncate(0, 6)
    rows.append(model.step({0: IDS[6:9]})[0])
    assert_close(torch.cat(rows), uncached(model, IDS[:9]), 1e-3)


def test_what_an_eviction_policy_is_given(backend):
    calls = []

    class Latest(EvictingKVCache):
        uses_attention = uses_received = True

        def score(self, entries):
            assert isinstance(entries, Entries) and (self.budget, self.interval) == (16, 4)
            names = ("positions", "keys", "values", "attention", "received")
            calls.append(SimpleNamespace(length=entries.length, **{x: getattr(entries, x).clone() for x in names}))
            return torch.zeros(entries.positions.shape)  # of equal scores, the later stay

    class Remembering(OwnCache):
        def attend(self, q, k, v, state, positions):
            self.inputs = [x.transpose(0, 1).clone() for x in (q, k, v)]
            return super().attend(q, k, v, state, positions)

    assert not EvictingKVCache.uses_attention and not EvictingKVCache.uses_received
    model, remembering = tiny.model("dense", backend, n_layer=1), Remembering()
    for choice in (Latest(16), remembering):
        model.set_kv_caches(kv_cache=choice)
        model.step({0: IDS[:25]})
    first, second = calls
    assert (first.length, first.positions.tolist()) == (20, [list(range(20))] * 2)
    assert (second.length, second.positions.tolist()) == (24, [list(range(4, 24))] * 2)

    q, k, v = (x[:, :20] for x in remembering.inputs)
    scores = q @ k.repeat_interleave(2, 0).mT * 12**-0.5
    weights = scores.masked_fill(torch.ones(20, 20).triu(1).bool(), -torch.inf).softmax(-1).view(2, 2, 20, 20).mean(1)
    assert_close(first.keys, k)
    assert_close(first.values, v)
    assert_close(first.attention, weights[:, -4:])
    assert_close(first.received, weights.sum(1))


def test_checking_a_cache():
    config = tiny.config("dense", n_layer=1)
    check_kv_cache("dense", kv_budget=None, kv_dtype="float32", exact=True, config=config)
    with pytest.raises(AssertionError):
        check_kv_cache(OwnCache(span=2), exact=True, config=config)
