"""One definition of the network, for training, for cached decoding and for recording."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.collectives import Ranks
from litcache.errors import LitCacheError, check_integer
from litcache.model.block import Block
from litcache.model.config import Config
from litcache.model.fusing import ResidualStream
from litcache.model.layer_embeddings import LayerEmbeddings
from litcache.model.layers import Embedding, Linear, Norm, scaled
from litcache.model.mixers import Mixer
from litcache.model.origin import Origin
from litcache.model.rope import Rope
from litcache.model.step import Step
from litcache.threads import keep_forked_children_on_one_thread


class Activations(NamedTuple):
    """What `Network.run` gives. In a recording, these tensors get their values only when it is replayed."""

    logits: Tensor | None  # [rows, tokens that need them, vocabulary]
    hidden: list[Tensor]  # the output of each of the step's `hidden_layers`, [rows, tokens, width]


class Transformer(nn.Module):
    """The parts of the network under LitGPT's names."""

    def __init__(self, config: Config, dtype: torch.dtype | None = None) -> None:
        """The large parts are cast to `dtype` one by one, so that the whole never exists in float32."""
        super().__init__()
        self.wte = Embedding(config.vocab_size, config.n_embd).to(dtype)
        self.wpe = Embedding(config.block_size, config.n_embd) if config.learned_positions else None
        self.layer_embeddings = LayerEmbeddings(config) if config.layer_embedding_size else None
        self.h = nn.ModuleList(Block(config, index).to(dtype) for index in range(config.n_layer))
        self.ln_f = Norm.of(config, config.n_embd)


class Network(nn.Module):
    """The weights of a decoder, and the computation of a `Step`. `GPT` adds the caches.

    Attributes:
        backend: "auto" lets cached steps use our kernels; "torch" keeps them on the reference operators.
        threads: For cached steps on a CPU. None takes PyTorch's number.
        ropes: Each block's rotary embedding, if it has one.
        ranks: The processes that it is spread over.
        block_owners: If each rank has only some of the blocks, the rank of each block.
        origin: If it has been quantised or spread, what it was before, for the fingerprint.
        adapter_digests: A hash of each named adapter's weights, by its name. The layers hold the weights.
    """

    def __init__(self, config: Config, *, build_dtype: torch.dtype | None = None, **mha_kwargs: Any) -> None:
        super().__init__()
        keep_forked_children_on_one_thread()
        self.config = config
        self.backend: str = "auto"
        self.threads: int | None = None
        self.max_seq_length = config.block_size
        mha_kwargs.setdefault("scale", config.attention_scale)
        self.mha = MultiHeadSelfAttention(**mha_kwargs)
        with torch.inference_mode(False):
            self.transformer = Transformer(config, build_dtype)
            with torch.device("meta" if config.tie_embeddings else self.transformer.wte.weight.device):
                self.lm_head = Linear(config.n_embd, config.vocab_size, bias=False)
            self.ropes = make_ropes(config, self.mixers())
        if config.tie_embeddings:
            self.lm_head.weight = self.transformer.wte.weight
        self.ranks = Ranks()
        self.block_owners: Sequence[int] | None = None
        self.origin: Origin | None = None
        self.adapter_digests: dict[str, str] = {}

    @property
    def max_seq_length(self) -> int:
        """The longest input, and the default for the next `set_kv_caches`."""
        return self._max_seq_length

    @max_seq_length.setter
    def max_seq_length(self, value: int) -> None:
        check_integer("max_seq_length", value, maximum=self.config.block_size)
        self._max_seq_length = value

    @property
    def weights_device(self) -> torch.device:
        """The device of the weights. It asks a norm, because matrices are on the meta device until they are read."""
        return next(self.transformer.ln_f.parameters(), next(self.parameters())).device

    @property
    def weights_dtype(self) -> torch.dtype:
        """The type of the weights. If they are quantised, the type that they had before."""
        embedding = next((part for part in self.transformer.wte.modules() if isinstance(part, Embedding)), None)
        return next(self.parameters()).dtype if embedding is None else embedding.dtype

    @property
    def long_rope_after(self) -> int | None:
        """With LongRoPE, the length beyond which a sequence takes other frequencies."""
        return next((rope.long_after for rope in self.ropes if rope and rope.long_after), None)

    def mixers(self) -> list[Mixer]:
        """The mixers of all blocks, in order, also where a user has wrapped one."""
        return [module for module in self.transformer.h.modules() if isinstance(module, Mixer)]

    def forward(self, idx: Tensor) -> Tensor:
        """The logits, [batch, tokens, vocabulary], of [batch, tokens] ids. It uses no cache, and is differentiable."""
        self._check_ids(idx)
        with ops.using(ops.REFERENCE):
            logits = self.run(Step.whole(idx, self.long_rope_after)).logits
        assert logits is not None
        return logits

    def run(self, step: Step) -> Activations:
        """Computes a step on the current operators. It is the executor's one call into the network."""
        stream, hidden = self._through_blocks(step)
        if step.logit_rows is not None:
            if len(step.logit_rows) == 0:
                return Activations(None, hidden)
            stream.replace(ops.current().lookup(stream.value()[0], step.logit_rows[None]))
        ln_f = self.transformer.ln_f
        x = stream.normed(ln_f) if ops.current().fuses else step.call(ln_f, stream.value())
        if step.only_best and self._can_screen_head(step):
            logits = ops.current().screened_linear(x, self.lm_head.matrix, key=(self.lm_head, "screen"))
        else:
            logits = step.call(self.lm_head, x, shape=(*x.shape[:-1], self.config.vocab_size))
        return Activations(self._finish_logits(logits), hidden)

    def _can_screen_head(self, step: Step) -> bool:
        """Whether the head is just a product, whose largest output makes the largest logit. A cap can make ties."""
        head = self.lm_head
        if type(head) is not Linear or head in step.unrecordable:
            return False
        is_changed = head.bias is not None or head.adapter is not None or head.named_adapters
        return not is_changed and self.config.final_logit_softcapping is None and self.config.multiplier("logits") > 0

    def logits_of(self, x: Tensor) -> Tensor:
        """The logits for the final norm's output: `lm_head`, and then any multiplier and soft cap."""
        return self._finish_logits(self.lm_head(x))

    def _finish_logits(self, logits: Tensor) -> Tensor:
        logits = scaled(logits, self.config.multiplier("logits"))
        cap = self.config.final_logit_softcapping
        return logits if cap is None else ops.current().soft_cap(logits, cap)

    def _blocks_needed(self, step: Step) -> int:
        """How many blocks to run. Those that only read another's cache are left out if nothing wants their output."""
        wants_logits = step.logit_rows is None or len(step.logit_rows) > 0
        if wants_logits or step.hidden_layers:
            return self.config.n_layer
        return self.config.n_layer - self.config.kv_shared_layers

    def run_blocks(self, step: Step) -> tuple[Tensor, list[Tensor]]:
        """The output of the last block that is needed, and those of the step's `hidden_layers`."""
        stream, hidden = self._through_blocks(step)
        return stream.value(), hidden

    def _through_blocks(self, step: Step) -> tuple[ResidualStream, list[Tensor]]:
        stream = ResidualStream(self.embed(step))
        if self.transformer.layer_embeddings is not None:
            shape = (*step.tokens.shape, self.config.n_layer * self.config.layer_embedding_size)
            embeddings = step.call(self.transformer.layer_embeddings, stream.value(), step.tokens, shape=shape)
            step = replace(step, layer_embeddings=embeddings)
        rotations = {rope: rope.rotation(step.positions, step.long_rope) for rope in set(self.ropes) if rope}
        outputs = {}
        blocks = list(zip(self.transformer.h, self.ropes, strict=True))
        for index, (block, rope) in enumerate(blocks[: self._blocks_needed(step)]):
            rotation = rotations[rope] if rope else None
            if ops.current().fuses and isinstance(block, Block):  # its last addition joins the next block's norm
                block.update(stream, replace(step, rotation=rotation, mha=self.mha))
            else:
                stream.replace(step.call_block(block, stream.value(), rotation, self.mha))
            if self.block_owners is not None:
                stream.replace(self._hand_over(stream.value(), index, wanted_by_all=index in step.hidden_layers))
            if index in step.hidden_layers:
                outputs[index] = stream.value()
        return stream, [outputs[index] for index in step.hidden_layers]

    def embed(self, step: Step) -> Tensor:
        """The input of the first block."""
        operators = ops.current()
        width = self.config.n_embd
        x = step.call(self.transformer.wte, step.tokens, shape=(*step.tokens.shape, width))
        if self.config.scale_embeddings:
            x = scaled(x, width**0.5)
        x = scaled(x, self.config.multiplier("embedding"))
        if self.transformer.wpe is not None:
            positions = step.call(self.transformer.wpe, step.positions, shape=(len(step.positions), width))
            x = operators.add(x, positions)
        return x

    def _hand_over(self, x: Tensor, index: int, wanted_by_all: bool) -> Tensor:
        """Sends a block's output to the other ranks, which have the other blocks, if one of them needs it."""
        assert self.block_owners is not None
        owner = self.block_owners[index]
        has_next_block = index + 1 < len(self.block_owners) and self.block_owners[index + 1] == owner
        if has_next_block and not wanted_by_all:
            return x
        return ops.current().call(partial(self.ranks.sent_to_all, source=owner), [x], x.shape)

    def _check_ids(self, idx: Tensor) -> None:
        if not isinstance(idx, Tensor) or idx.ndim != 2 or idx.is_floating_point() or not idx.numel():
            raise LitCacheError("The model takes a tensor of token ids, [batch, tokens], with at least one token.")
        if idx.dtype not in (torch.int32, torch.int64):
            raise LitCacheError(f"Token ids must be int64 or int32, not {idx.dtype}. Call .long() on them.")
        if idx.size(1) > self.max_seq_length:
            raise LitCacheError(
                f"The input has {idx.size(1)} tokens, but max_seq_length is {self.max_seq_length}. Shorten it."
            )
        if idx.is_cpu and not 0 <= idx.min() <= idx.max() < self.config.vocab_size:  # elsewhere, asking would stall
            raise LitCacheError(
                f"The input has ids outside the vocabulary, which is 0 to {self.config.vocab_size - 1}."
            )


def make_ropes(config: Config, mixers: Sequence[Mixer]) -> list[Rope | None]:
    """The rotary embedding that each mixer asks for. Those that are the same are one object, and so computed once."""
    if config.rope_base is None or not config.rope_n_elem:
        return [None] * len(mixers)
    ropes = dict.fromkeys(("global", "local"), Rope(config.rope_n_elem, config.rope_base, config.rope_scaling))
    if config.global_head_size:
        ropes["global"] = Rope(config.global_rope_n_elem, config.rope_base, config.rope_scaling)
    if config.rope_local_base is not None:
        ropes["local"] = Rope(config.rope_n_elem, config.rope_local_base, config.rope_local_scaling)
    return [None if mixer.rope is None else ropes[mixer.rope] for mixer in mixers]
