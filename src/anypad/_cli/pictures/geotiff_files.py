"""GeoTIFF maps, through rasterio. The origin moves, so that each cell keeps its place.

rasterio shows only some of a map's metadata. So GDAL describes the input as a virtual copy (a VRT),
that XML is given the new size and origin, and GDAL makes a blank GeoTIFF from it to be filled.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.enums import MaskFlags, Resampling
from rasterio.io import DatasetReader, DatasetWriter, MemoryFile
from rasterio.rpc import RPC
from rasterio.windows import Window

from anypad._backends.packed import AxisPaddings, pad_plain, with_default
from anypad._checks import not_kept
from anypad._cli import limits, readback
from anypad._cli.flags import Flags
from anypad._cli.messages import lost, reading
from anypad._cli.pictures import xmp
from anypad._cli.pictures.picture import BLANKS, PaddedPicture, Picture, pad_picture
from anypad._cli.readback import Sliceable
from anypad._georeferences import Growth, moved
from anypad._packing import Packing, markers_in
from anypad._spec.modes.copying import is_missing
from anypad._spec.named import with_modes

_DRIVERS = ["GTiff", "PNG", "JPEG", "WEBP", "BMP"]  # Others may read files that a header names.
_MODES = {
    ("gray",): "L",
    ("gray", "alpha"): "LA",
    ("palette",): "P",
    ("red", "green", "blue"): "RGB",
    ("red", "green", "blue", "alpha"): "RGBA",
}
_LOSSLESS = None, "deflate", "lzw", "packbits", "zstd", "lzma"
_MADE_BY_GDAL = "", "IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC"
# Parts of a virtual copy: those that give or summarise the old cells, and those that only a file
# beside a GeoTIFF could hold.
_OF_OLD_CELLS = (
    "SimpleSource",
    "ComplexSource",
    "MaskBand",
    "OverviewList",
    "Overview",
    "Histograms",
)
_IN_SIDECAR = {"GDALRasterAttributeTable": "the attribute table", "CategoryNames": "category names"}
_STATISTICS, _DESCRIPTION = "STATISTICS_", "TIFFTAG_IMAGEDESCRIPTION"
_ALONE = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": False}
_RESAMPLINGS = "nearest", "average", "cubic", "bilinear", "lanczos", "cubic_spline", "mode", "rms"
_SAMPLE = 512  # The side of the part of an overview by which its resampling is told.


@contextlib.contextmanager
def opened(path: Path, *, is_alone: bool = False, **options: str) -> Iterator[DatasetReader]:
    """Opens an image with GDAL. If `is_alone`, GDAL sees none of the files beside it."""
    settings = _ALONE if is_alone else {}
    with rasterio.Env(**settings), DatasetReader(path.absolute(), _DRIVERS, **options) as file:
        yield file


def pad_geotiff(source: Path, target: Path, flags: Flags) -> None:
    with reading(source), opened(source) as old:
        # GDAL reads the control points of a PixelIsPoint file half a cell off, and writes them so.
        gdal = rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True, GTIFF_POINT_GEO_IGNORE=bool(_points(old)))
    # GDAL raises no error when a disk is full, and only logs it. So the file is built in memory.
    with gdal, opened(source) as old, MemoryFile() as memory:
        (result, is_unpacked, paddings), mask = _padded(old, source, flags)
        growth = Growth(result.widths("y"), result.widths("x"), old.shape)
        options = _options(old, result)
        with MemoryFile(_blank(old, growth, is_unpacked), ext=".vrt") as blank:
            rasterio.shutil.copy(blank.name, memory.name, "GTiff", sparse_ok=True, **options)
        with rasterio.open(memory.name, "r+") as new:
            _describe(new, old, growth)
            if result.palette is not None:
                new.write_colormap(1, dict(enumerate(map(tuple, (result.palette >> 8).tolist()))))
            new.write(np.moveaxis(np.atleast_3d(result.pixels), -1, 0))
            if mask is not None:
                new.write_mask(_padded_mask(mask, paddings))
            if factors := [factor for factor in old.overviews(1) if factor < 2 * max(new.shape)]:
                new.build_overviews(factors, Resampling[_resampling(source)])
        target.write_bytes(_laid_out(memory, old, options))
        with readback.reading_back(), opened(target) as new:
            _check(old, new, paddings, growth)


def _points(file: DatasetReader) -> list[GroundControlPoint]:
    points, _ = file.gcps
    return [*points]


def _padded(
    old: DatasetReader, source: Path, flags: Flags
) -> tuple[PaddedPicture, np.ndarray | None]:
    """The padded bands, and the input's mask of valid cells if the output needs one."""
    with reading(source):
        picture = _read(old)
        mask = old.read_masks(1) if old.mask_flag_enums[0] == [MaskFlags.per_dataset] else None
    if old.tags(ns="GEOLOCATION"):
        raise ValueError(f"other files hold the place of each cell of {source}. Warp it first")
    inks = old.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE")
    if inks and inks != "YCbCr":
        inks = inks.replace("YCbCrK", "CMYK")
        raise ValueError(f"GDAL would turn the {inks} of {source} into RGB. Convert it first")

    if flags.value is None and "NODATA_VALUES" in old.tags():  # One for each band.
        flags = flags._replace(value=",".join(old.tags()["NODATA_VALUES"].split()))
    dtype, is_blank = picture.pixels.dtype, (flags.value or "").lower() in BLANKS
    markers = markers_in({"nodata": old.nodata}, dtype, ("nodata",))
    if is_blank and not markers and not picture.mode.endswith("A"):  # Only a mask can say so.
        flags, mask = flags._replace(value=None), old.dataset_mask()
    if not markers and dtype.kind == "f":
        markers = (np.nan,)
    packing = Packing(dtype, np.squeeze(old.scales), np.squeeze(old.offsets), markers)
    return pad_picture(picture, flags, source, packing), mask


def _read(old: DatasetReader) -> Picture:
    dtype = np.dtype(old.dtypes[0].replace("complex_int16", "complex64"))
    limits.check_declared(old.shape, old.width * old.height * old.count * dtype.itemsize)
    bands = old.read()
    mode, palette = _MODES.get(tuple(band.name for band in old.colorinterp), ""), None
    if mode == "P":  # A TIFF's palette has full length. Drop the unused entries at its end.
        colours = np.array([*old.colormap(1).values()], np.uint16) * 257
        palette = colours[: max([int(bands.max()), *np.flatnonzero(colours[:, :3].any(1))]) + 1]
    bits = int(old.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    return Picture(bands[0] if old.count == 1 else np.moveaxis(bands, 0, -1), mode, bits, palette)


def _options(old: DatasetReader, result: Picture) -> dict[str, int | str]:
    """GDAL's options to store the result as the input is stored."""
    structure, pixels = old.tags(ns="IMAGE_STRUCTURE"), result.pixels
    keys = ["compress", "interleave", "tiled", "blockysize"]
    if old.profile.get("tiled"):
        keys.append("blockxsize")
    options = {key: old.profile[key] for key in keys if old.profile.get(key)}
    options["bigtiff"] = "if_safer"
    if old.driver != "GTiff" or options.get("compress") not in _LOSSLESS:
        options["compress"] = "deflate"  # A lossy codec would change every cell again.
    if "PREDICTOR" in structure:
        options["predictor"] = int(structure["PREDICTOR"])
    if result.bits < 8 * pixels.itemsize and pixels.dtype == old.dtypes[0]:
        if pixels.dtype.kind == "u" and pixels.max() >= 2**result.bits:
            raise ValueError(f"the border has {pixels.max()}, which {result.bits} bits cannot hold")
        options["nbits"] = result.bits
    return options


def _virtual_copy(file: DatasetReader) -> Element:
    with MemoryFile(ext=".vrt") as copy:
        rasterio.shutil.copy(file, copy.name, driver="VRT", copy_src_mdd=True)
        return ElementTree.fromstring(copy.read().decode(errors="replace"))


def _describes_stack(key: str, text: str | None) -> bool:
    """True for the description by which tifffile, ImageJ or OME give the old shape."""
    return key == _DESCRIPTION and (text or "").startswith(('{"shape"', "ImageJ=", "<?xml"))


def notes_of(file: DatasetReader) -> str:
    """All of a file's metadata that does not follow from its cells, as one text."""
    notes = []
    for item in _virtual_copy(file).iter():
        if item.tag in _OF_OLD_CELLS:
            item.clear()
        elif (item.text or "").strip() and not item.get("key", "").startswith(_STATISTICS):
            notes.append(f"{item.get('key', item.tag)}={item.text}")
    return "\n".join(sorted(notes))


def _blank(old: DatasetReader, growth: Growth, is_unpacked: bool) -> bytes:
    """A virtual copy with all the metadata of the input, the new size and origin, and no cells."""
    root = _virtual_copy(old)
    root.set("rasterYSize", str(old.height + sum(growth.rows)))
    root.set("rasterXSize", str(old.width + sum(growth.columns)))
    if xmp.has_places(str(old.tags(ns="xml:XMP"))):
        lost("the places in its XMP")
        root[:] = [item for item in root if item.get("domain") != "xml:XMP"]
    left_out = {*_OF_OLD_CELLS, "GCPList"}  # `_describe` adds the points.
    if old.transform.is_identity:
        left_out.add("GeoTransform")
    if is_unpacked:
        not_kept("the packing, which cannot hold the border")
        left_out |= {"Scale", "Offset", "NBITS"}
    for parent, item in [(each, child) for each in root.iter() for child in each]:
        name = item.get("key", item.tag)
        if name in _IN_SIDECAR:
            lost(_IN_SIDECAR[name])
            parent.remove(item)
        elif name.startswith(_STATISTICS):
            not_kept("the statistics of the bands")
            parent.remove(item)
        elif _describes_stack(name, item.text):
            if not (item.text or "").startswith("{"):
                lost("the description")
            parent.remove(item)
        elif name in left_out:
            parent.remove(item)
        elif name == "GeoTransform":
            item.text = str(moved(name, {name: item.text}, growth))
        elif is_unpacked and name == "NoDataValue":
            item.text = "nan"
        elif is_unpacked and name == "VRTRasterBand":
            item.set("dataType", "Float64")
    return bytes(ElementTree.tostring(root, "utf-8"))


def _describe(new: DatasetWriter, old: DatasetReader, growth: Growth) -> None:
    """Adds what a copy of the virtual one rounds or leaves out."""
    if old.crs and old.transform.is_identity:
        new.crs = old.crs
    points, crs = old.gcps
    if points:
        points = growth.moved_cells([point.asdict() for point in points])
        new.gcps = [GroundControlPoint(**point) for point in points], crs or rasterio.CRS()
    if old.rpcs:
        new.rpcs = RPC(**growth.moved_cells(old.rpcs.to_dict()))
    sizes = {"EXIF_PixelYDimension": new.height, "EXIF_PixelXDimension": new.width}
    for band, domain in _domains(old):
        tags = old.tags(band, ns=domain)
        if domain and not domain.startswith("xml:"):
            names = tags.keys() - {"bidx", "ns"}  # These would be taken for rasterio's arguments.
            new.update_tags(band, domain, **{name: tags[name] for name in names})
        if changed := {name: size for name, size in sizes.items() if name in tags}:
            new.update_tags(band, domain, **changed)


def _resampling(path: Path) -> str:
    """How the overviews were made. Few files say, so this finds the way that gives the first."""
    with opened(path, OVERVIEW_LEVEL="0") as small, opened(path, OVERVIEW_LEVEL="NONE") as full:
        shape = np.clip(np.subtract(small.shape, 2), 1, _SAMPLE)
        start, ratio = (small.shape - shape) // 2, np.divide(full.shape, small.shape)
        stored = small.read(1, window=Window(*start[::-1], *shape[::-1]))

        def error(method: str) -> float:
            # For "nearest", an overview takes the first cell of each block, and a read its middle.
            shift = (ratio - 1) / 2 if method == "nearest" else 0
            corner = np.maximum(start * ratio - shift, 0)
            box = Window(*corner[::-1], *(shape * ratio)[::-1])
            made = full.read(1, window=box, out_shape=stored.shape, resampling=Resampling[method])
            return float(np.nansum(abs(made.astype(np.result_type(made, 1.0)) - stored)))

        return min(_RESAMPLINGS, key=error)


def _check(old: DatasetReader, new: DatasetReader, paddings: AxisPaddings, growth: Growth) -> None:
    """Compares the values that rasterio's users get, and names any metadata that is gone."""

    def values(file: DatasetReader, at: tuple[slice, ...]) -> np.ndarray:
        bands = file.read(window=Window.from_slices(*at), masked=True).T
        unpacked = bands * np.array(file.scales, float) + file.offsets
        return np.asarray(unpacked.filled(np.nan))

    before, after = (Sliceable(file.shape, functools.partial(values, file)) for file in (old, new))
    readback.check("the map", before, after, paddings, readback.is_close)
    origin = (0, 0) if old.transform.is_identity else growth.origin(old.transform)
    is_in_place = np.allclose(origin, (new.transform.c, new.transform.f), 0, max(old.res) / 1000)
    had, has = ((bool(file.crs), len(_points(file)), bool(file.rpcs)) for file in (old, new))
    if had != has or not is_in_place:
        raise ValueError("a GeoTIFF's own tags did not hold its projection or its origin")
    for band, domain in _domains(old):
        kept = new.tags(band, ns=domain)
        for key, text in old.tags(band, ns=domain).items():
            if not (key in kept or key.startswith(_STATISTICS) or _describes_stack(key, text)):
                lost(f"the metadata of {domain}" if domain else f"the tag {key}")


def _domains(file: DatasetReader) -> list[tuple[int, str | None]]:
    """Each band's domains of metadata, apart from those that GDAL makes. 0 is the file itself."""
    bands = range(file.count + 1)
    return [
        (b, d) for b in bands for d in (None, *file.tag_namespaces(b)) if d not in _MADE_BY_GDAL
    ]


def _padded_mask(mask: np.ndarray, paddings: AxisPaddings) -> np.ndarray:
    """Pads the validity mask.

    A new cell is valid if it is a constant that the user gave, or is made from valid cells alone.
    """
    paddings = with_modes(paddings, lambda mode: mode if is_missing(mode) else mode.without_fills())
    validity = np.where(mask, np.float32(0), np.float32(np.nan))
    padded = pad_plain(validity, with_default(paddings, np.nan))
    return np.asarray(~np.isnan(padded))


def _laid_out(memory: MemoryFile, old: DatasetReader, stored: dict[str, int | str]) -> bytes:
    """The bytes of the new file, as a cloud-optimised GeoTIFF if the input was one."""
    if old.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") != "COG":
        return bytes(memory.getbuffer())
    options = {"compress": stored.get("compress", "none"), "blocksize": old.block_shapes[0][1]}
    options |= {"predictor": "yes" if stored.get("predictor", 1) != 1 else "no"}
    options |= {"overviews": "force_use_existing", "bigtiff": "if_safer"}
    with MemoryFile() as copy:
        rasterio.shutil.copy(memory.name, copy.name, driver="COG", **options)
        return bytes(copy.getbuffer())
