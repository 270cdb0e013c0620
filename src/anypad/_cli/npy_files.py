"""NumPy's .npy files. They are memory-mapped, so they may be larger than memory."""

import os
from pathlib import Path

import numpy as np

from anypad._backends.numpy.backend import NUMPY
from anypad._cli import jobs
from anypad._cli.request import Request
from anypad._spec.planning import make_plan


def pad_npy(source: Path, target: Path, request: Request) -> None:
    try:
        x = np.asarray(np.lib.format.open_memmap(source, "r"))  # It never unpickles.
    except ValueError as error:
        raise ValueError(f"{source} is not a whole .npy file of plain values: {error}") from None
    job = request.job(x.shape, request.fill(x.dtype))
    widths = {axis: padding.widths for axis, padding in job.items()}
    shape = make_plan(x.shape, widths, {}, NUMPY.toolkit(x)).padded_shape
    out = np.lib.format.open_memmap(target, "w+", x.dtype, shape, np.isfortran(x))
    if hasattr(os, "posix_fallocate"):  # On a full disk, a write to a mapping kills the process.
        with target.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, target.stat().st_size)
    jobs.run(x, job, out)
    out.flush()
