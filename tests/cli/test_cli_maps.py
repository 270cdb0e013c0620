"""The command line on GeoTIFF and NIfTI: each cell stays where it was in the world."""

import gzip
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from jobs import distinct
from libraries import assert_same
from PIL import Image, ImageCms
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


@pytest.mark.parametrize(
    ("image", "world"),
    [("u.tif", "u.tfw"), ("U.TIF", "U.TFW"), ("V.JPG", "V.JGW"), ("w.png", "w.wld")],
)
def test_a_world_file(cli, image, world):
    Image.fromarray(HEIGHTS[0].astype("uint8")).save(image)
    Path(world).write_text("10\n0\n0\n-10\n505\n995\n")
    assert cli.ok(f"pad {image} out.tif --width 1").err == ""
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].tags["ModelTiepointTag"].value[3:5] == (490, 1010)
    assert "only a TIFF can hold" in cli.fails(f"pad {image} out.jpg --width 1")
    assert f"{world} would not fit" in cli.fails(f"pad {image} {image} --width 1 --force")


def test_a_mapinfo_table_and_a_camera_model_beside_a_tiff(cli):
    for name in "a.tif", "b.tif":
        tifffile.imwrite(name, HEIGHTS[0])
    points = [f'({500 + 10 * c},{900 - 10 * r}) ({c},{r}) Label "P",' for r, c in np.ndindex(2, 2)]
    head = ["!table", "Definition Table", 'File "a.tif"', 'Type "RASTER"']
    Path("a.tab").write_text("\n".join([*head, *points, 'CoordSys NonEarth Units "m"', ""]))
    names = [
        f"{a}{b}" for a in ("line", "samp", "lat", "long", "height") for b in ("Offset", "Scale")
    ]
    lines = [f"{name} = 2;" for name in names]
    lines += [
        f"{a}{b}Coef = ({','.join('1' * 20)});" for a in ("line", "samp") for b in ("Num", "Den")
    ]
    Path("b.RPB").write_text(
        "\n".join(["BEGIN_GROUP = IMAGE", *lines, "END_GROUP = IMAGE", "END;"])
    )
    cli.ok("pad a.tif c.tif --width 1,3")
    cli.ok("pad b.tif d.tif --width 1,3")
    with rasterio.open("c.tif") as c, rasterio.open("d.tif") as d:
        assert (c.transform[2:6:3], d.rpcs.line_off, d.rpcs.samp_off) == ((470, 910), 3, 5)


def test_a_file_that_readers_would_take_for_the_outputs_is_refused(cli):
    tifffile.imwrite("in.tif", HEIGHTS[0])
    Path("out.tfw").write_text("10\n0\n0\n-10\n505\n995\n")
    assert "out.tfw would not fit" in cli.fails("pad in.tif out.tif --width 1")


def test_a_stack_beside_gdals_statistics_keeps_its_planes(cli):
    stack = distinct((5, 6, 8), dtype="uint16")
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    with rasterio.open("in.tif") as file:
        file.stats()
    assert "not kept: in.tif.aux.xml" in cli.ok("pad in.tif out.tif --width 1").err
    assert_same(tifffile.imread("out.tif"), pad(stack, 1, axes=(1, 2)))


def test_a_map_of_several_pages_is_refused(cli):
    tags = [(33550, "d", 3, (10, 10, 0), False), (33922, "d", 6, (0, 0, 0, 5, 9, 0), False)]
    tifffile.imwrite("in.tif", distinct((3, 4, 6)), photometric="minisblack", extratags=tags)
    assert "a map of 3 pages" in cli.fails("pad in.tif out.tif --width 1")


def test_averaged_overviews_stay_averaged(cli):
    geotiff((np.indices((1, 256, 256)).sum(0) % 2 * 200).astype("uint8"))
    rasterio.shutil.copy("in.tif", "cog.tif", "COG", blocksize=128, resampling="average")
    cli.ok("pad cog.tif out.tif --width 2")
    with rasterio.open("out.tif", overview_level=0) as new:
        assert (new.read(1)[1:-1, 1:-1] == 100).all()


@pytest.mark.parametrize("kernel", ["average", "nearest", "cubic", "mode"])
@pytest.mark.parametrize("shape", [(1, 64, 64), (1, 67, 91)])
def test_overviews_are_made_as_they_were(cli, kernel, shape):
    def save(cells):
        geotiff(cells, lambda file: file.build_overviews([2], rasterio.enums.Resampling[kernel]))

    cells = distinct(shape, dtype="uint8") // 30 * 50
    save(cells)
    cli.ok("pad in.tif out.tif --width 2")
    save(pad(cells, 2, axes=(1, 2)))
    with rasterio.open("out.tif", overview_level=0) as new:
        assert_same(new.read(), rasterio.open("in.tif", overview_level=0).read())


def test_a_tag_named_as_an_argument_of_rasterio_stays(cli):
    metadata = '<GDALMetadata><Item name="ns">a</Item><Item name="bidx" sample="0">b</Item>'
    tifffile.imwrite(
        "in.tif", HEIGHTS[0], extratags=[(42112, "s", 0, f"{metadata}</GDALMetadata>")]
    )
    assert cli.ok("pad in.tif out.tif --width 1").err == ""
    with rasterio.open("out.tif") as new:
        assert (new.tags()["ns"], new.tags(1)) == ("a", {"bidx": "b"})


@pytest.mark.parametrize("value", ["nodata", "transparent"])
@pytest.mark.parametrize("nodata", [None, -9999])
def test_a_border_of_nodata(cli, value, nodata):
    geotiff(nodata=nodata)
    cli.ok(f"pad in.tif out.tif --width 1 --value {value}")
    with rasterio.open("out.tif") as new:
        assert_same(new.read_masks(1) > 0, pad(np.ones((4, 6), bool), 1))


def test_a_scale_that_cannot_hold_the_border_is_dropped(cli):
    geotiff(then=lambda file: setattr(file, "scales", [0.5]), nodata=HEIGHTS[0, 0, 0])
    assert "not kept: the packing" in cli.ok("pad in.tif out.tif --width 1 --value 1e6").err
    with rasterio.open("in.tif") as old, rasterio.open("out.tif") as new:
        expected = (old.read(1, masked=True) / 2).filled(np.nan)
        assert_same(new.read(1) * new.scales[0], pad(expected, 1, 1e6))


def test_another_format_names_what_it_loses(cli):
    geotiff(HEIGHTS.astype("uint8"), nodata=0, crs=None, transform=None)
    assert "not kept: TIFF's GDAL_NODATA" in cli.ok("pad in.tif out.png --width 1").err


def test_the_input_is_not_replaced_by_less(cli):
    geotiff(then=lambda file: file.update_tags(1, STATISTICS_MEAN="4"))
    assert "would lose the statistics" in cli.fails("pad in.tif in.tif --width 1 --force")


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
    assert (new.header["qform_code"], new.header["sform_code"]) == codes
    for get in [lambda x: x.affine] * any(codes) + [lambda x: x.header.get_qform()] * codes[0]:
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
    assert "would lose the timing of slices" in cli.fails("pad a.nii c.nii --axes z --width -1")
    assert cli.ok("pad a.nii c.nii --axes z --width 1:-2").err == ""
    assert nibabel.load("c.nii").header.get_slice_times() == (None, 0, 0.25, 0.5)


def test_a_scale_that_cannot_hold_zero(cli):
    image = nibabel.Nifti1Image(VOLUME.astype("uint8"), OBLIQUE)
    image.header.set_slope_inter(1, 100)
    image.to_filename("a.nii")
    assert "not kept: the scale" in cli.ok("pad a.nii b.nii --width 1").err
    assert_same(nibabel.load("b.nii").get_fdata(), pad(VOLUME + 100.0, 1, axes=(0, 1, 2)))


@pytest.mark.parametrize("order", "<>")
def test_the_header_stays_as_it_is_stored(cli, order):
    image = nibabel.Nifti1Image(VOLUME[..., 0], None, nibabel.Nifti1Header(endianness=order))
    image.header["pixdim"][4], image.header["descrip"] = 2.5, b"scan"
    image.to_filename("a.nii")
    cli.ok("pad a.nii b.nii --width 1:2")
    old, new = (Path(name).read_bytes()[:352] for name in ("a.nii", "b.nii"))
    assert old[:40] + old[56:] == new[:40] + new[56:]  # All but the shape.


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
        ("in.tif", "rasterio", "pictures.images", "geotiff"),
        ("in.nii", "nibabel", "nifti_files", "nifti"),
        ("in.nc", "netCDF4", "chunked.netcdf_files", "netcdf"),
    ],
)
def test_a_missing_reader_gets_a_hint(cli, monkeypatch, name, module, ours, extra):
    geotiff()
    Path(name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    for own in [own for own in sys.modules if own.startswith(f"anypad._cli.{ours}")]:
        monkeypatch.delitem(sys.modules, own)
    assert f'pip install "anypad[{extra}]"' in cli.fails(f"pad {name} o{name} --width 1")


def test_the_names_of_classes_are_not_lost_silently(cli):
    geotiff()
    table = '<FieldDefn index="0"><Name>Class</Name><Type>2</Type><Usage>2</Usage></FieldDefn>'
    Path("in.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><CategoryNames><Category>Forest</Category>'
        f'</CategoryNames><GDALRasterAttributeTable>{table}<Row index="0"><F>Forest</F></Row>'
        "</GDALRasterAttributeTable></PAMRasterBand></PAMDataset>"
    )
    assert "would lose category names" in cli.fails("pad in.tif out.tif --width 1")
    warning = cli.ok("pad in.tif out.tif --width 1 --allow-loss").err
    assert "not kept: category names, the attribute table" in warning


def test_control_points_at_the_centres_of_cells(cli):
    points = [GroundControlPoint(r, c, 15 + c, 45 - r) for r, c in [(0, 0), (0, 5), (3, 0)]]
    geotiff(gcps=points, transform=None, then=lambda file: file.update_tags(AREA_OR_POINT="Point"))
    cli.ok("pad in.tif out.tif --width 1,3")
    with rasterio.open("in.tif") as old, rasterio.open("out.tif") as new:
        assert [(p.row - 1, p.col - 3) for p in new.gcps[0]] == [
            (p.row, p.col) for p in old.gcps[0]
        ]


def test_nodata_of_each_band_and_of_complex_numbers(cli):
    colours = distinct((3, 4, 6), dtype="uint8")
    for bands, options in [
        (colours, {"then": lambda file: file.update_tags(NODATA_VALUES="255 254 253")}),
        (HEIGHTS.astype("complex64"), {"nodata": -7}),
    ]:
        geotiff(bands, **options)
        cli.ok("pad in.tif out.tif --width 1 --force")
        with rasterio.open("out.tif") as new:
            assert_same(new.read_masks(1) > 0, pad(np.ones((4, 6), bool), 1))


def test_a_map_in_cmyk_is_refused_and_a_crop_loses_only_overviews_that_cannot_be(cli):
    geotiff(distinct((4, 4, 6), dtype="uint8"), photometric="cmyk")
    assert "would turn the CMYK" in cli.fails("pad in.tif out.tif --width 1")
    geotiff(distinct((1, 64, 64)), lambda file: file.build_overviews([2, 4, 8, 16]))
    cli.ok("pad in.tif out.tif --size 4 --crop")
    with rasterio.open("out.tif") as new:
        assert new.overviews(1) == [2, 4]


def test_notes_beside_a_plain_image_are_not_lost(cli):
    Image.new("L", (4, 3)).save("in.png")
    notes = '<PAMDataset><Metadata><MDI key="SITE">north</MDI></Metadata></PAMDataset>'
    Path("in.png.aux.xml").write_text(notes)
    assert "would lose the metadata in in.png.aux.xml" in cli.fails("pad in.png out.png --width 1")


def test_a_plain_tiff_keeps_its_mask(cli):
    mask = HEIGHTS[0] % 2 == 0
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        geotiff(then=lambda file: file.write_mask(mask), crs=None, transform=None)
    assert cli.ok("pad in.tif out.tif --width 1").err == ""
    with rasterio.open("out.tif") as new:
        assert_same(new.read_masks(1) > 0, pad(mask, 1))


@pytest.mark.parametrize("source", ["in.jpg", "in.tif"])
def test_a_photograph_with_a_world_file_keeps_its_metadata(cli, source):
    exif = Image.Exif()
    exif.update({315: "someone", 34665: {36867: "2020:01:02 03:04:05", 40962: 8}})
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    options = {"xmp": b"<x>a</x>"} if source == "in.jpg" else {}
    exif.update({} if options else {700: b"<x>a</x>"})
    Image.new("RGB", (8, 8)).save(source, exif=exif.tobytes(), icc_profile=profile, **options)
    Path("in.wld").write_text("10\n0\n0\n-10\n505\n995\n")
    assert cli.ok(f"pad {source} out.tif --width 1").err == ""
    written = Path("out.tif").read_bytes()
    assert all(part in written for part in (b"someone", b"2020:01:02", b"<x>a</x>", profile))
    with rasterio.open("out.tif") as new:
        assert (new.tags() | new.tags(ns="EXIF"))["EXIF_PixelXDimension"] == "10"


def test_a_map_does_not_keep_regions_in_the_wrong_place(cli):
    Image.new("RGB", (8, 8)).save("in.jpg", xmp=b'<x xmlns:MPReg="a" MPReg:Rectangle="0,0,1,1"/>')
    Path("in.wld").write_text("10\n0\n0\n-10\n505\n995\n")
    assert "would lose the places in its XMP" in cli.fails("pad in.jpg out.tif --width 1")
    cli.ok("pad in.jpg out.tif --width 1 --allow-loss")
    assert b"Rectangle" not in Path("out.tif").read_bytes()
