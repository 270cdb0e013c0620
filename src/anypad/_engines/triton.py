"""Turns plans of constant and copying modes into one launch of a GPU kernel."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from anypad._engines import segments, triton_kernels
from anypad._engines.native import Write
from anypad._engines.segments import Loop
from anypad._layout import Layout
from anypad._plan import Plan
from anypad._types import Array

_TILE_CELLS = 1024
_INT32_LIMIT = 2**31 - 2 * _TILE_CELLS  # A tile may hang over the end.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Launch(NamedTuple):
    programs: int
    arguments: tuple[Any, ...]


def takes(x: Array) -> bool:
    """Under Triton's interpreter, the kernels run on the CPU."""
    return bool(x.is_cuda or (x.is_cpu and triton.knobs.runtime.interpret))


def can_move(x: Array) -> bool:
    return x.itemsize in _BITS


def can_fold(y: Array) -> bool:
    return y.dtype in _SUMMED


def mover(
    plan: Plan, source: Layout, padded: Layout, fills: Mapping[tuple[int, bool], bytes]
) -> Write:
    loops = segments.plan_loops(plan, source.strides, padded.strides)
    launch = _launch(plan, loops, padded, source, fills, lambda loop: loop.padded_size)
    bits = _BITS[source.itemsize]
    return lambda x, y: _run(triton_kernels.move, launch, x.view(bits), y.view(bits))


def folder(plan: Plan, source: Layout, padded: Layout) -> Write:
    loops = [
        loop._replace(segments=[s for s in loop.segments if s.runs[0].source != segments.FILL])
        for loop in segments.plan_loops(plan, source.strides, padded.strides)
    ]
    launch = _launch(plan, loops, source, padded, {}, lambda loop: loop.size)
    return lambda x, y: _run(triton_kernels.fold, launch, x, y)


def _run(kernel: Any, launch: _Launch, x: Array, y: Array) -> None:
    with torch.cuda.device_of(x):
        kernel[(launch.programs,)](x, y, *launch.arguments)


def _launch(
    plan: Plan,
    loops: Sequence[Loop],
    written: Layout,
    read: Layout,
    fills: Mapping[tuple[int, bool], bytes],
    length_of: Callable[[Loop], int],
) -> _Launch:
    """Tiles follow the array that is written, so that neighbouring threads write together."""
    item = written.itemsize
    ordered = [loops[number] for number in written.order]
    merged = segments.merged(ordered) or [Loop(1, 1, item, item, [segments.straight(0, 0, 1)])]
    # Merging leaves alone every loop with a fill. A later axis has the higher priority.
    numbers = {id(loop): number for number, loop in enumerate(loops)}
    axes = []
    for loop in reversed(merged):
        number = numbers.get(id(loop), -1)
        walls = [fills.get((number, is_after), b"") for is_after in (False, True)]
        families = tuple(_families(loop, plan.axes[number].before if any(walls) else 0, walls))
        strides = loop.stride // item, loop.padded_stride // item
        axes.append((loop.size, loop.padded_size, *strides, number + 1, families))

    length, rows = length_of(merged[-1]), math.prod(map(length_of, merged[:-1]))
    columns = min(triton.next_power_of_2(length), _TILE_CELLS)
    height = _TILE_CELLS // columns
    reach = max(max(math.prod(a.shape), a.extent[1] // item) for a in (written, read))
    index = tl.int32 if 2 * reach < _INT32_LIMIT else tl.int64
    programs = triton.cdiv(rows, height) * triton.cdiv(length, columns)
    return _Launch(programs, (tuple(axes[1:]), axes[0], rows, height, columns, index))


def _families(loop: Loop, before: int, walls: Sequence[bytes]) -> Iterator[tuple[int, ...]]:
    for start, length, runs in loop.segments:
        fill = int.from_bytes(walls[start >= before + loop.size], "little", signed=True)
        if runs[0].step == 0:
            yield start, start + length, 1, 1, runs[0].source, 0, fill
            continue
        period, end = sum(run.length for run in runs), start + length
        for run in runs:
            yield start, end, period, run.length, run.source, run.step, 0
            start += run.length
