"""NumPy's .npy files. They are memory-mapped, so they may be larger than memory."""

import math
from pathlib import Path

import numpy as np

from anypad._backends.numpy.backend import NUMPY
from anypad._backends.packed import pad_plain
from anypad._cli import readback, staging
from anypad._cli.flags import Flags
from anypad._spec.planning import make_plan


def pad(source: Path, target: Path, flags: Flags) -> None:
    try:
        x = np.asarray(np.lib.format.open_memmap(source, "r"))  # It never unpickles.
    except ValueError as error:
        raise ValueError(f"{source} is not a whole .npy file of plain values: {error}") from None
    paddings = flags.paddings(x.shape, flags.fill(x.dtype))
    widths = {axis: padding.widths for axis, padding in paddings.items()}
    shape = make_plan(x.shape, widths, {}, NUMPY.toolkit(x)).padded_shape
    staging.check_room(target, math.prod(shape) * x.itemsize)
    out = np.lib.format.open_memmap(target, "w+", x.dtype, shape, np.isfortran(x))
    staging.take_room(target, target.stat().st_size)  # A write to a mapping would be killed.
    pad_plain(x, paddings, out)
    out.flush()
    with readback.reading_back():
        y = np.load(target, mmap_mode="r")
        readback.check("the array", x, y, paddings)
