"""Decodes a file's coordinates so that they can be continued, and encodes them again."""

import contextlib
from collections.abc import Hashable
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.labels import bounds_of
from anypad._backends.xarray.series import monthly_rule
from anypad._cli.messages import not_kept
from anypad._cli.packing import PACKING, VALID, Packing, is_time

_NUMPY_CALENDARS = "standard", "gregorian", "proleptic_gregorian"


def _calendar(x: xr.Dataset, name: Hashable) -> tuple[str, str] | None:
    """The units and calendar of times that step by months or years, or else None.

    Other regular times are evenly spaced as stored numbers, so they need no decoding.
    """
    centres = x.variables[bounds_of(x).get(name, name)]
    if centres.ndim == 1 and centres.size > 1 and is_time(centres.attrs):
        with contextlib.suppress(ValueError, OverflowError, AttributeError):  # "months since".
            given = centres.attrs["units"], centres.attrs.get("calendar", "standard")
            if monthly_rule(cftime.num2date(centres.values, *given)):
                return x.variables[name].attrs.get("units", given[0]), given[1]
    return None


def unpacked(x: xr.Dataset, name: Hashable) -> xr.Variable:
    """A coordinate decoded for padding: as dates, as unpacked values, or else as it is stored."""
    labels, calendar = x.variables[name], _calendar(x, name)
    packing = Packing.from_attributes(labels.dtype, labels.attrs, repr(name))
    if calendar:
        return xr.Variable(labels.dims, cftime.num2date(labels.values, *calendar), labels.attrs)
    if packing.is_plain or not (packing.is_scaled or np.isin(labels.values, packing.markers).any()):
        return labels
    return xr.Variable(labels.dims, packing.unpack(labels.data), labels.attrs)


def packed(x: xr.Dataset, name: Hashable, labels: xr.Variable) -> xr.Variable:
    """Encodes padded labels as the originals were stored, or as plain floats if they do not fit."""
    old, calendar, values = x.variables[name], _calendar(x, name), labels.data
    if calendar:
        dates, values = values, np.full(labels.shape, np.nan)
        values[pd.notna(dates)] = cftime.date2num(dates[pd.notna(dates)], *calendar)
    elif old.dtype.kind in "OSUT":
        values = np.where(pd.isna(values), b"" if old.dtype.kind == "S" else "", values)
        values = values.astype(old.dtype)
    packing = Packing.from_attributes(old.dtype, old.attrs, repr(name))
    if values.dtype != old.dtype or not packing.is_plain:
        holds_fractions = old.dtype.kind == "f" or packing.is_scaled
        with contextlib.suppress(ValueError):  # A label is out of the stored type's range.
            known = np.asarray(values)
            if known.dtype.kind == "f" and (holds_fractions or _whole(known)):
                return xr.Variable(old.dims, packing.pack(known), old.attrs)
    is_same = values.dtype == old.dtype and not packing.is_scaled
    attributes = {key: item for key, item in old.attrs.items() if is_same or key not in PACKING}
    return xr.Variable(old.dims, values if is_same else values.astype(float), attributes)


def check_readable(name: Hashable, new: xr.Variable, old: xr.Variable) -> None:
    """Checks that a reader will decode the new labels as they were written.

    Missing times in a calendar that NumPy lacks are an error. A valid range that excludes a label
    is dropped, with a warning.
    """
    if new.dtype.kind not in "iuf":
        return
    calendar = str(new.attrs.get("calendar", "standard")).lower()
    ends = Packing.from_attributes(new.dtype, new.attrs, "").valid_range
    if ends is None and calendar in _NUMPY_CALENDARS:
        return

    def known(labels: xr.Variable) -> Any:
        markers = Packing.from_attributes(labels.dtype, labels.attrs, "").markers
        return labels.values[~(np.isin(labels.values, markers) | np.isnan(labels.values))]

    values = known(new)
    if calendar not in _NUMPY_CALENDARS and values.size < new.size and known(old).size == old.size:
        raise ValueError(
            f"{name!r} has no regular step to continue, and xarray cannot open missing times in "
            f"the {calendar} calendar. Name the other dimensions with --axes"
        )
    if ends is not None and ((values < ends[0]) | (values > ends[1])).any():
        new.attrs = {key: item for key, item in new.attrs.items() if key not in VALID}
        not_kept(f"the valid range of {name}")


def _whole(values: np.ndarray) -> bool:
    return not np.nan_to_num(values % 1).any()
