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
from anypad._spec.fills import Job, coefficients_of, is_zero, operand_index, shape_of
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Border
from anypad._steps.boxes import lengths
from anypad._steps.ghosts import has_table, table_of
from anypad._steps.reaches import reaches_of
from anypad._toolkit import DType, is_number, resized
from anypad._types import Box

SLAB_BYTES = 1 << 22  # What the slabs of one section may hold.
_MAX_PACKET = 64  # As in csrc/extension.h.
_SHORT_ROW = 8  # In floats. A shorter row leaves most of a vector idle.
_FIRST_OPERAND = 3  # The buffers before it are x, the result and the weights.


class Goal(enum.IntEnum):
    """What a run writes, as in csrc/correlation.h."""

    RESULT, RESULT_WITH_ZERO_TAPS, RESULT_OF_COMPLEX_WEIGHTS, WEIGHT_GRADIENT = range(4)


class Section(NamedTuple):
    """Its buffers are x, the result, the weights, the job's operands and the slabs."""

    code: list[int]
    slabs: list[tuple[Box, Layout]]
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
            return None if each.known is None or weights[1:] else Goal.RESULT_OF_COMPLEX_WEIGHTS
        goal = Goal.RESULT_WITH_ZERO_TAPS if each.known is None else goal
    return goal


def is_tabulated(job: Job, border: Border) -> bool:
    fill = job.fills.get((*border.key, str(border.mode.fill_field)), 0)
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
        section = _Section(job, filter, x, result, pending.pop())
        axis = section.axis_to_cut()
        if axis is None:
            code = section.encode(dtype)
            yield Section(code, [*section.slabs.values()], section.walls, section.weights)
            continue
        start, stop = section.box[axis]
        middle = (start + stop) // 2
        pending += [resized(section.box, axis, half) for half in ((middle, stop), (start, middle))]


@dataclass
class _Axis:
    """A `FilterAxis` of csrc/extension.h."""

    number: int = -1
    size: int = 1
    first: int = 0
    length: int = 1
    strides: Sequence[int] = ()  # Of x, the result and each slab.
    taps: int = 1
    dilation: int = 1
    first_weight: int = -1
    weight_stride: int = 0
    borders: Sequence[Border] = ()

    @property
    def varies(self) -> bool:
        """True if it has a kernel for each cell."""
        return self.taps == 1 and self.weight_stride > 0

    @property
    def is_carried(self) -> bool:
        """True if the filter does nothing along it, and takes all of it."""
        is_plain = self.taps == 1 and self.first_weight < 0 and not (self.varies or self.borders)
        return is_plain and self.length == self.size


class _Section:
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
        self.slabs: dict[tuple[int, bool], tuple[Box, Layout]] = {}
        for axis, reach in enumerate(self.reaches):
            for border in [border for border in reach.borders if not is_tabulated(job, border)]:
                slab = resized(tuple(read), axis, border.span)
                self.slabs[border.key] = slab, x.like(lengths(slab))
            # The corners are left to the earlier slab, which makes them from its own cells.
            start = 0 if (axis, False) in self.slabs else read[axis][0]
            stop = reach.axis.size if (axis, True) in self.slabs else read[axis][1]
            read[axis] = start, max(start, stop)

    def axis_to_cut(self) -> int | None:
        """None if the slabs are small, or if halving the section would mostly repeat its halo."""
        cells = sum(math.prod(layout.shape) for _, layout in self.slabs.values())
        if cells * self.x.itemsize <= SLAB_BYTES:
            return None
        sizes, order = lengths(self.box), self.x.order
        long = [axis for axis in order if sizes[axis] > max(1, self.spans.get(axis, 0))]
        carried = [axis for axis in long if axis not in self.spans and axis != order[-1]]
        # Rows are kept long, since they are what vectors and prefetchers follow.
        return max(
            carried[:1] or long, key=lambda a: sizes[a] / (1 + 7 * (a == order[-1])), default=None
        )

    def encode(self, dtype: DType) -> list[int]:
        parts = 2 if dtype.kind == "complex" else 1
        axes, packet = self._in_packets(_merged(self._axes()), parts)
        starts = zip(self.box, self.result.strides, strict=True)
        offset = sum(start * stride for (start, _), stride in starts)
        buffers = _FIRST_OPERAND + len(self.job.operands) + len(self.slabs)
        axes = _arranged(axes, packet, _Axis(strides=[0] * (2 + len(self.slabs))))
        code = [dtype.bits // 64, parts, packet, int(self.filter.is_separable), buffers, offset]
        code.append(len(axes))
        for a in axes:
            code += [a.number, a.size, a.first, a.length, *a.strides[:2], a.taps, a.dilation]
            code += [a.first_weight, a.weight_stride]
            for border in a.borders:
                if border.key in self.slabs:
                    code += self._slab(border, axes)
                else:
                    self._add_table(code, border)
        return code

    def _axes(self) -> list[_Axis]:
        """The axes from outermost to innermost."""
        filter, axes = self.filter, []
        layouts = [self.x, self.result, *[layout for _, layout in self.slabs.values()]]
        for number, (start, stop) in enumerate(self.box):
            reach, strides = self.reaches[number], [each.strides[number] for each in layouts]
            axis = _Axis(number, reach.axis.size, reach.span[0], stop - start, strides)
            if number not in self.spans and axis.size != self.result.shape[number]:
                axis.size, axis.first = stop, start
                axis.strides = [0, strides[1], *[0] * len(self.slabs)]
            axis.borders = reach.borders
            axes.append(axis)
        for place, number in enumerate(filter.axes):
            axes[number].taps, axes[number].dilation = filter.taps[place], filter.dilations[place]
            if filter.is_separable:
                axes[number].first_weight = sum(filter.taps[:place])
        if not filter.is_separable:
            (shape,) = filter.shapes
            strides_ = dense_strides(shape, range(len(shape)), 1)
            for number, length, stride in zip(
                [*filter.leading, *filter.axes], shape, strides_, strict=True
            ):
                axes[number].weight_stride = stride if length > 1 else 0
        return [axes[number] for number in self.result.order]

    def _in_packets(self, axes: list[_Axis], parts: int) -> tuple[list[_Axis], int]:
        """Takes a few adjacent channels as one cell, so that a row is the pixels."""
        if len(axes) > 1 and axes[-1].is_carried:
            floats, strides = axes[-1].length * parts, axes[-1].strides
            if floats <= _MAX_PACKET and all(stride == self.x.itemsize for stride in strides):
                return axes[:-1], floats
        return axes, parts

    def _add_table(self, code: list[int], border: Border) -> None:
        fill = self.job.fills.get((*border.key, str(border.mode.fill_field)), 0)
        buffer = -1 if is_zero(fill) else _FIRST_OPERAND + operand_index(fill, self.job.operands)
        table = table_of(border)
        code += [buffer, len(table)]
        given = coefficients_of(border, self.job.fills).items()
        places = {field: operand_index(each, self.job.operands) for field, each in given}
        for position, (length, share, terms) in enumerate(table, border.span[0]):
            if places:  # Each of its entries is one cell.
                distance = position - border.size if border.is_after else -position - 1
                first = self.walls.start_of(border, places) + distance
                slots = [*[len(code) + 5 + 3 * term for term in range(len(terms))], len(code) + 1]
                self.weights |= {slot: first + row * border.width for row, slot in enumerate(slots)}
            code += [length, _bits(share), len(terms)]
            code += [n for source, step, weight in terms for n in (source, step, _bits(weight))]

    def _slab(self, border: Border, axes: Sequence[_Axis]) -> list[int]:
        place = [*self.slabs].index(border.key)
        buffer = _FIRST_OPERAND + len(self.job.operands) + place
        return [buffer, 0, *[axis.strides[2 + place] for axis in axes]]


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Joins carried axes that lie evenly in every buffer, and drops those of one cell."""
    merged: list[_Axis] = []
    for axis in [axis for axis in axes if not (axis.is_carried and axis.length == 1)]:
        spread = [stride * axis.length for stride in axis.strides]
        if merged and merged[-1].is_carried and axis.is_carried and [*merged[-1].strides] == spread:
            length = merged.pop().length * axis.length
            axis = replace(axis, size=length, length=length)
        merged.append(axis)
    return merged


def _arranged(axes: list[_Axis], packet: int, spare: _Axis) -> list[_Axis]:
    """Orders the axes as the engine wants them: the kernels, any others, planes, rows and cells.

    The cells are the innermost axis, unless that is very short. Only planes and rows reuse what
    they have read, so they are filtered axes if there are any.
    """
    others = [axis for axis in axes if not axis.varies]
    cells = others[-1] if others else spare
    if cells.length * packet < _SHORT_ROW:
        cells = max([cells, *others], key=lambda axis: axis.length * (1 + 3 * (axis is cells)))
    others = sorted([axis for axis in others if axis is not cells], key=lambda axis: axis.taps > 1)
    varying = [axis for axis in axes if axis.varies]
    return [*varying, *[spare] * (2 - len(others)), *others, cells]
