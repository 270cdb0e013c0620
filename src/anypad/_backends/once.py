"""Pads with no cache, for the backends that pad arrays of their own, such as labels."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anypad._backends.arrays import recognise_array
from anypad._backends.base import Backend
from anypad._spec.arguments import Dimensions, SideModes, read_modes
from anypad._spec.fills import Fills, coefficients_of, read_fill, read_fills, shape_of
from anypad._spec.modes.base import Mode, Scaled
from anypad._spec.modes.conditions import Wall
from anypad._spec.modes.names import Sides
from anypad._spec.plan import Border, Plan
from anypad._spec.planning import make_plan
from anypad._symbolic import holds_now, is_compiling
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Pair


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
    return backend.prepare_pad(x, plan, fills_of(backend, x, plan, checked, kit), out)(x, out)


def fills_of(
    backend: Backend,
    x: Array,
    plan: Plan,
    modes: Mapping[int, SideModes],
    kit: Toolkit,
    checked: Sequence[Any] = (),
) -> Fills:
    def read(fill: Any) -> Any:
        if any(fill is operand for operand in checked):
            return fill
        return read_fill(fill, kit, lambda array: backend.adopt_fill(array, x, kit))

    fills = read_fills(plan, backend.aligned(x, plan, modes), read, check_factor)
    for wall in [border for border in plan.borders if border.mode.fill_per_level is not None]:
        check_coefficients(wall, coefficients_of(wall, fills))
        key = *wall.key, str(wall.mode.fill_field)
        lengths = zip(plan.axes[::-1], shape_of(fills[key])[::-1], strict=False)
        for axis, length in lengths:
            # A length of 1 has other corners, so a program that was traced without it must fail.
            is_earlier = axis.number < wall.axis and not all(
                b.mode.only_copies for b in axis.borders
            )
            if is_earlier and not kit.can_branch(length) and holds_now(length > 1):
                fills[key] = kit.require(fills[key], length - 2)
    return fills


def check_factor(mode: Mode, factor: Any) -> None:
    """For one that was read as a fill. A number was checked when its mode was made."""
    assert isinstance(mode, Scaled)
    values = None if is_number(factor) else _host_values(factor)
    if values is not None:
        mode.check_factor(values)


def check_coefficients(wall: Border, coefficients: Mapping[str, Any]) -> None:
    """Checks those that are operands, as far as their values are at hand."""
    if not coefficients or is_compiling():
        return
    assert isinstance(wall.mode, Wall)
    width = wall.width if isinstance(wall.width, int) else 1
    if all(map(is_number, coefficients.values())):
        wall.mode.check_coefficients(width, coefficients)
        return
    shapes = [shape_of(each)[::-1] for each in coefficients.values()]
    for lengths in itertools.zip_longest(*shapes, fillvalue=1):
        if all(isinstance(length, int) for length in lengths) and len({*lengths} - {1}) > 1:
            raise ValueError(
                f"the coefficients of mode {wall.mode.name!r} must broadcast against each other, "
                f"but their shapes are {[shape[::-1] for shape in shapes]}"
            )
    found = {f: c if is_number(c) else _host_values(c) for f, c in coefficients.items()}
    known = {field: values for field, values in found.items() if values is not None}
    for field, values in known.items():
        is_half = str(getattr(coefficients[field], "dtype", "")) in ("float16", "torch.float16")
        if is_half and np.any((values != 0) & (abs(values) < np.finfo(np.float16).tiny)):
            raise ValueError(
                f"the {field} of mode {wall.mode.name!r} is too small to keep its digits in "
                "float16. Scale the condition, give a number, or convert the array to float32"
            )
    wall.mode.check_coefficients(width, known)


def _host_values(operand: Array) -> np.ndarray | None:
    if is_compiling():
        return None
    is_host = isinstance(operand, np.ndarray)
    return operand if is_host else recognise_array(operand)[0].host_values(operand)
