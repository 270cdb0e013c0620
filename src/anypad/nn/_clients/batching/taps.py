"""Pools and resizes whose windows differ between the items, as tables of the cells that they read.

Both are separable, so each axis is done in turn. The tables are worked out on the host.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from anypad._backends.torch.private import without_dispatch_modes
from anypad._toolkit import resized
from anypad._types import Shape
from anypad.nn._clients.batching.joint import UnlikeError
from anypad.nn._clients.batching.ragged import Ragged
from anypad.nn._layers.resizing import RADIUS, Resizing
from anypad.nn._layers.sliding import Sliding
from anypad.nn._model.borders import resampling
from anypad.nn._model.recording.program import InexactError


class Taps(NamedTuple):
    """One item's table for one axis, with a row for each tap and a column for each output."""

    cells: Any
    weights: Any


def pool(x: Ragged, pools: Sequence[Sliding], shapes: Sequence[Shape]) -> Ragged:
    first = pools[0]
    is_max = first.kind == "max" or bool(first.options)
    # With the last axis first, a tie goes to the cell that PyTorch would take.
    for axis in range(-1, -first.rank - 1, -1):
        sizes, counts = x.lengths[axis], [shape[axis] for shape in shapes]
        tables = [_windows(*each, axis) for each in zip(pools, sizes, counts, strict=True)]
        x = _applied(x, axis % len(x.room), tables, is_max=is_max)
    return x


def _windows(pool: Sliding, size: int, count: int, axis: int) -> Taps:
    if pool.kind == "adaptive":
        return _bins(size, count)
    window = pool.windows[axis]
    steps = np.arange(window.kernel_size)[:, None] * window.dilation
    cells = np.arange(count) * window.stride - window.widths[0] + steps
    is_real = (cells >= 0) & (cells < size)
    counted = cells < size + window.widths[1] if pool.count_include_pad else is_real
    divisor = counted.sum(0) if not pool.divisor else pool.divisor if axis == -1 else 1
    return Taps(cells, is_real / np.maximum(divisor, 1))


def _bins(size: int, count: int) -> Taps:
    outputs = np.arange(count)
    starts, stops = outputs * size // count, -(-(outputs + 1) * size // count)
    cells = starts + np.arange((stops - starts).max())[:, None]
    return Taps(cells, (cells < stops) / (stops - starts))


def resize(x: Ragged, calls: Sequence[Resizing], shapes: Sequence[Shape]) -> Ragged:
    methods = [replace(call, size=None, scale_factor=None) for call in calls]
    if any(method != methods[0] for method in methods):
        raise UnlikeError
    if not (x.data.is_floating_point() or calls[0].mode.startswith("nearest")):
        raise InexactError("rounds whole numbers in a way of its own. Give it floats")
    given, real = x.shapes, np.float64 if x.data.dtype == torch.float64 else np.float32
    for axis in reversed(range(2, len(x.room))):
        tables = [_samples(*each, axis, real) for each in zip(calls, given, shapes, strict=True)]
        x = _applied(x, axis, tables)
    return x


def _samples(call: Resizing, given: Shape, made: Shape, axis: int, real: Any) -> Taps:
    """Positions are rounded to the type `real`, as PyTorch rounds them."""
    size, count, item = given[axis], made[axis], resampling(call, axis, given, made)
    if item.method == "area":
        return _bins(size, count)
    outputs, scale, half = np.arange(count, dtype=real), real(item.scale), real(0.5)
    radius = RADIUS.get(call.mode, 0)
    if item.method == "nearest":
        return Taps(_nearest(call, given, axis, real)[None], np.ones((1, count)))
    if size == count and (radius == 1 or call.antialias):
        return Taps(np.arange(count)[None], np.ones((1, count)))
    if call.antialias:
        scale *= count > 1 or not call.align_corners
        reach, centres = radius * max(scale, real(1)), (outputs + half) * scale
        starts = np.maximum((centres - reach + half).astype(int), 0)
        stops = np.minimum((centres + reach + half).astype(int), size)
        cells = starts + np.arange((stops - starts).max())[:, None]
        weights = _filter(call, (cells + half - centres) / max(scale, 1)) * (cells < stops)
        return Taps(np.minimum(cells, size - 1), weights / weights.sum(0))
    centres = outputs * scale if call.align_corners else (outputs + half) * scale - half
    cells = np.floor(centres).astype(int) + np.arange(1 - radius, 1 + radius)[:, None]
    return Taps(cells.clip(0, size - 1), _filter(call, cells - centres))


def _nearest(call: Resizing, given: Shape, axis: int, real: Any) -> Any:
    """Each of PyTorch's kernels rounds in its own way, so it is asked, on one channel of places."""
    places = np.indices(given[2:], real, sparse=True)[axis - 2] + np.zeros(given[2:], real)
    with without_dispatch_modes():
        found = call.run(torch.from_numpy(places)[None, None]).numpy()
    return np.moveaxis(found, axis, -1).reshape(-1, found.shape[axis])[0].astype(int)


def _filter(call: Resizing, offsets: Any) -> Any:
    t, radius = np.abs(offsets), RADIUS[call.mode]
    if radius == 1:
        return np.maximum(1 - t, 0)
    if radius == 3:
        return np.sinc(t) * np.sinc(t / 3) * (t < 3)
    a = -0.5 if call.antialias else -0.75  # The parameter of Keys' cubic.
    near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
    return np.where(t < 1, near, far * (t < 2))


def _applied(x: Ragged, axis: int, tables: Sequence[Taps], *, is_max: bool = False) -> Ragged:
    """The weighted sum of each output's taps, or their maximum. A tap of weight 0 is not read."""
    counts = [table.cells.shape[1] for table in tables]
    shape = len(tables), max(len(table.cells) for table in tables), max(counts)
    cells, weights = np.zeros(shape, int), np.zeros(shape)
    for item, table in enumerate(tables):
        box: Any = item, *map(slice, table.cells.shape)
        cells[box], weights[box] = table
    shapes = [resized(own, axis, count) for own, count in zip(x.shapes, counts, strict=True)]
    cells, weights = cells.reshape(len(tables), -1), weights.reshape(len(tables), -1)
    is_whole = (
        shape[1:] == (x.room[axis], 1) and not (cells - np.arange(shape[1]))[weights != 0].any()
    )
    taken = x.data if is_whole else x.taken(axis, cells)
    if (
        shape[1] == 1
        and not is_whole
        and np.isin(weights, (0, 1)).all()
        and weights.sum() == sum(counts)
    ):
        return x.like(taken, shapes)
    taken = taken.masked_fill(x.along(axis, weights == 0), -math.inf if is_max else 0)
    if is_max:
        return x.like(taken.unflatten(axis + 1, shape[1:]).max(axis + 1).values, shapes)
    wide = torch.promote_types(taken.dtype, torch.float32)
    taken = taken.to(wide).mul_(x.along(axis, weights, wide))
    return x.like(taken.unflatten(axis + 1, shape[1:]).sum(axis + 1), shapes)
