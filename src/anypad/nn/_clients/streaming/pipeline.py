"""Follows the streamed axis through a graph, and says what a stream does with each item.

A node whose operands have none of the clip's running cells is fixed. But it may still have the
axis, as a mask of ones or a ramp of positions does. That shows only where it meets a running
tensor. It is then *stretched*: made again, as running stages that go on with the clip.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anypad._api.convolution_sizes import Kernel
from anypad._types import Shape
from anypad.nn._clients.streaming import windows
from anypad.nn._clients.streaming.functions import unchanged
from anypad.nn._clients.streaming.graph import PureGraph
from anypad.nn._clients.streaming.nodes import (
    Items,
    Progression,
    PureNode,
    RefusalError,
    of_tensors,
)
from anypad.nn._clients.streaming.stages import (
    APART,
    WRAPS,
    Assembly,
    Excerpt,
    Fixed,
    Generated,
    Running,
    Scanned,
    Splice,
    Stage,
    TimeAxis,
    Value,
    always,
    block_kernel,
    refuse,
)
from anypad.nn._layers.sliding import Extending, Sliding
from anypad.nn._model.items import Item, Mix, Reduce, Regroup, Resample, Same, Scan, Spread, Window
from anypad.nn._model.recording.expansion import TensorLayout
from anypad.nn._model.recording.forms import Function

_ONE_CELL = Kernel(1, 1, 1, (0, 0))


class _Followed(NamedTuple):
    """The axis of an operand that becomes the streamed one, and what happens to it."""

    dim: int
    item: Item


class Pipeline(NamedTuple):
    input: Running
    stages: list[Stage]  # All but the constants, each after its operands.
    outputs: list[Stage]  # One for each of the graph's.
    crops: dict[str, bool]  # For each slice along the axis, True if it grows with the clip.


def pipeline_of(graph: PureGraph, dim: int, crops: Mapping[str, bool] | None = None) -> Pipeline:
    """`crops` is what a long clip has shown. On a short one, a crop looks like the first cells."""
    builder = _PipelineBuilder(crops or {})
    x = builder.values[graph.input] = builder.running(
        Running, graph.input, TimeAxis(dim), [], "input"
    )
    for node in graph.nodes:
        if node is not graph.input:
            builder.add(node)
    outputs = [*map(builder.output, graph.outputs)]
    return Pipeline(_stage_of(x), builder.stages, outputs, builder.crops)


def _stage_of(x: Splice) -> Running:
    assert x.body is not None
    assert isinstance(x.body.source, Running)
    return x.body.source


class _PipelineBuilder(Assembly):
    def __init__(self, known_crops: Mapping[str, bool]) -> None:
        super().__init__()
        self.values: dict[PureNode, Value] = {}
        self.crops, self._known_crops = dict[str, bool](), known_crops
        self._stretched: dict[tuple[PureNode, TimeAxis], Splice] = {}

    def output(self, node: PureNode) -> Stage:
        x = self.values[node]
        if isinstance(x, Fixed):
            if not x.is_constant:
                raise RefusalError(_cut_by(x), "keeps only some cells from one end of the clip")
            return x
        if x.axis.outer > 1:
            refuse(node, APART)
        y = self.running(Running, node, x.axis, [x], "output", function_for=always(unchanged))
        return _stage_of(y)

    def add(self, node: PureNode) -> None:
        if node.is_random:
            refuse(node, "draws random numbers" + _in_training(node))
        operands = [self.values[each] for each in node.operands]
        running = [(i, x) for i, x in enumerate(operands) if isinstance(x, Splice)]
        if not running:
            self.values[node] = self.fixed(
                node, node.layout, node.function, operands, node.settings
            )
            return
        axes = {self._axis_after(node, i, x) for i, x in running}
        if len(axes) > 1:
            refuse(node, "joins cells from different places, as attention does")
        if (axis := axes.pop()) is None:
            self.values[node] = self._cell(node, *running[0])
        else:
            self.values[node] = self._along(node, axis, operands)

    def _axis_after(self, node: PureNode, index: int, x: Splice) -> TimeAxis | None:
        """Where the axis of one operand lies in the result. None if one cell is picked from it."""
        if node.is_reshape:
            return _regrouped(node, x.axis, node.operands[index].shape, node.shape)
        if (items := node.items[index]) is None:
            refuse(node, "takes its weights from along the axis")
        match item := items[x.axis.dim]:
            case Reduce():
                refuse(node, "takes a statistic over the axis" + _in_training(node))
            case Mix(dim=None, start=int()) if x.axis.outer == 1:
                return None
            case Mix() if node.operation and node.operation.rule.family == "recurrence":
                refuse(node, "runs backwards in time, or gives its state at the end of the clip")
            case Mix():
                if node.operation and not item.is_known:
                    refuse(node, f"calls {node.operation.name}, which {item.reason}")
                refuse(node, item.reason)
            case Same(is_reversed=True):
                refuse(node, "reverses the axis")
            case Regroup():
                refuse(node, APART)
        if x.axis.outer > 1 and not _keeps(item):
            refuse(node, APART)
        return TimeAxis(item.dim, x.axis.outer)

    def _stretch(self, node: PureNode, axis: TimeAxis) -> Splice:
        """A tensor that has none of the clip's running cells, but meets them along this axis."""
        if (node, axis) not in self._stretched:
            operands = [self.values[each] for each in node.operands]
            found = self._along(node, axis, operands, is_stretched=True)
            assert isinstance(found, Splice)
            self._stretched[node, axis] = found
        return self._stretched[node, axis]

    def _along(
        self, node: PureNode, axis: TimeAxis, operands: list[Value], *, is_stretched: bool = False
    ) -> Value:
        """The value of a node that has the axis, if none of its items stands in the way."""
        if node.is_reshape:
            return self._reshaped(node, axis, operands[0])
        followed = [_followed(items, axis.dim) for items in node.items]
        if any(each and isinstance(each.item, Window) and each.item.is_joined for each in followed):
            return self._joined(node, axis, operands)
        running: list[tuple[Splice, Item | None]] = []
        for index, (source, each) in enumerate(zip(node.operands, followed, strict=True)):
            if each and isinstance(operands[index], Fixed):
                is_broadcast = isinstance(each.item, Same) and source.shape[each.dim] == 1
                if not is_broadcast:
                    operands[index] = self._stretch(source, TimeAxis(each.dim, axis.outer))
            if isinstance(operand := operands[index], Splice):
                running.append((operand, each.item if each else None))
        if not running:
            return self._generated(node, axis, operands)
        x, item = running[0]
        if isinstance(node.what, Extending):
            return windows.padded(self, node, x, node.what)
        if all(_keeps(each) for _, each in running):
            if any(each.length != axis.length(node.shape) for each, _ in running):
                refuse(node, "joins cells from different places")
            if not (isinstance(node.what, Sliding) and isinstance(item, (Window, Spread))):
                windows.check_modes(node, x, (node.what and node.what.sides) or ())
                return self.running(Running, node, axis, operands, node.settings)
        match item:
            case Window() if node.is_move:
                return self._sliced(node, x, item, is_stretched)
            case Window() if isinstance(node.what, Sliding):
                return windows.slid(self, node, axis, x, operands[1:], item)
            case Window():
                return self.running(
                    Running, node, axis, operands, node.settings, kernel=item.kernel
                )
            case Spread() if isinstance(node.what, Sliding):
                return windows.spread(self, node, axis, x, operands[1:], item)
            case Spread():
                return self.running(
                    Running, node, axis, operands, node.settings, spread=item.kernel.stride
                )
            case Resample():
                return windows.resampled(self, node, x, item)
            case _:
                return self._scanned(node, axis, operands)

    def _generated(self, node: PureNode, axis: TimeAxis, operands: list[Value]) -> Splice:
        """A stretched node that gets the axis from none of its operands."""
        if node.resized and node.what is None:
            return self.running(Generated, node, axis, operands, node.settings)
        if node.ramp and axis.outer == 1:
            ramp = partial(_ramp, node.ramp, node.layout)
            return self.running(Generated, node, axis, [], node.settings, cells_of=ramp)
        return self.running(
            Generated, node, axis, [self.values[node]], "stored", cells_of=axis.part
        )

    def _reshaped(self, node: PureNode, axis: TimeAxis, x: Value) -> Splice:
        if isinstance(x, Fixed):
            (source,) = node.operands
            x = self._stretch(source, _regrouped(node, axis, node.shape, source.shape))
        inner_before = math.prod(x.layout.shape[x.axis.dim + 1 :])
        ratio = Fraction(inner_before, math.prod(node.shape[axis.dim + 1 :]))
        return self.running(
            Running, node, axis, [x], "reshape", kernel=block_kernel(ratio), spread=ratio.numerator
        )

    def _cell(self, node: PureNode, index: int, x: Splice) -> Fixed:
        """One cell that is picked from the axis of an operand."""
        item = (node.items[index] or ())[x.axis.dim]
        assert isinstance(item, Mix) and item.start is not None
        start = item.start % x.length
        cell = x.fixed(start, start + 1, is_late=2 * start >= x.length)
        return self.fixed(node, node.layout, partial(torch.squeeze, dim=x.axis.dim), [cell], "cell")

    def _sliced(self, node: PureNode, x: Splice, item: Window, is_stretched: bool) -> Value:
        if item.sides[0] is not None:
            refuse(node, WRAPS)
        (before, after), step, size = item.kernel.widths, item.kernel.stride, x.length
        start, stop, dim = -before, max(size + after, -before), x.axis.dim
        every = partial(torch.ops.aten.slice, dim=dim, step=step)
        # A slice that spans the middle of a long clip is a crop, and its stop moves with the end.
        as_crop, as_fixed = repr((x.name, start)), repr((x.name, start, stop))
        grows = is_stretched or 2 * start < size < 2 * stop
        grows = self._known_crops.get(as_fixed, self._known_crops.get(as_crop, grows))
        self.crops[as_crop if grows else as_fixed] = grows
        if not grows:
            part = x.fixed(start, stop, is_late=2 * start >= size)
            return self.fixed(node, node.layout, every, [part], ("every", step))
        if step == 1:
            return x.cropped(start, stop)
        return self.running(
            Running,
            node,
            x.axis,
            [x.cropped(start, stop)],
            ("every", step),
            function_for=always(every),
            kernel=Kernel(1, step, 1, (0, 0)),
        )

    def _joined(self, node: PureNode, axis: TimeAxis, operands: list[Value]) -> Splice:
        """A join along the axis. One operand runs, and the others become its head and its tail."""
        sizes = [x.shape[axis.dim] if len(x.shape) == len(node.shape) else 0 for x in node.operands]
        running = [index for index, x in enumerate(operands) if isinstance(x, Splice)]
        if len(running) > 1:
            refuse(node, "puts one part of the clip after another")
        index = running[0] if running else sizes.index(max(sizes))
        if not isinstance(x := operands[index], Splice):
            x = self._stretch(node.operands[index], axis)
        if any(each.layout.dtype != node.layout.dtype for each in operands):
            cast = partial(Tensor.to, dtype=node.layout.dtype)
            x = self.running(Running, node, axis, [x], "cast", function_for=always(cast))
        if any(each.is_late for each in operands[:index]):
            refuse(node, WRAPS)
        before, after = list[Excerpt](), list[Excerpt]()
        for place, (each, size) in enumerate(zip(operands, sizes, strict=True)):
            if place != index and size and isinstance(each, Fixed):
                (before if place < index else after).append(Excerpt(each, 0, size))
        return x.between(before, after)

    def _scanned(self, node: PureNode, axis: TimeAxis, operands: list[Value]) -> Splice:
        operation = node.operation
        assert operation is not None
        if operation.rule.family == "recurrence":
            whole = of_tensors(operation.function, operation.form, operation.leaves)
            function = partial(_recur, whole, len(operation.made) - 1)
        elif not node.is_further_result:
            function = partial(_accumulate, operation.function, axis.dim, node.layout.dtype)
        else:
            refuse(node, "gives indices along the axis")
        return self.running(
            Scanned, node, axis, operands, node.settings, function_for=always(function)
        )


def _cut_by(stage: Fixed) -> torch.nn.Module | None:
    """The module that has made a fixed tensor of a running one."""
    while found := [x for x in stage.operands if isinstance(x, Fixed) and not x.is_constant]:
        stage = found[0]
    return stage.module


def _in_training(node: PureNode) -> str:
    is_training = node.module is not None and node.module.training
    return ". If it does so only in training, call model.eval()" if is_training else ""


def _keeps(item: Item | None) -> bool:
    """True if each cell of the result comes from the operand's cell at its place."""
    if isinstance(item, Resample):
        return item.scale == 1 and not any(item.sides)
    return isinstance(item, Same) or getattr(item, "kernel", None) == _ONE_CELL


def _followed(items: Items | None, dim: int) -> _Followed | None:
    """The axis of an operand that becomes this one, if a stream can follow its item."""
    for axis, item in enumerate(items or ()):
        is_local = isinstance(item, (Window, Spread, Resample, Scan)) and item.dim == dim
        if is_local or item == Same(dim):
            return _Followed(axis, item)
    return None


def _regrouped(node: PureNode, axis: TimeAxis, given: Shape, made: Shape) -> TimeAxis:
    """The axis after a reshape. The same number of cells lie outside it."""
    outer = math.prod(given[: axis.dim]) * axis.outer
    for dim, length in enumerate(made):
        if length > outer or outer % max(length, 1):
            if length % outer:
                break
            return TimeAxis(dim, outer)
        outer //= max(length, 1)
    raise RefusalError(node.module, APART)


def _ramp(ramp: Progression, layout: TensorLayout, start: int, stop: int) -> Function:
    cells = ramp.first + ramp.step * np.arange(start, stop)
    return lambda: torch.tensor(cells, dtype=layout.dtype, device=layout.device)


def _recur(
    function: Function, count: int, carry: Sequence[Tensor] | None, x: Tensor, *others: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The first `count` of the `others` are the initial state."""
    y, *state = function(x, *(carry or map(Tensor.contiguous, others[:count])), *others[count:])
    return y, (*state,)


def _accumulate(
    scan: Function, dim: int, dtype: torch.dtype, carry: Sequence[Tensor] | None, x: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The last result so far stands for all the cells before. Rounded, it would drift or stall."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    wide = torch.promote_types(dtype, torch.float32 if x.is_mps else torch.float64)
    y = scan(torch.cat([*(carry or ()), x.to(dtype).to(wide if is_inexact else dtype)], dim), dim)
    y = y if isinstance(y, Tensor) else y[0]
    last = y.narrow_copy(dim, y.shape[dim] - 1, 1)
    return y.narrow(dim, -x.shape[dim], x.shape[dim]).to(dtype), [last]
