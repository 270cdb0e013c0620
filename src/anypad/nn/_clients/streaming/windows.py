"""The stages of a pad, a window, a spread and a resize along the streamed axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from anypad._api.padding import adjoint_in_layer
from anypad._spec.modes.base import Mode
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._toolkit import resized
from anypad._types import Pair, Shape
from anypad.nn._clients.streaming.functions import (
    ENDLESS,
    Description,
    depth_of,
    function_of,
    modes_of,
    padded_sides,
    with_pairs,
    with_shape,
)
from anypad.nn._clients.streaming.nodes import PureNode
from anypad.nn._clients.streaming.stages import (
    APART,
    WRAPS,
    Assembly,
    Excerpt,
    Overlapped,
    Resampled,
    Running,
    Slid,
    Splice,
    TimeAxis,
    Value,
    always,
    block_kernel,
    function_at_length,
    refuse,
)
from anypad.nn._layers.boundary import SidePair, has_zero_fill, is_plain, is_zeros
from anypad.nn._layers.sliding import Extending, Resizing, Sliding, spatial_axes
from anypad.nn._model.items import Resample, Spread, Window
from anypad.nn._model.recording.forms import Function

_MAX_BLOCK = 16  # A resize must repeat after so many cells of its input or of its output.
_MAX_FACTORS_BLOCK = 1024  # The same, if its ratio is given and no accident of two sizes.


class _End(NamedTuple):
    """What a pad or its adjoint makes at one end of the axis."""

    excerpts: list[Excerpt]
    replaced: int  # How many cells of its input they take the place of.


def check_modes(node: PureNode, x: Splice, sides: Sequence[SidePair]) -> None:
    for mode in [resolve(side) for pair in sides for side in pair if not is_plain(side)]:
        if x.axis.dim in [axis % len(x.layout.shape) for axis in mode.other_axes]:
            refuse(node, f"has the mode {mode.name!r}, which reads across the axis")


def _bordered(
    assembly: Assembly, node: PureNode, x: Splice, what: Extending, *, is_adjoint: bool
) -> Splice:
    """A pad, or its adjoint, in three parts.

    The other axes are done as the clip runs. Each end is a fixed call on the cells near it. A pad
    puts the border of that beside the rest. An adjoint puts its result in place of those cells.
    """
    check_modes(node, x, what.sides)
    dim, size = x.axis.dim, x.length
    own = dim - len(x.layout.shape) + what.rank  # The axis, among those that it pads.
    function, sign = (_adjoint, -1) if is_adjoint else (function_of, 1)

    def with_pair(pair: Pair, length: int) -> tuple[Extending, Shape]:
        """The call with these widths along the axis, and its result's shape for so many cells."""
        pairs = [*resized((*what.pairs,), own, pair)]
        grown = [*[0] * (dim - own), *[sign * sum(each) for each in pairs]]
        shape = [a + b for a, b in zip(x.axis.shape(x.layout.shape, length), grown, strict=True)]
        return Extending(pairs, padded_sides(pairs, what.sides)), (*shape,)

    def end(width: int, side: Any, *, is_after: bool) -> _End:
        if width <= 0:
            return _End([], 0)
        depth = _depth(node, x, resolve(side), width)
        taken = min(depth + width if is_adjoint else depth, size)
        start = size - taken if is_after else 0
        call, shape = with_pair((0, width) if is_after else (width, 0), taken)
        cells = x.fixed(start, start + taken, is_late=is_after and depth > 0)
        stage = assembly.fixed(
            node, node.layout.dense(shape), function(call), [cells], (call, sign)
        )
        made = depth if is_adjoint else width
        first = shape[dim] - made if is_after else 0
        return _End(
            [Excerpt(stage, first, first + made)] if made else [], taken if is_adjoint else 0
        )

    inner, shape = with_pair((0, 0), size)
    body = x
    if any(map(any, inner.pairs)):
        others = always(function(inner))
        body = assembly.running(
            Running, node, x.axis, [x], (inner, sign), shape, function_for=others
        )
    (before, after), (first_side, last_side) = what.pairs[own], what.sides[own]
    head, tail = end(before, first_side, is_after=False), end(after, last_side, is_after=True)
    if head.replaced + tail.replaced > size:
        refuse(node, "folds both its borders into the same cells")
    return body.cropped(head.replaced, size - tail.replaced).between(head.excerpts, tail.excerpts)


def _depth(node: PureNode, x: Splice, mode: Mode, width: int) -> int:
    if x.axis.outer > 1:
        refuse(node, APART)
    if mode.is_periodic or isinstance(mode, FaceGrid):
        refuse(node, WRAPS)
    if (depth := depth_of(mode, width)) >= ENDLESS:
        refuse(node, "pads with a statistic of the whole axis")
    return depth


def padded(assembly: Assembly, node: PureNode, x: Splice, what: Extending) -> Splice:
    y = _bordered(assembly, node, x, what, is_adjoint=False)
    before, after = what.pairs[x.axis.dim - len(x.layout.shape)]
    return y.cropped(max(-before, 0), y.length + min(after, 0))


def slid(
    assembly: Assembly,
    node: PureNode,
    axis: TimeAxis,
    x: Splice,
    weights: list[Value],
    item: Window,
) -> Splice:
    """A convolution or a pool. A border that has a mode is made first, by stages of its own."""
    what = node.what
    assert isinstance(what, Sliding)
    own = x.axis.dim - len(x.layout.shape) + what.rank
    settings: str | Sliding = node.settings
    functions = always(node.function)
    if what.kind not in ("norm", "stft"):  # Those have no padding.
        pairs = what.pairs(what.windows, x.layout.shape[-what.rank :])
        present, modes, absent = what.edges(pairs)
        sides = [(each.before, each.after) for each in modes]
        # The order of the axes shows in the corners, unless zeros stay zeros.
        others = [side for pair in resized((*sides,), own) for side in pair]
        if all(map(is_zeros, others)) and all(has_zero_fill(resolve(s)) for s in sides[own]):
            present = [pair if a == own else (0, 0) for a, pair in enumerate(present)]
            absent = [*resized((*pairs,), own, absent[own])]
        x = padded(assembly, node, x, Extending(present, sides))
        # What is left to the function. Its widths along the axis change from push to push.
        rest = replace(with_pairs(what, absent), pads_overhang=False, sides=what.sides)

        def widths(before: int, after: int) -> Sliding:
            return with_pairs(rest, resized((*absent,), own, (before, after)))

        item = replace(item, kernel=rest.windows[own])
        settings = widths(item.kernel.widths[0], 0)
        functions = cache(lambda *pair: function_of(widths(*pair)))
    return assembly.running(
        Slid,
        node,
        axis,
        [x, *weights],
        settings,
        kernel=item.kernel,
        padded=functions,
        may_overhang=what.ceil_mode,
    )


def spread(
    assembly: Assembly,
    node: PureNode,
    axis: TimeAxis,
    x: Splice,
    weights: list[Value],
    item: Spread,
) -> Splice:
    """A transposed convolution or a `fold`. Its border is made, and then cropped or folded."""
    what, kernel, dim = node.what, item.kernel, axis.dim
    assert isinstance(what, Sliding)
    check_modes(node, x, what.sides)
    own, (before, after) = dim - len(node.shape) + what.rank, kernel.widths
    folds = not all(map(is_plain, item.sides))
    pairs, shape = [window.widths for window in what.windows], node.shape
    inner = with_pairs(what, resized((*pairs,), own, (0, 0)))
    if what.kind == "transposed":
        inner = replace(inner, output_padding=resized((*what.output_padding,), own, 0))

    def function_for(cells: int) -> Function:
        size = axis.shape(shape, kernel.covered(cells))[-what.rank :]
        return function_of(replace(inner, output_size=size) if what.kind == "fold" else inner)

    bias = []
    for each in weights[1:]:
        column = *each.layout.shape, *[1] * what.rank
        reshape = with_shape(torch.Tensor.reshape, column)
        bias.append(assembly.fixed(node, each.layout.dense(column), reshape, [each], "a column"))
    needed = before + shape[dim] + after
    y = assembly.running(
        Overlapped,
        node,
        axis,
        [x, *weights[:1], *([] if folds else bias)],
        replace(inner, output_size=None),
        axis.shape(shape, max(needed, x.length * kernel.stride)),
        function_for=function_for,
        window=kernel,
        spread=kernel.stride,
    )
    if not folds:
        return y.cropped(before, before + shape[dim])
    widths = [*resized(((0, 0),) * what.rank, own, kernel.widths)]
    sides = [(each.before, each.after) for each in what.edges(widths).modes]
    y = _bordered(assembly, node, y.cropped(0, needed), Extending(widths, sides), is_adjoint=True)
    add = always(torch.add)
    return (
        assembly.running(Running, node, axis, [y, *bias], "bias", function_for=add) if bias else y
    )


def _ratio(node: PureNode, x: Splice, item: Resample, factor: float | None) -> Fraction:
    """The cells that a resize makes of each. It is refused unless they repeat in short blocks."""
    length, ratio = node.shape[item.dim], 1 / (item.scale or Fraction(ENDLESS))
    if any(item.sides):
        refuse(node, WRAPS)
    is_by_size = item.method == "nearest" and not (item.ratio or item.offset)
    if is_by_size and length > x.length > 1 and (length + 1) % x.length == 0:
        ratio = Fraction(length + 1, x.length)  # One cell fewer takes the same cells.
    is_aligned = item.radius and item.offset != item.scale / 2 - Fraction(1, 2)
    most = _MAX_BLOCK if factor is None else _MAX_FACTORS_BLOCK
    if factor is not None and not is_aligned and min(ratio.numerator, ratio.denominator) > most:
        refuse(node, f"resizes by {factor}, which is no ratio of whole numbers up to {most}")
    if item.method == "bins" or is_aligned or min(ratio.numerator, ratio.denominator) > most:
        refuse(
            node,
            "resizes the axis by no fixed ratio, so its samples move with the clip's length. "
            "A scale_factor without align_corners would keep them in place",
        )
    if item.method == "nearest" and not _rounds_alike(ratio, item.offset):
        refuse(node, f"resizes by {ratio}, where PyTorch's rounding takes other cells now and then")
    return ratio


def resampled(assembly: Assembly, node: PureNode, x: Splice, item: Resample) -> Splice:
    what, length, rank = node.what, node.shape[item.dim], len(node.shape) - 2
    factor = _factor(what, item.dim, len(node.shape))
    ratio, is_short = _ratio(node, x, item, factor), False
    function_for: Callable[[int], Function] = partial(function_at_length, node, x.axis)
    if factor is not None:
        assert isinstance(what, Resizing)
        # PyTorch resizes 170 cells by 0.7 to 118. So blocks are made whole, and a cell waits.
        counts = np.arange(1, _MAX_FACTORS_BLOCK)
        is_short = bool((counts * ratio.denominator * factor < counts * ratio.numerator).any())
        factors = [*what.factors(rank)]
        factors[item.dim - 2] = math.nextafter(factor, math.inf) if is_short else factor
        function_for = always(function_of(replace(what, scale_factor=factors)))
    y = assembly.running(
        Resampled,
        node,
        x.axis,
        [x],
        (node.settings, ratio),
        x.axis.shape(node.shape, length if factor else int(x.length * ratio)),
        function_for=function_for,
        item=replace(item, scale=1 / ratio),
        kernel=block_kernel(ratio),
        spread=ratio.numerator,
        shortfall=1 if is_short else 0,
    )
    return y.cropped(0, length)


def _factor(what: Description | None, dim: int, ndim: int) -> float | None:
    """The scale factor that places the samples along an axis, if any does."""
    if not isinstance(what, Resizing) or what.size is not None or what.recompute_scale_factor:
        return None
    return None if what.mode == "area" else float(what.factors(ndim - 2)[dim - 2])


def _rounds_alike(ratio: Fraction, offset: Fraction) -> bool:
    """PyTorch finds the nearest cell in single precision. For a ratio such as 41, that shows."""
    outputs = np.arange(min(1024 * ratio.numerator, 1 << 20))
    half = 1 if offset else 0  # "nearest-exact" samples half a cell further on.
    found = ((outputs + half / 2).astype("f") * np.float32(1 / ratio)).astype(int)
    exact = (2 * outputs + half) * ratio.denominator // (2 * ratio.numerator)
    return bool((found == exact).all())


def _adjoint(what: Extending) -> Function:
    axes = spatial_axes(what.rank)
    return lambda x: adjoint_in_layer(x, what.pairs, modes_of(what.sides), axes=axes)
