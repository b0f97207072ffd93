"""The manual's examples run, what it names exists, and the reference lists what is public."""

import importlib
import inspect
import operator
import re
from collections import defaultdict
from pathlib import Path

import pytest
import tiny

from litcache import GPT, LLM, Block
from litcache.cli import main
from litcache.compression.methods import KeyDiff
from litcache.kvcache import EvictingKVCache

ROOT = Path(__file__).parents[1]
FOLDERS = (".", "benchmarks", "config_hub", "docs", "extensions")
PAGES = sorted(page for folder in FOLDERS for page in (ROOT / folder).glob("*.md"))
RUN_ELSEWHERE = ("several-devices", "serving")  # by test_parallel.py and test_server.py, in other processes
REFERENCE = (ROOT / "docs/reference.md").read_text()


def examples_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.stem not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples_of(page), names)
    assert isinstance(names["llm"], LLM)


def anchors_of(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {link}")
    assert links and broken == []


def test_the_source_files_that_it_names_exist():
    pattern = r"(?<![\w./])(?:\w+/)+(?!llama)\w+\.(?:py|h|cpp|sh)\b"
    names = {name for page in PAGES for name in re.findall(pattern, page.read_text())}
    roots = (ROOT, ROOT / "litcache", ROOT / "litcache/ops")
    assert names and [name for name in names if not any((root / name).exists() for root in roots)] == []


def test_the_commands_have_the_flags_that_it_gives_them(capsys):
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    flags = defaultdict(set)
    for command, arguments in re.findall(r"\blitcache (\w+)((?: (?!&&|#)[^\s`]+)*)", text):
        if found := re.findall(r" (--[\w.]+)", arguments):
            flags[command].update(found)
    flags.pop("COMMAND")
    assert len(flags) >= 8
    for command, used in flags.items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert used - set(re.findall(r"--[\w.]*\w", capsys.readouterr().out)) == set(), command


@pytest.mark.parametrize("module", re.findall(r"^## `(.+)`", REFERENCE, re.MULTILINE))
def test_the_reference_lists_each_public_name(module):
    section = REFERENCE.split(f"## `{module}`\n")[1].split("\n## ")[0].split("```")[0]
    listed = {
        name for row in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall(r"`(\w+)`", row)
    }
    assert listed == set(importlib.import_module(module).__all__)


class Latest(EvictingKVCache):
    def score(self, entries):
        return entries.positions


def test_each_member_that_the_reference_lists_exists(tokenizer_dir):
    llm = tiny.llm("hybrid", tokenizer_dir)
    reply = llm.complete("Hi", max_new_tokens=1, logprobs=1)
    instances = {
        "`LLM`": llm,
        "`Completion`": reply,
        "`Score`": llm.score("Hi"),
        "`GPT`": llm.model,
        "`Block`": Block(llm.config, 0),
        "`Config`": llm.config,
        "`llm.tokenizer`": llm.tokenizer,
        "A stream": llm.generate("Hi", stream=True),
        "Each of `Completion.logprobs`": reply.logprobs[0],
        "A tool call": llm.complete("Hi", tools=[{"name": "now"}], tool_choice="now").tool_calls[0],
        "The result of `step`": llm.model.step({0: [1]}),
        "A pinned prefix": llm.prefill("Hi there"),
        "`Compressor`": KeyDiff(),
        "`Memory`": llm.memory,
        "`KVCache`": Latest(8),
        "`EvictingKVCache`": Latest(8),
        "`MultiHeadSelfAttention`": llm.model.mha,
    }
    not_members = {"hidden_layers", "mha_kwargs"}  # arguments, which a row mentions
    tables = re.findall(r"\| Members \|\n\|---\|---\|\n(.*?)\n\n", REFERENCE, re.DOTALL)
    checked = set()
    for name, cell in re.findall(r"^\| (.*?) \| (.*) \|$", "\n".join(tables), re.MULTILINE):
        members = set(re.findall(r"`([a-z][\w.]*)[`(]", cell)) - not_members
        for member in members:
            assert name in instances, f"The reference lists members of {name}. Add one to this test."
            operator.attrgetter(member)(instances[name])
            checked.add(name)
    assert checked == set(instances)


@pytest.mark.parametrize(
    "function", [LLM.load, LLM.complete, LLM.score, LLM.prefill, LLM.distribute, GPT.set_kv_caches, GPT.step]
)
def test_the_reference_has_each_signature(function):
    written = re.search(rf"\.{function.__name__}\((.*?)\)\n", REFERENCE, re.DOTALL)[1]
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    assert re.findall(r"(?:^|, |,\s+)(\w+)", written) == names
