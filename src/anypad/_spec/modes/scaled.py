"""The boundaries that repeat the data times a factor: slip walls, Bloch waves, pressure drops."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from anypad._checks import check_depth, check_flag
from anypad._spec.modes.base import SIGNS, Copying, Cycle, Mode, Scaled
from anypad._spec.modes.copying import CIRCULAR, CIRCULAR_ON_GRID, REFLECT, SYMMETRIC
from anypad._symbolic import is_compiling

_PYTHON_NUMBERS = bool, int, float, complex


def read_factor(mode: Scaled) -> None:
    """Checks the factor of a new mode, if it lies in host memory. A sign becomes an int."""
    name = str(mode.factor_field)
    factor = getattr(mode, name)
    if isinstance(factor, np.generic) or (type(factor) is np.ndarray and factor.ndim == 0):
        factor = factor.item()
    if factor is None or isinstance(factor, str):
        raise ValueError(
            f"{type(mode).__name__}'s {name} must be a number or an array, but got {factor!r}"
        )
    if isinstance(factor, numbers.Rational) or type(factor) in _PYTHON_NUMBERS:
        # Circular's 1.0 stays an operand, since it may be where a search or a descent starts.
        if (isinstance(mode, Signed) or isinstance(factor, int)) and factor in SIGNS:
            object.__setattr__(mode, name, 1 if factor == 1 else -1)
        elif not is_compiling():
            mode.check_factor(np.asarray(factor + 0.0))
    elif isinstance(factor, (list, tuple, np.ndarray)) and not is_compiling():
        check_depth(factor, f"{type(mode).__name__}'s {name}")
        mode.check_factor(np.asarray(factor))


class Signed(Scaled):
    """A scaled mode whose factor is a field named `sign`, with the values 1 and -1."""

    factor_field: ClassVar[str] = "sign"

    def __post_init__(self) -> None:
        super().__post_init__()
        read_factor(self)

    @property
    def only_copies(self) -> bool:
        return self.has_sign(1)

    @property
    def arithmetic(self) -> tuple[str, str]:
        return "multiplies its cells by a sign", "use sign=1 if the field is a scalar"

    def check_factor(self, values: np.ndarray) -> None:
        is_wrong = (values != 1) & (values != -1)
        if is_wrong.any():
            raise ValueError(
                f"{type(self).__name__}'s sign must be 1 or -1, but got {values[is_wrong][0]}"
            )


@dataclass(frozen=True)
class Symmetric(Signed):
    """Mirror about a wall half a cell outside the edge cell, times `sign` at each reflection.

    One sign per component of a velocity gives a slip wall:

    >>> pad([[1.0, 2.0], [3.0, 4.0]], {1: 1}, Symmetric(np.array([[1], [-1]])))
    array([[ 1.,  1.,  2.,  2.],
           [-3.,  3.,  4., -4.]])

    Args:
        sign: 1 or -1, or an array of them that broadcasts against the border, such as one per
            channel. Any but 1 needs floating-point data.

    Raises:
        ValueError: If a sign is neither 1 nor -1.
    """

    sign: Any = 1

    def simplified(self) -> Mode:
        return SYMMETRIC if self.only_copies else self

    def cycle(self, size: int) -> Cycle:
        return SYMMETRIC.cycle(size)

    def cells_per_crossing(self, size: int) -> int:
        return size


@dataclass(frozen=True)
class Reflect(Signed):
    """Mirror about the edge cell, times `sign` at each reflection.

    >>> pad([0.0, 3.0, 7.0, 20.0], (3, 0), Reflect(-1))
    array([-20.,  -7.,  -3.,   0.,   3.,   7.,  20.])

    Args:
        sign: 1 or -1, or an array of them that broadcasts against the border, such as one per
            channel. Any but 1 needs floating-point data.

    Raises:
        ValueError: If a sign is neither 1 nor -1.
    """

    sign: Any = 1

    shortest_axis: ClassVar[int] = 2

    def simplified(self) -> Mode:
        return REFLECT if self.only_copies else self

    def cycle(self, size: int) -> Cycle:
        return REFLECT.cycle(size)

    def cells_per_crossing(self, size: int) -> int:
        return size - 1


@dataclass(frozen=True)
class Circular(Scaled):
    """Wrap round so that `u[i + n] = factor * u[i] + offset`, on an axis of length n.

    >>> pad([3.0, 5.0, 9.0], (1, 4), Circular(offset=10))
    array([-1.,  3.,  5.,  9., 13., 15., 19., 23.])
    >>> pad([0, 1, 2, 3, 0], 1, Circular(on_grid=True))
    array([3, 0, 1, 2, 3, 0, 1])

    Args:
        factor: What each period is multiplied by: a number or an array. -1 is an antiperiodic
            boundary. A complex factor is a Bloch phase, and needs complex data.
        offset: What each period adds, such as the drop in pressure along a channel: a number or an
            array.
        on_grid: True if the last cell lies one period after the first, as 360 degrees does after 0.
            The period is then n - 1.

    Raises:
        ValueError: If a factor is zero or not finite.
    """

    factor: Any = 1
    offset: Any = 0
    on_grid: bool = field(default=False, kw_only=True)

    fill_field: ClassVar[str] = "offset"
    factor_field: ClassVar[str] = "factor"
    is_periodic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        read_factor(self)
        check_flag(self.on_grid, "Circular's on_grid")

    @property
    def _plain(self) -> Copying:
        return CIRCULAR_ON_GRID if self.on_grid else CIRCULAR

    @property
    def shortest_axis(self) -> int:  # type: ignore[override]
        return self._plain.shortest_axis

    @property
    def name(self) -> str:
        return "antiperiodic" if self.has_sign(-1) else "circular"

    @property
    def arithmetic(self) -> tuple[str, str]:
        return "applies a factor and an offset", "use the plain mode 'circular'"

    @property
    def wraps(self) -> bool:
        """True for a factor of modulus 1 and no offset, where the adjoint undoes a crossing."""
        are_numbers = all(isinstance(n, numbers.Complex) for n in (self.factor, self.offset))
        is_phase = are_numbers and math.isclose(abs(self.factor), 1) and self.offset == 0
        return is_phase and self._plain.wraps

    def simplified(self) -> Mode:
        has_offset = type(self.offset) is not int or self.offset != 0
        return self._plain if self.has_sign(1) and not has_offset else self

    def cycle(self, size: int) -> Cycle:
        return self._plain.cycle(size)

    def cells_per_crossing(self, size: int) -> int:
        return size - 1 if self.on_grid else size

    def check_factor(self, values: np.ndarray) -> None:
        is_wrong = (values == 0) | ~np.isfinite(values)
        if is_wrong.any():
            raise ValueError(
                f"Circular's factor must be finite and not zero, since the cells before the data "
                f"are divided by it, but got {values[is_wrong][0]}"
            )
