"""NetCDF files. The output has the input's own groups, dimensions, types and attributes."""

from __future__ import annotations

import contextlib
import math
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import netCDF4
import numpy as np
import xarray as xr
from netCDF4 import Dataset, Dimension
from xarray.backends import CachingFileManager
from xarray.backends.file_manager import FileManager

from anypad._checks import not_kept
from anypad._cli import readback, staging
from anypad._cli.chunked.datasets import FileVariable, Group, PaddedGroup, check_groups, pad_groups
from anypad._cli.chunked.scheduling import Write, Writer
from anypad._cli.flags import Flags
from anypad._cli.messages import reading
from anypad._packing import markers_in
from anypad._types import Shape

Variable: TypeAlias = "netCDF4.Variable[Any]"  # Of any dtype.

_LIBRARY = threading.RLock()  # The netCDF library serves one thread of a process at a time.
_PROCESS = uuid.uuid4()  # It tells this process from a worker.
_ROOM = "anypad_room"  # A passing attribute, which keeps room in the header of a classic file.
_ROUNDING = "least_significant_digit", "_Quantize"  # Attributes that change what is written.


def pad(source: Path, target: Path, flags: Flags, write: Writer) -> None:
    with contextlib.ExitStack() as stack:
        with reading(source):
            manager, old = stack.enter_context(_opened(source, "r"))
            groups = _groups(old, manager, source)
            # Past the end of a classic file, the library reads zeros and says nothing.
            if old.disk_format == "NETCDF3" and source.stat().st_size < _least_bytes(old):
                raise ValueError("it is cut short")
        padded = pad_groups(groups, flags)
        _write(old, padded, target, write)
        with readback.reading_back(), _opened(target, "r") as (manager, new):
            check_groups(groups, _groups(new, manager, target), padded)


@contextlib.contextmanager
def _opened(path: Path, mode: str, **options: str) -> Iterator[tuple[FileManager[Any], Dataset]]:
    manager = CachingFileManager(Dataset, path.resolve(), mode=mode, kwargs=options)  # type: ignore[type-var]
    try:
        yield manager, manager.acquire()
    finally:
        with _LIBRARY:
            manager.close()


class _NetCDFCells:
    """The stored numbers of a variable. A worker that gets this opens the file for itself."""

    def __init__(self, manager: FileManager[Any], variable: Variable, path: Path) -> None:
        self._manager, self._path, self._name = manager, path, _path_of(variable)
        self.shape, self.ndim = variable.shape, variable.ndim
        is_ragged = isinstance(variable.datatype, netCDF4.VLType)
        self.dtype = np.dtype(object) if is_ragged else variable.dtype.newbyteorder("=")
        self.chunk = tuple(chunk) if isinstance(chunk := variable.chunking(), list) else None
        self._home = _PROCESS

    @contextlib.contextmanager
    def _variable(self) -> Iterator[Variable]:
        with _LIBRARY:
            variable = self._manager.acquire()[self._name]
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            yield variable
            if self._home != _PROCESS:  # The next worker must find the file closed.
                self._manager.close()

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with reading(self._path), self._variable() as variable:
            cells = _read(variable, index)
        is_one_array = self.dtype == object and not self.ndim
        return _cell(cells) if is_one_array else np.asarray(cells, self.dtype)

    def __setitem__(self, index: tuple[slice, ...], cells: np.ndarray) -> None:
        with self._variable() as variable:
            variable.group().set_fill_off()  # Every cell is written.
            if isinstance(variable.datatype, netCDF4.EnumType):
                members, fill = [*variable.datatype.enum_dict.values()], variable.get_fill_value()
                if not np.isin(cells, [*members, fill]).all():
                    raise ValueError(f"{self._name} can hold only {members}. Give it a --value")
                # The library takes a cell that is no member, as a fill is, only under a mask.
                cells = np.ma.array(cells, mask=True, fill_value=members[0])
            variable[index or ...] = cells if index else cells[()]


def _read(variable: Variable, index: tuple[Any, ...]) -> Any:
    """`variable[index]`, in parts that lie within the records that it was given, or past them.

    Unless only the first dimension is unlimited, the library misplaces the cells of a read that
    crosses that end, and leaves others as it found them in memory.
    """
    unlimited = [axis for axis, dim in enumerate(variable.get_dims()) if dim.isunlimited()]
    spans = {a: range(variable.shape[a])[index[a]] for a in unlimited if type(index[a]) is slice}
    spans = {axis: span for axis, span in spans.items() if len(span) > 1}
    if unlimited == [0] or not spans:
        return variable[index or ...]
    last = tuple(spans[axis][-1] if axis in spans else at for axis, at in enumerate(index))
    if _was_written(variable, last):
        return variable[index]
    axis, span = max(spans.items(), key=lambda item: len(item[1]))
    middle = span[len(span) // 2]
    halves = slice(span.start, middle, span.step), slice(middle, span.stop, span.step)
    parts = [_read(variable, (*index[:axis], half, *index[axis + 1 :])) for half in halves]
    return np.concatenate(parts, sum(type(at) is slice for at in index[:axis]))


def _was_written(variable: Variable, index: tuple[Any, ...]) -> bool:
    """True if some of these cells are known not to be the fill."""
    if not isinstance(variable.datatype, np.dtype):
        return False
    cells = np.asarray(variable[index], variable.dtype)
    fill = getattr(variable, "_FillValue", netCDF4.default_fillvals[variable.dtype.str[1:]])
    return not readback.is_same(cells, np.full_like(cells, fill))


def _cell(item: object) -> np.ndarray:
    """An array of one cell, which holds an array or a text of any length."""
    return np.array([item, None], object)[:1].reshape(())


def _path_of(item: Variable | Dimension) -> str:
    return f"{item.group().path.rstrip('/')}/{item.name}"


def _tree(group: Dataset) -> list[Dataset]:
    return [group, *[each for child in group.groups.values() for each in _tree(child)]]


def _attributes(owner: Dataset | Variable) -> dict[str, Any]:
    return {key: owner.getncattr(key) for key in owner.ncattrs()}


def _groups(file: Dataset, manager: FileManager[Any], path: Path) -> dict[str, Group]:
    def stored(variable: Variable) -> FileVariable:
        cells, fill = _NetCDFCells(manager, variable, path), None
        if cells.dtype.kind in "iuf" and cells.dtype.itemsize > 1:  # Bytes have no default fill.
            fill = cells.dtype.type(netCDF4.default_fillvals[cells.dtype.str[1:]])
        elif cells.dtype == object and isinstance(variable.dtype, np.dtype):
            fill = _cell(np.empty(0, variable.dtype))
        return FileVariable(cells, variable.dimensions, _attributes(variable), cells.chunk, fill)

    return {
        g.path: Group({name: stored(v) for name, v in g.variables.items()}, _attributes(g))
        for g in _tree(file)
    }


def _write(old: Dataset, padded: Mapping[str, PaddedGroup], path: Path, write: Writer) -> None:
    results = {v: padded[g.path].variables[n] for g in _tree(old) for n, v in g.variables.items()}
    sizes = {_path_of(d): y.sizes[d.name] for v, y in results.items() for d in v.get_dims()}
    types: dict[str, Any] = {}
    room = _header_bytes(old) + 1024 if old.disk_format == "NETCDF3" else 0
    if room:  # The library may crash if the disk fills.
        staging.take_room(path, 2 * room + sum(y.nbytes for y in results.values()))
    with _opened(path, "w", format=old.data_model) as (manager, new):
        if room:  # A header that outgrows its room moves all the data, for each definition.
            new.set_fill_off()
            new.setncattr(_ROOM, " " * room)
        for group in _tree(old):
            copy = new if group is old else new.createGroup(group.path)
            _copy_attributes(group, copy, padded[group.path].attrs)
            for name, dimension in group.dimensions.items():
                size = sizes.get(_path_of(dimension), dimension.size)
                copy.createDimension(name, None if dimension.isunlimited() else size)
            for name, kind in group.enumtypes.items():
                types[name] = copy.createEnumType(kind.dtype, name, kind.enum_dict)
            types |= {n: copy.createVLType(t.dtype, n) for n, t in group.vltypes.items()}
            types |= {n: copy.createCompoundType(t.dtype, n) for n, t in group.cmptypes.items()}
            for variable in group.variables.values():
                _copy_variable(variable, copy, results[variable], types)
                if room and _ROOM in new.ncattrs():  # The first has fixed where the data starts.
                    new.delncattr(_ROOM)
        targets = {v: _NetCDFCells(manager, new[_path_of(v)], path) for v in results}
        writes = [
            Write(y.data, targets[v], targets[v].chunk, takes_turns=True)
            for v, y in results.items()
        ]
        write([each for each in writes if isinstance(each.data, np.ndarray)])
        manager.close()  # So that workers can open it.
        write([each for each in writes if not isinstance(each.data, np.ndarray)])
        for variable, y in results.items():
            if late := {key: item for key, item in y.attrs.items() if key.startswith(_ROUNDING)}:
                manager.acquire()[_path_of(variable)].setncatts(late)


def _copy_variable(old: Variable, group: Dataset, y: xr.Variable, types: Mapping[str, Any]) -> None:
    """Defines a variable like `old`, with the dtype, the shape and the attributes of `y`."""
    if isinstance(old.datatype, np.dtype) or y.dtype.kind == "f":
        # In any other order, netCDF 4.9 writes swapped bytes to a file that was reopened.
        datatype = y.dtype.newbyteorder("=")
    else:
        datatype = types.get(old.datatype.name, str)
    fill, options = y.attrs.get("_FillValue"), _storage_options(old, y.shape)
    if fill is not None and y.dtype.kind in "iuf":
        # The library refuses one of another type, and one that no cell can equal marks nothing.
        fill = next(iter(markers_in(y.attrs, y.dtype, ("_FillValue",))), None)
        if fill is None:
            not_kept(f"the _FillValue of {old.name}, which its type cannot hold")
    new = group.createVariable(old.name, datatype, old.dimensions, fill_value=fill, **options)
    early = [key for key in y.attrs if key != "_FillValue" and not key.startswith(_ROUNDING)]
    _copy_attributes(old, new, {key: y.attrs[key] for key in early})


def _storage_options(old: Variable, shape: Shape) -> dict[str, Any]:
    """The arguments with which a new variable is compressed and chunked as `old` is."""
    filters: Mapping[str, Any] = old.filters() or {}
    options = {key: filters[key] for key in ("shuffle", "complevel", "fletcher32") if filters}
    options["compression"] = next(filter(filters.get, ("zlib", "zstd", "bzip2")), None)
    if szip := filters.get("szip"):
        options |= {"compression": "szip", "complevel": 1} | {f"szip_{k}": szip[k] for k in szip}
    if blosc := filters.get("blosc"):
        options |= {"compression": blosc["compressor"], "blosc_shuffle": blosc["shuffle"]}
    if isinstance(chunk := old.chunking(), list):
        is_unlimited = [dimension.isunlimited() for dimension in old.get_dims()]
        options["chunksizes"] = np.where(is_unlimited, chunk, np.clip(shape, 1, chunk)).tolist()
    return options


def _copy_attributes(
    old: Dataset | Variable, new: Dataset | Variable, attributes: Mapping[Any, object]
) -> None:
    """Sets the attributes. Text that has not changed keeps its bytes, whatever their encoding."""
    texts = {key: item for key, item in _attributes(old).items() if type(item) is str}
    same = [key for key, text in texts.items() if attributes.get(key) == text]
    as_stored = {key: old.getncattr(key, "latin-1").encode("latin-1") for key in same}
    new.setncatts({**attributes, **as_stored})


def _least_bytes(file: Dataset) -> int:
    """The smallest size that a classic NetCDF file with this header can have."""
    cells = [math.prod(v.shape) * v.dtype.itemsize for v in file.variables.values()]
    return _header_bytes(file) + int(sum(cells))


def _header_bytes(file: Dataset) -> int:
    count = 8 if file.data_model.endswith("DATA") else 4  # The bytes of a length.
    offset = 4 if file.data_model.endswith("CLASSIC") else 8

    def counted(item: object) -> int:
        size = len(item) if isinstance(item, (str, bytes)) else np.asarray(item).nbytes
        return count + size + -size % 4

    def attributes(owner: Dataset | Variable) -> int:
        each = [counted(name) + 4 + counted(owner.getncattr(name)) for name in owner.ncattrs()]
        return 4 + count + sum(each)

    total = 12 + 3 * count + attributes(file) + sum(counted(n) + count for n in file.dimensions)
    for name, variable in file.variables.items():
        total += counted(name) + count * (variable.ndim + 2) + attributes(variable) + 4 + offset
    return total
