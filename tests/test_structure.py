"""The shape of the source: what keeps it readable for someone who is new to it."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def trees():
    return {str(path.relative_to(ROOT)): ast.parse(path.read_bytes()) for path in (ROOT / "litcache").rglob("*.py")}


def nodes_of(trees, kind):
    return [(path, node) for path, tree in trees.items() for node in ast.walk(tree) if isinstance(node, kind)]


def type_names(tree):
    """Its classes, and its aliases, which are the names in CamelCase that it assigns."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name.lstrip("_")[:1].isupper() and not name.isupper():
                yield name


def test_every_class_has_a_docstring(trees):
    classes = nodes_of(trees, ast.ClassDef)
    assert classes and [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)] == []


def test_no_type_name_is_defined_twice(trees):
    places = defaultdict(list)
    for path, tree in trees.items():
        for name in type_names(tree):
            places[name.lstrip("_")].append(path)
    assert "LLM" in places and {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_protocol_can_hide_an_upward_call(trees):
    bases = [(path, ast.unparse(base)) for path, node in nodes_of(trees, ast.ClassDef) for base in node.bases]
    assert bases and [path for path, base in bases if "Protocol" in base] == []


def test_no_underscore_name_is_imported(trees):
    names = [(path, alias.name) for path, node in nodes_of(trees, ast.ImportFrom) for alias in node.names]
    assert names and [(path, name) for path, name in names if name.startswith("_") and not name.endswith("__")] == []


def test_no_import_circle():
    """Imports inside functions count, and so do those for type checking alone."""
    graph = grimp.build_graph("litcache", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a circle raises, naming its modules
    assert order.index("litcache.errors") < order.index("litcache.api")
