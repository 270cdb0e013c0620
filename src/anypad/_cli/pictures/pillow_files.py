"""PNG, JPEG, WebP and BMP images, through Pillow.

Pillow reduces 16-bit colour to 8 bits and writes no alpha into a BMP, so imagecodecs handles those.
"""

import io
import re
import struct
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.pictures import png_chunks
from anypad._cli.pictures.picture import Picture

Image.MAX_IMAGE_PIXELS = None  # Scans and maps exceed Pillow's limit. Ours is in `limits`.

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
_MODES = {
    "PNG": ("L", "LA", "P", "RGB", "RGBA"),
    "JPEG": ("L", "RGB", "CMYK"),
    "WEBP": ("L", "LA", "P", "RGB", "RGBA"),
    "BMP": ("L", "P", "RGB", "RGBA"),
}
_METADATA = {
    "PNG": ("icc_profile", "dpi", "exif", "xmp"),
    "JPEG": ("icc_profile", "dpi", "exif", "xmp", "comment", "iptc"),
    "WEBP": ("icc_profile", "exif", "xmp"),
    "BMP": ("dpi",),
}
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383}
# A JPEG spends a bit or more on each block of 64 pixels, and a BMP two bytes on a run of 255.
_PIXELS_PER_BYTE = {"JPEG": 1024, "MPO": 1024, "BMP": 1024}
_KNOWN_SEGMENTS = rb"JFIF|Exif|ICC_PROFILE|Adobe|Photoshop|http://ns.adobe.com/xap/"
_INCHES_PER_METRE = 1 / 0.0254
_QUALITY = 95
_PLACES = 0x9214, 0xA214  # EXIF's subject area and subject location, in pixels.


def read(path: Path) -> Picture:
    data = path.read_bytes()
    try:
        plain = png_chunks.without_text(data) if data.startswith(b"\x89PNG") else data
        image: Any = Image.open(io.BytesIO(plain), formats=list(_MODES))
    except UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or BMP image") from None
    # A camera's JPEG may carry previews, which do not count as pages.
    if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
        raise ValueError(f"it has {image.n_frames} pages. Save the one to pad alone")
    bands = len(image.getbands())
    capacity = len(data) * _PIXELS_PER_BYTE.get(image.format, np.inf) * bands
    limits.check_declared(image.size[::-1], image.width * image.height * bands, capacity)
    picture = _read_png(data, image) if image.format == "PNG" else _samples(image, 8)
    if isinstance(xmp := image.info.get("XML:com.adobe.xmp"), str):  # Pillow read it as Latin-1.
        image.info.setdefault("xmp", xmp.encode("latin-1", "ignore"))
    exif = image.getexif()
    orientation = exif.pop(ExifTags.Base.Orientation, 1)
    info = {key: image.info[key] for key in _METADATA["JPEG"] if image.info.get(key)}
    info = picture.info | {k: item for k, item in info.items() if k != "exif"} | {"exif": exif}
    if not exif:
        del info["exif"]
    has_unit = image.info.get("jfif_unit") in (1, 2) or ExifTags.Base.XResolution in exif
    if not all(info.get("dpi", ())) or (image.format in ("JPEG", "MPO") and not has_unit):
        info.pop("dpi", None)  # Pillow makes up 72 for a JPEG.
    if orientation != 1:
        _drop_from_exif(exif, _PLACES, "EXIF's subject area")
    if image.format in ("JPEG", "MPO"):
        info |= _jpeg_info(image)
        has_more = image.format == "JPEG" and not data.rstrip(b"\0").endswith(b"\xff\xd9")
        not_kept(*["what follows the image, such as a motion photo's video"] * has_more)
    elif image.format == "WEBP":
        info["is_lossy"] = _is_lossy_webp(data)
    return picture._replace(info=info).upright(orientation)


def _samples(image: Any, bits: int) -> Picture:
    image.apply_transparency()
    pixels, palette = np.asarray(image), None
    if image.mode == "P":
        palette = np.array(image.getpalette("RGBA"), np.uint16).reshape(-1, 4) * 257
    bits = {"1": 1, "P": bits}.get(image.mode, 8)
    return Picture(pixels, image.mode.replace("1", "L"), bits, palette, {}, {})


def _read_png(data: bytes, image: Any) -> Picture:
    chunks = [*png_chunks.chunks_of(data)]
    png_chunks.check_whole(chunks)
    named, kept = dict(chunks), png_chunks.describing(chunks)
    bits, has_key = named[b"IHDR"][8], b"tRNS" in named and image.mode != "P"
    info: dict[str, Any] = {"chunks": kept, "samples": named[b"IHDR"][8:10]}
    if named.get(b"pHYs", b"")[8:] == b"\0":  # With no unit, it is the pixel aspect ratio.
        info["aspect"] = struct.unpack(">IIx", named[b"pHYs"])
    if bits <= 8 and not has_key:
        return _samples(image, bits)._replace(info=info)
    pixels = imagecodecs.png_decode(data)  # A transparent colour comes as an alpha channel.
    if has_key and bits <= 8:
        levels = np.frombuffer(named[b"tRNS"], ">u2") % 2**bits
        info["key"] = levels * (255 // (2**bits - 1))
    mode = ("L", "LA", "RGB", "RGBA")[np.atleast_3d(pixels).shape[2] - 1]
    return Picture(pixels, mode, max(bits, 8), None, info, {})


def _jpeg_info(image: Any) -> dict[str, Any]:
    segments = [(name, data) for name, data in image.applist if name != "COM"]
    others = [(name, data) for name, data in segments if not re.match(_KNOWN_SEGMENTS, data)]
    not_kept(*["previews" if d.startswith(b"MPF") else f"JPEG's {name}" for name, d in others])
    iptc = [data for name, data in segments if name == "APP13"]
    return ({"iptc": iptc} if iptc else {}) | {
        "is_lossy": True,
        "qtables": image.quantization,
        "subsampling": JpegImagePlugin.get_sampling(image),
        "progressive": "progressive" in image.info,
    }


def _is_lossy_webp(data: bytes) -> bool:
    start = 12  # Pillow does not tell, but the name of the chunk with the pixels does.
    while start < len(data) and not data.startswith(b"VP8L", start):
        start += 8 + (int.from_bytes(data[start + 4 : start + 8], "little") + 1) // 2 * 2
    return start >= len(data)


def write(path: Path, picture: Picture) -> None:
    kind = _FORMATS[path.suffix.lower()]
    picture = _with_key(picture) if kind == "PNG" and "key" in picture.info else picture
    _check_fit(kind, picture)
    pixels, options = (
        ~picture.pixels if picture.is_negative else picture.pixels,
        _options(kind, picture),
    )
    more = []
    if picture.bits > 8:  # imagecodecs writes no metadata, so that comes from a blank image.
        encoded = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
        blank = png_chunks.chunks_of(_encoded(Image.new("L", (1, 1)), kind, options))
        more = [chunk for chunk in blank if chunk[0][:1].islower()]
    elif kind == "BMP" and picture.mode == "RGBA":
        across, down = (round(n * _INCHES_PER_METRE) for n in options["dpi"])
        not_kept(*["the vertical resolution"] * (across != down))
        encoded = bytes(imagecodecs.bmp_encode(np.ascontiguousarray(pixels), ppm=across))
    else:
        mode, raw = ("1", "1;8") if pixels.dtype == bool else (picture.mode, picture.mode)
        image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes(), "raw", raw)
        if picture.palette is not None:
            channels = "RGBA" if (picture.palette[:, 3] < 0xFFFF).any() else "RGB"
            image.putpalette((picture.palette[:, : len(channels)] >> 8).ravel().tolist(), channels)
            options["bits"] = picture.bits if len(picture.palette) <= 2**picture.bits else 8
        encoded = _encoded(image, kind, options)
    path.write_bytes(png_chunks.with_metadata(encoded, picture, more) if kind == "PNG" else encoded)


def _encoded(image: Image.Image, kind: str, options: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _with_key(picture: Picture) -> Picture:
    """Replaces the alpha channel with the PNG's original transparent colour (its colour key).

    The alpha channel stays if the border has partly transparent pixels, or opaque ones of that
    colour.
    """
    key, colours, alpha = picture.info["key"], picture.pixels[..., :-1], picture.pixels[..., -1:]
    is_key = (colours == key).all(-1, keepdims=True)
    if not ((alpha == 0) | ((alpha == 255) & ~is_key)).all():
        return picture
    pixels = np.where(alpha == 0, key.astype(np.uint8), colours)
    info = picture.info | {"transparency": tuple(key.tolist()) if key.size > 1 else key.item()}
    pixels = pixels if key.size > 1 else pixels[..., 0]
    return picture._replace(pixels=pixels, mode=picture.mode[:-1], info=info)


def _options(kind: str, picture: Picture) -> dict[str, Any]:
    info, held = picture.info, _METADATA[kind]
    picture.warn_of_all_but(held)
    options = {key: info[key] for key in (*held, "transparency") if key in info}
    if "exif" in options:
        options["exif"] = _current_exif(picture)
    if "xmp" in options:
        options["xmp"] = picture.current_xmp()
    if kind != "PNG":
        warn_of_chunks(picture)
    if kind == "JPEG":
        tuning: dict[str, Any] = {
            key: info[key] for key in ("qtables", "subsampling", "progressive") if key in info
        }
        segments = [
            b"\xff\xed" + struct.pack(">H", len(s) + 2) + s for s in options.pop("iptc", [])
        ]
        options |= (tuning or {"quality": _QUALITY}) | {"extra": b"".join(segments)}
    elif kind == "WEBP":  # `exact` keeps the colours of transparent pixels.
        options |= (
            {"quality": _QUALITY} if info.get("is_lossy") else {"lossless": True, "exact": True}
        )
    elif kind == "BMP":
        options.setdefault("dpi", (0, 0))  # Pillow would make one up.
    return options


def warn_of_chunks(picture: Picture) -> None:
    """Warns of the PNG metadata that is lost in another format."""
    not_kept(*map(png_chunks.title, picture.info.get("chunks", [])))
    not_kept(*["the shape of a pixel"] * (len({*picture.info.get("aspect", ())}) > 1))


def _current_exif(picture: Picture) -> bytes:
    """The EXIF data, with its sizes and subject area brought up to date."""
    exif, (height, width), tags = picture.info["exif"], picture.pixels.shape[:2], ExifTags.Base
    # Maker notes hold offsets into the file, in proprietary layouts.
    _drop_from_exif(exif, [tags.MakerNote], "the camera's maker notes")
    camera = exif.get_ifd(ExifTags.IFD.Exif) if ExifTags.IFD.Exif in exif else {}
    for directory, tag, length in [
        *[(exif, tags.ImageWidth, width), (exif, tags.ImageLength, height)],
        *[(camera, tags.ExifImageWidth, width), (camera, tags.ExifImageHeight, height)],
    ]:
        if tag in directory:
            directory[tag] = length
    for place in {*_PLACES} & {*camera}:
        x, y, *size = camera[place]
        camera[place] = x + picture.widths("x")[0], y + picture.widths("y")[0], *size
        if not (0 <= camera[place][0] < width and 0 <= camera[place][1] < height):
            _drop_from_exif(exif, [place], "EXIF's subject area")
    return exif.tobytes()  # type: ignore[no-any-return]


def _drop_from_exif(exif: Any, tags: Any, name: str) -> None:
    for tag in tags if ExifTags.IFD.Exif in exif else ():
        if exif.get_ifd(ExifTags.IFD.Exif).pop(tag, None) is not None:
            not_kept(name)


def _check_fit(kind: str, picture: Picture) -> None:
    """Refuses a picture that the format cannot hold, and suggests a format that can."""
    pixels, bits, palette = picture.pixels, picture.bits, picture.palette
    is_whole = pixels.dtype.kind in "bu" and (bits in (1, 8) or picture.mode == "P")
    if picture.stack:
        lost = f"{np.prod(pixels.shape[: len(picture.stack)])} pages"
    elif not (is_whole or (kind == "PNG" and pixels.dtype == np.uint16 and bits == 16)):
        lost = f"{bits}-bit samples of {pixels.dtype}"
    elif picture.mode not in _MODES[kind]:
        lost = {"P": "palette", "": "channels"}.get(picture.mode, f"{picture.mode} channels")
    elif kind == "BMP" and palette is not None and (palette[:, 3] < 0xFFFF).any():
        lost = "transparency"
    elif max(pixels.shape) > _MAX_SIDES.get(kind, np.inf):
        lost = f"size, which is over {_MAX_SIDES[kind]}"
    else:
        return
    other = "PNG" if kind != "PNG" and not picture.tags and picture.mode != "CMYK" else "TIFF"
    raise ValueError(f"a {kind} cannot hold this image's {lost}. Write a {other}")
