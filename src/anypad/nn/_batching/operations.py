"""Carries out one operation for several items. What to do follows from its items in the table."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anypad.nn._batching import moves, sequences, statistics, windows
from anypad.nn._batching.expansion import Local
from anypad.nn._batching.forms import key_of
from anypad.nn._batching.joint import InexactError, Joint, UnlikeError
from anypad.nn._batching.ragged import Ragged, view_of
from anypad.nn._model.items import Item, Mix, Read, Reduce, Same, Scan, Spread, Window
from anypad.nn._model.operations import is_factory, is_random
from anypad.nn._model.statistics import Statistic
from anypad.nn._sliding import Call

_MAX_FULLNESS = 0.85  # Of a batch whose rows are packed.
_UNKNOWN = "is an operation that anypad cannot follow along an axis whose length differs"


def carry_out(joint: Joint) -> list[Ragged]:
    """The outputs of an operation. One that works in place writes to its first operand."""
    first = joint.first
    if not first.is_write:
        return _outputs(joint)
    target: Ragged = joint.leaves[0]
    joint.leaves[0] = target if target.is_writable() else target.like(target.data.clone())
    (result,) = _outputs(joint)
    if result.data is target.data:
        joint.workspace.writes += 1
    else:
        target.assign(result.data)
    return [target]


def _outputs(joint: Joint) -> list[Ragged]:
    first, family = joint.first, joint.first.rule.family
    if first.is_view and family != "move":
        x = joint.batch(joint.leaves[0])
        return [view_of([x], partial(_view, joint))]
    if family == "move":
        return [_move(joint, nth) for nth in range(len(first.made))]
    if family == "pointwise" and not any(isinstance(x, Ragged) for x in _values(joint)):
        return _pointwise(joint)
    if family == "attention":
        outputs = sequences.attend(joint)
    elif family == "recurrence":
        outputs = sequences.recur(joint)
    elif first.rule.level == "call":
        outputs = _described(joint)
    elif not first.described[0] or is_random(first.function):
        outputs = _made(joint)
    else:
        outputs = _by_items(joint)
    return [y.guarded() for y in outputs]


def _values(joint: Joint) -> list[Any]:
    """An operand such as `masked_fill`'s value cannot have the axis of the items."""
    is_named = "value" in joint.first.signatures[0].names
    return [joint.first.bound(joint.leaves)["value"]] if is_named else []


def _described(joint: Joint) -> list[Ragged]:
    described = joint.first.described
    if isinstance(described, Statistic):
        return statistics.summarise(joint, described)
    if isinstance(described, Call):
        return windows.slide(joint, described)
    raise InexactError(_UNKNOWN)


def _view(joint: Joint, x: Ragged) -> Ragged:
    own = replace(joint, leaves=[x, *joint.leaves[1:]])
    if joint.first.rule.family == "pointwise":
        return x.like(own.run(x.data, *own.leaves[1:])[0], joint.shapes[0])
    _prepare(own)
    return x.like(own.mapped()[0], joint.shapes[0])


def _move(joint: Joint, nth: int) -> Ragged:
    joint.check_alike(
        "size", "start", "end", "step", "index", "split_size", "split_sizes", "shifts", "repeats"
    )
    reads: list[list[Read]] = [each.described[nth] for each in joint.operations]
    operands, shapes = [joint.batch(joint.operand(r.source)) for r in reads[0]], joint.shapes[nth]
    items = [[read.items for read in each] for each in reads]
    if any(isinstance(item, Mix) and item.start is None for each in items for item in each[0]):
        return _view(joint, operands[0]) if joint.first.is_view else _by_items(joint)[nth].guarded()
    if len(operands) > 1:
        axis = joint.first.named_settings["dim"] % len(shapes[0])
        return joint.result(moves.joined(operands, axis, shapes).data).guarded()
    move = partial(moves.moved, items=[each[0] for each in items], shapes=shapes)
    if joint.first.is_view:
        return view_of(operands, move)
    return joint.result(move(operands[0]).data.clone(), nth).guarded()


def _pointwise(joint: Joint) -> list[Ragged]:
    first, shapes, leaves = joint.first, joint.shapes[0], joint.leaves
    function = first.function
    if not joint.is_alike:
        function = function.overloadpacket  # It has another overload for tensors.
        leaves = _with_numbers_as_tensors(joint)
    elif not any(isinstance(x, Ragged) for x in leaves):
        leaves[0] = joint.batch(leaves[0])
    given = []
    for place, x in enumerate(leaves):
        is_spread = isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
        if isinstance(x, Ragged) or (is_spread and len({*shapes}) > 1):
            x = joint.broadcast(x, shapes)
            is_whole = not (x.data.is_floating_point() or x.data.is_complex())
            # A whole number may be a divisor.
            x = (x.filled(1) if place and is_whole and x.data.dtype != torch.bool else x).data
        elif isinstance(x, torch.memory_format):  # An item's own strides are in its layout.
            x = torch.contiguous_format if x == torch.contiguous_format else torch.preserve_format
        given.append(x)
    args, kwargs = first.arguments(given)
    outputs = function(*args, **kwargs)
    return joint.results(outputs if isinstance(outputs, tuple) else [outputs])


def _with_numbers_as_tensors(joint: Joint) -> list[Any]:
    """The leaves, with a tensor for a number that differs, as in `x / length`."""
    first, leaves = joint.first, [*joint.leaves]
    names = {
        place: name
        for name, place in first.bound(range(len(leaves))).items()
        if isinstance(place, int) and name in ("other", "exponent")
    }
    like = next(leaf.layout for leaf in first.leaves if isinstance(leaf, Local))
    for place, numbers in enumerate(zip(*[each.leaves for each in joint.operations], strict=True)):
        if not isinstance(numbers[0], Local) and len({*map(key_of, numbers)}) > 1:
            if place not in names or isinstance(numbers[0], Tensor):
                raise UnlikeError
            data = torch.from_numpy(np.array(numbers))
            if data.is_floating_point() or like.dtype.is_floating_point:
                dtype = torch.promote_types(like.dtype, first.made[0].layout.dtype)
                data = data.to(torch.promote_types(dtype, torch.float32))
            leaves[place] = Ragged(data.to(like.device), [()] * len(numbers), joint.workspace)
    return leaves


def _made(joint: Joint) -> list[Ragged]:
    """Carries out an operation that reads no cells, or that draws random numbers."""
    first, shapes, count = joint.first, joint.shapes[0], len(joint.operations)
    bounds = [each.bound(each.leaves) for each in joint.operations]
    layout, room = first.made[0].layout, [*map(max, zip(*shapes, strict=True))]
    fills = [each[name] for each in bounds for name in ("fill_value", "s", "value") if name in each]
    if first.rule.on_host is not None:
        table = np.zeros(
            (count, *room), np.result_type(*[np.array(first.rule.on_host(**b)) for b in bounds])
        )
        for row, each, (length,) in zip(table, bounds, shapes, strict=True):
            row[:length] = first.rule.on_host(**each)
        return joint.results([torch.from_numpy(table).to(layout.device, layout.dtype)])
    if first.rule.is_uniform and fills and not isinstance(fills[0], Local):
        numbers = torch.from_numpy(np.array(fills)).to(layout.device, layout.dtype)
        return joint.results([numbers.view(-1, *[1] * len(room)).expand(count, *room).clone()])
    is_sized = "size" in bounds[0] and "stride" not in bounds[0]
    if not (is_sized or is_factory(first.function) or first.is_write):
        return _by_items(joint)
    joint.check_alike("size")
    leaves = [
        joint.batch(x).filled(0).data if isinstance(x, (Ragged, Tensor)) else x
        for x in joint.leaves
    ]
    args, kwargs = first.arguments(leaves)
    kwargs.pop("memory_format", None)
    if is_sized:
        args = [*args]
        args[first.signatures[0].names.index("size")] = [count, *room]
    return joint.results([first.function(*args, **kwargs)])


def _by_items(joint: Joint) -> list[Ragged]:
    """Carries out an operation whose real outputs can be kept from reading the padding."""
    reads = _prepare(joint)
    if not any(isinstance(x, Ragged) for x in joint.leaves):
        place = next((p for p, x in enumerate(joint.leaves) if isinstance(x, Tensor)), None)
        if place is None:
            raise UnlikeError
        joint.leaves[place] = joint.batch(joint.leaves[place])
    if joint.first.rule.family == "pick":
        _check_indices(joint, reads)
    if not _can_fold(joint, reads):
        return joint.results(joint.mapped())
    x, *others = [x for x in joint.leaves if isinstance(x, Ragged)]
    # In a product with a matrix of weights, each row of padding would cost far more than its copy.
    is_product = any(isinstance(each, Tensor) and each.ndim == 2 for each in joint.leaves)
    is_sparse = (
        not others and x.varying == {0} and np.mean(x.lengths[0]) < _MAX_FULLNESS * x.room[0]
    )
    return joint.results(joint.packed(x) if is_product and is_sparse else joint.folded())


def _prepare(joint: Joint) -> list[Read]:
    """Gives each operand's padding the value that it needs, and returns the first item's reads."""
    first = joint.first
    reads: list[Read] = first.described[0]
    listed = {first.place_of(read.source): read for read in reads}
    for place, x in enumerate(joint.leaves):
        if not isinstance(x, Ragged) or not x.varying:
            continue
        if place not in listed:
            raise InexactError(_UNKNOWN)
        items = [
            read.items
            for each in dict.fromkeys(joint.operations)
            for read in each.described[0]
            if each.place_of(read.source) == place
        ]
        is_index = x.data.dtype in (torch.int32, torch.int64) and not first.is_view
        fills = {axis: _neutral(joint, [each[axis] for each in items]) for axis in x.varying}
        if is_index or is_random(first.function):  # These check their operands' values.
            x = x.filled(int(not is_index))
        elif not first.is_view:
            x = x.finite()
        for axis, fill in fills.items():
            x = x if fill is None else x.filled(fill, [axis])
        joint.leaves[place] = x
    joint.check_alike()
    return reads


def _neutral(joint: Joint, items: list[Item]) -> float | None:
    """The value that the padding of an axis needs. None if no real output reads it."""
    item = items[0]
    if all(isinstance(each, (Same, Scan)) and each == item for each in items):
        return None
    if isinstance(item, (Window, Spread)) and item.kernel.widths == (0, 0) and {*items} == {item}:
        return None
    if isinstance(item, (Mix, Reduce)) and item.neutral is not None:
        return item.neutral
    if joint.first.rule.family == "pick" and isinstance(item, Mix) and item.copies:
        return None
    if isinstance(item, Mix) and not item.is_known:
        raise InexactError(_UNKNOWN)
    raise InexactError("mixes cells along an axis whose length differs, so it would read padding")


def _check_indices(joint: Joint, reads: list[Read]) -> None:
    """Has each index count from its own item's end, and fail if it lies past that."""
    x = joint.batch(joint.operand(reads[0].source))
    axes = [axis for axis, item in enumerate(reads[0].items) if isinstance(item, Mix)]
    for axis, read in zip(axes, reads[1:], strict=False):
        if axis in x.varying:
            index = joint.batch(joint.operand(read.source))
            ends = index.along(0, np.array(x.lengths[axis])[:, None])
            cells = torch.where(index.data < 0, index.data + ends, index.data)
            cells = cells.masked_fill((cells < 0) | (cells >= ends), x.room[axis])
            joint.replace(read.source, index.like(cells).filled(0))


def _can_fold(joint: Joint, reads: list[Read]) -> bool:
    """True if the first axis of each batch, and of nothing shared, becomes that of the result."""
    listed = {joint.first.place_of(read.source): read.items for read in reads}
    rows = max(shape[0] for shape in joint.shapes[0]) if joint.shapes[0][0] else math.nan
    for place, x in enumerate(joint.leaves):
        items = listed.get(place, ())
        if isinstance(x, Ragged) and (items[:1] != (Same(0),) or x.room[0] != rows):
            return False
        if isinstance(x, Tensor) and any(getattr(item, "dim", None) == 0 for item in items):
            return False
    return True
