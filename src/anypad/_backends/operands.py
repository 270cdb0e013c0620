"""Reads and checks the operands of a job, and pads with no cache, as labels need."""

from __future__ import annotations  # So that defining an inner function evaluates none.

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from anypad._backends.arrays import is_instance, recognise_array
from anypad._backends.base import Backend, is_host_data
from anypad._spec.arguments import Dimensions, SideModes, read_modes
from anypad._spec.fills import Fills, coefficients_of, read_fill, read_fills, shape_of
from anypad._spec.modes.base import Mode, Scaled
from anypad._spec.modes.conditions import Wall
from anypad._spec.modes.names import Sides
from anypad._spec.plan import Border, Plan
from anypad._spec.planning import make_plan
from anypad._symbolic import holds_now, is_compiling
from anypad._toolkit import DType, Toolkit, is_number
from anypad._types import Array, Pair

# In any precision, a sum of products of two numbers of these magnitudes is safe to divide by.
SMALLEST_USUAL, LARGEST_USUAL = 1e-18, 1e18


def pad_once(
    backend: Backend,
    x: Array,
    pairs: Mapping[int, Pair],
    modes: Mapping[int, SideModes],
    out: Array | None = None,
) -> Array:
    kit, sides = backend.toolkit(x), {axis: Sides(*pair) for axis, pair in modes.items()}
    checked = read_modes(Dimensions(x.ndim), pairs, sides, None, by_dict=True)
    plan = make_plan(backend.shape(x), pairs, checked, kit)
    return backend.pads.pad(x, plan, fills_of(backend, x, plan, checked, kit), out)


def fills_of(
    backend: Backend,
    x: Array,
    plan: Plan,
    modes: Mapping[int, SideModes],
    kit: Toolkit,
    checked: Sequence[object] = (),
) -> Fills:
    def read(fill: object) -> Array | complex:
        if any(fill is operand for operand in checked):
            return fill
        return read_fill(fill, kit, lambda array: backend.fills.adopt(array, x, kit))

    modes = backend.labels.aligned(x, plan, modes)
    fills = read_fills(plan, modes, read, functools.partial(check_factor, dtype=kit.info))
    for wall in [border for border in plan.borders if border.mode.fill_per_level is not None]:
        axis_number, is_after = wall.key
        given = modes[axis_number][is_after]
        for field, coefficient in given.coefficients.items():
            check_digits(given, field, coefficient, kit.info)
        check_coefficients(wall, coefficients_of(wall, fills), kit.info)
        key = *wall.key, str(wall.mode.fill_field)
        fills[key] = _pin_broadcasting(fills[key], wall, plan, kit)
    return fills


def _pin_broadcasting(fill: Array | complex, wall: Border, plan: Plan, kit: Toolkit) -> Array:
    """Makes a program that was traced with a long fill fail on one of length 1.

    That has other corners, where an earlier axis computes its border.
    """
    for axis, length in zip(plan.axes[::-1], shape_of(fill)[::-1], strict=False):
        computes = not all(border.mode.only_copies for border in axis.borders)
        is_symbolic = axis.number < wall.axis and computes and not kit.can_branch(length)
        if is_symbolic and holds_now(length > 1):
            fill = kit.require(fill, length - 2)
    return fill


def check_factor(mode: Mode, factor: Array | complex, dtype: DType) -> None:
    """Checks one that was read as a fill. Its reciprocal must fit the dtype too."""
    assert isinstance(mode, Scaled)
    values = _host_values(factor)
    if values is None:
        return
    if not is_number(values):  # A number was checked when its mode was made.
        mode.check_factor(values)
    if mode.is_periodic and dtype.is_inexact and np.any(abs(values) <= smallest_factor(dtype)):
        raise ValueError(
            f"{type(mode).__name__}'s factor is too small for {dtype.name}, since the cells before "
            "the data are divided by it. Use a larger one, or convert the array to a wider dtype"
        )


def smallest_factor(dtype: DType) -> float:
    return 1 / min(dtype.high, sys.float_info.max)


def is_usual(coefficient: complex) -> bool:
    """False for a number with which `check_divisor` might raise."""
    return SMALLEST_USUAL < abs(coefficient) < LARGEST_USUAL or coefficient == 0


def check_digits(mode: Mode, field: str, given: object, dtype: DType) -> None:
    """Checks an array of coefficients as it was given, since in float16 it may round to zero."""
    values = None if dtype.name != "float16" or is_number(given) else _host_values(given)
    if values is None or isinstance(given, np.generic):
        return
    if np.any((values != 0) & (abs(values) < np.finfo(np.float16).tiny)):
        raise ValueError(
            f"the {field} of mode {mode.name!r} is too small to keep its digits in "
            "float16. Scale the condition, give a number, or convert the array to float32"
        )


def check_divisor(wall: Wall, known: Mapping[str, Array], dtype: DType) -> None:
    """Raises if the divisor of the weights is zero or infinite in the precision of the sums.

    `known` has the values of the coefficients that are operands, as far as they are at hand.
    """
    if known.keys() != wall.coefficients.keys():
        return
    coefficients = {f: known.get(f, getattr(wall, f)) for f in wall.coefficient_fields}
    if all(is_number(each) and is_usual(each) for each in coefficients.values()):
        return
    tiny = float(np.finfo(np.float32 if dtype.bits <= 32 else np.float64).tiny)
    sizes = {field: np.float64(1) * abs(each) for field, each in coefficients.items()}
    with np.errstate(over="ignore"):
        level, slope, _ = wall.condition(sizes)
        divisor = abs(slope) if wall.on_grid else abs(level) + abs(slope)
    if np.any((divisor < tiny) | (divisor > 1 / tiny)):
        raise ValueError(
            f"the coefficients of mode {wall.name!r} give a divisor that is zero or infinite in "
            f"{dtype.name}. Scale the condition, or convert the array to a wider dtype"
        )


def check_coefficients(
    wall: Border, coefficients: Mapping[str, Array | complex], dtype: DType
) -> None:
    """Checks those that are operands, as far as their values are at hand."""
    if not wall.mode.coefficient_fields or is_compiling():
        return
    assert isinstance(wall.mode, Wall)
    width = wall.width if isinstance(wall.width, int) else 1
    if all(map(is_number, coefficients.values())):
        if coefficients:
            wall.mode.check_coefficients(width, coefficients)
        if not (coefficients and all(map(is_usual, coefficients.values()))):
            check_divisor(wall.mode, coefficients, dtype)
        return
    shapes = [shape_of(each)[::-1] for each in coefficients.values()]
    for lengths in itertools.zip_longest(*shapes, fillvalue=1):
        if all(isinstance(length, int) for length in lengths) and len({*lengths} - {1}) > 1:
            raise ValueError(
                f"the coefficients of mode {wall.mode.name!r} must broadcast against each other, "
                f"but their shapes are {[shape[::-1] for shape in shapes]}"
            )
    found = {field: _host_values(each) for field, each in coefficients.items()}
    known = {field: values for field, values in found.items() if values is not None}
    wall.mode.check_coefficients(width, known)
    check_divisor(wall.mode, known, dtype)


def _host_values(operand: Array) -> Array | None:
    """An operand as a number or a NumPy array, unless that needs a transfer or a computation."""
    if is_compiling():
        return None
    if is_number(operand) or isinstance(operand, np.ndarray):
        return operand
    if is_instance(operand, "xarray", "DataArray"):
        return _host_values(operand.data)
    if is_host_data(operand):
        return np.asarray(operand)
    backend, _ = recognise_array(operand)
    return backend.fills.host_values(operand)
