"""Carries out steps on Dask arrays. Each task runs the part of one step that lies in one chunk.

Chunks away from the borders pass through untouched.
"""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import List

from anypad._backends.dask import tasks
from anypad._backends.dask.graph import (
    Tasks,
    is_masked,
    merge_axes,
    new_chunks,
    split_axis,
    tidy,
    zeros,
)
from anypad._backends.dask.private import meta_of
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.numpy.dtypes import describe_dtype
from anypad._engines.portable import cells
from anypad._engines.portable.functional import Functional
from anypad._engines.portable.held import Held
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Reduction
from anypad._steps.boxes import Blocks
from anypad._steps.kinds import Buffer, Copy, Read, Step, Summary, Transposed
from anypad._steps.spheres import Spheres
from anypad._toolkit import HostToolkit, is_number, resized
from anypad._types import Array, Box, Shape

_MAX_SORTED_BYTES = 128 << 20  # In one chunk of whole lines.
_ADDENDS_PER_TASK = 4  # A wide border is added a few chunks at a time, so that it can stream.


class _Slice(NamedTuple):
    """All the chunks of an array that have one place along the axis of a join."""

    array: da.Array
    place: int


class _LazyToolkit(HostToolkit):
    """A toolkit of only slices and reductions, which both kinds of Dask array support."""

    def __init__(self, x: da.Array) -> None:
        xp = SimpleNamespace(
            **{name: getattr(np, name) for name in ("float32", "float64", "complex128")},
            **{name: getattr(da, name) for name in ("min", "max", "mean", "sum")},
            round=da.rint,
        )
        super().__init__(x.dtype, describe_dtype(x.dtype), x.ndim, xp)


class OnDask(Functional):
    """The portable engine for Dask: it builds a graph layer where `Functional` would compute."""

    def __init__(self, x: da.Array, usual: Sequence[int] = ()) -> None:
        """`usual` is each axis's chunk length for new cells: by default, that of the largest."""
        super().__init__(_LazyToolkit(x))
        self.x, self.usual = x, usual or [max(sizes) for sizes in x.chunks]

    def on_spheres(
        self, spheres: Spheres, array: Array, fills: Fills
    ) -> tuple[Functional, Array, Fills]:
        _, array, fills = super().on_spheres(spheres, array, fills)
        axis = self.x.ndim + spheres.axis
        usual = resized(tuple(self.usual), axis, *map(max, array.chunks[axis : axis + 2]))
        return OnDask(array, usual), array, fills

    def split(self, spheres: Spheres, array: Array) -> Array:
        if not isinstance(array, da.Array):
            return spheres.view(NUMPY.toolkit(meta_of(self.x)), array)
        lacks_axis = array.ndim < -spheres.axis
        return array if lacks_axis else split_axis(array, spheres.axis, spheres.faces)

    def merged(self, spheres: Spheres, array: Array) -> Array:
        return merge_axes(array, spheres.axis)

    def as_array(self, fill: Array) -> Array:
        if is_number(fill):
            return fill
        fill = tidy(fill) if isinstance(fill, da.Array) else da.from_array(fill, chunks=-1)
        return fill[(None,) * (self.x.ndim - fill.ndim)] if fill.ndim < self.x.ndim else fill

    def _chunks(self, beside: da.Array, shape: Shape, step: Step | None = None) -> list[Shape]:
        """The chunks of a new array of this shape.

        They match those of `beside` on axes of the same length, except for the step's own axis.
        """
        chunks, is_after = list(beside.chunks), step is None or step.is_after
        for axis, (length, usual) in enumerate(zip(shape, self.usual, strict=True)):
            if length == beside.shape[axis] and not (step and axis == step.axis):
                continue
            # Give the cells that a short last chunk lacks a chunk of their own, so that `join` can
            # merge the two.
            follows_data = step is not None and step.box[axis][0] == self.x.shape[axis]
            room = usual - beside.chunks[axis][-1] if follows_data and 2 * length > usual else 0
            head = (room,) if 0 < room < min(length, usual) else ()
            others, itemsize = (
                resized(tuple(chunks), axis, self.x.chunks[axis]),
                beside.dtype.itemsize,
            )
            rest = new_chunks(others, axis, length - sum(head), usual, itemsize, is_after)
            chunks[axis] = head + rest
        return chunks

    def make(self, step: Step, find: cells.Find, beside: Held | None) -> Array:
        read = step.reads[0]
        if isinstance(step, Copy) and step.axis is None and read == Read(read.buffer):
            # A plain copy is a slice, which keeps the chunks that it does not cut.
            found = find(read.buffer)
            if not is_number(found.array):
                part = found.part(self.kit, step.box)
                if part.shape == step.shape and is_masked(part) == is_masked(self.x):
                    return part
        chunks = self._chunks(beside.array if beside else self.x, step.shape, step)
        if 0 in step.shape:
            return zeros(self.x, chunks)
        if not isinstance(step, Summary):
            return self._by_chunks(step, find, chunks)
        summary = self._summary(step, find(read.buffer).part(self.kit, step.read_box))
        if summary.shape == step.shape:
            return summary
        # Repeat the summary over the border's width.
        spans = tuple(s if n > 1 else None for s, n in zip(step.box, summary.shape, strict=True))
        repeat = Copy(step.target, step.box, (Read(Buffer(read.buffer.number, "scratch", spans)),))
        return self._by_chunks(repeat, lambda _: Held(summary, spans), chunks)

    def _by_chunks(self, step: Step, find: cells.Find, chunks: list[Shape]) -> Array:
        """Adds a task for each chunk of the step's box, which gets only the slabs that it reads."""
        sources = [find(read.buffer) for read in step.reads]
        identity = [repr(s.array) if is_number(s.array) else (s.array, s.box) for s in sources]
        layer, grid = (
            Tasks("border", self.x, repr(step), chunks, identity),
            Blocks.of(chunks, step.box),
        )
        grids = [None if is_number(s.array) else Blocks.of(s.array.chunks, s.box) for s in sources]
        for index in np.ndindex(*map(len, chunks)):
            part, described, given = _within(step, grid.box(index)), [], []
            for read, source, source_grid in zip(part.reads, sources, grids, strict=True):
                for wanted in dict.fromkeys(part.sources(read)):
                    box = tasks.without_broadcast(wanted, source.box)
                    slabs = layer.slabs(source.array, source_grid, box) if source_grid else None
                    described.append((read.buffer.number, box, slabs.places if slabs else None))
                    given.append(slabs.tasks if slabs else source.array)
            chunk_step, like = tasks.ChunkStep(part, described), meta_of(self.x)
            layer.finish(
                index, layer.add("cells", index, tasks.cells, chunk_step, like, List(*given))
            )
        return layer.array(chunks)

    def _summary(self, step: Summary, lines: da.Array) -> Array:
        assert step.border is not None and isinstance(step.border.mode, Reduction)
        mode, axis = step.border.mode, step.border.axis
        if not (mode.sorts(self.kit.info) or is_masked(self.x)):
            return self.kit.cast(mode.summarise(self.kit, lines, axis), lines.dtype)
        whole = lines.rechunk({axis: -1})  # To sort a line, or to skip its masked cells.
        if math.prod(map(max, whole.chunks)) * lines.dtype.itemsize > _MAX_SORTED_BYTES:
            whole = lines.rechunk(resized(("auto",) * lines.ndim, axis, -1))
        task = functools.partial(tasks.summarise, mode=mode, axis=axis)
        return whole.map_blocks(task, chunks=resized(whole.chunks, axis, (1,)), meta=meta_of(lines))

    def join(
        self, before: list[Array], middle: list[Array], after: list[Array], axis: int
    ) -> Array:
        """Concatenates borders and data, without leaving small chunks where it can be avoided."""
        everything = [*before, *middle, *after]
        parts = [part for part in everything if part.shape[axis]] or everything[:1]
        data = middle[0] if middle and middle[0].shape[axis] else None
        model = parts[0] if data is None else data
        if model.size == 0:
            sizes = tuple(size for part in parts for size in part.chunks[axis])
            return zeros(self.x, resized(model.chunks, axis, sizes))
        if len(parts) == 1:
            return parts[0]
        groups: list[list[_Slice]] = []  # What lies at each place of the result along the axis.
        for previous, part in zip([None, *parts], parts, strict=False):
            aligned = part.rechunk(resized(model.chunks, axis, part.chunks[axis]))
            slices = [_Slice(aligned, place) for place in range(part.numblocks[axis])]
            if previous is not None and self._share_a_chunk(previous, part, data, axis):
                groups[-1].append(slices.pop(0))
            groups += [[each] for each in slices]
        sizes = tuple(sum(s.array.chunks[axis][s.place] for s in group) for group in groups)
        layer = Tasks("pad", self.x, parts, axis, sizes)
        for line in np.ndindex(resized(model.numblocks, axis, 1)):
            for place, group in enumerate(groups):
                index = resized(line, axis, place)
                chunk, *more = [layer.chunk(s.array, resized(line, axis, s.place)) for s in group]
                if more:
                    chunk = layer.add("join", index, tasks.join, axis, chunk, *more)
                layer.finish(index, chunk)
        return layer.array(resized(model.chunks, axis, sizes))

    def _share_a_chunk(
        self, first: da.Array, second: da.Array, data: da.Array | None, axis: int
    ) -> bool:
        """True if the last chunk of one part and the first of the next are to be one.

        A border of up to half a chunk is merged into the data's edge chunk. A wider one fills up a
        short last chunk.
        """
        usual = self.usual[axis]
        if first is data:
            fits = first.chunks[axis][-1] + second.chunks[axis][0] <= usual
            return bool(fits or (second is not data and 2 * second.shape[axis] <= usual))
        return bool(second is data and 2 * first.shape[axis] <= usual)

    def zeros(self, like: Array, shape: Shape) -> Array:
        return zeros(like, self._chunks(like, shape))

    def add(self, held: Held, action: Transposed, gradient: Array) -> Array:
        sums, step = held.array, action.step
        if gradient.size == 0:
            return sums
        layer = Tasks("pad_adjoint", sums, gradient, repr(action), held.box)
        targets, grid = Blocks.of(sums.chunks, held.box), Blocks.of(gradient.chunks, step.box)
        # For each chunk of the sums, the parts of the action that reach it, and the index of each.
        addends: dict[Shape, list[tuple[Transposed, Shape]]] = {}
        for index in np.ndindex(gradient.numblocks):
            part = Transposed(_within(step, grid.box(index)), action.term)
            boxes = part.step.sources(part.read)
            for target in {target for box in boxes for target in targets.covering(box)}:
                addends.setdefault(target, []).append((part, index))
        for target in np.ndindex(sums.numblocks):
            chunk, pending = layer.chunk(sums, target), addends.get(target, [])
            box = tasks.without_broadcast(targets.box(target), held.box)
            for first in range(0, len(pending), _ADDENDS_PER_TASK):
                some = pending[first : first + _ADDENDS_PER_TASK]
                gradients = List(*[layer.chunk(gradient, index) for _, index in some])
                actions, where = [part for part, _ in some], (*target, first)
                chunk = layer.add("sum", where, tasks.add, chunk, box, actions, gradients)
            layer.finish(target, chunk)
        return layer.array(sums.chunks)


def _within(step: Step, box: Box) -> Step:
    """The part of a step that writes a box."""
    for axis, span in enumerate(box):
        if span != step.box[axis]:
            step = step.within(axis, span)
    return step
