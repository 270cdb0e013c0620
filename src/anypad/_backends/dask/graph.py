"""Builds one layer of a Dask graph, and chooses the chunks of new cells."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Alias, List, Task, TaskRef
from dask.utils import parse_bytes

from anypad._backends.dask import tasks
from anypad._backends.dask.private import from_tasks, meta_of, settled
from anypad._steps.boxes import Blocks, intersection, relative
from anypad._toolkit import resized
from anypad._types import Array, Box, Shape, Span

_MAX_CHUNKS = 10**7
_FEW_CHUNKS = 64


class Tasks:
    """The tasks of one new array, whose chunks have the type of those of `like`."""

    def __init__(self, label: str, like: Array, *identity: Any) -> None:
        self.name = f"{label}-{tokenize(like, *identity)}"
        self.tasks: dict[Any, Any] = {}
        self.inputs = {like.name: settled(like)}

    def add(self, kind: str, where: Sequence[Any], *call: Any) -> TaskRef:
        key = f"{kind}-{self.name}", *where
        self.tasks[key] = Task(key, *call)
        return TaskRef(key)

    def finish(self, index: Shape, chunk: TaskRef) -> None:
        """Makes `chunk` the result's chunk at `index`.

        A task of this layer is given that chunk's key. An input's chunk gets an alias.
        """
        key: Any = self.name, *index
        task = self.tasks.pop(chunk.key, None)
        self.tasks[key] = (
            Alias(key, chunk.key) if task is None else Task(key, task.func, *task.args)
        )

    def chunk(self, array: Array, index: Shape) -> TaskRef:
        if array.name not in self.inputs:
            self.inputs[array.name] = settled(array)
        return TaskRef((self.inputs[array.name].name, *index))

    def slabs(
        self, array: Array, grid: Blocks, box: Sequence[Span | None]
    ) -> tuple[list[Box], List]:
        """The parts of a box, one from each chunk, and where each lies within the box.

        A separate task cuts out each part, so that no whole chunk is sent between workers.
        """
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
        return places, List(*found)

    def array(self, chunks: Sequence[Shape], example: Array | None = None) -> Array:
        """The layer as a Dask array.

        `example` gives the type and dtype of its chunks, if those differ from `like`.
        """
        inputs = [*self.inputs.values()]
        example = meta_of(inputs[0]) if example is None else example
        return from_tasks(self.name, self.tasks, inputs, tuple(chunks), example)


def tidy(x: Array) -> Array:
    """Rechunks `x` to remove empty chunks, which Dask's own operations mishandle."""
    chunks = tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks)
    if 0 in x.shape and chunks != x.chunks:  # Dask declines to rechunk some empty arrays.
        return zeros(x, chunks)
    return x.rechunk(chunks)


def is_masked(x: Array) -> bool:
    return isinstance(meta_of(x), np.ma.MaskedArray)


def zeros(like: Array, chunks: Sequence[Shape]) -> Array:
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
    sizes = (usual,) * (width // usual) + (width % usual,) * (width % usual > 0)
    return sizes if is_after else sizes[::-1]
