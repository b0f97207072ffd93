"""How each family names and arranges its weights.

A layout is a function that declares every tensor of a checkpoint in a `WeightTable`. Throughout, `source` is a prefix
of the checkpoint's names, and `target` is the matching prefix of ours.
"""

from collections.abc import Callable, Iterator, Mapping

from litcache.checkpoint.table import RowRun, WeightTable, consecutive, interleaved
from litcache.model.config import ATTENTION_TYPES, DELTA_TYPES, Config

WeightLayout = Callable[[WeightTable, Config], None]
BlockLayout = Callable[[WeightTable, Config, str, str], None]  # declares a part of one block

# The endings of the parameters that no `precision` may round.
ALWAYS_FLOAT32 = (".A_log", ".dt_bias", ".D", ".selection_bias")

GATED_MLP = {"gate_proj": "fc_1", "up_proj": "fc_2", "down_proj": "proj"}
NORMS_BEFORE = {"input_layernorm": "norm_1", "post_attention_layernorm": "norm_2"}
NORMS_AFTER = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_mlp_norm"}


def attention_widths(config: Config) -> list[int]:
    """The rows that the queries, the keys and the values have in our `qkv`."""
    queries = config.n_head * config.head_size
    keys = config.n_query_groups * config.head_size
    return [queries, keys, keys]


def delta_widths(config: Config) -> list[int]:
    """The rows that the queries, the keys and the values have in the `qkv` of a delta-rule layer."""
    keys = config.delta_key_heads * config.delta_key_size
    return [keys, keys, config.delta_value_heads * config.delta_value_size]


def x_b_c(config: Config, target: str) -> list[RowRun]:
    """The rows of x, B and C in a tensor of a Mamba-2 layer. Ours has C, B and x, as queries, keys and values."""
    state = config.mamba_groups * config.mamba_state_size
    return consecutive(target, [state, state, config.mamba_heads * config.mamba_head_size])[::-1]


def ends(table: WeightTable, embedding: str = "model.embed_tokens", final_norm: str = "model.norm") -> None:
    """Declares the modules outside the blocks: the embedding, the final norm and the head."""
    table.modules("", "", {embedding: "transformer.wte", final_norm: "transformer.ln_f", "lm_head": "lm_head"})


def blocks(config: Config, prefix: str) -> Iterator[tuple[str, str, str]]:
    """Yields, for each block, the checkpoint's prefix, ours, and the layer type."""
    for index, layer_type in enumerate(config.layer_types):
        yield f"{prefix}{index}.", f"transformer.h.{index}.", layer_type


def llama_attention(table: WeightTable, config: Config, source: str, target: str) -> None:
    block_idx = int(target.split(".")[2])  # as in transformer.h.0.
    source += "self_attn."
    target += "attn."
    kv_heads, head_size = config.attention_sizes(block_idx)
    widths = [config.n_head * head_size, kv_heads * head_size, kv_heads * head_size]
    parts = "qk" if config.has_values_from_keys(block_idx) else "qkv"
    table.stacked([f"{source}{part}_proj" for part in parts], target + "qkv", widths[: len(parts)])
    table.module(source + "q_proj", target + "query")  # in a block that reads another's cache
    if config.attn_output_gate:  # q_proj then has, for each head, its query and then its gate
        halves = [RowRun(target + name, 0, widths[0]) for name in ("qkv", "gate")]
        table.module(source + "q_proj", interleaved(halves, config.n_head))
    table.modules(source, target, {"o_proj": "proj", "q_norm": "norm_q", "k_norm": "norm_k"})


def latent_attention(table: WeightTable, config: Config, source: str, target: str) -> None:
    names = {"q_a_proj": "q_down", "q_a_layernorm": "norm_q", "q_b_proj" if config.latent_query_rank else "q_proj": "q"}
    names |= {"kv_a_proj_with_mqa": "kv_down", "kv_a_layernorm": "norm_kv", "kv_b_proj": "kv_up", "o_proj": "proj"}
    table.modules(source + "self_attn.", target + "attn.", names)


def llama_mlp(table: WeightTable, config: Config, source: str, target: str) -> None:
    source += "mlp."
    target += "mlp."
    table.modules(source, target, GATED_MLP)
    table.modules(source, target, {"fc": "fc", "gate": "gate", "shared_expert_gate": "shared_expert_gate"})
    table.modules(source + "shared_expert.", target + "shared_expert.", GATED_MLP)
    table.module(source + "shared_expert.fc", target + "shared_expert.fc")
    table.modules(source, target, {"to_latent": "to_latent", "from_latent": "from_latent"})
    if target + "experts_fc_1" in table.ours:
        gated_experts(table, config, source + "experts.", target + "experts_")


def gated_experts(
    table: WeightTable, config: Config, source: str, target: str, names: Mapping[str, str] = GATED_MLP
) -> None:
    """Declares gated experts. A file has either two stacks of all of them, or for each the modules in `names`."""
    count = config.n_expert
    hidden = config.moe_intermediate_size
    width = config.moe_latent_size or config.n_embd
    if source + "gate_up_proj" in table.found:
        shapes = (table.found[source + "gate_up_proj"], table.found.get(source + "down_proj"))
        transposed = shapes == ((count, width, 2 * hidden), (count, hidden, width))  # as in Qwen3-VL's own files
        stacked_experts(table, config, source, target, transposed=transposed)
        return
    for theirs, ours in names.items():
        rows = width if ours == "proj" else hidden
        for expert in range(count):
            table.tensor(f"{source}{expert}.{theirs}.weight", [RowRun(target + ours, expert * rows, rows)])


def stacked_experts(
    table: WeightTable, config: Config, source: str, target: str, *, transposed: bool = False, alternating: bool = False
) -> None:
    """Declares two stacks of all experts, with their biases if they have any.

    In `gate_up_proj`, an expert's gate comes before its up projection, unless their rows are `alternating`.
    """
    count = config.n_expert
    hidden = config.moe_intermediate_size
    width = config.moe_latent_size or config.n_embd

    def declare(name: str, parts: list[str], rows: int, columns: int) -> None:
        def runs(ending: str) -> list[RowRun]:
            return interleaved([RowRun(target + part + ending, 0, count * rows) for part in parts], count)

        outputs = len(parts) * rows
        takes_turns = alternating and len(parts) == 2
        shape = (count, columns, outputs) if transposed else (count, outputs, columns)
        table.tensor(source + name, runs(""), shape, transposed=transposed, alternating=takes_turns)
        if config.moe_bias:
            table.tensor(f"{source}{name}_bias", runs("_bias"), (count, outputs), alternating=takes_turns)

    declare("gate_up_proj", ["fc_1", "fc_2"], hidden, width)
    declare("down_proj", ["proj"], width, hidden)


def delta_tensors(table: WeightTable, config: Config, source: str, target: str, *, separate_convolutions: bool) -> None:
    """Declares what a delta-rule layer has beside its modules: the decay's parameters and the convolution."""
    table.tensor(source + "A_log", target + "A_log")
    table.tensor(source + "dt_bias", target + "dt_bias")
    sizes = delta_widths(config)
    if separate_convolutions:
        names = [f"{source}{part}_conv1d.weight" for part in "qkv"]
        # transformers cuts the three into equal thirds when it saves, whatever their true widths.
        stored_sizes = [(table.found.get(name) or (0,))[0] for name in names]
        if all(stored_sizes) and sum(stored_sizes) == sum(sizes):
            sizes = stored_sizes
    else:
        names = [source + "conv1d.weight"]
        sizes = [sum(sizes)]
    for name, run in zip(names, consecutive(target + "conv_weight", sizes), strict=True):
        table.tensor(name, [run], (run.size, 1, config.delta_conv_size))


def _qwen3_5_delta(table: WeightTable, config: Config, source: str, target: str) -> None:
    source += "linear_attn."
    target += "attn."
    projections = {"in_proj_qkv": "qkv", "in_proj_z": "gate", "in_proj_b": "erase", "in_proj_a": "decay"}
    table.modules(source, target, projections | {"norm": "norm", "out_proj": "proj"})
    delta_tensors(table, config, source, target, separate_convolutions=False)


def _qwen3_next_delta(table: WeightTable, config: Config, source: str, target: str) -> None:
    """Qwen3-Next's two fused projections have all the rows of one key head together."""
    source += "linear_attn."
    target += "attn."
    widths = delta_widths(config)
    qkvz = [*consecutive(target + "qkv", widths), RowRun(target + "gate", 0, widths[2])]
    gates = [RowRun(target + name, 0, config.delta_value_heads) for name in ("erase", "decay")]
    table.module(source + "in_proj_qkvz", interleaved(qkvz, config.delta_key_heads))
    table.module(source + "in_proj_ba", interleaved(gates, config.delta_key_heads))
    table.modules(source, target, {"norm": "norm", "out_proj": "proj"})
    delta_tensors(table, config, source, target, separate_convolutions=False)


def fla_delta(table: WeightTable, config: Config, source: str, target: str) -> None:
    """GDN, KDA and GDN2 under the names that flash-linear-attention gives them."""
    table.stacked([f"{source}{part}_proj" for part in "qkv"], target + "qkv", delta_widths(config))
    gates = {"a_proj": "decay", "b_proj": "erase", "w_proj": "write", "g_proj": "gate"}
    low_rank = {"f_proj.0": "decay.0", "f_proj.1": "decay.1", "g_proj.0": "gate.0", "g_proj.1": "gate.1"}
    table.modules(source, target, gates | low_rank | {"o_norm": "norm", "o_proj": "proj"})
    delta_tensors(table, config, source, target, separate_convolutions=source + "conv1d.weight" not in table.found)


def _olmo_delta(table: WeightTable, config: Config, source: str, target: str) -> None:
    fla_delta(table, config, source + "linear_attn.", target + "attn.")


def mamba2_layer(table: WeightTable, config: Config, source: str, target: str, name: str = "mamba") -> None:
    """The checkpoint's input projection gives the gate, x, B, C and dt, and its convolution has x, B and C."""
    source += f"{name}."
    target += "attn.mamba."
    gate = RowRun(target + "gate", 0, config.mamba_heads * config.mamba_head_size)
    dt = RowRun(target + "dt", 0, config.mamba_heads)
    table.module(source + "in_proj", [gate, *x_b_c(config, target + "qkv"), dt])
    channels, taps = table.ours[target + "conv_weight"]
    table.tensor(source + "conv1d.weight", x_b_c(config, target + "conv_weight"), (channels, 1, taps))
    if config.mamba_conv_bias:
        table.tensor(source + "conv1d.bias", x_b_c(config, target + "conv_bias"))
    for parameter in ("A_log", "dt_bias", "D"):
        table.tensor(source + parameter, target + parameter)
    table.modules(source, target, {"norm": "norm", "out_proj": "proj"})


def _attention_and_mamba2(table: WeightTable, config: Config, source: str, target: str) -> None:
    llama_attention(table, config, source, target)
    mamba2_layer(table, config, source, target)


def gated_convolution(table: WeightTable, config: Config, source: str, target: str) -> None:
    source += "conv."
    target += "attn."
    c, b, x = consecutive(target + "qkv", [config.n_embd] * 3)
    table.module(source + "in_proj", [b, c, x])
    table.tensor(source + "conv.weight", target + "conv_weight", (config.n_embd, 1, config.conv_size))
    if config.conv_bias:
        table.tensor(source + "conv.bias", target + "conv_bias")
    table.module(source + "out_proj", target + "proj")


def _phi3_attention(table: WeightTable, config: Config, source: str, target: str) -> None:
    table.modules(source + "self_attn.", target + "attn.", {"qkv_proj": "qkv", "o_proj": "proj"})


def _phi3_mlp(table: WeightTable, config: Config, source: str, target: str) -> None:
    halves = [RowRun(f"{target}mlp.{name}", 0, config.intermediate_size) for name in ("fc_1", "fc_2")]
    table.module(source + "mlp.gate_up_proj", halves)
    table.module(source + "mlp.down_proj", target + "mlp.proj")


def llama_like(
    attention: BlockLayout = llama_attention,
    delta: BlockLayout = _qwen3_5_delta,
    mlp: BlockLayout = llama_mlp,
    norms: Mapping[str, str] = NORMS_BEFORE,
) -> WeightLayout:
    """Makes a layout with Llama's outer names, from the layouts of a block's parts.

    `norms` has the names of the norms in a block with attention. Other blocks have `NORMS_BEFORE`.
    """
    mixers = dict.fromkeys(ATTENTION_TYPES, attention) | dict.fromkeys(DELTA_TYPES, delta)
    mixers |= {"mamba2": mamba2_layer, "attention_and_mamba2": _attention_and_mamba2, "conv": gated_convolution}
    mixers["latent_attention"] = latent_attention

    def layout(table: WeightTable, config: Config) -> None:
        ends(table)
        for source, target, layer_type in blocks(config, "model.layers."):
            table.modules(source, target, norms if layer_type in ATTENTION_TYPES else NORMS_BEFORE)
            if layer_type != "mlp":
                mixers[layer_type](table, config, source, target)
            mlp(table, config, source, target)

    return layout


llama = llama_like()
qwen3_next = llama_like(delta=_qwen3_next_delta)
olmo_hybrid = llama_like(delta=_olmo_delta, norms=NORMS_AFTER)
generic = llama_like(delta=_olmo_delta)  # names for the LoRA of a model that has no family
gemma3 = llama_like(norms=NORMS_AFTER | {"input_layernorm": "norm_1", "pre_feedforward_layernorm": "norm_2"})
phi3 = llama_like(attention=_phi3_attention, mlp=_phi3_mlp)


def gpt_neox(table: WeightTable, config: Config) -> None:
    table.modules("gpt_neox.", "transformer.", {"embed_in": "wte", "final_layer_norm": "ln_f"})
    table.module("embed_out", "lm_head")
    names = {"attention.dense": "attn.proj", "mlp.dense_h_to_4h": "mlp.fc", "mlp.dense_4h_to_h": "mlp.proj"}
    for source, target, _ in blocks(config, "gpt_neox.layers."):
        table.modules(source, target, NORMS_BEFORE | names)
        table.module(source + "attention.query_key_value", _qkv_by_group(config, target))


def gpt2(table: WeightTable, config: Config) -> None:
    table.modules("transformer.", "transformer.", {"wte": "wte", "wpe": "wpe", "ln_f": "ln_f"})
    table.module("lm_head", "lm_head")
    names = {"attn.c_attn": "attn.qkv", "attn.c_proj": "attn.proj", "mlp.c_fc": "mlp.fc", "mlp.c_proj": "mlp.proj"}
    for source, target, _ in blocks(config, "transformer.h."):
        table.modules(source, target, {"ln_1": "norm_1", "ln_2": "norm_2"})
        table.modules(source, target, names, transposed=True)


def own(table: WeightTable, config: Config) -> None:
    """Our names, which are also LitGPT's. Its older files have `attn.attn`, with the rows by group."""
    for name in table.ours:
        table.tensor(name, name)
    for source, target, _ in blocks(config, "transformer.h."):
        if source + "attn.attn.weight" in table.found:
            table.module(source + "attn.attn", _qkv_by_group(config, target))
            for kind in ("weight", "bias"):
                table.entries.pop(f"{source}attn.qkv.{kind}", None)


def nvlabs(table: WeightTable, config: Config) -> None:
    ends(table, "transformer.wte", "transformer.ln_f")
    for source, target, layer_type in blocks(config, "transformer.h."):
        table.modules(source, target, {"norm_1": "norm_1", "norm_2": "norm_2"})
        table.modules(source + "mlp.swiglu.", target + "mlp.", {"w1": "fc_1", "w2": "fc_2", "w3": "proj"})
        if layer_type in DELTA_TYPES:
            fla_delta(table, config, source + "attn.", target + "attn.")
        else:
            table.module(source + "attn.attn", _qkv_by_group(config, target))
            table.module(source + "attn.proj", target + "attn.proj")


def _qkv_by_group(config: Config, target: str) -> list[RowRun]:
    """The order in which each key and value head comes right after the query heads that read it."""
    return interleaved(consecutive(target + "attn.qkv", attention_widths(config)), config.n_query_groups)
