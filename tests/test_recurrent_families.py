"""Mamba-2, the gated convolution and fla's own family: what the tests of every family do not reach."""

import json
import math

import oracles
import pytest
import test_every_family as shared
import tiny
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from tiny import assert_close

from litcache import LLM, Config, LitCacheError
from litcache.checkpoint.families import read_config
from litcache.kvcache import HybridKVCache, KVCache, RecurrentKVCache

IDS = tiny.tokens(70)
MIXED = {
    "layer_types": ["mamba2", "conv", "mlp", "attention_and_mamba2"],
    "mamba_heads": 4,
    "mamba_head_size": 6,
    "mamba_groups": 2,
    "mamba_state_size": 10,
    "conv_bias": True,
}

# What is not a size in the published configs of Nemotron 3 Nano and Super, and the start of their patterns.
NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*E",
    "num_hidden_layers": 7,
    "expand": 2,
    "attention_bias": False,
    "mamba_hidden_act": "silu",
    "mamba_proj_bias": False,
    "mlp_hidden_act": "relu2",
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "norm_eps": 1e-5,
    "norm_topk_prob": True,
    "n_groups": 8,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10000,
    "sliding_window": None,
    "routed_scaling_factor": 2.5,
    "use_bias": False,
    "use_conv_bias": True,
    "time_step_min": 0.001,
    "time_step_max": 0.1,
}
SUPER = NANO | {
    "hybrid_override_pattern": "MEMEMEM*E",
    "num_hidden_layers": 9,
    "routed_scaling_factor": 5.0,
    "moe_latent_size": 24,
    "moe_shared_expert_overlap": False,
    "time_step_limit": [0.0, math.inf],
    "mtp_hybrid_override_pattern": "*E",
    "num_nextn_predict_layers": 1,
}
# fla's gated_deltanet_340M. Its 1B differs only in hidden_size.
FLA = {
    "model_type": "gated_deltanet",
    "attn_mode": "chunk",
    "conv_size": 4,
    "expand_v": 2,
    "head_dim": 256,
    "hidden_act": "swish",
    "hidden_ratio": 4,
    "hidden_size": 1024,
    "intermediate_size": None,
    "norm_eps": 1e-6,
    "num_heads": 6,
    "num_hidden_layers": 21,
    "tie_word_embeddings": False,
    "use_gate": True,
    "use_short_conv": True,
}
FALCON = oracles.FALCON | {"model_type": "falcon_h1"}
GRANITE = oracles.GRANITE_HYBRID | {"model_type": "granitemoehybrid", "num_local_experts": 0}
LFM2 = oracles.SIZES | {"model_type": "lfm2", "num_key_value_heads": 2}
VARIANTS = {
    "nano": oracles.NEMOTRON | NANO,
    "super": oracles.NEMOTRON | SUPER,
    "no experts": oracles.NEMOTRON | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-", "use_bias": True},
    "older names": GRANITE | {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope"},
    "norm first": FALCON | {"mamba_rms_norm": True, "projectors_bias": True, "mamba_d_head": "auto"},
    "no norm": FALCON | {"mamba_conv_bias": False, "mamba_proj_bias": True},
    "indices": LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 70, "block_multiple_of": 16, "tie_embedding": False},
}


def stepped(model, ids=IDS):
    model.set_kv_caches()
    return torch.cat([model.step({0: part})[0] for part in (ids[:2], ids[2:3], ids[3:])])


def check_folder(folder, expected):
    """Uncached and cached on both backends, and then saved under the same model_type."""
    for backend in tiny.BACKENDS:
        llm = LLM.load(folder, distribute=None, precision="32-true", backend=backend)
        assert_close(stepped(llm.model), expected)
    llm.save(folder / "saved")
    original, saved = (json.loads((each / "config.json").read_text()) for each in (folder, folder / "saved"))
    assert read_config(saved) == read_config(original)
    assert_close(tiny.uncached(LLM.load(folder / "saved", distribute=None).model, IDS), expected)


@pytest.mark.parametrize("name", VARIANTS)
def test_configs_as_they_are_written(name, tmp_path):
    """The file that we read is the one given, not transformers' rewriting of it."""
    oracle = oracles.randomized(transformers.AutoConfig.for_model(**VARIANTS[name]))
    oracle.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS[name]))
    check_folder(tmp_path, oracles.logits(oracle, IDS))


TINY_FLA = FLA | {"vocab_size": tiny.VOCAB, "hidden_size": 40, "head_dim": 10, "num_heads": 2, "num_hidden_layers": 2}


def fla_weights(key_heads, value_heads, layers=2):
    """Layers of width 40, with keys of 10 and values of 20, under the names of fla's GatedDeltaNetForCausalLM."""
    widths = {"q": 10 * key_heads, "k": 10 * key_heads, "v": 20 * value_heads}
    block = {f"attn.{part}_proj.weight": (rows, 40) for part, rows in widths.items()}
    block |= {f"attn.{part}_conv1d.weight": (rows, 1, 4) for part, rows in widths.items()}
    block |= {f"attn.{part}_proj.weight": (value_heads, 40) for part in "ab"}
    block |= {"attn.g_proj.weight": (widths["v"], 40), "attn.o_proj.weight": (40, widths["v"])}
    block |= {"attn.A_log": (value_heads,), "attn.dt_bias": (value_heads,), "attn.o_norm.weight": (20,)}
    block |= {"mlp.gate_proj.weight": (256, 40), "mlp.up_proj.weight": (256, 40), "mlp.down_proj.weight": (40, 256)}
    block |= {"attn_norm.weight": (40,), "mlp_norm.weight": (40,)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in block.items()}
    shapes |= {"model.embeddings.weight": (tiny.VOCAB, 40), "lm_head.weight": (tiny.VOCAB, 40)}
    weights = {name: torch.randn(shape) * (0.15 if len(shape) == 2 else 0.5) for name, shape in shapes.items()}
    weights["model.norm.weight"] = torch.randn(40)
    return {name: weight - 3 if name.endswith("A_log") else weight for name, weight in weights.items()}


def fla_logits(weights, erase_limit, activation):
    """fla's layers need a GPU, so they are put together here around its recurrence."""
    recurrence = oracles.fla_recurrence("gated_delta_rule", "naive_recurrent_gated_delta_rule")

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def linear(x, name):
        return x @ weights[f"{name}_proj.weight"].T

    def convolved(x, name, size):
        padded = F.pad(linear(x, name).mT, (3, 0))
        return F.silu(F.conv1d(padded, weights[f"{name}_conv1d.weight"], groups=padded.size(1))).mT.unflatten(
            2, (-1, size)
        )

    stream = weights["model.embeddings.weight"][None, IDS]
    for block in ("model.layers.0.", "model.layers.1."):
        attn = block + "attn."
        x = norm(stream, block + "attn_norm")
        v = convolved(x, attn + "v", 20)
        q, k = (convolved(x, attn + part, 10) for part in "qk")
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        q, k = (each.repeat_interleave(v.size(2) // each.size(2), dim=2) for each in (q, k))
        decay = -weights[attn + "A_log"].exp() * F.softplus(linear(x, attn + "a") + weights[attn + "dt_bias"])
        y, _ = recurrence(q, k, v, erase_limit * linear(x, attn + "b").sigmoid(), decay)
        stream = stream + linear(norm(y, attn + "o_norm").flatten(2) * activation(linear(x, attn + "g")), attn + "o")
        x = norm(stream, block + "mlp_norm")
        stream = stream + linear(
            F.silu(linear(x, block + "mlp.gate")) * linear(x, block + "mlp.up"), block + "mlp.down"
        )
    return norm(stream, "model.norm")[0] @ weights["lm_head.weight"].T


@pytest.mark.parametrize("is_published", [True, False])
def test_flas_own_family(is_published, tmp_path):
    raw = dict(TINY_FLA)
    if not is_published:
        raw |= {"num_v_heads": 4, "allow_neg_eigval": True, "output_gate_activation": "sigmoid"}
    weights = fla_weights(2, raw.get("num_v_heads", 2))
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(raw))
    expected = fla_logits(weights, 1, F.silu) if is_published else fla_logits(weights, 2, torch.sigmoid)
    check_folder(tmp_path, expected)
    assert load_file(tmp_path / "saved/model.safetensors").keys() == weights.keys()

    # transformers cannot build it, so it meets the shared features here, apart from peft.
    subject = shared.Subject("gated_deltanet", tmp_path, expected[: len(shared.IDS)])
    for feature in (shared.memory_operations, shared.reuse, shared.speculation, shared.quantised_cache):
        feature(subject, tmp_path)
    with pytest.raises(LitCacheError, match="nothing to compress"):
        shared.compression(subject, tmp_path)


def test_flas_published_sizes():
    for width, hidden in ((1024, 2816), (2048, 5632)):
        config = read_config(FLA | {"hidden_size": width})[1]
        assert (config.intermediate_size, config.delta_value_size) == (hidden, 512)


@pytest.mark.parametrize(
    ("raw", "key", "value"),
    [
        (VARIANTS["nano"], "time_step_limit", [0.001, 100.0]),
        (VARIANTS["nano"], "hybrid_override_pattern", "MX"),
        (VARIANTS["nano"], "mamba_hidden_act", "gelu"),
        (VARIANTS["nano"], "attention_bias", True),
        (VARIANTS["nano"], "n_shared_experts", 2),
        (GRANITE, "position_embedding_type", "alibi"),
        (GRANITE, "logits_scaling", 0),
        (GRANITE, "hidden_act", "gelu"),
        (FALCON, "ssm_multipliers", [1.0]),
        (FALCON, "attn_layer_indices", [0]),
        (LFM2, "block_multiple_of", 0),
        (LFM2, "max_position_embeddings", None),
        (FLA, "num_hidden_layers", None),
        (FLA, "use_gate", False),
        (FLA, "attn", {"layers": [1]}),
        (FLA, "hidden_act", "powlu"),
    ],
)
def test_unsupported_settings_are_refused_by_name(raw, key, value):
    with pytest.raises(LitCacheError, match=key):
        read_config(raw | {key: value})


@pytest.mark.parametrize("name", ["attention_in", "mlp_gate", "embeding"])
def test_a_multiplier_that_nothing_would_apply_is_refused(name):
    with pytest.raises(LitCacheError, match=name):
        Config(mlp_gated=False, multipliers={name: 2})


def test_only_attention_costs_bytes_for_each_token():
    model = tiny.model("dense", **MIXED)

    def nbytes(length):
        return model.set_kv_caches(max_seq_length=length, fixed=True).nbytes

    mamba = 4 * 10 * 6 + 3 * (4 * 6 + 2 * 2 * 10)
    convolution = 2 * 40
    keys_and_values = 2 * 2 * 12
    for length in (256, 512):
        assert nbytes(length) == 4 * (2 * mamba + convolution + length * keys_and_values)


def test_a_users_cache_must_build_on_ours():
    class ForTheDeltaRule(KVCache):
        layer_kinds = ("recurrent",)
        allocate = RecurrentKVCache.allocate
        attend = RecurrentKVCache.attend

    class Passing(RecurrentKVCache):
        def attend(self, *arguments):
            return super().attend(*arguments)

    model = tiny.model("dense", **MIXED)
    with pytest.raises(LitCacheError, match="written for the delta rule"):
        model.set_kv_caches(kv_cache=HybridKVCache(recurrent=ForTheDeltaRule()))
    model.set_kv_caches(kv_cache=HybridKVCache(recurrent=Passing()))
    assert_close(torch.cat([model.step({0: part})[0] for part in (IDS[:5], IDS[5:])]), tiny.uncached(model, IDS))


def test_the_decay_stays_float32_in_a_16_bit_model():
    model = tiny.model("dense", **MIXED).bfloat16()
    mamba = model.transformer.h[0].attn.mamba
    assert {mamba.A_log.dtype, mamba.dt_bias.dtype, mamba.D.dtype} == {torch.float32}
    assert_close(stepped(model), tiny.uncached(model, IDS), 5e-3)


def test_gradients_equal_transformers(tmp_path):
    oracle = oracles.make("falcon_h1")
    oracle.save_pretrained(tmp_path)
    model = LLM.load(tmp_path, distribute=None).model
    tiny.uncached(model, IDS)  # reads the weights
    ids = torch.tensor([IDS])
    for logits in (model(ids), oracle(ids, use_cache=False).logits):
        F.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
    ours, theirs = model.transformer.h[0].attn.mamba, oracle.model.layers[0].mamba
    for name in ("A_log", "dt_bias", "D", "norm.weight"):
        assert_close(ours.get_parameter(name).grad, theirs.get_parameter(name).grad, 1e-3)
    assert_close(model.transformer.wte.weight.grad, oracle.model.embed_tokens.weight.grad, 1e-3)
