"""Small models that can fail: odd sizes, grouped heads, slow decay, and no weight left at a neutral value."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from litcache import GPT, LLM, Config

VOCAB = 300
BACKENDS = ["auto", "torch"]

SHAPE = {"vocab_size": VOCAB, "n_embd": 40, "n_layer": 4, "n_head": 4, "n_query_groups": 2, "head_size": 12}
DELTA = {"delta_key_heads": 2, "delta_value_heads": 4, "delta_key_size": 10, "delta_value_size": 6}
ROUTED = {  # experts with nearly every option
    "n_expert": 8,
    "n_expert_per_token": 3,
    "moe_intermediate_size": 20,
    "shared_expert_size": 12,
    "shared_expert_gate": False,
    "moe_router": "sigmoid",
    "moe_router_bias": True,
    "moe_selection_bias": True,
    "moe_groups": 4,
    "moe_groups_per_token": 2,
    "moe_scale": 1.5,
    "moe_expert_scales": True,
    "moe_bias": True,
    "moe_latent_size": 24,
    "moe_swiglu_limit": 1.0,
}
KINDS = {
    "dense": {},
    "recurrent": {"layer_types": ["gdn", "kda", "gdn2"], **DELTA},
    "hybrid": {"layer_types": ["gdn", "gdn", "attention", "gdn"], "attn_output_gate": True, **DELTA},
    "windowed": {"layer_types": ["sliding_attention", "attention"], "sliding_window_size": 4},
    "windowed_hybrid": {"layer_types": ["gdn2", "sliding_attention"], "sliding_window_size": 5, **DELTA},
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@torch.no_grad()
def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(noise * 0.5 - 3)
        elif weight.ndim == 1:
            weight.copy_(noise * 0.3 + (name.endswith("weight") and 0.8))
        else:
            weight.copy_(noise * (0.5 if "conv" in name else 0.15))
    return model.eval()


def config(kind, **overrides):
    return Config(**SHAPE | {"intermediate_size": 52} | KINDS[kind] | overrides)


def model(kind, backend="auto", seed=0, **overrides):
    made = randomize(GPT(config(kind, **overrides)), seed)
    made.backend = backend
    return made


def llm(kind, tokenizer_dir=None, quantize=None, **options):
    made = LLM.load(config(kind), "random", tokenizer_dir, distribute=None, **{"precision": "32-true"} | options)
    randomize(made.model)
    if quantize:  # only now, since noise written over codes and their scales is no model
        made.distribute("cpu", quantize=quantize)
    return made


def tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, 256) for _ in range(count)]


@torch.no_grad()
def uncached(made, ids):
    return made(torch.tensor([ids]))[0]


def greedy(made, ids, count):
    """Decoding with no cache at all."""
    reply = []
    for _ in range(count):
        reply.append(int(uncached(made, ids + reply)[-1].argmax()))
    return reply


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest value."""
    assert actual.shape == expected.shape
    error = (actual.float() - expected.float()).abs().max()
    assert error <= tolerance * expected.abs().max(), f"off by {error:.2e} in {expected.abs().max():.2e}"


def write_tokenizer(folder, style="bytes", template=CHATML, **settings):
    """Three special tokens and then one for each byte; the last ids of VOCAB are unknown to it."""
    special = ["<s>", "<|im_start|>", "<|im_end|>"]
    if style == "bytes":
        vocab = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        vocab = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz", "▁▁"]
        core = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, [("▁", "▁")], byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(special)
    folder.mkdir(parents=True, exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return folder


def edit_json(path, **changes):
    """A value of ... removes the key."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))
