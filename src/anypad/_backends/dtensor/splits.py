"""Which block of a split tensor each rank holds. This needs only numbers, so it is cached."""

import functools
import math
from dataclasses import dataclass

from anypad._steps.boxes import Blocks, lengths
from anypad._types import Shape


@dataclass(frozen=True, eq=False)
class Split:
    """How a tensor is split over a mesh, and this rank's place in it. Equal ones are one object."""

    mesh_shape: Shape
    coordinate: Shape
    axes: tuple[int | None, ...]  # For each dimension of the mesh, the axis that it splits.
    order: Shape  # The tensor's axes in memory, outermost first.

    @functools.cached_property
    def dimensions(self) -> tuple[Shape, ...]:
        """For each axis, the dimensions of the mesh that split it, outermost first."""
        return tuple(
            tuple(each for each in self.splitting if self.axes[each] == axis)
            for axis in range(len(self.order))
        )

    @functools.cached_property
    def splitting(self) -> Shape:
        """The dimensions of the mesh that split any axis."""
        pairs = enumerate(zip(self.axes, self.mesh_shape, strict=True))
        return tuple(each for each, (axis, size) in pairs if axis is not None and size > 1)

    @functools.cached_property
    def index(self) -> Shape:
        def place(dimensions: Shape) -> int:
            found = 0
            for dimension in dimensions:
                found = found * self.mesh_shape[dimension] + self.coordinate[dimension]
            return found

        return tuple(map(place, self.dimensions))

    @functools.cached_property
    def counts(self) -> Shape:
        return tuple(math.prod(self.mesh_shape[d] for d in each) for each in self.dimensions)

    def coordinate_of(self, index: Shape) -> Shape:
        """Where a block is. Among replicas, it is the one nearest this rank."""
        coordinate = [*self.coordinate]
        for place, dimensions in zip(index, self.dimensions, strict=True):
            for dimension in reversed(dimensions):
                place, coordinate[dimension] = divmod(place, self.mesh_shape[dimension])
        return tuple(coordinate)

    def blocks(self, shape: Shape) -> Blocks:
        """The blocks of a tensor of this shape."""
        counts = [tuple(self.mesh_shape[d] for d in each) for each in self.dimensions]
        return Blocks.of([*map(_chunks, shape, counts)])


split_of = functools.lru_cache(maxsize=256)(Split)


@functools.lru_cache(maxsize=1024)
def own_shape(split: Split, shape: Shape) -> Shape:
    """The shape of this rank's block."""
    return lengths(split.blocks(shape).box(split.index))


@functools.lru_cache(maxsize=256)
def _chunks(size: int, counts: Shape) -> Shape:
    """The lengths that `torch.chunk` gives, when applied once for each count in turn.

    The last chunks may be short or empty.
    """
    if not counts:
        return (size,)
    most = math.ceil(size / counts[0])
    outer = [min(most, max(0, size - place * most)) for place in range(counts[0])]
    return tuple(length for each in outer for length in _chunks(each, counts[1:]))
