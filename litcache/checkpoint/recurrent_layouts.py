"""How the families with Mamba-2 layers or gated convolutions, and fla's, name their weights. See layouts.py."""

from litcache.checkpoint import layouts
from litcache.checkpoint.table import RowRun, WeightTable, interleaved
from litcache.model.config import Config

_PLAIN_MLP = {"up_proj": "fc", "down_proj": "proj"}
_LFM2_MLP = {"w1": "fc_1", "w3": "fc_2", "w2": "proj"}


def _attention(table: WeightTable, config: Config, source: str, target: str, others: dict[str, str]) -> None:
    """Separate projections to q, k and v, and the `others` under a family's own names."""
    table.stacked([f"{source}{part}_proj" for part in "qkv"], target + "attn.qkv", layouts.attention_widths(config))
    table.modules(source, target + "attn.", others)


def mamba2(table: WeightTable, config: Config) -> None:
    layouts.ends(table, "backbone.embeddings", "backbone.norm_f")
    for source, target, _ in layouts.blocks(config, "backbone.layers."):
        table.module(source + "norm", target + "norm_1")
        layouts.mamba2_layer(table, config, source, target, name="mixer")


def granite_hybrid(table: WeightTable, config: Config) -> None:
    """An `input_linear` has the rows of a gated MLP's first projection, and then those of its second."""
    layouts.ends(table)
    for source, target, layer_type in layouts.blocks(config, "model.layers."):
        table.modules(source, target, layouts.NORMS_BEFORE)
        mixer = layouts.mamba2_layer if layer_type == "mamba2" else layouts.llama_attention
        mixer(table, config, source, target)
        shared = target + ("mlp.shared_expert." if config.n_expert else "mlp.")
        hidden = config.shared_expert_size if config.n_expert else config.intermediate_size
        table.module(source + "shared_mlp.input_linear", [RowRun(shared + fc, 0, hidden) for fc in ("fc_1", "fc_2")])
        table.module(source + "shared_mlp.output_linear", shared + "proj")
        if config.n_expert:
            _granite_experts(table, config, source + "block_sparse_moe.", target + "mlp.")


def _granite_experts(table: WeightTable, config: Config, source: str, target: str) -> None:
    count = config.n_expert
    hidden = config.moe_intermediate_size
    halves = [RowRun(f"{target}experts_{name}", 0, count * hidden) for name in ("fc_1", "fc_2")]
    table.module(source + "router.layer", target + "gate")
    table.tensor(source + "input_linear.weight", interleaved(halves, count), (count, 2 * hidden, config.n_embd))
    table.tensor(source + "output_linear.weight", target + "experts_proj", (count, config.n_embd, hidden))


def nemotron_h(table: WeightTable, config: Config) -> None:
    """Whatever a block's one part is, it is called `mixer`."""
    layouts.ends(table, "backbone.embeddings", "backbone.norm_f")
    for source, target, layer_type in layouts.blocks(config, "backbone.layers."):
        table.module(source + "norm", target + ("norm_2" if layer_type == "mlp" else "norm_1"))
        if layer_type == "mamba2":
            layouts.mamba2_layer(table, config, source, target, name="mixer")
        elif layer_type == "attention":
            _attention(table, config, source + "mixer.", target, {"o_proj": "proj"})
        elif target + "mlp.experts_proj" in table.ours:
            _nemotron_experts(table, config, source + "mixer.", target + "mlp.")
        else:
            table.modules(source + "mixer.", target + "mlp.", _PLAIN_MLP)


def _nemotron_experts(table: WeightTable, config: Config, source: str, target: str) -> None:
    """A file has either two stacks of all experts, or two modules for each."""
    table.modules(source, target, {"gate": "gate", "fc1_latent_proj": "to_latent", "fc2_latent_proj": "from_latent"})
    table.tensor(source + "gate.e_score_correction_bias", target + "selection_bias")
    table.modules(source + "shared_experts.", target + "shared_expert.", _PLAIN_MLP)
    for theirs, ours in _PLAIN_MLP.items():
        stack = f"{target}experts_{ours}"
        all_rows, columns = table.ours[stack]
        rows = all_rows // config.n_expert
        if f"{source}experts.{theirs}" in table.found:
            table.tensor(f"{source}experts.{theirs}", stack, (config.n_expert, rows, columns))
            continue
        for expert in range(config.n_expert):
            table.tensor(f"{source}experts.{expert}.{theirs}.weight", [RowRun(stack, expert * rows, rows)])


def falcon_h1(table: WeightTable, config: Config) -> None:
    layouts.ends(table, "model.embed_tokens", "model.final_layernorm")
    for source, target, _ in layouts.blocks(config, "model.layers."):
        table.modules(source, target, {"input_layernorm": "norm_1", "pre_ff_layernorm": "norm_2"})
        layouts.llama_attention(table, config, source, target)
        layouts.mamba2_layer(table, config, source, target)
        table.modules(source + "feed_forward.", target + "mlp.", layouts.GATED_MLP)


def lfm2(table: WeightTable, config: Config) -> None:
    layouts.ends(table, "model.embed_tokens", "model.embedding_norm")
    attention_names = {"out_proj": "proj", "q_layernorm": "norm_q", "k_layernorm": "norm_k"}
    for source, target, layer_type in layouts.blocks(config, "model.layers."):
        table.modules(source, target, {"operator_norm": "norm_1", "ffn_norm": "norm_2"})
        if layer_type == "conv":
            layouts.gated_convolution(table, config, source, target)
        else:
            _attention(table, config, source + "self_attn.", target, attention_names)
        _lfm2_mlp(table, config, source + "feed_forward.", target + "mlp.")


def _lfm2_mlp(table: WeightTable, config: Config, source: str, target: str) -> None:
    table.modules(source, target, _LFM2_MLP | {"gate": "gate"})
    if target + "experts_proj" in table.ours:
        layouts.gated_experts(table, config, source + "experts.", target + "experts_", _LFM2_MLP)
    if target + "selection_bias" in table.ours:
        table.tensor(source + "expert_bias", target + "selection_bias")


def gated_deltanet(table: WeightTable, config: Config) -> None:
    layouts.ends(table, "model.embeddings", "model.norm")
    for source, target, _ in layouts.blocks(config, "model.layers."):
        table.modules(source, target, {"attn_norm": "norm_1", "mlp_norm": "norm_2"})
        layouts.fla_delta(table, config, source + "attn.", target + "attn.")
        layouts.llama_mlp(table, config, source, target)
