"""Turns a plan into steps. This is the one place that knows how the kinds of mode are carried out.

The output starts as the part of the data that lies in its box. It then grows one axis at a time,
so each border lies across the borders of the axes before it. A border takes its source cells

- from the output, if that holds them already, as it does unless the job crops;
- from the input, if no earlier axis has a border;
- or else from a scratch buffer, which is made in the same way and holds only those cells.

So the work follows the box, and never the array. Nothing here branches on a symbolic size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anypad._spec.fills import Fills, fill_spans, is_zero, shape_of
from anypad._spec.modes.base import Interpolation, Map, Reduction
from anypad._spec.modes.copying import CIRCULAR, REPLICATE
from anypad._spec.modes.cycles import Cycle, Run, cell_at
from anypad._spec.plan import Axis, Border, Plan
from anypad._steps.kinds import (
    FIRST_FILL,
    ZERO,
    Buffer,
    Copy,
    Ramp,
    Read,
    Segment,
    Step,
    Summary,
    Track,
    WeightedSum,
    X,
    Y,
)
from anypad._toolkit import resized
from anypad._types import Box, Span


def schedule(
    plan: Plan, fills: Fills, operands: Sequence[Any], *, fuses: int = 0, is_halo: bool = False
) -> list[Step]:
    """The steps that write the output. `operands` lists the fills, in the order of their buffers.

    With `fuses`, the first step also writes the borders of the leading axes that only copy, as
    long as they have no more than that many fills. With `is_halo` the data is in the output
    already, and only the borders are written.
    """
    scheduler = _Scheduler(plan, fills, operands, fuses)
    scheduler.write(input_of(plan), output_of(plan), _reaches(plan), has_data=is_halo)
    return scheduler.steps


def input_of(plan: Plan) -> Buffer:
    return Buffer(X, "x", tuple((0, size) for size in plan.shape))


def output_of(plan: Plan) -> Buffer:
    return Buffer(Y, "y", plan.box)


def zero_of(rank: int) -> Buffer:
    return Buffer(ZERO, "fill", (None,) * rank)


@dataclass(frozen=True)
class _Reach:
    """What is wanted of one axis: a span, which is some data with borders around it."""

    axis: Axis
    span: Span
    inner: Span
    borders: tuple[Border, ...] = ()
    is_narrowed: bool = False

    def unpadded(self) -> "_Reach":
        return _Reach(self.axis, self.inner, self.inner, (), self.is_narrowed)

    def narrowed(self, span: Span) -> "_Reach":
        return _Reach(self.axis, span, span, (), True)

    @property
    def has_all_data(self) -> bool:
        return self.axis.is_symbolic or not (self.is_narrowed or self.axis.crops)

    def holds(self, span: Span) -> bool:
        return self.inner[0] <= span[0] and span[1] <= self.inner[1]


_Reaches = tuple[_Reach, ...]


def _reaches(plan: Plan) -> _Reaches:
    return tuple(_Reach(axis, axis.span, axis.inner, axis.borders) for axis in plan.axes)


def _box(reaches: _Reaches) -> Box:
    return tuple(reach.span for reach in reaches)


def _padded_before(reaches: _Reaches, axis: int) -> _Reaches:
    """The box that a buffer holds when the turn of `axis` comes."""
    return (*reaches[:axis], *[reach.unpadded() for reach in reaches[axis:]])


def _segment(border: Border, depths: Cycle) -> Segment:
    """A mode's cycle of depths, outwards from the edge, as positions in the order of the axis."""
    size, mode, limit = border.size, border.mode, None
    if not border.can_branch:
        widest = mode.widest_border(size)
        if widest is not None:
            limit = widest - border.width, border.width
        elif mode.shortest_axis > 1:
            limit = size - mode.shortest_axis, border.width
    if border.is_after:
        cycle = tuple(Run(size - 1 - run.source, -run.step, run.length) for run in depths)
        return Segment(border.span, cycle, size, None, limit)
    cycle = tuple(Run(run.last(), -run.step, run.length) for run in depths[::-1])
    return Segment(border.span, cycle, 0, None, limit)


def _hull(segment: Segment) -> Span:
    spans = [run.span() for run in segment.runs()]
    return min(start for start, _ in spans), max(stop for _, stop in spans)


class _Scheduler:
    def __init__(self, plan: Plan, fills: Fills, operands: Sequence[Any], fuses: int) -> None:
        self.plan, self.fills, self.operands, self.fuses = plan, fills, operands, fuses
        self.zero = zero_of(len(plan.axes))
        self.steps: list[Step] = []
        self.buffers = FIRST_FILL + len(operands)

    def scratch(self, box: tuple[Span | None, ...]) -> Buffer:
        self.buffers += 1
        return Buffer(self.buffers - 1, "scratch", box)

    def write(self, x: Buffer, target: Buffer, reaches: _Reaches, has_data: bool = False) -> None:
        """Adds the steps that write a box of the extension of `x`."""
        done = 0 if has_data else self.start(x, target, reaches)
        for reach in reaches[done:]:
            across = _padded_before(reaches, reach.axis.number) if reach.borders else ()
            sides: list[Step] = []
            for border in reach.borders:
                if sides and _share_a_summary(reach.borders) and sides[0].border:
                    box = resized(sides[0].box, border.axis, border.span)
                    sides.append(replace(sides[0], box=box, is_after=True, spare=border.spare))
                else:
                    sides.append(self.border_step(x, target, across, border, target))
            self.steps += sides  # After the sources of both, so that they are neighbours.

    def start(self, x: Buffer, target: Buffer, reaches: _Reaches) -> int:
        """Adds the first step, and returns how many of the leading axes it finishes."""
        if not self.fuses or 0 in x.shape:
            self.steps.append(Copy(target, tuple(reach.inner for reach in reaches), (Read(x),)))
            return 0
        done, fills = self.fusable(reaches)
        tracks = []
        for number, reach in enumerate(reaches):
            if not reach.borders:
                continue
            segments = [Segment(reach.inner, (Run(0, 1, reach.axis.size),))]
            for border in reach.borders:
                if number >= done:  # A later step writes it again. Whole rows are written fastest.
                    segment = Segment(border.span, fill=fills[0] if fills else self.zero)
                elif border.mode.reads_data:
                    segment = _segment(border, border.terms(1)[0].cycle)
                else:
                    segment = Segment(border.span, fill=self.fill(border)[0])
                segments = [*segments, segment] if border.is_after else [segment, *segments]
            tracks.append((number, tuple(segments)))
        self.steps.append(Copy(target, _box(reaches), (Read(x, tuple(tracks)),)))
        return done

    def fusable(self, reaches: _Reaches) -> tuple[int, list[Buffer]]:
        """How many of the leading axes one copy can finish, and the fills that it needs."""
        fills: list[Buffer] = []
        for count, reach in enumerate(reaches):
            found = {fill.number: fill for fill in fills}
            for border in reach.borders:
                if not border.mode.only_copies or border.mode.other_axes:
                    return count, fills
                if not border.mode.reads_data:
                    fill = self.fill(border)[0]
                    found[fill.number] = fill
                    if len(found) > self.fuses or any(span is not None for span in fill.box):
                        return count, fills
            fills = list(found.values())
        return len(reaches), fills

    def border_step(
        self, x: Buffer, target: Buffer, across: _Reaches, border: Border, held: Buffer | None
    ) -> Step:
        """The step that writes one border. `held` has the box `across`, if any buffer does."""
        mode, axis = border.mode, border.axis
        box = resized(_box(across), axis, border.span)
        where = axis, border.is_after, border.spare
        spans = zip(box, across, strict=True)
        if any(not reach.axis.is_symbolic and start == stop for (start, stop), reach in spans):
            return Copy(target, box, (Read(self.zero),), *where)
        if isinstance(mode, Reduction):
            return Copy(target, box, (Read(self.summary(x, across, border, held)),), *where, border)

        cycles = [cell_at(0)] if isinstance(mode, Interpolation) else []
        others: list[Track] = []
        if isinstance(mode, Map):
            cycles = [term.cycle for term in border.terms(1)]
            for other in mode.other_axes:
                cycle, anchor, slack = mode.across(other, across[other].axis.size)
                others.append((other, (Segment(box[other], cycle, anchor, None, (slack, 1)),)))
        reads = [
            self.read(x, across, box, ((axis, (_segment(border, cycle),)), *others), held)
            for cycle in cycles
        ]
        if mode.fill_field or isinstance(mode, Interpolation):
            reads.append(self.read_fill(across, border))
        kind = (
            Ramp if isinstance(mode, Interpolation) else Copy if mode.only_copies else WeightedSum
        )
        return kind(target, box, tuple(reads), *where, border)

    def read(
        self, x: Buffer, across: _Reaches, box: Box, tracks: tuple[Track, ...], held: Buffer | None
    ) -> Read:
        """Finds or makes the cells that some tracks read, each of which has one segment."""
        if held is not None and all(
            across[axis].has_all_data or across[axis].holds(_hull(segments[0]))
            for axis, segments in tracks
        ):
            return Read(held, tracks)
        sources = across
        for axis, (segment,) in tracks:
            reach = across[axis]
            source = reach.unpadded() if reach.axis.is_symbolic else reach.narrowed(_hull(segment))
            sources = resized(sources, axis, source)
        if not any(reach.borders for reach in sources):
            return Read(x, tracks)
        for index, (axis, (segment,)) in enumerate(tracks):
            (start, stop), (first, last) = segment.span, sources[axis].span
            if not across[axis].axis.is_symbolic and last - first > stop - start:
                return self.read_by_runs(x, across, box, tracks, index)
        scratch = self.scratch(_box(sources))
        self.write(x, scratch, sources)
        return Read(scratch, tracks)

    def read_by_runs(
        self, x: Buffer, across: _Reaches, box: Box, tracks: tuple[Track, ...], index: int
    ) -> Read:
        """For a track that jumps, as from one end to the other. The cells between are not made."""
        (axis, (segment,)), scratch, pieces = tracks[index], self.scratch(box), []
        start = segment.span[0]
        for run in segment.runs():
            span = start, start + run.length
            part = resized(box, axis, span)
            some = resized(tracks, index, (axis, (replace(segment, span=span),)))
            pieces.append(Copy(scratch, part, (self.read(x, across, part, some, None),), axis))
            start = span[1]
        self.steps += pieces
        return Read(scratch)

    def summary(self, x: Buffer, across: _Reaches, border: Border, held: Buffer | None) -> Buffer:
        """A scratch buffer with one cell for each line that a reduction reads."""
        assert isinstance(border.mode, Reduction)
        axis, reach = border.axis, across[border.axis]
        cells = border.nearest(border.mode.depth(border.size))
        target = self.scratch(resized(_box(across), axis, None))

        def step(box: Box, read: Read, *where: Any) -> Step:
            return replace(
                Summary(target, resized(box, axis, (0, 1)), (read,), *where), border=border
            )

        # A compiled engine's threads read x faster than what another thread has just written.
        prefers_x = self.fuses and not any(line.borders for line in across)
        if held is not None and not prefers_x and (reach.has_all_data or reach.holds(cells)):
            self.steps.append(step(_box(across), Read(held)))
            return target
        # The lines are long, so those in the data are read where they lie, and those in each
        # earlier border from what that border is a copy of.
        lines = across if reach.axis.is_symbolic else resized(across, axis, reach.narrowed(cells))
        self.steps.append(step(tuple(line.inner for line in lines), Read(x)))
        for earlier in lines[:axis]:
            sides = []
            for side in earlier.borders:
                shell = self.border_step(x, target, _padded_before(lines, side.axis), side, None)
                read = shell.reads[0]
                if not isinstance(shell, Copy) or read.tracks or read.buffer.role == "fill":
                    read = Read(self.scratch(shell.box))
                    self.steps.append(replace(shell, target=read.buffer, axis=None))
                sides.append(step(shell.box, read, side.axis, side.is_after, side.spare))
            self.steps += sides
        return target

    def fill(self, border: Border) -> tuple[Buffer, list[int]]:
        """A border's fill, and the axes on which it lacks corners."""
        fill = self.fills.get(border.key, 0)
        if is_zero(fill):
            return self.zero, []
        number = FIRST_FILL + [operand is fill for operand in self.operands].index(True)
        spans = fill_spans(shape_of(fill), border, self.plan)
        short = [axis for axis, (_, lacks_corners) in enumerate(spans) if lacks_corners]
        return Buffer(number, "fill", tuple(span for span, _ in spans)), short

    def read_fill(self, across: _Reaches, border: Border) -> Read:
        """Into the corners, a fill wraps along circular axes, and repeats its edge along others."""
        fill, short = self.fill(border)
        layers = fill.box[border.axis]
        if any(across[axis].borders for axis in short):
            reaches = []
            for number, (reach, span) in enumerate(zip(across, fill.box, strict=True)):
                if number in short:
                    modes = [CIRCULAR if b.mode == CIRCULAR else REPLICATE for b in reach.borders]
                    sides = [replace(b, mode=m) for b, m in zip(reach.borders, modes, strict=True)]
                    reaches.append(replace(reach, borders=tuple(sides)))
                elif span is None or number == border.axis:
                    reaches.append(reach.narrowed(span or (0, 1)))
                else:
                    reaches.append(reach.narrowed(reach.span))
            spans = zip(reaches, fill.box, strict=True)
            scratch = self.scratch(tuple(None if s is None else reach.span for reach, s in spans))
            self.write(fill, scratch, tuple(reaches))
            fill = replace(scratch, role="fill")  # No gradient of the data passes through it.
        if layers is None or not border.spare:
            return Read(fill)
        segment = Segment(border.span, (Run(layers[0], 1, border.width),), layers[0])
        return Read(fill, ((border.axis, (segment,)),))  # Spare cells may hold any of the layers.


def _share_a_summary(borders: Sequence[Border]) -> bool:
    """A statistic of the whole axis is the same on both sides, and costs a pass over the data."""
    first, mode = borders[0], borders[0].mode
    if not (isinstance(mode, Reduction) and first.can_branch and mode == borders[-1].mode):
        return False
    return mode.depth(first.size) == first.size
