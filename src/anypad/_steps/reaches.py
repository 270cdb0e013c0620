"""The part of the extension that a buffer is to hold, axis by axis."""

from dataclasses import dataclass, replace

from anypad._spec.plan import Axis, Border, Plan
from anypad._types import Box, Span


@dataclass(frozen=True)
class Reach:
    """What is wanted of one axis: a span, which is some data with borders around it."""

    axis: Axis
    span: Span
    inner: Span
    borders: tuple[Border, ...] = ()
    is_narrowed: bool = False

    def unpadded(self) -> "Reach":
        return Reach(self.axis, self.inner, self.inner, (), self.is_narrowed)

    def narrowed(self, span: Span) -> "Reach":
        return Reach(self.axis, span, span, (), True)

    def within(self, span: Span) -> "Reach":
        """Narrows the reach to a span that is not empty.

        The borders keep their full widths, which a ramp needs.
        """
        start, stop = span
        inner = min(max(0, start), stop), min(max(self.axis.size, start), stop)
        parts = [(b, (inner[1], stop) if b.is_after else (start, inner[0])) for b in self.borders]
        borders = tuple(replace(border, span=part) for border, part in parts if part[0] < part[1])
        return Reach(self.axis, span, inner, borders, True)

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
