"""The steps of one border of a face grid.

The border of the rows lies over the data's columns. That of the columns also lies over the rows'
borders, so it has up to three *bands*: a corner, a side, and another corner. In each band, every
face reads its own neighbour. Consecutive faces whose neighbours lie the same way round share a
step, whose track along the face axis names them.

`FaceBorder` decides which cells each step reads, and `FaceSources` which buffer holds them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anypad._spec.modes.base import Cycle, Run, cell_at
from anypad._spec.modes.grids import FaceGrid, Neighbour, Region, Wedge
from anypad._spec.plan import Border
from anypad._steps.drafts import Draft, Reaches
from anypad._steps.kinds import Buffer, Copy, FaceSum, Limit, Read, Segment, Step, Track, segment_of
from anypad._steps.operands import Operands
from anypad._symbolic import minimum
from anypad._toolkit import resized
from anypad._types import Box, Shape, Span

# The most faces in one step, because an engine lists every run of the step's track.
_MAX_FACES = 32


class _Borders(NamedTuple):
    """The borders that a box lies in. It lies in both if it is a corner."""

    of_rows: Border | None
    of_columns: Border | None


class _Edge(NamedTuple):
    """One edge of the faces."""

    axis: int
    is_end: bool


@dataclass(frozen=True)
class FaceSources:
    """Makes the reads for one border of a face grid, and schedules any scratch that they need."""

    draft: Draft
    operands: Operands
    x: Buffer
    across: Reaches
    border: Border
    held: Buffer | None  # The buffer that holds the box `across` already.
    # Points a read of a box at a buffer that holds its cells, which may be the given one.
    locate: Callable[[Box, Read, Buffer | None], Read]

    def data(self, box: Box, tracks: tuple[Track, ...], order: Shape | None, edge: _Edge) -> Read:
        """A read of the data along `tracks`, all of whose cells lie near `edge`."""
        draft, own = self.draft, self.border.mode.other_axes
        padded = [r.axis.number for r in self.across if r.borders and r.axis.number not in own]
        held = self.held if padded or draft.is_halo else None
        read = self.locate(box, Read(self.x, tracks, order), held)
        is_whole = all(self.across[axis].has_all_data for axis in own)
        if not (draft.concatenates and is_whole and (held is not None or not padded)):
            return read
        # Each read of an array costs the adjoint an addition the size of that array. So all borders
        # read one of four thin edge strips instead.
        narrowed = [(r.axis.number, r.span) for r in self.across if r.is_narrowed]
        key = read.buffer.number, edge.axis, edge.is_end, *padded, *narrowed
        if key not in draft.strips:
            draft.strips[key] = self.strip(read.buffer, edge)
        return replace(read, buffer=draft.strips[key])

    def strip(self, source: Buffer, edge: _Edge) -> Buffer:
        """Copies the data along one edge of each face to scratch, as deep as any border reads."""
        own = self.border.mode.other_axes
        depth = max(border.width for border in self.draft.plan.borders if border.axis in own)
        size = self.across[edge.axis].axis.size
        span = (size - depth, size) if edge.is_end else (0, depth)
        faces = tuple(r.inner if r.axis.number in own else r.span for r in self.across)
        box = resized(faces, edge.axis, span)
        limit = None if self.border.can_branch else Limit(size - depth)
        segment = Segment(span, (Run(span[0], 1, depth),), anchor=span[0], limit=limit)
        strip = self.draft.scratch(box)
        self.draft.steps.append(Copy(strip, box, (Read(source, (Track(edge.axis, (segment,)),)),)))
        return strip

    def fill(self, field: str) -> Read:
        return self.operands.read(self.across, self.border, field)

    def joined(self, steps: Sequence[Step], axis: int) -> Read:
        """Redirects the steps into one scratch buffer, side by side along `axis`, and reads it."""
        box = resized(steps[0].box, axis, (steps[0].box[axis][0], steps[-1].box[axis][1]))
        scratch = self.draft.scratch(box)
        self.draft.steps += [
            replace(step, target=scratch, axis=axis, is_after=True) for step in steps
        ]
        return Read(scratch)

    def whole(self, bands: Sequence[Sequence[Step]]) -> Read:
        """Joins all bands of the border in one scratch buffer, and returns a read of it."""
        face_axis, *_, rows, _ = self.border.mode.other_axes
        reads = [self.joined(band, face_axis) for band in bands]
        if len(reads) == 1:
            return reads[0]
        return self.joined([Copy(r.buffer, r.buffer.cells, (r,)) for r in reads], rows)


class FaceBorder:
    """Builds the steps of one border of a face grid."""

    def __init__(self, border: Border, target: Buffer, sources: FaceSources) -> None:
        assert isinstance(border.mode, FaceGrid)
        self.border, self.target, self.sources = border, target, sources
        self.shape = sources.draft.plan.shape
        self.grid: FaceGrid = border.mode
        self.face_axis: Any = self.grid.face_axis
        self.seams, self.faces = self.grid.seams, self.grid.faces

    def bands(self, box: Box, inner: Span, borders: Sequence[Border]) -> list[list[Step]]:
        """The steps of each band of the border.

        For a border of the columns, `inner` and `borders` divide the box's rows into data and
        borders.
        """
        rows = self.grid.plane[0]
        if self.border.axis == rows:
            return [self.band(box, _Borders(self.border, None))]
        parts = [
            *[(side.span, side) for side in borders if not side.is_after],
            (inner, None),
            *[(side.span, side) for side in borders if side.is_after],
        ]
        return [
            self.band(resized(box, rows, span), _Borders(side, self.border))
            for span, side in parts
            if not self.border.can_branch or span[0] != span[1]
        ]

    def band(self, box: Box, sides: _Borders) -> list[Step]:
        """The steps of one band: one for each run of faces whose neighbours are oriented alike."""
        down = 0 if sides.of_rows is None else sides.of_rows.outward
        right = 0 if sides.of_columns is None else sides.of_columns.outward
        groups: list[list[Region]] = []
        for position in range(*box[self.face_axis]):
            region = self.grid.region(self.seams, position % self.faces, (down, right))
            region = _renumbered(region, position - position % self.faces)
            is_alike = groups and _renumbered(region, None) == _renumbered(groups[-1][0], None)
            if not is_alike or len(groups[-1]) == _MAX_FACES:
                groups.append([])
            groups[-1].append(region)
        steps, start = [], box[self.face_axis][0]
        for regions in groups:
            faces = start, start + len(regions)
            steps.append(self.step(resized(box, self.face_axis, faces), sides, regions))
            start = faces[1]
        return steps

    def step(self, box: Box, sides: _Borders, regions: Sequence[Region]) -> Step:
        """The step of some faces whose regions are all of one kind, and oriented alike."""
        region, vectors = regions[0], self.grid.components
        if isinstance(region, str):
            return self._added(Copy, box, [self.sources.fill(region)])
        if isinstance(region, Wedge):
            wedges = [each for each in regions if isinstance(each, Wedge)]
            reads = [
                self.half(box, sides, [each.past_rows for each in wedges], 0, region.slides),
                self.half(box, sides, [each.past_columns for each in wedges], 1, region.slides),
            ]
            signs = _signs(region.past_rows, vectors), _signs(region.past_columns, vectors)
            return self._added(
                FaceSum,
                box,
                reads,
                signs=signs,
                vector_axis=vectors,
                other=sides.of_rows,
            )
        neighbours = [each for each in regions if isinstance(each, Neighbour)]
        reads, turn = [self.read(box, sides, neighbours, (None, None))], _signs(region, vectors)
        if turn == (1, 1):
            return self._added(Copy, box, reads)
        return self._added(FaceSum, box, reads, signs=(turn,), vector_axis=vectors)

    def _added(self, kind: type[Step], box: Box, reads: Sequence[Read], **fields: Any) -> Step:
        """As `Step.of_border`, but any spare cells are cut off later, once the bands are joined."""
        axis, is_after = self.border.key
        return kind(self.target, box, tuple(reads), axis, is_after, border=self.border, **fields)

    def half(
        self, box: Box, sides: _Borders, neighbours: Sequence[Neighbour], past: int, slides: bool
    ) -> Read:
        """A read of a whole corner from the neighbours past one axis of the plane.

        The corner is blended from two such reads, so half of each goes unused.
        """
        own, other = sides[past], sides[1 - past]
        assert own is not None and other is not None
        # On the other axis, read the neighbours' data from the end opposite to the one that a
        # border cell would read.
        flips = resized(neighbours[0].flips, 1 - past, not neighbours[0].flips[1 - past])

        def read(part: Box, depths: Cycle) -> Read:
            return self.read(
                part, sides, neighbours, resized((None, None), 1 - past, depths), flips
            )

        if not slides or own.width <= 2:  # So near the corner, sliding changes nothing.
            return read(box, cell_at(0))
        lines = []
        for position, k in _distances(own):
            part = resized(box, own.axis, (position, position + 1))
            # The depth falls until the edge cell lies on the diagonal, and then rises again.
            towards_diagonal = [Run(k - 2, -1, k - 1)] if k > 1 else []
            depths = (*towards_diagonal, Run(0, 1, other.width))
            lines.append(Copy(self.target, part, (read(part, depths),), border=self.border))
        return self.sources.joined(lines, own.axis)

    def read(
        self,
        box: Box,
        sides: _Borders,
        neighbours: Sequence[Neighbour],
        depths: tuple[Cycle | None, ...],
        flips: tuple[bool, ...] | None = None,
    ) -> Read:
        """A read of a box from the neighbouring faces, transposed and flipped as they lie.

        Unless `depths` says otherwise, border cell k reads the neighbour's cell at depth k - 1.
        """
        plane, swaps, vectors = self.grid.plane, neighbours[0].swaps, self.grid.components
        rows, columns = plane
        faces = box[self.face_axis]
        cycle = _as_runs([neighbour.face for neighbour in neighbours])
        tracks = [Track(self.face_axis, (Segment(faces, cycle, anchor=faces[0]),))]
        if vectors is not None:
            components = Run(1, -1, 2) if swaps else Run(0, 1, 2)
            tracks.append(Track(vectors, (Segment(box[vectors], (components,)),)))
        edge = _Edge(0, is_end=False)
        for axis, side, given, flip in zip(
            plane, sides, depths, flips or neighbours[0].flips, strict=True
        ):
            if side is None:
                tracks.append(Track(axis, (self.along(box[axis], flip),)))
                continue
            from_end = side.is_after == flip
            segment = segment_of(side, given or (Run(0, 1, side.width),), from_end)
            tracks.append(Track(axis, (replace(segment, span=box[axis]),)))
            crossed = columns if axis == rows else rows
            edge = _Edge(crossed if swaps else axis, from_end)
        order = [*range(len(box))]
        order[rows], order[columns] = columns, rows
        return self.sources.data(box, tuple(tracks), tuple(order) if swaps else None, edge)

    def along(self, span: Span, flip: bool) -> Segment:
        """The segment that runs along a seam, reversed if `flip`.

        Its limit makes a traced program fail on faces that are not square.
        """
        rows, columns = [self.shape[axis] for axis in self.grid.plane]
        limit = None if self.border.can_branch else Limit(minimum(rows - columns, columns - rows))
        run = Run(rows - 1, -1, rows) if flip else Run(0, 1, rows)
        return Segment(span, (run,), limit=limit)


def _renumbered(region: Region, first: int | None) -> Region:
    """The region with `first`, the index of its sphere's first face, added to each face number.

    With None all face numbers become 0, so that regions can be compared by orientation alone.
    """

    def moved(neighbour: Neighbour) -> Neighbour:
        face = 0 if first is None else first + neighbour.face
        return Neighbour(face, neighbour.swaps, neighbour.flips)

    if isinstance(region, Wedge):
        return Wedge(moved(region.past_rows), moved(region.past_columns), region.slides)
    return region if isinstance(region, str) else moved(region)


def _signs(neighbour: Neighbour, vector_axis: int | None) -> tuple[int, int]:
    """The signs that a neighbour gives a vector's components: along columns, then along rows."""
    rows, columns = [-1 if flip and vector_axis is not None else 1 for flip in neighbour.flips]
    return columns, rows


def _distances(border: Border) -> list[tuple[int, int]]:
    """Each position of a border, in order, with its distance from the edge."""
    first, last = 1, border.width
    if border.can_branch:  # It may be cropped.
        start, stop = border.span
        first = start - border.size + 1 if border.is_after else 1 - stop
        if not border.spare:
            last = first + stop - start - 1
    if border.is_after:
        return [(border.size + k - 1, k) for k in range(first, last + 1)]
    return [(-k, k) for k in range(last, first - 1, -1)]


def _as_runs(sources: Sequence[int]) -> Cycle:
    """Compresses a list of indices into ascending runs."""
    runs = [Run(sources[0], 1, 1)]
    for source in sources[1:]:
        if source == runs[-1].last() + 1:
            runs[-1] = Run(runs[-1].source, 1, runs[-1].length + 1)
        else:
            runs.append(Run(source, 1, 1))
    return tuple(runs)
