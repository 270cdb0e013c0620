import os

# Each worker has a core. These are read when the libraries load, and child processes inherit them.
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import shlex
import signal
import types

import effort  # noqa: F401  It registers the profiles.
import pytest
from libraries import CONVERTERS, MUTABLE

from anypad import _calls, _cli, _native, _settings


def pytest_configure(config):
    # Triton reads this when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = str(int(config.getoption("markexpr") != "gpu"))


@pytest.fixture
def setting(monkeypatch):
    """Changes a setting that is otherwise read from the environment, once, at import."""

    def change(name, value):
        monkeypatch.setattr(_settings, name, value)
        _calls._calls.clear()

    yield change
    _calls._calls.clear()


@pytest.fixture(params=["native", "portable"])
def engine(request, setting):
    setting("engine", request.param)


@pytest.fixture(params=_native.instruction_sets())
def isa(request, setting):
    setting("isa", request.param)


@pytest.fixture
def native_runs(monkeypatch):
    """The kinds of native job that have run so far."""
    runs = []

    def counted(name, run):
        return lambda *arguments: (runs.append(name), run(*arguments))[1]

    for name in ("Move", "Fold", "Blend"):
        kind = getattr(_native, name)
        monkeypatch.setattr(kind, "run", counted(name, kind.run))
    monkeypatch.setattr(_native, "stack", counted("stack", _native.stack))
    _calls._calls.clear()
    yield runs
    _calls._calls.clear()


@pytest.fixture(params=CONVERTERS)
def asarray(request):
    return CONVERTERS[request.param]


@pytest.fixture(params=MUTABLE)
def mutable(request):
    return CONVERTERS[request.param]


@pytest.fixture(scope="session")
def resnet():
    """A pretrained ResNet-50. Copy it before changing it."""
    import transformers

    return transformers.AutoModel.from_pretrained("microsoft/resnet-50").eval()


@pytest.fixture(scope="session")
def client():
    """Two worker processes on loopback."""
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
