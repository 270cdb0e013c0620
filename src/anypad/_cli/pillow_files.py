"""PNG and JPEG images, through Pillow. It cuts 16-bit colour to 8, so imagecodecs codes that."""

import io
import struct
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from anypad._cli.picture import Picture

Image.MAX_IMAGE_PIXELS = None  # Scans and maps are this large, and the file is the user's own.

_PNG_HEADER_BYTES = 33
_PNG_DEPTH_BYTE = 24
_JPEG_MAX_SIDE = 65_500
_MODES = {"PNG": ("L", "LA", "P", "RGB", "RGBA"), "JPEG": ("L", "RGB", "CMYK")}


def read(path: Path) -> Picture:
    data = path.read_bytes()
    try:
        image: Any = Image.open(io.BytesIO(data), formats=list(_MODES))
    except UnidentifiedImageError:
        raise ValueError("it is not a PNG or JPEG image") from None
    # A camera's JPEG may carry previews, which are no pages.
    if image.format == "PNG" and image.n_frames > 1:
        raise ValueError(f"it has {image.n_frames} pages. Save the one to pad alone")
    image.apply_transparency()
    exif = image.getexif()
    orientation = exif.pop(ExifTags.Base.Orientation, 1)
    info = {key: image.info[key] for key in ("icc_profile", "dpi") if key in image.info}
    info |= {"exif": exif} if exif else {}
    if image.format == "PNG":
        bits, info["pnginfo"] = data[_PNG_DEPTH_BYTE], _colour_chunks(image.info)
    else:
        bits = 8
        info |= {"qtables": image.quantization, "subsampling": JpegImagePlugin.get_sampling(image)}

    if bits > 8:  # A transparent colour comes as an alpha channel.
        pixels = imagecodecs.png_decode(data)
        mode = ("L", "LA", "RGB", "RGBA")[np.atleast_3d(pixels).shape[2] - 1]
        return Picture(pixels, mode, bits, None, info, {}).upright(orientation)
    if "transparency" in image.info:
        info["transparency"] = image.info["transparency"]
    palette = None
    if image.mode == "P":
        palette = np.array(image.getpalette("RGBA"), np.uint16).reshape(-1, 4) * 257
    mode, bits = image.mode.replace("1", "L"), bits if image.mode in ("1", "P") else 8
    return Picture(np.asarray(image), mode, bits, palette, info, {}).upright(orientation)


def _colour_chunks(info: dict[str, Any]) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    for name, key in [(b"gAMA", "gamma"), (b"cHRM", "chromaticity")]:
        if key in info:
            numbers = [round(number * 100_000) for number in np.ravel(info[key])]
            chunks.add(name, struct.pack(f">{len(numbers)}I", *numbers))
    if "srgb" in info:
        chunks.add(b"sRGB", bytes([info["srgb"]]))
    return chunks


def write(path: Path, picture: Picture) -> None:
    kind = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    _check_fit(kind, picture)
    pixels, options = ~picture.pixels if picture.is_negative else picture.pixels, dict(picture.info)
    if picture.bits > 8:
        path.write_bytes(_deep_png(np.ascontiguousarray(pixels), options))
        return
    mode, raw = ("1", "1;8") if pixels.dtype == bool else (picture.mode, picture.mode)
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes(), "raw", raw)
    if picture.palette is not None:
        channels = "RGBA" if (picture.palette[:, 3] < 0xFFFF).any() else "RGB"
        image.putpalette((picture.palette[:, : len(channels)] >> 8).ravel().tolist(), channels)
        options["bits"] = picture.bits if len(picture.palette) <= 2**picture.bits else 8
    if kind == "JPEG" and "qtables" not in options:
        options["quality"] = 95
    image.save(path, kind, **options)


def _check_fit(kind: str, picture: Picture) -> None:
    pixels, bits = picture.pixels, picture.bits
    is_whole = pixels.dtype.kind in "bu" and (bits in (1, 8) or picture.mode == "P")
    if not (is_whole or (kind == "PNG" and pixels.dtype == np.uint16 and bits == 16)):
        lost = f"{bits}-bit samples of {pixels.dtype}"
    elif picture.mode not in _MODES[kind]:
        lost = {"P": "palette", "": "channels"}.get(picture.mode, f"{picture.mode} channels")
    elif kind == "JPEG" and "transparency" in picture.info:
        lost = "transparency"
    elif kind == "JPEG" and max(pixels.shape) > _JPEG_MAX_SIDE:
        lost = f"size, which is over {_JPEG_MAX_SIDE}"
    else:
        return
    other = "PNG" if kind == "JPEG" and not picture.tags else "TIFF"
    raise ValueError(f"a {kind} cannot hold this image's {lost}. Write a {other}")


def _deep_png(pixels: np.ndarray, options: dict[str, Any]) -> bytes:
    """imagecodecs writes no metadata, so that is taken from a blank image of Pillow's."""
    encoded, blank = bytes(imagecodecs.png_encode(pixels)), io.BytesIO()
    Image.new("L", (1, 1)).save(blank, "PNG", **options)
    metadata = blank.getvalue()[_PNG_HEADER_BYTES : blank.getvalue().rindex(b"IDAT") - 4]
    return encoded[:_PNG_HEADER_BYTES] + metadata + encoded[_PNG_HEADER_BYTES:]
