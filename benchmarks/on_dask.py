"""Zarr to Zarr on a cluster with less memory than the array, beside `dask.array.pad`."""

import statistics
import tempfile
import time
from pathlib import Path

import dask.array as da
from distributed import Client, LocalCluster

import anypad
from benchmarks.timing import duration, header, row, times

SHAPE, CHUNKS = (1024, 1024, 1024), (128, 256, 256)  # 4.3 GB in chunks of 34 MB.
WIDTH, ROUNDS = 2, 2


def store(array: da.Array, path: Path) -> None:
    """Zarr's chunks are regular, so the padded array's are cut anew."""
    array.rechunk(CHUNKS).to_zarr(path, mode="w")


def field() -> da.Array:
    """It compresses well, so that the disk is not what is timed."""
    plane = da.random.default_rng(0).random((*SHAPE[:2], 1), "float32", chunks=(*CHUNKS[:2], 1))
    return da.broadcast_to(plane, SHAPE, CHUNKS)


def zarr() -> None:
    header(
        "4.3 GB from Zarr to Zarr, on two workers of 1 GB",
        *("Mode", "`dask.array.pad`", "Ours", "Speed", "Workers restarted"),
    )
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB"}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        source, target = Path(folder, "in.zarr"), Path(folder, "out.zarr")
        store(field(), source)
        x = da.from_zarr(source)
        for mode in ("reflect", "wrap"):
            seconds: dict[object, list[float]] = {da.pad: [], anypad.pad: []}
            restarts = dict.fromkeys(seconds, 0)
            for pad in [*seconds] * ROUNDS:
                workers, start = set(client.nthreads()), time.perf_counter()
                store(pad(x, WIDTH, mode), target)
                seconds[pad].append(time.perf_counter() - start)
                restarts[pad] += len(workers - set(client.nthreads()))
            peer, ours = map(statistics.median, seconds.values())
            restarted = " / ".join(map(str, restarts.values()))
            row(mode, duration(peer), duration(ours), times(peer / ours), restarted)
