"""EXIF, which is edited where it lies.

A camera's maker notes point into the block, each maker's in its own way. They stay valid only if
nothing in the block moves, and a library that writes the block again moves everything.
"""

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple, Self

from PIL.ExifTags import IFD, Base

from anypad._checks import not_kept
from anypad._cli.pictures.picture import Picture

PREFIX = b"Exif\0\0"  # Before the TIFF header, in a JPEG.
SHORT, LONG = 3, 4
_FORMATS = {SHORT: "H", LONG: "I"}
_ENTRY_BYTES = 12
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8), 1))
_MOST_BYTES = 60_000  # Before the end of a maker note, in a block that a JPEG can hold.
_SUBJECT_AREA, _SUBJECT_LOCATION = 0x9214, 0xA214


class Field(NamedTuple):
    """A tag, with its values as they are stored."""

    tag: int
    kind: int
    length: int
    data: bytes
    start: int = 0  # Of the data, in the block.


class Directory:
    """One directory of tags in TIFF's layout. What a damaged one lacks counts as absent."""

    def __init__(self, block: bytearray | mmap, start: int | None = None) -> None:
        """`start` is its offset in the block. By default it is the first."""
        self._block, self._order = block, byte_order(block)
        self._start = self._number("I", 4) if start is None else start

    def _number(self, form: str, place: int) -> int:
        try:
            return int(struct.unpack_from(self._order + form, self._block, place)[0])
        except struct.error:
            return 0

    @property
    def _end(self) -> int:
        """Where its entries end, and the offset of the next directory lies."""
        count = self._number("H", self._start) if self._start else 0
        return self._start + 2 + _ENTRY_BYTES * count

    @property
    def entries(self) -> dict[int, int]:
        """The offset of each tag's entry, which has the tag, a type, a count and a value."""
        stop = min(self._end, len(self._block) - _ENTRY_BYTES + 1)
        return {self._number("H", at): at for at in range(self._start + 2, stop, _ENTRY_BYTES)}

    def fields(self) -> Iterator[Field]:
        for tag, entry in self.entries.items():
            kind, count = self._number("H", entry + 2), self._number("I", entry + 4)
            size = count * _TYPE_BYTES.get(kind, 0)
            start = self._start_of_values(entry, size)
            if size and start + size <= len(self._block):
                yield Field(tag, kind, count, bytes(self._block[start : start + size]), start)

    def numbers(self, tag: int) -> list[int]:
        """The values of a tag that holds a few whole numbers."""
        entry = self.entries.get(tag)
        if entry is None or (form := _FORMATS.get(self._number("H", entry + 2))) is None:
            return []
        count, size = min(self._number("I", entry + 4), 4), struct.calcsize(f"<{form}")
        start = self._start_of_values(entry, count * size)
        is_whole = start + count * size <= len(self._block)
        return [self._number(form, start + i * size) for i in range(count)] if is_whole else []

    def _start_of_values(self, entry: int, size: int) -> int:
        return entry + 8 if size <= 4 else self._number("I", entry + 8)

    def set_number(self, tag: int, number: int) -> None:
        """Changes a tag that is there. Its type is widened if it must be."""
        if (entry := self.entries.get(tag)) is not None:
            is_short = self._number("H", entry + 2) == SHORT and number < 2**16
            form, kind = ("HIHxx", SHORT) if is_short else ("HII", LONG)
            struct.pack_into(self._order + form, self._block, entry + 2, kind, 1, number)

    def set_shorts(self, tag: int, numbers: list[int]) -> None:
        """Replaces the values of a tag with as many others."""
        entry = self.entries[tag]
        struct.pack_into(self._order + "H", self._block, entry + 2, SHORT)
        start = self._start_of_values(entry, 2 * len(numbers))
        struct.pack_into(f"{self._order}{len(numbers)}H", self._block, start, *numbers)

    def exchange(self, tag: int, other: int) -> None:
        if {tag, other} <= self.entries.keys():
            a, b = (
                slice(self.entries[t] + 2, self.entries[t] + _ENTRY_BYTES) for t in (tag, other)
            )
            self._block[a], self._block[b] = self._block[b], self._block[a]

    def remove(self, tag: int) -> None:
        if (entry := self.entries.get(tag)) is not None:
            end, count = self._end + 4, self._number("H", self._start)
            # The freed bytes stay. Some cameras put a value where the next offset should be.
            self._block[entry : end - _ENTRY_BYTES] = self._block[entry + _ENTRY_BYTES : end]
            struct.pack_into(self._order + "H", self._block, self._start, count - 1)

    def child(self, tag: int) -> Self:
        """The directory that a tag points to, or an empty one."""
        entry = self.entries.get(tag)
        return type(self)(self._block, 0 if entry is None else self._number("I", entry + 8))

    def unlink_next(self) -> Self:
        """Takes the following directory out of the chain, and returns it."""
        start = self._number("I", self._end) if self._start else 0
        if start:
            self._block[self._end : self._end + 4] = bytes(4)
        return type(self)(self._block, start)


def byte_order(block: bytes | bytearray | mmap) -> str:
    return "<" if block[:2] == b"II" else ">"


def extracted(tiff: mmap) -> bytes:
    """The directories of EXIF in a TIFF file, as a block of their own.

    The one on interoperability is about JPEG files, and is left out.
    """
    order, block, main = byte_order(tiff), bytearray(tiff[:8]), Directory(tiff)

    def append(fields: list[Field]) -> int:
        entries = [struct.pack(f"{order}H", len(fields))]
        for tag, kind, count, data, start in fields:
            if len(data) > 4:
                if block[start : start + len(data)] != data:
                    start = len(block)
                    block.extend(data + bytes(len(data) % 2))
                data = struct.pack(f"{order}I", start)
            entries.append(struct.pack(f"{order}HHI4s", tag, kind, count, data))
        start = len(block)
        block.extend(b"".join(entries) + bytes(4))
        return start

    for note in main.child(IFD.Exif).fields():
        end = note.start + len(note.data)
        if note.tag == Base.MakerNote and note.start >= len(block) and end <= _MOST_BYTES:
            block += bytes(note.start - len(block)) + note.data + bytes(end % 2)
    pointers = []
    for tag in IFD.Exif, IFD.GPSInfo:
        if fields := [field for field in main.child(tag).fields() if field.tag != IFD.Interop]:
            pointers.append(Field(tag, LONG, 1, struct.pack(f"{order}I", append(fields))))
    struct.pack_into(f"{order}I", block, 4, append(pointers))
    return bytes(block)


def moved(picture: Picture) -> bytes | None:
    """The picture's EXIF, with its sizes, orientation and subject brought up to date."""
    if picture.exif is None:
        return None
    block = bytearray(picture.exif)
    main = Directory(block)
    camera = main.child(IFD.Exif)
    main.remove(Base.Orientation)
    main.set_number(Base.ImageWidth, picture.size("x"))
    main.set_number(Base.ImageLength, picture.size("y"))
    camera.set_number(Base.ExifImageWidth, picture.size("x"))
    camera.set_number(Base.ExifImageHeight, picture.size("y"))
    if picture.is_turned:
        main.exchange(Base.XResolution, Base.YResolution)
        camera.exchange(Base.FocalPlaneXResolution, Base.FocalPlaneYResolution)
    for tag in _SUBJECT_AREA, _SUBJECT_LOCATION:
        _move_subject(camera, tag, picture)
    _erase_thumbnail(block, main.unlink_next())
    return bytes(block)


def _move_subject(camera: Directory, tag: int, picture: Picture) -> None:
    """The tag holds a centre, and then a diameter, or a width and a height, or nothing."""
    numbers = camera.numbers(tag)
    if len(numbers) < 2:
        return
    x, y, *size = numbers
    x, y = picture.move_of("x").pixel(x), picture.move_of("y").pixel(y)
    if picture.is_turned:
        x, y, size = y, x, size[::-1]
    if 0 <= x < picture.size("x") and 0 <= y < picture.size("y") and max(x, y, *size) < 2**16:
        camera.set_shorts(tag, [x, y, *size])
    else:
        camera.remove(tag)
        not_kept("EXIF's subject area")


def _erase_thumbnail(block: bytearray, thumbnail: Directory) -> None:
    """Its bytes go too, since they would show what a crop has taken away."""
    starts = thumbnail.numbers(Base.JpegIFOffset)
    lengths = thumbnail.numbers(Base.JpegIFByteCount)
    for start, length in zip(starts, lengths, strict=False):
        old = slice(start, start + length)
        if block[old].startswith(b"\xff\xd8"):
            block[old] = bytes(len(block[old]))
            not_kept("previews")
