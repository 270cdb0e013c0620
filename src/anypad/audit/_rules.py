"""How paths pass through each kind of operation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from anypad._backends.torch_toolkit import TorchToolkit
from anypad._engines import portable
from anypad._modes.base import Map, Mode, Reduction, Term
from anypad._modes.pole import Pole
from anypad._plan import Plan
from anypad._rules import Window
from anypad._toolkit import resized
from anypad._types import Array, Shape
from anypad.audit._paths import Rule
from anypad.audit._windows import Sliding

# Names of ATen's operations. Each output cell of the first kind comes from the cell in its place;
# the statistics of a normalisation make no paths.
COPIES = {"_to_copy", "clone", "alias", "detach", "copy"}
_CELLWISE = COPIES | {
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
    *("_batch_norm_no_update", "cudnn_batch_norm", "native_group_norm", "native_layer_norm"),
    *("_fused_rms_norm", "native_dropout", "_prelu_kernel", "rrelu_with_noise", "leaky_relu"),
    *("hardswish", "hardsigmoid", "hardtanh", "gelu", "elu", "celu", "silu", "mish", "softplus"),
    *("log_sigmoid_forward", "threshold", "softshrink", "hardshrink", "masked_fill"),
}
# These move cells or interpolate, so their gradient counts the paths.
_LINEAR = {
    *("view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack", "repeat"),
    *("flip", "roll", "rot90", "unfold", "im2col", "col2im", "constant_pad_nd"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "logsumexp", "prod"}
_SOFTMAXES = {"_softmax", "_log_softmax", "_safe_softmax"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


def name_of(operation: Any) -> str:
    return str(operation.overloadpacket.__name__).removesuffix("_")


def is_cellwise(operation: Any) -> bool:
    return torch.Tag.pointwise in operation.tags or name_of(operation) in _CELLWISE


def for_operation(
    operation: Any,
    args: Any,
    kwargs: Any,
    inputs: list[torch.Tensor],
    shapes: list[Shape],
    shape: Shape,
) -> Rule | None:
    """Paths lead from `inputs`, which had `shapes`. `shape` is that of the first output."""
    name = name_of(operation)
    if is_cellwise(operation):
        return lambda counts: [_summed_to(counts[0], shape, each) for each in shapes]
    if name in _LINEAR or "upsample" in name:
        return linear(_with_inputs(operation, args, kwargs, inputs), shapes)
    if name in _REDUCTIONS or name == "linalg_vector_norm":
        position = 1 if name in _REDUCTIONS else 2
        axes = args[position] if len(args) > position else None
        return linear(lambda x: x.sum(axes).reshape(shape), shapes)
    if name in _SOFTMAXES:
        return lambda counts: [
            _summed_to(counts[0], shape, resized(shape, args[1] % len(shape), 1))
        ]
    if name == "glu":
        return linear(lambda x: sum(x.chunk(2, args[1] if len(args) > 1 else -1)), shapes)
    if name in _PRODUCTS:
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


def _zeros(shape: Shape) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def _with_inputs(
    operation: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]
) -> Callable[..., Any]:
    """The operation as a function of `inputs` alone."""
    # One that works in place, such as `squeeze_`, would not take a leaf.
    packet = getattr(torch.ops.aten, name_of(operation))

    def call(*values: torch.Tensor) -> Any:
        unused = list(values)

        def stand_in(x: torch.Tensor) -> torch.Tensor:
            return unused.pop(0) if any(x is each for each in inputs) else _zeros(x.shape)

        given, named = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
        return packet(*given, **named)

    return call


def linear(function: Callable[..., Any], shapes: Sequence[Shape]) -> Rule:
    def rule(counts: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [_zeros(shape).requires_grad_() for shape in shapes]
            outputs = tree_leaves(function(*inputs))
            upstream = [each.expand(y.shape) for each, y in zip(counts, outputs, strict=False)]
            found = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
        return [each.clamp(min=0) for each in found]  # Cubic interpolation has negative weights.

    return rule


def for_windows(call: Sliding, given: Shape, made: Shape) -> Rule:
    channels = len(given) - len(call.windows) - 1

    def rule(outputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        counts = outputs[0]
        if call.kind in ("convolution", "transposed"):
            counts = counts.expand(resized(counts.shape, channels, made[channels]))
            counts = counts.unflatten(channels, (call.groups, -1)).sum(channels + 1)
            if (counts != counts.narrow(channels, 0, 1)).any():
                counts = counts.repeat_interleave(given[channels] // call.groups, channels)
            else:
                counts = counts.narrow(channels, 0, 1)
        for axis, window in enumerate(call.windows, channels + 1):
            if call.kind == "transposed":
                targets, sources = _taps(window, made[axis], given[axis])
            elif call.kind == "adaptive":
                sources, targets = _adaptive_taps(given[axis], made[axis])
            else:
                sources, targets = _taps(window, given[axis], made[axis])
            read = counts.expand(resized(counts.shape, axis, made[axis])).index_select(
                axis, targets
            )
            counts = _zeros(resized(counts.shape, axis, given[axis])).index_add(axis, sources, read)
        return [counts]

    return rule


def _range(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def _taps(window: Window, size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tap that falls on the data, its cell and its window."""
    starts = _range(count)[:, None] * window.stride - window.pair(size)[0]
    cells = starts + _range(window.kernel_size) * window.dilation
    is_data = (cells >= 0) & (cells < size)
    return cells[is_data], is_data.nonzero()[:, 0]


def _adaptive_taps(size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    windows = _range(count)[:, None]
    cells = windows * size // count + _range(math.ceil(size / count) + 1)
    is_inside = cells * count < (windows + 1) * size
    return cells[is_inside], is_inside.nonzero()[:, 0]


@dataclasses.dataclass(frozen=True)
class _CountedMap(Map):
    """A map in which each term is one path, whatever its weight."""

    mode: Map

    def terms(self, size: int, width: int, k: Array) -> tuple[Term, ...]:
        terms = self.mode.terms(size, width, k)
        return tuple(Term(cycle, 1 if w is None else 1 * (w != 0)) for cycle, w in terms)


@dataclasses.dataclass(frozen=True)
class _CountedReduction(Reduction):
    mode: Reduction

    def depth(self, size: int) -> int:
        return self.mode.depth(size)

    def weight(self, size: int, width: int, k: Array) -> Array:
        return 1 * (self.mode.weight(size, width, k) != 0)


def _counted(mode: Mode) -> Mode:
    if isinstance(mode, Pole):
        return dataclasses.replace(mode, sign=1)
    if isinstance(mode, Reduction):
        return _CountedReduction(mode)
    return _CountedMap(mode) if isinstance(mode, Map) else mode


def for_padding(plan: Plan) -> Rule:
    counted = Plan(
        tuple(
            axis._replace(borders=tuple(b._replace(mode=_counted(b.mode)) for b in axis.borders))
            for axis in plan.axes
        )
    )

    def rule(outputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        counts = outputs[0].expand(
            [a.padded_size if a.before or a.after else -1 for a in plan.axes]
        )
        kit = TorchToolkit(counts)
        return [portable.adjoint(kit, counts, counted, kit.add_at)]

    return rule
