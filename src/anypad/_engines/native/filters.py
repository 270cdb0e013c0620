"""Writes a correlation for the native engine, in the format of csrc/correlation.h.

The engine makes most ghost cells from tables. Any other side is read from a *slab*: that side's
part of the extension, which the usual steps write. So that slabs stay small, a large job is cut
into *sections*, each a box of the result.
"""

import enum
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from anypad._engines.native.programs import float_name
from anypad._engines.native.walls import WallWeights
from anypad._layout import Layout, dense_strides
from anypad._spec.fills import Job, coefficients_of, fill_of, is_zero, operand_index, shape_of
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Border
from anypad._steps.boxes import lengths
from anypad._steps.drafts import reaches_of
from anypad._steps.ghosts import has_table, table_of
from anypad._toolkit import DType, is_number, resized
from anypad._types import Box

SLAB_BYTES = 1 << 22  # What the slabs of one section may hold.
_MAX_PACKET = 64  # As in csrc/extension.h.
_SHORT_ROW = 8  # In floats. A shorter row leaves most of a vector idle.
_FIRST_OPERAND = 3  # The buffers before it are x, the result and the weights.


class Goal(enum.IntEnum):
    """What a run writes, as in csrc/correlation.h."""

    RESULT, RESULT_WITH_ZERO_TAPS, RESULT_OF_COMPLEX_WEIGHTS, WEIGHT_GRADIENT = range(4)


class SectionSlab(NamedTuple):
    box: Box
    layout: Layout


class Section(NamedTuple):
    """Its buffers are x, the result, the weights, the job's operands and the slabs."""

    code: list[int]
    slabs: list[SectionSlab]
    walls: WallWeights
    weights: dict[int, int]  # Each place in the code that `walls` decides, and that in its table.

    def code_for(self, table: np.ndarray) -> list[int]:
        code, bits = self.code.copy(), table.view(np.int64).tolist()
        for place, entry in self.weights.items():
            code[place] = bits[entry]
        return code


def takes(dtype: DType) -> bool:
    return float_name(dtype) in ("float32", "float64")


def goal_of(weights: Sequence[Weights]) -> Goal | None:
    """The goal that gives the result of these kernels, or None if there is none."""
    goal = Goal.RESULT
    for each in weights:
        if each.is_complex:
            is_taken = each.known is not None and len(weights) == 1
            return Goal.RESULT_OF_COMPLEX_WEIGHTS if is_taken else None
        if each.known is None:
            goal = Goal.RESULT_WITH_ZERO_TAPS
    return goal


def is_tabulated(job: Job, border: Border) -> bool:
    fill = fill_of(border, job.fills)
    if given := coefficients_of(border, job.fills):
        if not all(map(is_number, given.values())):
            return False
        border = replace(border, mode=border.mode.with_operands(given))
    return has_table(border) and math.prod(shape_of(fill)) == 1


def sections_of(
    job: Job, filter: Filter, dtype: DType, x: Layout, result: Layout
) -> Iterator[Section]:
    """The sections of a job on arrays that are not empty."""
    pending = [tuple((0, length) for length in result.shape)]
    while pending:
        section = _SectionWriter(job, filter, x, result, pending.pop())
        axis = section.axis_to_cut()
        if axis is None:
            code = section.encode(dtype)
            yield Section(code, [*section.slabs.values()], section.walls, section.weights)
            continue
        start, stop = section.box[axis]
        middle = (start + stop) // 2
        pending += [resized(section.box, axis, half) for half in ((middle, stop), (start, middle))]


@dataclass
class _FilterAxis:
    """A `FilterAxis` of csrc/extension.h."""

    number: int = -1
    size: int = 1
    first: int = 0
    length: int = 1
    stride: int = 0
    result_stride: int = 0
    slab_strides: Sequence[int] = ()
    taps: int = 1
    dilation: int = 1
    first_weight: int = -1
    weight_stride: int = 0
    borders: Sequence[Border] = ()

    @property
    def strides(self) -> list[int]:
        return [self.stride, self.result_stride, *self.slab_strides]

    @property
    def varies(self) -> bool:
        """True if it has a kernel for each cell."""
        return self.taps == 1 and self.weight_stride > 0

    @property
    def is_carried(self) -> bool:
        """True if the filter does nothing along it, and takes all of it."""
        is_plain = self.taps == 1 and self.first_weight < 0 and not (self.varies or self.borders)
        return is_plain and self.length == self.size


class _SectionWriter:
    """Finds the slabs of one box of the result, and encodes it."""

    def __init__(self, job: Job, filter: Filter, x: Layout, result: Layout, box: Box) -> None:
        self.job, self.filter, self.x, self.result, self.box = job, filter, x, result, box
        self.spans = spans = filter.spans
        self.walls = WallWeights("float64")
        self.weights: dict[int, int] = {}
        read = [
            (start - axis.before, stop - axis.before + spans.get(axis.number, 0))
            if axis.number in spans or axis.size == result.shape[axis.number]
            else (0, 1)  # Several kernels read this one channel.
            for axis, (start, stop) in zip(job.plan.axes, box, strict=True)
        ]
        self.reaches = [r.within(span) for r, span in zip(reaches_of(job.plan), read, strict=True)]
        self.slabs: dict[tuple[int, bool], SectionSlab] = {}
        for axis, reach in enumerate(self.reaches):
            for border in [border for border in reach.borders if not is_tabulated(job, border)]:
                slab = resized(tuple(read), axis, border.span)
                self.slabs[border.key] = SectionSlab(slab, x.like(lengths(slab)))
            # The corners are left to the earlier slab, which makes them from its own cells.
            start = 0 if (axis, False) in self.slabs else read[axis][0]
            stop = reach.axis.size if (axis, True) in self.slabs else read[axis][1]
            read[axis] = start, max(start, stop)

    def axis_to_cut(self) -> int | None:
        """None if the slabs are small, or if halving the section would mostly repeat its halo."""
        cells = sum(math.prod(slab.layout.shape) for slab in self.slabs.values())
        if cells * self.x.itemsize <= SLAB_BYTES:
            return None
        sizes, order = lengths(self.box), self.x.order
        long = [axis for axis in order if sizes[axis] > max(1, self.spans.get(axis, 0))]
        carried = [axis for axis in long if axis not in self.spans and axis != order[-1]]
        if carried:
            return carried[0]
        # Rows are kept long, since they are what vectors and prefetchers follow.
        return max(long, key=lambda a: sizes[a] / 8 if a == order[-1] else sizes[a], default=None)

    def encode(self, dtype: DType) -> list[int]:
        parts = 2 if dtype.kind == "complex" else 1
        axes, packet = self._in_packets(_merged(self._axes()), parts)
        starts = zip(self.box, self.result.strides, strict=True)
        offset = sum(start * stride for (start, _), stride in starts)
        buffers = _FIRST_OPERAND + len(self.job.operands) + len(self.slabs)
        axes = _arranged(axes, packet, _FilterAxis(slab_strides=[0] * len(self.slabs)))
        is_double, is_separable = int(dtype.bits == 64), int(self.filter.is_separable)
        code = [is_double, parts, packet, is_separable, buffers, offset, len(axes)]
        for a in axes:
            code += [a.number, a.size, a.first, a.length, a.stride, a.result_stride]
            code += [a.taps, a.dilation, a.first_weight, a.weight_stride]
            for border in a.borders:
                if border.key in self.slabs:
                    code += self._slab(border, axes)
                else:
                    self._add_table(code, border)
        return code

    def _axes(self) -> list[_FilterAxis]:
        """The axes from outermost to innermost."""
        filter, axes = self.filter, []
        for number, (start, stop) in enumerate(self.box):
            reach = self.reaches[number]
            axis = _FilterAxis(
                number=number,
                size=reach.axis.size,
                first=reach.span[0],
                length=stop - start,
                stride=self.x.strides[number],
                result_stride=self.result.strides[number],
                slab_strides=[slab.layout.strides[number] for slab in self.slabs.values()],
                borders=reach.borders,
            )
            if number not in self.spans and axis.size != self.result.shape[number]:
                # Several kernels read one channel, so it is seen as repeated.
                no_strides = [0] * len(self.slabs)
                axis = replace(axis, size=stop, first=start, stride=0, slab_strides=no_strides)
            axes.append(axis)
        for place, number in enumerate(filter.axes):
            axes[number].taps, axes[number].dilation = filter.taps[place], filter.dilations[place]
            if filter.is_separable:
                axes[number].first_weight = sum(filter.taps[:place])
        if not filter.is_separable:
            (shape,) = filter.shapes
            strides = dense_strides(shape, range(len(shape)), 1)
            for number, length, stride in zip(
                [*filter.leading, *filter.axes], shape, strides, strict=True
            ):
                axes[number].weight_stride = stride if length > 1 else 0
        return [axes[number] for number in self.result.order]

    def _in_packets(self, axes: list[_FilterAxis], parts: int) -> tuple[list[_FilterAxis], int]:
        """Takes a few adjacent channels as one cell, so that a row is the pixels."""
        if len(axes) > 1 and axes[-1].is_carried:
            floats, strides = axes[-1].length * parts, axes[-1].strides
            if floats <= _MAX_PACKET and all(stride == self.x.itemsize for stride in strides):
                return axes[:-1], floats
        return axes, parts

    def _add_table(self, code: list[int], border: Border) -> None:
        fill = fill_of(border, self.job.fills)
        buffer = -1 if is_zero(fill) else _FIRST_OPERAND + operand_index(fill, self.job.operands)
        table = table_of(border)
        code += [buffer, len(table)]
        given = coefficients_of(border, self.job.fills).items()
        places = {field: operand_index(each, self.job.operands) for field, each in given}
        for position, ghosts in enumerate(table, border.span[0]):
            share_slot = len(code) + 1
            code += [ghosts.length, _bits(ghosts.share), len(ghosts.terms)]
            slots = []
            for term in ghosts.terms:
                code += [term.source, term.step, _bits(term.weight)]
                slots.append(len(code) - 1)
            if places:  # Each of its entries is one cell, whose weights are set at each call.
                distance = position - border.size if border.is_after else -position - 1
                first = self.walls.start_of(border, places) + distance
                for row, slot in enumerate([*slots, share_slot]):
                    self.weights[slot] = first + row * border.width

    def _slab(self, border: Border, axes: Sequence[_FilterAxis]) -> list[int]:
        place = [*self.slabs].index(border.key)
        buffer = _FIRST_OPERAND + len(self.job.operands) + place
        return [buffer, 0, *[axis.slab_strides[place] for axis in axes]]


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _merged(axes: list[_FilterAxis]) -> list[_FilterAxis]:
    """Joins carried axes that lie evenly in every buffer, and drops those of one cell."""
    merged: list[_FilterAxis] = []
    for axis in [axis for axis in axes if not (axis.is_carried and axis.length == 1)]:
        spread = [stride * axis.length for stride in axis.strides]
        if merged and merged[-1].is_carried and axis.is_carried and merged[-1].strides == spread:
            length = merged.pop().length * axis.length
            axis = replace(axis, size=length, length=length)
        merged.append(axis)
    return merged


def _arranged(axes: list[_FilterAxis], packet: int, spare: _FilterAxis) -> list[_FilterAxis]:
    """Orders the axes as the engine wants them: the kernels, any others, planes, rows and cells.

    The cells are the innermost axis, unless that is very short. Only planes and rows reuse what
    they have read, so they are filtered axes if there are any.
    """
    others = [axis for axis in axes if not axis.varies]
    cells = others[-1] if others else spare
    if cells.length * packet < _SHORT_ROW:
        longest = max([cells, *others], key=lambda axis: axis.length)
        if longest.length > 4 * cells.length:  # Enough to repay reading cells that lie apart.
            cells = longest
    others = sorted([axis for axis in others if axis is not cells], key=lambda axis: axis.taps > 1)
    varying = [axis for axis in axes if axis.varies]
    return [*varying, *[spare] * (2 - len(others)), *others, cells]
