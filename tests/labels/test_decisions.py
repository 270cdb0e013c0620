"""Labels settle a mode's options, or refuse it."""

import numpy as np
import pytest
import xarray as xr
from climate import gaussian
from jobs import distinct
from libraries import assert_close, assert_same

from anypad import (
    Circular,
    Neumann,
    NorthFold,
    Pole,
    Sides,
    map_overlap,
    pad,
    pad_adjoint,
    pad_batch,
    unpad,
    window,
)

A = np.arange(12.0).reshape(3, 4)
LAT, LON = [-60, 0, 60], [0, 90, 180, 270]
GLOBE = {"lat": Pole("lon"), "lon": "circular"}


def on(lat, lon, **attrs):
    return xr.DataArray(distinct((len(lat), len(lon))), {"lat": lat, "lon": lon}, attrs=attrs)


def smooth(x):
    return np.cos(np.radians(x.lat)) * np.cos(np.radians(x.lon + 20))


@pytest.mark.parametrize(
    "lat",
    [
        np.linspace(90, -90, 721),
        np.arange(-85, 90, 10),
        gaussian(8),
        np.arange(-90, 90, 40),  # Only the south pole lies on the grid.
        np.degrees(np.arcsin(np.arange(-0.95, 1, 0.1))),  # Rows of equal area.
    ],
)
@pytest.mark.parametrize("lon", [np.arange(0, 360, 30), np.arange(180, -181, -30)])
@pytest.mark.parametrize("chunks", [None, 300])
def test_a_smooth_field_continues_over_each_pole(lat, lon, chunks):
    x = smooth(on(lat, lon))
    x = x.chunk(chunks) if chunks else x
    y = pad(x, (2, 3), GLOBE)
    assert y.indexes["lat"].is_unique and y.indexes["lon"].is_unique
    assert_close(y, smooth(y))
    assert_same(pad(x, {"lat": (2, 3)}, GLOBE).round(9), y[:, 2:-3].round(9))
    assert_same(pad(x.to_dataset(name="t"), (2, 3), GLOBE).t, y)
    assert_same(window(x, -2, 4, GLOBE), y[:4, :4])
    assert_same(pad_batch([x], (len(lat) + 2, len(lon)), mode=GLOBE)[0][0, -1], y[-2, 2:-3])


@pytest.mark.parametrize("chunks", [None, 300])
def test_the_slope_at_a_pole(chunks):
    x = on(np.linspace(90, -90, 721), LON)
    x = np.cos(np.radians(x.lat)) * np.cos(np.radians(x.lon))
    slope = map_overlap(
        lambda u: (u[:-2] - u[2:]) / np.radians(0.5),
        x.chunk(chunks) if chunks else x,
        {"lat": 1},
        Pole("lon"),
        trim=False,
    )
    assert float(slope[0, 0]) == pytest.approx(-1, abs=1e-5)


@pytest.mark.parametrize("is_dataset", [False, True])
def test_the_adjoint_is_that_of_the_mode_that_the_labels_chose(is_dataset):
    x = on([90, 30, -30, -90], [*LON, 360], standard_name="eastward_wind")
    y = pad(x, 2, GLOBE)
    upstream = y.copy(data=distinct(y.shape, 1))
    sums = pad_adjoint(upstream.to_dataset(name="u") if is_dataset else upstream, 2, GLOBE)
    assert float((x * (sums.u if is_dataset else sums)).sum()) == pytest.approx(
        (y * upstream).sum()
    )


@pytest.mark.parametrize("mode", ["circular", Circular(), Circular(on_grid=True)])
def test_a_last_longitude_that_repeats_the_first(mode):
    lon = np.arange(0, 361, 5)
    y = pad(xr.DataArray(np.sin(np.radians(lon)), {"lon": lon}), 150, mode)
    assert y.lon.values.tolist() == [*range(-750, 1111, 5)]
    assert float(y.sel(lon=-5)) == pytest.approx(-0.0872, abs=1e-4)
    assert_close(y, np.sin(np.radians(y.lon)))


@pytest.mark.parametrize(
    ("lat", "lon", "mode", "message"),
    [
        ([-90, 0, 90], LON, Pole("lon", on_grid=False), "-90, which is on the pole"),
        (LAT, LON, Pole("lon", on_grid=True), "-60, which is not on the pole"),
        (range(-60, 61, 10), LON, Pole("lon"), "end at -60, which is neither"),
        (range(-89, 90), LON, Pole("lon"), "end at -89"),
        (range(-100, 91, 10), LON, Pole("lon"), "end at -100"),
        ([60, 80], LON, Pole("lon"), "end at 60"),
        (LAT, [0, 10, 20, 30], Pole("lon"), "from 0 to 30, do not circle"),
        (LAT, [0, 60, 240, 300], Pole("lon"), "do not circle it evenly"),
        (LAT, [*LON, 360], Sides(0, NorthFold("lon", "F")), r"widths \(0, -1\)"),
        (LAT, [*LON, 360], Sides(0, NorthFold("lon", "F", "U")), r"widths \(-1, 0\)"),
        (LAT, [-90, *LON, 360], "edge", r"Drop 1 before and 1 after"),
    ],
)
@pytest.mark.parametrize("is_dataset", [False, True])
def test_labels_that_contradict_the_mode(lat, lon, mode, message, is_dataset):
    x = on(lat, lon).to_dataset(name="t") if is_dataset else on(lat, lon)
    with pytest.raises(ValueError, match=message):
        pad(x, 1, {"lat": mode, "lon": "wrap"})
    assert pad(x, {"lat": (0, -1)}, {"lat": mode}).sizes["lat"] == len(lat) - 1


def test_on_grid_that_the_longitudes_deny():
    with pytest.raises(ValueError, match="a column would be skipped"):
        pad(on(LAT, LON), {"lon": 1}, Circular(on_grid=True))
    channel = on(LAT, [0, 10, 20])
    assert_same(pad(channel, {"lon": 1}, Circular(on_grid=True)), channel[:, [1, 0, 1, 2, 1]])


@pytest.mark.parametrize("bend", [0, 3])
def test_the_halo_columns_of_a_curvilinear_grid(bend):
    lon = (np.arange(-45, 361, 45) + bend * np.arange(3)[:, None]) % 360
    x = xr.DataArray(distinct((3, 10)), {"nav_lon": (("y", "x"), lon)}, ("y", "x"))
    with pytest.raises(ValueError, match=r"'x' with the widths \(-1, -1\)"):
        pad(x, {"x": 1}, "circular")
    with pytest.raises(ValueError, match="halo columns"):
        pad(x.rename("t").reset_coords(), {"x": 1}, "wrap")
    assert_same(pad(x[:, 1:-1], {"x": 1}, "circular").nav_lon, lon)
    assert_same(pad(x[:, 1:], {"x": (1, 0)}, "circular").nav_lon, lon)
    assert_same(pad(x, {"y": 1}, "circular"), x[[2, 0, 1, 2, 0]])


@pytest.mark.parametrize(
    ("name", "past_pole", "past_fold"),
    [
        ("eastward_wind", -1, 1),
        ("surface_downward_northward_stress", -1, 1),
        ("tendency_of_eastward_wind_due_to_advection_by_northward_wind", -1, 1),
        *[(name, -1, -1) for name in ("x_wind", "sea_water_y_velocity", "grid_eastward_wind")],
        ("product_of_eastward_wind_and_air_temperature", -1, 1),
        ("product_of_eastward_wind_and_northward_wind", 1, 1),
        *[(name, 1, 1) for name in ("square_of_eastward_wind", "eastward_wind standard_error")],
        *[(name, 1, 1) for name in ("upward_air_velocity", "wind_speed", "toa_net_flux")],
        *[(name, 1, 1) for name in ("projection_x_coordinate", "wave_mean_square_x_slope")],
    ],
)
def test_the_sign_follows_the_standard_name(name, past_pole, past_fold):
    x, widths = on(LAT, LON, standard_name=name), {"lat": (0, 1)}
    assert_same(pad(x, widths, Pole("lon"))[-1], past_pole * x[-1, [2, 3, 0, 1]].data)
    assert_same(pad(x, widths, NorthFold("lon", "F"))[-1], past_fold * x[-1, ::-1].data)
    assert_same(pad(x, widths, Pole("lon", sign=1))[-1], x[-1, [2, 3, 0, 1]])


def test_what_no_sign_continues():
    spread = on(LAT, LON, standard_name="x_wind", cell_methods="time: variance")
    assert_same(pad(spread, 1, GLOBE), pad(on(LAT, LON), 1, GLOBE))
    for x in (
        spread.assign_attrs(cell_methods="time: maximum"),
        on(LAT, LON, standard_name="wind_from_direction"),
        on(LAT, LON, standard_name="solar_azimuth_angle"),
    ):
        with pytest.raises(ValueError, match="Give it sign=1"):
            pad(x, 1, GLOBE)


def test_a_staggered_variable_turns_along_its_own_longitude():
    grid = {"lat": LAT, "lon": LON, "slon": np.add(LON, 45), "area": (("lat", "slon"), A)}
    ds = xr.Dataset({"T": (("lat", "lon"), A), "U": (("lat", "slon"), A)}, grid)
    y = pad(ds, {"lat": 1}, Pole("lon", sign={"U": -1}))
    assert y.U[-1].values.tolist() == [-10, -11, -8, -9]
    assert y.area[-1].values.tolist() == [10, 11, 8, 9]
    with pytest.raises(ValueError, match="variable 'U'.*staggered grid along 'i'"):
        pad(ds.drop_vars("slon").rename_dims(slon="i"), {"lat": 1}, Pole("lon"))


def test_a_staggered_variable_needs_its_own_fold():
    variables = {"h": (("yh", "xh"), A), "uo": (("yh", "xq"), A)}
    ds, widths = xr.Dataset(variables, {"dx": (("yh", "xq"), A)}), {"yh": (0, 1)}
    fold = NorthFold("xh", "F", sign={"uo": -1})
    with pytest.raises(ValueError, match="variable 'uo'.*mode of its own"):
        pad(ds, widths, fold)
    own = NorthFold("xq", "F", "U", sign=-1)
    for entry in own, {"yh": own}:
        y = pad(ds, widths, {"yh": fold, "uo": entry})
        assert y.uo[-1].values.tolist() == [-10, -9, -8, -11]
        assert (y.h[-1].values.tolist(), y.dx[-1].values.tolist()) == (
            [11, 10, 9, 8],
            [10, 9, 8, 11],
        )
        assert_same(pad(ds.uo, widths, {"yh": own, "uo": entry}), y.uo)
    assert (
        pad(ds[["h"]].assign_coords(dx=ds.dx), widths, NorthFold("xh", "F")).dx[-1].isnull().all()
    )
    assert pad(ds, {"yh": (1, 0)}, Sides(0, fold)).uo.shape == (4, 4)


def test_rows_that_are_staggered_need_their_own_fold():
    ds, fold = xr.Dataset({"h": (("yh", "xh"), A), "v": (("yq", "xh"), A)}), NorthFold("xh", "F")
    widths, own = {"yh": (0, 1), "yq": (0, 1)}, NorthFold("xh", "F", "V")
    with pytest.raises(ValueError, match="the same NorthFold"):
        pad(ds, widths, fold)
    for modes in {"yh": fold, "yq": own}, {"yh": fold, "yq": fold, "v": own}:
        assert pad(ds, widths, modes).v[-1].values.tolist() == [7, 6, 5, 4]


def test_longitudes_with_a_jump_continue_from_the_nearer_edge():
    y = pad(on(LAT, [0, 90, -180, -90]), {"lon": 1}, "circular")
    assert y.lon.values.tolist() == [-90, 0, 90, -180, -90, 0]


def test_an_integer_mask_takes_its_own_mode():
    ds = xr.Dataset({"t": ("x", [1.0, 2.0]), "mask": ("x", [3, 4])})
    for options in {"mode": Neumann(0)}, {"value": np.nan}:
        with pytest.raises((TypeError, ValueError), match="as in mode={..., 'mask': 'replicate'}"):
            pad(ds, 1, **options)
    y = pad(ds, 1, {"x": Neumann(0), "mask": "constant"}, value=9)
    assert (y.t.values.tolist(), y.mask.values.tolist()) == ([1, 1, 2, 2], [9, 3, 4, 9])
    y = pad(ds, 1, {"t": "constant", "mask": "edge"}, value=0.5)
    assert (y.t.values.tolist(), y.mask.values.tolist()) == ([0.5, 1, 2, 0.5], [3, 3, 4, 4])
    with pytest.raises(ValueError, match="value= is the fill"):
        pad(ds, 1, {"x": "wrap", "mask": "edge"}, value=1)
    with pytest.raises(ValueError, match="no entry for axis"):
        pad(ds, 1, {"mask": "edge"})


def test_a_dict_of_signs_or_fills_serves_a_data_array():
    u = on(LAT, LON).rename("u")
    assert_same(pad(u, {"lat": 1}, Pole("lon", sign={"u": -1, "v": -1}))[0], -u[0, [2, 3, 0, 1]])
    assert pad(u, 1, value={"u": 3})[0, 0] == 3 and pad(u, 1, value={"t": 3})[0, 0].isnull()
    with pytest.raises(ValueError, match="the array has no name"):
        pad(u.rename(None), 1, value={"u": 3})


def test_auxiliary_coordinates_move_as_the_data_where_the_axis_wraps():
    labels = {"dx": [1, 2, 3, 4], "days": [31, 28, 31, 30], "name": list("abcd")}
    x = xr.DataArray(A[0], {name: ("x", each) for name, each in labels.items()}, "x")
    y = pad(x, 1, "circular")
    for name, each in labels.items():
        assert y[name].values.tolist() == [each[-1], *each, each[0]]
    xr.testing.assert_identical(unpad(y, 1), x)
    assert pad(x, 1, "edge").dx.values.tolist() == [0, 1, 2, 3, 4, 5]
    weighted = on(LAT, LON).assign_coords(weight=("lat", [1, 2, 3]))
    assert pad(weighted, 1, GLOBE).weight.values.tolist() == [1, 1, 2, 3, 3]


@pytest.mark.parametrize("dtype", ["float32", "int64", "M8[s]"])
def test_a_coordinate_is_even_to_a_thousandth_of_a_step(dtype):
    def beyond(jitter):
        labels = (50_000 * np.arange(4) + [0, jitter, -jitter, 0]).astype(dtype)
        return pad(xr.DataArray(A[0], {"y": labels}), 1).y[[0, -1]]

    assert_same(beyond(6), np.array([-50_000, 200_000]).astype(dtype))
    assert beyond(60).isnull().all()
