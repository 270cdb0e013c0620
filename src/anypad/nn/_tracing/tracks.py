"""What has become of one axis of a model's input, in one of the tensors inside the model.

A network of windows repeats itself: cells that lie one total stride apart in the input are treated
alike. So the input cells that a tensor reads are stated for one such period, whatever the size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from anypad._types import Pair, Shape


class Taps(NamedTuple):
    """How an operation reads one axis. Its pattern repeats after `ratio.numerator` outputs."""

    ratio: Fraction  # Output cells per input cell.
    reads: Callable[[int], Pair]  # The first and last input cell of an output cell.


def window_taps(stride: int, start: int, span: int) -> Taps:
    return Taps(Fraction(1, stride), lambda j: (j * stride + start, j * stride + start + span))


def repeating_taps(count: int) -> Taps:
    return Taps(Fraction(count), lambda j: (j // count, j // count))


@dataclass(frozen=True)
class Track:
    """Where one axis of the input lies in a tensor, and the receptive field of each cell on it.

    The axis lies in the tensor's axis `dim`, which is (outer, length, inner) flattened.

    `dim` is None where the tensor no longer has the axis. With no obstacle, the tensor then holds
    statistics over it, and is the same in every tile.
    """

    size: int  # The input's length.
    home: int  # The input's axis, counted from the end.
    dim: int | None
    length: int
    inner: int = 1
    stride: int = 1  # The period, in cells of the input.
    spans: tuple[Pair, ...] = ((0, 0),)  # The first and last input cell that each cell reads.
    is_bounded: bool = True  # False if a cell also reads far beyond its span, as by a statistic.
    obstacle: str | None = None  # Why tiles would not give the same values.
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

    def through(self, taps: Taps, length: int) -> "Track":
        """The track after an operation with these taps, whose output has this length."""
        inputs = math.lcm(len(self.spans), taps.ratio.denominator)
        step, spans = self.step / taps.ratio, []
        for cell in range(int(inputs * taps.ratio)):
            low, high = sorted(taps.reads(cell))
            first, last = self.span(low)[0], self.span(high)[1]
            if self.for_tiles:
                first = min(first, math.floor(cell * step))
                last = max(last, math.floor(self.size - (length - cell) * step))
            spans.append((first, last))
        return replace(self, length=length, stride=int(inputs * self.step), spans=tuple(spans))

    def moved(self, dim: int, inner: int | None = None) -> "Track":
        return replace(self, dim=dim, inner=inner or self.inner)

    def blocked(self, reason: str) -> "Track":
        """The track with an obstacle to tiling, and an unbounded receptive field."""
        return replace(self, is_bounded=False, obstacle=self.obstacle or reason)

    def lost(self, reason: str) -> "Track":
        """The track blocked, in a tensor where the axis can no longer be located."""
        return replace(self.blocked(reason), dim=None)

    def alone(self, shape: Shape, reason: str) -> "Track":
        """The track as the only axis in `dim`, or lost if an outer axis shares `dim`.

        Inner cells that are flattened into `dim` then count as finer cells of the axis.
        """
        if self.dim is None or shape[self.dim] == self.length:
            return self
        if shape[self.dim] != self.length * self.inner:
            return self.lost(reason)
        return replace(self.through(repeating_taps(self.inner), shape[self.dim]), inner=1)

    def in_view(
        self, strides: Shape, shape: Shape, new_strides: Shape, reason: str, *, may_split: bool
    ) -> "Track":
        """The track in another view of the same memory. A split axis keeps its outer part."""
        if self.dim is None:
            return self
        gap = strides[self.dim] * self.inner
        for dim, (length, stride) in enumerate(zip(shape, new_strides, strict=True)):
            if min(length, self.length) < 2 or not (gap and stride):
                continue
            if length * stride % (self.length * gap):
                continue
            if gap % stride == 0:
                return self.moved(dim, gap // stride)
            count = stride // gap
            if may_split and stride % gap == 0 and count < self.length and not self.length % count:
                coarse = self.through(window_taps(count, 0, count - 1), self.length // count)
                return coarse.moved(dim, 1)
        return self.lost(reason)


def joined(tracks: Sequence[Track], shape: Shape, name: str) -> Track:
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
        wrapped_by=earliest("wrapped_by"),
        closed_by=earliest("closed_by"),
        shortest=max(track.shortest for track in tracks),
    )
    return result if len(alike) == len(laid) else result.lost(reason)
