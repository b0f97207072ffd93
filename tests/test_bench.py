"""`litcache bench`, and choosing a cache of one's own from the command line."""

import json
import math
import re
from typing import ClassVar

import pytest
import tiny
import torch
import torch.nn.functional as F

from litcache import LLM
from litcache.bench import plots
from litcache.bench.questions import read_questions
from litcache.bench.results import ResultFolder
from litcache.bench.tasks import Query, passkey_tasks
from litcache.cli import main
from litcache.errors import LitCacheError
from litcache.kvcache import Compressor

TEXT = "It was on a dreary night of November. " * 10


@pytest.fixture
def bench(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-16")
    return lambda *flags: main(["bench", str(folder), "--text", "book.txt", "--passkeys", "1", *flags])


@pytest.fixture
def drawn(monkeypatch):
    """The measurements that would have been plotted. Drawing takes longer than measuring a tiny model."""
    rows = []
    monkeypatch.setattr(ResultFolder, "write_plots", lambda self, title, given, mapped: rows.extend(given) or [])
    return rows


def results(tmp_path):
    return json.loads((tmp_path / "out/bench/bench.json").read_text())


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_table_json_and_plot(bench, folder, tmp_path, capsys):
    assert bench("--tokens", "300") == 0
    rows = json.loads((tmp_path / "out/bench/bench.json").read_text())["rows"]
    assert [row["kv_cache"] or row["kv_dtype"] for row in rows] == [
        "float16",
        "int8",
        "int4",
        "window",
        "h2o",
        "snapkv",
    ]
    assert len(capsys.readouterr().out.splitlines()) == 2 + 6
    for name in ("bench", "kept", "bars"):
        assert (tmp_path / f"out/bench/{name}.png").read_bytes().startswith(b"\x89PNG")

    llm = LLM.load(folder, distribute=None)
    ids = llm.tokenizer.encode(TEXT)[:300]
    exact = tiny.uncached(llm.model, ids[:-1]).log_softmax(-1)
    llm.model.set_kv_caches(kv_cache="window", kv_budget=75, kv_dtype="float16")
    bounded = llm.model.step({0: ids[:-1]})[0].log_softmax(-1)
    assert rows[0]["perplexity"] == pytest.approx(math.exp(F.nll_loss(exact, torch.tensor(ids[1:]))), rel=1e-3)
    assert rows[3]["kl_divergence"] == pytest.approx((exact.exp() * (exact - bounded)).sum(-1).mean().item(), rel=0.01)
    assert rows[0]["cache_bytes"] > rows[1]["cache_bytes"] > rows[2]["cache_bytes"]
    assert bench("--tokens", "300") == 1
    assert "--overwrite" in capsys.readouterr().err


def test_a_sweep_equals_each_setting_run_alone(bench, folder, tmp_path, drawn):
    methods = ["kvzip(refit=true, chunk_tokens=100)", "snapkv"]
    flags = ["--compress", methods[0], "--compress", methods[1], "--keep", "0.5", "--keep", "0.2"]
    flags += ["--kv_cache", "h2o,window(budget=24)", "--kv_budget", "16,32", "--kv_dtype", "int8"]
    assert bench("--tokens", "280", "--passkeys", "0", *flags) == 0
    rows = results(tmp_path)["rows"]
    assert [(row["kv_cache"] or row["compress"], row["kv_budget"] or row["keep"]) for row in rows] == [
        *[("h2o", 16), ("h2o", 32), ("window(budget=24)", 24)],
        *[(method, keep) for method in methods for keep in (0.5, 0.2)],
        *[(None, None)] * 2,
    ]
    assert [row["kv_dtype"] for row in rows[-2:]] == ["float16", "int8"]

    llm = LLM.load(folder, distribute=None)
    ids = llm.tokenizer.encode(TEXT)[: 280 + 64]
    exact = tiny.uncached(llm.model, ids)[280:].log_softmax(-1)
    for row, measured in zip(rows, drawn, strict=True):
        memory = llm.model.set_kv_caches(**{name: row[name] for name in ("kv_cache", "kv_budget", "kv_dtype")})
        llm.model.step({0: ids[:280]})
        if row["compress"]:
            memory.compress(0, row["compress"], row["keep"])
            assert row["perplexity"] is None and row["kl_divergence"] is None
        assert row["cache_bytes"] == memory.nbytes
        if measured.kept is not None:
            tokens_in_column = (torch.arange(280) * 256 // 280).bincount()
            assert measured.kept.blocks == [2, 2]
            assert (measured.kept.shares * tokens_in_column).sum(1).tolist() == list(map(len, memory.kept(0, 2)))
        own = llm.model.step({0: ids[280:]})[0].log_softmax(-1)
        divergence = (exact.exp() * (exact - own)).sum(-1).mean().item()
        assert row["kl_divergence_after"] == pytest.approx(divergence, rel=0.02, abs=1e-5)

    curves = {line.get_label(): line for line in plots.curves(drawn, "").axes[0].lines}
    assert len(curves) == 5
    assert curves["snapkv int8"].get_xydata().tolist() == [
        [row["cache_bytes"] / 1e6, row["kl_divergence_after"]] for row in (rows[6], rows[5])
    ]


class Spy(Compressor):
    """Notes each sequence that it is given, and is interrupted at one of a chosen length."""

    seen: ClassVar[list] = []

    def __init__(self, interrupt_at=0):
        super().__init__()
        self.interrupt_at = interrupt_at

    def probes(self, context):
        self.seen.append(context.tokens)
        if len(context.tokens) == self.interrupt_at:
            raise KeyboardInterrupt
        return ()

    def score(self, entries):
        return entries.positions


class Broken(Compressor):
    def score(self, entries):
        return entries.keys


def test_questions_come_only_after_compressing(bench, folder, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(Spy, "seen", [])
    llm = LLM.load(folder, distribute=None)
    asked = [("The mill burned down.", f"What of {name}?") for name in "ABCDE"] + [("Bob rebuilt it.", "What then?")]
    replies = [llm.generate(f"{context}\n\n{text}", max_new_tokens=12, temperature=0) for context, text in asked]
    answers = [replies[0], *(["never said", "nor this"] for _ in replies[1:])]
    records = [{"context": c, "question": q, "answer": a} for (c, q), a in zip(asked, answers, strict=True)]
    write_lines(tmp_path / "q.jsonl", records)

    flags = ["--questions", "q.jsonl", "--max_new_tokens", "12", "--tokens", "250", "--passkeys", "6"]
    assert bench(*flags, "--compress", "test_bench.Spy", "--keep", "1", "--keep", "0.1") == 0
    exact, whole, tenth = results(tmp_path)["rows"]
    for row in (exact, whole):
        assert [reply["reply"] for reply in row["replies"]] == replies
        assert row["answer_accuracy"] == 1 / 6
    assert [reply["reply"] for reply in tenth["replies"]] != replies
    assert tenth["context_cache_bytes"] < whole["context_cache_bytes"]

    seen = [llm.tokenizer.decode(tokens) for tokens in Spy.seen]
    assert len(seen) == 1 + 1 + 2 + 2  # the trial, the text, passkeys and contexts: once each for both shares
    assert [text.count("secret code") for text in seen[2:4]] == [3, 3]
    assert seen[4].endswith("The mill burned down.") and not any("What" in text for text in seen)


def test_passkeys_are_spread_over_contexts_of_the_length_asked_for(tokenizer_dir):
    tokenizer = tiny.llm("dense", tokenizer_dir).tokenizer
    text = "".join(f"This is line {number}. " for number in range(300))
    tasks = passkey_tasks(tokenizer, tokenizer.encode(text), 700, passkeys=7, block_size=1024)
    assert [(len(task.context), len(task.queries)) for task in tasks] == [(700, 4), (700, 3)]
    for task in tasks:
        context = tokenizer.decode(task.context)
        hidden = dict(re.findall(r"\. The secret code of the (\w+) is (\d+)(?=\.)", context))
        assert {query.text.split()[-1][:-1]: query.answers[0] for query in task.queries} == hidden
        assert task.key_positions[0] < 300 and task.key_positions[-1] > 400
        assert context[-5:] + tokenizer.decode(task.following) in text


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("12", "It is **12**.", True),
        ("12", "It is 123.", False),
        ("no", "I do not know", False),
        ("New  York.", "in new york, I think", True),
        ("東京", "首都は東京です", True),
    ],
)
def test_what_counts_as_a_right_answer(answer, reply, right):
    assert Query("", [], (answer,), 8).is_answered_by(reply) is right


def test_an_interruption_keeps_the_finished_rows(bench, tmp_path, drawn):
    methods = ["--compress", "keydiff", "--compress", "test_bench.Spy(interrupt_at=100)"]
    assert bench("--tokens", "100", "--passkeys", "0", "--keep", "0.5", *methods) == 130
    saved = results(tmp_path)
    assert [row["compress"] for row in saved["rows"]] == [None, "keydiff"]
    assert not saved["complete"] and len(drawn) == 2


def test_a_default_length_that_is_lowered_is_named(bench, drawn, capsys):
    assert bench("--passkeys", "0", "--keep", "0.5", "--compress", "keydiff") == 0
    assert "short, so 316 tokens are read" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        '{"Context": "c", "question": "q", "answer": 1984.0, "id": 1}\n',
        '[{"context": "c", "input": "q", "answers": ["1984"]}]',
        '{"data": [{"context": "c", "question": "q", "answers": {"text": ["1984"], "answer_start": [0]}}]}',
        "Context;Question;Answer\r\nc;q;1984\r\n",
    ],
)
def test_questions_as_people_save_them(text, tmp_path):
    (tmp_path / "questions").write_text(text, encoding="utf-8-sig", newline="")
    [record] = read_questions(tmp_path / "questions")
    assert record[1:] == ("c", "q", ("1984",))


@pytest.mark.parametrize("bad", [{"answer": " "}, {"answer": [{"a": 1}]}, {"context": None}, {"question": ["q"]}])
def test_a_bad_question_is_named_by_its_line(bad, tmp_path):
    good = {"context": "c", "question": "q", "answer": "a"}
    write_lines(tmp_path / "q.jsonl", [good, good | bad])
    with pytest.raises(LitCacheError, match=f"line 2.* {next(iter(bad))}"):
        read_questions(tmp_path / "q.jsonl")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tokens", "999"], "only 380 tokens"),
        (["--tokens", "99999"], "has room for"),
        (["--tokens", "380", "--keep", "0.5"], "judged on the 64 that follow"),
        (["--kv_cache", "h20"], "'h2o'"),
        (["--kv_dtype", "int2"], "kv_dtype"),
        (["--kv_budget", "64,4"], "at least 8"),
        (["--keep", "50"], "share of entries"),
        (["--keep", "0.5,0.25"], "give --keep several times"),
        (["--compress", "keydiff(acros=heads)"], "acros"),
        (["--compress", "keydiff", "--compress", "test_bench.Broken"], "Broken.score must return"),
        (["--questions", "long.jsonl"], "long.jsonl, line 1"),
        (["--out_dir", "book.txt/out"], "Cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_is_measured(bench, flags, cause, tmp_path, capsys):
    write_lines(tmp_path / "long.jsonl", [{"context": TEXT * 20, "question": "Why?", "answer": "So."}])
    assert bench(*flags) == 1
    out, err = capsys.readouterr()
    assert not out and cause in err


def test_a_policy_by_import_path_from_flags_and_from_yaml(folder, tmp_path, capsys):
    options = {"kv_cache": "key_norm_policy.KeyNormPolicy", "kv_budget": 16, "kv_dtype": ["int8", "int4"]}
    expected = LLM.load(folder, **options).complete(TEXT, max_new_tokens=12).token_ids
    assert expected != LLM.load(folder).complete(TEXT, max_new_tokens=12).token_ids
    (tmp_path / "c.yaml").write_text(json.dumps(options))
    flags = ["--kv_cache", options["kv_cache"], "--kv_budget", "16", "--kv_dtype", "int8,int4"]
    for given in (flags, ["--config", str(tmp_path / "c.yaml")]):
        assert main(["generate", str(folder), "--prompt", TEXT, "--max_new_tokens", "12", "--json", *given]) == 0
        assert json.loads(capsys.readouterr().out)["token_ids"] == expected


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [("5", "It is 5.", "3.5"), ("1", "1, I think", "1,000"), ("ber", "(ber)", "über"), ("东京", "是东京。", "东")],
)
def test_an_answer_counts_only_as_a_whole_word_or_number(answer, right, wrong):
    query = Query("", [], (answer,), 1)
    assert query.is_answered_by(right) and not query.is_answered_by(wrong)
