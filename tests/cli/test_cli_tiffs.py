"""The command line on the layouts of TIFF, and on ImageJ and OME stacks."""

import struct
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


def tag_values(name, code):
    with Image.open(name) as image:
        return [page.tag_v2.get(code) for page in ImageSequence.Iterator(image)]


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
def test_tags_that_describe_it_stay(cli, byteorder):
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
    assert cli.ok("pad in.tif out.tif --width 1").err == ""
    assert tag_values("out.tif", 65000) == [7]
    for (
        name
    ) in "Artist WhitePoint ImageDescription Software Compression Predictor TileWidth".split():
        assert tags("out.tif")[name] == tags("in.tif")[name]
    assert (
        "Artist, TIFF's WhitePoint, TIFF's 65000, the description"
        in cli.ok("pad in.tif out.png --width 1").err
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
    }
    tifffile.imwrite("in.tif", STACK[0], imagej=True, resolution=(4, 4), metadata=notes)
    assert cli.ok("pad in.tif out.tif --axes z,c,x --width 1:0,0:1,3").err == ""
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


@pytest.mark.parametrize(
    ("widths", "texts"),
    [("0,1", ["t", "t", "late"]), ("1:0,1", [None, "t", "t", "late"]), ("-2:0,1", ["late"])],
)
def test_each_page_keeps_its_description(cli, widths, texts):
    with tifffile.TiffWriter("in.tif") as file:
        for plane, text in zip(STACK[0, :, 0], ["t", "t", "late"], strict=True):
            file.write(plane, description=text, metadata=None)
    assert cli.ok("pad in.tif out.tif --axes z,x --width", widths).err == ""
    assert tag_values("out.tif", 270) == texts
    assert_same(pages("out.tif")[-1], pad(STACK[0, 2, 0], {1: 1}))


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
    command = "pad in.ome.tif out.ome.tif --width 1"
    assert "would lose the positions" in cli.fails(command)
    assert "not kept: the positions" in cli.ok(command, "--allow-loss").err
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
    cli.ok("pad in.tif in.tif --width 1 --force")
    assert tag_values("in.tif", 285) == ["a", "b"]


def test_the_pages_of_an_ome_stack_keep_their_tags(cli):
    tifffile.imwrite(
        "in.ome.tif", STACK[0, :, 0], metadata={"axes": "ZYX"}, photometric="minisblack"
    )
    xml = tifffile.tiffcomment("in.ome.tif")
    with tifffile.TiffWriter("in.ome.tif", ome=False) as file:
        for plane, name, text in zip(STACK[0, :, 0], "abc", [xml, None, None], strict=True):
            file.write(plane, description=text, extratags=[(285, "s", 0, name)], metadata=None)
    assert cli.ok("pad in.ome.tif out.ome.tif --axes z --width 1:0").err == ""
    assert tag_values("out.ome.tif", 285) == [None, "a", "b", "c"]
    with tifffile.TiffFile("out.ome.tif") as file:
        assert (file.series[0].kind, file.series[0].shape) == ("ome", (4, 4, 6))


def region(kind, right=0, down=0, *, page=0, planes=(0, 0, 0)):
    """A record of ImageJ's, for a shape that is moved so far."""
    x, y = np.array([1.5, 4, 2]) + right, np.array([0.5, 1, 3]) + down
    number, count, floats, path, body = {
        "oval": (2, 0, [x[0], y[0], 2.5, 2.5], 0, b""),
        "line": (3, 0, [x[0], y[0], x[1], y[1]], 0, b""),
        "polygon": (0, 3, [0] * 4, 0, struct.pack(">6h6f", 0, 3, 1, 0, 1, 3, *x, *y)),
        "composite": (
            1,
            0,
            [0] * 4,
            9,
            struct.pack(">9f", 0, x[0], y[0], 2, x[1], y[1], x[2], y[2], 4),
        ),
    }[kind]
    bounds = down, 1 + right, 3 + down, 4 + right
    options = 0 if path else 128
    header = struct.pack(">4shBx4hH4f", b"Iout", 228, number, *bounds, count, *floats)
    header += struct.pack(">2xi10xh4xii", path, options, page, 64 + len(body))
    return header + body + struct.pack(">4x3i48x", *planes)


@pytest.mark.parametrize("kind", ["oval", "line", "polygon", "composite"])
def test_imagejs_regions_move_with_their_cells(cli, kind):
    overlays = [region(kind, page=1), region(kind, page=6), region(kind, planes=(2, 3, 0))]
    notes = {"axes": "ZCYX", "ROI": region(kind), "Overlays": overlays}
    tifffile.imwrite("in.tif", STACK[0], imagej=True, metadata=notes)
    assert cli.ok("pad in.tif out.tif --axes z,c,y,x --width -1:0,1:0,-1:2,5").err == ""
    with tifffile.TiffFile("out.tif") as file:
        found = file.imagej_metadata
    assert found["ROI"] == region(kind, 5, -1)
    assert found["Overlays"] == [region(kind, 5, -1, page=6), region(kind, 5, -1, planes=(3, 2, 0))]


@pytest.mark.parametrize(
    ("options", "what"),
    [
        ({"imagej": True, "metadata": {"ROI": b"Iout"}}, "ImageJ's ROI"),
        ({"extratags": [(65000, "I", 1, 8)]}, "TIFF's 65000"),
        ({"extratags": [(65000, "s", 0, "a"), (42113, "s", 0, "0")]}, "TIFF's 65000"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(cli, options, what):
    tifffile.imwrite("in.tif", STACK[0, 0, 0], **options)
    message = f"would lose {what}. Add --allow-loss"
    assert message in cli.fails("pad in.tif out.tif --width 1")
    assert f"not kept: {what}" in cli.ok("pad in.tif out.tif --width 1 --allow-loss").err


def test_a_scans_place_on_its_sheet_moves(cli):
    place = [(286, 5, 1, (2, 1)), (287, 5, 1, (3, 2))]
    tifffile.imwrite("in.tif", STACK[0, 0, 0], resolution=(10, 4), extratags=place)
    assert cli.ok("pad in.tif out.tif --width 2,5").err == ""
    assert (tags("out.tif")["XPosition"], tags("out.tif")["YPosition"]) == (1.5, 1)


def test_premultiplied_alpha_is_undone_only_for_another_format(cli):
    pixels = np.array([[[10, 20, 51, 51], [1, 2, 3, 255], [0, 0, 0, 0]]], "uint8")
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    for name in "out.png", "out.tif":
        assert cli.ok("pad in.tif", name, "--width 0:1").err == ""
    assert tifffile.imread("out.tif")[:1, :3].tolist() == pixels.tolist()
    with Image.open("out.png") as image:
        assert np.asarray(image)[0, :3].tolist() == [[50, 100, 255, 51], [1, 2, 3, 255], [0] * 4]


def test_a_fourth_sample_with_no_name_is_alpha(cli):
    Image.new("RGBA", (3, 2), (1, 2, 3, 4)).save("in.tif")
    extra_samples, page_number = b"\x52\1\3\0\1\0", b"\x29\1\3\0\1\0"
    Path("in.tif").write_bytes(Path("in.tif").read_bytes().replace(extra_samples, page_number))
    cli.ok("pad in.tif out.png --width 1")
    with Image.open("out.png") as image:
        assert image.getpixel((1, 1)) == (1, 2, 3, 4)


@pytest.mark.parametrize("name", ["out.tif", "out.png"])
def test_a_palette_of_one_bit_keeps_its_colours(cli, name):
    red_and_blue = 0xFFFF, 0, 0, 0, 0, 0xFFFF
    Image.fromarray(np.eye(2, dtype=bool)).save("in.tif", tiffinfo={320: red_and_blue})
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        file.pages.first.tags["PhotometricInterpretation"].overwrite(3)
    cli.ok("pad in.tif", name, "--width 0:1")
    with Image.open(name) as image:
        assert np.asarray(image.convert("RGB"))[0, :2].tolist() == [[0, 0, 255], [255, 0, 0]]


def test_refusals_name_layers_and_a_palette_with_alpha(cli):
    tifffile.imwrite("in.tif", np.ones((2, 3), "uint8"), extratags=[(37724, 7, 6, b"layers")])
    assert "would lose Photoshop's layers" in cli.fails("pad in.tif out.tif --width 1")
    Image.new("PA", (3, 2)).save("in.tif")
    assert "a palette and an alpha channel" in cli.fails("pad in.tif out.tif --width 1")


@pytest.mark.parametrize(
    ("colour", "samples"),
    [("white", [255] * 4), ("#ff000033", [51, 0, 0, 51]), ("transparent", [0] * 4)],
)
def test_a_colour_is_premultiplied_as_the_pixels_are(cli, colour, samples):
    pixels = np.ones((2, 2, 4), "uint8")
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    cli.ok("pad in.tif out.tif --width 1 --value", colour)
    assert tifffile.imread("out.tif")[0, 0].tolist() == samples
