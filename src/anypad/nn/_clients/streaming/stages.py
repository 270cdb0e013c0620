"""The stages of a pipeline, and the cells that each reads.

A running stage says how many cells it can make from so many, which it reads for them, and with
what function. Its counts are plain arithmetic, so they work on arrays of counts too.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from anypad._api.convolution_sizes import Kernel
from anypad._toolkit import resized
from anypad._types import Shape, Span
from anypad.nn._clients.streaming.functions import ENDLESS
from anypad.nn._clients.streaming.nodes import PureNode, RefusalError
from anypad.nn._model.items import Resample
from anypad.nn._model.recording.expansion import TensorLayout
from anypad.nn._model.recording.forms import Function

Count: TypeAlias = Any  # A whole number, or an array of them.

WRAPS = "wraps the axis, so its first cells wait for the end of the clip"
APART = "takes the axis apart, or flattens it with another"


def smaller(a: Count, b: Count) -> Count:
    """Like `np.minimum`, but a Python integer stays one."""
    return (a + b - abs(a - b)) // 2


def larger(a: Count, b: Count) -> Count:
    return (a + b + abs(a - b)) // 2


def only_if(condition: Count, count: Count) -> Count:
    """Like `np.where(condition, count, 0)`, but a Python integer stays one."""
    return condition * count


class TimeAxis(NamedTuple):
    """The streamed axis lies in a tensor's axis `dim`, which is (outer, cells) flattened."""

    dim: int
    outer: int = 1

    def length(self, shape: Shape) -> int:
        return shape[self.dim] // self.outer

    def shape(self, shape: Shape, length: int) -> Shape:
        return resized(shape, self.dim, self.outer * length)

    def part(self, start: int, stop: int, *, copies: bool = False) -> Function:
        """A function that takes these cells from a tensor."""
        dim, outer, length = self.dim, self.outer, stop - start
        narrow: Function = torch.narrow_copy if copies else torch.narrow
        if outer == 1:
            return lambda x: narrow(x, dim, start, length)
        return lambda x: narrow(self._apart(x), dim + 1, start, length).flatten(dim, dim + 1)

    def join(self, *parts: Tensor) -> Tensor:
        if self.outer == 1:
            return torch.cat(parts, self.dim)
        return torch.cat([*map(self._apart, parts)], self.dim + 1).flatten(self.dim, self.dim + 1)

    def _apart(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, self.dim, (self.outer, -1))


@dataclass(eq=False, kw_only=True)
class Stage:
    name: int  # A hash of all that its cells depend on, except the end of the clip.
    layout: TensorLayout
    module: nn.Module | None
    operands: Sequence["Fixed | Splice"]
    is_late: bool = False  # True if it waits for the end of the clip.


@dataclass(eq=False, kw_only=True)
class Fixed(Stage):
    """A tensor that is made once: from the weights, from the first cells, or from the last."""

    function: Function
    is_constant: bool


class Excerpt(NamedTuple):
    """Consecutive cells of one stage."""

    source: Stage
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def _within(excerpts: Sequence[Excerpt], start: int, stop: int) -> Iterator[Excerpt]:
    """Those that make up a span of these excerpts, laid end to end."""
    for source, first, last in excerpts:
        if max(start, 0) < min(stop, last - first):
            yield Excerpt(source, first + max(start, 0), min(first + stop, last))
        start, stop = start - last + first, stop - last + first


@dataclass(frozen=True)
class Splice:
    """A tensor as excerpts along the axis: a fixed head, a running body and a fixed tail.

    On a short clip a crop may reach into the head. The body then has a negative length.
    """

    layout: TensorLayout
    axis: TimeAxis
    head: tuple[Excerpt, ...] = ()
    body: Excerpt | None = None
    tail: tuple[Excerpt, ...] = ()
    is_late: bool = False  # Without a body: True if its place is counted from the end.

    @cached_property
    def lead(self) -> int:
        """The length of its head."""
        return sum(excerpt.length for excerpt in self.head)

    @cached_property
    def end(self) -> int:
        """Where its tail starts."""
        return self.lead + (self.body.length if self.body else 0)

    @property
    def length(self) -> int:
        return self.end + sum(excerpt.length for excerpt in self.tail)

    @property
    def name(self) -> object:
        """It leaves out all that depends on the end of the clip."""
        body = self.body and (self.body.source.name, self.body.start)
        return [(source.name, start, stop) for source, start, stop in self.head], body

    def excerpts(self, start: int, stop: int, *, ends: bool = True) -> list[Excerpt]:
        """Unless it `ends` as the recorded clip did, the body goes on."""
        if self.body and not ends:
            return [*_within([*self.head, self.body._replace(stop=ENDLESS)], start, stop)]
        early = [*self.head, self.body] if self.body else self.head
        late = _within(self.tail, start - self.end, stop - self.end)
        return [*_within(early, start, min(stop, self.end)), *late]

    def fixed(self, start: int, stop: int, *, is_late: bool) -> "Splice":
        """A span that does not grow with the clip. All its excerpts are its head."""
        layout = self.layout.dense(self.axis.shape(self.layout.shape, stop - start))
        return Splice(layout, self.axis, (*self.excerpts(start, stop),), is_late=is_late)

    def cropped(self, start: int, stop: int) -> "Splice":
        assert self.body is not None
        source, first, _ = self.body
        head = (*_within(self.head, start, self.lead),)
        first, last = first + max(start - self.lead, 0), first + min(stop, self.end) - self.lead
        tail = (*_within(self.tail, start - self.end, stop - self.end),)
        body = Excerpt(source, first, last if head else max(first, last))
        return replace(self, head=head, body=body, tail=tail)

    def between(self, before: Sequence[Excerpt], after: Sequence[Excerpt]) -> "Splice":
        return replace(self, head=(*before, *self.head), tail=(*self.tail, *after))


@dataclass(eq=False, kw_only=True)
class Running(Stage):
    """Each window of its running operands gives `spread` cells. By default, one cell gives one."""

    axis: TimeAxis
    function_for: Callable[[int], Function]  # For so many cells.
    kernel: Kernel = field(default=Kernel(1, 1, 1, (0, 0)))
    spread: int = 1
    # If so, its function takes and returns a further state, which starts as None.
    has_carry = False
    is_periodic = True  # False if its function depends on where in the clip it is.

    @property
    def size(self) -> int:
        return self.axis.length(self.layout.shape)

    @cached_property
    def inputs(self) -> list[Splice]:
        return [each for each in self.operands if isinstance(each, Splice)]

    def rate(self, given: Fraction) -> Fraction:
        """Its cells for each cell of the clip, if each running operand has so many."""
        return given * self.spread / self.kernel.stride

    def count(self, cells: Count) -> Count:
        """How many cells are certain once each running operand has so many."""
        room = cells + self.kernel.widths[0] - self.kernel.span - 1
        windows = larger(room // self.kernel.stride + 1, 0)
        return only_if(cells > 0, windows * self.spread)

    def length(self, cells: Count) -> Count:
        """How many cells it has in all, if each running operand has so many in all."""
        room = cells + sum(self.kernel.widths) - self.kernel.span - 1
        return (room // self.kernel.stride + 1) * self.spread

    def reads(self, start: int, stop: int) -> Span:
        """The cells that these read. The span may pass either end."""
        return self.kernel.cells(start // self.spread, -(-stop // self.spread))

    def function(self, start: int, stop: int, *, is_last: bool) -> Function:
        """It makes these cells from those that they read."""
        return self.function_for(stop - start)


@dataclass(eq=False, kw_only=True)
class Generated(Running):
    """A tensor that has the axis, but none of the clip's values, such as a row of ones."""

    cells_of: Callable[[int, int], Function] | None = None  # If they differ from place to place.

    def __post_init__(self) -> None:
        self.is_periodic = self.cells_of is None

    def function(self, start: int, stop: int, *, is_last: bool) -> Function:
        return self.cells_of(start, stop) if self.cells_of else self.function_for(stop - start)


@dataclass(eq=False, kw_only=True)
class Slid(Running):
    """A pool or a convolution. Padding that has no cells is left to its function."""

    padded: Callable[[int, int], Function]  # For the widths before and after.
    may_overhang: bool

    def function(self, start: int, stop: int, *, is_last: bool) -> Function:
        before = max(-self.reads(start, stop)[0], 0)
        function = self.padded(before, self.kernel.widths[1] if is_last else 0)
        shape = self.axis.shape(self.layout.shape, stop - start)
        return partial(_first_cells, function, shape) if self.may_overhang else function


def _first_cells(function: Function, shape: Shape, *operands: Tensor) -> Tensor:
    """With `ceil_mode`, a pool starts further windows on padding that it takes for data."""
    y: Tensor = function(*operands)
    return y if y.shape == shape else y[(*map(slice, shape),)]


@dataclass(eq=False, kw_only=True)
class Overlapped(Running):
    """Each cell writes a window. What passes the place of the next cell is carried, and added."""

    window: Kernel
    has_carry = True

    def length(self, cells: Count) -> Count:
        return cells * self.spread + max(self.window.span + 1 - self.spread, 0)

    def function(self, start: int, stop: int, *, is_last: bool) -> Function:
        first, last = self.reads(start, stop)
        cells = min(last, self.inputs[0].length) - first if is_last else last - first
        spread, dim, length = self.function_for(cells), self.axis.dim, stop - start
        made = self.window.covered(cells) if cells > 0 else self.window.span + 1 - self.spread
        missing = self.axis.shape(self.layout.shape, max(length - max(made, 0), 0))
        overlap = max(self.window.span + 1 - self.spread, 0)

        def overlapped(
            carry: Tensor | None,
            x: Tensor,
            weight: Tensor | None = None,
            bias: Tensor | None = None,
        ) -> tuple[Tensor, Tensor | None]:
            if cells > 0:
                y = spread(x) if weight is None else spread(x, weight)
                if carry is not None:
                    y.narrow(dim, 0, overlap).add_(carry)
            else:
                y = carry
            carry = y.narrow_copy(dim, length, overlap) if overlap and not is_last else None
            if missing[dim]:
                zeros = x.new_zeros(missing)
                y = zeros if y is None else torch.cat([y, zeros], dim)
            y = y.narrow(dim, 0, length)
            return y if bias is None else y + bias, carry

        return overlapped


@dataclass(eq=False, kw_only=True)
class Resampled(Running):
    """It resizes whole blocks of cells, with a margin, and keeps the middle of the result."""

    item: Resample
    shortfall: int = 0  # 1 if rounding may cost a whole block its last cell.

    def count(self, cells: Count) -> Count:
        whole, item = cells // self.kernel.stride, self.item
        most = whole * self.spread - self.shortfall
        if not item.radius:
            return larger(most, 0)
        unit = math.lcm(item.scale.denominator, (item.offset + item.radius).denominator)
        room = whole * self.kernel.stride * unit - int((item.offset + item.radius) * unit)
        return larger(smaller(room // int(item.scale * unit) + 1, most), 0)

    def length(self, cells: Count) -> Count:
        return (cells * self.spread - self.shortfall) // self.kernel.stride

    def reads(self, start: int, stop: int) -> Span:
        item, block, (first, last) = self.item, self.kernel.stride, super().reads(start, stop)
        if item.radius:
            first = min(first, math.floor(start * item.scale + item.offset - item.radius) + 1)
            last = max(last, math.ceil((stop - 1) * item.scale + item.offset + item.radius))
        return first // block * block, -(-last // block) * block

    def function(self, start: int, stop: int, *, is_last: bool) -> Function:
        first, last = self.reads(start, stop)
        first, last = max(first, 0), min(last, self.inputs[0].length) if is_last else last
        skipped, cells = (n * self.spread // self.kernel.stride for n in (first, last - first))
        resize = self.function_for(cells)
        part = self.axis.part(start - skipped, stop - skipped)
        return lambda x: part(resize(x))


@dataclass(eq=False, kw_only=True)
class Scanned(Running):
    """A recurrence or a running sum."""

    has_carry = True


def block_kernel(ratio: Fraction) -> Kernel:
    """The window of a stage that makes so many cells of each, a whole block at a time."""
    return Kernel(ratio.denominator, ratio.denominator, 1, (0, 0))


Value: TypeAlias = Fixed | Splice  # What a node has become.


class Assembly:
    """Collects the stages of a pipeline, and names each after all that its cells depend on."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._counts: collections.Counter[str] = collections.Counter()

    def _name(
        self, settings: object, operands: Sequence[Value], *, is_constant: bool = False
    ) -> int:
        text = repr((settings, [each.name for each in operands]))
        if not is_constant:  # Twins may differ at the end of the clip.
            self._counts[text] += 1
        return hash((text, self._counts[text]))

    def fixed(
        self,
        node: PureNode,
        layout: TensorLayout,
        function: Function,
        operands: Sequence[Value],
        settings: object,
    ) -> Fixed:
        cells = [each for each in operands if isinstance(each, Splice)]
        sources: list[Stage] = [each for each in operands if isinstance(each, Fixed)]
        sources += [excerpt.source for each in cells for excerpt in each.head]
        is_constant = all(isinstance(x, Fixed) and x.is_constant for x in sources)
        is_late = any(each.is_late for each in cells) or any(x.is_late for x in sources)
        name = self._name((settings, layout.dense(layout.shape)), operands, is_constant=is_constant)
        stage = Fixed(
            name=name,
            layout=layout,
            module=node.module,
            operands=operands,
            function=function,
            is_constant=is_constant,
            is_late=is_late,
        )
        if not is_constant:
            self.stages.append(stage)
        return stage

    def running(
        self,
        kind: type[Running],
        node: PureNode,
        axis: TimeAxis,
        operands: Sequence[Value],
        settings: object,
        shape: Shape | None = None,
        **fields: Any,
    ) -> Splice:
        """Adds a running stage, by default with the node's shape and function."""
        if any(each.is_late for each in operands):
            refuse(node, "uses the clip's last cells all along the axis")
        layout = node.layout if shape is None else node.layout.dense(shape)
        fields.setdefault("function_for", partial(function_at_length, node, axis))
        name = self._name((settings, axis, layout.dense(axis.shape(layout.shape, 0))), operands)
        stage = kind(
            name=name, layout=layout, module=node.module, operands=operands, axis=axis, **fields
        )
        self.stages.append(stage)
        return Splice(layout, axis, body=Excerpt(stage, 0, stage.size))


def refuse(node: PureNode, reason: str) -> NoReturn:
    raise RefusalError(node.module, reason)


def function_at_length(node: PureNode, axis: TimeAxis, cells: int) -> Function:
    return node.resized(axis.shape(node.shape, cells)) if node.resized else node.function


def always(function: Function) -> Callable[..., Function]:
    return lambda *_: function
