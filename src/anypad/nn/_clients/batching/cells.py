"""Operations that make each cell by itself: pointwise ones, constants and noise."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anypad.nn._clients.batching.joint import Joint, UnlikeError
from anypad.nn._clients.batching.ragged import Ragged, stacked
from anypad.nn._model.recording.expansion import Local
from anypad.nn._model.recording.forms import key_of

_OPERANDS = "other", "exponent"  # The numbers in whose place PyTorch also takes a tensor.
_FILLS = "fill_value", "s", "value"


def pointwise(joint: Joint) -> list[Ragged]:
    first, shapes, given = joint.first, joint.shapes[0], []
    device, has_gradient = first.made[0].layout.device, torch.is_grad_enabled()
    leaves = joint.leaves if joint.is_alike else _with_numbers_as_tensors(joint)
    for place, x in enumerate(leaves):
        is_summed = isinstance(x, Tensor) and x.requires_grad and has_gradient
        if isinstance(x, Ragged) or (is_summed and len({*shapes}) > 1):
            is_number = not joint.batch(x).room  # It may be on the host.
            x = joint.broadcast(x, shapes)
            may_divide = place and not (x.data.is_floating_point() or x.data.dtype == torch.bool)
            x = (x.filled(1) if may_divide else x).data
            x = x.to(device) if is_number else x
        elif isinstance(x, torch.memory_format):  # An item's own strides are in its layout.
            x = torch.contiguous_format if x == torch.contiguous_format else torch.preserve_format
        given.append(x)
    args, kwargs = first.arguments(given)
    outputs = (first.function if joint.is_alike else first.function.overloadpacket)(*args, **kwargs)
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
            raise UnlikeError
        data = torch.from_numpy(np.array(numbers))
        if not data.is_complex() and (data.is_floating_point() or like.dtype.is_floating_point):
            dtype = torch.promote_types(like.dtype, first.made[0].layout.dtype)
            data = data.to(torch.promote_types(dtype, torch.float32))
        leaves[place] = Ragged(data, [()] * len(numbers), joint.workspace)
    return leaves


def make(joint: Joint) -> list[Ragged]:
    """Carries out an operation that reads no cells."""
    first, shapes, count = joint.first, joint.shapes[0], len(joint.operations)
    bounds = [each.bound(each.leaves) for each in joint.operations]
    layout, room = first.made[0].layout, [*map(max, zip(*shapes, strict=True))]
    fills = [each[name] for each in bounds for name in _FILLS if name in each]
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
    args, kwargs = first.arguments(leaves)
    kwargs.pop("memory_format", None)
    if is_sized:
        args = [*args]
        args[first.signatures[0].names.index("size")] = [count, *room]
    return joint.results([first.function(*args, **kwargs)])
