"""Pads the groups of a Zarr store or a NetCDF file, as their numbers are stored.

The library decides each variable's mode and continues the labels, as it does for any Dataset.
"""

from collections.abc import Hashable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from anypad._backends.xarray import axes, dataset, stored_labels
from anypad._checks import not_kept
from anypad._cli.chunked.variables import Stored, check_variable, pad_variable
from anypad._cli.request import Request
from anypad._packing import VALID, is_time
from anypad._spec.named import Paddings, by_job


class Group(NamedTuple):
    variables: dict[str, Stored]
    attrs: dict[str, Any]


class Padded(NamedTuple):
    variables: dict[Hashable, xr.Variable]
    attrs: dict[Hashable, Any]
    paddings: Paddings


def pad_groups(groups: Mapping[str, Group], request: Request) -> dict[str, Padded]:
    """Pads each group. Their keys are paths, such as "/" and "/forecast"."""
    datasets = {path: _as_dataset(path, groups) for path in groups}
    sizes = {name: x.sizes[name] for x in datasets.values() for name in dataset.dimensions_of(x)}
    fields = [name for x in datasets.values() for name in dataset.fields_of(x)]
    names, requests = tuple(sizes), request.by_variable({*fields})
    if not names:
        raise ValueError("it has no variable with a dimension to pad")
    plane, every = axes.usual_axes([*datasets.values()], names)
    if request.needs_order(has_plane=bool(plane)):
        listed = ", ".join(map(str, names))
        raise ValueError(
            f"its dimensions have no order, so name them with --axes. They are {listed}"
        )

    def paddings_of(x: xr.Dataset, variable: Hashable) -> Paddings:
        shape, usual = (
            tuple(x.sizes.get(name, size) for name, size in sizes.items()),
            plane or every,
        )
        job = requests[variable].job(shape, request.typed_fill(), names, usual, len(plane) == 2)
        paddings = by_job(names, job)
        dataset.check_names(paddings, fields)
        return {name: padding for name, padding in paddings.items() if name in x.sizes}

    padded = {}
    for path, x in datasets.items():
        own = {name: paddings_of(x, name) for name in requests if name in x.data_vars}
        padded[path] = _pad_group(x, groups[path], paddings_of(x, None), own)
    return padded


def _as_dataset(path: str, groups: Mapping[str, Group]) -> xr.Dataset:
    """A group, with the coordinates that it takes from the groups above it."""
    stored, attributes = dict(groups[path].variables), groups[path].attrs
    sizes = {dim: n for v in stored.values() for dim, n in zip(v.dims, v.cells.shape, strict=True)}
    for above in PurePosixPath(path).parents:
        for name, v in groups[str(above)].variables.items():
            if v.dims == (name,) and v.cells.shape == (sizes.get(name),):
                stored.setdefault(name, v)
    notes = [attributes, *[v.attrs for v in stored.values()]]
    named = {name for each in notes for name in str(each.get("coordinates", "")).split()}
    # An array of characters is text along its last axis, and so not a label for each cell.
    named -= {name for name, v in stored.items() if v.cells.dtype == "S1"}
    labels = {n: v.variable() for n, v in stored.items() if n in named or v.dims == (n,)}
    labels = {name: v.compute() if v.ndim < 2 else v for name, v in labels.items()}
    others = {name: v.variable() for name, v in stored.items() if name not in labels}
    return xr.Dataset(others, xr.Coordinates(labels, indexes={}), attributes)


def _pad_group(
    x: xr.Dataset, group: Group, shared: Paddings, own: Mapping[Hashable, Paddings]
) -> Padded:
    padding = dataset.DatasetPadding(x, shared, own)
    fields = {name: x.variables[name] for name in dataset.fields_of(x)}
    for name in [name for name in fields if padding.changes(fields[name].dims)]:
        if len({*fields[name].dims}) < fields[name].ndim:
            raise ValueError(f"{name!r} has a dimension twice. Name the others with --axes")
        with dataset.naming(name, fields[name].dims, f"--mode {name}=replicate"):
            fields[name] = pad_variable(name, group.variables[str(name)], padding.of_field(name))
    y = padding.assembled(fields)
    labels = [n for n, v in x.variables.items() if n not in fields and padding.changes(v.dims)]
    stored = {name: _as_stored(name, y.variables[name], x.variables[name]) for name in labels}
    return Padded({**y.variables, **stored}, y.attrs, shared)


def _as_stored(name: Hashable, new: xr.Variable, old: xr.Variable) -> xr.Variable:
    """Labels in the type that the file has for them, if that holds them."""
    is_needed = old.dims == (name,) or (is_time(old.attrs) and "calendar" in old.attrs)
    values = stored_labels.decoded(new)
    if is_needed and values.isnull().any() and not stored_labels.decoded(old).isnull().any():
        raise ValueError(
            f"{name!r} has no regular step to continue, and readers need all its labels. "
            "Name the other dimensions with --axes"
        )
    if old.dtype.kind not in "iuf":
        blank = "" if old.dtype.kind in "OSUT" else old.dtype.type()
        return new.copy(data=np.where(new.isnull(), blank, new.values).astype(old.dtype))
    if new.dtype != old.dtype:
        new = stored_labels.encoded(values, xr.Variable(old.dims, old.data, new.attrs))
    not_kept(
        *[f"the valid range of {name}" for key in VALID if key in old.attrs.keys() - new.attrs]
    )
    not_kept(*[f"the type of {name}"] * (new.dtype != old.dtype))
    return new


def check_groups(
    old: Mapping[str, Group], new: Mapping[str, Group], padded: Mapping[str, Padded]
) -> None:
    for path, group in old.items():
        for name, variable in group.variables.items():
            if path not in new or name not in new[path].variables:
                raise ValueError(f"it lacks the variable {name!r}")
            check_variable(name, variable, new[path].variables[name], padded[path].paddings)
