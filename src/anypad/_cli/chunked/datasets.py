"""Pads the variables and groups of a Zarr store or a NetCDF file, as their numbers are stored.

Nothing is decoded, so the output has the input's own numbers. A variable's CF attributes give its
packing. The library decides each variable's mode and continues the labels, as for any Dataset.
"""

from collections.abc import Hashable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Protocol

import dask.array as da
import numpy as np
import xarray as xr

from anypad._backends import packed
from anypad._backends.xarray import axes, dataset, encoding
from anypad._checks import not_kept
from anypad._cli import readback
from anypad._cli.chunked.scheduling import block_shape
from anypad._cli.flags import FillText, Flags
from anypad._packing import PACKING, VALID, Packing, is_time
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.named import Padding, Paddings, by_job, for_variable, used_modes, with_modes
from anypad._types import Array, Shape


class FileCells(Protocol):
    """The stored numbers of a variable. They can be sent to a worker, which reads by slices."""

    shape: Shape
    dtype: np.dtype

    def __getitem__(self, index: tuple[slice, ...], /) -> np.ndarray: ...


class FileVariable(NamedTuple):
    """A variable as its file has it."""

    cells: FileCells
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    chunk: Shape | None
    default_fill: Any = None  # What a cell that was never written holds, if readers mask that.

    def variable(self) -> xr.Variable:
        shape, empty = self.cells.shape, np.empty((0,) * len(self.dims), self.cells.dtype)
        if np.prod(shape) <= 1:
            data: Array = self.cells[tuple(map(slice, shape))]
        else:
            data = da.from_array(self.cells, block_shape(shape, self.chunk), name=False, meta=empty)
        return xr.Variable(self.dims, data, self.attrs, fastpath=True)

    def packing(self) -> Packing:
        return Packing.from_attributes(self.cells.dtype, self.attrs, self.default_fill)


def pad_variable(
    name: Hashable, old: FileVariable, paddings: Paddings, blank: float = np.nan
) -> xr.Variable:
    """`blank` is the default border of floats that have no marker."""
    x, dtype = old.variable(), old.cells.dtype

    def with_fill(mode: Mode) -> Mode:
        is_typed = isinstance(mode.fill, FillText)
        if dtype.kind in "OSUT" and (is_missing(mode) or (is_typed and mode.fill.is_for_all)):
            return Constant("" if old.default_fill is None else old.default_fill)
        return Constant(mode.fill.read(dtype)) if is_typed else mode

    added, pairs, modes = for_variable(with_modes(paddings, with_fill), x.dims)
    cells = x.set_dims(dict.fromkeys(added, 1) | dict(x.sizes)).data if added else x.data
    numbered = {axis: Padding(cells.shape[axis], pairs[axis], modes[axis]) for axis in pairs}
    used, packing = used_modes(numbered), old.packing()
    if not packing.markers and any(map(is_missing, used)):
        if packing.is_scaled or is_time(old.attrs):  # A stored 0 would pass for a value or a date.
            old, numbered = _with_marker(old, cells), packed.with_default(numbered, np.nan)
            packing = old.packing()
        elif dtype.kind in "fc":
            numbered = packed.with_default(numbered, blank)
    y, new_packing = packed.pad_packed(cells, packing, numbered)
    attributes = dict(old.attrs)
    if new_packing is not packing:
        if packing.is_scaled and _has_unwritten(old, cells):
            raise ValueError("its packing cannot hold the border, and readers differ on its gaps")
        not_kept(f"the packing of {name}, which cannot hold its border")
        attributes = {key: item for key, item in attributes.items() if key not in PACKING}
        attributes["_FillValue"] = y.dtype.type(np.nan)
    adds_values = not all(is_missing(m) or (m.only_copies and m.reads_data) for m in used)
    crops = any(min(pair) < 0 for pair in pairs.values())
    if (adds_values or crops) and "actual_range" in attributes:
        not_kept(f"the actual_range of {name}")
        del attributes["actual_range"]
    return xr.Variable(x.dims, y[(0,) * len(added)] if added else y, attributes, fastpath=True)


def _has_unwritten(old: FileVariable, cells: Array) -> bool:
    """True if it has cells that netCDF's readers mask for want of a _FillValue. xarray does not."""
    return old.packing().default_fill is not None and bool((cells == old.default_fill).any())


def _with_marker(old: FileVariable, cells: Array) -> FileVariable:
    """Makes an end of an integer's range the marker of missing values, unless a cell has it."""
    if cells.dtype.kind not in "iu":
        return old
    limits = np.iinfo(old.packing().numbers)
    marker = np.array(limits.min or limits.max, limits.dtype).astype(cells.dtype)[()]
    key = "missing_value" if _has_unwritten(old, cells) else "_FillValue"
    return old if (cells == marker).any() else old._replace(attrs=old.attrs | {key: marker})


def check_variable(name: str, old: FileVariable, new: FileVariable, paddings: Paddings) -> None:
    """If a variable's packing is as it was, so must its numbers be. Otherwise xarray decodes it."""

    def decoded(numbers: np.ndarray, v: FileVariable) -> np.ndarray:
        notes = {k: item for k, item in v.attrs.items() if k in PACKING and k != "missing_value"}
        values = xr.decode_cf(xr.Dataset({"v": (v.dims, numbers, notes)})).v.values
        return np.where(np.isnan(v.packing().unpack(numbers)), np.nan, values)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if a.dtype.kind not in "iuf" or repr(old.packing()) == repr(new.packing()):
            return readback.is_same(a, b)
        return readback.is_close(decoded(a, old), decoded(b, new))

    numbered = {axis: paddings[dim] for axis, dim in enumerate(old.dims) if dim in paddings}
    readback.check(f"variable {name!r}", old.cells, new.cells, numbered, agree)


class Group(NamedTuple):
    variables: dict[str, FileVariable]
    attrs: dict[str, Any]


class PaddedGroup(NamedTuple):
    variables: dict[Hashable, xr.Variable]
    attrs: dict[Hashable, object]
    paddings: Paddings


def pad_groups(groups: Mapping[str, Group], flags: Flags) -> dict[str, PaddedGroup]:
    """Pads each group. Their keys are paths, such as "/" and "/forecast"."""
    datasets = {path: _as_dataset(path, groups) for path in groups}
    sizes = {name: x.sizes[name] for x in datasets.values() for name in dataset.dimensions_of(x)}
    fields = [name for x in datasets.values() for name in dataset.fields_of(x)]
    names, flags_by_variable = tuple(sizes), flags.by_variable({*fields})
    if not names:
        raise ValueError("it has no variable with a dimension to pad")
    plane, all_axes = axes.usual_axes([*datasets.values()], names)
    if flags.needs_order(has_plane=bool(plane)):
        listed = ", ".join(map(str, names))
        raise ValueError(
            f"its dimensions have no order, so name them with --axes. They are {listed}"
        )

    def paddings_of(x: xr.Dataset, variable: Hashable) -> Paddings:
        shape = tuple(x.sizes.get(name, size) for name, size in sizes.items())
        own, is_plane = flags_by_variable[variable], len(plane) == 2
        numbered = own.paddings(shape, flags.typed_fill(), names, plane or all_axes, is_plane)
        paddings = by_job(names, numbered)
        dataset.check_names(paddings, fields)
        return {name: padding for name, padding in paddings.items() if name in x.sizes}

    padded = {}
    for path, x in datasets.items():
        own = {name: paddings_of(x, name) for name in flags_by_variable if name in x.data_vars}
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
) -> PaddedGroup:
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
    return PaddedGroup({**y.variables, **stored}, y.attrs, shared)


def _as_stored(name: Hashable, new: xr.Variable, old: xr.Variable) -> xr.Variable:
    """Labels in the type that the file has for them, if that holds them."""
    is_needed = old.dims == (name,) or (is_time(old.attrs) and "calendar" in old.attrs)
    values = encoding.decoded(new)
    if is_needed and values.isnull().any() and not encoding.decoded(old).isnull().any():
        raise ValueError(
            f"{name!r} has no regular step to continue, and readers need all its labels. "
            "Name the other dimensions with --axes"
        )
    if old.dtype.kind not in "iuf":
        blank = "" if old.dtype.kind in "OSUT" else old.dtype.type()
        return new.copy(data=np.where(new.isnull(), blank, new.values).astype(old.dtype))
    if new.dtype != old.dtype:
        new = encoding.encoded(values, xr.Variable(old.dims, old.data, new.attrs))
    if any(key in old.attrs and key not in new.attrs for key in VALID):
        not_kept(f"the valid range of {name}")
    if new.dtype != old.dtype:
        not_kept(f"the type of {name}")
    return new


def check_groups(
    old: Mapping[str, Group], new: Mapping[str, Group], padded: Mapping[str, PaddedGroup]
) -> None:
    for path, group in old.items():
        for name, variable in group.variables.items():
            if path not in new or name not in new[path].variables:
                raise ValueError(f"it lacks the variable {name!r}")
            check_variable(name, variable, new[path].variables[name], padded[path].paddings)
