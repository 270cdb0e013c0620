"""The chunks of a PNG file. Pillow keeps few of those that describe the image."""

import struct
import zlib
from collections.abc import Iterator

from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.messages import lost
from anypad._cli.pictures.picture import Chunk, Picture, PngDetails

_SIGNATURE_BYTES = 8
_FRAME_BYTES = 12  # Around the data of a chunk: its length, its name and its checksum.
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # In a pixel, by colour type.
_READ_BY_PILLOW = b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"iCCP", b"eXIf", b"pHYs"
_OF_COLOUR = b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"pCAL", b"sCAL", b"tIME"
_OF_SAMPLES = b"sBIT", b"bKGD"  # These hold only for one bit depth and colour type.
_XMP = b"XML:com.adobe.xmp\0"
_TEXT = b"tEXt", b"zTXt", b"iTXt"
_CODED = _XMP, b"Raw profile type exif\0"  # Texts that hold metadata, and are read as that.
_MICROMETRES_PER_INCH = 25_400
_INFLATE_BYTES = 1 << 14


def chunks_of(data: bytes) -> Iterator[Chunk]:
    start, name = _SIGNATURE_BYTES, b""
    while name != b"IEND" and start + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        yield Chunk(name, data[start + 8 : start + 8 + length])
        start += length + _FRAME_BYTES


def check_whole(chunks: list[Chunk]) -> None:
    """Refuses a PNG with less pixel data than it declares. Pillow would leave those rows black."""
    width, height, bits, colour_type = struct.unpack_from(">IIBB", chunks[0].data)
    size = height * -(-width * bits * _SAMPLES[colour_type] // 8)
    stream = b"".join(data for name, data in chunks if name == b"IDAT")
    limits.check_declared((height, width), size, len(stream) * limits.DEFLATE)
    inflater, lacking = zlib.decompressobj(), size + height  # Each row names its filter.
    for start in range(0, len(stream), _INFLATE_BYTES):
        lacking -= len(inflater.decompress(stream[start : start + _INFLATE_BYTES]))
        if lacking <= 0:
            return
    raise ValueError("it is cut short")


def details_of(data: bytes, chunks: list[Chunk]) -> PngDetails:
    """What a PNG output copies. Warns of the chunks that PNG forbids an editor to copy."""
    kept = []
    for chunk in chunks:
        if chunk.name in _READ_BY_PILLOW or chunk.data.startswith(_CODED):
            continue
        is_safe_to_copy = chunk.name[3:].islower()  # Any other may depend on the old pixels.
        if is_safe_to_copy or chunk.name in _OF_COLOUR + _OF_SAMPLES:
            kept.append(chunk)
        else:
            not_kept(title(chunk))
    end = _SIGNATURE_BYTES + sum(len(chunk.data) + _FRAME_BYTES for chunk in chunks)
    return PngDetails(kept, _sample_type(chunks[0]), trailer=data[end:])


def _sample_type(header: Chunk) -> bytes:
    return header.data[8:10]


def without_text(data: bytes) -> bytes:
    """Pillow takes a text whose key is "dpi", say, for the image's resolution."""
    parts, start = [data[:_SIGNATURE_BYTES]], _SIGNATURE_BYTES
    for name, content in chunks_of(data):
        if name not in _TEXT or content.startswith(_CODED):
            parts.append(data[start : start + len(content) + _FRAME_BYTES])
        start += len(content) + _FRAME_BYTES
    return b"".join(parts)


def title(chunk: Chunk) -> str:
    return f"PNG's {chunk.name.decode('latin-1')}"


def with_metadata(encoded: bytes, picture: Picture, xmp: bytes | None, more: list[Chunk]) -> bytes:
    """A PNG file, with the picture's own chunks, its XMP and `more` put before its pixels."""
    header, *rest = chunks_of(encoded)
    added = [*_copied(picture, header)]
    if xmp:
        added.append(Chunk(b"iTXt", _XMP + bytes(4) + xmp))
    if picture.comment:
        added.append(Chunk(b"tEXt", b"Comment\0" + picture.comment.replace(b"\0", b"")))
    if picture.aspect:
        added.append(Chunk(b"pHYs", struct.pack(">IIx", *map(round, picture.aspect))))
    first = [chunk.name for chunk in rest].index(b"IDAT")
    late = [chunk for chunk in added if chunk.name == b"bKGD"]  # It must follow the palette.
    early = [chunk for chunk in added + more if chunk not in late]
    chunks = header, *early, *rest[:first], *late, *rest[first:]
    trailer = picture.png.trailer if picture.png else b""
    return encoded[:_SIGNATURE_BYTES] + b"".join(map(_framed, chunks)) + trailer


def _copied(picture: Picture, header: Chunk) -> Iterator[Chunk]:
    if picture.png is None:
        return
    for chunk in picture.png.chunks:
        if chunk.name == b"oFFs":
            yield from _moved_offset(chunk, picture)
        elif chunk.name in _OF_SAMPLES and _sample_type(header) != picture.png.sample_type:
            not_kept(title(chunk))
        else:
            yield chunk


def _moved_offset(chunk: Chunk, picture: Picture) -> Iterator[Chunk]:
    """The image's place on a page, which is in pixels or else in micrometres."""
    x, y, is_metric = struct.unpack(">iiB", chunk.data)
    left, top = float(picture.before("x")), float(picture.before("y"))
    if is_metric and (left or top):
        if picture.dpi is None:
            lost("the place on the page")
            return
        across, down = picture.dpi
        left, top = left * _MICROMETRES_PER_INCH / across, top * _MICROMETRES_PER_INCH / down
    yield Chunk(chunk.name, struct.pack(">iiB", round(x - left), round(y - top), is_metric))


def _framed(chunk: Chunk) -> bytes:
    body = chunk.name + chunk.data
    return struct.pack(">I", len(chunk.data)) + body + struct.pack(">I", zlib.crc32(body))
