"""Checks that a fill fits the array, by one rule for every library."""

import itertools
import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anypad._checks import check_depth, type_name
from anypad._spec.arguments import SideModes
from anypad._spec.fill_shapes import fill_spans
from anypad._spec.modes.base import Mode
from anypad._spec.plan import Border, Plan
from anypad._toolkit import DType, Toolkit, is_number
from anypad._types import Array, Shape

# The operands of a job, factors too, by their border's key and their field. Each is a Python
# number, or an array of the padded array's library and dtype.
Key: TypeAlias = tuple[int, bool, str]
Fills: TypeAlias = dict[Key, Any]

_KINDS = ("bool", "integer", "float", "complex")  # Each can hold the kinds before it.
MASKED_FILL = "the fill is masked, but the array has no mask. Make it one with numpy.ma.asarray"


def zero_fills(plan: Plan) -> Fills:
    """A zero for every fill of a plan. With the plan's factors, they give its linear part."""
    return {(*border.key, field): 0 for border in plan.borders for field in border.mode.fills}


def factors_of(plan: Plan, fills: Fills) -> Fills:
    """The operands that multiply the data: factors, and the coefficients of walls.

    The adjoint needs those, but not the fills.
    """
    keys = [(*b.key, f) for b in plan.borders for f in b.mode.operands if not b.mode.is_fill(f)]
    return {key: fills[key] for key in keys}


def coefficients_of(border: Border, fills: Fills) -> dict[str, Any]:
    return {field: fills[(*border.key, field)] for field in border.mode.coefficients}


def with_fixed_numbers(plan: Plan, fills: Fills) -> tuple[Plan, Fills]:
    """Moves the coefficients that are numbers from the operands into the plan."""
    rest = dict(fills)

    def fixed(border: Border) -> Border:
        found = [f for f, value in coefficients_of(border, fills).items() if is_number(value)]
        mode = border.mode.with_operands({f: rest.pop((*border.key, f)) for f in found})
        return replace(border, mode=mode)

    return Plan(tuple(replace(a, borders=tuple(map(fixed, a.borders))) for a in plan.axes)), rest


def is_zero(fill: Any) -> bool:
    """True for the Python integer 0.

    The integer 0 stands for the zero of any dtype, whose bytes are all zero.
    """
    return type(fill) is int and fill == 0


def shape_of(fill: Any) -> Shape:
    return () if is_number(fill) else tuple(fill.shape)


def distinct_fills(fills: Fills) -> list[Any]:
    """The operands of a job, without zeros. One that several sides share is listed once."""
    found: list[Any] = []
    for fill in fills.values():
        if not is_zero(fill) and not any(fill is other for other in found):
            found.append(fill)
    return found


def operand_index(fill: Any, operands: Sequence[Any]) -> int:
    """A fill's place among the operands. It is found by identity, since it may be an array."""
    return [operand is fill for operand in operands].index(True)


class Job(NamedTuple):
    """A plan with its fills. `operands` lists those, in the order in which a call takes them."""

    plan: Plan
    fills: Fills
    operands: Sequence[Any]

    @staticmethod
    def of(plan: Plan, fills: Fills) -> "Job":
        return Job(plan, fills, distinct_fills(fills))

    def filler(self) -> Callable[[Sequence[Any]], Fills]:
        """A function that gives its fills for other values of the operands."""
        places = {
            key: None if is_zero(fill) else operand_index(fill, self.operands)
            for key, fill in self.fills.items()
        }
        return lambda values: {key: 0 if i is None else values[i] for key, i in places.items()}

    def with_values(self, values: Sequence[Any]) -> "Job":
        return Job(self.plan, self.filler()(values), values)


def read_fills(
    plan: Plan,
    modes: Mapping[int, SideModes],
    read: Callable[[Any], Any],
    check_factor: Callable[[Mode, Any], None] | None = None,
) -> Fills:
    """Checks the operands of a job, and returns them by border and field.

    `read` checks one operand's values. The values are checked even on a side that is not padded.
    """
    borders = {border.key: border for border in plan.borders}
    known: list[tuple[Any, Any]] = []
    fills = {}
    for axis, sides in modes.items():
        for is_after, mode in zip((False, True), sides, strict=True):
            for field, operand in mode.operands.items():
                is_fill = mode.is_fill(field)
                if not any(given is operand for given, _ in known):
                    found = read(operand) if is_fill else read_factor(mode, field, operand, read)
                    known.append((operand, found))
                fill = [found for given, found in known if given is operand][0]  # noqa: RUF015
                if field == mode.factor_field and check_factor is not None:
                    check_factor(mode, fill)
                border = borders.get((axis, is_after))
                if border is not None:
                    fills[axis, is_after, field] = fill
                    fill_spans(shape_of(fill), border, plan, "fill" if is_fill else field)
    return fills


def read_factor(mode: Mode, field: str, factor: Any, read: Callable[[Any], Any]) -> Any:
    """Reads a factor or a coefficient."""
    what = f"{type(mode).__name__}'s {field}"
    if has_own_arithmetic(factor) or is_masked(factor):
        raise TypeError(f"{what} must be plain numbers, with no unit or mask, but got {factor!r}")
    try:
        return read([*factor] if isinstance(factor, tuple) else factor)
    except ValueError as error:
        hint = ", so a complex one needs complex data" * (
            "complex" in f"{getattr(factor, 'dtype', type(factor))}"
        )
        raise ValueError(f"{what} must fit the array as a fill does{hint}: {error}") from None


def read_fill(fill: Any, kit: Toolkit, adopt: Callable[[Any], Array]) -> Any:
    """Checks one fill, and returns it as a Python number or as an array.

    `adopt` checks an array's values and converts it to the data's library, device and dtype.
    """
    check_depth(fill, "the fill")
    if isinstance(fill, tuple) and len(fill) == 2:
        raise ValueError(
            f"the fill {fill!r} is a two-item tuple, which is ambiguous. For one value before and "
            f"one after, use mode=Sides({fill[0]!r}, {fill[1]!r}); for a colour, use an array"
        )
    if fill is None:
        raise TypeError("a mode's value cannot be None. Give a number or an array")
    if is_zero(fill):
        return 0
    if kit.info.kind == "other":
        return adopt(fill)
    if isinstance(fill, np.generic) and fill.dtype.kind in "biufc":
        fill = fill.item()  # A long double stays as it is, and goes on as an array.
    elif isinstance(fill, numbers.Number) and not is_number(fill):
        fill = float(fill)  # type: ignore[arg-type]
    if not is_number(fill):
        return adopt(fill)
    kit.pin_sign(fill)
    return read_number(fill, kit.info)


def read_number(number: complex, dtype: DType) -> complex:
    """Checks that a number fits the dtype, and returns it as the matching Python type."""
    if isinstance(number, complex):
        if dtype.kind == "complex":
            _read_real(number.real, dtype)
            _read_real(number.imag, dtype)
            return number
        if number.imag != 0:
            raise _misfit(number, dtype, "real numbers")
        number = number.real
    return _read_real(number, dtype)


def _read_real(number: float, dtype: DType) -> float:
    if dtype.is_inexact:
        is_finite = isinstance(number, int) or -math.inf < number < math.inf
        if is_finite and not (dtype.low < number < dtype.high and abs(number) <= _LARGEST):
            raise _misfit(number, dtype, f"magnitudes below {dtype.high:.6g}")
        if not is_finite and "fn" in dtype.name and number == number:
            raise _misfit(number, dtype, "no infinities")
        return float(number)
    if not dtype.low <= number <= dtype.high or number != int(number):
        raise _misfit(number, dtype, f"whole numbers from {dtype.low} to {dtype.high}")
    return bool(number) if dtype.kind == "bool" else int(number)


_LARGEST = float(np.finfo(np.float64).max)


def _misfit(number: Any, dtype: DType, holds: str) -> ValueError:
    return ValueError(
        f"the fill {number!r} does not fit in {dtype.name}, which holds {holds}. "
        "Use another fill, or convert the array first"
    )


def is_pint(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("pint"), "Quantity", ()))


def is_masked(array: Any) -> bool:
    """True if a cell is masked. Plain arrays are told first, since `numpy.ma` is slow to import."""
    return (
        isinstance(array, np.ndarray) and type(array) is not np.ndarray and np.ma.is_masked(array)
    )


def has_own_arithmetic(array: Any) -> bool:
    """True for an array that gives its numbers a meaning, as a unit does."""
    if not isinstance(array, np.ndarray):
        return is_pint(array)
    return type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__


def read_values(fill: Any, dtype: DType) -> np.ndarray:
    """Checks that the dtype holds every value of a fill in host memory, and returns the values."""
    if is_masked(fill):
        raise ValueError(MASKED_FILL)
    values = as_plain_array(fill, "the fill")
    if values.dtype.kind in "fc" and values.dtype.name == dtype.name:
        return values  # It holds them already.
    if values.dtype.kind == "V" and np.can_cast(values.dtype, np.float64):
        values = values.astype(np.float64)  # bfloat16 and its kin, which NumPy gets from JAX.
    if values.dtype.kind not in "biufc":
        raise TypeError(f"the fill of a {dtype.name} array must be numeric, but got {fill!r}")
    if values.dtype.kind == "c" and dtype.kind != "complex":
        if values.imag.any():
            raise _misfit(values[values.imag != 0][0].item(), dtype, "real numbers")
        values = values.real
    for part in (values.real, values.imag):
        suspects = part[np.isfinite(part)] if dtype.is_inexact else part
        if suspects.size and dtype.bits <= 64:
            _read_real(suspects.min().item(), dtype)
            _read_real(suspects.max().item(), dtype)
        if not dtype.is_inexact and part.dtype.kind == "f" and (part % 1).any():
            _read_real(part[part % 1 != 0][0].item(), dtype)
    return values


def as_plain_array(given: Any, what: str) -> np.ndarray:
    """Converts host data to an array, unless NumPy would drop a unit or a mask."""
    level = [given]
    while level:
        kinds = {*map(type, level)} - {bool, int, float, complex, str, list, tuple}
        for item in [item for item in level if type(item) in kinds] if kinds else []:
            if has_own_arithmetic(item):
                raise TypeError(
                    f"{what} holds a {type_name(item)}, whose meaning, such as a unit, would be "
                    "lost. Give plain numbers, or make both the array and its fill single arrays "
                    "of that type"
                )
            if is_masked(item):
                raise TypeError(f"{what} holds masked arrays. Join them with numpy.ma.stack first")
        is_nested = isinstance(level[0], (list, tuple))
        rows = [row for row in level if isinstance(row, (list, tuple))] if is_nested else []
        level = [*itertools.chain.from_iterable(rows)]
    return np.asarray(given)


def check_kind(fill: DType, dtype: DType) -> None:
    """Checks a fill by its dtype alone, since it is traced, lazy or on a device."""
    if fill.kind not in _KINDS or _KINDS.index(fill.kind) > _KINDS.index(dtype.kind):
        raise ValueError(
            f"a fill of dtype {fill.name} does not fit in {dtype.name}. Convert one to the other"
        )
