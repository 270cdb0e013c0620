"""Convolutions and pools on a DTensor.

The output is split as the input is. For its shard of the output, each rank fetches the box of the
extension that the windows cover, and runs the same layer on that box. What is left for that local
call is the absent padding, which is no data and so needs no message.

A transposed convolution does the reverse. Each rank spreads its own shard over such a box, and the
adjoint of the fetch adds the boxes into the shards of the output.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from anypad._api.convolution_sizes import Kernel
from anypad._api.padding import pad
from anypad._api.requests import Subject, plan_of, read_pad
from anypad._api.windows import window
from anypad._backends.dtensor import backend as dtensors
from anypad._backends.dtensor.exchange import pad_shard
from anypad._backends.dtensor.shards import member_shards
from anypad._backends.once import fills_of
from anypad._spec.fills import Fills, factors_of
from anypad._spec.plan import Plan
from anypad._steps.boxes import as_index, lengths, relative
from anypad._toolkit import resized
from anypad._types import Box, Pair, Shape, Span
from anypad.nn._layers.boundary import is_plain
from anypad.nn._layers.dilation import shortened
from anypad.nn._layers.sliding import Call, Sliding, add_bias, is_absent, spatial_axes


def on_shards(sharded: Callable[[Call], Any], run: Callable[[Call], Any], given: Call) -> Any:
    """Runs a call on a DTensor with `sharded`, unless a compiler needs one unbroken graph.

    In that case all axes but the batch are gathered, and `run` is used.
    """
    if not torch.compiler.is_compiling():
        return sharded(given)
    if dtensors.may_break_graph():
        return dtensors.backend_of_dtensors().eagerly(sharded)(given)
    from torch.distributed.tensor import Replicate

    call, x, weight, bias = given
    placements = x.placements  # type: ignore[attr-defined]
    batch = [p if p.is_shard(0) and x.ndim > call.rank + 1 else Replicate() for p in placements]
    if batch != list(placements):
        dtensors.warn_of_gathering(x)
    return run(Call(call, x.redistribute(placements=batch), weight, bias))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Cover:
    """Along one axis: the outputs that a rank computes, and the cells that they read."""

    outputs: Span
    cells: Span
    padding: Pair = (0, 0)  # What the local call adds.


def _some(span: Span, size: int) -> Span:
    """The span, or the axis's last cell if the span is empty.

    PyTorch refuses empty inputs, so an empty shard computes one output and drops it.
    """
    return span if span[0] < span[1] or size == 0 else (size - 1, size)


def _cover(
    window: Kernel, outputs: Span, count: int, padded: Span, data: Span, least: int
) -> _Cover:
    """What a rank fetches and pads along one axis, to compute some of its `count` outputs.

    `data` is the part of the `padded` span that can be fetched. More outputs are computed until
    their windows cover at least `least` cells of it.
    """
    while outputs != (0, count):
        start, stop = window.cells(*outputs)
        cells = max(start, data[0]), min(stop, data[1])
        if cells[1] - cells[0] >= least:
            # All of the tail, or ceil_mode would drop a last window that starts in it.
            tail = padded[1] - data[1] if stop > data[1] else 0
            return _Cover(outputs, cells, (cells[0] - start, tail))
        outputs = max(outputs[0] - 1, 0), min(outputs[1] + 1, count)
    return _Cover(outputs, data, (data[0] - padded[0], padded[1] - data[1]))


def _channels(span: Span, count: int, others: int, groups: int) -> _Cover:
    """The cover of a span of channels in a grouped convolution.

    The span is among `count` channels, which connect to `others` channels on the layer's other
    side. If it touches several groups, those are computed whole.
    """
    (start, stop), size, other_size = _some(span, count), count // groups, others // groups
    first, last = start // size, math.ceil(stop / size)
    outputs = (start, stop) if last - first == 1 else (first * size, last * size)
    return _Cover(outputs, (first * other_size, last * other_size))


def _leading(spans: Sequence[Sequence[Span]], shape: Shape) -> list[list[_Cover]]:
    """The covers of the batch and channel axes, where each output reads the cell in its place."""
    return [
        [_Cover(_some(span, size), _some(span, size)) for span in each]
        for each, size in zip(spans, shape, strict=False)
    ]


def _job(x: Any, shape: Shape, pairs: list[Pair], modes: Any) -> tuple[Plan, Fills]:
    """The plan and fills that pad a tensor of this shape, with the dtype and device of `x`."""
    backend = dtensors.backend_of_dtensors()
    kit, arguments = backend.toolkit(x), (pairs, modes, None, spatial_axes(len(pairs)))
    request = read_pad(Subject(shape, backend.dimensions(x), kit), arguments)
    plan = plan_of(request, kit)
    return plan, fills_of(backend, x, plan, request.modes, kit)


def _check_operands(x: torch.Tensor, weight: torch.Tensor, channels: int, rank: int) -> None:
    """Checks the input's channels and dtype before the ranks exchange any data.

    PyTorch would check only afterwards, and slicing the channels would hide a wrong count.
    """
    if x.shape[-rank - 1] != channels:
        raise RuntimeError(
            f"the layer takes {channels} channels, but the input has shape {tuple(x.shape)}"
        )
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        raise RuntimeError(f"the input is {x.dtype}, but the layer's weight is {weight.dtype}")


def slide(run: Callable[[Call], Any], given: Call) -> Any:
    """Runs a convolution or a pool on a DTensor. `run` carries it out on a plain tensor."""
    return on_shards(functools.partial(_slide, run), run, given)


def _slide(run: Callable[[Call], Any], given: Call) -> Any:
    call, x, weight, bias = given
    shards, sizes, channel = member_shards(x), call.sizes(x), x.ndim - call.rank - 1
    windows, shape = call.windows, (*x.shape[: channel + 1], *call.counts(sizes))
    if weight is not None:
        _check_operands(x, weight, weight.shape[1] * call.groups, call.rank)
        shape = resized(shape, channel, weight.shape[0])
    if not (call.ceil_mode or call.return_indices):
        windows = shortened(windows, sizes, call.sides)
    pairs = call.pairs(windows, sizes)
    fetched, modes, _ = call.edges(pairs)
    unused = None if weight is None else "zeros"
    sides = [tuple(side if is_absent(side) else unused for side in pair) for pair in call.sides]
    if all(is_plain(side) for pair in call.sides for side in pair):
        for axis in range(call.rank):  # PyTorch adds zeros without a copy.
            if not shards.is_split(channel + 1 + axis):
                fetched[axis], sides[axis] = (0, 0), call.sides[axis]
    plan, fills = _job(x, tuple(x.shape), fetched, modes)

    blocks = shards.blocks(shape)
    covers = _leading(blocks.spans, shape[: channel + 1])
    if weight is not None:
        counts = shape[channel], x.shape[channel], call.groups
        covers[channel] = [_channels(span, *counts) for span in blocks.spans[channel]]
    for data, each, (before, after) in zip(plan.axes[channel + 1 :], windows, pairs, strict=True):
        count, padded = shape[data.number], (-before, data.size + after)
        least = each.kernel_size if call.ceil_mode else 1  # A pool in 3-D wants a whole kernel.
        outputs = [_some(span, count) for span in blocks.spans[data.number]]
        each = replace(each, padding=(before, after))
        covers.append([_cover(each, span, count, padded, data.span, least) for span in outputs])
    own = [each[place] for each, place in zip(covers, shards.split.index, strict=True)]
    wanted = tuple(tuple(cover.cells for cover in each) for each in covers)

    box = shards.local(x)
    if wanted != shards.blocks(plan.shape).spans:
        box = pad_shard(shards, box, plan, fills, wanted)
    spatial = zip(windows, own[channel + 1 :], strict=True)
    local = replace(call, windows=[replace(w, padding=cover.padding) for w, cover in spatial])
    local = replace(local, sides=sides, pads_overhang=False)
    if weight is not None:
        part = own[channel].outputs
        weight, bias = [_rows(each, part) for each in shards.shared(weight, bias)]
        local = replace(local, groups=box.shape[channel] // weight.shape[1])
    found = run(Call(local, box, weight, bias))

    kept = relative(blocks.box(shards.split.index), [cover.outputs for cover in own])
    if not call.return_indices:
        return shards.whole(_part(found, kept), shape)
    sources = _sources(x, sizes, tuple(cover.cells for cover in own[channel + 1 :]), modes)
    y, indices = [_part(each, kept) for each in found]
    return shards.whole(y, shape), shards.whole(sources.flatten()[indices], shape)


def _rows(tensor: Any, span: Span) -> Any:
    return tensor if tensor is None or span == (0, len(tensor)) else tensor[span[0] : span[1]]


def _part(y: torch.Tensor, box: Box) -> torch.Tensor:
    """Slices a box from `y`, unless the box is all of it: the gradient of a slice costs a copy."""
    return y if lengths(box) == y.shape else y[as_index(box)]


def _sources(x: torch.Tensor, sizes: list[int], box: Box, modes: Any) -> torch.Tensor:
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
    convolve: Callable[..., torch.Tensor], given: Call, sizes: list[int], pairs: list[Pair]
) -> Any:
    """Runs a transposed convolution on a DTensor.

    The output has the spatial `sizes`, once borders of the widths in `pairs` are added back in.
    """
    call: Sliding = given.what
    _, x, weight, bias = given
    shards, channel = member_shards(x), x.ndim - call.rank - 1
    _check_operands(x, weight, weight.shape[0], call.rank)
    shape = (*x.shape[:channel], weight.shape[1] * call.groups, *sizes)
    plan, fills = _job(x, shape, pairs, call.edges(pairs).modes)

    blocks = shards.blocks(tuple(x.shape))
    covers = _leading(blocks.spans, shape[:channel])
    counts = x.shape[channel], shape[channel], call.groups
    covers.append([_channels(span, *counts) for span in blocks.spans[channel]])
    for axis, (each, size) in enumerate(zip(call.windows, sizes, strict=True), channel + 1):
        inputs = [_some(span, x.shape[axis]) for span in blocks.spans[axis]]
        covers.append([_Cover(span, each.at(size).cells(*span)) for span in inputs])
    own = [each[place].outputs for each, place in zip(covers, shards.split.index, strict=True)]
    wanted = tuple(tuple(cover.cells for cover in each) for each in covers)

    local, (weight, bias) = shards.local(x), shards.shared(weight, bias)
    weight = _rows(weight, own[channel])
    spans = zip(blocks.box(shards.split.index), own, strict=True)
    zeros = [(start - first, last - stop) for (start, stop), (first, last) in spans]
    local = pad(local, zeros) if any(map(any, zeros)) else local
    groups = math.ceil(len(weight) * call.groups / x.shape[channel])
    strides, dilations = [w.stride for w in call.windows], [w.dilation for w in call.windows]
    box = convolve(local, weight, None, strides, 0, 0, groups, dilations)
    y = dtensors.adjoint(shards, box, plan, factors_of(plan, fills), wanted)
    bias = _rows(bias, shards.blocks(shape).box(shards.split.index)[channel])
    return shards.whole(add_bias(y, bias, call.rank), shape)
