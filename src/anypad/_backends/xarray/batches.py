"""The labels of a batch, from those of its items."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from anypad._backends.xarray.encoding import RANGES
from anypad._checks import not_kept
from anypad._georeferences import records_in
from anypad._packing import MARKERS

BATCH = "batch"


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


def _is_shared(key: Hashable, attributes: Sequence[Mapping[Hashable, Any]]) -> bool:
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
    batch = xr.Variable.concat([x.variable for x in items], BATCH, combine_attrs="drop_conflicts")
    for key in [key for key in RANGES if not _is_shared(key, [x.attrs for x in items])]:
        batch.attrs.pop(key, None)
    name = first.name if all(x.name == first.name for x in items) else None
    coordinates = {}
    for key in dict.fromkeys(key for x in items for key in x.coords):
        given = [x[key].variable for x in items if key in x.coords]
        # A short item's labels may be missing just where a long one has them.
        fullest = max(given, key=lambda labels: int(labels.count())) if given[0].ndim else given[0]
        is_shared = all(labels.equals(fullest) for labels in given) or (
            fullest.ndim and all(labels.no_conflicts(fullest) for labels in given)
        )
        if is_shared and (fullest.ndim or len(given) == len(items)):
            # Equal labels may differ in their attributes, as a grid mapping's origin does.
            coordinates[key] = fullest.copy(deep=False)
            notes = [labels.attrs for labels in given]
            shared = {k: item for k, item in fullest.attrs.items() if _is_shared(k, notes)}
            if "grid_mapping_name" in shared and {*fullest.attrs} - {
                *shared,
                *records_in(notes[0]),
            }:
                not_kept(f"the projection in {key}, which the items do not share")
                shared = {}
            coordinates[key].attrs = shared
        else:
            blank = fullest.to_base_variable().where(False)
            each = [x[key].variable.to_base_variable() if key in x.coords else blank for x in items]
            coordinates[key] = xr.Variable.concat(each, BATCH, combine_attrs="drop_conflicts")
    return xr.DataArray(batch, coordinates).rename(name)
