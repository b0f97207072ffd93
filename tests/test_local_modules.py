"""Import paths on the command line find a module in the current folder."""

import sys

import pytest

from litcache.cli import main

METHODS = """
from local_scores import by_norm
from litcache.kvcache import Compressor, EvictingKVCache

class Policy(EvictingKVCache):
    score = by_norm

class Method(Compressor):
    score = by_norm
"""


@pytest.fixture
def generate(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    (tmp_path / "local_methods.py").write_text(METHODS)
    (tmp_path / "local_scores.py").write_text("def by_norm(self, entries): return -entries.keys.norm(dim=-1)")
    (tmp_path / "book.txt").write_text("It was a dark night. " * 4)
    command = ["generate", str(folder), "--prompt_file", "book.txt", "--prompt", "Why?", "--max_new_tokens", "2"]
    yield lambda *flags: main([*command, *flags])
    for name in ("local_methods", "local_scores", "colorsys"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "flags",
    [("--kv_cache", "local_methods.Policy", "--kv_budget", "16"), ("--compress", "local_methods:Method(across=heads)")],
)
def test_a_module_and_its_neighbour_are_found(generate, flags):
    before = list(sys.path)
    assert generate(*flags) == 0
    assert sys.path == before


def test_a_local_file_never_stands_in_for_an_installed_module(generate, tmp_path, capsys):
    (tmp_path / "colorsys.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "local_methods.py").write_text("import colorsys" + METHODS)
    sys.modules.pop("colorsys", None)
    assert generate("--compress", "local_methods.Method") == 0
    assert generate("--compress", "colorsys.Method") == 1
    assert "colorsys.py is not used" in capsys.readouterr().err


def test_what_the_module_lacks_is_named(generate, tmp_path, capsys):
    (tmp_path / "local_scores.py").unlink()
    assert generate("--compress", "local_methods.Method") == 1
    assert "No module named 'local_scores'" in capsys.readouterr().err
