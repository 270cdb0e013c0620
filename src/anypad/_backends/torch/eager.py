"""Plain tensors, outside autograd: their memory, and the engines that can write it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad import _native, _settings
from anypad._backends.base import Call
from anypad._backends.mutable import Allocate, MutableBackend
from anypad._backends.torch import builtin
from anypad._backends.torch.toolkit import TorchToolkit, is_accelerated
from anypad._engines.base import Engine
from anypad._engines.native.engine import BufferExport
from anypad._engines.native.teams import tensor_team
from anypad._layout import Layout, dense_strides, overlap
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Shape

_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}


def _export_bytes(x: Array) -> object:
    """Exports a tensor by DLPack, as uint8 if its cells are one byte.

    Older releases of PyTorch refuse to export float8.
    """
    return to_dlpack(x.view(torch.uint8) if x.itemsize == 1 else x)


# Unlike Tensor.numpy, DLPack takes bfloat16 and leaves the storage resizable.
_DLPACK = BufferExport(to_dlpack, tensor_team)
_FLOAT8 = BufferExport(_export_bytes, tensor_team)


class EagerBackend(MutableBackend):
    def toolkit(self, x: Array) -> Toolkit:
        return TorchToolkit(x)

    def is_own(self, fill: Array, x: Array) -> bool:
        return isinstance(fill, torch.Tensor)

    def layout(self, x: Array) -> Layout:
        size = x.itemsize
        return Layout(tuple(x.shape), tuple(stride * size for stride in x.stride()), size)

    def is_c_order(self, x: Array) -> bool:
        return bool(x.is_contiguous())

    def stride_unit(self, x: Array) -> int:
        return x.itemsize  # type: ignore[no-any-return]

    def allocator(self, order: Shape) -> Allocate:
        return _allocate

    def exporter(self, x: Array) -> BufferExport | None:
        if not x.is_cpu or _settings.engine == "portable":
            return None
        return _FLOAT8 if x.itemsize == 1 and x.is_floating_point() else _DLPACK

    def engine(self, x: Array, fills: Sequence[Any] = ()) -> Engine | None:
        if _settings.engine == "triton" and all(map(is_number, fills)):
            from anypad._engines.triton import launches

            if launches.takes(x):
                return launches.Triton(x, functools.partial(self.fill_bytes, dtype=x.dtype))
        return super().engine(x)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is None and self._launches_kernels(x):
            if constant := self.prepare_constant(x, plan, fills):
                return constant
            if kernel := self._kernel(x, plan):
                job = kernel.name, kernel.widths, kernel.planes
                # Detach the result, since autograd forbids in-place changes to a view that a custom
                # function returns.
                return lambda x, _: builtin.pad_by_kernel(x, *job).detach()
        return super().prepare_pad(x, plan, fills, out)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        in_order = super().prepare_adjoint(y, plan, factors)
        kernel = self._kernel(y, plan) if self._launches_kernels(y) else None
        if kernel is None or not y.is_floating_point() or not builtin.adds_in_pairs(plan):
            return in_order

        def adjoint(y: Array, _: None) -> Array:
            if torch.are_deterministic_algorithms_enabled():  # PyTorch would then refuse.
                return in_order(y, None)
            return builtin.adjoint_by_kernel(y, kernel, plan.shape).detach()

        return adjoint

    def prepare_constant(self, x: Array, plan: Plan, fills: Fills) -> Call | None:
        """A call of PyTorch's own constant pad, if it does the job. Autograd tracks that itself."""
        widths, operands = builtin.constant_widths(plan, [*fills.values()]), distinct_fills(fills)
        if not (widths and x.dtype in builtin.DTYPES and all(map(is_number, operands))):
            return None
        if not builtin.keeps_order(tuple(x.shape), x.stride()):
            return None
        fill = self.fill_bytes(operands[0], x.dtype) if operands else b""
        return lambda x, _: builtin.pad_constant(x, widths, fill)

    def _launches_kernels(self, x: Array) -> bool:
        """True on an accelerator with no engine of ours, where each operation is a launch."""
        return is_accelerated(x) and _settings.engine != "portable" and self.engine(x) is None

    def _kernel(self, x: Array, plan: Plan) -> builtin.Kernel | None:
        is_dense = x.stride() == dense_strides(tuple(x.shape), range(x.ndim), 1)
        return builtin.kernel_of(plan, x.dtype) if is_dense else None

    def fill_bytes(self, number: complex, dtype: Any) -> bytes:
        if dtype in _NUMPY_DTYPES:  # NumPy is ten times quicker, and rounds these alike.
            return np.array(number, _NUMPY_DTYPES[dtype]).tobytes()
        return bytes(torch.tensor([number], dtype=dtype, device="cpu").view(torch.uint8).tolist())

    def start_writing(self, y: Array, what: str) -> None:
        if y.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{what} was made in inference mode, and is read-only outside it")
        torch.autograd.graph.increment_version(y)  # Autograd may have saved the old values.

    def overlaps(self, x: Array, out: Array) -> bool:
        here, there = x.data_ptr(), out.data_ptr()
        if (
            here >= there + out.untyped_storage().nbytes()
            or there >= here + x.untyped_storage().nbytes()
        ):
            return False
        if x.is_meta or x.numel() == 0 or out.numel() == 0:
            return False
        return overlap(here, self.layout(x), there, self.layout(out))


def _allocate(like: Array, shape: Shape, strides: Shape) -> Array:
    try:
        y = like.new_empty_strided(shape, strides)
    except RuntimeError as error:
        if not like.is_cpu:
            raise
        size = math.prod(shape) * like.itemsize
        raise MemoryError(f"cannot allocate {size} bytes for shape {shape}") from error
    if y.nbytes >= _native.HUGE_BYTES and y.is_cpu:
        _native.advise_huge_pages(_export_bytes(y))
    return y


EAGER = EagerBackend()
