"""Convolutions and pools on a DTensor.

The output is split as the input is. For its shard of the output, each rank fetches the box of the
extension that the windows cover, and runs the same layer on that box. What is left for that local
call is the absent padding, which is no data and so needs no message.

A transposed convolution does the reverse. Each rank spreads its own shard over such a box, and the
adjoint of the fetch adds the boxes into the shards of the output.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch
from torch import Tensor

from anypad._api.convolution_sizes import Kernel
from anypad._api.padding import pad
from anypad._api.requests import ArrayInfo, plan_of, read_pad
from anypad._api.windows import window
from anypad._backends.dtensor import backend as dtensors
from anypad._backends.dtensor.exchange import pad_shard
from anypad._backends.dtensor.shards import Shards, is_dtensor, member_shards
from anypad._backends.operands import fills_of
from anypad._spec.fills import Fills, factors_of
from anypad._spec.modes.names import Sides
from anypad._spec.plan import Plan
from anypad._steps.boxes import as_index, lengths, relative
from anypad._steps.halos import Wanted
from anypad._toolkit import resized
from anypad._types import Box, Pair, Shape, Span
from anypad.nn._layers.boundary import is_plain
from anypad.nn._layers.dilation import shortened
from anypad.nn._layers.sliding import Call, Sliding, add_bias, is_absent, spatial_axes

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_Result = TypeVar("_Result")
_Output: TypeAlias = Tensor | tuple[Tensor, Tensor]  # A max pool may return its indices too.


def on_shards(
    sharded: Callable[[Call], _Result], run: Callable[[Call], _Result], call: Call
) -> _Result:
    """Runs a call on a DTensor with `sharded`, unless a compiler needs one unbroken graph.

    In that case all axes but the batch are gathered, and `run` is used.
    """
    if not torch.compiler.is_compiling():
        return sharded(call)
    if dtensors.may_break_graph():
        return dtensors.backend_of_dtensors().compiler.eagerly(sharded)(call)
    from torch.distributed.tensor import Replicate

    x = _input_of(call)
    has_batch = x.ndim > call.what.rank + 1
    placements = [each if has_batch and each.is_shard(0) else Replicate() for each in x.placements]
    if placements != list(x.placements):
        dtensors.warn_of_gathering(x)
    return run(Call(call.what, x.redistribute(placements=placements), call.weight, call.bias))


def _input_of(call: Call) -> DTensor:
    assert is_dtensor(call.input)
    return call.input


@dataclass(frozen=True)
class _Cover:
    """Along one axis: the outputs that a rank computes, and the cells that they read.

    In a transposed convolution, these are the inputs that it spreads, and the cells they reach.
    """

    outputs: Span
    cells: Span
    padding: Pair = (0, 0)  # What the local call adds.


def _not_empty(span: Span, size: int) -> Span:
    """The span, or the axis's last cell if the span is empty.

    PyTorch refuses empty inputs, so an empty shard computes one output and drops it.
    """
    start, stop = span
    return span if start < stop or size == 0 else (size - 1, size)


def _window_cover(
    kernel: Kernel, outputs: Span, count: int, padded: Span, data: Span, least: int
) -> _Cover:
    """What a rank fetches and pads along one axis, to compute some of its `count` outputs.

    `data` is the part of the `padded` span that can be fetched. More outputs are computed until
    their windows cover at least `least` cells of it.
    """
    (first, last), (data_start, data_stop), (padded_start, padded_stop) = outputs, data, padded
    while (first, last) != (0, count):
        start, stop = kernel.cells(first, last)
        fetch_start, fetch_stop = max(start, data_start), min(stop, data_stop)
        if fetch_stop - fetch_start >= least:
            # All of the tail, or ceil_mode would drop a last window that starts in it.
            tail = padded_stop - data_stop if stop > data_stop else 0
            return _Cover((first, last), (fetch_start, fetch_stop), (fetch_start - start, tail))
        first, last = max(first - 1, 0), min(last + 1, count)
    return _Cover((0, count), data, (data_start - padded_start, padded_stop - data_stop))


def _channel_cover(span: Span, count: int, others: int, groups: int) -> _Cover:
    """The cover of a span of channels in a grouped convolution.

    The span is among `count` channels, which connect to `others` channels on the layer's other
    side. If it touches several groups, those are computed whole.
    """
    (start, stop), size, other_size = _not_empty(span, count), count // groups, others // groups
    first, last = start // size, math.ceil(stop / size)
    outputs = (start, stop) if last - first == 1 else (first * size, last * size)
    return _Cover(outputs, (first * other_size, last * other_size))


def _pointwise_covers(spans: Sequence[Sequence[Span]], shape: Shape) -> list[list[_Cover]]:
    """The covers of the batch and channel axes, where each output reads the cell in its place."""
    return [
        [_Cover(_not_empty(span, size), _not_empty(span, size)) for span in each]
        for each, size in zip(spans, shape, strict=False)
    ]


def _own(covers: Sequence[Sequence[_Cover]], shards: Shards) -> list[_Cover]:
    """This rank's cover of each axis, from those of all the blocks along each."""
    return [each[place] for each, place in zip(covers, shards.split.index, strict=True)]


def _wanted(covers: Sequence[Sequence[_Cover]]) -> Wanted:
    return tuple(tuple(cover.cells for cover in each) for each in covers)


def _plan_and_fills(
    x: Tensor, shape: Shape, pairs: list[Pair], modes: list[Sides]
) -> tuple[Plan, Fills]:
    """The plan and fills that pad a tensor of this shape, with the dtype and device of `x`."""
    backend = dtensors.backend_of_dtensors()
    kit, arguments = backend.toolkit(x), (pairs, modes, None, spatial_axes(len(pairs)))
    request = read_pad(ArrayInfo(shape, backend.dimensions(x), kit), arguments)
    plan = plan_of(request, kit)
    return plan, fills_of(backend, x, plan, request.modes, kit)


def _check_operands(x: Tensor, weight: Tensor, channels: int, rank: int) -> None:
    """Checks the input's channels and dtype before the ranks exchange any data.

    PyTorch would check only afterwards, and slicing the channels would hide a wrong count.
    """
    if x.shape[-rank - 1] != channels:
        raise RuntimeError(
            f"the layer takes {channels} channels, but the input has shape {tuple(x.shape)}"
        )
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        raise RuntimeError(f"the input is {x.dtype}, but the layer's weight is {weight.dtype}")


def slide(run: Callable[[Call], _Output], call: Call) -> _Output:
    """Runs a convolution or a pool on a DTensor. `run` carries it out on a plain tensor."""
    return on_shards(functools.partial(_slide, run), run, call)


def _slide(run: Callable[[Call], _Output], call: Call) -> _Output:
    sliding: Sliding = call.what
    x, weight, bias = _input_of(call), call.weight, call.bias
    shards, sizes = member_shards(x), sliding.sizes(x)
    channel = x.ndim - sliding.rank - 1
    space = slice(channel + 1, None)
    shape = (*x.shape[: channel + 1], *sliding.counts(sizes))
    if weight is not None:
        _check_operands(x, weight, weight.shape[1] * sliding.groups, sliding.rank)
        shape = resized(shape, channel, weight.shape[0])

    # Divide the padding between the fetch and the local call.
    kernels = sliding.windows
    if not (sliding.ceil_mode or sliding.return_indices):
        kernels = shortened(kernels, sizes, sliding.sides)
    pairs = sliding.pairs(kernels, sizes)
    fetched, modes, _ = sliding.edges(pairs)
    unused = None if weight is None else "zeros"  # For a side whose padding is all fetched.
    sides = [
        (first if is_absent(first) else unused, last if is_absent(last) else unused)
        for first, last in sliding.sides
    ]
    if all(is_plain(side) for pair in sliding.sides for side in pair):
        for axis in range(sliding.rank):  # PyTorch adds zeros without a copy.
            if not shards.is_split(channel + 1 + axis):
                fetched[axis], sides[axis] = (0, 0), sliding.sides[axis]
    plan, fills = _plan_and_fills(x, tuple(x.shape), fetched, modes)

    # Find what each block of the output reads.
    spans = shards.blocks(shape).spans
    covers = _pointwise_covers(spans, shape[: channel + 1])
    if weight is not None:
        covers[channel] = [
            _channel_cover(span, shape[channel], x.shape[channel], sliding.groups)
            for span in spans[channel]
        ]
    for along, kernel, (before, after) in zip(plan.axes[space], kernels, pairs, strict=True):
        count, padded = shape[along.number], (-before, along.size + after)
        least = kernel.kernel_size if sliding.ceil_mode else 1  # A 3-D pool wants a whole kernel.
        kernel = replace(kernel, padding=(before, after))
        outputs = [_not_empty(span, count) for span in spans[along.number]]
        covers.append([_window_cover(kernel, s, count, padded, along.span, least) for s in outputs])
    own, wanted = _own(covers, shards), _wanted(covers)

    # Fetch this rank's box, and run the layer on it.
    box = shards.local(x)
    if wanted != shards.blocks(plan.shape).spans:
        box = pad_shard(shards, box, plan, fills, wanted)
    kernels = [replace(k, padding=c.padding) for k, c in zip(kernels, own[space], strict=True)]
    local = replace(sliding, windows=kernels, sides=sides, pads_overhang=False)
    if weight is not None:
        weight, bias = shards.shared(weight, bias)
        weight = _rows(weight, own[channel].outputs)
        bias = None if bias is None else _rows(bias, own[channel].outputs)
        local = replace(local, groups=box.shape[channel] // weight.shape[1])
    found = run(Call(local, box, weight, bias))

    kept = relative(shards.own_box(shape), [cover.outputs for cover in own])
    if isinstance(found, Tensor):
        return shards.whole(_part(found, kept), shape)
    y, indices = [_part(each, kept) for each in found]
    sources = _sources(x, sizes, tuple(cover.cells for cover in own[space]), modes)
    return shards.whole(y, shape), shards.whole(sources.flatten()[indices], shape)


def _rows(tensor: Tensor, span: Span) -> Tensor:
    return tensor if span == (0, len(tensor)) else tensor[slice(*span)]


def _part(y: Tensor, box: Box) -> Tensor:
    """Slices a box from `y`, unless the box is all of it: the gradient of a slice costs a copy."""
    return y if lengths(box) == y.shape else y[as_index(box)]


def _sources(x: Tensor, sizes: list[int], box: Box, modes: list[Sides]) -> Tensor:
    """For each cell of a box, the flat index of the input's cell that it is a copy of."""
    sources = torch.zeros((), dtype=torch.int64, device=x.device)
    for axis, size in enumerate(sizes):
        line = torch.arange(size, device=x.device).view(resized((1,) * len(sizes), axis, size))
        starts, axes = [start for start, _ in box], spatial_axes(len(sizes))
        sources = sources * size + window(
            line.expand(sizes), starts, lengths(box), modes, axes=axes
        )
    return sources


def fold(
    convolve: Callable[..., Tensor], call: Call, sizes: list[int], pairs: list[Pair]
) -> Tensor:
    """Runs a transposed convolution on a DTensor.

    The output has the spatial `sizes`, once borders of the widths in `pairs` are added back in.
    """
    sliding: Sliding = call.what
    x, weight, bias = _input_of(call), call.weight, call.bias
    assert weight is not None
    shards, channel = member_shards(x), x.ndim - sliding.rank - 1
    _check_operands(x, weight, weight.shape[0], sliding.rank)
    shape = (*x.shape[:channel], weight.shape[1] * sliding.groups, *sizes)
    plan, fills = _plan_and_fills(x, shape, pairs, sliding.edges(pairs).modes)

    # Find what each block of the input reaches.
    spans = shards.blocks(tuple(x.shape)).spans
    covers = _pointwise_covers(spans, shape[:channel])
    covers.append(
        [
            _channel_cover(s, x.shape[channel], shape[channel], sliding.groups)
            for s in spans[channel]
        ]
    )
    for axis, (kernel, size) in enumerate(zip(sliding.windows, sizes, strict=True), channel + 1):
        inputs = [_not_empty(span, x.shape[axis]) for span in spans[axis]]
        covers.append([_Cover(span, kernel.at(size).cells(*span)) for span in inputs])
    spread = [cover.outputs for cover in _own(covers, shards)]

    # Spread this rank's shard. Where its cover has cells that it lacks, those are zero.
    local, (weight, bias) = shards.local(x), shards.shared(weight, bias)
    assert weight is not None
    weight = _rows(weight, spread[channel])
    held = zip(shards.own_box(tuple(x.shape)), spread, strict=True)
    zeros = [(start - first, last - stop) for (start, stop), (first, last) in held]
    local = pad(local, zeros) if any(map(any, zeros)) else local
    groups = math.ceil(len(weight) * sliding.groups / x.shape[channel])
    strides = [kernel.stride for kernel in sliding.windows]
    dilations = [kernel.dilation for kernel in sliding.windows]
    box = convolve(local, weight, stride=strides, groups=groups, dilation=dilations)

    y = dtensors.adjoint(shards, box, plan, factors_of(plan, fills), _wanted(covers))
    bias = None if bias is None else _rows(bias, shards.own_box(shape)[channel])
    return shards.whole(add_bias(y, bias, sliding.rank), shape)
