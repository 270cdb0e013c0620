"""What a mode means for one variable: its own operands, its sign, and its missing value.

An operand that is a DataArray is put in the order of the variable's labels.
"""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.xarray.labels import continued
from anypad._backends.xarray.series import rounding
from anypad._packing import MARKERS, Packing, markers_in
from anypad._spec.arguments import SideModes
from anypad._spec.fills import fitting_spans
from anypad._spec.modes.base import Mode, Scaled
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.modes.pole import Fold, Pole
from anypad._spec.named import Padding, operands_for, paddings_of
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


# The words with which CF's standard names point along the grid, and along the compass.
_ALONG_GRID = r"(?<![a-z])(?:[xy]|grid_(?:east|north)ward)(?![a-z])"
_ALONG_COMPASS = r"(?<!grid_)(?:east|west|north|south)ward"
_HAS_NO_SIGN = r"square_|(magnitude|angle)_of_|_(coordinate|index|length)"
_BEARING = r"(?<![a-z])(direction|azimuth|orientation)(?![a-z])"
_SPREADS = r":\s*(variance|standard_deviation|range|\w*square\w*|\w*absolute\w*)"


def for_field(mode: Mode, name: Hashable, attributes: Mapping[Any, object]) -> Mode:
    """With this variable's entry of each operand that is given by name, and with its sign."""
    mode = operands_for(mode, name, None)
    if isinstance(mode, Fold) and getattr(mode, mode.factor_field) is None:
        return mode.with_operands({mode.factor_field: _sign(mode, attributes)})
    return mode


def _sign(mode: Fold, attributes: Mapping[Any, object]) -> int:
    """-1 for a component of a horizontal vector. A product of two, such as a flux, has 1.

    Past a pole, east and north are reversed, as the grid's axes are. A tripolar grid's fold is an
    ordinary place in the ocean: it reverses the grid's axes, and not the compass.
    """
    given = str(attributes.get("standard_name", "")).strip()
    name, methods = given.partition("_due_to_")[0], str(attributes.get("cell_methods", ""))
    if re.search(_HAS_NO_SIGN, name) or " " in given or re.search(_SPREADS, methods):
        return 1
    is_pole = isinstance(mode, Pole)
    count = len(re.findall(_ALONG_GRID, name))
    if is_pole:
        count += len(re.findall(_ALONG_COMPASS, name))
    is_bearing = is_pole and re.search(_BEARING, name)
    if is_bearing or (count % 2 and re.search(r":\s*m(ax|in)imum", methods)):
        raise ValueError(
            f"no sign continues {'a bearing' if is_bearing else 'an extreme'} such as {given!r} "
            f"past {type(mode).__name__}. Give it sign=1 to copy its cells as they are"
        )
    return -1 if count % 2 else 1


def with_fill(mode: Mode, x: xr.Variable) -> Mode:
    """Replaces the default border with a constant: the variable's own missing value."""
    if isinstance(mode, Scaled) and not mode.only_copies and np.any(x.attrs.get("add_offset", 0)):
        raise ValueError(
            f"mode {mode.name!r} would change the sign of stored numbers that have an add_offset, "
            "and not that of their values. Decode the array first, as with xarray.decode_cf"
        )
    if not is_missing(mode):
        return mode
    kind = getattr(x.dtype, "kind", "V")
    if kind in "mM":
        return Constant(x.dtype.type("NaT"))
    if kind in "fcO":
        return Constant(complex(np.nan, np.nan) if kind == "c" else np.nan)
    markers = declared_packing(x).markers
    if not markers and kind in "iu" and not {"scale_factor", "add_offset"} & x.encoding.keys():
        markers = markers_in(x.encoding, x.dtype, MARKERS)
    return Constant(markers[0] if markers else 0)


def declared_packing(x: xr.Variable) -> Packing:
    """The markers that still stand among a variable's cells, since it was not decoded.

    rioxarray opens a raster so. Open Data Cube calls its marker `nodata`.
    """
    is_numeric = isinstance(x.dtype, np.dtype) and x.attrs
    markers = markers_in(x.attrs, x.dtype, (*MARKERS, "nodata")) if is_numeric else ()
    return Packing(x.dtype, markers=markers)


def check_summable(x: xr.Variable, modes: Iterable[Mode]) -> None:
    """Refuses an adjoint that would add up stored numbers, whose sum is not that of the values."""
    if not any(mode.reads_data for mode in modes):
        return
    packing = declared_packing(x)
    has_gaps = not packing.is_plain
    if has_gaps and isinstance(x.data, np.ndarray):  # Lazy cells are not read to find out.
        has_gaps = bool(np.isin(x.data, packing.markers).any())
    if has_gaps or np.any(x.attrs.get("add_offset", 0)):
        what = f"{packing.markers[0]} for missing cells" if has_gaps else "an add_offset"
        raise ValueError(
            f"pad_adjoint sums cells, but these are stored numbers with {what}. Decode the array "
            "first, as with xarray.decode_cf"
        )
