"""No subclass of ndarray silently loses what it carries."""

import functools

import astropy.units as u
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr
from astropy.table import Column, MaskedColumn, Table
from astropy.utils.masked import Masked

from anypad import (
    Dirichlet,
    Sides,
    correlate,
    fill_halo,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
    window,
)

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
        (lambda: pad(METRES, 1, out=np.zeros(4)), "such as its unit"),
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


class Bare(np.ndarray):
    """It passes nothing on to new arrays."""

    @functools.cached_property
    def doubled(self):
        return 2 * np.asarray(self)


class BareMasked(np.ma.MaskedArray):
    pass


def bare(kind=Bare, **attributes):
    x = np.array([1.0, 2.0, 4.0]).view(kind)
    vars(x).update(attributes)
    return x


CALLS = pytest.mark.parametrize(
    "call",
    [
        lambda x: pad(x, (1, 2), "wrap"),
        lambda x: pad(x, (1, 2), "mean"),
        lambda x: window(x, 1, 3, "edge"),
        lambda x: unpad(x, (1, 0)),
        lambda x: correlate(x, [1, 2], padding="full"),
        lambda x: pad_batch([x, x], 4)[0],
        lambda x: pad_batch([x, x], 4, mode="mean")[0],
    ],
)


@CALLS
@pytest.mark.parametrize("kind", [Bare, BareMasked])
def test_what_a_class_does_not_pass_on_is_copied(call, kind):
    y = call(bare(kind, origin="lab"))
    assert (type(y), y.origin, y.tolist()) == (kind, "lab", call(np.asarray(bare())).tolist())


@CALLS
def test_a_cached_property_is_computed_again(call):
    x = bare()
    assert x.doubled.tolist() == [2, 4, 8]
    assert call(x).doubled.tolist() == (2 * call(np.asarray(x))).tolist()


@CALLS
@pytest.mark.parametrize("kind", [Bare, BareMasked])
@pytest.mark.parametrize(
    "attributes", [{"names": ["a", "b", "c"]}, {"places": np.ones((3, 2))}, {"_total": 7.0}]
)
def test_what_may_depend_on_the_cells_is_refused(call, kind, attributes):
    call(bare(kind))  # A call that is cached checks them too.
    with pytest.raises(TypeError, match=f"{next(iter(attributes))}.*numpy.asarray"):
        call(bare(kind, **attributes))


def test_values_along_an_axis_that_stays_are_kept():
    x = tagged(["u", "v"], [[1, 2, 3], [4, 5, 6]])
    assert pad(x, {1: 1}).tag == ["u", "v"]
    with pytest.raises(TypeError, match="match their rows"):
        pad(x, {0: 1})


@CALLS
@pytest.mark.parametrize("kind", [Column, MaskedColumn])
def test_a_column_stays_one(call, kind):
    table = Table([kind([1.0, 2.0, 4.0], name="depth", unit="m", meta={"ship": "Fram"})])
    y = call(table["depth"])
    assert (type(y), y.name, y.unit, y.meta) == (kind, "depth", u.m, {"ship": "Fram"})
    assert y.tolist() == call(np.array([1.0, 2.0, 4.0])).tolist()


def test_a_masked_subclass_has_its_own_mask():
    x = MaskedColumn([1, 2, 4], mask=[True, False, False], fill_value=-1).harden_mask()
    y = window(x, 1, 3, "wrap")
    assert (y.tolist(), y.fill_value, y.hardmask) == ([2, 4, None], -1, True)
    assert x.tolist() == [None, 2, 4]


def noted(note):
    x = METRES.copy()
    x.note = note
    return x


@CALLS
def test_a_quantity_keeps_other_attributes_too(call):
    y = call(noted("calm"))
    assert (y.unit, y.note) == (u.m, "calm")


@pytest.mark.parametrize(
    "make",
    [
        tagged,
        noted,
        lambda tag: tagged({"gains": np.array([ord(tag), np.nan])}),
        lambda tag: Table([Column([1.0], name=tag)])[tag],
        lambda tag: MaskedColumn([1.0], name=tag),
        lambda tag: bare(BareMasked, origin=tag),
    ],
)
def test_the_items_of_a_batch_must_agree(make):
    assert len(pad_batch([make("a"), make("a")])[0]) == 2
    with pytest.raises(ValueError, match=r"item 1 differs from item 0 in .*numpy\.asarray"):
        pad_batch([make("a"), make("b")])


def test_numpys_own_subclasses_carry_nothing(tmp_path):
    stored = np.memmap(tmp_path / "cells", float, "w+", shape=(1, 2))
    for x in (stored, np.zeros((1, 2)).view(np.matrix), np.zeros((1, 2)).view(np.recarray)):
        assert pad(x, 1, "mean").shape == (3, 4)
        assert pad_batch([x, x])[0].shape == (2, 1, 2)
