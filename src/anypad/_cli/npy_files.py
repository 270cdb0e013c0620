"""NumPy's files, mapped into memory, so that they may be larger than it."""

import os
from pathlib import Path

import numpy as np

from anypad._api.padding import pad
from anypad._backends.numpy.backend import NUMPY
from anypad._cli.request import Request
from anypad._spec.plan import make_plan


def pad_npy(source: Path, target: Path, request: Request) -> None:
    try:
        x = np.asarray(np.lib.format.open_memmap(source, "r"))  # It never unpickles.
    except ValueError as error:
        raise ValueError(f"{source} is not a whole .npy file of plain values: {error}") from None
    widths, mode = request.arguments(x.shape)
    shape = make_plan(x.shape, widths, {}, NUMPY.toolkit(x)).padded_shape
    out = np.lib.format.open_memmap(target, "w+", x.dtype, shape, np.isfortran(x))
    if hasattr(os, "posix_fallocate"):  # On a full disk, a write to a mapping kills the process.
        with target.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, target.stat().st_size)
    pad(x, widths, mode, value=request.fill(x.dtype), out=out)
    out.flush()
