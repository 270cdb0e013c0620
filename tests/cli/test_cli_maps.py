"""The command line on GeoTIFF and NIfTI: each cell stays where it was in the world."""

import gzip
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from jobs import distinct
from libraries import assert_same
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

from anypad import pad

HEIGHTS = distinct((1, 4, 6), dtype="int16")
NORTH_UP = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul", "ignore:Dataset has no geotrans")


def geotiff(bands=HEIGHTS, then=lambda _: None, **options):
    sizes = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    profile = {"driver": "GTiff", "crs": "EPSG:32633", "transform": NORTH_UP, "dtype": bands.dtype}
    with rasterio.open("in.tif", "w", **profile | sizes | options) as file:
        file.write(bands)
        then(file)


def test_the_origin_moves_and_the_border_is_nodata(cli):
    geotiff(nodata=-9999)
    assert cli.ok("pad in.tif out.tif --width 2").err == ""
    with tifffile.TiffFile("out.tif") as file:
        keys = file.geotiff_metadata
        assert (keys["ModelTiepoint"][3:5], keys["ModelPixelScale"][:2]) == (
            [499_980, 4_000_020],
            [10, 10],
        )
        assert (keys["ProjectedCSTypeGeoKey"], file.pages[0].nodata) == (32633, -9999)
        assert_same(file.asarray(), pad(HEIGHTS[0], 2, -9999))


@pytest.mark.parametrize("kind", ["Area", "Point"])
def test_a_rotated_grid(cli, kind):
    turned = rasterio.Affine(8, 6, 500_000, 3, -4, 4_000_000)
    geotiff(transform=turned, then=lambda file: file.update_tags(AREA_OR_POINT=kind))
    cli.ok("pad in.tif out.tif --width 3:1,-1:2 --mode wrap")
    with rasterio.open("in.tif") as old, rasterio.open("out.tif") as new:
        assert (new.xy(5, 1), new.tags()) == (old.xy(2, 2), old.tags())
        assert new.read(1)[5, 1] == HEIGHTS[0, 2, 2]


def test_control_points_and_a_camera_model_move(cli):
    points = [GroundControlPoint(r, c, 15 + c, 45 - r) for r, c in [(0, 0), (0, 5), (3, 0)]]
    model = {
        f"{a}_{b}": 2.0 for a in ("height", "lat", "line", "long", "samp") for b in ("off", "scale")
    }
    model |= {f"{a}_{b}_coeff": [1.0] * 20 for a in ("line", "samp") for b in ("num", "den")}
    geotiff(gcps=points, crs="EPSG:4326", transform=None, rpcs=rasterio.rpc.RPC(**model))
    cli.ok("pad in.tif out.tif --width 1,3")
    with rasterio.open("out.tif") as new:
        assert [(p.row, p.col, p.x) for p in new.gcps[0]] == [(1, 3, 15), (1, 8, 20), (4, 3, 15)]
        assert (new.gcps[1].to_epsg(), new.rpcs.line_off, new.rpcs.samp_off) == (4326, 3, 5)


@pytest.mark.parametrize(
    ("flags", "border"),
    [("--value 20", [20, 10]), ("--mode mean", [-9999, 4]), ("--value 20,4", [20, 2])],
)
def test_bands_have_their_own_scales_and_names(cli, flags, border):
    def describe(file):
        file.scales, file.offsets = (0.5, 2), (10, 0)
        file.descriptions, file.units = ("höhe", "<b>"), ("m", "K")
        file.update_tags(2, sensor="a", STATISTICS_MEAN="4")
        file.update_tags(ns="OWN", key="value")

    geotiff(
        np.array([[[1, -9999]], [[3, 5]]], "int16"),
        describe,
        nodata=-9999,
        compress="lzw",
        predictor=2,
    )
    warning = cli.ok("pad in.tif out.tif --width 0,1", flags).err
    assert warning == "anypad: warning: in.tif: not kept: the statistics of the bands\n"
    with rasterio.open("in.tif") as old, rasterio.open("out.tif") as new:
        assert new.read()[:, 0, 0].tolist() == border
        for name in ("scales", "offsets", "descriptions", "units", "compression", "interleaving"):
            assert getattr(new, name) == getattr(old, name)
        assert (new.tags(2), new.tags(ns="OWN")) == ({"sensor": "a"}, {"key": "value"})


@pytest.mark.parametrize(("flags", "edge"), [("", 0), ("--value red", 255), ("--mode edge", 255)])
def test_a_photograph_with_a_mask_and_overviews(cli, flags, edge):
    def describe(file):
        file.write_mask(np.pad(np.zeros((4, 4), bool), 14, constant_values=True))
        file.build_overviews([2])

    colours = distinct((3, 32, 32)).astype("int32").astype("uint8")
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        geotiff(colours, describe, compress="jpeg", photometric="ycbcr")
    cli.ok("pad in.tif out.tif --width 2", flags)
    with rasterio.open("in.tif") as old, rasterio.open("out.tif") as new:
        assert_same(new.read()[:, 2:-2, 2:-2], old.read())
        assert_same(new.read_masks(1), pad(old.read_masks(1), 2, edge))
        assert (new.overviews(1), new.colorinterp) == ([2], old.colorinterp)


def test_land_cover_keeps_its_palette(cli):
    palette = {0: (0, 0, 0, 255), 1: (0, 99, 0, 255), 2: (0, 0, 99, 255)}
    geotiff((HEIGHTS % 3).astype("uint8"), lambda file: file.write_colormap(1, palette), nodata=255)
    cli.ok("pad in.tif out.tif --width 1 --mode constant:constant=red")
    with rasterio.open("out.tif") as new:
        assert (new.read(1)[0, 0], new.read(1)[-1, -1], new.colorinterp) == (
            255,
            3,
            (ColorInterp.palette,),
        )
        assert (new.colormap(1)[1], new.colormap(1)[3]) == (palette[1], (255, 0, 0, 255))
    assert "has a palette" in cli.fails("pad in.tif mean.tif --width 1 --mode mean")


def test_a_cloud_optimised_file_stays_one(cli):
    geotiff(HEIGHTS.astype("f4"), driver="COG", nodata=np.nan)
    cli.ok("pad in.tif out.tif --width 1")
    with rasterio.open("out.tif") as new:
        assert new.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert_same(new.read(1), pad(HEIGHTS[0].astype("f4"), 1, np.nan))


def test_a_world_file(cli):
    tifffile.imwrite("in.tif", HEIGHTS[0].astype("uint8"))
    Path("in.tfw").write_text("10\n0\n0\n-10\n505\n995\n")
    assert "not kept: the georeference in in.tfw" in cli.ok("pad in.tif out.png --width 1").err
    assert "in.tfw does not fit" in cli.ok("pad in.tif in.tif --width 1 --force").err
    with tifffile.TiffFile("in.tif") as file:
        assert file.pages[0].tags["ModelTiepointTag"].value[3:5] == (490, 1010)


def test_another_format_names_what_it_loses(cli):
    geotiff(HEIGHTS.astype("uint8"), nodata=0)
    assert (
        "not kept: the georeference, TIFF's GDAL_NODATA"
        in cli.ok("pad in.tif out.png --width 1").err
    )


VOLUME = distinct((3, 4, 5, 2), dtype="int16")
OBLIQUE = np.array([[0, -2, 0, 90], [1.2, 0, -2.4, -126], [0.9, 0, 3.2, -72], [0, 0, 0, 1]])


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("codes", [(1, 4), (1, 0), (0, 2), (0, 0)])
@pytest.mark.parametrize(("source", "target"), [("a.nii", "b.nii.gz"), ("a.nii.gz", "b.nii")])
def test_anatomy_stays_where_it_was(cli, kind, codes, source, target):
    image = kind(VOLUME, None)
    image.header.set_qform(OBLIQUE, codes[0])
    image.header.set_sform(OBLIQUE * [[2], [1], [1], [1]], codes[1])
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"note"))
    image.to_filename(source)
    assert cli.ok("pad", source, target, "--width 1:0,2:3,-1:1").err == ""
    old, new = nibabel.load(source), nibabel.load(target)
    assert_same(np.asarray(new.dataobj), pad(VOLUME, [(1, 0), (2, 3), (-1, 1), (0, 0)]))
    for get in [lambda x: x.affine] + [lambda x: x.header.get_qform()] * bool(codes[0]):
        np.testing.assert_allclose(get(new) @ [2, 3, 0, 1], get(old) @ [1, 1, 1, 1], atol=1e-4)
    assert (type(new), new.header.extensions, new.header.get_zooms()) == (
        kind,
        old.header.extensions,
        old.header.get_zooms(),
    )


def test_a_volume_keeps_its_scale_and_its_timing(cli):
    image = nibabel.Nifti1Image(VOLUME, OBLIQUE)
    image.header.set_slope_inter(2, -1024)
    image.header.set_dim_info(slice=2)
    image.header.set_slice_times([0, 0.25, 0.5, 0.75, 1])
    image.to_filename("a.nii")
    cli.ok("pad a.nii b.nii --axes z,t --width 1 --value -1000")
    new = nibabel.load("b.nii")
    assert_same(new.get_fdata(), pad(VOLUME * 2.0 - 1024, 1, -1000, axes=(2, 3)))
    assert (new.header.get_slice_times(), new.header["toffset"]) == (
        (None, 0, 0.25, 0.5, 0.75, 1, None),
        -1,
    )
    stored = np.frombuffer(Path("b.nii").read_bytes()[352:], "int16")  # After the header.
    assert_same(stored, pad(VOLUME, 1, 12, axes=(2, 3)).ravel("F"))
    assert "timing of slices" in cli.ok("pad a.nii c.nii --axes z --width -1").err


def test_a_scale_that_cannot_hold_zero(cli):
    image = nibabel.Nifti1Image(VOLUME.astype("uint8"), OBLIQUE)
    image.header.set_slope_inter(1, 100)
    image.to_filename("a.nii")
    assert "the border is 100, since" in cli.ok("pad a.nii b.nii --width 1").err
    assert "holds 100 to 355" in cli.fails("pad a.nii c.nii --width 1 --value 0")


@pytest.mark.parametrize("name", ["in.tif", "in.nii", "in.nii.gz"])
def test_a_file_that_is_cut_short(cli, name):
    geotiff()
    nibabel.Nifti1Image(VOLUME, OBLIQUE).to_filename("in.nii")
    Path("in.nii.gz").write_bytes(gzip.compress(Path("in.nii").read_bytes()))
    Path(name).write_bytes(Path(name).read_bytes()[:-30])
    assert f"cannot read {name}" in cli.fails(f"pad {name} o{name} --width 1")


@pytest.mark.parametrize(
    ("name", "module", "ours", "extra"),
    [
        ("in.tif", "rasterio", "pictures.geotiff_files", "geotiff"),
        ("in.nii", "nibabel", "nifti_files", "nifti"),
        ("in.nc", "netCDF4", "chunked.netcdf_files", "netcdf"),
    ],
)
def test_a_missing_reader_gets_a_hint(cli, monkeypatch, name, module, ours, extra):
    geotiff()
    Path(name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"anypad._cli.{ours}", raising=False)
    assert f'pip install "anypad[{extra}]"' in cli.fails(f"pad {name} o{name} --width 1")


def test_the_names_of_classes_are_not_lost_silently(cli):
    geotiff()
    table = '<FieldDefn index="0"><Name>Class</Name><Type>2</Type><Usage>2</Usage></FieldDefn>'
    Path("in.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><CategoryNames><Category>Forest</Category>'
        f'</CategoryNames><GDALRasterAttributeTable>{table}<Row index="0"><F>Forest</F></Row>'
        "</GDALRasterAttributeTable></PAMRasterBand></PAMDataset>"
    )
    warning = cli.ok("pad in.tif out.tif --width 1").err
    assert "not kept: the attribute table, category names" in warning
