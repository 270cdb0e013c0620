"""The command line on the layouts of TIFF, and on ImageJ and OME stacks."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from jobs import distinct
from libraries import assert_same
from PIL import Image, ImageOps, ImageSequence

from anypad import pad
from anypad._cli.pictures import tiff_files

STACK = distinct((2, 3, 2, 4, 6), dtype="uint16")
PLANES = {3: (1, 2), 4: 3}


def pages(name):
    with Image.open(name) as image:
        return np.stack([np.asarray(page) for page in ImageSequence.Iterator(image)])


def tags(name):
    with Image.open(name) as image:
        return image.tag_v2.named()


@pytest.mark.parametrize(
    "compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg", "raw"]
)
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_ycbcr_keeps_its_colours(cli, compression, orientation):
    image = Image.new("RGB", (32, 16), "red")
    image.paste("blue", (0, 0, 16, 8))
    image.convert("YCbCr").save("in.tif", compression=compression, tiffinfo={274: orientation})
    cli.ok("pad in.tif out.tif --width 1")
    image.getexif()[274] = orientation
    found = tifffile.imread("out.tif")
    found = (
        Image.frombytes("YCbCr", found.shape[1::-1], found).convert("RGB")
        if compression == "raw"
        else found
    )
    assert (
        np.abs(
            np.asarray(found, int) - pad(np.asarray(ImageOps.exif_transpose(image)), 1, axes=(0, 1))
        ).max()
        < 4
    )


def test_planar_samples_stay_planar(cli):
    bands = distinct((6, 16, 20), dtype="uint16")
    tifffile.imwrite("in.tif", bands, photometric="minisblack", planarconfig="separate")
    assert cli.ok("pad in.tif out.tif --width 4").err == ""
    assert_same(tifffile.imread("out.tif"), pad(bands, 4, axes=(1, 2)))
    with tifffile.TiffFile("out.tif") as file:
        assert (len(file.pages), file.pages[0].planarconfig) == (1, 2)


def test_no_resolution_is_made_up(cli):
    Image.new("L", (3, 2)).save("in.tif")
    cli.ok("pad in.tif out.tif --width 1")
    assert tags("out.tif")["ResolutionUnit"] == tifffile.RESUNIT.NONE
    cli.ok("pad in.tif out.png --width 1")
    assert b"pHYs" not in Path("out.png").read_bytes()


def test_alpha_as_corel_marks_it(cli):
    pixels = distinct((2, 3, 4), dtype="uint8")
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        file.pages[0].tags["ExtraSamples"].overwrite(999)
    cli.ok("pad in.tif out.tif --width 1 --value red")
    assert tags("out.tif")["ExtraSamples"] == (999,)
    assert_same(pages("out.tif")[0], pad(pixels, 1, value=[255, 0, 0, 255], axes=(0, 1)))


@pytest.mark.parametrize("byteorder", "<>")
def test_tags_that_describe_it_stay_and_others_are_named(cli, byteorder):
    extra = [
        (315, "s", 0, "Zoë".encode(), True),
        (318, 5, 2, (1, 3, 1, 4), True),
        (65000, "H", 1, 7, True),
    ]
    options = {"description": "slide 7", "software": "scan", "compression": "lzw", "predictor": 2}
    tifffile.imwrite(
        "in.tif",
        STACK[0, 0, 0],
        extratags=extra,
        metadata=None,
        byteorder=byteorder,
        tile=(16, 16),
        **options,
    )
    assert "not kept: TIFF's 65000\n" in cli.ok("pad in.tif out.tif --width 1").err
    for (
        name
    ) in "Artist WhitePoint ImageDescription Software Compression Predictor TileWidth".split():
        assert tags("out.tif")[name] == tags("in.tif")[name]
    assert (
        "Artist, TIFF's WhitePoint, the description" in cli.ok("pad in.tif out.png --width 1").err
    )


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"ome": True},
        {},
        {"compression": "zlib"},
    ],
)
@pytest.mark.parametrize(
    ("flags", "widths"),
    [
        ("--width 1:2,3", PLANES),
        ("--axes Z,c,width --width 1:-1,0:1,-2", {1: (1, -1), 2: (0, 1), 4: -2}),
        ("--axes 0 --size 3", {0: (0, 1)}),
        ("--axes x --size 1 --crop", {4: (0, -5)}),
    ],
)
def test_each_plane_is_padded_or_the_named_axes(cli, options, flags, widths):
    tifffile.imwrite(
        "in.tif", STACK, metadata={"axes": "TZCYX"}, photometric="minisblack", **options
    )
    assert cli.ok("pad in.tif out.tif --mode wrap", flags).err == ""
    expected = pad(STACK, widths, "wrap")
    assert_same(pages("out.tif"), expected.reshape(-1, *expected.shape[-2:]))
    with tifffile.TiffFile("out.tif") as file:
        assert_same(file.asarray().reshape(expected.shape), expected)
        assert file.series[0].axes == "TZCYX"


def test_plain_pages_of_colour(cli):
    colours = distinct((2, 4, 5, 3), dtype="uint8")
    first, second = map(Image.fromarray, colours)
    first.save("in.tif", save_all=True, append_images=[second])
    cli.ok("pad in.tif out.tif --axes z,y --width 1 --value red")
    assert_same(pages("out.tif"), pad(colours, 1, value=[255, 0, 0], axes=(0, 1)))


def test_imagej_keeps_spacing_labels_and_tables(cli):
    tables = [np.full((3, 256), n, "uint8") for n in (1, 2)]
    notes = {
        "axes": "ZCYX",
        "spacing": 0.5,
        "unit": "um",
        "xorigin": 2,
        "zorigin": 1,
        "mode": "composite",
    }
    notes |= {
        "Labels": [*"abcdeé"],
        "LUTs": tables,
        "Ranges": (0, 5, 1, 6),
        "Info": "µ",
        "ROI": b"Iout",
    }
    tifffile.imwrite("in.tif", STACK[0], imagej=True, resolution=(4, 4), metadata=notes)
    warning = cli.ok("pad in.tif out.tif --axes z,c,x --width 1:0,0:1,3").err
    assert "not kept: ImageJ's ROI" in warning
    with tifffile.TiffFile("out.tif") as file:
        found = file.imagej_metadata
        assert file.pages[0].resolution == (4, 4)
    assert [found[k] for k in "spacing unit xorigin zorigin Info".split()] == [0.5, "um", 5, 2, "µ"]
    assert found["Labels"] == ["", "", "", "a", "b", "", "c", "d", "", "e", "é", ""]
    assert (found["Ranges"], [table[0, 0] for table in found["LUTs"]]) == (
        (0, 5, 1, 6, 1, 6),
        [1, 2, 2],
    )
    cli.ok("pad in.tif fills.tif --width 1 --value 7,9")
    assert tifffile.imread("fills.tif")[0, :, 0, 0].tolist() == [7, 9]


@pytest.mark.parametrize("is_past_4_gib", [False, True])
def test_a_large_imagej_stack_is_stored_as_imagej_stores_it(cli, monkeypatch, is_past_4_gib):
    tifffile.imwrite("in.tif", STACK, imagej=True, compression="zlib")
    monkeypatch.setattr(tiff_files, "_LARGE_BYTES", 0)
    monkeypatch.setattr(tiff_files, "_MOST_ADDRESSED_BYTES", 0 if is_past_4_gib else 2**20)
    cli.ok("pad in.tif once.tif --width 1 --mode wrap")
    cli.ok("pad once.tif out.tif --width 1 --mode edge")
    expected = pad(pad(STACK, 1, "wrap", axes=(3, 4)), 1, "edge", axes=(3, 4))
    with tifffile.TiffFile("out.tif") as file:
        assert not file.is_bigtiff and len(file.pages) == (1 if is_past_4_gib else 12)
        start, dtype = file.pages.first.dataoffsets[0], file.byteorder + "u2"
        assert file.imagej_metadata["images"] == 12
    assert_same(np.fromfile("out.tif", dtype, expected.size, offset=start), expected.ravel())


def test_imagej_measurements_with_a_lookup_table(cli):
    table = np.tile(np.arange(256, dtype="uint16") * 257, (3, 1))[:, ::-1]
    tifffile.imwrite("in.tif", np.array([[2, 4]], "uint8"), imagej=True, colormap=table)
    cli.ok("pad in.tif out.tif --width 0,1 --mode 200:mean")
    with tifffile.TiffFile("out.tif") as file:
        assert file.asarray().tolist() == [[200, 2, 4, 3]]
        assert_same(file.pages[0].colormap, table)


def test_ome_keeps_pixel_sizes_and_names_and_moves_places(cli):
    notes = {
        "axes": "ZCYX",
        "PhysicalSizeX": 0.5,
        "PhysicalSizeZ": 2.0,
        "Channel": {"Name": ["DAPI", "Grün & Rot"]},
    }
    notes["Plane"] = {"PositionX": [3.0] * 6, "PositionXUnit": ["mm"] * 6, "DeltaT": [*range(6)]}
    tifffile.imwrite("in.ome.tif", STACK[0], metadata=notes)
    region = '<ROI ID="ROI:0"><Union><Point ID="Shape:0" X="1" Y="2" TheZ="2"/></Union></ROI></OME>'
    tifffile.tiffcomment(
        "in.ome.tif", tifffile.tiffcomment("in.ome.tif").replace("</OME>", region).encode()
    )
    assert cli.ok("pad in.ome.tif out.ome.tif --axes z,c,x --width -1:0,1:0,4").err == ""
    root = ElementTree.fromstring(tags("out.ome.tif")["ImageDescription"].encode("latin-1"))
    pixels, planes = root.find(".//{*}Pixels"), root.findall(".//{*}Plane")
    sizes = [
        pixels.get(key) for key in ("PhysicalSizeX", "PhysicalSizeZ", "SizeX", "SizeZ", "SizeC")
    ]
    assert sizes == ["0.5", "2.0", "14", "2", "3"]
    assert [c.get("Name") for c in root.findall(".//{*}Channel")] == [None, "DAPI", "Grün & Rot"]
    assert [p.get("TheZ") + p.get("TheC") + p.get("DeltaT") for p in planes] == [
        "012",
        "023",
        "114",
        "125",
    ]
    assert float(planes[0].get("PositionX")) == pytest.approx(2.998)
    assert (root.find(".//{*}Point").get("TheZ"), root.find(".//{*}Transform").get("A02")) == (
        "1",
        "4.0",
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64, 64), {"compression": "jpeg"}),
        ((64, 64), {"compression": "jpeg", "tile": (16, 16)}),
        ((64, 64), {}),
        ((5, 32, 32), {"imagej": True}),
        ((5, 32, 32), {"imagej": True, "truncate": True}),
        ((5, 32, 32), {"ome": True}),
        ((5, 32, 32), {"metadata": None, "compression": "zlib"}),
    ],
)
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_a_file_that_is_cut_short_is_refused(cli, shape, options, share):
    tifffile.imwrite("in.tif", np.random.default_rng(0).integers(0, 255, shape, "uint8"), **options)
    data = Path("in.tif").read_bytes()
    Path("in.tif").write_bytes(data[: int(share * len(data))])
    assert "cannot read in.tif" in cli.fails("pad in.tif out.tif --width 1")


@pytest.mark.parametrize(
    ("side", "message"), [(15_000, "too few bytes"), (10**6, "limit is 16 GiB")]
)
def test_a_size_that_cannot_be(cli, side, message):
    tifffile.imwrite("in.tif", np.zeros((4, 4), "uint8"), compression="zlib", metadata=None)
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[name].overwrite(side)
    assert message in cli.fails("pad in.tif out.tif --width 1")


def test_separate_images_are_refused_and_a_thumbnail_is_named(cli):
    for name, kind in [("two.tif", 0), ("thumb.tif", 1)]:
        with tifffile.TiffWriter(name) as file:
            file.write(STACK[0, 0, 0])
            file.write(STACK[0, 0, 0, ::2, ::2], subfiletype=kind)
    assert "2 separate images" in cli.fails("pad two.tif out.tif --width 1")
    assert "the reduced copies" in cli.ok("pad thumb.tif out.tif --width 1").err


def test_the_descriptions_of_later_pages_are_named(cli):
    with tifffile.TiffWriter("in.tif") as file:
        for frame in range(3):
            file.write(np.ones((8, 9), "u2"), description=f"time = {frame}", metadata=None)
    assert "the descriptions of the pages" in cli.ok("pad in.tif out.tif --width 1").err


def test_flags_mean_imagejs_calibrated_values(cli):
    scan, metadata = np.full((3, 5, 5), 33000, "u2"), {"axes": "ZYX", "c0": -32768.0, "c1": 1.0}
    tifffile.imwrite("in.tif", scan, imagej=True, metadata=metadata | {"cf": 0})
    cli.ok("pad in.tif a.tif --width 1 --value -1000")
    cli.ok("pad in.tif b.tif --width 1")
    assert_same(tifffile.imread("a.tif"), pad(scan, 1, 31768, axes=(1, 2)))
    assert_same(tifffile.imread("b.tif"), pad(scan, 1, 32768, axes=(1, 2)))
    tifffile.imwrite("in.tif", scan, imagej=True, metadata=metadata | {"cf": 4})
    assert "not linear" in cli.fails("pad in.tif c.tif --width 1 --value 5")
    cli.ok("pad in.tif c.tif --width 1 --mode 5")


def test_an_imagej_origin_that_was_not_given_was_zero(cli):
    tifffile.imwrite("in.tif", STACK[0, 0, 0], imagej=True, metadata={"xorigin": 2})
    cli.ok("pad in.tif out.tif --width 1,3")
    with tifffile.TiffFile("out.tif") as file:
        assert [file.imagej_metadata[key] for key in ("yorigin", "xorigin")] == [1, 5]


def test_ome_positions_with_no_unit_and_annotations_with_no_namespace(cli):
    notes = {"axes": "YX", "PhysicalSizeX": 0.5, "Plane": {"PositionX": [3.0]}}
    tifffile.imwrite("in.ome.tif", STACK[0, 0, 0], metadata=notes)
    value = '<Value><own xmlns=""><a/><b xmlns="urn:b"/></own></Value>'
    more = f'<StructuredAnnotations><XMLAnnotation ID="A:0">{value}</XMLAnnotation>'
    xml = tifffile.tiffcomment("in.ome.tif").replace(
        "</OME>", f"{more}</StructuredAnnotations></OME>"
    )
    tifffile.tiffcomment("in.ome.tif", xml.encode())
    assert "not kept: the positions" in cli.ok("pad in.ome.tif out.ome.tif --width 1").err
    old, new = map(ElementTree.fromstring, (xml, tifffile.tiffcomment("out.ome.tif")))
    assert sorted(each.tag for each in new.iter()) == sorted(each.tag for each in old.iter())
    assert new.find(".//{*}Plane").get("PositionX") is None


@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 1, 6, 7), "TCYX"), ((1, 6, 7), "ZYX"), ((6, 7, 1), "YXS")]
)
def test_axes_of_length_one_stay(cli, shape, axes):
    x = distinct(shape, dtype="uint16")
    tifffile.imwrite("in.tif", x, photometric="minisblack", metadata={"axes": axes})
    cli.ok("pad in.tif out.tif --width 2")
    with tifffile.TiffFile("out.tif") as file:
        assert file.series[0].axes == axes
        assert_same(file.asarray(), pad(x, 2, axes=[*map(axes.index, "YX")]))


def test_the_tags_of_later_pages_are_not_lost_in_place(cli):
    with tifffile.TiffWriter("in.tif") as file:
        for name in "ab":
            file.write(np.ones((8, 9), "u2"), extratags=[(285, "s", 0, name)], metadata=None)
    assert "would lose the descriptions" in cli.fails("pad in.tif in.tif --width 1 --force")
