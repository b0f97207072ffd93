"""What llama.cpp assumes of an architecture without reading it from the file. We load such files, but write none."""

import warnings
from collections.abc import Iterator

from litcache.model.config import Config

# These take no embedding in place of a head, so a tied model's file has it twice.
NEEDS_OWN_HEAD = ("olmo2", "gptneox", "gpt-oss", "kimi-linear")

_HEADS_FILL_THE_WIDTH = ("qwen2", "olmo2", "phi3", "gptneox", "gpt2", "lfm2", "lfm2moe")
_ROTATES_WHOLE_HEADS = ("qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "olmo2")
_BEGINS_WITH_DENSE_BLOCKS = ("deepseek2", "kimi-linear", "lfm2moe")
_ALWAYS_BIASED = ("gptneox", "gpt2", "gpt-oss")
_MAY_BE_BIASED = (
    *_ALWAYS_BIASED,
    *("llama", "mistral3", "granite", "granitemoe", "granitehybrid", "falcon-h1", "nemotron_h", "nemotron_h_moe"),
)


def unmet_needs(architecture: str, config: Config) -> Iterator[str]:
    """Yields what llama.cpp would need to run this model, each as the end of a sentence."""
    if architecture in _HEADS_FILL_THE_WIDTH and config.n_head * config.head_size != config.n_embd:
        yield "n_head * head_size to be n_embd"
    if architecture in _ROTATES_WHOLE_HEADS and config.rope_n_elem != config.head_size:
        yield "RoPE on the whole of each head"
    if architecture in _ALWAYS_BIASED and not config.attn_proj_bias:
        yield "biases in attention"
    if architecture not in _MAY_BE_BIASED and (config.attn_proj_bias or config.mlp_bias):
        yield "no biases in the MLP or after attention"
    if config.mamba_bias or config.mamba_proj_bias:
        yield "no biases in Mamba-2's projections"
    if "gdn" in config.layer_types and config.delta_key_size != config.delta_value_size:
        yield "delta_key_size to be delta_value_size"
    if architecture == "granitehybrid" and config.mamba_heads * config.mamba_head_size != 2 * config.n_embd:
        yield "Mamba-2's heads together to be twice n_embd"
    if architecture == "gemma2" and not config.tie_embeddings:
        yield "tied embeddings"
    if config.n_expert:
        allowed = len(config.dense_mlp_layers) if architecture in _BEGINS_WITH_DENSE_BLOCKS else 0
        if misplaced := [index for index in config.dense_mlp_layers if index >= allowed]:
            yield f"experts in block {min(misplaced)}"
    first_reader = config.n_layer - config.kv_shared_layers
    for reader, source in config.kv_sources.items():
        if source != first_reader - (2 if config.layer_types[reader] == "sliding_attention" else 1):
            yield "a sliding block and then a full one right before those that share their caches"


def warn_of_ignored(architecture: str, config: Config) -> None:
    """Names what the file will hold, but llama.cpp will not follow."""
    ignored = []
    if architecture == "phi3" and (config.sliding_window_size or config.block_size) < config.block_size:
        ignored.append(f"the sliding window of {config.sliding_window_size} tokens")
    scaling = config.rope_scaling or {}
    betas = (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    if architecture != "mistral3" and betas != (32, 1):
        ignored.append("YaRN's beta_fast and beta_slow")
    if ignored:
        warnings.warn(f"llama.cpp will ignore {' and '.join(ignored)}, so its replies may differ.", stacklevel=1)
