"""What needs an interpreter of its own: imports, forks and environment variables."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from anypad import _native, _settings

TESTS = Path(__file__).parent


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


@pytest.mark.slow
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


@pytest.mark.parametrize("text", ["1", "1,1", " 1 , 4"])
def test_the_default_threads_respect_openmp(text):
    assert run("import anypad; print(anypad.get_num_threads())", OMP_NUM_THREADS=text) == "1"


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "800000 100000"}, 1),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 64),
        ("", {}, 64),
    ],
)
def test_the_default_threads_respect_a_containers_quota(
    tmp_path, monkeypatch, groups, files, threads
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(_native, "count_cores", lambda: 64)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    assert _settings.default_threads(str(tmp_path)) == threads


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the affinity of threads")
def test_threads_are_not_confined_to_the_core_that_openmp_binds():
    source = """
        import os, threading, numpy as np, torch, anypad
        print(anypad.get_num_threads(), end=" ")
        before = set(os.listdir("/proc/self/task"))
        anypad.set_num_threads(2)
        caller = threading.Thread(target=anypad.pad, args=(np.ones((999, 999)), 1))
        caller.start()
        caller.join()
        (helper,) = set(os.listdir("/proc/self/task")) - before - {str(caller.native_id)}
        print(len(os.sched_getaffinity(int(helper)) | os.sched_getaffinity(0)))
    """
    unbound = run("import anypad; print(anypad.get_num_threads())", OMP_NUM_THREADS="999")
    bound = run(source, OMP_NUM_THREADS="999", OMP_PROC_BIND="true")
    assert bound == f"{unbound} {len(os.sched_getaffinity(0))}"


@pytest.mark.parametrize(
    "call",
    [
        "pad(x, 1, 'wrap')",
        "pad_adjoint(x, 1, 'wrap')",
        "fill_halo(x, 60, Dirichlet(1))",
        "pad_batch([x, x[1:]])",
    ],
)
def test_the_interpreter_exits_while_a_daemon_thread_pads(call):
    assert (
        run(f"""
        import threading, time, numpy as np
        from anypad import *
        x, started = np.ones((1000, 1000)), threading.Event()

        def work():
            while True:
                {call}
                started.set()

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        print(started.wait(60))
    """)
        == "True"
    )


@pytest.mark.slow
def test_calls_go_on_without_pytorchs_private_names():
    assert (
        run("""
        import sys, torch, anypad
        from anypad import _native

        runs, move = [], _native.Program.run
        _native.Program.run = lambda *arguments: (runs.append(1), move(*arguments))[1]
        names = "_are_functorch_transforms_active _len_torch_dispatch_stack _has_storage"
        places = [(torch._C, name) for name in [*names.split(), "DispatchKey"]]
        places += [(torch._C, "_dispatch_tls_is_dispatch_key_included"), (None, None)]
        for place, name in places:
            loaded = [m for m in sys.modules if m.startswith("anypad._backends.torch")]
            for module in loaded:
                del sys.modules[module]
                vars(anypad._backends).pop(module.rpartition(".")[2], None)
            kept = place and vars(place).pop(name)
            anypad.pad(torch.ones(1), 0)  # This looks them up, and PyTorch itself needs them back.
            if place:
                setattr(place, name, kept)
            runs.clear()
            x = torch.tensor([1.0, 2.0], requires_grad=True)
            y = anypad.fill_halo(anypad.pad(x, 1).detach(), 1, "wrap")
            anypad.pad(x, (1, 0), "edge").sum().backward()
            assert (y.tolist(), x.grad.tolist()) == ([2, 1, 2, 1], [2, 1]), name
            print(int(bool(runs)), end="")
    """)
        == "000001"
    )


@pytest.mark.slow
def test_dasks_array_expressions():
    """The setting is read at import, so Dask's tests run again in a process of their own."""
    files = [
        TESTS.parent / f"core/test_{name}.py"
        for name in ("values", "sizes", "differential", "windows")
    ]
    files += [TESTS / "test_dask.py", TESTS.parent / "shards/test_overlap.py"]
    options = ["-q", "-k", "dask", "-m", "not slow", "--hypothesis-profile=quick"]
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-m", "pytest", *options, *files], env=environment, check=True)
