"""Pads the groups of a Zarr store or a NetCDF file, which xarray has opened as they are stored.

xarray could unpack the values too, but packing them again wraps round silently where a border does
not fit. So `Packing` does that, and cells that are copied keep their stored numbers.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from anypad._api.datasets import check_names, own_mode
from anypad._backends.xarray.dataset import assembled, dimensions_of, fields_of
from anypad._cli import jobs
from anypad._cli.chunked import coordinates
from anypad._cli.chunked.scheduling import block_shape
from anypad._cli.chunked.zarr_arrays import lazily
from anypad._cli.messages import not_kept
from anypad._cli.packing import PACKING, pad_by_attributes
from anypad._cli.request import Request, parse_fill
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.named import Padding, Paddings, by_name, for_variable

AS_STORED: dict[str, Any] = {
    "mask_and_scale": False,
    "decode_times": False,
    "decode_timedelta": False,
    "cache": False,
}
DEFAULT_FILL = "anypad_default_fill"  # A key of a variable's encoding. xarray does not write it.
_EXTENTS = "geospatial_lat_m", "geospatial_lon_m", "geospatial_bounds", "time_coverage_"


class _Typed(str):
    """The text of --value, which each variable reads in its own dtype."""


def pad_groups(groups: dict[str, xr.Dataset], request: Request, source: Path) -> dict[str, Any]:
    """The padded dataset of each group, by its path in the file."""
    sizes = {name: x.sizes[name] for x in groups.values() for name in dimensions_of(x)}
    names, given = tuple(sizes), request.fills_by_name()
    if request.needs_order:
        raise ValueError(
            f"the dimensions of {source} have no order, so name them with --axes. "
            f"They are {', '.join(map(str, names))}"
        )
    fill = {name: _Typed(text) for name, text in given.items()} if given else None
    fill = fill or (request.value and _Typed(request.value))  # type: ignore[assignment]
    fields, padded = [name for x in groups.values() for name in fields_of(x)], {}
    for path, x in groups.items():
        shape = tuple(x.sizes.get(name, size) for name, size in sizes.items())
        job = request.job(shape, fill, names)
        pairs, modes = ({a: p[part] for a, p in job.items()} for part in (1, 2))
        paddings = by_name(names, shape, pairs, modes)  # type: ignore[arg-type]
        check_names(paddings, fields)
        paddings = {name: padding for name, padding in paddings.items() if name in x.sizes}
        padded[path] = _pad_group(_lazy(x, source), paddings)
    return padded


def _chunk_of(variable: xr.Variable) -> Any:
    return next(filter(None, map(variable.encoding.get, ("shards", "chunks", "chunksizes"))), None)


def _lazy(x: xr.Dataset, source: Path) -> xr.Dataset:
    """The dataset with its variables as Dask arrays, except indexes, single cells and text.

    xarray would compute text anyway, to choose how to store it.
    """
    x = x.copy()
    for name, variable in x.variables.items():
        if name not in x.xindexes and variable.size > 1 and variable.dtype.kind not in "OSUT":
            block = block_shape(variable.shape, _chunk_of(variable))
            variable.data = lazily(variable.copy(deep=False), block, source)
    return x


def _pad_group(x: xr.Dataset, paddings: Paddings) -> xr.Dataset:
    changed = {name for name, padding in paddings.items() if any(padding.widths)}
    touched = [name for name, variable in x.variables.items() if changed & set(variable.dims)]
    fields = {
        name: _pad_field(name, x.variables[name], paddings)
        if name in touched
        else x.variables[name]
        for name in fields_of(x)
    }
    labels = {name: coordinates.unpacked(x, name) for name in touched if name not in fields}
    y = assembled(x.assign(labels), fields, paddings)
    y = y.assign({name: coordinates.packed(x, name, y.variables[name]) for name in labels})
    for name, new in y.variables.items():
        old = x.variables[name]
        if name in touched and new.attrs.pop("actual_range", None) is not None:
            not_kept(f"the actual_range of {name}")
        if name in labels:
            coordinates.check_readable(name, new, old)
        _store_as(new, old)
        _move_transform(y, name, paddings)
    stale = [key for key in y.attrs if str(key).startswith(_EXTENTS) and changed]
    y.attrs = {key: value for key, value in y.attrs.items() if key not in stale}
    not_kept(*map(str, stale))
    y.encoding = dict(x.encoding)
    return y[[*x.variables]] if x.variables else y


def _mode_for_field(mode: Mode, name: Hashable, x: xr.Variable) -> Mode:
    """The mode as it applies to one variable, with that variable's own or default fill."""
    if not isinstance(mode, Constant):
        return own_mode(mode, name)
    is_text, fill = x.dtype.kind in "OSUT", mode.value
    if isinstance(fill, dict):
        fill = fill.get(name)
    elif is_text:  # A fill that is given for all variables does not apply to text.
        fill = None
    if isinstance(fill, _Typed):
        return Constant(parse_fill(str(fill), x.dtype))
    if fill is None and x.dtype.kind == "f" and not {*PACKING} & x.attrs.keys():
        return Constant(np.nan)
    return Constant("" if fill is None and is_text else fill)


def _pad_field(name: Hashable, x: xr.Variable, paddings: Paddings) -> xr.Variable:
    try:
        added, pairs, modes = for_variable(paddings, x.dims)
        wide = x.set_dims(dict.fromkeys(added, 2) | dict(x.sizes)) if added else x
        job = {axis: Padding(wide.shape[axis], pairs[axis], modes[axis]) for axis in pairs}
        job = jobs.with_modes(job, lambda mode: _mode_for_field(mode, name, x))
        default_fill = x.encoding.get(DEFAULT_FILL)
        y, attributes = pad_by_attributes(wide.data, x.attrs, job, repr(name), default_fill)
    except (TypeError, ValueError) as error:
        raise ValueError(f"variable {name!r}, with dimensions {x.dims}: {error}") from None
    return xr.Variable(x.dims, y[(0,) * len(added)], attributes)


def _store_as(new: xr.Variable, old: xr.Variable) -> None:
    """Gives a padded variable the chunks and codecs of the original."""
    new.attrs = dict(new.attrs)
    new.encoding = {k: v for k, v in old.encoding.items() if k != "original_shape"}
    if new.dtype != old.dtype or new.dtype.kind in "OT":
        for key in ("dtype", "fill_value", "serializer", "filters"):
            new.encoding.pop(key, None)
    if "_FillValue" not in new.attrs:
        new.encoding["_FillValue"] = None  # xarray would add one to floats.
    if new.encoding.get("chunksizes") and new.shape != old.shape:
        sizes = zip(new.encoding["chunksizes"], new.shape, strict=False)
        new.encoding["chunksizes"] = tuple(max(1, min(pair)) for pair in sizes)
    if new.chunks:
        new.data = new.data.rechunk(block_shape(new.shape, _chunk_of(new)))


def _move_transform(y: xr.Dataset, name: Hashable, paddings: Paddings) -> None:
    """Shifts the origin in a variable's GeoTransform by the padding before the data.

    GDAL and rioxarray keep the grid's origin on the variable that `grid_mapping` names.
    """
    attributes = y.variables[name].attrs
    if "GeoTransform" not in attributes or not any(p.widths[0] for p in paddings.values()):
        return
    text = attributes.pop("GeoTransform")
    users = [v for v in y.variables.values() if v.ndim > 1 and v.attrs.get("grid_mapping") == name]
    if not users:
        not_kept(f"the GeoTransform of {name}")
        return
    rows, columns = (paddings[d].widths[0] if d in paddings else 0 for d in users[0].dims[-2:])
    matrix = np.array(text.split(), float).reshape(2, 3)
    matrix[:, 0] -= matrix[:, 1:] @ (columns, rows)
    attributes["GeoTransform"] = " ".join(map(repr, matrix.ravel().tolist()))
