"""Reads a border's operands, and extends them into the corners that they lack.

A border lies across the borders of earlier axes, but an operand of the input's length does not. A
wall's profile is continued there as its field is, by scheduling it as if it were the data: any
other rule would leave a jump in the corner, which a mixed derivative divides by the spacing. The
wall's coefficients go with it, but take no sign or offset. Other operands wrap along a
circular axis, and repeat their edge along any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from anypad._spec.fill_shapes import fill_spans
from anypad._spec.fills import Fills, is_zero, operand_index, shape_of
from anypad._spec.modes.base import Mode, Run, cell_at
from anypad._spec.modes.copying import REPLICATE
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Border, Plan
from anypad._steps.kinds import (
    FIRST_FILL,
    Buffer,
    Copy,
    Read,
    Scaling,
    Segment,
    Step,
    segment_of,
    zero_of,
)
from anypad._steps.reaches import Reach, Reaches, box_of
from anypad._toolkit import is_number, resized
from anypad._types import Box, Span


class Scheduler(Protocol):
    """What `Operands` needs of the scheduler in `schedule`."""

    plan: Plan
    steps: list[Step]
    role: Literal["scratch", "fill"]

    def scratch(self, box: tuple[Span | None, ...]) -> Buffer: ...

    def write(self, x: Buffer, target: Buffer, reaches: Reaches) -> None: ...


@dataclass(frozen=True)
class _Profile:
    """A wall's profile that is being continued."""

    wall: Border
    across: Reaches  # Where the wall lies.
    cornered: list[int]  # The axes on which the profile came with its corners.


class Operands:
    """The operands of one job. `listed` has them in the order of their buffers."""

    def __init__(self, scheduler: Scheduler, fills: Fills, listed: Sequence[Any]) -> None:
        self.scheduler, self.fills, self.listed = scheduler, fills, listed
        self.zero = zero_of(len(scheduler.plan.axes))
        self._profile: _Profile | None = None

    def buffer(self, border: Border, field: str | None) -> tuple[Buffer, list[int]]:
        """The buffer of one of a border's operands, and the axes on which it lacks corners."""
        fill = self.fills.get((*border.key, str(field)), 0)
        if is_zero(fill):
            return self.zero, []
        number = FIRST_FILL + operand_index(fill, self.listed)
        spans = fill_spans(shape_of(fill), border, self.scheduler.plan)
        short = [axis for axis, (_, lacks_corners) in enumerate(spans) if lacks_corners]
        is_exact = is_number(fill) and field in border.mode.coefficient_fields
        return Buffer(number, "fill", tuple(span for span, _ in spans), is_exact), short

    def read(self, across: Reaches, border: Border, field: str | None) -> Read:
        """A read of a border's operand, for a border that lies across these reaches."""
        fill, short = self.buffer(border, field)
        if self._profile is not None:
            return Read(self._for_profile(self._profile, fill, short, across, border, field))
        if border.mode.fill_per_level is not None:
            is_fill = field == border.mode.fill_field
            return Read(self._continued(fill, short, across, border, is_fill=is_fill))
        layers, fill = fill.box[border.axis], self._repeated(fill, short, across, border)
        if layers is None or not border.spare:
            return Read(fill)
        segment = Segment(border.span, (Run(layers[0], 1, border.width),), layers[0])
        return Read(fill, ((border.axis, (segment,)),))  # Spare cells may hold any of the layers.

    def _repeated(self, fill: Buffer, short: list[int], across: Reaches, border: Border) -> Buffer:
        """An operand whose corners wrap, or repeat its edge."""
        if not any(across[axis].borders for axis in short):
            return fill
        reaches = [_in_place(*pair, border) for pair in zip(across, fill.box, strict=True)]
        for axis in short:
            sides = tuple(map(_repeating, across[axis].borders))
            reaches[axis] = replace(across[axis], borders=sides)
        return self._extended(fill, tuple(reaches))

    def _continued(
        self, fill: Buffer, short: list[int], across: Reaches, wall: Border, *, is_fill: bool
    ) -> Buffer:
        """A wall's profile or coefficient, whose corners follow the modes of the earlier axes."""
        varied = sorted(_varied(fill))
        cornered = [axis for axis in varied if axis < wall.axis and axis not in short]
        sides = [side for reach in across for side in reach.borders]
        # Robin's value is a multiple of `a` and `b`, so it goes no further than they can.
        terms = [self.buffer(wall, name)[0] for name in ("a", "b")] if is_fill else [fill]
        bound = {axis for term in terms for axis in _varied(term)}
        followed = {
            side.key: side
            for side in sides
            if _is_followed(side, wall, varied, cornered)
            and (_for_coefficients(side) or bound.isdisjoint([side.axis, *side.mode.other_axes]))
        }
        if not followed:
            return self._repeated(fill, short, across, wall)

        def continuing(side: Border) -> Border:
            mode = side.mode.for_profile(side.size) if is_fill else _for_coefficients(side)
            return replace(side, mode=mode) if mode and side.key in followed else _repeating(side)

        # A sign for each channel, or a seam, makes the corners vary where the profile does not.
        spread = {axis for side in followed.values() for axis in self._axes_of(side)}
        if "a" in wall.mode.coefficients and any(side.mode.fills for side in followed.values()):
            spread |= _varied(self.buffer(wall, "a")[0])
        spread -= {wall.axis, *varied}
        if spread:
            box = tuple((0, r.axis.size) if r.axis.number in spread else None for r in across)
            whole = self._scratch(tuple(a or b for a, b in zip(fill.box, box, strict=True)))
            self.scheduler.steps.append(Copy(whole, _cells_of(whole), (Read(fill),)))
            fill = whole
        reaches = tuple(
            _in_place(reach, span, wall)
            if span is None or reach.axis.number in cornered
            else replace(reach, borders=tuple(map(continuing, reach.borders)))
            for reach, span in zip(across, fill.box, strict=True)
        )
        self._profile = _Profile(wall, across, cornered)
        fill, self._profile = self._extended(fill, reaches), None
        return fill

    def _axes_of(self, side: Border) -> list[int]:
        """The axes along which a side's cells may vary, even if its source's do not."""
        axes = [a for field in side.mode.operands for a in _varied(self.buffer(side, field)[0])]
        return [side.axis, *axes, *(side.mode.other_axes * isinstance(side.mode, FaceGrid))]

    def _for_profile(
        self,
        profile: _Profile,
        fill: Buffer,
        short: list[int],
        across: Reaches,
        side: Border,
        field: str | None,
    ) -> Buffer:
        """An operand of an earlier side, as it applies to a wall's profile.

        It is taken at the cell next to the wall. A fill raises the field, and so raises the
        profile by what the wall makes of that.
        """
        wall, is_factor = profile.wall, field == side.mode.factor_field
        weight = 1 if is_factor or fill is self.zero else wall.mode.fill_per_level
        if weight == 0:
            return self.zero
        number = 1 if weight is ... else weight
        if number != 1 or fill.box[wall.axis] is not None:
            edge = replace(segment_of(wall, cell_at(0)), span=(0, 1), limit=None)
            read = Read(fill, () if fill.box[wall.axis] is None else ((wall.axis, (edge,)),))
            fill = self._scratch(resized(fill.box, wall.axis, None))
            step = Scaling(fill, _cells_of(fill), (read,), border=wall, weight=number or 1)
            self.scheduler.steps.append(step)
        short = [*short, *[a for a in profile.cornered if a > side.axis and fill.box[a]]]
        fill = self._repeated(fill, short, _with_corners(profile, fill, short, across), side)
        return self._times_a(profile, fill, across, side) if weight is ... else fill

    def _times_a(self, profile: _Profile, fill: Buffer, across: Reaches, side: Border) -> Buffer:
        """An earlier side's fill, times the wall's coefficient `a` where the two meet."""
        a, short = self.buffer(profile.wall, "a")
        box = resized(box_of(across), side.axis, side.span)
        across = _with_corners(profile, a, short, across)
        inner = (side.span[0],) * 2 if side.is_after else (side.span[1],) * 2
        own = Reach(across[side.axis].axis, side.span, inner, (side,), is_narrowed=True)
        a = self._repeated(a, short, resized(across, side.axis, own), profile.wall)
        spans = zip(box, fill.box, a.box, strict=True)
        product = self._scratch(tuple(span if one or other else None for span, one, other in spans))
        reads, wall = (Read(fill), Read(a)), profile.wall
        self.scheduler.steps.append(
            Scaling(product, _cells_of(product), reads, border=wall, coefficients=("a",))
        )
        return product

    def _scratch(self, box: tuple[Span | None, ...]) -> Buffer:
        return replace(self.scheduler.scratch(box), role="fill")

    def _extended(self, fill: Buffer, reaches: Reaches) -> Buffer:
        """Schedules an operand as if it were the data."""
        spans = zip(reaches, fill.box, strict=True)
        target = self._scratch(tuple(None if s is None else reach.span for reach, s in spans))
        role, self.scheduler.role = self.scheduler.role, "fill"
        self.scheduler.write(fill, target, reaches)
        self.scheduler.role = role
        return target


def _is_followed(side: Border, wall: Border, varied: list[int], cornered: list[int]) -> bool:
    """True if a wall's profile follows the mode of an earlier side.

    A length of 1 holds all along its axis, corners included, as a number does.
    """
    mode, others = side.mode, side.mode.other_axes
    if mode.for_profile(side.size) is None or side.axis in cornered or wall.axis in others:
        return False
    if isinstance(mode, FaceGrid) and any(axis in cornered for axis in others):
        return False
    return any(axis in varied for axis in (side.axis, *others))


def _for_coefficients(side: Border) -> Mode | None:
    mode = side.mode.for_profile(side.size)
    return mode and mode.for_coefficients()


def _with_corners(profile: _Profile, operand: Buffer, short: list[int], across: Reaches) -> Reaches:
    """Gives the reaches their borders back where a profile has corners that an operand lacks."""
    for axis in profile.cornered:
        outer = profile.across[axis]
        if axis in short and operand.box[axis] is not None and outer.borders:
            own = outer if outer.axis.is_symbolic else outer.within(across[axis].span)
            across = resized(across, axis, own)
    return across


def _varied(buffer: Buffer) -> set[int]:
    return {axis for axis, span in enumerate(buffer.box) if span is not None}


def _repeating(side: Border) -> Border:
    wraps = side.mode.is_periodic and side.mode.plain_copy(0)
    return replace(side, mode=wraps or REPLICATE)


def _in_place(reach: Reach, span: Span | None, border: Border) -> Reach:
    """The reach of an operand along an axis on which it is not extended."""
    is_own = span is None or reach.axis.number == border.axis
    return reach.narrowed(span or (0, 1)) if is_own else reach.narrowed(reach.span)


def _cells_of(buffer: Buffer) -> Box:
    return tuple(span or (0, 1) for span in buffer.box)
