"""Zarr groups whose arrays name their dimensions, as xarray's do."""

from pathlib import Path

import xarray as xr
import zarr

from anypad import _signals
from anypad._cli.chunked.groups import AS_STORED, pad_groups
from anypad._cli.chunked.scheduling import Runner
from anypad._cli.chunked.zarr_arrays import open_store
from anypad._cli.messages import reading
from anypad._cli.request import Request


def pad_zarr_group(source: Path, target: Path, request: Request, run: Runner) -> None:
    root = open_store(source)
    members = dict(root.members(max_depth=None))
    arrays = {path: node for path, node in members.items() if isinstance(node, zarr.Array)}
    is_pyramid = any({"multiscales", "ome"} & {*node.attrs} for node in [root, *members.values()])
    if is_pyramid or not all(map(_has_names, arrays.values())):
        what = "a pyramid of images" if is_pyramid else "a group whose dimensions have no names"
        paths = ", ".join(str(source / path) for path in sorted(arrays))
        raise ValueError(f"{source} is {what}. Pad one of its arrays: {paths}")
    with reading(source):
        groups = {
            path: xr.open_dataset(
                source.resolve(), engine="zarr", group=path, consolidated=False, **AS_STORED
            )
            for path in ["", *sorted(members.keys() - arrays.keys())]
        }
    options = {"zarr_format": root.metadata.zarr_format, "consolidated": False}
    # With no fill value, a reader may find anything in a chunk that is not there.
    options["write_empty_chunks"] = any(array.fill_value is None for array in arrays.values())
    padded = pad_groups(groups, request, source)
    with _signals.held():  # Zarr writes from a thread of its own.
        writes = [
            y.to_zarr(target, group=p, mode="a", compute=False, **options)
            for p, y in padded.items()
        ]
        if root.metadata.consolidated_metadata is not None:
            zarr.consolidate_metadata(target)
    _signals.check()
    run(writes)


def _has_names(array: zarr.Array) -> bool:  # type: ignore[type-arg]
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return bool(names) or not array.ndim
