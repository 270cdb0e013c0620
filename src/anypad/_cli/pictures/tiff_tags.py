"""The tags of a TIFF that describe its image. They are copied, unless a copy would be false.

A tag's bytes are copied as they are, which would break one that points into the old file. An
unknown tag of long integers may do that, so it counts as lost. EXIF's pointers are written anew.
"""

import struct
from fractions import Fraction
from pathlib import Path

from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import DATATYPE, TiffFile, TiffPage, TiffPageSeries
from tifffile import TiffTag as StoredTag

from anypad._checks import not_kept
from anypad._cli.messages import lost
from anypad._cli.pictures import exif
from anypad._cli.pictures.picture import Picture, TiffDetails, TiffTag

DESCRIPTION, XMP, PHOTOSHOP = 270, 700, 34377
OF_MAPS = {
    *("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag", "GeoKeyDirectoryTag"),
    *("GDAL_NODATA", "GDAL_METADATA", "RPCCoefficientTag"),
}
_POSITION = 286, 287
_EXIF_DIRECTORIES = IFD.Exif, IFD.GPSInfo
_EXIF_TEXTS = Base.Make, Base.Model, Base.Artist, Base.Copyright, Base.DateTime
# Tags that say how the samples are stored, or that have code of their own.
_HANDLED = {
    *(*range(254, 260), 262, 266, DESCRIPTION, 273, 274, 277, 278, 279, 282, 283, 284, *_POSITION),
    *(288, 289, 292, 293, 296, 297, 305, 317, 320, 322, 323, 324, 325, 330, 338, 339, 347),
    *(*range(512, 522), 529, 530, 531, 532, XMP, 32995, 32996, 32997, 32998, *_EXIF_DIRECTORIES),
    *(34675, 50674, 50838, 50839),
}
_EXTREMES = 280, 281, 340, 341  # The least and the greatest sample.
# Tags with offsets or sizes of the old file in them: MetaMorph's, Zeiss's, Photoshop's layers, and
# the private data of DNG.
_BOUND_TO_FILE = 400, 33628, 33629, 33630, 33631, 34412, 37724, IFD.Interop, 50740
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
            lost(name)
        else:
            tags.append(_copy_of(tag, page.parent.byteorder))
            names.append(name)
    return (*tags,), names


def _copy_of(tag: StoredTag, byteorder: str) -> TiffTag:
    _, _, _, data, _ = tag.astuple()
    if tag.dtype in _FRACTIONS:  # tifffile miscounts these if it is given their bytes.
        data = struct.unpack(f"{byteorder}{2 * tag.count}{_FRACTIONS[tag.dtype]}", data)
    return TiffTag(tag.code, tag.dtype, tag.count, data)


def of_each_page(series: TiffPageSeries) -> tuple[tuple[TiffTag, ...], ...]:
    """The tags and the text of each page, if a later one has any that the first lacks."""
    file, first, pages = series.keyframe.parent, series.keyframe, []
    of_stack = first.description if file.is_ome or file.is_imagej else first.shaped_description
    for frame in series if len(series) > 1 else ():
        assert frame is not None
        page = frame.aspage()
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
            if not (is_gdals or tag.code in _HANDLED or tag.code in new.pages.first.tags):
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
    stored, block = Image.Exif(), Image.Exif()
    with open(file.filehandle.path, "rb") as stream:
        stored.load_from_fp(stream)
        block.update(_directories(stored))
    return block.tobytes().removeprefix(exif.PREFIX)


def _directories(tags: Image.Exif) -> dict[int, dict[int, object]]:
    """EXIF's own directories. The one on interoperability is about JPEG files, and is left out."""
    return {
        code: {tag: value for tag, value in tags.get_ifd(code).items() if tag != IFD.Interop}
        for code in _EXIF_DIRECTORIES
        if code in tags
    }


class ExifInTiff:
    """Puts a picture's EXIF into a TIFF.

    tifffile writes no tag that points to a directory. So each is written under the code before its
    own, which keeps the order, and is changed once its directory lies at the end of the file.
    """

    def __init__(self, picture: Picture, *, is_bigtiff: bool) -> None:
        tags = Image.Exif()
        if is_bigtiff and picture.exif:
            lost("EXIF")
        elif block := exif.moved(picture):
            tags.load(block)
        self._directories = _directories(tags)
        texts = {code: tags[code] for code in _EXIF_TEXTS if isinstance(tags.get(code), str)}
        self.tags = [
            TiffTag(code, "s", None, text.encode("latin-1")) for code, text in texts.items()
        ]
        if isinstance(text := tags.get(DESCRIPTION), str):
            self.tags.append(TiffTag(DESCRIPTION, "s", None, text.encode("latin-1")))
        self.tags += [TiffTag(code - 1, exif.LONG, 1, 0) for code in self._directories]

    def append_to(self, path: Path) -> None:
        if not self._directories:
            return
        with TiffFile(path) as file:
            order, tags = file.byteorder, file.pages.first.tags
            entries = {code: tags[code - 1].offset for code in self._directories}
        with path.open("r+b") as stream:
            header = stream.read(8)
            for code, values in self._directories.items():
                directory = ImageFileDirectory_v2(header, group=code)
                directory.update(values)
                stream.write(bytes(stream.seek(0, 2) % 2))  # A directory starts on a word.
                start = stream.tell()
                stream.write(directory.tobytes(start))
                stream.seek(entries[code])
                stream.write(struct.pack(f"{order}HHII", code, exif.LONG, 1, start))
