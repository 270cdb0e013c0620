"""Array-API operations on tensors, in forms that torch.compile and torch.export can trace."""

from typing import Any

import array_api_compat.torch as xp
import torch

from anypad._toolkit import DType, Toolkit, describe_float
from anypad._types import Array, Shape

# PyTorch stores these but has few operations for them. Their bits move as signed integers.
_STORED_ONLY = ("uint16", "uint32", "uint64", "complex32")
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    # To the code that it traces, Dynamo shows symbolic sizes as int.
    return all(torch.fx.experimental.symbolic_shapes.has_static_value(size) for size in sizes)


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
    def _unsigned(reduce: Any, x: Array, axis: int, keepdims: bool) -> Array:
        # With the top bit flipped, signed order is unsigned order.
        signed = _SIGNED[x.itemsize]
        top = torch.iinfo(signed).min
        return (reduce(x.view(signed) ^ top, axis, keepdims) ^ top).view(x.dtype)


class TorchToolkit(Toolkit):
    def __init__(self, x: torch.Tensor) -> None:
        info = describe_dtype(x.dtype)
        is_stored_only = info.name in _STORED_ONLY or info.name.startswith("float8")
        super().__init__(_Namespace() if is_stored_only else xp, x.dtype, info, x.device, x.ndim)

    def is_static(self, size: int) -> bool:
        return is_static(size)

    def has_float64(self) -> bool:
        return bool(self.device.type != "mps")

    def as_array(self, fill: Any) -> Array:
        if isinstance(fill, int) and fill >= 2**63:
            return torch.tensor(fill, dtype=self.dtype, device=self.device).view((1,) * self.rank)
        return super().as_array(fill)

    # Batched gradients can follow these two, but not their array-API forms.
    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return array.narrow(axis, start, stop - start)

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return array.expand(shape)

    def join(self, parts: list[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
