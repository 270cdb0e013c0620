import os

# Each worker has a core. These are read when the libraries load, and child processes inherit them.
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import atexit
import contextlib
import gc
import shlex
import signal
import types
from importlib.metadata import version

import pytest
import torch
from caches import forget_everything
from effort import only
from libraries import CONVERTERS, MUTABLE
from routes import always_planned
from selection import pytest_addoption, pytest_collection_modifyitems  # noqa: F401
from settings import pytest_configure, setting  # noqa: F401

from anypad import _cli, _native
from anypad._api import calls, unplanned
from anypad._engines.native import programs
from anypad._engines.portable import cells

# JAX compiles each operation for each shape, and runs it on a few cells. These flags halve that
# time, and leave XLA's own passes on. XLA aborts on a flag that it does not know.
if version("jaxlib").startswith(("0.8.", "0.9.", "0.10.")):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    )

# At the default of 700, the collector takes a fifth of the time of imports and of tracing.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects live to the end, so no pass needs to visit them.
    atexit.register(gc.unfreeze)  # Triton would report its own as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Gives the test one large block for its frames.

    CPython maps and unmaps memory whenever the stack crosses the end of a block of 16 kB. Tracers
    recurse deeply, and lose a tenth of their time to that. A huge frame gets a block with room.
    """
    run = item.runtest
    item.runtest = lambda: run()
    item.runtest.__code__ = item.runtest.__code__.replace(co_stacksize=1 << 17)
    return (yield)


@pytest.fixture(autouse=True)
def empty_caches(request):
    forget_everything()
    if request.node.get_closest_marker("slow"):  # Only these compile.
        torch.compiler.reset()


@pytest.fixture(params=["default", "planned"])
def route(request):
    with always_planned() if request.param == "planned" else contextlib.nullcontext():
        yield


@pytest.fixture(params=only(["default", "portable"], of=["default", "planned", "portable"]))
def engine(request, setting):  # noqa: F811
    setting("engine", "portable" if request.param == "portable" else "native")
    with always_planned() if request.param == "planned" else contextlib.nullcontext():
        yield


@pytest.fixture(params=_native.instruction_sets())
def isa(request, setting, monkeypatch):  # noqa: F811
    """Small jobs get shuffle tables too, since those are what differs."""
    monkeypatch.setattr(programs, "ROWS_BEFORE_TABLES", 0)
    monkeypatch.setattr(unplanned, "run", lambda *_: None)
    setting("isa", request.param)


@pytest.fixture
def engine_runs(monkeypatch):
    """What has run so far: "native" for each program, "stack", and "portable" for each step."""
    runs = []

    def counted(name, run):
        return lambda *arguments: (runs.append(name), run(*arguments))[1]

    monkeypatch.setattr(_native.Program, "run", counted("native", _native.Program.run))

    def direct(entry, form, x, *arguments, run=_native.Direct.run):
        y, is_tracked = run(entry, form, x, *arguments), getattr(x, "requires_grad", False)
        if y is not None and not (is_tracked and torch.is_grad_enabled()):
            runs.append("native")
        return y

    monkeypatch.setattr(_native.Direct, "run", direct)
    monkeypatch.setattr(unplanned, "run", lambda *_: None)
    monkeypatch.setattr(_native, "stack", counted("stack", _native.stack))
    for name in ("cells", "spread"):
        monkeypatch.setattr(cells, name, counted("portable", getattr(cells, name)))
    calls.forget()
    return runs


@pytest.fixture(params=CONVERTERS)
def asarray(request):
    return CONVERTERS[request.param]


@pytest.fixture(params=MUTABLE)
def mutable(request):
    return CONVERTERS[request.param]


@pytest.fixture
def inductor():
    """PyTorch 2.13 may load a convolution's backward pass that was built for other sizes."""
    import torch._inductor.config

    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture(scope="session")
def resnet():
    """A pretrained ResNet-50. Copy it before changing it."""
    import transformers

    return transformers.AutoModel.from_pretrained("microsoft/resnet-50").eval()


@pytest.fixture
def client():
    """Two worker processes on loopback. Left idle, they would take a sixth of a core."""
    import distributed

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs commands in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def ok(*parts):
        status, output = _cli.main(shlex.split(" ".join(parts))), capfd.readouterr()
        assert status == 0, output.err
        return output

    def fails(command):
        before = files()
        assert _cli.main(shlex.split(command)) != 0
        assert files() == before
        (line,) = capfd.readouterr().err.splitlines()
        return line

    return types.SimpleNamespace(ok=ok, fails=fails)
