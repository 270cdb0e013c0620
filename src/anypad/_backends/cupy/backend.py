"""CuPy arrays: one allocation, which the portable engine writes in place."""

from collections.abc import Hashable

import cupy
import numpy as np

from anypad._backends.mutable import Allocate, MutableBackend, transposing_allocator
from anypad._layout import Layout, overlap
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


class CupyBackend(MutableBackend):
    def signature(self, x: Array) -> Hashable | None:
        return ("cupy", x.dtype, x.device.id, cupy.cuda.Device().id), x.shape, x.strides

    def toolkit(self, x: Array) -> Toolkit:
        if x.device != cupy.cuda.Device():  # CuPy would put the result on the current one.
            raise ValueError(
                f"the array is on {x.device}, which is not CuPy's current device. "
                "Make the call within `with x.device:`"
            )
        kit = super().toolkit(x)
        kit.is_accelerated = True
        return kit

    def is_own(self, fill: Array, x: Array) -> bool:
        return isinstance(fill, cupy.ndarray)

    def host_values(self, fill: Array) -> None:
        return None

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        return cupy.asarray(values.astype(kit.dtype))

    def layout(self, x: Array) -> Layout:
        return Layout(x.shape, x.strides, x.itemsize)

    def allocator(self, order: Shape) -> Allocate:
        return transposing_allocator(cupy.empty, order)

    def exporter(self, x: Array) -> None:
        return None

    def start_writing(self, y: Array, what: str) -> None:
        """Checks nothing, since CuPy's arrays are never read-only."""

    def overlaps(self, x: Array, out: Array) -> bool:
        if x.size == 0 or out.size == 0:
            return False
        return overlap(x.data.ptr, self.layout(x), out.data.ptr, self.layout(out))


CUPY = CupyBackend()
