"""What someone who knows LitGPT meets: docs/from-litgpt.md, and the names that say what to use instead."""

import re

import pytest
import tiny
import torch.nn.functional as F
from test_docs import ROOT, examples_of
from torch import tensor

from litcache import LLM, LitCacheError
from litcache.cli import main

PAGE = "docs/from-litgpt.md"

# Those of LitGPT 0.5.13.
SHARED_COMMANDS = """chat evaluate finetune finetune_adapter finetune_adapter_v2 finetune_full finetune_lora generate
    generate_sequentially generate_tp serve"""
OTHER_COMMANDS = """convert_from_litgpt convert_pretrained_checkpoint convert_to_litgpt download
    generate_adapter generate_adapter_v2 generate_full generate_speculatively merge_lora pretrain validate"""


@pytest.mark.parametrize("command", OTHER_COMMANDS.split())
def test_a_command_that_we_lack_says_what_to_use(command, capsys):
    assert main([command, "some/model"]) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith(f"litcache: {command} is a command of LitGPT")
    remedies = re.findall(r"`litcache (\w+)([^`]*)`", err)
    assert remedies
    for remedy, flags in remedies:
        with pytest.raises(SystemExit):
            main([remedy, "--help"])
        assert set(re.findall(r"--\w+", flags)) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("generate --checkpoint_dir x", "as MODEL"),
        ("generate --compile true", "Leave it out"),
        ("generate --speculative_k 3", "--draft_tokens"),
        ("chat --multiline true", "--prompt_file"),
        ("serve --openai_spec true", "always has"),
        ("finetune --data JSON --data.json_path x", "--data FILE"),
        ("finetune --data.val_split_fraction 0.1", "Use --val_split_fraction"),
        ("finetune --train.max_tokens 9", "--train.max_steps"),
        ("export --speculative_k 3", "--help lists"),
    ],
)
def test_an_option_that_we_lack_says_what_to_use(line, advice, capsys):
    assert main(line.split()) == 1
    assert advice in capsys.readouterr().err


def test_the_cache_methods_say_what_to_use_and_change_nothing():
    model = tiny.model("dense")
    memory = model.set_kv_caches()
    model.step({0: [1, 2]})
    with pytest.raises(LitCacheError, match=r"set_kv_caches\(.*step\("):
        model.set_kv_cache(batch_size=1, device="cpu")
    with pytest.raises(LitCacheError, match=r"clear_kv_caches\("):
        model.clear_kv_cache()
    assert memory.length(0) == 2


def test_the_page_has_every_command():
    table = (ROOT / PAGE).read_text().split("| `litgpt` |")[1].split("\n\n")[0]
    first_cells = " ".join(line.split("|")[1] for line in table.splitlines())
    assert set(re.findall(r"`(\w+)`", first_cells)) == {*SHARED_COMMANDS.split(), *OTHER_COMMANDS.split()}


def test_export_stands_in_for_convert_from_litgpt(tmp_path):
    from transformers import AutoModelForCausalLM

    folder, ids = ROOT / "tests/fixtures/litgpt/Llama-3.2-1B", [1, 2, 3]
    assert main(["export", str(folder), "--out_dir", str(tmp_path / "out"), "--precision", "32-true"]) == 0
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tensor([ids])).logits[0]
    tiny.assert_close(theirs, tiny.uncached(LLM.load(folder, precision="32-true").model, ids))


def test_the_trainer_changes_the_model_that_replies_and_is_saved(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples_of(PAGE).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)), names)
    llm, ids = names["llm"], names["rows"][0].tolist()
    before, after, saved = (
        tiny.uncached(made.model, ids[:-1])
        for made in (LLM.load(folder, distribute=None), llm, LLM.load("out/trained", distribute=None))
    )
    assert F.cross_entropy(after, tensor(ids[1:])) < F.cross_entropy(before, tensor(ids[1:])) - 0.01
    tiny.assert_close(saved, after)
    assert llm.complete(ids, max_new_tokens=4, ignore_eos=True).token_ids == tiny.greedy(llm.model, ids, 4)
