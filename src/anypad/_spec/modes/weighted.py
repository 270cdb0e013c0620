"""The boundaries that are weighted sums of a few cells."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, ClassVar

from anypad._spec.modes.base import Map, Term
from anypad._spec.modes.copying import REFLECT, SYMMETRIC
from anypad._spec.modes.cycles import cell_at
from anypad._types import Array


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Antisymmetric(Map):
    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        is_narrow = width is not None and width <= size
        sign = -1 if is_narrow else 2 * ((k - 1) // size % 2) - 1
        return (Term(SYMMETRIC.cycle(size), sign),)


@dataclass(frozen=True)
class Extrapolate(Map):
    shortest_axis: ClassVar[int] = 2

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return Term(cell_at(0), k + 1), Term(cell_at(1), -k)


@dataclass(frozen=True)
class Dirichlet(Map):
    """Hold `value` on a wall half a cell outside the edge cell.

    >>> pad([2.0, 3.0, 7.0, 20.0], (3, 0), Dirichlet(1))
    array([-5., -1.,  0.,  2.,  3.,  7., 20.])
    """

    value: Any

    fill_field: ClassVar[str] = "value"

    def widest_border(self, size: int) -> int:
        return size

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return (Term(SYMMETRIC.cycle(size), -1),)

    def share(self, k: Array, outward: int) -> float:
        return 2


@dataclass(frozen=True)
class Neumann(Map):
    """Hold `slope`, along increasing index, on a wall half a cell outside the edge cell.

    >>> pad([2.0, 3.0, 7.0, 20.0], (3, 0), Neumann(2))
    array([-3., -3.,  0.,  2.,  3.,  7., 20.])
    """

    slope: Any
    spacing: float = 1

    fill_field: ClassVar[str] = "slope"

    def __post_init__(self) -> None:
        if not isinstance(self.spacing, numbers.Real):
            raise TypeError(f"Neumann's spacing must be a real number, but got {self.spacing!r}")
        if not 0 < self.spacing < math.inf:
            raise ValueError(f"Neumann's spacing must be positive, but got {self.spacing}")

    def widest_border(self, size: int) -> int:
        return size

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return (Term(SYMMETRIC.cycle(size)),)

    def share(self, k: Array, outward: int) -> Array:
        return (2 * k - 1) * (outward * float(self.spacing))
