"""The command line on what describes a PNG, JPEG, WebP or BMP image."""

import struct
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
from jobs import distinct
from libraries import assert_same
from PIL import Image, ImageOps, PngImagePlugin

from anypad import pad

PIXELS = distinct((4, 6, 4), dtype="uint8") * 2
XMP = b'<x tiff:Orientation="6"><exif:PixelXDimension>6</exif:PixelXDimension><dc:a/></x>'


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(width, height, bits, colour_type, rows, **chunks):
    header = chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, bits, colour_type))
    others = b"".join(chunk(name.encode(), data) for name, data in chunks.items())
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    Path("in.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + others + pixels + chunk(b"IEND", b"")
    )


def alphas(name):
    return imagecodecs.imread(name)[..., -1].ravel().tolist()


@pytest.mark.parametrize(
    ("bits", "row", "key"),
    [(1, b"\x80", 1), (2, b"\xd0", 3), (4, b"\xf3", 15), (8, b"\x0f\x03", 15)],
)
def test_a_grey_key_at_any_depth(cli, bits, row, key):
    png(2, 1, bits, 0, [row], tRNS=struct.pack(">H", key))
    cli.ok("pad in.png out.png --width 0,0:1 --mode edge")
    assert alphas("out.png") == [0, 255, 255]


@pytest.mark.parametrize(
    ("flags", "border", "has_key"),
    [
        ("", 0, True),
        ("--value red", 255, True),
        ("--value 1,2,3", 255, False),
        ("--value 9", 9, False),
    ],
)
def test_a_key_is_an_alpha_channel(cli, flags, border, has_key):
    png(2, 1, 8, 2, [bytes([1, 2, 3, 0, 0, 0])], tRNS=struct.pack(">3H", 1, 2, 3))
    cli.ok("pad in.png out.png --width 0,0:1", flags)
    assert alphas("out.png") == [0, 255, border]
    assert (b"tRNS" in Path("out.png").read_bytes()) == has_key
    cli.ok("pad in.png out.tif --width 0,0:1", flags)
    assert alphas("out.tif") == [0, 255, border]


@pytest.mark.parametrize("bits", [8, 16])
def test_the_chunks_of_a_png_stay(cli, bits):
    chunks = {"cICP": bytes([9, 16, 0, 1]), "pHYs": struct.pack(">IIx", 2, 1), "sBIT": b"\5\6\5"}
    chunks |= {"tEXt": b"Title\0sea", "bKGD": bytes(6), "prVt": b"safe to copy"}
    png(1, 1, bits, 2, [bytes(3 * bits // 8)], oFFs=struct.pack(">iix", 9, 9), prVT=b"", **chunks)
    assert cli.ok("pad in.png out.png --width 1,2").err.endswith("not kept: PNG's prVT\n")
    for name, data in (chunks | {"oFFs": struct.pack(">iix", 7, 8)}).items():
        assert Path("out.png").read_bytes().count(chunk(name.encode(), data)) == 1
    assert cv2.imread("out.png").shape == (3, 5, 3)
    assert "PNG's cICP" in cli.ok("pad in.png out.tif --width 1").err


@pytest.mark.parametrize("target", ["out.jpg", "out.png", "out.webp"])
def test_a_photograph_from_a_camera(cli, target):
    exif = Image.Exif()
    exif.update(
        {274: 6, 271: "camera", 34665: {40962: 6, 40963: 4, 37500: b"notes"}, 34853: {1: "N"}}
    )
    iptc = b"\xff\xed\0\x1cPhotoshop 3.0\x008BIM\4\4\0\0\0\0\0\0"
    Image.fromarray(PIXELS[..., :3]).save(
        "in.jpg", exif=exif, xmp=XMP, comment=b"hello", extra=iptc
    )
    warning = cli.ok("pad in.jpg", target, "--width 1,3").err.partition("not kept: ")[2]
    name = "IPTC or Photoshop's resources\n"
    assert warning == {"out.jpg": "", "out.png": name, "out.webp": f"the comment, {name}"}[target]
    with Image.open(target) as image:
        found = image.getexif()
        assert (image.size, found.get_ifd(34665)) == (
            (10, 8),
            {40962: 10, 40963: 8, 37500: b"notes"},
        )
        assert (found[271], found.get(274, 1), found.get_ifd(34853)) == ("camera", 1, {1: "N"})
    data = Path(target).read_bytes()
    assert XMP.replace(b'"6"', b'"1"').replace(b">6<", b">10<") in data
    assert (iptc in data, b"hello" in data) == (target == "out.jpg", target != "out.webp")
    assert cli.ok("pad in.jpg out.tif --width 1").err == ""
    assert all(part in Path("out.tif").read_bytes() for part in (b"hello", b"8BIM", b"notes"))


@pytest.mark.parametrize("source", ["in.png", "in.webp", "in.bmp"])
@pytest.mark.parametrize("target", ["out.webp", "out.BMP"])
@pytest.mark.parametrize("channels", [3, 4])
def test_lossless_stays_lossless(cli, source, target, channels):
    pixels = np.ascontiguousarray(PIXELS[..., :channels])
    pixels[0, 0, 3:] = 0
    Image.fromarray(pixels).save(source, lossless=True, exact=True)
    if source == "in.bmp":
        Path(source).write_bytes(imagecodecs.bmp_encode(pixels))
    cli.ok("pad", source, target, "--width 1:2,3 --mode wrap")
    found = cv2.imread(target, cv2.IMREAD_UNCHANGED)[..., [2, 1, 0, 3][:channels]]
    assert_same(found, pad(pixels, {0: (1, 2), 1: 3}, "wrap"))


@pytest.mark.parametrize("mode", ["1", "L", "P"])
def test_a_bmp_keeps_its_depth_and_resolution(cli, mode):
    image = Image.fromarray(PIXELS[..., :3]).convert(mode)
    image.save("in.bmp", dpi=(254, 508))
    cli.ok("pad in.bmp out.bmp --width 1 --mode edge")
    with Image.open("out.bmp") as found:
        assert (found.mode, np.round(found.info["dpi"]).tolist()) == (mode, [254, 508])
        assert_same(
            found.convert("RGB"), pad(np.asarray(image.convert("RGB")), 1, "edge", axes=(0, 1))
        )
    assert "not kept: the resolution" in cli.ok("pad in.bmp out.webp --width 1").err


def test_a_lossy_webp_stays_lossy_and_an_animation_is_refused(cli):
    image = Image.fromarray(PIXELS[..., :3])
    image.save("in.webp")
    cli.ok("pad in.webp out.webp --width 1")
    assert Path("out.webp").read_bytes()[12:16] == b"VP8 "
    assert "over 16383" in cli.fails("pad in.webp wide.webp --width 0,9000")
    image.save("in.webp", save_all=True, append_images=[image.rotate(180)])
    assert "2 pages" in cli.fails("pad in.webp film.webp --width 1")


@pytest.mark.parametrize(
    ("side", "message"), [(9, "cut short"), (15_000, "too few bytes"), (10**6, "limit is 16 GiB")]
)
def test_a_png_with_fewer_rows_than_it_declares(cli, side, message):
    png(side, side, 8, 2, [bytes(27)])
    assert message in cli.fails("pad in.png out.png --width 1")


def test_other_sizes_that_cannot_be(cli):
    Image.new("RGB", (8, 8)).save("in.jpg")
    assert "past the limit of 16 GiB" in cli.fails("pad in.jpg out.png --width 99999")
    data = Path("in.jpg").read_bytes()
    Path("in.jpg").write_bytes(data.replace(b"\x08\0\x08\0\x08\x03", b"\x08\x40\0\x40\0\x03"))
    assert "too few bytes" in cli.fails("pad in.jpg out.png --width 1")


def png_with(**texts):
    info = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        info.add(b"tEXt", f"{key}\0{text}".encode())
    pixels = np.arange(6, dtype="uint8").reshape(2, 3)
    Image.fromarray(pixels).save("in.png", pnginfo=info)
    return pixels


@pytest.mark.parametrize("key", ["dpi", "xmp", "icc_profile", "comment", "exif", "transparency"])
def test_a_text_stays_text_whatever_its_key(cli, key):
    png_with(**{key: "a word"})
    assert cli.ok("pad in.png out.png --width 1").err == ""
    written = Path("out.png").read_bytes()
    assert f"tEXt{key}\0a word".encode() in written
    assert not any(name in written for name in (b"pHYs", b"iCCP", b"iTXt", b"eXIf", b"tRNS"))


def test_exif_and_xmp_in_the_texts_of_a_png(cli):
    exif = Image.Exif()
    exif[274], exif[315] = 6, "someone"
    profile = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n"
    pixels = png_with(**{"Raw profile type exif": profile, "XML:com.adobe.xmp": "<x>é</x>"})
    assert cli.ok("pad in.png out.png --width 1:0").err == ""
    with Image.open("out.png") as image:
        assert_same(np.asarray(ImageOps.exif_transpose(image)), pad(np.rot90(pixels, -1), (1, 0)))
        assert (image.getexif()[315], image.info["xmp"]) == ("someone", "<x>é</x>".encode())


def test_a_jpeg_with_no_resolution_gets_none(cli):
    exif = Image.Exif()
    exif[315] = "someone"
    Image.new("L", (8, 8)).save("in.jpg", exif=exif)
    cli.ok("pad in.jpg out.jpg --width 1")
    with Image.open("out.jpg") as image:
        assert image.info["jfif_unit"] == 0


@pytest.mark.parametrize("target", ["out.png", "out.tif"])
@pytest.mark.parametrize(
    ("value", "border"), [("transparent", (0, 0, 0, 0)), ("'(255,0,0)'", (255, 0, 0))]
)
def test_sizes_and_colours_as_people_type_them(cli, target, value, border):
    Image.new("RGB", (3, 2), "blue").save("in.png")
    cli.ok(f"pad in.png {target} --size 9x4 --side center --value {value}")
    with Image.open(target) as image:
        assert (image.size, image.getpixel((0, 0))) == ((9, 4), border)
        assert image.getpixel((3, 1)) == (0, 0, 255, 255)[: len(border)]


def test_a_jpeg_of_one_pixel_with_a_video_after_it(cli):
    Image.new("RGB", (1, 1), "red").save("in.jpg")
    assert cli.ok("pad in.jpg a.jpg --width 3").err == ""
    Path("in.jpg").write_bytes(Path("in.jpg").read_bytes() + b"ftypmp42")
    assert cli.ok("pad in.jpg b.jpg --width 3").err == ""
    assert Path("b.jpg").read_bytes() == Path("a.jpg").read_bytes() + b"ftypmp42"
    assert "not kept: what follows the image" in cli.ok("pad in.jpg b.png --width 3").err


def test_a_bmp_with_alpha_keeps_two_resolutions(cli):
    Image.fromarray(PIXELS).save("in.png", dpi=(254, 508))
    assert cli.ok("pad in.png out.bmp --width 1").err == ""
    with Image.open("out.bmp") as found:
        assert np.round(found.info["dpi"]).tolist() == [254, 508]


@pytest.mark.parametrize("middle", ["b.jpg", "b.tif"])
def test_the_shape_of_a_pixel_passes_through_other_formats(cli, middle):
    png(1, 1, 8, 2, [bytes(3)], pHYs=struct.pack(">IIx", 2, 1))
    assert cli.ok(f"pad in.png {middle} --width 1").err == ""
    cli.ok(f"pad {middle} out.png --width 1")
    with Image.open("out.png") as found:
        assert found.info["aspect"][0] == 2 * found.info["aspect"][1]


def test_a_png_keeps_a_metric_offset_and_what_follows_it(cli):
    chunks = {"pHYs": struct.pack(">IIB", 1000, 500, 1), "oFFs": struct.pack(">iiB", 9, 9, 1)}
    png(1, 1, 8, 2, [bytes(3)], **chunks)
    Path("in.png").write_bytes(Path("in.png").read_bytes() + b"more")
    assert cli.ok("pad in.png out.png --width 1,3").err == ""
    written = Path("out.png").read_bytes()
    assert struct.pack(">iiB", -2991, -1991, 1) in written and written.endswith(b"more")
