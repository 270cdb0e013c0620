"""The tags of a TIFF that describe its image. They are copied, unless a copy would be false.

A tag's bytes are copied as they are, which would break one that points into the old file. An
unknown tag of long integers may do that, so it counts as lost.
"""

import mmap
import struct
from fractions import Fraction
from pathlib import Path

from PIL.ExifTags import IFD, Base
from tifffile import DATATYPE, TiffFile, TiffPage, TiffPageSeries
from tifffile import TiffTag as StoredTag

from anypad._checks import not_kept
from anypad._cli.messages import lost
from anypad._cli.pictures import exif, photoshop
from anypad._cli.pictures.picture import Picture, TiffDetails, TiffTag

DESCRIPTION, XMP, PHOTOSHOP = 270, 700, 34377
OF_MAPS = {
    *("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "GeoKeyDirectoryTag"),
    *("GDAL_NODATA", "GDAL_METADATA", "RPCCoefficientTag"),
}
_POSITION = 286, 287
_EXIF_DIRECTORIES = IFD.Exif, IFD.GPSInfo
_IPTC, _LAYERS = 33723, 37724
# Tags that say how the samples are stored, or that have code of their own.
_HANDLED = {
    *(*range(254, 260), 262, 266, DESCRIPTION, 273, 274, 277, 278, 279, 282, 283, 284, *_POSITION),
    *(288, 289, 292, 293, 296, 297, 305, 317, 320, 322, 323, 324, 325, 330, 338, 339, 347),
    *(*range(512, 522), 529, 530, 531, 532, XMP, 32995, 32996, 32997, 32998, *_EXIF_DIRECTORIES),
    *(PHOTOSHOP, 34675, 50674, 50838, 50839),
}
_EXTREMES = 280, 281, 340, 341  # The least and the greatest sample.
# Tags with offsets or sizes of the old file in them: MetaMorph's, Zeiss's, Photoshop's layers, and
# the private data of DNG.
_BOUND_TO_FILE = 400, 33628, 33629, 33630, 33631, 34412, _LAYERS, IFD.Interop, 50740
_FRACTIONS: dict[int, str] = {DATATYPE.RATIONAL: "I", DATATYPE.SRATIONAL: "i"}
_OF_OFFSETS = DATATYPE.LONG, DATATYPE.LONG8


def _is_georeference(tag: StoredTag) -> bool:
    return tag.name != "Model" and tag.name.startswith(("Geo", "Model", "RPC", "IntergraphMatrix"))


def description(text: str) -> TiffTag:
    return TiffTag(DESCRIPTION, "s", None, text.encode())


def copied(page: TiffPage) -> tuple[tuple[TiffTag, ...], list[str]]:
    """The tags to copy and their names. Reports those that cannot be copied."""
    tags, names = [], []
    for tag in page.tags:
        if tag.code in _HANDLED:
            continue
        name, is_unknown = f"TIFF's {tag.name}", tag.name.isdigit()
        is_pointer = tag.dtype in (DATATYPE.IFD, DATATYPE.IFD8) or tag.code in _BOUND_TO_FILE
        if tag.code in _EXTREMES:
            not_kept(name)
        elif _is_georeference(tag):
            lost("the georeference")
        elif is_pointer or (is_unknown and tag.dtype in _OF_OFFSETS):
            lost("Photoshop's layers" if tag.code == _LAYERS else name)
        else:
            _, _, _, data, _ = tag.astuple()
            tags.append(_raw_tag(tag.code, tag.dtype, tag.count, data, page.parent.byteorder))
            names.append(name)
    return (*tags,), names


def bytes_of(page: TiffPage, code: int) -> bytes | None:
    return page.tags[code].astuple()[3] if code in page.tags else None


def _raw_tag(code: int, kind: int, count: int, data: bytes, byteorder: str) -> TiffTag:
    if kind in _FRACTIONS:  # tifffile miscounts these if it is given their bytes.
        numbers = struct.unpack(f"{byteorder}{2 * count}{_FRACTIONS[kind]}", data)
        return TiffTag(code, kind, count, numbers)
    return TiffTag(code, kind, count, data)


def of_each_page(series: TiffPageSeries) -> tuple[tuple[TiffTag, ...], ...]:
    """The tags and the text of each page, if a later one has any that the first lacks."""
    file, first, pages = series.keyframe.parent, series.keyframe, []
    of_stack = first.description if file.is_ome or file.is_imagej else first.shaped_description
    for frame in series if len(series) > 1 else ():
        assert frame is not None
        page = frame.aspage()
        if bytes_of(page, PHOTOSHOP) not in (None, bytes_of(first, PHOTOSHOP)):
            lost("Photoshop's resources on the pages after the first")
        texts = [
            text for text in (page.description, page.description1) if text and text != of_stack
        ]
        pages.append((*map(description, texts), *copied(page)[0]))
    return (*pages,) if any({*page} - {*pages[0]} for page in pages[1:]) else ()


def check_none_lost(source: Path, target: Path) -> None:
    """Reports the tags of a map that GDAL has left out, since it does not know them."""
    with TiffFile(source) as old, TiffFile(target) as new:
        for tag in old.pages.first.tags:
            is_gdals = tag.name in OF_MAPS or _is_georeference(tag)
            is_handled = tag.code in _HANDLED and tag.code != PHOTOSHOP
            if not (is_gdals or is_handled or tag.code in new.pages.first.tags):
                report = not_kept if tag.code in _EXTREMES else lost
                report(f"TIFF's {tag.name}")


def position_of(page: TiffPage) -> tuple[float, float] | None:
    if not any(code in page.tags for code in _POSITION):
        return None
    ratios = [page.tags.valueof(code, (0, 1)) for code in _POSITION]
    x, y = (numerator / (denominator or 1) for numerator, denominator in ratios)
    return x, y


def moved_position(picture: Picture, details: TiffDetails) -> list[TiffTag]:
    """The image's place on a sheet, as a scanner records it."""
    if details.position is None:
        return []
    tags, resolutions = [], details.options.get("resolution", (1, 1))
    for code, axis, old, resolution in zip(
        _POSITION, "xy", details.position, resolutions, strict=True
    ):
        new = old - picture.before(axis) / (resolution or 1)
        if new < 0 or picture.orientation != 1:  # The tags have no sign.
            not_kept("the place on the page")
            return []
        ratio = Fraction(new).limit_denominator(max(1, int(2**31 / (new + 1))))
        tags.append(TiffTag(code, DATATYPE.RATIONAL, 1, ratio.as_integer_ratio()))
    return tags


def exif_of(file: TiffFile) -> bytes | None:
    """The directories of EXIF that the first page points to, as a block of their own."""
    page = file.pages.first
    if not any(code in page.tags for code in _EXIF_DIRECTORIES):
        return None
    if file.is_bigtiff:
        lost("EXIF")
        return None
    with mmap.mmap(file.filehandle.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        return exif.extracted(stored)


class ExifInTiff:
    """Puts a picture's EXIF into a TIFF.

    The block follows the file's header, so that every offset in it stays true. tifffile writes no
    tag that points to a directory. So each is written under the code before its own, which keeps
    the order, and is changed afterwards.
    """

    def __init__(self, picture: Picture, *, is_bigtiff: bool) -> None:
        if is_bigtiff and picture.exif:
            lost("EXIF")
        block = bytearray(b"" if is_bigtiff else exif.moved(picture) or b"")
        main = exif.Directory(block)
        main.child(IFD.Exif).remove(IFD.Interop)  # It is about JPEG files.
        self.after_header = bytes(block[8:]) + bytes(len(block) % 2)
        self.tags: list[TiffTag] = []
        self.software: bytes | None = None
        self._pointers: list[int] = []
        for code, kind, count, data, _ in main.fields():
            if code in _EXIF_DIRECTORIES:
                if len(data) == 4 and any(main.child(code).fields()):
                    self._pointers.append(code)
                    self.tags.append(TiffTag(code - 1, exif.LONG, 1, data))
            elif code == Base.Software:
                self.software = data.partition(b"\0")[0]
            elif code == DESCRIPTION or code not in _HANDLED:
                self.tags.append(_raw_tag(code, kind, count, data, exif.byte_order(block)))

    def link(self, path: Path) -> None:
        if not self._pointers:
            return
        with TiffFile(path) as file:
            order, tags = file.byteorder, file.pages.first.tags
            entries = {code: tags[code - 1].offset for code in self._pointers}
        with path.open("r+b") as stream:
            for code, entry in entries.items():
                stream.seek(entry)
                stream.write(struct.pack(f"{order}H", code))


def of_photoshop(picture: Picture) -> list[TiffTag]:
    """Photoshop's resources. A TIFF has a tag of its own for the IPTC that a JPEG has in them."""
    resources = photoshop.moved(picture)
    iptc = b"" if picture.tiff else photoshop.iptc_in(resources)
    tags = TiffTag(PHOTOSHOP, "B", None, resources), TiffTag(_IPTC, DATATYPE.UNDEFINED, None, iptc)
    return [tag for tag in tags if tag.value]
