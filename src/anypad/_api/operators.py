"""The operators that a compiled program calls: a pad, a correlation, and their gradients.

Each is an eager call on CPU tensors. It takes two widths for every axis, and the modes as text.
"""

# Prepared calls and PyTorch's operators are not typed.
# mypy: warn-return-any=False

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anypad._api import calls
from anypad._api.requests import plan_of, read_adjoint, read_pad, request_of
from anypad._backends.operands import fills_of
from anypad._backends.torch import private
from anypad._backends.torch.backend import TORCH
from anypad._backends.torch.filters import Correlator
from anypad._backends.torch.toolkit import needs_gradient
from anypad._layout import stride_order
from anypad._spec.fills import Job
from anypad._spec.filters import Filter, Weights
from anypad._spec.modes.text import read_sides

_LIBRARY = torch.library.Library("anypad", "FRAGMENT")
# Inductor keeps a CNN's activations channels-last, and would otherwise transpose them for us.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout


def _run(
    name: str, x: Tensor, widths: list[int], modes: str, fills: Sequence[Tensor] = ()
) -> Tensor:
    pairs = [*zip(widths[::2], widths[1::2], strict=True)]
    read = read_pad if name == "pad" else read_adjoint
    return calls.dispatch(read, x, pairs, read_sides(modes, fills))


def _describe(name: str, x: Tensor, widths: list[int], *_: object) -> Tensor:
    """The operators' fake implementation: an empty tensor with the result's shape and strides."""
    sign = 1 if name == "pad" else -1
    shape = [n + sign * (widths[2 * a] + widths[2 * a + 1]) for a, n in enumerate(x.shape)]
    return _empty_like(x, shape)


def _empty_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    order = stride_order(tuple(x.shape), x.stride(), 1)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


class _Traced(torch.autograd.Function):
    """The autograd node of both operators. Each is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any, name: str, x: Tensor, widths: list[int], modes: str, *fills: list[Tensor]
    ) -> Tensor:
        ctx.name, ctx.widths, ctx.modes = name, widths, modes
        with private.below_autograd():
            return getattr(torch.ops.anypad, name)(x, widths, modes, *fills)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.name == "pad":
            return (
                None,
                torch.ops.anypad.pad_adjoint(gradient, ctx.widths, ctx.modes),
                None,
                None,
                None,
            )
        return None, torch.ops.anypad.pad(gradient, ctx.widths, ctx.modes, []), None, None


def _run_with_gradient(
    name: str, x: Tensor, widths: list[int], modes: str, *fills: list[Tensor]
) -> Tensor:
    """The operators' autograd kernel.

    It is written out because the one that `register_autograd` makes takes longer than a small pad.
    Only the pad has a list of fills.
    """
    if private.is_plain(x):
        return _run(name, x, widths, modes, *fills)
    if any(needs_gradient(fill) for listed in fills for fill in listed):
        raise ValueError("anypad::pad has no gradient for its fills. Use anypad.pad")
    return _Traced.apply(name, x, widths, modes, *fills)  # type: ignore[no-untyped-call]


for _name, _fills in [("pad", ", Tensor[] fills"), ("pad_adjoint", "")]:
    _LIBRARY.define(f"{_name}(Tensor x, SymInt[] widths, str modes{_fills}) -> Tensor", tags=_TAGS)
    _LIBRARY.impl(_name, partial(_run, _name), "CPU")
    _LIBRARY.impl(_name, partial(_run_with_gradient, _name), "Autograd")
    torch.library.register_fake(f"anypad::{_name}", partial(_describe, _name), lib=_LIBRARY)


class _FilterOptions(NamedTuple):
    """The last arguments of each of a correlation's operators."""

    widths: list[int]
    modes: str
    axes: list[int]
    dilations: list[int]
    skips_zeros: bool

    def filter(self, x: Tensor, kernels: Sequence[Tensor]) -> Filter:
        shapes = tuple(tuple(kernel.shape) for kernel in kernels)
        return Filter(x.ndim, tuple(self.axes), tuple(self.dilations), shapes)

    def weights(self, kernels: Sequence[Tensor]) -> list[Weights]:
        return [Weights(kernel, kernel if self.skips_zeros else None) for kernel in kernels]

    def resized(self, x: Tensor, kernels: Sequence[Tensor], sign: int) -> list[int]:
        """The shape of the result, or with -1 that of the input."""
        spans, widths = self.filter(x, kernels).spans, self.widths
        return [
            n + sign * (widths[2 * a] + widths[2 * a + 1] - spans.get(a, 0))
            for a, n in enumerate(x.shape)
        ]

    def correlator(
        self, x: Tensor, kernels: Sequence[Tensor], fills: Sequence[Tensor]
    ) -> Correlator:
        filter, layouts = self.filter(x, kernels), [(f.shape, f.stride()) for f in fills]

        def prepare() -> Correlator:
            kit, pairs = TORCH.toolkit(x), [*zip(self.widths[::2], self.widths[1::2], strict=True)]
            arguments = pairs, read_sides(self.modes, fills), None, None
            request = request_of(read_pad, TORCH, x, kit, arguments)
            plan = plan_of(request, kit)
            job = Job(plan, fills_of(TORCH, x, plan, request.modes, kit, fills), fills)
            return Correlator(TORCH, job, filter)

        key = x.dtype, x.shape, filter, self.modes, *self.widths, *layouts
        return calls.remembered(key, prepare)


def _correlate(x: Tensor, kernels: list[Tensor], fills: list[Tensor], *rest: Any) -> Tensor:
    options = _FilterOptions(*rest)
    return options.correlator(x, kernels, fills)(x, None, options.weights(kernels), *fills)


def _input_gradient(gradient: Tensor, kernels: list[Tensor], *rest: Any) -> Tensor:
    options = _FilterOptions(*rest)
    x = _empty_like(gradient, options.resized(gradient, kernels, -1))  # It is never read.
    sums = options.correlator(x, kernels, ()).input_gradient(gradient, options.weights(kernels), ())
    return sums if sums.stride() == x.stride() else x.copy_(sums)


def _weight_gradient(
    gradient: Tensor, x: Tensor, kernel: Tensor, fills: list[Tensor], *rest: Any
) -> Tensor:
    return _FilterOptions(*rest).correlator(x, [kernel], fills).weight_gradient(x, gradient, fills)


class _TracedCorrelation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: _FilterOptions, count: int, x: Tensor, *arrays: Tensor
    ) -> Tensor:
        ctx.options, ctx.count = options, count
        _, _, _, kernel_is_tracked, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if kernel_is_tracked else None, *arrays)
        with private.below_autograd():
            return torch.ops.anypad.correlate(x, arrays[:count], arrays[count:], *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *arrays = ctx.saved_tensors
        _, _, x_is_tracked, kernel_is_tracked, *others = ctx.needs_input_grad
        to_x = to_kernel = None
        kernels, fills = arrays[: ctx.count], arrays[ctx.count :]
        if x_is_tracked:
            to_x = torch.ops.anypad.correlate_input_gradient(gradient, kernels, *ctx.options)
        if kernel_is_tracked:
            to_kernel = torch.ops.anypad.correlate_weight_gradient(
                gradient, x, *kernels, fills, *ctx.options
            )
        return None, None, to_x, to_kernel, *[None for _ in others]


def _correlate_with_gradient(
    x: Tensor, kernels: list[Tensor], fills: list[Tensor], *rest: Any
) -> Tensor:
    if private.is_plain(x):
        return _correlate(x, kernels, fills, *rest)
    return _TracedCorrelation.apply(_FilterOptions(*rest), len(kernels), x, *kernels, *fills)  # type: ignore[no-untyped-call]


def _define(
    name: str, tensors: str, run: Callable[..., Tensor], describe: Callable[..., Tensor]
) -> None:
    rest = "SymInt[] widths, str modes, int[] axes, int[] dilations, bool skips_zeros"
    _LIBRARY.define(f"{name}({tensors}, {rest}) -> Tensor", tags=_TAGS)
    _LIBRARY.impl(name, run, "CPU")
    torch.library.register_fake(f"anypad::{name}", describe, lib=_LIBRARY)


_define(
    "correlate",
    "Tensor x, Tensor[] kernels, Tensor[] fills",
    _correlate,
    lambda x, kernels, _, *rest: _empty_like(x, _FilterOptions(*rest).resized(x, kernels, 1)),
)
_define(
    "correlate_input_gradient",
    "Tensor gradient, Tensor[] kernels",
    _input_gradient,
    lambda y, kernels, *rest: _empty_like(y, _FilterOptions(*rest).resized(y, kernels, -1)),
)
_define(
    "correlate_weight_gradient",
    "Tensor gradient, Tensor x, Tensor kernel, Tensor[] fills",
    _weight_gradient,
    lambda gradient, x, kernel, *_: kernel.new_empty(kernel.shape),
)
_LIBRARY.impl("correlate", _correlate_with_gradient, "Autograd")
