"""Pads an image as it is displayed, in the samples that it is stored in."""

import logging
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from anypad._api.padding import pad
from anypad._cli import pillow_files, tiff_files
from anypad._cli.picture import Picture
from anypad._cli.request import Request
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Sides, resolve

logging.getLogger("tifffile").disabled = True  # What matters of it is raised too.


def _codec(path: Path) -> ModuleType:
    return tiff_files if path.suffix.lower() in (".tif", ".tiff") else pillow_files


def pad_image(source: Path, target: Path, request: Request) -> None:
    try:
        picture = _codec(source).read(source)
    except Exception as error:  # Each decoder has its own kinds.
        raise ValueError(f"cannot read {source}: {error}") from None
    widths, modes = request.arguments(picture.pixels.shape[:2], ("height", "width"))
    palette = None if picture.palette is None else picture.palette.tolist()
    value = request.fill(picture.pixels.dtype)
    # The shell takes "#" for a comment, so people leave it out.
    if picture.bits <= 16 and re.fullmatch(r"[0-9a-fA-F]{6}", request.value or ""):
        value = f"#{request.value}"

    def in_samples(side: Any) -> Any:
        mode = resolve(side)
        if not isinstance(mode, Constant):
            if palette and not mode.only_copies:
                raise ValueError(f"{source} has a palette, so mode {mode.name!r} cannot mix it")
            return mode
        fill = value if side == "constant" else mode.fill
        return Constant(_index(palette, fill) if palette else _colour(picture, fill))

    modes = {axis: Sides(in_samples(m.before), in_samples(m.after)) for axis, m in modes.items()}
    pixels = pad(picture.pixels, widths, modes)
    if pixels.size == 0:
        raise ValueError(f"the widths crop all of {source}")
    colours = None if palette is None else np.array(palette, np.uint16)
    _codec(target).write(target, picture._replace(pixels=pixels, palette=colours))


def _colour(picture: Picture, fill: Any) -> Any:
    channels = np.atleast_3d(picture.pixels).shape[2]
    kind = picture.pixels.dtype.kind
    full = 1 if kind in "fc" else 2 ** (picture.bits - (kind == "i")) - 1
    if isinstance(fill, list):
        is_opaque = len(fill) == channels - 1 and picture.mode.endswith("A")
        if len(fill) != channels and not is_opaque:
            raise ValueError(f"--value has {len(fill)} numbers, but a pixel has {channels}")
        return [*fill, full] if is_opaque else fill
    if not isinstance(fill, str):
        return 0 if fill is None else fill
    swatch = Image.new("RGBA", (1, 1), ImageColor.getrgb(fill))
    if not picture.mode:
        raise ValueError(f"these channels are no plain colours. Give {channels} numbers, or one")
    levels = np.asarray(swatch.convert(picture.mode))[0, 0] / 255
    levels = (1 - levels if picture.is_negative else levels) * full
    return levels if kind in "fc" else levels.round()


def _index(palette: list[list[int]], fill: Any) -> Any:
    """A number is an index. A new colour joins the palette. The default is its faintest."""
    entries = [[level >> 8 for level in entry] for entry in palette]
    if fill is None:
        return entries.index(min(entries, key=lambda entry: (entry[3], sum(entry))))
    if not isinstance(fill, (str, list)):
        if fill not in range(len(entries)):
            raise ValueError(f"{fill} is no index in a palette of {len(entries)} colours")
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
