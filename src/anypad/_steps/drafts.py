"""What the parts of the scheduler share: the steps so far, and what a buffer is yet to hold."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

from anypad._spec.plan import Axis, Border, Plan
from anypad._steps.kinds import FIRST_FILL, Buffer, Step, zero_of
from anypad._types import Box, Span


class Draft:
    """The steps of one job, while `schedule`, `operands` and `faces` add to them."""

    def __init__(self, plan: Plan, operands: int, *, is_halo: bool, concatenates: bool) -> None:
        self.plan = plan
        self.is_halo = is_halo
        self.concatenates = concatenates
        self.steps: list[Step] = []
        self.zero = zero_of(len(plan.axes))
        self.role: Literal["scratch", "fill"] = "scratch"  # The role that new buffers get.
        self.strips: dict[Hashable, Buffer] = {}  # The edge strips that a grid's borders share.
        self._buffers = FIRST_FILL + operands

    def scratch(self, box: tuple[Span | None, ...]) -> Buffer:
        """A new buffer, with the next number."""
        self._buffers += 1
        return Buffer(self._buffers - 1, self.role, box)


@dataclass(frozen=True)
class Reach:
    """What is wanted of one axis: a span, which is some data with borders around it."""

    axis: Axis
    span: Span
    inner: Span
    borders: tuple[Border, ...] = ()
    is_narrowed: bool = False

    def unpadded(self) -> "Reach":
        """Its data alone."""
        return Reach(self.axis, self.inner, self.inner, (), self.is_narrowed)

    def narrowed(self, span: Span) -> "Reach":
        """Another span of the data, with no borders."""
        return Reach(self.axis, span, span, (), is_narrowed=True)

    def within(self, span: Span) -> "Reach":
        """Narrows the reach to a span that is not empty.

        The borders keep their full widths, which a ramp needs.
        """
        start, stop = span
        inner = min(max(0, start), stop), min(max(self.axis.size, start), stop)
        borders = []
        for border in self.borders:
            part = (inner[1], stop) if border.is_after else (start, inner[0])
            if part[0] < part[1]:
                borders.append(replace(border, span=part))
        return Reach(self.axis, span, inner, tuple(borders), is_narrowed=True)

    @property
    def has_all_data(self) -> bool:
        return self.axis.is_symbolic or not (self.is_narrowed or self.axis.crops)

    def holds(self, span: Span) -> bool:
        return self.inner[0] <= span[0] and span[1] <= self.inner[1]


Reaches = tuple[Reach, ...]


def reaches_of(plan: Plan) -> Reaches:
    return tuple(Reach(axis, axis.span, axis.inner, axis.borders) for axis in plan.axes)


def box_of(reaches: Reaches) -> Box:
    return tuple(reach.span for reach in reaches)


def padded_before(reaches: Reaches, axis: int) -> Reaches:
    """The reaches of a buffer just before `axis` is padded: only earlier axes have borders."""
    return (*reaches[:axis], *[reach.unpadded() for reach in reaches[axis:]])
