"""The rules of the operations that read past the end of an axis: pads, windows and resizes.

Each returns a `Call`, as anypad's layers do. `convert` changes it, and `items_of` describes it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from anypad._api.convolution_sizes import Integers, Kernel, Padding, per_axis, read_windows
from anypad._spec.modes.copying import Constant
from anypad._types import Shape
from anypad.compat._torch import read_flat
from anypad.nn._layers.resizing import resize
from anypad.nn._layers.sliding import (
    RADIUS,
    Call,
    Description,
    Extending,
    Kind,
    Resizing,
    Sliding,
    kernel_of,
)
from anypad.nn._model.items import (
    AS_CHANNELS,
    ZERO_SIDES,
    Item,
    Mix,
    Reduce,
    Resample,
    Same,
    Spread,
    Window,
)
from anypad.nn._model.table import operation, read_call

Tensor = torch.Tensor
border = partial(operation, level="call", has_border=True)

_ABSENT = None, None
_MAX_DENOMINATOR = 64  # Of a scale factor.


@border("conv{}d", "convolution", "_convolution")
@border("conv_transpose{}d", given={"transposed": True})
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Integers,
    padding: Padding,
    dilation: Integers,
    **more: Any,
) -> Call:
    rank = weight.ndim - 2
    windows = read_windows(rank, kernel_of(weight, rank), padding, stride, dilation)
    sliding = Sliding("convolution", windows, [ZERO_SIDES] * rank, more["groups"])
    if more.get("transposed"):
        sliding = replace(sliding, kind="transposed", output_padding=more["output_padding"])
    return Call(sliding, input, weight, bias)


@border("max_pool{}d", given={"kind": "max"})
@border("max_pool{}d_with_indices", given={"kind": "max", "has_indices": True})
@border("avg_pool{}d", given={"kind": "average"})
@operation("lp_pool{}d", level="call", given={"kind": "norm"})
def _pool(
    input: Tensor,
    kind: Kind,
    rank: int,
    kernel_size: Integers,
    stride: Integers | None,
    **more: Any,
) -> Call:
    geometry = more.get("padding", 0), stride or kernel_size, more.get("dilation", 1)
    pool = Sliding(
        kind,
        read_windows(rank, kernel_size, *geometry),
        [_ABSENT] * rank,
        ceil_mode=more["ceil_mode"],
        return_indices=more.get("has_indices", False) or more.get("return_indices", False),
        count_include_pad=more.get("count_include_pad", False),
        divisor=more.get("divisor_override"),
    )
    return Call(pool, input)


@operation("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d", level="call")
@operation("adaptive_max_pool{}d", level="call", given={"kind": "adaptive max"})
@operation("adaptive_max_pool{}d_with_indices", level="call", given={"kind": "adaptive indices"})
def _bins(
    input: Tensor, rank: int, output_size: int | Sequence[int | None], kind: str = "", **more: Any
) -> Call:
    # Only PyTorch's Python function can leave the indices out.
    has_indices = (bool(kind) and more.get("return_indices", True)) or kind == "adaptive indices"
    pool = Sliding("adaptive", read_windows(rank, 1, 0, 1, 1), [_ABSENT] * rank)
    sizes = per_axis(output_size, rank, "output_size")
    return Call(replace(pool, output_size=sizes, return_indices=has_indices, options=kind), input)


@border("im2col", "nn.functional.unfold", given={"kind": "unfold"})
@border("col2im", "nn.functional.fold", given={"kind": "fold"})
def _blocks(
    input: Tensor,
    kind: Kind,
    kernel_size: Integers,
    stride: Integers,
    padding: Padding,
    **more: Any,
) -> Call:
    windows = read_windows(2, kernel_size, padding, stride, more["dilation"])
    sizes = per_axis(more["output_size"], 2, "output_size") if kind == "fold" else None
    return Call(Sliding(kind, windows, [ZERO_SIDES] * 2, output_size=sizes), input)


def _blank_sound(function: Hashable, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """`istft` reads its window's values, to check them."""
    call = read_call(function, (x, *args), kwargs).what
    dtype = x.dtype if call.options["return_complex"] else x.dtype.to_real()
    return x.new_empty(*x.shape[:-2], *call.output_size, dtype=dtype)


@border("stft", given={"kind": "stft"})
@border("istft", given={"kind": "istft"}, on_meta=_blank_sound)
def _frames(input: Tensor, kind: Kind, n_fft: int, hop_length: int | None, **more: Any) -> Call:
    width, side = n_fft // 2 if more.pop("center", False) else 0, more.pop("pad_mode", "zeros")
    window = Kernel(n_fft, hop_length or n_fft // 4, 1, (width, width))
    if kind == "istft":
        length = more.pop("length")
        lengths = [window.covered(input.shape[-1]) - 2 * width if length is None else length]
        return Call(Sliding(kind, [window], [ZERO_SIDES], output_size=lengths, options=more), input)
    return Call(Sliding(kind, [window], [(side, side)], options=more), input)


@border("pad", "constant_pad_nd")
@border("reflection_pad{}d", given={"mode": "reflect"})
@border("replication_pad{}d", given={"mode": "replicate"})
def _pad(input: Tensor, mode: str = "constant", value: float | None = None, **more: Any) -> Call:
    pairs = read_flat(more["pad"] if "pad" in more else more["padding"])[::-1]
    side = Constant(value or 0) if mode == "constant" else mode
    return Call(Extending(pairs, [(side, side)] * len(pairs)), input)


@border("nn.functional.interpolate")
def _interpolate(
    input: Tensor,
    size: Integers | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    **more: Any,
) -> Call:
    what = Resizing(
        size,
        scale_factor,
        mode,
        align_corners=bool(more["align_corners"]),
        recompute_scale_factor=bool(more["recompute_scale_factor"]),
        antialias=more["antialias"],
    )
    return Call(what, input)


@border("upsample_nearest{}d", given={"mode": "nearest"})
@border("_upsample_nearest_exact{}d", given={"mode": "nearest-exact"})
@border("upsample_linear1d", given={"mode": "linear"})
@border("upsample_bilinear2d", given={"mode": "bilinear"})
@border("upsample_trilinear3d", given={"mode": "trilinear"})
@border("upsample_bicubic2d", given={"mode": "bicubic"})
@border("_upsample_bilinear2d_aa", given={"mode": "bilinear", "antialias": True})
@border("_upsample_bicubic2d_aa", given={"mode": "bicubic", "antialias": True})
def _upsample(input: Tensor, mode: str, output_size: Integers | None, **more: Any) -> Call:
    what = Resizing(
        output_size,
        more.get("scale_factors"),
        mode,
        align_corners=more.get("align_corners", False),
        recompute_scale_factor=False,
        antialias=more.get("antialias", False),
    )
    factors = [factor for name, factor in more.items() if name.startswith("scales")]
    if all(factors) and any(factor % 1 for factor in factors):  # These place the samples.
        what = replace(what, size=None, scale_factor=factors)
    return Call(what, input)


class CallItems(NamedTuple):
    """A call's items, and the shapes that they refer to: blocks are counted along two axes."""

    given: Shape
    items: tuple[Item, ...]
    made: Shape
    replay: Callable[[Tensor], Tensor] | None  # See `Node`.


def items_of(call: Call[Description], made: Shape, nth: int = 0) -> CallItems:
    """What a call does to its input, for its `nth` output, which has the shape `made`."""
    what, given = call.what, tuple(call.input.shape)
    replay: Callable[[Tensor], Tensor] | None = None
    if isinstance(what, Extending):
        items = _pad_items(what, len(given))
    elif isinstance(what, Resizing):
        items = [resampling(what, dim, given, made) for dim in range(2, len(given))]
        replay = (lambda x: resize(Call(what, x))) if what.sides else what.run
    else:
        if what.kind == "unfold":
            made = (*made[:-1], *what.counts(given[-2:]))
            replay = lambda x: F.unfold(x, **what.blocks).reshape(made)  # noqa: E731
        elif what.kind == "fold":
            given = (*given[:-1], *what.counts(made[-2:]))
            replay = lambda x: F.fold(x.flatten(-2), made[-2:], **what.blocks)  # noqa: E731
        items = _sliding_items(what, given, made)
    if nth:
        reason = "gives indices, which would count from the start of each piece"
        items = [Mix(dim, reason) for dim in range(len(given) - len(items), len(given))]
    return CallItems(given, (*map(Same, range(len(given) - len(items))), *items), made, replay)


def _pad_items(pad: Extending, ndim: int) -> list[Item]:
    items: list[Item] = []
    for dim, (pair, sides) in enumerate(zip(pad.pairs, pad.sides, strict=True), ndim - pad.rank):
        if sides[0] == "circular" and min(pair) < 0 < max(pair):
            items.append(Mix(dim, "crops the axis, and wraps what is left"))
        else:
            items.append(Window(dim, Kernel(1, 1, 1, pair), sides))
    return items


def _sliding_items(what: Sliding, given: Shape, made: Shape) -> list[Item]:
    first = len(given) - what.rank
    if what.kind == "stft":
        return [Window(len(given), what.windows[0], what.sides[0])]
    if what.kind == "istft":
        return [Mix(None, AS_CHANNELS), Spread(len(made) - 1, what.windows[0], what.sides[0])]
    items: list[Item] = []
    if what.kind in ("convolution", "transposed", "unfold", "fold"):
        items.append(Mix(first - 1, AS_CHANNELS, is_new=True, groups=what.groups))
    pairs = what.pairs(what.windows, given[first:])
    for dim, kernel, sides, pair in zip(
        range(first, len(given)), what.windows, what.sides, pairs, strict=True
    ):
        if what.spreads:
            items.append(Spread(dim, kernel.at(made[dim]), sides))
        elif what.kind != "adaptive":
            kernel = replace(kernel, padding=pair)
            hangs = kernel.cells(0, made[dim])[1] > given[dim] + pair[1]
            sides = sides[0], None if hangs and not pair[1] else sides[1]
            items.append(Window(dim, kernel, sides, has_overhang=hangs))
        elif made[dim] == 1:
            items.append(Reduce())
        else:
            items.append(Same(dim) if made[dim] == given[dim] else Resample(dim, "bins"))
    return items


def resampling(what: Resizing, dim: int, given: Shape, made: Shape) -> Resample:
    """Where PyTorch's interpolation samples one axis."""
    size, length, axis = given[dim], made[dim], dim - 2
    factor = None if what.scale_factor is None else Fraction(what.factors(len(given) - 2)[axis])
    sides = what.sides[axis] if what.sides else _ABSENT
    scale, is_aligned = Fraction(size, max(length, 1)), what.align_corners and sides[1] is None
    if is_aligned:
        scale = Fraction(size - 1, max(length - 1, 1))
    elif factor and not (what.recompute_scale_factor or sides[1] or what.mode == "area"):
        scale = 1 / factor.limit_denominator(10**9)
    offset = scale / 2 - (Fraction(1, 2) if what.mode in RADIUS else 0)
    # With antialias, PyTorch aligns only the scale.
    if what.mode in ("nearest", "area") or (is_aligned and not what.antialias):
        offset = Fraction(0)
    radius = RADIUS.get(what.mode, 0) * max(scale if what.antialias else 1, Fraction(1))
    method: Literal["filter", "area", "nearest"] = (
        "filter" if radius else "area" if what.mode == "area" else "nearest"
    )
    ratio = factor and factor.limit_denominator(_MAX_DENOMINATOR)
    return Resample(dim, method, ratio, scale, offset, Fraction(radius), sides)
