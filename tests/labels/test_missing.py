"""The default border is missing, and a file gets the values that were computed."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from libraries import assert_same

from anypad import Pole, compat, map_overlap, pad, pad_adjoint, pad_batch, pad_to, window

NAN = np.nan
PACKED = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280.0}


@pytest.mark.parametrize(
    ("values", "attrs", "encoding", "missing"),
    [
        (np.array([1, 2], "f4"), {}, {"_FillValue": -9.0}, NAN),
        (np.array([1, 2], "c8"), {}, {}, complex(NAN, NAN)),
        (np.array([1, 2], "M8[ns]"), {}, {}, "NaT"),
        (np.array([1, 2], "m8[s]"), {}, {}, "NaT"),
        (np.array([1, 2], "i2"), {}, {}, 0),
        (np.array([1, 2], "i2"), {"_FillValue": NAN}, {}, 0),
        (np.array([1, 2], "i2"), {"_FillValue": -9999}, {}, -9999),
        (np.array([1, 2], "f4"), {"_FillValue": -9999.0}, {}, NAN),
        (np.array([1, 2], "u1"), {"nodata": 255}, {}, 255),
        (np.array([1, 2], "i2"), {}, {"missing_value": -1}, -1),
        (np.array(["a", "b"]), {}, {}, ""),
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_default_border(values, attrs, encoding, missing, is_lazy):
    x = xr.DataArray(values, dims="x", name="v", attrs=attrs)
    x = x.chunk(1) if is_lazy else x
    x.encoding = encoding
    expected = np.append(values, np.array(missing, values.dtype))
    for y in (
        pad(x, (0, 1)),
        pad(x.to_dataset(), (0, 1)).v,
        pad_to(x, 3)[0],
        window(x, 0, 3),
        pad_batch([x], 3)[0][0],
    ):
        assert_same(y, expected)
    assert_same(map_overlap(lambda u: u[1:], x, (0, 1), trim=False), expected[1:])
    for y in pad(x, 1, "zeros"), pad(x, 1, value=0), compat.torch_pad(x, (1, 1)):
        assert_same(y[0], np.zeros((), values.dtype))


@pytest.mark.parametrize("key", ["_FillValue", "nodata"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_marker_is_not_computed_with(is_lazy, key):
    x = xr.DataArray([[1.0, -9999], [3, 6]], dims=("y", "x"), attrs={key: -9999})
    x = x.chunk(1) if is_lazy else x
    assert pad(x, {"y": (1, 0)}, Pole("x", sign=-1))[0].values.tolist() == [-9999, -1]
    halo = map_overlap(lambda u: u[:-1], x, {"y": (1, 0)}, Pole("x", sign=-1), trim=False)
    assert halo[0].values.tolist() == [-9999, -1]
    counts = xr.Dataset({"n": x.astype("i2")})
    y = pad(counts, (0, 1), {"y": "constant", "x": "mean"}).n
    assert_same(y[:, -1], np.array([-9999, 4, -9999], "i2"))


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize(
    "encoding",
    [
        PACKED,
        PACKED | {"_FillValue": -32767},
        PACKED | {"missing_value": 0},
        {"dtype": "int16", "_FillValue": 0},
        {"dtype": "float32", "_FillValue": 0},
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        *[{"value": value} for value in (0, 280, 270.5, np.array([400.0]))],
        *[{"mode": mode} for mode in ("mean", "antisymmetric", "extrapolate")],
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_what_is_written_is_what_was_computed(encoding, options, is_lazy, tmp_path):
    t = xr.DataArray([260.0, 301.0], dims="x", name="t")
    t = t.chunk(1) if is_lazy else t
    t.encoding = dict(encoding)
    for y in pad(t, 1, **options), pad(t.to_dataset(), 1, **options).t:
        y.to_netcdf(tmp_path / "t.nc")
        np.testing.assert_allclose(xr.load_dataarray(tmp_path / "t.nc"), y, atol=0.001, rtol=0)
    assert t.encoding == encoding


def test_a_range_that_the_border_leaves_is_dropped():
    attrs = {"valid_range": [0.0, 100.0], "actual_range": [1.0, 2.0]}
    x = xr.DataArray([1.0, 2.0], dims="x", attrs=attrs)
    assert pad(x, 1).attrs == pad(x, 1, "wrap").attrs == attrs
    assert [*pad(x, 1, 50).attrs] == ["valid_range"] and not pad(x, 1, 200).attrs
    assert len(x.attrs) == 2
    assert not (pad_batch([x, x[:1]], value=200)[0].attrs or pad_adjoint(x, (0, 1)).attrs)
    assert not map_overlap(lambda u: u * 1000, x, 1).attrs


def test_stored_numbers_that_a_sign_or_a_batch_would_falsify():
    x = xr.DataArray([[1.0, 2.0]], dims=("y", "x"), attrs={"add_offset": 5.0})
    with pytest.raises(ValueError, match="Decode the array first"):
        pad(x, {"y": 1}, Pole("x", sign=-1))
    with pytest.raises(ValueError, match="differ in their add_offset"):
        pad_batch([x, x.assign_attrs(add_offset=0.0)])


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize("use_cftime", [False, True])
@pytest.mark.parametrize("dtype", ["uint16", "int16", "int64"])
def test_times_do_not_overflow_their_integers(dtype, use_cftime, tmp_path):
    times = xr.date_range("2001", periods=2, freq="1000D", use_cftime=use_cftime)
    x = xr.Dataset({"seen": ("x", pd.to_datetime(["2001", "2002"]))}, {"t": times}).chunk()
    for name in "t", "seen":
        x[name].encoding = {"dtype": dtype, "units": "hours since 2001-01-01"}
    y = pad(x, 1)
    y.to_netcdf(tmp_path / "t.nc")
    found = xr.load_dataset(tmp_path / "t.nc")
    assert_same(found.t.dt.strftime("%F").astype(str), y.t.dt.strftime("%F").astype(str))
    assert found.seen.isnull().values.tolist() == [True, False, False, True]


def test_labels_that_were_not_decoded_continue_as_their_values():
    time = "time", [0, 31, 59], {"units": "days since 2001-01-01"}
    lat = "lat", np.array([-180, 0, 180], "i2"), {"scale_factor": 0.5}
    x = xr.DataArray(np.ones((3, 3, 2)), {"time": time, "lat": lat, "lon": [0, 180]})
    y = pad(x, {"time": 1, "lat": 1}, {"time": "edge", "lat": Pole("lon")})
    assert y.time.values.tolist() == [-31, 0, 31, 59, 90]
    assert_same(y.lat, np.array([-360, -180, 0, 180, 360], "i2"))


@pytest.mark.parametrize("notes", [{"_FillValue": -9}, {"add_offset": 100}])
@pytest.mark.parametrize("form", [lambda x: x, xr.DataArray.chunk, xr.DataArray.to_dataset])
def test_an_adjoint_does_not_sum_stored_numbers(notes, form):
    y = xr.DataArray(np.array([-9, 2, 3, 4, 5], "i2"), dims="x", name="v", attrs=notes)
    with pytest.raises(ValueError, match="Decode the array first"):
        pad_adjoint(form(y), {"x": 1}, "wrap")
    assert pad_adjoint(form(y), {"x": 1}).sizes == {"x": 3}


def test_an_adjoint_sums_cells_that_are_all_there():
    y = xr.DataArray([1, 2, 3, 4, 6], dims="x", attrs={"_FillValue": -9})
    assert pad_adjoint(y, 1, "wrap").values.tolist() == [8, 3, 5]
