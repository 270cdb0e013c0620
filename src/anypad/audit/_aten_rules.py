"""How paths pass through ATen's operations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anypad._backends.torch.private import map_tensors, tree_leaves
from anypad._toolkit import resized
from anypad._types import Shape
from anypad.audit._paths import Rule, zeros
from anypad.nn._tracing.operations import NORMS, PRODUCTS, is_cellwise, name_of

# These move cells or interpolate, so their gradient counts the paths.
_LINEAR = {
    *("view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack", "repeat"),
    *("flip", "roll", "rot90", "unfold", "im2col", "col2im", "constant_pad_nd"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),  # Interpolation by area.
}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "logsumexp", "prod"}
_SOFTMAXES = {"_softmax", "_log_softmax", "_safe_softmax"}


def for_operation(
    operation: Any,
    args: Any,
    kwargs: Any,
    inputs: list[torch.Tensor],
    shapes: list[Shape],
    shape: Shape,
) -> Rule | None:
    """The rule that counts paths back through one ATen operation, or None if it is unknown.

    `inputs` are the arguments that paths lead from, and `shapes` their shapes before the call.
    `shape` is that of the first output.
    """
    name = name_of(operation)
    if is_cellwise(operation) or name in NORMS:  # Paths through a norm's statistics are ignored.
        return lambda counts: [_summed_to(counts[0], shape, each) for each in shapes]
    if name in _LINEAR or "upsample" in name:
        return linear(_with_inputs(operation, args, kwargs, inputs), shapes)
    if name in _REDUCTIONS or name == "linalg_vector_norm":
        position = 1 if name in _REDUCTIONS else 2
        axes = args[position] if len(args) > position else None
        return linear(lambda x: x.sum(axes).reshape(shape), shapes)
    if name in ("var_mean", "std_mean"):
        return linear(lambda x: [x.sum(args[1] if args[1:] else None).reshape(shape)] * 2, shapes)
    if name in _SOFTMAXES:
        return lambda counts: [
            _summed_to(counts[0], shape, resized(shape, args[1] % len(shape), 1))
        ]
    if name == "glu":
        return linear(lambda x: sum(x.chunk(2, args[1] if len(args) > 1 else -1)), shapes)
    if name in PRODUCTS:
        sums = [(*shape[:-1], 1), (*shape[:-2], 1, shape[-1])]
        operands = zip(args, [*[x.shape for x in args[:-2]], *sums], strict=True)
        wanted = [kept for x, kept in operands if any(x is each for each in inputs)]
        return lambda counts: [_summed_to(counts[0], shape, kept) for kept in wanted]
    return None


def _summed_to(counts: torch.Tensor, shape: Shape, target: Shape) -> torch.Tensor:
    """The transpose of broadcasting from `target` to `shape`."""
    lead = len(shape) - len(target)
    for axis, length in enumerate([*[1] * lead, *target]):
        if length == 1:
            counts = counts.expand(resized(counts.shape, axis, shape[axis])).sum(axis, keepdim=True)
    return counts.reshape(counts.shape[lead:])


def _with_inputs(
    operation: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]
) -> Callable[..., Any]:
    """The operation as a function of `inputs` alone."""
    # Use the out-of-place form: one such as `squeeze_` refuses a leaf that requires a gradient.
    packet = getattr(torch.ops.aten, name_of(operation))

    def call(*values: torch.Tensor) -> Any:
        unused = list(values)

        def stand_in(x: torch.Tensor) -> torch.Tensor:
            return unused.pop(0) if any(x is each for each in inputs) else zeros(x.shape)

        given, named = map_tensors(stand_in, (args, kwargs))
        return packet(*given, **named)

    return call


def linear(function: Callable[..., Any], shapes: Sequence[Shape]) -> Rule:
    """The rule for a linear function: its vector-Jacobian product, clamped at zero."""

    def rule(counts: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [zeros(shape).requires_grad_() for shape in shapes]
            outputs = tree_leaves(function(*inputs))
            upstream = [each.expand(y.shape) for each, y in zip(counts, outputs, strict=False)]
            found = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
        return [each.clamp(min=0) for each in found]  # Cubic interpolation has negative weights.

    return rule
