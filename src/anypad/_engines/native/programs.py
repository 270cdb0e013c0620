"""Writes steps as a program of the native engine: a flat list of integers, and some constants.

csrc/program.h describes the format. Each step becomes a box and some *views*, which say where its
cells lie in a buffer. Weights are views too, of the constants or of the walls' table.

Run one after another, the steps of a large job would each fetch their cells from main memory, and
a column's cells cost a cache line each. So the job is cut into *slices*, along the axes that no
step reads across, such as a batch's. All steps finish one slice before the next is begun.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anypad._engines.base import JobMemory
from anypad._engines.native.walls import WallWeights
from anypad._spec.modes.base import Reduction, period_of
from anypad._spec.plan import Border
from anypad._steps.kinds import (
    FIRST_FILL,
    ZERO,
    Action,
    Affine,
    Copy,
    FaceSum,
    Ramp,
    Read,
    Scaling,
    Step,
    Summary,
    TermScaling,
    Transposed,
    Y,
    step_of,
    zero_of,
)
from anypad._toolkit import DType, resized
from anypad._types import Box, Numeric

FORMATS = ("float16", "bfloat16", "float32", "float64")
_COPY, _ADJOINT_SUM, _WEIGHTED_SUM, _RAMP, _MEAN, _AFFINE, _SLICES = range(7)

# A copy gets shuffle recipes once it has written this many rows, in one call or in several.
ROWS_BEFORE_TABLES = 4096

_MIN_SLICE_BYTES = 32 << 10  # A smaller slice costs more to start than it saves.
_MIN_STRIDE_BYTES = 1024  # Slices that lie closer together share cache lines.
_MAX_BUFFERS = 64  # As kMaxCount in csrc/program.cpp.


def float_name(dtype: DType) -> str:
    """The name of a dtype, or of its real part if it is complex.

    It goes by name, because a byte-swapped dtype has the same kind and bits as a native one.
    """
    is_complex = dtype.name == f"complex{2 * dtype.bits}"
    return f"float{dtype.bits}" if is_complex else dtype.name


def has_numbers(step: Step) -> bool:
    """True if a step is a wall's, and all its coefficients are numbers."""
    reads = step.reads[step.addends :]
    return not isinstance(step, Scaling) and all(read.buffer.is_number for read in reads)


class Encoded(NamedTuple):
    code: list[int]
    constants: bytes
    walls: WallWeights  # If there are any, their table is passed in too, after the other buffers.


def encode(
    actions: Sequence[Action], memory: JobMemory, dtype: DType, itemsize: int, buffers: int
) -> Encoded:
    """Encodes actions as a program.

    `buffers` says how many buffers will be passed in. The program allocates the others itself.
    """
    name = float_name(dtype)
    has_table = any(step_of(action).coefficients for action in actions)
    writer = _ProgramWriter(memory, dtype, itemsize, buffers if has_table else None)
    passed_in = buffers + 1 if has_table else buffers
    code = [itemsize, FORMATS.index(name) if name in FORMATS else -1, passed_in, ROWS_BEFORE_TABLES]
    if axes := _sliced_axes(actions, memory, itemsize):
        code += writer.slices(actions, axes)
        actions = [_first_slice(action, axes) for action in actions]
    for previous, action in zip([None, *actions], actions, strict=False):
        code += writer.step(action, joins=previous is not None and _run_together(previous, action))
    return Encoded(code, bytes(writer.constants), writer.walls)


def _box(step: Step) -> Box:
    return step.read_box if isinstance(step, Summary) else step.box


def _own_axis(action: Action) -> int | None:
    """The axis along which an action's cells may depend on each other. No task is cut along it."""
    if isinstance(action, Summary) and action.border:
        return action.border.axis
    return step_of(action).axis


def _run_together(first: Action, second: Action) -> bool:
    """True if two actions can share one pass over memory, slice by slice.

    Their boxes must agree on every axis that has no track and is not the `_own_axis` of either.
    """
    a, b = step_of(first), step_of(second)
    own = [_own_axis(first), _own_axis(second)]
    if None in own:
        return False
    for action, step in [(first, a), (second, b)]:
        for read in [action.read] if isinstance(action, Transposed) else step.reads:
            tracked = read.tracked_axes
            if any(read.source_axis(n) != n and n not in tracked for n in range(len(step.box))):
                return False
            own += tracked
    spans = enumerate(zip(_box(a), _box(b), strict=True))
    return all(axis in own or here == there for axis, (here, there) in spans)


class _View(NamedTuple):
    buffer: int
    offset: int  # In bytes.
    axes: list[int]  # Encoded already.


class _Entry(NamedTuple):
    """A `Step` of csrc/step.h, which lists the views and the parameter of each kind."""

    kind: int
    views: list[_View]
    parameter: int = 0

    def encoded(self, lengths: list[int], *, axis: int, joins: bool) -> list[int]:
        code = [
            self.kind,
            int(joins),
            axis,
            self.parameter,
            len(lengths),
            *lengths,
            len(self.views),
        ]
        for view in self.views:
            code += [view.buffer, view.offset, *view.axes]
        return code


class _ProgramWriter:
    """Encodes actions as the steps of a program, and collects the constants that they use."""

    def __init__(self, memory: JobMemory, dtype: DType, itemsize: int, table: int | None) -> None:
        """`table` is the number of the buffer with the weights of walls, if there is one."""
        self.memory, self.dtype, self.table_number = memory, dtype, table
        self.constants = bytearray(itemsize)  # Buffer ZERO comes first.
        self.walls = WallWeights("float32" if dtype.bits == 32 else "float64")

    def number(self, buffer: int) -> int:
        """The scratch buffers move up to make room for the table."""
        is_moved = self.table_number is not None and buffer >= self.table_number
        return buffer + 1 if is_moved else buffer

    def slices(self, actions: Sequence[Action], axes: Sequence[int]) -> list[int]:
        """The entry that moves each buffer from one slice to the next."""
        steps = [*map(step_of, actions)]
        reads = [
            read for step in steps for read in (Read(step.target), *step.reads[: step.addends])
        ]
        buffers = {ZERO: zero_of(len(steps[0].box)), **{r.buffer.number: r.buffer for r in reads}}
        lengths = [steps[0].shape[axis] for axis in axes]
        views = []
        for number, buffer in buffers.items():
            given, rank = self.memory.strides[number], len(buffer.box)
            strides = [0 if buffer.box[axis] is None else given[axis - rank] for axis in axes]
            views.append(_plain_view(self.number(number), 0, strides, lengths))
        return _Entry(_SLICES, views).encoded(lengths, axis=-1, joins=False)

    def step(self, action: Action, *, joins: bool) -> list[int]:
        """Encodes one action. `joins` lets it share a pass with the action before it."""
        box, axis, order = _box(step_of(action)), _own_axis(action), self.memory.order
        entry = self.transposed(action) if isinstance(action, Transposed) else self.forward(action)
        lengths = [box[a][1] - box[a][0] for a in order]
        if self.dtype.kind == "complex" and entry.kind not in (_COPY, _ADJOINT_SUM, _AFFINE):
            lengths.append(2)  # Real weights act alike on the two parts of a number.
            entry = entry._replace(views=[self.with_parts(view) for view in entry.views])
        return entry.encoded(lengths, axis=-1 if axis is None else order.index(axis), joins=joins)

    def forward(self, step: Step) -> _Entry:
        box, border = _box(step), step.border
        target = self.view(Read(step.target), box)
        reads = [self.view(read, box) for read in step.reads[: step.addends]]
        if isinstance(step, Copy):
            fill = [self.view(Read(fill), box) for fill in step.reads[0].fills[:1]]
            return _Entry(_COPY, [target, *reads, *fill])
        assert border is not None
        if isinstance(step, Summary):
            return _Entry(_MEAN, [target, *reads])
        if isinstance(step, Ramp):
            edge, end = reads
            k = self.constant(self.distances(border), step, box)
            return _Entry(_RAMP, [target, edge, k, end], parameter=border.width)
        if isinstance(step, Affine):
            times = border.crossings(self.distances(border))
            table = self.constant(times, step, box, self.dtype.name)
            return _Entry(_AFFINE, [target, table, *reads], parameter=int(step.conjugates))
        terms = zip(reads, self.weights(step), strict=True)
        return _Entry(_WEIGHTED_SUM, [target, *[view for term in terms for view in term]])

    def transposed(self, action: Transposed) -> _Entry:
        step, box = action.step, _box(action.step)
        sums, gradient = self.view(action.read, box), self.view(Read(step.target), box)
        if action.assigns:
            return _Entry(_ADJOINT_SUM, [sums, gradient], parameter=int(action.is_long))
        # sums = 1 * sums + weight * gradient
        weight, one = self.weights(step)[action.term], self.constant(1, step, box)
        return _Entry(_WEIGHTED_SUM, [sums, sums, one, gradient, weight])

    def with_parts(self, view: _View) -> _View:
        """The view with one more axis: the real and the imaginary part, or one weight for both."""
        is_weight = view.buffer in (ZERO, self.table_number)
        parts = _view_axis(stride=0 if is_weight else self.dtype.bits // 8, size=2)
        return view._replace(axes=[*view.axes, *parts])

    def view(self, read: Read, box: Box) -> _View:
        """The view with which a read gives the cells of a box."""
        buffer, tracks, code = read.buffer, dict(read.tracks), []
        for axis in self.memory.order:
            source, (start, stop) = read.source_axis(axis), box[axis]
            held = buffer.box[source]
            if held is None:
                code += _view_axis(stride=0, size=stop - start)
                continue
            stride = self.memory.strides[buffer.number][source - len(box)]
            origin, size = held[0], held[1] - held[0]
            if axis not in tracks:
                code += _view_axis(stride, size, first=start - origin)
                continue
            code += _view_axis(stride, size, segments=len(tracks[axis]))
            for segment in tracks[axis]:
                (first, last), cycle = segment.span, segment.cycle
                phase = (first - segment.anchor) % period_of(cycle) if cycle else 0
                code += [last - first, phase, len(cycle)]
                code += [n for run in cycle for n in (run.source - origin, run.step, run.length)]
        return _View(self.number(buffer.number), 0, code)

    def distances(self, border: Border) -> np.ndarray:
        """The distances 1, 2, ... from the edge."""
        return np.arange(1, border.width + 1, dtype=float_name(self.dtype))

    def weights(self, step: Step) -> list[_View]:
        """A view of each read's weights."""
        border = step.border
        if isinstance(step, Copy):
            return [self.constant(1, step, step.box)]
        assert border is not None
        if isinstance(step, Summary):
            assert isinstance(border.mode, Reduction)
            share = border.mode.share_of(1, border.size)
            return [self.constant(share, step, step.read_box)]
        if isinstance(step, (FaceSum, Scaling)):
            return [self.table(weight, step.box) for weight in step.weights(self.count)]
        if step.coefficients:
            return self.wall_weights(step, border)
        weights = border.weights(self.distances(border))
        return [self.constant(weight, step, step.box) for weight in weights]

    def wall_weights(self, step: Step, border: Border) -> list[_View]:
        numbers = [read.buffer.number - FIRST_FILL for read in step.reads[step.addends :]]
        start = self.walls.start_of(border, dict(zip(step.coefficients, numbers, strict=True)))
        item, views = self.walls.dtype.itemsize, []
        offset, strides = _by_distance(border, step.box, item)
        for row in [step.term] if isinstance(step, TermScaling) else range(step.addends):
            first = (start + row * border.width) * item + offset
            views.append(self.plain(self.table_number or 0, first, strides, step.box))
        return views

    def count(self, axis: int, start: int, stop: int) -> np.ndarray:
        line = np.arange(start, stop)
        return line.reshape(resized((1,) * len(self.memory.order), axis, -1))

    def table(self, values: Numeric, box: Box) -> _View:
        """A view of a number, or of an array that broadcasts to the box."""
        table = np.array(values, float_name(self.dtype), order="C", ndmin=len(box))
        pairs = zip(table.strides, table.shape, strict=True)
        return self.stored(table, 0, [stride if length > 1 else 0 for stride, length in pairs], box)

    def constant(self, values: Numeric, step: Step, box: Box, dtype: str = "") -> _View:
        """A view of one number, or of a table with one for each distance from the edge."""
        table, border = np.asarray(values, dtype or float_name(self.dtype)), step.border
        offset, strides = 0, [0] * len(box)
        if table.ndim and border is not None:
            offset, strides = _by_distance(border, box, table.itemsize)
        return self.stored(table, offset, strides, box)

    def stored(self, table: np.ndarray, offset: int, strides: list[int], box: Box) -> _View:
        """Adds a table to the constants, and gives a view of it."""
        start = len(self.constants) + offset
        self.constants += table.tobytes()
        return self.plain(ZERO, start, strides, box)

    def plain(self, buffer: int, offset: int, strides: list[int], box: Box) -> _View:
        order = self.memory.order
        lengths = [box[axis][1] - box[axis][0] for axis in order]
        return _plain_view(buffer, offset, [strides[axis] for axis in order], lengths)


def _by_distance(border: Border, box: Box, item: int) -> tuple[int, list[int]]:
    """The offset and the strides with which a box reads a table of one item for each distance."""
    start, strides = box[border.axis][0], [0] * len(box)
    strides[border.axis] = border.outward * item
    return (start - border.size if border.is_after else -start - 1) * item, strides


def _view_axis(stride: int, size: int, first: int = 0, segments: int = 0) -> list[int]:
    return [stride, size, first, segments]


def _plain_view(buffer: int, offset: int, strides: list[int], lengths: list[int]) -> _View:
    """A view that has no tracks."""
    axes = zip(strides, lengths, strict=True)
    return _View(buffer, offset, [n for stride, length in axes for n in _view_axis(stride, length)])


def _sliced_axes(actions: Sequence[Action], memory: JobMemory, itemsize: int) -> list[int]:
    """The axes along which to slice a job, from outermost to innermost."""
    if len(actions) < 2 or len(memory.strides) > _MAX_BUFFERS:
        return []
    shape = step_of(actions[0]).shape
    axes: list[int] = []
    for axis in memory.order:
        if not all(_is_independent(action, axis, actions[0]) for action in actions):
            continue
        rest = [length for other, length in enumerate(shape) if other not in (*axes, axis)]
        if math.prod(rest) * itemsize < _MIN_SLICE_BYTES:
            break
        if shape[axis] > 0 and abs(memory.strides[Y][axis]) >= _MIN_STRIDE_BYTES:
            axes.append(axis)
    return axes


def _is_independent(action: Action, axis: int, first: Action) -> bool:
    """True if an action can run slice by slice along `axis`, over the same span as `first`."""
    step = step_of(action)
    if isinstance(action, Transposed) and action.assigns:
        return False
    written = step.target if isinstance(action, Step) else action.read.buffer
    return (
        axis not in (step.axis, step.border and step.border.axis)
        and written.box[axis] is not None
        and all(r.source_axis(axis) == axis and axis not in r.tracked_axes for r in step.reads)
        and step.box[axis] == step_of(first).box[axis]
    )


def _first_slice(action: Action, axes: Sequence[int]) -> Action:
    step = step_of(action)
    for axis in axes:
        step = step.within(axis, (step.box[axis][0], step.box[axis][0] + 1))
    return step if isinstance(action, Step) else replace(action, step=step)
