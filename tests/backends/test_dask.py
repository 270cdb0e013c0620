"""Dask: chunks, graphs, and a real cluster."""

import dask
import dask.array as da
import numpy as np
import pytest
from dask.core import flatten
from dask.optimization import cull
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, LINEAR, chunked, distinct, jobs
from libraries import assert_close, assert_same

from anypad import Dirichlet, Pole, pad, pad_adjoint, pad_batch, pad_to


def computed(x):
    """The values, once it is sure that each chunk is what the array says."""
    keys = list(flatten(x.__dask_keys__()))
    blocks = dask.get(dict(x.__dask_graph__()), keys)
    for index, block in zip(np.ndindex(x.numblocks), blocks, strict=True):
        assert block.shape == tuple(sizes[i] for sizes, i in zip(x.chunks, index, strict=True))
        assert block.dtype == x.dtype
    return x.compute()


@examples(1.5)
@given(jobs(EVERY, sizes=(0, 7), widths=(-2, 9)), st.data())
def test_any_chunks(job, data):
    x = job.data()
    assert_close(computed(pad(data.draw(chunked(x)), job.widths, job.modes)), job.expected(x))


@given(jobs(LINEAR, sizes=(0, 7), widths=(-2, 9)), st.data())
def test_the_adjoint_of_any_chunks(job, data):
    y = job.upstream()
    sums = pad_adjoint(data.draw(chunked(y)), job.widths, job.modes)
    assert_close(computed(sums), pad_adjoint(y, job.widths, job.modes))


@pytest.mark.parametrize("mode", ["constant", "circular", "extrapolate", "mean"])
@pytest.mark.parametrize(
    ("widths", "chunks"),
    [(1, (21, 20, 21)), ((0, 10), (20, 20, 30)), ((45, 25), (5, 20, 20, 20, 20, 20, 20, 5))],
)
def test_thin_borders_join_the_edge_and_wide_ones_are_cut(mode, widths, chunks):
    assert pad(da.ones(60, chunks=20), widths, mode).chunks == (chunks,)


@pytest.mark.parametrize(
    ("mode", "block", "read"),
    [
        ("constant", (0, 0), {(0, 0)}),
        ("reflect", (0, 3), {(0, 3)}),
        ("circular", (1, 2), {(1, 2)}),
        ("circular", (0, 1), {(0, 1), (3, 1)}),
        ("circular", (0, 0), {(0, 0), (0, 3), (3, 0), (3, 3)}),
        ([Pole(1), "circular"], (0, 1), {(0, 1), (0, 3)}),
        ("maximum", (1, 0), {(1, 0), (1, 1), (1, 2), (1, 3)}),
        ("median", (1, 0), {(1, 0), (1, 1), (1, 2), (1, 3)}),
    ],
)
def test_a_chunk_depends_only_on_those_that_it_reads(mode, block, read):
    x = da.from_array(distinct((16, 16)), chunks=4)
    y = pad(x, 1, mode)
    needed, _ = cull(dict(y.dask), [(y.name, *block)])
    assert {key[1:] for key in needed if key[0] == x.name} == read


@pytest.mark.parametrize("function", [pad, pad_adjoint])
@pytest.mark.parametrize("mode", ["circular", "replicate", "mean"])
def test_the_graph_grows_in_step_with_the_chunks(function, mode):
    def size(count):
        x = da.ones(30 * count, chunks=10)
        graph = dict(function(x, 10 * count, mode).dask)
        return len(graph) + sum(map(len, cull(graph, list(graph))[1].values()))

    assert size(200) < 12 * size(20)


def test_a_small_item_does_not_shred_a_batch():
    batch, mask = pad_batch([da.ones((4, 4)), da.ones((512, 512), chunks=256)])
    assert batch.numblocks == mask.numblocks == (2, 2, 2)
    assert len(batch.dask) < 100


@pytest.mark.parametrize("chunks", [3, 1])
@pytest.mark.parametrize("mode", ["constant", "reflect", "mean"])
def test_a_wide_border_on_a_small_array_has_a_few_large_chunks(chunks, mode):
    x = da.from_array(distinct(3), chunks=chunks)
    y = pad(x, 10**6, mode)
    assert y.numblocks == (x.numblocks[0] + 2,)
    assert_close(y, pad(distinct(3), 10**6, mode))
    assert pad_to(x, 10**6, mode=mode)[0].numblocks == (x.numblocks[0] + 1,)
    assert {part.numblocks for part in pad_batch([x], 10**6, mode=mode)} == {(1, 1)}
    assert pad_adjoint(x, -(10**6)).numblocks[0] <= 5


def test_large_chunks_stay_within_dasks_preferred_size():
    with dask.config.set({"array.chunk-size": "1 MiB"}):
        y = pad(da.ones((3, 3)), 2000, "wrap")
    assert 2**19 < 8 * np.prod([max(sizes) for sizes in y.chunks]) <= 2**20


@pytest.mark.parametrize(
    ("dtype", "fill", "misfit"),
    [
        ("M8[D]", np.array(["2020-02-29"], "M8[D]"), None),
        ("M8[D]", np.array(["2020-02-29"], "M8[s]"), np.array(["2020-02-29T12"], "M8[s]")),
        ("U3", np.array(["ab"]), np.array(["long"])),
        ("u1", np.array([255]), np.array([256])),
    ],
)
def test_a_lazy_fill_is_checked_as_on_numpy(dtype, fill, misfit):
    x = np.arange(3).astype(dtype)
    lazy = da.from_array(x, chunks=2)
    assert_same(pad(lazy, 1, value=da.from_array(fill, chunks=((0, 1),))), pad(x, 1, value=fill))
    if misfit is not None:
        y = pad(lazy, 1, value=da.from_array(misfit))
        with pytest.raises(ValueError, match="does not fit"):
            y.compute()


def test_a_pole_over_empty_chunks():
    x, job = distinct((2, 1)), ([(1, 3), (1, 0)], ["wrap", Pole(0)])
    assert_same(pad(da.from_array(x, chunks=((1, 1), (0, 1))), *job), pad(x, *job))


def test_nothing_is_computed_early():
    def refuse(*_, **__):
        raise AssertionError("computed")

    x = da.ones((10**4, 10**4), chunks=3000)
    with dask.config.set(scheduler=refuse):
        assert pad(x, 3, ["median", Dirichlet(x[:, :1])]).shape == (10**4 + 6,) * 2
        assert pad_adjoint(x, 3, "mean").shape == (10**4 - 6,) * 2
        assert pad_batch([x, x[1:]])[1].shape == (2, 10**4, 10**4)


def test_different_calls_share_no_keys():
    x = da.from_array(np.array([1.0, 2.0]), chunks=1)
    modes = [0.0, -0.0, 1, "wrap", "edge", Dirichlet(1), Dirichlet(2)]
    for mode, y in zip(modes, dask.compute(*[pad(x, 1, mode) for mode in modes]), strict=True):
        assert y.tobytes() == pad(x.compute(), 1, mode).tobytes()
    assert pad(x, 1, "wrap").name == pad(x, 1, "wrap").name


@pytest.mark.parametrize("dtype", ["datetime64[s]", "U3", "object", ">f4", "float16"])
@pytest.mark.parametrize("mode", ["constant", "symmetric"])
def test_dtypes(dtype, mode):
    x = np.arange(5).astype(dtype)
    assert (
        computed(pad(da.from_array(x, 2), (1, 6), mode)).tolist() == pad(x, (1, 6), mode).tolist()
    )


def test_an_object_as_the_fill():
    x = da.from_array(np.array(["a", None], object), chunks=1)
    assert pad(x, (1, 0), value="b").compute().tolist() == ["b", "a", None]


def test_refusals():
    x = da.ones(4, chunks=2)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        pad(x.map_blocks(np.unique, chunks=((np.nan, np.nan),), dtype=float), 1)
    with pytest.raises(ValueError, match="Use larger chunks"):
        pad(x, 10**15)
    with pytest.raises(TypeError, match="written in place"):
        pad(x, 0, out=x)


@pytest.mark.slow
def test_a_cluster_of_two_processes(client):
    x, widths = distinct((12, 10, 8)), [(1, 30), (2, 2), (3, 1)]
    modes = ["reflect", Pole(2, sign=-1), "circular"]
    y = pad(da.from_array(x, chunks=4), widths, modes)
    padded, sums = client.gather(client.compute([y, pad_adjoint(y, widths, modes)]))
    assert_same(padded, pad(x, widths, modes))
    assert_close(sums, pad_adjoint(padded, widths, modes))
    assert len(client.nthreads()) == 2


@pytest.mark.parametrize(
    ("size", "chunks"),
    [(70, (20, 20, 20, 10)), (80, (20,) * 4), (100, (20,) * 5), (103, (20,) * 5 + (3,))],
)
@pytest.mark.parametrize("mode", ["constant", "circular", "mean"])
def test_a_border_tops_up_a_short_last_chunk(size, chunks, mode):
    x = np.arange(65.0)
    y = pad(da.from_array(x, 20), (0, size - 65), mode)
    assert y.chunks == (chunks,)
    assert_same(y, pad(x, (0, size - 65), mode))
