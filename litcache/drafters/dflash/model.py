"""The drafter's layers, for decoding and for training. They are `GPT`'s blocks, under another kind of attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.caches.base import LayerSpec
from litcache.caches.inputs import Inputs
from litcache.gpt import GPT
from litcache.model.block import Block
from litcache.model.config import Config
from litcache.model.layers import Embedding, Linear, Norm
from litcache.model.network import make_ropes
from litcache.ops.attention import attention
from litcache.ops.packed import Weight


@dataclass(kw_only=True)
class DFlashConfig:
    layers: Config
    target_layers: int
    target_layer_ids: Sequence[int]
    block_size: int
    mask_token_id: int
    is_causal: bool | None = None  # if None, sliding layers are and the others are not
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0
    has_embedding: bool = False
    has_head: bool = False
    vocabulary: Sequence[int] | None = None  # the only tokens that it proposes


class DraftContext(NamedTuple):
    """One sequence's context, and the blocks that are filled in against it."""

    keys_and_values: Tensor  # [layers, 2, heads, rows, size], in any order of rows
    positions: Tensor  # of those rows
    anchors: Tensor  # the position of each block's first token
    anchor_tokens: Tensor


def default_layer_ids(target_layers: int, count: int) -> list[int]:
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


class DFlash(nn.Module):
    """Its parts have `GPT`'s names, so that Qwen3's weight table serves."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config, layers = config, config.layers
        parts: Any = nn.Module()
        parts.wte = Embedding(layers.vocab_size, layers.n_embd) if config.has_embedding else None
        parts.h = nn.ModuleList(Block(layers, index) for index in range(layers.n_layer))
        parts.ln_f = Norm.of(layers, layers.n_embd)
        self.transformer = parts
        self.lm_head = Linear(layers.n_embd, layers.vocab_size, bias=False) if config.has_head else None
        self.fc = Linear(len(config.target_layer_ids) * layers.n_embd, layers.n_embd, bias=False)
        self.hidden_norm = Norm.of(layers, layers.n_embd)
        self._rope = make_ropes(layers, [parts.h[0].attn])[0]

    @property
    def blocks(self) -> Any:
        return self.transformer.h

    def context(self, features: Tensor) -> Tensor:
        """[rows, blocks, width] of the target -> [rows, width]."""
        rows: Tensor = self.hidden_norm(self.fc(features.flatten(1)))
        return rows

    def keys_and_values(self, context: Tensor, positions: Tensor) -> Tensor:
        """Every layer reads the same rows, without its input norm."""
        operators, rotation, layers = ops.current(), self._rotation(positions), []
        for block in self.blocks:
            attn, size = block.attn, block.attn.layer.key_size
            weight, bias = (None if x is None else x[attn.widths[0] :] for x in (attn.qkv.weight, attn.qkv.bias))
            assert weight is not None
            k, v = operators.linear(context, weight, bias).chunk(2, dim=-1)
            layers += [operators.rope(attn.norm_k(k), rotation, size), v]
        return torch.stack(layers).view(len(self.blocks), 2, len(context), -1, size).transpose(2, 3)

    def forward(self, contexts: Sequence[DraftContext], embedding: nn.Module) -> Tensor:
        """[blocks, block size - 1, width]. Slot j stands for the token j places after its anchor."""
        size, anchors = self.config.block_size, torch.cat([context.anchors for context in contexts])
        tokens = anchors.new_full((len(anchors), size), self.config.mask_token_id)
        tokens[:, 0] = torch.cat([context.anchor_tokens for context in contexts])
        x = embedding(tokens.view(1, -1)) * self.config.input_embedding_scale
        rotation = self._rotation((anchors[:, None] + torch.arange(size, device=anchors.device)).flatten())
        mixer = _BlockAttention(self.config, contexts)
        for block in self.blocks:
            x = block(x, rotation, mixer)
        slots: Tensor = self.transformer.ln_f(x).view(len(anchors), size, -1)[:, 1:]
        return slots

    def logits(self, slots: Tensor, head: Weight) -> Tensor:
        logits = ops.current().linear(slots, head)
        logits = logits if self.config.output_multiplier == 1 else logits * self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return (logits / cap).tanh() * cap if cap else logits

    def embedding_for(self, target: GPT) -> nn.Module:
        return (self if self.config.has_embedding else target).get_submodule("transformer.wte")

    def head_for(self, target: GPT) -> Weight:
        """With a vocabulary, a copy of just those rows."""
        head = (self.lm_head or target.lm_head).matrix
        if self.config.vocabulary is None:
            return head
        ids = torch.tensor(self.config.vocabulary, device=self.fc.weight.device)
        return torch.cat([ops.REFERENCE.lookup(head, part).to(head.dtype) for part in ids.split(1024)]).detach()

    def features_of(self, target: GPT, hidden: Tensor) -> Tensor:
        """As transformers gives them: the last block's output has been through the final norm."""
        last = [index == target.config.n_layer - 1 for index in self.config.target_layer_ids]
        if not any(last):
            return hidden
        parts = zip(last, hidden.unbind(1), strict=True)
        return torch.stack([target.transformer.ln_f(x) if normed else x for normed, x in parts], dim=1)

    def _rotation(self, positions: Tensor) -> Tensor:
        assert self._rope is not None
        return self._rope.rotation(positions, torch.zeros_like(positions))


class _BlockAttention:
    """In place of `MultiHeadSelfAttention`: a block sees the context before its anchor, and itself."""

    def __init__(self, config: DFlashConfig, contexts: Sequence[DraftContext]) -> None:
        self._config, self._contexts = config, contexts
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(self, inputs: Inputs, layer: LayerSpec, table: None) -> Tensor:
        q, k, v, _ = inputs
        if layer.window not in self._masks:
            self._masks[layer.window] = [self._visible(context, layer.window) for context in self._contexts]
        sizes, outputs = [len(context.anchors) * self._config.block_size for context in self._contexts], []
        own = zip(*(x.transpose(1, 2).split(sizes, dim=2) for x in (q, k, v)), strict=True)
        for context, mask, (query, *new) in zip(self._contexts, self._masks[layer.window], own, strict=True):
            earlier = context.keys_and_values[layer.index]
            keys, values = (torch.cat([earlier[side][None].to(x.dtype), x], dim=2) for side, x in enumerate(new))
            outputs.append(attention(query, keys, values, layer.key_size**-0.5, mask))
        return torch.cat(outputs, dim=2).transpose(1, 2)

    def _visible(self, context: DraftContext, window: int | None) -> Tensor:
        size = self._config.block_size
        rows = torch.arange(len(context.anchors) * size, device=context.anchors.device)
        block = rows // size
        visible = torch.cat([context.positions < context.anchors[block, None], block == block[:, None]], dim=1)
        causal = window is not None if self._config.is_causal is None else self._config.is_causal
        if not causal and window is None:
            return visible
        positions = context.anchors[block] + rows % size
        distance = positions[:, None] - torch.cat([context.positions, positions])
        visible = visible & (distance >= 0) if causal else visible
        return visible if window is None else visible & (distance.abs() < window)
