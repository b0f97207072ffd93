"""LLaMA-Adapter: a learned prefix that each query also attends to. Version 2 rescales linear layers and norms too."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.base import Adapter, BaseReference, Float32Module
from litcache.attention import MultiHeadSelfAttention
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from litcache.errors import LitCacheError, check_choice, check_format_version, check_integer
from litcache.gpt import GPT
from litcache.model.layers import Linear, Norm
from litcache.model.mixers import CausalSelfAttention
from litcache.model.recordable import recordable

FORMAT = "litcache.adapter"
VERSION = 1

MAX_PROMPT_LENGTH = 1024


@recordable
class Prefix(Float32Module):
    """Learned rows that every query also attends to, in a softmax of their own, with a gate for each head."""

    def __init__(self, prompt: Tensor, heads: int) -> None:
        super().__init__()
        self.adapter_wte = nn.Parameter(prompt)
        self.gating_factor = nn.Parameter(prompt.new_zeros(1, 1, heads, 1))

    def forward(self, y: Tensor, query: Tensor, mha: MultiHeadSelfAttention, owner: CausalSelfAttention) -> Tensor:
        """Adds to `y`, the result of `owner`'s attention. `y` and `query` are [batch, tokens, heads, size]."""

        def project() -> tuple[Tensor, Tensor, Tensor]:
            _, keys, values = owner.split_heads(*owner.project(self.adapter_wte.to(y.dtype)[None]))
            gates = self.gating_factor.flatten().repeat_interleave(y.size(-1))
            return keys.transpose(1, 2), values.transpose(1, 2), gates

        operators = ops.current()
        keys, values, gates = ops.constant(self, project)
        k_and_v = keys.expand(len(y), -1, -1, -1), values.expand(len(y), -1, -1, -1)
        attended = mha.scaled_dot_product_attention(query.transpose(1, 2), k_and_v).transpose(1, 2)
        gated = operators.affine(attended.flatten(-2), gates)
        return operators.add(y.flatten(-2), gated).view(y.shape)

    def for_heads(self, heads: range) -> "Prefix":
        """The adapter for an attention that keeps only these query heads."""
        part = Prefix(self.adapter_wte.detach(), len(heads)).train(self.training)
        part.gating_factor = nn.Parameter(self.gating_factor.detach()[:, :, heads.start : heads.stop].clone())
        return part


@recordable
class Rescale(Float32Module):
    """A learned bias and then a scale on each output of a `Linear`."""

    def __init__(self, outputs: int, device: torch.device) -> None:
        super().__init__()
        self.adapter_scale = nn.Parameter(torch.ones(outputs, device=device))
        self.adapter_bias = nn.Parameter(torch.zeros(outputs, device=device))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return ops.current().affine(y, self.adapter_scale, self.adapter_bias)

    def for_outputs(self, rows: Sequence[int]) -> "Rescale":
        """The adapter for a layer that keeps only these outputs, in order."""
        return self._with(self.adapter_scale[rows], self.adapter_bias[rows])

    def for_inputs(self, columns: range, first: bool) -> "Rescale":
        """The adapter for a layer whose output is one part of a sum over ranks. Only the first adds the bias."""
        return self if first else self._with(self.adapter_scale, torch.zeros_like(self.adapter_bias))

    def _with(self, scale: Tensor, bias: Tensor) -> "Rescale":
        part = Rescale(len(scale), scale.device).train(self.training)
        part.adapter_scale = nn.Parameter(scale.detach())
        part.adapter_bias = nn.Parameter(bias.detach())
        return part


class PrefixAdapter(Adapter):
    """Attaches a `Prefix` to each softmax attention from `start_layer` on, and is then the handle on them.

    The method "adapter_v2" also attaches a `Rescale` to every `Linear`, and trains the norms outside the mixers.
    """

    def __init__(self, model: GPT, method: str, prompt_length: int, start_layer: int, seed: int = 0) -> None:
        check_integer("adapter_prompt_length", prompt_length, maximum=MAX_PROMPT_LENGTH)
        check_integer("adapter_start_layer", start_layer, minimum=0)
        mixers = [mixer for mixer in model.mixers()[start_layer:] if isinstance(mixer, CausalSelfAttention)]
        if not mixers and method == "adapter":
            has_earlier = any(isinstance(mixer, CausalSelfAttention) for mixer in model.mixers())
            remedy = "Lower adapter_start_layer, or use" if has_earlier else "Use"
            raise LitCacheError(
                f"The method 'adapter' needs softmax attention in block {start_layer} or later, and this model has "
                f"none (latent attention does not count). {remedy} adapter_v2 or lora."
            )
        self.method = method
        self._model = model
        self._settings = {"adapter_prompt_length": prompt_length, "adapter_start_layer": start_layer}
        generator = torch.Generator().manual_seed(seed)
        for mixer in mixers:
            prompt = torch.randn(prompt_length, model.config.n_embd, generator=generator)
            mixer.adapter = Prefix(prompt.to(model.weights_device), mixer.layer.query_heads).train(mixer.training)
        self._norms: list[nn.Module] = []
        if method == "adapter_v2":
            self._attach_version_2()

    def _attach_version_2(self) -> None:
        for name, module in list(self._model.named_modules()):
            if isinstance(module, Linear):
                module.adapter = Rescale(module.out_features, self._model.weights_device).train(module.training)
            elif isinstance(module, Norm) and ".attn." not in name:
                self._norms.append(module.float())

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The trained parameters, by their names in the model."""
        norm_weights = {id(weight) for norm in self._norms for weight in norm.parameters()}
        trained = {}
        for name, weight in self._model.named_parameters():
            if ".adapter." in name or id(weight) in norm_weights:
                trained[name] = weight
        return trained

    def parameters(self) -> list[nn.Parameter]:
        return list(self.named_parameters().values())

    def files(self, base: BaseReference) -> dict[str, bytes]:
        config = {"format": FORMAT, "version": VERSION, "method": self.method, **base.settings()}
        tensors = {name: weight.detach().cpu() for name, weight in self.named_parameters().items()}
        return {
            ADAPTER_WEIGHTS_FILE: save(tensors, base.metadata()),
            ADAPTER_CONFIG_FILE: (json.dumps(config | self._settings, indent=2) + "\n").encode(),
        }


@torch.no_grad()
def read_prefix_adapter(
    model: GPT, config: Mapping[str, Any], tensors: Mapping[str, Tensor], folder: Path
) -> PrefixAdapter:
    """Attaches a stored adapter, whose tensors must be exactly those that its settings give this model."""
    check_format_version(folder / ADAPTER_CONFIG_FILE, "version", config.get("version"), VERSION)
    check_choice(f"In {folder / ADAPTER_CONFIG_FILE}, method", config.get("method"), ("adapter", "adapter_v2"))
    prompt_length: Any = config.get("adapter_prompt_length")
    start_layer: Any = config.get("adapter_start_layer")
    adapter = PrefixAdapter(model, config["method"], prompt_length, start_layer)
    weights = adapter.named_parameters()
    for name in sorted(weights.keys() | tensors.keys()):
        if name not in weights or name not in tensors or weights[name].shape != tensors[name].shape:
            raise LitCacheError(
                f"{folder} and this model disagree on {name}. Check that the adapter is for this model."
            )
        weights[name].copy_(tensors[name])
    return adapter
