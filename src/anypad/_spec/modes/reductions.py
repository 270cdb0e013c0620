"""The boundaries that summarise the edge: ramps and statistics, computed as NumPy does."""

from collections.abc import Callable, Sequence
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
        if not (kit.info.is_inexact or kit.has_float64()):
            return _integer_ramp(kit, edge, width, k, fill)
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
        if not kit.has_float64():
            return _integer_mean(kit, cells, axis)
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


def _integer_mean(kit: Toolkit, cells: Array, axis: int) -> Array:
    """The exact mean, rounded half to even."""
    division = _LongDivision(kit, cells.shape[axis])
    floor, remainder = division.average(
        lambda digits: kit.xp.sum(digits, axis=axis, keepdims=True, dtype=digits.dtype), [cells]
    )
    is_odd = floor & 1
    return floor + kit.cast(2 * remainder + is_odd > division.count, floor.dtype)


def _integer_ramp(kit: Toolkit, edge: Array, width: int, k: Array, end: Array) -> Array:
    """The floor of the exact ramp, which is a weighted mean of its two ends."""
    division = _LongDivision(kit, width)
    outward = kit.cast(k, division.dtype)
    inward = division.count - outward
    floor, _ = division.average(lambda a, b: inward * a + outward * b, [edge, end])
    return floor


class _LongDivision:
    """Averages integers exactly, where there is no float64. Float32 would round above 2^24.

    Their sum may not fit any dtype. So each is cut into digits, which are small enough that the sum
    of `count` of them fits 32 bits, and the sums are divided from the highest digit down.
    """

    def __init__(self, kit: Toolkit, count: int) -> None:
        as_array = kit.arange(count, count + 1)  # The count may be symbolic.
        self.kit = kit
        self.dtype = kit.xp.int64 if as_array.dtype == kit.xp.int64 else kit.xp.uint32
        self.count = kit.cast(as_array, self.dtype)
        self.digit_bits = max(1, 32 - count.bit_length()) if kit.is_static(count) else 1

    def average(self, total: Callable[..., Array], arrays: Sequence[Array]) -> tuple[Array, Array]:
        """The floor of `total(*arrays) / count`, and the remainder.

        `total` must be a sum whose weights add up to `count`. The floor is right once it is cast
        to the toolkit's dtype.
        """
        kit, count, bits = self.kit, self.count, self.kit.info.bits
        lowest = kit.cast(kit.as_array(int(kit.info.low)), self.dtype)
        unsigned = [kit.cast(array, self.dtype) - lowest for array in arrays]
        floor = remainder = kit.xp.zeros_like(count)
        for top in range(bits, 0, -self.digit_bits):
            size = min(self.digit_bits, top)
            digits = total(*[(array >> (top - size)) & (2**size - 1) for array in unsigned])
            carried = remainder << size
            rest = carried % count + digits % count  # Reduced first, since their sum may overflow.
            floor = (floor << size) + carried // count + digits // count + rest // count
            remainder = rest % count
        return floor + lowest, remainder
