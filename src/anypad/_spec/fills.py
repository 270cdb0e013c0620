"""The operands of a job: its fills, its factors and its walls' coefficients.

A plan leaves them out, so that it serves any values of them. This module has, in order, the ways to
look them up, the checks of their shapes, and the checks of their values. One rule holds for every
library: an operand is never changed silently to fit the array's dtype, beyond a float's rounding.

Operands are told apart by identity, never by value, since one may be an array or may be traced.
"""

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
from anypad._spec.modes.base import Mode
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Axis, Border, Plan
from anypad._symbolic import holds_now
from anypad._toolkit import DType, Toolkit, is_number
from anypad._types import Array, Numeric, Shape, Span

Key: TypeAlias = tuple[int, bool, str]  # An axis, whether it is the side after, and a mode's field.
# The operands of a job, factors too. Each is a Python number, or an array of the padded array's
# library and dtype.
Fills: TypeAlias = dict[Key, Any]

_KINDS = ("bool", "integer", "float", "complex")  # Each can hold the kinds before it.

_LARGEST = float(np.finfo(np.float64).max)

MASKED_FILL = "the fill is masked, but the array has no mask. Make it one with numpy.ma.asarray"


def zero_fills(plan: Plan) -> Fills:
    """A zero for every fill of a plan. With the plan's factors, they give its linear part."""
    return {border.key_of(field): 0 for border in plan.borders for field in border.mode.fills}


def factors_of(plan: Plan, fills: Fills) -> Fills:
    """The operands that multiply the data: factors, and the coefficients of walls.

    The adjoint needs those, but not the fills.
    """
    keys = [
        border.key_of(field)
        for border in plan.borders
        for field in border.mode.operands
        if not border.mode.is_fill(field)
    ]
    return {key: fills[key] for key in keys}


def coefficients_of(border: Border, fills: Fills) -> dict[str, Any]:
    return {field: fills[border.key_of(field)] for field in border.mode.coefficients}


def fill_of(border: Border, fills: Fills) -> Numeric:
    """What a border's mode adds to it. It is 0 for a mode that has no fill."""
    return fills.get(border.key_of(border.mode.fill_field), 0)


def with_fixed_numbers(plan: Plan, fills: Fills) -> tuple[Plan, Fills]:
    """Moves the coefficients that are numbers from the operands into the plan."""
    rest = dict(fills)

    def fixed(border: Border) -> Border:
        found = [f for f, value in coefficients_of(border, fills).items() if is_number(value)]
        mode = border.mode.with_operands({f: rest.pop(border.key_of(f)) for f in found})
        return replace(border, mode=mode)

    return Plan(tuple(replace(a, borders=tuple(map(fixed, a.borders))) for a in plan.axes)), rest


def is_zero(fill: object) -> bool:
    """True for the Python integer 0.

    The integer 0 stands for the zero of any dtype, whose bytes are all zero.
    """
    return type(fill) is int and fill == 0


def shape_of(fill: Array) -> Shape:
    return () if is_number(fill) else tuple(fill.shape)


def distinct_fills(fills: Fills) -> list[Any]:
    """The operands of a job, without zeros. One that several sides share is listed once."""
    found: list[Numeric] = []
    for fill in fills.values():
        if not is_zero(fill) and not any(fill is other for other in found):
            found.append(fill)
    return found


def operand_index(fill: object, operands: Sequence[object]) -> int:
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

    def filler(self) -> Callable[[Sequence[Numeric]], Fills]:
        """A function that gives its fills for other values of the operands."""
        places = {
            key: None if is_zero(fill) else operand_index(fill, self.operands)
            for key, fill in self.fills.items()
        }
        return lambda values: {key: 0 if i is None else values[i] for key, i in places.items()}

    def with_values(self, values: Sequence[Numeric]) -> "Job":
        return Job(self.plan, self.filler()(values), values)


class FillSpan(NamedTuple):
    """Where an operand lies along one axis."""

    span: Span
    lacks_corners: bool  # True if it covers only the data of an axis that is padded earlier.


def fill_spans(
    shape: Shape, border: Border, plan: Plan, what: str = "fill"
) -> list[FillSpan | None]:
    """Checks an operand's shape, and finds where it lies on each axis. None where it broadcasts."""
    rank = len(plan.axes)
    if len(what) == 1:  # A letter alone would not read as a noun.
        what = f"coefficient {what}"
    if len(shape) > rank:
        raise ValueError(
            f"the {what} has shape {shape}, but the array has {rank} axes. A {what} is a number, "
            "or an array that broadcasts from the last axis"
        )
    if len(shape) == 1 and rank > 1 and plan.axes[-1].borders:
        raise ValueError(
            f"the {what} has shape {shape}, which is ambiguous when the last axis is padded. Give "
            "it two axes or more: a[None, :] runs along the last axis, and a[:, None] along the "
            "one before. For a colour, leave the channels out of axes="
        )
    spans: list[FillSpan | None] = [None] * (rank - len(shape))
    for axis, length in zip(plan.axes[len(spans) :], shape, strict=True):
        if holds_now(length == 1):
            spans.append(None)
            continue
        choices = fitting_spans(axis, border, plan)
        fits = [each for each in choices if holds_now(each.span[1] - each.span[0] == length)]
        if not fits:
            lengths = ["1", *[f"{stop - start}" for (start, stop), _ in choices]]
            raise ValueError(
                f"the {what} of axis {border.axis} has shape {shape}, which does not fit an array "
                f"of shape {plan.shape}. It must broadcast: its length along axis {axis.number} "
                f"must be {' or '.join(dict.fromkeys(lengths))}"
            )
        spans.append(fits[0])
    return spans


def fitting_spans(axis: Axis, border: Border, plan: Plan) -> list[FillSpan]:
    """The spans that an operand of `border` may cover on one axis.

    If several have the operand's length, the first is used.
    """
    if isinstance(border.mode, FaceGrid) and axis.number in border.mode.plane:
        return []
    if axis.number == border.axis:
        layers = FillSpan(border.uncropped_span, lacks_corners=False)
        return [] if border.mode.reads_data else [layers]
    is_earlier = axis.number < border.axis
    spans = [FillSpan((0, axis.size), lacks_corners=is_earlier)]
    if axis.borders and holds_now(axis.size == 0):
        spans = []  # It has no cell to make the corners from.
    if is_earlier:
        spans.append(FillSpan(axis.uncropped_span, lacks_corners=False))
        # A mode that reads across this axis may need cells that were cropped.
        if not any(axis.number in other.mode.other_axes for other in plan.borders):
            spans.append(FillSpan(axis.span, lacks_corners=False))
    return spans


def read_fills(
    plan: Plan,
    modes: Mapping[int, SideModes],
    read: Callable[[Any], Numeric],
    check_factor: Callable[[Mode, Array], None] | None = None,
) -> Fills:
    """Checks the operands of a job, and returns them by border and field.

    `read` checks one operand's values. The values are checked even on a side that is not padded.
    """
    borders = {border.key: border for border in plan.borders}
    given: list[object] = []  # An operand that several sides share is read once.
    checked: list[Numeric] = []
    fills = {}
    for axis, sides in modes.items():
        for is_after, mode in zip((False, True), sides, strict=True):
            for field, operand in mode.operands.items():
                is_fill = mode.is_fill(field)
                if not any(each is operand for each in given):
                    given.append(operand)
                    checked.append(
                        read(operand) if is_fill else read_factor(mode, field, operand, read)
                    )
                fill = checked[operand_index(operand, given)]
                if field == mode.factor_field and check_factor is not None:
                    check_factor(mode, fill)
                border = borders.get((axis, is_after))
                if border is not None:
                    fills[axis, is_after, field] = fill
                    fill_spans(shape_of(fill), border, plan, "fill" if is_fill else field)
    return fills


def read_factor(mode: Mode, field: str, factor: object, read: Callable[[Any], Numeric]) -> Any:
    """Reads a factor or a coefficient."""
    what = f"{type(mode).__name__}'s {field}"
    if has_own_arithmetic(factor) or is_masked(factor):
        raise TypeError(f"{what} must be plain numbers, with no unit or mask, but got {factor!r}")
    try:
        return read([*factor] if isinstance(factor, tuple) else factor)
    except ValueError as error:
        hint = ", so a complex one needs complex data" if _is_complex(factor) else ""
        raise ValueError(f"{what} must fit the array as a fill does{hint}: {error}") from None


def _is_complex(factor: object) -> bool:
    """For a number, or an array of any library. Their dtypes have nothing in common but names."""
    return isinstance(factor, complex) or "complex" in str(getattr(factor, "dtype", ""))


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
        lacks_infinity = "fn" in dtype.name  # "Finite and NaN", as in float8_e4m3fn.
        if lacks_infinity and not is_finite and number == number:
            raise _misfit(number, dtype, "no infinities")
        return float(number)
    if not dtype.low <= number <= dtype.high or number != int(number):
        raise _misfit(number, dtype, f"whole numbers from {dtype.low} to {dtype.high}")
    return bool(number) if dtype.kind == "bool" else int(number)


def _misfit(number: complex, dtype: DType, holds: str) -> ValueError:
    return ValueError(
        f"the fill {number!r} does not fit in {dtype.name}, which holds {holds}. "
        "Use another fill, or convert the array first"
    )


def is_pint(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("pint"), "Quantity", ()))


def is_masked(array: object) -> bool:
    """True if a cell is masked. Plain arrays are told first, since `numpy.ma` is slow to import."""
    return (
        isinstance(array, np.ndarray) and type(array) is not np.ndarray and np.ma.is_masked(array)
    )


def has_own_arithmetic(array: object) -> bool:
    """True for an array that gives its numbers a meaning, as a unit does."""
    if not isinstance(array, np.ndarray):
        return is_pint(array)
    return type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__


def read_values(fill: object, dtype: DType) -> np.ndarray:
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


def as_plain_array(given: object, what: str) -> np.ndarray:
    """Converts host data to an array, unless NumPy would drop a unit or a mask."""
    level = [given]  # The items at one depth of nested lists.
    while level:
        # Types are compared first, which is far quicker than a look at each item of a long list.
        unusual = {*map(type, level)} - {bool, int, float, complex, str, list, tuple}
        if unusual:
            for item in level:
                if type(item) in unusual:
                    _check_plain(item, what)
        if not isinstance(level[0], (list, tuple)):
            break
        rows = [row for row in level if isinstance(row, (list, tuple))]
        level = [*itertools.chain.from_iterable(rows)]
    return np.asarray(given)


def _check_plain(item: object, what: str) -> None:
    if has_own_arithmetic(item):
        raise TypeError(
            f"{what} holds a {type_name(item)}, whose meaning, such as a unit, would be lost. Give "
            "plain numbers, or make both the array and its fill single arrays of that type"
        )
    if is_masked(item):
        raise TypeError(f"{what} holds masked arrays. Join them with numpy.ma.stack first")


def check_kind(fill: DType, dtype: DType) -> None:
    """Checks a fill by its dtype alone, since it is traced, lazy or on a device."""
    if fill.kind not in _KINDS or _KINDS.index(fill.kind) > _KINDS.index(dtype.kind):
        raise ValueError(
            f"a fill of dtype {fill.name} does not fit in {dtype.name}. Convert one to the other"
        )
