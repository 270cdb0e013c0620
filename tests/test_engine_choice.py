"""Calls reach the native engine. Without these, every other test would pass on the portable one."""

import dask.array as da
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
        (lambda x: pad(x, 1), {"Move"}),
        (lambda x: pad(x, (-1, 9), "reflect"), {"Move"}),
        (lambda x: pad(x[:1, 1:3, 1:5], (0, 1), "wrap", out=x[:, 1:, 1:] * 1), {"Move"}),
        (lambda x: pad(x, 1, ["edge", Pole(2), "wrap"]), {"Move"}),
        (lambda x: pad(x, 1, Dirichlet(1)), {"Move", "Blend"}),
        (lambda x: pad_adjoint(x, 1, "symmetric", axes=(1, 2)), {"Fold"}),
        (lambda x: pad_adjoint(x, 1, axes=(1, 2)), {"Move"}),
        (lambda x: fill_halo(x, 1, "wrap", axes=(1, 2)), {"Move"}),
        (lambda x: anypad.pad_to(x, (4, 8, 8)), {"Move"}),
        (lambda x: pad_batch([x, x[:1]]), {"stack"}),
        (lambda x: compat.torch_pad(x, (1, 1), "circular"), {"Move"}),
    ],
)
@pytest.mark.parametrize("chosen", ["native", "portable"])
def test_arrays_and_tensors(mutable, native_runs, setting, chosen, call, expected):
    setting("engine", chosen)
    call(mutable(VALUES))
    assert set(native_runs) == (expected if chosen == "native" else set())


@pytest.mark.parametrize(
    "call",
    [
        lambda: pad(da.from_array(VALUES, chunks=4), 1, "wrap", axes=2).compute(),
        lambda: pad(xr.DataArray(VALUES), 1),
        lambda: pad(np.ma.array(VALUES), 1),
        lambda: pad(VALUES.astype(">f4"), 1),
        lambda: pad(torch.ones(3, dtype=torch.float8_e5m2), 1),
        lambda: compat.numpy_pad(VALUES, 1, "reflect"),
    ],
)
def test_other_arrays_in_host_memory(native_runs, call):
    call()
    assert "Move" in native_runs


@pytest.mark.parametrize(
    "layer", [nn.ReflectionPad2d(1), nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular")]
)
def test_both_passes_of_a_layer(native_runs, layer):
    y = layer(torch.tensor(VALUES, requires_grad=True))
    assert native_runs == ["Move"]
    y.sum().backward()
    assert native_runs == ["Move", "Fold"]


def test_the_demo_times_the_native_engine(native_runs):
    assert set(demo.race()) == {"anypad", "PyTorch"}
    assert set(native_runs) == {"Move", "Fold"}
