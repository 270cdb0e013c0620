"""Follows the streamed axis through a graph, and says what a stream does with each item."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anypad._api.convolution_sizes import Kernel
from anypad._types import Shape
from anypad.nn._clients.streaming import windows
from anypad.nn._clients.streaming.assembly import APART, WRAPS, Assembly, Value, always, refuse
from anypad.nn._clients.streaming.calls import Function, unchanged
from anypad.nn._clients.streaming.graph import Graph, Node, RefusalError, of_tensors
from anypad.nn._clients.streaming.stages import (
    Axis,
    Cells,
    Fixed,
    Piece,
    Running,
    Scanned,
    Source,
    Stage,
    blocks,
)
from anypad.nn._layers.sliding import Extending, Sliding
from anypad.nn._model.items import Item, Mix, Reduce, Regroup, Resample, Same, Scan, Spread, Window
from anypad.nn._model.recording.expansion import Layout

_ONE_CELL = Kernel(1, 1, 1, (0, 0))


class Pipeline(NamedTuple):
    input: Running
    stages: list[Stage]  # All but the constants, each after its operands.
    outputs: list[Stage]  # One for each of the graph's.
    crops: dict[Any, bool]  # For each slice along the axis, True if it grows with the clip.


def pipeline_of(graph: Graph, dim: int, crops: dict[Any, bool] | None = None) -> Pipeline:
    """`crops` is what a long clip has shown. On a short one, a crop looks like the first cells."""
    builder = _Builder(crops or {})
    x = builder.values[graph.input] = builder.stage(Running, graph.input, Axis(dim), [], "input")
    for node in graph.nodes:
        if node is not graph.input:
            builder.add(node)
    outputs = [*map(builder.output, graph.outputs)]
    return Pipeline(_source(x), builder.stages, outputs, builder.crops)


def _source(x: Cells) -> Running:
    assert x.body is not None
    assert isinstance(x.body.source, Running)
    return x.body.source


class _Builder(Assembly):
    def __init__(self, known_crops: dict[Any, bool]) -> None:
        super().__init__()
        self.values: dict[Node, Value] = {}
        self.crops, self._known_crops = dict[Any, bool](), known_crops
        self._stretched: dict[tuple[Node, Axis], Cells] = {}

    def output(self, node: Node) -> Stage:
        x = self.values[node]
        if isinstance(x, Fixed):
            if not x.is_constant:
                raise RefusalError(_cut_by(x), "keeps only some cells from one end of the clip")
            return x
        if x.axis.outer > 1:
            refuse(node, APART)
        y = self.stage(Running, node, x.axis, [x], "output", function_for=always(unchanged))
        return _source(y)

    def add(self, node: Node) -> None:
        if node.is_random:
            refuse(node, "draws random numbers" + _in_training(node))
        operands = [self.values[each] for each in node.operands]
        running = [(i, x) for i, x in enumerate(operands) if isinstance(x, Cells)]
        if not running:
            self.values[node] = self.fixed(
                node, node.layout, node.function, operands, node.settings
            )
            return
        axes = {self._axis_after(node, i, x) for i, x in running}
        if len(axes) > 1:
            refuse(node, "joins cells from different places, as attention does")
        axis = axes.pop()
        self.values[node] = (
            self._along(node, axis, operands) if axis else self._cell(node, operands)
        )

    def _axis_after(self, node: Node, index: int, x: Cells) -> Axis | None:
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
                name = (
                    node.operation and not item.is_known and f"calls {node.operation.name}, which "
                )
                refuse(node, f"{name or ''}{item.reason}")
            case Same(is_reversed=True):
                refuse(node, "reverses the axis")
            case Regroup():
                refuse(node, APART)
        if x.axis.outer > 1 and not _keeps(item):
            refuse(node, APART)
        return Axis(item.dim, x.axis.outer)

    def _stretch(self, node: Node, axis: Axis) -> Cells:
        """A tensor that has none of the clip's running cells, but meets them along this axis."""
        if (node, axis) not in self._stretched:
            operands = [self.values[each] for each in node.operands]
            found = self._along(node, axis, operands, is_stretched=True)
            assert isinstance(found, Cells)
            self._stretched[node, axis] = found
        return self._stretched[node, axis]

    def _along(
        self, node: Node, axis: Axis, operands: list[Value], *, is_stretched: bool = False
    ) -> Value:
        """The value of a node that has the axis, if none of its items stands in the way."""
        if node.is_reshape:
            if isinstance(operands[0], Fixed):
                source = node.operands[0]
                operands = [self._stretch(source, _regrouped(node, axis, node.shape, source.shape))]
            return self._reshaped(node, axis, operands[0])
        items = [_item_at(each, axis.dim) for each in node.items]
        if any(isinstance(item, Window) and item.is_joined for _, item in items):
            return self._joined(node, axis, operands)
        for index, (dim, item) in enumerate(items):
            source = node.operands[index]
            is_broadcast = isinstance(item, Same) and source.shape[dim] == 1
            if item is not None and isinstance(operands[index], Fixed) and not is_broadcast:
                operands[index] = self._stretch(source, Axis(dim, axis.outer))
        running = [(x, items[i][1]) for i, x in enumerate(operands) if isinstance(x, Cells)]
        if not running:
            return self._source(node, axis, operands)
        x, item = running[0]
        if isinstance(node.what, Extending):
            return windows.padded(self, node, x, node.what)
        if all(_keeps(each) for _, each in running):
            if any(each.length != axis.length(node.shape) for each, _ in running):
                refuse(node, "joins cells from different places")
            if not (isinstance(node.what, Sliding) and isinstance(item, (Window, Spread))):
                windows.check_modes(node, x, getattr(node.what, "sides", None) or ())
                return self.stage(Running, node, axis, operands, node.settings)
        match item:
            case Window() if node.is_move:
                return self._sliced(node, x, item, is_stretched)
            case Window() if isinstance(node.what, Sliding):
                return windows.slid(self, node, axis, operands, item)
            case Window():
                return self.stage(Running, node, axis, operands, node.settings, kernel=item.kernel)
            case Spread():
                return windows.spread(self, node, axis, operands, item)
            case Resample():
                return windows.resampled(self, node, x, item)
            case _:
                return self._scanned(node, axis, operands)

    def _source(self, node: Node, axis: Axis, operands: list[Value]) -> Cells:
        if node.resized and node.what is None:
            return self.stage(Source, node, axis, operands, node.settings)
        if node.ramp and axis.outer == 1:
            ramp = partial(_ramp, *node.ramp, node.layout)
            return self.stage(Source, node, axis, [], node.settings, cells_of=ramp)
        return self.stage(Source, node, axis, [self.values[node]], "stored", cells_of=axis.part)

    def _reshaped(self, node: Node, axis: Axis, x: Any) -> Cells:
        given, made = (
            math.prod(x.layout.shape[x.axis.dim + 1 :]),
            math.prod(node.shape[axis.dim + 1 :]),
        )
        return self.stage(Running, node, axis, [x], "reshape", **blocks(Fraction(given, made)))

    def _cell(self, node: Node, operands: list[Any]) -> Fixed:
        """One cell that is picked from the axis."""
        x, items = operands[0], node.items[0] or ()
        start = items[x.axis.dim].start % x.length
        cell = x.fixed(start, start + 1, is_late=2 * start >= x.length)
        return self.fixed(node, node.layout, partial(torch.squeeze, dim=x.axis.dim), [cell], "cell")

    def _sliced(self, node: Node, x: Cells, item: Window, is_stretched: bool) -> Value:
        if item.sides[0] is not None:
            refuse(node, WRAPS)
        (before, after), step, size = item.kernel.widths, item.kernel.stride, x.length
        start, stop, dim = -before, max(size + after, -before), x.axis.dim
        every = partial(torch.ops.aten.slice, dim=dim, step=step)
        key, first_cells = repr((x.name, start)), repr((x.name, start, stop))
        grows = is_stretched or 2 * start < size < 2 * stop
        grows = self._known_crops.get(first_cells, self._known_crops.get(key, grows))
        self.crops[key if grows else first_cells] = grows
        if not grows:
            part = x.fixed(start, stop, is_late=2 * start >= size)
            return self.fixed(node, node.layout, every, [part], ("every", step))
        if step == 1:
            return x.cropped(start, stop)
        fields: Any = {"function_for": always(every), "kernel": Kernel(1, step, 1, (0, 0))}
        return self.stage(
            Running, node, x.axis, [x.cropped(start, stop)], ("every", step), **fields
        )

    def _joined(self, node: Node, axis: Axis, operands: list[Any]) -> Cells:
        sizes = [x.shape[axis.dim] if len(x.shape) == len(node.shape) else 0 for x in node.operands]
        running = [index for index, x in enumerate(operands) if isinstance(x, Cells)]
        if len(running) > 1:
            refuse(node, "puts one part of the clip after another")
        if not running:
            running = [sizes.index(max(sizes))]
            operands[running[0]] = self._stretch(node.operands[running[0]], axis)
        x, index = operands[running[0]], running[0]
        if any(each.layout.dtype != node.layout.dtype for each in operands):
            cast = partial(Tensor.to, dtype=node.layout.dtype)
            x = self.stage(Running, node, axis, [x], "cast", function_for=always(cast))
        pieces = [Piece(each, 0, size) for each, size in zip(operands, sizes, strict=True)]
        before, after = pieces[:index], pieces[index + 1 :]
        if any(each.is_late for each in operands[:index]):
            refuse(node, WRAPS)
        return x.between([p for p in before if p.length], [p for p in after if p.length])  # type: ignore[no-any-return]

    def _scanned(self, node: Node, axis: Axis, operands: list[Value]) -> Cells:
        operation = node.operation
        assert operation is not None
        if operation.rule.family == "recurrence":
            whole = of_tensors(operation.function, operation.form, operation.leaves)
            function = partial(_recur, whole, len(operation.made) - 1)
        elif not node.is_further_result:
            function = partial(_accumulate, operation.function, axis.dim, node.layout.dtype)
        else:
            refuse(node, "gives indices along the axis")
        return self.stage(
            Scanned, node, axis, operands, node.settings, function_for=always(function)
        )


def _cut_by(stage: Fixed) -> torch.nn.Module | None:
    """The module that has made a fixed tensor of a running one."""
    while found := [x for x in stage.operands if isinstance(x, Fixed) and not x.is_constant]:
        stage = found[0]
    return stage.module


def _in_training(node: Node) -> str:
    is_training = node.module is not None and node.module.training
    return ". If it does so only in training, call model.eval()" if is_training else ""


def _keeps(item: Item | None) -> bool:
    """True if each cell of the result comes from the operand's cell at its place."""
    if isinstance(item, Resample):
        return item.scale == 1 and not any(item.sides)
    return isinstance(item, Same) or getattr(item, "kernel", None) == _ONE_CELL


def _item_at(items: Sequence[Item] | None, dim: int) -> tuple[int, Item | None]:
    """The axis of an operand that becomes this one, and its item, if a stream can follow that."""
    for axis, item in enumerate(items or ()):
        is_local = isinstance(item, (Window, Spread, Resample, Scan)) or item == Same(dim)
        if is_local and item.dim == dim:  # type: ignore[union-attr]
            return axis, item
    return 0, None


def _regrouped(node: Node, axis: Axis, given: Shape, made: Shape) -> Axis:
    """The axis after a reshape. The same number of cells lie outside it."""
    outer = math.prod(given[: axis.dim]) * axis.outer
    for dim, length in enumerate(made):
        if length > outer or outer % max(length, 1):
            if length % outer:
                break
            return Axis(dim, outer)
        outer //= max(length, 1)
    raise RefusalError(node.module, APART)


def _ramp(first: Any, step: Any, layout: Layout, start: int, stop: int) -> Function:
    cells = first + step * np.arange(start, stop)
    return lambda: torch.tensor(cells, dtype=layout.dtype, device=layout.device)


def _recur(function: Function, count: int, carry: Any, x: Tensor, *others: Tensor) -> Any:
    """The first `count` of the `others` are the initial state."""
    y, *state = function(x, *(carry or map(Tensor.contiguous, others[:count])), *others[count:])
    return y, (*state,)


def _accumulate(scan: Function, dim: int, dtype: torch.dtype, carry: Any, x: Tensor) -> Any:
    """The last result so far stands for all the cells before. Rounded, it would drift or stall."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    wide = torch.promote_types(dtype, torch.float32 if x.is_mps else torch.float64)
    y = scan(torch.cat([*(carry or ()), x.to(dtype).to(wide if is_inexact else dtype)], dim), dim)
    y = y if isinstance(y, Tensor) else y[0]
    last = y.narrow_copy(dim, y.shape[dim] - 1, 1)
    return y.narrow(dim, -x.shape[dim], x.shape[dim]).to(dtype), [last]
