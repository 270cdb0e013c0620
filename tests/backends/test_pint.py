"""pint's quantities keep their unit, and what meets them is converted or refused."""

import dask.array as da
import numpy as np
import pint
import pytest
import xarray as xr
from libraries import assert_same

from anypad import (
    Circular,
    Dirichlet,
    Neumann,
    Sides,
    fill_halo,
    map_overlap,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
    window,
)

Q = pint.UnitRegistry().Quantity
METRES, HALF = Q(np.array([1.0, 2.0]), "m"), Q(50, "cm")
LAZY = Q(da.from_array(METRES.magnitude, 1), "m")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: pad(METRES, 1, value=HALF), [0.5, 1, 2, 0.5]),
        (lambda: pad(METRES, 1, Sides(5, Dirichlet(HALF))), [5, 1, 2, -1]),
        (lambda: pad(METRES, (1, 0), value=Q([50], "cm")), [0.5, 1, 2]),
        (lambda: pad(METRES, 1, "wrap", out=Q(np.zeros(4), "m")), [2, 1, 2, 1]),
        (lambda: pad(LAZY, 1, Circular(offset=HALF)), [1.5, 1, 2, 1.5]),
        (lambda: pad(xr.DataArray(METRES), (1, 0), value=HALF).data, [0.5, 1, 2]),
        (lambda: pad(xr.Dataset({"u": ("x", METRES)}), 1, value=HALF).u.data, [0.5, 1, 2, 0.5]),
        (lambda: pad_adjoint(METRES, (1, 0), "edge"), [3]),
        (lambda: unpad(METRES, (1, 0)), [2]),
        (lambda: window(METRES, -1, 2, "wrap"), [2, 1]),
        (lambda: pad_to(METRES, 3, value=Q(1, "km"))[0], [1, 2, 1000]),
        (lambda: fill_halo(Q([0.0, 1, 0], "m"), 1, Dirichlet(Q(200, "cm"))), [3, 1, 3]),
        (lambda: pad_batch([METRES, Q([300.0], "cm")], value=HALF)[0], [[1, 2], [3, 0.5]]),
        (lambda: map_overlap(lambda u: u[:-1] + HALF, METRES, (1, 0), trim=False), [0.5, 1.5]),
        (lambda: map_overlap(lambda u: u[:-1] + HALF, LAZY, (1, 0), trim=False), [0.5, 1.5]),
    ],
)
def test_units_are_converted_and_kept(call, expected):
    result = call()
    assert result.units == METRES.units
    assert_same(result.magnitude, np.array(expected, float))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pad(METRES, 1, value=Q(5, "s")), "cannot be converted"),
        (lambda: pad(Q([1, 2], "m"), 1, value=HALF), "whole numbers"),
        (lambda: pad(Q([1.0], "degC"), 1, Neumann(Q(1, "K"))), "whose zero"),
        (lambda: pad(METRES, 1, Circular(HALF)), "no unit"),
        (lambda: pad(METRES, 1, out=np.zeros(4)), "cannot hold the unit"),
        (lambda: pad(METRES, 1, out=Q(np.zeros(4), "cm")), "other units"),
        (lambda: pad(np.ones(2), 1, out=Q(np.zeros(4), "m")), "plain array"),
        (lambda: pad_batch([METRES, Q([1.0], "s")]), "item 1"),
        (lambda: pad_batch([METRES, np.ones(1)]), "item 1"),
        (lambda: pad(METRES, HALF), "must be an integer"),
        (lambda: pad([[1.0, HALF]], 1), "would be lost"),
        (lambda: pad(np.ones((2, 2)), {0: 1}, value=[[1.0, HALF]]), "would be lost"),
    ],
)
def test_what_does_not_fit_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_a_slope_may_be_a_difference_of_temperatures():
    y = pad(Q([1.0], "degC"), (0, 1), Neumann(Q(5, "delta_degC")))
    assert y.magnitude.tolist() == [1, 6]


@pytest.mark.parametrize(("mode", "border"), [("wrap", 1), ("edge", 3), ("zeros", 3)])
def test_a_coordinate_keeps_its_unit(mode, border):
    x = xr.DataArray(np.ones(2), dims="x", coords={"h": ("x", METRES)})
    labels = pad(x, (0, 1), mode).h.data
    assert (labels.units, labels.magnitude.tolist()) == (METRES.units, [1, 2, border])


def test_a_plain_array_refuses_a_fill_with_units(asarray):
    for fill in (HALF, Q([50.0], "cm")):
        with pytest.raises(TypeError, match="would be lost|same library"):
            pad(asarray([1.0, 2.0, 3.0]), 1, Dirichlet(fill))
