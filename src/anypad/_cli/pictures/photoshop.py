"""Photoshop's resources, in a JPEG or a TIFF. Among them are IPTC, a thumbnail and paths."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from anypad._checks import not_kept
from anypad._cli.messages import lost
from anypad._cli.pictures.picture import Picture

_IPTC, _THUMBNAILS = 1028, (1033, 1036)
_PATHS = 1025, *range(2000, 2998)  # The working path, and the saved ones, such as a clipping path.
# A path's record: its kind, and three points as y and x, in fixed-point fractions of the image.
_RECORD, _KNOTS, _ONE = struct.Struct(">H6i"), (1, 2, 4, 5), 2**24


class _Resource(NamedTuple):
    number: int
    start: int
    data: slice
    end: int


def _resources(block: bytes) -> Iterator[_Resource]:
    """Each has a signature, a number, a name, a size and data. Name and data fill whole words."""
    start = 0
    while start + 12 <= len(block):
        number, name_size = struct.unpack_from(">HB", block, start + 4)
        first = start + 12 + name_size // 2 * 2
        size = int.from_bytes(block[first - 4 : first], "big")
        if first + size > len(block):
            return
        end = first + size + size % 2
        yield _Resource(number, start, slice(first, first + size), end)
        start = end


def iptc_in(block: bytes) -> bytes:
    return b"".join(block[each.data] for each in _resources(block) if each.number == _IPTC)


def moved(picture: Picture) -> bytes:
    """The picture's resources, with the paths on their pixels and no thumbnail."""
    old = picture.photoshop or b""
    block = bytearray(old)
    for number, start, data, end in reversed([*_resources(old)]):
        if number in _THUMBNAILS:
            not_kept("previews")
            del block[start:end]
        elif number in _PATHS:
            try:
                for record in range(data.start, data.stop - _RECORD.size + 1, _RECORD.size):
                    _move_knot(block, record, picture)
            except struct.error:  # The numbers reach only 128 times the image's size.
                lost("Photoshop's paths")
                del block[start:end]
    return bytes(block)


def _move_knot(block: bytearray, record: int, picture: Picture) -> None:
    kind, *old = _RECORD.unpack_from(block, record)
    if kind in _KNOTS:
        new = []
        for point in zip(old[::2], old[1::2], strict=True):
            moves = zip(map(picture.move_of, "yx"), point, strict=True)
            places = {move.name: round(_ONE * move.place(n / _ONE)) for move, n in moves}
            new += [places["y"], places["x"]]
        _RECORD.pack_into(block, record, kind, *new)
