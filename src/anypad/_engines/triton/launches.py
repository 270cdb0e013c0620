"""Turns a fused copy, or its transpose, into one launch of a GPU kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from anypad._engines.base import Memory, Stage
from anypad._engines.triton import kernels
from anypad._layout import Layout
from anypad._spec.modes.cycles import Run
from anypad._spec.plan import Plan
from anypad._steps.kinds import (
    FIRST_FILL,
    ZERO,
    Action,
    Copy,
    Segment,
    Step,
    Transposed,
    X,
    step_of,
)
from anypad._types import Array

_TILE_CELLS = 1024
_INT32_LIMIT = 2**31 - 2 * _TILE_CELLS  # A tile may hang over the end.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Launch(NamedTuple):
    programs: int
    arguments: tuple[Any, ...]


class _Loop(NamedTuple):
    """An axis as the kernels take it."""

    size: int
    padded_size: int
    stride: int
    padded_stride: int
    priority: int
    families: tuple[tuple[int, ...], ...]

    @property
    def is_plain(self) -> bool:
        return self.size == self.padded_size and self.families == _whole(self.size)


def takes(x: Array) -> bool:
    """Under Triton's interpreter, the kernels run on the CPU."""
    return bool(x.is_cuda or (x.is_cpu and triton.knobs.runtime.interpret)) and x.itemsize in _BITS


class Triton:
    """For jobs whose fills are all numbers."""

    needs_rows = False

    def __init__(self, x: Array, fill_bytes: Callable[[complex], bytes]) -> None:
        self.dtype, self.fill_bytes = x.dtype, fill_bytes
        self.fuses: int = 2 * x.ndim + 1

    def can_sum(self, plan: Plan) -> bool:
        return self.dtype in _SUMMED and not plan.has_long_sums

    def takes(self, action: Action) -> bool:
        if isinstance(action, Transposed) and not action.assigns:
            return False
        step = step_of(action)
        read, target = step.reads[0], step.target
        is_whole = {read.buffer.role, target.role} == {"x", "y"} and step.box == target.box
        is_empty = 0 in target.shape or 0 in read.buffer.shape
        return isinstance(step, Copy) and is_whole and not is_empty and read.order is None

    def prepare(
        self, actions: Sequence[Action], memory: Memory, fills: Sequence[Any], *, is_whole: bool
    ) -> Stage:
        (action,) = actions  # Only one step of a job writes the whole result.
        bits = {ZERO: 0} | {
            number: int.from_bytes(self.fill_bytes(fill), "little", signed=True)
            for number, fill in enumerate(fills, FIRST_FILL)
        }
        if isinstance(action, Transposed):
            launch = _launch(action.step, memory, self.dtype.itemsize, None)
            return lambda x, y, *_: _run(kernels.adjoint_sum, launch, x, y)
        launch, view = (
            _launch(action, memory, self.dtype.itemsize, bits),
            _BITS[self.dtype.itemsize],
        )
        if action.target.number == X:  # The adjoint of a constant border only crops.
            return lambda x, y, *_: _run(kernels.copy, launch, y.view(view), x.view(view))
        return lambda x, y, *_: _run(kernels.copy, launch, x.view(view), y.view(view))


def _run(kernel: Any, launch: _Launch, x: Array, y: Array) -> None:
    with torch.cuda.device_of(x):
        kernel[(launch.programs,)](x, y, *launch.arguments)


def _launch(step: Step, memory: Memory, item: int, fills: dict[int, int] | None) -> _Launch:
    """Tiles follow the array that is written, so that neighbouring threads write together.

    Without `fills`, it is the launch of the transpose.
    """
    (read,), loops = step.reads, []
    source, padded = [
        Layout(buffer.shape, memory.strides[buffer.number], item)
        for buffer in (read.buffer, step.target)
    ]
    for axis in memory.order:
        first = (read.buffer.box[axis] or (0, 1))[0]
        straight = Segment(step.box[axis], (Run(first, 1, source.shape[axis]),), first)
        track = dict(read.tracks).get(axis, (straight,))
        families = tuple(_families(track, step.box[axis][0], first, fills))
        strides = source.strides[axis] // item, padded.strides[axis] // item
        loops.append(_Loop(source.shape[axis], padded.shape[axis], *strides, axis + 1, families))
    *outer, inner = _merged(loops) or [_Loop(1, 1, 1, 1, 0, _whole(1))]

    length, *lengths = [a.size if fills is None else a.padded_size for a in (inner, *outer)]
    rows, columns = math.prod(lengths), min(triton.next_power_of_2(length), _TILE_CELLS)
    height = _TILE_CELLS // columns
    reach = max(max(math.prod(a.shape), a.extent[1] // item) for a in (source, padded))
    index = tl.int32 if 2 * reach < _INT32_LIMIT else tl.int64
    programs = triton.cdiv(rows, height) * triton.cdiv(length, columns)
    axes = tuple(map(tuple, outer[::-1])), tuple(inner)
    return _Launch(programs, (*axes, rows, height, columns, index))


def _whole(size: int) -> tuple[tuple[int, ...], ...]:
    return ((0, size, size, size, 0, int(size > 1), 0),)


def _families(
    track: Sequence[Segment], origin: int, first: int, fills: dict[int, int] | None
) -> Iterator[tuple[int, ...]]:
    """The box starts at position `origin`, and the source at `first`."""
    for segment in track:
        start, end = segment.span[0] - origin, segment.span[1] - origin
        if start == end:
            continue
        if segment.fill is not None:
            if fills is not None:
                yield start, end, 1, 1, -1, 0, fills[segment.fill.number]
            continue
        runs = segment.runs()
        if runs[0].step == 0:
            yield start, end, 1, 1, runs[0].source - first, 0, 0
            continue
        period = sum(run.length for run in runs)
        for run in runs:
            yield start, end, period, run.length, run.source - first, run.step, 0
            start += run.length


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Fewer loops for the same work: plain neighbours that are adjacent in memory become one."""
    result: list[_Loop] = []
    for loop in loops:
        if loop.is_plain and loop.size == 1:
            continue
        if result and result[-1].is_plain and loop.is_plain:
            reach = loop.size * loop.stride, loop.size * loop.padded_stride
            if (result[-1].stride, result[-1].padded_stride) == reach:
                size = result.pop().size * loop.size
                loop = loop._replace(size=size, padded_size=size, families=_whole(size))
        # An axis that nothing reads still needs a family, and this one covers no cell.
        result.append(loop._replace(families=loop.families or ((0, 0, 1, 1, 0, 0, 0),)))
    return result
