"""Carries out a pad, a window, a spread or a resize with another boundary."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from anypad._spec.modes.copying import Constant
from anypad._symbolic import maximum
from anypad._types import Pair
from anypad.nn._clients.conversion.deciding import CallAxes
from anypad.nn._layers.boundary import Side, SidePair, as_sides, closing, is_partial, is_plain
from anypad.nn._layers.convolving import convolve
from anypad.nn._layers.folding import convolve_and_fold, spread_lengths
from anypad.nn._layers.pooling import average_pool, max_pool
from anypad.nn._layers.resizing import resize
from anypad.nn._layers.sliding import (
    SPREADS,
    Call,
    Extending,
    Resizing,
    Sliding,
    is_unpadded,
    overhangs,
    pad_like_pytorch,
    pad_once,
    pad_space,
    run_whole,
    without,
)
from anypad.nn._model.items import ZERO_SIDES


def merged(kind: str, own: SidePair, new: SidePair) -> SidePair:
    """The modes of one axis of a call or a layer. A new side that is None keeps its own."""
    if kind in SPREADS:
        # Only where an axis closes on itself are there inputs beyond its ends.
        if (closed := closing(new))[1] is not None:
            return "zeros" if closed[0] is None else closed[0], closed[1]
        return own if (new[0] is None and new[1] is None) or closing(own)[1] is None else ZERO_SIDES
    return _merged_side(kind, own[0], new[0]), _merged_side(kind, own[1], new[1])


def _merged_side(kind: str, own: Side, new: Side) -> Side:
    if new is None or not is_plain(new):
        return own if new is None else new
    if kind in ("max", "average"):
        return None
    # A pad of -inf stands for a max pool's own padding, which zeros leave as it is.
    fill = own.value if isinstance(own, Constant) else None
    if kind == "pad" and isinstance(fill, float) and fill == -math.inf:
        return own
    return new if kind == "convolution" or not is_partial(new) else "zeros"


def reads_border(what: Sliding) -> bool:
    """True if a convolution, a pool or their kin would give other values with another boundary."""
    is_valid = all(window.padding in ("valid", (0, 0)) for window in what.windows)
    if what.spreads:
        return not is_valid or any(window.span >= window.stride for window in what.windows)
    return not is_valid or (what.ceil_mode and any(overhangs(each) for each in what.windows))


def rewritten(call: Call[Sliding | Resizing], new: list[SidePair], axes: CallAxes) -> object:
    """Runs a window, a spread or a resize. `new` has the modes of each axis of its input."""
    what, margins = call.what, [*axes.margins]
    if isinstance(what, Resizing):
        changed = replace(what, sides=[closing(pair) for pair in new[2:]], margins=margins[2:])
        return run_whole(resize, Call(changed, call.input))
    pairs = zip(what.sides, new[-what.rank :], strict=True)
    what = replace(what, sides=[merged(what.kind, *pair) for pair in pairs], pads_overhang=True)
    margins = margins[-what.rank :]
    if what.spreads:
        return spread(call.doing(what), margins)
    if is_unpadded(margins):
        return run_window(call.doing(what))
    windows, sizes = [], what.sizes(call.input)
    for window, size, count, (lead, tail) in zip(
        what.windows, sizes, what.counts(sizes), margins, strict=True
    ):
        start, stop = window.at(size).cells(0, count)
        wider = replace(window, padding=(lead - start, maximum(stop - size + tail, 0)))
        windows.append(wider if lead or tail else window)
    return run_window(
        Call(replace(what, windows=windows), without(call.input, margins), call.weight, call.bias)
    )


def prepared_pad(
    call: Call[Extending], new: list[SidePair], axes: CallAxes
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that does a pad with the modes that `new` has for each axis of its input."""
    own = call.what
    # A grid of faces needs both of its axes, even if only one is padded.
    count = max([own.rank, *[len(new) - i for i, pair in enumerate(new) if pair[1] is not None]])
    pairs = [*[(0, 0)] * (count - own.rank), *own.pairs]
    if axes.fixes_widths:  # Later margins hold only for these widths, so a compiler must fix them.
        pairs = [(operator.index(before), operator.index(after)) for before, after in pairs]
    sides = zip([*[ZERO_SIDES] * (count - own.rank), *own.sides], new[-count:], strict=True)
    modes = [as_entry(merged("pad", *pair)) for pair in sides]
    mode = as_mode(modes)
    if not is_unpadded(axes.margins) or call.input.is_quantized:
        return lambda x: pad_once(x, pairs, mode, axes.margins[-count:])
    return partial(pad_like_pytorch, tuple(pairs), mode)


def as_entry(sides: SidePair) -> Any:
    """The modes of one axis as `pad` takes them."""
    return sides[0] if _are_one(sides) else as_sides(sides)


def as_mode(entries: list[Any]) -> Any:
    return entries[0] if _are_one(entries) else tuple(entries)


def _are_one(modes: Sequence[object]) -> bool:
    """Only names are compared, since a fill may be an array."""
    return all(each is modes[0] or (isinstance(each, str) and each == modes[0]) for each in modes)


def run_window(call: Call[Sliding]) -> Any:
    """Runs a convolution, a pool, an `unfold` or an STFT, whose windows have their widths."""
    what = call.what
    if what.kind in _RUNNERS:
        return run_whole(_RUNNERS[what.kind], call)
    edges = what.edges([window.widths for window in what.windows])
    padded, first = pad_space(call.input, edges.present, edges.modes), what.windows[0]
    if what.kind == "stft":
        return torch.stft(padded, first.kernel_size, first.stride, center=False, **what.options)
    return F.unfold(padded, **{**what.blocks, "padding": 0})


def spread(call: Call[Sliding], margins: list[Pair]) -> torch.Tensor:
    """Runs a transposed convolution, a `fold` or an inverse STFT.

    On an axis that closes, n inputs are one period of n * stride outputs. A transposed convolution
    that gives just those folds its border back in. Any other call gets the inputs beyond the ends,
    so that each output is whole, wherever the model goes on to crop.
    """
    what, x = call.what, call.input
    if what.kind == "fold":
        x = x.unflatten(-1, what.counts(what.output_size))
    lengths = spread_lengths(what, x) if what.kind == "transposed" else what.output_size
    axes = [*zip(what.windows, what.sizes(x), lengths, what.sides, strict=True)]
    is_period = all(closing(s)[1] is None or n * w.stride == length for w, n, length, s in axes)
    if what.kind == "transposed" and is_period and is_unpadded(margins):
        return run_whole(convolve_and_fold, call)

    widths, crops, longer = [], [], []
    for window, _, length, sides in axes:
        width = window.span // window.stride + 1
        lead, tail = [0 if side is None else width for side in closing(sides)]
        widths.append((lead, tail))
        crops.append((-lead * window.stride, -tail * window.stride))
        longer.append(length + (lead + tail) * window.stride)
    x = pad_once(x, widths, [as_sides(sides) for sides in what.sides], margins)
    if what.kind == "transposed":
        own = [pair if closing(pair)[1] is None else ZERO_SIDES for pair in what.sides]
        size = None if what.output_size is None else longer
        plain = replace(what, sides=own, output_size=size)
        y = run_whole(convolve_and_fold, Call(plain, x, call.weight, call.bias))
    elif what.kind == "fold":
        y = F.fold(x.flatten(-2), tuple(longer), **what.blocks)
    else:
        window = what.windows[0]
        frames = {"center": window.widths[0] > 0, "length": longer[0], **what.options}
        y = torch.istft(x, window.kernel_size, window.stride, **frames)
    return pad_space(y, crops, "zeros")


def normalised(
    run: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    new: list[SidePair],
    axes: CallAxes,
) -> torch.Tensor:
    """Runs a norm with the statistics of one period, where margins repeat some of its cells."""
    modes = [as_sides(merged("pad", ZERO_SIDES, pair)) for pair in new]
    return pad_space(run(without(x, axes.margins)), axes.margins, modes)


_RUNNERS: dict[str, Callable[[Call[Sliding]], object]] = {
    "convolution": convolve,
    "max": max_pool,
    "average": average_pool,
}
