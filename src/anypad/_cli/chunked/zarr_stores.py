"""Zarr arrays, and groups whose arrays name their dimensions. The output starts as a copy."""

import base64
import json
import os
import shutil
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from anypad._backends.xarray.fields import for_field
from anypad._backends.xarray.positions import Positions
from anypad._checks import not_kept
from anypad._cli import readback, signals
from anypad._cli.chunked import datasets
from anypad._cli.chunked.datasets import FileVariable, Group, check_variable, pad_variable
from anypad._cli.chunked.scheduling import Write, Writer
from anypad._cli.files import is_zarr
from anypad._cli.flags import Flags
from anypad._cli.messages import reading
from anypad._spec.named import by_job, with_modes

_DIMENSIONS = "_ARRAY_DIMENSIONS"  # Where xarray names them in Zarr 2.
_METADATA = "zarr.json", ".zarray", ".zgroup", ".zattrs"


def pad(source: Path, target: Path, flags: Flags, write: Writer) -> None:
    for folder, _, names in os.walk(source):
        for path in [Path(folder, name) for name in names if name[0].isdigit() or name == "c"]:
            if path.stat().st_size == 0:  # Zarr would read it as a shard that holds no chunk.
                raise ValueError(f"cannot read {source}: {path} is empty, so its cells are lost")
    with reading(source):
        root = zarr.open(source.resolve(), mode="r")
    if isinstance(root, zarr.Array):
        _pad_array(source, target, flags, write)
    else:
        _pad_group(source, target, flags, write)


def _pad_array(source: Path, target: Path, flags: Flags, write: Writer) -> None:
    old = _variable(source, source)
    numbered = flags.paddings(old.cells.shape, flags.fill(old.cells.dtype), old.dims)
    paddings = with_modes(
        by_job(old.dims, numbered), lambda m: for_field(m, source.name, old.attrs)
    )
    y = pad_variable(source, old, paddings, blank=0)
    y.attrs = Positions(old.variable().sizes, paddings, {}, {}).moved(y.attrs, None)
    write(_prepared(source, target, old, y))
    with readback.reading_back():
        check_variable(source.name, old, _variable(target, target), paddings)


def _pad_group(source: Path, target: Path, flags: Flags, write: Writer) -> None:
    old = _groups(source)
    arrays = {source / p[1:] / n: v for p, group in old.items() for n, v in group.variables.items()}
    is_pyramid = any({"multiscales", "ome"} & {*group.attrs} for group in old.values())
    lacks_names = any(_unnamed(a) == d for v in arrays.values() for a, d in enumerate(v.dims))
    if is_pyramid or lacks_names:
        what = "a pyramid of images" if is_pyramid else "a group whose dimensions have no names"
        raise ValueError(
            f"{source} is {what}. Pad one of its arrays: {', '.join(map(str, arrays))}"
        )
    padded, writes = datasets.pad_groups(old, flags), []
    for path, y in padded.items():
        here, there = source / path[1:], target / path[1:]
        _copy(here, there, {*old[path].variables, *[Path(p).name for p in old]})
        _set_attributes(zarr.open_group(there, mode="r+", use_consolidated=False), y.attrs)
        for name, stored in old[path].variables.items():
            is_changed = any(any(p.widths) for dim, p in y.paddings.items() if dim in stored.dims)
            writes += _prepared(here / name, there / name, stored, y.variables[name], is_changed)
    write(writes)
    for path in sorted(old, reverse=True):
        if zarr.open_group(source / path[1:], mode="r").metadata.consolidated_metadata is not None:
            with signals.held():
                zarr.consolidate_metadata(target / path[1:])
    with readback.reading_back():
        datasets.check_groups(old, _groups(target), padded)


class _ZarrCells:
    """Wraps an array in a store, so that an error in reading it names the store."""

    def __init__(self, array: "zarr.Array[Any]", store: Path) -> None:
        self.array, self.store = array, store
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with reading(self.store):
            return np.asarray(self.array[index], self.dtype)


def _groups(store: Path, path: str = "/") -> dict[str, Group]:
    with reading(store):
        group = zarr.open_group(store.resolve() / path[1:], mode="r", use_consolidated=False)
        # Zarr's own list leaves out the arrays that it cannot read.
        names = sorted(group.group_keys())
        folders = [p for p in sorted((store / path[1:]).iterdir()) if is_zarr(p)]
        arrays = {p.name: _variable(p, store) for p in folders if p.name not in names}
        found = {path: Group(arrays, group.attrs.asdict())}
    for name in names:
        found |= _groups(store, f"{path.rstrip('/')}/{name}")
    return found


def _variable(path: Path, store: Path) -> FileVariable:
    """An array, with `_FillValue` decoded from where xarray stores it.

    In Zarr 2 that is the array's fill value. In Zarr 3 it is an attribute, in base64 for floats.
    """
    array = zarr.open_array(path.resolve(), mode="r")
    attributes: dict[str, Any] = array.attrs.asdict()
    marker = attributes.get("_FillValue")
    if isinstance(marker, str) and array.dtype.kind == "f":
        coded = np.frombuffer(base64.b64decode(marker))[0] if marker.endswith("=") else marker
        attributes["_FillValue"] = float(coded)
    has_fill = array.metadata.zarr_format == 2 and array.fill_value is not None
    if marker is None and has_fill and {_DIMENSIONS, "scale_factor", "add_offset"} & {*attributes}:
        attributes["_FillValue"] = array.fill_value
    names = getattr(array.metadata, "dimension_names", None) or attributes.get(_DIMENSIONS)
    dims = tuple(name or _unnamed(axis) for axis, name in enumerate(names or [None] * array.ndim))
    return FileVariable(_ZarrCells(array, store), dims, attributes, array.shards or array.chunks)


def _unnamed(axis: int) -> str:
    return f"axis {axis}"


def _prepared(
    source: Path, target: Path, old: FileVariable, y: xr.Variable, is_changed: bool = True
) -> list[Write]:
    """Makes the array for `y`, with the metadata of `old`. An unchanged one is copied whole."""
    assert isinstance(old.cells, _ZarrCells)
    array, attributes = old.cells.array, dict(y.attrs)
    marker = attributes.pop("_FillValue", None)
    options: dict[str, Any] = {}
    if repr(marker) == repr(old.attrs.get("_FillValue")) and y.dtype == array.dtype:
        attributes |= {key: array.attrs[key] for key in ["_FillValue"] if key in array.attrs}
    elif array.metadata.zarr_format == 2 or y.dtype.kind == "f":  # In Zarr 3, NaN needs no marker.
        options["fill_value"] = np.nan if y.dtype.kind == "f" else marker
    elif marker is not None:
        attributes["_FillValue"] = marker
    is_narrow = is_changed and any(_narrows(each, y.dtype) for each in array.filters)
    if is_narrow:
        not_kept(f"the filters of {source.name}, which may not hold its border")
    with signals.held():  # Zarr writes from a thread of its own.
        if options or is_narrow or y.dtype != array.dtype:
            kept = "chunks", "shards", "compressors", "fill_value"
            options["filters"] = array.filters if y.dtype == array.dtype and not is_narrow else None
            options = {key: getattr(array, key) for key in kept} | options
            options["zarr_format"] = array.metadata.zarr_format
            options["dimension_names"] = getattr(array.metadata, "dimension_names", None)
            zarr.create_array(target, shape=y.shape, dtype=y.dtype, **options)
        else:
            chunks = {*os.listdir(source)} - {*_METADATA}
            _copy(source, target, left_out=chunks if is_changed else set())
        # With no fill value, a reader may find anything in a chunk that is not there.
        with zarr.config.set({"array.write_empty_chunks": array.fill_value is None}):
            new = zarr.open_array(target, mode="r+")
        new.resize(y.shape)
        _set_attributes(new, attributes)
    signals.check()
    return [Write(y.data, new, old.chunk)] if is_changed else []


def _narrows(codec: object, dtype: np.dtype) -> bool:
    """True for a filter that could wrap a border round without a word, or spread a NaN."""
    name = type(codec).__name__
    return name in ("FixedScaleOffset", "AsType") or (name == "Delta" and dtype.kind == "f")


def _copy(source: Path, target: Path, left_out: set[str]) -> None:
    """Copies a folder, but not its permissions, since an archive may be read-only."""
    target.mkdir()
    for path in [path for path in source.iterdir() if path.name not in left_out]:
        if path.is_dir():
            _copy(path, target / path.name, set())
        else:
            shutil.copyfile(path, target / path.name)


def _set_attributes(
    node: "zarr.Array[Any] | zarr.Group", attributes: Mapping[Hashable, object]
) -> None:
    with signals.held():
        node.attrs.put(json.loads(json.dumps(attributes, default=lambda array: array.tolist())))


def check_place(target: Path) -> None:
    """Refuses a target inside a group that has consolidated metadata.

    Readers trust that metadata over the arrays' own, and it would be out of date.
    """
    for folder in target.resolve().parents:
        try:
            group = zarr.open_group(folder, mode="r")
        except (ValueError, OSError):
            return
        if group.metadata.consolidated_metadata is not None:
            raise ValueError(
                f"{target} lies in a group whose consolidated metadata would go stale. "
                f"Write it outside {folder}"
            )
