"""Runs a call: by the direct entry if that takes it, and else as it was planned the first time.

A call tries these ways in turn:

1. The direct entry, in C++, takes usual arguments whose modes only copy.
2. An array with no signature, such as one that is traced or has labels, is planned each time.
3. NumPy's own computed modes run with no plan, until the call has come often enough to repay one.
4. Any other call is prepared once, and kept under the array's signature and the arguments. The
   values of fills and factors are no part of that key, since `0.0 == -0.0`, and a tensor would keep
   its graph alive. `WithOperands` takes those anew each time.
"""

from __future__ import annotations  # So that defining an inner function evaluates none.

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from anypad import _native, _settings
from anypad._api import direct, unplanned
from anypad._api.requests import Arguments, Reader, plan_call, prepare
from anypad._backends import recognise
from anypad._backends.base import Backend, PreparedOpen, ResultT
from anypad._backends.operands import (
    LARGEST_USUAL,
    SMALLEST_USUAL,
    check_digits,
    check_divisor,
    check_factor,
    is_usual,
    smallest_factor,
)
from anypad._spec.fills import Fills, read_factor, read_fill, read_number
from anypad._spec.modes.base import AnyNumber, Mode
from anypad._spec.modes.conditions import Wall
from anypad._spec.modes.names import Sides, all_sides, map_sides
from anypad._spec.plan import Plan
from anypad._symbolic import is_compiling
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


_KINDS = _Kinds()


class _Entries(dict[type, _native.Direct | None]):
    """The direct entry of each type of array that has one."""

    def __missing__(self, kind: type) -> _native.Direct | None:
        torch, library = sys.modules.get("torch"), None
        if kind is np.ndarray:
            library = direct.arrays()
        elif torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            from anypad._api.direct_tensors import tensors

            library = tensors(dispatch, remembered)
        entry = direct.entry_of(library) if library and _settings.engine != "portable" else None
        self[kind] = entry
        return entry


_ARRAY_KIND = 0  # A signature's first item, which `out` must share with `x`.
_MAX_CALLS = 1024
_calls: dict[Hashable, Any] = {}
_entries = _Entries()
_MISSING = object()


def dispatch(
    read: Reader,
    x: Array,
    sizes: object,
    mode: object = "constant",
    value: object = None,
    options: object = None,
    out: Array | None = None,
) -> Any:
    """Runs the call that `read` makes of these arguments. `requests.py` says what they are."""
    arguments = sizes, mode, value, options
    torch = sys.modules.get("torch")  # This is `is_compiling`, whose call would add a tenth.
    is_eager = torch is None or not torch.compiler.is_dynamo_compiling()
    if is_eager and (entry := _entries[type(x)]) is not None:
        y = entry.run(read, x, arguments, out)
        if y is not None:
            return y

    given, (backend, x) = x, recognise(x)
    if is_eager and x is not given and type(x) is np.ndarray:  # It was a list.
        return dispatch(read, x, sizes, mode, value, options, out)
    signature = backend.signature(x)
    if out is not None and signature is not None:
        target = backend.signature(out) if type(out) is type(x) else None
        is_alike = target is not None and target[_ARRAY_KIND] == signature[_ARRAY_KIND]
        signature = (signature, target) if is_alike else None
    if signature is None or (parts := _native.split(arguments, _KINDS)) is None:
        return _run_uncached(read, backend, x, arguments, out)
    description, operands = parts
    key = read, signature, description
    call = _calls.get(key, 0)
    if type(call) is int:  # It counts the times that the call has been made with no plan.
        if is_eager and out is None:
            y = unplanned.run(_entries[type(x)], read, x, arguments, call)
            if y is not None:
                _keep(key, call + 1)
                return y
        make = WithOperands if operands else prepare
        call = _keep(key, make(read, backend, x, arguments, out))
    return call(x, out, arguments, operands) if operands else call(x, out)


def run(read: Reader, x: Array, arguments: Arguments, out: Array | None = None) -> Any:
    """`dispatch`, for a caller that passes on the arguments of another call."""
    sizes, mode, value, options = arguments
    return dispatch(read, x, sizes, mode, value, options, out)


def _run_uncached(
    read: Reader, backend: Backend, x: Array, arguments: Arguments, out: Array | None
) -> Any:
    if backend.has_labels:
        from anypad._api import labelled

        return labelled.run(run, read, backend, x, arguments, out)
    if out is None:
        if backend.compiler.breaks_graph():
            return backend.compiler.eagerly(run)(read, x, arguments)
        define_operators()
        found = backend.compiler.shortcut(x, plan_call, read, arguments)
        if found is not None:
            return found
    return prepare(read, backend, x, arguments, out)(x, out)


def planned(read: Reader, backend: Backend, x: Array, arguments: Arguments) -> tuple[Plan, Fills]:
    """Runs a call whose action is "plan". An array that is split may have a signature for that."""
    signature, parts = backend.plan_signature(x), _native.split(arguments, _KINDS)
    if signature is None or parts is None:
        return prepare(read, backend, x, arguments, None)(x, None)  # type: ignore[no-any-return]
    description, operands = parts
    key = read, backend, signature, description
    make: Callable[..., PreparedOpen] = WithOperands if operands else prepare
    call = remembered(key, make, read, backend, x, arguments, None)
    return call(x, None, arguments, operands) if operands else call(x, None)  # type: ignore[no-any-return]


def define_operators() -> None:
    """Under `torch.compile`, defines the operators by which its programs call `dispatch`."""
    if is_compiling():
        import anypad._api.operators  # noqa: F401


def _keep(key: Hashable, entry: ResultT) -> ResultT:
    if len(_calls) >= _MAX_CALLS:  # Emptying it costs less than keeping track of what is old.
        _calls.clear()
    _calls[key] = entry
    return entry


def remembered(key: Hashable, make: Callable[..., ResultT], *arguments: object) -> ResultT:
    """What `make` gave for this key. It is kept among the calls, and forgotten with them."""
    found: ResultT = _calls.get(key, _MISSING)
    return _keep(key, make(*arguments)) if found is _MISSING else found


def forget() -> None:
    """Empties the caches, as a change of engine or instruction set needs."""
    _calls.clear()
    _entries.clear()


class WithOperands:
    """The calls that differ only in their operands. Each layout of those is prepared once."""

    def __init__(
        self, read: Reader, backend: Backend, x: Array, arguments: Arguments, out: Array | None
    ) -> None:
        self.read, self.backend, self.kit = read, backend, backend.toolkit(x)
        self.calls: dict[Hashable, PreparedOpen] = {}
        _, modes, _, _ = arguments
        parts = _native.split(arguments, _KINDS)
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
        # A float of a magnitude between these fits the dtype, and is safe to divide by.
        dtype = self.kit.info
        self.low = max(SMALLEST_USUAL, smallest_factor(dtype))
        self.high = min(LARGEST_USUAL, dtype.high) if dtype.is_inexact else 0

    def __call__(
        self, x: Array, out: Array | None, arguments: Arguments, given: list[object]
    ) -> object:
        try:
            operands, layouts = self._checked(x, arguments, given)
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
        self, x: Array, arguments: Arguments, given: list[object]
    ) -> tuple[list[Array | complex], tuple[Hashable, ...]]:
        """Each operand as a number or as a copy in the array's dtype, and the copies' layouts."""
        kit, backend = self.kit, self.backend
        operands: list[Array | complex] = []
        layouts: tuple[Hashable, ...] = ()
        for index, operand in enumerate(given):
            if type(operand) is float and self.low < abs(operand) < self.high:
                operands.append(operand)
                continue
            if type(operand) is float and kit.info.kind != "other":
                operands.append(read_number(operand, kit.info))
                if operand and index in self.factors:
                    self._check_extreme(index, operand, arguments)
                continue

            def read(fill: object) -> Array | complex:
                return read_fill(fill, kit, lambda array: backend.fills.adopt(array, x, kit))

            mode, field = self.factors.get(index, (None, ""))
            if mode and type(operand) is complex and field in mode.coefficient_fields:
                operand = np.asarray(operand)  # Engines take `AnyNumber` for a real one.
            found = read_factor(mode, field, operand, read) if mode else read(operand)
            operands.append(found)
            if is_number(found):
                if mode and not self.low < abs(found) < self.high:
                    self._check_extreme(index, found, arguments)
            else:
                signature = backend.signature(found)
                if signature is None or backend.is_tracked(found):
                    raise TypeError("a prepared call cannot take this operand")
                layouts += index, signature
                if mode and field == mode.factor_field:
                    check_factor(mode, found, kit.info)
                elif mode:
                    check_digits(mode, field, operand, kit.info)
        return operands, layouts

    def _check_extreme(self, index: int, number: complex, arguments: Arguments) -> None:
        """Raises for a factor or a coefficient that gives a divisor which the dtype cannot hold."""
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
