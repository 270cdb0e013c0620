"""Calls with operands. They are prepared once, with stand-ins, and take new values each time."""

from __future__ import annotations  # So that defining an inner function evaluates none.

from collections.abc import Hashable, Sequence

import numpy as np

from anypad import _native
from anypad._api.requests import Arguments, Reader, prepare
from anypad._backends.base import Backend, PreparedOpen
from anypad._backends.once import (
    LARGEST_USUAL,
    SMALLEST_USUAL,
    check_digits,
    check_divisor,
    check_factor,
    is_usual,
    smallest_factor,
)
from anypad._spec.fills import read_factor, read_fill, read_number
from anypad._spec.modes.base import AnyNumber, Mode
from anypad._spec.modes.conditions import Wall
from anypad._spec.modes.names import Sides, all_sides, map_sides
from anypad._toolkit import is_number
from anypad._types import Array

_UNKNOWN, _NUMBER, _INTEGER, _HAS_LIST = range(4)  # As in csrc/arguments.cpp.


def _record(operand_fields: object, *, holds_modes: bool) -> tuple[object, bool]:
    return operand_fields, holds_modes  # csrc/arguments.cpp takes only a plain tuple.


class _Kinds(dict[type, object]):
    """Tells `_native.split` what to make of a type that is not one of Python's own."""

    def __missing__(self, kind: type) -> object:
        found: object = _UNKNOWN
        if issubclass(kind, Mode):
            found = _record(kind.operand_fields(), holds_modes=False)
        elif kind is Sides:
            found = _record({}, holds_modes=True)
        elif kind is np.ndarray:
            found = _HAS_LIST
        elif issubclass(kind, (np.number, np.bool_)) and not issubclass(kind, np.timedelta64):
            found = _INTEGER if issubclass(kind, np.integer) else _NUMBER
        self[kind] = found
        return found


KINDS = _Kinds()


class WithOperands:
    """The calls that differ only in their operands. Each layout of those is prepared once."""

    def __init__(
        self, read: Reader, backend: Backend, x: Array, arguments: Arguments, out: Array | None
    ) -> None:
        self.read, self.backend, self.kit = read, backend, backend.toolkit(x)
        self.calls: dict[Hashable, PreparedOpen] = {}
        _, modes, _, _ = arguments
        parts = _native.split(arguments, KINDS)
        assert parts is not None
        _, operands = parts
        # The mode and the field of each operand that is not a fill.
        self.factors = {
            index: (side.without_operands(), field)
            for index, operand in enumerate(operands)
            for side in all_sides(modes)
            if isinstance(side, Mode)
            for field, own in side.possible_operands.items()
            if own is operand and not side.is_fill(field)
        }
        self.smallest_usual = max(SMALLEST_USUAL, smallest_factor(self.kit.info))

    def __call__(
        self, x: Array, out: Array | None, arguments: Arguments, given: list[object]
    ) -> object:
        try:
            operands, layouts = self._checked(x, given)
            if self.factors:
                self._check_magnitudes(arguments, operands)
            call = self.calls.get(layouts)
            if call is None:
                stand_ins = [AnyNumber(1) if is_number(each) else each for each in operands]
                own = _with_operands(arguments, given, stand_ins)
                call = self.calls[layouts] = prepare(
                    self.read, self.backend, x, own, out, stand_ins
                )
        except (TypeError, ValueError):
            call = None
        if call is None:  # The planner says what is wrong with no stand-in, or follows a gradient.
            return prepare(self.read, self.backend, x, arguments, out)(x, out)
        return call(x, out, *operands)

    def _checked(
        self, x: Array, given: list[object]
    ) -> tuple[list[Array | complex], tuple[Hashable, ...]]:
        """Each operand as a number or as a copy in the array's dtype, and the copies' layouts."""
        kit, backend, operands = self.kit, self.backend, []
        layouts: tuple[Hashable, ...] = ()
        for index, operand in enumerate(given):
            if type(operand) is float and kit.info.kind != "other":
                operands.append(read_number(operand, kit.info))
                continue

            def read(fill: object) -> Array | complex:
                return read_fill(fill, kit, lambda array: backend.fills.adopt(array, x, kit))

            mode, field = self.factors.get(index, (None, ""))
            if mode and type(operand) is complex and field in mode.coefficient_fields:
                operand = np.asarray(operand)  # Engines take `AnyNumber` for a real one.
            found = read_factor(mode, field, operand, read) if mode else read(operand)
            operands.append(found)
            if not is_number(found):
                signature = backend.signature(found)
                if signature is None or backend.is_tracked(found):
                    raise TypeError("a prepared call cannot take this operand")
                layouts += index, signature
                if mode and field == mode.factor_field:
                    check_factor(mode, found, kit.info)
                elif mode:
                    check_digits(mode, field, operand, kit.info)
        return operands, layouts

    def _check_magnitudes(self, arguments: Arguments, operands: list[Array | complex]) -> None:
        """Raises for a number that the dtype cannot divide by. A usual one takes no time."""
        for index in self.factors:
            number = operands[index]
            if not is_number(number) or self.smallest_usual < abs(number) < LARGEST_USUAL:
                continue
            mode, field = self.factors[index]
            if field == mode.factor_field:
                check_factor(mode, number, self.kit.info)
            elif not is_usual(number):
                _, modes, _, _ = arguments
                for side in all_sides(modes):
                    if isinstance(side, Wall) and not side.coefficients:
                        check_divisor(side, {}, self.kit.info)


def _with_operands(arguments: Arguments, old: Sequence[object], new: Sequence[object]) -> Arguments:
    def replaced(item: object) -> object:
        return next((b for a, b in zip(old, new, strict=True) if a is item), item)

    def filled(mode: object) -> object:
        if isinstance(mode, Mode):
            return mode.with_operands({f: replaced(x) for f, x in mode.possible_operands.items()})
        return mode if mode is None or isinstance(mode, str) else replaced(mode)

    sizes, mode, value, options = arguments
    return sizes, map_sides(mode, filled), None if value is None else replaced(value), options
