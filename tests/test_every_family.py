"""Every family with every feature: it works, or is refused at set-up. on_ranks.py adds tensor parallelism."""

import json
from pathlib import Path
from typing import NamedTuple

import oracles
import pytest
import tiny
import torch
from test_adapters import adapt
from test_peft import peft_logits, stepped, train_in_peft
from tiny import assert_close

from litcache import LLM, LitCacheError

IDS = tiny.tokens(48)
OTHER = tiny.tokens(16, seed=1)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


class Subject(NamedTuple):
    name: str
    folder: Path
    expected: torch.Tensor  # the oracle's logits of IDS

    def load(self, **options):
        return LLM.load(self.folder, distribute=None, precision="32-true", **options)


@pytest.fixture(scope="module", params=oracles.one_of_each_family())
def subject(request, tmp_path_factory):
    folder, oracle = tmp_path_factory.mktemp("family"), oracles.make(request.param)
    oracle.save_pretrained(folder)
    return Subject(request.param, folder, oracles.logits(oracle, IDS))


def memory_operations(subject, tmp_path):
    """Batching, taking tokens back, rewinding to a checkpoint, forking and saving."""
    model = subject.load().model
    memory = model.set_kv_caches(batch_size=3)

    def carry_on(seq, count):
        start = memory.length(seq)
        output = model.step({2: OTHER[:2], seq: IDS[start : start + count]})
        assert_close(output[seq], subject.expected[start : start + count])

    carry_on(0, 20)
    model.step({0: IDS[20:23] + OTHER[:6]}, tentative=True)
    memory.truncate(0, 23)
    carry_on(0, 3)
    memory.checkpoint(0)
    model.step({0: OTHER})
    memory.truncate(0, 26)
    carry_on(0, 3)
    memory.fork(0, 1)
    memory.save(0, tmp_path / "cache")
    model.step({0: OTHER})
    carry_on(1, 3)
    memory.load(0, tmp_path / "cache")
    carry_on(0, 3)


def reuse(subject, tmp_path):
    llm = subject.load()
    llm.complete(IDS[:40], max_new_tokens=1)
    reply = llm.complete(IDS, max_new_tokens=1, logprobs=tiny.VOCAB)
    assert reply.cached_tokens == 40
    expected = dict(enumerate(subject.expected[-1].log_softmax(-1).tolist()))
    assert dict(reply.logprobs[0].alternatives) == pytest.approx(expected, abs=1e-3)


def speculation(subject, tmp_path):
    """The model drafts for itself, so its drafts must be accepted."""
    llm = subject.load(draft=subject.folder, draft_tokens=3)
    reply = llm.complete(IDS[:20], max_new_tokens=8, temperature=0, ignore_eos=True)
    assert reply.token_ids == tiny.uncached(llm.model, IDS[:20] + reply.token_ids[:-1])[19:].argmax(-1).tolist()
    assert reply.steps < 7


def quantised_cache(subject, tmp_path):
    """By the median, since rounding may send a token to another expert."""
    for backend in tiny.BACKENDS:
        model = subject.load(backend=backend).model
        model.set_kv_caches(kv_dtype="int8")
        logits = torch.cat([model.step({0: part})[0] for part in (IDS[:40], IDS[40:41], IDS[41:])])
        assert (logits - subject.expected).abs().median() < 0.05 * subject.expected.abs().median()


def compression(subject, tmp_path):
    """Keeping everything changes nothing. Keeping half does, and alike on both backends."""

    def after(model, keep):
        memory = model.set_kv_caches()
        model.step({0: IDS[:44]})
        memory.compress(0, "kvzip", keep=keep)
        return model.step({0: IDS[44:]})[0]

    native, reference = (subject.load(backend=backend).model for backend in tiny.BACKENDS)
    assert_close(after(native, 1.0), subject.expected[44:])
    halved = after(native, 0.5)
    assert not torch.allclose(halved, subject.expected[44:], atol=1e-3)
    assert_close(halved, after(reference, 0.5), 1e-3)


def lora(subject, tmp_path):
    """Ours of every role goes to peft, and one that peft makes for the same modules comes back."""
    llm = adapt(subject.load())
    llm.save(tmp_path / "ours")
    adapted = tiny.uncached(llm.model, IDS)
    assert not torch.allclose(adapted, subject.expected, atol=1e-2)
    assert_close(peft_logits(subject.folder, tmp_path / "ours", IDS), adapted)

    targets = json.loads((tmp_path / "ours/adapter_config.json").read_text())["target_modules"]
    theirs = train_in_peft(subject.folder, tmp_path / "theirs", target_modules=targets)
    assert_close(stepped(subject.load(adapter=theirs), IDS), peft_logits(subject.folder, theirs, IDS))


FEATURES = [memory_operations, reuse, speculation, quantised_cache, compression, lora]


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_it_works_or_is_refused(subject, feature, tmp_path):
    refusal = oracles.REFUSED.get(subject.name, {}).get(feature.__name__)
    if refusal is None:
        feature(subject, tmp_path)
    else:
        with pytest.raises(LitCacheError, match=refusal):
            feature(subject, tmp_path)
