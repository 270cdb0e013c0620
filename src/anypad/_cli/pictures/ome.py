"""The XML of an OME-TIFF: its sizes, planes, plane positions, channels and regions of interest."""

import math
import uuid
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from anypad._cli.messages import lost
from anypad._cli.pictures.picture import Picture

_METRES = {"pm": 1e-12, "Å": 1e-10, "nm": 1e-9, "µm": 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1}


def moved(xml: str, picture: Picture) -> str:
    """The OME-XML, updated to describe the padded picture."""
    root = ElementTree.fromstring(xml)
    namespace = root.tag.removesuffix("OME")
    (pixels,) = root.iter(f"{namespace}Pixels")
    padded = [axis for axis in picture.stack if any(picture.widths(axis))]
    if padded and not {*picture.stack} <= {*"tzc"}:
        raise ValueError(
            f"OME folds the axes {picture.stack!r} into three, so only y and x can be padded"
        )
    for axis in [*padded, "y", "x"]:
        key, samples = f"Size{axis.upper()}", picture.channels if axis == "c" else 1
        pixels.set(key, str(int(pixels.attrib[key]) + sum(picture.widths(axis)) * samples))
    for plane in pixels.findall(f"{namespace}Plane"):
        _move_position(plane, pixels, picture)
    for parent in root.iter():
        for child in [*parent]:
            is_cropped = not _renumber(child, picture)
            if is_cropped or child.tag == f"{namespace}TiffData":
                parent.remove(child)
    channels = _renew_channels(pixels, namespace, picture)
    # The pages are written in the order that DimensionOrder gives.
    count = math.prod(picture.stack_shape)
    pixels.insert(channels, Element(f"{namespace}TiffData", IFD="0", PlaneCount=str(count)))
    for shape in root.iterfind(f"{namespace}ROI/{namespace}Union/*"):
        _move_shape(shape, namespace, picture)
    if "UUID" in root.attrib:
        root.set("UUID", uuid.uuid4().urn)
    _declare_namespaces(root, "")
    return '<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root, "unicode")


def _declare_namespaces(element: Element, inherited: str) -> None:
    """Writes each change of namespace as `xmlns`, since readers of OME expect no prefixes."""
    namespace, _, element.tag = element.tag.removeprefix("{").rpartition("}")
    if namespace != inherited:
        element.attrib = {"xmlns": namespace} | element.attrib
    for child in element:
        _declare_namespaces(child, namespace)


def _renumber(element: Element, picture: Picture) -> bool:
    """Shifts an element's plane indices, such as TheZ. Returns False if its plane is cropped."""
    for axis, size in zip(picture.stack, picture.stack_shape, strict=True):
        key = f"The{axis.upper()}"
        if key in element.attrib and any(picture.widths(axis)):
            index = int(element.attrib[key]) + picture.before(axis)
            element.set(key, str(index))
            if not 0 <= index < size:
                return False
    return True


def _move_position(plane: Element, pixels: Element, picture: Picture) -> None:
    """Shifts a plane's physical position, or drops it if the pixel size or unit is unknown."""
    for axis in "XY":
        key, before = f"Position{axis}", picture.before(axis.lower())
        if key not in plane.attrib or not before:
            continue
        step, unit = pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")
        own = plane.get(f"{key}Unit", "reference frame")  # The schema's default is no length.
        if step is not None and (own == unit or {own, unit} <= _METRES.keys()):
            scale = 1 if own == unit else _METRES[unit] / _METRES[own]
            plane.set(key, str(float(plane.attrib[key]) - before * float(step) * scale))
        else:
            del plane.attrib[key]
            lost("the positions of the planes, which have no known length for a pixel")


def _renew_channels(pixels: Element, namespace: str, picture: Picture) -> int:
    """Gives each new channel an element, and returns how many there are."""
    old, (before, after) = pixels.findall(f"{namespace}Channel"), picture.widths("c")
    if not old:
        return 0
    for channel in old:
        pixels.remove(channel)
    for index, position in enumerate(range(-before, len(old) + after)):
        name, samples = f"Channel:{uuid.uuid4().hex}", str(picture.channels)
        new = Element(f"{namespace}Channel", ID=name, SamplesPerPixel=samples)
        pixels.insert(index, old[position] if 0 <= position < len(old) else new)
    return before + len(old) + after


def _move_shape(shape: Element, namespace: str, picture: Picture) -> None:
    """Translates one shape of a region of interest by the padding before the data."""
    transform = shape.find(f"{namespace}Transform")
    if transform is None:
        identity = {"A00": "1", "A01": "0", "A02": "0", "A10": "0", "A11": "1", "A12": "0"}
        shape.insert(0, transform := Element(f"{namespace}Transform", identity))
    for key, axis in [("A02", "x"), ("A12", "y")]:
        transform.set(key, str(float(transform.attrib[key]) + picture.before(axis)))
