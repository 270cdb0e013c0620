"""Plain tensors, outside autograd: their memory, and the engines that can write it."""

import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad import _native, _settings
from anypad._backends.mutable import Allocate, MutableBackend
from anypad._backends.torch_toolkit import TorchToolkit
from anypad._engines import segments
from anypad._engines.native import Port, Write
from anypad._engines.teams import tensor_team
from anypad._fills import Fills
from anypad._layout import Layout, overlap
from anypad._plan import Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array

_HUGE_BYTES = 4 << 20  # From here NumPy asks for huge pages. PyTorch does not.


def _export_bytes(x: Array) -> object:
    """Older releases of PyTorch refuse to export float8."""
    return to_dlpack(x.view(torch.uint8) if x.itemsize == 1 else x)


# Unlike Tensor.numpy, DLPack takes bfloat16 and leaves the storage resizable.
_PORT = Port(to_dlpack, tensor_team)
_FLOAT8_PORT = Port(_export_bytes, tensor_team)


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

    def allocator(self, x: Array, layout: Layout) -> Allocate:
        shape, strides = layout.shape, tuple(s // layout.itemsize for s in layout.strides)
        size = math.prod(shape) * layout.itemsize
        if not x.is_cpu or size < _HUGE_BYTES:
            return lambda like: like.new_empty_strided(shape, strides)

        def allocate_large(like: Array) -> Array:
            try:
                y = like.new_empty_strided(shape, strides)
            except RuntimeError as error:
                raise MemoryError(f"cannot allocate {size} bytes for shape {shape}") from error
            _native.advise_huge_pages(_export_bytes(y))
            return y

        return allocate_large

    def port(self, x: Array) -> Port | None:
        if not x.is_cpu or _settings.engine == "portable":
            return None
        return _FLOAT8_PORT if x.itemsize == 1 and x.is_floating_point() else _PORT

    def writer(self, x: Array, plan: Plan, fills: Fills, padded: Layout) -> Write:
        gpu = _gpu_engine(x, plan)
        if not (gpu and gpu.can_move(x) and all(map(is_number, fills.values()))):
            return super().writer(x, plan, fills, padded)
        cells = {key: self.fill_bytes(fill, x) for key, fill in fills.items()}
        return gpu.mover(plan, self.layout(x), padded, cells)  # type: ignore[no-any-return]

    def folder(self, y: Array, plan: Plan, source: Layout) -> Write:
        gpu = _gpu_engine(y, plan)
        if not (gpu and gpu.can_fold(y)) or plan.has_long_sums:
            return super().folder(y, plan, source)
        return gpu.folder(plan, source, self.layout(y))  # type: ignore[no-any-return]

    def fill_bytes(self, number: complex, x: Array) -> bytes:
        return bytes(torch.tensor([number], dtype=x.dtype, device="cpu").view(torch.uint8).tolist())

    def check_writable(self, y: Array, what: str) -> None:
        if y.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{what} was made in inference mode, and is read-only outside it")

    def overlap_test(self, x: Array, out: Array) -> Callable[[Array, Array], bool]:
        if x.is_meta or x.numel() == 0 or out.numel() == 0:
            return lambda x, out: False
        source, padded = self.layout(x), self.layout(out)
        source_end, padded_end = source.extent[1], padded.extent[1]

        def overlaps(x: Array, out: Array) -> bool:
            here, there = x.data_ptr(), out.data_ptr()
            is_near = here < there + padded_end and there < here + source_end
            return is_near and overlap(here, source, there, padded)

        return overlaps


def _gpu_engine(x: Array, plan: Plan) -> ModuleType | None:
    is_empty = 0 in plan.shape or 0 in plan.padded_shape
    if _settings.engine != "triton" or is_empty or not segments.is_foldable(plan):
        return None
    from anypad._engines import triton

    return triton if triton.takes(x) else None


EAGER = EagerBackend()
