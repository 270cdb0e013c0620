"""The kinds of boundary. Engines and backends know these kinds, and no single mode.

A mode sees one side of one axis, from the edge. *Depth* counts data cells inwards, from 0 at the
edge cell. `k` counts border cells outwards, from 1; it is an array, so that a definition serves
the whole border at once, in any library.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from anypad._toolkit import DType, Toolkit
from anypad._types import Array


class Run(NamedTuple):
    """`length` consecutive cells that read `source`, `source + step`, ..."""

    source: int
    step: int
    length: int

    def last(self) -> int:
        return self.source + self.step * (self.length - 1)

    def span(self) -> tuple[int, int]:
        """The range of sources, as for a slice."""
        return (self.last(), self.source + 1) if self.step < 0 else (self.source, self.last() + 1)


# The depths that cells k = 1, 2, ... read. It repeats for as far as the border goes.
Cycle: TypeAlias = tuple[Run, ...]


class Term(NamedTuple):
    """Each border cell gets the cell that the cycle names, times a weight (None copies bits)."""

    cycle: Cycle
    weight: Array | float | None = None


@dataclass(frozen=True)
class Mode:
    """A boundary."""

    shortest_axis: ClassVar[int] = 1
    is_flat: ClassVar[bool] = False  # True if the border is the same at every distance.
    fill_field: ClassVar[str | None] = None  # The field that is an operand rather than geometry.

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def takes(self) -> Literal["anything", "numbers", "floats"]:
        """The dtypes that it is defined for. Those that take anything only copy."""
        return "floats"

    @property
    def is_linear(self) -> bool:
        """True if it is linear in the data once its fill is zero, and so has an adjoint."""
        return True

    @property
    def fill(self) -> Any:
        return getattr(self, self.fill_field) if self.fill_field else None

    def with_fill(self, fill: Any) -> Self:
        return dataclasses.replace(self, **{self.fill_field: fill}) if self.fill_field else self

    def widest_border(self, size: int) -> int | None:
        return None


@dataclass(frozen=True)
class Map(Mode):
    """Each border cell is a sum of terms, plus a share of the fill."""

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        """`width` allows simpler terms for a narrow border. None asks for those of any width."""
        raise NotImplementedError

    def share(self, k: Array, outward: int) -> Array | float | None:
        """The fill's coefficient. `outward` is -1 before the data and 1 after it."""
        return None


@dataclass(frozen=True)
class Copy(Map):
    """A map that copies one cell, bit for bit."""

    @property
    def takes(self) -> Literal["anything"]:
        return "anything"

    def cycle(self, size: int) -> Cycle:
        raise NotImplementedError

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return (Term(self.cycle(size)),)


@dataclass(frozen=True)
class Reduction(Mode):
    """The border follows from a summary of the cells nearest the edge."""

    @property
    def takes(self) -> Literal["numbers", "floats"]:
        return "numbers"

    def depth(self, size: int) -> int:
        """How many cells are summarised."""
        raise NotImplementedError

    def sorts(self, dtype: DType) -> bool:
        """True if the summary needs all the cells at once, and cannot be made from parts."""
        return False

    def summarise(self, kit: Toolkit, cells: Array, axis: int) -> Array:
        """One cell along `axis`."""
        return cells

    def extend(self, kit: Toolkit, summary: Array, width: int, k: Array, fill: Array) -> Array:
        """The border cells `k`. A flat border is its summary, and needs none."""
        raise NotImplementedError

    def weight(self, size: int, width: int, k: Array) -> Array | float:
        """If it is linear, the derivative of border cell `k` by each summarised cell."""
        raise NotImplementedError
