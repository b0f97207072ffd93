"""Writes a model of a published shape, with seeded random weights and SmolLM2's vocabulary, for speed.py."""

from pathlib import Path

import torch
from jsonargparse import auto_cli
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152


def layers(count: int, usual: str, attention_at: set[int]) -> dict:
    kinds = ["full_attention" if index in attention_at else usual for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


QWEN_SLICE = dict(
    **layers(4, "linear_attention", attention_at={3}),
    num_attention_heads=16,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    max_position_embeddings=262144,
    tie_word_embeddings=False,
    rope_parameters={
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
)

SHAPES = {
    # Four layers of a hybrid of 9B
    "wide": dict(
        model_type="qwen3_5_text", **QWEN_SLICE, hidden_size=4096, intermediate_size=12288, num_key_value_heads=4
    ),
    # Four layers of Qwen3.5-35B-A3B
    "moe": dict(
        model_type="qwen3_5_moe_text",
        **QWEN_SLICE,
        hidden_size=2048,
        num_key_value_heads=2,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    # Granite 4.0-H-350M
    "mamba2": dict(
        model_type="granitemoehybrid",
        **layers(32, "linear_attention", attention_at={10, 13, 17, 27}),
        hidden_size=768,
        intermediate_size=2048,
        shared_intermediate_size=2048,
        num_local_experts=0,
        num_experts_per_tok=0,
        num_attention_heads=12,
        num_key_value_heads=4,
        position_embedding_type="nope",
        mamba_n_heads=48,
        mamba_d_head=32,
        mamba_d_state=128,
        tie_word_embeddings=True,
    ),
    # LFM2-350M
    "lfm2": dict(
        model_type="lfm2",
        **layers(16, "conv", attention_at={2, 5, 8, 10, 12, 14}),
        hidden_size=1024,
        intermediate_size=6656,  # which the family adjusts to 4,608
        num_attention_heads=16,
        num_key_value_heads=8,
    ),
    # Ten of Gemma 4 E2B's 35 layers, of which the last five read the caches of the others
    "gemma4": dict(
        model_type="gemma4_text",
        **layers(10, "sliding_attention", attention_at={4, 9}),
        num_kv_shared_layers=5,
        hidden_size=1536,
        intermediate_size=6144,
        use_double_wide_mlp=True,
        num_attention_heads=8,
        num_key_value_heads=1,
        vocab_size_per_layer_input=VOCABULARY,
        final_logit_softcapping=30.0,
    ),
    # Three of GLM-4.7-Flash's 47 layers, whose sizes are the family's defaults. Two of them have experts.
    "latent": {"model_type": "glm4_moe_lite", "num_hidden_layers": 3, "first_k_dense_replace": 1},
}


def use_published_layer_names(config_file: Path) -> None:
    """transformers renames Granite's layer types, and llama.cpp's converter knows only the published names."""
    text = config_file.read_text()
    config_file.write_text(text.replace('"full_attention"', '"attention"').replace('"linear_attention"', '"mamba"'))


@torch.no_grad()
def main(shape: str, out_dir: Path) -> None:
    """
    Args:
        shape: wide, moe, mamba2, lfm2, gemma4 or latent.
    """
    config = AutoConfig.for_model(**SHAPES[shape], vocab_size=VOCABULARY)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.tie_weights()

    # Drawing every weight would take minutes. The length is prime, so no two rows are equal.
    noise = 0.02 * torch.randn(16_777_259, generator=torch.Generator().manual_seed(0)).bfloat16()
    for name, tensor in model.state_dict().items():
        if "norm" in name or name.endswith("layer_scalar"):
            tensor.fill_(1)
            continue
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
        noise = noise.roll(7919)
    model.save_pretrained(out_dir)
    if shape == "mamba2":
        use_published_layer_names(out_dir / "config.json")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(out_dir)


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
