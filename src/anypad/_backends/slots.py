"""Where the items of a batch lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anypad._toolkit import Toolkit, resized
from anypad._types import Array, Pair, Shape


class Slots(NamedTuple):
    """Where each item lies in its slot of a batch.

    `starts` and `lengths` are indexed by axis, then by item. An item may overhang its slot.
    """

    items: int
    shape: Shape
    starts: list[Sequence[int]]
    lengths: list[Sequence[int]]

    def span(self, index: int, axis: int) -> Pair:
        """An item's start and stop along an axis.

        It is a pair, because Dynamo specialises on a symbolic size that is read from a slice.
        """
        start = self.starts[axis][index]
        return start, start + self.lengths[axis][index]

    def box(self, index: int) -> tuple[slice, ...]:
        return tuple(slice(*self.span(index, axis)) for axis in range(len(self.shape)))

    def cropped(self, items: Sequence[Array]) -> tuple[Sequence[Array], "Slots"]:
        """Views of the items, cropped to their slots, and the slots of those views."""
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
        """The batch's mask, which is True on data. It has length 1 on axes that are not named."""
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
        """Like `mask`, but in a library's own operations, which take symbolic sizes."""
        masks = []
        for index in range(self.items):
            mask = kit.xp.reshape(kit.arange(0, 1) == 0, (1,) * len(self.shape))
            for axis in named:
                start, stop = self.span(index, axis)
                positions = kit.laid_along(kit.arange(0, self.shape[axis]), axis)
                mask = mask & (positions >= start) & (positions < stop)
            masks.append(mask)
        return kit.xp.stack(masks)
