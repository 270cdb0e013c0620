"""Restates a block's halo as steps that write into one array, so that an engine can prepare them.

A halo's steps read the whole array, of which a block has only pieces. Here each read is pointed at
the piece that holds its cells, or at a scratch buffer into which several pieces are copied first.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from anypad._steps.boxes import absolute
from anypad._steps.halos import Halo
from anypad._steps.kinds import FIRST_FILL, Buffer, Copy, Read, Step, X, Y
from anypad._types import Box, Shape


def passed_pieces(halo: Halo) -> list[int]:
    """The numbers of the pieces that are not part of the block itself."""
    return [n for n, piece in enumerate(halo.pieces) if any(piece.offset) or piece.share]


def steps_in_block(halo: Halo, shape: Shape, operands: int) -> list[Step]:
    """The buffers are the block, its box, the operands, the `passed_pieces`, and then scratch.

    `shape` is that of the block, since blocks of other shapes may share its halo.
    """
    writer = _BlockWriter(halo, shape, operands)
    for each in halo.copies:
        box = absolute(each.in_box, halo.box)
        writer.steps.append(Copy(writer.y, box, (Read(writer.piece(each.piece, X)),)))
    for slab in halo.slabs:
        writer.renamed = {Y: writer.y}
        for step in slab.steps:
            writer.add(step)
    return writer.steps


class _BlockWriter:
    """Collects the steps of one block, and numbers its buffers."""

    def __init__(self, halo: Halo, shape: Shape, operands: int) -> None:
        self._x = Buffer(X, "x", absolute(tuple((0, size) for size in shape), halo.block))
        self.halo, self.y = halo, Buffer(Y, "y", halo.box)
        self.steps: list[Step] = []
        self.renamed: dict[int, Buffer] = {}  # Each slab numbers its scratch buffers anew.
        numbers = itertools.count(FIRST_FILL + operands)
        self._passed = {piece: next(numbers) for piece in passed_pieces(halo)}
        self._numbers = numbers
        self._gathered: dict[tuple[int, Box], Buffer] = {}

    def piece(self, number: int, buffer: int) -> Buffer:
        if number not in self._passed and buffer == X:
            return self._x
        return Buffer(self._passed[number], "scratch", dict(self.halo.places[buffer])[number])

    def add(self, step: Step) -> None:
        if step.target.number not in self.renamed:
            self.renamed[step.target.number] = replace(step.target, number=next(self._numbers))
        for part in _cut_at_jumps(step, self.halo):
            reads = tuple(replace(read, buffer=self._source(part, read)) for read in part.reads)
            self.steps.append(replace(part, target=self.renamed[step.target.number], reads=reads))

    def _source(self, step: Step, read: Read) -> Buffer:
        number = read.buffer.number
        if number not in self.halo.places:
            return self.renamed.get(number, read.buffer)
        # The smallest box that holds all its sources.
        by_axis = zip(*step.sources(read), strict=True)
        box = tuple((min(a for a, _ in spans), max(b for _, b in spans)) for spans in by_axis)
        if (number, box) not in self._gathered:
            self._gathered[number, box] = self._gather(number, box)
        return self._gathered[number, box]

    def _gather(self, number: int, box: Box) -> Buffer:
        overlaps = self.halo.overlaps(number, box)
        sources = [self.piece(each.piece, number) for each in overlaps]
        if len({*sources}) == 1:
            return sources[0]
        scratch = Buffer(next(self._numbers), "scratch", box)
        for each, source in zip(overlaps, sources, strict=True):
            self.steps.append(Copy(scratch, absolute(each.in_box, box), (Read(source),)))
        return scratch


def _cut_at_jumps(step: Step, halo: Halo) -> Iterator[Step]:
    """Cuts a step so that each part reads one box of the pieces."""
    for read in step.reads:
        if read.buffer.number not in halo.places:
            continue
        for axis, segments in read.tracks:
            runs = [run for segment in segments for run in segment.runs()]
            # Runs that repeat read a whole period, which is one box.
            if len(runs) > 1 and sum(run.length for run in runs) == step.shape[axis]:
                start, stop = step.box[axis]
                jump = start + runs[0].length
                for span in (start, jump), (jump, stop):
                    yield from _cut_at_jumps(step.within(axis, span), halo)
                return
    yield step
