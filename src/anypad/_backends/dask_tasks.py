"""What a Dask worker runs on its NumPy chunks. Each task sees one axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anypad._backends.numpy import NUMPY
from anypad._engines import borders
from anypad._fills import zero_fills
from anypad._modes.base import Reduction
from anypad._modes.copying import ZEROS
from anypad._plan import Border, make_plan
from anypad._toolkit import along
from anypad._types import Array, Pair, Shape


class Piece(NamedTuple):
    """Cells [start, stop) of a border, which lie in one chunk."""

    border: Border
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def sources(self) -> list[Pair]:
        return borders.sources(NUMPY.toolkit(np.empty(0)), replace(self.border, axis=0), *self[1:])


def cut(chunk: Array, axis: int, start: int, stop: int) -> Array:
    """A copy, so that a thin slab does not keep its chunk in memory."""
    return chunk[along(axis, start, stop)].copy(order="K")


def convert_fill(chunk: Array, dtype: np.dtype) -> Array:
    like = np.empty(0, dtype)
    return NUMPY.adopt_fill(np.asarray(chunk), like, NUMPY.toolkit(like))


def summarise(chunk: Array, mode: Reduction, axis: int) -> Array:
    return mode.summarise(NUMPY.toolkit(chunk), chunk, axis).astype(chunk.dtype)


def cells(
    piece: Piece, shape: Shape, dtype: np.dtype, fill: Any, slabs: Sequence[Sequence[Array]]
) -> Array:
    """`slabs` holds, for each of the piece's sources, its parts; for a reduction, the summary."""
    (border, start, stop), y = piece, np.empty(shape, dtype)
    kit = NUMPY.toolkit(y)
    joined = [kit.join(list(parts), border.axis) for parts in slabs]
    if isinstance(border.mode, Reduction):
        y[...] = borders.extend(kit, joined[0], border, fill, start, stop)
    else:
        read = dict(zip(piece.sources(), joined, strict=True))
        y[...] = borders.cells(kit, lambda *span: read[span], border, fill, start, stop)
    return y


def join(chunk: Array, axis: int, before: Array | None, after: Array | None) -> Array:
    """A chunk with thin borders, which the native engine moves into place."""
    lead, tail = (0 if side is None else side.shape[axis] for side in (before, after))
    plan = make_plan(
        chunk.shape, {axis: (lead, tail)}, {axis: (ZEROS, ZEROS)}, NUMPY.toolkit(chunk)
    )
    y = NUMPY.prepare_pad(chunk, plan, zero_fills(plan), None)(chunk, None)
    for start, side in ((0, before), (lead + chunk.shape[axis], after)):
        if side is not None:
            y[along(axis, start, start + side.shape[axis])] = side
    return y


def gather(gradient: Array, piece: Piece) -> Array:
    return borders.gather(NUMPY.toolkit(gradient), gradient, *piece).astype(gradient.dtype)


def fold(chunk: Array, origin: int, pieces: Sequence[Piece], gradients: Sequence[Array]) -> Array:
    """A chunk that starts at `origin` on its axis, plus what some pieces of border owe it.

    A reduction's gradient comes gathered, as one cell.
    """
    sums, kit = chunk.copy(order="K"), NUMPY.toolkit(chunk)
    for (border, start, stop), gradient in zip(pieces, gradients, strict=True):
        axis = border.axis
        if isinstance(border.mode, Reduction):
            addends = [borders.share_out(kit, gradient, border)]
        else:
            addends = borders.spread(kit, gradient, border, start, stop)
        for position, addend in addends:
            shift = position - origin
            first, last = max(0, shift), min(shift + addend.shape[axis], chunk.shape[axis])
            if first < last:
                sums[along(axis, first, last)] += addend[along(axis, first - shift, last - shift)]
    return sums
