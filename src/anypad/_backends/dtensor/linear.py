"""Linear maps between local tensors, with their transposes as their gradients.

Their backward passes send messages, so every rank must run each one, even a rank that uses none of
the map's result. An *anchor* ensures that. It is an empty tensor that links a result to the map in
the autograd graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from anypad._engines.portable.blocks import Part
from anypad._layout import dense_strides
from anypad._steps.boxes import as_index, lengths
from anypad._types import Box, Shape

OnTensors: TypeAlias = Callable[..., Sequence[Tensor]]


class LinearMap(NamedTuple):
    forward: OnTensors
    transpose: OnTensors

    def __call__(self, *tensors: Tensor, shortcut: OnTensors | None = None) -> Sequence[Tensor]:
        """Applies the map as one autograd node, which can be differentiated to any order.

        `shortcut` stands in for `forward` this once, if its messages have been exchanged already.
        """
        forward = shortcut or self.forward
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return forward(*tensors)
        return _Linear.apply(self, forward, *tensors)  # type: ignore[no-any-return,no-untyped-call]

    @property
    def transposed(self) -> "LinearMap":
        return LinearMap(self.transpose, self.forward)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, linear_map: LinearMap, forward: OnTensors, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.linear_map = linear_map
        return tuple(forward(*tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.linear_map.transposed(*gradients)


def map_of(node: Node) -> LinearMap | None:
    """The map that made an autograd node, if one did."""
    return getattr(node, "linear_map", None)


def empty(like: Tensor, shape: Shape, order: Shape) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, order, 1))


def add_up(parts: Sequence[Part], whole: Tensor) -> Tensor:
    """Overwrites `whole` with the sum of the parts, each in its box, and returns it."""
    if parts:
        (box, cells), *others = parts
        if lengths(box) == whole.shape:  # Then no zeros need be written first.
            return _add(others, whole.copy_(cells))
    return _add(parts, whole.zero_())


def _add(parts: Sequence[Part], whole: Tensor) -> Tensor:
    for box, cells in parts:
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

    def split(self, whole: Tensor) -> Sequence[Tensor]:
        """An anchor, and a view of each box."""
        return LinearMap(self._split, self._join)(whole)

    def join(self, anchor: Tensor, *parts: Tensor) -> Tensor:
        (whole,) = LinearMap(self._join, self._split)(anchor, *parts)
        return whole

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.new_empty(0), *[whole[as_index(box)] for box in self.boxes]

    def _join(self, anchor: Tensor, *parts: Tensor) -> Sequence[Tensor]:
        whole, placed = empty(anchor, self.shape, self.order), zip(self.boxes, parts, strict=True)
        if self.are_addends:
            return (add_up([*placed], whole),)
        for box, part in placed:
            whole[as_index(box)].copy_(part)
        return (whole,)
