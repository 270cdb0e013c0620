"""Carries out one call of a transposed convolution, and folds its border back in."""

import torch
import torch.nn.functional as F

from anypad._api.convolution_sizes import SAME_AFTER, Kernel, per_axis
from anypad._api.padding import adjoint_in_layer
from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch.toolkit import is_static
from anypad._checks import as_integer
from anypad._symbolic import holds_now
from anypad._types import Pair
from anypad.nn._layers.boundary import is_zeros
from anypad.nn._layers.dilation import shortened
from anypad.nn._layers.sharded import fold, on_shards
from anypad.nn._layers.sliding import (
    Call,
    Sliding,
    add_bias,
    is_unpadded,
    pad_space,
    spatial_axes,
)

CONVOLVE_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
SCALING_RULES = ("same", "same_lower", "centered", SAME_AFTER)  # They give `size * stride` cells.


def convolve_and_fold(call: Call[Sliding]) -> torch.Tensor:
    if is_dtensor(call.input):
        return on_shards(_fold_shards, _convolve_and_fold, call)
    return _convolve_and_fold(call)


def _fold_shards(call: Call[Sliding]) -> torch.Tensor:
    what, lengths = call.what, spread_lengths(call.what, call.input)
    pairs = [window.pair(n) for window, n in zip(what.windows, lengths, strict=True)]
    return fold(CONVOLVE_TRANSPOSED[what.rank - 1], call, lengths, pairs)


def _convolve_and_fold(call: Call[Sliding]) -> torch.Tensor:
    what, x, weight, bias = call
    windows, sizes, lengths = what.windows, what.sizes(x), spread_lengths(what, x)
    if is_static(*lengths) and not any(per_axis(what.output_padding, what.rank, "output_padding")):
        windows = shortened(windows, lengths, what.sides)
    pairs, extras = _margins(what, windows, sizes, lengths, is_default=what.output_size is None)
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    convolve = CONVOLVE_TRANSPOSED[what.rank - 1]

    if is_unpadded(pairs) or all(is_zeros(side) for pair in what.sides for side in pair):
        crops = [before for before, _ in pairs]
        kept = [
            extra + before - after for extra, (before, after) in zip(extras, pairs, strict=True)
        ]
        if is_static(*crops, *kept) and all(
            0 <= cells < max(w.stride, w.dilation) for cells, w in zip(kept, windows, strict=True)
        ):
            options = strides, crops, kept, what.groups, dilations
            return convolve(x, weight, bias, *options)

    if is_static(*extras):
        padded = convolve(x, weight, None, strides, 0, extras, what.groups, dilations)
    else:  # A tracer would fix output_padding as a constant.
        padded = convolve(x, weight, None, strides, 0, 0, what.groups, dilations)
        padded = pad_space(padded, [(0, extra) for extra in extras], "zeros")
    y = adjoint_in_layer(padded, pairs, what.edges(pairs).modes, axes=spatial_axes(what.rank))
    return add_bias(y, bias, what.rank)


def _margins(
    what: Sliding, windows: list[Kernel], sizes: list[int], lengths: list[int], *, is_default: bool
) -> tuple[list[Pair], list[int]]:
    """For each axis, the output's padding, and how many cells at its end no window reaches."""
    pairs, extras = [], []
    given = per_axis(what.output_padding, what.rank, "output_padding")
    for window, size, n, extra in zip(windows, sizes, lengths, given, strict=True):
        if is_default and not is_static(size):
            # Neither result depends on the size, so a fixed size gives the tracer constants.
            size = window.span + sum(window.pair(window.stride)) + 1
            n = _length(window, size, extra)
        pairs.append(window.pair(n))
        extras.append(n + sum(pairs[-1]) - window.covered(size))
    return pairs, extras


def spread_lengths(what: Sliding, x: torch.Tensor) -> list[int]:
    """The output's length on each spatial axis. A given `output_size` is checked."""
    windows, sizes, output_size = what.windows, what.sizes(x), what.output_size
    if output_size is None:
        extras = per_axis(what.output_padding, what.rank, "output_padding")
        return [_length(*each) for each in zip(windows, sizes, extras, strict=True)]
    if len(output_size) not in (what.rank, x.ndim):
        raise ValueError(
            f"output_size must have {what.rank} or {x.ndim} entries, but got {output_size}"
        )
    lengths = [as_integer(n, "output_size") for n in output_size[-what.rank :]]
    for axis, (window, size, n) in enumerate(zip(windows, sizes, lengths, strict=True)):
        extra = n + sum(window.pair(n)) - window.covered(size)
        if holds_now(extra < 0) or holds_now(extra >= window.stride):
            raise ValueError(
                f"output_size is {n} on spatial axis {axis}, but the convolution does not turn "
                f"{n} cells into the input's {size}. "
                f"A size that works is {_length(window, size, 0)}"
            )
    return lengths


def _length(window: Kernel, size: int, extra: int) -> int:
    if window.padding in SCALING_RULES:
        return size * window.stride
    length = window.covered(size) - sum(window.pair(size)) + extra
    if holds_now(length < 1):
        raise ValueError(
            f"the output would be empty: {size} cells spread over {window.covered(size)}, and "
            f"the padding {window.pair(size)} takes them all. Use a larger input, or less padding"
        )
    return length
