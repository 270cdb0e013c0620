"""An image in no format: its samples, upright, and all that says how to show them."""

from typing import Any, NamedTuple

import numpy as np


class Picture(NamedTuple):
    pixels: np.ndarray
    mode: str  # Pillow's name for the channels, at any depth. Empty if only a TIFF holds them.
    bits: int
    palette: np.ndarray | None  # Rows of RGBA, in 16 bits.
    info: dict[str, Any]  # Metadata, by the names of Pillow's options for saving.
    tags: dict[str, Any]  # What only a TIFF keeps, by the names of tifffile's options.

    @property
    def is_negative(self) -> bool:
        """True if zero is white, as in a scan."""
        return self.tags.get("photometric") == 0

    def upright(self, orientation: int) -> "Picture":
        """As it is displayed, given EXIF's code for how it is stored."""
        is_turned = orientation in (5, 6, 7, 8)
        pixels = self.pixels.swapaxes(0, 1) if is_turned else self.pixels
        pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
        pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
        info, tags = (
            {k: v[::-1] if is_turned and k in ("dpi", "resolution") else v for k, v in d.items()}
            for d in (self.info, self.tags)
        )
        return self._replace(pixels=pixels, info=info, tags=tags)
