"""The records that tie a raster's rows and columns to the map, and how padding moves them."""

import contextlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anypad._checks import NotKept
from anypad._types import Pair

Attributes = Mapping[Hashable, object]

_GDAL_ORDER = [1, 2, 0, 4, 5, 3]  # Where a GeoTransform has each of an affine's six numbers.
_ROWS, _COLUMNS = ("row", "line_off"), ("col", "samp_off")  # In control points, and in RPCs.


class GeoreferenceNotKept(NotKept):
    """The warning for a sound record on data that has no grid. The command line refuses that."""


class Growth(NamedTuple):
    """What padding does to a raster: the cells that it adds, as the array has them."""

    rows: Pair
    columns: Pair
    shape: Pair  # Before the padding.
    # The signs of the steps between the labels of y and of x, or 0 if there are none.
    y_direction: int = 0
    x_direction: int = 0

    def origin(self, affine: Sequence[float]) -> tuple[float, float]:
        """Where an affine, in rasterio's order, has its origin afterwards.

        It counts from the far end of an axis whose labels run against it, as the rows do in the
        NetCDF files that GDAL writes.
        """
        a, b, c, d, e, f = affine[:6]
        (top, bottom), (left, right) = self.rows, self.columns
        column = right if a * self.x_direction < 0 else left
        row = bottom if e * self.y_direction < 0 else top
        return c - a * column - b * row, f - d * column - e * row

    def moved_cells(self, record: Any) -> Any:
        """Control points or a camera model, as dicts and lists, with each row and column moved."""
        if isinstance(record, list):
            return [self.moved_cells(item) for item in record]
        if not isinstance(record, dict):
            return record
        shifts = dict.fromkeys(_ROWS, self.rows[0]) | dict.fromkeys(_COLUMNS, self.columns[0])
        return {
            key: item + shifts[key] if key in shifts else self.moved_cells(item)
            for key, item in record.items()
        }


def records_in(attributes: Attributes) -> list[str]:
    """The keys of a variable's or a group's attributes that place its cells on the map."""
    found = [key for key in _MOVERS if key in attributes]
    # Other fields use these words too, as in transform="log".
    return [key for key in found if key not in _COMMON_WORDS or _has_digits(attributes[key])]


def moved(key: str, attributes: Attributes, growth: Growth) -> object:
    """One record after the padding, in the form that it had. None if it cannot be read."""
    try:
        return _MOVERS[key](attributes[key], growth, attributes)
    except (KeyError, OverflowError, TypeError, ValueError):
        return None


def is_readable(key: str, attributes: Attributes) -> bool:
    return moved(key, attributes, Growth((0, 0), (0, 0), (1, 1))) is not None


class CellSizes(NamedTuple):
    y: float
    x: float


def cell_sizes(attributes: Attributes) -> CellSizes | None:
    """The steps along y and x, if a record gives them and the grid is not rotated."""
    for key in records_in(attributes):
        with contextlib.suppress(TypeError, ValueError):
            numbers = _numbers(attributes[key], 6, 9)
            order = _GDAL_ORDER if key == "GeoTransform" else range(6)
            a, b, _, d, e, _ = (numbers[place] for place in order)
            return None if b or d else CellSizes(y=e, x=a)
    return None


def _has_digits(record: object) -> bool:
    text = str(record)
    is_word = isinstance(record, str) and text[:1].isalpha()
    return not is_word and sum(map(str.isdigit, text)) > 1


def _numbers(record: Any, *counts: int) -> list[float]:
    items = record.strip("[]() ").replace(",", " ").split() if isinstance(record, str) else record
    numbers = [float(item) for item in items]
    if len(numbers) not in counts or not np.isfinite(numbers).all():
        raise ValueError
    return numbers


def _in_form_of(record: Any, numbers: Sequence[float]) -> object:
    if isinstance(record, str):
        text = (", " if "," in record else " ").join(map(repr, numbers))
        return f"{record[0]}{text}{record.rstrip()[-1]}" if record[0] in "[(" else text
    if isinstance(record, np.ndarray):
        return np.array(numbers, record.dtype)
    if isinstance(record, list) or type(record) is tuple:
        return type(record)(numbers)
    return type(record)(*numbers[:6])  # An Affine of the package `affine`.


def _affine(record: object, growth: Growth, attributes: Attributes) -> object:
    if attributes.get("spatial:transform_type", "affine") != "affine":
        raise ValueError
    numbers = _numbers(record, 6, 9)
    numbers[2], numbers[5] = growth.origin(numbers)
    return _in_form_of(record, numbers)


def _geotransform(record: object, growth: Growth, _: Attributes) -> object:
    numbers = _numbers(record, 6)
    numbers[0], numbers[3] = growth.origin([numbers[place] for place in _GDAL_ORDER])
    return _in_form_of(record, numbers)


def _shape(record: object, growth: Growth, _: Attributes) -> object:
    height, width = map(int, _numbers(record, 2))
    return _in_form_of(record, [height + sum(growth.rows), width + sum(growth.columns)])


def _box(prefix: str) -> "_Mover":
    def box(record: object, growth: Growth, attributes: Attributes) -> object:
        """Each side moves as far as that side of the box round the grid's corners does."""

        def sides(transform: object, shape: object) -> np.ndarray:
            height, width = _numbers(shape, 2)
            corners = [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
            places = np.reshape(_numbers(transform, 6, 9)[:6], (2, 3)) @ corners
            return np.concatenate([places.min(1), places.max(1)])

        transform = attributes[f"{prefix}:transform"]
        shape = attributes.get(f"{prefix}:shape", growth.shape)
        old = sides(transform, shape)
        new = sides(_affine(transform, growth, attributes), _shape(shape, growth, attributes))
        return _in_form_of(record, (_numbers(record, 4) + new - old).tolist())

    return box


def _cells(record: object, growth: Growth, _: Attributes) -> object:
    if isinstance(record, str):
        return json.dumps(growth.moved_cells(json.loads(record)))
    if not isinstance(record, dict):
        raise TypeError
    return growth.moved_cells(record)


_Mover = Callable[[object, Growth, Attributes], object]
_COMMON_WORDS = "transform", "gcps", "rpcs"
_MOVERS: dict[str, _Mover] = {
    "GeoTransform": _geotransform,  # GDAL's and rioxarray's.
    "transform": _affine,
    "gcps": _cells,
    "rpcs": _cells,
    "spatial:transform": _affine,  # GeoZarr's.
    "spatial:shape": _shape,
    "spatial:bbox": _box("spatial"),
    "proj:transform": _affine,  # STAC's.
    "proj:shape": _shape,
    "proj:bbox": _box("proj"),
}
