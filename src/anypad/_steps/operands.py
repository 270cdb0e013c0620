"""Reads a border's operands, and extends them into the corners that they lack.

A border lies across the borders of earlier axes, but an operand of the input's length does not.

- A wall's *profile*, which is its fill, is continued there as its field is, by scheduling it as if
  it were the data. Any other rule would leave a jump in the corner, which a mixed derivative
  divides by the spacing.
- The wall's coefficients go with it, but take no sign or offset. They do not go on in a straight
  line, which could take them to a zero divisor. There they repeat their edge, and so does the
  profile.
- Other operands wrap along a circular axis, and repeat their edge along any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from anypad._spec.fills import Fills, fill_spans, is_zero, operand_index, shape_of
from anypad._spec.modes.base import Mode, Run, cell_at
from anypad._spec.modes.copying import REPLICATE
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Border
from anypad._steps.drafts import Draft, Reach, Reaches, box_of
from anypad._steps.kinds import (
    FIRST_FILL,
    Buffer,
    Copy,
    Read,
    Scaling,
    Segment,
    Track,
    segment_of,
)
from anypad._toolkit import is_number, resized
from anypad._types import Span


class _Placed(NamedTuple):
    """An operand as a buffer."""

    buffer: Buffer
    short_axes: list[int]  # Those on which it lacks the corners.


@dataclass(frozen=True)
class _Profile:
    """A wall's profile that is being continued."""

    wall: Border
    across: Reaches  # Where the wall lies.
    cornered: list[int]  # The axes on which the profile came with its corners.


class Operands:
    """The operands of one job."""

    def __init__(
        self,
        draft: Draft,
        fills: Fills,
        listed: Sequence[object],
        write: Callable[[Buffer, Buffer, Reaches], None],
    ) -> None:
        """`listed` has them in the order of their buffers. `write` schedules one's extension."""
        self.draft, self.fills, self.listed, self.write = draft, fills, listed, write
        self._profile: _Profile | None = None

    def buffer(self, border: Border, field: str | None) -> Buffer:
        """One of a border's operands, as it was given."""
        return self._placed(border, field).buffer

    def read(self, across: Reaches, border: Border, field: str | None) -> Read:
        """A read of a border's operand, for a border that lies across these reaches."""
        given = self._placed(border, field)
        if self._profile is not None:
            return Read(self._for_profile(self._profile, given, across, border, field))
        if border.mode.fill_per_level is not None:
            is_fill = field == border.mode.fill_field
            return Read(self._continued(given, across, border, is_fill=is_fill))
        layers, fill = given.buffer.box[border.axis], self._repeated(given, across, border)
        if layers is None or not border.spare:
            return Read(fill)
        # Spare cells may hold any of the layers.
        segment = Segment(border.span, (Run(layers[0], 1, border.width),), anchor=layers[0])
        return Read(fill, (Track(border.axis, (segment,)),))

    def _placed(self, border: Border, field: str | None) -> _Placed:
        fill = self.fills.get(border.key_of(field), 0)
        if is_zero(fill):
            return _Placed(self.draft.zero, [])
        spans = fill_spans(shape_of(fill), border, self.draft.plan)
        buffer = Buffer(
            number=FIRST_FILL + operand_index(fill, self.listed),
            role="fill",
            box=tuple(None if each is None else each.span for each in spans),
            is_number=is_number(fill) and field in border.mode.coefficient_fields,
        )
        short_axes = [a for a, each in enumerate(spans) if each is not None and each.lacks_corners]
        return _Placed(buffer, short_axes)

    def _repeated(self, given: _Placed, across: Reaches, border: Border) -> Buffer:
        """An operand whose corners wrap, or repeat its edge."""
        fill, short_axes = given
        if not any(across[axis].borders for axis in short_axes):
            return fill
        spans = zip(across, fill.box, strict=True)
        reaches = [_in_place(reach, span, border) for reach, span in spans]
        for axis in short_axes:
            sides = tuple(map(_repeating, across[axis].borders))
            reaches[axis] = replace(across[axis], borders=sides)
        return self._extended(fill, tuple(reaches))

    def _continued(self, given: _Placed, across: Reaches, wall: Border, *, is_fill: bool) -> Buffer:
        """A wall's profile or coefficient, whose corners follow the modes of the earlier axes."""
        fill = given.buffer
        varied = sorted(fill.varied_axes)
        cornered = [axis for axis in varied if axis < wall.axis and axis not in given.short_axes]
        # Robin's value is a multiple of `a` and `b`, so it goes no further than they can.
        coefficients = [self.buffer(wall, name) for name in ("a", "b")] if is_fill else [fill]
        bound = {axis for each in coefficients for axis in each.varied_axes}
        followed = {
            side.key: side
            for reach in across
            for side in reach.borders
            if _is_followed(side, wall, varied, cornered)
            and (_for_coefficients(side) or bound.isdisjoint([side.axis, *side.mode.other_axes]))
        }
        if not followed:
            return self._repeated(given, across, wall)

        def continuing(side: Border) -> Border:
            mode = side.mode.for_profile(side.size) if is_fill else _for_coefficients(side)
            return replace(side, mode=mode) if mode and side.key in followed else _repeating(side)

        fill = self._spread(fill, [*followed.values()], wall)
        reaches = tuple(
            _in_place(reach, span, wall)
            if span is None or reach.axis.number in cornered
            else replace(reach, borders=tuple(map(continuing, reach.borders)))
            for reach, span in zip(across, fill.box, strict=True)
        )
        self._profile = _Profile(wall, across, cornered)
        continued = self._extended(fill, reaches)
        self._profile = None
        return continued

    def _spread(self, profile: Buffer, followed: list[Border], wall: Border) -> Buffer:
        """A profile, written out along each axis on which only its corners will vary.

        A sign for each channel does that, and so does a seam.
        """
        axes = {axis for side in followed for axis in self._axes_of(side)}
        if "a" in wall.mode.coefficients and any(side.mode.fills for side in followed):
            axes |= self.buffer(wall, "a").varied_axes
        axes -= {wall.axis, *profile.varied_axes}
        if not axes:
            return profile
        spans = zip(self.draft.plan.axes, profile.box, strict=True)
        whole = self._scratch(tuple((0, a.size) if a.number in axes else s for a, s in spans))
        self.draft.steps.append(Copy(whole, whole.cells, (Read(profile),)))
        return whole

    def _axes_of(self, side: Border) -> list[int]:
        """The axes along which a side's cells may vary, even if its source's do not."""
        axes = [a for field in side.mode.operands for a in self.buffer(side, field).varied_axes]
        seams = side.mode.other_axes if isinstance(side.mode, FaceGrid) else ()
        return [side.axis, *axes, *seams]

    def _for_profile(
        self, profile: _Profile, given: _Placed, across: Reaches, side: Border, field: str | None
    ) -> Buffer:
        """An operand of an earlier side, as it applies to a wall's profile.

        It is taken at the cell next to the wall. A fill raises the field, and so raises the
        profile by what the wall makes of that.
        """
        wall, fill = profile.wall, given.buffer
        is_factor = field == side.mode.factor_field
        per_level = 1 if is_factor or fill is self.draft.zero else wall.mode.fill_per_level
        if per_level == 0:
            return self.draft.zero
        is_a_operand = per_level is ...  # The plan has left Robin's `a` out.
        weight = 1 if is_a_operand else per_level
        varies_across_wall = fill.box[wall.axis] is not None
        if weight != 1 or varies_across_wall:
            edge = replace(segment_of(wall, cell_at(0)), span=(0, 1), limit=None)
            read = Read(fill, (Track(wall.axis, (edge,)),) if varies_across_wall else ())
            fill = self._scratch(resized(fill.box, wall.axis, None))
            step = Scaling(fill, fill.cells, (read,), border=wall, weight=weight or 1)
            self.draft.steps.append(step)
        later = [axis for axis in profile.cornered if axis > side.axis and fill.box[axis]]
        scaled = _Placed(fill, [*given.short_axes, *later])
        fill = self._repeated(scaled, _with_corners(profile, scaled, across), side)
        return self._times_a(profile, fill, across, side) if is_a_operand else fill

    def _times_a(self, profile: _Profile, fill: Buffer, across: Reaches, side: Border) -> Buffer:
        """An earlier side's fill, times the wall's coefficient `a` where the two meet."""
        given = self._placed(profile.wall, "a")
        box = resized(box_of(across), side.axis, side.span)
        across = _with_corners(profile, given, across)
        edge = side.span[0] if side.is_after else side.span[1]
        own = Reach(across[side.axis].axis, side.span, (edge, edge), (side,), is_narrowed=True)
        a = self._repeated(given, resized(across, side.axis, own), profile.wall)
        spans = zip(box, fill.box, a.box, strict=True)
        product = self._scratch(tuple(span if one or other else None for span, one, other in spans))
        reads, wall = (Read(fill), Read(a)), profile.wall
        self.draft.steps.append(
            Scaling(product, product.cells, reads, border=wall, coefficients=("a",))
        )
        return product

    def _scratch(self, box: tuple[Span | None, ...]) -> Buffer:
        return replace(self.draft.scratch(box), role="fill")

    def _extended(self, fill: Buffer, reaches: Reaches) -> Buffer:
        """Schedules an operand as if it were the data."""
        spans = zip(reaches, fill.box, strict=True)
        target = self._scratch(tuple(None if s is None else reach.span for reach, s in spans))
        role = self.draft.role
        self.draft.role = "fill"
        self.write(fill, target, reaches)
        self.draft.role = role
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


def _with_corners(profile: _Profile, operand: _Placed, across: Reaches) -> Reaches:
    """Gives the reaches their borders back where a profile has corners that an operand lacks."""
    for axis in profile.cornered:
        outer = profile.across[axis]
        if axis in operand.short_axes and operand.buffer.box[axis] is not None and outer.borders:
            own = outer if outer.axis.is_symbolic else outer.within(across[axis].span)
            across = resized(across, axis, own)
    return across


def _repeating(side: Border) -> Border:
    """The side with the mode that wraps an operand, or else repeats its edge."""
    wrapping = side.mode.plain_copy(0) if side.mode.is_periodic else None
    return replace(side, mode=wrapping or REPLICATE)


def _in_place(reach: Reach, span: Span | None, border: Border) -> Reach:
    """The reach of an operand along an axis on which it is not extended."""
    is_own = span is None or reach.axis.number == border.axis
    return reach.narrowed(span or (0, 1)) if is_own else reach.narrowed(reach.span)
