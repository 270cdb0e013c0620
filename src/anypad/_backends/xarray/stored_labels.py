"""Labels that were not decoded: packed numbers, or times as counts of some unit since a date."""

import contextlib
from typing import Any, NamedTuple

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.encoding import for_any_shape
from anypad._backends.xarray.series import monthly_rule
from anypad._packing import PACKING, VALID, Packing, is_time


class Calendar(NamedTuple):
    units: str
    name: str


def calendar_of(labels: xr.Variable, centres: xr.Variable) -> Calendar | None:
    """The calendar of stored times that step by months or years, or of their bounds.

    Other regular times are evenly spaced as stored numbers, so they need no decoding.
    """
    if centres.ndim == 1 and centres.size > 1 and is_time(centres.attrs):
        with contextlib.suppress(ValueError, OverflowError, AttributeError, TypeError):
            given = Calendar(centres.attrs["units"], centres.attrs.get("calendar", "standard"))
            if monthly_rule(cftime.num2date(centres.values, *given)):  # "months since" fails.
                return given._replace(units=labels.attrs.get("units", given.units))
    return None


def decoded(labels: xr.Variable, calendar: Calendar | None = None) -> xr.Variable:
    """The labels as dates or as values. If they are those already, the same variable."""
    if calendar:
        return xr.Variable(labels.dims, cftime.num2date(labels.values, *calendar))
    if not (isinstance(labels.dtype, np.dtype) and labels.attrs.keys() & PACKING):
        return labels
    packing = Packing.from_attributes(labels.dtype, _without(labels.attrs, VALID))
    if packing.is_plain:
        return labels
    is_exact = not (packing.is_scaled or packing.is_unsigned)
    if is_exact and not labels.chunks and not np.isin(labels.values, packing.markers).any():
        values = labels.data
    else:
        values = packing.unpack(labels.data)
    return xr.Variable(labels.dims, values, _without(labels.attrs, PACKING))


def encoded(labels: xr.Variable, old: xr.Variable, calendar: Calendar | None = None) -> xr.Variable:
    """Values stored as `old` is. A valid range or a packing that cannot hold them is dropped."""
    values = labels.values
    if calendar:
        dates, values = values, np.full(labels.shape, np.nan)
        values[pd.notna(dates)] = cftime.date2num(dates[pd.notna(dates)], *calendar)
    values = values.astype(float) if values.dtype == object else values
    for lost in (), VALID, PACKING:
        attributes = _without(old.attrs, lost)
        packing = Packing.from_attributes(
            np.dtype(float) if lost is PACKING else old.dtype, attributes
        )
        if lost is PACKING or packing.holds(values):
            break
    return xr.Variable(old.dims, packing.pack(values), attributes, for_any_shape(old.encoding))


def _without(attributes: dict[Any, Any], keys: tuple[str, ...]) -> dict[Any, Any]:
    return {key: item for key, item in attributes.items() if key not in keys}
