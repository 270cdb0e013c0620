"""PyTorch's own pad operations, and the jobs that they do exactly as ours do."""

# Prepared calls and PyTorch's operators are not typed.
# mypy: warn-return-any=False

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anypad._backends.torch.toolkit import is_static
from anypad._backends.torch.unconverted import unconverted
from anypad._layout import dense_strides, stride_order
from anypad._spec.modes.base import Copying
from anypad._spec.plan import Border, Plan
from anypad._symbolic import minimum
from anypad._types import Pair, Shape

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = *FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_KERNELS = {"reflect": "reflection", "replicate": "replication"}
_MAX_PLANES = 65535  # CUDA's limit on a grid, which some of the kernels lay over the leading axes.
_LARGEST_HALF = torch.finfo(torch.float16).max
_MAX_CELLS = 2**31 - 1
# Below this, PyTorch's constant pad is quicker, since its gradient does not pass through Python.
_MAX_QUICKER_BYTES = 3 << 19


def pairs_of(plan: Plan) -> list[Pair]:
    return [(axis.before, axis.after) for axis in plan.axes]


def flat_widths(pairs: Sequence[Pair]) -> list[int]:
    return [width for pair in pairs[::-1] for width in pair]


def crops_too_much(shape: Shape, pairs: Sequence[Pair]) -> bool:
    """PyTorch's constant pad crops first, and refuses to crop all that there is."""
    return any(
        n + minimum(a, 0) + minimum(b, 0) <= 0 for n, (a, b) in zip(shape, pairs, strict=True)
    )


def constant_widths(plan: Plan, fills: Sequence[object]) -> list[int] | None:
    """The widths for `torch.constant_pad_nd`. None unless one fill serves every border."""
    if not (fills and plan.only_fills and all(fill is fills[0] for fill in fills)):
        return None
    if crops_too_much(plan.shape, pairs_of(plan)):
        return None
    first = [axis.number for axis in plan.axes if axis.borders or axis.crops][0]  # noqa: RUF015
    return flat_widths(pairs_of(plan)[first:])


def keeps_order(shape: Shape, strides: Shape) -> bool:
    """True if `torch.constant_pad_nd` keeps the stride order of a tensor with this layout."""
    rank, order = len(shape), stride_order(shape, strides, 1)
    if order == tuple(range(rank)):
        return rank not in (4, 5) or strides[1] > strides[-1]
    is_channels_last = rank in (4, 5) and order == (0, *range(2, rank), 1)
    return is_channels_last and strides == dense_strides(shape, order, 1) and shape[1] > 1


def is_quicker(x: Tensor, widths: Shape, padded_cells: int) -> bool:
    """True if PyTorch's constant pad and its gradient are quicker than ours, in the same layout.

    With nothing to fill it clones, which may change the stride of an axis of length 1.
    """
    size = x.itemsize
    if not widths or min(widths) < 0 or size == 1 or padded_cells * size >= _MAX_QUICKER_BYTES:
        return False
    is_c_order = x.is_contiguous() and (x.ndim < 4 or x.stride(1) > 1)
    return is_c_order or keeps_order(tuple(x.shape), x.stride())


def rounded(fill: complex, dtype: torch.dtype) -> complex:
    """PyTorch would refuse a fill that lies just beyond the largest float, and rounds to it."""
    if isinstance(fill, int) or not _LARGEST_HALF <= abs(fill) < math.inf:
        return fill
    return torch.tensor(fill, dtype=dtype, device="cpu").item()


def pad_constant(widths: Sequence[int], x: Tensor, fill: complex = 0) -> Tensor:
    return unconverted(torch.constant_pad_nd, x, widths, fill and rounded(fill, x.dtype))


@dataclass(frozen=True)
class PadKernel:
    """A call of PyTorch's reflection or replication pad, on the last one to three axes."""

    mode: str
    name: str  # Of ATen's operator.
    widths: list[int]
    planes: Shape  # The other axes, as a batch and channels.


def kernel_of(plan: Plan, dtype: torch.dtype) -> PadKernel | None:
    """PyTorch's kernel that does exactly this job, or None."""
    names = [_name_of(border) for border in plan.borders]
    if not names or plan.crops or dtype not in DTYPES or any(name != names[0] for name in names):
        return None
    return kernel_for(plan.shape, pairs_of(plan), names[0], plan.borders[0].axis)


def kernel_for(
    shape: Shape, pairs: Sequence[Pair], mode: object, first_padded: int
) -> PadKernel | None:
    """The kernel of a mode's name, for widths that it takes."""
    # An image or a volume is taken as it is, so that channels-last needs no copy.
    first = min(first_padded, 2) if len(shape) <= 5 else first_padded
    if not isinstance(mode, str) or mode not in _KERNELS or len(shape) - first > 3:
        return None
    planes = math.prod(shape[:first][:1]), math.prod(shape[1:first])
    padded = [before + size + after for size, (before, after) in zip(shape, pairs, strict=True)]
    if is_static(*shape, *padded) and (
        max(planes) > _MAX_PLANES or not 0 < math.prod(padded) <= _MAX_CELLS
    ):
        return None
    name = f"{_KERNELS[mode]}_pad{len(shape) - first}d"
    return PadKernel(mode, name, flat_widths(pairs[first:]), planes)


def pad_by_kernel(x: Tensor, name: str, widths: list[int], planes: Shape) -> Tensor:
    first = x.ndim - len(widths) // 2
    y = unconverted(getattr(torch.ops.aten, name), x.reshape(*planes, *x.shape[first:]), widths)
    return y.reshape(*x.shape[:first], *y.shape[2:])


def adjoint_by_kernel(y: Tensor, kernel: PadKernel, shape: Shape) -> Tensor:
    first = y.ndim - len(kernel.widths) // 2
    like = y.new_empty(*kernel.planes, *shape[first:])  # Only its shape is read.
    backward = getattr(torch.ops.aten, f"{kernel.name}_backward")
    return backward(y.reshape(*kernel.planes, *y.shape[first:]), like, kernel.widths).view(shape)


def _name_of(border: Border) -> str | None:
    """The name of PyTorch's mode that reads as this border does."""
    if not isinstance(border.mode, Copying):
        return None
    run, *others = border.mode.cycle(border.size)
    if run.source == run.step == 0 and not others:
        return "replicate"
    return "reflect" if run.source == run.step == 1 and border.width <= run.length else None
