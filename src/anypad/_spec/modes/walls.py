"""The walls of a solver, each accurate to second order.

A wall lies half a cell outside the edge cell, or with `on_grid` on the edge cell itself. Each
ghost cell is made from its mirror cell, which lies as far inside the wall as it lies outside.
"""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, ClassVar

from anypad._checks import check_flag
from anypad._spec.modes.base import Map, Mode, Term
from anypad._spec.modes.copying import REFLECT, SYMMETRIC
from anypad._spec.modes.cycles import Cycle, cell_at
from anypad._spec.modes.weighted import Extrapolate
from anypad._symbolic import holds_now, minimum
from anypad._types import Array


class _Wall(Map):
    def __post_init__(self) -> None:
        """Checks the options, the usual types first, since a solver may make a wall each step."""
        super().__post_init__()
        on_grid, spacing = self.on_grid, getattr(self, "spacing", 1)  # type: ignore[attr-defined]
        if type(on_grid) is bool and type(spacing) in (int, float) and 0 < spacing < math.inf:
            return
        name = type(self).__name__
        check_flag(on_grid, f"{name}'s on_grid")
        if not isinstance(spacing, numbers.Real):
            raise TypeError(
                f"{name}'s spacing must be a real number, such as float(dx), but got {spacing!r}"
            )
        if not 0 < float(spacing) < math.inf:
            raise ValueError(f"{name}'s spacing must be positive, but got {spacing}")

    @property
    def _is_on_grid(self) -> bool:
        return self.on_grid  # type: ignore[attr-defined, no-any-return]

    @property
    def for_profile(self) -> Mode:
        return Extrapolate()

    def widest_border(self, size: int) -> int:
        return size - 1 if self._is_on_grid else size

    def mirror(self, size: int) -> Cycle:
        return (REFLECT if self._is_on_grid else SYMMETRIC).cycle(size)

    def cells_to_mirror(self, k: Array) -> Array:
        return 2 * k if self._is_on_grid else 2 * k - 1


@dataclass(frozen=True)
class Dirichlet(_Wall):
    """A wall at which the field has a given value.

    >>> pad([2.0, 3.0, 7.0, 20.0], (3, 0), Dirichlet(1))
    array([-5., -1.,  0.,  2.,  3.,  7., 20.])

    Each ghost cell is `2 * value` minus its mirror cell. The width is at most the length of the
    axis.

    Args:
        value: The value on the wall: a number, or an array with a profile along it.
        on_grid: False puts the wall half a cell outside the edge cell, as on a grid of cell
            centres. True puts it on the edge cell, as on a grid of nodes. Padding never changes the
            data, so set that cell to `value` yourself.
    """

    value: Any
    on_grid: bool = field(default=False, kw_only=True)

    fill_field: ClassVar[str] = "value"
    fill_per_level: ClassVar[int] = 1

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return (Term(self.mirror(size), -1),)

    def share(self, k: Array, outward: int) -> float:
        return 2


@dataclass(frozen=True)
class Neumann(_Wall):
    """A wall at which the field has a given slope. A slope of 0 insulates.

    >>> pad([2.0, 3.0, 7.0, 20.0], (3, 0), Neumann(2))
    array([-3., -3.,  0.,  2.,  3.,  7., 20.])

    Args:
        slope: The derivative along increasing index, on either side: a number or an array.
        spacing: The distance between two cells.
        on_grid: False puts the wall half a cell outside the edge cell, as on a grid of cell
            centres. True puts it on the edge cell, as on a grid of nodes.

    Raises:
        ValueError: If `spacing` is not positive.
    """

    slope: Any
    spacing: float = 1
    on_grid: bool = field(default=False, kw_only=True)

    fill_field: ClassVar[str] = "slope"
    fill_per_level: ClassVar[int] = 0

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return (Term(self.mirror(size)),)

    def share(self, k: Array, outward: int) -> Array:
        return self.cells_to_mirror(k) * (outward * float(self.spacing))


@dataclass(frozen=True)
class Robin(_Wall):
    """A wall at which `a * u + b * du/dn = value`, where n points outward on both sides.

    >>> pad([3.0, 5.0, 9.0], 1, Robin(2, 3, 4))
    array([2.5, 3. , 5. , 9. , 5.5])

    A wall that loses heat to air at temperature T, with transfer coefficient h and conductivity c,
    is `Robin(h, c, h * T, spacing)`.

    Args:
        a: The coefficient of the field: a real or complex number.
        b: The coefficient of its outward derivative: a real or complex number.
        value: The right-hand side: a number or an array.
        spacing: The distance between two cells.
        on_grid: False puts the wall half a cell outside the edge cell, as on a grid of cell
            centres. True puts it on the edge cell, as on a grid of nodes.

    Raises:
        ValueError: If `spacing` is not positive, or the coefficients give a ghost cell a zero
            divisor.
    """

    a: complex
    b: complex
    value: Any
    spacing: float = 1
    on_grid: bool = field(default=False, kw_only=True)

    fill_field: ClassVar[str] = "value"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("a", "b"):
            object.__setattr__(self, name, _read_coefficient(getattr(self, name), name))
        if self.b == 0 and (self.on_grid or self.a == 0):
            raise ValueError(
                "Robin's a and b are both zero, so its ghost cells have a zero divisor"
                if self.a == 0
                else "on the grid Robin divides by b, which is zero. Such a wall holds a value: "
                "use Dirichlet(value / a, on_grid=True)"
            )
        self.check_border(0, 1, True)

    @property
    def fill_per_level(self) -> complex:
        return self.a

    @property
    def has_complex_weights(self) -> bool:
        return isinstance(self.a, complex) or isinstance(self.b, complex)

    def _singular_distance(self) -> int | None:
        """The k at which the divisor is zero, to rounding."""
        if self.on_grid or self.a == 0:
            return None
        k = 0.5 - self.b / self.a / self.spacing
        real = k.real if isinstance(k, complex) else k
        if not 0.5 < real < 2.0**62:
            return None
        return round(real) if abs(k - round(real)) <= 1e-12 * real else None

    def check_border(self, axis: int, width: int, is_after: bool) -> None:
        k = self._singular_distance()
        if k is not None and holds_now(width >= k):
            raise ValueError(
                f"Robin's ghost cell {k} has a zero divisor, 2 * b + {2 * k - 1} * a * spacing, "
                f"for a={self.a}, b={self.b} and spacing={self.spacing}. Note that n points "
                "outward on both sides, so a and b usually have the same sign"
            )

    def widest_border(self, size: int) -> int:
        k = self._singular_distance()
        return super().widest_border(size) if k is None else minimum(size, k - 1)

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        if self.on_grid:
            return Term(self.mirror(size)), Term(cell_at(0), self.share(k, 1) * -self.a)
        gap = self.cells_to_mirror(k) * float(self.spacing)
        return (Term(self.mirror(size), (2 * self.b - self.a * gap) / self._divisor(k)),)

    def share(self, k: Array, outward: int) -> Array:
        gap = self.cells_to_mirror(k) * float(self.spacing)
        return gap / self.b if self.on_grid else 2 * gap / self._divisor(k)

    def _divisor(self, k: Array) -> Array:
        singular = self._singular_distance()
        if singular is not None:  # A tracer's spare cells may lie there, and must be finite.
            k = k + 1 // (1 + abs(k - singular))
        return 2 * self.b + self.a * (self.cells_to_mirror(k) * float(self.spacing))


def _read_coefficient(given: Any, name: str) -> complex:
    """One of Robin's coefficients as a Python number. NumPy's would widen float32 weights."""
    if type(given) not in (int, float):
        if not isinstance(given, numbers.Complex):
            raise TypeError(
                f"Robin's {name} must be a number, but got {given!r}. "
                "Only its value may be an array"
            )
        given = complex(given) if given.imag else float(given.real)
    if not abs(given) < math.inf:
        raise ValueError(f"Robin's {name} must be finite, but got {given}")
    return given  # type: ignore[no-any-return]
