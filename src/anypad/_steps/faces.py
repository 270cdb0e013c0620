"""The steps of one border of a face grid.

The border of the rows lies over the data's columns. That of the columns also lies over the rows'
borders, so it has up to three *bands*: a corner, a side, and another corner. In each band, every
face reads its own neighbour. Consecutive faces whose neighbours lie the same way round share a
step, whose track along the face axis names them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anypad._spec.modes.base import Cycle, Run, cell_at
from anypad._spec.modes.grids import FaceGrid, Neighbour, Region, Wedge
from anypad._spec.plan import Border
from anypad._steps.face_sources import FaceSources
from anypad._steps.kinds import Buffer, Copy, FaceSum, Read, Segment, Step, segment_of
from anypad._symbolic import minimum
from anypad._toolkit import resized
from anypad._types import Box, Shape, Span

# The most faces in one step, because an engine lists every run of the step's track.
_MAX_FACES = 32
Sides = tuple[Border | None, Border | None]  # The borders that a box lies in, by axis of the plane.


class FaceBorder:
    """Builds the steps of one border of a face grid."""

    def __init__(self, border: Border, shape: Shape, target: Buffer, sources: FaceSources) -> None:
        assert isinstance(border.mode, FaceGrid)
        self.border, self.shape, self.target, self.sources = border, shape, target, sources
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
            return [self.band(box, (self.border, None))]
        parts: list[tuple[Span, Border | None]] = [(inner, None)]
        for side in borders:
            parts.insert(len(parts) if side.is_after else 0, (side.span, side))
        return [
            self.band(resized(box, rows, span), (side, self.border))
            for span, side in parts
            if not self.border.can_branch or span[0] != span[1]
        ]

    def band(self, box: Box, sides: Sides) -> list[Step]:
        """The steps of one band: one for each run of faces whose neighbours are oriented alike."""
        down, right = [0 if side is None else side.outward for side in sides]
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

    def step(self, box: Box, sides: Sides, regions: Sequence[Any]) -> Step:
        region, border, vectors = regions[0], self.border, self.grid.components
        where = border.axis, border.is_after, 0, border
        if isinstance(region, str):
            return Copy(self.target, box, (self.sources.fill(region),), *where)
        if isinstance(region, Wedge):
            first, second = [r.past_rows for r in regions], [r.past_columns for r in regions]
            reads = (
                self.half(box, sides, first, 0, region.slides),
                self.half(box, sides, second, 1, region.slides),
            )
            signs = _signs(first[0], vectors), _signs(second[0], vectors)
            return FaceSum(self.target, box, reads, *where, signs, vectors, sides[0])
        read = self.read(box, sides, regions, (None, None))
        if _signs(region, vectors) == (1, 1):
            return Copy(self.target, box, (read,), *where)
        return FaceSum(self.target, box, (read,), *where, (_signs(region, vectors),), vectors)

    def half(
        self, box: Box, sides: Sides, neighbours: Sequence[Neighbour], past: int, slides: bool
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
            depths = (*([Run(k - 2, -1, k - 1)] if k > 1 else []), Run(0, 1, other.width))
            lines.append(Copy(self.target, part, (read(part, depths),), border=self.border))
        return self.sources.joined(lines, own.axis)

    def read(
        self,
        box: Box,
        sides: Sides,
        neighbours: Sequence[Neighbour],
        depths: tuple[Cycle | None, ...],
        flips: tuple[bool, ...] | None = None,
    ) -> Read:
        """A read of a box from the neighbouring faces, transposed and flipped as they lie.

        Unless `depths` says otherwise, border cell k reads the neighbour's cell at depth k - 1.
        """
        plane, swaps, vectors = self.grid.plane, neighbours[0].swaps, self.grid.components
        faces = box[self.face_axis]
        cycle = _as_runs([neighbour.face for neighbour in neighbours])
        tracks = [(self.face_axis, (Segment(faces, cycle, faces[0]),))]
        if vectors is not None:
            components = Run(1, -1, 2) if swaps else Run(0, 1, 2)
            tracks.append((vectors, (Segment(box[vectors], (components,)),)))
        edge = 0, False
        for axis, side, given, flip in zip(
            plane, sides, depths, flips or neighbours[0].flips, strict=True
        ):
            if side is None:
                tracks.append((axis, (self.along(box[axis], flip),)))
                continue
            from_end = side.is_after == flip
            segment = segment_of(side, given or (Run(0, 1, side.width),), from_end)
            tracks.append((axis, (replace(segment, span=box[axis]),)))
            edge = plane[0] + plane[1] - axis if swaps else axis, from_end
        order = [*range(len(box))]
        order[plane[0]], order[plane[1]] = plane[1], plane[0]
        return self.sources.data(box, tuple(tracks), tuple(order) if swaps else None, edge)

    def along(self, span: Span, flip: bool) -> Segment:
        """The segment that runs along a seam, reversed if `flip`.

        Its limit makes a traced program fail on faces that are not square.
        """
        rows, columns = [self.shape[axis] for axis in self.grid.plane]
        limit = None if self.border.can_branch else (minimum(rows - columns, columns - rows), 1)
        return Segment(
            span, (Run(rows - 1, -1, rows) if flip else Run(0, 1, rows),), 0, None, limit
        )


def _renumbered(region: Region, first: int | None) -> Region:
    """The region with `first`, the index of its sphere's first face, added to each face number.

    With None all face numbers become 0, so that regions can be compared by orientation alone.
    """
    if isinstance(region, Wedge):
        past_rows: Any = _renumbered(region.past_rows, first)
        past_columns: Any = _renumbered(region.past_columns, first)
        return Wedge(past_rows, past_columns, region.slides)
    if isinstance(region, str):
        return region
    return Neighbour(0 if first is None else first + region.face, region.swaps, region.flips)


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
