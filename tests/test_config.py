"""What a `Config` takes and refuses, and what the model that it makes takes as input."""

import numpy as np
import pytest
import tiny
import torch

from litcache import LLM, LitCacheError
from litcache.model.fingerprint import fingerprint

EXPERTS = {"n_expert": 4, "n_expert_per_token": 2, "moe_intermediate_size": 8}


def test_numpys_numbers_make_the_same_model(tmp_path):
    def settings(integer, real):
        scaling = {"rope_type": "linear", "factor": real(2)}
        return {"n_layer": integer(2), "norm_eps": real(0.25), "nope_layers": [integer(1)], "rope_scaling": scaling}

    llm = LLM.load(tiny.config("dense", **settings(np.int64, np.float32)), "random", precision="32-true")
    tiny.randomize(llm.model)
    llm.save(tmp_path)
    expected = fingerprint(tiny.model("dense", **settings(int, float)))
    assert fingerprint(llm.model) == fingerprint(LLM.load(tmp_path, precision="32-true").model) == expected


@pytest.mark.parametrize("index", ["0", -1, 0.5])
def test_a_dense_layer_that_names_no_block_is_refused(index):
    with pytest.raises(LitCacheError, match="Each of dense_mlp_layers"):
        tiny.config("dense", **EXPERTS, dense_mlp_layers=[index])


def test_with_a_parallel_residual_experts_beside_the_mlp_read_the_blocks_input():
    model = tiny.model("dense", **EXPERTS, moe_beside_mlp=True, parallel_residual=True)
    block = model.transformer.h[0]
    inputs = []
    for module in (block, block.experts):
        module.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    tiny.uncached(model, [1, 2, 3])
    assert torch.equal(*inputs)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.uint16])
def test_ids_of_a_type_that_cannot_index_are_refused(dtype):
    with pytest.raises(LitCacheError, match=r"Call \.long\(\)"):
        tiny.model("dense")(torch.ones(1, 3, dtype=dtype))


def test_litgpts_arguments_of_forward_say_what_to_use():
    model = tiny.model("dense")
    ids = torch.tensor([[1, 2, 3]])
    with pytest.raises(LitCacheError, match=r"set_kv_caches\(.*step\("):
        model(ids, torch.arange(3), input_pos_maxp1=3)
    with pytest.raises(LitCacheError, match="lm_head_chunk_size is LitGPT's"):
        model(ids, lm_head_chunk_size=128)
    assert torch.equal(model(ids, input_pos=None, lm_head_chunk_size=0), model(ids))
