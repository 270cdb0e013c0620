"""Where the items of a batch lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Pair, Shape


class Slots(NamedTuple):
    """`starts` and `lengths` hold, for each axis, one per item. An item may overhang its slot."""

    items: int
    shape: Shape
    starts: list[Sequence[int]]
    lengths: list[Sequence[int]]

    def span(self, index: int, axis: int) -> Pair:
        """Not a slice, because Dynamo fixes a symbolic size that is read from one."""
        start = self.starts[axis][index]
        return start, start + self.lengths[axis][index]

    def box(self, index: int) -> tuple[slice, ...]:
        return tuple(slice(*self.span(index, axis)) for axis in range(len(self.shape)))

    def cropped(self, items: Sequence[Array]) -> tuple[Sequence[Array], "Slots"]:
        """Views of the items that lie within their slots."""
        if all(max(sizes) <= room for sizes, room in zip(self.lengths, self.shape, strict=True)):
            return items, self
        views = []
        for index, x in enumerate(items):
            starts = [starts[index] for starts in self.starts]
            spans = zip(starts, self.shape, strict=True)
            views.append(x[tuple(slice(max(0, -start), room - start) for start, room in spans)])
        lengths: list[Sequence[int]] = [*zip(*[x.shape for x in views], strict=True)]
        inside: list[Sequence[int]] = [[max(0, start) for start in each] for each in self.starts]
        return views, Slots(self.items, self.shape, inside, lengths)

    def widths(self, index: int, named: list[int]) -> dict[int, Pair]:
        spans = {axis: self.span(index, axis) for axis in named}
        return {axis: (start, self.shape[axis] - stop) for axis, (start, stop) in spans.items()}

    def mask(self, named: list[int]) -> np.ndarray:
        """True on data. It has length 1 on the axes that are not named."""
        single = (1,) * len(self.shape)
        mask = np.ones((self.items, *single), bool)
        for axis in named:
            starts, lengths = np.array([self.starts[axis], self.lengths[axis]])[..., None]
            if (lengths < self.shape[axis]).any():
                positions = np.arange(self.shape[axis])
                is_data = (starts <= positions) & (positions < starts + lengths)
                mask = mask & is_data.reshape((self.items, *resized(single, axis, len(positions))))
        shape = [length if axis in named else 1 for axis, length in enumerate(self.shape)]
        return np.broadcast_to(mask, (self.items, *shape)).copy()

    def traced_mask(self, kit: Toolkit, named: list[int]) -> Array:
        """The same in a library's own operations, which take symbolic sizes."""
        masks = []
        for index in range(self.items):
            mask = kit.xp.reshape(kit.arange(0, 1) == 0, (1,) * len(self.shape))
            for axis in named:
                start, stop = self.span(index, axis)
                positions = kit.laid_along(kit.arange(0, self.shape[axis]), axis)
                mask = mask & (positions >= start) & (positions < stop)
            masks.append(mask)
        return kit.xp.stack(masks)
