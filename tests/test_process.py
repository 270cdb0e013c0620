"""What needs an interpreter of its own: imports, forks and environment variables."""

import os
import subprocess
import sys
import textwrap

import pytest


def run(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    return done.stdout.strip() + done.stderr * bool(done.returncode)


def test_no_other_array_library_is_imported():
    assert (
        run("""
        import sys, anypad, anypad.compat
        anypad.pad([1.0, 2.0], 1, "mean")
        print([*{"torch", "jax", "dask", "xarray", "triton"} & {*sys.modules}])
    """)
        == "[]"
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_pads_after_its_parent():
    assert (
        run("""
        import os, numpy as np, anypad
        anypad.set_num_threads(3)
        x = np.random.rand(200, 100, 100)
        is_right = lambda x: np.array_equal(anypad.pad(x, 2, "wrap"), np.pad(x, 2, "wrap"))

        def fork():
            assert is_right(x)
            if os.fork() == 0:
                os._exit(not is_right(x))
            return os.wait()[1]

        alone = fork()
        import torch
        torch.set_num_threads(3)
        x = torch.from_numpy(x)
        x.sum()
        print(alone, fork(), end=" ")
        loader = torch.utils.data.DataLoader(
            [x] * 4, None, collate_fn=is_right, num_workers=2, multiprocessing_context="fork"
        )
        print(all(loader))
    """)
        == "0 0 True"
    )


@pytest.mark.parametrize("name", ["ANYPAD_ENGINE", "ANYPAD_ISA"])
def test_a_bad_setting_is_named(name):
    assert f"ValueError: {name} is 'fast'" in run("import anypad", **{name: "fast"})


def test_the_default_threads_respect_openmp():
    assert run("import anypad; print(anypad.get_num_threads())", OMP_NUM_THREADS="1") == "1"
