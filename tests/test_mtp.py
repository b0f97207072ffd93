"""Qwen's head for multi-token prediction: its drafts are those of transformers' layers, and replies do not change."""

import copy
import json
import shutil
from pathlib import Path

import oracles
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close
from transformers.modeling_layers import MtpLayer

from litcache import LLM, LitCacheError
from litcache.checkpoint import save
from litcache.cli import main
from litcache.drafters.base import likeliest
from litcache.drafters.mtp import drafter
from litcache.drafters.mtp.drafter import MtpDrafter
from litcache.drafters.vocabulary import AdaptiveVocabulary
from litcache.model.fingerprint import fingerprint

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT = tiny.tokens(15)
NAMES = {
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
    "post_norm.": "norm.",
    "mtp_block.": "layers.0.",
}


class Oracle:
    """A model of transformers' with a head built from its own classes, and a folder that holds both."""

    def __init__(self, family, folder):
        self.model = oracles.make(family)
        self.folder = folder
        config = copy.copy(self.model.config)
        config.mlp_only_layers = []
        body = self.model.model
        layer = MtpLayer(config, type(body.layers[-1]), type(body.norm), config.layer_types.index("full_attention"))
        self.layer = tiny.randomize(layer, seed=1)
        self.tensors = {}
        for name, tensor in layer.state_dict().items():
            module, rest = name.split(".", 1)
            self.tensors[f"mtp.{NAMES[module + '.']}{rest}"] = tensor
        self.model.save_pretrained(folder)
        add_tensors(folder, self.tensors)
        tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        tiny.write_tokenizer(folder)

    @torch.no_grad()
    def logits(self, tokens, count, first=0):
        """Of a greedy draft after these tokens, by a head that has seen the hidden states from `first` on."""
        body = self.model.model
        hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[:, first:]
        following = list(tokens[first + 1 :])
        rows = []
        for _ in range(count):
            positions = first + 1 + torch.arange(len(following))[None]
            is_multimodal = "Qwen3_5" in type(body).__name__
            rotation = body.rotary_emb(hidden, positions.expand(3, 1, -1) if is_multimodal else positions)
            mask = torch.full((1, 1, len(following), len(following)), -torch.inf).triu(1)
            state = self.layer(body.embed_tokens(torch.tensor([following])), hidden, rotation, mask, positions, None)
            rows.append(self.model.lm_head(state[0, -1]))
            hidden = torch.cat([hidden, state[:, -1:]], dim=1)
            following.append(int(rows[-1].argmax()))
        return torch.stack(rows)

    def check(self, drafts, first=0):
        assert drafts
        for tokens, draft in drafts:
            expected, confidences = likeliest(self.logits(tokens, len(draft.tokens), first))
            assert draft.tokens == expected
            assert_close(torch.tensor(draft.confidences), torch.tensor(confidences), 1e-3)


def add_tensors(folder, tensors):
    """None removes a tensor."""
    merged = load_file(folder / "model.safetensors") | tensors
    kept = {name: tensor.clone() for name, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def load(folder, **options):
    return LLM.load(folder, distribute=None, **{"precision": "32-true"} | options)


def drafting(folder, **options):
    return load(folder, draft="mtp", draft_tokens=3, **options)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle("qwen3_5", tmp_path_factory.mktemp("mtp"))


@pytest.fixture
def drafts(monkeypatch):
    """Each draft that is proposed, with the tokens that it follows."""
    seen, propose = [], MtpDrafter.propose

    def noting(self, target, asks):
        proposed = propose(self, target, asks)
        seen.extend((list(ask.tokens), draft) for ask, draft in zip(asks, proposed, strict=True))
        return proposed

    monkeypatch.setattr(MtpDrafter, "propose", noting)
    return seen


@pytest.fixture
def logit_rows(monkeypatch):
    """The logits of each drafted token."""
    rows = []
    monkeypatch.setattr(drafter, "likeliest", lambda logits: likeliest(rows.append(logits) or logits))
    return rows


@pytest.mark.parametrize("family", ["qwen3_5-biased", "qwen3_5_moe", "qwen3_next"])
def test_logits_equal_transformers_also_after_accepted_tokens(family, backend, drafts, logit_rows, tmp_path):
    def accepting_two(tokens, logits):
        if drafts and (done := len(tokens) - len(drafts[-1][0])) < min(2, len(drafts[-1][1].tokens)):
            return logits.index_fill(0, torch.tensor(drafts[-1][1].tokens[done]), 1e4)
        return logits

    oracle = Oracle(family, tmp_path)
    llm = drafting(tmp_path, backend=backend)
    reply = llm.complete(PROMPT, max_new_tokens=8, temperature=0, logits_processor=accepting_two)
    assert reply.steps <= 3
    expected = [oracle.logits(tokens, len(draft.tokens)) for tokens, draft in drafts]
    assert_close(torch.cat(logit_rows), torch.cat(expected))


def test_a_batch_with_a_prompt_of_several_passes(oracle, drafts, tmp_path):
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "config.json", max_position_embeddings=1024)
    prompts = [tiny.tokens(1), tiny.tokens(100, seed=1), tiny.tokens(750, seed=2)]
    drafting(tmp_path).complete(prompts, max_new_tokens=3, temperature=0)
    assert sorted(len(tokens) for tokens, _ in drafts) == [2, 101, 751]
    oracle.check(drafts)


@pytest.mark.parametrize("length", [15, 140], ids=["states unread", "rows made"])
def test_reused_and_forked_sequences_keep_their_rows(length, oracle, drafts):
    llm, prompt = drafting(oracle.folder), tiny.tokens(length)
    first = llm.complete(prompt, max_new_tokens=3, temperature=0)
    again = llm.complete([prompt, prompt, [*prompt, *first.token_ids, 7]], max_new_tokens=3, temperature=0)
    assert all(reply.cached_tokens for reply in again)
    oracle.check(drafts)


@pytest.mark.parametrize("way", ["load_cache", "cache_dir"])
def test_it_drafts_after_tokens_whose_states_it_never_saw(way, oracle, drafts, tmp_path):
    prompt = tiny.tokens(200)
    options = {"cache_dir": tmp_path / "caches"} if way == "cache_dir" else {}
    earlier = load(oracle.folder, **options)
    prompt += [*earlier.complete(prompt, max_new_tokens=2, temperature=0).token_ids, 7, 8, 9]
    earlier.save_cache(tmp_path / "cache")
    earlier.session.loop.clear_caches()  # which writes out what cache_dir is to keep
    llm = drafting(oracle.folder, **options)
    if way == "load_cache":
        llm.load_cache(tmp_path / "cache")
    reply = llm.complete(prompt, max_new_tokens=4, temperature=0)
    assert reply.cached_tokens and reply.token_ids == tiny.greedy(llm.model, prompt, 4)
    oracle.check(drafts, first=reply.cached_tokens)


@pytest.mark.parametrize(
    "options",
    [{}, {"quantize": "int8", "precision": None}, {"quantize": "int4", "kv_dtype": "int8"}, {"precision": "bf16-true"}],
    ids=str,
)
def test_replies_do_not_change(options, oracle, drafts):
    def replies(llm):
        batch = [PROMPT, PROMPT[:7], [9], [*PROMPT, 4, 5]]
        sampling = ({"temperature": 0}, {"temperature": 0.8, "seed": 1})
        return [reply.token_ids for each in sampling for reply in llm.complete(batch, max_new_tokens=8, **each)]

    assert replies(drafting(oracle.folder, **options)) == replies(load(oracle.folder, **options))
    assert drafts and all(draft.tokens for _, draft in drafts)


def test_beside_a_bounded_cache_its_own_is_bounded(oracle, monkeypatch):
    monkeypatch.setattr(drafter, "MAX_ROWS_IF_BOUNDED", 16)
    options = {"kv_cache": "window", "kv_budget": 8}
    llm = drafting(oracle.folder, **options)
    replies = [
        each.complete(PROMPT, max_new_tokens=30, temperature=0) for each in (llm, load(oracle.folder, **options))
    ]
    assert replies[0].token_ids == replies[1].token_ids
    (sequence,) = llm.session.loop.speculation.drafter._head.executor.pool.sequences.values()
    assert len(sequence) < 24


@pytest.mark.parametrize("when", ["on loading", "later"])
def test_its_logits_stay_close_in_a_quantised_model(when, oracle, drafts, logit_rows):
    llm = drafting(oracle.folder, quantize="int8" if when == "on loading" else None)
    if when == "later":
        llm.complete(PROMPT, max_new_tokens=3, temperature=0)
        llm.distribute("cpu", quantize="int8")
    llm.complete(PROMPT, max_new_tokens=3, temperature=0)
    expected = oracle.logits(drafts[-1][0], 1)
    assert_close(logit_rows[-1], expected, 0.1)
    assert not torch.allclose(logit_rows[-1], expected, atol=1e-3)


def test_the_head_is_no_part_of_the_model(oracle, tmp_path):
    oracle.model.save_pretrained(tmp_path)
    llms = [load(tmp_path), load(oracle.folder), drafting(oracle.folder)]
    llms[-1].complete(PROMPT, max_new_tokens=3)
    assert len({fingerprint(llm.model) for llm in llms}) == 1


def test_a_head_that_is_absent_or_broken_is_refused(oracle, tmp_path):
    with pytest.raises(LitCacheError, match="needs a Qwen3-Next"):
        tiny.llm("hybrid", draft="mtp")
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    add_tensors(tmp_path, {"mtp.fc.weight": None, "mtp.layers.1.input_layernorm.weight": torch.ones(40)})
    with pytest.raises(LitCacheError, match=r"of one block.*lacks mtp\.fc\.weight.*unknown mtp\.layers\.1"):
        drafting(tmp_path)
    add_tensors(tmp_path, dict.fromkeys([*oracle.tensors, "mtp.layers.1.input_layernorm.weight"]))
    with pytest.raises(LitCacheError, match="transformers drops"):
        drafting(tmp_path)


def assert_has_head(folder, oracle):
    stored = {name: x for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}
    assert {name for name in stored if "mtp" in name} == oracle.tensors.keys()
    assert all(torch.equal(stored[name], tensor) for name, tensor in oracle.tensors.items())
    assert json.loads((folder / "config.json").read_text())["mtp_num_hidden_layers"] == 1


def test_saving_keeps_the_head_also_in_shards(oracle, drafts, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "SHARD_BYTES", 50_000)
    load(oracle.folder).save(tmp_path)
    assert_has_head(tmp_path, oracle)
    assert_close(oracles.logits(oracles.load(tmp_path), PROMPT), oracles.logits(oracle.model, PROMPT))
    drafting(tmp_path).complete(PROMPT, max_new_tokens=4, temperature=0)
    oracle.check(drafts)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_finetuning_and_exporting_keep_the_head(method, oracle, drafts, tmp_path):
    llm = LLM.load(shutil.copytree(oracle.folder, tmp_path / "base"), draft="mtp", draft_tokens=2)
    rows = [{"prompt": word, "completion": word * 2} for word in "abcd"]
    llm.finetune(rows, tmp_path / "tuned", method=method, train={"max_steps": 1}, eval={"max_new_tokens": 0})
    assert llm.complete(PROMPT, max_new_tokens=4, temperature=0).token_ids == tiny.greedy(llm.model, PROMPT, 4)
    assert drafts[-1][1].tokens
    main(["export", str(tmp_path / "tuned"), "--out_dir", str(tmp_path / "exported")])
    assert_has_head(tmp_path / "exported", oracle)
    if method == "full":
        shutil.rmtree(tmp_path / "base")
        llm.save(tmp_path / "again")
        assert_has_head(tmp_path / "again", oracle)


@pytest.mark.parametrize("cause", ["is missing", "no longer fits"])
def test_a_head_that_cannot_be_kept_is_named(cause, oracle, tmp_path):
    llm = LLM.load(shutil.copytree(oracle.folder, tmp_path / "base"))
    if cause == "is missing":
        shutil.rmtree(tmp_path / "base")
    else:
        llm.model.mha.scale = 0.1
    with pytest.warns(UserWarning, match=f"without its MTP head.*{cause}"):
        llm.save(tmp_path / "saved")
    assert "mtp" not in (tmp_path / "saved/config.json").read_text()
    assert_close(tiny.uncached(load(tmp_path / "saved").model, PROMPT), tiny.uncached(llm.model, PROMPT))


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
def test_another_familys_head_is_named_when_it_is_left_out(family, tmp_path):
    model = oracles.make(family)
    model.save_pretrained(tmp_path / "base")
    prefix = "mtp.layers.0" if family == "nemotron_h" else f"model.layers.{model.config.num_hidden_layers}"
    add_tensors(tmp_path / "base", {f"{prefix}.eh_proj.weight": torch.ones(2, 2)})
    with pytest.warns(UserWarning, match="without its MTP head"):
        load(tmp_path / "base").save(tmp_path / "saved")


def test_its_vocabulary_follows_the_text(oracle, backend, drafts, logit_rows, monkeypatch):
    monkeypatch.setattr(AdaptiveVocabulary, "COMMON", 20)
    monkeypatch.setattr(AdaptiveVocabulary, "SPARE", 6)
    vocabularies, propose = [], MtpDrafter.propose

    def noting(self, target, asks):
        proposed = propose(self, target, asks)
        vocabularies.append(list(self._head.vocabulary))
        return proposed

    monkeypatch.setattr(MtpDrafter, "propose", noting)
    llm = load(oracle.folder, draft="mtp", draft_tokens=1, backend=backend)
    llm.complete(PROMPT, max_new_tokens=8, temperature=0)
    assert vocabularies[0] != vocabularies[-1]
    for (tokens, draft), logits, vocabulary in zip(drafts, logit_rows, vocabularies, strict=True):
        assert len(set(vocabulary)) == 26 and {*range(20), tokens[-1]} <= set(vocabulary)
        expected = oracle.logits(tokens, 1)[:, vocabulary]
        assert_close(logits, expected)
        assert draft.tokens == [vocabulary[expected.argmax()]]


def train_head(model, tmp_path, *flags):
    (tmp_path / "data.csv").write_text("q\n" + "".join(f"{a}{b}\n" for a in "abc" for b in "uvwx"))
    files = ["--data", tmp_path / "data.csv", "--prompt_column", "q", "--out_dir", tmp_path / "head"]
    flags = ["--method", "mtp", "--max_new_tokens", 9, "--block_size", 4, *flags]
    assert main(list(map(str, ["train_draft", model, *files, *flags]))) == 0
    return tmp_path / "head"


def test_a_head_is_trained_for_a_model_that_has_none(tmp_path, capsys):
    target = oracles.make("qwen3")
    with torch.no_grad():  # replies then depend on the last token alone, so held-out prompts can be drafted for too
        for layer in target.model.layers:
            layer.self_attn.o_proj.weight.zero_()
    target.save_pretrained(tmp_path / "target")
    tiny.write_tokenizer(tmp_path / "target")
    head = train_head(tmp_path / "target", tmp_path, "--lr", 0.01, "--train.max_steps", 30, "--eval.interval", 30)
    assert "at 4.00 tokens a step" in capsys.readouterr().err
    plain = load(tmp_path / "target").complete("ab", max_new_tokens=9, temperature=0)
    reply = load(tmp_path / "target", draft=head, draft_tokens=3).complete("ab", max_new_tokens=9, temperature=0)
    assert (reply.token_ids, reply.steps) == (plain.token_ids, 2)


def test_refreshing_starts_from_the_models_own_head_and_adds_a_vocabulary(oracle, drafts, logit_rows, tmp_path):
    head = train_head(oracle.folder, tmp_path, "--lr", 1e-9, "--train.max_steps", 1, "--draft_vocab_size", 20)
    vocabulary = json.loads((head / "draft_vocabulary.json").read_text())["token_ids"]
    load(oracle.folder, draft=head, draft_tokens=1).complete(PROMPT, max_new_tokens=3, temperature=0)
    ((tokens, draft),) = drafts
    expected = oracle.logits(tokens, 1)[:, vocabulary]
    assert_close(logit_rows[0], expected)
    assert len(vocabulary) == 20 and draft.tokens == [vocabulary[expected.argmax()]]


def test_a_stored_head_opens(logit_rows):
    llm = load(FIXTURES / "model-v1", draft=FIXTURES / "mtp-v1", draft_tokens=1)
    llm.complete([1, 2, 3], max_new_tokens=3, temperature=0)
    assert_close(logit_rows[0], torch.tensor(json.loads((FIXTURES / "mtp-v1/logits.json").read_text())))
    with pytest.raises(LitCacheError, match="cannot run alone"):
        load(FIXTURES / "mtp-v1")


@pytest.mark.parametrize(
    ("file_changes", "config_changes", "message"),
    [
        ({"format_version": 2}, {}, "Upgrade litcache"),
        ({"config": None}, {}, "one attention block"),
        ({}, {"n_layer": 2}, "one attention block"),
        ({}, {"vocab_size": 999}, "vocab_size is 999"),
        ({}, {"learned_positions": True}, "wpe"),
    ],
)
def test_a_stored_head_that_does_not_fit_is_refused(file_changes, config_changes, message, tmp_path):
    path = shutil.copytree(FIXTURES / "mtp-v1", tmp_path / "head") / "config.json"
    tiny.edit_json(path, **{"config": json.loads(path.read_text())["config"] | config_changes} | file_changes)
    with pytest.raises(LitCacheError, match=message):
        load(FIXTURES / "model-v1", draft=path.parent)
