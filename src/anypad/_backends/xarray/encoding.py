"""How a variable is stored in a file: by its `encoding`, or if undecoded by its attributes.

What is written must be what was computed, so a packing that cannot hold a border is dropped. Labels
that were not decoded are packed numbers, or counts since a date. Their values are continued.
"""

import contextlib
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.series import as_monthly
from anypad._packing import MARKERS, PACKING, VALID, Packing, is_time
from anypad._spec.modes.base import Reduction
from anypad._spec.named import Paddings
from anypad._types import Array

_OF_SHAPE = "chunks", "preferred_chunks", "chunksizes", "shards", "original_shape", "contiguous"
RANGES = "actual_range", *VALID
_OF_TYPE = "dtype", "rasterio_dtype"
# The key that records the labels' original dtype, when missing values have widened it. xarray does
# not write it to a file.
FIRST_DTYPE = "anypad_dtype"


def for_any_shape(encoding: Mapping[Hashable, object]) -> dict[Hashable, object]:
    """The encoding without the entries that depend on the shape."""
    return {key: value for key, value in encoding.items() if key not in _OF_SHAPE}


def _packing_of(x: xr.Variable) -> Packing | None:
    """How xarray would store the variable, or None if any value would come back."""
    stored = x.encoding.get("dtype", x.dtype)
    if getattr(x.dtype, "kind", "V") not in "iuf" or np.dtype(stored).kind not in "iuf":
        return None
    notes = {key: x.attrs[key] for key in VALID if key in x.attrs}
    notes |= {key: x.encoding[key] for key in PACKING if x.encoding.get(key) is not None}
    if x.dtype.kind != "f" and not {"scale_factor", "add_offset"} & notes.keys():
        notes = {key: item for key, item in notes.items() if key not in MARKERS}  # Meant as such.
    return Packing.from_attributes(np.dtype(stored), notes) if notes or stored != x.dtype else None


def unpack_unless_held(y: xr.Variable, parts: Iterable[Array]) -> None:
    """Drops the packing of `y` unless it holds these values. Lazy ones are taken not to fit."""
    if getattr(y.dtype, "kind", "V") in "mMO":
        if not all(_holds_times(y, part) for part in parts):
            y.encoding = y.encoding | {"dtype": np.dtype(float)}
        return
    packing = _packing_of(y)
    if packing is None:
        return
    is_bounded = packing.dtype.kind != "f" or packing.valid_range is not None
    markers = [y.attrs[key] for key in MARKERS if key in y.attrs]

    def is_held(part: Array) -> bool:
        if not isinstance(part, np.ndarray):
            return not is_bounded
        if part.dtype.kind not in "biuf":
            return True
        if not part.ndim and np.isnan(part):
            return packing.has_missing
        return packing.holds(part[~np.isin(part, np.hstack(markers))] if markers else part)

    if all(map(is_held, parts)):
        return
    is_marked = y.dtype.kind == "f" and any(y.encoding.get(key) is not None for key in MARKERS)
    y.attrs = {key: item for key, item in y.attrs.items() if key not in VALID}
    y.encoding = {key: item for key, item in y.encoding.items() if key not in PACKING + _OF_TYPE}
    if is_marked:
        y.encoding["_FillValue"] = np.nan


def _holds_times(y: xr.Variable, times: Array) -> bool:
    """False if xarray would count these times in integers that cannot hold them."""
    stored = np.dtype(y.encoding.get("dtype", float))
    if stored.kind not in "iu" or "units" not in y.encoding:
        return True
    if not isinstance(times, np.ndarray):
        return False
    is_missing = pd.isna(times)
    is_marked = any(y.encoding.get(key) is not None for key in MARKERS)
    if is_missing.any() and not (is_marked or (stored == np.int64 and times.dtype != object)):
        return False
    known = times[~is_missing]
    if not known.size or stored == np.int64 or times.dtype.kind not in "mMO":
        return True
    notes = {key: y.encoding[key] for key in ("units", "calendar") if key in y.encoding}
    ends = xr.Variable("end", np.array([known.min(), known.max()]), {}, notes | {"dtype": "f8"})
    coder = xr.coders.CFTimedeltaCoder if times.dtype.kind == "m" else xr.coders.CFDatetimeCoder
    return Packing(stored).holds(coder().encode(ends).values)


def without_ranges(attributes: Mapping[Hashable, object]) -> dict[Hashable, object]:
    """The attributes for values that were computed, and may lie anywhere."""
    return {key: item for key, item in attributes.items() if key not in RANGES}


def padded_variable(x: xr.Variable, data: Array, paddings: Paddings) -> xr.Variable:
    """The padded data of `x`, with as much of its attributes and encoding as still holds."""
    y = xr.Variable(x.dims, data, x.attrs, for_any_shape(x.encoding), fastpath=True)
    if not (x.encoding or x.attrs):
        return y
    fills, parts, is_widened = {}, [], False
    for axis, name in enumerate(x.dims):
        for (start, stop), mode in paddings[name].borders if name in paddings else ():
            if not mode.reads_data and isinstance(mode.fill, (int, float, np.generic, np.ndarray)):
                fills[id(mode.fill)] = mode.fill
            elif not (mode.only_copies and mode.reads_data and not mode.operands):
                first = paddings[name].span[0]
                border = data[(*[slice(None)] * axis, slice(start - first, stop - first))]
                # A statistic lies within the range of the data, which a scale holds.
                is_within = isinstance(mode, Reduction) and "scale_factor" in x.encoding
                if isinstance(border, np.ndarray) or not is_within:
                    parts.append(border)
                is_widened |= not isinstance(mode, Reduction)
    parts += map(np.asarray, fills.values())
    if parts:
        unpack_unless_held(y, parts)
    if "actual_range" in y.attrs and (is_widened or not all(_is_gap(f, x) for f in fills.values())):
        del y.attrs["actual_range"]
    return y


def _is_gap(fill: Array, x: xr.Variable) -> bool:
    is_marker = any(np.array_equal(fill, x.attrs[key]) for key in MARKERS if key in x.attrs)
    return is_marker or bool(np.all(pd.isna(fill)))


def relabelled(old: xr.Variable, labels: Array, *, notes_dtype: bool) -> xr.Variable:
    """New labels, with the attributes and as much of the encoding as still holds."""
    new = xr.Variable(old.dims, labels, dict(old.attrs), for_any_shape(old.encoding))
    if notes_dtype:
        new.encoding.setdefault(FIRST_DTYPE, old.dtype)
    if notes_dtype or not new.chunks:  # Lazy labels are copies, or else missing.
        unpack_unless_held(new, [np.asarray(np.nan if new.chunks else labels)])
    return new


def restored(labels: xr.Variable) -> xr.Variable:
    """The labels in their original dtype, if that holds them all again.

    Lazy labels are left as they are, and not computed.
    """
    if FIRST_DTYPE not in labels.encoding or labels.chunks or pd.isna(labels.values).any():
        return labels
    encoding = dict(labels.encoding)
    dtype, values = encoding.pop(FIRST_DTYPE), labels.values
    if isinstance(dtype, np.dtype):
        with np.errstate(invalid="ignore"):
            narrow = values.astype(dtype)
    else:
        narrow = pd.Index(values).astype(dtype)
    is_same = (np.asarray(narrow) == values).all()
    return xr.Variable(labels.dims, narrow, labels.attrs, encoding) if is_same else labels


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
            if as_monthly(cftime.num2date(centres.values, *given)):  # "months since" fails.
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
    for dropped in (), VALID:
        attributes = _without(old.attrs, dropped)
        packing = Packing.from_attributes(old.dtype, attributes)
        if packing.holds(values):
            break
    else:
        attributes, packing = _without(old.attrs, PACKING), Packing(np.dtype(float))
    return xr.Variable(old.dims, packing.pack(values), attributes, for_any_shape(old.encoding))


def _without(attributes: dict[Hashable, object], keys: tuple[str, ...]) -> dict[Hashable, object]:
    return {key: item for key, item in attributes.items() if key not in keys}
