"""The command line on Zarr groups and NetCDF files, and on packed values."""

import json
import os
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray as xr
import zarr
from climate import climate
from jobs import distinct
from libraries import assert_same
from numcodecs import Delta, FixedScaleOffset

from anypad import Dirichlet, Pole, pad, unpad

NAN = np.nan
FORMATS = ["2.zarr", "3.zarr", "NETCDF4.nc", "NETCDF4_CLASSIC.nc", "NETCDF3_64BIT.nc"]
GLOBE = {"lat": Pole("lon"), "lon": "circular"}
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -32767}

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:The (data type|codec|dtype).*Zarr"
)


def save(ds, name, **options):
    kind, suffix = name.split(".")
    if suffix == "zarr":
        ds.to_zarr(name, zarr_format=int(kind), **options)
    else:
        ds.to_netcdf(name, format=kind, engine="netcdf4", **options)
    return f"{name} out.{suffix}"


def result(name, **options):
    return xr.load_dataset(f"out.{name.split('.')[1]}", **options)


def temperatures(**encoding):
    ds = xr.Dataset({"t": (("y", "x"), [[290.0, 290.0, NAN], [289.0, 291.0, 293.0]])})
    ds.t.encoding = encoding
    return ds if encoding.get("_FillValue", 0) is not None else ds.fillna(290)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("flags", "widths", "modes"),
    [
        (
            "--axes lat,lon --width 2,9:1 --mode 'pole(lon, sign={u: -1}),circular'",
            {"lat": 2, "lon": (9, 1)},
            {"lat": Pole("lon", sign={"u": -1}), "lon": "circular"},
        ),
        ("--width 1:2 --mode pole=lon,wrap", {"lat": (1, 2), "lon": (1, 2)}, GLOBE),
        ("--width time=1,lon=2", {"time": 1, "lon": 2}, NAN),
        ("--axes time --width 1 --mode dirichlet=3", {"time": 1}, Dirichlet(3)),
        (
            "--axes time,lon --width 1 --mode lon=wrap,zonal=edge,u.time=max",
            {"time": 1, "lon": 1},
            {"time": "constant", "lon": "wrap", "zonal": "edge", "u": {"time": "max"}},
        ),
        ("--axes lat --size 3 --crop --side both", {"lat": (-1, -2)}, 0),
    ],
)
def test_a_group_is_padded_as_its_dataset(cli, name, flags, widths, modes):
    paths = save(climate(), name)
    lost = cli.ok("pad", paths, flags).err.partition("not kept: ")[2].strip()
    assert lost == "the type of basin" * (modes is NAN)
    expected = pad(xr.load_dataset(name), widths, modes)
    found = result(name)
    xr.testing.assert_identical(found.drop_vars("zone"), expected.drop_vars("zone"))
    assert found.zone.values.tolist() == expected.zone.fillna("").values.tolist()
    if "crop" not in flags:
        xr.testing.assert_identical(unpad(found, widths), xr.load_dataset(name))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("flags", "border"),
    [
        ("--value 280", [280, 280]),
        ("--value t=280", [280, 280]),
        ("--value nan", [NAN, NAN]),
        ("", [NAN, NAN]),
        ("--mode mean", [NAN, 291]),
        ("--mode minimum", [NAN, 289]),
        ("--mode dirichlet=300", [310, 311]),
        ("--mode wrap", [NAN, 293]),
    ],
)
def test_packed_values(cli, name, flags, border):
    cli.ok("pad", save(temperatures(**PACKED), name), "--axes x --width 1:0", flags)
    np.testing.assert_allclose(result(name).t[:, 0], border, atol=1e-9)
    stored, before = result(name, decode_cf=False).t, xr.load_dataset(name, decode_cf=False).t
    xr.testing.assert_identical(stored[:, 1:], before)
    assert stored.dtype == np.int16
    if name.endswith("zarr"):
        cli.ok(f"pad {name}/t alone.zarr --axes x --width 1:0", flags.replace("t=2", "2"))
        assert_same(zarr.open_array("alone.zarr")[:], stored.values)


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize("name", FORMATS)
def test_packed_values_with_no_marker_get_one(cli, name):
    cli.ok("pad", save(temperatures(**PACKED | {"_FillValue": None}), name), "--width 1:0")
    np.testing.assert_allclose(result(name).t[1], [NAN, 290, 290, 290])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_bare_array_with_no_marker(cli, zarr_format):
    options = {"attributes": {"scale_factor": 0.5}, "zarr_format": zarr_format, "fill_value": None}
    zarr.create_array("a.zarr", data=np.array([3, 4], "i2"), **options)
    cli.ok("pad a.zarr b.zarr --width 1")
    padded = zarr.open_array("b.zarr")
    assert padded[0] == padded.attrs.get("_FillValue", padded.fill_value) == -32768
    zarr.open_array("a.zarr")[0] = -32768
    assert "not kept: the packing" in cli.ok("pad a.zarr c.zarr --width 1").err
    assert_same(zarr.open_array("c.zarr")[:], np.array([NAN, -16384, 2, NAN]))


@pytest.mark.parametrize("name", ["2.zarr", "3.zarr"])
def test_a_bare_array_of_floats_with_a_marker(cli, name):
    save(temperatures(_FillValue=-999.0), name)
    cli.ok(f"pad {name}/t out.zarr --width 0,1:0 --mode mean")
    assert zarr.open_array("out.zarr")[:, 0].tolist() == [-999, 291]


@pytest.mark.parametrize("name", ["3.zarr", "NETCDF4.nc"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--width 1 --mode dirichelt=1", "--mode names 'dirichelt', but the dimensions"),
        ("--width 1 --value T=1", "names 'T', but the variables are ['t']"),
        ("--width 1 --value red", "variable 't'"),
        ("--width 1 --axes 0", "name them with --axes. They are y, x"),
        ("--width 1 --axes z", "'z', but the dimensions are"),
        ("--size 1", "or --crop"),
    ],
)
def test_refusals(cli, name, flags, message):
    assert message in cli.fails(f"pad {save(temperatures(**PACKED), name)} {flags}")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("flags", "border"),
    [("--value 700", 700), ("--value -54.52", -54.52), ("--mode antisymmetric", -290)],
)
def test_a_packing_that_cannot_hold_the_border_is_dropped(cli, name, flags, border):
    said = cli.ok("pad", save(temperatures(**PACKED), name), "--width 0,1:0", flags).err
    assert "not kept: the packing of t" in said
    np.testing.assert_allclose(result(name).t[0], [border, 290, 290, NAN])


def test_other_readers_find_a_netcdf_file_stored_as_it_was(cli):
    ds = climate()
    ds.t.encoding = {"zlib": True, "complevel": 3, "chunksizes": (1, 2, 6, 4), "_FillValue": None}
    cli.ok("pad", save(ds, "NETCDF4.nc", unlimited_dims=["time"]), "--axes lat,time --width -1,1")
    with h5py.File("out.nc") as new, h5py.File("NETCDF4.nc") as old:
        t = new["t"]
        assert (t.chunks, t.compression_opts, t.maxshape[0]) == ((1, 2, 4, 4), 3, None)
        assert_same(t[1:-1], ds.t.values[:, :, 1:-1])
        for name in old:
            keys = [{*file[name].attrs} - {"_Netcdf4Dimid"} for file in (old, new)]
            assert (keys[0], old[name].dtype) == (keys[1], new[name].dtype)
        assert np.diff(new["time"]).tolist() == [732, 744, 732, 732]
        assert new["time"].attrs["units"] == old["time"].attrs["units"]
    cli.ok("pad", save(ds, "NETCDF3_CLASSIC.nc"), "--axes lon --width 1 --mode wrap --force")
    with scipy.io.netcdf_file("out.nc", mmap=False) as file:
        assert (file.version_byte, file.variables["lon"][0], file.title) == (1, -45, b"a model")


def test_unsigned_bytes_in_a_classic_file(cli):
    with netCDF4.Dataset("in.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("x", 2)
        variable = file.createVariable("v", "i1", "x")
        variable._Unsigned = "true"
        variable[:] = np.array([100, 200], "u1")
    cli.ok("pad in.nc out.nc --width 1 --mode 250:mean")
    assert xr.load_dataset("out.nc").v.values.tolist() == [250, 100, 200, 150]


@pytest.mark.parametrize("name", ["2.zarr", "3.zarr", "NETCDF4.nc"])
def test_groups_within_groups_and_text(cli, name):
    root = xr.Dataset({"who": ("x", np.array(["a", "bc"], object))}, {"x": [1, 2]}, {"a": "b"})
    paths = save(root, name)
    save(
        xr.Dataset({"v": (("y", "x"), [[1, 2]]), "on": ("x", [True, True])}),
        name,
        group="g/h",
        mode="a",
    )
    cli.ok("pad", paths, "--axes x --width 1 --value v=7")
    assert (result(name).who.values.tolist(), result(name).attrs) == (
        ["", "a", "bc", ""],
        root.attrs,
    )
    inner = result(name, group="g/h")
    assert (inner.v.values.tolist(), inner.on.sum()) == ([[7, 1, 2, 7]], 2)


@pytest.mark.parametrize("name", ["2.zarr", "3.zarr"])
@pytest.mark.parametrize("is_consolidated", [False, True])
def test_a_zarr_group_is_stored_as_it_was(cli, name, is_consolidated):
    ds = climate().drop_vars("zone")
    ds.t.encoding = {"chunks": (1, 3, 2, 4)} | ({"shards": (1, 3, 4, 8)} if "3" in name else {})
    cli.ok("pad", save(ds, name, consolidated=is_consolidated), "--axes lon --width 3 --mode wrap")
    old, new = zarr.open_group(name), zarr.open_group("out.zarr")
    assert (new.metadata.consolidated_metadata is not None) == is_consolidated
    for key, array in old.arrays():
        np.testing.assert_equal(
            new[key].metadata.to_dict() | {"shape": array.shape}, array.metadata.to_dict()
        )
    cli.ok("pad out.zarr out.zarr --axes lon --width -3 --force")
    xr.testing.assert_identical(result(name, consolidated=False), ds)


def test_chunks_of_zeros_are_written_where_there_is_no_fill_value(cli):
    xr.Dataset({"v": ("x", [0, 0, 1, 2])}).to_zarr(
        "in", zarr_format=2, encoding={"v": {"chunks": 2}}
    )
    assert json.loads(Path("in/v/.zarray").read_text())["fill_value"] is None
    cli.ok("pad in group --width 2")
    cli.ok("pad in/v array --width 2")
    assert {*"0123"} <= {*os.listdir("group/v")} & {*os.listdir("array")}


@pytest.mark.parametrize("source", ["3.zarr", "3.zarr/t"])
@pytest.mark.parametrize("content", [b"", b"no shard"])
def test_a_broken_shard_is_refused(cli, source, content):
    save(temperatures(chunks=(1, 1), shards=(1, 3)), "3.zarr")
    Path("3.zarr/t/c/1/0").write_bytes(content)
    assert f"cannot read {source}" in cli.fails(f"pad {source} out.zarr --width 1")


@pytest.mark.parametrize("name", FORMATS[2:])
@pytest.mark.parametrize("length", [0, 40, -12])
def test_a_netcdf_file_that_is_cut_short_is_refused(cli, name, length):
    paths = save(climate(), name)
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    assert f"cannot read {name}" in cli.fails(f"pad {paths} --width 1")


def test_a_pyramid_of_images_is_refused(cli):
    group = zarr.open_group("in.zarr", attributes={"multiscales": []})
    group.create_array("0", data=distinct((2, 2)), dimension_names=("y", "x"))
    assert "pyramid of images. Pad one of" in cli.fails("pad in.zarr out.zarr --width 1")


def test_what_padding_moves_and_what_it_outdates(cli):
    ds = temperatures().assign(crs=((), 0, {"GeoTransform": "500 10 0 4000 0 -10"}))
    ds.t.attrs = {"grid_mapping": "crs", "actual_range": [289, 293]}
    ds.attrs["geospatial_lat_min"] = 3
    lines = cli.ok("pad", save(ds, "NETCDF4.nc"), "--axes y,x --width 1,2 --value 0").err
    (warning,) = [line for line in lines.splitlines() if "%" not in line]
    assert "not kept: the actual_range of t, geospatial_lat_min" in warning
    assert result("a.nc").crs.GeoTransform == "480.0 10.0 0.0 4010.0 0.0 -10.0"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3.zarr", "NETCDF4.nc"])
def test_on_a_cluster(cli, client, name):
    ds = climate()
    ds.t.encoding = dict(PACKED)
    flags = f"--axes lon --width 2 --mode mean --scheduler {client.scheduler.address}"
    assert "100%" in cli.ok("pad", save(ds, name), flags).err
    np.testing.assert_allclose(result(name).t, pad(ds.t, {"lon": 2}, "mean"), atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize("attributes", [{}, {"valid_range": [0, 100]}, {"valid_max": 100}])
def test_a_mean_of_cells_that_netcdf_masks_is_missing(cli, dtype, attributes):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("y", 2)
        file.createDimension("x", 3)
        variable = file.createVariable("v", dtype, ("y", "x"))
        variable[:] = np.ma.array(
            [[10, 20, 60], [10, 20, 200]], mask=[[0] * 3, [0, 0, not attributes]]
        )
        variable.setncatts({key: np.array(item, dtype) for key, item in attributes.items()})
    cli.ok("pad in.nc out.nc --axes x --width 0:1 --mode mean")
    with netCDF4.Dataset("in.nc") as old, netCDF4.Dataset("out.nc") as new:
        assert np.ma.masked_invalid(new["v"][:, -1]).tolist() == [30, None]
        assert_same(new["v"][:, :-1].data, old["v"][:].data)


def test_new_cells_are_not_masked_by_a_valid_range_unnoticed(cli):
    lon = "lon", [0.0, 90, 180, 270], {"valid_min": 0.0, "valid_max": 360.0}
    v = "lon", [10.0, 40, 60, 90], {"valid_range": [0.0, 100.0]}
    xr.Dataset({"v": v}, {"lon": lon}).to_netcdf("in.nc")
    assert "the valid range of lon" in cli.ok("pad in.nc out.nc --width 1 --mode wrap").err
    with netCDF4.Dataset("out.nc") as file:
        assert file["lon"][:].tolist() == [-90, 0, 90, 180, 270, 360]
    assert "warning" not in cli.ok("pad in.nc a.nc --width 0:1 --value 50").err
    for flags, last in ("--value 200", 200), ("--mode extrapolate", 120):
        assert "the packing of v" in cli.ok("pad in.nc b.nc --force --width 0:1", flags).err
        with netCDF4.Dataset("b.nc") as file:
            assert file["v"][:].tolist() == [10, 40, 60, 90, last]


def test_times_that_xarray_could_not_open_are_refused(cli):
    time = "time", [0.0, 1, 5], {"units": "days since 1960-01-01", "calendar": "noleap"}
    xr.Dataset({"v": (("time", "x"), np.ones((3, 2)))}, {"time": time}).to_netcdf("in.nc")
    assert "'time' has no regular step" in cli.fails("pad in.nc out.nc --width time=1")
    cli.ok("pad in.nc out.nc --axes time,x --width -1:0,1")
    assert xr.load_dataset("out.nc").v.shape == (2, 4)


@pytest.mark.parametrize("name", ["2.zarr", "3.zarr"])
def test_durations_and_complex_numbers_get_a_missing_border(cli, name):
    ds = xr.Dataset({"age": ("x", np.array([1, 2], "m8[s]")), "wave": ("x", [1j, 2])})
    cli.ok("pad", save(ds, name), "--width 1:0")
    assert [bool(x[0].isnull()) for x in result(name).values()] == [True, True]


@pytest.mark.parametrize("codec", [FixedScaleOffset(273, 100, "f4", "i2"), Delta("f4")])
def test_a_filter_that_would_falsify_the_border_is_dropped(cli, codec):
    ds = xr.Dataset({"t": ("x", np.array([280, 281], "f4"), {}, {"filters": [codec]})})
    said = cli.ok("pad", save(ds, "2.zarr"), "--width 1 --mode constant:1000").err
    assert "not kept: the filters of t" in said
    assert_same(result("2.zarr").t, np.array([NAN, 280, 281, 1000], "f4"))


def test_an_array_that_zarr_cannot_read_is_not_passed_over(cli):
    paths = save(temperatures().assign(u=lambda ds: ds.t), "3.zarr", consolidated=False)
    metadata = json.loads(Path("3.zarr/u/zarr.json").read_text())
    del metadata["codecs"]
    Path("3.zarr/u/zarr.json").write_text(json.dumps(metadata))
    assert "cannot read 3.zarr" in cli.fails(f"pad {paths} --width 1")


def test_a_mean_of_integers_with_a_marker_is_rounded(cli):
    ds = xr.Dataset({"n": ("x", np.array([1, 2], "i2"), {"_FillValue": -9})})
    assert "warning" not in cli.ok("pad", save(ds, "NETCDF4.nc"), "--width 1 --mode mean").err
    assert_same(result("a.nc", decode_cf=False).n, np.array([2, 1, 2, 2], "i2"))
