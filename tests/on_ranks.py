"""What test_parallel.py runs in several processes: `python on_ranks.py DEVICES FOLDER`. Each rank is its own oracle."""

import atexit
import sys
import warnings
from pathlib import Path

import biased_keys
import pytest
import tiny
import torch
from tiny import assert_close

from litcache import LLM, CacheError, LitCacheError

DEVICES, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
IDS = tiny.tokens(21)
STRATEGIES = ("sequential", "tensor_parallel")


def pair(name, strategy, **options):
    one, many = (LLM.load(FOLDER / name, distribute=None, **{"precision": "32-true"} | options) for _ in range(2))
    many.distribute("cpu", DEVICES, generate_strategy=strategy)
    return one, many


def exercise(llm):
    """Ragged steps from a single token, a rewind that empties shards, a fork, and the blocks' outputs."""
    model, memory = llm.model, llm.memory
    results = [model.step({0: IDS[:1], 1: IDS[:9]})[0]]
    for state in model.executor.pool.sequences[0].storage.states:
        if "values" in state and state["values"].is_floating_point() and not state.layer.window:
            state["values"][:, 1:] = torch.nan
    model.step({0: IDS[1:7]}, tentative=True)
    memory.truncate(0, 1)
    memory.fork(1, 2)
    output = model.step({0: IDS[1:], 2: IDS[3:5]}, hidden_layers=[0, 2])
    return torch.cat([x.flatten() for x in (*results, *output.values(), output.hidden[0])])


def check_logits(strategy):
    for name in (
        "dense",
        "hybrid",
        "gdn2",
        "experts",
        "routed",
        "capped",
        "olmo",
        "neox",
        "lora",
        "dora",
        "adapter_v2",
    ):
        one, many = pair(name, strategy, backend="torch" if name == "gdn2" else "auto")
        assert_close(exercise(many), exercise(one))
    assert_close(tiny.uncached(many.model, IDS), tiny.uncached(one.model, IDS))


def check_families():
    for folder in sorted(FOLDER.glob("families/*")):
        if refusal := (folder / "refusal").read_text():
            with pytest.raises(LitCacheError, match=refusal):
                pair(folder, "tensor_parallel")
        else:
            one, many = pair(folder, "tensor_parallel")
            assert_close(exercise(many), exercise(one))
        if folder.name in ("gemma4_text", "gpt_oss"):  # for their shared caches and their sinks
            one, many = pair(folder, "sequential")
            assert_close(exercise(many), exercise(one))


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        return self.inner(*arguments) + 0.1


def add_users_code(model, when):
    """Modules and hooks that must see whole results, and be counted once."""
    blocks = model.transformer.h
    if when == "before":
        blocks[0].mlp, blocks[1].attn = Wrapper(blocks[0].mlp), Wrapper(blocks[1].attn)
        blocks[2].mlp.proj.register_forward_hook(lambda module, inputs, output: output.tanh())
        blocks[2].attn.register_forward_hook(lambda module, inputs, output: output.tanh())
    else:
        blocks[3].mlp, blocks[4].mlp = Wrapper(blocks[3].mlp), torch.nn.Tanh()


def check_users_code():
    one, many = (LLM.load(FOLDER / "dense", distribute=None, precision="32-true") for _ in range(2))
    for llm in (one, many):
        add_users_code(llm.model, "before")
    with pytest.warns(UserWarning, match="keeps all of 3 module"):
        many.distribute("cpu", DEVICES, generate_strategy="tensor_parallel")
    for llm in (one, many):
        add_users_code(llm.model, "after")
    assert_close(exercise(many), exercise(one))


def check_caches_and_saving(strategy):
    cases = [{}, {"kv_dtype": "int8"}, {"kv_cache": "window", "kv_budget": 8}, {"quantize": "int8"}]
    cases += [{"kv_cache": "h2o", "kv_budget": 8}] * (DEVICES == 2 or strategy == "sequential")
    for number, options in enumerate(cases):
        one, many = pair("hybrid", strategy, **options)
        tolerance, rank = 0.05 if options.keys() & {"kv_dtype", "quantize"} else 1e-4, many.model.ranks.index
        for writer, reader, path in ((many, one, f"all-{number}"), (one, many, f"{rank}-{number}")):
            writer.memory.reset()
            writer.model.step({0: IDS[:5]})
            writer.memory.checkpoint(0)
            writer.model.step({0: IDS[5:]})
            writer.memory.save(0, FOLDER / path)
            reader.memory.load(1, FOLDER / path)
            for length in (len(IDS), 5):
                writer.memory.truncate(0, length)
                reader.memory.truncate(1, length)
                assert_close(reader.model.step({1: [3, 4]})[1], writer.model.step({0: [3, 4]})[0], tolerance)


def check_key_basis(strategy):
    """With four ranks, two share each KV head. A file whose basis was not the reader's would warn."""
    one, many = (biased_keys.load(kv_dtype="int8", layers=4) for _ in range(2))
    many.distribute("cpu", DEVICES, generate_strategy=strategy)
    ids = biased_keys.IDS[:21]
    expected = tiny.uncached(one.model, [*ids, 3])
    for writer, reader, path in ((many, one, "all-basis"), (one, many, f"{many.model.ranks.index}-basis")):
        writer.memory.reset()
        assert_close(writer.model.step({0: ids})[0], expected[:-1], 0.03)
        writer.memory.save(0, FOLDER / path)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            reader.memory.load(1, FOLDER / path)
        assert_close(reader.model.step({1: [3]})[1], expected[-1:], 0.03)


def check_decoding(strategy):
    for draft in ({"draft": "ngram"}, {"draft": FOLDER / "hybrid", "draft_tokens": 3}):
        one, many = pair("hybrid", strategy, **draft)
        prompts, options = [IDS, [*IDS[:17], 4], [5]], {"max_new_tokens": 6, "temperature": 1, "seed": 2}
        actual, expected = (
            [(x.token_ids, x.cached_tokens) for x in y.complete(prompts, **options)] for y in (many, one)
        )
        assert actual == expected and actual[1][1] == 17
    ranks = many.model.ranks
    torch.manual_seed(ranks.index)
    assert len(set(ranks.collect(tuple(many.complete(IDS, max_new_tokens=5, temperature=1).token_ids)))) == 1


def check_scores(strategy):
    one, many = pair("hybrid", strategy)
    choices = [one.complete(IDS, max_new_tokens=2).token_ids, [4, 5], [4, 6], tiny.tokens(30)]
    for actual, expected in zip(many.score(IDS, choices), one.score(IDS, choices), strict=True):
        assert actual.token_logprobs == pytest.approx(expected.token_logprobs, abs=2e-4)
        assert actual.is_greedy == (actual.token_ids == choices[0])


def check_named_adapters(strategy):
    one, many = pair("biased", strategy, adapters={name: FOLDER / f"named-{name}" for name in ("lora", "dora")})
    options = {"adapter": ["lora", None, "dora"], "max_new_tokens": 3, "ignore_eos": True, "logprobs": 0}
    actual, expected = (
        torch.tensor([[token.logprob for token in reply.logprobs] for reply in llm.complete([IDS] * 3, **options)])
        for llm in (many, one)
    )
    assert_close(actual, expected)
    assert many.session.executor().identity("dora") == one.session.executor().identity("dora")


def check_shares(strategy):
    one, many = pair("dense", strategy)
    for llm in (one, many):
        llm.model.set_kv_caches()
        llm.model.step({0: tiny.tokens(128)})
    weights = [sum(x.numel() for x in llm.model.transformer.h.parameters() if x.ndim == 2) for llm in (one, many)]
    if strategy == "tensor_parallel":
        assert many.memory.nbytes * DEVICES == one.memory.nbytes and weights[1] * DEVICES < 1.2 * weights[0]
    else:
        ranks = many.model.ranks
        assert sum(ranks.collect(many.memory.nbytes)) == one.memory.nbytes
        assert sum(ranks.collect(weights[1])) == weights[0] and weights[1]
    if (strategy, DEVICES) == ("tensor_parallel", 4):
        with pytest.raises(CacheError, match="H2OKVCache cannot go with tensor_parallel"):
            many.model.set_kv_caches(kv_cache="h2o", kv_budget=8)


def has_gloo_threads():
    return any("pt_gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


@atexit.register  # before the launch, so that it runs after the teardown
def report_on_gloo_threads():
    """One that outlived the teardown could abort the exit."""
    print("a thread of gloo is left" if has_gloo_threads() else "no thread of gloo is left", flush=True)


for strategy in STRATEGIES:
    for check in (check_logits, check_caches_and_saving, check_key_basis, check_decoding, check_shares):
        check(strategy)
    check_named_adapters(strategy)
    check_scores(strategy)
check_families()
check_users_code()

# A program's model is usually still there at exit. This one's ranks share a KV head, and so have a group of their own.
_, llm = pair("capped", "tensor_parallel")
llm.complete(IDS, max_new_tokens=2)
assert has_gloo_threads() or sys.platform != "linux"
print("passed", flush=True)
