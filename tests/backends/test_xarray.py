"""DataArrays: names of dimensions, batches and reads. tests/labels has their coordinates."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from jobs import distinct
from libraries import assert_same
from xarray.core import indexing

from anypad import Dirichlet, Pole, pad, pad_adjoint, pad_batch, pad_to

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


def test_cropping_keeps_every_coordinate(globe):
    xr.testing.assert_identical(pad(globe, {"lon": (-1, 0)}), globe.isel(lon=slice(1, None)))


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
