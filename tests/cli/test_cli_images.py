"""The command line on images: only the border may change."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from jobs import distinct
from libraries import assert_same
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from anypad import pad

PIXELS = distinct((4, 6, 4), dtype="uint8") * 2
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ORIENTATION, MAKE = 274, 271


def picture(mode="RGB"):
    return Image.fromarray(PIXELS if "A" in mode else PIXELS[..., :3]).convert(mode)


def opened(name):
    with Image.open(name) as image:
        image.load()
        return image


def wrapped(pixels):
    return pad(np.asarray(pixels), {0: (1, 2), 1: 3}, "circular")


def wrap(cli, source, target):
    cli.ok("pad", source, target, "--width 1:2,3 --mode circular")


@pytest.mark.parametrize("suffix", ["PNG", "tif"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_mode_profile_and_resolution_stay(cli, mode, suffix):
    image = picture("L").convert(mode) if mode == "I;16" else picture(mode)
    image.save(f"in.{suffix}", icc_profile=PROFILE, dpi=(254, 254))
    wrap(cli, f"in.{suffix}", f"'café 1.{suffix}'")
    result = opened(f"café 1.{suffix}")
    assert (result.mode, result.info["icc_profile"], result.info["dpi"]) == (
        mode,
        PROFILE,
        (254, 254),
    )
    assert_same(result, wrapped(image))
    assert_same(result.convert("RGBA"), wrapped(image.convert("RGBA")))


@pytest.mark.parametrize("target", ["out.png", "out.tif"])
@pytest.mark.parametrize("source", ["in.png", "in.tif", "planar.tif"])
@pytest.mark.parametrize("channels", [3, 4])
def test_sixteen_bit_colour(cli, source, target, channels):
    pixels = np.ascontiguousarray(PIXELS[..., :channels] * np.uint16(251))
    Path("in.png").write_bytes(imagecodecs.png_encode(pixels))
    options = {"photometric": "rgb", "iccprofile": PROFILE}
    tifffile.imwrite("in.tif", pixels, compression="lzw", byteorder=">", **options)
    tifffile.imwrite("planar.tif", np.moveaxis(pixels, -1, 0), planarconfig="separate", **options)
    wrap(cli, source, target)
    is_planar = (source, target) == ("planar.tif", "out.tif")
    assert_same(np.moveaxis(imagecodecs.imread(target), 0, -is_planar), wrapped(pixels))
    assert opened(target).mode == "RGBA"[:channels]
    assert opened(target).info.get("icc_profile") == (None if source == "in.png" else PROFILE)


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        *[(dtype, (4, 6), {}) for dtype in ("bool", "int8", "uint32", "float16", "float64")],
        ("float32", (4, 6, 3), {"photometric": "rgb"}),
        ("uint8", (4, 6, 4), {"photometric": "rgb", "extrasamples": [0]}),
        ("uint8", (4, 6, 4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
        ("uint16", (4, 6, 6), {"photometric": "minisblack", "planarconfig": "contig"}),
        ("uint8", (4, 6), {"photometric": "miniswhite"}),
        ("uint16", (4, 6), {"bitspersample": 12}),
        ("uint16", (4, 6), {"imagej": True, "resolution": (3, 4), "metadata": {"unit": "um"}}),
    ],
)
def test_a_tiff_keeps_any_samples(cli, dtype, shape, options):
    def described(name):
        with tifffile.TiffFile(name) as file:
            page = file.pages[0]
            scale = page.resolution, page.resolutionunit, (file.imagej_metadata or {}).get("unit")
            return page.photometric, page.extrasamples, page.bitspersample, scale

    tifffile.imwrite("in.tif", distinct(shape, dtype=dtype), **options)
    wrap(cli, "in.tif", "out.tiff")
    assert_same(tifffile.imread("out.tiff"), wrapped(distinct(shape, dtype=dtype)))
    assert described("out.tiff") == described("in.tif")


@pytest.mark.parametrize("target", ["out.png", "out.tif"])
def test_a_scan_in_which_zero_is_white(cli, target):
    tifffile.imwrite("in.tif", PIXELS[..., 0] > 99, photometric="miniswhite")
    cli.ok("pad in.tif", target, "--width 1 --value white")
    assert_same(opened(target), pad(np.asarray(opened("in.tif")), 1, value=True))


@pytest.mark.parametrize("mode", ["1", "LA", "P", "RGB"])
def test_between_png_and_tiff(cli, mode):
    picture(mode).save("in.png", dpi=(254, 508))
    cli.ok("pad in.png between.tif --width 0")
    wrap(cli, "between.tif", "out.png")
    assert (opened("out.png").mode, opened("out.png").info["dpi"]) == (mode, (254, 508))
    assert_same(opened("out.png").convert("RGBA"), wrapped(picture(mode).convert("RGBA")))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("mode", "name"), [("RGB", "in.jpg"), ("RGB", "in.tif"), ("I;16", "in.png"), ("I;16", "in.tif")]
)
def test_sides_are_those_of_the_displayed_image(cli, orientation, mode, name):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    picture("L").convert(mode).save(name, exif=exif, dpi=(254, 508))
    wrap(cli, name, "out.png")
    with open(name, "rb") as file:
        displayed = ImageOps.exif_transpose(Image.open(file))
    assert_same(ImageOps.exif_transpose(opened("out.png")), wrapped(displayed))
    assert opened("out.png").info["dpi"] == ((508, 254) if orientation > 4 else (254, 508))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_keeps_its_quality_and_metadata(cli, mode):
    exif = Image.Exif()
    exif[MAKE] = "camera"
    picture(mode).save("in.JPG", quality=99, subsampling=0, exif=exif, icc_profile=PROFILE)
    wrap(cli, "in.JPG", "out.jpeg")
    before, after = opened("in.JPG"), opened("out.jpeg")
    assert (after.quantization, after.info["icc_profile"]) == (before.quantization, PROFILE)
    assert after.getexif()[MAKE] == "camera"
    assert np.abs(np.asarray(after, int) - wrapped(before)).max() < 8


def test_a_jpeg_with_a_preview_is_one_image(cli):
    picture().save("in.jpg", "MPO", save_all=True, append_images=[picture().resize((3, 2))])
    wrap(cli, "in.jpg", "out.jpg")
    assert opened("out.jpg").size == (12, 7)


def test_a_png_keeps_its_gamma_and_its_transparent_colour(cli):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (45455).to_bytes(4))
    picture().save("in.png", pnginfo=chunks, transparency=(1, 2, 3))
    wrap(cli, "in.png", "out.png")
    assert opened("out.png").info == opened("in.png").info


@pytest.mark.parametrize(
    ("mode", "value", "corner"),
    [
        ("RGB", "255,0,9", (255, 0, 9)),
        ("RGB", "'#ff0009'", (255, 0, 9)),
        ("RGB", "'9, 8, 7'", (9, 8, 7)),
        ("RGBA", "255,0,9", (255, 0, 9, 255)),
        ("RGBA", "Red", (255, 0, 0, 255)),
        ("RGB", "000080", (0, 0, 128)),
        ("RGB", "'rgb(1, 2, 3)'", (1, 2, 3)),
        ("L", "white", 255),
        ("I;16", "white", 65535),
        ("CMYK", "white", (0, 0, 0, 0)),
    ],
)
def test_colours(cli, mode, value, corner):
    picture("L").convert(mode).save("in.tif")
    cli.ok("pad in.tif out.tif --width 1 --axes width --value", value)
    assert (opened("out.tif").size, opened("out.tif").getpixel((0, 0))) == ((8, 4), corner)


@pytest.mark.parametrize(
    ("flags", "corner"),
    [
        ("", (5, 5, 5, 0)),
        ("--value 0", (9, 0, 0, 255)),
        ("--value blue", (0, 0, 255, 255)),
        ("--mode constant=blue", (0, 0, 255, 255)),
    ],
)
def test_a_constant_in_a_palette(cli, flags, corner):
    image = Image.fromarray(PIXELS[..., 0] % 3)
    image.putpalette([9, 0, 0, 0, 9, 0, 5, 5, 5])
    image.save("in.png", transparency=2)
    cli.ok("pad in.png out.png --width 1", flags)
    shown = opened("out.png").convert("RGBA")
    assert_same(
        shown, pad(np.asarray(opened("in.png").convert("RGBA")), 1, value=corner, axes=(0, 1))
    )
    assert Path("out.png").read_bytes()[24:26] == Path("in.png").read_bytes()[24:26]  # Depth, type.


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pages.tif out.png", "cannot hold this image's 2 pages"),
        ("pages.png out.png", "pages.png: it has 2 pages"),
        ("text.png out.png", "text.png: it is not a PNG"),
        ("short.png out.png", "cannot read short.png"),
        ("alpha.png out.jpg", "RGBA channels"),
        ("deep.png out.jpg", "16-bit samples"),
        ("palette.png out.tif", "transparency"),
        ("palette.png out.png --mode mean", "has a palette"),
        ("palette.png out.png --value 300", "not an index"),
        ("palette.png out.png --mode 300", "not an index"),
        ("stack.tif out.jpg", "5 pages. Write a TIFF"),
        ("text.tif out.tif", "cannot read text.tif"),
        ("alpha.png out.png --value 300", "0 to 255"),
        ("alpha.png out.png --value 1,2", "a pixel has 4"),
        ("alpha.png out.png --value rde", "unknown color"),
        ("alpha.png out.png --axes 2", "names axis 2"),
    ],
)
def test_refusals(cli, command, message):
    for name in ("pages.tif", "pages.png"):
        picture().save(name, save_all=True, append_images=[picture("L").convert("RGB")])
    picture("RGBA").save("alpha.png")
    picture("P").save("palette.png", transparency=0)
    picture("L").convert("I;16").save("deep.png")
    tifffile.imwrite("stack.tif", np.ones((5, 6, 8), "uint16"), imagej=True, truncate=True)
    Path("text.tif").write_text("no image")
    Path("text.png").write_text("no image")
    Path("short.png").write_bytes(Path("alpha.png").read_bytes()[:70])
    assert message in cli.fails(f"pad {command} --width 1")
