"""Type aliases that several modules share."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]
Span: TypeAlias = tuple[int, int]  # The positions [start, stop) of one axis. The data starts at 0.
Box: TypeAlias = tuple[Span, ...]

AxisName: TypeAlias = Hashable  # An index, or a dimension's name in xarray.
Axes: TypeAlias = AxisName | Sequence[AxisName] | None
Width: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Widths: TypeAlias = Width | Sequence[Width] | Mapping[Any, Width]
