"""Dimension names and coordinates."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jobs import distinct
from libraries import assert_same
from xarray.core import indexing

from anypad import Constant, Dirichlet, Pole, pad, pad_adjoint, pad_batch, pad_to, unpad

VALUES = distinct((2, 3, 4))


@pytest.fixture(params=[np.asarray, lambda x: da.from_array(x, chunks=2)], ids=["numpy", "dask"])
def globe(request):
    coords = {
        "level": [850, 500],
        "lat": ("lat", [-60.0, 0.0, 60.0], {"units": "degrees_north"}),
        "lon": [0.0, 90.0, 180.0, 270.0],
        "zone": ("lon", list("abcd")),
        "height": (("lat", "lon"), VALUES[0]),
        "run": 3,
    }
    data = request.param(VALUES)
    return xr.DataArray(data, coords, ("level", "lat", "lon"), "wind", {"units": "m/s"})


def test_names_go_wherever_an_axis_does(globe):
    expected = pad(VALUES, 1, [Pole(2), "circular"], axes=(1, 2))
    for padded in (
        pad(globe, {"lat": 1, "lon": 1}, {"lon": "circular", "lat": Pole("lon")}),
        pad(globe, 1, ["circular", Pole("lon")], axes=("lon", "lat")),
        pad(globe, {"lat": 1, -1: 1}, {1: Pole(-1), "lon": "circular"}),
    ):
        assert_same(padded, expected)
        assert type(padded.data) is type(globe.data)
        assert (padded.name, padded.attrs, padded.dims) == (globe.name, globe.attrs, globe.dims)


def test_even_coordinates_continue_and_others_are_dropped(globe):
    padded = pad(globe, {"lon": (1, 2)}, "circular")
    assert padded.lon.values.tolist() == [-90, 0, 90, 180, 270, 360, 450]
    assert set(padded.coords) == {"level", "lat", "lon", "run"}
    assert padded.sel(lon=360, level=500, lat=0) == VALUES[1, 1, 0]
    assert pad(globe, {"lat": 1}).lat.attrs == globe.lat.attrs
    inner = globe.drop_vars(["zone", "height"])
    xr.testing.assert_identical(unpad(padded, {"lon": (1, 2)}), inner)
    xr.testing.assert_identical(pad_adjoint(padded, {"lon": (1, 2)}), inner)


def test_cropping_keeps_every_coordinate(globe):
    xr.testing.assert_identical(pad(globe, {"lon": (-1, 0)}), globe.isel(lon=slice(1, None)))


@pytest.mark.parametrize(
    "whole",
    [
        np.arange(-1, 5),
        np.arange(10, -2, -2),
        np.arange(1, 7, dtype="uint8"),
        np.arange(6) * np.timedelta64(90, "m"),
        pd.date_range("2024-02-27", periods=6),
        pd.date_range("2024-03-30 23:00", periods=6, freq="h", tz="Europe/Paris"),
        pd.date_range("2024-03-30 23:00", periods=6, freq="h", tz="Asia/Tokyo", unit="ns"),
    ],
)
def test_numbers_and_times_continue(whole):
    padded = pad(xr.DataArray(np.ones(3), {"t": whole[1:4]}), (1, 2))
    xr.testing.assert_identical(padded.t, xr.DataArray(np.ones(6), {"t": whole}).t)


def test_a_grid_in_single_precision_is_even():
    grid = np.arange(0, 360, 0.1).astype("float32")
    padded = pad(xr.DataArray(grid, {"lon": grid}), 1)
    assert_same(padded.lon[1:-1], grid)
    np.testing.assert_allclose(padded.lon[[0, -1]], [-0.1, 360], rtol=1e-6)


def test_a_narrow_coordinate_does_not_wrap():
    x = xr.DataArray([1, 1], {"t": np.array([0, 200], "uint8")})
    assert pad(x, 1).t.values.tolist() == [-200, 0, 200, 400]


@pytest.mark.parametrize(
    "labels",
    [
        *([1, 2, 4], [5], list("abc"), np.array([0, 1, 3, 4], "float32") + 2451545),
        *[pd.date_range("2021", periods=3, freq=freq) for freq in ("MS", "YS", "YE")],
        np.array(["2262-04-10", "2262-04-11"], "M8[ns]"),  # The next day does not fit.
        np.array([2**63, 2**63 + 1], "uint64"),
    ],
)
def test_uneven_coordinates_are_dropped(labels):
    assert not pad(xr.DataArray(np.ones(len(labels)), {"t": labels}), 1).coords


def test_a_fill_is_matched_by_its_dimensions(globe):
    padded = pad(globe, {"level": 1}, Dirichlet(globe.height.T))
    assert_same(padded, pad(VALUES, {0: 1}, Dirichlet(VALUES[:1])))


def test_sizes(globe):
    padded, widths = pad_to(globe, multiple_of=8, axes="lon")
    assert (widths, padded.sizes["lon"]) == ({"lon": (0, 4)}, 8)
    batch, mask = pad_batch([globe, globe[:, :2]], axes="lat")
    assert batch.dims == mask.dims == ("batch", *globe.dims)
    assert (batch.name, batch.attrs) == (globe.name, globe.attrs)
    assert_same(batch.lat, globe.lat)
    assert mask.values[:, 0, :, 0].tolist() == [[True] * 3, [True, True, False]]


def test_a_batch_of_unlike_items():
    a, b = (xr.DataArray([1, 2], dims="t", name=name) for name in "ab")
    assert pad_batch([a, b])[0].name is None
    with pytest.raises(TypeError, match="dask.Array and numpy.ndarray"):
        pad_batch([a.chunk(1), b])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pad(x, 1, "wrap"),
        lambda x: pad_adjoint(x, (1, 0), "wrap"),
        lambda x: pad_to(x, (4, 4, 4)),
        lambda x: pad_batch([xr.DataArray(VALUES, dims=x.dims), x]),
    ],
)
def test_a_variable_that_is_not_cached_is_read_once(call):
    reads = []

    class Stored(xr.backends.BackendArray):
        shape, dtype = VALUES.shape, VALUES.dtype

        def __getitem__(self, key):
            reads.append(key)
            return VALUES[key.tuple]

    class Engine(xr.backends.BackendEntrypoint):
        def open_dataset(self, name, *, drop_variables=None):
            return xr.Dataset({name: (tuple("zyx"), indexing.LazilyIndexedArray(Stored()))})

    call(xr.open_dataarray("wind", engine=Engine, cache=False))
    assert len(reads) == 1


def test_an_unknown_name_is_an_error(globe):
    for call in (
        lambda: pad(globe, {"x": 1}),
        lambda: pad(globe, 1, axes="x"),
        lambda: pad(globe, {"lat": 1}, Pole("x")),
    ):
        with pytest.raises(ValueError, match="'x', but the dimensions are"):
            call()
    with pytest.raises(TypeError, match="each of its DataArrays"):
        pad(globe.to_dataset(), 1)


def test_a_labelled_sign_or_fill_follows_its_labels():
    coords = {"name": ["t", "u", "v"], "lat": [-45, 45], "lon": [0, 90, 180, 270]}
    fields = xr.DataArray(np.ones((3, 2, 4)), coords)
    signs = xr.DataArray([-1, -1, 1], {"name": ["u", "v", "t"]})
    assert pad(fields, {"lat": 1}, Pole("lon", sign=signs))[:, 0, 0].values.tolist() == [1, -1, -1]
    for latitudes in ([45, -45], [135, 45, -45, -135]):
        profile = xr.DataArray(latitudes, {"lat": latitudes})
        padded = pad(fields, {"lat": 1, "lon": 1}, {"lat": "edge", "lon": Constant(profile)})
        assert padded.sel(name="t", lat=[-45, 45], lon=360).values.tolist() == [-45, 45]
