"""Each test here runs on a GPU under `make test-gpu`, and on the CPU's likeness of one otherwise.

They need no library but PyTorch, Triton, JAX and CuPy, so that they run where a GPU is.
"""

import importlib
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from settings import pytest_configure, setting  # noqa: F401

from anypad._api import direct_tensors
from anypad._backends.torch import backend, eager, toolkit

jax.config.update("jax_enable_x64", True)
DEFAULT_TENSORS = pytest.param("default_tensors", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def tensors(device, monkeypatch, setting):  # noqa: F811
    """Tensors with no Triton. Those on the CPU are sent the way that CUDA's go."""
    setting("engine", "native")
    monkeypatch.setattr(eager, "_runs_triton", lambda device: False)
    if device == "cpu":
        for module in (backend, eager, toolkit):
            monkeypatch.setattr(module, "is_accelerated", lambda x: True)
        monkeypatch.setattr(direct_tensors, "_access", direct_tensors._shape_of)
        monkeypatch.setattr(eager.EagerBackend, "exporter", lambda self, x: None)

    def get(y):
        assert y.device.type == device
        return y.detach().cpu().numpy()

    return SimpleNamespace(put=lambda x: torch.tensor(np.array(x), device=device), get=get)


@pytest.fixture
def default_tensors(device):
    return SimpleNamespace(
        put=lambda x: torch.tensor(np.array(x), device=device), get=lambda y: y.cpu().numpy()
    )


@pytest.fixture
def cupy_arrays(device, monkeypatch):
    if device == "cpu":
        for name, module in importlib.import_module("cupy_stand_in").MODULES.items():
            monkeypatch.setitem(sys.modules, name, module)
    cupy = importlib.import_module("cupy")
    return SimpleNamespace(put=lambda x: cupy.asarray(np.array(x)), get=cupy.ndarray.get)


@pytest.fixture
def jax_arrays(device):
    place = jax.devices(device)[0]

    def get(y):
        assert y.devices() == {place}
        return np.asarray(y)

    return SimpleNamespace(put=lambda x: jax.device_put(np.array(x), place), get=get)


@pytest.fixture(params=["tensors", DEFAULT_TENSORS, "cupy_arrays", "jax_arrays"])
def arrays(request, device):
    """`put` sends NumPy's values to the device, and `get` fetches a result that must be there."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["tensors", "cupy_arrays"])
def mutable_arrays(request, device):
    return request.getfixturevalue(request.param)
