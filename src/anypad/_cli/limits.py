"""Limits on the files that are decoded whole: pictures, stacks and volumes."""

import math
from pathlib import Path

import numpy as np

from anypad._backends.packed import AxisPaddings, padded_shape
from anypad._types import Shape

MAX_BYTES = 16 << 30
DEFLATE = 1032  # The largest compression ratio that Deflate can reach.


def check_declared(shape: Shape, size: int, capacity: float = math.inf) -> None:
    """Refuses a header that declares more bytes than the limit, or than the file could hold.

    `size` is the declared number of bytes, and `capacity` the most that the file could decode to.
    """
    cells = " x ".join(map(str, shape))
    if size > MAX_BYTES:
        raise ValueError(
            f"it declares {cells} cells, or {size / 2**30:.0f} GiB, and the limit is "
            f"{MAX_BYTES >> 30} GiB. Convert it to Zarr, which has no limit"
        )
    if size > capacity:
        raise ValueError(f"it declares {cells} cells, but has too few bytes to hold them")


def check_result(x: np.ndarray, paddings: AxisPaddings, source: Path) -> None:
    shape = padded_shape(x.shape, paddings)
    if min(shape) <= 0:
        raise ValueError(f"the widths crop all of {source}")
    if math.prod(shape) * x.itemsize > MAX_BYTES:
        raise ValueError(
            f"the result would have {' x '.join(map(str, shape))} cells, which is past the limit "
            f"of {MAX_BYTES >> 30} GiB"
        )
