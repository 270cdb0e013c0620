"""Imports flow one way."""

import ast
import graphlib
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
LAYERS = [
    *("_native", "_types", "_settings", "_toolkit", "_layout", "_modes", "_arguments", "_plan"),
    *("_fills", "_rules", "_engines", "_backends", "_calls", "_functional", "_sizes"),
    *("compat", "nn", "audit", "_cli", "__main__"),
]


def imports():
    paths = {
        ".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.rglob("*.py*")
    }
    paths = {name.removesuffix(".__init__"): p for name, p in paths.items() if p.suffix != ".pyc"}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in paths:
                wanted = [f"{node.module}.{alias.name}" for alias in node.names]
                found[name] |= {each if each in paths else node.module for each in wanted}
    return found


def test_no_module_imports_from_a_higher_layer():
    def layer(name):
        return len(LAYERS) if name == "anypad" else LAYERS.index(name.split(".")[1])

    graph = imports()
    assert [(a, b) for a in graph for b in graph[a] if layer(b) > layer(a)] == []
    assert "anypad._plan" in graphlib.TopologicalSorter(graph).static_order()  # Raises on a cycle.
