"""Pads a picture, converting each constant fill to the picture's channels or palette."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from anypad._backends.packed import Paddings, pad_packed
from anypad._cli import limits
from anypad._cli.pictures.picture import Picture
from anypad._cli.request import Request
from anypad._packing import Packing
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING, Constant
from anypad._spec.named import with_modes

BLANKS = "nodata", "transparent"


def padded(
    picture: Picture, request: Request, source: Path, packing: Packing
) -> tuple[Picture, Packing, Paddings]:
    """Returns the padded picture, its packing, and the job with its fills as they were typed."""
    pixels, names = picture.pixels, (*picture.stack, "y", "x")
    value, word = request.fill(pixels.dtype), (request.value or "").lower()
    has_alpha = picture.mode.endswith("A") or picture.palette is not None
    if word == "transparent" and has_alpha and not packing.markers:
        value = "#00000000"
    elif word in BLANKS:
        if not packing.has_missing:
            raise ValueError(f"{source} has no nodata value to make a border {word} with")
        value = np.nan
    # The shell takes "#" for a comment, so people leave it out.
    is_colour = picture.bits <= 16 and packing.is_plain
    if is_colour and re.fullmatch(r"[0-9a-fA-F]{6}", request.value or ""):
        value = f"#{request.value}"
    plane = [[len(names) - 2], [len(names) - 1]]
    job = request.job(pixels.shape[: len(names)], value, names, plane, is_plane=True)
    limits.check_result(pixels, job, source)
    palette = None if picture.palette is None else picture.palette.tolist()

    def in_samples(mode: Mode) -> Mode:
        if palette and not mode.only_copies:
            raise ValueError(
                f"{source} has a palette, so mode {mode.name!r} cannot compute with its pixels"
            )
        if not isinstance(mode, Constant):
            return mode
        if packing.markers and (mode.value is None or mode.value != mode.value):
            return MISSING
        return Constant(_index(palette, mode.value) if palette else _colour(picture, mode.value))

    pixels, packing = pad_packed(pixels, packing, with_modes(job, in_samples))
    result = picture._replace(
        pixels=pixels,
        palette=None if palette is None else np.array(palette, np.uint16),
        paddings={names[axis]: padding for axis, padding in job.items()},
    )
    return result, packing, job


def _colour(picture: Picture, fill: Any) -> Any:
    """Converts a fill, such as a colour name or a list of numbers, to the samples of one pixel."""
    channels = picture.channels
    kind = picture.pixels.dtype.kind
    full = 1 if kind in "fc" else 2 ** (picture.bits - (kind == "i")) - 1
    if isinstance(fill, list) and channels == 1 and "c" in picture.stack:
        return np.reshape(fill, (-1, *[1] * (picture.pixels.ndim - picture.stack.index("c") - 1)))
    if isinstance(fill, list):
        is_opaque = len(fill) == channels - 1 and picture.mode.endswith("A")
        if len(fill) != channels and not is_opaque:
            raise ValueError(f"--value has {len(fill)} numbers, but a pixel has {channels}")
        return [*fill, full] if is_opaque else fill
    if fill is None and picture.mode == "YCbCr":
        fill = "black"  # Zeros would be green.
    if not isinstance(fill, str):
        return fill
    swatch = Image.new("RGBA", (1, 1), ImageColor.getrgb(fill))
    if not picture.mode:
        raise ValueError(
            f"a colour cannot be converted to these channels. Give {channels} numbers, or one"
        )
    levels = np.asarray(swatch.convert(picture.mode))[0, 0] / 255
    levels = (1 - levels if picture.is_negative else levels) * full
    return levels if kind in "fc" else levels.round()


def _index(palette: list[list[int]], fill: Any) -> Any:
    """The palette index of a fill.

    A number is an index already. A new colour is appended to `palette`. The default is the most
    transparent entry, and among those the darkest.
    """
    entries = [[level >> 8 for level in entry] for entry in palette]
    if fill is None:
        return entries.index(min(entries, key=lambda entry: (entry[3], sum(entry))))
    if not isinstance(fill, (str, list)):
        if fill not in range(len(entries)):
            raise ValueError(f"{fill} is not an index in a palette of {len(entries)} colours")
        return fill
    colour = [*(ImageColor.getrgb(fill) if isinstance(fill, str) else fill)]
    if len(colour) not in (3, 4) or not all(level in range(256) for level in colour):
        raise ValueError(f"--value needs 3 or 4 numbers from 0 to 255, but got {fill}")
    colour = [*map(int, colour), 255][:4]
    if colour in entries:
        return entries.index(colour)
    if len(palette) == 256:
        raise ValueError(f"the palette is full and lacks {fill}. Give one of its colours")
    palette.append([257 * level for level in colour])
    return len(palette) - 1
