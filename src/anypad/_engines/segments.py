"""Lowers a plan to what the compiled engines follow: runs of cells, over axes in memory order."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anypad._modes.base import Copy, Map, Run
from anypad._modes.copying import Constant
from anypad._plan import Axis, Border, Plan

FILL = -1  # The source of a run that holds the fill.


class Segment(NamedTuple):
    """Output positions [start, start + length), which repeat some runs."""

    start: int
    length: int
    runs: Sequence[Run]


class Loop(NamedTuple):
    """An axis with its strides in the source and in the padded array."""

    size: int
    padded_size: int
    stride: int
    padded_stride: int
    segments: Sequence[Segment]

    @property
    def is_plain(self) -> bool:
        """True if it copies the whole axis and does nothing else."""
        return self.size == self.padded_size and self.segments == [straight(0, 0, self.size)]


def is_movable(border: Border) -> bool:
    return isinstance(border.mode, (Copy, Constant))


def is_foldable(plan: Plan) -> bool:
    return all(is_movable(border) for border in plan.borders)


def straight(start: int, source: int, length: int) -> Segment:
    return Segment(start, length, [Run(source, 1, length)])


def border_segment(axis: Axis, border: Border) -> list[Segment]:
    """What is left of a border after cropping. Modes that do not copy get the fill."""
    origin = axis.start_of(border)
    start, stop = max(0, -origin), min(border.width, axis.padded_size - origin)
    if start >= stop:
        return []
    runs = [Run(FILL, 0, stop - start)]
    if isinstance(border.mode, Copy):
        runs = border.runs(border.mode.cycle(axis.size), start, stop)
    return [Segment(origin + start, stop - start, runs)]


def halo_segment(axis: Axis, border: Border) -> Segment:
    """A border that is constant or has one term, reading the interior of the same array."""
    runs = [Run(FILL, 0, border.width)]
    if isinstance(border.mode, Map):
        (term,) = border.mode.terms(axis.size, border.width, None)
        runs = border.runs(term.cycle, 0, border.width)
        runs = [run._replace(source=run.source + axis.before) for run in runs]
    return Segment(axis.start_of(border), border.width, runs)


def axis_segments(axis: Axis) -> list[Segment]:
    start, stop = max(0, axis.before), min(axis.before + axis.size, axis.padded_size)
    segments = [straight(start, start - axis.before, stop - start)] if start < stop else []
    for border in axis.borders:
        found = border_segment(axis, border)
        segments = segments + found if border.is_after else found + segments
    return segments


def plan_loops(plan: Plan, strides: Sequence[int], padded_strides: Sequence[int]) -> list[Loop]:
    return [
        Loop(axis.size, axis.padded_size, stride, padded_stride, axis_segments(axis))
        for axis, stride, padded_stride in zip(plan.axes, strides, padded_strides, strict=True)
    ]


def merged(loops: Collection[Loop]) -> list[Loop]:
    """Fewer loops for the same work: plain neighbours that are adjacent in memory become one."""
    result: list[Loop] = []
    for loop in loops:
        if loop.is_plain and loop.size == 1:
            continue
        if result and result[-1].is_plain and loop.is_plain:
            outer = result[-1]
            reach = (loop.size * loop.stride, loop.size * loop.padded_stride)
            if (outer.stride, outer.padded_stride) == reach:
                size = result.pop().size * loop.size
                loop = Loop(size, size, loop.stride, loop.padded_stride, [straight(0, 0, size)])
        result.append(loop)
    return result
