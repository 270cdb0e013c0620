"""TIFF images and stacks, through tifffile, which leaves samples of any type as they are."""

import json
import math
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT, TiffFile, TiffPage, TiffPageSeries

from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.messages import lost
from anypad._cli.pictures import exif, imagej, ome, tiff_tags, xmp
from anypad._cli.pictures.picture import Picture, TiffDetails, TiffTag
from anypad._cli.readback import Sliceable
from anypad._types import Shape

_ALPHA = (tifffile.EXTRASAMPLE.UNASSALPHA,)
_LARGE_BYTES = 3 << 30  # Past this, a codec that enlarges noise could overflow 32-bit offsets.
_MOST_ADDRESSED_BYTES = 2**32 - 2**28  # What those offsets reach, less room for the directories.
_COREL_ALPHA = (999,)  # libtiff reads it as the usual alpha, and tifffile will not write it.
# For each mode, the photometric interpretation and the extra samples.
_CHANNELS = {
    "L": (PHOTOMETRIC.MINISBLACK, ()),
    "LA": (PHOTOMETRIC.MINISBLACK, _ALPHA),
    "P": (PHOTOMETRIC.PALETTE, ()),
    "RGB": (PHOTOMETRIC.RGB, ()),
    "RGBA": (PHOTOMETRIC.RGB, _ALPHA),
    "CMYK": (PHOTOMETRIC.SEPARATED, ()),
    "YCbCr": (PHOTOMETRIC.YCBCR, ()),
}
_PREMULTIPLIED: dict[object, str] = {
    (PHOTOMETRIC.MINISBLACK, (tifffile.EXTRASAMPLE.ASSOCALPHA,)): "LA",
    (PHOTOMETRIC.RGB, (tifffile.EXTRASAMPLE.ASSOCALPHA,)): "RGBA",
}
_UNITS_PER_INCH: dict[int, float] = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}
# The lossless codecs that the output keeps, each with its largest compression ratio.
_RATIOS: dict[int, int] = {
    COMPRESSION.NONE: 1,
    COMPRESSION.PACKBITS: 64,
    COMPRESSION.LZW: 4096,
    COMPRESSION.DEFLATE: limits.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE: limits.DEFLATE,
    COMPRESSION.LZMA: 1 << 14,
    COMPRESSION.ZSTD: 1 << 16,
}
_JPEG_RATIO = 4096
_JPEG_RANGES = [0, 255, 128, 255, 128, 255]  # The black and the white of Y, Cb and Cr.


def is_for_gdal(path: Path) -> bool:
    """True if the file has GeoTIFF's or GDAL's tags, or a mask of its valid cells."""
    with TiffFile(path) as file:
        has_tags = any(tag.name in tiff_tags.OF_MAPS for tag in file.pages.first.tags)
        return has_tags or _has_mask(file)


def _has_mask(file: TiffFile) -> bool:
    return any(series.keyframe.is_mask for series in file.series)


def check_one_page(path: Path) -> None:
    """Refuses a file that is incomplete, or has more pages than the one that GDAL would read."""
    with TiffFile(path) as file:
        series = _whole_series(file)
        if (count := series.size // series.keyframe.size) > 1:
            raise ValueError(f"it is a map of {count} pages. Save them as bands, or one alone")


def cells_of(path: Path, stack: Shape) -> Sliceable:
    """The samples of a file that `write` made. Each read decodes one page."""
    with TiffFile(path) as file:
        count, page = len(file.pages), file.pages.first
        if file.is_imagej and count == 1 < math.prod(stack):  # Raw planes behind one directory.
            planes = tifffile.memmap(path, mode="r").reshape(*stack, *page.shape)
            return Sliceable(planes.shape[: len(stack) + 2], planes.__getitem__)

    def read(at: tuple[slice, ...]) -> np.ndarray:
        index = np.arange(count).reshape(stack)[at[:-2]].item()
        with TiffFile(path) as file:
            pixels = file.pages[index].asarray(out="memmap" if page.is_memmappable else None)
        pixels = np.moveaxis(pixels, 0, -1) if page.axes[0] == "S" else pixels
        return pixels[(*[None] * len(stack), *at[-2:])]

    pages = stack if count == math.prod(stack) else (count,)
    return Sliceable((*pages, page.imagelength, page.imagewidth), read)


def _whole_series(file: TiffFile) -> TiffPageSeries:
    """The file's one image or stack. Refuses a file that has several, or is incomplete."""
    found = [s for s in file.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    if len(found) != 1:
        raise ValueError(f"it has {len(found)} separate images. Save one alone")
    (series,) = found
    page = series.keyframe
    if series.is_multifile or page.imagedepth > 1:
        raise ValueError(
            "its planes lie in several files, or in volumetric pages. Save it as one plain stack"
        )
    limits.check_declared(series.shape, series.nbytes)
    packed_bytes = series.size * np.max(page.bitspersample) // 8
    limits.check_declared(series.shape, packed_bytes, file.filehandle.size * _most_expansion(page))
    if _is_cut_short(file, series):
        raise ValueError("it is cut short")
    return series


def _most_expansion(page: TiffPage) -> float:
    """How many bytes of samples one byte of the file can give."""
    if 0 in page.databytecounts:  # GDAL may leave out blank tiles.
        return math.inf
    is_jpeg = page.compression == COMPRESSION.JPEG
    ratio = _JPEG_RATIO if is_jpeg else _RATIOS.get(page.compression, math.inf)
    return 4 * ratio if page.is_subsampled else ratio


def _is_cut_short(file: TiffFile, series: TiffPageSeries) -> bool:
    if (file.imagej_metadata or {}).get("images", 0) > series.size // series.keyframe.size:
        return True
    for page in series:
        if page is None:
            return True
        strips = zip(page.dataoffsets, page.databytecounts, strict=False)
        if max(start + length for start, length in strips) > file.filehandle.size:
            return True
    file.filehandle.seek(file.pages.next_page_offset or 0)  # The last page must point to no other.
    return any(file.filehandle.read(file.tiff.offsetsize))


def read(path: Path) -> Picture:
    with TiffFile(path) as file:
        series = _whole_series(file)
        if series.is_pyramidal or any(each.keyframe.is_reduced for each in file.series):
            not_kept("the reduced copies")
        orientation = series.keyframe.tags.valueof("Orientation", 1)
        picture = _with_metadata(_samples(path, file, series, orientation), file, series)
    return picture.upright(orientation)


def _samples(path: Path, file: TiffFile, series: TiffPageSeries, orientation: int) -> Picture:
    """The samples, and the options with which tifffile stores them as they were."""
    page = series.keyframe
    count = series.size // page.size
    rank = [math.prod(series.shape[:n]) for n in range(series.ndim + 1)].index(count)
    stack, stack_shape = series.axes[:rank].lower(), series.shape[:rank]
    stack = "z" if stack in ("i", "q") else stack  # tifffile's letters for an unknown axis.

    becomes_rgb = page.photometric == PHOTOMETRIC.YCBCR and not _is_plain_ycbcr(page)
    is_lossless, is_planar = page.compression in _RATIOS, page.axes[0] == "S"
    if becomes_rgb and is_lossless:
        shape = *stack_shape, page.imagelength, page.imagewidth, 3
        pixels = _as_rgb(path, series, orientation).reshape(shape)
    else:
        pixels = series.asarray().reshape(*stack_shape, *page.shape)
        pixels = np.moveaxis(pixels, rank, -1) if is_planar else pixels

    photometric = PHOTOMETRIC.RGB if becomes_rgb else page.photometric
    is_negative = photometric == PHOTOMETRIC.MINISWHITE
    has_corel_alpha = page.extrasamples == _COREL_ALPHA
    has_unnamed_alpha = photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4
    extras = page.extrasamples or (_ALPHA if has_unnamed_alpha else ())
    extras = _ALPHA if has_corel_alpha else extras
    if photometric == PHOTOMETRIC.PALETTE and extras:
        raise ValueError("it has both a palette and an alpha channel. Convert it to RGBA first")
    channels = PHOTOMETRIC.MINISBLACK if is_negative else photometric, extras
    mode = next((mode for mode in _CHANNELS if _CHANNELS[mode] == channels), "")
    keeps_predictor = is_lossless and page.compression != COMPRESSION.NONE
    options: dict[str, object] = {
        "photometric": photometric,
        "extrasamples": extras or None,
        "compression": page.compression if is_lossless else "zlib",
        "predictor": page.predictor if keeps_predictor else None,
        "planarconfig": "separate" if is_planar else "contig",
        "tile": page.tile if page.tile and not any(n % 16 for n in page.tile) else None,
        "software": page.software.encode() or False,
        "byteorder": file.byteorder,  # The copied tags are raw bytes in this order.
        "bigtiff": file.is_bigtiff,
    }

    palette, colours, names = None, page.colormap, []
    if mode == "P" and file.is_imagej:  # A lookup table, for samples that are measurements.
        mode, names = "L", ["the lookup table"]
    if mode == "P" and colours is not None:  # It has full length. Drop the unused end.
        pixels = pixels.view(np.uint8) if pixels.dtype == bool else pixels
        used = max([int(pixels.max()), *np.flatnonzero(colours.any(0))]) + 1
        palette = np.insert(colours.T[:used], 3, 0xFFFF, axis=1)
    elif colours is not None:
        options["colormap"] = colours
    stored_shape = *stack_shape, *page.shape
    return Picture(
        pixels,
        mode,
        page.bitspersample,
        palette,
        stack,
        is_negative,
        premultiplied_mode=_PREMULTIPLIED.get((photometric, extras), ""),
        tiff=TiffDetails(options, stored_shape=stored_shape, has_corel_alpha=has_corel_alpha),
        format="TIFF",
        only_in_format=(*names,),
    )


def _is_plain_ycbcr(page: TiffPage) -> bool:
    """True if it is uncompressed, and has the ranges and weights that JPEG has."""
    fractions = page.tags.valueof("ReferenceBlackWhite")
    if fractions is not None and [*np.divide(fractions[::2], fractions[1::2])] != _JPEG_RANGES:
        return False
    is_raw = page.compression == COMPRESSION.NONE and not page.is_subsampled
    return is_raw and "YCbCrCoefficients" not in page.tags


def _as_rgb(path: Path, series: TiffPageSeries, orientation: int) -> np.ndarray:
    """Decodes YCbCr pages to RGB with libtiff, and undoes the flip that libtiff applies.

    tifffile converts YCbCr only within JPEG.
    """
    data, indices = path.read_bytes(), [page.index for page in series if page is not None]
    planes = np.stack([imagecodecs.tiff_decode(data, index, asrgb=True) for index in indices])
    without_turn = (orientation - 1) % 4 + 1
    return Picture(planes[..., :3], "RGB", 8, stack="z").upright(without_turn).pixels


def _with_metadata(picture: Picture, file: TiffFile, series: TiffPageSeries) -> Picture:
    assert picture.tiff is not None
    page = series.keyframe
    tags, names = tiff_tags.copied(page)
    details = picture.tiff._replace(tags=tags, position=tiff_tags.position_of(page))
    descriptions = [page.description, page.description1]
    if file.is_ome:
        details = details._replace(ome=descriptions.pop(0))
        names.append("OME's metadata")
    elif file.is_imagej:
        metadata = file.imagej_metadata or {}
        details = details._replace(imagej=descriptions.pop(0), imagej_metadata=metadata)
        names.append("ImageJ's metadata")
    elif file.shaped_metadata:
        details = details._replace(shaped=file.shaped_metadata[0])
        if file.shaped_metadata[0].keys() - {"axes", "shape"}:
            names.append("the description")
    for text in descriptions:
        if text and text != page.shaped_description:
            details = details._replace(text=text)
            names.append("the description")
    details = details._replace(page_tags=tiff_tags.of_each_page(series))
    if _has_mask(file):
        names.append("the mask")

    dpi = aspect = None
    if "XResolution" in page.tags:
        details.options.update(resolution=page.resolution, resolutionunit=page.resolutionunit)
        across, down = page.resolution
        if (units := _UNITS_PER_INCH.get(page.resolutionunit)) is not None:
            dpi = across * units, down * units
        elif across != down and across and down:
            aspect = 10_000 * across / max(across, down), 10_000 * down / max(across, down)
    packet = page.tags.valueof("XMP")
    return picture._replace(
        icc_profile=page.iccprofile or None,
        dpi=dpi,
        aspect=aspect,
        exif=tiff_tags.exif_of(file),
        xmp=(packet.encode() if isinstance(packet, str) else packet) or None,
        photoshop=tiff_tags.bytes_of(page, tiff_tags.PHOTOSHOP),
        tiff=details,
        only_in_format=(*picture.only_in_format, *names),
    )


def write(path: Path, picture: Picture) -> None:
    if picture.has_clear_colours:
        raise ValueError("a TIFF cannot hold this image's transparency. Write a PNG")
    details = picture.tiff or _details_of_new_file(picture)
    options, pixels = _options(picture, details), picture.pixels
    if options["planarconfig"] == "separate":
        pixels = np.moveaxis(pixels, -1, len(picture.stack))
    description, tags = _description(picture, details, pixels.shape)
    tags += tiff_tags.moved_position(picture, details)
    if packet := xmp.moved(picture):
        tags.append(TiffTag(tiff_tags.XMP, "B", None, packet))
    byteorder, bigtiff = options.pop("byteorder"), options.pop("bigtiff")
    camera = tiff_tags.ExifInTiff(picture, is_bigtiff=bigtiff)
    tags += camera.tags + tiff_tags.of_photoshop(picture)
    options |= {"metadata": None, "iccprofile": picture.icc_profile}
    options.setdefault("software", camera.software or False)

    if details.page_tags and details.imagej is None:
        # A plain text belongs to one page, and is among that page's tags.
        of_file = [tag for tag in tags if tag.code != tiff_tags.DESCRIPTION]
        if description != details.text:
            of_file.insert(0, tiff_tags.description(description))
        page_tags = [[*details.page_tags[old]] if old >= 0 else [] for old in picture.old_pages()]
        page_tags[0] = of_file + page_tags[0]
        planes = pixels.reshape(-1, *pixels.shape[len(picture.stack) :])
        parts = [*zip(planes, page_tags, strict=True)]
    else:
        if details.page_tags:  # ImageJ reads its planes in a row, with no directories between.
            lost("the descriptions of the pages after the first")
        options["description"] = description.encode() or None
        parts = [(pixels, [*details.tags, *tags])]
    with tifffile.TiffWriter(path, byteorder=byteorder, bigtiff=bigtiff, ome=False) as writer:
        writer.filehandle.write(camera.after_header)
        for part, part_tags in parts:
            writer.write(part, extratags=part_tags, **options)
    camera.link(path)
    if details.has_corel_alpha:
        with TiffFile(path, mode="r+") as file:
            file.pages.first.tags["ExtraSamples"].overwrite(_COREL_ALPHA)


def _details_of_new_file(picture: Picture) -> TiffDetails:
    photometric, extras = _CHANNELS[picture.mode]
    options = {"photometric": photometric, "extrasamples": extras, "planarconfig": "contig"}
    byteorder = exif.byte_order(picture.exif or b"II")
    options |= {"compression": "zlib", "byteorder": byteorder, "bigtiff": False}
    if picture.aspect:
        options |= {"resolution": picture.aspect, "resolutionunit": RESUNIT.NONE}
    elif picture.dpi:
        options["resolution"] = picture.dpi
    comment = (picture.comment or b"").rstrip(b"\0").decode(errors="replace")
    return TiffDetails(options, text=comment)


def _options(picture: Picture, details: TiffDetails) -> dict[str, Any]:
    """The input's options, changed where the padded picture needs it."""
    pixels, bits, options = picture.pixels, picture.bits, dict(details.options)
    if picture.tiff and picture.is_turned and "resolution" in options:
        options["resolution"] = options["resolution"][::-1]
    if picture.palette is not None:
        options["colormap"] = np.zeros((3, 256**pixels.itemsize), np.uint16)
        options["colormap"][:, : len(picture.palette)] = picture.palette[:, :3].T
    elif 1 < bits < 8 * pixels.itemsize:  # Packed samples, which cannot be compressed too.
        if pixels.max() >= 2**bits:
            raise ValueError(f"the border has {pixels.max()}, which {bits} bits cannot hold")
        options |= {"bitspersample": bits, "compression": None, "predictor": None}
    if picture.channels == 1:
        options["planarconfig"] = None
    if picture.mode == "YCbCr":
        options["subsampling"] = 1, 1
    if pixels.nbytes > _LARGE_BYTES and details.imagej is not None and not options["bigtiff"]:
        # ImageJ reads no BigTIFF. Its own large stacks are raw planes behind one directory.
        options |= {"compression": None, "predictor": None, "tile": None}
        options["truncate"] = pixels.nbytes > _MOST_ADDRESSED_BYTES
    elif pixels.nbytes > _LARGE_BYTES:
        options["bigtiff"] = True
    return options


def _description(picture: Picture, details: TiffDetails, shape: Shape) -> tuple[str, list[TiffTag]]:
    """The text that says how the pages form a stack, and any tags that go with it."""
    tags = [tiff_tags.description(details.text)] if details.text else []
    if details.ome is not None:
        return ome.moved(details.ome, picture), tags
    if details.imagej is not None:
        text, metadata = imagej.moved(details.imagej, details.imagej_metadata, picture)
        binary = tifffile.imagej_metadata_tag(metadata, details.options["byteorder"])
        return text, [*[TiffTag(*tag) for tag in binary], *tags]
    if details.shaped is not None:
        return json.dumps(_reshaped(details.shaped, details.stored_shape, shape)), tags
    return details.text, []


def _reshaped(notes: dict[str, Any], old_shape: Shape, new_shape: Shape) -> dict[str, object]:
    """tifffile's description, whose shape may have more axes of length 1 than the pages have."""
    old, new, reversed_shape = [*old_shape], [*new_shape], []
    for size in reversed(notes["shape"]):
        if old and size == old[-1]:
            old.pop()
            size = new.pop()
        reversed_shape.append(size)
    if old or new:  # It has gained a channel.
        return {key: item for key, item in notes.items() if key != "axes"} | {"shape": new_shape}
    return notes | {"shape": reversed_shape[::-1]}
