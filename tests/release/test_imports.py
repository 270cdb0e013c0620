"""Imports flow one way, engines know no single mode, and private names stand in one file each."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
LAYERS = [
    *(
        "_native",
        "_version",
        "_migrations",
        "_symbolic",
        "_types",
        "_checks",
        "_settings",
    ),
    *(
        "_packing",
        "_georeferences",
        "_toolkit",
        "_layout",
        "_spec",
        "_steps",
        "_engines",
        "_backends",
        "_api",
    ),
    *("compat", "nn", "audit", "_cli", "__main__"),
]
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "anypad").rglob("*.py*")
    if path.suffix != ".pyc"
}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}


def imported_names(tree):
    """Each dotted name that is imported, at any depth of the module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_modules(tree):
    names = [name for name in imported_names(tree) if name.partition(".")[0] == "anypad"]
    return {name if name in TREES else name.rpartition(".")[0] for name in names}


def imports_from_above(name, tree):
    def layer(name):
        return len(LAYERS) if name == "anypad" else LAYERS.index(name.split(".")[1])

    return [other for other in our_modules(tree) if layer(other) > layer(name)]


def test_no_module_imports_from_a_higher_layer():
    assert {name: found for name in TREES if (found := imports_from_above(name, TREES[name]))} == {}
    graph = {name: our_modules(tree) for name, tree in TREES.items()}
    # The one cycle: a traced call defines operators, whose bodies are eager calls.
    graph["anypad._api.calls"].remove("anypad._api.operators")
    assert (
        "anypad._spec.plan" in graphlib.TopologicalSorter(graph).static_order()
    )  # Raises on a cycle.


@pytest.mark.parametrize(
    "line",
    [
        "import anypad",
        "import anypad.nn as x",
        "from anypad import nn",
        "from anypad.nn import Pad",
    ],
)
def test_each_form_of_import_is_seen(line):
    assert imports_from_above("anypad._spec.plan", ast.parse(f"def late():\n    {line}"))


def test_no_engine_or_backend_knows_a_single_mode():
    """They see the kinds of mode, the cycles that modes are made of, and modes as opaque text.

    Only the rules for labels and for packed numbers choose among modes, before any is planned.
    And two files ask whether a mode is one of PyTorch's own.
    """
    rules = {f"anypad._backends.xarray.{name}" for name in ("dataset", "fields", "globe", "labels")}
    rules |= {"anypad._backends.packed", "anypad._backends.operands"}
    rules |= {f"anypad._backends.torch.{name}" for name in ("accelerated", "exported")}
    known = {
        module
        for name, tree in TREES.items()
        if name.startswith(("anypad._engines", "anypad._backends")) and name not in rules
        for module in our_modules(tree)
        if module.startswith("anypad._spec.modes")
    }
    kinds = "base", "conditions", "pytrees", "text"
    assert known == {f"anypad._spec.modes.{name}" for name in kinds}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names():
    """What anypad itself defines or assigns, and what Python's manual documents."""
    names = {"_replace", "_exit", *[part for name in TREES for part in name.split(".")]}
    for node in [node for tree in TREES.values() for node in ast.walk(tree)]:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "id", getattr(node, "attr", "")))
    return names - {"_meta", "_parameters"}  # These we define only to override Dask's.


def foreign_private_names(tree, defined):
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} - defined
    imported = [name for name in imported_names(tree) if not name.startswith(("anypad", "_anypad"))]
    return set(filter(is_private, used | {part for name in imported for part in name.split(".")}))


def test_private_names_of_other_libraries_stand_in_their_own_files():
    defined = defined_names()
    users = {name for name, tree in TREES.items() if foreign_private_names(tree, defined)}
    assert users == {
        f"anypad._backends.{name}.private" for name in ("numpy", "torch", "dask", "xarray")
    }
