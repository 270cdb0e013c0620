"""Counts paths backwards through a recorded run.

A tensor's counts say how many paths lead from each of its cells to the end. They have length 1 on
axes along which they do not vary, as is usual for batch and channels.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from anypad._types import Shape

# From the counts of a step's outputs to those of its inputs.
Rule: TypeAlias = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


class Node(NamedTuple):
    """A tensor that depends on the input, between one write to it and the next."""

    number: int
    shape: Shape


class Step(NamedTuple):
    name: str
    inputs: list[Node]
    outputs: list[Node]
    rule: Rule | None  # None if it cannot be followed.


class _Counts(NamedTuple):
    """`cells * 2 ** exponent`, because a deep network has more paths than a float can hold."""

    cells: torch.Tensor
    exponent: int

    def scaled_to(self, exponent: int) -> torch.Tensor:
        return self.cells * math.ldexp(1, self.exponent - exponent)

    def plus(self, other: "_Counts") -> "_Counts":
        exponent = max(self.exponent, other.exponent)
        return _Counts(self.scaled_to(exponent) + other.scaled_to(exponent), exponent)


def _compact(cells: torch.Tensor) -> torch.Tensor:
    """Shrinks to length 1 each axis along which the counts do not vary."""
    for axis, length in enumerate(cells.shape):
        if length > 1 and (cells == cells.narrow(axis, 0, 1)).all():
            cells = cells.narrow(axis, 0, 1)
    return cells


def zeros(shape: Shape) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def _filled(node: Node, count: float) -> torch.Tensor:
    return torch.full([1] * len(node.shape), count, dtype=torch.float64, device="cpu")


def leading_to(steps: Sequence[Step], end: Node) -> set[Node]:
    """The nodes that `end` depends on, and `end` itself."""
    nodes = {end}
    for step in reversed(steps):
        if nodes.intersection(step.outputs):
            nodes.update(step.inputs)
    return nodes


def foveation(
    steps: Sequence[Step], start: Node, end: Node, space: slice
) -> tuple[np.ndarray | None, list[str]]:
    """The foveation map: the paths from each spatial cell of `start` to `end`, scaled to at most 1.

    Returns the map and an empty list, or None and the names of the steps that cannot be followed.
    """
    counts, unfollowed = {end: _Counts(_filled(end, 1), 0)}, []
    for step in reversed(steps):
        reached = {node: counts.pop(node) for node in step.outputs if node in counts}
        if not reached:
            continue
        exponent = max(each.exponent for each in reached.values())
        if step.rule is None:
            unfollowed.append(step.name)
            found: Sequence[torch.Tensor] = [_filled(node, 1) for node in step.inputs]
        else:
            found = step.rule(
                [
                    reached[node].scaled_to(exponent) if node in reached else _filled(node, 0)
                    for node in step.outputs
                ]
            )
        for node, cells in zip(step.inputs, found, strict=True):
            if cells.any():
                shift = math.frexp(cells.max().item())[1]
                new = _Counts(_compact(cells) * math.ldexp(1, -shift), exponent + shift)
                counts[node] = counts[node].plus(new) if node in counts else new
    if unfollowed:
        return None, unfollowed[::-1]
    if start not in counts:
        return np.zeros(start.shape[space]), []
    others = [axis for axis in range(len(start.shape)) if not space.start <= axis < space.stop]
    cells = counts[start].cells.sum(others)
    return (cells / cells.max()).expand(start.shape[space]).contiguous().numpy(), []
