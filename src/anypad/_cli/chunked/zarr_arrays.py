"""Zarr arrays, block by block through Dask."""

import base64
import os
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr

from anypad import _signals
from anypad._cli.chunked.scheduling import Runner, block_shape
from anypad._cli.messages import not_kept, reading
from anypad._cli.packing import pad_by_attributes
from anypad._cli.request import Request
from anypad._types import Array

_CF_KEYS = {"_ARRAY_DIMENSIONS", "scale_factor", "add_offset"}


def pad_zarr_array(source: Path, target: Path, request: Request, run: Runner) -> None:
    stored = open_store(source)
    attributes, fill_value = stored.attrs.asdict(), stored.fill_value
    names = getattr(stored.metadata, "dimension_names", None)
    labels = names or attributes.get("_ARRAY_DIMENSIONS", ())  # xarray's, in Zarr 2.
    job = request.job(stored.shape, request.fill(stored.dtype), tuple(labels))
    unit = stored.shards or stored.chunks
    x = lazily(stored, block_shape(stored.shape, unit), source)
    given = _cf_attributes(stored)
    y, kept = pad_by_attributes(x, given, job, str(source))
    if "_FillValue" in kept.keys() - given.keys():
        marker, is_old = kept["_FillValue"].item(), stored.metadata.zarr_format == 2
        fill_value = marker if is_old else fill_value
        if not is_old and stored.dtype.kind != "f":  # NaN needs no marker.
            attributes["_FillValue"] = marker
    not_kept(*[key for key in ("actual_range", "GeoTransform") if attributes.pop(key, None)])

    with _signals.held():  # Zarr writes from a thread of its own.
        options = {"attributes": attributes, "fill_value": fill_value, "dimension_names": names}
        # With no fill value, a reader may find anything in a chunk that is not there.
        config: Any = {"write_empty_chunks": fill_value is None}
        padded: Any = zarr.from_array(
            target, data=stored, write_data=False, config=config, **options
        )
        padded.resize(y.shape)
    _signals.check()
    run(da.store(y.rechunk(block_shape(y.shape, unit)), padded, lock=False, compute=False))


def _cf_attributes(stored: Any) -> dict[str, Any]:
    """The array's attributes, with `_FillValue` decoded from where xarray stores it.

    In Zarr 2 that is the array's fill value. In Zarr 3 it is an attribute, in base64 for floats.
    """
    attributes: dict[str, Any] = stored.attrs.asdict()
    marker = attributes.get("_FillValue")
    if isinstance(marker, str) and stored.dtype.kind == "f":
        is_coded = marker.endswith("=")
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(marker)) if is_coded else marker
    has_fill = stored.metadata.zarr_format == 2 and stored.fill_value is not None
    if marker is None and has_fill and _CF_KEYS & attributes.keys():
        attributes["_FillValue"] = stored.fill_value
    return attributes


class _Source:
    """Wraps an array in a file, so that an error in reading it names the file."""

    def __init__(self, array: Any, path: Path) -> None:
        self.array, self.path = array, path
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, len(array.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        with reading(self.path):
            return np.asarray(self.array[index])


def lazily(array: Any, block: tuple[int, ...], path: Path) -> Array:
    """A Dask array that reads a stored array in blocks of the given shape."""
    empty = np.empty((0,) * len(block), array.dtype)
    return da.from_array(_Source(array, path), block, name=False, meta=empty)


def open_store(source: Path) -> Any:
    """Opens a Zarr array or group for reading, and refuses one that has an empty chunk file."""
    with reading(source):
        stored = zarr.open(source.resolve(), mode="r")
    for folder, _, names in os.walk(source):
        for path in [Path(folder, name) for name in names if name[0].isdigit() or name == "c"]:
            if path.stat().st_size == 0:  # Zarr would read it as a shard that holds no chunk.
                raise ValueError(f"cannot read {source}: {path} is empty, so its cells are lost")
    return stored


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
