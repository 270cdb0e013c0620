"""The checked geometry of one job. It holds no data and no fills, and it is hashable.

A mode extends an axis without end. Positions count along that extension, with the data at 0 to
size - 1, so widths (before, after) ask for the span from -before to size + after.

The classes are not named tuples, because Dynamo cannot read their properties in PyTorch 2.10.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from anypad._spec.modes.base import Copying, Interpolation, Map, Mode, Scaled, Term, period_of
from anypad._spec.modes.conditions import Wall
from anypad._spec.modes.grids import FaceGrid
from anypad._symbolic import maximum, minimum
from anypad._toolkit import LONG_SUM
from anypad._types import Array, Box, Numeric, Pair, Shape, Span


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
    can_branch: bool = True  # False if a tracer forbids comparing the width with the axis length.

    @property
    def key(self) -> tuple[int, bool]:
        return self.axis, self.is_after

    def key_of(self, field: str | None) -> tuple[int, bool, str]:
        """The key of one of its operands among a job's fills. None is a field that no job has."""
        return self.axis, self.is_after, str(field)

    @property
    def outward(self) -> int:
        return 1 if self.is_after else -1

    @property
    def uncropped_span(self) -> Span:
        return (self.size, self.size + self.width) if self.is_after else (-self.width, 0)

    @property
    def divisor(self) -> int:
        """The width to divide by: at least 1 if there are spare cells, to keep them finite."""
        return maximum(self.width, 1) if self.spare else self.width

    def nearest(self, depth: int) -> Span:
        """The `depth` data cells next to this border."""
        return (self.size - depth, self.size) if self.is_after else (0, depth)

    def terms(self, k: Array) -> tuple[Term, ...]:
        assert isinstance(self.mode, Map)
        return self.mode.terms(self.size, self.width if self.can_branch else None, k)

    def weights(self, k: Array, coefficients: Mapping[str, Numeric] | None = None) -> list[Array]:
        """For the cells at distances `k`, the weight of each term, and then that of any fill."""
        mode = self.mode
        if isinstance(mode, Wall):
            return mode.weights(self.size, k, self.outward, coefficients or {})
        if isinstance(mode, Interpolation):
            return [mode.weight(self.divisor, k)]
        assert isinstance(mode, Map)
        weights = [term.weight for term in self.terms(k)]
        if not mode.fill_field:
            return weights
        if not isinstance(mode, Scaled):
            return [*weights, mode.share(k, self.outward)]
        # Each crossing adds the fill once. With a factor of -1, each cancels the last.
        crossings = self.crossings(k)
        return [*weights, crossings % 2 if mode.has_sign(-1) else crossings]

    def crossings(self, k: Array) -> Array:
        """How often a factor applies to the cells at distances `k`. Negative where it is undone."""
        assert isinstance(self.mode, Scaled)
        count = self.mode.crossings(self.size, self.width if self.can_branch else None, k)
        return count * self.outward if self.mode.is_periodic else count

    @property
    def most_reads(self) -> int:
        """Roughly the largest number of this border's cells that read the same data cell."""
        length = self.span[1] - self.span[0]
        if not isinstance(self.mode, Copying):
            return length if self.mode.reads_data else 0
        cycle = self.mode.cycle(self.size)
        return -(-length * len(cycle) // period_of(cycle))


@dataclass(frozen=True)
class Axis:
    """The geometry of one axis. Widths may be negative, and only positive ones need a border.

    A symbolic axis is extended in full and cropped afterwards, since no one knows yet which of its
    cells will be wanted. Any other is cropped first.
    """

    number: int
    size: int
    before: int
    after: int
    borders: tuple[Border, ...]
    span: Span  # The cells that are made.
    inner: Span  # The part of `span` that is data. If none is, it is empty, at the nearer end.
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
        """This axis once its span has been sliced out: neither padded nor cropped.

        It is only for an axis with no borders.
        """
        return whole_axis(self.number, self.padded_size)

    @property
    def surplus(self) -> Pair:
        """The cells that are made and then cut off, at each end of a symbolic axis."""
        return -self.span[0] - self.before, self.span[1] - self.size - self.after


def whole_axis(number: int, size: int, is_symbolic: bool = False) -> Axis:
    """An axis that is neither padded nor cropped."""
    return Axis(number, size, 0, 0, (), (0, size), (0, size), is_symbolic)


@dataclass(frozen=True)
class Plan:
    axes: tuple[Axis, ...]

    @staticmethod
    def whole(shape: Shape) -> "Plan":
        """The plan that neither pads nor crops."""
        return Plan(tuple([whole_axis(number, size) for number, size in enumerate(shape)]))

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
        return all(border.mode.has_real_weights for border in self.borders)

    @property
    def grid(self) -> FaceGrid | None:
        grids = [border.mode for border in self.borders if isinstance(border.mode, FaceGrid)]
        return grids[0] if grids else None

    @property
    def sides(self) -> list[Mode | None]:
        """The mode before and after each axis in turn, or None where none is needed.

        A face grid is the mode of all four sides of its plane, padded or not.
        """
        modes, grid = {border.key: border.mode for border in self.borders}, self.grid
        sides = []
        for axis in self.axes:
            unpadded = grid if grid and axis.number in grid.plane else None
            sides += [modes.get((axis.number, is_after), unpadded) for is_after in (False, True)]
        return sides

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
