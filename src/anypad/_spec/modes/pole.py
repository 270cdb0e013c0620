"""The boundaries that fold a globe onto itself: the pole, and the tripolar ocean's seam."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Self

from anypad import _migrations
from anypad._checks import AdvisedError, check_flag
from anypad._spec.modes.base import Across, Cycle, FindAxis, Mode, Run
from anypad._spec.modes.copying import CIRCULAR, CIRCULAR_ON_GRID, REFLECT, SYMMETRIC
from anypad._spec.modes.pytrees import Pytree
from anypad._spec.modes.scaled import Signed
from anypad._symbolic import holds_now
from anypad._types import AxisName


class _Shifts(NamedTuple):
    """How a tripolar grid's last rows are read across its fold."""

    mirror: int  # Column i is read from column `mirror - i`.
    skipped_rows: int


# By pivot, and then by point.
_FOLDS = {
    "T": {"T": _Shifts(0, 1), "U": _Shifts(-1, 1), "V": _Shifts(0, 2), "F": _Shifts(-1, 2)},
    "F": {"T": _Shifts(-1, 0), "U": _Shifts(-2, 0), "V": _Shifts(-1, 1), "F": _Shifts(-2, 1)},
}


class OddLongitudesError(AdvisedError):
    """Has a class of its own so that a layer can catch it, and give advice about strides."""


@dataclass(frozen=True)
class Fold(Signed):
    """A boundary that mirrors the latitudes, and reads them at other longitudes."""

    longitude_axis: AxisName

    def __post_init__(self) -> None:
        if getattr(self, self.factor_field) is None:
            Pytree.__post_init__(self)
        else:
            super().__post_init__()

    @property
    def _longitude_mode(self) -> Mode:
        return CIRCULAR

    @property
    def wraps(self) -> bool:
        return True

    @property
    def other_axes(self) -> tuple[AxisName, ...]:
        return (self.longitude_axis,)

    def with_axis_numbers(self, find: FindAxis) -> Self:
        what = f"{type(self).__name__}'s longitude_axis"
        return replace(self, longitude_axis=find(self.longitude_axis, what))

    def check_other_axis(self, own: int, other: int, size: int, modes: Sequence[Mode]) -> None:
        name = type(self).__name__
        if other == own:
            raise ValueError(
                f"{name} was given to axis {own}, which is its longitude_axis. It is the mode of "
                f"the latitudes alone: give one mode per axis, as in [{name}({own}), 'circular']"
            )
        for mode in modes:
            if mode != self._longitude_mode:
                options = "has a factor, an offset or on_grid"
                found = options if mode.is_periodic else f"is {mode.name!r}"
                raise ValueError(
                    f"{name} needs its longitudes, axis {other}, to be 'circular' or unpadded, "
                    f"but their mode {found}"
                )


@dataclass(frozen=True)
class Pole(Fold):
    """Continue a latitude-longitude grid over a pole: the same rows mirrored, half a turn round.

    >>> pad([[1, 2, 3, 4], [5, 6, 7, 8]], {0: (1, 0)}, Pole(1))
    array([[3, 4, 1, 2],
           [1, 2, 3, 4],
           [5, 6, 7, 8]])

    It is the mode of the latitudes. The longitudes must be circular or unpadded, and even in
    number, not counting a last one that repeats the first.

    Args:
        longitude_axis: The axis of the longitudes. In a layer it counts from the end, as in -1.
        on_grid: True if the grid has a row on the pole itself, which is then not repeated. By
            default the latitudes say so, and it is False for an array with no labels.
        sign: 1 for scalars and -1 for wind components, or an array with one sign per channel. By
            default CF's `standard_name` says so, and it is 1 for an array with none.

    Raises:
        ValueError: If a sign is neither 1 nor -1.
    """

    _: KW_ONLY
    on_grid: bool | None = None
    sign: Any = None
    _repeats_longitude: bool = field(default=False, repr=False)  # `beside` sets it.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_grid is not None:
            check_flag(self.on_grid, "Pole's on_grid")

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(_migrations.of_pole(state))

    @property
    def _longitude_mode(self) -> Mode:
        return CIRCULAR_ON_GRID if self._repeats_longitude else CIRCULAR

    def _period(self, size: int) -> int:
        return size - 1 if self._repeats_longitude else size

    def within(self, axes: Sequence[AxisName]) -> Self:
        return self if self.longitude_axis in axes else replace(self, _repeats_longitude=False)

    def beside(self, modes: Sequence[Mode]) -> Self:
        repeats = any(mode == CIRCULAR_ON_GRID for mode in modes)
        return replace(self, _repeats_longitude=True) if repeats else self

    def widest_border(self, size: int) -> int:
        return size - 1 if self.on_grid else size

    def cycle(self, size: int) -> Cycle:
        return (REFLECT if self.on_grid else SYMMETRIC).cycle(size)

    def across(self, axis: int, size: int) -> Across:
        period = self._period(size)
        if isinstance(size, int) and size == 1:  # One longitude stands for all, as a mean does.
            return Across((Run(0, 1, 1),), anchor=0, slack=0)
        return Across((Run(0, 1, period),), anchor=-(period // 2), slack=-(period % 2))

    def check_other_axis(self, own: int, other: int, size: int, modes: Sequence[Mode]) -> None:
        if other != own and holds_now(self._period(size) % 2 != 0) and holds_now(size != 1):
            raise OddLongitudesError(
                f"Pole needs an even number of longitudes, but axis {other} has "
                f"{self._period(size)}.",
                "If the last column repeats the first, give that axis Circular(on_grid=True)",
            )
        super().check_other_axis(own, other, size, modes)


@dataclass(frozen=True)
class NorthFold(Fold):
    """Continue past the last row of a tripolar ocean grid, whose northern edge folds onto itself.

    >>> pad([[1, 2, 3, 4], [5, 6, 7, 8]], {0: (0, 1)}, NorthFold(1, "F"))
    array([[1, 2, 3, 4],
           [5, 6, 7, 8],
           [8, 7, 6, 5]])

    It lies after the data only, so give the south its own mode with `Sides`. The data must have no
    halo columns. It is never changed, even where the fold makes two of its cells one point.

    Args:
        longitude_axis: The axis of the longitudes. In a layer it counts from the end, as in -1.
        pivot: The kind of point on which the grid folds: "T" for ORCA2 and ORCA025, "F" for eORCA1
            and MOM.
        point: Where the field lies on the Arakawa C grid: "T", "U", "V" or "F".
        sign: 1 for scalars and -1 for velocities along the grid, or an array with one sign per
            channel. By default CF's `standard_name` says so, and it is 1 for an array with none.

    Raises:
        ValueError: If `pivot` or `point` is unknown, or a sign is neither 1 nor -1.
    """

    pivot: str
    point: str = "T"
    _: KW_ONLY
    sign: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, names in [("pivot", [*_FOLDS]), ("point", [*_FOLDS["T"]])]:
            given = getattr(self, option)
            if not isinstance(given, str) or given.upper() not in names:
                raise ValueError(f"NorthFold's {option} must be one of {names}, but got {given!r}")

    @property
    def name(self) -> str:
        return "north_fold"

    @property
    def _shifts(self) -> _Shifts:
        return _FOLDS[self.pivot.upper()][self.point.upper()]

    def widest_border(self, size: int) -> int:
        return size - self._shifts.skipped_rows

    def check_border(self, axis: int, width: int, is_after: bool) -> None:
        if not is_after:
            raise ValueError(
                f"NorthFold lies after the data only, but axis {axis} is padded before it too. "
                "Give the south its own mode, as in Sides('constant', NorthFold(...))"
            )

    def cycle(self, size: int) -> Cycle:
        skipped = self._shifts.skipped_rows
        return (Run(skipped, 1, size - skipped),)

    def across(self, axis: int, size: int) -> Across:
        return Across((Run(size - 1, -1, size),), anchor=self._shifts.mirror + 1, slack=0)
