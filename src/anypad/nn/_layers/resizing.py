"""Linear and cubic interpolation on axes that wrap.

PyTorch repeats the edge cell. So the input is padded, resized by the same ratio, and cropped.
"""

import math
import operator

import torch
import torch.nn.functional as F

from anypad._backends.torch.toolkit import is_static
from anypad._spec.modes.names import Sides
from anypad._types import Pair
from anypad.nn._layers.sliding import RADIUS, Call, Resizing, pad_once, spatial_axes


def _margin(what: Resizing, size: int, length: int, factor: float | None) -> Pair:
    """A pad width that covers the kernel, and the whole number of output cells that it becomes."""
    radius = RADIUS[what.mode]
    if factor is not None and factor == int(factor):
        return radius, radius * int(factor)
    if not is_static(size, length) and length % size == 0:
        return radius, radius * (length // size)
    size, length = operator.index(size), operator.index(length)  # A compiler must fix them.
    if what.antialias and size > length:
        radius = -(-radius * size // length)
    common = math.gcd(size, length)
    count = -(-radius * common // size)
    return count * size // common, count * length // common


def resize(call: Call[Resizing]) -> torch.Tensor:
    """Interpolates across the ends of the axes that wrap, by padding, resizing and cropping.

    Only samples that are evenly spaced all round such an axis leave no seam. So it has no corners
    to align, and its scale is the ratio of its lengths.
    """
    what, x = call.what, call.input
    assert what.sides is not None
    sizes, rank = list(x.shape[2:]), len(what.sides)
    lengths = what.lengths(sizes)
    factors = [None] * rank if what.size is not None else what.factors(rank)
    is_open = [pair[1] is None for pair in what.sides]
    # Axes that do not wrap need a second pass if their scale may not be the ratio of their lengths.
    takes_two = any(is_open) and (
        what.align_corners or any(f is not None and f != int(f) for f in factors)
    )
    widths, crops, padded = [], [], []
    for axis, (first, last) in enumerate(what.sides):
        width, crop = 0, 0
        if last is not None:
            width, crop = _margin(what, sizes[axis], lengths[axis], factors[axis])
        elif takes_two:
            lengths[axis] = sizes[axis]
        widths.append((0 if first is None else width, width))
        crops.append(0 if first is None else crop)
        padded.append(crops[-1] + lengths[axis] + crop)
    modes = [Sides(first or "zeros", last or "zeros") for first, last in what.sides]
    y = pad_once(x, widths, modes, what.margins or [(0, 0)] * rank)
    y = F.interpolate(y, padded, mode=what.mode, align_corners=False, antialias=what.antialias)
    for axis, crop, length in zip(spatial_axes(rank), crops, lengths, strict=True):
        y = y.narrow(axis, crop, length)
    if takes_two:
        return what.along(list(y.shape[2:]), is_open).run(y)
    return y.clone()  # The model may need a dense tensor, and the crop is a view.
