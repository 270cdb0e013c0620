"""Type aliases that several modules share."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

from numpy.typing import NDArray


class _Squeezable(Protocol):
    def squeeze(self, *args: Any, **kwargs: Any) -> object: ...


class _Standard(Protocol):
    def __array_namespace__(self) -> object: ...


class StoredArray(Protocol):
    """An array that is read by slices, such as one of Zarr or HDF5."""

    @property
    def shape(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


# The public functions return the type that they are given. Its bound names no library, since a type
# checker takes one that is not installed for Any. Lists and stored arrays have neither method.
if TYPE_CHECKING:
    from typing_extensions import TypeVar  # For its default, which is what a list becomes.

    ArrayT = TypeVar("ArrayT", bound=_Squeezable | _Standard, default=NDArray[Any])
else:
    from typing import TypeVar

    ArrayT = TypeVar("ArrayT")

PlainData: TypeAlias = Sequence[Any] | complex  # What NumPy converts: lists, ranges and numbers.
Array: TypeAlias = Any  # Inside the package, where one function serves every library.
Numeric: TypeAlias = complex | Array  # A Python number or an array, such as a fill or a weight.
Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]
Span: TypeAlias = tuple[int, int]  # The positions [start, stop) of one axis. The data starts at 0.
Box: TypeAlias = tuple[Span, ...]

AxisName: TypeAlias = Hashable  # An index, or a dimension's name in xarray.
Axes: TypeAlias = AxisName | Sequence[AxisName] | None
# Entries are Any, since mypy infers `object` for a list that mixes numbers and pairs.
Widths: TypeAlias = SupportsIndex | Sequence[Any] | Mapping[Any, Any]
