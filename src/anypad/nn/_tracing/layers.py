"""How an axis passes through pads, windows, interpolation and statistics."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from anypad._api.convolution_sizes import Kernel
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Mode, Reduction
from anypad._spec.modes.copying import CIRCULAR, ZEROS
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import is_bare_number, resolve
from anypad._spec.plan import Plan
from anypad._types import Pair, Shape
from anypad.nn._boundary import is_plain
from anypad.nn._resizing import RADIUS, Resizing
from anypad.nn._sliding import Sliding
from anypad.nn._tracing.operations import without_axes, wrapped
from anypad.nn._tracing.statistics import Statistic
from anypad.nn._tracing.tracks import Taps, Track, joined, window_taps
from anypad.nn._tracing.wiring import Follow, Spacings

_MAX_DENOMINATOR = 64  # Of a scale factor.


def _with_operands(name: str, shape: Shape, move: Callable[[Track, Spacings], Track]) -> Follow:
    """Follows a layer's first input with `move`, and joins the tracks of its other inputs.

    Those are weights or fills that the model has computed from its input.
    """

    def follow(tracks: list[Track], spacings: Spacings) -> Track:
        reason = f"{name} takes its weights from along the axis"
        others = [track if track.dim is None else track.lost(reason) for track in tracks[1:]]
        return joined([move(tracks[0], spacings), *others], shape, name)

    return follow


def _bordered(track: Track, name: str, mode: Mode, width: int) -> Track:
    """Updates a track for a layer that reads `width` cells past one end, in `mode`."""
    if mode == CIRCULAR:
        return wrapped(track, name)
    if mode.is_periodic or isinstance(mode, FaceGrid):
        return replace(track, obstacle=track.obstacle or f"{name} has the mode {mode.name!r}")
    depth = width + mode.shortest_axis + 1 if mode.reads_data else 0
    if isinstance(mode, Reduction) and (depth := mode.depth(track.length)) >= track.length:
        return track.blocked(f"{name} pads with a statistic of the whole axis")
    ends = track.span(depth - 1)[1] + 1, track.size - track.span(track.length - depth)[0]
    shortest = max(track.shortest, *ends) if depth else track.shortest
    return replace(track, closed_by=track.closed_by or name, shortest=shortest)


def _crossed(track: Track, name: str, modes: list[Mode], ndim: int) -> Track:
    """Blocks a track if a mode of another axis reads across it, as `Pole` does the longitudes."""
    for mode in modes:
        if track.dim in [axis % ndim for axis in mode.other_axes] and not isinstance(
            mode, FaceGrid
        ):
            return track.blocked(f"{name} has the mode {mode.name!r}, which reads across the axis")
    return track


def for_padding(name: str, plan: Plan, fills: Fills) -> tuple[Follow, Any]:
    def move(track: Track, spacings: Spacings) -> Track:
        track = _found_again(track, plan.shape, 2, spacings)
        track = _crossed(track, name, [border.mode for border in plan.borders], len(plan.axes))
        axis = None if track.dim is None else plan.axes[track.dim]
        if axis is None or not (axis.before or axis.after):
            return track
        track = track.alone(plan.shape, f"{name} takes the axis apart")
        for border in axis.borders:
            track = _bordered(track, name, border.mode, border.width)
        return track.through(window_taps(1, -axis.before, 0), axis.padded_size)

    widths = [(axis.before, axis.after) for axis in plan.axes]
    numbers = [repr(fill) for fill in fills.values() if is_bare_number(fill)]
    return _with_operands(name, plan.padded_shape, move), (widths, numbers)


def _along_space(
    name: str,
    rank: int,
    shapes: tuple[Shape, Shape],
    sides: list[tuple[Any, Any]],
    taps_of: Callable[[int, Track, Spacings], Taps | None],
    *,
    mixes_channels: bool = False,
) -> Callable[[Track, Spacings], Track]:
    """How a track passes through an operation that has taps on each of its last `rank` axes."""
    given, made = shapes
    first = len(given) - rank
    modes = [[ZEROS if is_plain(side) else resolve(side) for side in pair] for pair in sides]

    def move(track: Track, spacings: Spacings) -> Track:
        track = _found_again(track, given, first, spacings)
        track = _crossed(track, name, [mode for pair in modes for mode in pair], len(given))
        if track.dim is None:
            return track
        if (axis := track.dim - first) < 0:
            is_mixed = mixes_channels and axis == -1
            return track.lost(f"{name} takes the axis for its channels") if is_mixed else track
        track, length = track.alone(given, f"{name} takes the axis apart"), made[first + axis]
        if (taps := taps_of(axis, track, spacings)) is None:
            return track.lost(f"{name} has windows that change with the size")
        widths = -min(taps.reads(0)), max(taps.reads(length - 1)) + 1 - track.length
        for mode, width in zip(modes[axis], widths, strict=True):
            track = _bordered(track, name, mode, width) if width > 0 else track
        return track.through(taps, length)

    return move


def _found_again(track: Track, shape: Shape, first: int, spacings: Spacings) -> Track:
    """Guesses that a lost axis lies where it did in the input, so that its strides still count."""
    dim = len(shape) + track.home
    if track.dim is not None or track.obstacle is None or dim < first or shape[dim] not in spacings:
        return track
    step = spacings[shape[dim]]
    stride = math.lcm(track.stride, step.numerator)
    spans = ((0, 0),) * int(stride / step)
    return replace(track, dim=dim, length=shape[dim], inner=1, stride=stride, spans=spans)


def _transposed_taps(window: Kernel, before: int, margin: int) -> Taps:
    """The inputs that write to an output cell, or to any within `margin` cells of it."""
    stride, lead, tail = window.stride, window.span - before + margin, before + margin
    return Taps(Fraction(stride), lambda j: (-((lead - j) // stride), (j + tail) // stride))


def _folded_depth(sides: tuple[Any, Any], pair: Pair, length: int) -> int:
    """How far from a tile's ends a transposed convolution may add its border back in."""
    modes = [resolve(side) for side in sides if not is_plain(side)]
    depths = [
        mode.depth(length) if isinstance(mode, Reduction) else max(pair) + mode.shortest_axis
        for mode in modes
        if not mode.is_periodic
    ]
    return max(depths) + max(pair) if depths and any(pair) else 0


def for_sliding(name: str, call: Sliding, given: Shape, made: Shape) -> tuple[Follow, Any]:
    shape = made
    if call.kind == "unfold":  # It ends by flattening its spatial axes.
        axes = zip(call.windows, given[-2:], strict=True)
        shape = (*made[:-1], *[window.output_size(size) for window, size in axes])
    wide = (shape if call.kind == "transposed" else given)[-call.rank :]
    pairs = [window.pair(size) for window, size in zip(call.windows, wide, strict=True)]

    def taps_of(axis: int, track: Track, _: Spacings) -> Taps | None:
        window, (before, _after) = call.windows[axis], pairs[axis]
        if call.kind == "transposed":
            depth = _folded_depth(call.sides[axis], pairs[axis], wide[axis])
            margin = depth + window.stride if depth and track.for_tiles else 0
            return _transposed_taps(window, before, margin)
        if call.kind == "adaptive" and shape[axis - call.rank] != track.length:
            return None
        return window_taps(window.stride, -before, window.span)

    mixes = call.kind in ("convolution", "transposed", "unfold")
    # The part of a ceil_mode window that hangs over the padding has no mode, and so never wraps.
    overhangs = [
        call.ceil_mode
        and not call.pads_overhang
        and (count - 1) * window.stride + window.span >= size + sum(pair)
        for window, size, count, pair in zip(
            call.windows, wide, made[-call.rank :], pairs, strict=False
        )
    ]
    sides = [
        (first, None if hangs and not after else last)
        for (first, last), (_, after), hangs in zip(call.sides, pairs, overhangs, strict=True)
    ]
    slide = _along_space(name, call.rank, (given, shape), sides, taps_of, mixes_channels=mixes)

    def move(track: Track, spacings: Spacings) -> Track:
        track = slide(track, spacings)
        if track.dim is None or (axis := track.dim + call.rank - len(shape)) < 0:
            return track
        if call.kind == "unfold":
            return track.moved(len(made) - 1, 1 if axis else shape[-1])
        if overhangs[axis]:
            return _bordered(track, f"the last window of {name}", ZEROS, 1)
        if call.kind == "transposed" and not all(map(is_plain, call.sides[axis])):
            for side, width in zip(call.sides[axis], pairs[axis], strict=True):
                track = _bordered(track, name, resolve(side), width) if width else track
        return track

    return _with_operands(name, made, move), (call.windows, pairs, call.divisor)


def resizing_ratio(call: Resizing, axis: int, rank: int, lengths: Pair, known: Any) -> Fraction:
    """The output cells per input cell. `known` is the ratio that the output's length suggests."""
    size, length = lengths
    if call.scale_factor is not None:
        return Fraction(call.factors(rank)[axis]).limit_denominator(_MAX_DENOMINATOR)
    if known is not None and abs(size * known - length) < 2 * max(known, 1):
        return known  # type: ignore[no-any-return]
    exact = Fraction(length, size)
    if min(exact.numerator, exact.denominator) <= 4:
        return exact
    return Fraction(round(exact)) if exact > 1 else Fraction(1, round(1 / exact))


def resizing_scale(
    call: Resizing, axis: int, rank: int, lengths: Pair
) -> tuple[Fraction, Fraction]:
    """Returns (scale, offset): output cell j samples the input at `scale * j + offset`."""
    size, length = lengths
    scale, wraps = (
        Fraction(size, length),
        call.sides is not None and call.sides[axis][1] is not None,
    )
    is_pool = call.mode == "area"
    if call.align_corners and not wraps:
        scale = Fraction(size - 1, max(length - 1, 1))
        if not call.antialias:  # With it, PyTorch aligns only the scale.
            return scale, Fraction(0)
    elif not (call.scale_factor is None or call.recompute_scale_factor or wraps or is_pool):
        scale = 1 / Fraction(call.factors(rank)[axis]).limit_denominator(10**9)
    if call.mode in ("nearest", "area"):
        return scale, Fraction(0)
    return scale, scale / 2 - (Fraction(1, 2) if call.mode in RADIUS else 0)


def for_resizing(name: str, call: Resizing, given: Shape, made: Shape) -> tuple[Follow, Any]:
    rank = len(given) - 2

    def taps_of(axis: int, track: Track, spacings: Spacings) -> Taps | None:
        lengths = track.length, made[2 + axis]
        known = track.step / spacings[lengths[1]] if lengths[1] in spacings else None
        ratio = resizing_ratio(call, axis, rank, lengths, known)
        scale, offset = resizing_scale(call, axis, rank, lengths)
        if not ratio or (call.mode == "area" and scale * ratio != 1):
            return None
        # Where the scale is not quite the ratio, the samples drift along the axis.
        drift = (scale - 1 / ratio) * (lengths[1] - 1)
        low, high = sorted([offset, offset + drift])
        if call.mode == "area":
            return Taps(ratio, lambda j: (math.floor(j / ratio), math.ceil((j + 1) / ratio) - 1))
        if call.mode not in RADIUS:
            slack = int(drift != 0)  # PyTorch rounds such positions in single precision.
            return Taps(
                ratio,
                lambda j: (
                    math.floor(j / ratio + low) - slack,
                    math.floor(j / ratio + high) + slack,
                ),
            )
        radius = RADIUS[call.mode] * (max(scale, Fraction(1)) if call.antialias else 1)
        return Taps(
            ratio,
            lambda j: (
                math.floor(j / ratio + low - radius) + 1,
                math.ceil(j / ratio + high + radius) - 1,
            ),
        )

    sides = call.sides or [(None, None)] * rank
    move = _along_space(name, rank, (given, made), sides, taps_of)
    return _with_operands(name, made, move), call.scale_factor


def for_statistic(name: str, call: Statistic, given: Shape, made: Shape) -> tuple[Follow, Any]:
    def move(track: Track, _: Spacings) -> Track:
        if track.dim is None:
            return track
        if call.normalises and track.dim == 1 and 1 not in call.axes:
            return track.blocked(f"{name} takes the axis for its channels")
        if track.dim not in call.axes:
            return without_axes(track, call.axes if len(made) < len(given) else set())
        return replace(track, is_bounded=False, dim=track.dim if call.normalises else None)

    return _with_operands(name, made, move), call.axes


def for_channels(name: str) -> tuple[Follow, Any]:
    reason = f"{name} takes the axis for its channels"
    return lambda tracks, _: tracks[0].blocked(reason) if tracks[0].dim == 1 else tracks[0], None


def for_weights(name: str) -> Follow:
    """Follows a call whose input is a constant, and whose weights depend on the model's input."""
    move = _with_operands(name, (), lambda track, _: replace(track, dim=None))
    return lambda tracks, spacings: move([tracks[0], *tracks], spacings)


def for_indices(name: str) -> Follow:
    reason = f"{name} gives indices, which would count from each tile's corner"
    return lambda tracks, _: replace(tracks[0], obstacle=tracks[0].obstacle or reason)
