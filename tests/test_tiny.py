"""The tiny models can show a mistake. On logits that are all zero, any comparison would pass."""

import pytest
import tiny
import torch.nn.functional as F


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_quantised_model_is_its_float_model_rounded(kind, quantize):
    ids = tiny.tokens(20)
    exact = tiny.uncached(tiny.llm(kind).model, ids)
    rounded = tiny.uncached(tiny.llm(kind, quantize=quantize).model, ids)
    assert exact.std(-1).min() > 0.1 and rounded.std(-1).min() > 0.1
    assert not rounded.equal(exact)
    assert F.cosine_similarity(rounded.flatten(), exact.flatten(), dim=0) > 0.7
