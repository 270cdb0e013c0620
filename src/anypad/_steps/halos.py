"""Which cells each block of a split array needs, and which blocks own them.

Each block wants one box of the extension: itself with a halo, or its share of a padded result.
The part of that box that lies on the data is copied. The rest is a thin *shell*, and each slab of
it is scheduled as any window is. So the steps say what is read, and nothing here knows a mode.

What is read is cut at the blocks' bounds into *pieces*. Those of one owner are disjoint, so no
cell travels twice, and they are all that a library has to move:

    block 0     block 1     block 2         circular, by 2
    a b c d     e f g h     i j k l
    k l|a b c d|e f                         what block 0 wants
    2   0       1                           the owner of each piece

A corner comes straight from its owner, so one round of messages serves all axes. Every rank works
out the same pieces from the shapes alone, and so knows what to send without being asked.
"""

import functools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TypeAlias

from anypad._spec.fills import Fills, Key, distinct_fills, is_zero, operand_index, shape_of
from anypad._spec.modes.base import AnyNumber, Reduction
from anypad._spec.plan import Plan
from anypad._steps.boxes import (
    Blocks,
    as_index,
    difference,
    disjoint,
    intersection,
    is_empty,
    lengths,
    relative,
)
from anypad._steps.kinds import FIRST_FILL, Buffer, Read, Step, Summary, X
from anypad._steps.schedule import input_of, schedule_box
from anypad._toolkit import DType, is_number, resized
from anypad._types import Box, Shape, Span

Wanted: TypeAlias = tuple[tuple[Span, ...], ...]  # For each axis, the span of each block along it.


@dataclass(frozen=True)
class Share:
    """One owner's partial reduction: the statistic of its own cells, times a weight."""

    mode: Reduction
    axis: int
    weight: float


@dataclass(frozen=True)
class Piece:
    """A box of one block that a reader needs. With `share`, only its statistic is sent."""

    offset: Shape  # The owner's index minus the reader's.
    box: Box  # Within the owner's block.
    share: Share | None = None

    @property
    def shape(self) -> Shape:
        shape = lengths(self.box)
        return shape if self.share is None else resized(shape, self.share.axis, 1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def index(self) -> tuple[slice | EllipsisType, ...]:
        return as_index(self.box)


@dataclass(frozen=True)
class Overlap:
    """The cells that a piece has in common with some box."""

    piece: int
    in_piece: Box
    in_box: Box


@dataclass(frozen=True)
class Slab:
    """One box of the shell, with the steps that write it."""

    box: Box
    steps: list[Step]


@dataclass(frozen=True)
class _StandIn:
    """A stand-in for a fill in a cache key. The steps depend on nothing else about it."""

    number: int
    shape: Shape
    is_real_number: bool


StandIns: TypeAlias = tuple[tuple[Key, _StandIn], ...]


class Halo:
    """The pieces and steps that make one block's box.

    Blocks that differ only in their position share one `Halo`.
    """

    def __init__(self, halos: "Halos", index: Shape) -> None:
        self.box, self._index, self._blocks = halos.box(index), index, halos.blocks
        self.data, self.block = input_of(halos.plan), halos.blocks.box(index)
        self.pieces: list[Piece] = []
        # For each buffer that steps only read, the pieces that make it up, and their boxes in it.
        self.places: dict[int, list[tuple[int, Box]]] = {X: []}
        self._overlaps: dict[tuple[int, Box], list[Overlap]] = {}

        inner = intersection(self.box, tuple((0, size) for size in halos.plan.shape))
        self.slabs = [
            Slab(box, schedule_box(halos.plan, halos.fills, halos.operands, box))
            for box in difference(self.box, inner)
        ]
        steps = [step for slab in self.slabs for step in slab.steps]
        self._buffers = max([FIRST_FILL, *[step.target.number for step in steps]])
        for slab in self.slabs:
            slab.steps[:] = [self._in_shares(s) if halos.takes_shares(s) else s for s in slab.steps]
        self.copies = self._cut(inner)

    def _cut(self, inner: Box) -> list[Overlap]:
        """Lists the pieces of the data, and returns where those that lie in `inner` go."""
        sources = [
            box
            for slab in self.slabs
            for step in slab.steps
            for read in step.reads
            if read.buffer.number == X
            for box in step.sources(read)
        ]
        copied, copies = dict(self._by_owner([inner])), []
        for owner, part in copied.items():
            number = self._add(owner, part)
            copies.append(Overlap(number, relative(part, part), relative(part, self.box)))
            # Do not let the shell slice the reader's own large piece: the gradient of a slice is a
            # whole array. It gets thin pieces of its own below.
            if owner != self._index:
                self.places[X].append((number, part))
        owned: dict[Shape, list[Box]] = {}
        for owner, part in self._by_owner(sources):
            is_sent = owner in copied and owner != self._index
            owned.setdefault(owner, []).extend(
                difference(part, copied[owner]) if is_sent else [part]
            )
        for owner, parts in owned.items():
            self.places[X] += [(self._add(owner, part), part) for part in disjoint(parts)]
        return copies

    def _by_owner(self, boxes: Iterable[Box]) -> list[tuple[Shape, Box]]:
        """Cuts boxes at the blocks' bounds, and pairs each part with its owner's index."""
        return [
            (owner, intersection(box, self._blocks.box(owner)))
            for box in dict.fromkeys(boxes)
            for owner in self._blocks.covering(box)
        ]

    def _add(self, owner: Shape, box: Box, share: Share | None = None) -> int:
        """Records a piece, and returns its number."""
        offset = tuple(a - b for a, b in zip(owner, self._index, strict=True))
        piece = Piece(offset, relative(box, self._blocks.box(owner)), share)
        if share and piece in self.pieces:  # Both sides of an axis may have one statistic.
            return self.pieces.index(piece)
        self.pieces.append(piece)
        return len(self.pieces) - 1

    def _in_shares(self, step: Step) -> Step:
        """Rewrites a summary to combine one partial reduction from each owner.

        Each owner then sends one row, and not whole lines.
        """
        assert isinstance(step, Summary) and step.border is not None
        border, box = step.border, step.read_box
        assert isinstance(border.mode, Reduction)
        axis, rows = border.axis, self._blocks.along(border.axis, box[border.axis])
        if rows == [self._index[axis]]:
            return step
        self._buffers += 1
        places = self.places[self._buffers] = []
        for owner, part in self._by_owner([box]):
            weight = len(rows) * lengths(part)[axis] / lengths(box)[axis]
            share = Share(border.mode, axis, weight if border.mode.averages else 1)
            row = rows.index(owner[axis])
            places.append((self._add(owner, part, share), resized(part, axis, (row, row + 1))))
        buffer = Buffer(self._buffers, "scratch", resized(box, axis, (0, len(rows))))
        return replace(step, reads=(Read(buffer),), border=replace(border, size=len(rows)))

    def overlaps(self, buffer: int, box: Box) -> list[Overlap]:
        """The pieces that make up a box of a buffer."""
        if (buffer, box) not in self._overlaps:
            parts = [(n, place, intersection(place, box)) for n, place in self.places[buffer]]
            self._overlaps[buffer, box] = [
                Overlap(number, relative(part, place), relative(part, box))
                for number, place, part in parts
                if not is_empty(part)
            ]
        return self._overlaps[buffer, box]

    @functools.cached_property
    def by_offset(self) -> dict[Shape, list[int]]:
        """The numbers of the pieces, by their owner's offset, in the order they are sent."""
        found: dict[Shape, list[int]] = {}
        for number, piece in enumerate(self.pieces):
            found.setdefault(piece.offset, []).append(number)
        return found


class Halos:
    """The halos of all blocks for one job. It holds no data and no fills, so it can be cached."""

    def __init__(
        self,
        plan: Plan,
        fills: StandIns,
        blocks: Blocks,
        wanted: Wanted,
        shared: frozenset[Reduction],
    ) -> None:
        self.plan, self.blocks, self.wanted, self._shared = plan, blocks, wanted, shared
        operands = sorted({operand for _, operand in fills}, key=lambda each: each.number)
        self.operands = [AnyNumber(1) if each.is_real_number else each for each in operands]
        self.fills: Fills = {key: self.operands[operand.number] for key, operand in fills}
        self._kinds = [self._kinds_along(axis) for axis in range(len(wanted))]
        self._halos: dict[Shape, Halo] = {}
        self._outgoing: dict[Shape, dict[Shape, list[Piece]]] = {}

    def _kinds_along(self, axis: int) -> list[int]:
        """For each place on an axis, the first place whose blocks do the same work as its own."""
        rank, size, spans = len(self.wanted), self.plan.shape[axis], self.blocks.spans[axis]
        shapes = [shape_of(each) for each in self.operands]  # They may lack their leading axes.
        varies = any(len(shape) >= rank - axis and shape[axis - rank] > 1 for shape in shapes)
        if varies or any(axis in border.mode.other_axes for border in self.plan.borders):
            return [*range(len(spans))]
        first: dict[Hashable, int] = {}

        def work(place: int, span: Span) -> Hashable:
            if span[0] < 0 or span[1] > size:
                return place
            # For each owner, how far away it is, and which of its cells are wanted.
            return tuple(
                (owner - place, relative(intersection([span], [spans[owner]]), [spans[owner]]))
                for owner in self.blocks.along(axis, span)
            )

        wanted = enumerate(self.wanted[axis])
        return [first.setdefault(work(place, span), place) for place, span in wanted]

    def takes_shares(self, step: Step) -> bool:
        """True if a step is a summary of the data that can be built from partial reductions."""
        if not isinstance(step, Summary) or step.reads[0].buffer.number != X:
            return False
        return step.border is not None and step.border.mode in self._shared

    def box(self, index: Shape) -> Box:
        return tuple(spans[place] for spans, place in zip(self.wanted, index, strict=True))

    def halo(self, index: Shape) -> Halo:
        kind = tuple(kinds[place] for kinds, place in zip(self._kinds, index, strict=True))
        if kind not in self._halos:
            self._halos[kind] = Halo(self, kind)
        return self._halos[kind]

    def incoming(self, reader: Shape) -> dict[Shape, list[int]]:
        """The numbers of the pieces that `reader` receives, by the block that sends them."""
        return {
            tuple(a + b for a, b in zip(reader, offset, strict=True)): numbers
            for offset, numbers in self.halo(reader).by_offset.items()
            if any(offset)
        }

    def outgoing(self, owner: Shape) -> dict[Shape, list[Piece]]:
        """The pieces that `owner` sends, by the block that receives them."""
        if owner not in self._outgoing:
            found = {}
            for reader in self.blocks.indices():
                halo = self.halo(reader)
                offset = tuple(a - b for a, b in zip(owner, reader, strict=True))
                if any(offset) and offset in halo.by_offset:
                    found[reader] = [halo.pieces[number] for number in halo.by_offset[offset]]
            self._outgoing[owner] = found
        return self._outgoing[owner]


_remembered = functools.lru_cache(maxsize=256)(Halos)


def stand_ins(fills: Fills) -> StandIns:
    """The steps of a halo number the operands in the order of `distinct_fills`."""
    operands = distinct_fills(fills)

    def stand_in(fill: object) -> _StandIn:
        is_real_number = is_number(fill) and not isinstance(fill, complex)
        return _StandIn(operand_index(fill, operands), shape_of(fill), is_real_number)

    return tuple([(key, stand_in(fill)) for key, fill in fills.items() if not is_zero(fill)])


def halos_of(
    plan: Plan,
    fills: StandIns,
    blocks: Blocks,
    wanted: Wanted,
    dtype: DType,
    *,
    is_tracked: bool,
    is_masked: bool = False,
) -> Halos:
    """The cached halos of a job."""
    modes = [border.mode for border in plan.borders if isinstance(border.mode, Reduction)]
    modes = [] if is_masked else modes  # An owner's share would depend on its mask.
    shared = frozenset(mode for mode in modes if _is_made_of_shares(mode, dtype, is_tracked))
    return _remembered(plan, fills, blocks, wanted, shared)


def _is_made_of_shares(mode: Reduction, dtype: DType, is_tracked: bool) -> bool:
    """True if a statistic may be combined from each owner's partial reduction.

    A mean may, unless its partial means would be rounded to integers or half precision. A minimum
    or maximum may, unless it needs a gradient, which is divided among all the tied cells. A
    statistic that sorts may not.
    """
    if mode.averages:
        return dtype.is_inexact and not dtype.is_half
    return not (mode.sorts(dtype) or is_tracked)


def with_halos(blocks: Blocks, plan: Plan) -> Wanted:
    """The span that each block wants: its own, plus the plan's widths on each side.

    An empty block borrows one cell of a neighbour.
    """

    def around(span: Span, size: int, before: int, after: int) -> Span:
        start = max(0, min(span[0], size - 1))
        return start - before, max(span[1], min(start + 1, size)) + after

    return tuple(
        tuple(around(span, axis.size, axis.before, axis.after) for span in spans)
        for spans, axis in zip(blocks.spans, plan.axes, strict=True)
    )
