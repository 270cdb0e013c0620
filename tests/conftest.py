import os
import shlex
import signal
import types

import hypothesis
import pytest
from libraries import CONVERTERS, MUTABLE

from anypad import _calls, _cli, _native, _settings

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=100,
    report_multiple_bugs=False,
    # Our fixtures choose a setting, which holds for every example alike.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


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

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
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
