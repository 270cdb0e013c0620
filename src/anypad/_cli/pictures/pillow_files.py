"""PNG, JPEG, WebP and BMP images, through Pillow.

Pillow reduces 16-bit colour to 8 bits and writes no alpha into a BMP, so imagecodecs handles those.
"""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.pictures import exif, jpeg_parts, png_chunks, xmp
from anypad._cli.pictures.picture import Chunk, Picture

Image.MAX_IMAGE_PIXELS = None  # Scans and maps exceed Pillow's limit. Ours is in `limits`.

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
_MODES = {
    "PNG": ("L", "LA", "P", "RGB", "RGBA"),
    "JPEG": ("L", "RGB", "CMYK"),
    "WEBP": ("L", "LA", "P", "RGB", "RGBA"),
    "BMP": ("L", "P", "RGB", "RGBA"),
}
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383}
# A JPEG spends a bit or more on each block of 64 pixels, and a BMP two bytes on a run of 255.
_PIXELS_PER_BYTE = {"JPEG": 1024, "BMP": 1024}
_INCHES_PER_METRE = 1 / 0.0254
_QUALITY = 95
_BMP_RESOLUTION = 38  # Where its header has the pixels per metre, across and down.


def read(path: Path) -> Picture:
    data = path.read_bytes()
    try:
        plain = png_chunks.without_text(data) if data.startswith(b"\x89PNG") else data
        image = Image.open(io.BytesIO(plain), formats=list(_MODES))
    except UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or BMP image") from None
    # The images that a camera attaches to a JPEG do not count as pages.
    kind = "JPEG" if image.format == "MPO" else str(image.format)
    if kind != "JPEG" and (pages := getattr(image, "n_frames", 1)) > 1:
        raise ValueError(f"it has {pages} pages. Save the one to pad alone")
    bands = len(image.getbands())
    capacity = len(data) * _PIXELS_PER_BYTE.get(kind, np.inf) * bands
    limits.check_declared(image.size[::-1], image.width * image.height * bands, capacity)
    picture = _read_png(data, image) if kind == "PNG" else _samples(image, 8)
    if isinstance(image, JpegImageFile):
        picture = jpeg_parts.with_details(picture, data, image)
    elif kind == "WEBP":
        picture = picture._replace(is_lossy=_is_lossy_webp(data))
    if isinstance(text := image.info.get("XML:com.adobe.xmp"), str):  # Pillow read it as Latin-1.
        image.info.setdefault("xmp", text.encode("latin-1", "ignore"))
    tags = image.getexif()
    orientation = tags.pop(ExifTags.Base.Orientation, 1)
    picture = picture._replace(
        format=kind,
        icc_profile=image.info.get("icc_profile") or None,
        exif=_stored_exif(image) if tags else None,
        xmp=image.info.get("xmp") or None,
    )
    return _with_resolution(picture, image, tags).upright(orientation)


def _stored_exif(image: Image.Image) -> bytes:
    data: bytes | None = image.info.get("exif")
    if data is None:  # ImageMagick puts it in a PNG's text, as hexadecimal after three lines.
        data = bytes.fromhex("".join(image.info["Raw profile type exif"].split("\n")[3:]))
    while data.startswith(exif.PREFIX):
        data = data.removeprefix(exif.PREFIX)
    return data


def _with_resolution(picture: Picture, image: Image.Image, tags: Image.Exif) -> Picture:
    dpi, aspect = image.info.get("dpi"), image.info.get("aspect")
    has_unit = image.info.get("jfif_unit") in (1, 2) or ExifTags.Base.XResolution in tags
    if picture.jpeg and not has_unit:  # Pillow makes up 72.
        dpi, aspect = None, image.info.get("jfif_density")
        aspect = aspect if aspect and len({*aspect}) > 1 else None
    return picture._replace(
        dpi=dpi if dpi and all(0 < n * _INCHES_PER_METRE < 2**31 for n in dpi) else None,
        aspect=aspect if aspect and all(aspect) else None,
    )


def _samples(image: Image.Image, bits: int) -> Picture:
    image.apply_transparency()
    pixels, palette = np.asarray(image), None
    if image.mode == "P":
        palette = np.array(image.getpalette("RGBA"), np.uint16).reshape(-1, 4) * 257
    bits = {"1": 1, "P": bits}.get(image.mode, 8)
    return Picture(pixels, "L" if image.mode == "1" else image.mode, bits, palette)


def _read_png(data: bytes, image: Image.Image) -> Picture:
    chunks = [*png_chunks.chunks_of(data)]
    png_chunks.check_whole(chunks)
    details, named = png_chunks.details_of(data, chunks), dict(chunks)
    bits, has_key = details.sample_type[0], b"tRNS" in named and image.mode != "P"
    if bits <= 8 and not has_key:
        picture = _samples(image, bits)
    else:
        pixels = imagecodecs.png_decode(data)  # A transparent colour comes as an alpha channel.
        mode = ("L", "LA", "RGB", "RGBA")[np.atleast_3d(pixels).shape[2] - 1]
        picture = Picture(pixels, mode, max(bits, 8))
    if has_key and bits <= 8:
        levels = np.frombuffer(named[b"tRNS"], ">u2") % 2**bits
        details = details._replace(key=levels * (255 // (2**bits - 1)))
    names = [*map(png_chunks.title, details.chunks)]
    if details.trailer:
        names.append("what follows the image")
    return picture._replace(png=details, only_in_format=(*names,))


def _is_lossy_webp(data: bytes) -> bool:
    start = 12  # Pillow does not tell, but the name of the chunk with the pixels does.
    while start < len(data) and not data.startswith(b"VP8L", start):
        start += 8 + (int.from_bytes(data[start + 4 : start + 8], "little") + 1) // 2 * 2
    return start >= len(data)


def format_of(path: Path) -> str:
    return _FORMATS[path.suffix.lower()]


def write(path: Path, picture: Picture) -> None:
    kind = format_of(path)
    _check_fit(kind, picture)
    if picture.is_negative:
        picture = picture._replace(pixels=~picture.pixels)
    encode = {"PNG": _as_png, "JPEG": _as_jpeg, "WEBP": _as_webp, "BMP": _as_bmp}[kind]
    path.write_bytes(encode(picture))


def _as_png(picture: Picture) -> bytes:
    picture.warn_of("photoshop")
    options: dict[str, object] = {"dpi": picture.dpi, **_profile_and_exif(picture)}
    if picture.png and (key := picture.png.key) is not None and _fits_key(picture, key):
        picture = _with_key(picture, key)
        options["transparency"] = tuple(key.tolist()) if key.size > 1 else key.item()
    more: list[Chunk] = []
    if picture.bits > 8:  # imagecodecs writes no metadata, so that comes from a blank image.
        encoded = bytes(imagecodecs.png_encode(np.ascontiguousarray(picture.pixels)))
        blank = _encoded(Picture(np.zeros((1, 1), np.uint8), "L", 8), "PNG", options)
        more = [chunk for chunk in png_chunks.chunks_of(blank) if chunk.name[:1].islower()]
    else:
        encoded = _encoded(picture, "PNG", options)
    return png_chunks.with_metadata(encoded, picture, xmp.moved(picture), more)


def _fits_key(picture: Picture, key: np.ndarray) -> bool:
    """False if the border has partly transparent pixels, or opaque ones of the key's colour."""
    colours, alpha = picture.pixels[..., :-1], picture.pixels[..., -1]
    return bool(((alpha == 0) | ((alpha == 255) & (colours != key).any(-1))).all())


def _with_key(picture: Picture, key: np.ndarray) -> Picture:
    """Replaces the alpha channel with the transparent colour that the PNG had."""
    colours, alpha = picture.pixels[..., :-1], picture.pixels[..., -1:]
    pixels = np.where(alpha == 0, key.astype(np.uint8), colours)
    return picture._replace(
        pixels=pixels if key.size > 1 else pixels[..., 0], mode=picture.mode[:-1]
    )


def _as_jpeg(picture: Picture) -> bytes:
    options: dict[str, object] = {"dpi": picture.dpi, **_profile_and_exif(picture)}
    options["extra"] = jpeg_parts.other_segments(picture)
    attachments = jpeg_parts.padded_attachments(picture)
    if picture.jpeg:
        pairs = zip(picture.jpeg.attachments, attachments, strict=True)
        options["xmp"] = xmp.moved(picture, {len(old.data): len(new.data) for old, new in pairs})
        options |= picture.jpeg.options | {"comment": picture.comment}
    else:
        options |= {"xmp": xmp.moved(picture), "quality": _QUALITY}
    return jpeg_parts.assembled(_encoded(picture, "JPEG", options), attachments, picture)


def _as_webp(picture: Picture) -> bytes:
    picture.warn_of("dpi", "comment", "photoshop")
    _warn_of_aspect(picture)
    options: dict[str, object] = {"xmp": xmp.moved(picture), **_profile_and_exif(picture)}
    if picture.is_lossy:
        options["quality"] = _QUALITY
    else:
        options |= {"lossless": True, "exact": True}  # Transparent pixels keep their colours.
    return _encoded(picture, "WEBP", options)


def _as_bmp(picture: Picture) -> bytes:
    picture.warn_of("icc_profile", "exif", "xmp", "comment", "photoshop")
    _warn_of_aspect(picture)
    if picture.mode == "RGBA":
        encoded = bytearray(imagecodecs.bmp_encode(np.ascontiguousarray(picture.pixels)))
    else:
        encoded = bytearray(_encoded(picture, "BMP", {}))
    # Both encoders would make up a resolution, and one cannot write two that differ.
    per_metre = [round(n * _INCHES_PER_METRE) for n in picture.dpi or (0, 0)]
    struct.pack_into("<ii", encoded, _BMP_RESOLUTION, *per_metre)
    return bytes(encoded)


def _warn_of_aspect(picture: Picture) -> None:
    if picture.aspect and len({*picture.aspect}) > 1:
        not_kept("the shape of a pixel")


def _profile_and_exif(picture: Picture) -> dict[str, bytes | None]:
    block = exif.moved(picture)
    return {"icc_profile": picture.icc_profile, "exif": block and exif.PREFIX + block}


def _encoded(picture: Picture, kind: str, options: dict[str, object]) -> bytes:
    """The picture, as Pillow saves it with those of the options that are not None."""
    pixels, palette = picture.pixels, picture.palette
    given = {key: option for key, option in options.items() if option is not None}
    mode, raw_mode = ("1", "1;8") if pixels.dtype == bool else (picture.mode, picture.mode)
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes(), "raw", raw_mode)
    if palette is not None:
        channels = "RGBA" if picture.has_clear_colours else "RGB"
        image.putpalette((palette[:, : len(channels)] >> 8).ravel().tolist(), channels)
        given["bits"] = picture.bits if len(palette) <= 2**picture.bits else 8
    file = io.BytesIO()
    image.save(file, kind, **given)
    return file.getvalue()


def _check_fit(kind: str, picture: Picture) -> None:
    """Refuses a picture that the format cannot hold, and suggests a format that can."""
    pixels, bits = picture.pixels, picture.bits
    is_whole = pixels.dtype.kind in "bu" and (bits in (1, 8) or picture.mode == "P")
    if picture.stack:
        unheld = f"{np.prod(picture.stack_shape)} pages"
    elif not (is_whole or (kind == "PNG" and pixels.dtype == np.uint16 and bits == 16)):
        unheld = f"{bits}-bit samples of {pixels.dtype}"
    elif picture.mode not in _MODES[kind]:
        unheld = {"P": "palette", "": "channels"}.get(picture.mode, f"{picture.mode} channels")
    elif kind == "BMP" and picture.has_clear_colours:
        unheld = "transparency"
    elif max(pixels.shape) > _MAX_SIDES.get(kind, np.inf):
        unheld = f"size, which is over {_MAX_SIDES[kind]}"
    else:
        return
    other = "PNG" if kind != "PNG" and not picture.tiff and picture.mode != "CMYK" else "TIFF"
    raise ValueError(f"a {kind} cannot hold this image's {unheld}. Write a {other}")
