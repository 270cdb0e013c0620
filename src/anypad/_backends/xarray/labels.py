"""Carries a DataArray's name, attributes and coordinates over to its padded data."""

import numpy as np
import pandas as pd
import xarray as xr

from anypad._spec.plan import Axis, Plan
from anypad._types import Array


def labelled(x: xr.DataArray, data: Array, plan: Plan) -> xr.DataArray:
    axes = dict(zip(x.dims, plan.axes, strict=True))
    grown = [name for name, axis in axes.items() if axis.borders]
    crops = {name: slice(*axis.span) for name, axis in axes.items() if name not in grown}
    kept = (
        x.coords.to_dataset().drop_dims(grown, errors="ignore").isel(crops, missing_dims="ignore")
    )
    y = xr.DataArray(data, kept.coords, x.dims, attrs=dict(x.attrs)).rename(x.name)
    for name, old in x.coords.items():
        if old.ndim == 1 and old.dims[0] in grown:
            try:
                new = _continued_labels(old, axes[old.dims[0]])
            except OverflowError:  # Times raise since NumPy 2.5. All else wraps round.
                continue
            if new is not None:
                y.coords[name] = old.dims, new, old.attrs
    return y


def _continued_labels(old: xr.DataArray, axis: Axis) -> Array | None:
    index = old.to_index() if old.dtype.kind in "MO" else None
    if getattr(index, "tz", None) is None:
        return _continued(old.to_numpy(), axis)
    assert isinstance(index, pd.DatetimeIndex)
    # NumPy has no zones. The calendar is the local one, and the steps are even in UTC.
    is_calendar = len(index) > 1 and _follows_calendar(index.tz_localize(None).to_numpy())
    times = None if is_calendar else _continued(index.tz_convert(None).to_numpy(), axis)
    return None if times is None else pd.DatetimeIndex(times, tz="UTC").tz_convert(index.tz)


def _continued(values: np.ndarray, axis: Axis) -> np.ndarray | None:
    """Evenly spaced numbers or times, carried on through the padding. None for anything else."""
    is_time = values.dtype.kind in "mM" or (len(values) and hasattr(values[0], "timetuple"))
    if len(values) < 2 or not (is_time or values.dtype.kind in "iuf"):
        return None
    exact = values if is_time else values.astype(values.dtype.kind.replace("u", "i") + "8")
    count = np.arange(len(values))
    if values.dtype.kind == "f":
        step = (exact[-1] - exact[0]) / count[-1]
        # Grids are often computed by repeated sums, or in single precision.
        slack = max(4 * np.finfo(values.dtype).eps * np.abs(exact).max(), 1e-4 * abs(step))
        is_even = np.abs(exact[0] + step * count - exact) <= min(slack, abs(step) / 20)
    else:
        step = exact[1] - exact[0]
        is_even = (np.diff(exact) == step).all() & (exact == values)
    if not is_even.all() or _follows_calendar(values):
        return None
    (start, stop), (first, last) = axis.span, axis.inner
    before = exact[0] + step * np.arange(start, first)
    after = exact[-1] + step * (np.arange(last, stop) - count[-1])
    if exact.dtype.kind in "imM":  # These overflow silently.
        origin, pitch = (int(np.array(n).astype(np.int64)) for n in (exact[0] + 0 * step, step))
        if max(abs(origin + pitch * start), abs(origin + pitch * (stop - 1))) >= 2**63:
            return None
    whole = np.concatenate([before, exact[max(first, 0) : max(last, 0)], after])
    narrow = whole.astype(values.dtype)
    return whole if values.dtype.kind in "iu" and (narrow != whole).any() else narrow


def _follows_calendar(values: np.ndarray) -> bool:
    """A few months or years may be equally long by chance, and the next is not."""
    if values.dtype.kind != "M":
        return False
    months = values.astype("M8[M]")
    starts, ends = values - months, months + np.timedelta64(1, "M") - values
    return bool((starts == starts[0]).all() or (ends == ends[0]).all())


def aligned(fill: xr.DataArray, x: xr.DataArray) -> xr.DataArray:
    """A fill that holds the array's labels in another order, put in the array's order."""
    for dimension in fill.dims:
        own, wanted = fill.indexes.get(dimension), x.indexes.get(dimension)
        if own is None or wanted is None or not (own.is_unique and wanted.is_unique):
            continue
        places = own.get_indexer(wanted)
        if (places < 0).any():
            continue
        if len(own) == len(wanted):
            fill = fill.isel({dimension: places})
        elif len(places) > 1 and (np.diff(places) == -1).all():  # It has the padded length.
            fill = fill.isel({dimension: slice(None, None, -1)})
    return fill
