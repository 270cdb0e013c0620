"""Zarr arrays, chunk by chunk through Dask."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask.array as da
import zarr
from dask.diagnostics.progress import ProgressBar

from anypad._api.padding import pad
from anypad._cli.request import Request
from anypad._settings import get_num_threads

_CONNECT_SECONDS = 10


def pad_zarr(source: Path, target: Path, request: Request, scheduler: str | None) -> None:
    stored = _open(source)
    unit = stored.shards or stored.chunks  # Two tasks must not write one file.
    names = getattr(stored.metadata, "dimension_names", None)
    labels = names or stored.attrs.get("_ARRAY_DIMENSIONS", ())  # xarray's, in Zarr 2.
    widths, mode = request.arguments(stored.shape, tuple(labels))
    y = pad(da.from_zarr(stored, chunks=unit), widths, mode, value=request.fill(stored.dtype))

    kept = {"attributes": stored.attrs.asdict(), "fill_value": stored.fill_value}
    padded: Any = zarr.from_array(
        target, data=stored, write_data=False, dimension_names=names, **kept
    )
    padded.resize(y.shape)
    job = da.store(y.rechunk(unit), padded, lock=False, compute=False)
    if scheduler is not None:
        _run_on_cluster(job, scheduler, [source.resolve(), target])
        return
    # Leaving the pool waits for its tasks, so that none writes after an interruption.
    with ThreadPoolExecutor(get_num_threads()) as pool, ProgressBar(out=sys.stderr):
        try:
            job.compute(scheduler=pool)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"cannot read a chunk of {source}: {error}") from None


def check_place(target: Path) -> None:
    """Readers trust a group's consolidated metadata over its arrays' own."""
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


def _open(source: Path) -> Any:
    try:
        stored = zarr.open(source.resolve(), mode="r")
    except (ValueError, OSError) as error:
        raise ValueError(f"{source} is a folder, but not a Zarr array: {error}") from None
    if isinstance(stored, zarr.Group):
        paths = ", ".join(str(source / name) for name in sorted(stored))
        raise ValueError(f"{source} is a Zarr group. Pad one of its arrays: {paths}")
    return stored


def _run_on_cluster(job: Any, address: str, paths: list[Path]) -> None:
    import distributed

    client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS)  # type: ignore[no-untyped-call]
    with client:
        for path in paths:  # Zarr reads a chunk that is not there as its fill, without a word.
            if not all(client.run(os.path.isdir, path).values()):
                raise ValueError(f"a worker cannot see {path}. Use a file system that all share")
        future = client.compute(job)
        distributed.progress(future)  # type: ignore[no-untyped-call]
        future.result()
