"""One model definition, for training, for cached decoding and for recording."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.memory import StepOutput
from litcache.caches.packing import Packing
from litcache.caches.select import CacheChoice, DTypeChoice
from litcache.errors import CacheError, LitCacheError, check_integer
from litcache.kvcache import Batch, KVCache, Memory
from litcache.model.caches import open_memory
from litcache.model.config import DELTA_TYPES, Config
from litcache.model.fingerprint import Origin
from litcache.model.layers import Embedding, Linear, Norm, make_mlp
from litcache.model.mixers import CausalSelfAttention, GatedDeltaNet, Mixer
from litcache.model.recordable import recordable
from litcache.model.rope import Rope
from litcache.ranks import Ranks


@recordable
class Block(nn.Module):
    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__()
        recurrent = config.layer_types[block_idx] in DELTA_TYPES
        placement = "pre" if recurrent else config.norm_placement

        def norm(side: str) -> nn.Module:
            return Norm.of(config, config.n_embd) if placement in (side, "both") else nn.Identity()

        self.parallel_residual = config.parallel_residual
        self.norm_1 = norm("pre")
        self.attn: Mixer = (GatedDeltaNet if recurrent else CausalSelfAttention)(config, block_idx, kv_cache)
        self.post_attention_norm = norm("post")
        self.norm_2 = norm("pre")
        self.mlp = make_mlp(config, block_idx)
        self.post_mlp_norm = norm("post")
        self.sum_over_ranks: nn.Module | None
        self.register_module("sum_over_ranks", None)

    def forward(
        self, x: Tensor, rotation: Tensor | None, mha: MultiHeadSelfAttention, batch: Batch | Packing | None = None
    ) -> Tensor:
        add = ops.current().add
        whole: Callable[[Tensor], Tensor] = self.sum_over_ranks or (lambda y: y)
        mixed = add(x, self.post_attention_norm(whole(self.attn(self.norm_1(x), rotation, mha, batch))))
        return add(mixed, self.post_mlp_norm(whole(self.mlp(self.norm_2(x if self.parallel_residual else mixed)))))


class Transformer(nn.Module):
    """The parts of `GPT` under LitGPT's names."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.block_size, config.n_embd) if config.learned_positions else None
        self.h = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.ln_f = Norm.of(config, config.n_embd)


class GPT(nn.Module):
    """A decoder whose blocks mix tokens by softmax attention or by the delta rule.

    Attributes:
        backend: "auto" lets `step` use our kernels, on a CPU or a GPU; "torch" keeps it on the reference operators.
        threads: For `step` on a CPU. None takes PyTorch's number.
    """

    def __init__(self, config: Config, **mha_kwargs: Any) -> None:
        super().__init__()
        self.config = config
        self.backend: str = "auto"
        self.threads: int | None = None
        self.max_seq_length = config.block_size
        scale = (config.attention_scores_scalar or config.head_size) ** -0.5
        self.mha = MultiHeadSelfAttention(**{"scale": scale} | mha_kwargs)
        with torch.inference_mode(False):
            self.transformer = Transformer(config)
            with torch.device("meta" if config.tie_embeddings else self.transformer.wte.weight.device):
                self.lm_head = Linear(config.n_embd, config.vocab_size, bias=False)
            self._ropes = make_ropes(config)
        if config.tie_embeddings:
            self.lm_head.weight = self.transformer.wte.weight
        self.ranks = Ranks()
        self.origin: Origin | None = None
        self._memory: Memory | None = None
        self._assigned: dict[Mixer, tuple[KVCache | None, KVCache]] = {}  # each block's own strategy, and the one set

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "GPT":
        """A model from config_hub/models, with random weights."""
        return cls(Config.from_name(name, **overrides))

    @property
    def max_seq_length(self) -> int:
        """The longest input, and the default for the next `set_kv_caches`."""
        return self._max_seq_length

    @max_seq_length.setter
    def max_seq_length(self, value: int) -> None:
        check_integer("max_seq_length", value, maximum=self.config.block_size)
        self._max_seq_length = value

    def forward(self, idx: Tensor) -> Tensor:
        """[batch, tokens] -> [batch, tokens, vocabulary]. It never touches a cache, and is differentiable."""
        if not isinstance(idx, Tensor) or idx.ndim != 2 or idx.is_floating_point() or not idx.numel():
            raise LitCacheError("The model takes a tensor of token ids, [batch, tokens], with at least one token.")
        tokens = idx.size(1)
        if tokens > self.max_seq_length:
            raise LitCacheError(
                f"The input has {tokens} tokens, but max_seq_length is {self.max_seq_length}. Shorten it."
            )
        if idx.is_cpu and not 0 <= idx.min() <= idx.max() < self.config.vocab_size:  # elsewhere, asking would stall
            raise LitCacheError(
                f"The input has ids outside the vocabulary, which is 0 to {self.config.vocab_size - 1}."
            )
        positions = torch.arange(tokens, device=idx.device)
        long_rope = torch.full_like(positions, tokens > (self.long_rope_after or math.inf))
        with ops.using(ops.REFERENCE):
            x, _ = self._blocks(idx, positions, long_rope, None, (), _call)
            return self._head(x, _call)

    def set_kv_caches(
        self,
        batch_size: int = 1,
        max_seq_length: int | None = None,
        *,
        kv_cache: CacheChoice = None,
        kv_budget: int | None = None,
        kv_dtype: DTypeChoice = None,
        checkpoint_bytes: int | None = None,
        fixed: bool = False,
    ) -> Memory:
        """Gives every block a cache, and returns their new, empty `Memory`.

        Args:
            batch_size: How many sequences there are.
            max_seq_length: The most tokens in one. Defaults to the model's `max_seq_length`.
            kv_cache: "dense", "recurrent", "hybrid", "window", "h2o", "snapkv", an import path, a `KVCache`, or a
                function from block index to one. By default a block keeps its own strategy, or gets the exact one.
            kv_budget: The tokens that a bounded cache keeps.
            kv_dtype: Of stored keys and values: a float type, "int8", "int4", or a pair. Defaults to the width of
                the weights.
            checkpoint_bytes: The budget that all checkpoints share.
            fixed: Allocate everything now, rather than as sequences grow.
        """
        self.clear_kv_caches()
        if self.training:
            raise CacheError("set_kv_caches needs a model in eval mode. Call model.eval() first.")
        return self._open_memory(
            batch_size=batch_size,
            max_seq_length=max_seq_length,
            kv_cache=kv_cache,
            kv_budget=kv_budget,
            kv_dtype=kv_dtype,
            checkpoint_bytes=checkpoint_bytes,
            fixed=fixed,
        )

    def clear_kv_caches(self) -> None:
        """Frees all caches. Always safe."""
        if self._memory is not None:
            self._memory._pool.close()
        for mixer, (own, assigned) in self._assigned.items():
            if mixer.kv_cache is assigned:
                mixer.kv_cache = own
        self._memory, self._assigned = None, {}

    def step(
        self,
        tokens: Mapping[int, Sequence[int] | Tensor],
        *,
        tentative: bool | Collection[int] = False,
        logits: Literal["all", "last", "none"] = "all",
        hidden_layers: Sequence[int] = (),
    ) -> StepOutput:
        """Appends tokens to sequences, and returns a dict from sequence to its [tokens, vocabulary] logits.

        Args:
            tokens: The new token ids of each sequence.
            tentative: The sequences (or all, or none) whose new tokens `Memory.truncate` must be able to take back.
            logits: For "all" new tokens, for the "last" of each sequence, or for "none".
            hidden_layers: The blocks whose outputs go into the result's `hidden`.
        """
        if self._memory is None:
            raise CacheError("The model has no caches. Call set_kv_caches first.")
        return self._memory._step(tokens, tentative, logits, hidden_layers)

    def _open_memory(self, **options: Any) -> Memory:
        self._memory, strategies = open_memory(self, **options)
        for mixer, strategy in zip(self.mixers(), strategies, strict=True):
            self._assigned[mixer] = (mixer.kv_cache, strategy)
            mixer.kv_cache = strategy
        return self._memory

    def mixers(self) -> list[Mixer]:
        return [module for module in self.transformer.h.modules() if isinstance(module, Mixer)]

    @property
    def weights_device(self) -> torch.device:
        """By a norm, since the matrices may not have been read yet."""
        return next(self.transformer.ln_f.parameters(), next(self.parameters())).device

    @property
    def weights_dtype(self) -> torch.dtype:
        """Of the weights; of quantised ones, what it was."""
        embedding = next((part for part in self.transformer.wte.modules() if isinstance(part, Embedding)), None)
        return next(self.parameters()).dtype if embedding is None else embedding.dtype

    @property
    def long_rope_after(self) -> int | None:
        return next((rope.long_after for rope in self._ropes if rope and rope.long_after), None)

    def _blocks(
        self,
        idx: Tensor,
        positions: Tensor,
        long_rope: Tensor,
        batch: Batch | Packing | None,
        hidden_layers: Sequence[int],
        call: "Call",
    ) -> tuple[Tensor, list[Tensor]]:
        operators, parts, width = ops.current(), self.transformer, self.config.n_embd
        x = call(parts.wte, (*idx.shape, width), idx)
        if self.config.scale_embeddings:
            x = operators.activate(x, "identity", factor=width**0.5)
        if parts.wpe is not None:
            x = operators.add(x, call(parts.wpe, (len(positions), width), positions))
        rotations = {rope: rope.rotation(positions, long_rope) for rope in set(self._ropes) if rope}
        hidden = {}
        for index, (block, rope) in enumerate(zip(parts.h, self._ropes, strict=True)):
            x = call(block, x.shape, x, rotations[rope] if rope else None, self.mha, batch)
            x = self.ranks.after_block(index, x, index in hidden_layers)
            if index in hidden_layers:
                hidden[index] = x
        return x, [hidden[index] for index in hidden_layers]

    def _head(self, x: Tensor, call: "Call") -> Tensor:
        x = call(self.transformer.ln_f, x.shape, x)
        return call(self.lm_head, (*x.shape[:-1], self.config.vocab_size), x)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has no sequences."""
        return {**super().__getstate__(), "_memory": None}  # type: ignore[no-untyped-call]


# Calls a module on a tensor and further arguments. The shape of the result lets a recording put off the call.
Call = Callable[..., Tensor]


def _call(module: Callable[..., Tensor], shape: Sequence[int], x: Tensor, *arguments: object) -> Tensor:
    return module(x, *arguments)


def make_ropes(config: Config) -> list[Rope | None]:
    """Each block's, shared where they are the same."""
    if config.rope_base is None or not config.rope_n_elem:
        return [None] * config.n_layer
    full = local = Rope(config.rope_n_elem, config.rope_base, config.rope_scaling)
    if config.rope_local_base is not None:
        local = Rope(config.rope_n_elem, config.rope_local_base, config.rope_local_scaling)
    return [{"attention": full, "sliding_attention": local}.get(kind) for kind in config.layer_types]
