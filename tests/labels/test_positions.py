"""Every attribute that says where the data lies moves with it."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from rasterio import Affine

from anypad import pad, pad_adjoint, pad_batch, unpad, window

WIDTHS = {"y": (1, 4), "x": (2, 3)}
TURNED = Affine(8, 6, 100, 3, -4, 500)


def raster(dims=("y", "x"), coords=None, **attrs):
    return xr.DataArray(np.ones((3, 4, 2)[: len(dims)]), coords, dims, "v", attrs)


def mapped(x, **attrs):
    return x.assign_coords(spatial_ref=((), 0, attrs)).assign_attrs(grid_mapping="spatial_ref")


def origin(x):
    return Affine.from_gdal(*map(float, x.spatial_ref.GeoTransform.split())) @ (0, 0)


@pytest.mark.parametrize("dims", [("y", "x"), ("x", "y"), ("y", "x", "band"), ("band", "y", "x")])
@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_rotated_raster_with_no_coordinates(dims, is_dataset):
    x = mapped(raster(dims), GeoTransform=" ".join(map(str, TURNED.to_gdal())))
    x = x.to_dataset().reset_coords() if is_dataset else x
    y = pad(x, WIDTHS)
    assert (origin(y), origin(x)) == (TURNED @ (-2, -1), (100, 500))
    assert origin(window(x, (1, 2), 1, axes=("y", "x"))) == TURNED @ (2, 1)
    assert origin(pad_adjoint(y, WIDTHS)) == (100, 500)
    xr.testing.assert_identical(unpad(y, WIDTHS), x)


def test_rows_that_run_upwards_and_axes_known_by_their_attributes():
    j, i = ("j", [475, 485, 495], {"axis": "Y"}), ("i", [105, 115, 125, 135], {"axis": "X"})
    x = mapped(raster(("j", "i"), {"j": j, "i": i}), GeoTransform="100 10 0 500 0 -10")
    y = pad(x, {"j": (1, 4), "i": (2, 3)})
    assert origin(y) == (y.i[0] - 5, y.j[-1] + 5) == (80, 540)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([10, 0, 100, 0, -10, 500], [10, 0, 80, 0, -10, 520]),
        ((10, 0, 100, 0, -10, 500, 0, 0, 1), (10, 0, 80, 0, -10, 520, 0, 0, 1)),
        (np.array([10, 0, 100, 0, -10, 500.0]), np.array([10, 0, 80, 0, -10, 520.0])),
        (Affine(10, 0, 100, 0, -10, 500), Affine(10, 0, 80, 0, -10, 520)),
        ("[10, 0, 100, 0, -10, 500]", "[10.0, 0.0, 80.0, 0.0, -10.0, 520.0]"),
        ("log10", "log10"),
    ],
)
def test_a_transform_keeps_its_form(given, expected):
    found = pad(raster(transform=given), 2).attrs["transform"]
    assert type(found) is type(expected) and np.all(found == expected)


def test_geozarr():
    def attrs(transform, shape, box):
        found = {"transform": transform, "shape": shape, "bbox": box, "dimensions": ["r", "c"]}
        return {f"spatial:{key}": item for key, item in found.items()}

    x = raster(("r", "c")).to_dataset()
    x.attrs = attrs([10, 0, 100, 0, -10, 500], [3, 4], [100, 470, 140, 500])
    expected = attrs([10, 0, 80, 0, -10, 510], [8, 9], [80, 430, 170, 510])
    assert pad(x, {"r": (1, 4), "c": (2, 3)}).attrs == expected


def test_control_points_and_a_camera_model():
    points = {"features": [{"properties": {"row": 0, "col": 1}}]}
    x = mapped(raster(), gcps=points, rpcs=json.dumps({"line_off": 5, "samp_off": 5}))
    moved = pad(x, WIDTHS).spatial_ref
    assert moved.gcps == {"features": [{"properties": {"row": 1, "col": 3}}]}
    assert json.loads(moved.rpcs) == {"line_off": 6, "samp_off": 7}


def test_extents():
    lat = "lat", [30.0, 20, 10], {"actual_range": np.array([30.0, 10])}
    coords = {"lat": lat, "lon": [170, 175, -180, -175], "depth": [0, 5]}
    x = raster(("lat", "lon", "depth"), coords).expand_dims(time=pd.date_range("2020", periods=2))
    x.attrs = {
        "geospatial_lat_min": 5.0,
        "geospatial_lat_max": "35.0",
        "geospatial_lon_min": 170,
        "geospatial_lon_max": -175,
        "geospatial_vertical_max": 5,
        "time_coverage_start": "2020-01-01",
        "time_coverage_end": "2020-01-02T23:59:59Z",
    }
    y = pad(x, (1, 2))
    assert [*y.attrs.values()] == [-15, "45.0", 165, -165, 15, "2019-12-31", "2020-01-04T23:59:59Z"]
    assert y.lat.actual_range.tolist() == [40, -10]
    xr.testing.assert_identical(unpad(y, (1, 2)), x)


@pytest.mark.parametrize(
    ("x", "key"),
    [
        (raster(GeoTransform="1 2 3 4 5"), "GeoTransform"),
        (raster(transform=[10, 0, 100, 0, -10, 500])[0], "transform"),
        (raster(geospatial_lat_min=3), "geospatial_lat_min"),
        (raster(("lat", "x"), {"lat": [1, 2, 9]}, geospatial_lat_min=1), "geospatial_lat_min"),
        (raster(("lat", "x"), {"lat": [1, 2, 3]}, geospatial_lat_min=-90), "geospatial_lat_min"),
        (raster(geospatial_bounds="POINT (1 2)"), "geospatial_bounds"),
    ],
)
def test_a_record_that_cannot_be_moved_is_dropped_and_named(x, key):
    with pytest.warns(UserWarning, match=f"not kept: {key}"):
        assert not pad(x, 1).attrs
    assert pad(x.expand_dims("time"), {"time": 1}).attrs == x.attrs


@pytest.mark.parametrize("key", ["transform", "spatial:transform"])
def test_a_sound_georeference_is_refused_if_its_axes_are_unknown(key):
    x = raster(("a", "b"), **{key: [10, 0, 100, 0, -10, 500]})
    for data in (x, x.to_dataset(name="v")):
        with pytest.raises(ValueError, match=f"{key}.*Name them 'y' and 'x'"):
            pad(data, {"a": 2, "b": 2})
    assert pad(x.rename(a="y", b="x"), 2).attrs[key] == [10, 0, 80, 0, -10, 520]
    assert pad(x.expand_dims("time"), {"time": 1}).attrs == x.attrs


def test_a_batch_has_no_origin_that_its_items_do_not_share():
    a, b = (mapped(raster(), GeoTransform=f"{x} 1 0 0 0 -1", crs_wkt="w") for x in (0, 9))
    assert pad_batch([a, b])[0].spatial_ref.attrs == {"crs_wkt": "w"}


@pytest.mark.parametrize(
    "notes",
    [
        [{"grid_mapping_name": "utm", "meridian": meridian} for meridian in (15, 21)],
        [{"grid_mapping_name": name} for name in ("utm", "mercator")],
        [{"crs_wkt": text} for text in "ab"],
    ],
)
def test_a_batch_has_one_projection(notes):
    items = [mapped(raster(), **each) for each in notes]
    with pytest.raises(ValueError, match=r"different projections.*drop_vars\('spatial_ref'\)"):
        pad_batch(items)
    assert pad_batch([item.drop_vars("spatial_ref") for item in items])[0].sizes["batch"] == 2


@pytest.mark.parametrize("name", ["units", "calendar"])
def test_a_batch_has_one_unit(name):
    def item(own, of_labels):
        time = xr.Variable("t", [0.0, 1.0], {name: of_labels})
        return xr.DataArray([280.0, 290.0], {"t": time}, attrs={name: own})

    for other in (item("b", "c"), item("a", "d")):
        with pytest.raises(ValueError, match=f"differ in their {name}"):
            pad_batch([item("a", "c"), other])
    assert pad_batch([item("a", "c")] * 2)[0].attrs == {name: "a"}


def test_a_single_row_continues_by_the_cell_size():
    x = mapped(raster(coords={"y": [495.0, 485, 475]}), GeoTransform="100 10 0 500 0 -10")
    assert pad(x[:1], {"y": 1}).y.values.tolist() == [505, 495, 485]
