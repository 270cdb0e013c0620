"""What a JPEG file holds beside its image: segments before it, and attachments after it.

A phone attaches a gain map for HDR, depth maps, previews or a short video. An index in the
multi-picture format (MPF) lists the attached images by their offsets. A map is stretched over the
whole image, so it is padded too. A video is found from the end of the file, so it is only copied.
"""

import io
import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from anypad._backends.packed import pad_plain
from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.messages import lost
from anypad._cli.pictures import exif, photoshop, xmp
from anypad._cli.pictures.picture import Attachment, JpegDetails, Picture
from anypad._spec.modes.copying import Constant
from anypad._spec.named import with_modes

_APP0, _APP2, _APP11, _APP13, _APP14, _APP15, _END = 0xE0, 0xE2, 0xEB, 0xED, 0xEE, 0xEF, 0xD9
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # Those that have a length, and the end.
_WRITTEN_BY_PILLOW = b"JFIF", b"Exif", b"ICC_PROFILE", b"http://ns.adobe.com/xap/"
_INDEX, _PHOTOSHOP = b"MPF\0", b"Photoshop 3.0\0"
_INDEX_ENTRIES, _INDEX_ENTRY = 0xB002, "IIIxxxx"  # Each has attributes, a length and an offset.
_PRIMARY = 0x20030000
_PREVIEW, _OTHER_VIEW = 1, 2  # Classes of image, in the second byte of the attributes.


class _Segment(NamedTuple):
    marker: int
    start: int  # Of its data, in the file.
    data: bytes

    def framed(self) -> bytes:
        return struct.pack(">BBH", 0xFF, self.marker, len(self.data) + 2) + self.data


def _segments(file: bytes) -> Iterator[_Segment]:
    """Each segment of the first image. The last is its end, unless the file lacks that."""
    start = 0
    while found := _MARKER.search(file, start):
        marker, start = file[found.end() - 1], found.end()
        if marker == _END:
            yield _Segment(marker, start, b"")
            return
        length = int.from_bytes(file[start : start + 2], "big")
        yield _Segment(marker, start + 2, file[start + 2 : start + length])
        start += length


def _is_metadata(segment: _Segment) -> bool:
    return _APP0 <= segment.marker <= _APP15


def _encoder_options(image: JpegImageFile) -> dict[str, object]:
    return {
        "qtables": image.quantization,
        "subsampling": get_sampling(image),
        "progressive": "progressive" in image.info,
    }


def with_details(picture: Picture, file: bytes, image: JpegImageFile) -> Picture:
    """The picture, with all of its file that a JPEG output copies."""
    names, copied, resources, index = [], [], [], None
    segments = [*_segments(file)]
    is_signed = any(each.marker == _APP11 and b"c2pa" in each.data[:64] for each in segments)
    for segment in filter(_is_metadata, segments):
        if segment.data.startswith(_INDEX):
            index = segment
        elif segment.data.startswith(b"JFXX"):
            not_kept("previews")
        elif segment.marker == _APP11 and is_signed:
            not_kept("the content credentials, which sign the old pixels")
        elif segment.marker == _APP11 and segment.data.startswith(b"JP"):
            lost("the layers of JPEG XT")
        elif segment.data.startswith(_PHOTOSHOP):
            resources.append(segment.data.removeprefix(_PHOTOSHOP))
        elif segment.marker == _APP14 and segment.data.startswith(b"Adobe"):
            continue  # It says how the old colours were encoded.
        elif not segment.data.startswith(_WRITTEN_BY_PILLOW):
            copied.append(segment.framed())
            names.append(f"JPEG's APP{segment.marker - _APP0}")
    end = segments[-1].start if segments[-1].marker == _END else len(file)
    attachments = [*_attachments(file, end, index)]
    if any(each.kind is not None for each in attachments):
        names.append("the gain map or other attached images")
    if any(each.kind is None and each.data.strip(b"\0") for each in attachments):
        names.append("what follows the image, such as a motion photo's video")
    luma_step = float(np.mean(next(iter(image.quantization.values()))))
    details = JpegDetails(_encoder_options(image), b"".join(copied), attachments, luma_step)
    return picture._replace(
        jpeg=details,
        is_lossy=True,
        comment=image.info.get("comment") or None,
        photoshop=b"".join(resources) or None,
        only_in_format=(*names,),
    )


def _attachments(file: bytes, start: int, index: _Segment | None) -> Iterator[Attachment]:
    """Cuts the file from `start` on into the images that are listed, and what lies between."""
    for offset, length, kind in sorted(_listed(index)) if index else ():
        image = file[offset : offset + length]
        if offset < start or not image.startswith(b"\xff\xd8"):
            continue  # An editor has left the index behind, and dropped or moved the image.
        if offset > start:
            yield Attachment(file[start:offset])
        start, image_class = offset + length, kind >> 16 & 0xFF
        if image_class == _PREVIEW:
            not_kept("previews")
        elif image_class == _OTHER_VIEW:
            lost("its other views, such as the second of a stereo pair")
        else:
            yield Attachment(image, kind)
    if start < len(file):
        yield Attachment(file[start:])


def _listed(index: _Segment) -> Iterator[tuple[int, int, int]]:
    """The place in the file, the length and the attributes of each image but the first."""
    block = index.data.removeprefix(_INDEX)
    order = exif.byte_order(block)
    entry = exif.Directory(bytearray(block)).entries.get(_INDEX_ENTRIES)
    if entry is not None:
        size, start = struct.unpack_from(f"{order}II", block, entry + 4)
        entries = block[start : start + size]
        whole = entries[: len(entries) // 16 * 16]
        for kind, length, offset in struct.iter_unpack(order + _INDEX_ENTRY, whole[16:]):
            yield index.start + len(_INDEX) + offset, length, kind


def other_segments(picture: Picture) -> bytes:
    """Those that Pillow does not write: the copied ones, and Photoshop's."""
    block, size = photoshop.moved(picture), 0xFFFF - 2 - len(_PHOTOSHOP)
    parts = [_PHOTOSHOP + block[start : start + size] for start in range(0, len(block), size)]
    copied = picture.jpeg.segments if picture.jpeg else b""
    return copied + b"".join(_Segment(_APP13, 0, part).framed() for part in parts)


def padded_attachments(picture: Picture) -> list[Attachment]:
    attachments = picture.jpeg.attachments if picture.jpeg else []
    return [
        each if each.kind is None else each._replace(data=_padded_map(each.data, picture))
        for each in attachments
    ]


def _padded_map(file: bytes, picture: Picture) -> bytes:
    """Pads an attached image as the picture was padded, and keeps the scale between the two."""
    image = JpegImageFile(io.BytesIO(file))
    limits.check_declared(image.size[::-1], image.width * image.height * len(image.getbands()))
    x, y = picture.move_of("x"), picture.move_of("y")
    scale = image.width / x.old_size
    if abs(image.height - scale * y.old_size) > 1 + image.height / 50:
        return file  # With another shape, it is no map of the picture.
    # A border need not be a whole number of the map's cells, so it is added at the picture's size.
    stretched = image.resize((x.old_size, y.old_size), Image.Resampling.NEAREST)
    cells = Picture(np.asarray(stretched), image.mode, 8).upright(picture.orientation).pixels
    level = _level_of_no_gain(image.info.get("xmp", b"").decode("latin-1"))
    paddings = {"yx".index(name): padding for name, padding in picture.paddings.items()}
    cells = pad_plain(cells, with_modes(paddings, lambda m: m.plain_copy(level) or Constant(level)))
    width, height = picture.size("x"), picture.size("y")
    padded = Image.frombytes(image.mode, (width, height), cells.tobytes())
    size = max(1, round(width * scale)), max(1, round(height * scale))
    segments = [each for each in _segments(file) if _is_metadata(each)]
    extra = [each.framed() for each in segments if not each.data.startswith((b"JFIF", b"Adobe"))]
    written = io.BytesIO()
    padded.resize(size, Image.Resampling.BOX).save(
        written, "JPEG", extra=b"".join(extra), **_encoder_options(image)
    )
    return written.getvalue()


def _level_of_no_gain(packet: str) -> int:
    """The level of a gain map that leaves a pixel as it is. Most maps start there."""
    low = float(xmp.value_of(packet, "hdrgm:GainMapMin") or 0)
    high = float(xmp.value_of(packet, "hdrgm:GainMapMax") or 0)
    gamma = float(xmp.value_of(packet, "hdrgm:Gamma") or 1)
    return round(255 * math.pow(low / (low - high), gamma)) if low < 0 < high else 0


def assembled(image: bytes, attachments: list[Attachment], picture: Picture) -> bytes:
    """An encoded image, with its pixels' shape, its attachments and their index."""
    if picture.aspect and image[6:11] == b"JFIF\0":
        shrinkage = max(1, max(picture.aspect) / 0xFFFF)
        density = struct.pack(">BHH", 0, *[round(n / shrinkage) for n in picture.aspect])
        image = image[:13] + density + image[18:]
    count = 1 + sum(each.kind is not None for each in attachments)
    if count > 1:
        place = next(each.start for each in _segments(image) if not _is_metadata(each)) - 4
        blank = _index([bytes(16)] * count)
        origin, end = place + 4 + len(_INDEX), len(image) + len(blank)
        entries = [struct.pack(f">{_INDEX_ENTRY}", _PRIMARY, end, 0)]
        for data, kind in attachments:
            if kind is not None:
                entries.append(struct.pack(f">{_INDEX_ENTRY}", kind, len(data), end - origin))
            end += len(data)
        image = image[:place] + _index(entries) + image[place:]
    return image + b"".join(each.data for each in attachments)


def _index(entries: list[bytes]) -> bytes:
    """The segment: a TIFF header, a directory of three tags, and then the entries."""
    undefined, table = 7, b"".join(entries)
    directory = [
        struct.pack(">4sIH", b"MM\0*", 8, 3),
        struct.pack(">HHI4s", 0xB000, undefined, 4, b"0100"),  # The version.
        struct.pack(">HHII", 0xB001, exif.LONG, 1, len(entries)),
        struct.pack(">HHII", _INDEX_ENTRIES, undefined, len(table), 50),
        bytes(4),  # No directory follows.
    ]
    return _Segment(_APP2, 0, _INDEX + b"".join(directory) + table).framed()
