"""Pads the groups of a Zarr store or a NetCDF file, as their numbers are stored.

The library decides each variable's mode and continues the labels, as it does for any Dataset.
"""

from collections.abc import Hashable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from anypad._backends.xarray import dataset
from anypad._backends.xarray.axes import horizontal
from anypad._checks import not_kept
from anypad._cli import jobs, readback
from anypad._cli.chunked import coordinates
from anypad._cli.chunked.scheduling import block_shape
from anypad._cli.readback import Cells
from anypad._cli.request import Request, parse_fill
from anypad._packing import PACKING, Packing, is_time
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.named import Padding, Paddings, by_name, for_variable, used_modes, with_modes
from anypad._types import Array, Shape


class Stored(NamedTuple):
    """A variable as its file has it. `cells` is read by slices, and can be sent to a worker."""

    cells: Any
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    chunk: Shape | None
    default_fill: Any = None  # What a cell that was never written holds, if readers mask that.

    def lazily(self) -> Array:
        shape, empty = self.cells.shape, np.empty((0,) * len(self.dims), self.cells.dtype)
        if np.prod(shape) <= 1:
            return self.cells[(slice(None),) * len(shape)]
        return da.from_array(self.cells, block_shape(shape, self.chunk), name=False, meta=empty)


class Group(NamedTuple):
    variables: dict[str, Stored]
    attrs: dict[str, Any]


class Padded(NamedTuple):
    dataset: xr.Dataset
    paddings: Paddings


class _Typed(str):
    """The text of --value, which each variable reads in its own dtype."""


class _TypedForAll(_Typed):
    """One that names no variable, and so is not meant for those of text."""


def pad_groups(groups: Mapping[str, Group], request: Request) -> dict[str, Padded]:
    """Pads each group. Their keys are paths, such as "/" and "/forecast"."""
    datasets = {path: _as_dataset(path, groups) for path in groups}
    sizes = {name: x.sizes[name] for x in datasets.values() for name in dataset.dimensions_of(x)}
    names, given = tuple(sizes), request.fills_by_name()
    plane, usual = _usual_axes([*datasets.values()], names)
    if not names or request.needs_order(has_plane=bool(plane)):
        known = f"They are {', '.join(map(str, names))}" if names else "It has none"
        raise ValueError(f"its dimensions have no order, so name them with --axes. {known}")
    fill = (
        {n: _Typed(t) for n, t in given.items()}
        if given
        else request.value and _TypedForAll(request.value)
    )
    fields, padded = [name for x in datasets.values() for name in dataset.fields_of(x)], {}
    requests = request.by_variable({*fields})

    def paddings_of(x: xr.Dataset, variable: Hashable = None) -> Paddings:
        shape = tuple(x.sizes.get(name, size) for name, size in sizes.items())
        job = requests[variable].job(
            shape, fill, names, plane or usual, is_plane=len(plane) == 2, variable=variable
        )
        pairs, modes = {a: p.widths for a, p in job.items()}, {a: p.modes for a, p in job.items()}
        paddings = by_name(names, shape, pairs, modes)
        dataset.check_names(paddings, fields)
        return {name: padding for name, padding in paddings.items() if name in x.sizes}

    for path, x in datasets.items():
        shared, own = paddings_of(x), {n: paddings_of(x, n) for n in requests if n in x.data_vars}
        padded[path] = Padded(_pad_group(x, groups[path], shared, own), shared)
    return padded


def _as_dataset(path: str, groups: Mapping[str, Group]) -> xr.Dataset:
    """A group, with the coordinates that it takes from the groups above it."""
    stored = dict(groups[path].variables)
    sizes = {dim: n for v in stored.values() for dim, n in zip(v.dims, v.cells.shape, strict=True)}
    for above in PurePosixPath(path).parents:
        for name, v in groups[str(above)].variables.items():
            if v.dims == (name,) and v.cells.shape == (sizes.get(name),):
                stored.setdefault(name, v)
    listed = " ".join(
        str(each.attrs.get("coordinates", "")) for each in [groups[path], *stored.values()]
    )
    variables, labels, named = {}, {}, {*listed.split()}
    for name, v in stored.items():
        # An array of characters is text along its last axis, and so not a label for each cell.
        is_label = v.dims == (name,) or (name in named and v.cells.dtype != "S1")
        cells = np.asarray(v.lazily()) if is_label and len(v.dims) < 2 else v.lazily()
        (labels if is_label else variables)[name] = xr.Variable(
            v.dims, cells, v.attrs, fastpath=True
        )
    return xr.Dataset(variables, xr.Coordinates(labels, indexes={}), groups[path].attrs)


def _usual_axes(
    datasets: list[xr.Dataset], names: tuple[Hashable, ...]
) -> tuple[list[list[int]], list[list[int]]]:
    """The axes along y and along x, if any are known; and all that do not count characters."""
    ys, xs, counted = set(), set(), set()  # type: ignore[var-annotated]
    for x in datasets:
        rows, columns = horizontal(dataset.dimensions_of(x), x.variables)
        ys, xs = ys | {*rows}, xs | {*columns}
        counted |= {d for v in x.variables.values() for d in v.dims[: v.ndim - (v.dtype == "S1")]}
    plane = [[axis for axis, name in enumerate(names) if name in each] for each in (ys, xs) if each]
    return plane, [[axis] for axis, name in enumerate(names) if name in counted]


def _pad_group(
    x: xr.Dataset, group: Group, shared: Paddings, own: Mapping[Hashable, Paddings]
) -> xr.Dataset:
    changed = {name for name, padding in shared.items() if any(padding.widths)}
    touched = {name for name, variable in x.variables.items() if changed & {*variable.dims}}
    fields = {name: x.variables[name] for name in dataset.fields_of(x)}
    labels = coordinates.Labels(x, touched - fields.keys())
    padding = dataset.DatasetPadding(labels.decoded, shared, own)
    for name in [name for name in fields if name in touched]:
        with dataset.naming(name, fields[name].dims, f"--mode {name}=replicate"):
            stored = group.variables[str(name)]
            fields[name] = _pad_field(str(name), fields[name], stored, padding.of_field(name))
    return labels.encoded(padding.assembled(fields))


def _pad_field(name: str, x: xr.Variable, stored: Stored, paddings: Paddings) -> xr.Variable:
    def with_fill(mode: Mode) -> Mode:
        if x.dtype.kind in "OSUT" and (is_missing(mode) or isinstance(mode.fill, _TypedForAll)):
            return Constant("" if stored.default_fill is None else stored.default_fill)
        return Constant(parse_fill(mode.fill, x.dtype)) if isinstance(mode.fill, _Typed) else mode

    if len({*x.dims}) < x.ndim:
        raise ValueError("it has a dimension twice")
    added, pairs, modes = for_variable(with_modes(paddings, with_fill), x.dims)
    wide = x.set_dims(dict.fromkeys(added, 2) | dict(x.sizes)) if added else x
    job = {axis: Padding(wide.shape[axis], pairs[axis], modes[axis]) for axis in pairs}
    if x.dtype.kind == "f":
        job = jobs.with_default(job, np.nan)
    y, attributes = pad_by_attributes(name, wide.data, stored, job)
    return xr.Variable(x.dims, y[(0,) * len(added)] if added else y, attributes, fastpath=True)


def pad_by_attributes(
    name: str, cells: Array, stored: Stored, job: jobs.Job
) -> tuple[Array, dict[str, Any]]:
    """Pads an array whose CF attributes give its packing. Returns the result and its attributes."""
    attributes, used = dict(stored.attrs), used_modes(job)
    packing = Packing.from_attributes(cells.dtype, attributes, stored.default_fill)
    # A stored zero would pass for a measurement, or for a date.
    if (
        (packing.is_scaled or is_time(attributes))
        and not packing.markers
        and any(map(is_missing, used))
    ):
        job = jobs.with_default(job, np.nan)
        if cells.dtype.kind in "iu":
            limits = np.iinfo(packing.numbers)
            marker = np.array(limits.min or limits.max, packing.numbers).astype(cells.dtype)[()]
            attributes |= {} if (cells == marker).any() else {"_FillValue": marker}
            packing = Packing.from_attributes(cells.dtype, attributes, stored.default_fill)
    y, kept = jobs.run_packed(cells, packing, job)
    if kept is not packing:
        not_kept(f"the packing of {name}, which cannot hold its border")
        attributes = {key: item for key, item in attributes.items() if key not in PACKING}
        attributes |= {"_FillValue": y.dtype.type(np.nan)}
    is_copied = all(
        m.only_copies and (m.reads_data or is_missing(m) or m.fill != m.fill) for m in used
    )
    is_cropped = any(min(padding.widths) < 0 for padding in job.values())
    if (is_cropped or not is_copied) and attributes.pop("actual_range", None) is not None:
        not_kept(f"the actual_range of {name}")
    return y, attributes


def check_variable(name: str, old: Stored, new: Stored, job: jobs.Job) -> None:
    """If a variable's packing is as it was, so must its numbers be. Otherwise xarray decodes it."""
    packings = [Packing.from_attributes(v.cells.dtype, v.attrs) for v in (old, new)]

    def decoded(numbers: np.ndarray, v: Stored) -> np.ndarray:
        notes = {key: v.attrs[key] for key in PACKING if not isinstance(v.attrs.get(key, ""), str)}
        notes |= {key: v.attrs[key] for key in ["_Unsigned"] if key in v.attrs}
        values = xr.decode_cf(xr.Dataset({"v": ("cell", numbers.ravel(), notes)})).v.values
        is_masked = np.isnan(
            Packing.from_attributes(numbers.dtype, v.attrs, v.default_fill).unpack(numbers)
        )
        return np.where(is_masked.ravel(), np.nan, values)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if repr(packings[0]) == repr(packings[1]) or a.dtype.kind not in "iuf":
            return readback.is_same(a, b)
        return readback.is_close(decoded(a, old), decoded(b, new))

    readback.check(f"variable {name!r}", Cells.of(old.cells), Cells.of(new.cells), job, agree)


def check_groups(
    old: Mapping[str, Group], new: Mapping[str, Group], padded: Mapping[str, Padded]
) -> None:
    for path, group in old.items():
        for name, variable in group.variables.items():
            if path not in new or name not in new[path].variables:
                raise ValueError(f"it lacks the variable {name!r}")
            paddings = padded[path].paddings
            job = {axis: paddings[d] for axis, d in enumerate(variable.dims) if d in paddings}
            check_variable(name, variable, new[path].variables[name], job)
