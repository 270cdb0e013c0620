"""What has become of one axis of a model's input, in one of the tensors inside the model.

A network of windows repeats itself: cells that lie one total stride apart in the input are treated
alike. So the input cells that a tensor reads are stated for one such period, whatever the size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from anypad._api.convolution_sizes import Kernel
from anypad._spec.modes.base import Mode, Reduction
from anypad._spec.modes.copying import CIRCULAR, ZEROS
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._types import Pair, Shape, Span
from anypad.nn._layers.boundary import is_plain
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.items import Mix, Read, Reduce, Regroup, Resample, Same, Scan, Spread, Window
from anypad.nn._model.places import Place, Places, regrouped

# For each length that an axis has had in some tensor, its `Track.step` there.
_Spacings: TypeAlias = dict[int, Fraction]


class Taps(NamedTuple):
    """How an operation reads one axis. Its pattern repeats after `ratio.numerator` outputs."""

    ratio: Fraction  # Output cells per input cell.
    reads: Callable[[int], Span]  # The input cells of an output cell.


def _window_taps(kernel: Kernel) -> Taps:
    return Taps(Fraction(1, kernel.stride), lambda j: kernel.cells(j, j + 1))


def _spread_taps(kernel: Kernel, margin: int = 0) -> Taps:
    """The inputs that write to an output cell, or to any within `margin` cells of it."""
    return Taps(Fraction(kernel.stride), lambda j: kernel.windows(j - margin, j + 1 + margin))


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

    def through(self, taps: Taps, length: int) -> "Footprint":
        """The track after an operation with these taps, whose output has this length."""
        inputs = math.lcm(len(self.spans), taps.ratio.denominator)
        step, spans = self.step / taps.ratio, []
        for cell in range(int(inputs * taps.ratio)):
            start, stop = taps.reads(cell)
            low, high = sorted([start, stop - 1])
            first, last = self.span(low)[0], self.span(high)[1]
            if self.for_tiles:
                first = min(first, math.floor(cell * step))
                last = max(last, math.floor(self.size - (length - cell) * step))
            spans.append((first, last))
        return replace(self, length=length, stride=int(inputs * self.step), spans=tuple(spans))

    def blocked(self, reason: str) -> "Footprint":
        """The track with an obstacle to tiling, and an unbounded receptive field."""
        return replace(self, is_bounded=False, obstacle=self.obstacle or reason)

    def lost(self, reason: str) -> "Footprint":
        """The track blocked, in a tensor where the axis can no longer be located."""
        return replace(self.blocked(reason), dim=None)

    def alone(self, shape: Shape, reason: str) -> "Footprint":
        """The track as the only axis in `dim`, or lost if an outer axis shares `dim`.

        Inner cells that are flattened into `dim` then count as finer cells of the axis.
        """
        if self.dim is None or shape[self.dim] == self.length:
            return self
        if shape[self.dim] != self.length * self.inner:
            return self.lost(reason)
        return replace(self.through(_spread_taps(_blocks(self.inner)), shape[self.dim]), inner=1)


def follow(
    graph: Graph, places: Places, dim: int, *, for_tiles: bool = False
) -> dict[Node, Footprint]:
    """Follows one axis of the first input into every tensor that depends on it.

    A further input that has the same spatial axis is followed too.
    """
    size, axis = graph.inputs[0].shape[dim], places.axes(graph.inputs[0]).get(dim)
    start, spacings = Footprint(size, dim, size, for_tiles=for_tiles), {size: Fraction(1)}
    tracks = {graph.inputs[0]: start}
    for node in graph.inputs[1:]:
        for own in [own for own, other in places.axes(node).items() if other == axis]:
            tracks[node] = _stored(start, own, node.shape[own], Fraction(size, node.shape[own]))
    for node in graph.nodes:
        reads = [read for read in node.reads if read.source in tracks]
        old = [tracks[read.source] for read in reads]
        if reads and node.what is not None:
            found = [place for place, other in places.of(reads[0].source).items() if other == axis]
            old[0] = _found_again(old[0], found, spacings)
        if node.is_stored:
            inner = old.pop(0) if reads and reads[0] is node.reads[0] else None
            found = [place for place, other in places.of(node).items() if other == axis]
            tracks[node] = _after_storing(old or [start], inner, found, spacings)
        if node.is_stored or not reads:
            continue
        moved = [_moved(*each, node, spacings) for each in zip(old, reads, strict=True)]
        is_product = any(isinstance(item, Mix) for read in reads for item in read.items)
        track = _joined(moved, node.shape, node.name + ", as attention does," * is_product)
        if track.dim is not None and not _fits(track, node.shape):
            track = track.lost(f"{node.name} changes the axis in a way that anypad cannot follow")
        if any(new.obstacle for new in moved) and _is_culprit(old, reads, node, spacings):
            track = replace(track, culprits=track.culprits | {node.module})
        elif track.obstacle and not track.culprits:
            track = replace(track, culprits=frozenset([node.module]))
        if track.dim is not None:
            spacings[track.length] = track.step
        tracks[node] = track
    return tracks


def _is_culprit(old: list[Footprint], reads: list[Read], node: Node, spacings: _Spacings) -> bool:
    """True if an operation would put an obstacle on tracks that had none yet."""
    clear = [replace(track, obstacle=None) if track.obstacle else track for track in old]
    return any(_moved(*each, node, spacings).obstacle for each in zip(clear, reads, strict=True))


def _fits(track: Footprint, shape: Shape) -> bool:
    cells = track.length * track.inner
    return cells > 0 and shape[track.dim or 0] % cells == 0


def _found_again(track: Footprint, places: list[Place], spacings: _Spacings) -> Footprint:
    """A lost track at the place where its axis is known to lie, so that its strides still count."""
    is_lost = track.dim is None and track.obstacle is not None
    if not (is_lost and places and places[0].length in spacings):
        return track
    dim, length, inner = places[0]
    found = _stored(track, dim, length, spacings[length], track.stride)
    return replace(found, inner=inner)


def _stored(track: Footprint, dim: int, length: int, step: Fraction, stride: int = 1) -> Footprint:
    """The track in a tensor each of whose cells needs only the input at its own place."""
    stride = math.lcm(stride, step.numerator)
    ends = [math.floor(cell * step) for cell in range(int(stride / step))]
    spans = tuple((end, end + math.ceil(step) - 1) for end in ends)
    return replace(track, dim=dim, length=length, inner=1, stride=stride, spans=spans)


def _after_storing(
    inputs: list[Footprint], inner: Footprint | None, places: list[Place], spacings: _Spacings
) -> Footprint:
    """The track of a module's output that is kept whole. Nothing inside the module counts."""
    track = replace(_joined([replace(each, dim=None) for each in inputs], (), ""), shortest=0)
    if inner is not None and inner.dim is not None:
        place, step = Place(inner.dim, inner.length, inner.inner), inner.step
    elif places:  # It was lost, or made from the size alone, as a position embedding is.
        place = places[0]
        step = spacings.get(place.length, Fraction(track.size, place.length))
    else:
        return track
    return replace(_stored(track, place.dim, place.length, step, track.stride), inner=place.inner)


def _moved(track: Footprint, read: Read, node: Node, spacings: _Spacings) -> Footprint:
    """What each kind of item does to a track."""
    if track.dim is None:
        return track
    item, name, given = read.items[track.dim], node.name, read.source.shape
    apart = f"{name} takes the axis apart"
    for mode in [_mode(side) for each in read.items for side in getattr(each, "sides", ())]:
        # Pole reads across the longitudes.
        if track.dim in [a % len(given) for a in mode.other_axes] and not isinstance(
            mode, FaceGrid
        ):
            track = track.blocked(f"{name} has the mode {mode.name!r}, which reads across the axis")
    assert track.dim is not None
    if isinstance(item, Regroup):
        place = Place(track.dim, track.length, track.inner)
        if (new := regrouped(place, item.given, node.shape, item.made)) is None:
            return track.lost(apart)
        if new.length < track.length:
            track = track.through(_window_taps(_blocks(track.length // new.length)), new.length)
        return replace(track, dim=new.dim, inner=new.inner)

    is_kept = item.dim is not None and node.shape[item.dim] == given[track.dim]
    kept, mixes = replace(track, dim=item.dim), f"{name} mixes cells along the whole axis"
    match item:
        case Same(overwritten=0):
            return kept.blocked(f"{name} joins cells from different places")
        case Same(overwritten=int(every)) if every > 1:  # Cells are alike only that far apart.
            kept, blocks = kept.alone(given, apart), _blocks(every)
            coarse = kept.through(_window_taps(blocks), -(-kept.length // every))
            return coarse.through(_spread_taps(blocks), kept.length)
        case Same(is_reversed=False):
            return kept if is_kept else track.lost(mixes)
        case Reduce() if node.key is not None and item.can_merge:
            return replace(kept, is_bounded=False)
        case Mix():
            reason = f"{name} {item.reason}"
            return kept.blocked(reason) if is_kept and not item.is_new else track.lost(reason)
        case Same() | Reduce() | Scan():
            return kept.blocked(mixes)
        case Window(is_joined=True):
            return track.lost(mixes)
        case Window() if is_kept and item.kernel == Kernel(1, 1, 1, (0, 0)):
            return kept
    track = track.alone(given, apart)
    if track.dim is None:
        return track
    return _through_window(replace(track, dim=item.dim), item, node, spacings)


def _through_window(
    track: Footprint, item: Window | Spread | Resample, node: Node, spacings: _Spacings
) -> Footprint:
    name, length = node.name, node.shape[item.dim]
    taps: Taps | None
    if isinstance(item, Resample):
        taps = _resampling_taps(item, track, length, spacings)
    elif isinstance(item, Spread):
        depth = _folded_depth(item, length) if track.for_tiles else 0
        taps = _spread_taps(item.kernel, depth and depth + item.kernel.stride)
    else:
        taps = _window_taps(item.kernel)
    if taps is None:
        return track.lost(f"{name} has windows that change with the size")
    first, last = taps.reads(0), taps.reads(length - 1)
    widths = -min(first[0], first[1] - 1), max(last[0] + 1, last[1]) - track.length
    for side, width in zip(item.sides, widths, strict=True):
        track = _bordered(track, name, _mode(side), width) if width > 0 else track
    track = track.through(taps, length)
    if isinstance(item, Window) and item.has_overhang:
        return _bordered(track, f"the last window of {name}", ZEROS, 1)
    if isinstance(item, Spread) and not all(map(is_plain, item.sides)):
        for side, width in zip(item.sides, item.kernel.widths, strict=True):
            track = _bordered(track, name, _mode(side), width) if width else track
    return track


def _mode(side: Any) -> Mode:
    return ZEROS if is_plain(side) else resolve(side)


def _bordered(track: Footprint, name: str, mode: Mode, width: int) -> Footprint:
    """Updates a track for a layer that reads `width` cells past one end, in `mode`."""
    if mode == CIRCULAR:
        obstacle = track.obstacle
        if obstacle is None and not track.is_whole_period:  # A tile can wrap only the input.
            obstacle = (
                f"{name} wraps {track.length} cells, {track.step} apart, which do not span the "
                f"input's {track.size}. Use a size that the stride divides"
            )
        return replace(track, obstacle=obstacle, wrapped_by=track.wrapped_by or name)
    if mode.is_periodic or isinstance(mode, FaceGrid):
        return replace(track, obstacle=track.obstacle or f"{name} has the mode {mode.name!r}")
    depth = width + mode.shortest_axis + 1 if mode.reads_data else 0
    if isinstance(mode, Reduction) and (depth := mode.depth(track.length)) >= track.length:
        return track.blocked(f"{name} pads with a statistic of the whole axis")
    ends = track.span(depth - 1)[1] + 1, track.size - track.span(track.length - depth)[0]
    shortest = max(track.shortest, *ends) if depth else track.shortest
    return replace(track, closed_by=track.closed_by or name, shortest=shortest)


def _folded_depth(item: Spread, length: int) -> int:
    """How far from a tile's ends a transposed convolution may add its border back in."""
    width, modes = max(item.kernel.widths), [resolve(s) for s in item.sides if not is_plain(s)]
    depths = [
        mode.depth(length) if isinstance(mode, Reduction) else width + mode.shortest_axis
        for mode in modes
        if not mode.is_periodic
    ]
    return max(depths) + width if depths and width else 0


def _resampling_taps(
    item: Resample, track: Footprint, length: int, spacings: _Spacings
) -> Taps | None:
    ratio = item.ratio
    if ratio is None:  # The call gives a size, which is mostly that of a skip.
        ratio = Fraction(length, track.length)
        known = track.step / spacings[length] if length in spacings else None
        if known is not None and abs(track.length * known - length) < 2 * max(known, Fraction(1)):
            ratio = known
        elif min(ratio.numerator, ratio.denominator) > 4:
            ratio = Fraction(round(ratio)) if ratio > 1 else Fraction(1, round(1 / ratio))
    if not ratio or item.method == "bins" or (item.method == "area" and item.scale * ratio != 1):
        return None
    if item.method == "area":
        return Taps(ratio, lambda j: (math.floor(j / ratio), math.ceil((j + 1) / ratio)))
    # Where the scale is not quite the ratio, the samples drift along the axis.
    drift = (item.scale - 1 / ratio) * (length - 1)
    low, high = sorted([item.offset, item.offset + drift])
    if item.method == "nearest":
        slack = int(drift != 0)  # PyTorch rounds such positions in single precision.
        low, high = low - slack, high + slack + 1
        return Taps(ratio, lambda j: (math.floor(j / ratio + low), math.floor(j / ratio + high)))
    low, high = low - item.radius + 1, high + item.radius
    return Taps(ratio, lambda j: (math.floor(j / ratio + low), math.ceil(j / ratio + high)))


def _joined(tracks: Sequence[Footprint], shape: Shape, name: str) -> Footprint:
    """The track of an elementwise result, from the tracks of its operands."""
    if len(tracks) == 1:
        return tracks[0]
    reason = f"{name} joins cells from different places"
    if len({(track.length, track.inner) for track in tracks if track.dim is not None}) > 1:
        tracks = [track.alone(shape, reason) for track in tracks]
    laid = [track for track in tracks if track.dim is not None]
    first, stride = (laid or tracks)[0], math.lcm(*[track.stride for track in tracks])
    alike = [t for t in laid if (t.dim, t.length, t.step) == (first.dim, first.length, first.step)]
    spans = [[track.span(j) for track in alike or [first]] for j in range(int(stride / first.step))]

    def earliest(field: str) -> str | None:
        return next(filter(None, (getattr(track, field) for track in tracks)), None)

    result = replace(
        first,
        stride=stride,
        spans=tuple((min(a for a, _ in each), max(b for _, b in each)) for each in spans),
        is_bounded=all(track.is_bounded for track in tracks),
        obstacle=earliest("obstacle"),
        culprits=frozenset().union(*[track.culprits for track in tracks]),
        wrapped_by=earliest("wrapped_by"),
        closed_by=earliest("closed_by"),
        shortest=max(track.shortest for track in tracks),
    )
    return result if len(alike) == len(laid) else result.lost(reason)
