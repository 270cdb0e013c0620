"""What `torch.compile` gets for a job: one of PyTorch's pads, our operator, or composed slices.

Inductor fuses PyTorch's operations into their neighbours. Our operator has quicker kernels, but
cannot be fused, and each call of it passes through Python. So it gets the larger jobs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from anypad import _settings
from anypad._backends.torch import builtin, composed, private
from anypad._backends.torch.toolkit import TorchToolkit, is_static, needs_gradient
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.fills import Fills, Job, distinct_fills, is_zero, operand_index
from anypad._spec.filters import Filter, Weights
from anypad._spec.modes.text import write_side
from anypad._spec.plan import Plan
from anypad._toolkit import is_number
from anypad._types import Array, Shape

MIN_CELLS = 1 << 14  # The smallest result that goes to our operator.
MIN_CELLS_BESIDE_KERNEL = 1 << 17  # That minimum, where PyTorch has one operation for the job.
MIN_PRODUCTS = 1 << 21  # The fewest cells times taps of a correlation that goes to our operator.
_FILTERED = torch.float32, torch.float64, torch.complex64, torch.complex128
_VECTOR = 16  # With this many channels innermost, Inductor moves a pixel in whole vectors.

# A kind of operation that does a whole job, and the arguments that `_apply` needs for it.
Operation: TypeAlias = tuple[Any, ...]


def is_compiling(x: Array) -> bool:
    """True under `torch.compile`, if our operators may be used.

    It is False in an export, since an exported program must run without anypad.
    """
    is_compiled = torch.compiler.is_dynamo_compiling() and not private.may_be_exporting()
    return is_compiled and _settings.engine != "portable" and private.is_ordinary(x)


def pad(x: Array, plan: Plan, fills: Fills) -> Array:
    operation = _choose("pad", plan, fills, x, x.is_cpu, needs_gradient(x))
    return _apply(x, *operation) if operation else composed.pad(x, plan, fills)


def adjoint(y: Array, plan: Plan, factors: Fills) -> Array:
    operation = _choose("pad_adjoint", plan, {}, y, y.is_cpu, needs_gradient(y))
    return _apply(y, *operation) if operation else composed.adjoint(y, plan, factors)


def prepare_filter(x: Array, job: Job, filter: Filter) -> Callable[..., Array] | None:
    """A correlation as our operator, or None if it is to be composed."""
    if filter.needs_passes:
        return None
    plan, shape = job.plan, filter.result_shape(job.plan)
    sizes = *plan.shape, *shape
    if not (x.is_cpu and x.dtype in _FILTERED and all(private.is_decidable(n == 1) for n in sizes)):
        return None
    if is_static(*sizes) and math.prod(shape) * math.prod(filter.taps) < MIN_PRODUCTS:
        return None
    for size, length in zip(plan.shape, shape, strict=True):
        if size == 0 or ((size == 1 or length == 1) and size != length):  # As in `_operator`.
            return None
    operation = _operator("pad", plan, job.fills)
    if not operation:
        return None
    _, widths, modes, fills = operation

    def correlate(x: Array, _: None, weights: Sequence[Weights], *operands: Any) -> Array:
        kernels, cells = (
            [each.cells for each in weights],
            [TorchToolkit(x).as_array(f) for f in fills],
        )
        skips_zeros = all(each.known is not None for each in weights)
        return torch.ops.anypad.correlate(
            x, kernels, cells, widths, modes, filter.axes, filter.dilations, skips_zeros
        )

    return correlate


def shortcut(x: Array, plan_call: Callable[..., Any], *call: Any) -> Array | None:
    """The result of a call whose sizes and arguments are literals, if it is one operation.

    At each call, Dynamo checks that none of the functions that it traced has changed. For the
    planner those guards take as long as a small pad, so here the planner is run, and not traced.
    """
    layout = tuple(x.shape), x.stride()
    if not _is_literal((layout, call[-1])):
        return None
    is_tracked = needs_gradient(x)
    operation = _choose_for_literals(layout, x.dtype, x.is_cpu, is_tracked, plan_call, *call)
    return _apply(x, *operation) if operation else None


def _is_literal(item: Any) -> bool:
    if isinstance(item, (tuple, list)):
        return type(item) in (tuple, list) and all([_is_literal(each) for each in item])  # noqa: C419
    if isinstance(item, dict):
        return type(item) is dict and _is_literal([*item.items()])
    if isinstance(item, (int, float)):  # Dynamo must trace the planner to tell 0.0 from -0.0.
        return private.is_constant_under_dynamo(item) and (isinstance(item, int) or item != 0)
    return item is None or isinstance(item, str)


def _choose_for_literals(
    layout: tuple[Shape, Shape],
    dtype: Any,
    is_cpu: bool,
    is_tracked: bool,
    plan_call: Callable[..., Any],
    *call: Any,
) -> Operation:
    """Plans a call on a meta tensor, and chooses its operation.

    Returns () if the call must be traced. That includes a call that fails, so that tracing raises
    the error in the usual way.
    """
    x = torch.empty_strided(*layout, dtype=dtype, device="meta")
    try:
        job = plan_call(x, *call)
    except Exception:
        return ()
    if job is None:
        return ()
    action, plan, fills = job
    has_arrays = not all(map(is_number, fills.values()))
    return () if has_arrays else _choose(action, plan, fills, x, is_cpu, is_tracked)


private.run_while_compiling(_choose_for_literals)


def _choose(
    action: str, plan: Plan, fills: Fills, x: Array, is_cpu: bool, is_tracked: bool
) -> Operation:
    """Chooses one operation for a job, or () if it is to be composed of slices.

    Only the layout and the dtype of `x` are read.
    """
    sizes = *plan.shape, *plan.padded_shape
    is_fixed = is_static(*sizes)
    if not (is_fixed or all(private.is_decidable(size == 1) for size in sizes)):
        return ()
    if plan.only_fills:
        return _constant(plan, fills, x)
    # Assume that a symbolic size is large. A branch on it would compile the program once for each
    # outcome.
    cells = math.prod(plan.padded_shape) if is_fixed else math.inf
    if is_cpu:
        has_pixels = x.ndim > 3 and x.stride(1) == 1 and x.shape[1] >= _VECTOR
        prefers_kernel = cells < MIN_CELLS_BESIDE_KERNEL or (has_pixels and not is_tracked)
    else:
        prefers_kernel = is_fixed
    kernel = _kernel(plan, x, is_tracked) if action == "pad" and prefers_kernel else ()
    is_large = cells >= MIN_CELLS or plan.grid is not None  # A grid composes a hundred slices.
    return kernel or (_operator(action, plan, fills) if is_cpu and is_large else ())


def _constant(plan: Plan, fills: Fills, x: Array) -> Operation:
    widths, fill = builtin.constant_widths(plan, [*fills.values()]), (*fills.values(), 0)[0]
    if not (widths and x.dtype in builtin.DTYPES and is_number(fill) and is_static(fill)):
        return ()
    return ("constant", widths, fill) if builtin.keeps_order(tuple(x.shape), x.stride()) else ()


def _kernel(plan: Plan, x: Array, is_tracked: bool) -> Operation:
    kernel = builtin.kernel_of(plan, x.dtype)
    if kernel is None or not builtin.keeps_order(tuple(x.shape), x.stride()):
        return ()
    # The kernel's gradient is rounded at each addition, and has no deterministic form. Also,
    # Inductor 2.13 fails on the gradient of a replication in channels-last, a layout that it may
    # pick itself.
    if is_tracked and (
        x.itemsize < 4
        or "replication" in kernel.name
        or torch.are_deterministic_algorithms_enabled()
    ):
        return ()
    is_channels_last = x.ndim in (4, 5) and x.stride(1) < x.stride(-1)
    return "kernel", kernel.name, kernel.widths, kernel.planes, is_channels_last


def _operator(action: str, plan: Plan, fills: Fills) -> Operation:
    for axis in plan.axes:
        # Inductor ignores the stride of an axis of length 1. But if the job changes that length,
        # the stride decides the axis's place in the result's layout.
        if (axis.size == 1 or axis.padded_size == 1) and axis.size != axis.padded_size:
            return ()
    operands = distinct_fills(fills)
    arrays = [fill for fill in operands if not is_number(fill)]
    if not (plan.is_linear and plan.has_real_weights) or private.below_autograd is None:
        return ()
    if not all(private.is_ordinary(fill) and not needs_gradient(fill) for fill in arrays):
        return ()
    arguments = _arguments_of(plan, fills, operands)
    return () if arguments is None else (action, *arguments, operands)


def _arguments_of(
    plan: Plan, fills: Fills, operands: Sequence[Any]
) -> tuple[list[int], str] | None:
    """A plan as our operators' widths and modes. None if a mode cannot be written as text."""
    text = ""
    for index, mode in enumerate(plan.sides):
        places = {
            field: operand_index(fill, operands)
            for (axis, is_after, field), fill in fills.items()
            if 2 * axis + is_after == index and not is_zero(fill)
        }
        side = write_side(mode, places, private.as_constant)
        if side is None:
            return None
        text += side
    return [width for axis in plan.axes for width in (axis.before, axis.after)], text


def _apply(x: Array, kind: str, *arguments: Any) -> Array:
    if kind == "constant":
        return unconverted(torch.constant_pad_nd, x, *arguments)
    if kind == "kernel":
        y = builtin.pad_by_kernel(x, *arguments[:3]).to(x.dtype)  # Autocast may have widened it.
        if not arguments[3]:
            return y.contiguous()
        return y.contiguous(memory_format=builtin.CHANNELS_LAST[x.ndim])
    widths, modes, fills = arguments
    if kind == "pad_adjoint":
        return torch.ops.anypad.pad_adjoint(x, widths, modes)
    return torch.ops.anypad.pad(x, widths, modes, [TorchToolkit(x).as_array(f) for f in fills])
