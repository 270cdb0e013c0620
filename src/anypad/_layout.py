"""Where an array's cells lie in memory."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from anypad._types import Pair, Shape

_ANY_ADDRESS = 4096


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # In bytes.
    itemsize: int

    @property
    def order(self) -> Shape:
        return stride_order(self.shape, self.strides, self.itemsize)

    @property
    def extent(self) -> Pair:
        """The range of bytes that it reaches, around its first cell."""
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + self.itemsize

    def like(self, shape: Shape) -> "Layout":
        """A dense layout of another shape, with the axes in this one's order."""
        return Layout.dense(shape, self.order, self.itemsize)

    @staticmethod
    def dense(shape: Shape, order: Sequence[int], itemsize: int) -> "Layout":
        return Layout(shape, dense_strides(shape, order, itemsize), itemsize)


def dense_strides(shape: Shape, order: Sequence[int], itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(1, shape[axis])
    return tuple(strides)


def stride_order(shape: Shape, strides: Shape, itemsize: int) -> Shape:
    """The axes from outermost to innermost.

    An axis of length 1, or a broadcast one, has no place of its own. It is put where the usual
    orders have it: C, Fortran or channels-last.
    """
    rank = len(shape)
    c_order = tuple(range(rank))
    usual = [c_order, c_order[::-1]]
    if rank in (4, 5):
        channels_last = (0, *c_order[2:], 1)
        for order in (c_order, channels_last):
            if strides == dense_strides(shape, order, itemsize):
                return order
        usual.append(channels_last)
    placed = [axis for axis in c_order if shape[axis] > 1 and strides[axis] != 0]
    for order in usual:
        steps = [abs(strides[axis]) for axis in order if axis in placed]
        if all(outer >= inner for outer, inner in itertools.pairwise(steps)):
            return order
    # The placed axes are sorted among their own places. The others stay where they are.
    ranked = sorted([(-abs(strides[axis]), axis) for axis in placed])
    moved = {place: axis for place, (_, axis) in zip(placed, ranked, strict=True)}
    return tuple([moved.get(axis, axis) for axis in c_order])


def overlap(address: int, layout: Layout, other_address: int, other: Layout) -> bool:
    """True if two arrays share a byte. NumPy works it out from the addresses, reading none."""

    def stand_in(start: int, where: Layout) -> np.ndarray:
        interface = {"data": (start, True), "typestr": f"|V{where.itemsize}", "version": 3}
        interface |= {"shape": where.shape, "strides": where.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return np.shares_memory(stand_in(address, layout), stand_in(other_address, other))


def overlaps_itself(layout: Layout) -> bool:
    """True if two cells share a byte, as in a broadcast view or a view of sliding windows."""
    if 0 in layout.shape or layout.itemsize == 0:
        return False
    axes = sorted((abs(s), n) for n, s in zip(layout.shape, layout.strides, strict=True) if n > 1)
    reach = layout.itemsize
    for count, (stride, size) in enumerate(axes):
        if stride < reach:  # Axes may interleave, so ask if the first slab meets any later one.
            shape, strides = tuple(n for _, n in axes[:count]), tuple(s for s, _ in axes[:count])
            first = Layout(shape, strides, layout.itemsize)
            later = Layout((*shape, size - 1), (*strides, stride), layout.itemsize)
            if overlap(_ANY_ADDRESS, first, _ANY_ADDRESS + stride, later):
                return True
        reach += stride * (size - 1)
    return False
