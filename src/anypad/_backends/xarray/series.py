"""Continues a series of labels past its ends: by a fixed step, or by calendar months.

Positions count from the first label. Each function gives the labels at positions that all lie on
one side, or None if the series has no such rule or the type cannot hold the result.
"""

import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd

from anypad._types import Array

_SINGLE_PRECISION = float(np.finfo(np.float32).eps)
_DECIMALS = range(3, 7)  # Text formats and GRIB round coordinates to this many.
_EVEN = 1e-3  # Labels are even if none is further than this many steps from a straight line.
_DAY = datetime.timedelta(days=1)


def continued(labels: Array, positions: np.ndarray) -> Array | None:
    """The labels at positions outside the series, or None if no rule gives them.

    `labels` is a NumPy array, or a pandas index for a dtype that NumPy lacks.
    """
    if len(labels) < 2 or pd.isna(labels).any():
        return None
    try:
        if isinstance(labels, pd.Index):
            return _of_index(labels, positions)
        if labels.dtype.kind == "f":
            return _of_floats(labels, positions)
        if labels.dtype.kind in "ium":
            return _by_step(labels, positions)
        if labels.dtype.kind == "M" or hasattr(labels[0], "timetuple"):
            # Try calendar months first, since a few months may be equally long by chance.
            if monthly := as_monthly(labels):
                return _by_months(labels, positions, monthly)
            return _by_step(labels, positions)
    except (OverflowError, ValueError):  # Past the first or last date that the type holds.
        return None
    return None


def rounding(labels: np.ndarray, step: float) -> float:
    """How far rounding may have moved these floats.

    It allows for grids that were accumulated in single precision, as many are.
    """
    precision = float(np.finfo(labels.dtype).eps)
    largest, noise = float(np.abs(labels).max()), _EVEN * abs(step)
    if largest < 1e38 and (labels.astype(np.float32) == labels).all() and (labels % 0.5).any():
        precision = max(precision, _SINGLE_PRECISION)
    error = 4 * precision * largest
    exact = labels.astype(np.float64)
    units = [10.0**-d for d in _DECIMALS if np.abs(exact.round(d) - exact).max() <= error]
    return min(max(error + max(units, default=0), noise), abs(step) / 20)


def _of_floats(labels: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    if not np.isfinite(labels).all():
        return None
    exact, last = labels.astype(np.float64), len(labels) - 1
    step = (exact[-1] - exact[0]) / last
    if np.abs(exact[0] + step * np.arange(len(labels)) - exact).max() > rounding(labels, step):
        return None
    edge = 0 if positions[0] < 0 else last
    return (exact[edge] + step * (positions - edge)).astype(labels.dtype)  # type: ignore[no-any-return]


def _by_step(labels: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    exact = labels.astype(np.int64) if labels.dtype.kind in "iu" else labels
    step = exact[1] - exact[0]
    if not (exact == labels).all():
        return None
    if not (np.diff(exact) == step).all():
        return _by_rounded_step(exact, positions)
    if exact.dtype.kind == "O":
        return np.array([exact[0] + step * position for position in positions.tolist()], object)
    origin, second = exact[:2].astype(np.int64).tolist()
    if max(abs(origin + (second - origin) * int(p)) for p in positions[[0, -1]]) >= 2**63:
        return None  # NumPy would wrap round silently.
    return exact[0] + step * positions  # type: ignore[no-any-return]


def _by_rounded_step(labels: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
    """Continues integers or times whose step is not a whole number of their units."""
    offsets = labels - labels[0]
    offsets = offsets.astype("m8[us]") if offsets.dtype.kind == "O" else offsets
    counts, last = offsets.astype(np.int64), len(labels) - 1
    step = counts[-1] / last
    edge = 0 if positions[0] < 0 else last
    if np.abs(step * np.arange(len(labels)) - counts).max() > _EVEN * abs(step):
        return None
    beyond = np.round(step * (positions - edge))
    origin = 0 if labels.dtype.kind == "O" else int(labels[edge].astype(np.int64))
    if np.abs(origin + beyond).max() >= 2**63:
        return None
    moves = beyond.astype(np.int64).astype(offsets.dtype)
    return labels[edge] + (moves.astype(object) if labels.dtype.kind == "O" else moves)  # type: ignore[no-any-return]


def _of_index(labels: pd.Index, positions: np.ndarray) -> Array | None:
    if isinstance(labels, pd.IntervalIndex):
        left, right = [continued(end.to_numpy(), positions) for end in (labels.left, labels.right)]
        is_even = (
            left is not None and right is not None and np.allclose(labels.length, labels[0].length)
        )
        return pd.IntervalIndex.from_arrays(left, right, labels.closed) if is_even else None
    if isinstance(labels, pd.PeriodIndex):
        counts = _by_step(labels.asi8, positions)
        return None if counts is None else pd.PeriodIndex.from_ordinals(counts, freq=labels.freq)
    if not isinstance(labels, pd.DatetimeIndex):
        return None
    # Months, and days that start at midnight, follow the local clock through summer time.
    local = labels.tz_localize(None)
    times = None
    if not (local == local.normalize()).all() and not as_monthly(local.to_numpy()):
        times = _by_step(labels.tz_convert(None).to_numpy(), positions)
    if times is not None:
        return pd.DatetimeIndex(times, tz="UTC").tz_convert(labels.tz)
    times = continued(local.to_numpy(), positions)
    if times is None:
        return None
    return pd.DatetimeIndex(times).tz_localize(
        labels.tz, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward"
    )


def _months(times: np.ndarray) -> np.ndarray:
    """Each time's month as an integer, counted from an origin that depends on the type."""
    if times.dtype.kind == "M":
        return times.astype("M8[M]").astype(np.int64)
    return np.array([12 * time.year + time.month - 1 for time in times])


def _month_starts(months: np.ndarray, like: np.ndarray) -> np.ndarray:
    if like.dtype.kind == "M":
        starts = months.astype("M8[M]").astype(like.dtype)
        if (_months(starts) != months).any():
            raise OverflowError
        return starts
    clock = ("hour", "minute", "second", "microsecond") if hasattr(like[0], "hour") else ()
    first = like[0].replace(day=1, **dict.fromkeys(clock, 0))
    return np.array([first.replace(year=m // 12, month=m % 12 + 1) for m in months.tolist()])


def _anchors(anchor: str, months: np.ndarray, step: int, like: np.ndarray) -> np.ndarray:
    """The moment in each month, season or year at which a label lies, less a fixed offset."""
    if anchor == "start":
        return _month_starts(months, like)
    if anchor == "end":
        return _month_starts(months + 1, like)
    first = months - abs(step) // 2
    starts = _month_starts(first, like)
    half = (_month_starts(first + abs(step), like) - starts) / 2
    day = np.timedelta64(_DAY) if like.dtype.kind == "M" else _DAY
    middles = starts + (half if anchor == "middle" else half // day * day)
    return middles.astype(like.dtype)  # type: ignore[no-any-return]


class Monthly(NamedTuple):
    """Times that follow the calendar: each lies `offset` after the anchor of its month."""

    anchor: str
    step: int  # In months.
    offset: Array  # A duration, of the kind that the times add.


def as_monthly(times: np.ndarray) -> Monthly | None:
    ends = _months(times[[0, 1, -1]]).tolist()
    step = ends[1] - ends[0]
    if step == 0 or ends[2] - ends[0] != step * (len(times) - 1):
        return None
    months = ends[0] + step * np.arange(len(times))
    day = np.timedelta64(_DAY) if times.dtype.kind == "M" else _DAY
    for anchor in ("end", "middle", "start", "middle day"):
        offsets = times - _anchors(anchor, months, step, times)
        low, high = {"end": (-1, 0), "start": (0, 31)}.get(anchor, (0, 1))
        is_exact = anchor != "middle" or not offsets[0]
        if is_exact and low * day <= offsets[0] < high * day and (offsets == offsets[0]).all():
            return Monthly(anchor, step, offsets[0])
    return None


def _by_months(times: np.ndarray, positions: np.ndarray, monthly: Monthly) -> np.ndarray | None:
    anchor, step, offset = monthly
    months = _months(times[:1]) + step * positions
    found: np.ndarray = _anchors(anchor, months, step, times) + offset
    # A day that its month lacks, such as 30 February, gives None.
    return found if anchor != "start" or (_months(found) == months).all() else None
