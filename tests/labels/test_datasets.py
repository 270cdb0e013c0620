"""A Dataset is padded as each of its variables is."""

import numpy as np
import pytest
import xarray as xr
from climate import climate
from jobs import distinct
from libraries import assert_same

import anypad
from anypad import CubedSphere, Dirichlet, NorthFold, Pole, pad, pad_adjoint, pad_to, unpad, window
from anypad._spec.modes.names import NAMED

WIDTHS = {"time": (1, 2), "level": (0, 1), "lat": 2, "lon": (9, 1)}
GLOBE = {"time": "edge", "level": Dirichlet(1), "lat": Pole("lon"), "lon": "circular"}


@pytest.fixture(params=["numpy", "dask", "file"])
def ds(request, tmp_path):
    if request.param != "file":
        yield climate().chunk(lat=4, lon=5) if request.param == "dask" else climate()
        return
    climate().to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc") as opened:
        yield opened


@pytest.mark.parametrize("mode", [GLOBE, *NAMED])
def test_unpad_undoes_pad(ds, mode):
    y = pad(ds, WIDTHS, mode)
    xr.testing.assert_identical(unpad(y, WIDTHS), ds)
    for name in ("t", "u"):
        xr.testing.assert_identical(y[name], pad(ds[name], WIDTHS, mode))
        assert bool(y[name].chunks) == bool(ds[name].chunks)
    assert [*y.data_vars] == [*ds.data_vars]


def test_it_can_be_written_and_read_again(ds, tmp_path):
    y = pad(ds, WIDTHS, GLOBE)
    y.to_netcdf(tmp_path / "out.nc")
    xr.testing.assert_identical(unpad(xr.load_dataset(tmp_path / "out.nc"), WIDTHS), ds)


def test_the_other_functions(ds):
    y = pad(ds, WIDTHS, GLOBE)
    sums = pad_adjoint(y, WIDTHS, GLOBE)
    xr.testing.assert_identical(sums.t, pad_adjoint(y.t, WIDTHS, GLOBE))
    xr.testing.assert_identical(sums.time_bnds, ds.time_bnds)
    box = window(ds, (-1, 6), (3, 3), [GLOBE["lat"], "wrap"], axes=("lat", "lon"))
    expected = pad(ds, {"lat": 1, "lon": 1}, GLOBE).isel(lat=slice(3), lon=slice(7, 10))
    xr.testing.assert_identical(box, expected)
    padded, widths = pad_to(ds, multiple_of=4, axes=[*WIDTHS])
    assert widths == {"time": (0, 1), "level": (0, 1), "lat": (0, 2), "lon": (0, 0)}
    xr.testing.assert_identical(unpad(padded, widths), ds)
    cropped, widths = pad_to(ds, 2, axes="lat", crop=True)
    xr.testing.assert_identical(cropped, ds.isel(lat=[0, 1]))
    assert pad(ds, 1).sizes == {"time": 5, "level": 5, "lat": 8, "lon": 10, "nv": 2}


def test_a_window_leaves_the_rest_in_the_file(tmp_path):
    climate().to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc") as ds:
        window(ds, -1, 3, "wrap", axes="lon")
        assert not (ds.t.variable._in_memory or ds.area.variable._in_memory)


@pytest.mark.parametrize("calendar", ["noleap", "standard"])
def test_dates_that_are_still_in_the_file(tmp_path, calendar):
    attributes = {"units": "days since 1600-01-01", "calendar": calendar}  # Too early for pandas.
    days = ("x", 146_000 + np.array([0, 1, 4, 9]), attributes)
    xr.Dataset({"seen": days}, {"sent": days}).to_netcdf(tmp_path / "in.nc")
    whole = xr.load_dataset(tmp_path / "in.nc")
    for call in (
        lambda ds: pad(ds, {"x": (2, -1)}, "wrap"),
        lambda ds: pad(ds.seen, 1, "reflect"),
        lambda ds: window(ds.seen, -1, 3, "wrap"),
    ):
        with xr.open_dataset(tmp_path / "in.nc") as opened:
            xr.testing.assert_identical(call(opened), call(whole))


def test_fills_and_signs_by_variable(ds):
    y = pad(ds, {"lat": 1}, Pole("lon", sign={"u": -1, "zonal": -1}))
    assert_same(y.u, pad(ds.u, {"lat": 1}, Pole("lon", sign=-1)))
    assert_same(y.t, pad(ds.t, {"lat": 1}, Pole("lon")))
    assert_same(y.zonal, pad(ds.zonal, {"lat": 1}, "antisymmetric"))
    edge = pad(ds, {"lat": 1}, value={"t": 280}).isel(lat=0)
    assert (edge.t == 280).all() and edge.u.isnull().all()
    wall = pad(ds, {"lat": 1}, Dirichlet(ds[["t"]].isel(lat=0)))
    assert_same(wall.t[:, :, 0], ds.t[:, :, 0])
    assert_same(wall.zonal, pad(ds.zonal, {"lat": 1}, Dirichlet(0)))


def test_a_variable_with_no_longitude_is_only_mirrored():
    ds = xr.Dataset({"a": ("y", [1, 2, 3, 4]), "b": ("x", [5, 6, 7])})
    y = pad(ds, {"y": (0, 2)}, NorthFold("x", "T", "V"))
    assert (y.a.values.tolist(), y.b.values.tolist()) == ([1, 2, 3, 4, 2, 1], [5, 6, 7])


def test_scalars_and_vectors_on_faces():
    dims, wind = ("c", "face", "y", "x"), distinct((2, 6, 3, 3))
    ds = xr.Dataset({"wind": (dims, wind), "t": (dims[1:], wind[0]), "n": ("face", range(6))})
    y = pad(ds, 1, CubedSphere("face", vector_axis="c"), axes=("y", "x"))
    assert_same(y.wind, pad(wind, 1, CubedSphere(1, vector_axis=0), axes=(2, 3)))
    assert_same(y.t, pad(wind[0], 1, CubedSphere(0), axes=(1, 2)))
    with pytest.raises(ValueError, match=r"variable 'flat'.* needs \['face'\]"):
        pad(ds.assign(flat=ds.t[0]), 1, CubedSphere("face"), axes=("y", "x"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: pad(ds, {0: 1}), "no order"),
        (lambda ds: pad(ds, [(1, 1), (0, 0), (0, 0), (1, 1)]), "no order"),
        (lambda ds: pad(ds, 1, ["wrap", "edge", "edge", "edge"]), "no order"),
        (lambda ds: pad(ds, {"y": 1}), "'y', but the dimensions are"),
        (lambda ds: pad(ds, {"lat": -4}), "crop more than"),
        (lambda ds: pad(ds, 1, value={"T": 1}), "names 'T', but the variables are"),
        (lambda ds: pad(ds, {"lat": 1}, Pole("lon", sign={"u": 2})), "variable 'u'.*1 or -1"),
        (lambda ds: pad(ds.assign(n=ds.t > 0), 1, "mean"), "variable 'n'.*bool"),
        (lambda ds: pad(ds, 1, out=ds), "without out="),
        (lambda ds: anypad.fill_halo(ds, 1), "take a Dataset"),
        (lambda ds: anypad.pad_batch([ds]), "take a Dataset"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(climate())


def test_an_integer_variable_passes_through_a_mode_that_computes():
    ds = climate().assign(n=("time", np.arange(3)))
    xr.testing.assert_identical(pad(ds, {"lat": 1}, Dirichlet(0)).n, ds.n)
