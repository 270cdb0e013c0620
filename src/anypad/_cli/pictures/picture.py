"""An image apart from any file format, and how it is padded.

A reader turns the samples upright, so that the flags mean the sides that the user sees. Metadata
stays as it was stored, and the writer moves the places in it by `Picture.move_of`. A constant fill
is converted to the picture's channels or palette.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageColor

from anypad._api.padding import pad
from anypad._backends.packed import AxisPaddings, pad_packed
from anypad._checks import not_kept
from anypad._cli import limits
from anypad._cli.flags import Fill, Flags
from anypad._packing import Packing
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING, Constant
from anypad._spec.named import Padding, with_modes
from anypad._types import Pair, Shape

BLANKS = "nodata", "transparent"
_OPAQUE = 0xFFFF  # In a palette.

# EXIF's orientations that exchange rows and columns, and those that then reverse x or y.
_TURNED = 5, 6, 7, 8
_REVERSED = {"x": (2, 3, 6, 7), "y": (3, 4, 7, 8)}
_TITLES = {
    "icc_profile": "the colour profile",
    "dpi": "the resolution",
    "exif": "EXIF",
    "xmp": "XMP",
    "comment": "the comment",
    "photoshop": "IPTC or Photoshop's resources",
}


class Chunk(NamedTuple):
    """One part of a PNG file."""

    name: bytes
    data: bytes


class PngDetails(NamedTuple):
    chunks: list[Chunk]  # Those that describe the image.
    sample_type: bytes  # The header's bit depth and colour type.
    trailer: bytes  # What follows the last chunk.
    key: np.ndarray | None = None  # The transparent colour, which the pixels hold as alpha.


class Attachment(NamedTuple):
    """A stretch of what follows the image in a JPEG file."""

    data: bytes
    kind: int | None = None  # Its attributes in the file's index of images, if that lists it.


class JpegDetails(NamedTuple):
    options: dict[str, object]  # With which Pillow encodes it as it was.
    segments: bytes  # Those that Pillow would not write again, with their markers.
    attachments: list[Attachment]
    luma_step: float  # The mean of the first quantisation table.


class TiffTag(NamedTuple):
    """An entry of tifffile's `extratags`."""

    code: int
    dtype: int | str
    length: int | None
    value: object
    is_for_first_page: bool = True


class TiffDetails(NamedTuple):
    options: dict[str, Any]  # With which tifffile stores it as it was.
    tags: tuple[TiffTag, ...] = ()  # Those that are copied.
    page_tags: tuple[tuple[TiffTag, ...], ...] = ()  # The same for each page, if they differ.
    position: tuple[float, float] | None = None  # On a sheet: x and y, in the resolution's unit.
    text: str = ""  # A description that is none of the three below.
    ome: str | None = None
    imagej: str | None = None
    imagej_metadata: Mapping[str, Any] = MappingProxyType({})
    shaped: dict[str, Any] | None = None  # tifffile's own description.
    stored_shape: Shape = ()
    has_corel_alpha: bool = False


class AxisMove(NamedTuple):
    """Where one axis of the stored input lies in the upright, padded picture."""

    name: str  # "x" or "y", in the picture.
    is_reversed: bool
    old_size: int
    new_size: int
    before: int

    def pixel(self, index: int) -> int:
        return self.before + (self.old_size - 1 - index if self.is_reversed else index)

    def place(self, fraction: float) -> float:
        """A place that is given as a fraction of the axis."""
        upright = 1 - fraction if self.is_reversed else fraction
        return (self.before + upright * self.old_size) / self.new_size

    def length(self, fraction: float) -> float:
        return fraction * self.old_size / self.new_size


class Picture(NamedTuple):
    pixels: np.ndarray  # Any axes of a stack, then rows, columns, and samples if there are several.
    mode: str  # Pillow's name for the channels, at any depth. Empty if only a TIFF holds them.
    bits: int
    palette: np.ndarray | None = None  # Rows of RGBA, in 16 bits.
    stack: str = ""  # A letter for each axis before the rows, such as "tzc".
    is_negative: bool = False  # Zero is white, as in a scan.
    is_lossy: bool = False
    premultiplied_mode: str = ""  # "LA" or "RGBA", if a TIFF's colours are multiplied by alpha.

    # Metadata that several formats hold.
    icc_profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    aspect: tuple[float, float] | None = None  # A resolution with no unit, so a pixel's shape.
    exif: bytes | None = None  # From its TIFF header on.
    xmp: bytes | None = None
    comment: bytes | None = None
    photoshop: bytes | None = None  # Its resources, among which a JPEG has its IPTC.

    # Metadata that only the input's own format holds, and its names for a warning.
    png: PngDetails | None = None
    jpeg: JpegDetails | None = None
    tiff: TiffDetails | None = None
    format: str = ""
    only_in_format: tuple[str, ...] = ()

    # What was done to it.
    orientation: int = 1  # As EXIF numbers it. The pixels were stored so, and are upright now.
    paddings: Mapping[str, Padding] = MappingProxyType({})

    @property
    def stack_shape(self) -> Shape:
        return self.pixels.shape[: len(self.stack)]

    @property
    def channels(self) -> int:
        return self.pixels.shape[-1] if self.pixels.ndim > len(self.stack) + 2 else 1

    @property
    def has_clear_colours(self) -> bool:
        return self.palette is not None and bool((self.palette[:, 3] < _OPAQUE).any())

    @property
    def is_turned(self) -> bool:
        return self.orientation in _TURNED

    @property
    def is_moved(self) -> bool:
        """True if a pixel's place, counted from the top left, is not what it was in the file."""
        return self.orientation != 1 or any(self.before(axis) for axis in "yx")

    def warn_of(self, *fields: str) -> None:
        """Names those of these fields that it has, since the output's format has no such thing."""
        not_kept(*[_TITLES[field] for field in fields if getattr(self, field)])

    def size(self, axis: str) -> int:
        return int(self.pixels.shape[f"{self.stack}yx".index(axis)])

    def widths(self, axis: str) -> Pair:
        return self.paddings[axis].widths if axis in self.paddings else (0, 0)

    def before(self, axis: str) -> int:
        return self.widths(axis)[0]

    def old_size(self, axis: str) -> int:
        return self.size(axis) - sum(self.widths(axis))

    def old_pages(self) -> np.ndarray:
        """For each page, its index among the input's pages, or -1 if it is new."""
        old_shape = [self.old_size(axis) for axis in self.stack]
        pages = np.arange(np.prod(old_shape, dtype=int)).reshape(old_shape)
        if self.stack:
            pages = pad(pages, [self.widths(axis) for axis in self.stack], value=-1)
        return pages.ravel()

    def move_of(self, stored_axis: str) -> AxisMove:
        name = {"x": "y", "y": "x"}[stored_axis] if self.is_turned else stored_axis
        is_reversed = self.orientation in _REVERSED[name]
        return AxisMove(name, is_reversed, self.old_size(name), self.size(name), self.before(name))

    def upright(self, orientation: int) -> Self:
        """The picture as it is displayed, given the EXIF orientation that it is stored in."""
        pixels, dpi, aspect, rows = self.pixels, self.dpi, self.aspect, len(self.stack)
        if orientation in _TURNED:
            pixels = pixels.swapaxes(rows, rows + 1)
            dpi, aspect = dpi and dpi[::-1], aspect and aspect[::-1]
        if orientation in _REVERSED["x"]:
            pixels = np.flip(pixels, rows + 1)
        if orientation in _REVERSED["y"]:
            pixels = np.flip(pixels, rows)
        orientation = orientation if orientation in range(1, 9) else 1
        return self._replace(pixels=pixels, dpi=dpi, aspect=aspect, orientation=orientation)

    def with_alpha(self) -> Self:
        """A plain grey or RGB picture with an opaque alpha channel. Any other is as it was."""
        tiff = self.tiff
        is_measured = self.stack or (tiff and (tiff.ome or tiff.imagej))
        if is_measured or self.mode not in ("L", "RGB") or self.bits not in (8, 16):
            return self
        alpha = np.full(self.pixels.shape[:2], np.iinfo(self.pixels.dtype).max, self.pixels.dtype)
        if tiff:
            tiff = tiff._replace(options=tiff.options | {"extrasamples": ("unassalpha",)})
        return self._replace(
            pixels=np.dstack([self.pixels, alpha]), mode=f"{self.mode}A", tiff=tiff
        )

    def with_straight_alpha(self) -> Self:
        """Undoes a TIFF's premultiplied alpha, which no other format has."""
        if not self.premultiplied_mode or self.pixels.dtype.kind != "u":
            return self
        full, alpha = 2**self.bits - 1, self.pixels[..., -1:]
        pixels = self.pixels.copy()
        pixels[..., :-1] = np.minimum(pixels[..., :-1] / np.maximum(alpha, 1) * full + 0.5, full)
        return self._replace(pixels=pixels, mode=self.premultiplied_mode, premultiplied_mode="")


class PaddedPicture(NamedTuple):
    picture: Picture
    is_unpacked: bool  # Its packing could not hold the border, so its samples are floats.
    paddings: AxisPaddings  # With the fills as they were typed.


def pad_picture(picture: Picture, flags: Flags, source: Path, packing: Packing) -> PaddedPicture:
    pixels, names = picture.pixels, (*picture.stack, "y", "x")
    fill, plane = _fill(picture, flags, source, packing), [[len(names) - 2], [len(names) - 1]]
    paddings = flags.paddings(pixels.shape[: len(names)], fill, names, plane, is_plane=True)
    limits.check_result(pixels, paddings, source)
    palette = None if picture.palette is None else picture.palette.tolist()

    def in_samples(mode: Mode) -> Mode:
        if palette and not mode.only_copies:
            raise ValueError(
                f"{source} has a palette, so mode {mode.name!r} cannot compute with its pixels"
            )
        if not isinstance(mode, Constant):
            return mode
        is_nan = mode.value != mode.value
        if packing.markers and (mode.value is None or is_nan):
            return MISSING
        return Constant(_index(palette, mode.value) if palette else _colour(picture, mode.value))

    pixels, new_packing = pad_packed(pixels, packing, with_modes(paddings, in_samples))
    result = picture._replace(
        pixels=pixels,
        palette=None if palette is None else np.array(palette, np.uint16),
        paddings={names[axis]: padding for axis, padding in paddings.items()},
    )
    return PaddedPicture(result, new_packing is not packing, paddings)


def _fill(picture: Picture, flags: Flags, source: Path, packing: Packing) -> Fill:
    """Reads --value, which for a picture may also be a colour or a word for a blank."""
    word = (flags.value or "").lower()
    has_alpha = (picture.mode or picture.premultiplied_mode).endswith(
        "A"
    ) or picture.palette is not None
    if word == "transparent" and has_alpha and not packing.markers:
        return "#00000000"
    if word in BLANKS:
        if not packing.has_missing:
            raise ValueError(f"{source} has no nodata value to make a border {word} with")
        return np.nan
    if picture.bits <= 16 and packing.is_plain and re.fullmatch("[0-9a-f]{6}", word):
        return f"#{word}"  # The shell takes "#" for a comment, so people leave it out.
    return flags.fill(picture.pixels.dtype)


def _colour(picture: Picture, fill: Fill) -> object:
    """Converts a fill, such as a colour name or a list of numbers, to the samples of one pixel."""
    channels = picture.channels
    kind = picture.pixels.dtype.kind
    value_bits = picture.bits - 1 if kind == "i" else picture.bits
    full = 1 if kind in "fc" else 2**value_bits - 1
    if isinstance(fill, list) and channels == 1 and "c" in picture.stack:
        later_axes = picture.pixels.ndim - picture.stack.index("c") - 1
        return np.reshape(np.array(fill), (-1,) + (1,) * later_axes)
    if isinstance(fill, list):
        is_opaque = len(fill) == channels - 1 and picture.mode.endswith("A")
        if len(fill) != channels and not is_opaque:
            raise ValueError(f"--value has {len(fill)} numbers, but a pixel has {channels}")
        return [*fill, full] if is_opaque else fill
    if fill is None and picture.mode == "YCbCr":
        fill = "black"  # Zeros would be green.
    if not isinstance(fill, str):
        return fill
    swatch = Image.new("RGBA", (1, 1), ImageColor.getrgb(fill))
    mode = picture.mode or picture.premultiplied_mode
    if not mode:
        raise ValueError(
            f"a colour cannot be converted to these channels. Give {channels} numbers, or one"
        )
    levels = np.asarray(swatch.convert(mode))[0, 0] / 255
    if not picture.mode:
        levels[:-1] *= levels[-1]
    levels = (1 - levels if picture.is_negative else levels) * full
    return levels if kind in "fc" else levels.round()


def _index(palette: list[list[int]], fill: Any) -> object:
    """The palette index of a fill.

    A number is an index already. A new colour is appended to `palette`. The default is the most
    transparent entry, and among those the darkest.
    """
    entries = [[level >> 8 for level in entry] for entry in palette]
    if fill is None:
        return entries.index(min(entries, key=lambda entry: (entry[3], sum(entry))))
    if not isinstance(fill, (str, list)):
        if fill not in range(len(entries)):
            raise ValueError(f"{fill} is not an index in a palette of {len(entries)} colours")
        return fill
    colour = [*(ImageColor.getrgb(fill) if isinstance(fill, str) else fill)]
    if len(colour) not in (3, 4) or not all(level in range(256) for level in colour):
        raise ValueError(f"--value needs 3 or 4 numbers from 0 to 255, but got {fill}")
    colour = [*map(int, colour), 255][:4]
    if colour in entries:
        return entries.index(colour)
    if len(palette) == 256:
        raise ValueError(f"the palette is full and lacks {fill}. Give one of its colours")
    palette.append([257 * level for level in colour])
    return len(palette) - 1
