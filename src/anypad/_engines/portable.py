"""Padding and its adjoint in array-API operations alone: they trace, export and run anywhere."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from anypad._engines import borders
from anypad._fills import Fills
from anypad._modes.copying import CIRCULAR, REPLICATE, Constant
from anypad._modes.pole import Pole
from anypad._plan import Axis, Border, Plan, longitude_of
from anypad._symbolic import holds_now
from anypad._toolkit import Toolkit, is_number, resized
from anypad._types import Array

AddAt: TypeAlias = Callable[[Array, int, int, Array], Array]


def pad(kit: Toolkit, x: Array, plan: Plan, fills: Fills) -> Array:
    """The result is `x` itself, or a view of it, if the plan has no borders."""
    for axis in plan.axes:
        x = _pad_axis(kit, x, plan, axis, fills)
    return crop(kit, x, plan)


def crop(kit: Toolkit, y: Array, plan: Plan) -> Array:
    for axis in plan.axes:
        if axis.crops:
            part, start = kit.part_or_whole if axis.has_unknown_signs else kit.part, axis.cropped[0]
            y = part(y, axis.number, start, start + axis.padded_size)
    return y


def _pad_axis(kit: Toolkit, x: Array, plan: Plan, axis: Axis, fills: Fills) -> Array:
    parts = [x]
    for border in axis.borders:
        start, stop = border.extent
        fill = widened_fill(kit, plan, border, fills)
        cells = borders.finished_cells(kit, x, plan, border, fill, start, stop)
        cells = kit.broadcast(cells, resized(x.shape, axis.number, stop - start))
        parts = [*parts, cells] if border.is_after else [cells, *parts]
    padded, (lead, tail) = kit.join(parts, axis.number), axis.spare
    if not (lead or tail):
        return padded
    # At once: Inductor fails on the strides of an array with spare cells along two axes.
    return kit.part(padded, axis.number, lead, lead + axis.uncropped().padded_size)


def widened_fill(kit: Toolkit, plan: Plan, border: Border, fills: Fills) -> Any:
    """An array fill must reach the corners: it wraps along circular axes and repeats otherwise."""
    fill = fills.get(border.key)
    if fill is None or is_number(fill):
        return fill
    for axis in plan.axes[: border.axis]:
        if holds_now(fill.shape[axis.number] != 1):
            fill = _pad_axis(kit, fill, plan, corner_axis(axis), {})
    return fill


def corner_axis(axis: Axis) -> Axis:
    sides = [replace(b, mode=CIRCULAR if b.mode == CIRCULAR else REPLICATE) for b in axis.borders]
    return replace(axis, borders=tuple(sides))


def adjoint(kit: Toolkit, y: Array, plan: Plan, add_at: AddAt) -> Array:
    """The sums, unrounded: float32 for half precision. They may be a view of `y`."""
    y = kit.for_sums(y)
    for axis in adjoint_order(plan):
        y = _fold_axis(kit, uncrop(kit, y, axis), axis.uncropped().with_spare_cells(), add_at)
    return y


def adjoint_order(plan: Plan) -> list[Axis]:
    """Linear borders commute. Poles go last, so that their longitudes are unpadded by then."""
    poles = [a.number for a in plan.axes if any(isinstance(b.mode, Pole) for b in a.borders)]
    others = [axis for axis in plan.axes if axis.number not in poles]
    return [*others, *[plan.axes[number] for number in poles]]


def uncrop(kit: Toolkit, y: Array, axis: Axis) -> Array:
    """The transpose of cropping: zeros where cells were cut off, spare ones too."""
    before, after = [
        [kit.zeros(y, axis.number, count + spare)] if spare or count > 0 else []
        for count, spare in zip(axis.cropped, axis.spare, strict=True)
    ]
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
    number = axis.number
    x = kit.part(y, number, axis.before, axis.before + axis.size)
    for border in [border for border in axis.borders if not isinstance(border.mode, Constant)]:
        (start, stop), origin = border.extent, axis.start_of(border)
        gradient = turned_back(kit, kit.part(y, number, origin, origin + stop - start), border)
        for position, addend in borders.spread(kit, gradient, border, start, stop):
            if borders.is_indexed(kit, border):
                x = x + addend
            else:
                x = add_at(x, number, position, addend)
    return x
