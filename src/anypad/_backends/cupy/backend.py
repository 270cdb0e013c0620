"""CuPy arrays: one allocation, which the portable engine writes in place."""

import cupy
import numpy as np

from anypad._backends.base import FillAdopter, Signature
from anypad._backends.mutable import Allocate, MutableBackend, transposing_allocator
from anypad._layout import Layout, overlap
from anypad._toolkit import Toolkit
from anypad._types import Shape


class CupyBackend(MutableBackend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = CupyFills(self)

    def signature(self, x: cupy.ndarray) -> Signature | None:
        return ("cupy", x.dtype, x.device.id, cupy.cuda.Device().id), x.shape, x.strides

    def toolkit(self, x: cupy.ndarray) -> Toolkit:
        if x.device != cupy.cuda.Device():  # CuPy would put the result on the current one.
            raise ValueError(
                f"the array is on {x.device}, which is not CuPy's current device. "
                "Make the call within `with x.device:`"
            )
        kit = super().toolkit(x)
        kit.is_accelerated = True
        return kit

    def is_own(self, other: object, x: cupy.ndarray) -> bool:
        return isinstance(other, cupy.ndarray)

    def layout(self, x: cupy.ndarray) -> Layout:
        return Layout(x.shape, x.strides, x.itemsize)

    def allocator(self, order: Shape) -> Allocate:
        return transposing_allocator(cupy.empty, order)

    def overlaps(self, x: cupy.ndarray, out: cupy.ndarray) -> bool:
        if x.size == 0 or out.size == 0:
            return False
        return overlap(x.data.ptr, self.layout(x), out.data.ptr, self.layout(out))

    def start_writing(self, y: cupy.ndarray, what: str) -> None:
        """Checks nothing, since CuPy's arrays are never read-only."""

    def exporter(self, x: cupy.ndarray) -> None:
        return None


class CupyFills(FillAdopter):
    def host_values(self, fill: cupy.ndarray) -> None:
        return None

    def from_host(self, values: np.ndarray, kit: Toolkit) -> cupy.ndarray:
        return cupy.asarray(values.astype(kit.dtype))


CUPY = CupyBackend()
