"""Continues the coordinates of a DataArray or a Dataset through its padding.

No label is lost. Outside the data, a 1-D coordinate follows the first rule that fits: round the
globe, over the pole, or its own even spacing. A coordinate of more dimensions is padded as the data
is, and so is an auxiliary one where its axis wraps. Cell bounds follow their coordinate. A label
that no rule gives is a missing value.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from anypad._backends.arrays import recognise_array
from anypad._backends.numpy.stored import STORED, Stored
from anypad._backends.operands import pad_once
from anypad._backends.xarray import encoding, globe, series
from anypad._backends.xarray.axes import Variables, kind_of, role_of
from anypad._backends.xarray.encoding import FIRST_DTYPE, for_any_shape, relabelled, restored
from anypad._backends.xarray.private import is_unread
from anypad._georeferences import cell_sizes
from anypad._spec.fills import is_pint
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import CIRCULAR
from anypad._spec.modes.pole import Fold, Pole
from anypad._spec.named import (
    Names,
    Padding,
    Paddings,
    for_labels,
    for_variable,
    has_fills,
)
from anypad._types import Array, Span

Labelled = xr.DataArray | xr.Dataset


def bounds_of(x: Labelled) -> dict[Hashable, Hashable]:
    """Maps the name of each variable of cell bounds to the name of its coordinate."""
    variables: Variables = x.variables if isinstance(x, xr.Dataset) else {}
    found = {}
    for name, labels in variables.items():
        if name not in x.coords and not (labels.attrs or labels.encoding):
            continue
        notes = labels.encoding | labels.attrs
        given = [notes[key] for key in ("bounds", "climatology") if isinstance(notes.get(key), str)]
        usual = [f"{name}_bnds", f"{name}_bounds"] if name in x.coords else []
        for other in given + usual:
            dims = variables[other].dims if other in variables else ()
            if len(dims) == labels.ndim + 1 and set(labels.dims) < set(dims):
                found[other] = name
    return found


def padded_labels(
    x: Labelled, paddings: Paddings, of_grid: Callable[[Names], Paddings] | None = None
) -> xr.Dataset:
    """The coordinates of `x`, and any cell bounds among its data variables, after the padding.

    `of_grid` gives the paddings for labels on certain dimensions, which may be staggered.
    """
    bounds = bounds_of(x)
    old = x.coords.to_dataset()
    if isinstance(x, xr.Dataset):
        names = [name for name in [*bounds, *bounds.values()] if name not in old.variables]
        old = old.assign({name: x.variables[name] for name in names})
    quantities = _quantities(old)
    old = _with_data(old, {name: each.magnitude for name, each in quantities.items()})
    paddings = {name: padding for name, padding in paddings.items() if any(padding.widths)}
    widened = {d for v in old.variables.values() if FIRST_DTYPE in v.encoding for d in v.dims}
    remade = {name for name, padding in paddings.items() if padding.borders or name in widened}
    crops = {name: slice(*p.inner) for name, p in paddings.items() if name not in remade}
    new = old.drop_dims(remade, errors="ignore").isel(crops, missing_dims="ignore").copy()
    for labels in new.variables.values():
        if crops.keys() & labels.dims:
            labels.encoding = for_any_shape(labels.encoding)

    changed: dict[Hashable, xr.Variable] = {}
    for name in old.variables:
        if name in new.variables or isinstance(_index_of(old, name), pd.MultiIndex):
            continue
        changed[name] = _padded_coordinate(x, old, name, bounds.get(name, name), paddings, of_grid)
    coordinates = {name: labels for name, labels in changed.items() if name in old.coords}
    new = _with_indexes(new.assign_coords(xr.Coordinates(coordinates, indexes={})), old)
    others = {name: labels for name, labels in changed.items() if name not in old.coords}
    new = new.assign(others) if others else new
    units = {name: type(q)(new.variables[name].data, q.units) for name, q in quantities.items()}
    return _with_data(new, units)


def _padded_coordinate(
    x: Labelled,
    old: xr.Dataset,
    name: Hashable,
    owner: Hashable,
    paddings: Paddings,
    of_grid: Callable[[Names], Paddings] | None,
) -> xr.Variable:
    """One variable of the labels `old`. It is the coordinate `owner`, or that one's cell bounds."""
    labels, centres = old.variables[name], old.variables[owner]
    calendar = encoding.calendar_of(labels, centres)
    values = encoding.decoded(labels, calendar)
    if owner == name:
        centres = values
    else:
        centres = encoding.decoded(centres, encoding.calendar_of(centres, centres))
    if centres.ndim == 1 and centres.dims[0] in paddings:
        step = _cell_size(x, owner) if centres.size == 1 else None
        moved = continued(owner, centres, paddings[centres.dims[0]], values, step)
    else:
        grid = paddings if of_grid is None else of_grid(centres.dims)
        moved = carried(values, {dim: grid[dim] for dim in paddings})
    return moved if values is labels else encoding.encoded(moved, labels, calendar)


def _quantities(labels: xr.Dataset) -> dict[Hashable, Array]:
    """The labels that are pint's quantities. The rules see their magnitudes."""
    if "pint" not in sys.modules:
        return {}
    indexed = {*labels.xindexes}
    plain = [(name, v) for name, v in labels.variables.items() if name not in indexed]
    return {name: v.data for name, v in plain if not is_unread(v) and is_pint(v.data)}


def _with_data(labels: xr.Dataset, data: dict[Hashable, Array]) -> xr.Dataset:
    changed = {name: labels.variables[name].copy(data=cells) for name, cells in data.items()}
    return labels.assign(changed) if changed else labels


def _cell_size(x: Labelled, name: Hashable) -> float | None:
    """The step of y or x that a georeference gives. A single label has none of its own."""
    variables = x.variables if isinstance(x, xr.Dataset) else x.coords.variables
    role = role_of(name, variables) if name in x.dims else None
    for attributes in [x.attrs, *[v.attrs for v in variables.values()]]:
        if role in ("y", "x") and (sizes := cell_sizes(attributes)):
            return sizes.x if role == "x" else sizes.y
    return None


def _index_of(labels: xr.Dataset, name: Hashable) -> pd.Index | None:
    """The pandas index of a dimension coordinate. None for others, such as a MultiIndex's level."""
    return getattr(labels.xindexes.get(name), "index", None) if name in labels.dims else None


def _with_indexes(new: xr.Dataset, old: xr.Dataset) -> xr.Dataset:
    """Rebuilds on `new` the indexes that `old` had."""
    for index, members in old.xindexes.group_by_index():
        if any(name in new.xindexes for name in members):
            continue
        stacked = [name for name in members if isinstance(_index_of(old, name), pd.MultiIndex)]
        names = [name for name in members if name not in stacked]
        if stacked:
            notes = {name: (new[name].attrs, new[name].encoding) for name in names}
            new = new.set_xindex(names)
            for name in names:
                new[name].attrs, new[name].encoding = notes[name]
        elif len(names) == 1 and new.variables[names[0]].ndim == 1:
            new = new.set_xindex(names)
        else:
            # If the index cannot be rebuilt, the labels stay without one.
            with contextlib.suppress(NotImplementedError, ValueError):
                new = new.set_xindex(names, type(index))
    return new


def carried(labels: xr.Variable, paddings: Paddings) -> xr.Variable:
    """Pads labels as the data is padded, but with no sign or factor."""
    missing = labels.dtype.type("NaT") if labels.dtype.kind in "mM" else np.nan
    own = for_labels(paddings, labels.dims, missing)
    is_widened = has_fills(own) and labels.dtype.kind not in "fcmM"
    source = labels.astype(_with_missing(labels)) if is_widened else labels
    added, pairs, modes = for_variable(own, labels.dims)
    if added:
        source = source.set_dims(dict.fromkeys(added, 1) | dict(source.sizes))
    backend, cells = (STORED, Stored(source)) if is_unread(source) else recognise_array(source.data)
    moved = pad_once(backend, cells, pairs, modes)
    return restored(relabelled(labels, moved[(0,) * len(added)], notes_dtype=is_widened))


def _with_missing(labels: xr.Variable | np.ndarray) -> type:
    """The dtype that holds these labels and NaN."""
    if labels.dtype.kind not in "iu":
        return object
    is_seen = labels.dtype.itemsize == 8 and labels.size and not getattr(labels, "chunks", None)
    return object if is_seen and np.abs(np.asarray(labels, float)).max() >= 2**53 else float


class _Continuation(NamedTuple):
    """How one side continues a coordinate, or one column of its bounds."""

    apply: Callable[[Array], Array | None]
    mirrors: bool = False  # If so, a cell's lower bound becomes its upper one.


def continued(
    name: Hashable,
    centres: xr.Variable,
    padding: Padding,
    labels: xr.Variable,
    step: float | None = None,
) -> xr.Variable:
    """Extends a 1-D coordinate, or its cell bounds, through the padding.

    `centres` is the coordinate, and `labels` is either that or its bounds. `step` is for a
    coordinate of one label.
    """
    continuations = [
        _continuation(name, centres, padding, span, mode) if step is None else _by_step(step, span)
        for span, mode in padding.borders
    ]
    if labels.ndim == 1:
        new = _joined(
            _values(labels),
            [continuation.apply(_values(labels)) for continuation in continuations],
            padding,
        )
    else:
        is_turned = labels.dims[0] != centres.dims[0]
        columns = labels.values if is_turned else labels.values.T
        sides = [[*map(r.apply, columns[::-1] if r.mirrors else columns)] for r in continuations]
        joined = [_joined(c, [side[i] for side in sides], padding) for i, c in enumerate(columns)]
        new = np.stack(joined, axis=0 if is_turned else 1)
    is_widened = new.dtype != labels.dtype or (new.dtype == object and pd.isna(new).any())
    return restored(relabelled(labels, new, notes_dtype=is_widened))


def _by_step(step: float, span: Span) -> _Continuation:
    return _Continuation(lambda column: column[0] + step * np.arange(*span))


def _values(labels: xr.Variable) -> Array:
    """A NumPy array, or an index of pandas for its own dtypes, such as times with a zone."""
    if isinstance(labels.dtype, np.dtype) and labels.dtype != object:
        return labels.values
    index = labels.to_index()
    is_own = isinstance(index, (pd.DatetimeIndex, pd.PeriodIndex, pd.IntervalIndex))
    return index if is_own or isinstance(index, pd.CategoricalIndex) else labels.values


def _continuation(
    name: Hashable, centres: xr.Variable, padding: Padding, span: Span, mode: Mode
) -> _Continuation:
    """Chooses how to continue a coordinate over the span of one border."""
    positions, values = np.arange(*span), _values(centres)
    even, kind = series.continued(values, positions), kind_of(name, centres)
    if kind == "longitude" and even is None:
        even = globe.across_date_line(centres, positions)

    @functools.cache
    def places() -> np.ndarray:
        cells, border = np.arange(padding.size), {centres.dims[0]: padding.over(span)}
        return carried(xr.Variable(centres.dims, cells), border).values

    def sources(column: Array) -> Array:
        return column[places()]

    def wide(column: np.ndarray) -> np.ndarray:
        return column.astype(np.int64) if column.dtype.kind in "iu" else column

    # Evenly spaced longitudes that cover only part of the globe keep their spacing, since a channel
    # may be periodic too.
    if kind == "longitude" and mode.is_periodic:
        period = padding.size if mode.plain_copy(0) == CIRCULAR else padding.size - 1
        circle = globe.Circle.of(centres)
        crossings = (positions - places()) // period
        has_jump = len(np.unique(np.sign(np.diff(wide(values))))) > 1
        if even is None or (circle and circle.is_closed and not has_jump):
            return _Continuation(
                lambda column: sources(wide(column)) + globe.full_turn(centres) * crossings
            )
    if kind == "latitude" and isinstance(mode, Pole):
        turn = globe.full_turn(centres)
        half_turn = turn // 2 if isinstance(turn, int) else turn / 2
        twice_pole = half_turn if span[0] >= 0 else -half_turn
        return _Continuation(lambda column: twice_pole - sources(wide(column)), mirrors=True)
    is_auxiliary = name != centres.dims[0]
    if is_auxiliary and (mode.is_periodic or isinstance(mode, Fold)) and (not kind or even is None):
        return _Continuation(sources, mirrors=isinstance(mode, Fold))

    def evenly(column: Array) -> Array | None:
        found = None if even is None else series.continued(column, positions)
        if found is None and even is not None and {column.dtype.kind, even.dtype.kind} <= {*"iuf"}:
            # Uneven bounds, such as those clipped at a pole, keep their offset from the centres.
            return even + np.median(column - values.astype(float))
        return found

    return _Continuation(evenly)


def _joined(values: Array, sides: list[Array | None], padding: Padding) -> Array:
    """The labels inside the data, with those of each side. A side that is None is missing."""
    inner = values[slice(*padding.inner)]
    if isinstance(values, np.ndarray) and any(side is None for side in sides):
        inner = inner if values.dtype.kind in "fcmM" else inner.astype(_with_missing(values))
    parts = [inner]
    for ((start, stop), _), side in zip(padding.borders, sides, strict=True):
        part = _missing(inner, stop - start) if side is None else side
        parts.insert(0 if start < 0 else len(parts), part)
    if isinstance(values, pd.Index):
        return parts[0].append(parts[1:])
    if values.dtype == np.uint64:  # Beside signed integers, these would become floats.
        parts = [p.astype(np.int64) if sides and p.dtype == np.uint64 else p for p in parts]
    whole = np.concatenate(parts)
    return whole.astype(values.dtype) if values.dtype.kind == "f" else whole


def _missing(like: Array, count: int) -> Array:
    if isinstance(like, pd.Index):
        return pd.Index(like.array.take([-1] * count, allow_fill=True))
    return np.full(count, "NaT" if like.dtype.kind in "mM" else np.nan, like.dtype)
