"""Settings for every test. The GPU's tests share them, and can run with few libraries."""

import os

import effort  # noqa: F401  It registers the profiles.
import pytest

from anypad import _settings
from anypad._api import calls


def pytest_configure(config):
    # Triton reads this when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = str(int(config.getoption("markexpr") != "gpu"))


@pytest.fixture
def setting(monkeypatch):
    """Changes a setting that is otherwise read from the environment, once, at import."""

    def change(name, value):
        monkeypatch.setattr(_settings, name, value)
        calls.forget()

    yield change
    calls.forget()
