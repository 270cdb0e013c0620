"""Recognises longitudes and latitudes, and warns where they contradict a mode."""

import math
import re
import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr

from anypad._backends.xarray import series
from anypad._spec.named import Paddings

_UNITS = {"longitude": r"degrees?_?e(ast)?", "latitude": r"degrees?_?n(orth)?"}  # As in CF.
_ON_POLE = 0.1  # In cells. An edge that is nearer to the pole than this is taken to lie on it.


def kind_of(name: Hashable, labels: xr.Variable) -> str | None:
    """Returns "longitude", "latitude" or None, by the CF attributes or by the name."""
    if labels.ndim != 1 or labels.dtype.kind not in "iuf" or not labels.size:
        return None
    standard, units = (str(labels.attrs.get(key, "")).lower() for key in ("standard_name", "units"))
    for kind, pattern in _UNITS.items():
        is_named = str(name).lower() in (kind, kind[:3]) or standard in (kind, f"grid_{kind}")
        if is_named or re.fullmatch(pattern, units):
            return kind
    return None


def full_turn(labels: xr.Variable) -> float:
    """One full circle in the labels' units. It is negative if they descend."""
    turn = 2 * math.pi if str(labels.attrs.get("units", "")).lower().startswith("rad") else 360
    return -turn if _step(labels) < 0 else turn


def _step(labels: xr.Variable) -> float:
    """The step between labels. It is the median, since longitudes may jump at the date line."""
    return float(np.median(np.diff(labels.values.astype(float)))) if labels.size > 1 else 0


def across_date_line(longitudes: xr.Variable, positions: np.ndarray) -> np.ndarray | None:
    """Continues longitudes that are evenly spaced, apart from a jump of one turn.

    They are continued from the nearer edge.
    """
    values = longitudes.values
    values = values if values.dtype.kind == "f" else values.astype(np.int64)
    unwrapped = np.unwrap(values, period=abs(full_turn(longitudes)))
    even, edge = series.continued(unwrapped, positions), 0 if positions[0] < 0 else -1
    return None if even is None else even + (values[edge] - unwrapped[edge])


def cells_short_of_turn(longitudes: xr.Variable) -> float:
    """The gap from the last longitude round to the first, in cells.

    It is 1 on a whole globe, and 0 if they are the same place.
    """
    steps, turn = np.diff(longitudes.values.astype(float)), full_turn(longitudes)
    steps = np.abs(np.where(steps * turn < 0, steps + turn, steps))
    return float((abs(turn) - steps.sum()) / steps.max()) if steps.any() else 1


def cells_short_of_pole(latitudes: xr.Variable, is_after: bool) -> float:
    """The gap from the edge to the pole beyond it, in cells.

    On a whole globe it is 0 if the grid holds the pole, and otherwise about 0.5.
    """
    edge, step = abs(float(latitudes.values[-1 if is_after else 0])), abs(_step(latitudes))
    return (abs(full_turn(latitudes)) / 4 - edge) / step if step else 0.5


def fits_pole(latitudes: xr.Variable, is_after: bool, on_grid: bool) -> bool:
    gap = cells_short_of_pole(latitudes, is_after)
    return abs(gap) < _ON_POLE if on_grid else _ON_POLE <= gap < 1 - _ON_POLE


def warn_of_contradictions(coordinates: Mapping[Hashable, xr.Variable], paddings: Paddings) -> None:
    sides = [
        (name, start >= 0, mode)
        for name, padding in paddings.items()
        for (start, _), mode in padding.borders
        if mode.is_periodic or mode.pole_is_on_grid is not None
    ]
    found = []
    for name, labels in coordinates.items() if sides else ():
        kind = kind_of(name, labels)
        for dimension, is_after, mode in sides if kind else ():
            is_own, on_grid = labels.dims == (dimension,), mode.pole_is_on_grid
            if kind == "latitude" and is_own and on_grid is not None:
                found.append(_about_pole(name, labels, is_after, on_grid))
            elif kind == "longitude" and (labels.dims == mode.other_axes or is_own):
                found.append(_about_turn(name, labels, needs_globe=not is_own))
    for message in filter(None, dict.fromkeys(found)):
        warnings.warn(message, stacklevel=1)


def _about_pole(name: Hashable, latitudes: xr.Variable, is_after: bool, on_grid: bool) -> str:
    holds_pole = abs(cells_short_of_pole(latitudes, is_after)) < _ON_POLE
    if holds_pole and not on_grid:
        return f"{name!r} holds the pole itself, so its row is repeated. Use Pole's on_grid=True"
    if on_grid and not holds_pole:
        return f"Pole has on_grid=True, but {name!r} does not hold the pole, so a row is skipped"
    return ""


def _about_turn(name: Hashable, longitudes: xr.Variable, *, needs_globe: bool) -> str:
    gap, (first, last) = cells_short_of_turn(longitudes), longitudes.values[[0, -1]]
    if abs(gap) < 0.01:
        return (
            f"the last of {name!r}, {last:g}, is the same place as its first, {first:g}, so that "
            "column is repeated. Drop the last one before padding"
        )
    if needs_globe and not 0 < gap < 1.5:
        return (
            f"Pole reads half a turn round {name!r}, but those longitudes run from {first:g} to "
            f"{last:g}, and do not circle the globe"
        )
    return ""
