"""No subclass of ndarray silently loses what it carries."""

import astropy.units as u
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked

from anypad import Dirichlet, Sides, fill_halo, pad, pad_adjoint, pad_batch, pad_to

METRES = [1.0, 2.0] * u.m


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


def tagged(tag, values=(1.0, 2.0)):
    x = np.array(values).view(Tagged)
    x.tag = tag
    return x


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: pad(METRES, 1, value=50 * u.cm), [0.5, 1, 2, 0.5]),
        (lambda: pad(METRES, 1, Sides(5, Dirichlet(50 * u.cm))), [5, 1, 2, -1]),
        (lambda: pad(METRES, 1, "mean"), [1.5, 1, 2, 1.5]),
        (lambda: pad(METRES, 1, "wrap", out=np.zeros(4) * u.m), [2, 1, 2, 1]),
        (lambda: pad_adjoint([1, 2, 3] * u.m, (1, 0), "edge"), [3, 3]),
        (lambda: pad_to(METRES, 3, value=1 * u.km)[0], [1, 2, 1000]),
        (lambda: fill_halo([0, 1, 0] * u.m, 1, Dirichlet(200 * u.cm)), [3, 1, 3]),
        (lambda: pad_batch([METRES, [300] * u.cm])[0], [[1, 2], [3, 0]]),
        (lambda: pad_batch([METRES, [300] * u.cm], value=1 * u.km)[0], [[1, 2], [3, 1000]]),
        (lambda: pad(np.ma.array(METRES), (1, 0), value=50 * u.cm).data, [0.5, 1, 2]),
        (
            lambda: pad_batch([np.ma.array(METRES), np.ma.array([300] * u.cm)])[0].data,
            [[1, 2], [3, 0]],
        ),
        (lambda: pad(xr.DataArray(METRES), (1, 0), value=50 * u.cm).data, [0.5, 1, 2]),
    ],
)
def test_units_are_converted_and_kept(call, expected):
    result = call()
    assert (result.unit, result.value.tolist()) == (u.m, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad(METRES, 1, value=5 * u.s), "not convertible"),
        (lambda: pad(METRES.astype(int), 1, value=50 * u.cm), "whole numbers"),
        (lambda: pad_batch([METRES, [1] * u.s]), "item 1"),
        (lambda: pad_batch([METRES, np.ones(1)]), "item 1"),
        (lambda: pad_batch([tagged(1), METRES]), "item 1"),
        (lambda: pad(METRES, 1, out=np.zeros(4) * u.cm), "other units"),
        (lambda: pad(np.ones(2), 1, out=np.zeros(4) * u.m), "plain array"),
        (lambda: pad([METRES, METRES], 1), "would be lost"),
        (lambda: pad([np.ma.array([1], mask=True)], 1), "numpy.ma.stack"),
        (lambda: pad(torch.ones(2), 1, value=50 * u.cm), "would be lost"),
        (lambda: pad(da.from_array(METRES, asarray=False), 1), "plain NumPy"),
        (lambda: pad(METRES, 1, value=Masked(3 * u.m, True)), "masked"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_plain_array_refuses_a_fill_with_units(asarray):
    with pytest.raises(TypeError, match="would be lost"):
        pad(asarray([1.0]), 1, value=50 * u.cm)


@pytest.mark.parametrize("data", [np.ones(3), np.ones(3) * u.m])
def test_a_mask_of_another_kind_is_refused(data):
    x = Masked(data, [True, False, False])
    for call in (pad, pad_adjoint, fill_halo, lambda x, _: pad_batch([x])):
        with pytest.raises(TypeError, match="_mask"):
            call(x, 1)


def test_attributes_are_kept():
    assert pad(tagged("a"), 1).tag == pad_batch([tagged("a"), tagged("a", [1.0])])[0].tag == "a"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad(Column([1.0], unit="m"), 1), "lacks .*unit"),
        (lambda: pad(MaskedColumn([1.0], unit="m"), 1), "lacks .*unit|MaskedColumn"),
        (lambda: pad(METRES, 1, out=np.zeros(4)), "lacks _unit"),
        (lambda: pad_batch([tagged("a"), tagged("b")]), "tag of item 0"),
    ],
)
def test_what_cannot_be_kept_is_named(call, message):
    with pytest.warns(UserWarning, match=message):
        call()


def test_numpys_own_subclasses_carry_nothing(tmp_path):
    stored = np.memmap(tmp_path / "cells", float, "w+", shape=(1, 2))
    for x in (stored, np.zeros((1, 2)).view(np.matrix), np.zeros((1, 2)).view(np.recarray)):
        assert pad(x, 1, "mean").shape == (3, 4)
        assert pad_batch([x, x])[0].shape == (2, 1, 2)
