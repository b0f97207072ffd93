"""The drafter's layers, for decoding and for training. They are `GPT`'s blocks, under another kind of attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.caches.base import LayerSpec
from litcache.caches.inputs import Inputs
from litcache.drafters.vocabulary import rows_of
from litcache.gpt import GPT
from litcache.model.block import Block
from litcache.model.config import Config
from litcache.model.layers import Embedding, Linear, Norm
from litcache.model.network import make_ropes
from litcache.ops.attention import attention
from litcache.ops.packed import Weight


@dataclass(kw_only=True)
class DFlashConfig:
    """The shape of a DFlash drafter, and what it reads of its target."""

    layers: Config  # describes the drafter's own layers
    target_layers: int  # the number of layers in the target
    target_layer_ids: Sequence[int]  # the target's layers whose outputs it reads
    block_size: int  # tokens in a block: the anchor, which is known, and the masked ones after it
    mask_token_id: int
    is_causal: bool | None = None  # if None, only the layers with a sliding window are causal
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0  # scales the logits
    final_logit_softcapping: float = 0.0  # 0: no cap
    has_embedding: bool = False  # without its own, it uses the target's
    has_head: bool = False  # the same goes for lm_head
    vocabulary: Sequence[int] | None = None  # the only tokens that it proposes


class DraftContext(NamedTuple):
    """One sequence's context, and the blocks that are filled in against it."""

    keys_and_values: Tensor  # [layers, 2, heads, rows, size], in any order of rows
    positions: Tensor  # the position of each of those rows
    anchors: Tensor  # the position of each block's first token
    anchor_tokens: Tensor


def default_layer_ids(target_layers: int, count: int) -> list[int]:
    """Spreads `count` layers evenly from the target's second to its third from last. A single one is in the middle."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


class DFlash(nn.Module):
    """The drafter's network, which fills in blocks of masked tokens while attending to the target's hidden states.

    Its parts have `GPT`'s names, so that Qwen3's weight table serves to load it.
    """

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config = config
        layers = config.layers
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
        """Fuses the target's features, [rows, target layers read, width], into context rows, [rows, width]."""
        rows: Tensor = self.hidden_norm(self.fc(features.flatten(1)))
        return rows

    def keys_and_values(self, context: Tensor, positions: Tensor) -> Tensor:
        """Projects context rows to [layers, 2, heads, rows, size].

        Every layer reads the same rows, without its input norm.
        """
        operators = ops.current()
        rotation = self._rotation(positions)
        projected = []
        for block in self.blocks:
            attn = block.attn
            head_size = attn.layer.key_size
            query_width = attn.widths[0]
            weight = attn.qkv.weight[query_width:]
            bias = None if attn.qkv.bias is None else attn.qkv.bias[query_width:]
            k, v = operators.linear(context, weight, bias).chunk(2, dim=-1)
            k = operators.rope(attn.norm_k(k), rotation, head_size)
            projected += [k, v]
        by_row = torch.stack(projected).view(len(self.blocks), 2, len(context), -1, head_size)
        return by_row.transpose(2, 3)

    def forward(self, contexts: Sequence[DraftContext], embedding: nn.Module) -> Tensor:
        """The final hidden states of the masked tokens, [blocks, block size - 1, width].

        Counting from 1, slot j stands for the token j places after its anchor.
        """
        block_size = self.config.block_size
        anchors = torch.cat([context.anchors for context in contexts])
        tokens = anchors.new_full((len(anchors), block_size), self.config.mask_token_id)
        tokens[:, 0] = torch.cat([context.anchor_tokens for context in contexts])
        positions = anchors[:, None] + torch.arange(block_size, device=anchors.device)

        x = embedding(tokens.view(1, -1)) * self.config.input_embedding_scale
        rotation = self._rotation(positions.flatten())
        block_attention = _BlockAttention(self.config, contexts)
        for block in self.blocks:
            x = block(x, rotation, block_attention)
        slots: Tensor = self.transformer.ln_f(x).view(len(anchors), block_size, -1)
        return slots[:, 1:]

    def logits(self, slots: Tensor, head: Weight) -> Tensor:
        logits = ops.current().linear(slots, head)
        if self.config.output_multiplier != 1:
            logits = logits * self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        if cap:
            logits = (logits / cap).tanh() * cap
        return logits

    def embedding_for(self, target: GPT) -> nn.Module:
        """The drafter's own embedding, or else the target's."""
        owner = self if self.config.has_embedding else target
        return owner.get_submodule("transformer.wte")

    def head_for(self, target: GPT) -> Weight:
        """The drafter's own head, or else the target's. With a vocabulary, it is a copy of just those rows."""
        head = (self.lm_head or target.lm_head).matrix
        if self.config.vocabulary is None:
            return head
        return rows_of(head, self.config.vocabulary, self.fc.weight.device)

    def features_of(self, target: GPT, hidden: Tensor) -> Tensor:
        """The target's hidden states as transformers gives them, with the final norm applied to the last layer's."""
        last_layer = target.config.n_layer - 1
        if last_layer not in self.config.target_layer_ids:
            return hidden
        features = []
        for layer, x in zip(self.config.target_layer_ids, hidden.unbind(1), strict=True):
            features.append(target.transformer.ln_f(x) if layer == last_layer else x)
        return torch.stack(features, dim=1)

    def _rotation(self, positions: Tensor) -> Tensor:
        assert self._rope is not None
        return self._rope.rotation(positions, torch.zeros_like(positions))


class _BlockAttention:
    """Stands in for `MultiHeadSelfAttention`. A block of tokens sees the context before its anchor, and itself."""

    def __init__(self, config: DFlashConfig, contexts: Sequence[DraftContext]) -> None:
        self._config = config
        self._contexts = contexts
        self._masks: dict[int | None, list[Tensor]] = {}  # for each size of window, one for each context

    def __call__(self, inputs: Inputs, layer: LayerSpec, table: None) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = [self._visible(context, layer.window) for context in self._contexts]
        masks = self._masks[layer.window]
        q, k, v = inputs.q, inputs.k, inputs.v
        sizes = [len(context.anchors) * self._config.block_size for context in self._contexts]
        queries, keys, values = (x.transpose(1, 2).split(sizes, dim=2) for x in (q, k, v))

        outputs = []
        for index, context in enumerate(self._contexts):
            earlier = context.keys_and_values[layer.index]
            all_keys = torch.cat([earlier[:1].to(k.dtype), keys[index]], dim=2)
            all_values = torch.cat([earlier[1:].to(v.dtype), values[index]], dim=2)
            outputs.append(attention(queries[index], all_keys, all_values, layer.key_size**-0.5, masks[index]))
        return torch.cat(outputs, dim=2).transpose(1, 2)

    def _visible(self, context: DraftContext, window: int | None) -> Tensor:
        """The attention mask, [tokens of all blocks, context rows + tokens of all blocks]."""
        block_size = self._config.block_size
        rows = torch.arange(len(context.anchors) * block_size, device=context.anchors.device)
        block = rows // block_size
        before_anchor = context.positions < context.anchors[block, None]
        same_block = block == block[:, None]
        visible = torch.cat([before_anchor, same_block], dim=1)

        causal = self._config.is_causal
        if causal is None:
            causal = window is not None
        if not causal and window is None:
            return visible
        positions = context.anchors[block] + rows % block_size
        distance = positions[:, None] - torch.cat([context.positions, positions])
        if causal:
            visible = visible & (distance >= 0)
        if window is not None:
            visible = visible & (distance.abs() < window)
        return visible
