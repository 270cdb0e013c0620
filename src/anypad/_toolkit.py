"""Array-API operations bound to one array's library, device and dtype."""

import copy
from dataclasses import dataclass
from types import EllipsisType, SimpleNamespace
from typing import Any, Literal

import numpy as np

from anypad._types import Array, Shape

# Added one by one in float32, this many cells are off by up to 3e-5. Longer sums use float64.
LONG_SUM = 1024

_BFLOAT16 = SimpleNamespace(bits=16, eps=2.0**-7, max=(2 - 2.0**-7) * 2.0**127)

Kind = Literal["bool", "integer", "float", "complex", "other"]


@dataclass(frozen=True)
class DType:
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


def describe(xp: Any, dtype: object) -> DType:
    name = str(dtype).rpartition(".")[2]
    if name == "bfloat16":  # By its name, since CuPy's `isdtype` and `finfo` raise on it.
        return describe_float(name, "float", _BFLOAT16)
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


def along(axis: int, start: int, stop: int) -> tuple[slice | EllipsisType, ...]:
    """The index of a range of cells on one axis."""
    return (*[slice(None)] * axis, slice(start, stop), ...)


def resized(shape: tuple[Any, ...], axis: int, *lengths: Any) -> tuple[Any, ...]:
    """A shape or a box, with its entry for one axis replaced."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def is_number(fill: object) -> bool:
    return isinstance(fill, (int, float, complex))


class Toolkit:
    """Subclasses replace an operation where their library has a better one."""

    is_accelerated = False  # True where each operation is a launch, so that few should be made.

    def __init__(self, xp: Any, dtype: Any, info: DType, device: Any, rank: int) -> None:
        self.xp = xp
        self.dtype = dtype
        self.info = info
        self.device = device
        self.rank = rank

    def is_static(self, size: int) -> bool:
        """False for a size that a tracer keeps symbolic."""
        return isinstance(size, int)

    def can_branch(self, *sizes: int) -> bool:
        """False if a branch on these sizes would be recorded once, and then hold for all others."""
        return all(self.is_static(size) for size in sizes)

    def is_never_negative(self, size: int) -> bool:
        """True if a tracer can prove that of a symbolic size."""
        return False

    def require(self, array: Array, slack: int) -> Array:
        """`array`, in a traced program that fails wherever `slack` turns out negative."""
        return array

    def pin_sign(self, number: complex) -> None:
        """Tells a compiler that 0.0 and -0.0 are different fills."""

    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    def widest(self, *, real: bool = False) -> Any:
        """The most exact dtype that the device has, complex if the array is."""
        if self.info.kind == "complex" and not real:
            return self.xp.complex128 if self.has_float64() else self.xp.complex64
        return self.xp.float64 if self.has_float64() else self.xp.float32

    def cast(self, array: Array, dtype: object) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def for_sums(self, array: Array) -> Array:
        """Half precision is summed in float32."""
        return self.cast(array, self.xp.float32) if self.info.is_half else array

    def conj(self, array: Array) -> Array:
        if is_number(array):
            return array.conjugate()
        return self.xp.conj(array) if self.info.kind == "complex" else array

    def with_rank(self, rank: int) -> "Toolkit":
        other = copy.copy(self)
        other.rank = rank
        return other

    def sum(self, array: Array, axis: int) -> Array:
        """Sums along `axis` and keeps it. It uses float64, since NumPy may add sequentially."""
        dtype = self.widest() if self.info.is_inexact and self.info.bits < 64 else None
        return self.cast(self.xp.sum(array, axis=axis, keepdims=True, dtype=dtype), array.dtype)

    def as_array(self, fill: Array) -> Array:
        """A fill with the array's rank. The integer 0 is the zero of any dtype."""
        if not is_number(fill):
            new_axes = (None,) * (self.rank - fill.ndim)
            return fill[(*new_axes, ...)] if new_axes else fill
        if isinstance(fill, int) and fill == 0:
            return self.xp.zeros((1,) * self.rank, dtype=self.dtype, device=self.device)
        return self.xp.full((1,) * self.rank, fill, dtype=self.dtype, device=self.device)

    def zeros(self, like: Array, shape: Shape) -> Array:
        return self.xp.zeros(shape, dtype=like.dtype, device=self.device)

    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return array[along(axis, start, stop)]

    def part_or_whole(self, array: Array, axis: int, start: int, stop: int) -> Array:
        """`part`, for symbolic bounds that may take in the whole axis. It may be a copy."""
        return self.part(array, axis, start, stop)

    def sort(self, array: Array, axis: int) -> Array:
        return self.xp.sort(array, axis=axis, stable=False)

    def take(self, array: Array, axis: int, indices: Array) -> Array:
        return self.xp.take(array, indices, axis=axis)

    def stretch(self, array: Array, axis: int, length: int) -> Array:
        return self.broadcast(array, resized(array.shape, axis, length))

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return self.xp.broadcast_to(array, shape)

    def join(self, parts: list[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=axis)

    def arange(self, start: int, stop: int) -> Array:
        return self.xp.arange(start, stop, device=self.device)

    def laid_along(self, line: Array, axis: int) -> Array:
        """A 1-D array with the array's rank, so that it broadcasts along the other axes."""
        return self.xp.reshape(line, resized((1,) * self.rank, axis, line.shape[0]))

    def count(self, axis: int, start: int, stop: int) -> Array:
        """start, ..., stop - 1, along `axis`: as floats, unless those would round them."""
        line = self.laid_along(self.arange(start, stop), axis)
        largest = max(-start, stop) if self.is_static(start) and self.is_static(stop) else 0
        if self.info.is_inexact and self.info.bits <= 32 and largest < 2**23:
            return self.cast(line, self.xp.float32)
        is_exact = largest < (2**52 if self.has_float64() else 2**23)
        return self.cast(line, self.widest(real=True)) if is_exact else line

    def add_at(self, array: Array, axis: int, start: int, addend: Array) -> Array:
        """`array` with `addend` added from position `start` of `axis`."""
        stop, size = start + addend.shape[axis], array.shape[axis]
        head, tail = [
            [] if self.can_branch(a, b) and a >= b else [self.part(array, axis, a, b)]
            for a, b in ((0, start), (stop, size))
        ]
        return self.join([*head, self.part(array, axis, start, stop) + addend, *tail], axis)


class HostToolkit(Toolkit):
    """For NumPy arrays, which always have float64."""

    def __init__(self, dtype: object, info: DType, rank: int, xp: object = np) -> None:
        super().__init__(xp, dtype, info, None, rank)

    def has_float64(self) -> bool:
        return True

    def cast(self, array: Array, dtype: object) -> Array:
        """By the method, since NumPy 2.0's function refuses a scalar."""
        return array if array.dtype == dtype else array.astype(dtype)
