"""Modes as text, for a compiled program that calls anypad, and may be loaded by another process.

The text is a Python literal with an entry for each side: None, or the name of a class, its fields,
and which operand goes into each of its fills:

    ('Dirichlet', {'value': 0, 'on_grid': False, 'degree': None, }, {'value': 0, }), None,

It is built from f-strings alone, which Dynamo can trace.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import ZEROS, PlainCircularOnGrid
from anypad._spec.modes.faces import CubedSphere, Faces
from anypad._spec.modes.healpix import HEALPix
from anypad._spec.modes.names import NAMED, AxisMode, Sides
from anypad._spec.modes.pole import NorthFold, Pole
from anypad._spec.modes.scaled import Reflect, Symmetric
from anypad._spec.modes.walls import Dirichlet, Neumann, Robin
from anypad._spec.modes.weighted import Linear

_UNNAMED = (
    *(Dirichlet, Neumann, Robin, Linear, Reflect, Symmetric, PlainCircularOnGrid),
    *(Pole, NorthFold, HEALPix, CubedSphere, Faces),
)
_CLASSES = {kind.__name__: kind for kind in (*map(type, NAMED.values()), *_UNNAMED)}
_FIELDS = {name: [f.name for f in dataclasses.fields(kind)] for name, kind in _CLASSES.items()}


def write_side(
    mode: Mode | None, places: dict[str, int], as_constant: Callable[[Any], object]
) -> str | None:
    """The mode of one side as text. `places` has the operand index of each nonzero fill.

    The result is None if text cannot hold the mode, or `as_constant` cannot tell a number in it.
    """
    if mode is None:  # The side is not padded.
        return "None, "
    name, fields = type(mode).__name__, ""
    if _CLASSES.get(name) is not type(mode):
        return None
    for field in _FIELDS[name]:
        value = _written(getattr(mode, field), as_constant)
        if value is None:
            return None
        fields += f"'{field}': {value}, "
    fills = "".join([f"'{field}': {place}, " for field, place in places.items()])
    return f"('{name}', {{{fields}}}, {{{fills}}}), "


def _written(value: object, as_constant: Callable[[Any], object]) -> str | None:
    if isinstance(value, tuple):
        items = [_written(item, as_constant) for item in value]
        return None if None in items else f"({''.join([f'{item}, ' for item in items])})"
    if type(value) in (int, float):
        number = as_constant(value)
        return None if number is None else f"{number!r}"
    return f"{value!r}" if value is None or type(value) in (bool, str) else None


def read_sides(text: str, fills: Sequence[object]) -> list[AxisMode]:
    """The modes of each axis, from those of its two sides in turn. With no fills, all are zero."""
    parsed = _parse(text)
    if not fills:
        return parsed.unfilled
    return _paired([side.filled(fills) for side in parsed.sides])


class _Side(NamedTuple):
    mode: Mode
    places: dict[str, int]  # For each of its fills that is not zero, which operand that is.

    def filled(self, fills: Sequence[object]) -> Mode:
        return self.mode.with_operands({field: fills[at] for field, at in self.places.items()})


class _Parsed(NamedTuple):
    sides: list[_Side]
    unfilled: list[AxisMode]  # The modes of each axis if all fills are zero.


@functools.lru_cache(256)
def _parse(text: str) -> _Parsed:
    sides = []
    for entry in ast.literal_eval(text):
        if entry is None:
            sides.append(_Side(ZEROS, {}))
        else:
            name, fields, places = entry
            sides.append(_Side(_CLASSES[name](**fields), places))
    # A call finds its cached plan soonest by a name.
    names: dict[AxisMode, str] = {Sides(mode, mode): name for name, mode in NAMED.items()}
    pairs = _paired([side.mode for side in sides])
    return _Parsed(sides, [names.get(pair, pair) for pair in pairs])


def _paired(modes: Sequence[Mode]) -> list[AxisMode]:
    return [*map(Sides, modes[::2], modes[1::2])]
