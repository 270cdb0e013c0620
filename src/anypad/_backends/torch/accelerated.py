"""Chooses what copies a tensor on an accelerator: PyTorch's own kernel, or one of Triton's.

It reads widths and modes, and needs no plan. The choice depends on the call alone, since a
checkpoint fails if its two runs differ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anypad import _settings
from anypad._backends.torch import builtin
from anypad._backends.torch.eager import EAGER, MIN_TRITON_BYTES, triton_for
from anypad._backends.torch.unconverted import unconverted
from anypad._layout import stride_order
from anypad._spec.arguments import SideModes
from anypad._spec.fills import Job
from anypad._spec.modes.base import Copying, Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import NAMED, Sides, resolve, sides_of
from anypad._toolkit import is_number
from anypad._types import Pair, Shape

_KERNEL_DTYPES = *builtin.DTYPES, torch.complex64, torch.complex128


class Launch(NamedTuple):
    run: Callable[..., Tensor]  # It takes the tensor, and the fill unless that is zero.
    has_gradient: bool = False  # True if autograd follows it, as one of PyTorch's operations.
    keeps_order: bool = True


def prepare_job(action: str, x: Tensor, job: Job) -> Launch | None:
    """`prepare`, for a pad or an adjoint that the planner has read."""
    plan, fills = job.plan, [*job.fills.values()]
    is_copied = all(isinstance(b.mode, (Copying, Constant)) for b in plan.borders)
    if not is_copied or any(b.mode.other_axes for b in plan.borders):
        return None
    if not all(fill is fills[0] and is_number(fill) for fill in fills) or not plan.axes:
        return None
    if 0 in plan.shape or 0 in plan.padded_shape:
        return None
    names = [_by_name(mode) for mode in plan.sides]
    used = {name for name, mode in zip(names, plan.sides, strict=True) if mode} or {"constant"}
    modes = used.pop() if len(used) == 1 else tuple(map(Sides, names[::2], names[1::2]))
    return prepare(x, builtin.pairs_of(plan), modes, is_adjoint=action == "pad_adjoint")


def _by_name(mode: Mode | None) -> str | Mode:
    """A side's mode as a user would give it. One that is not padded counts as constant."""
    if mode is None:
        return "constant"
    return mode.name if NAMED.get(mode.name) == mode else mode


def prepare(x: Tensor, pairs: Sequence[Pair], modes: object, *, is_adjoint: bool) -> Launch | None:
    """`modes` is one mode that copies, or `Sides` for each axis. None if no kernel does the job."""
    if is_adjoint and x.dtype not in builtin.FLOATS:
        return None
    if is_adjoint and modes == "constant":  # It crops what was padded, and pads what was cropped.
        return prepare(x, [(-before, -after) for before, after in pairs], modes, is_adjoint=False)
    sign, given = -1 if is_adjoint else 1, tuple(x.shape)
    shape = tuple(n + sign * sum(pair) for n, pair in zip(given, pairs, strict=True))
    order, own = stride_order(given, x.stride(), 1), None
    if _settings.engine == "native":
        own = _by_pytorch(x, order, shape if is_adjoint else given, pairs, modes, is_adjoint)
    if own and own.keeps_order and math.prod(shape) * x.itemsize < MIN_TRITON_BYTES:
        return own
    return _by_triton(x, order, shape, pairs, modes, is_adjoint) or own


def _by_pytorch(
    x: Tensor, order: Shape, shape: Shape, pairs: Sequence[Pair], mode: object, is_adjoint: bool
) -> Launch | None:
    """PyTorch's kernel, on the axes in the order of memory if it can take them so."""
    if order != tuple(range(len(order))):
        moved_shape = tuple(shape[axis] for axis in order)
        inner = _in_c_order(x, moved_shape, [pairs[axis] for axis in order], mode, is_adjoint)
        if inner is not None:
            back = [order.index(axis) for axis in range(len(order))]
            return inner._replace(
                run=lambda x, *fill: inner.run(x.permute(order), *fill).permute(back)
            )
    own = _in_c_order(x, shape, pairs, mode, is_adjoint)
    return own and own._replace(keeps_order=order == tuple(range(len(order))))


def _in_c_order(
    x: Tensor, shape: Shape, pairs: Sequence[Pair], mode: object, is_adjoint: bool
) -> Launch | None:
    first = next((axis for axis, pair in enumerate(pairs) if any(pair)), len(pairs) - 1)
    if mode == "constant":
        if builtin.crops_too_much(shape, pairs) or x.dtype == torch.complex32:
            return None
        widths = builtin.flat_widths(pairs[first:])
        return Launch(functools.partial(builtin.pad_constant, widths), has_gradient=True)
    for size, pair in zip(shape, pairs, strict=True):
        if min(pair) < 0 or (mode == "reflect" and max(pair) >= size):
            return None
    kernel = builtin.kernel_for(shape, pairs, mode, first) if x.dtype in _KERNEL_DTYPES else None
    # The backward kernels add with atomic operations, so PyTorch refuses them when it is told to
    # be deterministic.
    may_add = not torch.are_deterministic_algorithms_enabled()
    if kernel is None or (is_adjoint and not may_add):
        return None
    if is_adjoint:
        return Launch(lambda y: builtin.adjoint_by_kernel(y, kernel, shape))
    if len(shape) - len(kernel.widths) // 2 in (1, 2):
        return Launch(lambda x: unconverted(F.pad, x, kernel.widths, mode), has_gradient=may_add)
    return Launch(
        lambda x: builtin.pad_by_kernel(x, kernel.name, kernel.widths, kernel.planes),
        has_gradient=may_add,
    )


def _sides(mode: object) -> SideModes:
    before, after = sides_of(mode)
    return resolve(before), resolve(after)


def _by_triton(
    x: Tensor, order: Shape, shape: Shape, pairs: Sequence[Pair], modes: object, is_adjoint: bool
) -> Launch | None:
    triton = triton_for(x)
    if triton is None:
        return None
    given = EAGER.layout(x)
    result = given.dense(shape, order, given.itemsize)
    every = [*map(_sides, modes)] if isinstance(modes, tuple) else [_sides(modes)] * len(shape)
    layouts = (result, given) if is_adjoint else (given, result)
    write = triton.prepare_box(*layouts, order, pairs, every, is_sum=is_adjoint)
    if write is None:
        return None
    strides = [stride // given.itemsize for stride in result.strides]

    def run(x: Tensor, *fill: complex) -> Tensor:
        y = x.new_empty_strided(shape, strides)
        if is_adjoint:
            write(y, x, *fill)
        else:
            write(x, y, *fill)
        return y

    return Launch(run)
