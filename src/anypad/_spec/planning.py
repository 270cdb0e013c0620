"""Makes a plan from widths and modes, and checks it against the shape and the dtype."""

import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

from anypad._checks import AdvisedError
from anypad._spec.arguments import SideModes
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import ZEROS
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Axis, Border, Plan
from anypad._symbolic import holds_now, maximum, minimum
from anypad._toolkit import DType, Toolkit
from anypad._types import Pair, Shape

_MAX_BYTES = 2**63 - 1
# A tracer fixes a symbolic length that may be 0 or 1. Spare cells keep it clear of both.
_SPARE = 2


class _Side(NamedTuple):
    """What is made on one side of an axis."""

    width: int | None  # None if it has no border.
    spare: int
    has_unknown_sign: bool


def make_plan(
    shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes], kit: Toolkit
) -> Plan:
    """Makes and checks the plan of a job. Axes that `pairs` leaves out are not padded."""
    pairs, modes = _with_grid(shape, pairs, modes, kit)
    axes = []
    for number, size in enumerate(shape):
        before, after = pairs.get(number, (0, 0))
        if holds_now(before + size + after < 0):
            raise ValueError(
                f"widths ({before}, {after}) would give axis {number}, of length {size}, the "
                f"length {before + size + after}. Crop at most what the axis has"
            )
        first, last = modes.get(number, (ZEROS, ZEROS))
        for crossed in first.other_axes + last.other_axes:
            first, last = first.beside(modes.get(crossed, ())), last.beside(modes.get(crossed, ()))
        axes.append(plan_axis(number, size, (before, after), (first, last), kit))
    plan = Plan(tuple(axes))
    for border in plan.borders:
        _check_dtype(border.mode, kit.info)
        border.mode.check_border(border.axis, border.width, border.is_after)
        _check_length(border)
        for other in [plan.axes[number] for number in border.mode.other_axes]:
            sides_of_other = [side.mode for side in other.borders]
            border.mode.check_other_axis(border.axis, other.number, other.size, sides_of_other)
    check_size(tuple(stop - start for start, stop in plan.box), kit)
    _check_positions(plan)
    return plan


def plan_axis(number: int, size: int, widths: Pair, modes: SideModes, kit: Toolkit) -> Axis:
    """Plans one axis: its span, and a border on each side that may have a positive width."""
    before, after = widths
    # Each is asked for once, since a tracer's answer changes as it learns more about the sizes.
    sides = [_plan_side(size, width, mode, kit) for width, mode in zip(widths, modes, strict=True)]

    is_symbolic = not all(kit.is_static(length) for length in (size, before, after))
    if is_symbolic:
        lead, tail = [0 if side.width is None else side.width for side in sides]
        start, stop = -lead, size + tail
        data_start, data_stop = 0, size
    else:
        start, stop = -before, size + after
        data_start = minimum(maximum(0, start), stop)
        data_stop = minimum(maximum(size, start), stop)

    borders = []
    for side, is_after, mode in zip(sides, (False, True), modes, strict=True):
        if side.width is not None:
            border = Border(
                axis=number,
                size=size,
                width=side.width,
                is_after=is_after,
                mode=mode.without_operands(),
                span=(data_stop, stop + side.spare)
                if is_after
                else (start - side.spare, data_start),
                spare=side.spare,
                can_branch=kit.can_branch(size, side.width),
            )
            borders.append(border)
    return Axis(
        number=number,
        size=size,
        before=before,
        after=after,
        borders=tuple(borders),
        span=(start, stop),
        inner=(data_start, data_stop),
        is_symbolic=is_symbolic,
        has_unknown_signs=sides[0].has_unknown_sign or sides[1].has_unknown_sign,
    )


def _plan_side(size: int, width: int, mode: Mode, kit: Toolkit) -> _Side:
    if kit.is_static(width) or _is_too_short(size, mode):
        return _Side(width if width > 0 else None, spare=0, has_unknown_sign=False)
    if kit.can_branch(width) or kit.is_never_negative(width):
        # A width of 0 keeps its border, so that it needs no traced program of its own.
        return _Side(width if width >= 0 else None, _SPARE, has_unknown_sign=False)
    return _Side(maximum(width, 0), _SPARE, has_unknown_sign=True)


def _is_too_short(size: int, mode: Mode) -> bool:
    return mode.shortest_axis > 0 and holds_now(size < mode.shortest_axis)


def _with_grid(
    shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes], kit: Toolkit
) -> tuple[Mapping[int, Pair], Mapping[int, SideModes]]:
    """Tells a face grid which two axes it is the mode of, and checks it against them."""
    axes = [a for a, sides in modes.items() if any(isinstance(s, FaceGrid) for s in sides)]
    if not any(holds_now(width > 0) for axis in axes for width in pairs.get(axis, ())):
        return pairs, {**modes, **dict.fromkeys(axes, (ZEROS, ZEROS))}
    grid, *others = [side.without_operands() for axis in axes for side in modes[axis]]
    if not isinstance(grid, FaceGrid) or any(other != grid for other in others):
        raise ValueError(
            f"a face grid must be the mode of both sides of exactly two axes, but axes {axes} "
            f"have the modes {[side for axis in axes for side in modes[axis]]}"
        )
    grid = grid.on_plane(axes, pairs)
    grid.check_shape(shape, pairs)
    for axis, sides in modes.items():
        crossed = [a for side in sides for a in side.other_axes if a in grid.other_axes]
        if crossed and axis not in axes:
            raise ValueError(
                f"the mode of axis {axis} reads across axis {crossed[0]}, which belongs to "
                f"{type(grid).__name__}"
            )
    # The steps of its corners depend on the widths, so a tracer must fix those.
    fixed = {
        axis: tuple(width if kit.is_static(width) else operator.index(width) for width in pair)
        for axis, pair in pairs.items()
        if axis in grid.other_axes
    }
    bound = {axis: (grid, grid) if axis in grid.plane else (ZEROS, ZEROS) for axis in axes}
    return {**pairs, **fixed}, {**modes, **bound}  # type: ignore[dict-item]


def reversed_plan(plan: Plan, kit: Toolkit) -> Plan:
    """The plan that crops what `plan` pads, and pads with zeros what it crops."""
    return Plan(
        tuple(
            plan_axis(a.number, a.padded_size, (-a.before, -a.after), (ZEROS, ZEROS), kit)
            for a in plan.axes
        )
    )


def unpadded_shape(shape: Shape, pairs: Mapping[int, Pair]) -> Shape:
    sizes = []
    for number, size in enumerate(shape):
        before, after = pairs.get(number, (0, 0))
        if holds_now(size < before + after):
            raise ValueError(
                f"widths ({before}, {after}) take {before + after} cells, but axis {number} of the "
                f"padded array has only {size}. Give the widths that it was padded with"
            )
        sizes.append(size - before - after)
    return tuple(sizes)


def check_size(shape: Shape, kit: Toolkit) -> None:
    if not all(kit.is_static(size) for size in shape):
        return
    cells = math.prod([size for size in shape if size > 0])
    if cells * max(1, kit.info.bits // 8) > _MAX_BYTES:
        raise ValueError(
            f"the output would have shape {shape}, whose size does not fit in 64 bits. "
            "Use smaller widths"
        )


def _check_positions(plan: Plan) -> None:
    for axis in plan.axes:
        if not axis.is_symbolic and maximum(-axis.span[0], axis.span[1]) >= _MAX_BYTES:
            raise ValueError(
                f"widths ({axis.before}, {axis.after}) reach positions of axis {axis.number} that "
                "do not fit in 64 bits. Use smaller widths"
            )


def _check_dtype(mode: Mode, dtype: DType) -> None:
    if mode.has_complex_weights and dtype.kind != "complex":
        raise TypeError(
            f"mode {mode.name!r} has complex weights, so it needs complex data, but the array is "
            f"{dtype.name}. Convert it first"
        )
    if dtype.is_inexact or mode.only_copies or (mode.takes_integers and dtype.kind == "integer"):
        return
    work, remedy = mode.arithmetic
    raise TypeError(
        f"mode {mode.name!r} {work}, which it cannot do in {dtype.name}. Convert the array to a "
        f"float dtype first, or {remedy}"
    )


def _check_length(border: Border) -> None:
    mode = border.mode
    if _is_too_short(border.size, mode):
        instead = "'replicate' or 'constant'" if border.size else "'constant'"
        raise AdvisedError(
            f"mode {mode.name!r} needs an axis of length {mode.shortest_axis} or more, but axis "
            f"{border.axis} has length {border.size}.",
            f"Use {instead} there, or leave that axis out, as with axes=(-2, -1)",
            f"Use {instead} there, or leave that axis out, as with --axes=-2,-1",
        )
    widest = mode.widest_border(border.size)
    if widest is not None and holds_now(border.width > widest):
        raise ValueError(
            f"mode {mode.name!r} can pad axis {border.axis}, of length {border.size}, by at most "
            f"{maximum(widest, 0)}, but the width is {border.width}"
        )
