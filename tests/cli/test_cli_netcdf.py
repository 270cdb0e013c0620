"""NetCDF files as other programs write them: all that padding does not touch stays as stored."""

from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import scipy.io
import xarray as xr
from libraries import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul")

A = np.arange(12.0).reshape(3, 4)
GRID = {"lat": [-60.0, 0, 60], "lon": [0.0, 90, 180, 270]}


def new_file(**sizes):
    file = netCDF4.Dataset("in.nc", "w")
    for name, size in sizes.items():
        file.createDimension(name, size)
    return file


@pytest.mark.parametrize("name", ["in.nc", "in.zarr"])
def test_packed_winds_and_temperature_continue_over_the_poles(cli, name):
    def fields(lat, lon):
        north, east = np.radians(lat), np.radians(lon)
        return {
            "t2m": 280 + 20 * np.cos(north) * np.cos(east) + 9 * np.sin(north),
            "u10": 5 * np.sin(north) * np.cos(east) + 12 * np.cos(north),
            "v10": -5 * np.sin(east) + 0 * north,
        }

    coords = {"latitude": np.linspace(90, -90, 73, dtype="f4"), "longitude": np.arange(0, 360, 2.5)}
    ds = xr.Dataset(coords=coords)
    ds = ds.assign(fields(ds.latitude.astype(float), ds.longitude))
    ds = ds.transpose("latitude", ...).expand_dims(time=np.array(["2020"], "M8[ns]"))
    for x, kind in zip(
        ds.values(), ["air_temperature", "eastward_wind", "northward_wind"], strict=True
    ):
        low, high = float(x.min()), float(x.max())
        x.attrs["standard_name"] = kind
        x.encoding = {"scale_factor": (high - low) / 65532, "add_offset": (high + low) / 2}
        x.encoding |= {"dtype": "int16", "_FillValue": -32767}
    options = {"consolidated": False} if name == "in.zarr" else {}
    ds.to_zarr(name, **options) if options else ds.to_netcdf(name, format="NETCDF3_64BIT")
    cli.ok(f"pad {name} p{name} --width 2 --mode pole=lon,circular")
    y = xr.load_dataset(f"p{name}", **options)
    assert (dict(y.sizes), y.latitude[0], y.longitude[0]) == (
        {"time": 1, "latitude": 77, "longitude": 148},
        95,
        -5,
    )
    for key, expected in fields(y.latitude.astype(float), y.longitude).items():
        assert abs(y[key] - expected).max(skipna=False) <= ds[key].encoding["scale_factor"]


def test_winds_whose_packing_cannot_hold_their_opposite(cli):
    u10 = xr.DataArray(A + 3, GRID | {"lat": [90, 0, -90]}, name="u10")
    u10.encoding = {
        "dtype": "i2",
        "scale_factor": 20 / 65532,
        "add_offset": 5,
        "_FillValue": -32767,
    }
    u10.to_netcdf("in.nc")
    cli.ok("pad in.nc out.nc --width 1 --mode 'pole(lon, on_grid=true, sign={u10: -1}),wrap'")
    np.testing.assert_allclose(xr.load_dataarray("out.nc")[0, 1:-1], [-9, -10, -7, -8], atol=2e-4)


def test_a_fill_value_that_no_cell_can_equal(cli):
    with np.errstate(invalid="ignore"), scipy.io.netcdf_file("in.nc", "w") as file:
        file.createDimension("x", 3)
        v = file.createVariable("v", "i2", ("x",))
        v[:], v.scale_factor, v.add_offset, v._FillValue = [-5, 0, 5], 0.5, 10.0, np.float64("nan")
    assert "not kept: the _FillValue of v" in cli.ok("pad in.nc a.nc --width 1 --mode edge").err
    assert xr.load_dataset("a.nc").v.values.tolist() == [7.5, 7.5, 10, 12.5, 12.5]
    cli.ok("pad in.nc b.nc --width 1:0")
    np.testing.assert_equal(xr.load_dataset("b.nc").v.values, [np.nan, 7.5, 10, 12.5])


def test_cells_that_were_never_written_stay_so(cli):
    with new_file(x=3) as file:
        v = file.createVariable("v", "i2", "x")
        v.scale_factor = 0.5
        v[:2] = [1, 2]
    cli.ok("pad in.nc out.nc --width 1:0")
    with netCDF4.Dataset("out.nc") as file:
        assert file["v"][:].tolist() == [None, 1, 2, None]
    assert "readers differ" in cli.fails("pad in.nc a.nc --width 1 --value 1e9")


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_only_the_horizontal_dimensions_are_padded_by_default(cli, calendar):
    time = "time", [7.0], {"units": "days since 1600-01-01", "calendar": calendar}
    xr.Dataset({"v": (("time", *GRID), A[None])}, {"time": time, **GRID}).to_netcdf("in.nc")
    cli.ok("pad in.nc out.nc --width 1,2")
    with netCDF4.Dataset("out.nc") as file:
        assert (file["v"].shape, file["time"][:].tolist()) == ((1, 5, 8), [7])
    assert "'time' has no regular step" in cli.fails("pad in.nc a.nc --width 1 --axes time")


def test_the_horizontal_dimensions_of_a_swath_and_of_a_staggered_grid(cli):
    swath = dict.fromkeys(GRID, (("scan", "cell"), A))
    xr.Dataset({"v": (("scan", "cell", "beam"), A[..., None])}, swath).to_netcdf("a.nc")
    cli.ok("pad a.nc b.nc --width 1,2")
    assert xr.load_dataset("b.nc").v.shape == (5, 8, 1)
    fields = {"t": (("lat", "lon"), A), "u": (("lat", "slon"), A, {"standard_name": "x_wind"})}
    xr.Dataset(fields, GRID | {"slon": np.add(GRID["lon"], 45)}).to_netcdf("c.nc")
    cli.ok("pad c.nc d.nc --width 0:1,1:0 --mode pole=lon,wrap")
    assert xr.load_dataset("d.nc").u[-1].values.tolist() == [-9, -10, -11, -8, -9]


def test_with_no_horizontal_dimension_all_are_padded(cli):
    xr.Dataset({"v": (("a", "b"), A), "name": ("a", np.array([b"p", b"qr", b""]))}).to_netcdf(
        "in.nc"
    )
    cli.ok("pad in.nc out.nc --width 1:0")
    y = xr.load_dataset("out.nc")
    assert (y.v.shape, y.name.values.tolist()) == ((4, 5), [b"", b"p", b"qr", b""])
    assert "name them with --axes. They are a, b" in cli.fails("pad in.nc a.nc --width 1,2")


def test_coordinates_with_jitter_continue(cli):
    y = (50_000 * np.arange(3) + [0, 6, 0]).astype("f4")
    xr.Dataset({"v": (("y", "x"), A)}, {"y": y}).to_netcdf("in.nc")
    cli.ok("pad in.nc out.nc --width 1")
    assert_same(xr.load_dataset("out.nc").y, np.array([-50_000, *y, 150_000], "f4"))


def test_the_origin_of_the_bottom_up_file_that_gdal_writes(cli):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 100, 0, -10, 500)}
    with rasterio.open("in.tif", "w", "GTiff", 4, 3, 1, dtype="float64", **place) as file:
        file.write(A, 1)
    rasterio.shutil.copy("in.tif", "in.nc", "netCDF")
    cli.ok("pad in.nc out.nc --width 1:4,2:3")
    with rasterio.open("out.nc") as new, netCDF4.Dataset("out.nc") as file:
        stated = [*map(float, file["transverse_mercator"].GeoTransform.split())]
        assert stated == [*new.transform.to_gdal()] == [80, 10, 0, 540, 0, -10]
        assert_same(new.read(1)[4:-1, 2:-3], A)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("name", ["in.nc", "in.zarr"])
def test_every_record_of_position_moves(cli, name):
    affine, mapping = [10, 0, 100, 0, -10, 500], {"GeoTransform": "100 8 6 500 3 -4"}
    attrs = {"grid_mapping": "crs", "transform": affine, "spatial:transform": affine}
    ds = xr.Dataset({"v": (("y", "x", "z"), np.ones((3, 4, 2)), attrs), "crs": ((), 0, mapping)})
    ds = ds.assign_coords(z=[0, 5]).assign_attrs(geospatial_vertical_max=5.0)
    ds.to_zarr(name) if name == "in.zarr" else ds.to_netcdf(name)
    assert "warning" not in cli.ok(f"pad {name} o{name} --width y=2,x=2,z=1").err
    y = xr.load_dataset(f"o{name}")
    assert [*y.v.transform] == [*y.v.attrs["spatial:transform"]] == [10, 0, 80, 0, -10, 520]
    assert (y.crs.GeoTransform, y.geospatial_vertical_max) == ("72.0 8.0 6.0 502.0 3.0 -4.0", 10)


def test_attributes_that_cannot_be_read_do_not_stop_it(cli):
    with new_file(y=3, x=4, letter=2) as file:
        file.createVariable("crs", "i4").GeoTransform = "1 2 3 4 5"
        file.createVariable("v", "f4", ("y", "x"))[:] = A
        file["v"].setncatts({"missing_value": "none", "grid_mapping": "crs"})
        file.createVariable("name", "S1", ("x", "letter"), chunksizes=(2, 2))[:] = b"a"
    assert "not kept: the GeoTransform of crs" in cli.ok("pad in.nc out.nc --width 1").err
    y = xr.load_dataset("out.nc", decode_cf=False)
    assert (y.v.missing_value, y.v.shape, y.name.shape) == ("none", (5, 6), (6, 2))


def test_dimensions_types_and_attributes_stay_as_stored(cli):
    def described(group):
        return {
            name: (
                v.dtype.name if isinstance(v.datatype, np.dtype) else repr(v.datatype),
                v.dimensions,
                repr(sorted(vars(v).items())),
                v.filters(),
            )
            for name, v in group.variables.items()
        }, {name: d.isunlimited() for name, d in group.dimensions.items()}

    with new_file(x=2, nv=2, unused=7, time=None) as file:
        file.createVariable("x", "i2", "x")[:] = [1, 2]
        file.createVariable("crs", "S1").grid_mapping_name = "latitude_longitude"
        file.createVariable("height", "f4").bounds = "height_bnds"
        file.createVariable("height_bnds", "f4", "nv")[:] = [1, 3]
        cloud = file.createEnumType("u1", "cloud", {"clear": 1, "cumulus": 2})
        file.createVariable("sky", cloud, "x", fill_value=255)[:] = [1, 2]
        file.createVariable("rows", file.createVLType("i4", "row"), "x")[1] = np.arange(
            3, dtype="i4"
        )
        pair = file.createCompoundType(np.dtype([("a", "f4"), ("b", "i4")]), "pair")
        file.createVariable("pairs", pair, "x")[:] = np.array([(1, 2), (3, 4)], pair.dtype)
        file.createVariable("big", ">f8", "x", endian="big", compression="zlib")[:] = [1, 2]
        file["big"].setncatts({"coordinates": "height", "least_significant_digit": np.int16(0)})
        file["big"].setncatts({"units": b"\xb0C", "names": ["a", "b"], "empty": ""})
        file.createGroup("inner").createVariable("v", "f4", ("time", "x"))[:] = [[5, 6]]
    assert "warning" not in cli.ok("pad in.nc out.nc --width 1:0 --value big=0.25").err
    with netCDF4.Dataset("in.nc") as old, netCDF4.Dataset("out.nc") as new:
        assert (described(new), described(new["inner"])) == (
            described(old),
            described(old["inner"]),
        )
        assert (new["sky"][:].tolist(), new["big"][:].tolist()) == ([None, 1, 2], [0.25, 1, 2])
        assert [row.tolist() for row in new["rows"][:]] == [[], [], [0, 1, 2]]
        assert new["pairs"][:].tolist() == [(0, 0), (1, 2), (3, 4)]
        assert (new["inner/v"].shape, new.dimensions["unused"].size) == ((1, 3), 7)
    assert b"\xb0C" in Path("out.nc").read_bytes()


def test_an_enum_holds_only_its_members(cli):
    with new_file(x=2) as file:
        file.createVariable("sky", file.createEnumType("u1", "e", {"a": 1, "b": 2}), "x")[:] = [
            1,
            2,
        ]
    assert "can hold only [1, 2]" in cli.fails("pad in.nc out.nc --width 1")
    cli.ok("pad in.nc out.nc --width 1 --value 2")


@pytest.mark.parametrize("unlimited", ["x", "y", "tx", "ty", "tyx"])
@pytest.mark.parametrize(("dtype", "fill"), [("f4", None), ("f8", np.nan), ("i2", -1), (str, None)])
def test_a_variable_with_fewer_records_than_its_dimensions(cli, unlimited, dtype, fill):
    sizes = {"t": 3, "y": 4, "x": 5}
    given = tuple(slice(2 if name in unlimited else None) for name in sizes)
    cells = np.arange(60).reshape(3, 4, 5).astype(dtype)
    with new_file(**sizes | dict.fromkeys(unlimited)) as file:
        file.createVariable("whole", "f4", tuple(sizes))[:] = np.ones((3, 4, 5))
        file.createVariable("short", dtype, tuple(sizes), fill_value=fill)[given] = cells[given]
        blank = "" if dtype is str else file["short"].get_fill_value()
    expected = np.full(cells.shape, blank, cells.dtype)
    expected[given] = cells[given]
    cli.ok("pad in.nc out.nc --width 1 --mode wrap")
    with netCDF4.Dataset("out.nc") as file:
        file.set_auto_mask(False)
        found = file["short"][:].astype(cells.dtype)
    np.testing.assert_array_equal(found, np.pad(expected, [(0, 0), (1, 1), (1, 1)], "wrap"))


def test_a_georeference_whose_axes_are_not_known_is_refused(cli):
    with new_file(a=3, b=4) as file:
        file.createVariable("v", "f4", ("a", "b")).GeoTransform = "100 10 0 500 0 -10"
    assert "'GeoTransform' cannot be moved" in cli.fails("pad in.nc out.nc --width 1")
