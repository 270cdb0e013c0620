"""The stages of a pad, a window, a spread and a resize along the streamed axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import torch

from anypad._api.padding import adjoint_in_layer
from anypad._spec.modes.base import Mode
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._toolkit import resized
from anypad._types import Pair, Shape
from anypad.nn._clients.streaming.assembly import APART, WRAPS, Assembly, always, refuse
from anypad.nn._clients.streaming.calls import (
    ENDLESS,
    Function,
    depth_of,
    function_of,
    modes_of,
    padded_sides,
    with_pairs,
    with_shape,
)
from anypad.nn._clients.streaming.graph import Node
from anypad.nn._clients.streaming.stages import (
    Axis,
    Cells,
    Overlapped,
    Piece,
    Resampled,
    Running,
    Slid,
    blocks,
)
from anypad.nn._layers.boundary import has_zero_fill, is_plain, is_zeros
from anypad.nn._layers.resizing import Resizing
from anypad.nn._layers.sliding import Extending, Sliding, is_absent, spatial_axes
from anypad.nn._model.items import Resample, SidePair, Spread, Window

_MAX_BLOCK = 16  # A resize must repeat after so many cells of its input or of its output.
_MAX_FACTORS_BLOCK = 1024  # The same, if its ratio is given and no accident of two sizes.


def check_modes(node: Node, x: Cells, sides: Sequence[SidePair]) -> None:
    for mode in [resolve(side) for pair in sides for side in pair if not is_plain(side)]:
        if x.axis.dim in [axis % len(x.layout.shape) for axis in mode.other_axes]:
            refuse(node, f"has the mode {mode.name!r}, which reads across the axis")


def _bordered(
    assembly: Assembly,
    node: Node,
    x: Cells,
    what: Extending,
    function: Callable[[Extending], Function],
    sign: int,
) -> Cells:
    """A pad, or with a `sign` of -1 its adjoint. Each end is a call on the cells near it."""
    check_modes(node, x, what.sides)
    dim, size = x.axis.dim, x.length
    own = dim - len(x.layout.shape) + what.rank

    def call(pair: Pair, length: int) -> tuple[Extending, Shape]:
        pairs = [*resized((*what.pairs,), own, pair)]
        grown = [*[0] * (dim - own), *[sign * sum(each) for each in pairs]]
        shape = [a + b for a, b in zip(x.axis.shape(x.layout.shape, length), grown, strict=True)]
        return Extending(pairs, padded_sides(pairs, what.sides)), (*shape,)

    inner, shape = call((0, 0), size)
    body, ends, kept = x, list[list[Piece]](), [0, size]
    if any(map(any, inner.pairs)):
        others = always(function(inner))
        body = assembly.stage(Running, node, x.axis, [x], (inner, sign), shape, function_for=others)
    for is_after in (False, True) if own >= 0 else ():
        width, mode = max(what.pairs[own][is_after], 0), resolve(what.sides[own][is_after])
        ends.append([])
        if not width:
            continue
        depth = _depth(node, x, mode, width)
        taken = min(depth + width * (sign < 0), size)
        start = size - taken if is_after else 0
        end, shape = call((0, width) if is_after else (width, 0), taken)
        cells = x.fixed(start, start + taken, is_late=is_after and depth > 0)
        stage = assembly.fixed(node, node.layout.dense(shape), function(end), [cells], (end, sign))
        new = width if sign > 0 else depth
        first = shape[dim] - new if is_after else 0
        ends[-1] = [Piece(stage, first, first + new)] if new else []
        kept[is_after] += (-taken if is_after else taken) * (sign < 0)
    if kept[0] > kept[1]:
        refuse(node, "folds both its borders into the same cells")
    return body.cropped(*kept).between(*ends)


def _depth(node: Node, x: Cells, mode: Mode, width: int) -> int:
    if x.axis.outer > 1:
        refuse(node, APART)
    if mode.is_periodic or isinstance(mode, FaceGrid):
        refuse(node, WRAPS)
    if (depth := depth_of(mode, width)) >= ENDLESS:
        refuse(node, "pads with a statistic of the whole axis")
    return depth


def padded(assembly: Assembly, node: Node, x: Cells, what: Extending) -> Cells:
    y = _bordered(assembly, node, x, what, function_of, 1)
    before, after = what.pairs[x.axis.dim - len(x.layout.shape)]
    return y.cropped(max(-before, 0), y.length + min(after, 0))


def slid(assembly: Assembly, node: Node, axis: Axis, operands: list[Any], item: Window) -> Cells:
    what, x = node.what, operands[0]
    own = x.axis.dim - len(x.layout.shape) + what.rank
    settings: str | Sliding = node.settings
    functions = always(node.function)
    if what.kind not in ("norm", "stft"):  # Those have no padding.
        pairs = what.pairs(what.windows, what.sizes(x.layout))
        present, modes, absent = what.edges(pairs)
        sides = [(each.before, each.after) for each in modes]
        # The order of the axes shows in the corners, unless zeros stay zeros.
        others = [side for pair in resized((*sides,), own) for side in pair]
        if all(map(is_zeros, others)) and all(has_zero_fill(resolve(s)) for s in sides[own]):
            present = [pair if a == own else (0, 0) for a, pair in enumerate(present)]
            absent = [*resized((*pairs,), own, absent[own])]
        x = padded(assembly, node, x, Extending(present, sides))
        what = replace(with_pairs(what, absent), pads_overhang=False)

        def widths(before: int, after: int) -> Sliding:
            found = replace(what, sides=node.what.sides)
            return with_pairs(found, resized((*absent,), own, (before, after)))

        item = replace(item, kernel=what.windows[own])
        settings = widths(item.kernel.widths[0], 0)
        functions = cache(lambda *pair: function_of(widths(*pair)))
    fields = {"kernel": item.kernel, "padded": functions, "may_overhang": what.ceil_mode}
    return assembly.stage(Slid, node, axis, [x, *operands[1:]], settings, **fields)


def spread(assembly: Assembly, node: Node, axis: Axis, operands: list[Any], item: Spread) -> Cells:
    what, x, kernel, dim = node.what, operands[0], item.kernel, axis.dim
    if what is None:
        return assembly.stage(Running, node, axis, operands, node.settings, spread=kernel.stride)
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
    for each in operands[2:]:
        column = *each.layout.shape, *[1] * what.rank
        reshape = with_shape(torch.Tensor.reshape, column)
        bias.append(assembly.fixed(node, each.layout.dense(column), reshape, [each], "a column"))
    needed = before + shape[dim] + after
    y = assembly.stage(
        Overlapped,
        node,
        axis,
        [*operands[:2], *([] if folds else bias)],
        replace(inner, output_size=None),
        axis.shape(shape, max(needed, x.length * kernel.stride)),
        function_for=function_for,
        window=kernel,
        spread=kernel.stride,
    )
    if not folds:
        return y.cropped(before, before + shape[dim])
    border = Extending([*resized(((0, 0),) * what.rank, own, kernel.widths)], what.sides)
    sides: Any = [tuple("zeros" if is_absent(s) else s for s in pair) for pair in border.sides]
    y = _bordered(assembly, node, y.cropped(0, needed), replace(border, sides=sides), _adjoint, -1)
    add = always(torch.add)
    return assembly.stage(Running, node, axis, [y, *bias], "bias", function_for=add) if bias else y


def resampled(assembly: Assembly, node: Node, x: Cells, item: Resample) -> Cells:
    length, ratio = node.shape[item.dim], 1 / (item.scale or Fraction(ENDLESS))
    if any(item.sides):
        refuse(node, WRAPS)
    is_by_size = item.method == "nearest" and not (item.ratio or item.offset)
    if is_by_size and length > x.length > 1 and (length + 1) % x.length == 0:
        ratio = Fraction(length + 1, x.length)  # One cell fewer takes the same cells.
    is_aligned = item.radius and item.offset != item.scale / 2 - Fraction(1, 2)
    factor = _factor(node.what, item.dim, len(node.shape))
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
    fields = {"item": replace(item, scale=1 / ratio), **blocks(ratio)}
    if factor is not None:
        # PyTorch resizes 170 cells by 0.7 to 118. So blocks are made whole, and a cell waits.
        counts = np.arange(1, _MAX_FACTORS_BLOCK)
        is_short = (counts * ratio.denominator * factor < counts * ratio.numerator).any()
        factors = [*node.what.factors(len(node.shape) - 2)]
        factors[item.dim - 2] = math.nextafter(factor, math.inf) if is_short else factor
        function = function_of(replace(node.what, scale_factor=factors))
        fields |= {"function_for": always(function), "shortfall": int(is_short)}
    shape = x.axis.shape(node.shape, length if factor else int(x.length * ratio))
    y = assembly.stage(Resampled, node, x.axis, [x], (node.settings, ratio), shape, **fields)
    return y.cropped(0, length)


def _factor(what: Any, dim: int, ndim: int) -> float | None:
    """The scale factor that places the samples along an axis, if any does."""
    if not isinstance(what, Resizing) or what.size is not None or what.recompute_scale_factor:
        return None
    return None if what.mode == "area" else float(what.factors(ndim - 2)[dim - 2])


def _rounds_alike(ratio: Fraction, offset: Fraction) -> bool:
    """PyTorch finds the nearest cell in single precision. For a ratio such as 41, that shows."""
    outputs = np.arange(min(1024 * ratio.numerator, 1 << 20))
    found = ((outputs + 0.5 * bool(offset)).astype("f") * np.float32(1 / ratio)).astype(int)
    exact = (2 * outputs + bool(offset)) * ratio.denominator // (2 * ratio.numerator)
    return bool((found == exact).all())


def _adjoint(what: Extending) -> Function:
    axes = spatial_axes(what.rank)
    return lambda x: adjoint_in_layer(x, what.pairs, modes_of(what.sides), axes=axes)
