"""Interpolates a tile at the same positions as the interpolation of the whole axis samples.

With `align_corners`, or a ratio such as 37 cells to 75, those positions drift along the axis. The
weights are read from PyTorch's own interpolation of the whole axis, so they have the same rounding.
"""

import math
from typing import NamedTuple

import torch

from anypad._toolkit import resized
from anypad.nn._layers.sliding import Resizing
from anypad.nn._model.graph import Node
from anypad.nn._model.items import Resample


class Samples(NamedTuple):
    """The input cells that each output reads, and their weights. Both are (taps, outputs)."""

    cells: torch.Tensor
    weights: torch.Tensor


def samples_of(resize: Node, dim: int) -> Samples:
    """Measures the cells and weights that PyTorch's interpolation uses along one axis.

    It interpolates combs of impulses, spaced so widely that each output reads one impulse at most.
    """
    what, item, dtype = resize.what, resize.reads[0].items[dim], resize.dtype
    assert isinstance(what, Resizing) and isinstance(item, Resample)
    size, length = resize.source.shape[dim], resize.shape[dim]
    rank, axis = len(resize.shape) - 2, dim - 2
    scale, offset = float(item.scale), float(item.offset)
    taps = max(1, 2 * math.ceil(item.radius))
    gap = taps + 6

    teeth = torch.arange(gap, device="cpu")[:, None]
    combs = torch.arange(size, device="cpu") % gap == teeth
    # With antialias, PyTorch gives wrong values for an image that is one cell wide.
    sizes = list(resized((2 if what.antialias else 1,) * rank, axis, size))
    combs = combs.view(1, gap, *resized((1,) * rank, axis, size)).expand(1, gap, *sizes)
    along = what.along(sizes, [each == axis for each in range(rank)])
    made = along.run(combs.to(torch.promote_types(dtype, torch.float32)).contiguous())
    weights = made.movedim(dim, 2).reshape(gap, length, -1)[..., 0]

    centres = torch.arange(length, dtype=torch.float64, device="cpu") * scale + offset
    first = centres.long() - gap // 2
    cells, used = first + (teeth - first) % gap, weights.abs().topk(taps, 0).indices
    weights, cells = weights.gather(0, used), cells.gather(0, used)
    return Samples(cells.where(weights != 0, cells[:1]), weights)


def sampled(x: torch.Tensor, dim: int, samples: Samples, offset: int, made: range) -> torch.Tensor:
    """Computes the outputs in the range `made` from a tile `x`, along one axis.

    `x` starts at `offset` of the whole axis. Reads past its ends are clamped, which affects only
    outputs in the halo.
    """
    cells, weights = (each[:, made.start : made.stop].to(x.device) for each in samples)
    cells = (cells - offset).clamp(0, x.shape[dim] - 1)
    weights = weights.view(len(weights), -1, *[1] * (x.ndim - 1 - dim))
    y = x.index_select(dim, cells[0]) * weights[0]
    for cell, weight in zip(cells[1:], weights[1:], strict=True):
        y.addcmul_(x.index_select(dim, cell), weight)
    return y.to(x.dtype)
