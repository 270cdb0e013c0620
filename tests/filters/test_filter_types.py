"""`correlate` on arrays that carry more than numbers: labels, masks, units and affines."""

import astropy.units as u
import dask.array as da
import jax
import numpy as np
import pint
import pytest
import torch
import xarray as xr
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jobs import distinct
from libraries import assert_close, assert_same

from anypad import Dirichlet, Pole, correlate

KERNEL = distinct((3, 2), 1)


def wind():
    coordinates = {"level": [850, 500], "lat": [-90.0, 0, 90], "lon": np.arange(4) * 90.0}
    notes = {"standard_name": "eastward_wind", "actual_range": (-3, 3)}
    return xr.DataArray(distinct((2, 3, 4)), coordinates, [*coordinates], "u", notes)


def test_labels_decide_the_mode_and_stay():
    x = wind()
    x.encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -999}
    y = correlate(x, KERNEL, {"lat": Pole("lon"), "lon": "wrap"}, axes=("lat", "lon"))
    assert_close(y, correlate(x.values, KERNEL, [Pole(2, on_grid=True, sign=-1), "wrap"]))
    assert y.coords.identical(x.coords) and y.name == "u"
    assert y.attrs == {"standard_name": "eastward_wind"} and "scale_factor" not in y.encoding
    assert np.isnan(correlate(x, [1, 1, 1]).values[0, 0]).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("padding", "labels"),
    [("causal", [0, 10, 20, 30]), ("valid", [10, 20]), ("full", [-10, 0, 10, 20, 30, 40])],
)
def test_a_cell_is_labelled_by_its_windows_centre_if_the_length_changes(padding, labels):
    x = xr.DataArray(distinct(4), {"t": [0, 10, 20, 30]}, name="a")
    for given in x, x.to_dataset():
        assert (
            correlate(given, [1, 2, 3], "edge", axes="t", padding=padding).t.values.tolist()
            == labels
        )


def test_a_kernel_with_dimensions_goes_by_their_names():
    x, cells = wind(), distinct((2, 3, 2), 1)
    kernel = xr.DataArray(cells, {"level": [850, 500]}, x.dims)[::-1].transpose(
        "lon", "level", "lat"
    )
    expected = correlate(x.values, cells, "wrap", axes=(1, 2))
    assert_close(correlate(x, kernel, "wrap", axes=("lat", "lon")), expected)
    assert_close(correlate(x, kernel.sel(level=850), "wrap")[0], expected[0])
    with pytest.raises(ValueError, match="Rename them"):
        correlate(x, xr.DataArray(KERNEL))
    with pytest.raises(ValueError, match="Broadcast x first"):
        correlate(x[:1], cells, axes=(1, 2))


def test_a_marker_of_missing_cells_is_not_summed():
    x = xr.DataArray([1, -999.0, 4, 8, 16], attrs={"_FillValue": -999.0})
    for given in x, x.chunk(2):
        assert correlate(given, [1, 1]).values.tolist() == [-999, -999, -999, 12, 24]


def test_a_dataset_filters_each_variable_that_has_the_axes():
    x = wind()
    data = xr.Dataset(
        {"u": x, "t": x[0].drop_vars("level").T.drop_attrs(deep=False), "n": ("level", [1, 2])}
    )
    modes = {"lat": Pole("lon"), "lon": "wrap"}
    y = correlate(data, KERNEL, {**modes, "t": "edge"}, axes=("lat", "lon"))
    xr.testing.assert_identical(y.u, correlate(x, KERNEL, modes, axes=("lat", "lon")))
    assert_close(y.t, correlate(data.t.values, KERNEL.T, "edge"))
    assert y.n.identical(data.n)
    with pytest.raises(ValueError, match="one by one"):
        correlate(data, np.ones((3, 3)), "wrap", axes="lon")
    with pytest.raises(ValueError, match="have no order"):
        correlate(data, np.ones((3, 3)), "wrap")
    with pytest.raises(ValueError, match="variable 'mean'.*lacks"):
        correlate(data.assign(mean=x.mean("lon")), KERNEL, "wrap", axes=("lat", "lon"))
    with pytest.raises(TypeError, match="variable 'n'.*int64"):
        correlate(data, [1, 1], axes="level")


def test_a_window_that_reads_a_masked_cell_is_masked(engine):
    x = np.ma.masked_equal([1.0, 2, 99, 8, 16], 99)
    for given in x, da.from_array(x, 2, asarray=False):
        y = correlate(given, [1, 0, 10], value=np.ma.masked)
        assert (y if given is x else y.compute()).tolist() == [None, None, 82, None, None]
    out = np.ma.zeros(5)
    assert correlate(x, [[1, 1]], "wrap", separable=True, out=out) is out
    assert out.tolist() == [17, 3, None, None, 24]


def test_a_quantity_keeps_its_unit():
    registry = pint.UnitRegistry()
    for metre, centimetre in (u.m, u.cm), (registry.m, registry.cm):
        x, out = np.array([1.0, 2]) * metre, np.zeros(2) * metre
        for given in None, out:
            y = correlate(x, [1, 10], Dirichlet(300 * centimetre), out=given)
            assert (y == np.array([15, 21]) * metre).all()
        assert y is out
        with pytest.raises(TypeError, match="no unit"):
            correlate(x, np.ones(2) / metre)
    with pytest.raises(ValueError, match="to_base_units"):
        correlate(registry.Quantity(np.ones(3), "degC"), [1, -1])


def test_a_subclass_says_what_its_sums_are():
    from astropy.coordinates import Angle, Latitude

    assert type(correlate(Latitude([60, 70, 80] * u.deg), [1, 1])) is Angle
    assert correlate(np.ones(3) * u.ABmag, [0.5, 0.5]).unit == u.ABmag


@pytest.mark.slow  # MONAI takes seconds to import.
def test_a_metatensors_affine_follows_the_windows_centres():
    from monai.data import MetaTensor

    x, kernel = MetaTensor(torch.rand(1, 5, 5, 5), torch.eye(4) * 2), torch.rand(3, 5, 1)
    assert torch.equal(correlate(x, kernel).affine, x.affine)
    y = correlate(x, kernel, padding="valid")
    assert y.affine[:3, 3].tolist() == [2, 4, 0]
    assert_same(y.as_tensor(), correlate(x.as_tensor(), kernel, padding="valid"))


def test_chunks_stay_and_nothing_is_computed_early():
    def never(block):
        raise AssertionError

    x = da.ones((2, 8, 9), chunks=(1, 4, 3)).map_blocks(never, meta=np.ones((0, 0, 0)))
    assert correlate(x, KERNEL, "wrap").chunks == x.chunks
    cells = distinct((1, 8, 9))
    bank = correlate(da.from_array(cells, 4), distinct((2, 3, 3)), "wrap", axes=(1, 2))
    assert_close(bank, correlate(cells, distinct((2, 3, 3)), "wrap", axes=(1, 2)))


def test_shards_of_jax_exchange_only_their_halos():
    x, sharding = distinct((8, 6)), NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec("d"))
    split = jax.device_put(x, sharding)
    y = correlate(split, KERNEL, "reflect")
    assert y.sharding.is_equivalent_to(sharding, 2)
    assert_close(y, correlate(x, KERNEL, "reflect"))
    assert "ppermute" in str(jax.make_jaxpr(lambda: correlate(split, KERNEL, "reflect"))())
    assert_close(correlate(split, KERNEL, padding="valid"), correlate(x, KERNEL, padding="valid"))
