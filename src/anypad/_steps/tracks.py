"""Turns what a mode reads, which is counted from the edge, into positions on the axis."""

from anypad._spec.modes.base import Interpolation, Map
from anypad._spec.modes.cycles import Cycle, Run, cell_at
from anypad._spec.plan import Border
from anypad._steps.kinds import Segment
from anypad._types import Span


def cycles_of(border: Border) -> list[Cycle]:
    """The depths that each of a border's reads of the data follows."""
    if isinstance(border.mode, Map):
        return [term.cycle for term in border.terms(1)]
    return [cell_at(0)] if isinstance(border.mode, Interpolation) else []


def segment_of(border: Border, depths: Cycle, from_end: bool | None = None) -> Segment:
    """The segment of a border whose cells, outwards from the edge, read a cycle of depths.

    The depths count from the border's own end of the axis, unless `from_end` says which.
    """
    size, mode, limit = border.size, border.mode, None
    if not border.can_branch:
        widest = mode.widest_border(size)
        if widest is not None:
            limit = widest - border.width, border.width
        elif mode.shortest_axis > 1:
            limit = size - mode.shortest_axis, border.width
    cycle = depths
    if border.is_after if from_end is None else from_end:
        cycle = tuple(Run(size - 1 - run.source, -run.step, run.length) for run in depths)
    if border.is_after:
        return Segment(border.span, cycle, size, None, limit)
    cycle = tuple(Run(run.last(), -run.step, run.length) for run in cycle[::-1])
    return Segment(border.span, cycle, 0, None, limit)


def hull(segment: Segment) -> Span:
    """The smallest span that holds every cell that the segment reads."""
    spans = [run.span() for run in segment.runs()]
    return min(start for start, _ in spans), max(stop for _, stop in spans)
