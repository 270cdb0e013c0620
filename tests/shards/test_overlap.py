"""map_overlap on one block, on Dask's chunks and on JAX's shards."""

import math
import re

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import xarray as xr
from effort import examples, slow
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jobs import COPYING, EVERY, chunked, distinct, grid_jobs, jobs
from libraries import assert_close, assert_same, to_numpy
from meshes import sharded, sharded_jobs
from scipy import ndimage
from stencils import Smear, laplacian

from anypad import Circular, Constant, Dirichlet, HEALPix, Pole, Sides, map_overlap, pad

HALOS = jobs(EVERY, widths=(0, 7))


def same(block):
    return block


@examples(0.3)
@given(HALOS)
def test_every_library(asarray, job):
    x, smear = job.data(), Smear(job.widths)
    y = map_overlap(smear, asarray(x), job.widths, job.modes, trim=False)
    assert_close(y, smear(job.expected(x)))
    assert_same(map_overlap(same, asarray(x), job.widths, job.modes), x)


def test_a_function_may_change_the_dtype_and_the_free_axes(asarray):
    x = distinct((4, 2))
    y = map_overlap(lambda block: block[:-2, :1] > block[2:, :1], asarray(x), {0: 1}, trim=False)
    assert_same(y, pad(x, {0: 1})[:-2, :1] > pad(x, {0: 1})[2:, :1])


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (laplacian, {}, ValueError, "give trim=False"),
        (same, {"trim": False}, ValueError, "give trim=True"),
        (lambda block: block[0, :], {}, ValueError, "neither padded nor split"),
        (lambda block: None, {}, TypeError, "must return an array"),
        (same, {"widths": -1}, ValueError, "map_overlap needs widths of 0 or more"),
        (same, {"trim": "no"}, TypeError, "trim must be True or False"),
        (same, {"mode": "nonsense"}, ValueError, "nonsense"),
        (3, {}, TypeError, "function first"),
    ],
)
def test_errors(asarray, function, options, error, message):
    with pytest.raises(error, match=message):
        map_overlap(function, asarray(distinct((4, 4))), **{"widths": 1, **options})


@pytest.mark.slow
def test_one_block_compiles_and_has_gradients():
    x = torch.tensor(distinct((5, 4)), requires_grad=True)

    def step(u):
        return map_overlap(laplacian, u, 1, "reflect", trim=False)

    assert torch.autograd.gradcheck(step, x)
    assert_close(torch.compile(step, backend="eager", fullgraph=True)(x), step(x))


@pytest.mark.parametrize("chunks", [None, {"y": 2, "x": 3}])
def test_a_data_array_passes_on_its_data(chunks):
    labels = {"band": [1, 2], "y": np.arange(4) ** 2, "area": (("y", "x"), distinct((4, 6)))}
    x = xr.DataArray(distinct((2, 4, 6)), labels, ("band", "y", "x"), "heat", {"units": "K"})
    x = x.chunk(chunks) if chunks else x

    def first_band(block):
        assert type(block) is np.ndarray
        return np.roll(block, 1, 2)[:1]

    y = map_overlap(first_band, x, {"x": 1}, "circular")
    xr.testing.assert_identical(y, x.roll(x=1).isel(band=[0]).drop_vars("band"))
    assert (y.chunks is None) == (chunks is None)


@examples(2)
@given(jobs(EVERY, sizes=(0, 7), widths=(0, 9)) | grid_jobs(EVERY, least=0), st.data())
def test_dask_in_any_chunks(job, data):
    x, smear = job.data(), Smear(job.widths)
    lazy = data.draw(chunked(x))
    y = map_overlap(smear, lazy, job.widths, job.modes, trim=False)
    assert y.chunks == lazy.chunks or 0 in x.shape
    assert_close(y, smear(job.expected(x)))


@given(jobs(COPYING, sizes=(1, 6), widths=(0, 7)), st.data())
def test_dask_masks_travel_with_their_cells(job, data):
    x, smear = np.ma.masked_greater(job.data(), 1), Smear(job.widths)
    y = map_overlap(smear, data.draw(chunked(x)), job.widths, job.modes, trim=False).compute()
    expected = smear(pad(x, job.widths, job.modes))
    assert_same(np.ma.getmaskarray(y), np.ma.getmaskarray(expected))
    assert_close(np.ma.filled(y, 0), np.ma.filled(expected, 0))


@pytest.mark.parametrize("lazy", [np.asarray, lambda fill: da.from_array(fill, 3)])
def test_dask_fills_may_vary_along_a_border(lazy):
    x, wall, phase = distinct((9, 12)), distinct((1, 12), 1), distinct((9, 1), 2)

    def modes(convert):
        return [Sides(Dirichlet(convert(wall)), Constant(convert(wall))), Circular(convert(phase))]

    y = map_overlap(Smear([(2, 2)] * 2), da.from_array(x, 2), 2, modes(lazy), trim=False)
    assert_close(y, Smear([(2, 2)] * 2)(pad(x, 2, modes(np.asarray))))


@pytest.mark.parametrize("dtype", ["U3", ">i2", "M8[s]", object, bool, "i4,f8"])
def test_dask_takes_any_dtype(dtype):
    x = distinct((5, 4), dtype="i8").astype(dtype)
    y = map_overlap(lambda b: b[2:, :-2], da.from_array(x, 2), 1, ["wrap", "edge"], trim=False)
    assert np.array_equal(y.compute(), pad(x, 1, ["wrap", "edge"])[2:, :-2])


def test_dask_is_lazy():
    def never(block):
        raise AssertionError

    x = da.zeros((12, 12, 12), chunks=3).map_blocks(never, dtype=np.dtype(float))
    assert map_overlap(lambda block: block > 0, x, 1).dtype == bool


def test_no_more_tasks_than_the_built_in_map_overlap():
    x = da.zeros((12, 12, 12), chunks=3)
    ours, theirs = map_overlap(same, x, 1, "circular"), x.map_overlap(same, 1, "periodic")
    assert len(ours.__dask_graph__()) <= len(theirs.__dask_graph__())


def test_dask_names_differ_where_results_do():
    x, shift = da.from_array(distinct((6,)), 2), lambda block: block[2:]
    arrays = [map_overlap(shift, x, 1, value=value, trim=False) for value in (1, 2, [3.0])]
    arrays += [map_overlap(lambda block, by=by: block + by, x, 1) for by in (1, 2)]
    assert len({y.name for y in arrays}) == 5
    assert map_overlap(same, x, 1).name == map_overlap(same, x, 1).name


def test_dask_checks_each_chunk_against_the_trial():
    x = da.from_array(np.arange(8.0), 4)
    y = map_overlap(lambda block: block.astype("f4" if block.max() > 2 else "f8"), x, 1)
    with pytest.raises(ValueError, match="must be the same for all blocks"):
        y.compute()


def test_dask_functions_may_need_the_real_size():
    x = distinct((20,))
    y = map_overlap(lambda block: block * np.ones(12), da.from_array(x, 10), 1)
    assert_same(y, x)


@pytest.mark.slow
def test_dask_on_a_cluster_reads_only_halos_of_other_chunks(client):
    x = distinct((60, 80))
    lazy = da.from_array(x, (30, 40))
    y = map_overlap(ndimage.laplace, lazy, 1, "circular")
    assert_close(y.compute(scheduler=client), ndimage.laplace(x, mode="wrap"))
    graph = dict(y.__dask_graph__())
    others = [*graph[y.name, 0, 0].dependencies - {(lazy.name, 0, 0)}]
    sent = [cells for pieces in client.get(graph, others) for cells in pieces.values()]
    assert len(others) == 3 and sum(cells.size for cells in sent) == 32 * 42 - 30 * 40


@pytest.mark.slow
@examples(0.2)
@given(sharded_jobs())
def test_jax_shards_have_values_and_gradients(case):
    job, mesh, spec = case
    x, smear = sharded(job.data(), mesh, spec, AxisType.Explicit), Smear(job.widths)
    upstream = distinct(job.shape, 1)

    @jax.jit
    def ours(x, upstream):
        y, back = jax.vjp(lambda x: map_overlap(smear, x, job.widths, job.modes, trim=False), x)
        return y, *back(upstream)

    y, gradient = ours(x, jax.device_put(upstream, x.sharding))
    assert y.sharding.is_equivalent_to(x.sharding, x.ndim)
    assert_close(y, smear(job.expected(job.data())))
    whole = torch.tensor(job.data(), requires_grad=True)
    smear(pad(whole, job.widths, job.modes)).backward(torch.tensor(upstream))
    assert_close(gradient, whole.grad)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("transform", [slow(same), jax.jit], ids=["eager", "jit"])
def test_jax_weights_and_fills_get_whole_gradients(kind, transform):
    x, wall, shapes = distinct((8, 6)), distinct((1, 6), 1), set()

    def loss(x, weight, wall):
        def function(block):
            shapes.add(block.shape)
            return laplacian(block * weight)

        y = map_overlap(function, x, 1, [Sides(Dirichlet(wall), "mean"), "wrap"], trim=False)
        return jnp.sum(y**2)

    gradients = transform(jax.grad(loss, (0, 1, 2)))
    expected = gradients(jnp.asarray(x), 2.0, jnp.asarray(wall))
    shapes.clear()
    split = sharded(x, (2, 2), P("a", "b"), kind)
    with jax.set_mesh(split.sharding.mesh):
        found = gradients(split, 2.0, jnp.asarray(wall))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)
    # Under jit, only a sharding that is part of the type can be seen.
    assert shapes == {(6, 5)} or (kind == AxisType.Auto and transform is jax.jit)


@pytest.mark.parametrize("mode", [*map(slow, ["maximum", "mean", "median"]), "circular"])
def test_jax_results_are_split_as_their_inputs(mode):
    x = sharded(distinct((8, 6)), (2, 2), P("b", "a"))
    y = map_overlap(lambda u: laplacian(u).astype("f4"), x, 1, mode, trim=False)
    assert y.sharding.is_equivalent_to(x.sharding, 2)
    assert_close(y, laplacian(pad(to_numpy(x), 1, mode)).astype("f4"), 1e-6)


@pytest.mark.parametrize(
    ("shape", "mesh", "spec", "mode", "cells"),
    [
        ((8, 12), (4,), P("a"), "circular", 4 * 2 * 12),
        ((8, 12), (4,), P("a"), "reflect", 3 * 2 * 12),
        ((8, 12), (2, 2), P("a", "b"), "circular", 4 * (2 * 6 + 2 * 4 + 4)),
        ((8, 16), (4,), P(None, "a"), [Pole(1), "circular"], 4 * (2 * 8 + 2 * 6)),
        ((12, 4, 4), (2, 2), P("a"), HEALPix(0), None),
    ],
)
def test_jax_sends_only_halos(shape, mesh, spec, mode, cells):
    x = sharded(distinct(shape), mesh, spec, AxisType.Explicit)
    smear = Smear([(0, 0)] * (len(shape) - 2) + [(1, 1)] * 2)
    step = jax.jit(lambda x: map_overlap(smear, x, 1, mode, axes=(-2, -1), trim=False))
    program = step.lower(x).compile().as_text()
    assert not re.search("all-gather|all-to-all|all-reduce", program)
    rounds = re.findall(r"f64\[(\d+)\]\S* collective-permute\(.*source_target_pairs=(\S+)", program)
    sent = sum(int(size) * (pairs.count("{") - 1) for size, pairs in rounds)
    assert sent == cells if cells else 0 < sent < 2 * math.prod(shape)
    assert_close(step(x), smear(pad(to_numpy(x), 1, mode, axes=(-2, -1))))
