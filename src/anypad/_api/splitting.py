"""Splits a call's arguments into their form, their sizes and their fills, and joins them again."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anypad._api.requests import Arguments
from anypad._checks import as_plain
from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import Sides, all_sides
from anypad._types import Shape

_UNKNOWN, _NUMBER, _INTEGER, _HAS_LIST = range(4)  # As in csrc/arguments.cpp.


class _Kinds(dict[type, Any]):
    """Tells `_native.split` what to make of a type that is not one of Python's own."""

    def __missing__(self, kind: type) -> Any:
        found: Any = _UNKNOWN
        if issubclass(kind, Mode):
            found = kind.operand_fields(), False
        elif kind is Sides:
            found = {}, True
        elif kind is np.ndarray:
            found = _HAS_LIST
        elif issubclass(kind, (np.number, np.bool_)) and not issubclass(kind, np.timedelta64):
            found = _INTEGER if issubclass(kind, np.integer) else _NUMBER
        self[kind] = found
        return found


KINDS = _Kinds()


class Slot(float):
    """Stands for a fill. It is a number, so that it passes for a mode as a bare number does."""

    shape: Shape
    strides: Shape


def factors_among(fills: Sequence[Any], mode: Any) -> dict[int, Mode]:
    """The place of each fill that is a factor, with its mode, which holds on to no operand."""
    return {
        index: side.without_operands()
        for side in all_sides(mode)
        if isinstance(side, Mode) and side.has_factor
        for index, fill in enumerate(fills)
        if fill is side.operands[str(side.factor_field)]
    }


def rejoined(
    arguments: Arguments, size: Callable[[int], int], fills: Sequence[Any], slots: Sequence[Slot]
) -> Arguments:
    """The arguments with each size passed through `size`, in order, and each fill as its slot."""

    def each(item: Any, change: Callable[[Any], Any]) -> Any:
        if isinstance(item, dict):
            return {key: each(entry, change) for key, entry in item.items()}
        if isinstance(item, (list, tuple)):
            return [each(entry, change) for entry in item]
        return change(item)

    def sized(item: Any) -> Any:
        plain = as_plain(item)
        return (
            each(plain, sized) if plain is not item else size(item) if type(item) is int else item
        )

    def slot(item: Any) -> Any:
        return next((slot for fill, slot in zip(fills, slots, strict=True) if fill is item), item)

    def filled(mode: Any) -> Any:
        if isinstance(mode, Sides):
            return dataclasses.replace(mode, before=filled(mode.before), after=filled(mode.after))
        if isinstance(mode, Mode):
            return mode.with_operands({field: slot(each) for field, each in mode.operands.items()})
        return mode if mode is None or isinstance(mode, str) else slot(mode)

    sizes, mode, value, options = arguments
    return each(sizes, sized), each(mode, filled), None if value is None else slot(value), options
