"""Plain tensors, outside autograd: their memory, and the engines that can write it."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad import _native, _settings
from anypad._backends.base import PreparedOpen
from anypad._backends.mutable import Allocate, MutableBackend, MutablePads
from anypad._backends.torch import gathers
from anypad._backends.torch.toolkit import TorchToolkit, is_accelerated
from anypad._engines.base import Engine
from anypad._engines.native.engine import BufferExport, tensor_team
from anypad._layout import Layout, overlap
from anypad._spec.fills import Job
from anypad._toolkit import Toolkit, is_number
from anypad._types import Shape

if TYPE_CHECKING:
    from anypad._engines.triton.launches import Triton

# Below this, a job takes the host longer than the GPU, and PyTorch launches more quickly.
MIN_TRITON_BYTES = 1 << 24
_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}


def _export_bytes(x: Tensor) -> object:
    """Exports a tensor by DLPack, as uint8 if its cells are one byte.

    Older releases of PyTorch refuse to export float8.
    """
    return to_dlpack(x.view(torch.uint8) if x.itemsize == 1 else x)


# Unlike Tensor.numpy, DLPack takes bfloat16 and leaves the storage resizable.
_DLPACK = BufferExport(to_dlpack, tensor_team)
_FLOAT8 = BufferExport(_export_bytes, tensor_team)


class EagerBackend(MutableBackend):
    def __init__(self) -> None:
        super().__init__()
        self.pads = EagerPads(self)

    def toolkit(self, x: Tensor) -> Toolkit:
        return TorchToolkit(x)

    def is_own(self, other: object, x: Tensor) -> bool:
        return isinstance(other, Tensor)

    def layout(self, x: Tensor) -> Layout:
        size = x.itemsize
        return Layout(tuple(x.shape), tuple(stride * size for stride in x.stride()), size)

    def allocator(self, order: Shape) -> Allocate:
        return _allocate

    def overlaps(self, x: Tensor, out: Tensor) -> bool:
        here, there = x.data_ptr(), out.data_ptr()
        if (
            here >= there + out.untyped_storage().nbytes()
            or there >= here + x.untyped_storage().nbytes()
        ):
            return False
        if x.is_meta or x.numel() == 0 or out.numel() == 0:
            return False
        return overlap(here, self.layout(x), there, self.layout(out))

    def start_writing(self, y: Tensor, what: str) -> None:
        if y.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{what} was made in inference mode, and is read-only outside it")
        torch.autograd.graph.increment_version(y)  # Autograd may have saved the old values.

    def exporter(self, x: Tensor) -> BufferExport | None:
        if not x.is_cpu or _settings.engine == "portable":
            return None
        return _FLOAT8 if x.itemsize == 1 and x.is_floating_point() else _DLPACK

    def is_c_order(self, x: Tensor) -> bool:
        return bool(x.is_contiguous())

    def fill_bytes(self, number: complex, dtype: torch.dtype) -> bytes:
        if dtype in _NUMPY_DTYPES:  # NumPy is ten times quicker, and rounds these alike.
            return np.array(number, _NUMPY_DTYPES[dtype]).tobytes()
        return bytes(torch.tensor([number], dtype=dtype, device="cpu").view(torch.uint8).tolist())

    def engine(self, x: Tensor, fills: Sequence[object] = ()) -> Engine | None:
        is_wanted = _settings.engine == "triton" or x.nbytes >= MIN_TRITON_BYTES
        triton = triton_for(x) if is_wanted and all(map(is_number, fills)) else None
        return triton or super().engine(x)


class EagerPads(MutablePads):
    def prepare_open(
        self, action: str, x: Tensor, job: Job, out: Tensor | None = None
    ) -> PreparedOpen:
        is_launched = is_accelerated(x) and _settings.engine != "portable" and out is None
        gather = gathers.prepare(action, x, job) if is_launched else None
        return gather or super().prepare_open(action, x, job, out)


def triton_for(x: Tensor) -> "Triton | None":
    if not (
        _settings.engine == "triton"
        or (_settings.engine == "native" and x.is_cuda and _runs_triton(x.device))
    ):
        return None
    from anypad._engines.triton import launches

    fill_bytes = functools.partial(EAGER.fill_bytes, dtype=x.dtype)
    return launches.Triton(x, fill_bytes) if launches.takes(x) else None


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    """True on NVIDIA's GPUs from Ampere on, if Triton 3.6 or later is there and can build."""
    if torch.version.cuda is None or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # It needs a C compiler.
    except Exception:
        return False
    return tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)


def _allocate(like: Tensor, shape: Shape, strides: Shape) -> Tensor:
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
