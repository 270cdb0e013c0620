"""The metadata of an ImageJ stack: its sizes, origin, plane labels and display settings."""

import math
from typing import Any

import numpy as np

from anypad._api.padding import pad
from anypad._checks import not_kept
from anypad._cli.pictures.picture import Picture
from anypad._cli.request import Request
from anypad._packing import Packing

_COUNTS = {"t": "frames", "z": "slices", "c": "channels"}
_STRAIGHT_LINE = 0  # ImageJ's number for that calibration function.


def calibration(picture: Picture, request: Request) -> Packing | None:
    """The packing that an ImageJ image's linear calibration describes, or None.

    ImageJ stores signed integers, such as a CT scan's, as unsigned ones with an offset.
    """
    metadata = picture.info["imagej"][1] if "imagej" in picture.info else {}
    if "cf" not in metadata or picture.pixels.dtype.kind != "u":
        return None
    if metadata["cf"] != _STRAIGHT_LINE:
        if request.value is not None or not all(
            m.only_copies for pair in request.modes for m in pair
        ):
            raise ValueError(
                "its calibration is not linear, so values cannot be converted. Use a mode that "
                "copies, or give a stored number as the mode, as in --mode 100"
            )
        return None
    return Packing(picture.pixels.dtype, metadata.get("c1", 1), metadata.get("c0", 0))


def moved(
    description: str, metadata: dict[str, Any], picture: Picture
) -> tuple[str, dict[str, Any]]:
    """The description and the binary metadata of the padded picture."""
    entries = dict(line.partition("=")[::2] for line in description.splitlines())
    sizes = dict(zip(picture.stack, picture.pixels.shape, strict=False))
    if "images" in entries:
        entries["images"] = str(math.prod(sizes.values()))
    for axis, size in sizes.items():
        if _COUNTS[axis] in entries:
            entries[_COUNTS[axis]] = str(size)
    for axis in "xyz":  # The origin is in pixels, and is 0 if none is given.
        if before := picture.widths(axis)[0]:
            entries[f"{axis}origin"] = str(float(entries.get(f"{axis}origin", 0)) + before)

    kept, widths = dict(metadata), [picture.widths(axis) for axis in picture.stack]
    is_restacked = any(map(any, widths))
    if is_restacked and "Labels" in kept:
        old = [size - sum(pair) for size, pair in zip(sizes.values(), widths, strict=True)]
        labels = np.full(math.prod(old), "", object)
        given = np.ravel(kept["Labels"])[: labels.size]
        labels[: len(given)] = given
        kept["Labels"] = pad(labels.reshape(old), widths, value="").ravel().tolist()
    if any(picture.widths("c")):  # A new channel gets the nearest one's display settings.
        for key, shape in [("LUTs", (-1, 3, 256)), ("Ranges", (-1, 2))]:
            if key in kept:
                each = pad(np.reshape(kept[key], shape), {0: picture.widths("c")}, "replicate")
                kept[key] = [*each] if key == "LUTs" else each.ravel().tolist()
    if is_restacked or picture.widths("x")[0] or picture.widths("y")[0]:
        not_kept(*[f"ImageJ's {key}" for key in ("ROI", "Overlays") if kept.pop(key, None)])
        entries.pop("overlays", None)
    binary = {key: item for key, item in kept.items() if key not in entries}
    return "".join(f"{key}={text}\n" for key, text in entries.items()), binary
