"""Dask graphs that pad one axis, or fold it back.

Chunks away from the borders pass through untouched. A border reads thin slabs that tasks of their
own cut out, so a far chunk never travels whole.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Alias, List, Task, TaskRef
from dask.utils import parse_bytes

from anypad._backends import dask_tasks
from anypad._backends.dask_private import from_tasks, meta_of, settled
from anypad._backends.dask_tasks import Piece
from anypad._backends.numpy_dtypes import describe_dtype
from anypad._engines import borders, portable
from anypad._fills import Fills
from anypad._modes.base import Reduction
from anypad._modes.pole import Pole
from anypad._plan import Axis, Border, Plan
from anypad._toolkit import HostToolkit, along, is_number, resized
from anypad._types import Array, Pair, Shape

_MAX_CHUNKS = 10**7
_FEW_CHUNKS = 64
_MAX_SORTED_BYTES = 128 << 20
_PIECES_PER_FOLD = 4  # A wide border is added a few chunks at a time, so that it can stream.


class _Chunks:
    """An array's chunks along one axis, whose first cell has the position `origin`."""

    def __init__(self, array: Array, axis: int, origin: int = 0) -> None:
        self.array, self.axis = array, axis
        self.bounds = list(itertools.accumulate(array.chunks[axis], initial=origin))

    def covering(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each chunk with cells in [start, stop), and the range of them."""
        index = bisect.bisect_right(self.bounds, start) - 1
        while start < stop:
            end = min(stop, self.bounds[index + 1])
            if start < end:
                yield index, start, end
            index, start = index + 1, end


class _Layer:
    """The tasks of one new array. A `line` is a chunk's index, whatever it has on `axis`."""

    def __init__(self, label: str, x: Array, axis: Axis, *operands: Any) -> None:
        self.name = f"{label}-{tokenize(x, repr(axis), operands)}"
        self.x, self.axis = x, axis.number
        self.tasks: dict[Any, Any] = {}
        self.inputs = {x.name: settled(x)}

    def lines(self) -> Iterator[Shape]:
        return np.ndindex(resized(self.x.numblocks, self.axis, 1))

    def key(self, name: str, line: Shape, index: int) -> Any:
        return name, *resized(line, self.axis, index)

    def add(self, key: Any, *call: Any) -> TaskRef:
        self.tasks[key] = Task(key, *call)
        return TaskRef(key)

    def step(self, kind: str, where: Any, *call: Any) -> TaskRef:
        return self.add((f"{kind}-{self.name}", *where), *call)

    def finish(self, line: Shape, index: int, chunk: TaskRef) -> None:
        """The last task takes the chunk's key; a chunk that is passed on is an alias."""
        key = self.key(self.name, line, index)
        if chunk.key in self.tasks:
            task = self.tasks.pop(chunk.key)
            self.add(key, task.func, *task.args)
        else:
            self.tasks[key] = Alias(key, chunk.key)

    def chunk(self, array: Array, line: Shape, index: int = 0) -> TaskRef:
        """An array with one chunk on another axis serves every line there."""
        if array.name not in self.inputs:
            self.inputs[array.name] = settled(array)
        shared = tuple(min(i, count - 1) for i, count in zip(line, array.numblocks, strict=True))
        return TaskRef(self.key(self.inputs[array.name].name, shared, index))

    def slabs(self, chunks: _Chunks, line: Shape, start: int, stop: int) -> list[TaskRef]:
        found = []
        for index, first, last in chunks.covering(start, stop):
            slab, (origin, end) = (
                self.chunk(chunks.array, line, index),
                chunks.bounds[index : index + 2],
            )
            if (first, last) != (origin, end):
                span = first - origin, last - origin
                where = *self.key(chunks.array.name, line, index), *span
                slab = self.step("slab", where, dask_tasks.cut, slab, self.axis, *span)
            found.append(slab)
        return found

    def array(self, sizes: list[int]) -> Array:
        chunks = (*self.x.chunks[: self.axis], tuple(sizes), *self.x.chunks[self.axis + 1 :])
        return from_tasks(self.name, self.tasks, [*self.inputs.values()], chunks)


class _LazyToolkit(HostToolkit):
    """Only slices, concatenations and reductions, which both kinds of Dask array have."""

    def __init__(self, x: Array) -> None:
        xp = SimpleNamespace(
            **{name: getattr(np, name) for name in ("float32", "float64", "complex128")},
            **{name: getattr(da, name) for name in ("min", "max", "mean", "sum")},
            concat=da.concatenate,
            round=da.rint,
            astype=lambda array, dtype: array.astype(dtype),
        )
        super().__init__(x.dtype, describe_dtype(x.dtype), x.ndim, xp)


def tidy(x: Array) -> Array:
    """Without empty chunks, which Dask's own operations trip over."""
    chunks = tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks)
    if 0 in x.shape and chunks != x.chunks:  # Dask declines to rechunk some empty arrays.
        return zeros(x, chunks)
    return x.rechunk(chunks)


def zeros(like: Array, chunks: tuple[Shape, ...]) -> Array:
    return da.zeros(tuple(map(sum, chunks)), dtype=like.dtype, chunks=chunks)


def _aligned(array: Array, x: Array, axis: int) -> Array:
    """An array with the chunks of `x` wherever, off `axis`, it has its length."""
    shared = [a for a in range(x.ndim) if a != axis and array.shape[a] == x.shape[a]]
    return array.rechunk({a: x.chunks[a] for a in shared}) if array.size else array


def chunk_length(width: int, usual: int, count: int, bytes_per_cell: int) -> int:
    """The length of chunks for `width` new cells, beside `count` chunks of the usual length.

    Where the new chunks would far outnumber the old, they grow up to Dask's preferred size.
    """
    if width <= usual * max(_FEW_CHUNKS, 4 * count):
        return usual
    preferred = parse_bytes(dask.config.get("array.chunk-size")) // max(1, bytes_per_cell)
    return max(1, preferred // usual) * usual


def _pieces(x: Array, border: Border, usual: int) -> tuple[list[Piece], bool]:
    """A border cut to the usual size of a chunk, and whether it is thin enough to join one."""
    usual = usual or max(x.chunks[border.axis]) or border.width
    if 2 * border.width <= usual:
        return [Piece(border, 0, border.width)], True
    across = math.prod(resized(tuple(map(max, x.chunks)), border.axis, x.dtype.itemsize))
    usual = chunk_length(border.width, usual, x.numblocks[border.axis], across)
    count = border.width // usual * math.prod(resized(x.numblocks, border.axis, 1))
    if count > _MAX_CHUNKS:
        raise ValueError(
            f"a width of {border.width} on axis {border.axis}, whose chunks have {usual} cells, "
            f"would add {count} chunks, and the limit is {_MAX_CHUNKS}. Use larger chunks"
        )
    first = usual if border.is_after else border.width % usual or usual
    cuts = [0, *range(first, border.width, usual), border.width]
    return [Piece(border, *span) for span in itertools.pairwise(cuts)], False


def _summary(x: Array, border: Border) -> Array:
    mode, axis = border.mode, border.axis
    assert isinstance(mode, Reduction)
    kit, cells = _LazyToolkit(x), x[along(axis, *border.nearest(mode.depth(border.size)))]
    if cells.size == 0:
        return zeros(x, (*x.chunks[:axis], (1,), *x.chunks[axis + 1 :]))
    if not mode.sorts(kit.info):
        return _aligned(mode.summarise(kit, cells, axis), x, axis)
    lines = cells.rechunk({axis: -1})  # Sorting needs whole lines.
    is_huge = math.prod(map(max, lines.chunks)) * x.dtype.itemsize > _MAX_SORTED_BYTES
    cells = cells.rechunk(resized(("auto",) * x.ndim, axis, -1)) if is_huge else lines
    chunks = resized(cells.chunks, axis, 1)
    task = functools.partial(dask_tasks.summarise, mode=mode, axis=axis)
    return _aligned(cells.map_blocks(task, chunks=chunks, meta=meta_of(x)), x, axis)


def _source(x: Array, plan: Plan, border: Border) -> _Chunks:
    """What a border's tasks read: the data, its summary, or its rows seen across the pole."""
    if isinstance(border.mode, Reduction):
        return _Chunks(_summary(x, border), border.axis)
    if not isinstance(border.mode, Pole):
        return _Chunks(x, border.axis)
    spans = Piece(border, 0, border.width).sources()
    start, stop = min(span[0] for span in spans), max(span[1] for span in spans)
    rows, longitudes = x[along(border.axis, start, stop)], borders.longitudes_for(border, plan)
    kit, number = _LazyToolkit(x), longitudes.number
    rows = kit.part(rows, number, longitudes.before, longitudes.before + longitudes.size)
    turned = pad_axis(tidy(portable.turned_back(kit, rows, border)), plan, longitudes, {})
    return _Chunks(_aligned(turned, x, border.axis), border.axis, start)


def _fill(x: Array, plan: Plan, border: Border, fills: Fills) -> Any:
    fill = fills.get(border.key)
    if fill is None or is_number(fill):
        return fill
    fill = tidy(fill) if isinstance(fill, da.Array) else da.from_array(fill, chunks=-1)
    for axis in plan.axes[: border.axis]:
        if fill.shape[axis.number] != 1:
            fill = pad_axis(fill, plan, portable.corner_axis(axis), {})
    return _aligned(fill, x, border.axis)


def _border_tasks(
    layer: _Layer, plan: Plan, pieces: list[Piece], fills: Fills
) -> dict[Shape, list[TaskRef]]:
    """For each line, the cells of each piece."""
    x, border = layer.x, pieces[0].border
    source, fill = _source(x, plan, border), _fill(x, plan, border, fills)
    tasks: dict[Shape, list[TaskRef]] = {line: [] for line in layer.lines()}
    for piece in pieces:
        spans: list[Pair] = [(0, 1)] if isinstance(border.mode, Reduction) else piece.sources()
        for line, cells in tasks.items():
            across = tuple(sizes[i] for sizes, i in zip(x.chunks, line, strict=True))
            shape = resized(across, border.axis, piece.length)
            operand = layer.chunk(fill, line) if isinstance(fill, da.Array) else fill
            slabs = List(*[List(*layer.slabs(source, line, *span)) for span in spans])
            where = *line, int(border.is_after), piece.start
            call = dask_tasks.cells, piece, shape, x.dtype, operand, slabs
            cells.append(layer.step("border", where, *call))
    return tasks


def pad_axis(x: Array, plan: Plan, axis: Axis, fills: Fills, usual: int = 0) -> Array:
    """`x` is padded along the earlier axes of the plan, and no others. Nothing is cropped.

    `usual` is the size to cut wide borders to; by default, that of the largest chunk.
    """
    if not axis.borders:
        return x
    number, sizes = axis.number, list(x.chunks[axis.number])
    operands = [fills.get(border.key) for border in axis.borders]
    layer = _Layer(
        "pad", x, axis, repr(plan), usual, [f if not is_number(f) else repr(f) for f in operands]
    )
    thin: dict[bool, dict[Shape, list[TaskRef]]] = {}
    wide: dict[bool, dict[Shape, list[TaskRef]]] = {False: {}, True: {}}
    lengths: dict[bool, list[int]] = {False: [], True: []}
    for border in axis.borders:
        pieces, is_thin = _pieces(x, border, usual)
        (thin if is_thin else wide)[border.is_after] = _border_tasks(layer, plan, pieces, fills)
        if is_thin:
            sizes[-1 if border.is_after else 0] += border.width
        else:
            lengths[border.is_after] = [piece.length for piece in pieces]

    edges = {False: 0, True: len(sizes) - 1}
    for line in layer.lines():
        chunks = [layer.chunk(x, line, index) for index in range(len(sizes))]
        for index in {edges[side] for side in thin}:
            sides = [thin[s][line][0] if s in thin and edges[s] == index else None for s in edges]
            call = dask_tasks.join, chunks[index], number, *sides
            chunks[index] = layer.step("join", (*line, index), *call)
        chunks = [*wide[False].get(line, []), *chunks, *wide[True].get(line, [])]
        for index, chunk in enumerate(chunks):
            layer.finish(line, index, chunk)
    return layer.array([*lengths[False], *sizes, *lengths[True]])


def _gathered(gradient: Array, axis: Axis, border: Border) -> Array:
    """For each chunk of a reduction's border, the gradient that it gives each summarised cell."""
    layer = _Layer("gather", gradient, axis, border.is_after)
    spans = list(_Chunks(gradient, axis.number).covering(0, border.width))
    for line, (place, (index, *span)) in itertools.product(layer.lines(), enumerate(spans)):
        call = dask_tasks.gather, layer.chunk(gradient, line, index), Piece(border, *span)
        layer.add(layer.key(layer.name, line, place), *call)
    return layer.array([1] * len(spans))


def fold_axis(y: Array, axis: Axis) -> Array:
    """The transpose of `pad_axis`."""
    if not axis.borders:
        return y
    number, kit = axis.number, _LazyToolkit(y)
    x = kit.part(y, number, axis.before, axis.before + axis.size)
    layer, targets = _Layer("pad_adjoint", x, axis, y), _Chunks(x, number)
    owed: list[list[tuple[Piece, Array, int]]] = [[] for _ in x.chunks[number]]
    for border in axis.borders:
        start = axis.start_of(border)
        gradient = portable.turned_back(
            kit, kit.part(y, number, start, start + border.width), border
        )
        if isinstance(border.mode, Reduction):
            gradient = kit.sum(_gathered(gradient, axis, border), number)
        gradient = _aligned(gradient, x, number)
        for index, *span in _Chunks(gradient, number).covering(0, gradient.shape[number]):
            piece = Piece(border, *span)
            for target in {i for source in piece.sources() for i, *_ in targets.covering(*source)}:
                owed[target].append((piece, gradient, index))

    for line, (target, debts) in itertools.product(layer.lines(), enumerate(owed)):
        chunk = layer.chunk(x, line, target)
        for first in range(0, len(debts), _PIECES_PER_FOLD):
            some = debts[first : first + _PIECES_PER_FOLD]
            pieces = [piece for piece, _, _ in some]
            gradients = List(*[layer.chunk(array, line, index) for _, array, index in some])
            call = dask_tasks.fold, chunk, targets.bounds[target], pieces, gradients
            chunk = layer.step("fold", (*line, target, first), *call)
        layer.finish(line, target, chunk)
    return layer.array(list(x.chunks[number]))
