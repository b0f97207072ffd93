"""GGUF files by id and tag, from a stand-in for the hub on the loopback interface."""

import json

import gguf_cases
import pytest
import tiny
import torch
from gguf_writer import convert
from hub_stand_in import Hub, serving
from test_adapters import adapt
from test_hub_repositories import IDS, logits

from litcache import LLM, LitCacheError
from litcache.checkpoint.gguf.choosing import models_among, with_tag


class ListingHub(Hub):
    """Also lists a repository's files."""

    def answer(self, path):
        repository, is_listing, rest = path.removeprefix("/api/models/").partition("/tree/")
        folder = self.folder(repository, rest.partition("?")[0])
        if not is_listing or not folder.is_dir():
            return super().answer(path)
        self.asked.append(path)
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        return 200, {}, json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]).encode()


@pytest.fixture(params=["hub", "mirror"])
def served(request, tmp_path, tokenizer_dir, monkeypatch):
    hub = ListingHub(tmp_path / "served", plain_404=request.param == "mirror")
    tiny.llm("dense", tokenizer_dir).save(hub.folder("test/base"))
    content = convert("llama", gguf_cases.make("llama"))
    for revision, name in (("main", "m-Q4_K_M.gguf"), ("main", "m-Q8_0.gguf"), ("v1", "m-Q4_K_M.gguf")):
        hub.folder("test/m-GGUF", revision).mkdir(parents=True, exist_ok=True)
        content.tensors["output_norm.weight"] = torch.randn(40)
        content.write(hub.folder("test/m-GGUF", revision) / name)
    (hub.folder("test/m-GGUF") / "BF16").mkdir()
    content.write(hub.folder("test/m-GGUF") / "BF16/m-BF16.gguf", split_max_tensors=40)
    (hub.folder("test/m-GGUF") / "mmproj-Q8_0.gguf").touch()
    with serving(hub, tmp_path / "cache", monkeypatch):
        yield hub


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}


def test_only_the_chosen_file_is_fetched_and_only_once(served):
    folder = served.folder("test/m-GGUF")
    assert torch.equal(logits("test/m-GGUF:q4_k_m"), logits(folder / "m-Q4_K_M.gguf"))
    assert fetched(served) == {"m-Q4_K_M.gguf"}
    assert torch.equal(logits("test/m-GGUF/m-Q8_0.gguf"), logits(folder / "m-Q8_0.gguf"))
    served.asked.clear()
    assert torch.equal(logits("test/m-GGUF:BF16"), logits(folder / "BF16"))
    assert fetched(served) == {"m-BF16-00001-of-00002.gguf", "m-BF16-00002-of-00002.gguf"}

    served.asked.clear()
    for name in (":Q4_K_M", ":Q8_0", ":BF16", "/m-Q4_K_M.gguf", "/BF16:BF16"):
        LLM.load("test/m-GGUF" + name, distribute=None)
    assert served.asked == []


def test_an_adapter_remembers_the_tag_and_the_revision(served, tmp_path):
    expected = logits(served.folder("test/m-GGUF", "v1") / "m-Q4_K_M.gguf")
    assert not torch.equal(logits("test/m-GGUF:Q4_K_M"), expected)
    assert torch.equal(logits("test/m-GGUF:Q4_K_M", revision="v1"), expected)
    llm = adapt(LLM.load("test/m-GGUF:Q4_K_M", revision="v1"))
    llm.save(tmp_path / "lora")
    tiny.assert_close(logits(tmp_path / "lora"), tiny.uncached(llm.model, IDS))


def test_wrong_names_are_explained(served):
    (served.folder("test/m-GGUF") / "other-Q8_0.gguf").touch()
    for name, words in {
        "test/m-GGUF": "with one of: BF16, Q4_K_M, Q8_0",
        "test/m-GGUF:Q4_K": "It has: BF16, Q4_K_M, Q8_0",
        "test/m-GGUF:Q8_0": "such as test/m-GGUF/m-Q8_0.gguf",
        "test/m-GGUF/absent.gguf": "absent.gguf|neither a folder",
        "test/base:Q8_0": "no GGUF files",
        "test/absent:Q8_0": "neither a folder nor a model",
    }.items():
        with pytest.raises(LitCacheError, match=words):
            LLM.load(name)
    served.asked.clear()
    for name in ("absent.gguf", "models/absent.gguf", "./a/b/absent.gguf"):
        with pytest.raises(LitCacheError, match="There is no file"):
            LLM.load(name)
    assert served.asked == []


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("hf.co/test/m-GGUF:Q4_K_M", "test/m-GGUF:Q4_K_M"),
        ("https://huggingface.co/test/m-GGUF/blob/main/m-Q8_0.gguf", "test/m-GGUF/m-Q8_0.gguf"),
        ("https://huggingface.co/test/m-GGUF/resolve/main/m-Q8_0.gguf?download=true", "test/m-GGUF/m-Q8_0.gguf"),
        ("https://huggingface.co/test/base/tree/main", "test/base"),
    ],
)
def test_a_web_address_is_answered_with_the_name_to_give(address, name, served):
    with pytest.raises(LitCacheError, match=f"Give {name} instead"):
        LLM.load(address)
    LLM.load(name, distribute=None)


@pytest.mark.parametrize(("option", "remedy"), [("adapter", "PEFT folder"), ("tokenizer_dir", "has a tokenizer.json")])
def test_a_gguf_file_in_place_of_a_folder_is_refused_before_it_is_fetched(option, remedy, served):
    path = served.folder("test/m-GGUF") / "m-Q8_0.gguf"
    for name in (path, "test/m-GGUF:Q8_0"):
        with pytest.raises(LitCacheError, match=remedy):
            LLM.load(path, **{option: name})
    assert served.asked == []


def test_a_tag_is_a_whole_word():
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.Q4_K.gguf", "m-IQ4_XS.gguf", "m-bf16.gguf", "m-f16.gguf"]
    models = models_among([*names, "README.md", "mmproj-F16.gguf"])
    for tag, name in zip(("Q4_K_M", "UD-Q4_K_M", "Q4_K", "IQ4_XS", "BF16", "F16"), names, strict=True):
        assert with_tag(models, tag) == [name]
    assert with_tag(models, "Q4_XS") == with_tag(models, "Q4") == []
