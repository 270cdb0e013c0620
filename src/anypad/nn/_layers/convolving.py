"""Carries out one call of a convolution: the padding first, and then PyTorch's own operation.

A depthwise one is a `correlate` instead, where that is quicker.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from anypad import _settings
from anypad._api.convolution_sizes import Kernel
from anypad._api.correlate import correlate_with
from anypad._api.padding import pad_adjoint
from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch import compiled
from anypad._backends.torch.private import count_function_modes, is_observed, is_untraced
from anypad._backends.torch.toolkit import is_static, needs_gradient
from anypad._spec.filters import Weights
from anypad._spec.modes.names import Sides, all_sides, resolve
from anypad._types import Pair
from anypad.nn._layers.boundary import has_arrays, is_plain
from anypad.nn._layers.dilation import shortened
from anypad.nn._layers.sharded import slide
from anypad.nn._layers.sliding import (
    Call,
    Sliding,
    add_bias,
    discount_absent,
    is_unpadded,
    pad_space,
    spatial_axes,
)

CONVOLVE = (F.conv1d, F.conv2d, F.conv3d)
_SHORTEST_ROWS = 32, 32, 12  # By rank, the rows from which a depthwise layer is run as a filter.
_SAVE_THEIR_RESULT = {  # The last two are the forms that work in place.
    *("ReluBackward0", "SigmoidBackward0", "TanhBackward0", "LeakyReluBackward1", "EluBackward1"),
}


class _Pad(NamedTuple):
    pairs: list[Pair]
    modes: list[Sides]


@dataclass(frozen=True)
class _PaddedConvolution:
    """Some pads, and then a convolution that may add zeros of its own."""

    pads: list[_Pad]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @property
    def is_replayable(self) -> bool:
        """True if the pads have adjoints, and no fill can change before the backward pass."""
        modes = [resolve(side) for pad in self.pads for side in all_sides(pad.modes)]
        return all(mode.is_linear and not has_arrays(mode) for mode in modes)

    def as_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """A convolution's weight, from one that may have only a kernel for each channel."""
        return weight if weight.ndim == len(self.stride) + 2 else weight[:, None]

    def pad(self, x: torch.Tensor) -> torch.Tensor:
        for pairs, modes in self.pads:
            x = pad_space(x, pairs, modes)
        return x

    def run(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        options = self.stride, self.padding, self.dilation, self.groups
        weight = self.as_weight(weight)
        return CONVOLVE[len(self.stride) - 1](self.pad(x), weight, bias, *options)


def convolve(call: Call[Sliding]) -> Any:
    return slide(_convolve, call) if is_dtensor(call.input) else _convolve(call)


def _convolve(call: Call[Sliding]) -> torch.Tensor:
    what, x, weight, bias = call
    sizes = what.sizes(x)
    what.counts(sizes)  # It raises if the output would be empty.
    windows = shortened(what.windows, sizes, what.sides)
    pairs = [window.pair(size) for window, size in zip(windows, sizes, strict=True)]
    present, modes, absent = what.edges(pairs)
    if all(is_plain(side) for pair in what.sides for side in pair):
        conv = _padded_convolution(what, windows, sizes, [], pairs)
    else:
        conv = _padded_convolution(what, windows, sizes, [_Pad(present, modes)], absent)
        if what.may_change_input and not conv.pads and _must_copy(x, weight):
            x = x.clone()
    if is_unpadded(absent):
        if _is_filter(conv, x, weight, bias) and _is_quicker_as_filter(x, weight):
            return _run_as_filter(conv, x, weight, bias)
        return _run(conv, x, weight, bias)
    y = discount_absent(_run(conv, x, weight, None), windows, sizes, absent)
    return add_bias(y, bias, what.rank)


def _padded_convolution(
    what: Sliding,
    windows: Sequence[Kernel],
    sizes: Sequence[int],
    pads: list[_Pad],
    zeros: list[Pair],
) -> _PaddedConvolution:
    """Leaves the `zeros` to PyTorch's convolution where it can add them itself."""
    padding = [before for before, _ in zeros]
    if not all(_fits_inside(*each) for each in zip(windows, sizes, zeros, strict=True)):
        pads = [*pads, _Pad(zeros, [Sides("zeros", "zeros")] * what.rank)]
        padding = [0] * what.rank
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    pads = [pad for pad in pads if not is_unpadded(pad.pairs)]
    return _PaddedConvolution(pads, strides, padding, dilations, what.groups)


def _fits_inside(window: Kernel, size: int, zeros: Pair) -> bool:
    """True if PyTorch's padding, the same on both sides, gives the same windows as these zeros."""
    before, after = zeros
    if not is_static(before, after):
        return False
    if before == after or not is_static(size):
        return before == after
    room = size + sum(window.pair(size)) - window.span - 1
    return (room + before - after) // window.stride == room // window.stride


# Saving memory for the backward pass.


class _PadAgain(torch.autograd.Function):
    """A padded convolution that saves its input for the backward pass, and pads it again there.

    PyTorch would save the padded copy.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        conv: _PaddedConvolution,
    ) -> torch.Tensor:
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        return conv.run(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), conv = ctx.saved_tensors, ctx.conv
        rank, wanted = len(conv.stride), ctx.needs_input_grad[:3]
        geometry = conv.stride, conv.padding, conv.dilation, False, [0] * rank, conv.groups
        to_x, to_weight, to_bias = torch.ops.aten.convolution_backward(
            upstream, conv.pad(x), conv.as_weight(weight), weight.shape[:1], *geometry, wanted
        )
        wants_x, wants_weight, wants_bias = wanted
        if wants_x:
            for pairs, modes in reversed(conv.pads):
                to_x = pad_adjoint(to_x, pairs, modes, axes=spatial_axes(rank))
        to_weight = to_weight.reshape(weight.shape) if wants_weight else None
        return to_x if wants_x else None, to_weight, to_bias if wants_bias else None, None


_pad_again: Callable[..., torch.Tensor] = _PadAgain.apply


def _is_kept_for_backward(x: torch.Tensor) -> bool:
    """True if the operation that made `x` has saved it, so that it may not be changed in place.

    Only then is it safe to save `x` in place of its padded copy, as `x += conv(x)` shows. And only
    then does that save memory, since nothing else keeps `x` alive.
    """
    return x.grad_fn is not None and x.grad_fn.name() in _SAVE_THEIR_RESULT


def _run(
    conv: _PaddedConvolution, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Runs it through `_PadAgain` where that is safe and saves memory."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    saves_a_copy = conv.pads and torch.is_grad_enabled() and is_untraced(*operands)
    if not (
        saves_a_copy and _is_kept_for_backward(x) and x.is_floating_point() and conv.is_replayable
    ):
        return conv.run(x, weight, bias)
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        # Autocast is off in the backward pass, so the weight and bias are cast here. The input is
        # not: autocast casts it after padding, and that order matters in modes that compute.
        if x.dtype != torch.get_autocast_dtype(device) or weight.dtype == torch.float64:
            return conv.run(x, weight, bias)
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if x.ndim < weight.ndim:
        return _pad_again(x[None], weight, bias, conv)[0]
    return _pad_again(x, weight, bias, conv)


# Running a depthwise convolution as a filter.


def _is_filter(
    conv: _PaddedConvolution, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> bool:
    """True for a depthwise convolution that the native engine can run as a `correlate`."""
    rank, tensors = len(conv.stride), [x, weight] if bias is None else [x, weight, bias]
    return (
        len(conv.pads) == 1
        and (compiled.is_compiling(x) or is_untraced(*tensors))
        and x.ndim == rank + 2
        and weight.shape[1] == 1
        and conv.stride == [1] * rank
        and conv.padding == [0] * rank
        and _settings.engine == "native"
        and not count_function_modes()  # One may be there to change the convolution.
        and x.shape[1] == weight.shape[0] == conv.groups
        and x.dtype in (torch.float32, torch.float64)
        and all(each.is_cpu and each.dtype == x.dtype for each in tensors)
        and not torch.is_autocast_enabled("cpu")
        and conv.is_replayable
    )


def _is_quicker_as_filter(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Our vectors lie along the rows, and oneDNN's across the channels. So rows must fill them.

    But PyTorch has no quick kernel for double precision, or for the gradients in three dimensions.
    """
    rank = x.ndim - 2
    if compiled.is_compiling(x):
        products = x.numel() * weight[0].numel()
        if rank < 3 or (is_static(products) and products < compiled.MIN_PRODUCTS):
            return False
    has_no_kernel = x.dtype == torch.float64 or (
        rank == 3 and any(map(needs_gradient, (x, weight)))
    )
    has_channels_first = x.is_contiguous() and weight.stride(1) > 1
    return has_channels_first and (has_no_kernel or x.shape[-1] >= _SHORTEST_ROWS[rank - 1])


def _run_as_filter(
    conv: _PaddedConvolution, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    ((pairs, modes),), rank, kernels = conv.pads, len(conv.stride), weight[:, 0]
    x = x.clone() if _must_copy(x, weight) else x
    if not compiled.is_compiling(x) and is_observed():
        # A dispatch mode must see a convolution, and a checkpoint must see the same tensors saved.
        return add_bias(_pad_again(x, kernels, None, conv), bias, rank)
    axes, weights = spatial_axes(rank), [Weights(kernels)]
    y: torch.Tensor = correlate_with(x, weights, modes, None, axes, pairs, conv.dilation)
    return y if bias is None else y.add_(bias.view(-1, *[1] * rank))


def _must_copy(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """True if `x` must be cloned, so that the model may change it before the backward pass.

    With a `padding_mode`, PyTorch's layer pads even by 0, so it saves a copy and models rely on
    that.
    """
    if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return False
    return not (is_untraced(x) and _is_kept_for_backward(x))
