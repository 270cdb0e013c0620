"""The weights of walls whose coefficients are numbers that may change from call to call.

A wall's numerators and divisors are linear in its condition. So all the weights of a job are one
product of a matrix with those conditions, and one division.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from anypad._spec.modes.conditions import Condition, Wall
from anypad._spec.plan import Border
from anypad._types import Numeric

_PARTS = 3  # Of a condition.
_NUMERATORS, _DIVISORS = 0, 1


class WallWeights:
    """One flat table. For each border it has a row for each term and the fill, by distance."""

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self._starts: dict[tuple[Border, int], int] = {}
        self._walls: list[tuple[Wall, Mapping[str, int]]] = []
        # By numerator or divisor, by entry of the table, and by part of each wall's condition.
        self._matrix = np.zeros((2, 0, 0))
        self._latest: tuple[object, np.ndarray] = None, np.zeros(0)

    def __bool__(self) -> bool:
        return bool(self._walls)

    def start_of(self, border: Border, places: Mapping[str, int]) -> int:
        """Where a border's rows begin. `places` says which operand each coefficient is."""
        wall = border.mode
        assert isinstance(wall, Wall)
        if (wall, places) not in self._walls:
            self._walls.append((wall, places))
            self._matrix = np.pad(self._matrix, [(0, 0), (0, 0), (0, _PARTS)])
            self._used = itemgetter(*[i for _, each in self._walls for i in each.values()])
        number = self._walls.index((wall, places))
        if (border, number) not in self._starts:
            self._starts[border, number] = self._matrix.shape[1]
            rows = _fractions(wall, border)
            beside = _PARTS * number, _PARTS * (len(self._walls) - 1 - number)
            self._matrix = np.hstack([self._matrix, np.pad(rows, [(0, 0), (0, 0), beside])])
        return self._starts[border, number]

    def table(self, operands: Sequence[Numeric]) -> np.ndarray:
        """The same array as at the last call, if the coefficients are the same."""
        used, (known, table) = self._used(operands), self._latest
        if used != known:
            conditions: list[Numeric] = []
            for wall, places in self._walls:
                conditions += wall.condition({name: operands[i] for name, i in places.items()})
            both = self._matrix.dot(conditions)
            table = (both[_NUMERATORS] / both[_DIVISORS]).astype(self.dtype, copy=False)
            self._latest = used, table
        return table


def _fractions(wall: Wall, border: Border) -> np.ndarray:
    """What each part of the condition adds to each numerator and divisor."""
    k, columns = np.arange(1.0, border.width + 1), []
    for unit in np.eye(_PARTS).tolist():
        terms, share, divisor = wall.fractions(border.size, k, Condition(*unit))
        numerators = [*[term.weight for term in terms], share * wall.fill_sign(border.outward)]
        rows = np.broadcast_arrays(*numerators, *[divisor] * len(numerators), k)[:-1]
        columns.append(np.reshape(rows, (2, -1)))
    return np.stack(columns, -1)
