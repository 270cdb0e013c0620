"""Writes steps as a program of the native engine: a flat list of integers, and some constants.

The format is described in csrc/program.h.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anypad._engines.base import Memory
from anypad._engines.native.slices import first_slice, sliced_axes
from anypad._engines.native.walls import WallWeights
from anypad._spec.modes.base import period_of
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
    step_of,
    zero_of,
)
from anypad._toolkit import DType, resized
from anypad._types import Box

FORMATS = ("float16", "bfloat16", "float32", "float64")
_COPY, _ADJOINT_SUM, _WEIGHTED_SUM, _RAMP, _MEAN, _AFFINE, _SLICES = range(7)

# A copy gets shuffle tables once it has written this many rows, in one run or in several.
ROWS_BEFORE_TABLES = 4096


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
    actions: Sequence[Action], memory: Memory, dtype: DType, itemsize: int, buffers: int
) -> Encoded:
    """Encodes actions as a program.

    `buffers` says how many buffers will be passed in. The program allocates the others itself.
    """
    name = float_name(dtype)
    has_table = any(step_of(action).coefficients for action in actions)
    writer = _Writer(memory, dtype, itemsize, buffers if has_table else None)
    code = [itemsize, FORMATS.index(name) if name in FORMATS else -1]
    code += [buffers + has_table, ROWS_BEFORE_TABLES]
    if axes := sliced_axes(actions, memory, itemsize):
        code += writer.slices(actions, axes)
        actions = [first_slice(action, axes) for action in actions]
    for previous, action in zip([None, *actions], actions, strict=False):
        code += writer.job(action, previous is not None and _run_together(previous, action))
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
            tracked = dict(read.tracks)
            if any(read.source_axis(n) != n and n not in tracked for n in range(len(step.box))):
                return False
            own += tracked
    spans = enumerate(zip(_box(a), _box(b), strict=True))
    return all(axis in own or here == there for axis, (here, there) in spans)


class _Writer:
    """Encodes actions as the jobs of a program, and collects the constants that they use."""

    def __init__(self, memory: Memory, dtype: DType, itemsize: int, table: int | None) -> None:
        """`table` is the number of the buffer with the weights of walls, if there is one."""
        self.memory, self.dtype, self.table_number = memory, dtype, table
        self.constants = bytearray(itemsize)  # Buffer ZERO comes first.
        self.walls = WallWeights("float32" if dtype.bits == 32 else "float64")

    def number(self, buffer: int) -> int:
        """The scratch buffers move up to make room for the table."""
        return buffer + (self.table_number is not None and buffer >= self.table_number)

    def slices(self, actions: Sequence[Action], axes: Sequence[int]) -> list[int]:
        """The job that moves each buffer from one slice to the next."""
        steps = [*map(step_of, actions)]
        reads = [
            read for step in steps for read in (Read(step.target), *step.reads[: step.addends])
        ]
        buffers = {ZERO: zero_of(len(steps[0].box)), **{r.buffer.number: r.buffer for r in reads}}
        lengths = [steps[0].shape[axis] for axis in axes]
        code = [_SLICES, 0, -1, 0, len(axes), *lengths, len(buffers)]
        for number, buffer in buffers.items():
            given, rank = self.memory.strides[number], len(buffer.box)
            strides = [0 if buffer.box[axis] is None else given[axis - rank] for axis in axes]
            code += _plain_view(self.number(number), 0, strides, lengths)
        return code

    def job(self, action: Action, joins: bool) -> list[int]:
        """Encodes one action. `joins` lets it share a pass with the action before it."""
        step, parameter = step_of(action), 0
        box, axis = _box(step), _own_axis(action)
        border, target = step.border, self.view(Read(step.target), box)
        if isinstance(action, Transposed):
            sums = self.view(action.read, box)
            if action.assigns:
                kind, views = _ADJOINT_SUM, [sums, target]
                parameter = int(action.is_long)
            else:
                weight = self.weights(step)[action.term]
                kind, views = (
                    _WEIGHTED_SUM,
                    [sums, sums, self.constant(1, step, box), target, weight],
                )
        elif isinstance(step, Copy):
            fills = [s.fill for _, track in step.reads[0].tracks for s in track if s.fill]
            reads = [*step.reads, *map(Read, fills[:1])]
            kind, views = _COPY, [target, *[self.view(read, box) for read in reads]]
        else:
            assert border is not None
            reads_ = [self.view(read, box) for read in step.reads[: step.addends]]
            if isinstance(step, Summary):
                kind, views = _MEAN, [target, *reads_]
            elif isinstance(step, Ramp):
                k = self.constant(self.distances(border), step, box)
                kind, views, parameter = _RAMP, [target, reads_[0], k, reads_[1]], border.width
            elif isinstance(step, Affine):
                times = border.crossings(self.distances(border))
                table = self.constant(times, step, box, self.dtype.name)
                kind, views, parameter = _AFFINE, [target, table, *reads_], int(step.conjugates)
            else:
                terms = zip(reads_, self.weights(step), strict=True)
                kind, views = _WEIGHTED_SUM, [target, *[view for term in terms for view in term]]

        order = self.memory.order
        lengths = [box[a][1] - box[a][0] for a in order]
        if self.dtype.kind == "complex" and kind not in (_COPY, _ADJOINT_SUM, _AFFINE):
            lengths.append(2)  # Real weights act alike on the two parts of a number.
            real = ZERO, self.table_number
            views = [[*v, 0 if v[0] in real else self.dtype.bits // 8, 2, 0, 0] for v in views]
        head = [kind, int(joins), -1 if axis is None else order.index(axis), parameter]
        return [*head, len(lengths), *lengths, len(views), *[n for view in views for n in view]]

    def view(self, read: Read, box: Box) -> list[int]:
        """Encodes a read of a box as a view, in the format of csrc/program.h."""
        buffer, tracks = read.buffer, dict(read.tracks)
        code = [self.number(buffer.number), 0]
        for axis in self.memory.order:
            source, (start, stop) = read.source_axis(axis), box[axis]
            held = buffer.box[source]
            if held is None:
                code += [0, stop - start, 0, 0]
                continue
            code += [self.memory.strides[buffer.number][source - len(box)], held[1] - held[0]]
            code += [0, len(tracks[axis])] if axis in tracks else [start - held[0], 0]
            for segment in tracks.get(axis, ()):
                (first, last), cycle = segment.span, segment.cycle
                phase = (first - segment.anchor) % period_of(cycle) if cycle else 0
                code += [last - first, phase, len(cycle)]
                code += [n for run in cycle for n in (run.source - held[0], run.step, run.length)]
        return code

    def distances(self, border: Border) -> np.ndarray:
        """The distances 1, 2, ... from the edge."""
        return np.arange(1, border.width + 1, dtype=float_name(self.dtype))

    def weights(self, step: Step) -> list[list[int]]:
        """A view of each read's weights."""
        border = step.border
        if isinstance(step, Copy):
            return [self.constant(1, step, step.box)]
        assert border is not None
        if isinstance(step, Summary):
            share = border.mode.share_of(1, border.size)  # type: ignore[attr-defined]
            return [self.constant(share, step, step.read_box)]
        if isinstance(step, (FaceSum, Scaling)):
            return [self.table(weight, step.box) for weight in step.weights(self.count)]
        if step.coefficients:
            return self.wall_weights(step, border)
        weights = border.weights(self.distances(border))
        return [self.constant(weight, step, step.box) for weight in weights]

    def wall_weights(self, step: Step, border: Border) -> list[list[int]]:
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

    def table(self, values: Any, box: Box) -> list[int]:
        """A view of a number, or of an array that broadcasts to the box."""
        table = np.array(values, float_name(self.dtype), order="C", ndmin=len(box))
        pairs = zip(table.strides, table.shape, strict=True)
        return self.stored(table, 0, [stride * (length > 1) for stride, length in pairs], box)

    def constant(self, values: Any, step: Step, box: Box, dtype: str = "") -> list[int]:
        """A view of one number, or of a table with one for each distance from the edge."""
        table, border = np.asarray(values, dtype or float_name(self.dtype)), step.border
        offset, strides = 0, [0] * len(box)
        if table.ndim and border is not None:
            offset, strides = _by_distance(border, box, table.itemsize)
        return self.stored(table, offset, strides, box)

    def stored(self, table: np.ndarray, offset: int, strides: list[int], box: Box) -> list[int]:
        """Adds a table to the constants, and gives a view of it."""
        start = len(self.constants) + offset
        self.constants += table.tobytes()
        return self.plain(ZERO, start, strides, box)

    def plain(self, buffer: int, offset: int, strides: list[int], box: Box) -> list[int]:
        order = self.memory.order
        lengths = [box[axis][1] - box[axis][0] for axis in order]
        return _plain_view(buffer, offset, [strides[axis] for axis in order], lengths)


def _by_distance(border: Border, box: Box, item: int) -> tuple[int, list[int]]:
    """The offset and the strides with which a box reads a table of one item for each distance."""
    start, strides = box[border.axis][0], [0] * len(box)
    strides[border.axis] = border.outward * item
    return (start - border.size if border.is_after else -start - 1) * item, strides


def _plain_view(buffer: int, offset: int, strides: list[int], lengths: list[int]) -> list[int]:
    """Encodes a view that has no tracks."""
    axes = zip(strides, lengths, strict=True)
    return [buffer, offset, *[n for stride, length in axes for n in (stride, length, 0, 0)]]
