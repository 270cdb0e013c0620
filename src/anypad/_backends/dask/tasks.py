"""What a Dask worker runs on its NumPy chunks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anypad._backends.numpy.backend import NUMPY
from anypad._backends.numpy.masked import MASKED, masked_toolkit
from anypad._engines.portable import cells as portable
from anypad._engines.portable import masked
from anypad._engines.portable.held import Held, Sliced, Spans
from anypad._spec.modes.base import Reduction
from anypad._steps.boxes import as_index, intersection
from anypad._steps.kinds import Buffer, Step, Transposed
from anypad._toolkit import Toolkit, along, resized
from anypad._types import Array, Box


@dataclass(frozen=True)
class ChunkStep:
    """The part of a step that lies in one chunk, and what its task is given.

    Each source is a buffer's number, a box of it, and where in that box each slab lies. A fill
    that is a number has no slabs.
    """

    step: Step
    sources: Sequence[tuple[int, Spans, Sequence[Box] | None]]


class _Gathered(Held):
    """A buffer of which only some boxes are at hand."""

    def __init__(self, buffer: Buffer, boxes: dict[tuple[int, Spans], np.ndarray]) -> None:
        super().__init__(None, buffer.box)
        self.number, self.boxes = buffer.number, boxes

    def part(self, kit: Toolkit, box: Spans) -> np.ndarray:
        return self.boxes[self.number, without_broadcast(box, self.box)]


def without_broadcast(box: Spans, held: Spans) -> Spans:
    return tuple(None if whole is None else span for span, whole in zip(box, held, strict=True))


def cut(chunk: np.ndarray, box: Box) -> Array:
    """Copies a box out of a chunk. A view would keep the whole chunk in memory."""
    return chunk[as_index(box)].copy(order="K")


def toolkit_of(chunk: np.ndarray) -> Toolkit:
    is_masked = isinstance(chunk, np.ma.MaskedArray)
    return masked_toolkit(chunk.dtype, chunk.ndim) if is_masked else NUMPY.toolkit(chunk)


def empty(shape: Sequence[int], like: np.ndarray, *others: object) -> np.ndarray:
    """A chunk with the dtype and the order of `like`. It is masked if any of the arrays is."""
    cells = np.empty_like(like, shape=shape, subok=False)
    masked = [array for array in (like, *others) if isinstance(array, np.ma.MaskedArray)]
    fill_value = getattr(like, "fill_value", None)
    return np.ma.MaskedArray(cells, False, fill_value=fill_value) if masked else cells


def convert_fill(chunk: np.ndarray, dtype: np.dtype) -> Array:
    like, backend = np.empty(0, dtype), MASKED if isinstance(chunk, np.ma.MaskedArray) else NUMPY
    return backend.fills.adopt(np.asanyarray(chunk), like, NUMPY.toolkit(like))


def summarise(chunk: np.ndarray, mode: Reduction, axis: int) -> Array:
    if isinstance(chunk, np.ma.MaskedArray):
        return masked.summarised(toolkit_of(chunk), mode, chunk, axis)
    return mode.summarise(NUMPY.toolkit(chunk), chunk, axis).astype(chunk.dtype)


def cells(piece: ChunkStep, like: np.ndarray, given: Sequence[Any]) -> np.ndarray:
    """Computes the part of a step that lies in one chunk, from the slabs of its sources."""
    arrays = [slab for slabs in given if isinstance(slabs, list) for slab in slabs]
    y = empty(piece.step.shape, like, *arrays)
    kit, boxes = toolkit_of(y), {}
    for (number, box, places), slabs in zip(piece.sources, given, strict=True):
        if places is None or len(places) == 1:
            boxes[number, box] = kit.as_array(slabs) if places is None else slabs[0]
            continue
        whole = boxes[number, box] = empty([stop for _, stop in places[-1]], y)
        for place, slab in zip(places, slabs, strict=True):
            whole[as_index(place)] = slab
    y[...] = portable.cells(kit, piece.step, lambda buffer: _Gathered(buffer, boxes))
    return y


def join(axis: int, *chunks: np.ndarray) -> np.ndarray:
    lengths = [chunk.shape[axis] for chunk in chunks]
    largest = chunks[lengths.index(max(lengths))]
    joined = empty(resized(largest.shape, axis, sum(lengths)), largest, *chunks)
    for chunk, stop in zip(chunks, itertools.accumulate(lengths), strict=True):
        joined[along(axis, stop - chunk.shape[axis], stop)] = chunk
    return joined


def add(
    chunk: np.ndarray, box: Spans, actions: Sequence[Transposed], gradients: Sequence[np.ndarray]
) -> Array:
    """A chunk that holds `box`, plus the gradient that reaches it from some pieces of steps."""
    sums, kit = Sliced(chunk.copy(order="K"), box), NUMPY.toolkit(chunk)
    for action, gradient in zip(actions, gradients, strict=True):
        for spans, addend in portable.spread(kit, action, gradient, box):
            whole = without_broadcast(spans, box)
            common = intersection(*[[span or (0, 1) for span in each] for each in (whole, box)])
            if all(start < stop for start, stop in common):
                view = sums.part(kit, common)
                view += Sliced(addend, whole).part(kit, common)
    return sums.array
