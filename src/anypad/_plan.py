"""The validated geometry of one job. It holds no data and no fills, and it is hashable.

Its classes are no named tuples, because Dynamo cannot read their properties in PyTorch 2.10.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from anypad._arguments import SideModes
from anypad._modes.base import Copy, Cycle, Mode, Run
from anypad._modes.copying import CIRCULAR, ZEROS, Constant
from anypad._modes.pole import Pole
from anypad._symbolic import holds_now, maximum
from anypad._toolkit import LONG_SUM, DType, Toolkit
from anypad._types import Pair, Shape

_MAX_BYTES = 2**63 - 1
# A tracer fixes a symbolic length that may be 0 or 1. Spare cells keep it clear of both.
_SPARE = 2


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


@dataclass(frozen=True)
class Border:
    """One side of one axis. Its cells are numbered from 0, in the order of the output."""

    axis: int
    size: int
    width: int
    is_after: bool
    mode: Mode
    spare: int = 0  # Cells that are made beyond the outer end of a symbolic width, then cut off.

    @property
    def extent(self) -> Pair:
        """The range of its cells, with the spare ones."""
        return (0, self.width + self.spare) if self.is_after else (-self.spare, self.width)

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
        inward = tuple(Run(run.last(), -run.step, run.length) for run in reversed(cycle))
        return cut(inward, start - self.width, stop - start)

    def nearest(self, depth: int) -> Pair:
        """The range of the `depth` data cells next to this border."""
        return (self.size - depth, self.size) if self.is_after else (0, depth)

    @property
    def most_reads(self) -> int:
        """About how many of its cells read one data cell, at most."""
        if not isinstance(self.mode, Copy):
            return 0 if isinstance(self.mode, Constant) else self.width
        cycle = self.mode.cycle(self.size)
        return -(-self.width * len(cycle) // sum(run.length for run in cycle))


@dataclass(frozen=True)
class Axis:
    """Widths may be negative. Only the sides with a positive width have a border."""

    number: int
    size: int
    before: int
    after: int
    borders: tuple[Border, ...]
    has_unknown_signs: bool = False  # A symbolic width then has a border, and crops too.

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def spare(self) -> Pair:
        spare = {border.is_after: border.spare for border in self.borders}
        return spare.get(False, 0), spare.get(True, 0)

    @property
    def crops(self) -> bool:
        return self.has_unknown_signs or self.before < 0 or self.after < 0

    @property
    def cropped(self) -> Pair:
        """The cells that are made and then cut off, at each end."""
        whole = self.uncropped()
        return whole.before - self.before, whole.after - self.after

    def _positive(self, width: int) -> int:
        if self.has_unknown_signs:
            return maximum(width, 0)  # type: ignore[no-any-return]
        return 0 if width < 0 else width

    def start_of(self, border: Border) -> int:
        """The position in the output of a border's first cell."""
        return self.before + self.size if border.is_after else 0

    def uncropped(self) -> "Axis":
        before, after = self._positive(self.before), self._positive(self.after)
        return Axis(self.number, self.size, before, after, self.borders)

    def with_spare_cells(self) -> "Axis":
        lead, tail = self.spare
        return replace(self, before=self.before + lead, after=self.after + tail)

    @property
    def kept(self) -> slice:
        """The part of the uncropped output that is left after cropping."""
        start = self.cropped[0]
        return slice(start, start + self.padded_size)

    @property
    def interior(self) -> slice:
        return slice(self.before, self.before + self.size)


@dataclass(frozen=True)
class Plan:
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
    def has_long_sums(self) -> bool:
        """True if its adjoint may add too many cells into one for float32 to hold their sum."""
        counts = [1 + max(b.most_reads for b in axis.borders) for axis in self.axes if axis.borders]
        return math.prod(counts) > LONG_SUM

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
    borders, has_unknown_signs = [], False
    for width, is_after, mode in zip(widths, (False, True), modes, strict=True):
        # Asked once: a tracer's answer changes as it learns more about the sizes.
        if kit is None or kit.is_static(width) or _is_too_short(size, mode):
            spare, is_padded = 0, width > 0
        elif kit.can_branch(width) or kit.is_never_negative(width):
            spare, is_padded = _SPARE, width >= 0  # Telling 0 apart would compile once more.
        else:
            spare, is_padded, has_unknown_signs = _SPARE, True, True
            width = maximum(width, 0)
        if is_padded:
            borders.append(Border(number, size, width, is_after, mode.with_fill(0), spare))
    return Axis(number, size, *widths, tuple(borders), has_unknown_signs)


def _is_too_short(size: int, mode: Mode) -> bool:
    return mode.shortest_axis > 0 and holds_now(size < mode.shortest_axis)


def make_plan(
    shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes], kit: Toolkit
) -> Plan:
    """Axes that `pairs` leaves out are not padded."""
    axes = []
    for number, size in enumerate(shape):
        before, after = pairs.get(number, (0, 0))
        if holds_now(before + size + after < 0):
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
        if holds_now(size < before + after):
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
    if _is_too_short(border.size, mode):
        instead = "'replicate' or 'constant'" if border.size else "'constant'"
        raise ValueError(
            f"mode {mode.name!r} needs an axis of length {mode.shortest_axis} or more, but axis "
            f"{border.axis} has length {border.size}. Use {instead} there, or a width of 0"
        )
    widest = mode.widest_border(border.size)
    if widest is not None and holds_now(border.width > widest):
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
    if holds_now(longitudes.size % 2 != 0):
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
