"""Padding up to a size: one array, or several into a batch."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from anypad._arguments import SideModes, as_list, named_axes, read_modes
from anypad._backends import from_list, recognise
from anypad._backends.base import Backend, Slots
from anypad._calls import plan_with_fills
from anypad._fills import read_number
from anypad._functional import pad
from anypad._modes.copying import Constant
from anypad._modes.names import Modes
from anypad._plan import check_size
from anypad._symbolic import holds_now, maximum
from anypad._toolkit import Toolkit, is_number
from anypad._types import (
    Array,
    Axes,
    AxisName,
    Pair,
    Shape,
    as_integer,
    as_plain,
    as_positive,
    type_name,
)

Side: TypeAlias = Literal["after", "before", "both"]
Sizes: TypeAlias = int | Sequence[int] | None


def pad_to(
    x: Array,
    size: Sizes = None,
    *,
    multiple_of: Sizes = None,
    mode: Modes = "constant",
    value: Any = None,
    side: Side = "after",
    axes: Axes = None,
) -> tuple[Array, dict[AxisName, Pair]]:
    """Pad up to `size`, then up to a multiple of `multiple_of`. Returns the array and its widths.

    >>> y, widths = pad_to([3, 5, 9], multiple_of=4)
    >>> y, widths
    (array([3, 5, 9, 0]), {-1: (0, 1)})
    >>> unpad(y, widths)
    array([3, 5, 9])

    Each of `size` and `multiple_of` has one entry per named axis, or one integer for all of
    `axes`. With `side="both"`, the odd cell goes after.
    """
    if size is None and multiple_of is None:
        raise ValueError("pad_to needs size, multiple_of or both")
    backend, x = recognise(x)
    shape = backend.shape(x)
    named = named_axes(backend.dimensions(x), axes)
    pairs = widths_up_to(shape, named, size, multiple_of, side, has_axes=axes is not None)
    if size is not None:
        x = _require_room(backend.toolkit(x), x, shape, named, size)
    names = [axis - len(shape) for axis in named] if axes is None else as_list(axes)
    return pad(x, pairs, mode, value=value, axes=named), dict(zip(names, pairs, strict=True))


def pad_batch(
    arrays: Iterable[Array],
    size: Sizes = None,
    *,
    multiple_of: Sizes = None,
    mode: Modes = "constant",
    value: Any = None,
    side: Side = "after",
    axes: Axes = None,
) -> tuple[Array, Array]:
    """Pad arrays to their largest shape and stack them. Returns the batch and a mask of its data.

    >>> batch, mask = pad_batch([[4], [6, 7, 8]], side="before")
    >>> batch
    array([[0, 0, 4],
           [6, 7, 8]])
    >>> mask
    array([[False, False,  True],
           [ True,  True,  True]])

    The options are those of `pad_to`. `axes` counts within an item; the items must agree on the
    other axes, where the mask has length 1.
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
    targets = _targets(largest, named, size, multiple_of, has_axes=axes is not None)
    padded_shape = tuple(targets.get(axis, length) for axis, length in enumerate(largest))
    check_size((len(items), *padded_shape), kit)
    if size is not None:
        items[0] = _require_room(kit, items[0], largest, named, size)

    starts: list[Sequence[int]] = [
        [_split(target - length, side)[0] for length in sizes]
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
    widest = {axis: (0, int(is_padded.get(axis, True))) for axis in named}
    modes = read_modes(dimensions, widest, mode, value, by_dict=False)
    fill = _only_constant(modes)
    batch = None
    if fill is not None and kit.info.kind != "other":
        batch = backend.place(items, slots, read_number(fill, kit.info))
    if batch is None:
        jobs = [
            plan_with_fills(backend, x, shapes[index], slots.widths(index, named), modes)
            for index, x in enumerate(items)
        ]
        plans, fills = zip(*jobs, strict=True)
        batch = backend.stack(items, plans, fills)
    return batch, backend.mask(items, slots, named)


def widths_up_to(
    shape: Shape, named: list[int], size: Sizes, multiple_of: Sizes, side: Side, *, has_axes: bool
) -> list[Pair]:
    targets = _targets(shape, named, size, multiple_of, has_axes=has_axes)
    totals = [target - shape[axis] for axis, target in targets.items()]
    return [_split(total, side) for total in totals]


def _shared(sizes: Sequence[int], axis: int) -> int:
    """The length of an axis that is not padded."""
    for index, size in enumerate(sizes):
        if size is not sizes[0] and holds_now(size != sizes[0]):
            raise ValueError(
                f"axis {axis} has length {size} in item {index} but {sizes[0]} in item 0. "
                "Add it to axes to pad it"
            )
    return sizes[0]


def _require_room(kit: Toolkit, x: Array, shape: Shape, named: list[int], size: Sizes) -> Array:
    """A traced program must fail on an input that is longer than `size`, and not crop it."""
    for axis, wanted in zip(named, _per_axis(size, named, "size", has_axes=True), strict=True):
        if wanted is not None and not kit.can_branch(shape[axis], as_integer(wanted, "size")):
            x = kit.require(x, wanted - shape[axis])
    return x


def _only_constant(modes: dict[int, SideModes]) -> complex | None:
    """The number that fills every side, if one does."""
    sides = [side for pair in modes.values() for side in pair]
    if sides and all(isinstance(side, Constant) and side.fill is sides[0].fill for side in sides):
        return sides[0].fill if is_number(sides[0].fill) else None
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
    return backend, backend.unify(items)


def _as_one_dtype(lists: list[Any]) -> list[np.ndarray]:
    """Lists have no dtype of their own, so they get the one that they would have together."""
    arrays = [from_list(item) for item in lists]
    dtype = np.result_type(*({x.dtype for x in arrays if x.size} or {np.dtype(float)}))
    return [x.astype(dtype, copy=False) for x in arrays]


def _per_axis(given: Sizes, named: list[int], what: str, *, has_axes: bool) -> list[Any]:
    plain = as_plain(given)
    if isinstance(plain, dict):
        raise TypeError(f"{what} cannot be a dict. Give {[*plain.values()]}, and axes={[*plain]}")
    if not isinstance(plain, (list, tuple)):
        if plain is not None and not has_axes and len(named) > 1:
            raise ValueError(
                f"{what} is one integer, but the array has {len(named)} axes. Say which it is "
                f"for, as in axes=(-2, -1), or give one per axis"
            )
        return [plain] * len(named)
    if len(plain) != len(named):
        raise ValueError(
            f"{what} has {len(plain)} entries, but {len(named)} axes are named. Give one for "
            "each, or choose the axes with axes="
        )
    return list(plain)


def _targets(
    shape: Shape, named: list[int], size: Sizes, multiple_of: Sizes, *, has_axes: bool
) -> dict[int, int]:
    sizes = _per_axis(size, named, "size", has_axes=has_axes)
    multiples = _per_axis(multiple_of, named, "multiple_of", has_axes=has_axes)
    targets = {}
    for axis, wanted, multiple in zip(named, sizes, multiples, strict=True):
        target = shape[axis] if wanted is None else as_integer(wanted, "size")
        if wanted is not None and holds_now(target < shape[axis]):
            raise ValueError(
                f"axis {axis} has length {shape[axis]}, which is more than size {target}. "
                "Use a larger size, or crop first"
            )
        if multiple is not None:
            target = target + -target % as_positive(multiple, "multiple_of")
        targets[axis] = target
    return targets


def _split(total: int, side: Side) -> Pair:
    """The cells before and after."""
    if side == "after":
        return 0, total
    if side == "before":
        return total, 0
    if side == "both":
        return total // 2, total - total // 2
    raise ValueError(f"side must be 'after', 'before' or 'both', but got {side!r}")
