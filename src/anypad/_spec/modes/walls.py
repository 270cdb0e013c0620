"""The walls of a solver."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from anypad._spec.modes.base import Choices, Term
from anypad._spec.modes.conditions import Condition, Fractions, Wall
from anypad._symbolic import holds_now, minimum
from anypad._toolkit import is_number
from anypad._types import Array, Numeric


@dataclass(frozen=True)
class Dirichlet(Wall):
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
        degree: If given, the ghost cells lie on the polynomial of this degree that has the value,
            and passes through the `degree` nearest cells, at any width. On the grid, those are the
            nearest after the edge cell.
    """

    value: Any
    on_grid: bool = field(default=False, kw_only=True)
    degree: int | None = field(default=None, kw_only=True)

    fill_field: ClassVar[str] = "value"
    fill_per_level: ClassVar[int] = 1

    @property
    def _first_depth(self) -> int:
        return 1 if self.on_grid else 0

    def condition(self, coefficients: Mapping[str, Numeric]) -> Condition:
        return Condition(level=1, slope=0, fill=1)

    def fractions(self, size: int, k: Array, condition: Condition) -> Fractions:
        if self.degree is None:
            return Fractions((Term(self.mirror(size), -1),), share=2, divisor=1)
        return super().fractions(size, k, condition)


@dataclass(frozen=True)
class Neumann(Wall):
    """A wall at which the field has a given slope. A slope of 0 insulates.

    >>> pad([2.0, 3.0, 7.0, 20.0], (3, 0), Neumann(2))
    array([-3., -3.,  0.,  2.,  3.,  7., 20.])

    Args:
        slope: The derivative along increasing index, on either side: a number or an array.
        spacing: The distance between two cells: a number or an array.
        on_grid: False puts the wall half a cell outside the edge cell, as on a grid of cell
            centres. True puts it on the edge cell, as on a grid of nodes.
        degree: If given, the ghost cells lie on the polynomial of this degree that has the slope,
            and passes through the `degree` nearest cells.

    Raises:
        ValueError: If `spacing` is not positive.
    """

    slope: Any
    spacing: Any = 1
    on_grid: bool = field(default=False, kw_only=True)
    degree: int | None = field(default=None, kw_only=True)

    fill_field: ClassVar[str] = "slope"
    fill_per_level: ClassVar[int] = 0
    coefficient_fields: ClassVar[dict[str, Choices]] = {"spacing": (1,)}

    def fill_sign(self, outward: int) -> int:
        return outward

    def condition(self, coefficients: Mapping[str, Numeric]) -> Condition:
        return Condition(level=0, slope=1, fill=self._coefficient("spacing", coefficients))

    def fractions(self, size: int, k: Array, condition: Condition) -> Fractions:
        if self.degree is not None:
            return super().fractions(size, k, condition)
        _, slope, fill = condition
        return Fractions((Term(self.mirror(size), slope),), fill * self.cells_to_mirror(k), slope)


@dataclass(frozen=True)
class Robin(Wall):
    """A wall at which `a * u + b * du/dn = value`, where n points outward on both sides.

    >>> pad([3.0, 5.0, 9.0], 1, Robin(2, 3, 4))
    array([2.5, 3. , 5. , 9. , 5.5])

    A wall that loses heat to air at temperature T, with transfer coefficient h and conductivity c,
    is `Robin(h, c, h * T, spacing)`. Each of the four may be a number or an array.

    Args:
        a: The coefficient of the field, real or complex.
        b: The coefficient of its outward derivative, real or complex.
        value: The right-hand side.
        spacing: The distance between two cells.
        on_grid: False puts the wall half a cell outside the edge cell, as on a grid of cell
            centres. True puts it on the edge cell, as on a grid of nodes.
        degree: If given, the ghost cells lie on the polynomial of this degree that meets the
            condition, and passes through the `degree` nearest cells.

    Raises:
        ValueError: If `spacing` is not positive, or the coefficients give a ghost cell a zero
            divisor.
    """

    a: Any
    b: Any
    value: Any
    spacing: Any = 1
    on_grid: bool = field(default=False, kw_only=True)
    degree: int | None = field(default=None, kw_only=True)

    fill_field: ClassVar[str] = "value"
    coefficient_fields: ClassVar[dict[str, Choices]] = {"a": (), "b": (), "spacing": (1,)}

    def __post_init__(self) -> None:
        super().__post_init__()
        a, b = self.a, self.b
        if type(a) in (int, float) and type(b) in (int, float) and a >= 0 and b > 0:
            return
        if is_number(b) and b == 0:
            if is_number(a) and a == 0:
                raise ValueError(
                    "Robin's a and b are both zero, so its ghost cells have a zero divisor"
                )
            if self.on_grid:
                raise ValueError(
                    "on the grid Robin divides by b, which is zero. Such a wall holds a value: "
                    "use Dirichlet(value / a, on_grid=True)"
                )
        self.check_border(axis=0, width=1, is_after=True)

    @property
    def fill_per_level(self) -> Numeric:
        return self.a

    @property
    def has_complex_weights(self) -> bool:
        return isinstance(self.a, complex) or isinstance(self.b, complex)

    def condition(self, coefficients: Mapping[str, Numeric]) -> Condition:
        spacing = self._coefficient("spacing", coefficients)
        a, b = self._coefficient("a", coefficients), self._coefficient("b", coefficients)
        return Condition(level=a * spacing, slope=b, fill=spacing)

    def _singular_distance(self) -> int | None:
        """The first k whose divisor is zero, to rounding, if no coefficient is an operand."""
        if self.on_grid or self.coefficients or self.a == 0:
            return None
        level, slope, _ = self.condition({})
        if self.degree is not None:
            part = self._on_polynomial(self.degree, 1, Condition(level, 0, 0)).divisor
            return 1 if abs(part + slope) <= 1e-12 * abs(slope) else None
        k = 0.5 - slope / self.a / self.spacing
        real = k.real if isinstance(k, complex) else k
        if not 0.5 < real < 2.0**62:
            return None
        return round(real) if abs(k - round(real)) <= 1e-12 * real else None

    def check_border(self, axis: int, width: int, is_after: bool) -> None:
        k = self._singular_distance()
        if k is not None and holds_now(width >= k):
            raise _zero_divisor(k, self.a, self.b, self.spacing)

    def check_coefficients(self, width: int, values: Mapping[str, Numeric]) -> None:
        are_all_known = values.keys() == self.coefficients.keys()
        if are_all_known and all(map(is_number, values.values())):
            # The usual signs give no zero divisor, and save making a wall at each call.
            if not (values.get("a", -1).real >= 0 and values.get("b", -1).real > 0):
                self.with_operands(values).check_border(axis=0, width=width, is_after=True)
            return
        super().check_coefficients(width, values)
        if are_all_known:
            self._check_divisors(width, values)

    def _check_divisors(self, width: int, values: Mapping[str, Numeric]) -> None:
        """Raises if a divisor is zero, to the coefficients' rounding, anywhere on the wall."""
        given = np.broadcast_arrays(*[self._coefficient(n, values) for n in ("a", "b", "spacing")])
        a, b, spacing = [each.ravel().astype(complex) for each in given]
        distances = 1 if self.degree or self.on_grid else width  # Those have one divisor for all.
        k = np.arange(1, distances + 1)[:, None]
        by_level = self.fractions(2, k, Condition(level=a * spacing, slope=0, fill=0)).divisor
        by_slope = self.fractions(2, k, Condition(level=0, slope=b, fill=0)).divisor
        inexact = [np.finfo(each.dtype).eps for each in given if each.dtype.kind in "fc"]
        rounding = min(1e-6, 4 * float(max(inexact, default=0))) * abs(by_slope)
        zeros = np.argwhere(np.atleast_2d(abs(by_level + by_slope) <= rounding))
        if len(zeros):
            row, place = zeros[0]
            raise _zero_divisor(row + 1, *[each.flat[place] for each in given])

    def widest_border(self, size: int) -> int | None:
        k = self._singular_distance()
        return super().widest_border(size) if k is None else minimum(size, k - 1)

    def fractions(self, size: int, k: Array, condition: Condition) -> Fractions:
        singular = None if self.degree else self._singular_distance()
        if singular is not None:  # A tracer's spare cells may lie there, and must be finite.
            k = k + 1 // (1 + abs(k - singular))  # Adds 1 there alone, with no branch.
        return super().fractions(size, k, condition)


def _zero_divisor(k: int, a: object, b: object, spacing: object) -> ValueError:
    return ValueError(
        f"Robin's ghost cell {k} has a zero divisor, for a={a}, b={b} and spacing={spacing}. Note "
        "that n points outward on both sides, so a and b usually have the same sign. On the grid, "
        "b cannot be zero"
    )
