"""TIFF images and stacks, through tifffile, which leaves samples of any type as they are."""

import json
import math
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT

from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.pictures import imagej, ome
from anypad._cli.pictures.picture import Picture
from anypad._cli.pictures.pillow_files import warn_of_chunks
from anypad._cli.readback import Cells
from anypad._types import Shape

_ALPHA = (tifffile.EXTRASAMPLE.UNASSALPHA,)
_LARGE_BYTES = 3 << 30  # Past this, a codec that enlarges noise could overflow 32-bit offsets.
_MOST_ADDRESSED_BYTES = 2**32 - 2**28  # What those offsets reach, less room for the directories.
_COREL_ALPHA = (999,)  # libtiff reads it as the usual alpha, and tifffile will not write it.
# For each mode, the photometric interpretation and the extra samples.
_LAYOUTS = {
    "L": (PHOTOMETRIC.MINISBLACK, ()),
    "LA": (PHOTOMETRIC.MINISBLACK, _ALPHA),
    "P": (PHOTOMETRIC.PALETTE, ()),
    "RGB": (PHOTOMETRIC.RGB, ()),
    "RGBA": (PHOTOMETRIC.RGB, _ALPHA),
    "CMYK": (PHOTOMETRIC.SEPARATED, ()),
    "YCbCr": (PHOTOMETRIC.YCBCR, ()),
}
_UNITS_PER_INCH = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}
# The lossless codecs that the output keeps, each with its largest compression ratio.
_RATIOS = {
    COMPRESSION.NONE: 1,
    COMPRESSION.PACKBITS: 64,
    COMPRESSION.LZW: 4096,
    COMPRESSION.DEFLATE: limits.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE: limits.DEFLATE,
    COMPRESSION.LZMA: 1 << 14,
    COMPRESSION.ZSTD: 1 << 16,
}
_JPEG_RATIO = 4096
_OF_MAPS = {"ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "GDAL_NODATA"} | {
    *("GeoKeyDirectoryTag", "GDAL_METADATA", "RPCCoefficientTag")
}
_COPIED = {"Artist", "Copyright", "DateTime", "DocumentName", "HostComputer", "Make", "Model"} | {
    *("PageName", "PrimaryChromaticities", "WhitePoint", "TransferFunction", "IPTCNAA", "InkSet")
}
# Tags that say how the samples are stored, or that have code of their own here.
_HANDLED = {*range(254, 260), 262, 266, 270, 273, 274, 277, 278, 279, 282, 283, 284, 292, 293} | {
    *(296, 297, 305, 317, 320, 322, 323, 324, 325, 330, 338, 339, 347, 529, 530, 531, 532, 700),
    *(34675, 50838, 50839),
}


def is_map(path: Path) -> bool:
    """True if the file has GeoTIFF or GDAL tags."""
    with tifffile.TiffFile(path) as file:
        return any(tag.name in _OF_MAPS for tag in file.pages.first.tags)


def check_one_page(path: Path) -> None:
    """Refuses a file that is incomplete, or has more pages than the one that GDAL would read."""
    with tifffile.TiffFile(path) as file:
        series = _whole_series(file)
        if (count := series.size // series.keyframe.size) > 1:
            raise ValueError(f"it is a map of {count} pages. Save them as bands, or one alone")


def cells_of(path: Path, stack: Shape) -> Cells:
    """The samples of a file that `write` made. Each read decodes one page."""
    with tifffile.TiffFile(path) as file:
        count, page = len(file.pages), file.pages.first
        if file.is_imagej and count == 1 < math.prod(stack):  # Raw planes behind one directory.
            planes = tifffile.memmap(path, mode="r").reshape(*stack, *page.shape)
            return Cells(planes.shape[: len(stack) + 2], planes.__getitem__)

    def read(at: tuple[slice, ...]) -> np.ndarray:
        index = np.arange(count).reshape(stack)[at[:-2]].item()
        with tifffile.TiffFile(path) as file:
            pixels = file.pages[index].asarray(out="memmap" if page.is_memmappable else None)
        pixels = np.moveaxis(pixels, 0, -1) if page.axes[0] == "S" else pixels
        return pixels[(*[None] * len(stack), *at[-2:])]

    pages = stack if count == math.prod(stack) else (count,)
    return Cells((*pages, page.imagelength, page.imagewidth), read)


def _whole_series(file: Any) -> Any:
    """The file's one image or stack. Refuses a file that has several, or is incomplete."""
    series, *others = [each for each in file.series if not _is_extra(each.keyframe)] or [None]
    if series is None or others:
        raise ValueError(f"it has {len(others) + bool(series)} separate images. Save one alone")
    page, size = series.keyframe, file.filehandle.size
    if series.is_multifile or page.imagedepth > 1:
        raise ValueError(
            "its planes lie in several files, or in volumetric pages. Save it as one plain stack"
        )
    ratio = _RATIOS.get(page.compression, _JPEG_RATIO if page.compression == 7 else math.inf)
    is_sparse = 0 in page.databytecounts  # GDAL may leave out blank tiles.
    stored = series.size * np.max(page.bitspersample) // 8
    limits.check_declared(series.shape, series.nbytes)
    limits.check_declared(
        series.shape, stored, math.inf if is_sparse else size * ratio * (1 + page.is_subsampled * 3)
    )
    declared = (file.imagej_metadata or {}).get("images", 0)
    ends = (
        map(sum, zip(p.dataoffsets, p.databytecounts, strict=False)) if p else [math.inf]
        for p in series
    )
    if declared > series.size // page.size or max(map(max, ends)) > size or _lacks_a_page(file):
        raise ValueError("it is cut short")
    return series


def _is_extra(page: Any) -> bool:
    return bool(page.is_reduced or page.is_mask)


def _lacks_a_page(file: Any) -> bool:
    """True if the last page that can be read points to another."""
    file.filehandle.seek(file.pages.next_page_offset)
    return any(file.filehandle.read(file.tiff.offsetsize))


def read(path: Path) -> Picture:
    with tifffile.TiffFile(path) as file:
        series = _whole_series(file)
        page, count = series.keyframe, series.size // series.keyframe.size
        rank = [math.prod(series.shape[:n]) for n in range(series.ndim + 1)].index(count)
        orientation, photometric = page.tags.valueof("Orientation", 1), page.photometric
        if photometric == PHOTOMETRIC.YCBCR and not _is_plain_ycbcr(page):
            photometric = PHOTOMETRIC.RGB
        if photometric != page.photometric and page.compression in _RATIOS:
            pixels = _as_rgb(path, series, orientation).reshape(
                *series.shape[:rank], *page.shaped[2:4], 3
            )
        else:
            pixels = series.asarray().reshape(*series.shape[:rank], *page.shape)
            pixels = np.moveaxis(pixels, rank, -1) if page.axes[0] == "S" else pixels
        info, tags, specific = _metadata(file, page)
        if series.is_pyramidal or any(each.keyframe.is_reduced for each in file.series):
            not_kept("the reduced copies")
        for tag in series[1].aspage().tags if len(series) > 1 else ():
            is_own = tag.name in (*_COPIED, "ImageDescription") and tag.value != page.tags.valueof(
                tag.code
            )
            not_kept(*["the descriptions of the pages after the first"] * is_own)
        info["stored_shape"] = (*series.shape[:rank], *page.shape)
        colours = page.colormap

    extras = _ALPHA if page.extrasamples == _COREL_ALPHA else page.extrasamples
    info["is_corel"] = extras != page.extrasamples
    layout = photometric or PHOTOMETRIC.MINISBLACK, extras
    mode = next((mode for mode in _LAYOUTS if _LAYOUTS[mode] == layout), "")
    tags |= {"photometric": photometric, "extrasamples": extras or None}
    palette = None
    if mode == "P":  # A TIFF's palette has full length. Drop the unused entries at its end.
        used = max([int(pixels.max()), *np.flatnonzero(colours.any(0))]) + 1
        palette = np.insert(colours.T[:used], 3, 0xFFFF, axis=1)
    elif colours is not None:  # ImageJ's lookup table, for samples that are measurements.
        tags["colormap"] = colours
    stack = series.axes[:rank].lower()
    stack = "z" if stack in ("i", "q") else stack
    if file.is_imagej and mode == "P":
        mode, palette, tags["colormap"] = "L", None, colours
        specific.append("the lookup table")
    picture = Picture(pixels, mode, page.bitspersample, palette, info, tags, stack, (*specific,))
    return picture.upright(orientation)


def _is_plain_ycbcr(page: Any) -> bool:
    """True if it is uncompressed, and has the ranges and weights that JPEG has."""
    ranges = page.tags.valueof("ReferenceBlackWhite")
    is_usual = ranges is None or [*np.divide(ranges[::2], ranges[1::2])] == [
        0,
        255,
        128,
        255,
        128,
        255,
    ]
    is_usual = is_usual and "YCbCrCoefficients" not in page.tags
    return is_usual and page.compression == COMPRESSION.NONE and not page.is_subsampled


def _as_rgb(path: Path, series: Any, orientation: int) -> np.ndarray:
    """Decodes YCbCr pages to RGB with libtiff, and undoes the flip that libtiff applies.

    tifffile converts YCbCr only within JPEG.
    """
    data = path.read_bytes()
    planes = np.stack([imagecodecs.tiff_decode(data, page.index, asrgb=True) for page in series])
    flipped = Picture(planes[..., :3], "RGB", 8, None, {}, {}, "z")
    return flipped.upright((orientation - 1) % 4 + 1).pixels


def _metadata(file: Any, page: Any) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Reads a picture's `info`, `tags` and `specific`, and warns of the tags that are lost."""
    copied = [tag for tag in page.tags if tag.name in _COPIED]
    others = [tag for tag in page.tags if tag.name not in _COPIED and tag.code not in _HANDLED]
    is_placed = [tag.name.startswith(("Geo", "Model", "RPC")) for tag in others]
    not_kept(
        *[
            "the georeference" if placed else f"TIFF's {tag.name}"
            for tag, placed in zip(others, is_placed, strict=True)
        ]
    )
    is_kept = page.compression in _RATIOS
    tags = {
        "compression": page.compression if is_kept else "zlib",
        "predictor": page.predictor if is_kept and page.compression != COMPRESSION.NONE else None,
        "planarconfig": "separate" if page.axes[0] == "S" else "contig",
        "tile": page.tile if page.is_tiled and not any(n % 16 for n in page.tile) else None,
        "software": page.software.encode() or False,
        "extratags": [*map(_copy_of, copied)],
        "byteorder": file.byteorder,  # The copied tags are raw bytes in this order.
        "bigtiff": file.is_bigtiff,
    }
    info = {"icc_profile": page.iccprofile, "xmp": page.tags.valueof("XMP")}
    info = {
        key: bytes(item, "utf-8") if isinstance(item, str) else item
        for key, item in info.items()
        if item
    }
    if "XResolution" in page.tags:
        tags |= {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        if page.resolutionunit in _UNITS_PER_INCH:
            info["dpi"] = tuple(n * _UNITS_PER_INCH[page.resolutionunit] for n in page.resolution)
    specific = [f"TIFF's {tag.name}" for tag in copied]
    if file.is_ome:
        info["ome"] = page.description
        specific.append("OME's metadata")
    elif file.is_imagej:
        info["imagej"] = page.description, file.imagej_metadata
        specific.append("ImageJ's metadata")
    elif file.is_shaped:
        info["shaped"] = file.shaped_metadata[0]
        specific += ["the description"] * bool(info["shaped"].keys() - {"axes", "shape"})
    for text in (page.description, page.description1)[file.is_ome or file.is_imagej :]:
        if text and text != page.shaped_description:
            info["text"] = text
            specific.append("the description")
    return info, tags, specific


def _copy_of(tag: Any) -> Any:
    """A tag as an entry of tifffile's `extratags`.

    Rationals are passed as numbers, since tifffile miscounts them when given bytes.
    """
    is_fraction = tag.dtype == tifffile.DATATYPE.RATIONAL
    return (tag.code, tag.dtype, tag.count, tag.value, True) if is_fraction else tag.astuple()


def write(path: Path, picture: Picture) -> None:
    pixels, mode, bits, palette, info, tags, *_ = picture
    if palette is not None and (palette[:, 3] < 0xFFFF).any():
        raise ValueError("a TIFF cannot hold this image's transparency. Write a PNG")
    picture.warn_of_all_but(("icc_profile", "dpi", "xmp"))
    warn_of_chunks(picture)
    if not tags:
        tags = dict(zip(("photometric", "extrasamples"), _LAYOUTS[mode], strict=True))
        tags |= {"compression": "zlib", "resolution": info.get("dpi"), "planarconfig": "contig"}
    tags = {"extratags": [], "byteorder": "<"} | tags
    if palette is not None:
        colours = np.zeros((3, 256**pixels.itemsize), np.uint16)
        colours[:, : len(palette)] = palette[:, :3].T
        tags["colormap"] = colours
    elif 1 < bits < 8 * pixels.itemsize:  # Packed samples, which cannot be compressed too.
        if pixels.max() >= 2**bits:
            raise ValueError(f"the border has {pixels.max()}, which {bits} bits cannot hold")
        tags |= {"bitspersample": bits, "compression": None, "predictor": None}
    if picture.channels == 1:
        tags["planarconfig"] = None
    elif tags["planarconfig"] == "separate":
        pixels = np.moveaxis(pixels, -1, len(picture.stack))
    if mode == "YCbCr":
        tags["subsampling"] = 1, 1
    if pixels.nbytes > _LARGE_BYTES and "imagej" in info and not tags["bigtiff"]:
        # ImageJ reads no BigTIFF. Its own large stacks are raw planes behind one directory.
        tags |= {"compression": None, "predictor": None, "tile": None}
        tags["truncate"] = pixels.nbytes > _MOST_ADDRESSED_BYTES
    elif pixels.nbytes > _LARGE_BYTES:
        tags["bigtiff"] = True
    description, extra = _description(picture, pixels, tags["byteorder"])
    if "xmp" in info:
        extra.append(("XMP", "B", None, picture.current_xmp(), True))
    tags |= {"extratags": tags["extratags"] + extra, "iccprofile": info.get("icc_profile")}
    tifffile.imwrite(path, pixels, description=description.encode(), metadata=None, **tags)
    if info.get("is_corel"):
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages.first.tags["ExtraSamples"].overwrite(_COREL_ALPHA)


def _description(picture: Picture, pixels: np.ndarray, byteorder: Any) -> tuple[str, list[Any]]:
    """The text that says how the pages form a stack, and any more tags."""
    info, text = picture.info, picture.info.get("text", "")
    second = [("ImageDescription", "s", None, text.encode(), True)] * bool(text)
    if "ome" in info:
        return ome.moved(info["ome"], picture), second
    if "imagej" in info:
        text, metadata = imagej.moved(info["imagej"][0], info["imagej"][1], picture)
        return text, [*tifffile.imagej_metadata_tag(metadata, byteorder), *second]
    if "shaped" in info:
        old, new, shape = [*info["stored_shape"]], [*pixels.shape], []
        for size in info["shaped"]["shape"][::-1]:  # It may have more axes, of length 1.
            shape.append((old.pop(), new.pop())[1] if old and size == old[-1] else size)
        notes = info["shaped"] | {"shape": shape[::-1]}
        if old or new:  # It has gained a channel.
            notes = {key: item for key, item in notes.items() if key != "axes"} | {
                "shape": pixels.shape
            }
        return json.dumps(notes), second
    return text, []
