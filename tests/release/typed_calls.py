"""What a type checker must infer in a user's code. test_habits.py runs mypy on it."""

from typing import Any, assert_type

import jax
import numpy as np
import torch
import xarray as xr
import zarr
from matplotlib.figure import Figure
from numpy.typing import NDArray

import anypad


def on_tensors(x: torch.Tensor, model: torch.nn.Sequential) -> None:
    assert_type(anypad.pad(x, 1, [anypad.Pole(-1), "circular"], out=x), torch.Tensor)
    assert_type(anypad.pad_adjoint(x, 1), torch.Tensor)
    assert_type(anypad.unpad(x, {-1: (1, 2)}), torch.Tensor)
    assert_type(anypad.fill_halo(x, 1, anypad.Sides("edge", 3)), torch.Tensor)
    assert_type(anypad.window(x, 0, (2, 3)), torch.Tensor)
    assert_type(anypad.map_overlap(torch.relu, x, 1), torch.Tensor)
    assert_type(anypad.map_overlap(lambda b: b["u"], {"u": x}, 1, {"u": "wrap"}), Any)
    assert_type(anypad.pad(x, 1, anypad.Linear([[2, -1]])), torch.Tensor)
    assert_type(anypad.pad(x, 1, anypad.Robin(x, 1, 0, degree=2)), torch.Tensor)
    assert_type(anypad.pad_to(x, 4)[0], torch.Tensor)
    assert_type(anypad.pad_batch([x, x])[0], torch.Tensor)
    assert_type(anypad.pad_with_constant(x, [(1, 1)], 0), torch.Tensor)
    assert_type(anypad.pad_with_reflection(x, [(1, 1)]), torch.Tensor)
    assert_type(anypad.pad_with_replication(x, [(1, 1)]), torch.Tensor)
    assert_type(anypad.pad_with_circular(x, [(1, 1)]), torch.Tensor)
    assert_type(anypad.compat.torch_pad(x, (1, 1)), torch.Tensor)
    assert_type(anypad.nn.convert(model, "circular"), torch.nn.Sequential)
    anypad.nn.run_batch(model, [x, x], args=(1,), kwargs={"scale": 2})
    assert_type(anypad.nn.stream(model, axis=2).latency, int | None)
    assert_type(anypad.audit.audit(model, x.shape).plot(), Figure)


def on_others(a: NDArray[np.float32], b: jax.Array, c: xr.DataArray, d: xr.Dataset) -> None:
    assert_type(anypad.pad(a, 1), NDArray[np.float32])
    assert_type(anypad.window(a, 0, 1), NDArray[np.float32])
    assert_type(anypad.pad(b, 1), jax.Array)
    assert_type(anypad.pad(c, {"lat": 1}), xr.DataArray)
    assert_type(anypad.pad(d, 1, axes="lat"), xr.Dataset)


def on_what_becomes_numpys(stored: zarr.Array[Any], numbers: list[int]) -> None:
    assert_type(anypad.pad(numbers, 1), NDArray[Any])
    assert_type(anypad.pad([[1, 2], [3, 4]], 1), NDArray[Any])
    assert_type(anypad.pad_batch([numbers, numbers])[0], NDArray[Any])
    assert_type(anypad.window(numbers, 0, 1), NDArray[Any])
    assert_type(anypad.window(stored, 0, 1), NDArray[Any])


def on_mixed_arguments(x: torch.Tensor, model: torch.nn.Sequential) -> None:
    widths, modes = {0: 1, 1: (1, 2)}, {0: anypad.Pole(1), 1: "circular"}
    listed = [anypad.Pole(1), "circular"]
    assert_type(anypad.pad(x, widths, modes), torch.Tensor)
    assert_type(anypad.correlate(x, [[1, 2]], listed), torch.Tensor)
    assert_type(anypad.pad(x, [1, (1, 2)], listed), torch.Tensor)
    assert_type(anypad.nn.convert(model, (None, "circular")), torch.nn.Sequential)


def on_sizes() -> None:
    assert_type(anypad.conv_padding(6, 3, "same"), tuple[int, int])
    assert_type(anypad.conv_output_size((6, 7), 3, "same"), tuple[int, ...])
    assert_type(anypad.__version__, str)


def mistakes(stored: zarr.Array[Any], x: torch.Tensor) -> None:
    """Strict mypy reports an `ignore` that is not needed."""
    anypad.pad(stored, 1)  # type: ignore[arg-type]
    anypad.pad(x, 1.5)  # type: ignore[arg-type]
    anypad.padd(x, 1)  # type: ignore[attr-defined]
