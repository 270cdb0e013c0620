"""Padding and its adjoint in array-API operations alone: they trace, export and run anywhere."""

from collections.abc import Callable
from typing import Any, TypeAlias

from anypad._engines import borders
from anypad._fills import Fills
from anypad._modes.copying import CIRCULAR, REPLICATE
from anypad._modes.pole import Pole
from anypad._plan import Axis, Border, Plan, longitude_of
from anypad._toolkit import Toolkit, is_number, resized
from anypad._types import Array

AddAt: TypeAlias = Callable[[Array, int, int, Array], Array]


def pad(kit: Toolkit, x: Array, plan: Plan, fills: Fills) -> Array:
    """The result is `x` itself, or a view of it, if the plan has no borders."""
    for axis in plan.axes:
        x = _pad_axis(kit, x, plan, axis, fills)
    return x[plan.kept] if plan.crops else x


def _pad_axis(kit: Toolkit, x: Array, plan: Plan, axis: Axis, fills: Fills) -> Array:
    parts, lead, length = [x], 0, x.shape[axis.number]
    for border in axis.borders:
        # A tracer fixes a symbolic length that may be 0 or 1. Spare cells keep it clear of both.
        spare = 0 if kit.is_static(border.width) else 2
        start, stop = (0, border.width + spare) if border.is_after else (-spare, border.width)
        fill = widened_fill(kit, plan, border, fills)
        cells = borders.finished_cells(kit, x, plan, border, fill, start, stop)
        cells = kit.broadcast(cells, resized(x.shape, axis.number, stop - start))
        parts = [*parts, cells] if border.is_after else [cells, *parts]
        lead, length = lead - start, length + border.width
    padded = kit.join(parts, axis.number)
    if all(kit.is_static(border.width) for border in axis.borders):
        return padded
    return kit.part(padded, axis.number, lead, lead + length)


def widened_fill(kit: Toolkit, plan: Plan, border: Border, fills: Fills) -> Any:
    """An array fill must reach the corners: it wraps along circular axes and repeats otherwise."""
    fill = fills.get(border.key)
    if fill is None or is_number(fill):
        return fill
    for axis in plan.axes[: border.axis]:
        if fill.shape[axis.number] != 1:
            fill = _pad_axis(kit, fill, plan, corner_axis(axis), {})
    return fill


def corner_axis(axis: Axis) -> Axis:
    sides = tuple(
        Border(b.axis, b.size, b.width, b.is_after, CIRCULAR if b.mode == CIRCULAR else REPLICATE)
        for b in axis.borders
    )
    return Axis(axis.number, axis.size, axis.before, axis.after, sides)


def adjoint(kit: Toolkit, y: Array, plan: Plan, add_at: AddAt) -> Array:
    """The sums, unrounded: float32 for half precision. They may be a view of `y`."""
    y = kit.for_sums(y)
    for axis in adjoint_order(plan):
        y = _fold_axis(kit, uncrop(kit, y, axis), axis.uncropped(), add_at)
    return y


def adjoint_order(plan: Plan) -> list[Axis]:
    """Linear borders commute. Poles go last, so that their longitudes are unpadded by then."""
    poles = [a.number for a in plan.axes if any(isinstance(b.mode, Pole) for b in a.borders)]
    others = [axis for axis in plan.axes if axis.number not in poles]
    return [*others, *[plan.axes[number] for number in poles]]


def uncrop(kit: Toolkit, y: Array, axis: Axis) -> Array:
    """The transpose of cropping: zeros where cells were cut off."""
    before = [kit.zeros(y, axis.number, -axis.before)] if axis.before < 0 else []
    after = [kit.zeros(y, axis.number, -axis.after)] if axis.after < 0 else []
    return kit.join([*before, y, *after], axis.number)


def turned_back(kit: Toolkit, gradient: Array, border: Border) -> Array:
    """Half a turn is its own transpose."""
    if not isinstance(border.mode, Pole):
        return gradient
    number = longitude_of(border)
    return borders.turn(kit, gradient, Axis(number, gradient.shape[number], 0, 0, ()))


def _fold_axis(kit: Toolkit, y: Array, axis: Axis, add_at: AddAt) -> Array:
    if not axis.borders:
        return y
    x = kit.part(y, axis.number, axis.before, axis.before + axis.size)
    for border in axis.borders:
        start = axis.start_of(border)
        gradient = turned_back(kit, kit.part(y, axis.number, start, start + border.width), border)
        for position, addend in borders.spread(kit, gradient, border, 0, border.width):
            x = add_at(x, axis.number, position, addend)
    return x
