"""TIFF images, through tifffile, which leaves samples of any type and number as they are."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, RESUNIT

from anypad._cli.picture import Picture

_ALPHA = (tifffile.EXTRASAMPLE.UNASSALPHA,)
# For each mode, the photometric interpretation and the extra samples.
_LAYOUTS = {
    "L": (PHOTOMETRIC.MINISBLACK, ()),
    "LA": (PHOTOMETRIC.MINISBLACK, _ALPHA),
    "P": (PHOTOMETRIC.PALETTE, ()),
    "RGB": (PHOTOMETRIC.RGB, ()),
    "RGBA": (PHOTOMETRIC.RGB, _ALPHA),
    "CMYK": (PHOTOMETRIC.SEPARATED, ()),
}
_UNITS_PER_INCH = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}


def read(path: Path) -> Picture:
    with tifffile.TiffFile(path) as file:
        # Thumbnails are no pages, and ImageJ may keep a whole stack in one.
        series: Any = [each for each in file.series if not each.keyframe.is_reduced]
        count = sum(each.size // each.keyframe.size for each in series)
        page = series[0].keyframe
        if count * page.imagedepth > 1:
            raise ValueError(f"it has {count * page.imagedepth} pages. Save the one to pad alone")
        pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
        colours, profile = page.colormap, page.iccprofile
        orientation = page.tags.valueof("Orientation", 1)

    is_decoded = page.photometric == PHOTOMETRIC.YCBCR and page.compression != 1
    photometric = PHOTOMETRIC.RGB if is_decoded else page.photometric
    layout = photometric or PHOTOMETRIC.MINISBLACK, page.extrasamples
    mode = next((mode for mode in _LAYOUTS if _LAYOUTS[mode] == layout), "")
    tags = {
        "photometric": photometric,
        "extrasamples": page.extrasamples or None,
        "compression": None if page.compression == 1 else "zlib",
        "resolution": page.resolution,
        "resolutionunit": page.resolutionunit,
        "description": page.description if page.is_imagej else None,  # It names the unit.
    }
    info = {"icc_profile": profile} if profile else {}
    if page.resolutionunit in _UNITS_PER_INCH and "XResolution" in page.tags:
        info["dpi"] = tuple(n * _UNITS_PER_INCH[page.resolutionunit] for n in page.resolution)
    palette = None
    if mode == "P":  # A TIFF lists every index. Those past the last colour are free.
        used = max([int(pixels.max()), *np.flatnonzero(colours.any(0))]) + 1
        palette = np.insert(colours.T[:used], 3, 0xFFFF, axis=1)
    return Picture(pixels, mode, page.bitspersample, palette, info, tags).upright(orientation)


def write(path: Path, picture: Picture) -> None:
    pixels, mode, bits, palette, info, tags = picture
    if "transparency" in info or (palette is not None and (palette[:, 3] < 0xFFFF).any()):
        raise ValueError("a TIFF cannot hold this image's transparency. Write a PNG")
    if not tags:
        tags = dict(zip(("photometric", "extrasamples"), _LAYOUTS[mode], strict=True))
        tags |= {"compression": "zlib", "resolution": info.get("dpi")}
    if palette is not None:
        colours = np.zeros((3, 256**pixels.itemsize), np.uint16)
        colours[:, : len(palette)] = palette[:, :3].T
        tags = tags | {"colormap": colours}
    elif 1 < bits < 8 * pixels.itemsize:  # Packed samples, which cannot be compressed too.
        if pixels.max() >= 2**bits:
            raise ValueError(f"the border has {pixels.max()}, which {bits} bits cannot hold")
        tags = tags | {"bitspersample": bits, "compression": None}
    order = "contig" if pixels.ndim == 3 else None
    profile = info.get("icc_profile")
    tifffile.imwrite(path, pixels, planarconfig=order, iccprofile=profile, metadata=None, **tags)
