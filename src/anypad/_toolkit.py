"""Array-API operations bound to one array's library, device and dtype."""

import math
from typing import Any, Literal, NamedTuple

from anypad._types import Array, Shape

Kind = Literal["bool", "integer", "float", "complex", "other"]


class DType(NamedTuple):
    """What padding needs to know of a dtype, the same in every library."""

    name: str
    kind: Kind
    bits: int = 0  # Of one real number.
    low: float = 0
    high: float = 1  # For floats, the smallest magnitude that rounds to infinity.

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def is_half(self) -> bool:
        return self.kind == "float" and self.bits < 32


def describe_float(name: str, kind: Kind, limits: Any) -> DType:
    epsilon, largest = float(limits.eps), float(limits.max)
    high = largest + largest / (2 - epsilon) * epsilon / 2  # Half a last place above the largest.
    return DType(name, kind, limits.bits, -high, high)


def describe(xp: Any, dtype: Any) -> DType:
    name = str(dtype).rpartition(".")[2]
    if xp.isdtype(dtype, "bool"):
        return DType(name, "bool")
    if xp.isdtype(dtype, "integral"):
        limits = xp.iinfo(dtype)
        return DType(name, "integer", limits.bits, int(limits.min), int(limits.max))
    if xp.isdtype(dtype, "real floating"):
        return describe_float(name, "float", xp.finfo(dtype))
    if xp.isdtype(dtype, "complex floating"):
        return describe_float(name, "complex", xp.finfo(dtype))
    return DType(name, "other")


def along(axis: int, start: int, stop: int) -> tuple[Any, ...]:
    """The index of a range of cells on one axis."""
    return (*[slice(None)] * axis, slice(start, stop), ...)


def resized(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def is_number(fill: Any) -> bool:
    return isinstance(fill, (int, float, complex))


class Toolkit:
    """Subclasses replace an operation where their library has a better one."""

    def __init__(self, xp: Any, dtype: Any, info: DType, device: Any, rank: int) -> None:
        self.xp = xp
        self.dtype = dtype
        self.info = info
        self.device = device
        self.rank = rank

    def is_static(self, size: int) -> bool:
        """False for a size that a tracer keeps symbolic."""
        return isinstance(size, int)

    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    def widest(self, *, real: bool = False) -> Any:
        """The most exact dtype that the device has, complex if the array is."""
        if self.info.kind == "complex" and not real:
            return self.xp.complex128 if self.has_float64() else self.xp.complex64
        return self.xp.float64 if self.has_float64() else self.xp.float32

    def cast(self, array: Array, dtype: Any) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def for_sums(self, array: Array) -> Array:
        """Half precision is summed in float32."""
        return self.cast(array, self.xp.float32) if self.info.is_half else array

    def as_array(self, fill: Any) -> Array:
        """A fill with the array's rank. The integer 0 is the zero of any dtype."""
        if not is_number(fill):
            return fill
        if isinstance(fill, int) and fill == 0:
            return self.xp.zeros((1,) * self.rank, dtype=self.dtype, device=self.device)
        return self.xp.full((1,) * self.rank, fill, dtype=self.dtype, device=self.device)

    def zeros(self, like: Array, axis: int, length: int) -> Array:
        shape = resized(like.shape, axis, length)
        return self.xp.zeros(shape, dtype=like.dtype, device=self.device)

    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return array[along(axis, start, stop)]

    def stretch(self, array: Array, axis: int, length: int) -> Array:
        return self.broadcast(array, resized(array.shape, axis, length))

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return self.xp.broadcast_to(array, shape)

    def join(self, parts: list[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=axis)

    def count(self, axis: int, start: int, stop: int) -> Array:
        """start, ..., stop - 1, as floats that lie along `axis`."""
        numbers = self.xp.arange(start, stop, device=self.device)
        is_single = self.info.is_inexact and self.info.bits <= 32
        is_exact = not self.is_static(stop) or max(-start, stop) < math.ldexp(1, 23)
        dtype = self.xp.float32 if is_single and is_exact else self.widest(real=True)
        return self.xp.reshape(self.cast(numbers, dtype), resized((1,) * self.rank, axis, -1))

    def add_at(self, array: Array, axis: int, start: int, addend: Array) -> Array:
        """`array` with `addend` added from position `start` of `axis`."""
        stop, size = start + addend.shape[axis], array.shape[axis]
        head = [self.part(array, axis, 0, start)] if start > 0 else []
        tail = [self.part(array, axis, stop, size)] if stop < size else []
        return self.join([*head, self.part(array, axis, start, stop) + addend, *tail], axis)
