"""Padding several arrays to one shape, as a batch."""

from __future__ import annotations  # So that `help` shows the aliases' names.

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anypad._api import calls
from anypad._api.pad_to import Side, Sizes, split, target_lengths, unchecked_room
from anypad._api.requests import read_pad
from anypad._backends import recognise
from anypad._backends.arrays import from_list
from anypad._backends.base import Backend
from anypad._backends.operands import fills_of
from anypad._backends.slots import Slots
from anypad._checks import type_name
from anypad._spec.arguments import SideModes, named_axes, read_modes
from anypad._spec.fills import read_number
from anypad._spec.modes.base import Copying, Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Modes, Sides
from anypad._spec.planning import check_size, make_plan
from anypad._symbolic import holds_now, maximum
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, ArrayT, Axes, PlainData


def pad_batch(
    arrays: Iterable[ArrayT | PlainData],
    size: Sizes = None,
    *,
    multiple_of: Sizes = None,
    mode: Modes = "constant",
    value: Any = None,
    side: Side = "after",
    axes: Axes = None,
    crop: bool = False,
) -> tuple[ArrayT, Any]:
    """Pad arrays to their largest shape, and stack them into a batch with a mask.

    >>> batch, mask = pad_batch([[4], [6, 7, 8]], side="before")
    >>> batch
    array([[0, 0, 4],
           [6, 7, 8]])
    >>> mask
    array([[False, False,  True],
           [ True,  True,  True]])

    A model reads the padding, so an item's result depends on the rest of such a batch. To give each
    item its own answer, use `anypad.nn.run_batch`.

    Args:
        arrays: Arrays of one library, rank, dtype and device, or lists.
        size: The lengths to reach: one integer per named axis, or one for all of `axes`. By
            default, those of the longest items.
        multiple_of: Rounds each length up to a multiple of this, after `size`. One integer per
            named axis, or one for all of `axes`.
        mode: The boundary, as for `pad`.
        value: The fill of sides whose mode is "constant", as for `pad`.
        side: Where the cells are added: "after", "before" or "both". With "both", the odd cell goes
            after.
        axes: The axes to pad, counted within an item. All of them by default. The items must agree
            on the others.
        crop: If true, an item that is longer than `size` loses cells on `side`.

    Returns:
        The batch, which has a new first axis, and a boolean mask that is true on the data. The mask
            has length 1 on the axes that are not named.

    Raises:
        ValueError: If there are no items, they differ in rank, in device or on an axis that is not
            named, or one is longer than `size` and `crop` is false.
        TypeError: If the items differ in library or dtype.
    """
    backend, items = _read_items(arrays)
    shapes = [backend.shape(x) for x in items]
    lengths: list[Sequence[int]] = [*zip(*shapes, strict=True)]
    dimensions = backend.dimensions(items[0])
    named, kit = named_axes(dimensions, axes), backend.toolkit(items[0])
    largest = tuple(
        functools.reduce(maximum, sizes) if axis in named else _shared(sizes, axis)
        for axis, sizes in enumerate(lengths)
    )
    targets = target_lengths(
        largest, named, size, multiple_of, has_axes=axes is not None, crop=crop
    )
    padded_shape = tuple(targets.get(axis, length) for axis, length in enumerate(largest))
    check_size((len(items), *padded_shape), kit)
    if not crop:
        for slack in unchecked_room(kit, largest, named, size):
            items[0] = kit.require(items[0], slack)

    starts: list[Sequence[int]] = [
        [split(target - length, side, crop=crop)[0] for length in sizes]
        if axis in named
        else [0] * len(items)
        for axis, (target, sizes) in enumerate(zip(padded_shape, lengths, strict=True))
    ]
    slots = Slots(len(items), padded_shape, starts, lengths)
    # A dict of modes must cover the axes that are padded, or may be.
    is_padded = {
        axis: not kit.can_branch(targets[axis], *lengths[axis])
        or min(lengths[axis]) < targets[axis]
        for axis in (named if isinstance(mode, Mapping) else [])
    }
    widest = {axis: (0, 1 if is_padded.get(axis, True) else 0) for axis in named}
    modes = read_modes(dimensions, widest, mode, value, by_dict=False)
    if dimensions.names and len(largest) > 1:
        are_whole = [a for a in named if axes is None and min(lengths[a]) == targets[a]]
        unnamed = [axis for axis in range(len(largest)) if axis not in named]
        backend.labels.check_same(items, unnamed + are_whole)
    batch = None if dimensions.names else _stack_unplanned(backend, kit, items, slots, modes)
    if batch is None:
        calls.define_operators()
        plans, fills = [], []
        for index, (x, shape) in enumerate(zip(items, shapes, strict=True)):
            pairs = slots.widths(index, named)
            own = backend.labels.decided(x, shape, pairs, modes)
            plans.append(make_plan(shape, pairs, own, kit))
            fills.append(fills_of(backend, x, plans[-1], own, kit))
        batch = backend.batches.stack(items, plans, fills)
    return batch, backend.batches.mask(items, slots, named)


def _stack_unplanned(
    backend: Backend, kit: Toolkit, items: list[Array], slots: Slots, modes: dict[int, SideModes]
) -> Array | None:
    """The batch, by the quickest way that makes no plan for each item. None if there is none."""
    fill = None if kit.info.kind == "other" else _only_fill(modes)
    if fill is not None:
        fill = read_number(fill, kit.info)
        batch = backend.batches.gather(items, slots, modes, fill)
        if batch is not None:
            return batch
        if not any(mode.reads_data for mode in _sides(modes)):
            return backend.batches.place(items, slots, fill)
    return _pad_into_slots(backend, items, slots, modes)


def _pad_into_slots(
    backend: Backend, items: list[Array], slots: Slots, modes: dict[int, SideModes]
) -> Array | None:
    """Pads each item into the batch with a cached call."""
    operands = [operand for mode in _sides(modes) for operand in mode.operands.values()]
    if not (all(map(backend.signature, items)) and all(map(is_number, operands))):
        return None
    batch = backend.batches.empty(items, slots.shape)
    if batch is not None:
        named, sides = [*modes], {axis: Sides(*pair) for axis, pair in modes.items()}
        for index, x in enumerate(items):
            calls.dispatch(read_pad, x, slots.widths(index, named), sides, out=batch[index, ...])
    return batch


def _shared(sizes: Sequence[int], axis: int) -> int:
    """The length of an axis that is not padded."""
    for index, size in enumerate(sizes):
        if size is not sizes[0] and holds_now(size != sizes[0]):
            raise ValueError(
                f"axis {axis} has length {size} in item {index} but {sizes[0]} in item 0. "
                "Add it to axes to pad it"
            )
    return sizes[0]


def _sides(modes: dict[int, SideModes]) -> list[Mode]:
    return [side for pair in modes.values() for side in pair]


def _only_fill(modes: dict[int, SideModes]) -> complex | None:
    """If each side copies along its own axis, or holds one and the same number, that number."""
    fills = [side.fill for side in _sides(modes) if not isinstance(side, Copying)]
    is_plain = all(isinstance(m, (Copying, Constant)) and not m.other_axes for m in _sides(modes))
    if modes and is_plain and all(fill is fills[0] and is_number(fill) for fill in fills):
        return fills[0] if fills else 0
    return None


def _read_items(arrays: Iterable[Array]) -> tuple[Backend, list[Array]]:
    given: list[Array] = list(arrays)
    if not given:
        raise ValueError("pad_batch needs at least one array, but the list is empty")
    if all(isinstance(item, (list, tuple)) for item in given):
        given = _as_one_dtype(given)
    backend, first = recognise(given[0])
    names, device = backend.dimensions(first).names, backend.device(first)
    items, kind = [first], type(first)
    x: Array
    for index, item in enumerate(given[1:], 1):
        is_known = type(item) is kind and not names  # A DataArray's data may yet need to be read.
        other, x = (backend, item) if is_known else recognise(item)
        if other is not backend:
            raise TypeError(f"item {index} is a {type_name(x)}, but item 0 is a {type_name(first)}")
        if x.dtype != first.dtype:
            raise TypeError(f"item {index} has dtype {x.dtype}, but item 0 has {first.dtype}")
        if x.ndim != first.ndim:
            raise ValueError(f"item {index} has {x.ndim} axes, but item 0 has {first.ndim}")
        if names and x.dims != names:
            raise ValueError(f"item {index} has dimensions {x.dims}, but item 0 has {names}")
        if backend.device(x) != device:
            raise ValueError(f"item {index} is on {x.device}, but item 0 is on {device}")
        items.append(x)
    return backend, backend.batches.unify(items)


def _as_one_dtype(lists: list[PlainData]) -> list[np.ndarray]:
    """Lists have no dtype of their own, so they get the one that they would have together."""
    arrays = [from_list(item) for item in lists]
    dtype = np.result_type(*({x.dtype for x in arrays if x.size} or {np.dtype(float)}))
    return [x.astype(dtype, copy=False) for x in arrays]
