"""What all walls share: a linear condition, from which the weights of the ghost cells follow.

A wall lies half a cell outside the edge cell, or with `on_grid` on the edge cell itself. Without a
degree, each ghost cell is made from its mirror cell, which lies as far inside the wall as it lies
outside. With one, the ghost cells lie on a polynomial.
"""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from anypad._checks import check_flag
from anypad._spec.modes.base import AnyNumber, Cycle, Map, Mode, Term, cell_at
from anypad._spec.modes.copying import REFLECT, SYMMETRIC
from anypad._spec.modes.weighted import (
    Extrapolate,
    lagrange,
    lagrange_slope,
    read_degree,
    vanishing,
    vanishing_slope,
)
from anypad._symbolic import holds_now
from anypad._toolkit import is_number
from anypad._types import Array, Numeric


class Condition(NamedTuple):
    """`level * u + slope * du/dn = fill * (the wall's fill)`, where n counts cells outwards."""

    level: Numeric
    slope: Numeric
    fill: Numeric


class Fractions(NamedTuple):
    """A wall's weights before they are divided. Each part is linear in the `Condition`."""

    terms: tuple[Term, ...]
    share: Array  # The fill's.
    divisor: Array


class Wall(Map):
    on_grid: bool
    degree: int | None

    def __post_init__(self) -> None:
        """Checks the options, the usual types first, since a solver may make a wall each step."""
        super().__post_init__()
        name = type(self).__name__
        if type(self.on_grid) is not bool:
            check_flag(self.on_grid, f"{name}'s on_grid")
        if self.degree is not None:
            object.__setattr__(self, "degree", read_degree(self.degree, name, 1))
        for each in self.coefficient_fields:
            given = getattr(self, each)
            if not (type(given) in (int, float) and 0 < given < math.inf):
                object.__setattr__(self, each, _read_coefficient(given, name, each))

    def condition(self, coefficients: Mapping[str, Numeric]) -> Condition:
        """What holds on the wall, for these values of the coefficients that are operands."""
        raise NotImplementedError

    def _coefficient(self, name: str, given: Mapping[str, Numeric]) -> Array:
        """One that is an operand and is not given counts as 1, for those who ask what is read."""
        if name in given:
            return given[name]
        own = getattr(self, name)
        return own if is_number(own) else 1

    def fill_sign(self, outward: int) -> int:
        """-1 on a side where the fill is given against the outward normal."""
        return 1

    @property
    def _first_depth(self) -> int:
        """The depth of the nearest cell that its polynomial passes through."""
        return 0

    @property
    def shortest_axis(self) -> int:  # type: ignore[override]
        return 1 if self.degree is None else self.degree + self._first_depth

    def widest_border(self, size: int) -> int | None:
        if self.degree is not None:
            return None
        return size - 1 if self.on_grid else size

    def for_profile(self, size: int) -> Mode:
        degree = self.degree or 1
        if degree > 1 and holds_now(size <= degree):  # The wall takes the place of one cell.
            return Extrapolate(degree - 1)
        return Extrapolate(degree)

    def mirror(self, size: int) -> Cycle:
        return (REFLECT if self.on_grid else SYMMETRIC).cycle(size)

    def cells_to_mirror(self, k: Array) -> Array:
        return 2 * k if self.on_grid else 2 * k - 1

    def fractions(self, size: int, k: Array, condition: Condition) -> Fractions:
        if self.degree is not None:
            return self._on_polynomial(self.degree, k, condition)
        level, slope, fill = condition
        gap = self.cells_to_mirror(k)
        if not self.on_grid:
            term = Term(self.mirror(size), 2 * slope - level * gap)
            return Fractions((term,), 2 * fill * gap, 2 * slope + level * gap)
        terms = Term(self.mirror(size), slope), Term(cell_at(0), -level * gap)
        return Fractions(terms, fill * gap, slope)

    def _on_polynomial(self, degree: int, k: Array, condition: Condition) -> Fractions:
        """The polynomial through the nearest cells, plus a multiple of the one that is zero there.

        The condition decides the multiple. The wall is at position 0.
        """
        level, slope, fill = condition
        inset = 0.0 if self.on_grid else 0.5  # From the wall to the edge cell.
        depths = range(self._first_depth, self._first_depth + degree)
        nodes = [-depth - inset for depth in depths]
        ghost = k - inset
        scale = vanishing_slope(nodes, 0)  # So that the vanishing one has a slope of 1 on the wall.
        excess = vanishing(nodes, ghost) / scale
        divisor = level * (vanishing(nodes, 0) / scale) + slope
        terms = []
        for depth, node in zip(depths, nodes, strict=True):
            on_wall = level * lagrange(nodes, node, 0) + slope * lagrange_slope(nodes, node, 0)
            weight = lagrange(nodes, node, ghost) * divisor - excess * on_wall
            terms.append(Term(cell_at(depth), weight))
        return Fractions(tuple(terms), fill * excess, divisor)

    def weights(
        self, size: int, k: Array, outward: int, coefficients: Mapping[str, Numeric]
    ) -> list[Array]:
        """The weight of each term, and then the fill's."""
        terms, share, divisor = self.fractions(size, k, self.condition(coefficients))
        signed = share if self.fill_sign(outward) == 1 else -share
        return [weight / divisor for weight in (*[term.weight for term in terms], signed)]

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        terms, _, divisor = self.fractions(size, k, self.condition({}))
        return tuple([Term(cycle, weight / divisor) for cycle, weight in terms])

    def check_coefficients(self, width: int, values: Mapping[str, Numeric]) -> None:
        """Raises if it refuses these numbers or NumPy arrays. One that is unknown is left out."""
        name = type(self).__name__
        for each, given in values.items():
            if not np.isfinite(given).all():
                raise ValueError(f"{name}'s {each} must be finite, but got {given}")
            if each == "spacing" and not np.all((np.real(given) > 0) & (np.imag(given) == 0)):
                raise ValueError(f"{name}'s spacing must be positive, but got {given}")


def _read_coefficient(given: object, owner: str, name: str) -> object:
    """A number becomes a Python number, since NumPy's would widen float32 weights.

    An array is checked with the other operands, when it is used.
    """
    if given is ... or type(given) is AnyNumber:
        return given
    if not isinstance(given, numbers.Complex):
        if not (
            isinstance(given, (list, tuple, Mapping))
            or hasattr(given, "shape")
            or hasattr(given, "units")
        ):
            raise TypeError(f"{owner}'s {name} must be a number or an array, but got {given!r}")
        return given
    number: Any = given
    if type(number) not in (int, float):
        number = complex(given) if given.imag else float(given.real)
    if name == "spacing" and (isinstance(number, complex) or not 0 < number < math.inf):
        raise ValueError(f"{owner}'s spacing must be positive, but got {given}")
    if not abs(number) < math.inf:
        raise ValueError(f"{owner}'s {name} must be finite, but got {given}")
    return number
