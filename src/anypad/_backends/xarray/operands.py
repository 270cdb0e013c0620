"""Puts a fill, a wall's value or a sign that is a DataArray in the order of the array's labels."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.labels import continued
from anypad._backends.xarray.series import rounding
from anypad._spec.arguments import SideModes
from anypad._spec.fills import fitting_spans
from anypad._spec.modes.base import Mode
from anypad._spec.named import Padding, paddings_of
from anypad._spec.plan import Border, Plan
from anypad._types import Span


def aligned(x: xr.DataArray, plan: Plan, modes: Mapping[int, SideModes]) -> dict[int, SideModes]:
    borders = {border.key: border for border in plan.borders}

    def side(mode: Mode, border: Border | None) -> Mode:
        labelled = {f: o for f, o in mode.operands.items() if isinstance(o, xr.DataArray)}
        if border is None:
            return mode
        return mode.with_operands({f: _operand(o, x, plan, border) for f, o in labelled.items()})

    return {
        axis: (side(before, borders.get((axis, False))), side(after, borders.get((axis, True))))
        for axis, (before, after) in modes.items()
    }


def _operand(operand: xr.DataArray, x: xr.DataArray, plan: Plan, border: Border) -> xr.DataArray:
    paddings = paddings_of(x.dims, plan)
    for axis, name in zip(plan.axes, x.dims, strict=True):
        is_one_layer = axis.number == border.axis and operand.sizes.get(name) == 1
        if is_one_layer or not all(name in a.dims and name in a.coords for a in (operand, x)):
            continue
        spans = [span for span, _ in fitting_spans(axis, border, plan)]
        # If two spans have the same length, only the first can be meant. Try the longest first,
        # since it covers the corners.
        firsts = {stop - start: (start, stop) for start, stop in reversed(spans)}
        lacked = None
        for length in sorted(firsts, reverse=True):
            wanted = _labels(x, name, paddings[name], firsts[length])
            places = _places(operand[name].to_index(), wanted, firsts[length], axis.size)
            if (places >= 0).all():
                operand, lacked = operand.isel({name: places}), None
                break
            lacked = wanted[places < 0]
        if lacked is not None:
            more = " and more" if len(lacked) > 3 else ""
            raise ValueError(
                f"the operand of {border.mode.name!r} is matched to the array by its labels, but "
                f"along {name!r} it lacks {lacked[:3].tolist()}{more}, "
                f"or has them twice. To match by position, give it .drop_vars({name!r})"
            )
    return operand


def _labels(x: xr.DataArray, name: Hashable, padding: Padding, span: Span) -> pd.Index:
    index = x[name].to_index()
    if span == (0, padding.size):
        return index
    if isinstance(index, pd.MultiIndex):
        start, stop = span
        return pd.Index([np.nan] * (stop - start))
    return continued(name, x[name].variable, padding.over(span), x[name].variable).to_index()


def _places(own: pd.Index, wanted: pd.Index, span: Span, size: int) -> np.ndarray:
    """Where each wanted label lies among the operand's own, or -1."""
    if len(own) == len(wanted):
        # Outside the data the operand's labels may differ, as longitudes that start again at 0 do.
        positions = np.arange(*span)
        known = (positions >= 0) & (positions < size)
        known = known if known.any() else ~np.asarray(pd.isna(wanted))
        if not known.any() or own[known].equals(wanted[known]):
            return np.arange(len(own))
    usable = np.flatnonzero(~own.duplicated(keep=False))
    places = own[usable].get_indexer(wanted)
    if (places < 0).any() and "f" in (kinds := {own.dtype.kind, wanted.dtype.kind}):
        usable = usable[~own[usable].isna()]
        places = own[usable].get_indexer(wanted)
        if kinds <= {*"iuf"} and len(usable):
            places = _nearest(own[usable].to_numpy(), wanted.to_numpy())
    return np.append(usable, -1)[places]  # type: ignore[no-any-return]


def _nearest(own: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index in `own` of each wanted label, to within rounding, or -1.

    The same grid from another file may differ by that much.
    """
    order = np.argsort(own)
    ordered = own[order].astype(float)
    step = np.diff(ordered).min(initial=max(1, abs(ordered[0])))
    floats = [v[np.isfinite(v)] for v in (own, wanted) if v.dtype.kind == "f"]
    slack = max((rounding(v, step) for v in floats if v.size), default=0)
    places = pd.Index(ordered).get_indexer(wanted.astype(float), "nearest", tolerance=slack)
    return np.append(order, -1)[places]  # type: ignore[no-any-return]
