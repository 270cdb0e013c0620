"""What people expect of any package: a version, types, source and submodules."""

import importlib.metadata
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import anypad

MODULES = [anypad, anypad.nn, anypad.compat, anypad.audit]
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]


def run(code):
    subprocess.run([sys.executable, "-c", inspect.cleandoc(code)], check=True)


def test_the_version_is_the_installed_one():
    assert anypad.__version__ == importlib.metadata.version("anypad")


@pytest.mark.parametrize(
    "public", [*PUBLIC, anypad.audit.Report, anypad.audit.Layer], ids=lambda each: each.__name__
)
def test_inspect_gives_the_true_file_and_line(public):
    lines, first = inspect.getsourcelines(public)
    on_disk = Path(inspect.getsourcefile(public)).read_text().splitlines(keepends=True)
    assert on_disk[first - 1 : first - 1 + len(lines)] == lines
    start = f"{'class' if isinstance(public, type) else 'def'} {public.__name__}"
    assert start in "".join(lines) and public.__doc__.splitlines()[0] in "".join(lines)


@pytest.mark.slow
def test_the_import_changes_nothing_outside_the_package_and_loads_little():
    run("""
        import linecache, os, signal, sys, warnings
        import numpy

        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            hooks = [*sys.meta_path, *sys.path_hooks, sys.excepthook, sys.unraisablehook]
            return handlers, hooks, {**linecache.cache}, {**os.environ}, [*warnings.filters]

        sys.argv[0] = "anypad"
        before, loaded = state(), {*sys.modules}
        import anypad
        anypad.pad([1.0], 1, anypad.Dirichlet(0))
        assert state() == before
        others = {name for name in {*sys.modules} - loaded if name.split(".")[0] != "anypad"}
        packages = {name.split(".")[0] for name in others} - sys.stdlib_module_names
        assert packages <= {"array_api_compat", "numpy"}, packages
        assert not {"numpy.f2py", "numpy.testing", "numpy.ma", "pathlib"} & others
    """)


@pytest.mark.slow
def test_submodules_load_on_first_use():
    run("""
        import sys, anypad
        assert not {"torch", "anypad.nn", "anypad.compat", "anypad.audit"} & {*sys.modules}
        assert {"nn", "compat", "audit", "pad"} <= {*dir(anypad)} and not hasattr(anypad, "nnn")
        assert anypad.compat.numpy_pad([1], 1).tolist() == [0, 1, 0] and "torch" not in sys.modules
        assert anypad.audit.find_seam and anypad.nn is sys.modules["anypad.nn"]
    """)


@pytest.mark.slow
def test_without_pytorch_the_error_names_the_extra_and_help_works():
    run("""
        import pydoc, sys
        sys.modules["torch"] = None
        import anypad, pytest
        with pytest.raises(AttributeError, match=r"anypad\\[torch\\]"):
            anypad.nn
        assert "pad_adjoint" in pydoc.render_doc(anypad)
    """)


@pytest.mark.slow
def test_a_type_checker_infers_the_type_of_each_result():
    path = Path(__file__).with_name("typed_calls.py")
    subprocess.run([sys.executable, "-m", "mypy", path], cwd=path.parents[2], check=True)
