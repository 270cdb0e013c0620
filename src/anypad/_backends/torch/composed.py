"""Padding in PyTorch's own operations, which it can differentiate, batch and export."""

from collections.abc import Callable

import torch
from torch import Tensor

from anypad._backends.torch import exported
from anypad._backends.torch.builtin import CHANNELS_LAST
from anypad._backends.torch.private import allowing_lengths_of_one, is_jit_tracing, is_transforming
from anypad._backends.torch.toolkit import TorchToolkit, is_static, needs_gradient
from anypad._engines.portable.functional import Functional
from anypad._layout import stride_order
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan


def pad(x: Tensor, plan: Plan, fills: Fills) -> Tensor:
    pads = exported.pads_of(x, plan, fills) if exported.is_exporting() else None
    if pads is not None:
        return _run(x, plan, lambda: exported.pad(x, pads), may_be_view=False)
    kit, data = TorchToolkit(x), x
    operands = [x, *fills.values()]
    if kit.info.is_half and (is_transforming() or any(needs_gradient(t) for t in operands)):
        data = x.float()  # So that gradients are summed in float32 and rounded once.
        fills = {key: kit.as_array(fill).float() for key, fill in fills.items()}
    is_view = plan.crops or not plan.borders or any(border.spare for border in plan.borders)
    return _run(x, plan, lambda: Functional(TorchToolkit(data)).pad(data, plan, fills), is_view)


def adjoint(y: Tensor, plan: Plan, factors: Fills) -> Tensor:
    kit = TorchToolkit(y)
    return _run(y, plan, lambda: Functional(kit).adjoint(y, plan, factors), may_be_view=True)


def _run(x: Tensor, plan: Plan, compute: Callable[[], Tensor], may_be_view: bool) -> Tensor:
    """Runs `compute`, and returns a new tensor with the dtype and the stride order of `x`."""
    try:
        if plan.grid is None:
            result = compute()
        else:
            with allowing_lengths_of_one():  # The face axis may be split into just one sphere.
                result = compute()
        if result.dtype != x.dtype:  # A trace would keep a needless cast for inputs of any dtype.
            result, may_be_view = result.to(x.dtype), False
        return _in_order_of(x, result, may_be_view)
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            raise MemoryError("the result is too large to allocate") from error
        raise


def _in_order_of(x: Tensor, result: Tensor, copy: bool) -> Tensor:
    def dense(array: Tensor, form: torch.memory_format = torch.contiguous_format) -> Tensor:
        # Unlike `contiguous`, `clone` does not ask a tracer whether a slice is the whole.
        return array.clone(memory_format=form) if copy else array.contiguous(memory_format=form)

    strides = tuple(x.stride())
    if not is_static(*x.shape, *strides):
        is_last = x.ndim in CHANNELS_LAST and not is_jit_tracing() and strides[1] < strides[-1]
        return dense(result, CHANNELS_LAST[x.ndim]) if is_last else dense(result)
    order = stride_order(tuple(x.shape), strides, 1)
    if order == tuple(range(x.ndim)):
        return dense(result)
    return dense(result.permute(order)).permute([order.index(axis) for axis in range(x.ndim)])
