"""Linear maps between local tensors, with their transposes as their gradients.

Their backward passes send messages, so every rank must run each one, even a rank that uses none of
the map's result. An *anchor* ensures that. It is an empty tensor that links a result to the map in
the autograd graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from anypad._engines.portable.blocks import Part
from anypad._layout import dense_strides
from anypad._steps.boxes import as_index, lengths
from anypad._types import Array, Box, Shape

Map: TypeAlias = Callable[..., Sequence[Array]]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, now: Map, forward: Map, transpose: Map, *tensors: Array
    ) -> tuple[Array, ...]:
        ctx.maps = transpose, forward
        return tuple(now(*tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> tuple[Array | None, ...]:
        return None, None, None, *linear(*ctx.maps, *gradients)


def linear(
    forward: Map, transpose: Map, *tensors: Array, now: Map | None = None
) -> Sequence[Array]:
    """Applies `forward` as an autograd node whose backward pass is `transpose`, to any order.

    `now` stands in for it this once, if its messages have been exchanged already.
    """
    now = now or forward
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return now(*tensors)
    return _Linear.apply(now, forward, transpose, *tensors)  # type: ignore[no-any-return,no-untyped-call]


def empty(like: Array, shape: Shape, order: Shape) -> Array:
    return like.new_empty_strided(shape, dense_strides(shape, order, 1))


def add_up(parts: Sequence[Part], whole: Array) -> Array:
    """Overwrites `whole` with the sum of the parts, each in its box, and returns it."""
    first = [cells for box, cells in parts[:1] if lengths(box) == whole.shape]
    whole = whole.copy_(first[0]) if first else whole.zero_()
    for box, cells in parts[len(first) :]:
        whole[as_index(box)].add_(cells)
    return whole


@dataclass(frozen=True)
class Boxes:
    """Splits a tensor into boxes, or joins them, as one autograd node.

    With PyTorch's own slicing, the gradient of each box would be a whole tensor.
    """

    boxes: Sequence[Box]
    shape: Shape
    order: Shape
    are_addends: bool = False  # True if the boxes are summed. Otherwise they cover each cell once.

    def split(self, whole: Array) -> Sequence[Array]:
        """An anchor, and a view of each box."""
        return linear(self._split, self._join, whole)

    def join(self, anchor: Array, *parts: Array) -> Array:
        return linear(self._join, self._split, anchor, *parts)[0]

    def _split(self, whole: Array) -> Sequence[Array]:
        return whole.new_empty(0), *[whole[as_index(box)] for box in self.boxes]

    def _join(self, anchor: Array, *parts: Array) -> Sequence[Array]:
        whole, placed = empty(anchor, self.shape, self.order), zip(self.boxes, parts, strict=True)
        if self.are_addends:
            return (add_up([*placed], whole),)
        for box, part in placed:
            whole[as_index(box)].copy_(part)
        return (whole,)
