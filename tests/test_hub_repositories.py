"""Revisions, subfolders and adapters by id, from a stand-in for the hub on the loopback interface."""

import json
import shutil

import huggingface_hub
import pytest
import tiny
import torch
from hub_stand_in import Hub, serving
from huggingface_hub import constants
from safetensors.torch import load_file
from test_adapters import adapt, load
from tiny import assert_close, edit_json

from litcache import LLM, LitCacheError
from litcache.cli import main

IDS = tiny.tokens(9)


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, tokenizer_dir, monkeypatch):
    hub = Hub(tmp_path / "served", plain_404=request.param == "mirror")
    for seed, revision in enumerate(("main", "v1")):
        llm = tiny.llm("dense", tokenizer_dir)
        tiny.randomize(llm.model, seed)
        llm.save(hub.folder("test/base", revision))
    with serving(hub, tmp_path / "cache", monkeypatch):
        yield hub


def logits(model, **options):
    return tiny.uncached(load(model, **options).model, IDS)


def test_a_revision_is_loaded_and_an_adapter_remembers_it(hub, tmp_path):
    expected = logits(hub.folder("test/base", "v1"))
    assert not torch.allclose(logits("test/base"), expected)
    assert_close(logits("test/base", revision="v1"), expected)
    assert main(["export", "test/base", "--revision", "v1", "--out_dir", str(tmp_path / "copy")]) == 0
    assert_close(logits(tmp_path / "copy"), expected)

    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": "Cold soup.", "completion": "bad"}]))
    hub.asked.clear()
    flags = ["--data", str(tmp_path / "rows.json"), "--train.max_steps", "1", "--out_dir", str(tmp_path / "lora")]
    assert main(["finetune", "test/base", "--revision", "v1", "--eval.max_new_tokens", "0", *flags]) == 0
    assert json.loads((tmp_path / "lora/adapter_config.json").read_text())["revision"] == "v1"
    assert_close(logits(tmp_path / "lora"), logits(hub.folder("test/base", "v1"), adapter=tmp_path / "lora"))
    assert hub.asked == []


def test_a_wrong_revision_is_named(hub):
    with pytest.raises(LitCacheError, match="revision 'v9'"):
        LLM.load("test/base", revision="v9")
    with pytest.raises(LitCacheError, match="revision must name"):
        LLM.load("test/base", revision="../v1")
    with pytest.raises(LitCacheError, match="revision is for a Hugging Face id"):
        LLM.load(hub.folder("test/base"), revision="v1")


@pytest.mark.parametrize("subfolder", ["", "/runs/last"])
def test_an_adapter_by_id_is_the_same_as_its_folder(hub, subfolder, tmp_path):
    served = hub.folder("test/lora") / subfolder.lstrip("/")
    own_template = tiny.write_tokenizer(tmp_path / "tokenizer", template="Question: {{ messages[0].content }}")
    adapt(load("test/base", tokenizer_dir=own_template)).save(served)
    if subfolder:
        torch.save(load_file(served / "adapter_model.safetensors"), served / "adapter_model.bin")
        (served / "adapter_model.safetensors").unlink()

    def reply(model, **options):
        completion = load(model, **options).complete("Hi", max_new_tokens=2, logprobs=0)
        return completion.prompt_tokens, completion.logprobs

    expected = reply(served)
    assert expected[0] == len("Question: Hi")
    assert reply("test/lora" + subfolder) == expected
    hub.asked.clear()
    assert reply("test/base", adapter="test/lora" + subfolder) == reply("test/lora" + subfolder) == expected
    assert hub.asked == []


def test_a_merged_model_beside_its_adapter_is_not_adapted_twice(hub, tmp_path):
    llm = adapt(load("test/base"))
    llm.save(tmp_path / "lora")
    for name in ("test/both", "test/orphan"):
        assert main(["export", str(tmp_path / "lora"), "--out_dir", str(hub.folder(name))]) == 0
        shutil.copytree(tmp_path / "lora", hub.folder(name), dirs_exist_ok=True)
    edit_json(hub.folder("test/orphan") / "adapter_config.json", base_model_name_or_path="/elsewhere/base")
    assert_close(logits("test/both"), tiny.uncached(llm.model, IDS))
    with pytest.warns(UserWarning, match="runs without the adapter.*no longer there"):
        assert_close(logits("test/orphan"), tiny.uncached(llm.model, IDS))


def test_a_stray_adapter_config_needs_the_network_only_once(hub):
    (hub.folder("test/base") / "adapter_config.json").write_text("{}")
    assert_close(logits("test/base"), logits(hub.folder("test/base")))
    hub.asked.clear()
    LLM.load("test/base")
    assert hub.asked == []


def test_an_adapter_that_carries_its_base(hub):
    llm = adapt(tiny.llm("dense"))
    llm.save(hub.folder("test/whole"))
    assert_close(logits("test/whole"), tiny.uncached(llm.model, IDS))


def test_offline_is_given_as_the_cause(hub, monkeypatch):
    class AsInOlderClients(huggingface_hub.errors.LocalEntryNotFoundError, ValueError):
        pass

    def offline(*_, **__):
        raise AsInOlderClients("outgoing traffic has been disabled")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(LitCacheError, match="HF_HUB_OFFLINE is set"):
        LLM.load("test/base")
