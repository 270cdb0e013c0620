"""Labelled fills and signs, and the labels of a batch."""

import numpy as np
import pytest
import xarray as xr
from libraries import assert_same

from anypad import Constant, Dirichlet, Pole, pad, pad_batch, window

X = xr.DataArray(np.zeros((3, 2)), {"lat": [30, 20, 10], "x": [0, 1]})


def profile(lat):
    return xr.DataArray(np.array(lat, float), {"lat": lat})


@pytest.mark.parametrize(
    "lat", [[10, 20, 30], [30, 20, 10], [20, 45, 10, 30], [10.000001, 20.0, 30.0]]
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: x.to_dataset(name="a")])
def test_a_fill_lands_on_its_labels(lat, wrap):
    y = pad(wrap(X), {"x": 1}, value=profile(lat))
    np.testing.assert_allclose(getattr(y, "a", y)[:, 0], [30, 20, 10], rtol=1e-6)


def test_single_and_double_precision_labels_match():
    lat = np.arange(800, 803) / 10
    y = pad(X.assign_coords(lat=lat), {"x": 1}, value=profile(lat[::-1].astype("f4")))
    np.testing.assert_allclose(y[:, 0], lat, rtol=1e-6)


@pytest.mark.parametrize("lat", [[10, 20, 31], [20], [10, 20, 20, 30], [10.1, 20.1, 30.1]])
@pytest.mark.parametrize("mode", [Constant, Dirichlet])
def test_labels_that_it_lacks_are_an_error(lat, mode):
    with pytest.raises(ValueError, match="along 'lat' it lacks"):
        pad(X, {"x": 1}, mode(profile(lat)))
    assert pad(X, {"x": 1}, mode(profile(lat)[:1].drop_vars("lat"))).shape == (3, 4)


def test_a_larger_field_gives_each_side_its_own_cells():
    whole = xr.DataArray(
        np.arange(42.0).reshape(7, 6), {"lat": range(-10, 60, 10), "x": range(-2, 4)}
    )
    expected = whole.sel(lat=[40, 30, 20, 10, 0, -10], x=[-1, 0, 1, 2, 3])
    expected[1:4, 1:3] = 0
    xr.testing.assert_identical(pad(X, (1, 2), value=whole.T), expected)
    xr.testing.assert_identical(window(X, (2, 1), 3, value=whole), expected[3:, 2:])


def test_a_fill_may_be_a_padded_array_with_missing_labels():
    x = X.assign_coords(lat=[30, 20, 5])
    fill = pad(profile([30, 20, 5]), 1, "edge")
    y = pad(x, 1, {"lat": "edge", "x": Constant(fill)})
    assert y[:, 0].values.tolist() == [30, 30, 20, 5, 5]


def test_a_sign_follows_its_labels():
    coords = {"name": ["t", "u", "v"], "lat": [-45, 45], "lon": [0, 90, 180, 270]}
    fields = xr.DataArray(np.ones((3, 2, 4)), coords)
    signs = xr.DataArray([-1, -1, 1], {"name": ["u", "v", "t"]})
    assert pad(fields, {"lat": 1}, Pole("lon", sign=signs))[:, 0, 0].values.tolist() == [1, -1, -1]
    with pytest.raises(ValueError, match=r"lacks \['t'\]"):
        pad(fields, {"lat": 1}, Pole("lon", sign=signs[:2]))


@pytest.mark.parametrize("axes", ["x", None])
def test_a_batch_refuses_other_labels_on_an_unpadded_dimension(axes):
    with pytest.raises(ValueError, match="item 1 has other labels along 'lat'"):
        pad_batch([X, X[::-1, :1]], axes=axes)


def test_a_batch_keeps_the_labels_of_each_item():
    a = profile([1, 2, 4]).assign_coords(run=1, model="m")
    b = profile([7, 9]).assign_coords(run=2, model="m", extra=5)
    batch, _ = pad_batch([a, b])
    assert_same(batch.lat, np.array([[1, 2, 4], [7, 9, 11]]))
    assert (batch.run.values.tolist(), batch.model.dims) == ([1, 2], ())
    assert_same(batch.extra, np.array([np.nan, 5]))
    assert pad_batch([a[:1], a], value=0)[0].sel(lat=4).values.tolist() == [0, 4]
