"""Calls reach the native engine. Without these, every other test would pass on the portable one."""

import numpy as np
import pytest
import torch
import xarray as xr
from jobs import distinct

import anypad
from anypad import Dirichlet, Pole, compat, fill_halo, nn, pad, pad_adjoint, pad_batch
from examples import demo

VALUES = distinct((2, 4, 6), dtype="float32")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: pad(x, 1), "native"),
        (lambda x: pad(x, (-1, 9), "reflect"), "native"),
        (lambda x: pad(x[:1, 1:3, 1:5], (0, 1), "wrap", out=x[:, 1:, 1:] * 1), "native"),
        (lambda x: pad(x, 1, ["edge", Pole(2), "wrap"]), "native"),
        (lambda x: pad(x, 1, Dirichlet(1)), "native"),
        (lambda x: pad_adjoint(x, 1, "symmetric", axes=(1, 2)), "native"),
        (lambda x: pad_adjoint(x, 1, axes=(1, 2)), "native"),
        (lambda x: fill_halo(x, 1, "wrap", axes=(1, 2)), "native"),
        (lambda x: pad(x, 2, ["mean", "linear_ramp", Dirichlet(VALUES[0, :, :1])]), "native"),
        (lambda x: pad(x + 1j, 1, ["extrapolate", Pole(2, sign=-1), "wrap"]), "native"),
        (lambda x: pad_adjoint(x, (1, 0), ["mean", "linear_ramp", "antireflect"]), "native"),
        (lambda x: anypad.window(x, (-3, 3, 9), 2, ["mean", "extrapolate", "wrap"]), "native"),
        (lambda x: anypad.pad_to(x, (4, 8, 8)), "native"),
        (lambda x: pad_batch([x, x[:1]]), "stack"),
        (lambda x: compat.torch_pad(x, (1, 1), "circular"), "native"),
    ],
)
@pytest.mark.parametrize("chosen", ["native", "portable"])
def test_arrays_and_tensors(mutable, engine_runs, setting, chosen, call, expected):
    setting("engine", chosen)
    call(mutable(VALUES))
    assert set(engine_runs) <= {"portable"} if chosen == "portable" else engine_runs == [expected]


@pytest.mark.parametrize(
    "call",
    [
        lambda: pad(xr.DataArray(VALUES), 1),
        lambda: pad(np.ma.array(VALUES), 1),
        lambda: pad(VALUES.astype(">f4"), 1),
        lambda: pad(torch.ones(3, dtype=torch.float8_e5m2), 1),
        lambda: compat.numpy_pad(VALUES, 1, "reflect"),
    ],
)
def test_other_arrays_in_host_memory(engine_runs, call):
    call()
    assert set(engine_runs) == {"native"}


@pytest.mark.parametrize(
    "layer", [nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular")]
)
def test_both_passes_of_a_layer(engine_runs, layer):
    y = layer(torch.tensor(VALUES, requires_grad=True))
    assert engine_runs == ["native"]
    y.sum().backward()
    assert engine_runs == ["native", "native"]


@pytest.mark.slow
def test_the_demo_times_the_native_engine(engine_runs):
    assert set(demo.race()) == {"anypad", "PyTorch"}
    assert set(engine_runs) == {"native"}
