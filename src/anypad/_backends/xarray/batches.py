"""The labels of a batch, from those of its items."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from anypad._backends.xarray.encoding import RANGES
from anypad._georeferences import records_in
from anypad._packing import MARKERS

BATCH = "batch"
_OF_PROJECTION = "grid_mapping_name", "crs_wkt", "spatial_ref"  # Any of these marks a grid mapping.


def check_same_labels(items: Sequence[xr.DataArray], dimensions: Sequence[Hashable]) -> None:
    for name in dimensions:
        labelled = [(i, x[name].variable) for i, x in enumerate(items) if name in x.coords]
        for index, labels in labelled[1:]:
            if not labels.equals(labelled[0][1]):
                raise ValueError(
                    f"item {index} has other labels along {name!r} than item {labelled[0][0]}, so "
                    "their cells would not line up. Align them first, as with xarray.align, or "
                    f"name {name!r} in axes to give each item its own"
                )


def _is_shared(key: Hashable, attributes: Sequence[Mapping[Hashable, object]]) -> bool:
    first, *others = [np.asarray(each.get(key)) for each in attributes]
    return all(np.array_equal(first, o, first.dtype.kind == o.dtype.kind == "f") for o in others)


def stacked(items: Sequence[xr.DataArray]) -> xr.DataArray:
    """Stacks items along a new dimension.

    The result keeps the name and attributes that all items share, and all their coordinates.
    """
    first = items[0]
    if BATCH in first.dims:
        raise ValueError(
            f"the new dimension is named {BATCH!r}, but an item has one too. Rename it"
        )
    key: Hashable
    for key in "scale_factor", "add_offset", "_Unsigned", "nodata", *MARKERS:
        if not _is_shared(key, [x.attrs for x in items]):
            raise ValueError(
                f"the items differ in their {key}, so the same number would mean different things. "
                "Decode them first, as with xarray.decode_cf"
            )
    _check_one_unit("the items", [x.attrs for x in items])
    batch = xr.Variable.concat([x.variable for x in items], BATCH, combine_attrs="drop_conflicts")
    for key in [key for key in RANGES if not _is_shared(key, [x.attrs for x in items])]:
        batch.attrs.pop(key, None)
    name = first.name if all(x.name == first.name for x in items) else None
    keys = dict.fromkeys(key for x in items for key in x.coords)
    return xr.DataArray(batch, {key: _coordinate(key, items) for key in keys}).rename(name)


def _coordinate(key: Hashable, items: Sequence[xr.DataArray]) -> xr.Variable:
    """One coordinate of the batch. It gets the new dimension only if the items differ in it."""
    given = [x[key].variable for x in items if key in x.coords]
    notes = [labels.attrs for labels in given]
    _check_one_projection(key, notes)
    _check_one_unit(f"the items' labels {key!r}", notes)
    if given[0].ndim:  # A short item's labels may be missing just where a long one has them.
        fullest = max(given, key=lambda labels: int(labels.count()))
        is_shared = all(labels.equals(fullest) for labels in given) or all(
            labels.no_conflicts(fullest) for labels in given
        )
    else:
        fullest = given[0]
        is_shared = len(given) == len(items) and all(labels.equals(fullest) for labels in given)
    if is_shared:  # Equal labels may differ in their attributes, as a grid mapping's origin does.
        shared: xr.Variable = fullest.copy(deep=False)
        shared.attrs = {
            name: item for name, item in fullest.attrs.items() if _is_shared(name, notes)
        }
        return shared
    blank = fullest.to_base_variable().where(False)
    each = [x[key].variable.to_base_variable() if key in x.coords else blank for x in items]
    joined: xr.Variable = xr.Variable.concat(each, BATCH, combine_attrs="drop_conflicts")
    return joined


def _check_one_unit(what: str, notes: Sequence[Mapping[Hashable, object]]) -> None:
    for name in "units", "calendar":
        given = sorted({str(each[name]) for each in notes if name in each})
        if len(given) > 1:
            raise ValueError(
                f"{what} differ in their {name}, {given[0]!r} and {given[1]!r}, so the same number "
                "would mean different things. Convert them to one first"
            )


def _check_one_projection(key: Hashable, notes: Sequence[Mapping[Hashable, object]]) -> None:
    """A batch has one set of attributes, and y and x mean nothing without their projection."""
    if not any(name in each for each in notes for name in _OF_PROJECTION):
        return
    origins = {name for each in notes for name in records_in(each)}  # The labels give those.
    for name in dict.fromkeys(name for each in notes for name in each):
        if name not in origins and not _is_shared(name, notes):
            raise ValueError(
                f"the items have different projections: the {name} of {key!r} differs. Reproject "
                f"them to one, or give each as item.drop_vars({key!r})"
            )
