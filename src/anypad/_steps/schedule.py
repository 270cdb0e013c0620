"""Turns a plan into steps. This is the one place that knows how the kinds of mode are carried out.

The output starts as the part of the data that lies in its box. It then grows one axis at a time,
so each border lies across the borders of the axes before it. A border takes its source cells

- from the output, if that holds them already, as it does unless the job crops;
- from the input, if no earlier axis has a border;
- or else from a scratch buffer, which is made in the same way and holds only those cells.

So the work follows the box, and never the array. Nothing here branches on a symbolic size.
"""

from collections.abc import Sequence
from dataclasses import replace

from anypad._spec.fills import Fills, fill_of, is_zero
from anypad._spec.modes.base import Interpolation, Map, Reduction, Run
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Border, Plan
from anypad._steps.drafts import Draft, Reach, Reaches, box_of, padded_before, reaches_of
from anypad._steps.faces import FaceBorder, FaceSources
from anypad._steps.kinds import (
    Affine,
    Buffer,
    Copy,
    Limit,
    Ramp,
    Read,
    Segment,
    Step,
    Summary,
    Track,
    WeightedSum,
    X,
    Y,
    copied_segment,
    cycles_of,
    hull,
    segment_of,
)
from anypad._steps.operands import Operands
from anypad._toolkit import resized
from anypad._types import Box, Span

_AXES_THAT_MAY_DOUBLE = 3
_SPARE_SOURCES = 2  # How much longer than its box an axis may be made, to save those steps.


def schedule(
    plan: Plan,
    fills: Fills,
    operands: Sequence[object],
    *,
    fuses: int = 0,
    is_halo: bool = False,
    concatenates: bool = False,
    box: Box | None = None,
) -> list[Step]:
    """The steps that write the output.

    `operands` lists the fills, in the order of their buffers.

    With `fuses`, the first step also writes the borders of the leading axes that only copy, as long
    as they have no more than that many fills. With `is_halo` the data is in the output already, and
    only the borders are written. With `concatenates` each border is one step, for an engine that
    cannot assign to a part of an array. With `box` the output holds only that part.
    """
    draft = Draft(plan, len(operands), is_halo=is_halo, concatenates=concatenates)
    target, reaches = output_of(plan), reaches_of(plan)
    if box is not None:
        target = Buffer(Y, "y", box)
        reaches = tuple(reach.within(span) for reach, span in zip(reaches, box, strict=True))
    _Scheduler(draft, fills, operands, fuses).write(
        input_of(plan), target, reaches, has_data=is_halo
    )
    return draft.steps


def schedule_box(plan: Plan, fills: Fills, operands: Sequence[object], box: Box) -> list[Step]:
    """The steps that write one box of the output, by concatenation, into a buffer of that size."""
    # For a box outside the data, most steps are empty. Drop those, and let a buffer's first
    # remaining step start it.
    steps, unstarted = [], set()
    for step in schedule(plan, fills, operands, concatenates=True, box=box):
        number = step.target.number
        if 0 in step.shape:
            if step.axis is None:
                unstarted.add(number)
        else:
            steps.append(replace(step, axis=None) if number in unstarted else step)
            unstarted.discard(number)
    return steps


def input_of(plan: Plan) -> Buffer:
    return Buffer(X, "x", tuple((0, size) for size in plan.shape))


def output_of(plan: Plan) -> Buffer:
    return Buffer(Y, "y", plan.box)


class _Scheduler:
    """Adds the steps of one job to a draft."""

    def __init__(self, draft: Draft, fills: Fills, operands: Sequence[object], fuses: int) -> None:
        self.draft, self.fills, self.fuses = draft, fills, fuses
        self.operands = Operands(draft, fills, operands, self.write)

    def write(self, x: Buffer, target: Buffer, reaches: Reaches, has_data: bool = False) -> None:
        """Adds the steps that write a box of the extension of `x`."""
        may_double = target.role == "scratch" and _may_double(reaches)
        if may_double and (last := _last_with_sources(reaches)):
            axis = last.axis.number
            across = resized(padded_before(reaches, axis), axis, last)
            held = self.draft.scratch(box_of(across))
            self.write(x, held, across)
            self.draft.steps.append(
                Copy(target, box_of(padded_before(reaches, axis)), (Read(held),))
            )
            self.write_borders(x, target, across, reaches[axis].borders, held)
            return
        done = 0 if has_data else self.start(x, target, reaches)
        for reach in reaches[done:]:
            if reach.borders:
                across = padded_before(reaches, reach.axis.number)
                self.write_borders(x, target, across, reach.borders, target)

    def write_borders(
        self, x: Buffer, target: Buffer, across: Reaches, borders: Sequence[Border], held: Buffer
    ) -> None:
        """Adds the steps that write the borders of one axis."""
        sides: list[Step] = []
        for border in borders:
            if sides and _share_a_summary(borders) and sides[0].border:
                box = resized(sides[0].box, border.axis, border.span)
                sides.append(replace(sides[0], box=box, is_after=True, spare=border.spare))
            else:
                sides += self.border_steps(x, target, across, border, held)
        # Added after the steps that make both sides' sources, so that the sides stay consecutive.
        self.draft.steps += sides

    def start(self, x: Buffer, target: Buffer, reaches: Reaches) -> int:
        """Adds the first step, and returns how many of the leading axes it finishes."""
        if not self.fuses or 0 in x.shape:
            self.draft.steps.append(
                Copy(target, tuple(reach.inner for reach in reaches), (Read(x),))
            )
            return 0
        done, fills = self.fusable(reaches)
        tracks = []
        for number, reach in enumerate(reaches):
            if not reach.borders:
                continue
            segments = [Segment(reach.inner, (Run(0, 1, reach.axis.size),))]
            for border in reach.borders:
                # A placeholder that a later step overwrites, since whole rows are written fastest.
                if number >= done:
                    segment = Segment(border.span, fill=fills[0] if fills else self.draft.zero)
                elif border.mode.reads_data:
                    segment = copied_segment(border)
                else:
                    fill = self.operands.buffer(border, border.mode.fill_field)
                    segment = Segment(border.span, fill=fill)
                segments = [*segments, segment] if border.is_after else [segment, *segments]
            tracks.append(Track(number, tuple(segments)))
        self.draft.steps.append(Copy(target, box_of(reaches), (Read(x, tuple(tracks)),)))
        return done

    def fusable(self, reaches: Reaches) -> tuple[int, list[Buffer]]:
        """How many of the leading axes one copy can finish, and the fills that it needs."""
        fills: list[Buffer] = []
        for count, reach in enumerate(reaches):
            found = {fill.number: fill for fill in fills}
            for border in reach.borders:
                if not border.mode.only_copies or border.mode.other_axes:
                    return count, fills
                if not border.mode.reads_data:
                    fill = self.operands.buffer(border, border.mode.fill_field)
                    found[fill.number] = fill
                    if len(found) > self.fuses or fill.varied_axes:
                        return count, fills
            fills = list(found.values())
        return len(reaches), fills

    def border_steps(
        self, x: Buffer, target: Buffer, across: Reaches, border: Border, held: Buffer | None
    ) -> list[Step]:
        """The steps that write one border.

        `held` is the buffer that already holds the box `across`, if there is one.
        """
        box = resized(box_of(across), border.axis, border.span)
        spans = zip(box, across, strict=True)
        if any(not reach.axis.is_symbolic and start == stop for (start, stop), reach in spans):
            reads = (Read(self.draft.zero),)
            return [Copy(target, box, reads, border.axis, border.is_after, border.spare)]
        if isinstance(border.mode, Reduction):
            summary = Read(self.summary(x, across, border, held))
            return [Copy.of_border(border, target, box, [summary])]
        if not isinstance(border.mode, FaceGrid):
            return [self.step_of_terms(x, target, across, border, held)]

        # The annotation is quoted, since Dynamo would evaluate it here and cannot.
        def locate(part: Box, read: Read, holder: "Buffer | None") -> Read:
            return self.read(x, across, part, read, holder)

        sources = FaceSources(self.draft, self.operands, x, across, border, held, locate)
        rows = across[border.mode.plane[0]]
        bands = FaceBorder(border, target, sources).bands(box, rows.inner, rows.borders)
        if held is not None and not self.draft.concatenates:
            return [step for band in bands for step in band]
        return [Copy.of_border(border, target, box, [sources.whole(bands)])]

    def step_of_terms(
        self, x: Buffer, target: Buffer, across: Reaches, border: Border, held: Buffer | None
    ) -> Step:
        """The step of a constant, a map or a ramp. It reads each term, and then the operands."""
        mode, box = border.mode, resized(box_of(across), border.axis, border.span)
        others = []
        if isinstance(mode, Map):
            for other in [other for other in mode.other_axes if x.box[other] is not None]:
                cycle, anchor, slack = mode.across(other, across[other].axis.size)
                others.append(
                    Track(other, (Segment(box[other], cycle, anchor, limit=Limit(slack)),))
                )
        reads = []
        for cycle in cycles_of(border):
            own = Track(border.axis, (segment_of(border, cycle),))
            reads.append(self.read(x, across, box, Read(x, (own, *others)), held))

        if mode.has_factor:
            reads.append(self.operands.read(across, border, mode.factor_field))
            if not is_zero(fill_of(border, self.fills)):
                reads.append(self.operands.read(across, border, mode.fill_field))
            return Affine.of_border(border, target, box, reads)
        if mode.fill_field or isinstance(mode, Interpolation):
            reads.append(self.operands.read(across, border, mode.fill_field))
        if isinstance(mode, Interpolation):
            return Ramp.of_border(border, target, box, reads)
        if mode.only_copies:
            return Copy.of_border(border, target, box, reads)
        fields = tuple(mode.coefficients)
        reads += [self.operands.read(across, border, field) for field in fields]
        return WeightedSum.of_border(border, target, box, reads, coefficients=fields)

    def read(self, x: Buffer, across: Reaches, box: Box, read: Read, held: Buffer | None) -> Read:
        """Points a read of the extension at a buffer that holds its cells.

        If no buffer does, it adds the steps that make one. Each track has one segment.
        """
        tracks = [(read.source_axis(axis), segments[0]) for axis, segments in read.tracks]
        if held is not None and all(
            across[axis].has_all_data or across[axis].holds(hull(segment))
            for axis, segment in tracks
        ):
            return replace(read, buffer=held)
        sources = across
        for axis, segment in tracks:
            reach = across[axis]
            source = reach.unpadded() if reach.axis.is_symbolic else reach.narrowed(hull(segment))
            sources = resized(sources, axis, source)
        if not any(reach.borders for reach in sources):
            return read
        for index, (axis, segment) in enumerate(tracks):
            (start, stop), (first, last) = segment.span, sources[axis].span
            if not across[axis].axis.is_symbolic and last - first > stop - start:
                return self.read_by_runs(x, across, box, read, index)
        scratch = self.draft.scratch(box_of(sources))
        self.write(x, scratch, sources)
        return replace(read, buffer=scratch)

    def read_by_runs(self, x: Buffer, across: Reaches, box: Box, read: Read, index: int) -> Read:
        """Gathers a read into scratch one run at a time, without making the cells between runs.

        This is for a track that jumps, as from one end of an axis to the other.
        """
        axis, (segment,) = read.tracks[index]
        scratch, start, steps = self.draft.scratch(box), segment.span[0], []
        for run in segment.runs():
            span = start, start + run.length
            part = resized(box, axis, span)
            tracks = resized(read.tracks, index, Track(axis, (replace(segment, span=span),)))
            source = self.read(x, across, part, replace(read, tracks=tracks), held=None)
            steps.append(Copy(scratch, part, (source,), axis))
            start += run.length
        self.draft.steps += steps
        return Read(scratch)

    def summary(self, x: Buffer, across: Reaches, border: Border, held: Buffer | None) -> Buffer:
        """Adds the steps of a reduction, and returns a scratch buffer with one cell per line."""
        assert isinstance(border.mode, Reduction)
        axis, reach = border.axis, across[border.axis]
        cells = border.nearest(border.mode.depth(border.size))
        target = self.draft.scratch(resized(box_of(across), axis, None))

        def step(box: Box, read: Read) -> Step:
            return Summary(target, resized(box, axis, (0, 1)), (read,), border=border)

        # A compiled engine's threads read x faster than what another thread has just written.
        prefers_x = self.fuses and not any(line.borders for line in across)
        if held is not None and not prefers_x and (reach.has_all_data or reach.holds(cells)):
            self.draft.steps.append(step(box_of(across), Read(held)))
            return target
        # The lines are long, so avoid copying them. Reduce those in the data directly from x, and
        # those in each earlier border from the buffer that the border is copied from.
        lines = across if reach.axis.is_symbolic else resized(across, axis, reach.narrowed(cells))
        if _may_double(lines) and _is_near(cells, border.span):
            whole = self.draft.scratch(box_of(lines))
            self.write(x, whole, lines)
            self.draft.steps.append(step(box_of(lines), Read(whole)))
            return target
        self.draft.steps.append(step(tuple(line.inner for line in lines), Read(x)))
        for earlier in lines[:axis]:
            sides = []
            for side in earlier.borders:
                (shell,) = self.border_steps(x, target, padded_before(lines, side.axis), side, None)
                read = shell.reads[0]
                if not isinstance(shell, Copy) or read.tracks or read.buffer.role == "fill":
                    read = Read(self.draft.scratch(shell.box))
                    self.draft.steps.append(replace(shell, target=read.buffer, axis=None))
                of_side = step(shell.box, read)
                sides.append(
                    replace(of_side, axis=side.axis, is_after=side.is_after, spare=side.spare)
                )
            self.draft.steps += sides
        return target


def _may_double(reaches: Reaches) -> bool:
    """True if so many axes are both padded and cropped that the number of steps is a concern.

    A border whose sources were cropped away pads them along all earlier axes again, so the steps
    double with each such axis. If one buffer holds both the data and the sources, they do not.
    """
    padded = [reach for reach in reaches if reach.borders]
    if sum(not reach.has_all_data for reach in padded) < _AXES_THAT_MAY_DOUBLE:
        return False
    return not any(border.mode.other_axes for reach in padded for border in reach.borders)


def _is_near(sources: Span, span: Span) -> bool:
    return sources[1] - sources[0] <= span[1] - span[0] + _SPARE_SOURCES


def _last_with_sources(reaches: Reaches) -> Reach | None:
    """The last padded axis, narrowed to its data and to the cells that its borders read.

    Returns None if those lie far apart.
    """
    last = [reach for reach in reaches if reach.borders][-1]
    if last.has_all_data:
        return last.unpadded()
    spans = [last.inner] if last.inner[0] < last.inner[1] else []
    spans += [span for border in last.borders for span in _sources(border)]
    spans = spans or [last.inner]
    both = min(start for start, _ in spans), max(stop for _, stop in spans)
    return last.narrowed(both) if _is_near(both, last.span) else None


def _sources(border: Border) -> list[Span]:
    """The spans of its own axis that a border reads."""
    if isinstance(border.mode, Reduction):
        return [border.nearest(border.mode.depth(border.size))]
    return [hull(segment_of(border, cycle)) for cycle in cycles_of(border)]


def _share_a_summary(borders: Sequence[Border]) -> bool:
    """True if both sides use the same statistic of the whole axis, so that one pass serves both."""
    first, mode = borders[0], borders[0].mode
    if not (isinstance(mode, Reduction) and first.can_branch and mode == borders[-1].mode):
        return False
    return mode.depth(first.size) == first.size
