"""The one delta-rule operator, and the layers around it, against fla-core's recurrences."""

import dataclasses

import oracles
import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import assert_close

from litcache.model.step import Step
from litcache.ops.delta_rule import delta_rule

GDN = oracles.fla_recurrence("gated_delta_rule", "naive_recurrent_gated_delta_rule")
KDA = oracles.fla_recurrence("kda", "naive_recurrent_kda")
GDN2 = oracles.fla_recurrence("gdn2", "naive_recurrent_gdn2")


def recurrence(variant, q, k, v, decay, erase, write, state=None):
    q, k, decay, erase = (x.repeat_interleave(v.size(2) // x.size(2), dim=2) for x in (q, k, decay, erase))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    options = {"initial_state": state, "output_final_state": True}
    if variant == "gdn":
        return GDN(q, k, v, erase[..., 0], decay[..., 0], **options)
    return (
        KDA(q, k, v, decay, erase[..., 0], **options)
        if variant == "kda"
        else GDN2(q, k, v, decay, erase, write, **options)
    )


@pytest.mark.parametrize("variant", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize("strength", [0.01, 1, 60])
@pytest.mark.parametrize("tokens", [1, 131])
def test_values_and_gradients(variant, strength, tokens):
    q, k, v = torch.randn(2, tokens, 2, 8), torch.randn(2, tokens, 2, 8), torch.randn(2, tokens, 4, 6)
    decay = -strength * torch.rand(2, tokens, 4, 1 if variant == "gdn" else 8) ** 4
    erase = torch.rand(2, tokens, 4, 8 if variant == "gdn2" else 1)
    write = torch.rand_like(v) if variant == "gdn2" else erase
    leaves = [x.requires_grad_() for x in (q, k, v, decay, erase, write, torch.randn(2, 4, 8, 6))]
    ours, theirs = delta_rule(*leaves), recurrence(variant, *leaves)
    directions = [torch.randn_like(x) for x in theirs]
    gradients = [torch.autograd.grad(results, leaves, directions) for results in (ours, theirs)]
    for actual, expected in zip((*ours, *gradients[0]), (*theirs, *gradients[1]), strict=True):
        assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize(
    ("variant", "gate", "activation", "negative"),
    [
        ("kda", None, torch.sigmoid, False),
        ("kda", None, torch.sigmoid, True),
        ("gdn2", None, F.silu, False),
        ("gdn2", "sigmoid", torch.sigmoid, True),
    ],
)
@torch.no_grad()
def test_layer(variant, gate, activation, negative):
    model = tiny.model("recurrent", layer_types=[variant], delta_output_gate=gate, delta_negative_eigenvalues=negative)
    layer, x = model.transformer.h[0].attn, torch.randn(2, 37, 40)
    mixed = F.conv1d(F.pad(layer.qkv(x).mT, (3, 0)), layer.conv_weight[:, None], groups=64)
    q, k, v = F.silu(mixed).mT.split([20, 20, 24], dim=-1)
    heads = 4 if variant == "kda" else 2
    decay = -layer.A_log.exp()[:, None] * F.softplus(layer.decay(x) + layer.dt_bias).view(2, 37, heads, 10)
    erase = layer.erase(x).sigmoid().view(2, 37, heads, -1) * (1 + negative)
    write = layer.write(x).sigmoid().view(2, 37, 4, 6) if variant == "gdn2" else None
    y, _ = recurrence(variant, q.view(2, 37, 2, 10), k.view(2, 37, 2, 10), v.view(2, 37, 4, 6), decay, erase, write)
    y = F.rms_norm(y, (6,), layer.norm.weight, 1e-5).flatten(2) * activation(layer.gate(x))
    step = dataclasses.replace(Step.whole(torch.zeros(2, 37, dtype=torch.int64)), mha=model.mha)
    assert_close(layer(x, step), layer.proj(y))


def test_gradients_reach_every_weight_even_with_caches_set(kind):
    with torch.inference_mode():
        model = tiny.model(kind)
        model.set_kv_caches()
        model.step({0: [1, 2, 3]})
    model(torch.tensor([tiny.tokens(20)])).square().mean().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())
    assert model.step({0: [4]})[0].isfinite().all()
