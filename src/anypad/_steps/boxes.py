"""Arithmetic on boxes, and on the blocks that an array is split into."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType

from anypad._types import Box, Shape, Span


def lengths(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def is_empty(box: Box) -> bool:
    return any(start >= stop for start, stop in box)


def intersection(a: Sequence[Span], b: Sequence[Span]) -> Box:
    return tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))


def relative(box: Sequence[Span], outer: Sequence[Span]) -> Box:
    """The box, counted from the first cell of `outer`."""
    return tuple((a - origin, b - origin) for (a, b), (origin, _) in zip(box, outer, strict=True))


def absolute(box: Box, outer: Box) -> Box:
    """The inverse of `relative`."""
    return tuple((a + origin, b + origin) for (a, b), (origin, _) in zip(box, outer, strict=True))


def as_index(box: Box) -> tuple[slice | EllipsisType, ...]:
    return (*[slice(*span) for span in box], ...)


def difference(box: Box, hole: Box) -> list[Box]:
    """The cells of a box that lie outside a hole, as at most two slabs for each axis.

    As with borders, each slab lies across those of the axes before it.
    """
    hole = intersection(box, hole)
    if is_empty(hole):
        return [] if is_empty(box) else [box]
    slabs = [
        (*box[:axis], span, *hole[axis + 1 :])
        for axis, (outer, inner) in enumerate(zip(box, hole, strict=True))
        for span in ((outer[0], inner[0]), (inner[1], outer[1]))
    ]
    return [slab for slab in slabs if not is_empty(slab)]


def disjoint(boxes: Iterable[Box]) -> list[Box]:
    """Boxes that cover the same cells as the given ones, but do not overlap."""
    found: list[Box] = []
    for box in dict.fromkeys(boxes):
        rest = [box]
        for taken in found:
            rest = [slab for each in rest for slab in difference(each, taken)]
        found += rest
    return found


@dataclass(frozen=True)
class Blocks:
    """How an array is split: Dask's chunks, or the shards of a mesh.

    A block's index is its place along each axis.
    """

    bounds: tuple[Shape, ...]  # Where each block starts, and where the last one stops.

    @staticmethod
    def of(chunks: Sequence[Shape], box: Sequence[Span | None] = ()) -> "Blocks":
        """The blocks of an array that has these chunks and holds `box`.

        An axis whose span is None is broadcast, and has a single block.
        """
        spans = box or [(0, 0)] * len(chunks)
        return Blocks(
            tuple(
                tuple(itertools.accumulate(sizes, initial=span[0])) if span else ()
                for sizes, span in zip(chunks, spans, strict=True)
            )
        )

    @property
    def counts(self) -> Shape:
        return tuple(max(1, len(bounds) - 1) for bounds in self.bounds)

    @property
    def spans(self) -> tuple[tuple[Span, ...], ...]:
        return tuple(tuple(itertools.pairwise(bounds)) for bounds in self.bounds)

    def indices(self) -> Iterator[Shape]:
        return itertools.product(*map(range, self.counts))

    def own_index(self, index: Shape) -> Shape:
        """Its block at an index of a finer grid, along whose other axes it is broadcast."""
        return tuple(min(place, n - 1) for place, n in zip(index, self.counts, strict=True))

    def box(self, index: Shape) -> Box:
        return tuple(
            (b[i], b[i + 1]) if b else (0, 1) for b, i in zip(self.bounds, index, strict=True)
        )

    def along(self, axis: int, span: Span | None) -> list[int]:
        """The indices, along one axis, of the blocks that have cells in a span."""
        bounds = self.bounds[axis]
        if not (bounds and span):
            return [0]
        start, stop = span
        places = range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, stop))
        return [i for i in places if max(bounds[i], start) < min(bounds[i + 1], stop)]

    def covering(self, box: Sequence[Span | None]) -> Iterator[Shape]:
        """The index of each block that has cells in a box."""
        return itertools.product(*[self.along(axis, span) for axis, span in enumerate(box)])
