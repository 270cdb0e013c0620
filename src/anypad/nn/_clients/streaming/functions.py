"""Turns the description of a pad, a window, a spread or a resize into a function of tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from anypad._api.convolution_sizes import Kernel
from anypad._spec.modes.base import Map, Mode, Reduction, cut
from anypad._spec.modes.names import Sides
from anypad._types import Pair, Shape
from anypad.nn._clients.conversion.rewriting import run_window
from anypad.nn._layers.boundary import Side, SidePair, as_sides, is_zeros
from anypad.nn._layers.convolving import CONVOLVE
from anypad.nn._layers.folding import CONVOLVE_TRANSPOSED, convolve_and_fold
from anypad.nn._layers.resizing import resize
from anypad.nn._layers.sliding import Call, Extending, Resizing, Sliding, pad_space
from anypad.nn._model.recording.forms import Function

Description: TypeAlias = Sliding | Extending | Resizing

ENDLESS = 1 << 40  # The length of an axis whose end is out of sight.
# On a CPU, a convolution first reorders its weights. For so few windows, that is most of its time.
_FEW_WINDOWS = 8


@dataclass(frozen=True)
class OwnCall:
    """A call of one of anypad's layers, or of its `pad`, which is recorded whole."""

    what: Description = field(compare=False)
    text: str  # It stands for `what` in comparisons.

    def __call__(self, *operands: Tensor) -> object:
        what = self.what
        if isinstance(what, Sliding) and what.kind == "transposed":
            return convolve_and_fold(Call(what, *operands))
        return function_of(what)(*operands)


def function_of(what: Description) -> Function:
    """It takes the input, and any weight and bias. Blocks are counted along two axes."""
    if isinstance(what, Extending):
        return partial(pad_space, pairs=tuple(what.pairs), mode=modes_of(what.sides))
    if isinstance(what, Resizing):
        return (lambda x: resize(Call(what, x))) if what.sides else what.run
    if what.kind == "fold":
        return lambda x: F.fold(x.flatten(-2), what.output_size, **what.blocks)
    if what.kind == "unfold":
        return lambda x: run_window(Call(what, x)).unflatten(-1, what.counts(x.shape[-2:]))
    if what.kind in ("convolution", "transposed") and _is_pytorchs(what):
        return _convolution(what)
    run = convolve_and_fold if what.spreads else run_window
    return lambda *operands: run(Call(what, *operands))


def unchanged(x: Tensor) -> Tensor:
    return x


def with_shape(method: Function, shape: Shape) -> Function:
    return lambda x: method(x, shape)


def modes_of(sides: Sequence[SidePair]) -> tuple[Sides, ...]:
    return tuple(map(as_sides, sides))


def _is_pytorchs(what: Sliding) -> bool:
    """True if PyTorch's own function can pad as the call does."""
    for window, sides in zip(what.windows, what.sides, strict=True):
        is_even = isinstance(window.padding, tuple) and len({*window.padding}) == 1
        if window.padding != (0, 0) and not (is_even and all(map(is_zeros, sides))):
            return False
    return True


def _convolution(what: Sliding) -> Function:
    stride, padding, dilation = (what.blocks[name] for name in ("stride", "padding", "dilation"))
    convolve: Function = (CONVOLVE_TRANSPOSED if what.spreads else CONVOLVE)[what.rank - 1]
    options: tuple[object, ...] = stride, padding, dilation, what.groups
    if what.spreads:
        options = stride, padding, what.output_padding, what.groups, dilation
    if what.rank > 1 or what.groups > 1 or any(padding) or np.any(what.output_padding):
        return lambda x, weight, bias=None: convolve(x, weight, bias, *options)
    (window,), product = what.windows, _spread_by_product if what.spreads else _slide_by_product
    most = _FEW_WINDOWS if what.spreads else window.covered(_FEW_WINDOWS)

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> object:
        if x.shape[-1] <= most and x.is_cpu and x.is_floating_point():
            windows = x.shape[-1] if what.spreads else window.output_size(x.shape[-1])
            if 0 < windows * math.prod(x.shape[:-2]) <= _FEW_WINDOWS:
                return product(window, x, weight, bias)
        return convolve(x, weight, bias, *options)

    return convolution


def _slide_by_product(window: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.unfold(-1, window.span + 1, window.stride)[..., :: window.dilation].transpose(-3, -2)
    return F.linear(rows.flatten(-2), weight.flatten(1), bias).mT


def _spread_by_product(window: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    size, windows = (1, window.covered(x.shape[-1])), (x.mT @ weight.flatten(1)).mT
    y = F.fold(windows, size, (1, window.kernel_size), window.dilation, 0, window.stride)[..., 0, :]
    return y if bias is None else y + bias[:, None]


def with_pairs(what: Sliding, pairs: Sequence[Pair]) -> Sliding:
    """The call with these widths. The mode of an axis that has none no longer counts."""
    windows = [replace(w, padding=pair) for w, pair in zip(what.windows, pairs, strict=True)]
    return replace(what, windows=windows, sides=padded_sides(pairs, what.sides))


def padded_sides(pairs: Sequence[Pair], sides: Sequence[SidePair]) -> list[SidePair]:
    """The sides, with "zeros" in place of each mode that has no cells to make."""

    def used(side: Side, width: int) -> Side:
        return side if side is None or width > 0 else "zeros"

    return [
        (used(first, before), used(last, after))
        for (before, after), (first, last) in zip(pairs, sides, strict=True)
    ]


def depth_of(mode: Mode, width: int) -> int:
    """How many cells next to an edge a border is made from."""
    if not (width and mode.reads_data):
        return 0
    if isinstance(mode, Reduction):
        return mode.depth(ENDLESS)
    terms = mode.terms(ENDLESS, width, np.arange(1, width + 1)) if isinstance(mode, Map) else ()
    runs = [run for term in terms for run in cut(term.cycle, 0, width)]
    return max([mode.shortest_axis, *[run.span()[1] for run in runs]])
