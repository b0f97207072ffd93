"""The disk tier: prompts come back by themselves, and nothing that happens to the folder changes a reply."""

import errno
import json
import random
import shutil
import stat
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import tiny
import torch
from test_adapters import adapt, load
from test_reuse import computed, exact  # noqa: F401

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.generate.prefixes import disk
from litcache.runtime import scope

FIXTURES = Path(__file__).parent / "fixtures"
DOCUMENT = tiny.tokens(600)
ONE = {"max_new_tokens": 1}
TWO = {"max_new_tokens": 2, "logprobs": 0}


def files(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


def run_once(kind, folder, prompt, **options):
    """As in a process of its own: dropping the model writes what is warm."""
    return exact(tiny.llm(kind, cache_dir=folder, **options), prompt)


def test_a_conversation_and_a_document_come_back(kind, backend, tmp_path, computed):  # noqa: F811
    first = [*DOCUMENT, *[1] * 10]
    second = [*first, *run_once(kind, tmp_path, first, backend=backend).token_ids, *[7] * 20]
    computed.clear()
    assert run_once(kind, tmp_path, second).cached_tokens >= 610 - 16
    assert sum(computed) <= 16 + 4 + 20 + 3
    assert run_once(kind, tmp_path, [*DOCUMENT, *[2] * 10]).cached_tokens >= 610 - 32


@pytest.mark.parametrize(
    "options",
    [
        {"kv_dtype": "int8,int4"},
        {"kv_cache": "h2o", "kv_budget": 32},
        {"kv_cache": "window", "kv_budget": 32, "kv_dtype": "int8"},
        {"kv_cache": "plain_cache.PlainCache"},
        {"quantize": "int8"},
        {"draft": "ngram"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_every_cache_takes_part(kind, options, tmp_path):
    tiny.llm(kind, cache_dir=tmp_path, **options).complete(DOCUMENT, **ONE)
    prompt, settings = [*DOCUMENT, 1, 2, 3], {"max_new_tokens": 1, "logprobs": 0}
    warm = tiny.llm(kind, cache_dir=tmp_path, **options).complete(prompt, **settings)
    cold = tiny.llm(kind, **options).complete(prompt, **settings)
    assert warm.cached_tokens >= 600 - 16 and warm.token_ids == cold.token_ids
    assert warm.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=0.02)


def test_the_same_prompt_is_found_again_and_again(tmp_path):
    assert [run_once("hybrid", tmp_path, DOCUMENT[:250]).cached_tokens for _ in range(4)] == [0, 234, 234, 234]


def test_fixed_storage_takes_part(tmp_path):
    llm = tiny.llm("hybrid", cache_dir=tmp_path, batch_size=1)
    llm.distribute("cpu", fixed_kv_cache_size=700)
    for prompt in (DOCUMENT, [1, 2, 3]):
        llm.complete(prompt, **ONE)
    assert exact(llm, [*DOCUMENT, 1]).cached_tokens == 600


def test_what_is_evicted_or_idle_is_written_without_an_exit(tmp_path, monkeypatch):
    llm = tiny.llm("hybrid", cache_dir=tmp_path / "evicted", cache_bytes=0)
    for prompt in (DOCUMENT, [1, 2, 3]):
        llm.complete(prompt, **ONE)
    assert exact(llm, [*DOCUMENT, 1]).cached_tokens == 600

    monkeypatch.setattr(disk, "IDLE_SECONDS", 0.01)
    llm = tiny.llm("hybrid", cache_dir=tmp_path / "idle")
    llm.complete(DOCUMENT, **ONE)
    deadline = time.monotonic() + 60
    while not list(tmp_path.glob("idle/*/*.turn")):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_pinned_prefix_comes_back_but_a_compressed_one_is_not_written(tmp_path, computed):  # noqa: F811
    tiny.llm("hybrid", cache_dir=tmp_path).prefill(DOCUMENT)
    computed.clear()
    llm = tiny.llm("hybrid", cache_dir=tmp_path)
    assert llm.prefill(DOCUMENT).length == 600 and computed == []
    before = files(tmp_path)
    llm.prefill(DOCUMENT, compress="keydiff")
    llm.complete([*DOCUMENT, *DOCUMENT], **ONE)
    del llm
    assert files(tmp_path) == before


def test_conversations_that_come_back_share_their_beginning_in_memory(tmp_path):
    chats = [[*tiny.tokens(1500), *[number] * 40] for number in range(6)]
    tiny.llm("dense", cache_dir=tmp_path).complete(chats, **ONE)
    llm = tiny.llm("dense", cache_dir=tmp_path)
    assert all(exact(llm, [*chat, 9]).cached_tokens >= 1536 for chat in chats)
    assert llm.memory.nbytes < 2 * 1540 * 768


def test_a_short_reply_comes_back_though_a_checkpoint_is_just_before_it(tmp_path):
    llm = tiny.llm("hybrid", cache_dir=tmp_path)
    chat = tiny.tokens(100)
    for message in ([7], [8]):
        chat += exact(llm, chat).token_ids + message
    del llm
    assert run_once("hybrid", tmp_path, chat).cached_tokens == len(chat) - 2  # a reply's last token is never read


def test_a_long_chat_stores_deltas_and_only_its_last_states(tmp_path):
    chat, sizes = tiny.tokens(100), []
    for turn in range(6):
        chat += [*run_once("hybrid", tmp_path, chat).token_ids, *tiny.tokens(124, turn)]
        sizes.append(size(tmp_path))
    assert len(list(tmp_path.glob("*/*.block"))) == 5 and len(files(tmp_path)) <= 5 + 2
    assert sizes[-1] - sizes[1] <= 1.05 * 4 * 128 * 192


def test_other_weights_options_and_code_find_nothing(tmp_path):
    def cached(change=lambda model: None, **options):
        llm = tiny.llm("hybrid", cache_dir=tmp_path, **options)
        with torch.no_grad():
            change(llm.model)
        return llm.complete(DOCUMENT, **ONE).cached_tokens

    assert [cached(), cached(kv_dtype="float16"), cached(quantize="int8")] == [0, 0, 0]
    assert cached(lambda model: model.transformer.wte.weight[DOCUMENT[0], 5].add_(1)) == 0
    rows = DOCUMENT[:2]
    assert cached(lambda model: (weight := model.transformer.wte.weight).__setitem__(rows, weight[rows[::-1]])) == 0
    with pytest.warns(UserWarning, match="cache_dir is not used"):
        assert cached(lambda model: model.transformer.h[0].register_forward_hook(lambda module, x, y: y * 2)) == 0
    assert cached() > 500

    llm = tiny.llm("hybrid", cache_dir=tmp_path)
    exact(llm, DOCUMENT)
    llm.model.transformer.wte.weight.data[DOCUMENT[0], 7] += 1
    llm.memory.reset()
    assert exact(llm, DOCUMENT).cached_tokens == 0


def test_editing_a_cache_of_ones_own_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    cached = []
    for score in ("entries.positions", "entries.positions", "-1 * entries.positions"):
        lines = ["from litcache.kvcache import EvictingKVCache", "class Mine(EvictingKVCache):"]
        (tmp_path / "edited.py").write_text("\n".join([*lines, f"    def score(self, entries): return {score}"]))
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        llm = tiny.llm("dense", cache_dir=tmp_path, kv_cache="edited.Mine", kv_budget=32)
        cached.append(llm.complete([*DOCUMENT, *[1] * 20 * len(cached)], **ONE).cached_tokens > 0)
        del llm
    assert cached == [False, True, False]


def test_the_folder_is_private_bounded_and_keeps_what_is_not_ours(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for seed in range(5):
        run_once("dense", tmp_path, tiny.tokens(300, seed), cache_dir_bytes=700_000)
    (folder,) = (path for path in tmp_path.iterdir() if path.is_dir())
    assert 400_000 < size(folder) <= 700_000 and (tmp_path / "notes.txt").read_text() == "mine"
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in [folder, *files(folder)])
    assert [run_once("dense", tmp_path, tiny.tokens(300, seed)).cached_tokens > 0 for seed in (4, 0)] == [True, False]
    assert run_once("dense", tmp_path / "small", DOCUMENT, cache_dir_bytes=250_000).cached_tokens == 0
    assert run_once("dense", tmp_path / "small", DOCUMENT, cache_dir_bytes=250_000).cached_tokens == 256


def no_space(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "mkstemp", no_space)
    with pytest.warns(UserWarning, match="No space left on device") as caught:
        run_once("hybrid", tmp_path, DOCUMENT)
    assert len(caught) == 1 and files(tmp_path) == []


def damage(draw, folder):
    if not (present := files(folder)):
        return
    path = draw.choice(present)
    try:
        data = path.read_bytes()
        place = draw.randrange(len(data) + 1)
        flipped = data[:place] + bytes(byte ^ 1 for byte in data[place : place + 1]) + data[place + 1 :]
        other = min(present, key=lambda each: (each == path, each.suffix != path.suffix)).read_bytes()
        path.write_bytes(draw.choice([data[:place], flipped, bytes(len(data)), other[: len(data)]]))
        if draw.random() < 0.2:
            path.unlink()
    except FileNotFoundError:  # the writer has just renamed or removed it
        pass


def test_a_damaged_block_costs_only_what_comes_after_it(tmp_path):
    run_once("dense", tmp_path, DOCUMENT)
    third = sorted(tmp_path.glob("*/*.block"), key=lambda path: -path.stat().st_mtime_ns)[2]
    third.write_bytes(third.read_bytes()[:-1])
    assert [run_once("dense", tmp_path, DOCUMENT).cached_tokens for _ in range(2)] == [600 - 256, 600 - 4]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed_hybrid"])
def test_any_history_of_turns_adapters_pins_restarts_and_faults_gives_cold_replies(kind, seed, tmp_path, monkeypatch):
    draw = random.Random(f"{kind} {seed}")
    base, lora, tmp_path = tmp_path / "base", tmp_path / "lora", tmp_path / "cache"
    tiny.llm(kind).save(base)
    adapt(load(base), "lora").save(lora)
    oracles = {None: load(base).model, "mine": load(base, adapter=lora).model}
    cache_bytes, dir_bytes = draw.choice([60_000, 600_000]), draw.choice([300_000, 3_000_000])
    monkeypatch.setattr(disk, "IDLE_SECONDS", draw.choice([0, 1000]))
    warnings.filterwarnings("ignore", "Cannot write to")

    def start():
        budgets = {"cache_bytes": cache_bytes, "cache_dir_bytes": dir_bytes}
        return load(base, adapters={"mine": lora}, batch_size=2, cache_dir=tmp_path, **budgets)

    def check(reply, prompt, adapter):
        expected = tiny.uncached(oracles[adapter], prompt + reply.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
        assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)

    llm, pins, texts, reused = start(), [], [tiny.tokens(270)], 0
    for number in range(35):
        text, adapter = draw.choice(texts[-6:]), draw.choice([None, None, "mine"])
        kept = draw.choice([len(text), len(text), len(text) - 3, draw.randint(1, len(text))])
        prompt = text[: max(1, kept)] + tiny.tokens(draw.choice([0, 1, 20, 70]), number)
        action = draw.choice(["turn"] * 5 + ["batch", "pin", "release", "restart", "damage", "full disk", "reset"])
        with monkeypatch.context() as patch:
            if action == "full disk":
                patch.setattr(tempfile, "mkstemp", no_space)
            if action == "restart":
                llm, pins = None, []
                assert size(tmp_path) <= dir_bytes
                llm = start()
            elif action == "pin":
                pins.append(llm.prefill(prompt[:-1] or prompt, adapter=adapter))
            elif action == "release" and pins:
                pins.pop().release()
            elif action == "damage":
                damage(draw, tmp_path)
            elif action == "reset":
                llm.memory.reset()
            elif action == "batch":
                prompts, adapters = [prompt, [*prompt, 1], texts[0]], [None, "mine", adapter]
                for each in zip(llm.complete(prompts, adapter=adapters, **TWO), prompts, adapters, strict=True):
                    check(*each)
            reply = llm.complete(prompt, adapter=adapter, **TWO)
        check(reply, prompt, adapter)
        texts.append(prompt + reply.token_ids)
        reused += reply.cached_tokens
        assert llm.memory.nbytes <= max(cache_bytes, bytes_that_must_stay(llm))
    assert reused > 1000


def bytes_that_must_stay(llm):
    """The pinned prefixes and the conversation used last, with one checkpoint."""
    with llm.session.loop.engine() as engine:
        pool, cache = engine.executor.pool, engine.prefixes.cache
        keys = [key for key in pool.sequences if pool.sequences[key].is_pinned or key == cache.latest.key]
        allocations = {allocation for key in keys for allocation in pool.sequences[key].storage.allocations()}
        checkpoints = [each.nbytes for each in pool.sequences[cache.latest.key].checkpoints.values()]
        return sum(allocation.nbytes for allocation in allocations) + max(checkpoints, default=0)


WRITER = """
import os, random, signal, sys, time, tiny, torch
torch.set_num_threads(1)
tiny.llm("hybrid").complete([1, 2], max_new_tokens=1)
draw, children = random.Random(0), []
for _ in range(12):
    if (child := os.fork()) == 0:
        for seed in draw.choices(range(6), k=1000):
            tiny.llm("hybrid", cache_dir=sys.argv[1], cache_dir_bytes=600_000).complete(tiny.tokens(300, seed), None, 1)
    children.append(child)
    time.sleep(draw.uniform(0, 0.3))
    if len(children) == 2:
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children.pop(0), 0)
os.kill(children[0], signal.SIGKILL)
os.waitpid(children[0], 0)
llm = tiny.llm("hybrid", cache_dir=sys.argv[1], cache_dir_bytes=600_000)
llm.complete(tiny.tokens(300, 6), max_new_tokens=1)  # written as Python exits
"""


def test_processes_share_a_folder_and_may_be_killed_at_any_moment(tmp_path):
    subprocess.run([sys.executable, "-c", WRITER, tmp_path], cwd=Path(__file__).parent, check=True, timeout=300)
    assert size(tmp_path) <= 600_000
    llm = tiny.llm("hybrid", cache_dir=tmp_path)
    cached = [exact(llm, [*tiny.tokens(300, seed), 1]).cached_tokens for seed in range(7)]
    assert cached[6] == 300


def test_the_command_finds_a_document_again(folder, tmp_path, capsys):
    (tmp_path / "report.txt").write_text("the llama eats grass and hay. " * 12)
    flags = ["--prompt_file", tmp_path / "report.txt", "--cache_dir", tmp_path, "--json", "--max_new_tokens", 2]
    cached = []
    for question in ("why does it eat all that, and not anything else?", "how?"):
        assert main(list(map(str, ["generate", folder, *flags, "--prompt", question]))) == 0
        cached.append(json.loads(capsys.readouterr().out)["cached_tokens"])
    assert cached[0] == 0 and cached[1] >= 359


def test_a_prefix_is_found_only_under_the_adapter_that_made_it_whatever_its_name(tmp_path):
    def reply(name, adapter):
        llm = load(FIXTURES / "model-v1", adapters={name: FIXTURES / "lora-v1"}, cache_dir=tmp_path)
        return llm, llm.complete([number % 47 for number in range(150)], adapter=adapter, **ONE)

    assert reply("a", "a")[1].cached_tokens == 0
    llm, again = reply("b", "b")
    plain = llm.complete([number % 47 for number in range(150)], **ONE)
    assert again.cached_tokens > 128 and (plain.cached_tokens, plain.miss_reason) == (0, "other_adapter")


def test_several_devices_are_refused(tmp_path):
    with pytest.raises(LitCacheError, match="one device"):
        tiny.llm("dense", cache_dir=tmp_path).distribute("cpu", devices=2)


def test_version_1_of_the_folder_is_found(tmp_path, backend):
    shutil.copytree(FIXTURES / "prefixes-v1", tmp_path / "litcache-prefixes-v1")
    llm = LLM.load(FIXTURES / "model-v1", precision="32-true", backend=backend, cache_dir=tmp_path)
    assert exact(llm, [number % 47 for number in range(160)]).cached_tokens == 150


def test_the_checksum_of_a_large_weight_notices_an_edit_and_a_swap():
    weight = torch.randn(1000, 256)
    edited, rows, columns = weight.clone(), weight.clone(), weight.clone()
    edited[3, 5] += 1
    rows[[3, 4]] = weight[[4, 3]]
    columns[3, [0, 2]] = weight[3, [2, 0]]
    assert len({scope._checksum(each) for each in (weight, weight.clone(), edited, rows, columns)}) == 4
