"""NetCDF files, through xarray and the netCDF library."""

import contextlib
import math
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from anypad._cli import progress
from anypad._cli.chunked.groups import AS_STORED, DEFAULT_FILL, pad_groups
from anypad._cli.chunked.scheduling import Runner
from anypad._cli.messages import reading
from anypad._cli.request import Request


def pad_netcdf(source: Path, target: Path, request: Request, run: Runner) -> None:
    with contextlib.ExitStack() as stack:
        with reading(source):
            with netCDF4.Dataset(source) as file:
                model: Any = file.data_model
                # Past the end of a classic file, the library reads zeros and says nothing.
                if model.startswith("NETCDF3") and source.stat().st_size < _least_bytes(file):
                    raise ValueError("it is cut short")
            groups = xr.open_groups(source.resolve(), engine="netcdf4", **AS_STORED)
        for group in groups.values():
            stack.callback(group.close)
            for x in group.variables.values():
                if x.dtype.kind in "iuf" and x.dtype.itemsize > 1:  # Bytes have no default fill.
                    fill = netCDF4.default_fillvals[x.dtype.str[1:]]
                    x.encoding[DEFAULT_FILL] = x.dtype.type(fill)
        padded = pad_groups(groups, request, source)
        with progress.bar() if len(padded) > 1 else contextlib.nullcontext():
            for path, y in padded.items():
                where: Any = {"mode": "w"} if path == "/" else {"mode": "a", "group": path}
                run(y.to_netcdf(target, format=model, engine="netcdf4", compute=False, **where))


def _least_bytes(file: Any) -> int:
    """The smallest size that a complete classic NetCDF file with this header can have."""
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
        total += math.prod(variable.shape) * variable.dtype.itemsize
    return total
