"""Turns a fused copy, or its transpose, into one launch of a GPU kernel.

Sizes, widths, modes and fills are values at run time. A kernel is compiled only for the item size,
which axes are padded, which of those are padded by more than their length, and a tile's shape.
"""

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
_WIDE = 7  # The most families of an axis: the data, and three runs of a period on each side.
_MAX_TRACKS = 6  # The arguments of a kernel must fit in 4 kB.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Launch(NamedTuple):
    programs: int
    arguments: tuple[Any, ...]


class _Family(NamedTuple):
    """A run that may repeat, as `kernels` describes it. By default it covers no cell."""

    start: int = 0
    end: int = 0
    period: int = 1
    length: int = 1
    source: int = 0
    step: int = 0
    low_bits: int = 0
    high_bits: int = 0


class _Loop(NamedTuple):
    """An axis as the kernels take it. With no families it is plain: it is copied as it is."""

    size: int = 1
    padded_size: int = 1
    stride: int = 0
    padded_stride: int = 0
    priority: int = 0
    families: tuple[_Family, ...] = ()


def takes(x: Array) -> bool:
    """True if the kernels can run on this tensor. Triton's interpreter runs them on the CPU too."""
    return bool(x.is_cuda or (x.is_cpu and triton.knobs.runtime.interpret)) and x.itemsize in _BITS


class Triton:
    """The Triton engine, for jobs whose fills are all numbers."""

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
        is_whole = is_whole and step.axis is None  # A window may lie wholly in one border.
        is_empty = 0 in target.shape or 0 in read.buffer.shape
        is_simple = read.order is None and len(read.tracks) <= _MAX_TRACKS
        return isinstance(step, Copy) and is_whole and not is_empty and is_simple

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
    """The grid size and the kernel arguments of a copy, or of its transpose if `fills` is None.

    Tiles follow the array that is written, so that the writes are coalesced.
    """
    (read,), loops = step.reads, []
    source, padded = [
        Layout(buffer.shape, memory.strides[buffer.number], item)
        for buffer in (read.buffer, step.target)
    ]
    for axis in memory.order:
        first = (read.buffer.box[axis] or (0, 1))[0]
        track = dict(read.tracks).get(axis)
        if track is None and step.box[axis] != read.buffer.box[axis]:  # It only crops.
            track = (Segment(step.box[axis], (Run(first, 1, source.shape[axis]),), first),)
        families = _filled_up([*_families(track, step.box[axis][0], first, fills)]) if track else ()
        strides = source.strides[axis] // item, padded.strides[axis] // item
        loops.append(_Loop(source.shape[axis], padded.shape[axis], *strides, axis + 1, families))
    *outer, inner = _merged(loops)

    length, *lengths = [a.size if fills is None else a.padded_size for a in (inner, *outer)]
    rows = math.prod(lengths)
    # The tile's width suits a pixel's channels, one warp of an image's row, or a long signal.
    columns = 4 if length <= 4 else 32 if length < 4 * _TILE_CELLS else _TILE_CELLS
    height = _TILE_CELLS // columns
    reach = max(max(math.prod(a.shape), a.extent[1] // item) for a in (source, padded))
    index = tl.int32 if 2 * reach < _INT32_LIMIT else tl.int64
    programs = triton.cdiv(rows, height) * triton.cdiv(length, columns)
    axes = [(_encoded(a[:-1]), tuple(map(_encoded, a.families))) for a in (inner, *outer[::-1])]
    sizes = _encoded((rows, length))
    return _Launch(programs, (tuple(axes[1:]), axes[0], sizes, height, columns, index))


def _encoded(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(2 * number + kernels.OFFSET.value for number in numbers)


def _families(
    track: Sequence[Segment], origin: int, first: int, fills: dict[int, int] | None
) -> Iterator[_Family]:
    """Converts a track to families.

    The box starts at position `origin`, and the source at `first`.
    """
    for segment in track:
        start, end = segment.span[0] - origin, segment.span[1] - origin
        if start == end:
            continue
        if segment.fill is not None:
            if fills is not None:
                high, low = divmod(fills[segment.fill.number], 2**32)
                yield _Family(start, end, source=-1, low_bits=low, high_bits=high)
            continue
        runs = segment.runs()
        if runs[0].step == 0:
            yield _Family(start, end, source=runs[0].source - first)
            continue
        period = sum(run.length for run in runs)
        for run in runs:
            yield _Family(start, end, period, run.length, run.source - first, run.step)
            start += run.length


def _filled_up(families: Sequence[_Family]) -> tuple[_Family, ...]:
    """Adds empty families up to one of two fixed counts, since each count compiles a new kernel."""
    narrow = kernels.NARROW.value
    repeats = any(f.step != 0 and f.start + f.length < f.end for f in families)
    count = _WIDE if repeats or len(families) > narrow else narrow
    return (*families, *[_Family()] * (count - len(families)))


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Merges neighbouring plain loops that are contiguous in memory.

    The first loop is always plain, so that a batch of one needs no kernel of its own.
    """
    result = [_Loop()]
    for loop in loops:
        last, reach = result[-1], (loop.size * loop.stride, loop.size * loop.padded_stride)
        is_adjacent = last.size == 1 or (last.stride, last.padded_stride) == reach
        if loop.families or (loop.size > 1 and (last.families or not is_adjacent)):
            result.append(loop)
        elif loop.size > 1:
            result[-1] = loop._replace(
                size=last.size * loop.size, padded_size=last.size * loop.size
            )
    return result
