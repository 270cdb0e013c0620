"""Moves the attributes that say where the data lies: georeferences, and ACDD's extents.

One that cannot be read, or that the labels cannot move, is dropped and named in a warning. A sound
georeference is refused if its y and x are unknown.
"""

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.axes import Variables, horizontal, kind_of, role_of
from anypad._checks import not_kept
from anypad._georeferences import GeoreferenceNotKept, Growth, is_readable, moved, records_in
from anypad._packing import is_time
from anypad._spec.named import Paddings

_LOWEST, _HIGHEST = 0, 1


class _Extent(NamedTuple):
    kind: str  # Of the coordinate that it describes.
    end: int | None = None  # None if no one label gives it, so that it cannot be moved.


_EXTENTS = {
    "geospatial_lat_min": _Extent("latitude", _LOWEST),
    "geospatial_lat_max": _Extent("latitude", _HIGHEST),
    "geospatial_lon_min": _Extent("longitude", _LOWEST),
    "geospatial_lon_max": _Extent("longitude", _HIGHEST),
    "geospatial_bounds": _Extent("outline"),
    "geospatial_vertical_min": _Extent("z", _LOWEST),
    "geospatial_vertical_max": _Extent("z", _HIGHEST),
    "time_coverage_start": _Extent("t", _LOWEST),
    "time_coverage_end": _Extent("t", _HIGHEST),
    "time_coverage_duration": _Extent("t"),
}


class Positions:
    """Moves attributes through a padding that turns the labels `old` into `new`."""

    def __init__(
        self, sizes: Mapping[Hashable, int], paddings: Paddings, old: Variables, new: Variables
    ) -> None:
        self._sizes, self._old, self._new = sizes, old, new
        self._widths = {name: p.widths for name, p in paddings.items() if any(p.widths)}

    def moved(
        self,
        attributes: Mapping[Hashable, object],
        owner: Hashable,
        dimensions: Iterable[Hashable] = (),
    ) -> dict[Hashable, object]:
        """`dimensions` are those of the grid that they describe. By default that has them all."""
        changes: dict[Hashable, object] = {  # None for one that is dropped.
            key: self._extent(key, attributes[key]) for key in _EXTENTS if key in attributes
        }
        records = records_in(attributes)
        dimensions = tuple(dimensions or self._sizes) if records else ()
        if self._changes(("x", "y", None), dimensions):
            growth = self._growth(attributes, dimensions)
            if growth is None:
                self._refuse_unknown_grid(attributes, dimensions)
                changes |= dict.fromkeys(records)
            elif any(growth.rows + growth.columns):
                changes |= {key: moved(key, attributes, growth) for key in records}
        if "actual_range" in attributes and owner in self._new and owner in self._old:
            changes["actual_range"] = self._range(owner, attributes["actual_range"])
        lost = [key for key, record in changes.items() if record is None]
        for key in map(str, lost):
            title = key if owner is None else f"the {key} of {owner}"
            if key in records and is_readable(key, attributes):
                warnings.warn(GeoreferenceNotKept(title), stacklevel=1)
            else:
                not_kept(title)
        return {key: changes.get(key, item) for key, item in attributes.items() if key not in lost}

    def _refuse_unknown_grid(
        self, attributes: Mapping[Hashable, object], dimensions: Iterable[Hashable]
    ) -> None:
        """A sound record may describe any two of these. It does not describe a single row."""
        names = [name for name in dimensions if role_of(name, self._old) in ("x", "y", None)]
        sound = [key for key in records_in(attributes) if is_readable(key, attributes)]
        if sound and len(names) > 1:
            raise ValueError(
                f"the georeference {sound[0]!r} cannot be moved, since nothing says which of "
                f"{names} are its y and x. Name them 'y' and 'x', or remove that attribute"
            )

    def _changes(self, roles: tuple[str | None, ...], dimensions: Iterable[Hashable]) -> bool:
        return any(role_of(d, self._old) in roles for d in dimensions if d in self._widths)

    def _growth(
        self, attributes: Mapping[Hashable, object], dimensions: Iterable[Hashable]
    ) -> Growth | None:
        named = attributes.get("spatial:dimensions")
        if isinstance(named, (list, tuple)) and len(named) == 2 and {*named} <= {*dimensions}:
            rows, columns = [named[0]], [named[1]]
        else:
            rows, columns = horizontal(dimensions, self._old)
        if len(rows) != 1 or len(columns) != 1:
            return None
        (y,), (x,) = rows, columns
        widths = self._widths.get(y, (0, 0)), self._widths.get(x, (0, 0))
        shape = self._sizes[y], self._sizes[x]
        return Growth(*widths, shape, self._direction(y), self._direction(x))

    def _direction(self, dimension: Hashable) -> int:
        labels = self._old.get(dimension)
        if labels is None or labels.ndim != 1 or labels.dtype.kind not in "iuf":
            return 0
        steps = np.diff(labels.values.astype(float))
        return int(np.sign(np.sign(steps[~np.isnan(steps)]).sum()))

    def _range(self, name: Hashable, record: Any) -> object:
        """A coordinate's `actual_range`, whose ends are in either order."""
        if not self._widths.keys() & self._old[name].dims:
            return record
        ends = np.ravel(record)
        if ends.shape != (2,) or ends.dtype.kind not in "iuf":
            return None
        if self._old[name].dtype.kind not in "iuf":  # The times were decoded, and it was not.
            return None
        order = np.argsort(ends).tolist()
        new = [self._number(name, end, item) for end, item in zip(order, ends, strict=True)]
        if None in new:
            return None
        return np.array(new) if isinstance(record, np.ndarray) else type(record)(new)

    def _extent(self, key: str, record: Any) -> object:
        kind, end = _EXTENTS[key]
        roles = (kind,) if kind in ("z", "t") else ("x", "y", None)
        names = [name for name in self._old if self._is_of(kind, name)]
        if end is None or len(names) != 1:
            return None if self._changes(roles, self._sizes) else record
        if not self._widths.keys() & self._old[names[0]].dims:
            return record
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            move = self._time if kind == "t" else self._number
            return move(names[0], end, record)
        return None

    def _is_of(self, kind: str, name: Hashable) -> bool:
        labels = self._old[name]
        if kind in ("z", "t"):
            return labels.dims == (name,) and role_of(name, self._old) == kind
        is_rotated = str(labels.attrs.get("standard_name")).startswith("grid_")
        return kind_of(name, labels) == kind and not is_rotated

    def _ends(self, name: Hashable) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest labels, before and after. Longitudes may jump in between."""
        old, new = self._old[name], self._new[name]
        if not (old.size and new.size):
            raise ValueError
        if old.ndim > 1:
            return np.array([old.min(), old.max()]), np.array([new.min(), new.max()])
        descends = old.size > 1 and old.values[1] < old.values[0]
        order = [-1, 0] if descends else [0, -1]
        return old.values[order], new.values[order]

    def _number(self, name: Hashable, end: int, record: Any) -> object:
        """An extent moves as far as the label nearest to it, and so keeps any margin."""
        labels = self._old[name].values.astype(float)
        if not (labels.size and self._new[name].size):
            return None
        old, new = (float(ends[end]) for ends in self._ends(name))
        steps = [abs(np.diff(labels, axis=axis)) for axis in range(labels.ndim)]
        cell = max(np.nanmax(step, initial=0) for step in steps)
        if not abs(float(record) - old) <= 1.001 * cell or np.isnan(new):
            return None  # It is in other units, or of other data.
        value = new + (float(record) - old)
        if isinstance(record, str):
            return repr(value)
        keeps_type = value % 1 == 0 or isinstance(record, (float, np.floating))
        return type(record)(value) if keeps_type else value

    def _time(self, name: Hashable, end: int, record: str) -> str | None:
        labels, ends = self._old[name], np.array(self._ends(name))[:, end]
        if is_time(labels.attrs):
            notes = {key: labels.attrs[key] for key in ("units", "calendar") if key in labels.attrs}
            ends = xr.decode_cf(xr.Dataset({"ends": ("end", ends, notes)})).ends.values
        if ends.dtype.kind not in "MO" or pd.isna(ends).any():
            return None
        old, new = (pd.Timestamp(str(time)) for time in ends)
        given = pd.Timestamp(record)
        margin = given.tz_convert(None) - old if given.tz else given - old
        # A margin such as half a month holds at another time only if the steps are all alike.
        if margin and (ends.dtype.kind != "M" or len(np.unique(np.diff(labels.values))) > 1):
            return None
        time = given + (new - old)
        if len(record) == len("2000-01-01") and time == time.normalize():
            return str(time.date())
        return str(time.isoformat()).replace("+00:00", "Z" if record.endswith("Z") else "+00:00")
