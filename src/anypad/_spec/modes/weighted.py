"""The boundaries that continue the data by a weighted sum of a few cells.

The polynomials here serve walls too. Their positions count cells, and grow outwards.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from anypad._checks import as_integer, as_plain
from anypad._spec.modes.base import Map, Mode, Term, cell_at
from anypad._spec.modes.copying import REFLECT, REPLICATE, SYMMETRIC
from anypad._symbolic import is_jax_tracer
from anypad._types import Array

_MAX_WEIGHTS = 4096  # Each is an operation where the engine is the array's own library.

MAX_DEGREE = 16  # Its weights reach 2^16, so float32 has hardly a digit left.


class Antireflect(Map):
    shortest_axis: ClassVar[int] = 2

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        if width is not None and width < size:
            return Term(cell_at(0), 2), Term(REFLECT.cycle(size), -1)
        # Reflections alternate between the two end cells, and each adds twice its pivot.
        passed = (k - 1) // (size - 1)
        odd = passed % 2
        return (
            Term(cell_at(0), passed + 2 - odd),
            Term(REFLECT.cycle(size), 2 * odd - 1),
            Term(cell_at(size - 1), -passed - odd),
        )


class Antisymmetric(Map):
    def for_coefficients(self) -> Mode:
        return SYMMETRIC

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        is_narrow = width is not None and width <= size
        sign = -1 if is_narrow else 2 * ((k - 1) // size % 2) - 1
        return (Term(SYMMETRIC.cycle(size), sign),)


def read_degree(given: object, owner: str, least: int) -> int:
    degree = as_integer(given, f"{owner}'s degree")
    if not least <= degree <= MAX_DEGREE:
        raise ValueError(f"{owner}'s degree must be from {least} to {MAX_DEGREE}, but got {degree}")
    return int(degree)


def vanishing(nodes: Sequence[float], position: Array | float) -> Array | float:
    """The product of the distances to the nodes: the simplest polynomial that is zero at all."""
    product: Array = 1.0
    for node in nodes:
        product = product * (position - node)
    return product


def vanishing_slope(nodes: Sequence[float], position: float) -> float:
    """The derivative of `vanishing`."""
    return math.fsum([vanishing(_without(nodes, node), position) for node in nodes])


def _without(nodes: Sequence[float], node: float) -> list[float]:
    return [other for other in nodes if other != node]


def lagrange(nodes: Sequence[float], node: float, position: Array | float) -> Array | float:
    """The weight of one node in the polynomial through all of them, at a position."""
    return vanishing(_without(nodes, node), position) / vanishing(_without(nodes, node), node)


def lagrange_slope(nodes: Sequence[float], node: float, position: float) -> float:
    """The derivative of `lagrange`."""
    return vanishing_slope(_without(nodes, node), position) / vanishing(_without(nodes, node), node)


@dataclass(frozen=True)
class Extrapolate(Map):
    """Continue the polynomial through the cells nearest the edge.

    >>> pad([1.0, 4.0, 9.0], 2, Extrapolate(2))
    array([ 1.,  0.,  1.,  4.,  9., 16., 25.])

    With its default it equals the mode "extrapolate". A high degree magnifies noise, and the more
    so far from the edge.

    Args:
        degree: The degree of the polynomial, from 0 to 16. It passes through `degree + 1` cells.

    Raises:
        ValueError: If `degree` is outside that range.
    """

    degree: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "degree", read_degree(self.degree, "Extrapolate", 0))

    @property
    def shortest_axis(self) -> int:  # type: ignore[override]
        return self.degree + 1

    def for_coefficients(self) -> Mode | None:
        return self if self.degree > 1 else None

    def simplified(self) -> Mode:
        return self if self.degree else REPLICATE

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        nodes = [-depth for depth in range(self.degree + 1)]
        return tuple([Term(cell_at(-node), lagrange(nodes, node, k)) for node in nodes])


@dataclass(frozen=True)
class Linear(Map):
    """A rule of your own: each ghost cell is a weighted sum of the cells nearest the edge.

    >>> pad([1.0, 2.0, 4.0], (1, 0), Linear([[3, -3, 1]]))
    array([1., 1., 2., 4.])

    Ghost cell k (1, 2, ...) is `offset` plus the sum over d of `weights[k - 1][d]` times the cell
    at depth d, where the edge cell has depth 0. Both sides count from their own edge.

    Args:
        weights: One row of numbers for each ghost cell, the nearest first. Rows may differ in
            length. The width is at most the number of rows.
        offset: A number, or an array that is shaped as a fill is.

    Raises:
        TypeError: If `weights` is not rows of plain numbers.
        ValueError: If it is empty, has more than 4096 numbers, or has one that is not finite.
    """

    weights: Any
    offset: Any = 0

    fill_field: ClassVar[str] = "offset"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "weights", _read_weights(self.weights))

    @property
    def shortest_axis(self) -> int:  # type: ignore[override]
        return max([len(row) for row in self.weights])

    @property
    def has_complex_weights(self) -> bool:
        return complex in [type(weight) for row in self.weights for weight in row]

    def widest_border(self, size: int) -> int:
        return len(self.weights)

    def check_border(self, axis: int, width: int, is_after: bool) -> None:
        if isinstance(width, int) and width > len(self.weights):
            raise ValueError(
                f"Linear has weights for at most {len(self.weights)} ghost cells, but axis {axis} "
                f"is padded by {width}. Give it one row for each ghost cell"
            )

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        columns: list[Array] = [0] * self.shortest_axis
        for distance, row in enumerate(self.weights, 1):
            # 1 at this distance and 0 at any other. A comparison would not keep the dtype of `k`.
            is_here = 1 // (1 + abs(k - distance))
            for depth, weight in enumerate(row):
                columns[depth] = columns[depth] + weight * is_here
        return tuple([Term(cell_at(depth), weight) for depth, weight in enumerate(columns)])

    def share(self, k: Array, outward: int) -> float:
        return 1


def _read_weights(given: object) -> tuple[tuple[complex, ...], ...]:
    """Rows of Python numbers, which a plan can hold."""
    rows = [_items(row) for row in _items(given)]
    if not 0 < sum([len(row) for row in rows]) <= _MAX_WEIGHTS:
        raise ValueError(f"Linear takes from 1 to {_MAX_WEIGHTS} weights")
    return tuple([tuple([_read_weight(weight) for weight in row]) for row in rows])


def _items(given: object) -> Sequence[object]:
    if getattr(given, "requires_grad", False) or is_jax_tracer(given):
        raise TypeError("Linear's weights are constants, so they cannot be traced or learned")
    items = as_plain(given)
    if not isinstance(items, (list, tuple)):
        raise TypeError(
            f"Linear's weights are one row of numbers for each ghost cell, as in [[2, -1]], but "
            f"{given!r} is not a row"
        )
    return items


def _read_weight(given: Any) -> complex:
    weight = given
    if type(given) not in (int, float):
        if not isinstance(given, numbers.Complex):
            raise TypeError(f"Linear's weights must be plain numbers, but one is {given!r}")
        weight = complex(given) if given.imag else float(given.real)
    if not abs(weight) < math.inf:
        raise ValueError(f"Linear's weights must be finite, but one is {given}")
    return weight  # type: ignore[no-any-return]
