"""Pads, convolutions, pools and resizes that meet each item's boundary at its own end.

Where all the items have the same windows, PyTorch's function runs on whole slots, whose padding is
given the value that it would add itself. Where a pool's or a resize's windows differ, each item
gets a table of the cells that they read, its *taps*. Both are separable, so axes go one by one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from anypad._backends.torch.private import without_dispatch_modes
from anypad._spec.modes.copying import Constant
from anypad._toolkit import resized
from anypad._types import Pair, Shape
from anypad.compat._torch import torch_pad
from anypad.nn._clients.batching.joint import Joint, UnlikeArgumentsError
from anypad.nn._clients.batching.moves import reshaped
from anypad.nn._clients.batching.ragged import Ragged, with_room
from anypad.nn._layers.sliding import RADIUS, Call, Extending, Resizing, Sliding
from anypad.nn._model.borders import resampling
from anypad.nn._model.recording.calls import InexactError


def slide(joint: Joint, call: Call) -> list[Ragged]:
    x = joint.ragged(call.input)
    joint.replace(call.input, x)
    whats = [each.described.what for each in joint.operations]
    if any(isinstance(each, Ragged) and each is not x and each.varying for each in joint.leaves):
        raise InexactError("has weights whose size differs")
    if isinstance(call.what, Extending):
        joint.check_alike("pad", "padding")
        side, _ = call.what.sides[0]  # PyTorch's pad has one mode for all.
        return [joint.result(_extended(x, [what.pairs for what in whats], side).data)]
    if isinstance(call.what, Resizing):
        return [joint.result(_resized_by_taps(x, whats, joint.shapes[0]).data)]
    return _KINDS[call.what.kind](joint, call, x, whats)


def _extended(x: Ragged, widths: list[list[Pair]], side: str | Constant) -> Ragged:
    """Each item padded by its own widths along its last axes, in one of PyTorch's modes."""
    fill = None
    if isinstance(side, Constant):
        fill = side.value
    elif side == "zeros":
        fill = 0
    first = len(x.room) - len(widths[0])
    pairs = np.array(widths, int).reshape(len(widths), -1, 2)  # By item, axis and side.
    befores = pairs[0, :, 0]
    if fill is not None and (pairs[:, :, 0] == befores).all():
        # Each item's own padding gets the value, and so is its border.
        lengths = np.array(x.shapes)[:, first:] + pairs.sum(2)
        shapes = [(*s[:first], *own) for s, own in zip(x.shapes, lengths.tolist(), strict=True)]
        afters = lengths.max(0) - x.room[first:] - befores
        flat = np.stack([befores, afters], 1)[::-1].ravel().tolist()
        data = x.filled(fill, range(first, len(x.room))).data
        return x.like(F.pad(data, flat, value=fill), shapes)
    if not pairs.any():
        return x.like(x.data.clone())
    for axis, own in enumerate(pairs.swapaxes(0, 1), first):
        if own.any():
            x = _gathered_border(x, axis, own.tolist(), side, fill)
    return x


def _gathered_border(
    x: Ragged, axis: int, pairs: list[Pair], side: str | Constant, fill: float | None
) -> Ragged:
    """Pads the numbers of each item's cells along one axis, and gathers by those."""
    mode, mark = (side, None) if fill is None else ("constant", -1)
    ends = [size + sum(pair) for size, pair in zip(x.lengths[axis], pairs, strict=True)]
    cells = np.zeros((len(pairs), max(ends)), int)
    for row, size, pair, end in zip(cells, x.lengths[axis], pairs, ends, strict=True):
        row[:end] = torch_pad(np.arange(size), pair, mode, mark)
    data = x.taken(axis, cells)
    if fill is not None:
        data.masked_fill_(x.along(axis, cells < 0), fill)
    shapes = [resized(shape, axis, end) for shape, end in zip(x.shapes, ends, strict=True)]
    return x.like(data, shapes)


def _on_slots(joint: Joint, call: Call, x: Ragged) -> list[Ragged]:
    """Runs PyTorch's function on whole slots, whose padding is what it would add itself."""
    joint.replace(call.input, x)
    if sum(isinstance(each, Ragged) for each in joint.leaves) > 1:
        return joint.results(joint.mapped())
    if len(x.room) < call.what.rank + 2:  # The items have no batch axis.
        return joint.results(joint.run(*[x.data if each is x else each for each in joint.leaves]))
    return joint.results(joint.folded())


def _convolution(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    joint.check_alike()
    is_pointwise = all(w.span == 0 and w.pair(1) == (0, 0) for w in call.what.windows)
    return _on_slots(joint, call, x.finite() if is_pointwise else x.filled(0))


def _transposed(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    """Items may differ in `output_padding`, and the largest serves them all."""
    joint.check_alike("output_padding")
    for place, leaf in enumerate(joint.leaves):
        if type(leaf) is int:
            joint.leaves[place] = max(each.leaves[place] for each in joint.operations)
    return _on_slots(joint, call, x.filled(0))


def _pool(joint: Joint, call: Call, x: Ragged, whats: list[Sliding]) -> list[Ragged]:
    pool: Sliding = call.what
    if pool.kind == "max" and joint.is_alike:
        y, *indices = _on_slots(joint, call, x.filled(-math.inf))
        return [y, *[_in_own_cells(each, x, pool.rank) for each in indices]]
    is_unpadded = all(window.widths == (0, 0) for window in pool.windows)
    has_one_divisor = pool.divisor or (
        not pool.ceil_mode and (pool.count_include_pad or is_unpadded)
    )
    if pool.kind in ("average", "norm") and has_one_divisor and joint.is_alike:
        return _on_slots(joint, call, x.filled(0))
    if pool.kind == "norm" or pool.return_indices:
        raise InexactError("has windows that anypad cannot follow, where lengths differ")
    return [joint.result(_pooled_by_taps(x, whats, joint.shapes[0]).data)]


def _in_own_cells(indices: Ragged, x: Ragged, rank: int) -> Ragged:
    """A max pool's indices, counted in each item and not in its slot."""
    rest, own = indices.data, torch.zeros_like(indices.data)
    stride = np.ones((len(x.shapes), 1), int)
    for axis in range(-1, -rank - 1, -1):
        own = own + rest % x.room[axis] * indices.along(0, stride)
        rest, stride = rest // x.room[axis], stride * x.ends(axis)
    return indices.like(own)


def _unfold(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    joint.check_alike()
    y = F.unfold(x.filled(0).data.flatten(0, -4), **call.what.blocks)
    y = y.view(*x.data.shape[:-3], -1, *call.what.counts(x.room[-2:]))
    pairs = zip(joint.shapes[0], x.shapes, strict=True)
    blocks = [(*made[:-1], *call.what.counts(given[-2:])) for made, given in pairs]
    return [reshaped(x.like(y, blocks), joint.shapes[0])]


def _fold(joint: Joint, call: Call, x: Ragged, whats: list[Sliding]) -> list[Ragged]:
    joint.check_alike("output_size")
    pairs = zip(x.shapes, whats, strict=True)
    blocks = reshaped(x, [(*s[:-1], *w.counts(w.output_size)) for s, w in pairs]).filled(0).data
    room = tuple(map(max, zip(*[each.output_size for each in whats], strict=True)))
    y = F.fold(blocks.flatten(-2).flatten(0, -3), room, **call.what.blocks)
    return [joint.result(y.view(*blocks.shape[:-3], -1, *room))]


def _stft_options(joint: Joint, call: Call) -> dict[str, Any]:
    """The arguments of an STFT that have nothing to do with its ends."""
    joint.check_alike("length")
    given = call.what.options
    window = None if given["window"] is None else joint.operand(given["window"])
    if isinstance(window, Ragged):
        raise InexactError("has a window that depends on the item")
    return {**given, "window": window}


def _stft(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    (window,), ((side, _),) = call.what.windows, call.what.sides
    x = _extended(x, [[window.widths]] * len(x.shapes), "zeros" if side == "constant" else side)
    frames = {"center": False, **_stft_options(joint, call)}
    y = torch.stft(x.filled(0).data.flatten(0, -2), window.kernel_size, window.stride, **frames)
    return [joint.result(y.unflatten(0, x.data.shape[:-1]))]


def _istft(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    """It divides by the overlap of its windows, and near an item's end that is less."""
    (kernel,), options = call.what.windows, _stft_options(joint, call)
    size, start, last = kernel.kernel_size, kernel.widths[0], len(x.room) - 1
    length = min(max(s[-1] for s in joint.shapes[0]), kernel.covered(x.room[-1]) - start)
    spectra = x.filled(0).data.flatten(0, -3)
    y = torch.istft(spectra, size, kernel.stride, center=start > 0, length=length, **options)
    # That has divided by the overlap in a whole slot, so each item is rescaled to its own.
    window = options["window"]
    window = y.real.new_ones(options["win_length"] or size) if window is None else window
    squares = F.pad(window.square(), ((size - len(window)) // 2, (size - len(window) + 1) // 2))
    is_real = (~x.padding([last])).expand(*x.data.shape[:1], *[1] * last, x.room[-1])
    frames = torch.cat([is_real, torch.ones_like(is_real[:1])]).view(-1, 1, x.room[-1])
    sums = F.conv_transpose1d(frames.to(squares.dtype), squares[None, None], stride=kernel.stride)
    own, whole = sums[:-1, :, start : start + length], sums[-1, :, start : start + length]
    y = y.view(len(own), -1, length) * (whole / own.masked_fill(own == 0, math.inf))
    y = with_room(y, (max(s[-1] for s in joint.shapes[0]),))
    return [joint.result(y.view(*x.data.shape[:-2], -1))]


class TapTable(NamedTuple):
    """One item's table for one axis, with a row for each tap and a column for each output."""

    cells: np.ndarray
    weights: np.ndarray


def _pooled_by_taps(x: Ragged, pools: Sequence[Sliding], shapes: Sequence[Shape]) -> Ragged:
    first = pools[0]
    is_max = first.kind == "max" or bool(first.options)
    # With the last axis first, a tie goes to the cell that PyTorch would take.
    for axis in range(-1, -first.rank - 1, -1):
        sizes, counts = x.lengths[axis], [shape[axis] for shape in shapes]
        tables = [_windows(*each, axis) for each in zip(pools, sizes, counts, strict=True)]
        x = _applied(x, axis % len(x.room), tables, is_max=is_max)
    return x


def _windows(pool: Sliding, size: int, count: int, axis: int) -> TapTable:
    if pool.kind == "adaptive":
        return _bins(size, count)
    window = pool.windows[axis]
    steps = np.arange(window.kernel_size)[:, None] * window.dilation
    cells = np.arange(count) * window.stride - window.widths[0] + steps
    is_real = (cells >= 0) & (cells < size)
    counted = cells < size + window.widths[1] if pool.count_include_pad else is_real
    divisor = counted.sum(0)
    if pool.divisor:  # It is that of the whole window, so only one axis divides by it.
        divisor = pool.divisor if axis == -1 else 1
    return TapTable(cells, is_real / np.maximum(divisor, 1))


def _bins(size: int, count: int) -> TapTable:
    outputs = np.arange(count)
    starts, stops = outputs * size // count, -(-(outputs + 1) * size // count)
    cells = starts + np.arange((stops - starts).max())[:, None]
    return TapTable(cells, (cells < stops) / (stops - starts))


def _resized_by_taps(x: Ragged, calls: Sequence[Resizing], shapes: Sequence[Shape]) -> Ragged:
    methods = [replace(call, size=None, scale_factor=None) for call in calls]
    if any(method != methods[0] for method in methods):
        raise UnlikeArgumentsError
    if not (x.data.is_floating_point() or calls[0].mode.startswith("nearest")):
        raise InexactError("rounds whole numbers in a way of its own. Give it floats")
    given, real = x.shapes, np.float64 if x.data.dtype == torch.float64 else np.float32
    for axis in reversed(range(2, len(x.room))):
        tables = [_samples(*each, axis, real) for each in zip(calls, given, shapes, strict=True)]
        x = _applied(x, axis, tables)
    return x


def _samples(
    call: Resizing, given: Shape, made: Shape, axis: int, real: type[np.floating]
) -> TapTable:
    """Positions are rounded to the type `real`, as PyTorch rounds them."""
    size, count, item = given[axis], made[axis], resampling(call, axis, given, made)
    if item.method == "area":
        return _bins(size, count)
    outputs, scale, half = np.arange(count, dtype=real), real(item.scale), real(0.5)
    radius = RADIUS.get(call.mode, 0)
    if item.method == "nearest":
        return TapTable(_nearest(call, given, axis, real)[None], np.ones((1, count)))
    if size == count and (radius == 1 or call.antialias):
        return TapTable(np.arange(count)[None], np.ones((1, count)))
    if call.antialias:
        if count == 1 and call.align_corners:
            scale = real(0)
        reach, centres = radius * max(scale, real(1)), (outputs + half) * scale
        starts = np.maximum((centres - reach + half).astype(int), 0)
        stops = np.minimum((centres + reach + half).astype(int), size)
        cells = starts + np.arange((stops - starts).max())[:, None]
        weights = _filter(call, (cells + half - centres) / max(scale, 1)) * (cells < stops)
        return TapTable(np.minimum(cells, size - 1), weights / weights.sum(0))
    centres = outputs * scale if call.align_corners else (outputs + half) * scale - half
    cells = np.floor(centres).astype(int) + np.arange(1 - radius, 1 + radius)[:, None]
    return TapTable(cells.clip(0, size - 1), _filter(call, cells - centres))


def _nearest(call: Resizing, given: Shape, axis: int, real: type[np.floating]) -> np.ndarray:
    """Each of PyTorch's kernels rounds in its own way, so it is asked, on one channel of places."""
    places = np.indices(given[2:], real, sparse=True)[axis - 2] + np.zeros(given[2:], real)
    with without_dispatch_modes():
        found = call.run(torch.from_numpy(places)[None, None]).numpy()
    rows = np.moveaxis(found, axis, -1).reshape(-1, found.shape[axis])
    return np.asarray(rows[0], int)


def _filter(call: Resizing, offsets: np.ndarray) -> np.ndarray:
    """The weights at these distances: of a triangle, of Lanczos's window or of a cubic."""
    t, radius = np.abs(offsets), RADIUS[call.mode]
    if radius == 1:
        weights = 1 - t
    elif radius == 3:
        weights = np.sinc(t) * np.sinc(t / 3)
    else:
        a = -0.5 if call.antialias else -0.75  # The parameter of Keys' cubic.
        near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
        weights = np.where(t < 1, near, far)
    return np.where(t < radius, weights, 0)


def _applied(x: Ragged, axis: int, tables: Sequence[TapTable], *, is_max: bool = False) -> Ragged:
    """The weighted sum of each output's taps, or their maximum. A tap of weight 0 is not read."""
    counts = [table.cells.shape[1] for table in tables]
    most_taps, most_outputs = max(len(table.cells) for table in tables), max(counts)
    shape = len(tables), most_taps, most_outputs
    cells, weights = np.zeros(shape, int), np.zeros(shape)
    for item, table in enumerate(tables):
        taps, outputs = table.cells.shape
        cells[item, :taps, :outputs], weights[item, :taps, :outputs] = table
    shapes = [resized(own, axis, count) for own, count in zip(x.shapes, counts, strict=True)]
    cells, weights = cells.reshape(len(tables), -1), weights.reshape(len(tables), -1)

    is_global = most_outputs == 1 and most_taps == x.room[axis]
    if is_global and not (cells - np.arange(most_taps))[weights != 0].any():
        taken = x.data  # Its taps are the cells, in their order.
    else:
        taken = x.taken(axis, cells)
        if most_taps == 1 and np.isin(weights, (0, 1)).all() and weights.sum() == sum(counts):
            return x.like(taken, shapes)  # Each output is a copy of one cell.
    taken = taken.masked_fill(x.along(axis, weights == 0), -math.inf if is_max else 0)
    if is_max:
        by_tap = taken.unflatten(axis + 1, (most_taps, most_outputs))
        return x.like(by_tap.max(axis + 1).values, shapes)
    wide = torch.promote_types(taken.dtype, torch.float32)
    taken = taken.to(wide).mul_(x.along(axis, weights, wide))
    return x.like(taken.unflatten(axis + 1, (most_taps, most_outputs)).sum(axis + 1), shapes)


_KINDS = {
    **dict.fromkeys(("max", "average", "norm", "adaptive"), _pool),
    "convolution": _convolution,
    "transposed": _transposed,
    "unfold": _unfold,
    "fold": _fold,
    "stft": _stft,
    "istft": _istft,
}
