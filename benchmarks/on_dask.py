"""From file to file, on a cluster with less memory than the array."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import dask.array as da
import xarray as xr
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


def peak_bytes() -> int:
    """Of this process. `getrusage` would count its parent's, from before the fork."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


# The command line, which also prints the seconds that it spends reading the output back.
TIMED = """
import contextlib, sys, time
from anypad._cli import main, readback

@contextlib.contextmanager
def timed(reading_back=readback.reading_back):
    start = time.perf_counter()
    with reading_back():
        yield
    print(time.perf_counter() - start)

readback.reading_back = timed
sys.exit(main())
"""


def files() -> None:
    header(
        "4.3 GB through the command line, on two workers of 1 GB",
        *("File", "Mode", "Time", "Reading back", "A worker's peak memory", "Workers restarted"),
    )
    packed = {"dtype": "int16", "scale_factor": 1e-4, "_FillValue": -1}
    jobs = [
        ("Zarr group", "in.zarr", {"chunks": (16, 256, 256)}, "pole=lon,circular"),
        ("Zarr group, packed", "in.zarr", {"chunks": (16, 256, 256)} | packed, "dirichlet=0.5"),
        ("NetCDF", "in.nc", {"chunksizes": (16, 256, 256), "zlib": True}, "pole=lon,circular"),
        ("NetCDF", "in.nc", {"chunksizes": (16, 256, 256), "zlib": True}, "dirichlet=0.5"),
    ]
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB"}
    for kind, name, encoding, mode in jobs:
        copies = 2 if "dtype" in encoding else 1
        dataset = xr.Dataset({"t": (("time", "lat", "lon"), da.concatenate([field()] * copies))})
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, name), Path(folder, f"padded {name}")
            write = (
                dataset.to_netcdf if kind == "NetCDF" else partial(dataset.to_zarr, zarr_format=2)
            )
            write(source, encoding={"t": encoding})
            with (
                LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
                Client(cluster) as client,
            ):
                flags = f"--axes lat,lon --width {WIDTH} --mode {mode} --scheduler"
                command = [sys.executable, "-c", TIMED, "pad", source, target, *flags.split()]
                workers, start = set(client.nthreads()), time.perf_counter()
                checking = float(subprocess.check_output([*command, client.scheduler.address]))
                seconds, peak = time.perf_counter() - start, max(client.run(peak_bytes).values())
                restarts = len(workers - set(client.nthreads()))
        share = f"{100 * checking / seconds:.1f}%"
        row(kind, f"`{mode}`", duration(seconds), share, f"{peak / 1e6:.0f} MB", str(restarts))
