"""After an edit of a few weights, which no sample may notice, `Memory.reset` makes steps follow the new ones."""

import gpu_cases
import pretend_gpu
import pytest
import tiny

IDS = tiny.tokens(4)

# Weights of which steps keep a copy in another form.
DERIVED = {
    "a convolution": ("hybrid", {}, "attn.conv_weight"),
    "a folded projection": ("dense", {"layer_types": ["latent_attention"], **gpu_cases.LATENT}, "attn.kv_up.weight"),
    "a joined bias": ("dense", {"attn_bias": True, "attn_output_gate": True}, "attn.gate.bias"),
}


def check_a_step_follows_the_edit(name, backend="auto"):
    kind, shape, weight = DERIVED[name]
    model = tiny.model(kind, backend, n_layer=1, **shape)
    memory = model.set_kv_caches()
    before = model.step({0: IDS})[0]
    model.transformer.h[0].get_parameter(weight).data.view(-1)[3] += 5
    memory.reset()
    after = model.step({0: IDS})[0]
    assert (after - before).abs().max() > 1e-3
    tiny.assert_close(after, tiny.uncached(model, IDS))


@pytest.mark.parametrize("name", DERIVED)
def test_on_a_cpu(name, backend):
    check_a_step_follows_the_edit(name, backend)


@pytest.mark.parametrize("name", DERIVED)
def test_in_graphs(name):
    with pretend_gpu.installed():
        check_a_step_follows_the_edit(name)
