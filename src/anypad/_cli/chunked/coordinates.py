"""Decodes a file's coordinates so that they can be continued, and encodes them again."""

import contextlib
from collections.abc import Hashable, Iterable

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.labels import bounds_of
from anypad._backends.xarray.series import monthly_rule
from anypad._checks import not_kept
from anypad._packing import PACKING, VALID, Packing, is_time


class Labels:
    """Some variables of a group that are continued as labels. `decoded` has them as values."""

    def __init__(self, x: xr.Dataset, names: Iterable[Hashable]) -> None:
        self._stored, bounds = {name: x.variables[name] for name in names}, bounds_of(x)
        self._centres = {name: x.variables[bounds.get(name, name)] for name in self._stored}
        self._calendars = {name: self._calendar(name) for name in self._stored}
        self.decoded = _with(x, {name: self._decode(name) for name in self._stored})

    def encoded(self, y: xr.Dataset) -> xr.Dataset:
        return _with(y, {name: self._encode(name, y.variables[name]) for name in self._stored})

    def _calendar(self, name: Hashable) -> tuple[str, str] | None:
        """The units and calendar of times that step by months or years, or else None.

        Other regular times are evenly spaced as stored numbers, so they need no decoding.
        """
        centres = self._centres[name]
        if centres.ndim == 1 and centres.size > 1 and is_time(centres.attrs):
            with contextlib.suppress(ValueError, OverflowError, AttributeError):  # "months since".
                given = centres.attrs["units"], centres.attrs.get("calendar", "standard")
                if monthly_rule(cftime.num2date(centres.values, *given)):
                    return self._stored[name].attrs.get("units", given[0]), given[1]
        return None

    def _decode(self, name: Hashable) -> xr.Variable:
        labels, calendar = self._stored[name], self._calendars[name]
        packing, values = Packing.from_attributes(labels.dtype, labels.attrs), labels.data
        if calendar:
            values = cftime.num2date(labels.values, *calendar)
        elif packing.is_scaled or packing.is_unsigned or np.isin(values, packing.markers).any():
            values = Packing.from_attributes(labels.dtype, _without(labels, VALID)).unpack(values)
        return xr.Variable(labels.dims, values, _without(labels, PACKING))

    def _encode(self, name: Hashable, labels: xr.Variable) -> xr.Variable:
        """Encodes padded labels as the originals were, or as plain floats if they do not fit."""
        old, calendar, values = self._stored[name], self._calendars[name], labels.data
        is_needed = old.dims == (name,) or (is_time(old.attrs) and "calendar" in old.attrs)
        if is_needed and pd.isna(labels.values).any() and not self.decoded[name].isnull().any():
            raise ValueError(
                f"{name!r} has no regular step to continue, and readers need all its labels. "
                "Name the other dimensions with --axes"
            )
        if calendar:
            dates, values = values, np.full(labels.shape, np.nan)
            values[pd.notna(dates)] = cftime.date2num(dates[pd.notna(dates)], *calendar)
        attributes = {
            k: labels.attrs.get(k, item)
            for k, item in old.attrs.items()
            if k in (*labels.attrs, *PACKING)
        }
        if old.dtype.kind not in "iuf":
            blank = "" if old.dtype.kind in "OSUT" else np.zeros((), old.dtype)
            values = np.where(pd.isna(np.asarray(values)), blank, values).astype(old.dtype)
            return xr.Variable(old.dims, values, attributes, fastpath=True)
        values = values.astype(float) if values.dtype == object else values
        for lost, what in [((), ""), (VALID, "valid range"), (PACKING, "stored type")]:
            kept = {key: item for key, item in attributes.items() if key not in lost}
            packing = Packing.from_attributes(
                np.dtype(float) if lost is PACKING else old.dtype, kept
            )
            if lost is PACKING or packing.holds(values):
                not_kept(*[f"the {what} of {name}"] * bool(lost))
                break
        return xr.Variable(old.dims, packing.pack(values), kept)


def _without(labels: xr.Variable, keys: tuple[str, ...]) -> dict[Hashable, object]:
    return {key: item for key, item in labels.attrs.items() if key not in keys}


def _with(x: xr.Dataset, changed: dict[Hashable, xr.Variable]) -> xr.Dataset:
    """The Dataset with some variables replaced, and no index that would change their dtypes."""
    labels = xr.Coordinates({n: changed.get(n, x.variables[n]) for n in x.coords}, indexes={})
    return xr.Dataset({n: changed.get(n, x.variables[n]) for n in x.data_vars}, labels, x.attrs)
