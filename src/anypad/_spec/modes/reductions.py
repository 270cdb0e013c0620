"""The boundaries that summarise the edge: ramps and statistics, computed as NumPy does."""

from dataclasses import dataclass
from typing import Any, ClassVar

from anypad._checks import as_positive
from anypad._spec.modes.base import Interpolation, Reduction
from anypad._symbolic import minimum
from anypad._toolkit import LONG_SUM, DType, Toolkit
from anypad._types import Array

STATISTICS = ("mean", "median", "minimum", "maximum")


@dataclass(frozen=True)
class LinearRamp(Interpolation):
    """Go in a straight line from the edge cell to `end` at the outermost cell.

    >>> pad([6, 3, 7, 20], (3, 0), LinearRamp(0))
    array([ 0,  2,  4,  6,  3,  7, 20])

    Args:
        end: The value of the outermost cell: a number or an array.
    """

    end: Any = 0

    fill_field: ClassVar[str] = "end"
    is_straight: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "linear_ramp"

    def interpolate(self, kit: Toolkit, edge: Array, width: int, k: Array, fill: Array) -> Array:
        xp, wide = kit.xp, kit.widest()
        end = kit.cast(fill, wide)
        inward = kit.cast(width - kit.cast(k, kit.widest(real=True)), wide)
        rise = kit.cast(edge, wide) - end
        if kit.info.is_inexact:
            return inward * (rise / width) + end
        # numpy.linspace divides last if any ramp is flat, and a floor can tell the difference.
        is_any_flat = xp.any(rise == 0)
        ramp = xp.where(is_any_flat, inward / width * rise, inward * (rise / width))
        return xp.floor(ramp + end)


@dataclass(frozen=True)
class Statistic(Reduction):
    """Fill with the mean, median, minimum or maximum of the `length` cells nearest the edge.

    >>> pad([2, 3, 7, 20], 1, Statistic("maximum", 2))
    array([ 3,  2,  3,  7, 20, 20])

    Args:
        kind: "mean", "median", "minimum" or "maximum".
        length: How many cells to summarise, counted from the edge. By default, the whole line.

    Raises:
        ValueError: If `kind` is unknown, or `length` is below 1.
    """

    kind: str
    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kind, str) or self.kind.lower() not in STATISTICS:
            raise ValueError(f"Statistic's kind must be one of {STATISTICS}, but got {self.kind!r}")
        if self.length is not None:
            as_positive(self.length, "Statistic's length")

    @property
    def name(self) -> str:
        return self.kind.lower()

    @property
    def is_linear(self) -> bool:
        return self.name == "mean"

    @property
    def averages(self) -> bool:
        return self.name == "mean"

    def depth(self, size: int) -> int:
        return size if self.length is None else minimum(size, int(self.length))

    def sorts(self, dtype: DType) -> bool:
        return self.name == "median" or (self.name != "mean" and dtype.kind == "complex")

    def summarise(self, kit: Toolkit, cells: Array, axis: int) -> Array:
        xp, count = kit.xp, cells.shape[axis]
        if self.name in ("minimum", "maximum"):
            is_minimum = self.name == "minimum"
            if self.sorts(kit.info):
                rank = 0 if is_minimum else count - 1
                return _ranked(kit, cells, axis, rank, rank)
            return (xp.min if is_minimum else xp.max)(cells, axis=axis, keepdims=True)
        if self.name == "median":  # The mean of the middle one or two.
            cells = _ranked(kit, cells, axis, (count - 1) // 2, count // 2)
        if kit.info.is_inexact:
            return self.mean(kit, kit.for_sums(cells), axis)
        return xp.round(xp.mean(kit.cast(cells, kit.widest()), axis=axis, keepdims=True))

    def mean(self, kit: Toolkit, cells: Array, axis: int) -> Array:
        count = cells.shape[axis]
        if kit.is_static(count) and count > LONG_SUM:
            return kit.sum(cells, axis) / count
        return kit.xp.mean(cells, axis=axis, keepdims=True)

    def share_of(self, gradient: Array, size: int) -> Array:
        return gradient / self.depth(size)


def _ranked(kit: Toolkit, cells: Array, axis: int, first: int, last: int) -> Array:
    """One of the sorted cells, or two neighbours. Complex ones sort by real part. NaN spreads."""
    xp = kit.xp
    if kit.info.kind == "complex":
        for part in (xp.imag, xp.real):
            order = xp.argsort(part(cells), axis=axis, stable=True)
            cells = xp.take_along_axis(cells, order, axis=axis)
    else:
        cells = kit.sort(cells, axis)
    if kit.can_branch(first, last) or kit.info.kind == "complex":
        chosen = kit.part(cells, axis, first, last + 1)
    else:  # A tracer would fix whether they are one cell or two.
        chosen = kit.take(cells, axis, first + kit.arange(0, 2) * (last - first))
    if not kit.info.is_inexact:
        return chosen
    has_nan = xp.any(xp.isnan(cells), axis=axis, keepdims=True)
    return xp.where(has_nan, xp.full_like(chosen, xp.nan), chosen)
