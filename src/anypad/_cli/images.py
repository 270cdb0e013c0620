"""Pads an image as it is displayed, in the samples that it is stored in."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from anypad._cli.image_files import Picture, read_image, write_image
from anypad._cli.request import Request
from anypad._functional import pad
from anypad._modes.names import resolve


def pad_image(source: Path, target: Path, request: Request) -> None:
    picture = read_image(source)
    widths, mode = request.arguments(picture.pixels.shape[:2], ("height", "width"))
    sides = [side for entry in mode.values() for side in (entry.before, entry.after)]
    fill = request.fill(picture.pixels.dtype)
    if picture.image.mode == "P":
        for side in map(resolve, sides):
            if side.takes != "anything":
                raise ValueError(f"{source} has a palette, so mode {side.name!r} cannot mix it")
        fill = _palette_index(picture.image, fill) if "constant" in sides else None
    elif isinstance(fill, (str, list)):
        fill = _colour(picture, fill)
    pixels = pad(picture.pixels, widths, mode, value=fill)
    if pixels.size == 0:
        raise ValueError(f"the widths crop all of {source}")
    write_image(target, picture._replace(pixels=pixels))


def _colour(picture: Picture, fill: str | list[Any]) -> Any:
    pixels, mode = picture.pixels, picture.image.mode
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    full = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    if isinstance(fill, list):
        is_opaque = len(fill) == channels - 1 and mode in ("LA", "RGBA")
        if len(fill) != channels and not is_opaque:
            raise ValueError(f"--value has {len(fill)} numbers, but a pixel has {channels}")
        return [*fill, full] if is_opaque else fill
    swatch = Image.new("RGBA", (1, 1), ImageColor.getrgb(fill))
    plain = {1: "L", 2: "LA"}.get(channels, mode)
    levels = np.asarray(swatch.convert(plain))[0, 0] / 255 * full
    return levels if pixels.dtype.kind == "f" else levels.round()


def _palette_index(image: Image.Image, fill: Any) -> Any:
    """A number is an index. A colour joins the palette if it is new. The default is its darkest."""
    image.apply_transparency()
    assert image.palette is not None
    entries = np.reshape(image.getpalette("RGBA") or [], (-1, 4)).tolist()
    if fill is None:
        return entries.index(min(entries, key=lambda entry: (entry[3], sum(entry))))
    if not isinstance(fill, (str, list)):
        if fill not in range(len(entries)):
            raise ValueError(f"--value {fill} is no index in a palette of {len(entries)} colours")
        return fill
    colour = [*(ImageColor.getrgb(fill) if isinstance(fill, str) else fill)]
    if len(colour) not in (3, 4) or not all(level in range(256) for level in colour):
        raise ValueError(f"--value needs 3 or 4 numbers from 0 to 255, but got {fill}")
    colour = [*map(int, colour), 255][:4]
    if colour not in entries:
        if len(entries) == 256:
            raise ValueError(f"the palette is full and lacks {fill}. Give one of its colours")
        entries.append(colour)
        mode = "RGBA" if colour[3] < 255 else image.palette.mode
        image.putpalette([level for entry in entries for level in entry[: len(mode)]], mode)
    return entries.index(colour)
