"""How each kind of coordinate continues, and that it comes back as it was."""

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from climate import gaussian, months, pairs
from jobs import distinct
from libraries import assert_same

from anypad import (
    Circular,
    CubedSphere,
    Dirichlet,
    NorthFold,
    Pole,
    Sides,
    Symmetric,
    pad,
    pad_adjoint,
    unpad,
    window,
)

NAN = np.nan


def along(labels, name="t", **attrs):
    return xr.DataArray(np.ones(len(labels)), {name: (name, labels, attrs)})


def assert_labels(found, expected):
    xr.testing.assert_identical(found.coords.to_dataset(), expected.coords.to_dataset())
    for name in expected.coords:
        assert found[name].dtype == expected[name].dtype
    assert {n: type(i) for n, i in found.indexes.items()} == {
        n: type(i) for n, i in expected.indexes.items()
    }


def middles(edges):
    return edges[:-1] + np.diff(edges) / 2


def starts(freq, count=8):
    return pd.date_range("2023-06", periods=count, freq=freq, unit="ns").values


CALENDARS = ["noleap", "all_leap", "360_day", "julian", "standard"]
SERIES = [
    np.arange(-2, 5),
    np.arange(10, -4, -2),
    np.arange(1, 8, dtype="uint8"),
    np.arange(1, 8, dtype="uint64"),
    np.arange(7, dtype="float32") / 4,
    np.arange(7) * np.timedelta64(90, "m"),
    pd.date_range("2024-02-26", periods=7),
    pd.date_range("2024-01-29", periods=7),
    *[pd.date_range("2023-05", periods=7, freq=f) for f in ("MS", "ME", "QS", "YS", "YE", "10YS")],
    pd.date_range("2023-05", periods=7, freq="MS")[::-1],
    pd.date_range("2023-05", periods=7, freq="MS") + pd.Timedelta("14D6h"),
    *[middles(starts(freq)) for freq in ("MS", "QS-DEC", "YS")],
    pd.DatetimeIndex(middles(starts("MS"))).floor("D"),
    *[months("2001-05-01", 7, calendar) for calendar in CALENDARS],
    *[middles(months("2003-12-01", 8, calendar)) for calendar in CALENDARS],
    xr.date_range("2001-02-24", periods=7, freq="36h", calendar="360_day", use_cftime=True),
    pd.date_range("2024-03-30 22:00", periods=7, freq="h", tz="Europe/Paris"),
    pd.date_range("2024-03-30 22:00", periods=7, freq="h", tz="Asia/Tokyo", unit="ns"),
    *[pd.date_range(f"2024-03-{day}", periods=7, tz="Europe/Paris") for day in (26, 28)],
    pd.date_range("2024-03-28 09:00", periods=7, tz="Europe/Paris"),
    pd.date_range("2023-11", periods=7, freq="MS", tz="America/Denver"),
    pd.period_range("2024-01", periods=7, freq="M"),
    pd.interval_range(0, 7),
]


@pytest.mark.parametrize("whole", SERIES)
def test_a_series_continues_in_its_own_type(whole):
    x = along(whole[2:5])
    assert_labels(pad(x, 2, "reflect"), along(whole))
    assert_labels(window(x, 4, 1), along(whole[6:]))
    assert_labels(pad(x, (2, -4)), along(whole[:1]))
    assert_labels(unpad(pad(x, 2), 2), x)


def test_times_with_a_zone_can_be_resampled():
    x = along(pd.date_range("2024-01-01 01:00", periods=22, freq="h", tz="Asia/Tokyo"))
    assert pad(x, 1, "edge").resample(t="D").count().values.tolist() == [24]


@pytest.mark.parametrize(
    ("grid", "step"),
    [
        (np.arange(0, 90, 0.1).astype("float32"), 0.1),
        (np.arange(0, 350, 0.1).astype("float32").astype(float), 0.1),
        (np.round(np.arange(100, 400) / 12, 4), 1 / 12),
        (np.round(np.arange(100, 400) / 12, 4).astype("float32"), 1 / 12),
        (np.round(np.arange(100, 400) / 12, 3), 1 / 12),
    ],
)
def test_a_grid_is_even_to_the_rounding_of_files(grid, step):
    labels = pad(along(grid), 1).t.values
    assert_same(labels[1:-1], grid)
    np.testing.assert_allclose(labels[[0, -1]], grid[[0, -1]] + [-step, step], atol=3e-5)


def test_a_narrow_coordinate_does_not_wrap():
    x = along(np.array([0, 200], "uint8"))
    assert pad(x, 1).t.values.tolist() == [-200, 0, 200, 400]
    assert_labels(unpad(pad(x, 1), 1), x)


@pytest.mark.parametrize(
    "labels",
    [
        *([1000, 850, 500], [5], [1.0, 2.0, np.inf], list("abc"), [True, False], gaussian(1280)),
        np.array([0, 1, 3, 4], "float32") + 2451545,
        np.array([2**63, 2**63 + 1], "uint64"),
        np.array([2**60, 2**60 + 1, 2**60 + 3]),
        np.array([1, 2, 4], "m8[ns]"),
        pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-04"]),
        pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-04"]).tz_localize("Asia/Tokyo"),
        months("2001-01-01", 4)[[0, 1, 3]],
        pd.CategoricalIndex(["low", "high"]),
        pd.IntervalIndex.from_breaks([0, 1, 5]),
    ],
)
@pytest.mark.parametrize("mode", ["constant", "circular"])
def test_all_else_is_missing_outside_and_comes_back(labels, mode):
    x = along(labels, units="m")
    y = pad(x, (1, 2), mode)
    assert pd.isna(y.t.to_index()).tolist() == [True] + [False] * len(labels) + [True] * 2
    assert_labels(unpad(y, (1, 2)), x)
    assert_labels(pad_adjoint(y, (1, 2), mode), x)
    assert_labels(pad(pad(y, 3), (-4, -5)), x)


@pytest.mark.parametrize(
    "dates",
    [
        np.array(["2262-04-10", "2262-04-11"], "M8[ns]"),
        np.array(["2262-03-01", "2262-04-01"], "M8[ns]"),
        np.array(["2023-10-30", "2023-12-30"], "M8[ns]"),
    ],
)
def test_a_date_that_cannot_be_is_missing(dates):
    assert pad(along(dates), (0, 1)).t.isnull().values.tolist() == [False, False, True]


def test_a_level_is_selected_by_its_label():
    x = xr.DataArray([1, 2, 3], {"level": [1000, 2, 1]})
    assert pad(x, 2).sel(level=1) == 3


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (along([0, 60, 180, 300], "lon"), [-60, 0, 60, 180, 300, 360, 420]),
        (along([300, 180, 60, 0], "Longitude"), [360, 300, 180, 60, 0, -60, -180]),
        (along([0, 60, 300], "x", units="degrees_E"), [-60, 0, 60, 300, 360, 420]),
        (along([7], "x", standard_name="longitude"), [-353, 7, 367, 727]),
        (along([0, 1, 3], "lon", units="radians"), [3 - np.pi * 2, 0, 1, 3, np.pi * 2, 7.283185]),
        (along(np.array([0, 60, 250], "uint8"), "lon"), [-110, 0, 60, 250, 360, 420]),
        (along([10, 11, 12], "lon"), [9, 10, 11, 12, 13, 14]),
        (along([0, 60, 300], "x"), [NAN, 0, 60, 300, NAN, NAN]),
    ],
)
@pytest.mark.parametrize("mode", ["circular", Circular(offset=1)])
def test_longitudes_repeat_a_turn_apart(x, expected, mode):
    y = pad(x, (1, 2), mode)
    np.testing.assert_allclose(y[x.dims[0]], expected, rtol=1e-6)
    assert_labels(unpad(y, (1, 2)), x)


@pytest.mark.parametrize(
    ("lat", "on_grid", "expected"),
    [
        ([-80, -30, 40, 85], False, [-150, -100, -80, -30, 40, 85, 95]),
        ([85, 40, -30, -80], False, [140, 95, 85, 40, -30, -80, -100]),
        ([-90, -70, 60, 90], True, [-240, -110, -90, -70, 60, 90, 120]),
        ([-60, 0, 60], False, [-180, -120, -60, 0, 60, 120]),
    ],
)
def test_latitudes_are_mirrored_about_the_pole(lat, on_grid, expected):
    x = xr.DataArray(np.ones((len(lat), 2)), {"lat": lat, "lon": [0, 180]})
    y = pad(x, {"lat": (2, 1)}, Pole("lon", on_grid=on_grid, sign=-1))
    assert y.lat.values.tolist() == expected


def test_each_side_has_its_own_rule():
    x = xr.DataArray(np.ones((3, 2)), {"lat": [0, 50, 80], "lon": [0, 180]})
    assert_same(pad(x, {"lat": 1}, Sides(0, Pole("lon"))).lat, np.array([NAN, 0, 50, 80, 100]))


@pytest.mark.parametrize(
    ("modes", "plain"),
    [
        (["reflect", "circular"], None),
        ([Symmetric(-1), Circular(2.0, 1.0)], ["symmetric", "circular"]),
        ([Pole("x", sign=-1), "circular"], [Pole(1), "circular"]),
        (
            [Sides(5, NorthFold("x", "T", "V", sign=-1)), "circular"],
            [Sides(NAN, NorthFold(1, "T", "V")), "circular"],
        ),
        (["mean", Sides("edge", Dirichlet(1))], [NAN, Sides("edge", NAN)]),
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_coordinates_of_two_dimensions_move_as_the_data(modes, plain, is_lazy):
    grid = distinct((4, 6))
    labels = {"nav_lat": grid, "cell": grid.astype("int16"), "name": grid.astype(str)}
    x = xr.DataArray(grid, {k: (("y", "x"), v) for k, v in labels.items()}, ("y", "x"))
    y = pad(x.chunk(2) if is_lazy else x, (1, 2), modes)
    assert_same(y.nav_lat, pad(grid, (1, 2), plain or modes))
    assert np.array_equal(y.cell, np.trunc(y.nav_lat), equal_nan=True)
    assert bool(y.nav_lat.chunks) == is_lazy
    xr.testing.assert_identical(unpad(y, (1, 2)), x)


def test_coordinates_on_faces_have_no_corners():
    grid, dims = distinct((6, 2, 2)), ("face", "y", "x")
    x = xr.DataArray(grid, {"area": (dims, grid), "plane": (dims[1:], grid[0])}, dims)
    y = pad(x, 1, CubedSphere("face"), axes=("y", "x"))
    assert_same(y.area, pad(grid, 1, CubedSphere(0, corners=NAN), axes=(1, 2)))
    assert_same(y.plane, pad(grid[0], 1, NAN))


# Missing labels leave the index unsorted, and pandas before 3.1 remarks on the speed of that.
@pytest.mark.filterwarnings("ignore:indexing past lexsort depth")
def test_a_multi_index_and_a_second_index_stay():
    x = xr.DataArray(distinct((2, 2)), {"a": [1, 2], "b": ["p", "q"]}).stack(z=("a", "b"))
    y = pad(x, 1)
    assert y.sel(a=2, b="p") == x[2]
    assert_labels(unpad(y, 1), x)
    x = along([1, 2, 3]).assign_coords(name=("t", list("abc"))).set_xindex("name")
    assert pad(x, 1).sel(name="b").t == 2
    assert not pad(x.drop_indexes(["t", "name"]), 1).xindexes


def bounded(name, centres, bounds):
    return xr.Dataset({"b": ((name, "nv"), bounds)}, {name: (name, centres, {"bounds": "b"})})


def test_bounds_keep_in_step():
    edges = months("2001-06-01", 6)
    whole = bounded("time", middles(edges), pairs(edges))
    xr.testing.assert_identical(pad(whole.isel(time=[1, 2, 3]), 1), whole)
    assert isinstance(whole.b.values[0, 0], cftime.DatetimeNoLeap)

    x = bounded("lon", [10, 200], [[0, 90], [90, 360]])
    assert pad(x, 1, "wrap").b.values.tolist() == [[-270, 0], [0, 90], [90, 360], [360, 450]]
    assert pad(bounded("z", [1, 2, 4], pairs(np.arange(4))), 1).b[[0, -1]].isnull().all()


def test_bounds_past_a_pole_are_still_in_order():
    x = bounded("lat", [-80, 0, 70], [[-90, -50], [-50, 40], [40, 90]]).assign_coords(lon=[0, 180])
    assert pad(x, {"lat": 1}, Pole("lon")).b.values[[0, -1]].tolist() == [[-130, -90], [90, 140]]
    clipped = bounded("lat", [-90, 0, 90], [[-90, -45], [-45, 45], [45, 90]])
    assert pad(clipped, 1).b.values[[0, -1]].tolist() == [[-225, -135], [135, 225]]


def test_longitudes_that_cross_the_date_line_circle_the_globe():
    x = xr.DataArray(np.ones((96, 4)), {"lat": gaussian(96), "lon": [90, 180, -90, 0]})
    assert pad(x, 1, [Pole("lon"), "circular"]).lat[-1] == 180 - gaussian(96)[-1]


def test_encoding_stays_but_for_the_shape():
    x = along([1, 2, 4]) * 280
    x.encoding = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 280, "_FillValue": -1}
    kept, x.encoding["chunks"] = dict(x.encoding), (3,)
    x.t.encoding = {"dtype": "i1", "zlib": True, "chunksizes": (3,)}
    y = pad(x, 1, value=NAN)
    assert (
        y.encoding == unpad(y, 1).encoding == pad(x.to_dataset(name="a"), 1, 281).a.encoding == kept
    )
    assert unpad(y, 1).t.encoding == {"zlib": True}


@pytest.mark.parametrize("mode", ["constant", "circular"])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize(
    "whole", [[165, 170, 175, -180, -175, -170], [345, 350, 355, 0, 5, 10], [10, 5, 0, 355, 350]]
)
def test_even_longitudes_continue_across_a_jump(whole, dtype, mode):
    x = along(np.array(whole[1:-1], dtype), "lon")
    assert pad(x, 1, mode).lon.values.tolist() == whole
    assert_labels(unpad(pad(x, 1, mode), 1), x)


@pytest.mark.parametrize("chunks", [None, 2])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda x: pad(x, 1, "extrapolate"), [0, 1, 2, 3, 4]),
        (lambda x: pad_adjoint(x, 1, "edge"), [6]),
    ],
)
def test_computed_values_do_not_overflow_their_packing(chunks, change, expected, tmp_path):
    x = xr.DataArray([1.0, 2, 3], dims="t", name="v")
    x.encoding = {"dtype": "int16", "scale_factor": 1e-4, "_FillValue": -32767}
    change(x.chunk(chunks) if chunks else x).to_netcdf(tmp_path / "x.nc")
    assert np.allclose(xr.load_dataarray(tmp_path / "x.nc"), expected)
    assert pad(x, 1, "mean").encoding == pad(x, (1, 0), "extrapolate").encoding == x.encoding
