"""Builds the layers of a Dask graph, and chooses their chunks."""

# Most of Dask's functions are not typed.
# mypy: warn-return-any=False

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Alias, List, Task, TaskRef
from dask.typing import Key
from dask.utils import parse_bytes

from anypad._backends.dask import tasks
from anypad._backends.dask.private import from_tasks, meta_of, settled
from anypad._steps.boxes import Blocks, intersection, relative
from anypad._toolkit import resized
from anypad._types import Box, Shape, Span

_MAX_CHUNKS = 10**7  # That one border may add.
_FEW_CHUNKS = 64  # A border may have this many chunks of the usual length, whatever the axis has.


class Slabs(NamedTuple):
    """The parts of a box, one from each chunk."""

    places: list[Box]  # Where each lies within the box.
    tasks: List


class Tasks:
    """The tasks of one new array, whose chunks have the type of those of `like`."""

    def __init__(self, label: str, like: da.Array, *identity: object) -> None:
        """`identity` is all else that the array's values depend on."""
        self.name = f"{label}-{tokenize(like, *identity)}"
        self.tasks: dict[Key, Task | Alias] = {}
        self.inputs = {like.name: settled(like)}

    def add(
        self,
        kind: str,
        where: Sequence[str | int],
        function: Callable[..., object],
        *arguments: object,
    ) -> TaskRef:
        """Adds a call. `where` tells it from the others of its kind."""
        key = f"{kind}-{self.name}", *where
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def finish(self, index: Shape, chunk: TaskRef) -> None:
        """Makes `chunk` the result's chunk at `index`.

        A task of this layer is given that chunk's key. An input's chunk gets an alias.
        """
        key: Key = (self.name, *index)
        task = self.tasks.pop(chunk.key, None)
        if isinstance(task, Task):
            self.tasks[key] = Task(key, task.func, *task.args)
        else:
            self.tasks[key] = Alias(key, chunk.key)

    def chunk(self, array: da.Array, index: Shape) -> TaskRef:
        if array.name not in self.inputs:
            self.inputs[array.name] = settled(array)
        return TaskRef((self.inputs[array.name].name, *index))

    def slabs(self, array: da.Array, grid: Blocks, box: Sequence[Span | None]) -> Slabs:
        """Cuts each part of a box out in its own task, so that no whole chunk need be sent."""
        places, found = [], []
        for index in grid.covering(box):
            whole, slab = grid.box(index), self.chunk(array, index)
            spans = [span or (0, 1) for span in box]
            part = intersection(whole, spans)
            if part != whole:
                within = relative(part, whole)
                where = array.name, *index, *itertools.chain(*within)
                slab = self.add("slab", where, tasks.cut, slab, within)
            places.append(relative(part, spans))
            found.append(slab)
        return Slabs(places, List(*found))

    def array(self, chunks: Sequence[Shape], example: np.ndarray | None = None) -> da.Array:
        """The layer as a Dask array.

        `example` gives the type and dtype of its chunks, if those differ from `like`.
        """
        inputs = [*self.inputs.values()]
        example = meta_of(inputs[0]) if example is None else example
        return from_tasks(self.name, self.tasks, inputs, tuple(chunks), example)


def tidy(x: da.Array) -> da.Array:
    """Rechunks `x` to remove empty chunks, which Dask's own operations mishandle."""
    chunks = tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks)
    if 0 in x.shape and chunks != x.chunks:  # Dask declines to rechunk some empty arrays.
        return zeros(x, chunks)
    return x.rechunk(chunks)


def is_masked(x: da.Array) -> bool:
    return isinstance(meta_of(x), np.ma.MaskedArray)


def zeros(like: da.Array, chunks: Sequence[Shape]) -> da.Array:
    found = da.zeros(tuple(map(sum, chunks)), dtype=like.dtype, chunks=tuple(chunks))
    return found.map_blocks(np.ma.asarray, meta=meta_of(like)) if is_masked(like) else found


def chunk_length(width: int, usual: int, count: int, bytes_per_cell: int) -> int:
    """The length of chunks for `width` new cells, beside `count` chunks of the usual length.

    Where the new chunks would far outnumber the old, they grow up to Dask's preferred size.
    """
    if width <= usual * max(_FEW_CHUNKS, 4 * count):
        return usual
    preferred = parse_bytes(dask.config.get("array.chunk-size")) // max(1, bytes_per_cell)
    return max(1, preferred // usual) * usual


def new_chunks(
    beside: Sequence[Shape], axis: int, width: int, usual: int, itemsize: int, is_after: bool
) -> Shape:
    """Chunks for `width` new cells at one end of an array. A short one goes at the outer end."""
    if width <= usual or not usual:
        return (width,)
    counts = tuple(map(len, beside))
    across = math.prod(resized(tuple(map(max, beside)), axis, itemsize))
    usual = chunk_length(width, usual, counts[axis], across)
    count = width // usual * math.prod(resized(counts, axis, 1))
    if count > _MAX_CHUNKS:
        raise ValueError(
            f"a width of {width} on axis {axis}, whose chunks have {usual} cells, would add "
            f"{count} chunks, and the limit is {_MAX_CHUNKS}. Use larger chunks"
        )
    sizes = chunks_of(width, usual)
    return sizes if is_after else sizes[::-1]


def chunks_of(length: int, usual: int) -> Shape:
    """Cuts a length into chunks of the usual length, and perhaps a shorter last one."""
    count, rest = divmod(length, usual)
    whole = (usual,) * count
    return (*whole, rest) if rest else whole


def split_axis(x: da.Array, axis: int, inner: int) -> da.Array:
    """Splits an axis, counted from the end, in two. The second has length `inner`, or both have 1.

    No chunk gets larger. Dask's own reshape would join chunks, and array expressions lack it.
    """
    x, axis = tidy(x), x.ndim + axis
    if x.shape[axis] == 1:
        return _reshaped(x, resized(x.chunks, axis, (1,), (1,)))
    largest, outer = max(x.chunks[axis]), x.shape[axis] // inner
    outer_chunks, inner_chunks = (
        chunks_of(outer, max(1, largest // inner)),
        chunks_of(inner, largest),
    )
    x = x.rechunk(resized(x.chunks, axis, _products(outer_chunks, inner_chunks)))
    return _reshaped(x, resized(x.chunks, axis, outer_chunks, inner_chunks))


def merge_axes(x: da.Array, axis: int) -> da.Array:
    """Undoes `split_axis`: merges an axis, counted from the end, into the one before it."""
    axis = x.ndim + axis - 1
    if x.numblocks[axis + 1] > 1:
        x = x.rechunk(resized(x.chunks, axis, (1,) * x.shape[axis]))
    chunks = *x.chunks[:axis], _products(*x.chunks[axis : axis + 2]), *x.chunks[axis + 2 :]
    return _reshaped(x, chunks)


def _products(outer: Shape, inner: Shape) -> Shape:
    return tuple(a * b for a in outer for b in inner)


def _reshaped(x: da.Array, chunks: tuple[Shape, ...]) -> da.Array:
    """Reshapes chunk by chunk, pairing the old and the new chunks in C order."""
    layer = Tasks("reshape", x, chunks)
    for old, new in zip(np.ndindex(x.numblocks), np.ndindex(*map(len, chunks)), strict=True):
        shape = tuple(sizes[i] for sizes, i in zip(chunks, new, strict=True))
        layer.finish(new, layer.add("chunk", new, np.reshape, layer.chunk(x, old), shape))
    return layer.array(chunks)
