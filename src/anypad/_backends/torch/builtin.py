"""PyTorch's own pad operations, and the jobs that they do exactly as ours do."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anypad._backends.torch.toolkit import is_static
from anypad._backends.torch.unconverted import unconverted
from anypad._layout import dense_strides, stride_order
from anypad._spec.modes.base import Copying
from anypad._spec.plan import Axis, Border, Plan
from anypad._symbolic import minimum
from anypad._types import Array, Shape

DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MAX_PLANES = 65535  # CUDA's limit on a grid, which some of the kernels lay over the leading axes.
_MAX_CELLS = 2**31 - 1


def constant_widths(plan: Plan, fills: Sequence[Any]) -> list[int] | None:
    """The widths for `torch.constant_pad_nd`. None unless one fill serves every border."""
    if not (fills and plan.only_fills and all(fill is fills[0] for fill in fills)):
        return None
    for axis in plan.axes:  # PyTorch crops first, and refuses to crop more than there is.
        if axis.size + minimum(axis.before, 0) + minimum(axis.after, 0) <= 0:
            return None
    first = [axis.number for axis in plan.axes if axis.borders or axis.crops][0]  # noqa: RUF015
    return _flat(plan.axes[first:])


def keeps_order(shape: Shape, strides: Shape, itemsize: int = 1) -> bool:
    """True if `torch.constant_pad_nd` keeps the stride order of a tensor with this layout."""
    rank, order = len(shape), stride_order(shape, strides, itemsize)
    if order == tuple(range(rank)):
        return rank not in (4, 5) or strides[1] > strides[-1]
    is_channels_last = rank in (4, 5) and order == (0, *range(2, rank), 1)
    return is_channels_last and strides == dense_strides(shape, order, itemsize) and shape[1] > 1


def pad_constant(x: Array, widths: Sequence[int], fill: bytes) -> Array:
    """Pads with PyTorch's constant pad. `fill` is one cell's bytes, or empty for zero."""
    if not fill:
        return unconverted(torch.constant_pad_nd, x, widths)
    return unconverted(torch.constant_pad_nd, x, widths, _number_in(fill, x.dtype))


@functools.lru_cache(64)
def _number_in(cell: bytes, dtype: torch.dtype) -> float:
    """The number that a cell's bytes hold, which is the fill after rounding.

    PyTorch would refuse an unrounded fill that lies just beyond the largest float.
    """
    return torch.frombuffer(bytearray(cell), dtype=dtype).item()


@dataclass(frozen=True)
class Kernel:
    """A call of PyTorch's reflection or replication pad, on the last one to three axes."""

    name: str
    widths: list[int]
    planes: Shape  # The other axes, as a batch and channels.


def kernel_of(plan: Plan, dtype: torch.dtype) -> Kernel | None:
    """PyTorch's kernel that does exactly this job, or None."""
    borders, shape = plan.borders, plan.shape
    if not borders or plan.crops or dtype not in DTYPES:
        return None
    # An image or a volume is taken as it is, so that channels-last needs no copy.
    first = min(borders[0].axis, 2) if len(shape) <= 5 else borders[0].axis
    name = _name_of(borders[0])
    if name is None or len(shape) - first > 3 or any(_name_of(b) != name for b in borders):
        return None
    planes = math.prod(shape[:first][:1]), math.prod(shape[1:first])
    if is_static(*shape, *plan.padded_shape) and (
        max(planes) > _MAX_PLANES or not 0 < math.prod(plan.padded_shape) <= _MAX_CELLS
    ):
        return None
    return Kernel(f"{name}_pad{len(shape) - first}d", _flat(plan.axes[first:]), planes)


def pad_by_kernel(x: Array, name: str, widths: list[int], planes: Shape) -> Array:
    first = x.ndim - len(widths) // 2
    y = unconverted(getattr(torch.ops.aten, name), x.reshape(*planes, *x.shape[first:]), widths)
    return y.reshape(*x.shape[:first], *y.shape[2:])


def adjoint_by_kernel(y: Array, kernel: Kernel, shape: Shape) -> Array:
    first = y.ndim - len(kernel.widths) // 2
    like = y.new_empty(()).expand(*kernel.planes, *shape[first:])  # Only its shape is read.
    backward = getattr(torch.ops.aten, f"{kernel.name}_backward")
    return backward(y.reshape(*kernel.planes, *y.shape[first:]), like, kernel.widths).view(shape)


def adds_in_pairs(plan: Plan) -> bool:
    """True if a kernel's adjoint has the same bits on every run.

    A GPU adds with atomic operations, in no fixed order. That is harmless in a sum of two terms.
    """
    axis, *others = [axis for axis in plan.axes if axis.borders]
    is_apart = axis.before + axis.after + 1 < axis.size
    return not others and is_apart and all(border.most_reads <= 1 for border in axis.borders)


def _name_of(border: Border) -> str | None:
    """PyTorch's name for a border that reads as this one does."""
    if not isinstance(border.mode, Copying):
        return None
    run, *others = border.mode.cycle(border.size)
    if run.source == run.step == 0 and not others:
        return "replication"
    return "reflection" if run.source == run.step == 1 and border.width <= run.length else None


def _flat(axes: Sequence[Axis]) -> list[int]:
    return [width for axis in axes[::-1] for width in (axis.before, axis.after)]
