"""What a step is: plain data that says how one box of a buffer is written from others.

A step has a target, a box and some *reads*. A read names a buffer, and has a *track* for each axis
along which it does not read straight across. A track is made of *segments*, each of which follows
a cycle or holds a fill. Here one step has one read, with one track of three segments:

    y[-1:5, 0:6] = x[1:2 | 0:4 | 2:3, 0:6]

All boxes are in the positions of the extension, where the data starts at 0. So a cell has the
same position in the input, in the output, and in any scratch buffer that holds it.

The parts of a step come first here, then the kinds of step, and then what works on lists of them.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from anypad._spec.modes.base import Cycle, Interpolation, Map, Reduction, Run, cell_at, cut
from anypad._spec.plan import Border
from anypad._toolkit import resized
from anypad._types import Array, Box, Numeric, Pair, Shape, Span

# The numbers of the buffers. The fills follow these, and then the scratch buffers.
ZERO, X, Y, FIRST_FILL = -1, 0, 1, 2

# Gives the floats from a start to a stop, as an array that lies along one axis.
Count: TypeAlias = Callable[[int, int, int], Array]

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Buffer:
    """An array that holds a box. Where its span is None, it has one cell, which is broadcast.

    A "fill" is an operand, or is made from operands alone. No gradient of the data reaches it.
    """

    number: int
    role: Literal["x", "y", "fill", "scratch"]
    box: tuple[Span | None, ...]
    is_number: bool = False  # True for a coefficient that is a number. It is not rounded.

    @property
    def shape(self) -> Shape:
        return tuple(1 if span is None else span[1] - span[0] for span in self.box)

    @property
    def cells(self) -> Box:
        """Its box, with the one cell of each broadcast axis at position 0."""
        return tuple(span or (0, 1) for span in self.box)

    @property
    def varied_axes(self) -> set[int]:
        return {axis for axis, span in enumerate(self.box) if span is not None}


def zero_of(rank: int) -> Buffer:
    return Buffer(ZERO, "fill", (None,) * rank)


class Limit(NamedTuple):
    """A check of sizes in a traced program, which fails if `slack < 0 < width`."""

    slack: int
    width: int = 1


@dataclass(frozen=True)
class Segment:
    """A span of one axis, in which position p reads cell `p - anchor` of a cycle, or a fill."""

    span: Span
    cycle: Cycle = ()
    anchor: int = 0
    fill: Buffer | None = None
    limit: Limit | None = None

    def runs(self) -> list[Run]:
        """The runs that the segment reads, for one period of its cycle at most."""
        return cut(self.cycle, self.span[0] - self.anchor, self.span[1] - self.span[0])


def cycles_of(border: Border) -> list[Cycle]:
    """The depths that each of a border's reads of the data follows."""
    if isinstance(border.mode, Map):
        return [term.cycle for term in border.terms(1)]
    return [cell_at(0)] if isinstance(border.mode, Interpolation) else []


def segment_of(border: Border, depths: Cycle, from_end: bool | None = None) -> Segment:
    """The segment of a border whose cells, outwards from the edge, read a cycle of depths.

    The depths count from the border's own end of the axis, unless `from_end` says which.
    """
    size, cycle = border.size, depths
    if from_end is None:
        from_end = border.is_after
    if from_end:  # Depths become positions.
        cycle = tuple(Run(size - 1 - run.source, -run.step, run.length) for run in depths)
    if not border.is_after:  # Outwards is then against the order of the positions.
        cycle = tuple(Run(run.last(), -run.step, run.length) for run in cycle[::-1])
    anchor = size if border.is_after else 0
    return Segment(border.span, cycle, anchor, limit=_limit_of(border))


def _limit_of(border: Border) -> Limit | None:
    """The check that a traced program must repeat, since a later input could fail it."""
    if border.can_branch:
        return None
    widest = border.mode.widest_border(border.size)
    if widest is not None:
        return Limit(widest - border.width, border.width)
    if border.mode.shortest_axis > 1:
        return Limit(border.size - border.mode.shortest_axis, border.width)
    return None


def copied_segment(border: Border) -> Segment:
    """The segment of a border whose mode copies the data."""
    (cycle,) = cycles_of(border)
    return segment_of(border, cycle)


def hull(segment: Segment) -> Span:
    """The smallest span that holds every cell that the segment reads."""
    spans = [run.span() for run in segment.runs()]
    return min(start for start, _ in spans), max(stop for _, stop in spans)


class Track(NamedTuple):
    """The segments that cover one axis of a step, in order."""

    axis: int
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Read:
    """One source of a step, which gives a source cell for each cell of the step's box.

    Along an axis with a track, the track says which cell. Along any other, the source has the same
    position as the target. Where segments with fills meet, the later track wins.
    """

    buffer: Buffer
    tracks: tuple[Track, ...] = ()
    order: Shape | None = None  # For each axis of the step, the buffer's axis that runs along it.

    @property
    def tracked_axes(self) -> list[int]:
        return [track.axis for track in self.tracks]

    @property
    def fills(self) -> list[Buffer]:
        """The fill of each segment that holds one."""
        return [s.fill for track in self.tracks for s in track.segments if s.fill is not None]

    def source_axis(self, axis: int) -> int:
        return axis if self.order is None else self.order[axis]

    def by_buffer_axis(self, box: tuple[Entry, ...]) -> tuple[Entry, ...]:
        """A box of the step, with its spans in the order of the buffer's axes."""
        order = self.order
        return box if order is None else tuple(box[order.index(a)] for a in range(len(box)))


@dataclass(frozen=True)
class Step:
    """Writes one box of the buffer `target` from its reads.

    The first step on a buffer starts it. Each later one adds a box at one end of `axis`.
    """

    target: Buffer
    box: Box
    reads: tuple[Read, ...]
    axis: int | None = None
    is_after: bool = True
    spare: int = 0  # Cells at its outer end that lie beyond the buffer, and are cut off again.
    border: Border | None = None  # The border whose mode the step carries out, if any.
    _: KW_ONLY
    coefficients: tuple[str, ...] = ()  # The coefficients of a wall that its last reads are.

    @classmethod
    def of_border(
        cls, border: Border, target: Buffer, box: Box, reads: Sequence[Read], **fields: Any
    ) -> Self:
        """A step that adds a border to its target. `fields` are those of the subclass."""
        axis, is_after = border.key
        return cls(target, box, tuple(reads), axis, is_after, border.spare, border, **fields)

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in self.box)

    def distances(self, border: Border, count: Count) -> Array:
        """The `k` of each cell: how far it is from a border's edge."""
        start, stop = self.box[border.axis]
        if border.is_after:
            return count(border.axis, start - border.size + 1, stop - border.size + 1)
        return 0 - count(border.axis, start, stop)

    @property
    def addends(self) -> int:
        """How many of its reads are not coefficients."""
        return len(self.reads) - len(self.coefficients)

    def weights(self, count: Count, *coefficients: Numeric) -> list[Array]:
        """The weight of each addend: a number, or an array that broadcasts to the box."""
        assert self.border is not None
        given = dict(zip(self.coefficients, coefficients, strict=False))
        return self.border.weights(self.distances(self.border, count), given)

    def sources(self, read: Read) -> list[Box]:
        """The boxes of a read's buffer that the step needs."""
        box = self.read_box if isinstance(self, Summary) else self.box
        spans = [[span] for span in box]
        for axis, segments in read.tracks:
            spans[axis] = [run.span() for s in segments if s.fill is None for run in s.runs()]
        return [read.by_buffer_axis(each) for each in itertools.product(*spans)]

    def within(self, axis: int, span: Span) -> "Step":
        """The part of the step that lies in a smaller span of one axis."""

        def clipped(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
            spans = [(max(s.span[0], span[0]), min(s.span[1], span[1])) for s in segments]
            pairs = zip(segments, spans, strict=True)
            return tuple(replace(s, span=new) for s, new in pairs if new[0] < new[1])

        def narrowed(read: Read) -> Read:
            tracks = [
                Track(axis, clipped(t.segments)) if t.axis == axis else t for t in read.tracks
            ]
            return replace(read, tracks=tuple(tracks))

        reads = tuple(narrowed(read) for read in self.reads)
        return replace(self, box=resized(self.box, axis, span), reads=reads)


class Copy(Step):
    """Copies its one read, bit for bit."""


class WeightedSum(Step):
    """Adds its reads in order, each times its weight. A zero drops a read."""


@dataclass(frozen=True)
class Scaling(WeightedSum):
    """Multiplies its first read by a number, or by a coefficient."""

    weight: complex = 1

    def weights(self, count: Count, *coefficients: Numeric) -> list[Array]:
        return [*coefficients] or [self.weight]


@dataclass(frozen=True)
class TermScaling(WeightedSum):
    """Multiplies a gradient by the complex conjugate of the weight of one of a wall's terms."""

    term: int = 0

    def weights(self, count: Count, *coefficients: Numeric) -> list[Array]:
        return [super().weights(count, *coefficients)[self.term]]


@dataclass(frozen=True)
class FaceSum(WeightedSum):
    """A weighted sum whose weights come from a face grid: they turn vectors, and blend a corner.

    In a corner, the first read serves the cells that lie deeper in `other` than in `border`, the
    second those that lie deeper in `border`, and the diagonal gets half of each.
    """

    signs: tuple[Pair, ...] = ()  # For each read, the signs of a vector's two components.
    vector_axis: int | None = None
    other: Border | None = None

    def weights(self, count: Count, *coefficients: Numeric) -> list[Array]:
        weights: list[Array] = []
        for first, second in self.signs:
            if first == second or self.vector_axis is None:
                weights.append(first)
            else:
                component = count(self.vector_axis, *self.box[self.vector_axis])
                weights.append(first + (second - first) * component)
        if self.other is None or self.border is None:
            return weights
        if self.other.width == self.border.width == 1:
            return [weight / 2 for weight in weights]
        excess = self.distances(self.other, count) - self.distances(self.border, count)
        share = (1 + abs(excess + 0.5) - abs(excess - 0.5)) / 2  # 0, 1/2 or 1, by its sign.
        return [weights[0] * share, weights[1] * (1 - share)]


@dataclass(frozen=True)
class Affine(Step):
    """Applies `factor * cell + fill` to its first read, as many times as `border.crossings` says.

    The factor is its second read, and any fill its third.
    """

    conjugates: bool = False  # True if it uses the factor's complex conjugate, as an adjoint does.


class Ramp(Step):
    """Interpolates from its first read, the edge cell, to its second, the fill."""


class Summary(Step):
    """Reduces the cells of its one read that are nearest the border to one cell per line."""

    @property
    def read_box(self) -> Box:
        border = self.border
        assert border is not None and isinstance(border.mode, Reduction)
        return resized(self.box, border.axis, border.nearest(border.mode.depth(border.size)))


@dataclass(frozen=True)
class Transposed:
    """One read of a step, run backwards: the step's box is added to the cells that it read."""

    step: Step
    term: int = 0
    assigns: bool = False  # True if it writes its whole buffer, which held nothing before.
    is_long: bool = False  # True if float32 would lose digits in its sums.

    @property
    def read(self) -> Read:
        return self.step.reads[self.term]


Action: TypeAlias = Step | Transposed


def step_of(action: Action) -> Step:
    return action if isinstance(action, Step) else action.step


def grouped(steps: Sequence[Step]) -> list[list[Step]]:
    """Groups consecutive steps that grow one buffer along one axis.

    No step of a group reads what another one writes.
    """
    groups: list[list[Step]] = []
    for step in steps:
        if groups and are_siblings(groups[-1][-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def are_siblings(a: Step, b: Step) -> bool:
    """True if two steps grow the same buffer along the same axis."""
    return a.target.number == b.target.number and a.axis is not None and a.axis == b.axis
