"""How llama.cpp names and arranges a model's weights. Loading and exporting both read this table.

It goes by the names of our parameters, which are the same in every family, so an architecture only states exceptions.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from litcache.checkpoint.gguf.arrangement import GgufTensor, ValueChange, tiled
from litcache.checkpoint.layouts import delta_widths, x_b_c
from litcache.checkpoint.table import RowRun, Shape, consecutive, interleaved
from litcache.errors import LitCacheError
from litcache.model.config import Config

# From our modules to llama.cpp's, for those that are stored as they are.
_ENDS = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.layer_embeddings.table": "per_layer_token_embd",
    "transformer.layer_embeddings.proj": "per_layer_model_proj",
    "transformer.layer_embeddings.norm": "per_layer_proj_norm",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
}
_BLOCK = {
    "norm_1": "attn_norm",
    "norm_2": "ffn_norm",
    "post_attention_norm": "post_attention_norm",
    "post_mlp_norm": "post_ffw_norm",
    "dense_mlp_norm": "post_ffw_norm_1",
    "experts.norm_before": "pre_ffw_norm_2",
    "experts.norm_after": "post_ffw_norm_2",
    "experts.gate": "ffn_gate_inp",
    "layer_input.fc": "inp_gate",
    "layer_input.proj": "proj",
    "layer_input.norm": "post_norm",
    "mlp.fc_1": "ffn_gate",
    "mlp.fc_2": "ffn_up",
    "mlp.fc": "ffn_up",
    "mlp.proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.to_latent": "ffn_latent_down",
    "mlp.from_latent": "ffn_latent_up",
    "mlp.shared_expert.fc_1": "ffn_gate_shexp",
    "mlp.shared_expert.fc_2": "ffn_up_shexp",
    "mlp.shared_expert.fc": "ffn_up_shexp",
    "mlp.shared_expert.proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_ATTENTION = {"query": "attn_q", "proj": "attn_output", "norm_q": "attn_q_norm", "norm_k": "attn_k_norm"}
_LATENT = {
    "q_down": "attn_q_a",
    "norm_q": "attn_q_a_norm",
    "kv_down": "attn_kv_a_mqa",
    "norm_kv": "attn_kv_a_norm",
    "proj": "attn_output",
}
_KDA = {
    "decay.0": "ssm_f_a",
    "decay.1": "ssm_f_b",
    "gate.0": "ssm_g_a",
    "gate.1": "ssm_g_b",
    "erase": "ssm_beta",
    "norm": "ssm_norm",
    "proj": "attn_output",
}
_EXPERTS = {"fc_1": "ffn_gate_exps", "fc_2": "ffn_up_exps", "fc": "ffn_up_exps", "proj": "ffn_down_exps"}
# From our single parameters to llama.cpp's tensors.
_BLOCK_PARAMETERS = {
    "scale": "layer_output_scale.weight",
    "attn.sinks": "attn_sinks.weight",
    "mlp.selection_bias": "exp_probs_b.bias",
    "experts.router_norm.weight": "ffn_gate_inp.scale",
    "experts.expert_scales": "ffn_down_exps.scale",
}


@dataclass(frozen=True)
class TensorStyle:
    """How an architecture's tensors differ from the usual.

    Attributes:
        names: From a tensor's usual name to this architecture's. In a block, both are without its prefix.
        pairs_rows: Whether queries and keys have `GgufTensor.paired_heads`.
        joins_qkv: Whether queries, keys and values are written as one tensor. They are read either way.
        joins_mlp: Whether `ffn_up` has the rows of a gated MLP's gate before its own.
        tiles_value_heads: Whether a delta-rule layer has its value heads in the order of `tiled`.
        folds_multipliers: Whether the weights have `Config.multipliers` in them.
    """

    names: Mapping[str, str] = field(default_factory=dict)
    pairs_rows: bool = False
    joins_qkv: bool = False
    joins_mlp: bool = False
    tiles_value_heads: bool = False
    folds_multipliers: bool = False


def same_shape(first: Shape, second: Shape) -> bool:
    """Whether two shapes agree but for dimensions of 1, which llama.cpp's tools add and drop."""
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def tensor_table(
    config: Config, ours: Mapping[str, Shape], style: TensorStyle, found: Mapping[str, Shape]
) -> Iterator[tuple[str, GgufTensor]]:
    """Yields each tensor of a file with its name, a block at a time.

    Args:
        ours: The shapes of our parameters.
        found: The shapes in the file that is being read, which may have some tensors joined. Empty when writing.
    """
    ends = _TableBuilder(config, ours, style, found, block_idx=None)
    ends.modules("", _ENDS)
    yield from ends.tensors.items()
    covered = ends.rows_covered
    for block_idx in range(config.n_layer):
        block = _TableBuilder(config, ours, style, found, block_idx)
        block.declare_block()
        yield from block.tensors.items()
        covered |= block.rows_covered
    if unplaced := [name for name, shape in ours.items() if covered.get(name) != shape[0]]:
        raise LitCacheError(f"GGUF has no tensor for {unplaced[0]}.")


class _TableBuilder:
    """Declares the tensors of one block, or those outside the blocks. Names on both sides are relative to that."""

    def __init__(
        self,
        config: Config,
        ours: Mapping[str, Shape],
        style: TensorStyle,
        found: Mapping[str, Shape],
        block_idx: int | None,
    ) -> None:
        self.tensors: dict[str, GgufTensor] = {}
        self.rows_covered: dict[str, int] = {}
        self._config = config
        self._ours = ours
        self._style = style
        self._found = found
        self._block_idx = block_idx or 0
        self._our_prefix = "" if block_idx is None else f"transformer.h.{block_idx}."
        self._their_prefix = "" if block_idx is None else f"blk.{block_idx}."

    def declare_block(self) -> None:
        layer_type = self._config.layer_types[self._block_idx]
        if layer_type in ("attention", "sliding_attention", "attention_and_mamba2"):
            self._attention()
        if layer_type in ("mamba2", "attention_and_mamba2"):
            self._mamba2()
        others = {"latent_attention": self._latent, "gdn": self._gdn, "kda": self._kda, "conv": self._convolution}
        if layer_type in others:
            others[layer_type]()
        names = dict(_BLOCK)
        if self._style.joins_mlp and self._has("mlp.fc_1.weight"):
            del names["mlp.fc_1"], names["mlp.fc_2"]
            self._module("ffn_up", [self._whole("mlp.fc_1"), self._whole("mlp.fc_2")])
        self.modules("", names)
        for ours, theirs in _BLOCK_PARAMETERS.items():
            self._tensor(theirs, [self._whole(ours)])
        self._experts("experts." if self._config.moe_beside_mlp else "mlp.")

    def modules(self, prefix: str, names: Mapping[str, str]) -> None:
        """Declares modules whose rows stay in their order. `names` maps ours, after `prefix`, to llama.cpp's."""
        for ours, theirs in names.items():
            # Of all norms, only a recurrent layer's never has the offset.
            has_offset = self._config.norm_unit_offset and "norm" in theirs and theirs != "ssm_norm"
            change = ValueChange.PLUS_ONE if has_offset else ValueChange.NONE
            self._module(theirs, [self._whole(prefix + ours)], change=change)

    def _attention(self) -> None:
        config = self._config
        self.modules("attn.", _ATTENTION)
        if not self._has("attn.qkv.weight"):  # it reads another block's cache
            return
        kv_heads, size = config.attention_sizes(self._block_idx)
        if self._style.pairs_rows and config.rope_base is not None and config.rope_n_elem != size:
            # The pairs are made of whole heads, so RoPE would turn other rows here than in llama.cpp.
            raise LitCacheError("RoPE on only part of a head is not supported in this architecture.")
        heads = [config.n_head, kv_heads, kv_heads]
        if config.has_values_from_keys(self._block_idx):
            heads.pop()
        parts = [[run] for run in consecutive("attn.qkv", [count * size for count in heads])]
        if config.attn_output_gate:  # each head has its query and then its gate
            parts[0] = interleaved([*parts[0], self._whole("attn.gate")], config.n_head)
        self._qkv(parts, [(count, size) for count in heads[:2]] if self._style.pairs_rows else [])

    def _qkv(self, parts: Sequence[Sequence[RowRun]], paired: Sequence[tuple[int, int]] = ()) -> None:
        """Declares queries, keys and values, joined or apart. `paired` may have the first two's `paired_heads`."""
        is_joined = self._is_in_file("attn_qkv") if self._found else self._style.joins_qkv
        if is_joined:
            both = None
            if paired:
                (query_heads, size), (key_heads, _) = paired
                both = (query_heads + key_heads, size)
            self._module("attn_qkv", [run for part in parts for run in part], paired_heads=both)
            return
        for index, part in enumerate(parts):
            self._module(f"attn_{'qkv'[index]}", part, paired_heads=paired[index] if index < len(paired) else None)

    def _latent(self) -> None:
        config = self._config
        self.modules("attn.", _LATENT | {"q": "attn_q_b" if config.latent_query_rank else "attn_q"})
        if self._is_in_file("attn_kv_b") and not self._is_in_file("attn_k_b"):  # as in older files
            self.modules("attn.", {"kv_up": "attn_kv_b"})
            return
        key_size = config.head_size - config.latent_rotary_size
        value_size = config.latent_value_size
        runs = consecutive("attn.kv_up.weight", [key_size, value_size] * config.n_head)
        self._tensor("attn_k_b.weight", runs[0::2], (config.n_head, config.latent_size, key_size), transposed=True)
        self._tensor("attn_v_b.weight", runs[1::2], (config.n_head, value_size, config.latent_size))

    def _gdn(self) -> None:
        config = self._config
        heads = (config.delta_key_heads, config.delta_value_heads)
        is_tiled = self._style.tiles_value_heads and heads[0] != heads[1]

        def by_value_head(run: RowRun) -> list[RowRun]:
            return tiled(run, *heads) if is_tiled else [run]

        def qkv(ours: str) -> list[RowRun]:
            queries, keys, values = self._delta_parts(ours)
            return [queries, keys, *by_value_head(values)]

        gate, erase, decay = (self._whole(f"attn.{name}") for name in ("gate", "erase", "decay"))
        if self._is_in_file("ssm_in"):  # older files of Qwen3-Next, with all the rows of a key head together
            self._module("ssm_in", interleaved([*self._delta_parts("attn.qkv"), gate], heads[0]))
        else:
            self._joined_or_apart("attn_qkv_gate", {"attn_qkv": qkv("attn.qkv"), "attn_gate": by_value_head(gate)})
        if self._style.tiles_value_heads:
            self._joined_or_apart(
                "ssm_beta_alpha", {"ssm_beta": by_value_head(erase), "ssm_alpha": by_value_head(decay)}
            )
        else:
            self._module("ssm_ba", interleaved([erase, decay], heads[0]))
        self._tensor("ssm_conv1d.weight", qkv("attn.conv_weight"))
        self._tensor("ssm_a", by_value_head(self._whole("attn.A_log")), change=ValueChange.MINUS_EXP)
        self._tensor("ssm_dt.bias", by_value_head(self._whole("attn.dt_bias")))
        self.modules("attn.", {"norm": "ssm_norm"})
        self._tensor("ssm_out.weight", [self._whole("attn.proj.weight")], tiled_columns=heads if is_tiled else None)

    def _kda(self) -> None:
        self._qkv([[run] for run in self._delta_parts("attn.qkv")])
        for letter, run in zip("qkv", self._delta_parts("attn.conv_weight"), strict=True):
            self._tensor(f"ssm_conv1d_{letter}.weight", [run], (1, run.size, 1, self._config.delta_conv_size))
        decays = self._whole("attn.A_log")
        self._tensor("ssm_a", [decays], (decays.size, 1), change=ValueChange.MINUS_EXP)
        self._tensor("ssm_dt.bias", [self._whole("attn.dt_bias")])
        self.modules("attn.", _KDA)

    def _delta_parts(self, ours: str) -> list[RowRun]:
        """The rows of the queries, the keys and the values in one of a delta-rule layer's tensors."""
        return consecutive(ours, delta_widths(self._config))

    def _mamba2(self) -> None:
        config = self._config
        prefix = "attn.mamba."
        inner = config.mamba_heads * config.mamba_head_size

        def whole(name: str) -> RowRun:
            return self._whole(prefix + name)

        self._module("ssm_in", [whole("gate"), *x_b_c(config, prefix + "qkv"), whole("dt")])
        self._tensor("ssm_conv1d.weight", x_b_c(config, prefix + "conv_weight"))
        self._tensor("ssm_conv1d.bias", x_b_c(config, prefix + "conv_bias"))
        self._tensor("ssm_dt.bias", [whole("dt_bias")])
        self._tensor("ssm_a", [whole("A_log")], (config.mamba_heads, 1), change=ValueChange.MINUS_EXP)
        self._tensor("ssm_d", [whole("D")], (config.mamba_heads, 1))
        self._tensor("ssm_norm.weight", [whole("norm.weight")], (config.mamba_groups, inner // config.mamba_groups))
        self._module("ssm_out", [whole("proj")])

    def _convolution(self) -> None:
        c, b, x = consecutive("attn.qkv", [self._config.n_embd] * 3)
        self._module("shortconv.in_proj", [b, c, x])
        self._tensor("shortconv.conv.weight", [self._whole("attn.conv_weight")])
        self._module("shortconv.out_proj", [self._whole("attn.proj")])

    def _experts(self, owner: str) -> None:
        count = self._config.n_expert
        parts = {theirs: [ours] for ours, theirs in _EXPERTS.items() if self._has(f"{owner}experts_{ours}")}
        if self._is_in_file("ffn_gate_up_exps") and "ffn_gate_exps" in parts:
            parts["ffn_gate_up_exps"] = parts.pop("ffn_gate_exps") + parts.pop("ffn_up_exps")
        for theirs, names in parts.items():
            for kind, ending in (("weight", ""), ("bias", "_bias")):
                stacks = [self._whole(f"{owner}experts_{name}{ending}") for name in names]
                if self._has(stacks[0].target):
                    rows, *columns = self._ours[self._our_prefix + stacks[0].target]
                    runs = interleaved(stacks, count) if len(stacks) > 1 else stacks
                    self._tensor(f"{theirs}.{kind}", runs, (count, len(stacks) * rows // count, *columns))

    def _joined_or_apart(self, joined: str, parts: Mapping[str, Sequence[RowRun]]) -> None:
        """Declares modules that a file may have joined. We write them apart, which every llama.cpp reads."""
        if self._is_in_file(joined):
            parts = {joined: [run for runs in parts.values() for run in runs]}
        for theirs, runs in parts.items():
            self._module(theirs, runs)

    def _module(self, theirs: str, runs: Sequence[RowRun], **options: Any) -> None:
        """Declares a weight and a bias, as far as our model has them. The runs name modules."""
        for kind in ("weight", "bias"):
            self._tensor(f"{theirs}.{kind}", [run._replace(target=f"{run.target}.{kind}") for run in runs], **options)

    def _tensor(self, theirs: str, runs: Sequence[RowRun], shape: Shape | None = None, **options: Any) -> None:
        """Declares one tensor, if our model has it. Give its `shape` if that is not simply rows of ours."""
        if not self._has(runs[0].target):
            return
        runs = [run._replace(target=self._our_prefix + run.target) for run in runs]
        rest = self._ours[runs[0].target][1:]
        rows = sum(run.size for run in runs)
        assert shape is None or math.prod(shape) == rows * math.prod(rest)
        name = self._their_prefix + self._style.names.get(theirs, theirs)
        if name in self.tensors:  # what it would replace is left without a tensor, which is an error later
            return
        self.tensors[name] = GgufTensor(runs, shape or (rows, *rest), **options)
        for run in runs:
            self.rows_covered[run.target] = self.rows_covered.get(run.target, 0) + run.size

    def _whole(self, ours: str) -> RowRun:
        """All rows of a parameter or a module; none, if our model does not have it."""
        name = self._our_prefix + ours
        shape = self._ours.get(name) or self._ours.get(name + ".weight") or (0,)
        return RowRun(ours, 0, shape[0])

    def _has(self, ours: str) -> bool:
        return self._our_prefix + ours in self._ours

    def _is_in_file(self, module: str) -> bool:
        return f"{self._their_prefix}{module}.weight" in self._found
