"""The validated geometry of one job. It holds no data and no fills, and it is hashable."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from anypad._arguments import SideModes
from anypad._modes.base import Cycle, Mode, Run
from anypad._modes.copying import CIRCULAR, ZEROS, Constant
from anypad._modes.pole import Pole
from anypad._toolkit import DType, Toolkit
from anypad._types import Pair, Shape

_MAX_BYTES = 2**63 - 1


def cut(cycle: Cycle, phase: int, count: int) -> list[Run]:
    """The runs of `count` cells that start `phase` cells into a cycle; one period at most."""
    period = sum(run.length for run in cycle)
    if period == 1:
        return [Run(cycle[0].source, 0, count)]
    # A narrow border is told apart without a remainder, which would cost a tracer dearly.
    skipped = phase + period if phase < 0 else phase
    if not 0 <= skipped < period:
        skipped = phase % period
    wanted = count if count <= period else period
    runs = []
    for run in (*cycle, *cycle):
        if skipped >= run.length:
            skipped -= run.length
            continue
        length = wanted if wanted <= run.length - skipped else run.length - skipped
        runs.append(Run(run.source + skipped * run.step, run.step, length))
        skipped, wanted = 0, wanted - length
        if wanted == 0:
            break
    return runs


class Border(NamedTuple):
    """One side of one axis. Its cells are numbered from 0, in the order of the output."""

    axis: int
    size: int
    width: int
    is_after: bool
    mode: Mode

    @property
    def key(self) -> tuple[int, bool]:
        return self.axis, self.is_after

    @property
    def outward(self) -> int:
        return 1 if self.is_after else -1

    def runs(self, cycle: Cycle, start: int, stop: int) -> list[Run]:
        """What cells [start, stop) read, as positions on the axis; one period at most."""
        if self.is_after:
            mirrored = tuple(Run(self.size - 1 - r.source, -r.step, r.length) for r in cycle)
            return cut(mirrored, start, stop - start)
        inward = tuple(Run(run.last, -run.step, run.length) for run in reversed(cycle))
        return cut(inward, start - self.width, stop - start)

    def nearest(self, depth: int) -> Pair:
        """The range of the `depth` data cells next to this border."""
        return (self.size - depth, self.size) if self.is_after else (0, depth)


class Axis(NamedTuple):
    """Widths may be negative. Only the sides with a positive width have a border."""

    number: int
    size: int
    before: int
    after: int
    borders: tuple[Border, ...]

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def crops(self) -> bool:
        return self.before < 0 or self.after < 0

    def start_of(self, border: Border) -> int:
        """The position in the output of a border's first cell."""
        return self.before + self.size if border.is_after else 0

    def uncropped(self) -> "Axis":
        before = 0 if self.before < 0 else self.before
        after = 0 if self.after < 0 else self.after
        return Axis(self.number, self.size, before, after, self.borders)

    @property
    def kept(self) -> slice:
        """The part of the uncropped output that is left after cropping."""
        start = -self.before if self.before < 0 else 0
        return slice(start, start + self.padded_size)

    @property
    def interior(self) -> slice:
        return slice(self.before, self.before + self.size)


class Plan(NamedTuple):
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def padded_shape(self) -> Shape:
        return tuple(axis.padded_size for axis in self.axes)

    @property
    def borders(self) -> list[Border]:
        return [border for axis in self.axes for border in axis.borders]

    @property
    def crops(self) -> bool:
        return any(axis.crops for axis in self.axes)

    @property
    def is_linear(self) -> bool:
        return all(border.mode.is_linear for border in self.borders)

    @property
    def only_copies(self) -> bool:
        return all(border.mode.takes == "anything" for border in self.borders)

    @property
    def interior(self) -> tuple[object, ...]:
        """The index of the data in the output of a plan that does not crop."""
        return (*[axis.interior for axis in self.axes], ...)

    @property
    def kept(self) -> tuple[object, ...]:
        return (*[axis.kept for axis in self.axes], ...)

    def uncropped(self) -> "Plan":
        return Plan(tuple(axis.uncropped() for axis in self.axes))

    def reversed(self) -> "Plan":
        """The plan that crops what this one pads, and pads with zeros what it crops."""
        return Plan(
            tuple(
                _axis(a.number, a.padded_size, (-a.before, -a.after), (ZEROS, ZEROS))
                for a in self.axes
            )
        )


def _axis(
    number: int, size: int, widths: Pair, modes: SideModes, kit: Toolkit | None = None
) -> Axis:
    borders = tuple(
        Border(number, size, width, is_after, mode.with_fill(0))
        for width, is_after, mode in zip(widths, (False, True), modes, strict=True)
        # Asking a symbolic width if it is 0 would compile once more for each answer.
        if (width > 0 if kit is None or kit.is_static(width) else width >= 0)
    )
    return Axis(number, size, *widths, borders)


def make_plan(
    shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes], kit: Toolkit
) -> Plan:
    """Axes that `pairs` leaves out are not padded."""
    axes = []
    for number, size in enumerate(shape):
        before, after = pairs.get(number, (0, 0))
        if before + size + after < 0:
            raise ValueError(
                f"widths ({before}, {after}) would give axis {number}, of length {size}, the "
                f"length {before + size + after}. Crop at most what the axis has"
            )
        axes.append(_axis(number, size, (before, after), modes.get(number, (ZEROS, ZEROS)), kit))
    plan = Plan(tuple(axes))
    for border in plan.borders:
        _check_dtype(border.mode, kit.info)
        _check_length(border)
        if isinstance(border.mode, Pole):
            _check_longitudes(border, plan.axes[longitude_of(border)])
    check_size(plan.uncropped().padded_shape, kit)
    return plan


def unpadded_shape(shape: Shape, pairs: Mapping[int, Pair]) -> Shape:
    sizes = []
    for number, size in enumerate(shape):
        before, after = pairs.get(number, (0, 0))
        if size < before + after:
            raise ValueError(
                f"widths ({before}, {after}) take {before + after} cells, but axis {number} of the "
                f"padded array has only {size}. Give the widths that it was padded with"
            )
        sizes.append(size - before - after)
    return tuple(sizes)


def longitude_of(border: Border) -> int:
    assert isinstance(border.mode, Pole) and isinstance(border.mode.longitude_axis, int)
    return border.mode.longitude_axis


def check_size(shape: Shape, kit: Toolkit) -> None:
    if not all(kit.is_static(size) for size in shape):
        return
    cells = math.prod([size for size in shape if size > 0])
    if cells * max(1, kit.info.bits // 8) > _MAX_BYTES:
        raise ValueError(
            f"the output would have shape {shape}, whose size does not fit in 64 bits. "
            "Use smaller widths"
        )


def _check_dtype(mode: Mode, dtype: DType) -> None:
    if mode.takes == "anything" or dtype.is_inexact:
        return
    if mode.takes == "numbers" and dtype.kind == "integer":
        return
    raise TypeError(
        f"mode {mode.name!r} computes its cells, which it cannot do in {dtype.name}. Convert the "
        "array to a float dtype first, or use a mode that copies, such as 'reflect'"
    )


def _check_length(border: Border) -> None:
    mode = border.mode
    if not isinstance(mode, Constant) and border.size < mode.shortest_axis:
        instead = "'replicate' or 'constant'" if border.size else "'constant'"
        raise ValueError(
            f"mode {mode.name!r} needs an axis of length {mode.shortest_axis} or more, but axis "
            f"{border.axis} has length {border.size}. Use {instead} there, or a width of 0"
        )
    widest = mode.widest_border(border.size)
    if widest is not None and border.width > widest:
        raise ValueError(
            f"mode {mode.name!r} can pad axis {border.axis}, of length {border.size}, by at most "
            f"{widest}, but the width is {border.width}"
        )


def _check_longitudes(border: Border, longitudes: Axis) -> None:
    if longitudes.number == border.axis:
        raise ValueError(
            f"Pole pads axis {border.axis}, the latitudes, so that cannot be its longitude_axis "
            "too. Give Pole to the latitude axis alone, as in [Pole(-1), 'circular']"
        )
    if longitudes.size % 2 != 0:
        raise ValueError(
            f"Pole needs an even number of longitudes, but axis {longitudes.number} has "
            f"{longitudes.size}. If the last column repeats the first, drop it"
        )
    for side in longitudes.borders:
        if side.mode != CIRCULAR:
            raise ValueError(
                f"Pole needs its longitudes, axis {longitudes.number}, to be 'circular' or "
                f"unpadded, but their mode is {side.mode.name!r}"
            )
