"""Array-API operations on tensors, in forms that torch.compile and torch.export can trace."""

from collections.abc import Callable
from typing import Any

import array_api_compat.torch as xp
import torch

from anypad._backends.torch import private
from anypad._toolkit import DType, Toolkit, describe_float, is_number, resized
from anypad._types import Array, Shape

# PyTorch stores these but has few operations for them. Their bits move as signed integers.
_STORED_ONLY = ("uint16", "uint32", "uint64", "complex32")
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def for_addition(x: Array) -> Array:
    """Views uint16, uint32 and uint64 as signed, since PyTorch cannot add them.

    Signed sums wrap round to the same bits.
    """
    return x.view(_SIGNED[x.itemsize]) if x.dtype in _UNSIGNED else x


def needs_gradient(x: Any) -> bool:
    return not is_number(x) and x.requires_grad and torch.is_grad_enabled()


def is_accelerated(x: Array) -> bool:
    return not x.is_cpu


def describe_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if dtype == torch.bool:
        return DType(name, "bool")
    if dtype.is_floating_point or dtype.is_complex:
        return describe_float(name, "complex" if dtype.is_complex else "float", torch.finfo(dtype))
    limits = torch.iinfo(dtype)
    return DType(name, "integer", limits.bits, limits.min, limits.max)


def is_static(*sizes: int) -> bool:
    """False if a tracer keeps any of the sizes symbolic."""
    if not torch.compiler.is_dynamo_compiling():
        return all(isinstance(size, int) for size in sizes)
    return all(private.is_constant_under_dynamo(size) for size in sizes)


def can_branch(*sizes: int) -> bool:
    """True if code may branch on these sizes: they are static, or this is `torch.compile`.

    That guards each branch, and compiles the other side when an input needs it.
    """
    is_guarded = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    return is_guarded or is_static(*sizes)


class _Namespace:
    """array-api-compat's namespace, with the gaps of PyTorch's storage dtypes filled."""

    def __getattr__(self, name: str) -> Any:
        return getattr(xp, name)

    @staticmethod
    def flip(x: Array, axis: int) -> Array:
        return x.view(_SIGNED[x.itemsize]).flip(axis).view(x.dtype)

    @staticmethod
    def min(x: Array, axis: int, keepdims: bool) -> Array:
        return _Namespace._unsigned(torch.amin, x, axis, keepdims)

    @staticmethod
    def max(x: Array, axis: int, keepdims: bool) -> Array:
        return _Namespace._unsigned(torch.amax, x, axis, keepdims)

    @staticmethod
    def _unsigned(reduce: Callable[..., Array], x: Array, axis: int, keepdims: bool) -> Array:
        # With the top bit flipped, signed order is unsigned order.
        signed = _SIGNED[x.itemsize]
        top = torch.iinfo(signed).min
        return (reduce(x.view(signed) ^ top, axis, keepdims) ^ top).view(x.dtype)


class TorchToolkit(Toolkit):
    def __init__(self, x: torch.Tensor) -> None:
        info = describe_dtype(x.dtype)
        is_stored_only = info.name in _STORED_ONLY or info.name.startswith("float8")
        super().__init__(_Namespace() if is_stored_only else xp, x.dtype, info, x.device, x.ndim)
        self._mesh = getattr(x, "device_mesh", None)  # A DTensor's.
        self.is_accelerated = is_accelerated(x)

    def is_static(self, size: int) -> bool:
        return is_static(size)

    def can_branch(self, *sizes: int) -> bool:
        return can_branch(*sizes)

    def is_never_negative(self, size: int) -> bool:
        return not private.is_jit_tracing() and private.is_provable(size >= 0)

    def part_or_whole(self, array: Array, axis: int, start: int, stop: int) -> Array:
        if can_branch(start, stop, array.shape[axis]) or private.is_jit_tracing():
            return self.part(array, axis, start, stop)
        # An exported program would refuse the sizes at which a slice turns out contiguous.
        return self.take(array, axis, self.arange(start, stop))

    def require(self, array: Array, slack: int) -> Array:
        # ONNX and make_fx drop assertions, and keep an index that is out of range.
        index = (self.arange(0, 1) + slack < 0).long()
        return self.take(array[None], 0, index)[0]

    def pin_sign(self, number: complex) -> None:
        if torch.compiler.is_dynamo_compiling() and not isinstance(number, int):
            private.guard_sign(number)

    def adopt(self, made: Array) -> Array:
        """Makes a new tensor a replicated DTensor, if the array is one, so that the two can mix."""
        if self._mesh is None:
            return made
        return torch.distributed.tensor.DTensor.from_local(made, self._mesh)  # Replicated.

    def arange(self, start: int, stop: int) -> Array:
        return self.adopt(torch.arange(start, stop, device=self.device))

    def zeros(self, like: Array, shape: Shape) -> Array:
        return self.adopt(super().zeros(like, shape))

    def sum(self, array: Array, axis: int) -> Array:
        """A plain sum suffices: PyTorch sums in a cascade, which stays accurate at any length."""
        return self.cast(array.sum(axis, keepdim=True), array.dtype)

    def conj(self, array: Array) -> Array:
        return super().conj(array) if is_number(array) else array.conj().resolve_conj()

    def sort(self, array: Array, axis: int) -> Array:
        return array.sort(axis).values

    def take(self, array: Array, axis: int, indices: Array) -> Array:
        """Takes cells with `gather`, not `index_select`.

        Inductor 2.13 corrupts memory in the gradient of a channels-last `index_select`.
        """
        shape = resized(tuple(array.shape), axis, indices.shape[0])
        indices = indices.view(resized((1,) * array.ndim, axis, -1)).expand(shape)
        if isinstance(self.xp, _Namespace):
            return array.view(_SIGNED[array.itemsize]).gather(axis, indices).view(array.dtype)
        return array.gather(axis, indices)

    def has_float64(self) -> bool:
        return bool(self.device.type != "mps")

    def as_array(self, fill: Any) -> Array:
        if not is_number(fill):
            return super().as_array(fill)
        if isinstance(fill, int) and fill >= 2**63:
            cell = torch.tensor(fill, dtype=self.dtype, device=self.device)
            return self.adopt(cell.view((1,) * self.rank))
        if isinstance(fill, complex) and self.info.bits >= 32:
            # Build it from its parts: a traced program writes a number as a Python literal, and
            # 1-0j loses the negative zero.
            dtype = torch.float32 if self.info.bits == 32 else torch.float64
            real = torch.full((1,) * self.rank, fill.real, dtype=dtype, device=self.device)
            return self.adopt(torch.complex(real, torch.full_like(real, fill.imag)))
        if isinstance(fill, float) and torch.compiler.is_dynamo_compiling() and not is_static(fill):  # type: ignore[arg-type]
            # Multiply by one, so that a symbolic float stays an input. `full` would drop a zero's
            # sign.
            one = torch.ones((1,) * self.rank, dtype=self.widest(real=True), device=self.device)
            return self.adopt((one * fill).to(self.dtype))
        return self.adopt(super().as_array(fill))

    # Batched gradients support `narrow` and `expand`, but not their array-API equivalents.
    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return array.narrow(axis, start, stop - start)

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return array.expand(shape)

    def join(self, parts: list[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
