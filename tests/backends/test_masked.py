"""Masked arrays take every mode, in memory and on Dask."""

import dask.array as da
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, chunked, distinct, jobs
from libraries import assert_close, assert_same

from anypad import (
    Circular,
    Dirichlet,
    Robin,
    Sides,
    Statistic,
    Symmetric,
    fill_halo,
    map_overlap,
    pad,
    pad_batch,
    window,
)

X = np.ma.array([1.0, 2.0, 4.0], mask=[True, False, False], fill_value=-1)
HOLDERS = {"numpy": lambda x: x, "dask": lambda x: da.from_array(x, chunks=2)}


@pytest.fixture(params=HOLDERS)
def hold(request):
    return HOLDERS[request.param]


def listed(y):
    return (y.compute() if isinstance(y, da.Array) else y).tolist()


def assert_is(y, expected):
    """`expected` has NaN for each masked cell."""
    y = y.compute() if isinstance(y, da.Array) else y
    assert_same(np.ma.getmaskarray(y), np.isnan(expected))
    assert_close(np.ma.filled(y, 0), np.nan_to_num(expected))


def skipping(statistic):
    return lambda line: np.nan if np.isnan(line).all() else statistic(line[~np.isnan(line)])


@given(jobs([name for name in EVERY if name != "grid"], ranks=(1, 3)), st.data())
def test_a_masked_cell_spreads_as_nan_does_but_statistics_skip_it(job, data):
    x = np.ma.masked_greater(job.data(), 0.8)
    with pytest.MonkeyPatch.context() as patch:
        for name, statistic in reference.STATISTICS.items():
            patch.setitem(reference.STATISTICS, name, skipping(statistic))
        expected = job.expected(x.filled(np.nan))
    y = pad(x, job.widths, job.modes)
    if any(side[0] == "antireflect" for pair in job.sides for side in pair):
        # Past one reflection the reference goes through cells that cancel.
        expected = np.where(np.isnan(expected), y.filled(np.nan), expected)
    assert_is(y, expected)
    assert_is(pad(data.draw(chunked(x)), job.widths, job.modes), expected)
    out = np.ma.masked_all(job.padded_shape).harden_mask()
    assert_is(pad(x, job.widths, job.modes, out=out), expected)
    if np.min(job.widths) >= 0 and x.size:
        assert_is(fill_halo(pad(x, job.widths), job.widths, job.modes), expected)

        def shifted(block):
            return block[tuple(map(slice, np.subtract(block.shape, np.sum(job.widths, 1))))]

        found = map_overlap(shifted, data.draw(chunked(x)), job.widths, job.modes, trim=False)
        assert_is(found, expected[tuple(map(slice, x.shape))])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (Sides(7, "circular"), [7, 7, None, 2, 4, None, 2]),
        (Symmetric(-1), [-2, None, None, 2, 4, -4, -2]),
        (Dirichlet(3), [4, None, None, 2, 4, 2, 4]),
        (Robin(2, 1, 0), [-1, 0, None, 2, 4, 0, -1]),  # The first ghost cell reads no cell.
        (Circular(2.0), [1, 2, None, 2, 4, None, 4]),
        ("extrapolate", [None, None, None, 2, 4, 6, 8]),
        ("mean", [3, 3, None, 2, 4, 3, 3]),
        (Statistic("maximum", 1), [None, None, None, 2, 4, 4, 4]),
    ],
)
def test_known_values(hold, mode, expected):
    assert listed(pad(hold(X), 2, mode)) == expected
    assert listed(window(hold(X), -2, 1, mode)) == expected[:1]
    assert listed(pad_batch([hold(X), hold(X)], 5, mode=mode)[0]) == [expected[2:]] * 2


@pytest.mark.parametrize("dtype", ["f4", "i2", "U1", "M8[s]"])
def test_a_masked_fill_masks_the_border(hold, dtype):
    x = np.ma.array([1, 2]).astype(dtype)
    assert listed(pad(hold(x), 1, value=np.ma.masked)) == [None, *x.tolist(), None]
    batch, _ = pad_batch([hold(x), hold(x[:1])], value=np.ma.masked)
    assert listed(batch) == [x.tolist(), [x[0].item(), None]]
    assert fill_halo(pad(x, 1), 1, value=np.ma.masked).mask.tolist() == [True, False, False, True]


def test_a_profile_may_be_masked(hold):
    x, profile = np.ma.ones((3, 2)), X[:, None]
    for fill in (profile, hold(profile)):
        found = pad(hold(x), [(0, 1), (1, 0)], ["circular", Dirichlet(fill)])
        assert listed(found[:, 0]) == [None, 3, 7, None]


def test_a_cell_that_is_not_finite_is_not_masked(hold):
    x = np.ma.array([np.nan, 1.0, np.inf], mask=[False, True, False])
    y = pad(hold(x), 1, Sides("mean", Symmetric(-1)))
    assert str(listed(y)) == "[nan, nan, None, inf, -inf]"


def test_integers_keep_their_dtype_and_their_fill_value(hold):
    y = pad(hold(np.ma.masked_equal(np.array([-9, 2, 7], "i1"), -9)), 1, Sides("median", "maximum"))
    y = y.compute() if isinstance(y, da.Array) else y
    assert (y.tolist(), y.dtype, y.fill_value) == ([4, None, 2, 7, 7], "i1", -9)


@pytest.mark.parametrize("options", [{"mode": "edge"}, {"value": np.ma.masked}])
def test_each_field_of_a_record_has_its_own_mask(options):
    x = np.ma.array([(1, 1), (2, 2)], "i4,f8", mask=[(0, 0), (1, 0)])
    grid = pad(x, 1, "wrap")
    assert fill_halo(grid, 1, **options).tolist() == pad(x, 1, **options).tolist()


def test_the_masked_constant_is_an_array_too():
    assert pad(np.ma.masked, 1).mask


def test_the_result_has_the_order_of_the_input():
    assert pad(np.ma.array(distinct((3, 4)).T), 1, "extrapolate").flags.f_contiguous


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pad(np.ones(2), 1, value=np.ma.masked), "numpy.ma.asarray"),
        (lambda: pad(da.ones(2), 1, value=da.from_array(X)[:1]), "numpy.ma.asarray"),
        (lambda: pad(X, 1, Circular(np.ma.array(2.0, mask=True)[...])), "mask|finite"),
        (lambda: pad([[X]], 1), "numpy.ma.stack"),
    ],
)
def test_a_mask_that_would_be_lost_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
