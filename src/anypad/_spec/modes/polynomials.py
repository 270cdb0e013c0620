"""Polynomials through the cells nearest an edge. Positions count cells, and grow outwards."""

import math
from collections.abc import Sequence
from typing import Any

from anypad._checks import as_integer
from anypad._types import Array

MAX_DEGREE = 16  # Its weights reach 2^16, so float32 has hardly a digit left.


def read_degree(degree: Any, owner: str, least: int) -> int:
    degree = as_integer(degree, f"{owner}'s degree")
    if not least <= degree <= MAX_DEGREE:
        raise ValueError(f"{owner}'s degree must be from {least} to {MAX_DEGREE}, but got {degree}")
    return int(degree)


def vanishing(nodes: Sequence[float], position: Array | float) -> Array | float:
    """The product of the distances to the nodes: the simplest polynomial that is zero at all."""
    product: Any = 1.0
    for node in nodes:
        product = product * (position - node)
    return product


def vanishing_slope(nodes: Sequence[float], position: float) -> float:
    """The derivative of `vanishing`."""
    return math.fsum([vanishing(without(nodes, node), position) for node in nodes])


def without(nodes: Sequence[float], node: float) -> list[float]:
    return [other for other in nodes if other != node]


def lagrange(nodes: Sequence[float], node: float, position: Array | float) -> Array | float:
    """The weight of one node in the polynomial through all of them, at a position."""
    return vanishing(without(nodes, node), position) / vanishing(without(nodes, node), node)


def lagrange_slope(nodes: Sequence[float], node: float, position: float) -> float:
    """The derivative of `lagrange`."""
    return vanishing_slope(without(nodes, node), position) / vanishing(without(nodes, node), node)
