"""NetCDF files. The output has the input's own groups, dimensions, types and attributes."""

import contextlib
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from xarray.backends import CachingFileManager

from anypad._checks import not_kept
from anypad._cli import readback, staging
from anypad._cli.chunked.groups import Group, Padded, Stored, check_groups, pad_groups
from anypad._cli.chunked.scheduling import Runner, Write
from anypad._cli.messages import reading
from anypad._cli.request import Request
from anypad._packing import markers_in

_LIBRARY = threading.RLock()  # The netCDF library serves one thread of a process at a time.
_PROCESS = uuid.uuid4()
_ROOM = "anypad_room"
_BYTES = "latin-1"  # An encoding that gives back the bytes of any text.


def pad_netcdf(source: Path, target: Path, request: Request, run: Runner) -> None:
    with _opened(source, "r") as (manager, old):
        with reading(source):
            # Past the end of a classic file, the library reads zeros and says nothing.
            if old.data_model.startswith("NETCDF3") and source.stat().st_size < _header_bytes(
                old
            ) + sum(v.size * v.dtype.itemsize for v in old.variables.values()):
                raise ValueError("it is cut short")
            groups = _groups(old, manager, source)
        padded = pad_groups(groups, request)
        _write(old, padded, target, run)
        with readback.reading_back(), _opened(target, "r") as (manager, new):
            check_groups(groups, _groups(new, manager, target), padded)


@contextlib.contextmanager
def _opened(path: Path, mode: str, **options: Any) -> Iterator[tuple[CachingFileManager, Any]]:
    manager = CachingFileManager(netCDF4.Dataset, path.resolve(), mode=mode, kwargs=options)
    with reading(path) if mode == "r" else contextlib.nullcontext():
        file = manager.acquire()
    try:
        yield manager, file
    finally:
        with _LIBRARY:
            manager.close()


class _Cells:
    """The stored numbers of a variable. A worker that gets this opens the file for itself."""

    def __init__(self, manager: CachingFileManager, variable: Any, path: Path) -> None:
        self._manager, self._path, self._name = manager, path, _path_of(variable)
        self.shape, self.ndim = variable.shape, variable.ndim
        is_ragged = isinstance(variable.datatype, netCDF4.VLType)
        self.dtype = np.dtype(object) if is_ragged else variable.dtype.newbyteorder("=")
        self.chunk = tuple(chunk) if isinstance(chunk := variable.chunking(), list) else None
        self._home = _PROCESS

    @contextlib.contextmanager
    def _variable(self) -> Iterator[Any]:
        with _LIBRARY:
            variable = self._manager.acquire()[self._name]
            variable.set_auto_maskandscale(False)
            variable.set_auto_chartostring(False)
            yield variable
            if self._home != _PROCESS:  # The next worker must find the file closed.
                self._manager.close()

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with reading(self._path), self._variable() as variable:
            return np.asarray(variable[index or ...], self.dtype)

    def __setitem__(self, index: tuple[slice, ...], cells: np.ndarray) -> None:
        with self._variable() as variable:
            variable.group().set_fill_off()  # Every cell is written.
            if isinstance(variable.datatype, netCDF4.EnumType):
                # The library takes a cell that is no member, such as a fill, only under a mask.
                member = min(variable.datatype.enum_dict.values())
                cells = np.ma.array(cells, mask=True, fill_value=member)
            variable[index or ...] = cells


def _path_of(item: Any) -> str:
    return f"{item.group().path.rstrip('/')}/{item.name}"


def _tree(group: Any) -> list[Any]:
    return [group, *[each for child in group.groups.values() for each in _tree(child)]]


def _attributes(owner: Any) -> dict[str, Any]:
    return {key: owner.getncattr(key) for key in owner.ncattrs()}


def _groups(file: Any, manager: CachingFileManager, path: Path) -> dict[str, Group]:
    def stored(variable: Any) -> Stored:
        cells, fill = _Cells(manager, variable, path), None
        if cells.dtype.kind in "iuf" and cells.dtype.itemsize > 1:  # Bytes have no default fill.
            fill = cells.dtype.type(netCDF4.default_fillvals[cells.dtype.str[1:]])
        elif cells.dtype == object and variable.dtype is not str:
            fill = np.array([np.empty(0, variable.dtype), None], object)[:1]
        return Stored(cells, variable.dimensions, _attributes(variable), cells.chunk, fill)

    return {
        g.path: Group({name: stored(v) for name, v in g.variables.items()}, _attributes(g))
        for g in _tree(file)
    }


def _write(old: Any, padded: Mapping[str, Padded], path: Path, run: Runner) -> None:
    results = {
        variable: padded[group.path].dataset.variables[name]
        for group in _tree(old)
        for name, variable in group.variables.items()
    }
    sizes = {
        _path_of(dimension): size
        for variable, y in results.items()
        for dimension, size in zip(variable.get_dims(), y.shape, strict=True)
    }
    is_classic = old.data_model.startswith("NETCDF3")
    if is_classic:  # The library may crash if it runs out of room.
        staging.take_room(path, 2 * _header_bytes(old) + sum(y.nbytes for y in results.values()))
    with _opened(path, "w", format=old.data_model) as (manager, new):
        if is_classic:  # A header that outgrows its room moves all the data, for each definition.
            new.set_fill_off()
            new.setncattr(_ROOM, " " * (_header_bytes(old) + 1024))
        types: dict[str, Any] = {}
        for group in _tree(old):
            copy = new if group is old else new.createGroup(group.path)
            _copy_attributes(group, copy, padded[group.path].dataset.attrs)
            for name, dimension in group.dimensions.items():
                size = sizes.get(_path_of(dimension), dimension.size)
                copy.createDimension(name, None if dimension.isunlimited() else size)
            types |= {
                n: copy.createEnumType(t.dtype, n, t.enum_dict) for n, t in group.enumtypes.items()
            }
            types |= {n: copy.createVLType(t.dtype, n) for n, t in group.vltypes.items()}
            types |= {n: copy.createCompoundType(t.dtype, n) for n, t in group.cmptypes.items()}
            for variable in group.variables.values():
                _copy_variable(variable, copy, results[variable], types)
                if _ROOM in new.ncattrs():  # The first variable has fixed where the data starts.
                    new.delncattr(_ROOM)
        writes = []
        for variable, y in results.items():
            cells = _Cells(manager, new[_path_of(variable)], path)
            writes.append(Write(y.data, cells, cells.chunk, takes_turns=True))
        manager.close()
        run(writes)


def _copy_variable(old: Any, group: Any, y: xr.Variable, types: Mapping[str, Any]) -> None:
    """Defines a variable like `old`, with the dtype, the shape and the attributes of `y`."""
    is_typed = not isinstance(old.datatype, np.dtype) and y.dtype.kind != "f"
    datatype = (
        types.get(old.datatype.name, str) if is_typed else y.dtype.newbyteorder(old.dtype.byteorder)
    )
    options: dict[str, Any] = {"endian": old.endian()}
    if filters := old.filters():
        options |= {key: filters[key] for key in ("shuffle", "complevel", "fletcher32")}
        options["compression"] = next(
            (k for k in ("zlib", "zstd", "bzip2") if filters.get(k)), None
        )
        if szip := filters.get("szip"):
            options |= {f"szip_{key}": item for key, item in szip.items()}
            options |= {"compression": "szip", "complevel": 1}
        if blosc := filters.get("blosc"):
            options |= {"compression": blosc["compressor"], "blosc_shuffle": blosc["shuffle"]}
    if isinstance(chunk := old.chunking(), list):
        limits = [
            c if d.isunlimited() else n
            for c, d, n in zip(chunk, old.get_dims(), y.shape, strict=True)
        ]
        options["chunksizes"] = np.clip(limits, 1, chunk).tolist()
    attributes = dict(y.attrs)
    fill = attributes.pop("_FillValue", None)
    if fill is not None and y.dtype.kind in "iuf":
        # The library refuses one of another type, and one that no cell can equal marks nothing.
        fill = next(iter(markers_in(y.attrs, y.dtype, ("_FillValue",))), None)
        not_kept(*[f"the _FillValue of {old.name}, which its type cannot hold"] * (fill is None))
    new = group.createVariable(old.name, datatype, old.dimensions, fill_value=fill, **options)
    _copy_attributes(old, new, attributes)


def _copy_attributes(old: Any, new: Any, attributes: Mapping[Any, Any]) -> None:
    """Sets the attributes. Text that has not changed keeps its bytes, whatever their encoding."""
    given = _attributes(old)
    new.setncatts(
        {
            key: old.getncattr(key, _BYTES).encode(_BYTES)
            if isinstance(item, str) and item == given.get(key)
            else item
            for key, item in attributes.items()
        }
    )


def _header_bytes(file: Any) -> int:
    """The smallest size that the header of this classic NetCDF file can have."""
    count = 8 if file.data_model.endswith("DATA") else 4  # The bytes of a length.
    offset = 4 if file.data_model.endswith("CLASSIC") else 8

    def counted(item: Any) -> int:
        size = len(item) if isinstance(item, (str, bytes)) else np.asarray(item).nbytes
        return count + size + -size % 4

    def attributes(owner: Any) -> int:
        each = [counted(name) + 4 + counted(owner.getncattr(name)) for name in owner.ncattrs()]
        return 4 + count + sum(each)

    total = 12 + 3 * count + attributes(file) + sum(counted(n) + count for n in file.dimensions)
    for name, variable in file.variables.items():
        total += counted(name) + count * (variable.ndim + 2) + attributes(variable) + 4 + offset
    return total
