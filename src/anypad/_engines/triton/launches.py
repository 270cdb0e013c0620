"""Turns a fused copy, or its transpose, into one launch of a GPU kernel.

Sizes, widths, modes and fills are values at run time. A kernel is compiled only for the item size,
which axes are padded, which of those are padded by more than their length, and a tile's shape.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from anypad._engines.base import JobMemory, Stage
from anypad._engines.triton import kernels
from anypad._layout import Layout
from anypad._spec.arguments import SideModes
from anypad._spec.modes.base import Run
from anypad._spec.plan import Plan
from anypad._spec.planning import plan_axis
from anypad._steps.kinds import (
    ZERO,
    Action,
    Copy,
    Segment,
    Step,
    Transposed,
    X,
    Y,
    copied_segment,
    step_of,
    zero_of,
)
from anypad._toolkit import LONG_SUM, DType, HostToolkit
from anypad._types import Pair, Shape


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


# In order of preference, as measured on an H200. A thread works out an offset for each row of its
# tile. Where the rows are plain that is cheap, and a sum gains from a narrow tile, whose cells have
# fewer readers.
_COPY_TILES = _Tile(8, 256, 4), _Tile(16, 128, 4), _Tile(16, 64, 2), _Tile(16, 32, 1)
_SUM_TILES = _Tile(16, 64, 2), _Tile(16, 32, 1)
_TILES_OF_PADDED_ROWS = _Tile(4, 512, 4), _Tile(4, 256, 4), _Tile(16, 64, 2)
_FLAT_TILE = _Tile(1, 1024, 4)
_USES = 0.6, 0.3  # The share of its tiles that an array should fill, and then must.
_LONG_ROW = 4096
_INT32_LIMIT = 2**31 - 2**16  # A tile may hang over the end.
_WIDE = 7  # The most families of an axis: the data, and three runs of a period on each side.
_MAX_TRACKS = 6  # The arguments of a kernel must fit in 4 kB.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ANY_ARRAY = HostToolkit(None, DType("", "other"), 1)  # It is asked only about sizes.
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Family(NamedTuple):
    """A run that may repeat, as `kernels` describes it."""

    start: int
    end: int
    period: int = 1
    length: int = 1
    source: int = 0
    step: int = 0


_Families: TypeAlias = tuple[tuple[int, ...], ...]


class _PaddedAxis(NamedTuple):
    families: _Families
    most_reads: int  # Roughly the most padded cells that read one cell of the data.


class _Loop(NamedTuple):
    """An axis as the kernels take it. With no families it is plain: it is copied as it is."""

    length: int = 1
    stride: int = 0
    padded_stride: int = 0
    families: _Families = ()


class _Launch(NamedTuple):
    programs: int  # As Triton calls the instances of a kernel. Each takes one tile.
    outer: Sequence[_Loop]  # The axes that make the rows, from the innermost.
    inner: Sequence[_Loop]  # Those that make the columns.
    sizes: Pair  # How many rows and columns there are.
    tile: _Tile
    index: tl.dtype  # The dtype of offsets.

    @property
    def form(self) -> tuple[Shape, Shape, _Tile, tl.dtype]:
        """What its kernel is compiled for. Of an axis, that is how many families it has."""
        outer = tuple(len(loop.families) for loop in self.outer)
        inner = tuple(len(loop.families) for loop in self.inner)
        return outer, inner, self.tile, self.index

    @property
    def arguments(self) -> tuple[object, ...]:
        """The kernel's arguments after the fill, as plain tuples."""
        outer, inner = [
            tuple(((a.length, a.stride, a.padded_stride), a.families) for a in axes)
            for axes in (self.outer, self.inner)
        ]
        return outer, inner, self.sizes, self.tile.rows, self.tile.columns, self.index


def takes(x: torch.Tensor) -> bool:
    """True if the kernels can run on this tensor. Triton's interpreter runs them on the CPU too."""
    return bool(x.is_cuda or (x.is_cpu and triton.knobs.runtime.interpret)) and x.itemsize in _BITS


class Triton:
    """The Triton engine, for jobs whose fills are all numbers."""

    fuses = 1
    needs_rows = False

    def __init__(self, x: torch.Tensor, fill_bytes: Callable[[complex], bytes]) -> None:
        self.dtype, self.device, self.fill_bytes = x.dtype, x.device, fill_bytes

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
        self,
        actions: Sequence[Action],
        memory: JobMemory,
        fills: Sequence[object],
        *,
        is_whole: bool,
    ) -> Stage:
        (action,) = actions  # Only one step of a job writes the whole result.
        step, item = step_of(action), self.dtype.itemsize
        source, padded = [
            Layout(buffer.shape, memory.strides[buffer.number], item)
            for buffer in (step.reads[0].buffer, step.target)
        ]
        families = [_families_of_step(step, axis) for axis in range(len(step.box))]
        is_sum = isinstance(action, Transposed)
        write = self._prepare(source, padded, memory.order, families, is_sum=is_sum)
        if step.target.number == X:  # The adjoint of a constant border only crops.
            return lambda x, y, *_: write(y, x)
        held = step.reads[0].fills
        if is_sum or not held or held[0].number == ZERO:
            return lambda x, y, *_: write(x, y)
        fill = held[0].number
        return lambda *buffers: write(buffers[X], buffers[Y], buffers[fill])

    def prepare_box(
        self,
        source: Layout,
        padded: Layout,
        order: Shape,
        pairs: Sequence[Pair],
        modes: Sequence[SideModes],
        *,
        is_sum: bool,
    ) -> Stage | None:
        """A job in modes that copy, with no plan, as a function of x, y and any fill."""
        axes = [*map(_families_of_axis, source.shape, pairs, modes)]
        families = [axis.families for axis in axes]
        most_reads = math.prod(axis.most_reads for axis in axes)
        if sum(map(bool, families)) > _MAX_TRACKS or (is_sum and most_reads > LONG_SUM):
            return None
        return self._prepare(source, padded, order, families, is_sum=is_sum)

    def _prepare(
        self,
        source: Layout,
        padded: Layout,
        order: Shape,
        families: Sequence[_Families],
        *,
        is_sum: bool,
    ) -> Stage:
        launch = _launch(source, padded, order, families, is_sum=is_sum)
        if is_sum:
            return _launcher(kernels.adjoint_sum, launch, self.dtype, self.device)
        copy = _launcher(kernels.copy, launch, _BITS[source.itemsize], self.device)

        def with_fill(x: torch.Tensor, y: torch.Tensor, *fill: complex) -> None:
            copy(x, y, int.from_bytes(self.fill_bytes(*fill), "little", signed=True) if fill else 0)

        return with_fill


def _launcher(
    kernel: triton.JITFunction, launch: _Launch, dtype: torch.dtype, device: torch.device
) -> Stage:
    """A function of x, y and a fill's bits that launches a kernel, on cells of that dtype."""
    arguments = launch.arguments
    if triton.knobs.runtime.interpret:
        interpret = kernel[(launch.programs,)]
        return lambda x, y, fill=0: interpret(x.view(dtype), y.view(dtype), fill, *arguments)
    run = _compiled(kernel, dtype, device, *launch.form)[launch.programs, 1, 1]

    def on_device(x: torch.Tensor, y: torch.Tensor, fill: int = 0) -> None:
        if torch.cuda.current_device() == device.index:
            return run(x.data_ptr(), y.data_ptr(), fill, *arguments)  # type: ignore[no-any-return]
        with torch.cuda.device(device):
            return on_device(x, y, fill)

    return on_device


@functools.cache
def _compiled(
    kernel: triton.JITFunction,
    dtype: torch.dtype,
    device: torch.device,
    outer: Shape,
    inner: Shape,
    tile: _Tile,
    index: tl.dtype,
) -> Any:
    """A kernel for axes with these counts of families.

    Triton would compile another for each integer that is 1 or a multiple of 16, and its search for
    the right one takes longer than a launch. So this is compiled for odd numbers, and serves all.
    """
    wide = 2**32 + 3
    odd = wide if index == tl.int64 else 3
    axes = [tuple(((odd,) * 3, ((odd,) * 6,) * count) for count in c) for c in (outer, inner)]
    numbers = wide, *axes, (odd, odd), tile.rows, tile.columns, index
    options = {"grid": (1,), "num_warps": tile.warps, "enable_fp_fusion": False}
    if device.type != "cuda":  # It is only compiled.
        return kernel.warmup(dtype, dtype, *numbers, **options)
    with torch.cuda.device(device):
        compiled = kernel.warmup(dtype, dtype, *numbers, **options)
        compiled[1, 1, 1]  # This loads it, on the current device.
    return compiled


def _launch(
    source: Layout, padded: Layout, order: Shape, families: Sequence[_Families], *, is_sum: bool
) -> _Launch:
    """Tiles follow the array that is written, so that the writes are coalesced."""
    item, written = source.itemsize, source if is_sum else padded
    loops = [
        _Loop(written.shape[a], source.strides[a] // item, padded.strides[a] // item, families[a])
        for a in order
    ]
    loops = _merged(loops)[::-1]
    split, tile = _tiling(loops, is_sum=is_sum)
    outer, inner = loops[split:] or [_Loop()], loops[:split]
    rows, columns = [math.prod(loop.length for loop in half) for half in (outer, inner)]
    reach = max(max(math.prod(a.shape), a.extent[1] // item) for a in (source, padded))
    index = tl.int32 if 2 * reach < _INT32_LIMIT else tl.int64
    programs = -(-rows // tile.rows) * -(-columns // tile.columns)
    return _Launch(programs, outer, inner, (rows, columns), tile, index)


def _tiling(loops: Sequence[_Loop], *, is_sum: bool) -> tuple[int, _Tile]:
    """How many of the innermost axes make the columns, and the tile.

    Rows cost a thread more than columns do, so as few axes as fill the tiles are left to them.
    """
    lengths = [loop.length for loop in loops]
    for use, split in itertools.product(_USES, range(len(loops) - 1, 0, -1)):
        rows, columns = math.prod(lengths[split:]), math.prod(lengths[:split])
        tiles: Sequence[_Tile] = _SUM_TILES if is_sum else _COPY_TILES
        if any(loop.families for loop in loops[split:]) or lengths[0] >= _LONG_ROW:
            tiles = _TILES_OF_PADDED_ROWS
        for tile in tiles:
            covered = (rows + -rows % tile.rows) * (columns + -columns % tile.columns)
            if rows * columns >= use * covered:
                return split, tile
    return len(loops), _FLAT_TILE


def _families_of_step(step: Step, axis: int) -> _Families:
    (read,), span = step.reads, step.box[axis]
    first, track = read.buffer.cells[axis][0], dict(read.tracks).get(axis)
    if track is None and span != read.buffer.box[axis]:  # It only crops.
        track = (Segment(span, (Run(first, 1, read.buffer.shape[axis]),), first),)
    return _filled_up([*_families(track, span[0], first)]) if track else ()


@functools.lru_cache(4096)
def _families_of_axis(size: int, pair: Pair, modes: SideModes) -> _PaddedAxis:
    if pair == (0, 0):
        return _PaddedAxis((), most_reads=1)
    axis = plan_axis(0, size, pair, modes, _ANY_ARRAY)
    track = [Segment(axis.inner, (Run(0, 1, size),))]
    for border in axis.borders:
        segment = Segment(border.span, fill=zero_of(1))
        if border.mode.reads_data:
            segment = copied_segment(border)
        track = [*track, segment] if border.is_after else [segment, *track]
    most_reads = 1 + max([border.most_reads for border in axis.borders], default=0)
    return _PaddedAxis(_filled_up([*_families(track, axis.span[0], 0)]), most_reads)


def _families(track: Sequence[Segment], origin: int, first: int) -> Iterator[_Family]:
    """Converts a track to families.

    The box starts at position `origin`, and the source at `first`.
    """
    for segment in track:
        start, end = segment.span[0] - origin, segment.span[1] - origin
        if start == end:
            continue
        if segment.fill is not None:
            yield _Family(start, end, source=-1)
            continue
        runs = segment.runs()
        if runs[0].step == 0:
            yield _Family(start, end, source=runs[0].source - first)
            continue
        period = sum(run.length for run in runs)
        for run in runs:
            yield _Family(start, end, period, run.length, run.source - first, run.step)
            start += run.length


def _filled_up(families: Sequence[_Family]) -> _Families:
    """Adds empty families up to one of two fixed counts, since each count compiles a new kernel."""
    narrow, end = kernels.NARROW.value, families[-1].end
    repeats = any(f.step != 0 and f.start + f.length < f.end for f in families)
    count = _WIDE if repeats or len(families) > narrow else narrow
    return tuple(map(tuple, [*families, *[_Family(end, end)] * (count - len(families))]))


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Merges neighbouring plain loops that are contiguous in memory.

    The first loop is always plain, so that a batch of one needs no kernel of its own.
    """
    result = [_Loop()]
    for loop in loops:
        last, reach = result[-1], (loop.length * loop.stride, loop.length * loop.padded_stride)
        is_adjacent = last.length == 1 or (last.stride, last.padded_stride) == reach
        if loop.families or (loop.length > 1 and (last.families or not is_adjacent)):
            result.append(loop)
        elif loop.length > 1:
            result[-1] = loop._replace(length=last.length * loop.length)
    return result
