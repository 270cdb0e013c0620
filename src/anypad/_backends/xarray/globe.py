"""What longitudes and latitudes say of a mode: they settle its options, or they refuse it."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from anypad._backends.xarray import series
from anypad._backends.xarray.axes import Variables, kind_of
from anypad._backends.xarray.encoding import decoded
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import CIRCULAR, CIRCULAR_ON_GRID
from anypad._spec.modes.pole import Fold, NorthFold, Pole
from anypad._spec.modes.scaled import Circular
from anypad._spec.named import Paddings

_NEAR = 0.1  # In cells. Two places that are nearer than this are the same.
_WIDEST_HALO = 8  # The most columns that are compared, on a curvilinear grid.


def full_turn(labels: xr.Variable) -> float:
    """One full circle in the labels' units. It is negative if they descend."""
    turn = 2 * math.pi if str(labels.attrs.get("units", "")).lower().startswith("rad") else 360
    is_line = labels.ndim == 1 and labels.size > 1
    # The median, since longitudes may jump at the date line.
    descends = is_line and np.median(np.diff(labels.values.astype(float))) < 0
    return -turn if descends else turn


def across_date_line(longitudes: xr.Variable, positions: np.ndarray) -> np.ndarray | None:
    """Continues longitudes that are evenly spaced, apart from a jump of one turn.

    They are continued from the nearer edge.
    """
    values = longitudes.values
    values = values if values.dtype.kind == "f" else values.astype(np.int64)
    unwrapped = np.unwrap(values, period=abs(full_turn(longitudes)))
    even = series.continued(unwrapped, positions)
    edge = 0 if positions[0] < 0 else -1
    return None if even is None else even + (values[edge] - unwrapped[edge])


class Circle(NamedTuple):
    """Longitudes that run one way round, as fractions of a turn from the first."""

    turns: np.ndarray

    @classmethod
    def of(cls, longitudes: xr.Variable) -> "Circle | None":
        turns = longitudes.values.astype(float) / full_turn(longitudes)
        for candidate in turns, np.unwrap(turns, period=1):
            if len(candidate) > 1 and (np.diff(candidate) > 0).all():
                return cls(candidate - candidate[0])
        return None

    @property
    def _near(self) -> float:
        return float(_NEAR * np.diff(self.turns).min())

    @property
    def repeats(self) -> int:
        """How many of the last longitudes lie where the first ones do, or beyond."""
        count = int((self.turns > 1 - self._near).sum())
        return 2 if count == 1 and self.turns[-1] > 1 + self._near else count

    @property
    def is_closed(self) -> bool:
        """True if the gap from the last round to the first is no more than about a cell."""
        return bool(1 - self.turns[-1] < 1.5 * np.diff(self.turns).max())

    @property
    def has_opposites(self) -> bool:
        """True if the longitude that is half the columns away lies half a turn away."""
        half = len(self.turns) // 2
        return bool((abs(self.turns[half : 2 * half] - self.turns[:half] - 0.5) < self._near).all())


def _from_edge(labels: xr.Variable, is_after: bool) -> np.ndarray:
    return labels.values[::-1] if is_after else labels.values


def _pole_on_grid(latitudes: xr.Variable, is_after: bool) -> bool | None:
    """Whether the edge row lies on the pole beyond it. None if the grid does not end there."""
    inwards = _from_edge(latitudes, is_after)[:3].astype(float)
    quarter, steps = abs(full_turn(latitudes)) / 4, np.diff(inwards)
    if not steps.size or not steps[0]:
        return math.isclose(abs(inwards[0]), quarter)
    gap = (quarter + inwards[0] * np.sign(steps[0])) / abs(steps[0])
    # Rows of equal area widen towards the pole. An even grid with a gap of a cell lacks a row.
    widest = 1.5 if abs(steps[0]) > 1.2 * abs(steps[-1]) else 1 - _NEAR
    return bool(gap < _NEAR) if -_NEAR < gap < widest else None


class Globe:
    """The longitudes and latitudes among some coordinates."""

    def __init__(self, coordinates: Variables) -> None:
        self._coordinates = coordinates
        self._kinds: dict[Hashable, str | None] = {}
        self._repeats: dict[Hashable, int] = {}
        self._circles: dict[Hashable, Circle | None] = {}

    def _along(self, kind: str, dimension: Hashable) -> list[xr.Variable]:
        """The coordinates of a kind that have the dimension, the plainest first."""
        found = {n: v for n, v in self._coordinates.items() if dimension in v.dims}
        order = sorted(found, key=lambda name: (name != dimension, found[name].ndim))
        self._kinds |= {name: kind_of(name, found[name]) for name in found.keys() - self._kinds}
        return [decoded(found[name]) for name in order if self._kinds[name] == kind]

    def line(self, kind: str, dimension: Hashable) -> xr.Variable | None:
        """The longitudes or latitudes along a dimension, if they depend on no other."""
        for labels in self._along(kind, dimension)[:1]:
            others = [name for name in labels.dims if name != dimension]
            if not others:
                return labels.compute() if labels.chunks else labels
            first, last = (labels[dict.fromkeys(others, end)].compute() for end in (0, -1))
            if first.equals(last) and np.ptp(first.values):
                return first
        return None

    def decided(self, paddings: Paddings) -> Paddings:
        """The paddings, with the options that the labels settle.

        Raises a ValueError if the labels contradict a mode that is used.
        """
        return {n: p.with_used_modes(partial(self._decided, n)) for n, p in paddings.items()}

    def _decided(self, dimension: Hashable, mode: Mode, is_after: bool) -> Mode:
        if isinstance(mode, Fold) and mode.longitude_axis != dimension:
            mode = self._round_the_globe(mode)
        if isinstance(mode, Pole):
            return self._at_pole(mode, dimension, is_after)
        return self._periodic(mode, dimension) if mode.is_periodic else mode

    def _circle(self, dimension: Hashable) -> Circle | None:
        if dimension not in self._circles:
            longitudes = self.line("longitude", dimension)
            self._circles[dimension] = None if longitudes is None else Circle.of(longitudes)
        return self._circles[dimension]

    def _has_repeat(self, dimension: Hashable, fold: NorthFold | None = None) -> bool:
        """True if the last column is the first again. Refuses more of those, or any at a fold."""
        if dimension not in self._repeats:
            circle = self._circle(dimension)
            self._repeats[dimension] = circle.repeats if circle else self._equal_columns(dimension)
        count = self._repeats[dimension]
        allowed = 1 if fold is None else 0
        if count > allowed:
            # U and F points lie on the east face of a cell, so their spare column is the western.
            is_eastern = fold is not None and fold.point.upper() in "UF"
            before = (count + 1) // 2 if is_eastern else count // 2
            after = count - before
            raise ValueError(
                f"the longitudes along {dimension!r} overlap by {count}, as a model's halo columns "
                f"do. Drop {before} before and {after} after first, by padding {dimension!r} with "
                f"the widths ({-before}, {-after})"
            )
        return count == 1

    def _equal_columns(self, dimension: Hashable) -> int:
        """How many last columns of a curvilinear grid lie where the first ones do."""
        longitudes = [v for v in self._along("longitude", dimension)[:1] if v.ndim > 1]
        most = min(_WIDEST_HALO, longitudes[0].sizes[dimension] // 2) if longitudes else 0
        if most < 2:
            return 0
        dims, turn = longitudes[0].dims, abs(full_turn(longitudes[0]))
        latitudes = [v for v in self._along("latitude", dimension) if v.dims == dims][:1]
        ends = {dimension: np.r_[:most, -most:0]}
        places = np.stack([v[ends].transpose(dimension, ...) for v in longitudes + latitudes], -1)

        def distance(a: np.ndarray, b: np.ndarray) -> float:
            """The median, since the cells over land often have no labels."""
            apart = abs((a - b.astype(float) + turn / 2) % turn - turn / 2).max(-1)
            return float(np.median(apart[~np.isnan(apart)])) if np.isfinite(apart).any() else np.nan

        near = _NEAR * distance(places[0], places[1])
        for count in range(most, 0, -1):
            if all(distance(places[i], places[i - count]) < near for i in range(count)):
                return count
        return 0

    def _periodic(self, mode: Mode, dimension: Hashable) -> Mode:
        if self._has_repeat(dimension):
            return replace(mode, on_grid=True) if isinstance(mode, Circular) else CIRCULAR_ON_GRID
        circle = self._circle(dimension)
        if mode.plain_copy(0) != CIRCULAR and circle and circle.is_closed:
            raise ValueError(
                f"Circular has on_grid=True, but the last longitude along {dimension!r} is not the "
                "first again, so a column would be skipped. Leave out on_grid"
            )
        return mode

    def _round_the_globe(self, mode: Fold) -> Fold:
        dimension, is_pole = mode.longitude_axis, isinstance(mode, Pole)
        has_repeat = self._has_repeat(dimension, mode if isinstance(mode, NorthFold) else None)
        circle, longitudes = self._circle(dimension), self.line("longitude", dimension)
        if circle and longitudes is not None:
            period = len(circle.turns) - 1 if has_repeat else len(circle.turns)
            is_odd = period % 2 == 1  # Pole itself refuses those.
            if not circle.is_closed or (is_pole and not is_odd and not circle.has_opposites):
                raise ValueError(
                    f"{type(mode).__name__} reads from the far side of the globe, but the "
                    f"longitudes along {dimension!r}, from {longitudes.values[0]:g} to "
                    f"{longitudes.values[-1]:g}, do not circle it evenly. Use another mode"
                )
        return mode.beside([CIRCULAR_ON_GRID]) if has_repeat else mode

    def _at_pole(self, mode: Pole, dimension: Hashable, is_after: bool) -> Pole:
        latitudes = self.line("latitude", dimension)
        if latitudes is None and self._circle(dimension) and mode.longitude_axis != dimension:
            raise ValueError(f"Pole is the mode of the latitudes, but {dimension!r} has longitudes")
        if latitudes is None or np.isnan(_from_edge(latitudes, is_after)[:2]).any():
            return mode
        on_grid, edge = _pole_on_grid(latitudes, is_after), _from_edge(latitudes, is_after)[0]
        if on_grid is None:
            raise ValueError(
                f"Pole continues over a pole, but the latitudes along {dimension!r} end at "
                f"{edge:g}, which is neither on one nor half a cell short of it. Give that side "
                "another mode, or drop any rows past the pole"
            )
        if mode.on_grid is not None and mode.on_grid != on_grid:
            raise ValueError(
                f"Pole has on_grid={mode.on_grid}, but the latitudes along {dimension!r} end at "
                f"{edge:g}, which is {'' if on_grid else 'not '}on the pole. Leave out on_grid"
            )
        return replace(mode, on_grid=on_grid)
