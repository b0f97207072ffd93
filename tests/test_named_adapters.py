"""Named LoRAs that share steps: each gives peft's logits, and nothing computed under one serves another."""

import io
import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_adapters import FIXTURES, adapt, load
from test_peft import ENDS, ONE_STEP, ROWS, bases, peft_logits, train_in_peft  # noqa: F401  (a fixture)
from test_server import serving
from tiny import assert_close

from litcache import CacheError, LitCacheError
from litcache.caches.remembered import RememberedCache, remembering
from litcache.cli import main
from litcache.runtime.plan import Append, Plan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = tiny.tokens(23)
GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
SETTINGS = {
    "wide": {"r": 9, "lora_alpha": 4, "target_modules": "all-linear"},
    "narrow": {"r": 1, "use_rslora": True, "target_modules": ["v_proj"], "rank_pattern": {"v_proj": 3}},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "o_proj", "up_proj", "embed_tokens"]},
    "ends": {"target_modules": ENDS},
    None: {"target_modules": ["k_proj", "gate_proj"]},
}


@pytest.fixture(scope="module")
def trained(bases, tmp_path_factory):  # noqa: F811
    """Gives a family's base, the folder of a default adapter, and those of the named ones."""
    root = tmp_path_factory.mktemp("adapters")

    def folders(family="llama"):
        places = {name: root / f"{family}-{name}" for name in SETTINGS}
        for name, place in places.items():
            if not place.exists():
                torch.manual_seed(0)
                train_in_peft(bases(family), place, **SETTINGS[name])
        return bases(family), places.pop(None), places

    return folders


def mixed_logits(llm, rows, cuts):
    """Feeds all the (adapter, ids) together, in steps that end at the cuts, and gives each one's logits."""
    executor = llm.session.executor()
    parts = [[] for _ in rows]
    with executor.access():
        for start, stop in zip([0, *cuts], cuts, strict=False):
            order = random.Random(start).sample(range(len(rows)), len(rows))  # so a replay sees another mix
            appends = {n: Append(rows[n][1][start:stop], stop - start, adapter=rows[n][0]) for n in order}
            for n, output in executor.run(Plan(appends=appends)).items():
                parts[n].append(output.logits)
    return [torch.cat(part) for part in parts]


def replies(llm, prompts, adapter, **options):
    return [reply.token_ids for reply in llm.complete(prompts, adapter=adapter, **GREEDY | options)]


def solo(base, folder, prompt, **options):
    return load(base, adapter=folder, **options).complete(prompt, **GREEDY).token_ids


@pytest.mark.parametrize("backend", tiny.BACKENDS)
@pytest.mark.parametrize("family", ["llama", "qwen3_5-biased"])
def test_each_row_of_a_mixed_step_has_pefts_logits(family, backend, trained):
    base, default, named = trained(family)
    llm = load(base, adapter=default, adapters=named, backend=backend, batch_size=10)
    rows = [(name, tiny.tokens(23, seed)) for seed, name in enumerate([None, *named, *["wide"] * 5])]
    actual = mixed_logits(llm, rows, [19, 20, 21, 22, 23])
    for row in (0, 1, 2, 3, 4, 9):
        name, ids = rows[row]
        assert_close(actual[row], peft_logits(base, named.get(name, default), ids))
    assert len(llm.session.executor().runner.recordings) == (backend == "auto")


def test_a_block_that_runs_as_python_has_each_rows_adapter(trained):
    base, _, named = trained()
    llm = load(base, adapters=named)
    for module in (llm.model.transformer.h[1], llm.model.lm_head):
        module.register_forward_hook(lambda *_: None)
    prompts = [tiny.tokens(5 + seed, seed) for seed in range(4)]
    assert replies(llm, prompts, list(named)) == list(map(solo, [base] * 4, named.values(), prompts))


@pytest.mark.parametrize(
    "options",
    [{"quantize": "int8"}, {"draft": "ngram", "draft_tokens": 3}, {"kv_cache": "window", "kv_budget": 32}],
    ids=["quantised", "speculation", "bounded"],
)
def test_each_reply_of_a_batch_equals_its_solo_run(options, trained):
    base, default, named = trained("qwen3_5-biased")
    names = [None, *named]
    llm = load(base, adapter=default, adapters=named, **options)
    expected = [solo(base, named.get(name, default), IDS * 2, **options) for name in names]
    assert len(set(map(tuple, expected))) == len(names)
    assert replies(llm, [IDS * 2] * len(names), names) == expected


def test_a_prefix_is_reused_only_under_the_adapter_that_made_it(trained):
    base, _, named = trained()
    llm = load(base, adapters=named)
    llm.prefill(IDS, adapter="wide")
    order = ["dora", None, "wide", "dora", None]
    cached = [llm.complete([*IDS, 7 + n], adapter=name, **GREEDY).cached_tokens for n, name in enumerate(order)]
    assert cached == [0, 0, 23, 23, 23]


@pytest.mark.parametrize("method", ["kvzip", "snapkv"])
def test_compression_observes_under_the_prefixs_adapter(method, trained, tmp_path):
    base, _, named = trained()
    folder = shutil.copytree(named["wide"], tmp_path / "own")
    tiny.write_tokenizer(folder, template=tiny.CHATML.replace("assistant", "the oracle says"))
    results = []
    for llm, name in ((load(base, adapters={"own": folder}), "own"), (load(base, adapter=folder), None)):
        llm.prefill(tiny.tokens(60), adapter=name, compress=method, keep=0.4)
        reply = llm.complete([*tiny.tokens(60), 5], adapter=name, logprobs=0, **GREEDY)
        assert reply.cached_tokens == 60
        results.append(torch.tensor([token.logprob for token in reply.logprobs]))
    assert_close(*results)


def test_a_saved_cache_is_tied_to_the_adapters_weights(trained, tmp_path):
    base, default, named = trained()
    llm = load(base, adapters=named)
    for name in ("wide", None):
        llm.complete(IDS, adapter=name, **GREEDY)
        llm.save_cache(tmp_path / str(name))
    load(base).load_cache(tmp_path / "None")

    renamed = load(base, adapter=default, adapters={"wide": named["dora"], "other": named["wide"]})
    renamed.load_cache(tmp_path / "wide")
    cached = [renamed.complete(IDS, adapter=name, **GREEDY).cached_tokens for name in (None, "wide", "other")]
    assert cached == [0, 0, 22]
    with pytest.raises(CacheError, match="named adapter that is not loaded"):
        load(base, adapters={"wide": named["dora"]}).load_cache(tmp_path / "wide")
    llm.memory.load(0, tmp_path / "wide")
    with pytest.raises(CacheError, match="made with adapter='wide'"):
        llm.model.step({0: [5]})


def test_the_stored_cache_of_a_named_adapter_still_opens():
    llm = load(FIXTURES / "model-v1", adapters={"any name": FIXTURES / "lora-v1"})
    llm.load_cache(FIXTURES / "cache-named-adapter.safetensors")
    reply = llm.complete([3, 4, 5, 6, 7], adapter="any name", **GREEDY)
    assert reply.cached_tokens == 4
    assert reply.token_ids == solo(FIXTURES / "model-v1", FIXTURES / "lora-v1", [3, 4, 5, 6, 7])


def test_an_adapters_own_template_and_defaults_are_its_alone(trained, tmp_path):
    base, _, named = trained()
    folder = shutil.copytree(named["wide"], tmp_path / "own")
    tiny.write_tokenizer(folder, template="Q: {{ messages[0].content }}")
    own = load(folder).complete("Hi", **GREEDY)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": own.token_ids[0]}))
    plain = load(base).complete("Hi", max_new_tokens=6)

    llm = load(base, adapters={"own": folder})
    first, second = llm.complete(["Hi", "Hi"], adapter=["own", None], max_new_tokens=6)
    assert (first.prompt_tokens, first.token_ids, first.finish_reason) == (5, own.token_ids[:1], "stop")
    assert (second.prompt_tokens, second.token_ids) == (plain.prompt_tokens, plain.token_ids)
    assert load(base, adapter=folder, adapters=named).complete("Hi", adapter="wide", **GREEDY).prompt_tokens > 5

    (folder / "generation_config.json").write_text(json.dumps(remembering({}, RememberedCache("window", 64))))
    with pytest.warns(UserWarning, match="'own' was finetuned with kv_cache='window'"):
        load(base, adapters={"own": folder})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"modules_to_save": ["lm_head"]}, r"replaces whole tensors \(lm_head.weight\)"),
        ({"bias": "all"}, "replaces whole tensors .*bias"),
        ({"vocab_size": 310}, "resizes the vocabulary from 300 to 310"),
    ],
)
def test_what_all_rows_share_cannot_be_replaced(settings, cause, trained, tmp_path):
    base, _, named = trained()
    folder = train_in_peft(base, tmp_path / "lora", **settings)
    with pytest.raises(LitCacheError, match=f"'odd' cannot be loaded.*{cause}.*Load it alone"):
        load(base, adapters={"odd": folder})
    with pytest.raises(LitCacheError, match="default adapter, which replaces whole tensors"):
        load(base, adapter=folder, adapters=named)


def test_mistakes_are_named(trained, tmp_path):
    base, _, named = trained()
    adapt(load(base), "adapter").save(tmp_path / "prefix")
    broken = shutil.copytree(named["wide"], tmp_path / "broken") / "adapter_model.safetensors"
    save_file({name: tensor / 0 for name, tensor in load_file(broken).items()}, broken)
    for options, message in [
        ({"adapters": ["a"]}, "must be a dict"),
        ({"adapters": {"": named["wide"]}}, "must be a dict"),
        ({"adapters": {"a": tmp_path / "prefix"}}, "is not a LoRA"),
        ({"adapters": {"a": broken}}, "not finite"),
        ({"adapters": named, "adapter": tmp_path / "prefix"}, "of the method adapter"),
    ]:
        with pytest.raises(LitCacheError, match=message):
            load(base, **options)
    llm = load(base, adapters=named)
    for prompt, adapter, message in [
        ("Hi", "wde", "Did you mean 'wide'"),
        ("Hi", ["wide"], "goes with a list of prompts"),
        (["Hi", "Ho"], ["wide"], "1 names for 2 prompts"),
        ("Hi", Path("wide"), "must be an adapter's name"),
    ]:
        with pytest.raises(LitCacheError, match=message):
            llm.generate(prompt, adapter=adapter)


def test_finetuning_and_saving_leave_named_adapters_alone(trained, tmp_path):
    base, _, named = trained()
    llm = load(base, adapters=named)
    before = replies(llm, [IDS] * 4, list(named))
    llm.save(tmp_path / "saved")
    assert torch.equal(tiny.uncached(load(tmp_path / "saved").model, IDS), tiny.uncached(load(base).model, IDS))
    with pytest.raises(LitCacheError, match="under its named adapters"):
        llm.finetune(ROWS, tmp_path / "full", method="full", **ONE_STEP)
    llm.finetune(ROWS, tmp_path / "new", lr=0.1, **ONE_STEP)
    expected = solo(base, tmp_path / "new", IDS)
    assert expected != solo(base, None, IDS)
    assert replies(llm, [IDS] * 5, [*named, None]) == [*before, expected]


def test_generate_and_chat_choose_by_name(trained, tmp_path, capsys, monkeypatch):
    base, _, named = trained()
    flags = [str(base), "--precision", "32-true", "--max_new_tokens", "6", "--ignore_eos"]
    flags += [f"--adapters={name}={place}" for name, place in named.items()]
    expected = {name: load(base, adapter=named.get(name)).generate("Hi", **GREEDY) for name in ("dora", "wide", None)}

    generate = ["generate", *flags, "--prompt", "Hi", "--prompt_cache", str(tmp_path / "cache")]
    assert main([*generate, "--adapter", "dora"]) == 0
    assert capsys.readouterr().out == expected["dora"] + "\n"
    assert main([*generate, "--adapter", "wide"]) == 0
    output = capsys.readouterr()
    assert output.out == expected["wide"] + "\n" and "saved under another adapter" in output.err
    assert main([*generate, "--adapters", "nameless"]) != 0
    assert "takes NAME=PATH" in capsys.readouterr().err

    talk = tmp_path / "talk"
    lines = f"Hi\n/save {talk}\n/adapter nope\n/adapter wide\n/retry\n/adapter\n/retry\n/load {talk}\n/retry\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    assert main(["chat", *flags, "--adapter", "dora"]) == 0
    output = capsys.readouterr()
    assert output.out == "".join(expected[name] + "\n" for name in ("dora", "wide", None, "dora"))
    assert "no adapter called 'nope'" in output.err


@pytest.mark.filterwarnings("ignore:deprecated")
def test_on_the_server_the_model_name_chooses(trained):
    base, default, named = trained()
    with serving(base, "--adapter", default, "--adapters", f"wide={named['wide']}") as server:
        assert [model.id for model in server.client.models.list()] == [str(base), "wide"]
        assert server.client.models.retrieve("wide").id == "wide"
        for name, folder, reported in (("wide", named["wide"], "wide"), ("gpt-4", default, str(base))):
            reply = server.text(model=name, prompt=IDS, max_tokens=6, extra_body={"ignore_eos": True})
            assert (reply.model, reply.choices[0].text) == (reported, load(folder).generate(IDS, **GREEDY))
