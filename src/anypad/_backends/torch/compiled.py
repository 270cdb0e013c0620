"""What `torch.compile` gets for a job: one of PyTorch's pads, our operator, or composed slices.

Inductor fuses PyTorch's operations into their neighbours. Our operator has quicker kernels, but
cannot be fused, and each call of it passes through Python. So it gets the larger jobs.
"""

# Prepared calls and PyTorch's operators are not typed.
# mypy: warn-return-any=False

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from anypad import _settings
from anypad._backends.base import PlannedCall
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


class ConstantPad(NamedTuple):
    """PyTorch's constant pad."""

    widths: list[int]
    fill: complex


class KernelPad(NamedTuple):
    """PyTorch's reflection or replication pad, as `builtin.PadKernel` describes it."""

    name: str
    widths: list[int]
    planes: Shape
    is_channels_last: bool


class OperatorCall(NamedTuple):
    """One of our operators, with two widths for every axis, and the modes as text."""

    action: str
    widths: list[int]
    modes: str
    fills: list[Array | complex]


Operation: TypeAlias = ConstantPad | KernelPad | OperatorCall  # It does a whole job.


def is_compiling(x: Tensor) -> bool:
    """True under `torch.compile`, if our operators may be used.

    It is False in an export, since an exported program must run without anypad.
    """
    is_compiled = torch.compiler.is_dynamo_compiling() and not private.may_be_exporting()
    return is_compiled and _settings.engine != "portable" and private.is_ordinary(x)


def pad(x: Tensor, plan: Plan, fills: Fills) -> Tensor:
    operation = _choose("pad", plan, fills, x, x.is_cpu, needs_gradient(x))
    return composed.pad(x, plan, fills) if operation is None else _apply(operation, x)


def adjoint(y: Tensor, plan: Plan, factors: Fills) -> Tensor:
    operation = _choose("pad_adjoint", plan, {}, y, y.is_cpu, needs_gradient(y))
    return composed.adjoint(y, plan, factors) if operation is None else _apply(operation, y)


def prepare_filter(x: Tensor, job: Job, filter: Filter) -> Callable[..., Tensor] | None:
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
    if operation is None:
        return None
    widths, modes, fills = operation.widths, operation.modes, operation.fills

    def correlate(x: Tensor, _: None, weights: Sequence[Weights], *operands: object) -> Tensor:
        kernels = [each.cells for each in weights]
        cells = [TorchToolkit(x).as_array(fill) for fill in fills]
        skips_zeros = all(each.known is not None for each in weights)
        return torch.ops.anypad.correlate(
            x, kernels, cells, widths, modes, filter.axes, filter.dilations, skips_zeros
        )

    return correlate


def shortcut(
    x: Tensor, plan_call: Callable[..., PlannedCall | None], read: object, arguments: object
) -> Tensor | None:
    """The result of a call whose sizes and arguments are literals, if it is one operation.

    At each call, Dynamo checks that none of the functions that it traced has changed. For the
    planner those guards take as long as a small pad, so here the planner is run, and not traced.
    """
    layout = tuple(x.shape), x.stride()
    if not _is_literal((layout, arguments)):
        return None
    is_tracked = needs_gradient(x)
    operation = _choose_for_literals(
        layout, x.dtype, x.is_cpu, is_tracked, plan_call, read, arguments
    )
    return None if operation is None else _apply(operation, x)


def _is_literal(item: object) -> bool:
    if isinstance(item, (tuple, list)):
        return type(item) in (tuple, list) and all([_is_literal(each) for each in item])  # noqa: C419
    if isinstance(item, dict):
        return type(item) is dict and _is_literal([*item.items()])
    if isinstance(item, (int, float)):  # Dynamo must trace the planner to tell 0.0 from -0.0.
        return private.is_constant_under_dynamo(item) and (isinstance(item, int) or item != 0)
    return item is None or isinstance(item, str)


def _choose_for_literals(
    layout: tuple[Shape, Shape],
    dtype: torch.dtype,
    is_cpu: bool,
    is_tracked: bool,
    plan_call: Callable[..., PlannedCall | None],
    read: object,
    arguments: object,
) -> Operation | None:
    """Plans a call on a meta tensor, and chooses its operation.

    Returns None if the call must be traced. That includes a call that fails, so that tracing raises
    the error in the usual way.
    """
    x = torch.empty_strided(*layout, dtype=dtype, device="meta")
    try:
        call = plan_call(x, read, arguments)
    except Exception:
        return None
    if call is None or not all(map(is_number, call.fills.values())):
        return None
    return _choose(call.action, call.plan, call.fills, x, is_cpu, is_tracked)


private.run_while_compiling(_choose_for_literals)


def _choose(
    action: str, plan: Plan, fills: Fills, x: Tensor, is_cpu: bool, is_tracked: bool
) -> Operation | None:
    """Chooses one operation for a job, or None if it is to be composed of slices.

    Only the layout and the dtype of `x` are read.
    """
    sizes = *plan.shape, *plan.padded_shape
    is_fixed = is_static(*sizes)
    if not (is_fixed or all(private.is_decidable(size == 1) for size in sizes)):
        return None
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
    kernel = _kernel(plan, x, is_tracked) if action == "pad" and prefers_kernel else None
    if kernel is not None:
        return kernel
    is_large = cells >= MIN_CELLS or plan.grid is not None  # A grid composes a hundred slices.
    return _operator(action, plan, fills) if is_cpu and is_large else None


def _constant(plan: Plan, fills: Fills, x: Tensor) -> ConstantPad | None:
    values = [*fills.values()]
    widths = builtin.constant_widths(plan, values)
    if not widths or x.dtype not in builtin.DTYPES:
        return None
    fill = values[0]
    if not (is_number(fill) and is_static(fill)):
        return None
    return ConstantPad(widths, fill) if builtin.keeps_order(tuple(x.shape), x.stride()) else None


def _kernel(plan: Plan, x: Tensor, is_tracked: bool) -> KernelPad | None:
    kernel = builtin.kernel_of(plan, x.dtype)
    if kernel is None or not builtin.keeps_order(tuple(x.shape), x.stride()):
        return None
    # The kernel's gradient is rounded at each addition, and has no deterministic form. Also,
    # Inductor 2.13 fails on the gradient of a replication in channels-last, a layout that it may
    # pick itself.
    if is_tracked and (
        x.itemsize < 4 or kernel.mode == "replicate" or torch.are_deterministic_algorithms_enabled()
    ):
        return None
    is_channels_last = x.ndim in (4, 5) and x.stride(1) < x.stride(-1)
    return KernelPad(kernel.name, kernel.widths, kernel.planes, is_channels_last)


def _operator(action: str, plan: Plan, fills: Fills) -> OperatorCall | None:
    for axis in plan.axes:
        # Inductor ignores the stride of an axis of length 1. But if the job changes that length,
        # the stride decides the axis's place in the result's layout.
        if (axis.size == 1 or axis.padded_size == 1) and axis.size != axis.padded_size:
            return None
    operands = distinct_fills(fills)
    arrays = [fill for fill in operands if not is_number(fill)]
    if not (plan.is_linear and plan.has_real_weights) or private.below_autograd is None:
        return None
    if not all(private.is_ordinary(fill) and not needs_gradient(fill) for fill in arrays):
        return None
    modes = _modes_as_text(plan, fills, operands)
    if modes is None:
        return None
    widths = [width for axis in plan.axes for width in (axis.before, axis.after)]
    return OperatorCall(action, widths, modes, operands)


def _modes_as_text(plan: Plan, fills: Fills, operands: Sequence[Array | complex]) -> str | None:
    """None if a mode cannot be written so."""
    text = ""
    for index, mode in enumerate(plan.sides):
        places = {
            field: operand_index(fill, operands)
            for (axis, is_after, field), fill in fills.items()
            if (axis, is_after) == (index // 2, index % 2 == 1) and not is_zero(fill)
        }
        side = write_side(mode, places, private.as_constant)
        if side is None:
            return None
        text += side
    return text


def _apply(operation: Operation, x: Tensor) -> Tensor:
    if isinstance(operation, ConstantPad):
        return unconverted(torch.constant_pad_nd, x, operation.widths, operation.fill)
    if isinstance(operation, KernelPad):
        y = builtin.pad_by_kernel(x, operation.name, operation.widths, operation.planes)
        y = y.to(x.dtype)  # Autocast may have widened it.
        if operation.is_channels_last:
            return y.contiguous(memory_format=builtin.CHANNELS_LAST[x.ndim])
        return y.contiguous()
    if operation.action == "pad_adjoint":
        return torch.ops.anypad.pad_adjoint(x, operation.widths, operation.modes)
    fills = [TorchToolkit(x).as_array(fill) for fill in operation.fills]
    return torch.ops.anypad.pad(x, operation.widths, operation.modes, fills)
