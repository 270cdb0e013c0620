"""The metadata of an ImageJ stack: its sizes, origin, labels, display settings and regions.

A region of interest, and each item of an overlay, is a record in the layout of ImageJ's RoiDecoder.
Its places are changed where they lie, so that all else in it stays.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from anypad._api.padding import pad
from anypad._cli.flags import Flags
from anypad._cli.messages import lost
from anypad._cli.pictures.picture import Picture
from anypad._packing import Packing

_COUNTS = {"t": "frames", "z": "slices", "c": "channels"}
_STRAIGHT_LINE = 0  # ImageJ's number for that calibration function.

# A region's types, the subtypes of a freehand one, and its option for places between pixels.
_RECTANGLE, _OVAL, _LINE, _FREEHAND = 1, 2, 3, 7
_ELLIPSE, _ROTATED_RECTANGLE = 3, 5
_SUBPIXEL = 128
# Where the fields of a region's header start. Its points follow it.
_BOUNDS, _POINT_COUNT, _FLOATS, _PATH_LENGTH, _SUBTYPE, _PAGE, _SECOND_HEADER = (
    8,
    16,
    18,
    36,
    48,
    56,
    60,
)
_POINTS = 64
_PLANE_FIELDS, _COUNTERS = {"c": 4, "z": 8, "t": 12}, 48  # In its second header.
_BOUNDS_RANGE = range(-5000, 2**16 - 5000)  # What ImageJ reads from 16 bits.
_PATH_POINTS = {0: 1, 1: 1, 2: 2, 3: 3, 4: 0}  # For a move, a line, two curves and a close.


def calibration(picture: Picture, flags: Flags) -> Packing | None:
    """The packing that an ImageJ image's linear calibration describes, or None.

    ImageJ stores signed integers, such as a CT scan's, as unsigned ones with an offset.
    """
    metadata = picture.tiff.imagej_metadata if picture.tiff else {}
    if "cf" not in metadata or picture.pixels.dtype.kind != "u":
        return None
    if metadata["cf"] != _STRAIGHT_LINE:
        only_copies = all(mode.only_copies for sides in flags.modes for mode in sides)
        if flags.value is not None or not only_copies:
            raise ValueError(
                "its calibration is not linear, so values cannot be converted. Use a mode that "
                "copies, or give a stored number as the mode, as in --mode 100"
            )
        return None
    return Packing(picture.pixels.dtype, metadata.get("c1", 1), metadata.get("c0", 0))


def moved(
    description: str, metadata: Mapping[str, Any], picture: Picture
) -> tuple[str, dict[str, object]]:
    """The description and the binary metadata of the padded picture."""
    entries = dict(line.partition("=")[::2] for line in description.splitlines())
    if "images" in entries:
        entries["images"] = str(math.prod(picture.stack_shape))
    for axis in picture.stack:
        if _COUNTS[axis] in entries:
            entries[_COUNTS[axis]] = str(picture.size(axis))
    for axis in "xyz":  # The origin is in pixels, and is 0 if none is given.
        if before := picture.before(axis):
            entries[f"{axis}origin"] = str(float(entries.get(f"{axis}origin", 0)) + before)

    binary = {key: item for key, item in metadata.items() if key not in entries}
    old_pages = picture.old_pages().tolist()
    is_restacked = any(any(picture.widths(axis)) for axis in picture.stack)
    if is_restacked and "Labels" in binary:
        labels = dict(enumerate(np.ravel(binary["Labels"]).tolist()))
        binary["Labels"] = [labels.get(page, "") for page in old_pages]
    if any(picture.widths("c")):  # A new channel gets the nearest one's display settings.
        widths = {0: picture.widths("c")}
        if "LUTs" in binary:
            binary["LUTs"] = [*pad(np.reshape(binary["LUTs"], (-1, 3, 256)), widths, "replicate")]
        if "Ranges" in binary:
            ranges = pad(np.reshape(binary["Ranges"], (-1, 2)), widths, "replicate")
            binary["Ranges"] = ranges.ravel().tolist()
    if is_restacked or picture.is_moved:
        new_pages = {old + 1: new + 1 for new, old in enumerate(old_pages)}  # ImageJ counts from 1.
        for key in {"ROI", "Overlays"} & binary.keys():
            binary[key] = _moved_regions(key, binary[key], picture, new_pages)
        if "overlays" in entries:
            entries["overlays"] = str(len(binary.get("Overlays", ())))
        binary = {key: item for key, item in binary.items() if type(item) is not list or item}
    return "".join(f"{key}={text}\n" for key, text in entries.items()), binary


def _moved_regions(
    key: str, records: bytes | list[bytes], picture: Picture, new_pages: Mapping[int, int]
) -> list[bytes]:
    """The regions in their new places. One whose plane is cropped goes with that plane."""
    kept = []
    for record in [records] if isinstance(records, bytes) else records:
        try:
            region = _Region(record)
            if picture.orientation != 1:
                raise ValueError  # The region would have to turn too.
            region.translate(picture.before("x"), picture.before("y"))
            if region.renumber(picture, new_pages):
                kept.append(bytes(region.data))
        except (KeyError, ValueError, struct.error):
            lost(f"ImageJ's {key}")
    return kept


class _Region:
    """One record. A method raises if the record is damaged, or cannot hold its new place."""

    def __init__(self, record: bytes) -> None:
        if not record.startswith(b"Iout"):
            raise ValueError
        self.data = bytearray(record)
        self.version, self.type = struct.unpack_from(">hB", record, 4)
        self.subtype, self.options = struct.unpack_from(">hh", record, _SUBTYPE)

    def _fields(self, dtype: str, start: int, count: int) -> np.ndarray:
        """A view, so that writing to it changes the record."""
        return np.frombuffer(self.data, f">{dtype}", count, start)

    def _integer(self, start: int) -> int:
        return int(self._fields("i4", start, 1)[0])

    @property
    def _has_ends(self) -> bool:
        is_fitted = self.type == _FREEHAND and self.subtype in (_ELLIPSE, _ROTATED_RECTANGLE)
        return self.type == _LINE or is_fitted

    @property
    def _point_count(self) -> int:
        if self.type in (_RECTANGLE, _OVAL, _LINE):
            return 0
        count = int(self._fields("u2", _POINT_COUNT, 1)[0])
        return count if count or self._has_ends else self._integer(_FLOATS)  # If over 16 bits.

    def translate(self, right: int, down: int) -> None:
        """Whole points count from the bounds and so stay. All the floats count from the image."""
        bounds = self._fields("u2", _BOUNDS, 4)
        lowest = _BOUNDS_RANGE.start
        places = (bounds.astype(int) - lowest) % 2**16 + lowest + [down, right, down, right]
        if not all(place in _BOUNDS_RANGE for place in places.tolist()):
            raise ValueError
        bounds[:] = places % 2**16

        is_subpixel = self.options & _SUBPIXEL and self.version >= 222
        if self._has_ends:
            self._fields("f4", _FLOATS, 4)[:] += [right, down, right, down]
        elif is_subpixel and self.type in (_RECTANGLE, _OVAL):
            self._fields("f4", _FLOATS, 2)[:] += [right, down]
        if is_subpixel and (count := self._point_count):
            points = self._fields("f4", _POINTS + 4 * count, 2 * count)
            points[:count] += right
            points[count:] += down

        path, start = self._fields("f4", _POINTS, max(0, self._integer(_PATH_LENGTH))), 0
        while start < len(path):  # The outline of a composite: an operation, then its points.
            stop = start + 1 + 2 * _PATH_POINTS[path[start]]
            path[start + 1 : stop : 2] += right
            path[start + 2 : stop : 2] += down
            start = stop

    def renumber(self, picture: Picture, new_pages: Mapping[int, int]) -> bool:
        """Follows its plane, and returns False if that is cropped. 0 stands for every plane."""
        if (page := self._integer(_PAGE)) > 0:
            if page not in new_pages:
                return False
            self._fields("i4", _PAGE, 1)[:] = new_pages[page]
        header = self._integer(_SECOND_HEADER)
        if self.version < 218 or header <= 0:
            return True
        for axis in picture.stack:
            if (index := self._integer(header + _PLANE_FIELDS[axis])) > 0:
                index += picture.before(axis)
                if not 1 <= index <= picture.size(axis):
                    return False
                self._fields("i4", header + _PLANE_FIELDS[axis], 1)[:] = index
        if (start := self._integer(header + _COUNTERS)) > 0:  # Each point has its own page.
            counters = self._fields("u4", start, self._point_count)
            pages = [page and new_pages[page] for page in (counters >> 8).tolist()]
            counters[:] = np.array(pages, np.uint32) << 8 | counters & 0xFF
        return True
