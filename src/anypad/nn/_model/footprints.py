"""What has become of one axis of a model's input, in one of the tensors inside the model.

A network of windows repeats itself: cells that lie one total stride apart in the input are treated
alike. So the input cells that a tensor reads are stated for one such period, whatever the size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from anypad._api.convolution_sizes import Kernel
from anypad._spec.modes.base import Mode, Reduction
from anypad._spec.modes.copying import CIRCULAR, ZEROS
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._types import Pair, Shape, Span
from anypad.nn._layers.boundary import Side, is_plain
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.items import (
    Mix,
    Reduce,
    Regroup,
    Resample,
    Same,
    Scan,
    Spread,
    TensorRead,
    Window,
)
from anypad.nn._model.places import Place, Places, regrouped

# For each length that an axis has had in some tensor, its `Footprint.step` there.
_Spacings: TypeAlias = dict[int, Fraction]


class _Pattern(NamedTuple):
    """How an operation reads one axis. Its pattern repeats after `ratio.numerator` outputs."""

    ratio: Fraction  # Output cells per input cell.
    reads: Callable[[int], Span]  # The input cells of an output cell.


def _window_pattern(kernel: Kernel) -> _Pattern:
    return _Pattern(Fraction(1, kernel.stride), lambda j: kernel.cells(j, j + 1))


def _spread_pattern(kernel: Kernel, margin: int = 0) -> _Pattern:
    """The inputs that write to an output cell, or to any within `margin` cells of it."""
    return _Pattern(Fraction(kernel.stride), lambda j: kernel.windows(j - margin, j + 1 + margin))


def _blocks(count: int) -> Kernel:
    return Kernel(count, count, 1, (0, 0))


@dataclass(frozen=True)
class Footprint:
    """Where one axis of the input lies in a tensor, and the receptive field of each cell on it.

    The axis lies in the tensor's axis `dim`, which is (outer, length, inner) flattened.

    `dim` is None where the tensor no longer has the axis. With no obstacle, the tensor then holds
    statistics over it, and is the same in every tile.
    """

    size: int  # The input's length.
    dim: int | None
    length: int
    inner: int = 1
    stride: int = 1  # The period, in cells of the input.
    spans: tuple[Pair, ...] = ((0, 0),)  # The first and last input cell that each cell reads.
    is_bounded: bool = True  # False if a cell also reads far beyond its span, as by a statistic.
    obstacle: str | None = None  # Why tiles would not give the same values.
    culprits: frozenset[str] = frozenset()  # The modules that have put obstacles on it.
    wrapped_by: str | None = None  # The first layer that wraps the axis.
    closed_by: str | None = None  # The first layer that gives it any other boundary.
    shortest: int = 0  # The input cells that a tile at the border needs for the layers' padding.
    for_tiles: bool = False  # If True, a span also covers the input a tile needs to have the cell.

    @property
    def step(self) -> Fraction:
        """The distance between two neighbouring cells of the tensor, in input cells."""
        return Fraction(self.stride, len(self.spans))

    @property
    def is_whole_period(self) -> bool:
        return self.length * self.step == self.size

    @property
    def reach(self) -> Pair:
        """How many input cells the cells of one period read before and after that period."""
        return max(0, -self.spans[0][0]), max(0, self.spans[-1][1] + 1 - self.stride)

    def span(self, cell: int) -> Pair:
        """The first and last input cell that one cell reads: its receptive field."""
        periods, phase = divmod(cell, len(self.spans))
        first, last = self.spans[phase]
        return first + periods * self.stride, last + periods * self.stride

    def through(self, pattern: _Pattern, length: int) -> "Footprint":
        """The footprint after an operation with this pattern, whose output has this length."""
        inputs = math.lcm(len(self.spans), pattern.ratio.denominator)
        step, spans = self.step / pattern.ratio, []
        for cell in range(int(inputs * pattern.ratio)):
            start, stop = pattern.reads(cell)
            low, high = sorted([start, stop - 1])
            first, last = self.span(low)[0], self.span(high)[1]
            if self.for_tiles:
                first = min(first, math.floor(cell * step))
                last = max(last, math.floor(self.size - (length - cell) * step))
            spans.append((first, last))
        return replace(self, length=length, stride=int(inputs * self.step), spans=tuple(spans))

    def blocked(self, reason: str) -> "Footprint":
        """The footprint with an obstacle to tiling, and an unbounded receptive field."""
        return replace(self, is_bounded=False, obstacle=self.obstacle or reason)

    def lost(self, reason: str) -> "Footprint":
        """The footprint blocked, in a tensor where the axis can no longer be located."""
        return replace(self.blocked(reason), dim=None)

    def alone(self, shape: Shape, reason: str) -> "Footprint":
        """The footprint as the only axis in `dim`, or lost if an outer axis shares `dim`.

        Inner cells that are flattened into `dim` then count as finer cells of the axis.
        """
        if self.dim is None or shape[self.dim] == self.length:
            return self
        if shape[self.dim] != self.length * self.inner:
            return self.lost(reason)
        return replace(self.through(_spread_pattern(_blocks(self.inner)), shape[self.dim]), inner=1)


def follow(
    graph: Graph, places: Places, dim: int, *, for_tiles: bool = False
) -> dict[Node, Footprint]:
    """Follows one axis of the first input into every tensor that depends on it.

    A further input that has the same spatial axis is followed too.
    """
    size, axis = graph.inputs[0].shape[dim], places.axes(graph.inputs[0]).get(dim)
    start, spacings = Footprint(size, dim, size, for_tiles=for_tiles), {size: Fraction(1)}
    footprints = {graph.inputs[0]: start}
    for node in graph.inputs[1:]:
        for own in [own for own, other in places.axes(node).items() if other == axis]:
            footprints[node] = _stored(start, own, node.shape[own], Fraction(size, node.shape[own]))
    for node in graph.nodes:
        reads = [read for read in node.reads if read.source in footprints]
        old = [footprints[read.source] for read in reads]
        if reads and node.what is not None:
            found = [place for place, other in places.of(reads[0].source).items() if other == axis]
            old[0] = _found_again(old[0], found, spacings)
        if node.is_stored:
            inner = old.pop(0) if reads and reads[0] is node.reads[0] else None
            found = [place for place, other in places.of(node).items() if other == axis]
            footprints[node] = _after_storing(old or [start], inner, found, spacings)
        if node.is_stored or not reads:
            continue
        moved = [_moved(*each, node, spacings) for each in zip(old, reads, strict=True)]
        is_product = any(isinstance(item, Mix) for read in reads for item in read.items)
        name = f"{node.name}, as attention does," if is_product else node.name
        footprint = _joined(moved, node.shape, name)
        if footprint.dim is not None and not _fits(footprint, node.shape):
            footprint = footprint.lost(
                f"{node.name} changes the axis in a way that anypad cannot follow"
            )
        if any(new.obstacle for new in moved) and _is_culprit(old, reads, node, spacings):
            footprint = replace(footprint, culprits=footprint.culprits | {node.module})
        elif footprint.obstacle and not footprint.culprits:
            footprint = replace(footprint, culprits=frozenset([node.module]))
        if footprint.dim is not None:
            spacings[footprint.length] = footprint.step
        footprints[node] = footprint
    return footprints


def _is_culprit(
    old: list[Footprint], reads: list[TensorRead], node: Node, spacings: _Spacings
) -> bool:
    """True if an operation would put an obstacle on footprints that had none yet."""
    clear = [
        replace(footprint, obstacle=None) if footprint.obstacle else footprint for footprint in old
    ]
    return any(_moved(*each, node, spacings).obstacle for each in zip(clear, reads, strict=True))


def _fits(footprint: Footprint, shape: Shape) -> bool:
    cells = footprint.length * footprint.inner
    return cells > 0 and shape[footprint.dim or 0] % cells == 0


def _found_again(footprint: Footprint, places: list[Place], spacings: _Spacings) -> Footprint:
    """A lost footprint where its axis is known to lie, so that its strides still count."""
    is_lost = footprint.dim is None and footprint.obstacle is not None
    if not (is_lost and places and places[0].length in spacings):
        return footprint
    dim, length, inner = places[0]
    found = _stored(footprint, dim, length, spacings[length], footprint.stride)
    return replace(found, inner=inner)


def _stored(
    footprint: Footprint, dim: int, length: int, step: Fraction, stride: int = 1
) -> Footprint:
    """The footprint in a tensor each of whose cells needs only the input at its own place."""
    stride = math.lcm(stride, step.numerator)
    ends = [math.floor(cell * step) for cell in range(int(stride / step))]
    spans = tuple((end, end + math.ceil(step) - 1) for end in ends)
    return replace(footprint, dim=dim, length=length, inner=1, stride=stride, spans=spans)


def _after_storing(
    inputs: list[Footprint], inner: Footprint | None, places: list[Place], spacings: _Spacings
) -> Footprint:
    """The footprint of a module's output that is kept whole. Nothing inside the module counts."""
    footprint = replace(_joined([replace(each, dim=None) for each in inputs], (), ""), shortest=0)
    if inner is not None and inner.dim is not None:
        place, step = Place(inner.dim, inner.length, inner.inner), inner.step
    elif places:  # It was lost, or made from the size alone, as a position embedding is.
        place = places[0]
        step = spacings.get(place.length, Fraction(footprint.size, place.length))
    else:
        return footprint
    return replace(
        _stored(footprint, place.dim, place.length, step, footprint.stride), inner=place.inner
    )


def _moved(footprint: Footprint, read: TensorRead, node: Node, spacings: _Spacings) -> Footprint:
    """What each kind of item does to a footprint."""
    if footprint.dim is None:
        return footprint
    item, name, given = read.items[footprint.dim], node.name, read.source.shape
    apart = f"{name} takes the axis apart"
    for mode in [_mode(side) for each in read.items for side in getattr(each, "sides", ())]:
        # Pole reads across the longitudes.
        if footprint.dim in [a % len(given) for a in mode.other_axes] and not isinstance(
            mode, FaceGrid
        ):
            footprint = footprint.blocked(
                f"{name} has the mode {mode.name!r}, which reads across the axis"
            )
    assert footprint.dim is not None
    if isinstance(item, Regroup):
        place = Place(footprint.dim, footprint.length, footprint.inner)
        if (new := regrouped(place, item.given, node.shape, item.made)) is None:
            return footprint.lost(apart)
        if new.length < footprint.length:
            footprint = footprint.through(
                _window_pattern(_blocks(footprint.length // new.length)), new.length
            )
        return replace(footprint, dim=new.dim, inner=new.inner)

    is_kept = item.dim is not None and node.shape[item.dim] == given[footprint.dim]
    kept, mixes = replace(footprint, dim=item.dim), f"{name} mixes cells along the whole axis"
    match item:
        case Same(overwritten=0):
            return kept.blocked(f"{name} joins cells from different places")
        case Same(overwritten=int(every)) if every > 1:  # Cells are alike only that far apart.
            kept, blocks = kept.alone(given, apart), _blocks(every)
            coarse = kept.through(_window_pattern(blocks), -(-kept.length // every))
            return coarse.through(_spread_pattern(blocks), kept.length)
        case Same(is_reversed=False):
            return kept if is_kept else footprint.lost(mixes)
        case Reduce() if node.key is not None and item.can_merge:
            return replace(kept, is_bounded=False)
        case Mix():
            reason = f"{name} {item.reason}"
            return kept.blocked(reason) if is_kept and not item.is_new else footprint.lost(reason)
        case Same() | Reduce() | Scan():
            return kept.blocked(mixes)
        case Window(is_joined=True):
            return footprint.lost(mixes)
        case Window() if is_kept and item.kernel == Kernel(1, 1, 1, (0, 0)):
            return kept
    footprint = footprint.alone(given, apart)
    if footprint.dim is None:
        return footprint
    return _through_window(replace(footprint, dim=item.dim), item, node, spacings)


def _through_window(
    footprint: Footprint, item: Window | Spread | Resample, node: Node, spacings: _Spacings
) -> Footprint:
    name, length = node.name, node.shape[item.dim]
    pattern: _Pattern | None
    if isinstance(item, Resample):
        pattern = _resampling_pattern(item, footprint, length, spacings)
    elif isinstance(item, Spread):
        depth = _folded_depth(item, length) if footprint.for_tiles else 0
        pattern = _spread_pattern(item.kernel, depth and depth + item.kernel.stride)
    else:
        pattern = _window_pattern(item.kernel)
    if pattern is None:
        return footprint.lost(f"{name} has windows that change with the size")
    first, last = pattern.reads(0), pattern.reads(length - 1)
    widths = -min(first[0], first[1] - 1), max(last[0] + 1, last[1]) - footprint.length
    for side, width in zip(item.sides, widths, strict=True):
        footprint = _bordered(footprint, name, _mode(side), width) if width > 0 else footprint
    footprint = footprint.through(pattern, length)
    if isinstance(item, Window) and item.has_overhang:
        return _bordered(footprint, f"the last window of {name}", ZEROS, 1)
    if isinstance(item, Spread) and not all(map(is_plain, item.sides)):
        for side, width in zip(item.sides, item.kernel.widths, strict=True):
            footprint = _bordered(footprint, name, _mode(side), width) if width else footprint
    return footprint


def _mode(side: Side) -> Mode:
    return ZEROS if is_plain(side) else resolve(side)


def _bordered(footprint: Footprint, name: str, mode: Mode, width: int) -> Footprint:
    """Updates a footprint for a layer that reads `width` cells past one end, in `mode`."""
    if mode == CIRCULAR:
        obstacle = footprint.obstacle
        if obstacle is None and not footprint.is_whole_period:  # Tiles wrap only the input.
            obstacle = (
                f"{name} wraps {footprint.length} cells, {footprint.step} apart, which do not "
                f"span the input's {footprint.size}. Use a size that the stride divides"
            )
        return replace(footprint, obstacle=obstacle, wrapped_by=footprint.wrapped_by or name)
    if mode.is_periodic or isinstance(mode, FaceGrid):
        return replace(
            footprint, obstacle=footprint.obstacle or f"{name} has the mode {mode.name!r}"
        )
    depth = width + mode.shortest_axis + 1 if mode.reads_data else 0
    if isinstance(mode, Reduction) and (depth := mode.depth(footprint.length)) >= footprint.length:
        return footprint.blocked(f"{name} pads with a statistic of the whole axis")
    ends = (
        footprint.span(depth - 1)[1] + 1,
        footprint.size - footprint.span(footprint.length - depth)[0],
    )
    shortest = max(footprint.shortest, *ends) if depth else footprint.shortest
    return replace(footprint, closed_by=footprint.closed_by or name, shortest=shortest)


def _folded_depth(item: Spread, length: int) -> int:
    """How far from a tile's ends a transposed convolution may add its border back in."""
    width, modes = max(item.kernel.widths), [resolve(s) for s in item.sides if not is_plain(s)]
    depths = [
        mode.depth(length) if isinstance(mode, Reduction) else width + mode.shortest_axis
        for mode in modes
        if not mode.is_periodic
    ]
    return max(depths) + width if depths and width else 0


def _resampling_pattern(
    item: Resample, footprint: Footprint, length: int, spacings: _Spacings
) -> _Pattern | None:
    ratio = item.ratio
    if ratio is None:  # The call gives a size, which is mostly that of a skip.
        ratio = Fraction(length, footprint.length)
        known = footprint.step / spacings[length] if length in spacings else None
        if known is not None and abs(footprint.length * known - length) < 2 * max(
            known, Fraction(1)
        ):
            ratio = known
        elif min(ratio.numerator, ratio.denominator) > 4:
            ratio = Fraction(round(ratio)) if ratio > 1 else Fraction(1, round(1 / ratio))
    if not ratio or item.method == "bins" or (item.method == "area" and item.scale * ratio != 1):
        return None
    if item.method == "area":
        return _Pattern(ratio, lambda j: (math.floor(j / ratio), math.ceil((j + 1) / ratio)))
    # Where the scale is not quite the ratio, the samples drift along the axis.
    drift = (item.scale - 1 / ratio) * (length - 1)
    low, high = sorted([item.offset, item.offset + drift])
    if item.method == "nearest":
        slack = int(drift != 0)  # PyTorch rounds such positions in single precision.
        low, high = low - slack, high + slack + 1
        return _Pattern(
            ratio, lambda j: (math.floor(j / ratio + low), math.floor(j / ratio + high))
        )
    low, high = low - item.radius + 1, high + item.radius
    return _Pattern(ratio, lambda j: (math.floor(j / ratio + low), math.ceil(j / ratio + high)))


def _joined(footprints: Sequence[Footprint], shape: Shape, name: str) -> Footprint:
    """The footprint of an elementwise result, from the footprints of its operands."""
    if len(footprints) == 1:
        return footprints[0]
    reason = f"{name} joins cells from different places"
    if (
        len(
            {
                (footprint.length, footprint.inner)
                for footprint in footprints
                if footprint.dim is not None
            }
        )
        > 1
    ):
        footprints = [footprint.alone(shape, reason) for footprint in footprints]
    laid = [footprint for footprint in footprints if footprint.dim is not None]
    first, stride = (
        (laid or footprints)[0],
        math.lcm(*[footprint.stride for footprint in footprints]),
    )
    alike = [t for t in laid if (t.dim, t.length, t.step) == (first.dim, first.length, first.step)]
    spans = [
        [footprint.span(j) for footprint in alike or [first]]
        for j in range(int(stride / first.step))
    ]

    def earliest(field: str) -> str | None:
        return next(filter(None, (getattr(footprint, field) for footprint in footprints)), None)

    result = replace(
        first,
        stride=stride,
        spans=tuple((min(a for a, _ in each), max(b for _, b in each)) for each in spans),
        is_bounded=all(footprint.is_bounded for footprint in footprints),
        obstacle=earliest("obstacle"),
        culprits=frozenset().union(*[footprint.culprits for footprint in footprints]),
        wrapped_by=earliest("wrapped_by"),
        closed_by=earliest("closed_by"),
        shortest=max(footprint.shortest for footprint in footprints),
    )
    return result if len(alike) == len(laid) else result.lost(reason)
