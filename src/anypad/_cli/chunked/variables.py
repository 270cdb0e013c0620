"""One variable of a Zarr store or a NetCDF file, whose CF attributes give its packing."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from anypad._backends import packed
from anypad._checks import not_kept
from anypad._cli import readback
from anypad._cli.chunked.scheduling import block_shape
from anypad._cli.request import Typed
from anypad._packing import PACKING, Packing, is_time
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.named import Padding, Paddings, for_variable, used_modes, with_modes
from anypad._types import Shape


class Stored(NamedTuple):
    """A variable as its file has it. `cells` is read by slices, and can be sent to a worker."""

    cells: Any
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    chunk: Shape | None
    default_fill: Any = None  # What a cell that was never written holds, if readers mask that.

    def variable(self) -> xr.Variable:
        shape, empty = self.cells.shape, np.empty((0,) * len(self.dims), self.cells.dtype)
        if np.prod(shape) <= 1:
            data = self.cells[tuple(map(slice, shape))]
        else:
            data = da.from_array(self.cells, block_shape(shape, self.chunk), name=False, meta=empty)
        return xr.Variable(self.dims, data, self.attrs, fastpath=True)

    def packing(self) -> Packing:
        return Packing.from_attributes(self.cells.dtype, self.attrs, self.default_fill)


def pad_variable(
    name: Hashable, old: Stored, paddings: Paddings, blank: float = np.nan
) -> xr.Variable:
    """`blank` is the default border of floats that have no marker."""
    x, dtype = old.variable(), old.cells.dtype

    def with_fill(mode: Mode) -> Mode:
        is_typed = isinstance(mode.fill, Typed)
        if dtype.kind in "OSUT" and (is_missing(mode) or (is_typed and mode.fill.is_for_all)):
            return Constant("" if old.default_fill is None else old.default_fill)
        return Constant(mode.fill.read(dtype)) if is_typed else mode

    added, pairs, modes = for_variable(with_modes(paddings, with_fill), x.dims)
    cells = x.set_dims(dict.fromkeys(added, 2) | dict(x.sizes)).data if added else x.data
    job = {axis: Padding(cells.shape[axis], pairs[axis], modes[axis]) for axis in pairs}
    used, packing = used_modes(job), old.packing()
    if not packing.markers and any(map(is_missing, used)):
        if packing.is_scaled or is_time(old.attrs):  # A stored 0 would pass for a value or a date.
            old, job = _with_marker(old, cells), packed.with_default(job, np.nan)
        job, packing = packed.with_default(job, blank) if dtype.kind in "fc" else job, old.packing()
    y, kept = packed.pad_packed(cells, packing, job)
    attributes = dict(old.attrs)
    if kept is not packing:
        if packing.is_scaled and _has_unwritten(old, cells):
            raise ValueError("its packing cannot hold the border, and readers differ on its gaps")
        not_kept(f"the packing of {name}, which cannot hold its border")
        attributes = {key: item for key, item in attributes.items() if key not in PACKING}
        attributes["_FillValue"] = y.dtype.type(np.nan)
    is_same = all(is_missing(m) or (m.only_copies and m.reads_data) for m in used)
    if (not is_same or min(map(min, pairs.values())) < 0) and "actual_range" in attributes:
        not_kept(f"the actual_range of {name}")
        del attributes["actual_range"]
    return xr.Variable(x.dims, y[(0,) * len(added)] if added else y, attributes, fastpath=True)


def _has_unwritten(old: Stored, cells: Any) -> bool:
    """True if it has cells that netCDF's readers mask for want of a _FillValue. xarray does not."""
    return old.packing().default_fill is not None and bool((cells == old.default_fill).any())


def _with_marker(old: Stored, cells: Any) -> Stored:
    """Makes an end of an integer's range the marker of missing values, unless a cell has it."""
    if cells.dtype.kind not in "iu":
        return old
    limits = np.iinfo(old.packing().numbers)
    marker = np.array(limits.min or limits.max, limits.dtype).astype(cells.dtype)[()]
    key = "missing_value" if _has_unwritten(old, cells) else "_FillValue"
    return old if (cells == marker).any() else old._replace(attrs=old.attrs | {key: marker})


def check_variable(name: str, old: Stored, new: Stored, paddings: Paddings) -> None:
    """If a variable's packing is as it was, so must its numbers be. Otherwise xarray decodes it."""

    def decoded(numbers: np.ndarray, v: Stored) -> np.ndarray:
        notes = {k: item for k, item in v.attrs.items() if k in PACKING and k != "missing_value"}
        values = xr.decode_cf(xr.Dataset({"v": (v.dims, numbers, notes)})).v.values
        return np.where(np.isnan(v.packing().unpack(numbers)), np.nan, values)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if a.dtype.kind not in "iuf" or repr(old.packing()) == repr(new.packing()):
            return readback.is_same(a, b)
        return readback.is_close(decoded(a, old), decoded(b, new))

    job = {axis: paddings[dim] for axis, dim in enumerate(old.dims) if dim in paddings}
    readback.check(f"variable {name!r}", old.cells, new.cells, job, agree)
