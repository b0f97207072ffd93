"""The screened head gives the token that the whole head gives, and is used only where nothing else is needed."""

import pytest
import tiny
import torch
from test_kernels import native  # noqa: F401
from test_lossless import kernels, narrow, pack  # noqa: F401

from litcache import LLM
from litcache.ops import packed, rounding
from litcache.ops.native import NativeOperators
from litcache.ops.screening import Screen

# ruff: noqa: F811

IDS = tiny.tokens(12)


@pytest.fixture
def screened(kernels, monkeypatch):
    """Screens a product, checks it against the whole one, and returns the share of outputs that it computed."""
    for module in (packed, rounding):
        monkeypatch.setattr(module, "cpu_kernels", lambda: kernels.target)

    def check(x, head):
        some, every = kernels.screened_linear(x, head, key=id(head)), kernels.linear(x, head)
        is_computed = some != -torch.inf
        assert torch.equal(some[is_computed], every[is_computed])
        assert is_computed[every == every.amax(1, keepdim=True)].all()
        return float(is_computed.float().mean())

    return check


def test_few_rows_are_read_and_the_best_is_among_them(screened):
    weight = (torch.randn(4001, 48) + torch.randn(48) * 3).bfloat16()
    weight[3000:3100] = weight[:100]  # ties
    head = pack(weight)
    for rows in (1, 2, 5, *[16] * 20):
        assert screened(torch.randn(rows, 48), head) < 0.3
    assert screened((weight[-1:].float() - weight.float().mean(0)), head) < 0.1
    assert screened(torch.zeros(1, 48), head) == screened(torch.randn(17, 48), head) == 1


def test_an_input_along_a_rows_rounding_error(screened):
    """The best row's estimate is then too low by nearly the whole bound, and another is only just behind it."""
    best = torch.randn(256).bfloat16().float()
    weight = torch.zeros(32, 256)
    weight[:2] = torch.stack([best, -best])  # so that the mean is zero
    error = best - Screen.of(pack(weight)).copy.widen(0, 1)[0]
    x = error + best * (1 - best @ error) / (best @ best)  # gives it an output of 1
    second = (0.98 * x.sign() / x.abs().sum()).bfloat16()
    weight[16:18] = torch.stack([second, -second])
    assert screened(x[None], pack(weight)) == 1


def test_an_input_whose_rounding_hides_the_best(screened):
    """Beside its large first column, the others round to zero, and the copy of these weights is nearly exact."""
    half = torch.randint(1, 16, (16, 32)) * (torch.randint(2, (16, 32)) * 2.0 - 1)
    half[:, 0] = 2**-10
    half[:, 1] = 16
    x = torch.zeros(16, 32)
    x[:, 0] = 1000
    x[:, 2:] = torch.randn(16, 30)
    assert screened(x, pack(torch.cat([half, -half]))) > 0


def test_nan_is_not_hidden(kernels):
    x = torch.randn(2, 48)
    x[1, 5] = torch.nan
    out = kernels.screened_linear(x, pack(torch.randn(500, 48).bfloat16()), key="head")
    assert out.isnan().any(1).tolist() == [False, True]


@pytest.fixture
def screenings(monkeypatch):
    """A list that grows whenever a step with a screened head is recorded."""
    calls = []
    original = NativeOperators.screened_linear

    def counted(*arguments, **options):
        calls.append(None)
        return original(*arguments, **options)

    monkeypatch.setattr(NativeOperators, "screened_linear", counted)
    return calls


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_greedy_replies_are_screened_and_the_same(narrow, screenings, draft):
    prompts = [IDS * 2, IDS[3:]]
    expected = LLM.load(narrow).generate(prompts, max_new_tokens=20)
    assert not screenings
    llm = LLM.load(narrow, quantize="lossless", draft=draft)
    assert llm.generate(prompts, max_new_tokens=20) == expected and screenings
    llm.memory.free(0)
    assert llm.model.step({0: IDS[:1]})[0].isfinite().all()


def test_whatever_needs_other_logits_has_them_all(narrow, screenings):
    llm = LLM.load(narrow, quantize="lossless")
    for options in (
        {"temperature": 1.0},
        {"top_k": 2},
        {"logprobs": 0},
        {"repetition_penalty": 1.5},
        {"logits_processor": lambda tokens, logits: -logits},
        {"json_schema": {"type": "integer"}},
    ):
        llm.complete(IDS, max_new_tokens=2, **options)
    llm.score("a", "bc", raw=True)
    llm.model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    llm.complete(IDS, max_new_tokens=2)
    assert not screenings
