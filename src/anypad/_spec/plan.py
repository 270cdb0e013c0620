"""The checked geometry of one job. It holds no data and no fills, and it is hashable.

A mode extends an axis without end. Positions count along that extension, with the data at 0 to
size - 1, so widths (before, after) ask for the span from -before to size + after.

Its classes are no named tuples, because Dynamo cannot read their properties in PyTorch 2.10.
"""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from anypad._spec.arguments import SideModes
from anypad._spec.modes.base import Copying, Interpolation, Map, Mode, Scaled, Term
from anypad._spec.modes.copying import ZEROS
from anypad._spec.modes.cycles import period_of
from anypad._spec.modes.grids import FaceGrid
from anypad._symbolic import holds_now, maximum, minimum
from anypad._toolkit import LONG_SUM, DType, Toolkit
from anypad._types import Array, Box, Pair, Shape, Span

_MAX_BYTES = 2**63 - 1
# A tracer fixes a symbolic length that may be 0 or 1. Spare cells keep it clear of both.
_SPARE = 2


@dataclass(frozen=True)
class Border:
    """One side of one axis."""

    axis: int
    size: int
    width: int
    is_after: bool
    mode: Mode
    span: Span  # The cells that are made: fewer than `width` if the other side crops into them.
    spare: int = 0  # How many of them lie beyond a symbolic width, and are cut off again.
    can_branch: bool = True  # False if a tracer must not be asked how it compares with its axis.

    @property
    def key(self) -> tuple[int, bool]:
        return self.axis, self.is_after

    @property
    def outward(self) -> int:
        return 1 if self.is_after else -1

    @property
    def uncropped_span(self) -> Span:
        return (self.size, self.size + self.width) if self.is_after else (-self.width, 0)

    @property
    def divisor(self) -> int:
        """The width. Where it is 0, spare cells are still made, and must be finite."""
        return maximum(self.width, 1) if self.spare else self.width

    def nearest(self, depth: int) -> Span:
        """The `depth` data cells next to this border."""
        return (self.size - depth, self.size) if self.is_after else (0, depth)

    def terms(self, k: Array) -> tuple[Term, ...]:
        assert isinstance(self.mode, Map)
        return self.mode.terms(self.size, self.width if self.can_branch else None, k)

    def weights(self, k: Array) -> list[Any]:
        """For the cells at distances `k`, the weight of each term, and then that of any fill."""
        mode = self.mode
        if isinstance(mode, Interpolation):
            return [mode.weight(self.divisor, k)]
        assert isinstance(mode, Map)
        weights = [term.weight for term in self.terms(k)]
        if mode.fill_field and isinstance(mode, Scaled):  # With -1, each fill cancels the last.
            return [*weights, self.crossings(k) % 2 if mode.has_sign(-1) else self.crossings(k)]
        return [*weights, mode.share(k, self.outward)] if mode.fill_field else weights

    def crossings(self, k: Array) -> Any:
        """How often a factor applies to the cells at distances `k`. Negative where it is undone."""
        assert isinstance(self.mode, Scaled)
        count = self.mode.crossings(self.size, self.width if self.can_branch else None, k)
        return count * self.outward if self.mode.is_periodic else count

    @property
    def most_reads(self) -> int:
        """About how many of its cells read one data cell, at most."""
        length = self.span[1] - self.span[0]
        if not isinstance(self.mode, Copying):
            return length if self.mode.reads_data else 0
        cycle = self.mode.cycle(self.size)
        return -(-length * len(cycle) // period_of(cycle))


@dataclass(frozen=True)
class Axis:
    """Widths may be negative. Only the sides with a positive width need a border.

    A symbolic axis is extended in full and cropped afterwards, since no one knows yet which of
    its cells will be wanted. Any other is cropped first.
    """

    number: int
    size: int
    before: int
    after: int
    borders: tuple[Border, ...]
    span: Span  # The cells that are made.
    inner: Span  # Those of them that are data. If none is, an empty span at the end next to it.
    is_symbolic: bool = False
    has_unknown_signs: bool = False  # A symbolic width then has a border, and crops too.

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def crops(self) -> bool:
        return self.has_unknown_signs or self.before < 0 or self.after < 0

    @property
    def uncropped_span(self) -> Span:
        if self.is_symbolic:
            return self.span
        return minimum(-self.before, 0), self.size + maximum(self.after, 0)

    def cut_out(self) -> "Axis":
        """What is left to do on an axis with no borders, once its span has been cut out."""
        return whole_axis(self.number, self.padded_size)

    @property
    def surplus(self) -> Pair:
        """The cells that are made and then cut off, at each end of a symbolic axis."""
        return -self.span[0] - self.before, self.span[1] - self.size - self.after


def whole_axis(number: int, size: int, is_symbolic: bool = False) -> Axis:
    """One that is neither padded nor cropped."""
    return Axis(number, size, 0, 0, (), (0, size), (0, size), is_symbolic)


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
    def box(self) -> Box:
        return tuple(axis.span for axis in self.axes)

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
        return all(border.mode.only_copies for border in self.borders)

    @property
    def has_real_weights(self) -> bool:
        """True if its weights are known and real, so that its adjoint is its plain transpose."""
        return not any(b.mode.has_factor or b.mode.has_complex_weights for b in self.borders)

    @property
    def grid(self) -> FaceGrid | None:
        grids = [border.mode for border in self.borders if isinstance(border.mode, FaceGrid)]
        return grids[0] if grids else None

    @property
    def sides(self) -> list[Mode | None]:
        """The mode before and after each axis in turn, or None where none is needed."""
        modes, grid = {border.key: border.mode for border in self.borders}, self.grid
        return [
            modes.get((axis.number, side), grid if grid and axis.number in grid.plane else None)
            for axis in self.axes
            for side in (False, True)
        ]

    @property
    def only_fills(self) -> bool:
        return not any(border.mode.reads_data for border in self.borders)

    @property
    def has_long_sums(self) -> bool:
        """True if its adjoint may add too many cells into one for float32 to hold their sum."""
        reads = [[border.most_reads for border in axis.borders] for axis in self.axes]
        most = [1 + functools.reduce(maximum, each, 0) for each in reads]
        return bool(math.prod(most) > LONG_SUM)

    @property
    def interior(self) -> tuple[object, ...]:
        """The index of the data in the output of a plan that does not crop."""
        return (*[slice(axis.before, axis.before + axis.size) for axis in self.axes], ...)

    def batched(self, size: int, place: int = 0, *, is_symbolic: bool = False) -> "Plan":
        """The same job on each item along a new axis."""

        def shifted(axis: Any, _: str = "") -> Any:
            return axis + 1 if axis >= place else axis

        def moved(border: Border) -> Border:
            mode = border.mode.with_axis_numbers(shifted)
            return replace(border, axis=shifted(border.axis), mode=mode)

        axes = [
            replace(axis, number=shifted(axis.number), borders=tuple(map(moved, axis.borders)))
            for axis in self.axes
        ]
        return Plan((*axes[:place], whole_axis(place, size, is_symbolic), *axes[place:]))

    def reversed(self, kit: Toolkit) -> "Plan":
        """The plan that crops what this one pads, and pads with zeros what it crops."""
        return Plan(
            tuple(
                _axis(a.number, a.padded_size, (-a.before, -a.after), (ZEROS, ZEROS), kit)
                for a in self.axes
            )
        )


def _axis(
    number: int, size: int, widths: Pair, modes: SideModes, kit: Toolkit, keeps_empty: bool = False
) -> Axis:
    sides, has_unknown_signs = [], False  # Each side's width, or None, and its spare cells.
    for width, mode in zip(widths, modes, strict=True):
        # Asked once: a tracer's answer changes as it learns more about the sizes.
        if keeps_empty and not isinstance(width, int) and not _is_too_short(size, mode):
            sides.append((maximum(width, 0), 0))
        elif kit.is_static(width) or _is_too_short(size, mode):
            sides.append((width if width > 0 else None, 0))
        elif kit.can_branch(width) or kit.is_never_negative(width):
            sides.append((width if width >= 0 else None, _SPARE))  # 0 needs no program of its own.
        else:
            sides.append((maximum(width, 0), _SPARE))
            has_unknown_signs = True

    is_symbolic = not all(kit.is_static(length) for length in (size, *widths))
    if is_symbolic:
        lead, tail = [0 if width is None else width for width, _ in sides]
        span, inner = (-lead, size + tail), (0, size)
    else:
        span = -widths[0], size + widths[1]
        inner = minimum(maximum(0, span[0]), span[1]), minimum(maximum(size, span[0]), span[1])
    borders = []
    for (made, spare), is_after, mode in zip(sides, (False, True), modes, strict=True):
        if made is not None:
            cells = (inner[1], span[1] + spare) if is_after else (span[0] - spare, inner[0])
            options = cells, spare, kit.can_branch(size, made)
            borders.append(Border(number, size, made, is_after, mode.without_operands(), *options))
    return Axis(number, size, *widths, tuple(borders), span, inner, is_symbolic, has_unknown_signs)


def _is_too_short(size: int, mode: Mode) -> bool:
    return mode.shortest_axis > 0 and holds_now(size < mode.shortest_axis)


def make_plan(
    shape: Shape,
    pairs: Mapping[int, Pair],
    modes: Mapping[int, SideModes],
    kit: Toolkit,
    *,
    keeps_empty: bool = False,
) -> Plan:
    """Axes that `pairs` leaves out are not padded.

    With `keeps_empty`, a recorded width gets a border whatever its sign, though the border may
    have no cells. One tape then serves a window on any side of the data.
    """
    pairs, modes = _with_grid(shape, pairs, modes, kit)
    axes = []
    for number, size in enumerate(shape):
        before, after = pairs.get(number, (0, 0))
        if holds_now(before + size + after < 0):
            raise ValueError(
                f"widths ({before}, {after}) would give axis {number}, of length {size}, the "
                f"length {before + size + after}. Crop at most what the axis has"
            )
        sides = modes.get(number, (ZEROS, ZEROS))
        axes.append(_axis(number, size, (before, after), sides, kit, keeps_empty))
    plan = Plan(tuple(axes))
    for border in plan.borders:
        _check_dtype(border.mode, kit.info)
        border.mode.check_border(border.axis, border.width, border.is_after)
        _check_length(border)
        for other in [plan.axes[number] for number in border.mode.other_axes]:
            sides_of_other = [side.mode for side in other.borders]
            border.mode.check_other_axis(border.axis, other.number, other.size, sides_of_other)
    check_size(tuple(stop - start for start, stop in plan.box), kit)
    _check_positions(plan)
    return plan


def _with_grid(
    shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes], kit: Toolkit
) -> tuple[Mapping[int, Pair], Mapping[int, SideModes]]:
    """Tells a face grid which two axes it is the mode of, and checks it against them."""
    axes = [a for a, sides in modes.items() if any(isinstance(s, FaceGrid) for s in sides)]
    if not any(holds_now(width > 0) for axis in axes for width in pairs.get(axis, ())):
        return pairs, {**modes, **dict.fromkeys(axes, (ZEROS, ZEROS))}
    grid, *others = [side.without_operands() for axis in axes for side in modes[axis]]
    if not isinstance(grid, FaceGrid) or any(other != grid for other in others):
        raise ValueError(
            f"a face grid must be the mode of both sides of exactly two axes, but axes {axes} "
            f"have the modes {[side for axis in axes for side in modes[axis]]}"
        )
    grid = grid.on_plane(axes, pairs)
    grid.check_shape(shape, pairs)
    for axis, sides in modes.items():
        crossed = [a for side in sides for a in side.other_axes if a in grid.other_axes]
        if crossed and axis not in axes:
            raise ValueError(
                f"the mode of axis {axis} reads across axis {crossed[0]}, which belongs to "
                f"{type(grid).__name__}"
            )
    # The steps of its corners depend on the widths, so a tracer must fix those.
    fixed = {
        axis: tuple(width if kit.is_static(width) else operator.index(width) for width in pair)
        for axis, pair in pairs.items()
        if axis in grid.other_axes
    }
    bound = {axis: (grid, grid) if axis in grid.plane else (ZEROS, ZEROS) for axis in axes}
    return {**pairs, **fixed}, {**modes, **bound}  # type: ignore[dict-item]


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


def check_size(shape: Shape, kit: Toolkit) -> None:
    if not all(kit.is_static(size) for size in shape):
        return
    cells = math.prod([size for size in shape if size > 0])
    if cells * max(1, kit.info.bits // 8) > _MAX_BYTES:
        raise ValueError(
            f"the output would have shape {shape}, whose size does not fit in 64 bits. "
            "Use smaller widths"
        )


def _check_positions(plan: Plan) -> None:
    for axis in plan.axes:
        if not axis.is_symbolic and maximum(-axis.span[0], axis.span[1]) >= _MAX_BYTES:
            raise ValueError(
                f"widths ({axis.before}, {axis.after}) reach positions of axis {axis.number} that "
                "do not fit in 64 bits. Use smaller widths"
            )


def _check_dtype(mode: Mode, dtype: DType) -> None:
    if mode.has_complex_weights and dtype.kind != "complex":
        raise TypeError(
            f"mode {mode.name!r} has complex weights, so it needs complex data, but the array is "
            f"{dtype.name}. Convert it first"
        )
    if dtype.is_inexact or mode.only_copies or (mode.takes_integers and dtype.kind == "integer"):
        return
    work, remedy = mode.arithmetic
    raise TypeError(
        f"mode {mode.name!r} {work}, which it cannot do in {dtype.name}. Convert the array to a "
        f"float dtype first, or {remedy}"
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
            f"{maximum(widest, 0)}, but the width is {border.width}"
        )
