"""XMP, which is edited as text, so that all else in it stays as it was written.

It repeats EXIF's size and orientation, and may place faces, a crop or a panorama in the image. Such
a place is counted in the image as it is stored, so turning that upright may exchange x and y.
Properties are known by their usual prefixes.
"""

import re
from collections.abc import Callable, Mapping

from anypad._cli.messages import lost
from anypad._cli.pictures.picture import Picture

# What tells a reader of the images and the video that follow a JPEG.
_OF_ATTACHMENTS = r"hdrgm:\w+|G?Camera:(?:MotionPhoto|MicroVideo)\w*|xmpNote:HasExtendedXMP"
_CROP_SIDES = {"x": ("crs:CropLeft", "crs:CropRight"), "y": ("crs:CropTop", "crs:CropBottom")}

Change = Callable[[str, str], tuple[str, object]]  # From a name and a value to the new ones.


def _changed(packet: str, names: str, change: Change) -> str:
    """Changes each property whose name matches. It may be an attribute or an element."""

    def attribute(match: re.Match[str]) -> str:
        name, value = change(match["name"], match["value"])
        return f"{name}={match['quote']}{value}{match['quote']}"

    def element(match: re.Match[str]) -> str:
        name, value = change(match["name"], match["value"])
        return f"<{name}{match['rest']}>{value}</{name}>"

    name = f"(?P<name>{names})"
    packet = re.sub(
        rf"(?<=\s){name}\s*=\s*(?P<quote>[\"'])(?P<value>.*?)(?P=quote)", attribute, packet
    )
    return re.sub(rf"<{name}(?P<rest>\s[^>]*|)>(?P<value>[^<]*)</(?P=name)>", element, packet)


def _with_values(packet: str, values: Mapping[str, object]) -> str:
    return _changed(packet, "|".join(values), lambda name, _: (name, values[name]))


def value_of(packet: str, name: str) -> str | None:
    found = re.search(rf"{name}(?:\s*=\s*[\"']|(?:\s[^>]*)?>)([^\"'<]*)", packet)
    return found[1].strip() if found else None


def moved(picture: Picture, new_lengths: Mapping[int, int] | None = None) -> bytes | None:
    """The picture's XMP, brought up to date.

    `new_lengths` maps each attachment's old length to its new one. It is None if the output holds
    no attachments.
    """
    if picture.xmp is None:
        return None
    width, height = picture.size("x"), picture.size("y")
    values = {"tiff:Orientation": 1, "tiff:ImageWidth": width, "tiff:ImageLength": height}
    values |= {"exif:PixelXDimension": width, "exif:PixelYDimension": height}
    packet = _with_values(picture.xmp.decode("latin-1"), values)
    if picture.orientation != 1 or any(picture.widths("x") + picture.widths("y")):
        for what, move in _PLACES.items():
            try:
                packet = move(packet, picture)
            except (TypeError, ValueError, ZeroDivisionError):
                lost(f"the place of {what} in its XMP")
    if new_lengths is None:
        return _without_attachments(packet).encode("latin-1")
    lengths = {str(old): new for old, new in new_lengths.items()}
    packet = _changed(packet, "Item:Length", lambda name, old: (name, lengths.get(old, old)))
    return packet.encode("latin-1")


def has_places(packet: str) -> bool:
    return bool(re.search(r"mwg-rs:Regions|MPReg:Rectangle|GPano:Crop|RegionBoundary", packet))


def _without_attachments(packet: str) -> str:
    packet = re.sub(rf"\s(?:{_OF_ATTACHMENTS})\s*=\s*([\"']).*?\1", "", packet)
    return re.sub(rf"(?s)<({_OF_ATTACHMENTS}|G?Container:Directory)[\s>].*?</\1>", "", packet)


def _move_regions(packet: str, picture: Picture) -> str:
    """Faces, as phones and most editors write them: a centre and a size, in fractions."""
    x, y = picture.move_of("x"), picture.move_of("y")
    shrinkage = min(x.old_size, y.old_size) / min(x.new_size, y.new_size)

    def change(name: str, value: str) -> tuple[str, object]:
        prefix, field = name.split(":")
        if field == "d":  # A circle's diameter, as a fraction of the shorter side.
            return name, _decimal(float(value) * shrinkage)
        move = x if field in "xw" else y
        if field in "xy":
            return f"{prefix}:{move.name}", _decimal(move.place(float(value)))
        size = move.new_size if prefix == "stDim" else _decimal(move.length(float(value)))
        return f"{prefix}:{'w' if move.name == 'x' else 'h'}", size

    def regions(match: re.Match[str]) -> str:
        return _changed(match[0], "stArea:[xywhd]|stDim:[wh]", change)

    return re.sub(r"(?s)<mwg-rs:Regions[\s>].*?</mwg-rs:Regions>", regions, packet)


def _move_rectangles(packet: str, picture: Picture) -> str:
    """Faces, as Windows writes them: a corner and a size, in fractions."""

    def change(name: str, value: str) -> tuple[str, object]:
        left, top, width, height = map(float, value.split(","))
        starts, lengths = {}, {}
        for axis, start, length in ("x", left, width), ("y", top, height):
            move = picture.move_of(axis)
            starts[move.name] = min(move.place(start), move.place(start + length))
            lengths[move.name] = move.length(length)
        numbers = starts["x"], starts["y"], lengths["x"], lengths["y"]
        return name, ", ".join(map(_decimal, numbers))

    return _changed(packet, "MPReg:Rectangle", change)


def _move_crop(packet: str, picture: Picture) -> str:
    """A crop that Camera Raw has yet to apply. One that it has applied only tells the history."""
    if (
        value_of(packet, "crs:HasCrop") != "True"
        or value_of(packet, "crs:AlreadyApplied") == "True"
    ):
        return packet
    if picture.orientation != 1 and float(value_of(packet, "crs:CropAngle") or 0):
        raise ValueError
    sides: dict[str, str] = {}
    for axis, names in _CROP_SIDES.items():
        move = picture.move_of(axis)
        places = [move.place(_number(packet, name)) for name in names]
        in_order = places[::-1] if move.is_reversed else places
        sides |= dict(zip(_CROP_SIDES[move.name], map(_decimal, in_order), strict=True))
    return _with_values(packet, sides)


def _move_panorama(packet: str, picture: Picture) -> str:
    """The part of a whole sphere that the image shows. The image may have been scaled since."""
    for axis, start, length in ("x", "Left", "Width"), ("y", "Top", "Height"):
        start, length = f"GPano:CroppedArea{start}Pixels", f"GPano:CroppedAreaImage{length}Pixels"
        if value_of(packet, length) is not None:
            scale = _number(packet, length) / picture.old_size(axis)
            first = round(_number(packet, start) - scale * picture.before(axis))
            packet = _with_values(packet, {start: first, length: round(scale * picture.size(axis))})
    return packet


def _refuse_boundaries(packet: str, _: Picture) -> str:
    if "Iptc4xmpExt:RegionBoundary" in packet:
        raise ValueError
    return packet


def _number(packet: str, name: str) -> float:
    return float(value_of(packet, name) or "")


def _decimal(number: float) -> str:
    return f"{number:.8f}".rstrip("0").rstrip(".")


_PLACES = {
    "the regions": _move_regions,
    "the faces": _move_rectangles,
    "the crop": _move_crop,
    "the panorama": _move_panorama,
    "IPTC's regions": _refuse_boundaries,
}
