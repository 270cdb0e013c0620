"""Follows the streamed axis through a graph, and says what a stream does with each item."""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from anypad._api.convolution_sizes import Kernel
from anypad._api.padding import adjoint_in_layer
from anypad._spec.modes.base import Mode
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._toolkit import resized
from anypad._types import Pair, Shape
from anypad.nn._boundary import has_zero_fill, is_plain, is_zeros
from anypad.nn._model.items import (
    Item,
    Mix,
    Reduce,
    Regroup,
    Resample,
    Same,
    Scan,
    SidePair,
    Spread,
    Window,
)
from anypad.nn._recording.expansion import Layout
from anypad.nn._sliding import Extending, Sliding, is_absent, spatial_axes
from anypad.nn._streaming.calls import (
    ENDLESS,
    Function,
    depth_of,
    function_of,
    modes_of,
    padded_sides,
    with_pairs,
)
from anypad.nn._streaming.graph import Graph, Node, RefusalError, of_tensors
from anypad.nn._streaming.stages import (
    Axis,
    Cells,
    Fixed,
    Overlapped,
    Piece,
    Resampled,
    Running,
    Scanned,
    Slid,
    Source,
    Stage,
    blocks,
)

Value: TypeAlias = Fixed | Cells

_ONE_CELL = Kernel(1, 1, 1, (0, 0))
_MAX_BLOCK = 16  # A resize must repeat after so many cells of its input or of its output.
_WRAPS = "wraps the axis, so its first cells wait for the end of the clip"
_APART = "takes the axis apart, or flattens it with another"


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


def _refuse(node: Node, reason: str) -> NoReturn:
    raise RefusalError(node.module, reason)


class _Builder:
    def __init__(self, known_crops: dict[Any, bool]) -> None:
        self.values: dict[Node, Value] = {}
        self.stages: list[Stage] = []
        self.crops, self._known_crops = dict[Any, bool](), known_crops
        self._stretched: dict[tuple[Node, Axis], Cells] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def _name(self, settings: Any, operands: Sequence[Value], *, is_constant: bool = False) -> int:
        text = repr((settings, [each.name for each in operands]))
        self._counts[text] += not is_constant  # Twins may differ at the end of the clip.
        return hash((text, self._counts[text]))

    def fixed(
        self,
        node: Node,
        layout: Layout,
        function: Function,
        operands: Sequence[Value],
        settings: Any,
    ) -> Fixed:
        cells = [each for each in operands if isinstance(each, Cells)]
        sources = [*operands, *[piece.source for each in cells for piece in each.head]]
        is_constant = all(getattr(x, "is_constant", isinstance(x, Cells)) for x in sources)
        stage = Fixed(
            name=self._name((settings, layout.shape), operands, is_constant=is_constant),
            layout=layout,
            module=node.module,
            operands=operands,
            function=function,
            is_constant=is_constant,
            is_late=any(getattr(x, "is_late", False) for x in sources),
        )
        self.stages += [] if is_constant else [stage]
        return stage

    def stage(
        self,
        kind: type[Running],
        node: Node,
        axis: Axis,
        operands: Sequence[Value],
        settings: Any,
        shape: Shape | None = None,
        **fields: Any,
    ) -> Cells:
        """Adds a running stage, by default with the node's shape and function."""
        if any(each.is_late for each in operands):
            _refuse(node, "uses the clip's last cells all along the axis")
        layout = node.layout if shape is None else node.layout.dense(shape)
        fields.setdefault("function_for", partial(_function_for, node, axis))
        name = self._name((settings, axis, axis.shape(layout.shape, 0)), operands)
        stage = kind(
            name=name, layout=layout, module=node.module, operands=operands, axis=axis, **fields
        )
        self.stages.append(stage)
        return Cells(layout, axis, body=Piece(stage, 0, stage.size))

    def output(self, node: Node) -> Stage:
        x = self.values[node]
        if isinstance(x, Fixed):
            if not x.is_constant:
                raise RefusalError(_cut_by(x), "keeps only some cells from one end of the clip")
            return x
        if x.axis.outer > 1:
            _refuse(node, _APART)
        return _source(
            self.stage(Running, node, x.axis, [x], "output", function_for=_always(_same))
        )

    def add(self, node: Node) -> None:
        if node.is_random:
            _refuse(node, "draws random numbers" + _in_training(node))
        operands = [self.values[each] for each in node.operands]
        running = [(i, x) for i, x in enumerate(operands) if isinstance(x, Cells)]
        if not running:
            self.values[node] = self.fixed(
                node, node.layout, node.function, operands, node.settings
            )
            return
        axes = {self._axis_after(node, i, x) for i, x in running}
        if len(axes) > 1:
            _refuse(node, "joins cells from different places, as attention does")
        axis = axes.pop()
        self.values[node] = (
            self._along(node, axis, operands) if axis else self._cell(node, operands)
        )

    def _axis_after(self, node: Node, index: int, x: Cells) -> Axis | None:
        """Where the axis of one operand lies in the result. None if one cell is picked from it."""
        if node.is_reshape:
            return _regrouped(node, x.axis, node.operands[index].shape, node.shape)
        if (items := node.items[index]) is None:
            _refuse(node, "takes its weights from along the axis")
        match item := items[x.axis.dim]:
            case Reduce():
                _refuse(node, "takes a statistic over the axis" + _in_training(node))
            case Mix(dim=None, start=int()) if x.axis.outer == 1:
                return None
            case Mix() if node.operation and node.operation.rule.family == "recurrence":
                _refuse(node, "runs backwards in time, or gives its state at the end of the clip")
            case Mix():
                name = (
                    node.operation and not item.is_known and f"calls {node.operation.name}, which "
                )
                _refuse(node, f"{name or ''}{item.reason}")
            case Same(is_reversed=True):
                _refuse(node, "reverses the axis")
            case Regroup():
                _refuse(node, _APART)
        if x.axis.outer > 1 and not _keeps(item):
            _refuse(node, _APART)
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
            return self._padded(node, x, node.what)
        if all(_keeps(each) for _, each in running):
            if any(each.length != axis.length(node.shape) for each, _ in running):
                _refuse(node, "joins cells from different places")
            if not (isinstance(node.what, Sliding) and isinstance(item, (Window, Spread))):
                self._check_modes(node, x, getattr(node.what, "sides", None) or ())
                return self.stage(Running, node, axis, operands, node.settings)
        match item:
            case Window() if node.is_move:
                return self._sliced(node, x, item, is_stretched)
            case Window() if isinstance(node.what, Sliding):
                return self._slid(node, axis, operands, item)
            case Window():
                return self.stage(Running, node, axis, operands, node.settings, kernel=item.kernel)
            case Spread():
                return self._spread(node, axis, operands, item)
            case Resample():
                return self._resampled(node, x, item)
            case _:
                return self._scanned(node, axis, operands)

    def _source(self, node: Node, axis: Axis, operands: list[Value]) -> Cells:
        operation = node.operation
        if node.resized and node.what is None:
            return self.stage(Source, node, axis, operands, node.settings)
        if operation and operation.rule.is_ramp and axis.outer == 1:
            bound = operation.bound(operation.leaves)
            ramp = partial(_ramp, bound.get("start", 0), bound.get("step", 1), node.layout)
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
        start = items[x.axis.dim].start % x.length  # type: ignore[union-attr]
        cell = x.fixed(start, start + 1, is_late=2 * start >= x.length)
        return self.fixed(node, node.layout, partial(torch.squeeze, dim=x.axis.dim), [cell], "cell")

    def _sliced(self, node: Node, x: Cells, item: Window, is_stretched: bool) -> Value:
        if item.sides[0] is not None:
            _refuse(node, _WRAPS)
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
        # A slice's item ends at the last cell that it takes, so it does not tell where the crop is.
        cells = x.cropped(start, stop)
        fields = {"function_for": _always(every), "kernel": Kernel(1, step, 1, (0, 0))}
        return self.stage(Running, node, x.axis, [cells], ("every", step), **fields)

    def _joined(self, node: Node, axis: Axis, operands: list[Any]) -> Cells:
        sizes = [x.shape[axis.dim] if len(x.shape) == len(node.shape) else 0 for x in node.operands]
        running = [index for index, x in enumerate(operands) if isinstance(x, Cells)]
        if len(running) > 1:
            _refuse(node, "puts one part of the clip after another")
        if not running:
            running = [sizes.index(max(sizes))]
            operands[running[0]] = self._stretch(node.operands[running[0]], axis)
        x, index = operands[running[0]], running[0]
        if any(each.layout.dtype != node.layout.dtype for each in operands):
            cast = partial(Tensor.to, dtype=node.layout.dtype)
            x = self.stage(Running, node, axis, [x], "cast", function_for=_always(cast))
        pieces = [Piece(each, 0, size) for each, size in zip(operands, sizes, strict=True)]
        before, after = pieces[:index], pieces[index + 1 :]
        if any(each.is_late for each in operands[:index]):
            _refuse(node, _WRAPS)
        return x.between([p for p in before if p.length], [p for p in after if p.length])  # type: ignore[no-any-return]

    def _check_modes(self, node: Node, x: Cells, sides: Sequence[SidePair]) -> None:
        for mode in [resolve(side) for pair in sides for side in pair if not is_plain(side)]:
            if x.axis.dim in [axis % len(x.layout.shape) for axis in mode.other_axes]:
                _refuse(node, f"has the mode {mode.name!r}, which reads across the axis")

    def _bordered(
        self,
        node: Node,
        x: Cells,
        what: Extending,
        function: Callable[[Extending], Function],
        sign: int,
    ) -> Cells:
        """A pad, or with a `sign` of -1 its adjoint. Each end is a call on the cells near it."""
        self._check_modes(node, x, what.sides)
        dim, size = x.axis.dim, x.length
        own = dim - len(x.layout.shape) + what.rank

        def call(pair: Pair, length: int) -> tuple[Extending, Shape]:
            pairs = [*resized((*what.pairs,), own, pair)]
            grown = [*[0] * (dim - own), *[sign * sum(each) for each in pairs]]
            shape = [
                a + b for a, b in zip(x.axis.shape(x.layout.shape, length), grown, strict=True)
            ]
            return Extending(pairs, padded_sides(pairs, what.sides)), (*shape,)

        inner, shape = call((0, 0), size)
        body, ends, kept = x, list[list[Piece]](), [0, size]
        if any(map(any, inner.pairs)):
            others = _always(function(inner))
            body = self.stage(Running, node, x.axis, [x], (inner, sign), shape, function_for=others)
        for is_after in (False, True) if own >= 0 else ():
            width, mode = max(what.pairs[own][is_after], 0), resolve(what.sides[own][is_after])
            ends.append([])
            if not width:
                continue
            depth = self._depth(node, x, mode, width)
            taken = min(depth + width * (sign < 0), size)
            start = size - taken if is_after else 0
            end, shape = call((0, width) if is_after else (width, 0), taken)
            cells = x.fixed(start, start + taken, is_late=is_after and depth > 0)
            stage = self.fixed(node, node.layout.dense(shape), function(end), [cells], (end, sign))
            new = width if sign > 0 else depth
            first = shape[dim] - new if is_after else 0
            ends[-1] = [Piece(stage, first, first + new)] if new else []
            kept[is_after] += (-taken if is_after else taken) * (sign < 0)
        if kept[0] > kept[1]:
            _refuse(node, "folds both its borders into the same cells")
        return body.cropped(*kept).between(*ends)

    def _depth(self, node: Node, x: Cells, mode: Mode, width: int) -> int:
        if x.axis.outer > 1:
            _refuse(node, _APART)
        if mode.is_periodic or isinstance(mode, FaceGrid):
            _refuse(node, _WRAPS)
        if (depth := depth_of(mode, width)) >= ENDLESS:
            _refuse(node, "pads with a statistic of the whole axis")
        return depth

    def _padded(self, node: Node, x: Cells, what: Extending) -> Cells:
        y = self._bordered(node, x, what, function_of, 1)
        before, after = what.pairs[x.axis.dim - len(x.layout.shape)]
        return y.cropped(max(-before, 0), y.length + min(after, 0))

    def _slid(self, node: Node, axis: Axis, operands: list[Any], item: Window) -> Cells:
        what, x = node.what, operands[0]
        own = x.axis.dim - len(x.layout.shape) + what.rank
        if what.kind in ("norm", "stft"):  # These have no padding.
            settings, padded = node.settings, _always(node.function)
        else:
            pairs = what.pairs(what.windows, what.sizes(x.layout))
            present, modes, absent = what.edges(pairs)
            sides = [(each.before, each.after) for each in modes]
            # The order of the axes shows in the corners, unless zeros stay zeros.
            others = [side for pair in resized((*sides,), own) for side in pair]
            if all(map(is_zeros, others)) and all(has_zero_fill(resolve(s)) for s in sides[own]):
                present = [pair if a == own else (0, 0) for a, pair in enumerate(present)]
                absent = [*resized((*pairs,), own, absent[own])]
            x = self._padded(node, x, Extending(present, sides))
            what = replace(with_pairs(what, absent), pads_overhang=False)

            def widths(before: int, after: int) -> Sliding:
                found = replace(what, sides=node.what.sides)
                return with_pairs(found, resized((*absent,), own, (before, after)))

            item = replace(item, kernel=what.windows[own])
            settings = widths(item.kernel.widths[0], 0)
            padded = lambda *pair: function_of(widths(*pair))  # noqa: E731
        fields = {"kernel": item.kernel, "padded": padded, "may_overhang": what.ceil_mode}
        return self.stage(Slid, node, axis, [x, *operands[1:]], settings, **fields)

    def _spread(self, node: Node, axis: Axis, operands: list[Any], item: Spread) -> Cells:
        what, x, kernel, dim = node.what, operands[0], item.kernel, axis.dim
        if what is None:
            return self.stage(Running, node, axis, operands, node.settings, spread=kernel.stride)
        self._check_modes(node, x, what.sides)
        own, (before, after) = dim - len(node.shape) + what.rank, kernel.widths
        folds = not all(map(is_plain, item.sides))
        pairs, shape = [window.widths for window in what.windows], node.shape
        inner = with_pairs(what, resized((*pairs,), own, (0, 0)))
        if what.kind == "transposed":
            inner = replace(inner, output_padding=resized((*what.output_padding,), own, 0))

        def spread(cells: int) -> Function:
            size = axis.shape(shape, kernel.covered(cells))[-what.rank :]
            return function_of(replace(inner, output_size=size) if what.kind == "fold" else inner)

        bias = [
            self.fixed(node, each.layout.dense(column), _reshape(column), [each], "a column")
            for each in operands[2:]
            for column in [(*each.layout.shape, *[1] * what.rank)]
        ]
        needed = before + shape[dim] + after
        y = self.stage(
            Overlapped,
            node,
            axis,
            [*operands[:2], *([] if folds else bias)],
            replace(inner, output_size=None),
            axis.shape(shape, max(needed, x.length * kernel.stride)),
            function_for=spread,
            window=kernel,
            spread=kernel.stride,
        )
        if not folds:
            return y.cropped(before, before + shape[dim])
        padded = Extending([*resized(((0, 0),) * what.rank, own, kernel.widths)], what.sides)
        sides = [tuple("zeros" if is_absent(s) else s for s in pair) for pair in padded.sides]
        y = self._bordered(node, y.cropped(0, needed), replace(padded, sides=sides), _adjoint, -1)
        add = _always(torch.add)
        return self.stage(Running, node, axis, [y, *bias], "bias", function_for=add) if bias else y

    def _resampled(self, node: Node, x: Cells, item: Resample) -> Cells:
        length, ratio = node.shape[item.dim], 1 / (item.scale or Fraction(ENDLESS))
        if any(item.sides):
            _refuse(node, _WRAPS)
        if item.method == "nearest" and (length + 1) % x.length == 0 and not item.ratio:
            if not item.offset and length > x.length > 1:
                ratio = Fraction(
                    length + 1, x.length
                )  # One cell short of that takes the same cells.
        is_aligned = item.radius and item.offset != item.scale / 2 - Fraction(1, 2)
        is_regular = min(ratio.numerator, ratio.denominator) <= _MAX_BLOCK
        if item.method == "bins" or is_aligned or not is_regular:
            _refuse(
                node,
                "resizes the axis by no fixed ratio, so its samples move with the clip's length. "
                "A scale_factor without align_corners would keep them in place",
            )
        if item.method == "nearest" and not _rounds_alike(ratio, item.offset):
            _refuse(
                node, f"resizes by {ratio}, where PyTorch's rounding takes other cells now and then"
            )
        item, shape = (
            replace(item, scale=1 / ratio),
            x.axis.shape(node.shape, int(x.length * ratio)),
        )
        y = self.stage(
            Resampled, node, x.axis, [x], (node.settings, ratio), shape, item=item, **blocks(ratio)
        )
        return y.cropped(0, length)

    def _scanned(self, node: Node, axis: Axis, operands: list[Value]) -> Cells:
        operation = node.operation
        assert operation is not None
        if operation.rule.family == "recurrence":
            whole = of_tensors(operation.function, operation.form, operation.leaves)
            function = partial(_recur, whole, len(operation.made) - 1)
        elif node.layout.dtype == operation.made[0].layout.dtype and node.settings.endswith("0"):
            function = partial(_accumulate, node.function, axis.dim)
        else:
            _refuse(node, "gives indices along the axis")
        return self.stage(
            Scanned, node, axis, operands, node.settings, function_for=_always(function)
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
    _refuse(node, _APART)


def _rounds_alike(ratio: Fraction, offset: Fraction) -> bool:
    """PyTorch finds the nearest cell in single precision. For a ratio such as 41, that shows."""
    outputs = np.arange(min(1024 * ratio.numerator, 1 << 20))
    found = ((outputs + 0.5 * bool(offset)).astype("f") * np.float32(1 / ratio)).astype(int)
    exact = (2 * outputs + bool(offset)) * ratio.denominator // (2 * ratio.numerator)
    return bool((found == exact).all())


def _function_for(node: Node, axis: Axis, cells: int) -> Function:
    return node.resized(axis.shape(node.shape, cells)) if node.resized else node.function


def _always(function: Function) -> Callable[..., Function]:
    return lambda *_: function


def _same(x: Tensor) -> Tensor:
    return x


def _reshape(shape: Shape) -> Function:
    return lambda x: x.reshape(shape)


def _adjoint(what: Extending) -> Function:
    axes = spatial_axes(what.rank)
    return lambda x: adjoint_in_layer(x, what.pairs, modes_of(what.sides), axes=axes)


def _ramp(first: Any, step: Any, layout: Layout, start: int, stop: int) -> Function:
    cells = first + step * np.arange(start, stop)
    return lambda: torch.tensor(cells, dtype=layout.dtype, device=layout.device)


def _recur(function: Function, count: int, carry: Any, x: Tensor, *others: Tensor) -> Any:
    """The first `count` of the `others` are the initial state."""
    y, *state = function(x, *(carry or map(Tensor.contiguous, others[:count])), *others[count:])
    return y, (*state,)


def _accumulate(function: Function, dim: int, carry: Tensor | None, x: Tensor) -> Any:
    """The last result so far stands for all the cells before."""
    if carry is None:
        y = function(x)
    else:
        y = function(torch.cat([carry, x], dim)).narrow(dim, 1, x.shape[dim])
    return y, y.narrow_copy(dim, y.shape[dim] - 1, 1)
