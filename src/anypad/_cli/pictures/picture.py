"""An image apart from any file format: its samples, turned upright, and its metadata."""

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from anypad._checks import not_kept
from anypad._spec.named import Padding

# The keys of `info` that describe the image, with their names in warnings. Others tune an encoder.
_DESCRIPTIONS = {
    "icc_profile": "the colour profile",
    "dpi": "the resolution",
    "exif": "EXIF",
    "xmp": "XMP",
    "comment": "the comment",
    "iptc": "IPTC",
}


class Picture(NamedTuple):
    pixels: np.ndarray  # Any axes of a stack, then rows, columns, and samples if there are several.
    mode: str  # Pillow's name for the channels, at any depth. Empty if only a TIFF holds them.
    bits: int
    palette: np.ndarray | None  # Rows of RGBA, in 16 bits.
    info: dict[str, Any]  # Metadata, by the names of Pillow's options for saving.
    tags: dict[str, Any]  # What only a TIFF keeps, by the names of tifffile's options.
    stack: str = ""  # A letter for each axis before the rows, such as "tzc".
    specific: tuple[str, ...] = ()  # Names of the metadata that only its own format can hold.
    paddings: Mapping[str, Padding] = MappingProxyType({})  # What was done to each axis.

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1] if self.pixels.ndim > len(self.stack) + 2 else 1

    @property
    def is_negative(self) -> bool:
        """True if zero is white, as in a scan."""
        return self.tags.get("photometric") == 0

    def widths(self, axis: str) -> tuple[int, int]:
        return self.paddings[axis].widths if axis in self.paddings else (0, 0)

    def upright(self, orientation: int) -> "Picture":
        """The picture as it is displayed, given the EXIF orientation that it is stored in."""
        is_turned, rows = orientation in (5, 6, 7, 8), len(self.stack)
        pixels = self.pixels.swapaxes(rows, rows + 1) if is_turned else self.pixels
        pixels = np.flip(pixels, rows + 1) if orientation in (2, 3, 6, 7) else pixels
        pixels = np.flip(pixels, rows) if orientation in (3, 4, 7, 8) else pixels
        pairs = "dpi", "resolution", "aspect"
        info, tags = (
            {key: item[::-1] if is_turned and key in pairs else item for key, item in notes.items()}
            for notes in (self.info, self.tags)
        )
        return self._replace(pixels=pixels, info=info, tags=tags)

    def with_alpha(self) -> "Picture":
        """A plain grey or RGB picture with an opaque alpha channel. Any other is as it was."""
        if (
            self.mode not in ("L", "RGB")
            or self.stack
            or self.bits not in (8, 16)
            or {"ome", "imagej"} & {*self.info}
        ):
            return self
        alpha = np.full(self.pixels.shape[:2], np.iinfo(self.pixels.dtype).max, self.pixels.dtype)
        tags = self.tags and self.tags | {"extrasamples": ("unassalpha",)}
        return self._replace(
            pixels=np.dstack([self.pixels, alpha]), mode=f"{self.mode}A", tags=tags
        )

    def warn_of_all_but(self, held: Collection[str]) -> None:
        """Warns that the metadata is lost, except for the keys of `info` in `held`."""
        not_kept(*[name for key, name in _DESCRIPTIONS.items() if key in self.info.keys() - held])

    def current_xmp(self) -> bytes:
        """The XMP packet, with its size and orientation brought up to date.

        XMP repeats EXIF's size and orientation, as attributes or as elements.
        """
        rows = len(self.stack)
        height, width = self.pixels.shape[rows : rows + 2]
        xmp: bytes = self.info["xmp"]
        for names, number in [
            (b"tiff:Orientation", 1),
            (b"tiff:ImageWidth|exif:PixelXDimension", width),
            (b"tiff:ImageLength|exif:PixelYDimension", height),
        ]:
            xmp = re.sub(rb"((?:%s)(?:=[\"']|>))\d+" % names, rb"\g<1>%d" % number, xmp)
        if re.search(rb"GPano:|mwg-rs:|crs:Crop|MPReg:", xmp):
            not_kept("the place of the regions or the panorama that XMP describes")
        return xmp
