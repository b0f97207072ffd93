"""`litcache bench`, and choosing a cache of one's own from the command line."""

import json
import math

import pytest
import tiny
import torch
import torch.nn.functional as F

from litcache import LLM
from litcache.cli import main

TEXT = "It was on a dreary night of November. " * 10


@pytest.fixture
def bench(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-16")
    return lambda *flags: main(["bench", str(folder), "--text", "book.txt", "--passkeys", "1", *flags])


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
    assert (tmp_path / "out/bench/bench.png").read_bytes().startswith(b"\x89PNG")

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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--tokens", "999"], "only 380 tokens"), (["--kv_cache", "h20"], "'h2o'"), (["--kv_dtype", "int2"], "kv_dtype")],
)
def test_a_mistake_is_named_before_anything_is_measured(bench, flags, cause, capsys):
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
