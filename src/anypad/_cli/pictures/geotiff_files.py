"""GeoTIFF maps, through rasterio. The origin moves, so that each cell keeps its place."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.enums import MaskFlags, Resampling

from anypad._cli import jobs, limits
from anypad._cli.messages import not_kept, reading
from anypad._cli.packing import Packing
from anypad._cli.pictures.colours import padded
from anypad._cli.pictures.picture import Picture
from anypad._cli.request import Request

_MODES = {
    ("gray",): "L",
    ("gray", "alpha"): "LA",
    ("palette",): "P",
    ("red", "green", "blue"): "RGB",
    ("red", "green", "blue", "alpha"): "RGBA",
}
_LOSSLESS = None, "deflate", "lzw", "packbits", "zstd", "lzma"
_MADE_BY_GDAL = "IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC"
_TABLES = {b"<GDALRasterAttributeTable": "the attribute table", b"<CategoryNames": "category names"}


def pad_geotiff(source: Path, target: Path, request: Request) -> None:
    with reading(source):
        old = rasterio.open(source.resolve(), driver="GTiff")
    # GDAL raises no error when a disk is full, and only logs it. So the file is built in memory.
    with old, rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.MemoryFile() as memory:
        with reading(source):
            picture = _read(old)
            mask = old.read_masks(1) if old.mask_flag_enums[0] == [MaskFlags.per_dataset] else None
        markers = (
            ()
            if old.nodata is None
            else (np.array(old.nodata).astype(picture.pixels.dtype).item(),)
        )
        scale, offset = (np.squeeze(numbers) for numbers in (old.scales, old.offsets))
        packing = Packing(picture.pixels.dtype, scale, offset, markers, name=str(source))
        result, job = padded(picture, request, source, packing)
        profile = _profile(old, result)
        with memory.open(**profile) as new:
            _describe(new, old, result)
            new.write(np.moveaxis(np.atleast_3d(result.pixels), -1, 0))
            if mask is not None:
                new.write_mask(_padded_mask(mask, job))
            if old.overviews(1):
                method = old.tags(ns="rio_overview").get("resampling", "nearest")
                new.build_overviews(old.overviews(1), Resampling[method])
        target.write_bytes(_laid_out(memory, old, profile))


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


def _profile(old: Any, result: Picture) -> dict[str, Any]:
    """rasterio's creation options for the result, with the affine, GCPs and RPCs shifted."""
    profile, structure, pixels = dict(old.profile), old.tags(ns="IMAGE_STRUCTURE"), result.pixels
    profile |= {"height": pixels.shape[0], "width": pixels.shape[1], "bigtiff": "if_safer"}
    if profile.get("compress") not in _LOSSLESS:  # Encoding it again would change every cell.
        profile["compress"] = "deflate"
    if profile.get("photometric") == "ycbcr":
        del profile["photometric"]
    if not profile.get("tiled"):
        del profile["blockxsize"]
    if "PREDICTOR" in structure:
        profile["predictor"] = int(structure["PREDICTOR"])
    if result.bits < 8 * pixels.itemsize:
        if pixels.dtype.kind == "u" and pixels.max() >= 2**result.bits:
            raise ValueError(f"the border has {pixels.max()}, which {result.bits} bits cannot hold")
        profile["nbits"] = result.bits
    rows, columns = result.widths("y")[0], result.widths("x")[0]
    a, b, c, d, e, f = old.transform[:6]
    origin = c - a * columns - b * rows, f - d * columns - e * rows
    moved = rasterio.Affine(a, b, origin[0], d, e, origin[1])
    profile["transform"] = None if old.transform.is_identity else moved
    if old.gcps[0]:
        profile["crs"] = old.gcps[1] or rasterio.CRS()
        profile["gcps"] = [
            GroundControlPoint(p.row + rows, p.col + columns, p.x, p.y, p.z, p.id, p.info)
            for p in old.gcps[0]
        ]
    if old.rpcs:
        profile["rpcs"] = old.rpcs
        profile["rpcs"].line_off += rows
        profile["rpcs"].samp_off += columns
    return profile


def _describe(new: Any, old: Any, result: Picture) -> None:
    """Copies the palette, band metadata and tags to the new file, and warns of what is lost."""
    if result.palette is not None:
        new.write_colormap(1, dict(enumerate(map(tuple, (result.palette >> 8).tolist()))))
    new.colorinterp, new.scales, new.offsets = old.colorinterp, old.scales, old.offsets
    new.descriptions, new.units = old.descriptions, old.units
    for band in range(old.count + 1):  # 0 is the file itself.
        for domain in {None, *old.tag_namespaces(band)} - {"", *_MADE_BY_GDAL}:
            tags = old.tags(band, ns=domain)
            if (domain or "").startswith("xml:") or domain == "GEOLOCATION":
                not_kept(f"the metadata of {domain}")
                continue
            kept = {key: text for key, text in tags.items() if not key.startswith("STATISTICS_")}
            not_kept(*["the statistics of the bands"] * (len(kept) < len(tags)))
            new.update_tags(band, domain, **kept)
    # rasterio has no call for these tables, but GDAL lists them in a virtual copy.
    with rasterio.MemoryFile(ext=".vrt") as copy:
        rasterio.shutil.copy(old, copy.name, driver="VRT")
        listing = copy.read()
    not_kept(*[name for element, name in _TABLES.items() if element in listing])


def _padded_mask(mask: np.ndarray, job: jobs.Job) -> np.ndarray:
    """Pads the validity mask.

    A new cell is valid if it is a constant that the user gave, or is made from valid cells alone.
    """
    job = jobs.with_modes(job, lambda mode: mode if jobs.is_default(mode) else mode.without_fills())
    validity = np.where(mask, np.float32(0), np.float32(np.nan))
    return ~np.isnan(jobs.run(validity, jobs.with_default(job, np.nan)))  # type: ignore[no-any-return]


def _laid_out(memory: Any, old: Any, profile: dict[str, Any]) -> bytes:
    """The bytes of the new file, as a cloud-optimised GeoTIFF if the input was one."""
    if old.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") != "COG":
        return bytes(memory.getbuffer())
    options = {"compress": profile.get("compress", "none"), "blocksize": profile["blockxsize"]}
    options |= {"predictor": "yes" if profile.get("predictor", 1) > 1 else "no"}
    with rasterio.MemoryFile() as copy:
        rasterio.shutil.copy(memory.name, copy.name, driver="COG", bigtiff="if_safer", **options)
        return bytes(copy.getbuffer())
