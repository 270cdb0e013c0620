"""Splits an axis in two, and merges it again, without making any chunk larger.

Dask's own reshape joins the chunks of a sphere, and array expressions lack it. Axes count from the
end here.
"""

import numpy as np

from anypad._backends.dask.graph import Tasks, tidy
from anypad._toolkit import resized
from anypad._types import Array, Shape


def split_axis(x: Array, axis: int, inner: int) -> Array:
    """Splits an axis in two, the second of length `inner`. A length of 1 becomes (1, 1)."""
    x, axis = tidy(x), x.ndim + axis
    if x.shape[axis] == 1:
        return _reshaped(x, resized(x.chunks, axis, (1,), (1,)))
    largest, outer = max(x.chunks[axis]), x.shape[axis] // inner
    outer_chunks, inner_chunks = _cut(outer, max(1, largest // inner)), _cut(inner, largest)
    x = x.rechunk(resized(x.chunks, axis, _products(outer_chunks, inner_chunks)))
    return _reshaped(x, resized(x.chunks, axis, outer_chunks, inner_chunks))


def merge_axes(x: Array, axis: int) -> Array:
    """Merges `axis` into the axis before it."""
    axis = x.ndim + axis - 1
    if x.numblocks[axis + 1] > 1:
        x = x.rechunk(resized(x.chunks, axis, (1,) * x.shape[axis]))
    chunks = *x.chunks[:axis], _products(*x.chunks[axis : axis + 2]), *x.chunks[axis + 2 :]
    return _reshaped(x, chunks)


def _cut(length: int, each: int) -> Shape:
    return tuple(min(each, length - start) for start in range(0, length, each))


def _products(outer: Shape, inner: Shape) -> Shape:
    return tuple(a * b for a in outer for b in inner)


def _reshaped(x: Array, chunks: tuple[Shape, ...]) -> Array:
    """Reshapes chunk by chunk, pairing the old and the new chunks in C order."""
    layer = Tasks("reshape", x, chunks)
    for old, new in zip(np.ndindex(x.numblocks), np.ndindex(*map(len, chunks)), strict=True):
        shape = tuple(sizes[i] for sizes, i in zip(chunks, new, strict=True))
        layer.finish(new, layer.add("chunk", new, np.reshape, layer.chunk(x, old), shape))
    return layer.array(chunks)
