"""Signals and clusters that die: each ends in one line, and leaves nothing."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import distributed
import numpy as np
import pytest
import zarr
from effort import pairs

pytestmark = pytest.mark.slow

LONG = "pad in.zarr out.zarr --width 150 --mode wrap".split()


@pytest.fixture(autouse=True)
def inputs(cli):
    zarr.create_array("in.zarr", data=np.arange(24.0).reshape(4, 6), chunks=(2, 2))


def start(*command, **environment):
    # A job in the background inherits a SIGINT that is ignored.
    script = "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    script += "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    return subprocess.Popen(
        [sys.executable, "-c", script, *command],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )


def wait_for(pattern, process):
    while not list(Path().glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def assert_clean_end(process, status, message):
    (line,) = process.communicate(timeout=120)[1].splitlines()
    assert (process.returncode, message in line, os.listdir()) == (status, True, ["in.zarr"]), line


@pytest.mark.parametrize(
    ("number", "times"), pairs({signal.SIGINT: [200], signal.SIGTERM: [1]}, [1, 200])
)
def test_a_signal_while_it_writes(number, times):
    with start("-m", "anypad", *LONG) as process:
        wait_for(".anypad-*/new/out.zarr/c", process)
        for _ in range(times):
            process.send_signal(number)
            time.sleep(0.005)
        assert_clean_end(process, 130, "anypad: interrupted")


# Typer swallows the first KeyboardInterrupt, and here a second signal comes at the n-th call after
# that. Signals must end up ignored: at exit Python resets any handler, so a third would kill it.
SECOND_SIGNAL = """
import signal, sys
from anypad._cli import commands, main

def count(frame, event, argument):
    global left
    if event in ("call", "c_return"):
        left -= 1
        if left == 0:
            signal.raise_signal(signal.SIGTERM)

def app(*_, **__):
    try:
        signal.raise_signal(signal.SIGTERM)
    except KeyboardInterrupt:
        sys.setprofile(count)
    Doomed()
    return 130

class Doomed:
    def __del__(self):
        raise ValueError

commands.app = app
for n in range(1, 1000):
    left = n
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    status = main([])
    sys.setprofile(None)
    assert (status, signal.getsignal(signal.SIGTERM)) == (130, signal.SIG_IGN), n
    if left > 0:
        sys.exit(0 if n > 10 else "Too few calls were tried.")
sys.exit("The last call was not reached.")
"""


def test_a_second_signal_at_each_step_of_the_end():
    with start("-c", SECOND_SIGNAL) as process:
        lines = set(process.communicate(timeout=120)[1].splitlines())
    assert (process.returncode, lines) == (0, {"anypad: interrupted"})


@pytest.mark.parametrize(
    ("module", "is_script"), [("numpy", True), ("typer", True), ("typer", False), ("zarr", False)]
)
def test_ctrl_c_while_it_starts(tmp_path_factory, module, is_script):
    folder = tmp_path_factory.mktemp("early")
    (folder / f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    script = Path(sys.executable).with_name("anypad")
    with start(
        *([script] if is_script else ["-m", "anypad"]), *LONG, PYTHONPATH=str(folder)
    ) as process:
        assert_clean_end(process, 130, "anypad: interrupted")


@pytest.mark.parametrize(
    ("victim", "status", "message"),
    [
        ("worker", 1, "has had no worker"),
        ("scheduler", 1, "has gone"),
        ("command", 130, "interrupted"),
    ],
)
def test_a_cluster(tmp_path_factory, victim, status, message):
    note = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    common = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        note,
    ]
    options = {"scheduler": ["--port", "0"], "worker": ["--no-nanny", "--nthreads", "1"]}
    processes = {
        name: subprocess.Popen(
            [sys.executable, "-m", f"distributed.cli.dask_{name}", *common, *own],
            stderr=subprocess.DEVNULL,
            cwd=note.parent,
        )
        for name, own in options.items()
    }
    try:
        with distributed.Client(
            scheduler_file=str(note), set_as_default=False, timeout=60
        ) as client:
            client.wait_for_workers(1, timeout=60)
            address = client.scheduler.address
        patience = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}
        with start("-m", "anypad", *LONG, "--scheduler", address, **patience) as command:
            wait_for(".anypad-*/new/out.zarr/c", command)
            command.send_signal(signal.SIGINT) if victim == "command" else processes[victim].kill()
            assert_clean_end(command, status, message)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
