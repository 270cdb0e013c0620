"""The labels of a batch, from those of its items."""

from collections.abc import Hashable, Sequence

import xarray as xr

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


def stacked(items: Sequence[xr.DataArray]) -> xr.DataArray:
    """Stacks items along a new dimension.

    The result keeps the name and attributes that all items share, and all their coordinates.
    """
    first = items[0]
    if BATCH in first.dims:
        raise ValueError(
            f"the new dimension is named {BATCH!r}, but an item has one too. Rename it"
        )
    batch = xr.Variable.concat([x.variable for x in items], BATCH, combine_attrs="drop_conflicts")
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
            blanks = [xr.Variable((), 0, labels.attrs) for labels in given]
            merged = xr.Variable.concat(blanks, BATCH, combine_attrs="drop_conflicts")
            coordinates[key].attrs = merged.attrs
        else:
            blank = fullest.to_base_variable().where(False)
            each = [x[key].variable.to_base_variable() if key in x.coords else blank for x in items]
            coordinates[key] = xr.Variable.concat(each, BATCH, combine_attrs="drop_conflicts")
    return xr.DataArray(batch, coordinates).rename(name)
