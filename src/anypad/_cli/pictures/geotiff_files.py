"""GeoTIFF maps, through rasterio. The origin moves, so that each cell keeps its place."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.enums import MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.windows import Window

from anypad._backends.packed import Paddings, pad_plain, with_default
from anypad._checks import not_kept
from anypad._cli import limits, readback
from anypad._cli.messages import reading
from anypad._cli.pictures.colours import BLANKS, padded
from anypad._cli.pictures.picture import Picture
from anypad._cli.readback import Cells
from anypad._cli.request import Request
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
# What describes the old cells, by its element or key in a virtual copy, and its name in a warning.
_LOST = {
    "GDALRasterAttributeTable=": "the attribute table",
    "CategoryNames=": "category names",
    "STATISTICS_": "the statistics of the bands",
    r"TIFFTAG_IMAGEDESCRIPTION=(ImageJ=|<\?xml)": "the description",
    r'TIFFTAG_IMAGEDESCRIPTION=\{"shape"|(\w+Source|MaskBand|OverviewList|Histograms|GCPList)=': "",
}
_ALONE = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": False}
_KERNELS = "nearest", "average", "cubic", "bilinear", "lanczos", "cubic_spline", "mode", "rms"
_SAMPLE = 512  # The side of the part of an overview by which its resampling is told.


@contextlib.contextmanager
def opened(path: Path, *, is_alone: bool = False, **options: Any) -> Iterator[Any]:
    """Opens an image with GDAL. If `is_alone`, GDAL sees none of the files beside it."""
    settings = _ALONE if is_alone else {}
    with rasterio.Env(**settings), DatasetReader(path.absolute(), _DRIVERS, **options) as file:
        yield file


def pad_geotiff(source: Path, target: Path, request: Request) -> None:
    with reading(source), opened(source) as old:
        # GDAL reads the control points of a PixelIsPoint file half a cell off, and writes them so.
        gdal = rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True, GTIFF_POINT_GEO_IGNORE=bool(old.gcps[0]))
    # GDAL raises no error when a disk is full, and only logs it. So the file is built in memory.
    with gdal, opened(source) as old, rasterio.MemoryFile() as memory:
        with reading(source):
            picture = _read(old)
            mask = old.read_masks(1) if old.mask_flag_enums[0] == [MaskFlags.per_dataset] else None
        if old.tags(ns="GEOLOCATION"):
            raise ValueError(f"other files hold the place of each cell of {source}. Warp it first")
        if (
            inks := old.tags(ns="IMAGE_STRUCTURE")
            .get("SOURCE_COLOR_SPACE", "")
            .replace("YCbCr", "")
        ):
            raise ValueError(f"GDAL would turn the {inks} of {source} into RGB. Convert it first")
        if request.value is None and "NODATA_VALUES" in old.tags():  # One for each band.
            request = request._replace(value=",".join(old.tags()["NODATA_VALUES"].split()))
        dtype, is_blank = picture.pixels.dtype, (request.value or "").lower() in BLANKS
        markers = markers_in({"nodata": old.nodata}, dtype, ("nodata",))
        if is_blank and not markers and not picture.mode.endswith("A"):  # Only a mask can say so.
            request, mask = request._replace(value=None), old.dataset_mask()
        markers = markers or (np.nan,) * (dtype.kind == "f")
        packing = Packing(dtype, np.squeeze(old.scales), np.squeeze(old.offsets), markers)
        result, kept, job = padded(picture, request, source, packing)
        growth = Growth(result.widths("y"), result.widths("x"), old.shape)
        options = _options(old, result)
        with rasterio.MemoryFile(_blank(old, growth, kept is not packing), ext=".vrt") as blank:
            rasterio.shutil.copy(blank.name, memory.name, "GTiff", sparse_ok=True, **options)
        with rasterio.open(memory.name, "r+") as new:
            _describe(new, old, growth)
            if result.palette is not None:
                new.write_colormap(1, dict(enumerate(map(tuple, (result.palette >> 8).tolist()))))
            new.write(np.moveaxis(np.atleast_3d(result.pixels), -1, 0))
            if mask is not None:
                new.write_mask(_padded_mask(mask, job))
            if factors := [factor for factor in old.overviews(1) if factor < 2 * max(new.shape)]:
                new.build_overviews(factors, Resampling[_resampling(source)])
        target.write_bytes(_laid_out(memory, old, options))
        with readback.reading_back(), opened(target) as new:
            _check(old, new, job, growth)


def _read(old: Any) -> Picture:
    dtype = np.dtype(old.dtypes[0].replace("complex_int16", "complex64"))
    limits.check_declared(old.shape, old.width * old.height * old.count * dtype.itemsize)
    bands = old.read()
    mode, palette = _MODES.get(tuple(band.name for band in old.colorinterp), ""), None
    if mode == "P":  # A TIFF's palette has full length. Drop the unused entries at its end.
        colours = np.array([*old.colormap(1).values()], np.uint16) * 257
        palette = colours[: max([int(bands.max()), *np.flatnonzero(colours[:, :3].any(1))]) + 1]
    bits = int(old.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    return Picture(
        bands[0] if old.count == 1 else np.moveaxis(bands, 0, -1), mode, bits, palette, {}, {}
    )


def _options(old: Any, result: Picture) -> dict[str, Any]:
    """GDAL's options to store the result as the input is stored."""
    structure, pixels = old.tags(ns="IMAGE_STRUCTURE"), result.pixels
    keys = "compress", "interleave", "tiled", "blockysize", "blockxsize"
    options = {key: old.profile.get(key) for key in keys[: 4 + bool(old.profile.get("tiled"))]}
    options = {key: item for key, item in options.items() if item} | {"bigtiff": "if_safer"}
    if old.driver != "GTiff" or options.get("compress") not in _LOSSLESS:
        options["compress"] = "deflate"  # A lossy codec would change every cell again.
    if "PREDICTOR" in structure:
        options["predictor"] = int(structure["PREDICTOR"])
    if result.bits < 8 * pixels.itemsize and pixels.dtype == old.dtypes[0]:
        if pixels.dtype.kind == "u" and pixels.max() >= 2**result.bits:
            raise ValueError(f"the border has {pixels.max()}, which {result.bits} bits cannot hold")
        options["nbits"] = result.bits
    return options


def _blank(old: Any, growth: Growth, is_unpacked: bool) -> bytes:
    """A virtual copy with all the metadata of the input, the new size and origin, and no cells."""
    with rasterio.MemoryFile(ext=".vrt") as copy:
        rasterio.shutil.copy(old, copy.name, driver="VRT", copy_src_mdd=True)
        root = ElementTree.fromstring(copy.read().decode(errors="replace"))
    root.set("rasterYSize", str(old.height + sum(growth.rows)))
    root.set("rasterXSize", str(old.width + sum(growth.columns)))
    not_kept(*["the packing, which cannot hold the border"] * is_unpacked)
    for parent, item in [(each, child) for each in root.iter() for child in each]:
        name = f"{item.get('key', item.tag)}={item.text}"
        lost = [what for pattern, what in _LOST.items() if re.match(pattern, name)]
        not_kept(*filter(None, lost))
        is_unplaced = item.tag == "GeoTransform" and old.transform.is_identity
        if lost or is_unplaced or (is_unpacked and re.match("(Scale|Offset|NBITS)=", name)):
            parent.remove(item)
        elif item.tag == "GeoTransform":
            item.text = moved(item.tag, {item.tag: item.text}, growth)
        elif is_unpacked and item.tag == "NoDataValue":
            item.text = "nan"
        elif is_unpacked and item.tag == "VRTRasterBand":
            item.set("dataType", "Float64")
    return ElementTree.tostring(root, "utf-8")  # type: ignore[no-any-return]


def _describe(new: Any, old: Any, growth: Growth) -> None:
    """Adds what a copy of the virtual one rounds or leaves out."""
    if old.crs and old.transform.is_identity:
        new.crs = old.crs
    if old.gcps[0]:
        points = growth.moved_cells([point.asdict() for point in old.gcps[0]])
        new.gcps = [GroundControlPoint(**point) for point in points], old.gcps[1] or rasterio.CRS()
    if old.rpcs:
        new.rpcs = RPC(**growth.moved_cells(old.rpcs.to_dict()))
    for band, domain in _domains(old):
        if domain and not domain.startswith("xml:"):
            tags = old.tags(band, ns=domain)
            new.update_tags(
                band, domain, **{key: tags[key] for key in tags.keys() - {"bidx", "ns"}}
            )


def _resampling(path: Path) -> str:
    """How the overviews were made. Few files say, so this finds the way that gives the first."""
    with opened(path, OVERVIEW_LEVEL="0") as small, opened(path, OVERVIEW_LEVEL="NONE") as full:
        shape = np.clip(np.subtract(small.shape, 2), 1, _SAMPLE)
        start, ratio = (small.shape - shape) // 2, np.divide(full.shape, small.shape)
        stored = small.read(1, window=Window(*start[::-1], *shape[::-1]))

        def error(kernel: str) -> float:
            # For "nearest", an overview takes the first cell of each block, and a read its middle.
            corner = np.maximum(start * ratio - (kernel == "nearest") * (ratio - 1) / 2, 0)
            box = Window(*corner[::-1], *(shape * ratio)[::-1])
            made = full.read(1, window=box, out_shape=stored.shape, resampling=Resampling[kernel])
            return float(np.nansum(abs(made * 1.0 - stored)))

        return min(_KERNELS, key=error)


def _check(old: Any, new: Any, job: Paddings, growth: Growth) -> None:
    """Compares the values that rasterio's users get, and names any metadata that is gone."""

    def values(file: Any, at: tuple[slice, ...]) -> Any:
        bands = file.read(window=Window.from_slices(*at), masked=True).T
        return (bands * 1.0 * file.scales + file.offsets).filled(np.nan)

    cells = [Cells(file.shape, functools.partial(values, file)) for file in (old, new)]
    readback.check("the map", cells[0], cells[1], job, readback.is_close)
    origin = (0, 0) if old.transform.is_identity else growth.origin(old.transform)
    has = {(bool(file.crs), len(file.gcps[0]), bool(file.rpcs)) for file in (old, new)}
    if len(has) > 1 or not np.allclose(origin, new.transform[2:6:3], 0, max(old.res) / 1000):
        raise ValueError("a GeoTIFF's own tags did not hold its projection or its origin")
    for band, domain in _domains(old):
        tags, kept = old.tags(band, ns=domain), new.tags(band, ns=domain)
        for key in [key for key in tags if key not in kept]:
            if not any(re.match(pattern, f"{key}={tags[key]}") for pattern in _LOST):
                not_kept(f"the metadata of {domain}" if domain else f"the tag {key}")


def _domains(file: Any) -> list[tuple[int, str | None]]:
    """Each band's domains of metadata, apart from those that GDAL makes. 0 is the file itself."""
    bands = range(file.count + 1)
    return [
        (b, d) for b in bands for d in (None, *file.tag_namespaces(b)) if d not in _MADE_BY_GDAL
    ]


def _padded_mask(mask: np.ndarray, job: Paddings) -> np.ndarray:
    """Pads the validity mask.

    A new cell is valid if it is a constant that the user gave, or is made from valid cells alone.
    """
    job = with_modes(job, lambda mode: mode if is_missing(mode) else mode.without_fills())
    validity = np.where(mask, np.float32(0), np.float32(np.nan))
    return ~np.isnan(pad_plain(validity, with_default(job, np.nan)))  # type: ignore[no-any-return]


def _laid_out(memory: Any, old: Any, stored: dict[str, Any]) -> bytes:
    """The bytes of the new file, as a cloud-optimised GeoTIFF if the input was one."""
    if old.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") != "COG":
        return bytes(memory.getbuffer())
    options = {"compress": stored.get("compress", "none"), "blocksize": old.block_shapes[0][1]}
    options |= {"predictor": "yes" if stored.get("predictor", 1) > 1 else "no"}
    options |= {"overviews": "force_use_existing", "bigtiff": "if_safer"}
    with rasterio.MemoryFile() as copy:
        rasterio.shutil.copy(memory.name, copy.name, driver="COG", **options)
        return bytes(copy.getbuffer())
