"""Carries out one call of a pool: the padding first, and then PyTorch's own operation."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F

from anypad._api.convolution_sizes import Kernel
from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch.toolkit import can_branch, is_static
from anypad._spec.modes.base import Copying, Cycle, Run
from anypad._spec.modes.names import Modes, all_sides, resolve
from anypad._symbolic import minimum
from anypad._types import Pair
from anypad.nn._layers.boundary import Side
from anypad.nn._layers.dilation import shortened
from anypad.nn._layers.sharded import slide
from anypad.nn._layers.sliding import (
    Call,
    Edges,
    Sliding,
    discount_absent,
    is_unpadded,
    pad_space,
    spatial_axes,
    through_floats,
)

Pooled: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # With indices, if wanted.

_MAX: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_AVERAGE: Any = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)


class _PaddedPool(NamedTuple):
    """The pads that come before PyTorch's pool, and the arguments of that pool."""

    windows: list[Kernel]
    edges: Edges
    outside: list[Pair]  # The absent cells that PyTorch's pool cannot add by itself.
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    lengths: list[int] | None  # The output's lengths, if PyTorch's output may be longer.

    def pad(self, x: torch.Tensor, absent_mode: Modes) -> torch.Tensor:
        x = pad_space(x, self.edges.present, self.edges.modes)
        return pad_space(x, self.outside, absent_mode)

    def trim(self, y: torch.Tensor) -> torch.Tensor:
        """Drops the extra windows that ceil_mode starts on padding that PyTorch sees as data."""
        if self.lengths is None:
            return y
        for axis, length in zip(spatial_axes(len(self.windows)), self.lengths, strict=True):
            if not is_static(y.shape[axis], length) or y.shape[axis] != length:
                y = y.narrow(axis, 0, length).clone()
        return y


def _padded_pool(what: Sliding, x: torch.Tensor) -> _PaddedPool:
    windows, sizes = what.windows, what.sizes(x)
    lengths = what.counts(sizes)
    if not (what.ceil_mode or what.return_indices):
        windows = shortened(windows, sizes, what.sides)
    edges = what.edges(what.pairs(windows, sizes))
    fits_inside = all(
        is_static(before, after)
        and before == after <= window.kernel_size // 2
        and (not before or _is_long_enough(size, window, what.rank))
        for window, size, (before, after) in zip(windows, sizes, edges.absent, strict=True)
    )
    inside = [before if fits_inside else 0 for before, _ in edges.absent]
    outside = [(0, 0)] * what.rank if fits_inside else edges.absent
    kernels, strides = [w.kernel_size for w in windows], [w.stride for w in windows]
    is_trimmed = what.ceil_mode and not is_unpadded([*edges.present, *outside])
    return _PaddedPool(
        windows, edges, outside, kernels, strides, inside, lengths if is_trimmed else None
    )


def _is_long_enough(size: int, window: Kernel, rank: int) -> bool:
    """True if PyTorch's pool can pad an axis of this length by itself.

    In three dimensions it needs the kernel's length. And a window whose taps straddle the whole
    axis gets an index outside it, at which the backward pass writes.
    """
    least = max(window.dilation, window.kernel_size if rank == 3 else 1)
    return least == 1 or (can_branch(size) and size >= least)


@dataclass(frozen=True)
class _FirstTap(Copying):
    """A mode that pads the array of indices for a max pool.

    If an absent cell ties for a maximum, it gets the index of the nearest real cell of its window.
    """

    dilation: int

    def cycle(self, size: int) -> Cycle:
        count = minimum(self.dilation, size)
        return (Run(count - 1, -1, count),)


def check_indexable(sides: list[Side]) -> None:
    """Refuses a mode whose cells are not copies of input cells, since they have no index."""
    for mode in [resolve(side) for side in sides if side is not None]:
        if not mode.only_copies or mode.fills:
            raise ValueError(
                f"mode {mode.name!r} makes cells that are not in the input, so a maximum may "
                "have no index. Use a mode that copies, such as 'circular', or None"
            )


def max_pool(call: Call[Sliding]) -> Pooled:
    if call.what.return_indices:
        check_indexable(all_sides(call.what.sides))
    return slide(_max_pool, call) if is_dtensor(call.input) else _max_pool(call)


def average_pool(call: Call[Sliding]) -> Any:
    return slide(_average_pool, call) if is_dtensor(call.input) else _average_pool(call)


def _max_pool(call: Call[Sliding]) -> Pooled:
    what, x = call.what, call.input
    pool = _padded_pool(what, x)
    dilations = [window.dilation for window in pool.windows]
    lowest = -math.inf if x.is_floating_point() or x.is_quantized else torch.iinfo(x.dtype).min
    pooled = _MAX[what.rank - 1](
        pool.pad(x, lowest),
        pool.kernel_size,
        pool.stride,
        pool.padding,
        dilations,
        what.ceil_mode,
        what.return_indices,
    )
    if not what.return_indices:
        return pool.trim(pooled)
    y, indices = map(pool.trim, pooled)
    if is_unpadded([*pool.edges.present, *pool.outside]):
        return y, indices
    sizes = what.sizes(x)
    cells = torch.arange(math.prod(sizes), device=x.device).view(sizes)
    sources = pool.pad(cells, [_FirstTap(dilation) for dilation in dilations])
    return y, sources.flatten()[indices]


def _average_pool(call: Call[Sliding]) -> torch.Tensor:
    what, x = call.what, call.input
    pool = _padded_pool(what, x)
    counting = [what.count_include_pad, *([] if what.divisor is None else [what.divisor])]
    average = _AVERAGE[what.rank - 1]
    y = pool.trim(
        average(
            pool.pad(x, "zeros"),
            pool.kernel_size,
            pool.stride,
            pool.padding,
            what.ceil_mode,
            *counting,
        )
    )
    if what.count_include_pad or what.divisor is not None or is_unpadded(pool.outside):
        return y
    sizes = what.sizes(x)
    return through_floats(lambda y: discount_absent(y, pool.windows, sizes, pool.outside), y)
