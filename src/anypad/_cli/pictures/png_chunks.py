"""The chunks of a PNG file. Pillow keeps few of those that describe the image."""

import struct
import zlib
from collections.abc import Iterator
from typing import TypeAlias

from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.pictures.picture import Picture

Chunk: TypeAlias = tuple[bytes, bytes]  # Its name and its data.

_SIGNATURE_BYTES = 8
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # In a pixel, by colour type.
_READ_BY_PILLOW = b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"iCCP", b"eXIf", b"pHYs"
_OF_COLOUR = b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"pCAL", b"sCAL", b"tIME"
_OF_SAMPLES = b"sBIT", b"bKGD"  # These hold only for one bit depth and colour type.
_XMP = b"XML:com.adobe.xmp\0"
_TEXT = b"tEXt", b"zTXt", b"iTXt"
_CODED = _XMP, b"Raw profile type exif\0"  # Texts that hold metadata, and are read as that.
_INFLATE_BYTES = 1 << 14


def chunks_of(data: bytes) -> Iterator[Chunk]:
    start, name = _SIGNATURE_BYTES, b""
    while name != b"IEND" and start + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        yield name, data[start + 8 : start + 8 + length]
        start += length + 12


def check_whole(chunks: list[Chunk]) -> None:
    """Refuses a PNG with less pixel data than it declares. Pillow would leave those rows black."""
    width, height, bits, colour_type = struct.unpack_from(">IIBB", chunks[0][1])
    size = height * -(-width * bits * _SAMPLES[colour_type] // 8)
    stream = b"".join(data for name, data in chunks if name == b"IDAT")
    limits.check_declared((height, width), size, len(stream) * limits.DEFLATE)
    inflater, lacking = zlib.decompressobj(), size + height  # Each row names its filter.
    for start in range(0, len(stream), _INFLATE_BYTES):
        lacking -= len(inflater.decompress(stream[start : start + _INFLATE_BYTES]))
        if lacking <= 0:
            return
    raise ValueError("it is cut short")


def describing(chunks: list[Chunk]) -> list[Chunk]:
    """The metadata chunks to copy to the output. Warns of those that must be dropped.

    By PNG's rule, a chunk is safe to copy if its name ends in a lower-case letter.
    """
    others = [c for c in chunks if c[0] not in _READ_BY_PILLOW and not c[1].startswith(_CODED)]
    kept = [c for c in others if c[0] in _OF_COLOUR + _OF_SAMPLES or c[0][3:].islower()]
    not_kept(*[title(chunk) for chunk in others if chunk not in kept])
    return kept


def without_text(data: bytes) -> bytes:
    """Pillow takes a text whose key is "dpi", say, for the image's resolution."""
    parts, start = [data[:_SIGNATURE_BYTES]], _SIGNATURE_BYTES
    for name, content in chunks_of(data):
        if name not in _TEXT or content.startswith(_CODED):
            parts.append(data[start : start + len(content) + 12])
        start += len(content) + 12
    return b"".join(parts)


def title(chunk: Chunk) -> str:
    return f"PNG's {chunk[0].decode('latin-1')}"


def with_metadata(encoded: bytes, picture: Picture, more: list[Chunk]) -> bytes:
    """A PNG file, with `more` and the picture's own chunks put before its pixels."""
    header, *rest = chunks_of(encoded)
    own = []
    for name, data in picture.info.get("chunks", []):
        if name == b"oFFs" and data[8:] == b"\0":  # The place on a page, in pixels.
            x, y = struct.unpack_from(">ii", data)
            own.append(
                (name, struct.pack(">iix", x - picture.widths("x")[0], y - picture.widths("y")[0]))
            )
        elif name == b"oFFs" or (
            name in _OF_SAMPLES and header[1][8:10] != picture.info["samples"]
        ):
            not_kept(title((name, data)))
        else:
            own.append((name, data))
    if "xmp" in picture.info:
        own.append((b"iTXt", _XMP + bytes(4) + picture.current_xmp()))
    if "aspect" in picture.info:
        own.append((b"pHYs", struct.pack(">IIx", *picture.info["aspect"])))
    first = [name for name, _ in rest].index(b"IDAT")
    late = [chunk for chunk in own if chunk[0] == b"bKGD"]  # It must follow the palette.
    early = [chunk for chunk in own + more if chunk not in late]
    return encoded[:_SIGNATURE_BYTES] + b"".join(
        struct.pack(">I", len(data))
        + name
        + data
        + struct.pack(">I", zlib.crc32(data, zlib.crc32(name)))
        for name, data in [header, *early, *rest[:first], *late, *rest[first:]]
    )
