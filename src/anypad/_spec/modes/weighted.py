"""The boundaries that continue the data by a weighted sum of a few cells."""

from typing import ClassVar

from anypad._spec.modes.base import Map, Term
from anypad._spec.modes.copying import REFLECT, SYMMETRIC
from anypad._spec.modes.cycles import cell_at
from anypad._types import Array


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
    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        is_narrow = width is not None and width <= size
        sign = -1 if is_narrow else 2 * ((k - 1) // size % 2) - 1
        return (Term(SYMMETRIC.cycle(size), sign),)


class Extrapolate(Map):
    shortest_axis: ClassVar[int] = 2

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return Term(cell_at(0), k + 1), Term(cell_at(1), -k)
