"""Reads and writes images with all that says how to show them.

Pillow cuts samples of more than 8 bits down, so imagecodecs decodes and encodes those.
"""

import io
import struct
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

Image.MAX_IMAGE_PIXELS = None  # Scans and maps are this large, and the file is the user's own.

_TAG = ExifTags.Base
_PNG_HEADER_BYTES = 33
_PNG_DEPTH_BYTE = 24


class Picture(NamedTuple):
    pixels: np.ndarray  # Upright.
    image: Any  # Pillow's, for the mode, the palette and the metadata.
    bits: int


def read_image(path: Path) -> Picture:
    data = path.read_bytes()
    try:
        image: Any = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "TIFF"])
        # A camera's JPEG may carry previews, which are no pages.
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
            raise ValueError(f"it has {image.n_frames} pages. Save the one to pad by itself")
        tags = getattr(image, "tag_v2", {})
        bits = data[_PNG_DEPTH_BYTE] if image.format == "PNG" else tags.get(_TAG.BitsPerSample, 8)
        if np.max(bits) > 8:
            return Picture(_deep_pixels(data, image), image, int(np.max(bits)))
        ImageOps.exif_transpose(image, in_place=True)
        return Picture(np.asarray(image), image, int(np.max(bits)))
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not a PNG, JPEG or TIFF image of a known kind") from None
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _deep_pixels(data: bytes, image: Any) -> np.ndarray:
    pixels = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode)(data)
    exif = image.getexif()
    if exif.get(_TAG.PlanarConfiguration) == 2 and pixels.ndim == 3:
        pixels = np.moveaxis(pixels, 0, -1)
    orientation = exif.pop(_TAG.Orientation, 1)
    pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def write_image(path: Path, picture: Picture) -> None:
    pixels, source, bits = picture
    kind = Image.registered_extensions()[path.suffix.lower()]
    has_alpha = source.has_transparency_data and source.mode not in ("LA", "RGBA", "PA")
    if (has_alpha and kind != "PNG") or (bits > 8 and not _holds_deep(kind, picture)):
        lost = "transparency" if has_alpha else f"{bits}-bit samples"
        raise ValueError(
            f"{path.name} cannot hold the image's {lost}. Write a {source.format} file"
        )
    options = _metadata(source, kind)
    if bits > 8:
        encode = _deep_png if kind == "PNG" else _deep_tiff
        path.write_bytes(encode(np.ascontiguousarray(pixels), source, options))
        return
    raw = "1;8" if source.mode == "1" else source.mode
    image = Image.frombytes(source.mode, pixels.shape[1::-1], pixels.tobytes(), "raw", raw)
    if source.palette is not None:
        image.putpalette(source.getpalette(source.palette.mode), source.palette.mode)
        if kind == "PNG" and len(image.getpalette() or ()) // 3 <= 2**bits:
            options["bits"] = bits
    with path.open("wb") as file:
        image.save(file, kind, **options)


def _holds_deep(kind: str, picture: Picture) -> bool:
    is_png = picture.pixels.dtype == np.uint16 and picture.image.mode != "CMYK"
    return kind == "TIFF" or (kind == "PNG" and is_png)


def _metadata(source: Any, kind: str) -> dict[str, Any]:
    info = source.info
    options = {key: info[key] for key in ("icc_profile", "dpi", "transparency") if key in info}
    if "exif" in info and kind != "TIFF":
        options["exif"] = source.getexif()
    if kind == "PNG":
        options["pnginfo"] = chunks = PngImagePlugin.PngInfo()
        for name, key in [(b"gAMA", "gamma"), (b"cHRM", "chromaticity")]:
            if key in info:
                numbers = [round(number * 100_000) for number in np.ravel(info[key])]
                chunks.add(name, struct.pack(f">{len(numbers)}I", *numbers))
        if "srgb" in info:
            chunks.add(b"sRGB", bytes([info["srgb"]]))
    elif kind == "JPEG" and source.format in ("JPEG", "MPO"):
        options["qtables"] = source.quantization
        options["subsampling"] = JpegImagePlugin.get_sampling(source)
    elif kind == "JPEG":
        options["quality"] = 95
    elif info.get("compression", "raw") != "raw":
        options["compression"] = "tiff_adobe_deflate"
    return options


def _deep_png(pixels: np.ndarray, source: Any, options: dict[str, Any]) -> bytes:
    """imagecodecs writes no metadata, so that is taken from a blank image of Pillow's."""
    options.pop("transparency", None)  # It was decoded as an alpha channel.
    encoded, blank = bytes(imagecodecs.png_encode(pixels)), io.BytesIO()
    Image.new("L", (1, 1)).save(blank, "PNG", **options)
    metadata = blank.getvalue()[_PNG_HEADER_BYTES : blank.getvalue().rindex(b"IDAT") - 4]
    return encoded[:_PNG_HEADER_BYTES] + metadata + encoded[_PNG_HEADER_BYTES:]


def _deep_tiff(pixels: np.ndarray, source: Any, options: dict[str, Any]) -> bytes:
    tags, channels = getattr(source, "tag_v2", {}), pixels.shape[2:] or (1,)
    # TIFF's codes: 1 is grey, 2 is RGB; among extra samples, 2 is alpha.
    photometric = tags.get(_TAG.PhotometricInterpretation, 2 if channels[0] > 2 else 1)
    has_extra = channels[0] in (2, 4) and source.mode != "CMYK"
    dpi = options.get("dpi")
    encoded = imagecodecs.tiff_encode(
        pixels,
        photometric=photometric,
        planarconfig="contig" if pixels.ndim == 3 else None,
        extrasample=tags.get(_TAG.ExtraSamples, (2,))[0] if has_extra else None,
        compression="deflate" if "compression" in options else None,
        iccprofile=options.get("icc_profile"),
        resolution=dpi and (float(dpi[0]), float(dpi[1])),
        resolutionunit=dpi and "inch",
    )
    return bytes(encoded)
