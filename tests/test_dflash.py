"""DFlash against the `dflash` package, its ring against a rebuild, and training one."""

import json
from pathlib import Path

import oracles
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.drafters.base import Ask
from litcache.drafters.dflash.window import ContextRing, ContextWindow
from litcache.drafters.pending import PendingStates

# No extra can name it, since its pinned dependencies cannot be installed beside transformers.
DFlashDraftModel = pytest.importorskip("dflash.model", reason="pip install --no-deps dflash==0.1.0").DFlashDraftModel

FIXTURES = Path(__file__).parent / "fixtures"
VARIANTS = {
    "default layers": {"block_size": 6, "mask_token_id": 299},
    "nested": {
        "attention_bias": True,
        "dflash_config": {
            "target_layer_ids": [3, 0, 2],
            "block_size": 4,
            "mask_token_id": 7,
            "input_embedding_scale": 2,
        },
        "output_multiplier": 0.5,
        "final_logit_softcapping": 1.5,
    },
    "sliding": {
        "block_size": 6,
        "mask_token_id": 1,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
}
VARIANTS["sliding both ways"] = VARIANTS["sliding"] | {"is_causal": False}


def publish(folder, variant="default layers"):
    target = oracles.make("qwen3")
    target.save_pretrained(folder / "target")
    config = transformers.Qwen3Config(
        **oracles.GROUPED | {"num_hidden_layers": 2}, num_target_layers=4, **VARIANTS[variant]
    )
    drafter = tiny.randomize(DFlashDraftModel(config), seed=3)
    drafter.save_pretrained(folder / "drafter")
    return target, drafter


@torch.no_grad()
def their_logits(target, drafter, tokens):
    hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
    block = torch.tensor([[tokens[-1]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    scale = getattr(drafter.config, "dflash_config", {}).get("input_embedding_scale", 1)
    slots = drafter(
        position_ids=torch.arange(len(tokens) - 1 + drafter.block_size)[None],
        noise_embedding=target.get_input_embeddings()(block) * scale,
        target_hidden=torch.cat([hidden[index + 1] for index in drafter.target_layer_ids], dim=-1),
    )
    return drafter.compute_logits(slots[0, 1:], target.lm_head)


def our_logits(llm, prompt, count=6):
    """For the step that would follow this reply."""
    tokens = prompt + llm.complete(prompt, max_new_tokens=count, ignore_eos=True).token_ids
    with llm.session.loop.engine() as engine:
        ask = Ask(engine.prefixes.cache.latest.key, tokens, 15)
        return tokens, llm.session.loop.speculation.drafter.logits(engine.executor, [ask])[0]


def load(folder, **options):
    return LLM.load(folder / "target", draft=folder / "drafter", draft_tokens=3, precision="32-true", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_the_dflash_package(variant, backend, tmp_path):
    target, drafter = publish(tmp_path, variant)
    llm, shared = load(tmp_path, backend=backend), tiny.tokens(20)
    for prompt in ([*shared, 5, 6, 7, 8, 9, 10], [*shared, 4], shared[:18]):  # cold, forked, and cut back
        tokens, logits = our_logits(llm, prompt)
        assert_close(logits, their_logits(target, drafter, tokens))


@pytest.mark.parametrize("own", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids="+".join)
def test_a_drafter_may_bring_its_own_embedding_or_head(own, tmp_path):
    target, drafter = publish(tmp_path)
    path, extra = tmp_path / "drafter/model.safetensors", {f"{name}.weight": torch.randn(300, 40) for name in own}
    save_file({name: x.clone() for name, x in load_file(path).items()} | extra, path)
    tokens, logits = our_logits(load(tmp_path), tiny.tokens(9))
    hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    weights = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight} | extra
    slots = drafter(
        position_ids=torch.arange(len(tokens) + 5)[None],
        noise_embedding=weights["embed_tokens.weight"][None, [tokens[-1], *[299] * 5]],
        target_hidden=torch.cat([hidden[index + 1] for index in drafter.target_layer_ids], dim=-1),
    )
    assert_close(logits, slots[0, 1:] @ weights["lm_head.weight"].T)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fc.weight": None}, r"lacks fc\.weight"),
        ({"extra.weight": torch.ones(1)}, r"unknown extra\.weight"),
        ({"lm_head.weight": torch.ones(299, 40)}, r"lm_head\.weight .* is \[299, 40\]"),
        ({"candidate_selector.hidden_projection.weight": torch.ones(1)}, "DFlash2"),
    ],
)
def test_loading_is_strict(change, cause, tmp_path):
    publish(tmp_path)
    path = tmp_path / "drafter/model.safetensors"
    save_file({name: x.clone() for name, x in (load_file(path) | change).items() if x is not None}, path)
    with pytest.raises(LitCacheError, match=cause):
        load(tmp_path)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.integers(1, 9),
    st.lists(st.tuples(st.sampled_from([0, 0, 0, 0, -1, -3, -12, 2]), st.integers(1, 11), st.integers(0, 2))),
)
def test_the_ring_equals_a_rebuild(size, moves):
    window, ring, truth, projected = ContextWindow(size), ContextRing(), {}, []

    def project(rows, positions):
        projected.append(len(rows))
        return (rows * 1000 + positions[:, None]).view(1, 1, 1, -1, 1)

    unread = None
    for turn, (jump, count, reads) in enumerate(moves):
        start = max(0, window.end + jump)
        unread = unread + count if unread is not None and start == window.end else None
        truth = {p: x for p, x in truth.items() if p < start and start <= window.end}
        truth = dict(list((truth | dict.fromkeys(range(start, start + count), turn)).items())[-size:])
        window.put(start, torch.full((count, 1), float(turn)))
        for _ in range(reads):
            projected.clear()
            stored, positions = ring.read(window, project)
            assert dict(zip(positions.tolist(), stored.flatten().tolist(), strict=True)) == {
                p: x * 1000 + p for p, x in truth.items()
            }
            assert sum(projected) == (len(truth) if unread is None else min(unread, size))
            unread = 0


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([0, 0, 0, -1, -3, -12, 2]), st.integers(1, 5), st.integers(0, 4))))
def test_pending_states_are_the_latest_of_each_position_without_a_gap(moves):
    pending, truth = PendingStates(), {}
    for turn, (jump, count, taken) in enumerate(moves):
        start = max(0, pending.end + jump)
        truth = {p: x for p, x in truth.items() if p < start} if start - 1 in truth else {}
        truth |= dict.fromkeys(range(start, start + count), turn)
        pending.continue_at(start)
        pending.append(torch.full((count,), turn))
        assert list(range(pending.start, pending.end)) == list(truth)
        oldest = list(truth)[:taken]
        assert pending.take(len(oldest)).tolist() == [truth.pop(p) for p in oldest]


def test_a_trained_drafter_speeds_decoding_and_loads_in_dflash(tokenizer_dir, tmp_path, capsys):
    target = oracles.make("qwen3")
    with torch.no_grad():  # replies then depend on the last token alone, so held-out prompts can be drafted for too
        for layer in target.model.layers:
            layer.self_attn.o_proj.weight.zero_()
    target.save_pretrained(tmp_path / "target")
    (tmp_path / "data.csv").write_text("q\n" + "".join(f"{a}{b}\n" for a in "abcdef" for b in "uvwx") * 2)
    flags = ["--data", tmp_path / "data.csv", "--prompt_column", "q", "--out_dir", tmp_path / "drafter", "--lr", 0.01]
    flags += ["--tokenizer_dir", tokenizer_dir, "--max_new_tokens", 13, "--block_size", 4, "--anchors", 6]
    command = list(
        map(str, ["train_draft", tmp_path / "target", *flags, "--train.max_steps", 400, "--eval.interval", 15])
    )
    assert main(command) == 0
    log = (tmp_path / "drafter/logs/metrics.csv").read_text()
    assert log.count("\n") < 300 and "at 4.00 tokens a step" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0 and (tmp_path / "drafter/logs/metrics.csv").read_text() == log

    llm = load(tmp_path, tokenizer_dir=tokenizer_dir)
    assert all(reply.steps <= 4 for reply in llm.complete(["ab", "cd", "ef"], max_new_tokens=13))
    drafter, report = DFlashDraftModel.from_pretrained(tmp_path / "drafter", output_loading_info=True)
    assert not any(report.values())
    tokens, logits = our_logits(llm, tiny.tokens(9))
    vocabulary = json.loads((tmp_path / "drafter/draft_vocabulary.json").read_text())["token_ids"]
    assert_close(logits, their_logits(target, drafter, tokens)[:, vocabulary])


def test_training_with_the_whole_head_and_a_prompt_that_is_too_long(folder, tmp_path, capsys):
    (tmp_path / "data.json").write_text(json.dumps([{"prompt": text} for text in ("a", "b", "a", "c", "d" * 99)]))
    flags = ["--data", tmp_path / "data.json", "--out_dir", tmp_path / "out", "--draft_vocab_size", 0]
    flags += ["--max_new_tokens", 5, "--train.max_steps", 2, "--train.max_seq_length", 40]
    assert main(["train_draft", str(folder), *map(str, flags)]) == 0
    report = capsys.readouterr().err
    assert "replying to 3 prompts" in report and "1 prompts are left out" in report
    assert LLM.load(folder, draft=tmp_path / "out").session.loop.speculation.drafter._model.config.vocabulary is None


def test_a_stored_drafter_opens():
    llm = LLM.load(FIXTURES / "model-v1", draft=FIXTURES / "drafter-v1", draft_tokens=0, precision="32-true")
    expected = json.loads((FIXTURES / "drafter-v1/logits.json").read_text())
    assert_close(our_logits(llm, [1, 2, 3], 1)[1], torch.tensor(expected))
