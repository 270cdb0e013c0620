"""The command line on what phones and cameras write: gain maps, videos, maker notes and faces."""

import io
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from anypad import pad

VIDEO = b"\0\0\0\x18ftypmp42\xff\xd9 a film"
GAINS = np.kron([[40, 90, 140], [190, 240, 10]], np.ones((8, 8))).astype("uint8")


def jpeg(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=100, **options)
    return file.getvalue()


def exif_with(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif


def phone_photo(orientation=1, kind=0):
    """An image, a gain map of half its size, and a video."""
    attached = jpeg(GAINS, xmp=b'<x hdrgm:GainMapMin="-1" hdrgm:GainMapMax="4"/>')
    items = f'<Container:Item Item:Length="{len(attached)}"/>'
    xmp = f'<x GCamera:MotionPhoto="1"><Container:Directory>{items}</Container:Directory></x>'

    def first(length, offset):
        index = b"MPF\0II*\0" + struct.pack("<IH", 8, 2)
        index += struct.pack("<HHIIHHIII", 0xB001, 4, 1, 2, 0xB002, 7, 32, 38, 0)
        index += struct.pack("<III4xIII4x", 0x30000, length, 0, kind, len(attached), offset)
        extra = b"\xff\xea\0\6AROT\xff\xe2" + struct.pack(">H", len(index) + 2) + index
        exif = exif_with({274: orientation})
        return jpeg(
            np.zeros((32, 48, 3), "uint8"),
            extra=extra,
            xmp=xmp.encode(),
            exif=exif,
            icc_profile=b"colours",
        )

    blank = first(0, 0)
    image = first(len(blank), len(blank) - blank.index(b"MPF\0") - 4)
    Path("in.jpg").write_bytes(image + attached + VIDEO)


def upright(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize(("flags", "mode"), [("--value white", 51), ("--mode wrap", "wrap")])
def test_a_gain_map_is_padded_and_a_video_stays(cli, orientation, flags, mode):
    phone_photo(orientation)
    assert cli.ok("pad in.jpg out.jpg --width 16:0,-16:32", flags).err == ""
    expected = pad(upright(GAINS, orientation), [(8, 0), (-8, 16)], mode)
    with Image.open("out.jpg") as image:
        length = image.mpinfo[0xB002][1]["Size"]
        assert f'Item:Length="{length}"'.encode() in image.info["xmp"]
        assert ("APP10", b"AROT") in image.applist and image.info["icc_profile"] == b"colours"
        image.seek(1)
        assert b"GainMapMax" in image.info["xmp"]
        np.testing.assert_allclose(np.asarray(image, float), expected, atol=2)
    written = Path("out.jpg").read_bytes()
    assert written.endswith(VIDEO) and written[-len(VIDEO) - length :].startswith(b"\xff\xd8")


def test_another_format_does_not_claim_the_attachments(cli):
    phone_photo()
    assert "the gain map" in cli.ok("pad in.jpg out.png --width 2").err
    with Image.open("out.png") as image:
        assert image.info["xmp"] == b"<x></x>"


def test_a_preview_is_named_and_a_second_view_is_refused(cli):
    phone_photo(kind=0x010001)
    assert cli.ok("pad in.jpg out.jpg --width 2").err.endswith("not kept: previews\n")
    assert b"MPF" not in Path("out.jpg").read_bytes()
    phone_photo(kind=0x020002)
    assert "would lose its other views" in cli.fails("pad in.jpg pair.jpg --width 2")


@pytest.mark.parametrize("order", "<>")
def test_maker_notes_stay_at_their_offset_and_a_thumbnail_goes(cli, order):
    def directory(*entries, following=0):
        packed = b"".join(struct.pack(f"{order}HHII", *entry) for entry in entries)
        return struct.pack(f"{order}H", len(entries)) + packed + struct.pack(f"{order}I", following)

    thumbnail = jpeg(GAINS)
    block = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8)
    block += directory((34665, 4, 1, 26), following=56)
    block += directory((37500, 7, 8, 200), (40962, 4, 1, 24))
    block += directory((513, 4, 1, 208), (514, 4, 1, len(thumbnail)))
    block = block.ljust(200, b"\0") + b"my notes" + thumbnail
    Path("in.jpg").write_bytes(jpeg(GAINS, exif=b"Exif\0\0" + block))
    assert cli.ok("pad in.jpg out.jpg --width 2").err.endswith("not kept: previews\n")
    with Image.open("out.jpg") as image:
        assert image.info["exif"][6 + 200 :] == b"my notes" + bytes(len(thumbnail))
        assert image.getexif().get_ifd(34665) == {37500: b"my notes", 40962: 28}


def test_exif_passes_through_a_tiff(cli):
    camera = {36867: "2020:01:02 03:04:05", 40962: 24}
    exif = exif_with({271: "maker", 34665: camera, 34853: {1: "N"}})
    Path("in.jpg").write_bytes(jpeg(GAINS, exif=exif))
    for names in "in.jpg a.tif", "a.tif b.tif":
        assert cli.ok("pad", names, "--width 1").err == ""
    with tifffile.TiffFile("b.tif") as file:
        tags = file.pages.first.tags
        assert (tags["Make"].value, tags["GPSTag"].value) == ("maker", {"GPSLatitudeRef": "N"})
        assert tags["ExifTag"].value == {"DateTimeOriginal": camera[36867], "PixelXDimension": 28}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_places_follow_their_pixels(cli, orientation):
    pixels = np.zeros((10, 20), "uint8")
    pixels[1:4, 2:7] = 255
    xmp = (
        '<x crs:HasCrop="True" crs:CropLeft="0.1" crs:CropRight="0.35" crs:CropTop="0.1" '
        'crs:CropBottom="0.4" MPReg:Rectangle="0.1, 0.1, 0.25, 0.3"><mwg-rs:Regions>'
        '<a stDim:w="20" stDim:h="10"/><b stArea:w="0.25" stArea:h="0.3">'
        "<stArea:x>0.225</stArea:x><stArea:y>0.25</stArea:y></b></mwg-rs:Regions></x>"
    )
    exif = exif_with({274: orientation, 34665: {0x9214: (4, 2, 5, 3)}})
    Image.fromarray(pixels).save("in.webp", lossless=True, exif=exif, xmp=xmp.encode())
    assert cli.ok("pad in.webp out.png --width 3:1,7:2").err == ""
    with Image.open("out.png") as image:
        (width, height), (left, top, right, bottom) = image.size, image.getbbox()
        subject = image.getexif().get_ifd(34665)[0x9214]
        found = dict(re.findall(r'(\w+:\w+)(?:="|>)(\d[^"<]*)', image.info["xmp"].decode()))
    assert subject == ((left + right) // 2, (top + bottom) // 2, right - left, bottom - top)
    box = [left / width, top / height, (right - left) / width, (bottom - top) / height]
    assert [*map(float, found.pop("MPReg:Rectangle").split(","))] == pytest.approx(box)
    expected = {"stArea:x": box[0] + box[2] / 2, "stArea:y": box[1] + box[3] / 2}
    expected |= {"stArea:w": box[2], "stArea:h": box[3], "stDim:w": width, "stDim:h": height}
    expected |= {"crs:CropLeft": box[0], "crs:CropRight": right / width}
    expected |= {"crs:CropTop": box[1], "crs:CropBottom": bottom / height}
    assert {name: float(text) for name, text in found.items()} == pytest.approx(expected)


def test_a_panorama_keeps_its_place_on_the_sphere(cli):
    xmp = '<x GPano:CroppedAreaTopPixels="{}" GPano:CroppedAreaImageHeightPixels="{}"/>'
    Path("in.jpg").write_bytes(jpeg(GAINS, xmp=xmp.format(20, 32).encode()))
    assert cli.ok("pad in.jpg out.jpg --width 3:1,0").err == ""
    assert xmp.format(14, 40).encode() in Path("out.jpg").read_bytes()


@pytest.mark.parametrize("order", "<>")
def test_a_tiff_keeps_the_types_and_the_offsets_of_exif(cli, order):
    def directory(*entries):
        packed = b"".join(struct.pack(f"{order}HHII", *entry) for entry in entries)
        return struct.pack(f"{order}H", len(entries)) + packed + bytes(4)

    block = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8)
    block += directory((270, 2, 6, 216), (305, 2, 6, 222), (316, 2, 6, 228), (34665, 4, 1, 62))
    block += directory((37380, 10, 1, 208), (37500, 7, 8, 200))
    block = block.ljust(200, b"\0") + b"my notes" + struct.pack(f"{order}ii", 2, 6)
    block += b"a cat\0v1.23\0phone\0"
    Path("in.jpg").write_bytes(jpeg(GAINS, exif=b"Exif\0\0" + block))
    for source, target in ("in.jpg", "a.tif"), ("a.tif", "b.tif"):
        assert cli.ok("pad", source, target, "--width 1").err == ""
        written = Path(target).read_bytes()
        assert written[200:208] == b"my notes"
        assert struct.pack(f"{order}HHII", 37500, 7, 8, 200) in written
        assert struct.pack(f"{order}HHI", 37380, 10, 1) in written
        with tifffile.TiffFile(target) as file:
            tags = file.pages.first.tags
            assert [tags[code].value for code in (270, 305, 316)] == ["a cat", "v1.23", "phone"]
            assert tags["ExifTag"].value["ExposureBiasValue"] == (2, 6)


@pytest.mark.parametrize("orientation", [1, 6])
def test_photoshops_paths_move_and_its_thumbnail_goes(cli, orientation):
    def resource(number, data):
        return b"8BIM" + struct.pack(">H4sI", number, b"\2my", len(data)) + data

    def path(y, x):
        return resource(2000, bytes(26) + struct.pack(">H6i", 1, *[y << 20, x << 20] * 3))

    iptc = b"\x1c\2\x78\0\3cat"
    data = b"Photoshop 3.0\0" + resource(1036, b"old face") + path(4, 8) + resource(1028, iptc)
    extra = b"\xff\xed" + struct.pack(">H", len(data) + 2) + data
    pixels = np.zeros((16, 16), "uint8")
    Path("in.jpg").write_bytes(jpeg(pixels, extra=extra, exif=exif_with({274: orientation})))
    y, x = (4, 8) if orientation == 1 else (8, 12)  # In sixteenths.
    for name in "out.jpg", "out.tif":
        assert cli.ok("pad in.jpg", name, "--width 16:0,0:16").err.endswith("kept: previews\n")
        written = Path(name).read_bytes()
        assert path(8 + y // 2, x // 2) + resource(1028, iptc) in written
        assert b"old face" not in written
    with Image.open("out.tif") as image:
        assert image.tag_v2[33723] == iptc
    cli.ok("pad out.tif back.jpg --width=-16:0,0:-16")
    assert path(y, x) in Path("back.jpg").read_bytes()


def test_a_resolution_that_no_format_holds_is_ignored(cli):
    Path("in.jpg").write_bytes(jpeg(GAINS, exif=exif_with({282: 2**32 - 1, 296: 2})))
    assert cli.ok("pad in.jpg out.png --width 1").err == ""


def test_a_value_right_after_its_directory_survives_the_removal_of_a_tag(cli):
    block = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 34665, 4, 1, 26, 0)
    block += struct.pack("<HHHIIHHIIII", 2, 33434, 5, 1, 52, 40965, 4, 1, 0, 1, 640)
    Path("in.jpg").write_bytes(jpeg(GAINS, exif=b"Exif\0\0" + block))
    cli.ok("pad in.jpg out.tif --width 1")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.tags["ExifTag"].value == {"ExposureTime": (1, 640)}
