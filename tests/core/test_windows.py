"""A window is a box of the extension, and costs what its box does."""

import tracemalloc

import dask.array as da
import h5py
import jax
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, LINEAR, chunked, distinct, jobs
from libraries import assert_close, assert_same

from anypad import Dirichlet, Neumann, Pole, Statistic, pad, pad_adjoint, pad_batch, pad_to, window

A = np.array([3.0, 5.0, 9.0])
BOXES = jobs(EVERY, ranks=(1, 3), widths=(-9, 12))
MODES = [
    *("constant", "replicate", "reflect", "symmetric", "circular", "antireflect", "antisymmetric"),
    *("extrapolate", "linear_ramp", Dirichlet(1), Neumann(2), [Pole(1), "circular", "extrapolate"]),
    *[Statistic(kind, 8) for kind in ("mean", "median", "minimum", "maximum")],
]


def box_of(job):
    return [-before for before, _ in job.widths], job.padded_shape


class Store:
    """Has nothing but what a stored array must have, and notes which cells were read."""

    def __init__(self, cells):
        self.cells, self.shape, self.dtype = cells, cells.shape, cells.dtype
        self.reads = np.zeros(cells.shape, int)

    def __getitem__(self, index):
        assert all(type(span) is slice and span.step is None for span in index)
        self.reads[index] += 1
        return self.cells[index].copy()


def test_small_cases_on_every_library(asarray):
    assert_same(window(asarray(A), -2, 4, "reflect"), np.array([9.0, 5, 3, 5]))
    assert_same(window(asarray(A), 7, 2, "circular"), np.array([5.0, 9]))
    assert_same(window(asarray(A), 1, 0, "mean"), np.array([]))
    far = 2 * 10**8
    assert_same(pad(asarray(A), (far, -far), "extrapolate"), 3 - 2.0 * np.arange(far, far - 3, -1))


@examples(0.7)
@given(BOXES)
def test_any_box_on_every_library(asarray, job):
    x = job.data()
    assert_close(window(asarray(x), *box_of(job), job.modes), job.expected(x))


@examples(3)
@given(BOXES, st.data())
def test_any_box_of_an_array_in_memory_in_a_store_and_in_dask(engine, job, data):
    x = job.data()
    expected = job.expected(x)
    for source in (x, Store(x), data.draw(chunked(x))):
        assert_close(window(source, *box_of(job), job.modes), expected)


@examples(2)
@given(jobs(LINEAR, ranks=(1, 3), widths=(-9, 12)))
def test_the_gradient_of_a_window(engine, job):
    x, upstream = job.data(), job.upstream()
    leaf = torch.tensor(x, requires_grad=True)
    window(leaf, *box_of(job), job.modes).backward(torch.tensor(upstream))
    assert_close(leaf.grad, pad_adjoint(upstream, job.widths, job.modes))
    linear = job.expected(x) - job.expected(0 * x)
    assert_close(np.vdot(leaf.grad.numpy(), x), np.vdot(upstream, linear))


def test_axes_and_out(mutable):
    x = distinct((2, 4, 6))
    expected = np.pad(x, [(0, 0), (0, 1), (2, 0)], "wrap")[:, 2:, :3]
    out = mutable(np.zeros((2, 3, 3)))
    assert window(mutable(x), np.array([-2, 2]), 3, "wrap", axes=(-1, 1), out=out) is out
    assert_same(out, expected)
    out = np.zeros((2, 3, 3))
    assert window(Store(x), (2, -2), 3, "wrap", axes=(1, 2), out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: window(A, 0, -1), ValueError, "size cannot be negative"),
        (lambda: window(A, 0.5, 1), TypeError, "start"),
        (lambda: window(A, (0, 1), 1), ValueError, "start"),
        (lambda: window(A, 0, None), TypeError, "size"),
        (lambda: window(A, 2**63, 1, "wrap"), ValueError, "64 bits"),
        (lambda: window(A, 7, 1, Dirichlet(0)), ValueError, "at most 3"),
        (lambda: window(Store(A), 0, 1, out=torch.ones(1)), TypeError, "NumPy"),
        (lambda: window(Store(np.ma.array(A, mask=[1, 0, 0])), 0, 2), TypeError, "mask"),
        (lambda: window({}, 0, 1), TypeError, "asarray"),
        (lambda: pad(Store(A), 1), TypeError, "window"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def peak_bytes(call):
    """The lesser of two runs, since one may import a module or grow one of Python's tables."""
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        call()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return min(peaks)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("start", [(-8, 240, -20), (100, -40, 250)])
def test_a_window_takes_about_its_own_size(setting, mode, start):
    """The portable engine's arrays are traced, and the native one makes the same scratch."""
    x, own = np.broadcast_to(np.float32(1), (256, 256, 256)), 4 * 32**3
    setting("engine", "portable")
    lazy = da.from_array(x, chunks=64, name=False)
    assert peak_bytes(lambda: window(x, start, 32, mode)) < 8 * own
    assert peak_bytes(lambda: window(lazy, start, 32, mode).compute()) < 40 * own
    program = jax.make_jaxpr(lambda x: window(x, start, 32, mode))(x)
    assert max(var.aval.size for line in program.eqns for var in line.outvars) <= 2 * 32**3


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_window_of_an_array_that_no_memory_could_hold(mutable, engine, mode):
    cell, shape = mutable(np.full((1, 1, 1), 2.0)), (10**5,) * 3
    x = (torch if isinstance(cell, torch.Tensor) else np).broadcast_to(cell, shape)
    expected = window(np.full((10,) * 3, 2.0), (-2, 8, -3), 4, mode)
    assert_close(window(x, (-2, 10**5 - 2, -3), 4, mode), expected)


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("constant", [0]), ("reflect", [0, 1, 2]), ("wrap", [0, 18, 19]), ("extrapolate", [0, 1])],
)
def test_only_the_cells_that_are_needed_are_read(mode, rows):
    store = Store(distinct((20, 30)))
    window(store, (-2, 10), (3, 4), mode)
    expected = np.zeros(store.shape, bool)
    expected[rows, 10:14] = True
    assert_same(store.reads > 0, expected)


def test_zarr_reads_only_the_chunks_that_it_needs(tmp_path):
    x = distinct((40, 40))
    stored = zarr.create_array(tmp_path, data=x, chunks=(10, 10))
    for path in (tmp_path / "c").glob("*/*"):
        if (path.parent.name, path.name) not in [("0", "1"), ("3", "1")]:
            path.write_bytes(b"A chunk that cannot be read")
    assert_same(window(stored, (-3, 12), 6, "wrap"), window(x, (-3, 12), 6, "wrap"))
    with pytest.raises(RuntimeError):
        window(stored, (-3, 18), 6, "wrap")


def test_a_variable_in_a_file_is_read_only_in_part(tmp_path):
    x = xr.DataArray(distinct((40, 40), dtype="i2") / 2, {"y": range(40), "x": range(0, 80, 2)})
    encoding = {"chunks": (10, 10), "dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    # The oldest xarray and Zarr work together only in format 2, with all chunks given.
    encodings = {"v": encoding, "y": {"chunks": (40,)}, "x": {"chunks": (40,)}}
    x.to_dataset(name="v").to_zarr(tmp_path, encoding=encodings, consolidated=False, zarr_format=2)
    (tmp_path / "v/2.2").write_bytes(b"A chunk that cannot be read")
    lazy = xr.open_dataset(tmp_path, engine="zarr", consolidated=False).v
    for mode in ("wrap", Dirichlet(x[:1].drop_vars("y"))):
        box = {"start": (12, -3), "size": 6, "axes": ("x", "y"), "mode": mode}
        xr.testing.assert_identical(window(lazy, **box), window(x.rename("v"), **box))
    with pytest.raises(RuntimeError):
        window(lazy, (18, 18), 6, "wrap")


def test_hdf5_reads_only_the_chunks_that_it_needs(tmp_path):
    x = distinct((40, 40), dtype=">f4")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=x, chunks=(10, 10), compression="gzip")
        for corner in {(10 * i, 10 * j) for i, j in np.ndindex(4, 4)} - {(0, 10), (30, 10)}:
            stored.id.write_direct_chunk(corner, b"A chunk that cannot be read")
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(window(file["x"], (-3, 12), 6, "wrap"), window(x, (-3, 12), 6, "wrap"))
        with pytest.raises(OSError):
            window(file["x"], (-3, 18), 6, "wrap")


def test_a_memory_map_gives_a_plain_array(tmp_path):
    np.save(tmp_path / "x.npy", A)
    found = window(np.load(tmp_path / "x.npy", "r"), -1, 3, "reflect")
    assert type(found) is np.ndarray and found.flags.writeable
    assert_same(found, np.array([5.0, 3, 5]))


@pytest.mark.parametrize(
    ("side", "cells", "widths"),
    [("after", [1, 2], (0, -3)), ("before", [4, 5], (-3, 0)), ("both", [2, 3], (-1, -2))],
)
def test_pad_to_crops_on_every_library(asarray, side, cells, widths):
    y, found = pad_to(asarray(np.arange(1, 6)), 2, side=side, crop=True)
    assert_same(y, np.array(cells))
    assert found == {-1: widths}


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("side", ["after", "before", "both"])
def test_pad_batch_crops_as_pad_to_does_on_every_library(asarray, mode, side):
    items = [distinct(shape, seed) for seed, shape in enumerate([(7, 2), (2, 6), (4, 3)])]
    options = {"size": (4, 3), "side": side, "crop": True}
    batch, mask = pad_batch(map(asarray, items), mode=mode, **options)
    assert_same(batch, np.stack([pad_to(x, mode=mode, **options)[0] for x in items]))
    assert_same(mask, np.stack([pad_to(x == x, **options)[0] for x in items]))
