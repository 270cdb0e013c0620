"""Reshapes, crops, joins and all else that only moves cells, carried out from its items."""

import itertools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch

from anypad._toolkit import resized
from anypad._types import Shape
from anypad.nn._clients.batching.ragged import Ragged
from anypad.nn._model.items import Item, Mix, Regroup, Same, Window


def moved(x: Ragged, items: Sequence[tuple[Item, ...]], shapes: Sequence[Shape]) -> Ragged:
    """The result of a move, from the items and the output's shape for each entry of the batch."""
    every = [item for each in items for item in each]
    is_whole = [*map(math.prod, shapes)] == [*map(math.prod, x.shapes)]
    is_same = all(isinstance(item, Same) and not item.is_reversed for item in every)
    dims = [None if isinstance(item, Regroup) else item.dim for item in items[0]]
    kept = sorted((dim, axis + 1) for axis, dim in enumerate(dims) if dim is not None)
    is_in_order = dims == [dim for dim, _ in kept]
    if any(isinstance(item, Regroup) for item in every) or (is_whole and is_same and is_in_order):
        return reshaped(x, shapes)
    for axis, dim in enumerate(dims):
        lengths = [1 if dim is None else shape[dim] for shape in shapes]
        x = _along(x, axis, [each[axis] for each in items], lengths)
    dropped = [axis + 1 for axis, dim in enumerate(dims) if dim is None]
    room = [*map(max, zip(*shapes, strict=True))]
    narrow = [length if dim in dims else 1 for dim, length in enumerate(room)]
    data = x.data.permute(0, *[axis for _, axis in kept], *dropped).reshape(len(shapes), *narrow)
    return x.like(data.expand(len(shapes), *room), shapes)


class _Walk(NamedTuple):
    """Output j is the cell `start + j * step`, counted round the axis."""

    start: int
    step: int


def _walk(item: Item, size: int) -> _Walk:
    if isinstance(item, Window):
        return _Walk(-item.kernel.widths[0], item.kernel.stride)
    if isinstance(item, Mix):
        assert item.start is not None
        return _Walk(item.start % max(size, 1), 1)
    assert isinstance(item, Same)
    return _Walk(size - 1, -1) if item.is_reversed else _Walk(0, 1)


def _along(x: Ragged, axis: int, items: list[Item], lengths: list[int]) -> Ragged:
    """Moves the cells of one axis: by a view if all the items do alike, and else by a gather."""
    sizes, count = x.lengths[axis], max(lengths)
    walks = [*map(_walk, items, sizes)]
    shapes = [resized(shape, axis, n) for shape, n in zip(x.shapes, lengths, strict=True)]
    start, step = walks[0]
    is_inside = all(start + (n - 1) * step < size for n, size in zip(lengths, sizes, strict=True))
    if {*sizes} == {1}:
        return x.like(x.data.expand(resized(x.data.shape, axis + 1, count)), shapes)
    if {*walks} == {walks[0]} and start >= 0 and step > 0 and is_inside:
        return x.like(x.data[(slice(None),) * (axis + 1) + (slice(start, None, step),)], shapes)
    starts, steps = np.array(walks).T[:, :, None]
    cells = (starts + steps * np.arange(count)) % np.maximum(sizes, 1)[:, None]
    return x.like(x.taken(axis, cells), shapes)


def joined(parts: Sequence[Ragged], axis: int, shapes: Sequence[Shape]) -> Ragged:
    """Each item's parts, end to end."""
    data = torch.cat([part.data for part in parts], axis + 1)
    if not any(axis in part.varying for part in parts[:-1]):
        return parts[0].like(data, shapes)
    is_real = np.hstack([np.arange(p.room[axis]) < p.ends(axis) for p in parts])
    loose = parts[0].like(data, [resized(shape, axis, is_real.shape[1]) for shape in shapes])
    cells = np.argsort(~is_real, kind="stable")[:, : max(shape[axis] for shape in shapes)]
    return loose.like(loose.taken(axis, cells), shapes)


def reshaped(x: Ragged, shapes: Sequence[Shape]) -> Ragged:
    """Each item in another shape. So the cells of a flattened image come first, without gaps."""
    count = len(shapes)
    given, made = (np.array(each, int).reshape(count, -1) for each in (x.shapes, shapes))
    if not x.data.numel():
        return x.like(x.data.new_zeros(count, *made.max(0)), shapes)
    # Each group of axes becomes a group of the new axes, by itself.
    groups = [
        (given[:, start.given : stop.given], made[:, start.made : stop.made])
        for start, stop in itertools.pairwise(_cuts(given, made))
    ]
    flat = [math.prod(old.max(0)) for old, _ in groups]
    data = x.data.reshape(count, *flat)
    for axis, (old, new) in enumerate(groups):
        if not (_is_packed(old) and _is_packed(new)):
            data = x.like(data, [tuple(data.shape[1:])] * count).taken(axis, _sources(old, new))
    return x.like(data.reshape(count, *made.max(0)), shapes)


class _AxisCut(NamedTuple):
    """An axis of the old shape and one of the new, with equally many cells before them."""

    given: int
    made: int


def _cuts(given: np.ndarray, made: np.ndarray) -> list[_AxisCut]:
    """Those that hold for every item. The arrays have a row for the shape of each."""
    cuts, end = [_AxisCut(0, 0)], _AxisCut(given.shape[1], made.shape[1])
    if given.all():
        by_cells_before = {tuple(made[:, :axis].prod(1)): axis for axis in range(1, end.made)}
        for axis in range(1, end.given):
            if other := by_cells_before.get(tuple(given[:, :axis].prod(1))):
                cuts.append(_AxisCut(axis, other))
    return [*cuts, end]


def _is_packed(shapes: np.ndarray) -> bool:
    """True if, once these axes are flattened, each item's cells are the first of its slot."""
    inner = shapes[:, shapes.max(0) > 1][:, 1:]
    return bool((inner == inner[0]).all() and (shapes.all() or shapes.shape[1] == 1))


def _sources(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each cell of a slot of the new shape, its place in one of the old. Both are flat."""
    sources, room = np.zeros((len(new), *new.max(0)), int), old.max(0)
    places = np.arange(math.prod(room)).reshape(room)
    for slot, before, after in zip(sources, old, new, strict=True):
        slot[_corner(after)] = places[_corner(before)].reshape(after)
    return sources.reshape(len(new), -1)


def _corner(shape: np.ndarray) -> tuple[slice | EllipsisType, ...]:
    """An index for an item's cells in its slot."""
    return *map(slice, shape), ...
