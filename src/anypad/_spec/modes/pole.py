"""The boundary that crosses the pole of a latitude-longitude grid."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

from anypad._spec.modes.base import Across, Map, Mode, Term
from anypad._spec.modes.copying import CIRCULAR, REFLECT, SYMMETRIC
from anypad._spec.modes.cycles import Run
from anypad._symbolic import holds_now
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

    wraps: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.sign not in (1, -1):
            raise ValueError(f"Pole's sign must be 1 or -1, but got {self.sign!r}")
        if self.on_grid not in (True, False):
            raise TypeError(f"Pole's on_grid must be True or False, but got {self.on_grid!r}")

    @property
    def only_copies(self) -> bool:
        return self.sign == 1

    def widest_border(self, size: int) -> int:
        return size - 1 if self.on_grid else size

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        mirror = REFLECT if self.on_grid else SYMMETRIC
        return (Term(mirror.cycle(size), 1 if self.sign == 1 else -1),)

    @property
    def other_axes(self) -> tuple[Any, ...]:
        return (self.longitude_axis,)

    def across(self, axis: int, size: int) -> Across:
        return Across((Run(0, 1, size),), -(size // 2), -(size % 2))

    def with_axis_numbers(self, find: Callable[[AxisName, str], int]) -> Self:
        return replace(self, longitude_axis=find(self.longitude_axis, "Pole's longitude_axis"))

    def check_other_axis(self, own: int, other: int, size: int, modes: Sequence[Mode]) -> None:
        if other == own:
            raise ValueError(
                f"Pole pads axis {own}, the latitudes, so that cannot be its longitude_axis "
                "too. Give Pole to the latitude axis alone, as in [Pole(-1), 'circular']"
            )
        if holds_now(size % 2 != 0):
            raise ValueError(
                f"Pole needs an even number of longitudes, but axis {other} has {size}. "
                "If the last column repeats the first, drop it"
            )
        for mode in modes:
            if mode != CIRCULAR:
                raise ValueError(
                    f"Pole needs its longitudes, axis {other}, to be 'circular' or unpadded, but "
                    f"their mode is {mode.name!r}"
                )
