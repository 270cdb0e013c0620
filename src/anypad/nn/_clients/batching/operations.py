"""Carries out one operation for several items. What to do follows from its rule in the table.

Most operations run on whole slots. They only need a *neutral* value in the padding, which changes
no real output: 0 for a sum, or minus infinity for a softmax. Moves, windows, statistics and
sequences have modules of their own.

A rule's `items` say what it does to each axis. They are not the items of the batch.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anypad._toolkit import resized
from anypad._types import Shape
from anypad.nn._clients.batching import moves, sequences, statistics, windows
from anypad.nn._clients.batching.joint import Joint, UnlikeArgumentsError
from anypad.nn._clients.batching.ragged import Ragged, stacked, view_of, with_room
from anypad.nn._layers.sliding import Call
from anypad.nn._model.graph import storage_of
from anypad.nn._model.items import Item, Mix, Reduce, Same, Scan, Spread, TensorRead, Window
from anypad.nn._model.operations import is_random
from anypad.nn._model.recording.calls import InexactError
from anypad.nn._model.recording.expansion import FILL_ARGUMENTS, Local
from anypad.nn._model.recording.forms import key_of, rebuild
from anypad.nn._model.statistics import StatisticCall

_OPERANDS = "other", "exponent"  # The numbers in whose place PyTorch also takes a tensor.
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
    if storage_of(result.data) is storage_of(target.data):
        joint.workspace.writes += 1
    else:
        target.assign(result.data)
    return [target]


def _outputs(joint: Joint) -> list[Ragged]:
    first, family = joint.first, joint.first.rule.family
    if family == "move":
        return [_move(joint, nth) for nth in range(len(first.made))]
    if first.is_view:
        view = view_of([joint.batch(joint.leaves[0])], partial(_view, joint))
        view.is_detached = first.rule.stops_gradient
        return [view]
    # An operand such as `masked_fill`'s value cannot have the axis of the items.
    if family == "pointwise" and not isinstance(first.bound(joint.leaves).get("value"), Ragged):
        return _pointwise(joint)
    # Noise that is drawn in place reads no cells, unless it has a tensor of probabilities.
    is_noise = is_random(first.function) and sum(type(x) is Local for x in first.leaves) == 1
    if family == "attention":
        outputs = sequences.attend(joint)
    elif family == "recurrence":
        outputs = sequences.recur(joint)
    elif first.rule.level == "call":
        outputs = _described(joint)
    elif not first.described[0] or (first.is_write and is_noise):
        outputs = _made(joint)
    else:
        outputs = _by_items(joint)
    return [y.guarded() for y in outputs]


def _described(joint: Joint) -> list[Ragged]:
    described = joint.first.described
    if isinstance(described, StatisticCall):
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
    reads: list[list[TensorRead]] = [each.described[nth] for each in joint.operations]
    operands, shapes = [joint.ragged(r.source) for r in reads[0]], joint.shapes[nth]
    items = [[read.items for read in each] for each in reads]
    if any(isinstance(item, Mix) and item.start is None for each in items for item in each[0]):
        raise InexactError(_UNKNOWN)
    if len(operands) > 1:
        axis = joint.first.named_settings["dim"] % len(shapes[0])
        return joint.result(moves.joined(operands, axis, shapes).data).guarded()
    move = partial(moves.moved, items=[each[0] for each in items], shapes=shapes)
    if joint.first.is_view:
        return view_of(operands, move)
    return joint.result(move(operands[0]).data.clone(), nth).guarded()


def _by_items(joint: Joint) -> list[Ragged]:
    """Carries out an operation whose real outputs can be kept from reading the padding."""
    reads = _prepare(joint)
    if joint.first.rule.is_uniform:  # Its value is a tensor, which its parts copy.
        raise InexactError(_UNKNOWN)
    if joint.first.named_settings.get("scale_grad_by_freq"):
        raise InexactError("would count each index over all the items")
    if not any(isinstance(x, Ragged) for x in joint.leaves):  # It draws random numbers.
        joint.replace(reads[0].source, joint.ragged(reads[0].source))
    if joint.first.rule.family == "pick":
        _check_indices(joint, reads)
    if joint.first.rule.family == "put":
        _make_room_for_padding(joint, reads)
        return joint.results(joint.mapped())
    if not _can_fold(joint, reads):
        return joint.results(joint.mapped())
    x, *others = [x for x in joint.leaves if isinstance(x, Ragged)]
    # In a product with a matrix of weights, each row of padding would cost far more than its copy.
    is_product = any(isinstance(each, Tensor) and each.ndim == 2 for each in joint.leaves)
    is_sparse = (
        not others and x.varying == {0} and np.mean(x.lengths[0]) < _MAX_FULLNESS * x.room[0]
    )
    return joint.results(joint.packed(x) if is_product and is_sparse else joint.folded())


def _prepare(joint: Joint) -> list[TensorRead]:
    """Gives each operand's padding the value that it needs, and returns the first item's reads."""
    first = joint.first
    reads: list[TensorRead] = first.described[0]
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
        x = _stretched(x, items[0], joint.shapes[0])
        if is_index or is_random(first.function):  # These check their operands' values.
            x = x.filled(0 if is_index else 1)
        elif not first.is_view:
            x = x.finite()
        for axis, fill in fills.items():
            x = x if fill is None else x.filled(fill, [axis])
        joint.leaves[place] = x
    joint.check_alike()
    return reads


def _stretched(x: Ragged, items: tuple[Item, ...], shapes: list[Shape]) -> Ragged:
    """An operand that is broadcast along any axis on which only some items have one cell."""
    for axis in [axis for axis in x.varying if 1 in x.lengths[axis]]:
        if isinstance(item := items[axis], Same):
            own = [
                resized(a, axis, b[item.dim]) if a[axis] == 1 else a
                for a, b in zip(x.shapes, shapes, strict=True)
            ]
            whole = [tuple(map(Same, range(len(items))))] * len(own)
            x = x if own == x.shapes else moves.moved(x, whole, own).guarded()
    return x


def _neutral(joint: Joint, items: list[Item]) -> float | None:
    """The value that the padding of an axis needs. None if no real output reads it."""
    item = items[0]
    if all(isinstance(each, (Same, Scan)) and each == item for each in items):
        return None
    if isinstance(item, (Window, Spread)) and item.kernel.widths == (0, 0) and {*items} == {item}:
        return None
    if {*items} == {item} and isinstance(item, (Mix, Reduce)) and item.neutral is not None:
        return item.neutral
    mixes = [each for each in items if isinstance(each, Mix)]
    if (
        joint.first.rule.family in ("pick", "put")
        and len(mixes) == len(items)
        and all(each.copies or each.is_known for each in mixes)
    ):
        return None  # Its indices are kept within each item.
    if not all(each.is_known for each in mixes):
        raise InexactError(_UNKNOWN)
    raise InexactError("mixes cells along an axis whose length differs, so it would read padding")


def _check_indices(joint: Joint, reads: list[TensorRead]) -> None:
    """Has each index count from its own item's end, and fail if it lies past that."""
    x = joint.ragged(reads[0].source)
    axes = [axis for axis, item in enumerate(reads[0].items) if isinstance(item, Mix)]
    for axis, read in zip(axes, reads[1:], strict=False):
        if axis in x.varying:
            index = joint.ragged(read.source)
            ends = index.along(0, x.ends(axis))
            cells = torch.where(index.data < 0, index.data + ends, index.data)
            cells = cells.masked_fill((cells < 0) | (cells >= ends), x.room[axis])
            joint.replace(read.source, index.like(cells).filled(0))


def _make_room_for_padding(joint: Joint, reads: list[TensorRead]) -> None:
    """Sends the padding of a scatter's indices to one more cell, which the result drops."""
    x, index = (joint.ragged(read.source) for read in reads[:2])
    axes = [axis for axis, item in enumerate(reads[0].items) if isinstance(item, Mix)]
    for axis in (x.varying | index.varying).intersection(axes):
        spare, ends = x.room[axis], index.along(0, x.ends(axis))
        places = index.data.masked_fill(index.data >= ends, spare + 1)  # So that these fail.
        index = index.like(places.masked_fill(index.padding(), spare))
        room = resized(x.room, axis, spare + 1)
        x = x.like(with_room(x.data, room), [room] * len(x.shapes))
    joint.replace(reads[0].source, x)
    joint.replace(reads[1].source, index)


def _can_fold(joint: Joint, reads: list[TensorRead]) -> bool:
    """True if the first axis of each batch, and of nothing shared, becomes that of the result."""
    listed = {joint.first.place_of(read.source): read.items for read in reads}
    rows = max(shape[0] for shape in joint.shapes[0]) if joint.shapes[0][0] else None
    for place, x in enumerate(joint.leaves):
        items = listed.get(place, ())
        if isinstance(x, Ragged) and (items[:1] != (Same(0),) or x.room[0] != rows):
            return False
        if isinstance(x, Tensor) and any(getattr(item, "dim", None) == 0 for item in items):
            return False
    return True


def _pointwise(joint: Joint) -> list[Ragged]:
    first, shapes, given = joint.first, joint.shapes[0], []
    device, has_gradient = first.made[0].layout.device, torch.is_grad_enabled()
    leaves = joint.leaves if joint.is_alike else _with_numbers_as_tensors(joint)
    for place, x in enumerate(leaves):
        is_summed = isinstance(x, Tensor) and x.requires_grad and has_gradient
        if isinstance(x, Ragged) or (is_summed and len({*shapes}) > 1):
            is_number = not joint.batch(x).room  # It may be on the host.
            x = joint.broadcast(x, shapes)
            may_divide = place > 0 and not (
                x.data.is_floating_point() or x.data.dtype == torch.bool
            )
            x = (x.filled(1) if may_divide else x).data
            x = x.to(device) if is_number else x
        elif isinstance(x, torch.memory_format):  # An item's own strides are in its layout.
            x = torch.contiguous_format if x == torch.contiguous_format else torch.preserve_format
        given.append(x)
    args, kwargs = rebuild(first.form, given)
    # With a tensor in place of a number, it is another overload.
    function = first.function if joint.is_alike else first.overloads or first.function
    outputs = function(*args, **kwargs)
    return joint.results(outputs if isinstance(outputs, tuple) else [outputs])


def _with_numbers_as_tensors(joint: Joint) -> list[Any]:
    """The leaves, with a tensor for a number that differs, as in `x / length`."""
    first, leaves = joint.first, [*joint.leaves]
    places = first.bound(range(len(leaves)))
    for place, numbers in enumerate(zip(*[each.leaves for each in joint.operations], strict=True)):
        if isinstance(numbers[0], (Local, Tensor)) or len({*map(key_of, numbers)}) == 1:
            continue
        like = next((leaf.layout for leaf in first.leaves if isinstance(leaf, Local)), None)
        if like is None or place not in map(places.get, _OPERANDS):
            raise UnlikeArgumentsError
        data = torch.from_numpy(np.array(numbers))
        if not data.is_complex() and (data.is_floating_point() or like.dtype.is_floating_point):
            dtype = torch.promote_types(like.dtype, first.made[0].layout.dtype)
            data = data.to(torch.promote_types(dtype, torch.float32))
        leaves[place] = Ragged(data, [()] * len(numbers), joint.workspace)
    return leaves


def _made(joint: Joint) -> list[Ragged]:
    """Carries out an operation that reads no cells."""
    first, shapes, count = joint.first, joint.shapes[0], len(joint.operations)
    bounds = [each.bound(each.leaves) for each in joint.operations]
    layout, room = first.made[0].layout, [*map(max, zip(*shapes, strict=True))]
    fills = [each[name] for each in bounds for name in FILL_ARGUMENTS if name in each]
    if first.rule.on_host is not None:
        rows = [first.rule.on_host(**each) for each in bounds]
        table = np.stack([np.pad(row, (0, room[0] - len(row))) for row in rows])
        return joint.results([torch.from_numpy(table).to(layout.device, layout.dtype)])
    if first.rule.is_uniform and fills:
        numbers = torch.from_numpy(np.array(fills)).to(layout.device, layout.dtype)
        return joint.results([numbers.view(-1, *[1] * len(room)).expand(count, *room).clone()])
    is_sized = "size" in bounds[0] and "stride" not in bounds[0]
    if not (is_sized or any(isinstance(x, Local) for x in first.leaves)):
        made = [joint.run(*each.leaves)[0] for each in joint.operations]  # As for a window.
        return [stacked(made, joint.workspace)]
    joint.check_alike("size")
    leaves = [joint.batch(x).data if isinstance(x, (Ragged, Tensor)) else x for x in joint.leaves]
    args, kwargs = rebuild(first.form, leaves)
    kwargs.pop("memory_format", None)
    if is_sized:
        args = [*args]
        args[first.signatures[0].names.index("size")] = [count, *room]
    return joint.results([first.function(*args, **kwargs)])
