"""The boundary that crosses the pole of a latitude-longitude grid."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from anypad._modes.base import Map, Term
from anypad._modes.copying import REFLECT, SYMMETRIC
from anypad._types import Array, AxisName


@dataclass(frozen=True)
class Pole(Map):
    """Mirror the rows next to the pole, read half a turn round `longitude_axis`.

    `on_grid` says that the grid holds the pole itself. `sign` is -1 for wind components.

    >>> pad([[1, 2, 3, 4], [5, 6, 7, 8]], {0: (1, 0)}, Pole(1))
    array([[3, 4, 1, 2],
           [1, 2, 3, 4],
           [5, 6, 7, 8]])
    """

    longitude_axis: AxisName
    _: KW_ONLY
    on_grid: bool = False
    sign: int = 1

    def __post_init__(self) -> None:
        if self.sign not in (1, -1):
            raise ValueError(f"Pole's sign must be 1 or -1, but got {self.sign!r}")
        if self.on_grid not in (True, False):
            raise TypeError(f"Pole's on_grid must be True or False, but got {self.on_grid!r}")

    @property
    def takes(self) -> Literal["anything", "floats"]:
        return "anything" if self.sign == 1 else "floats"

    def widest_border(self, size: int) -> int:
        return size - 1 if self.on_grid else size

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        mirror = REFLECT if self.on_grid else SYMMETRIC
        return (Term(mirror.cycle(size), None if self.sign == 1 else -1),)
