"""Arrays in a store, such as Zarr's and HDF5's, of which `window` reads only what it needs."""

import math

import numpy as np

from anypad._backends.base import FillAdopter, Pads, Prepared, Signature
from anypad._backends.numpy.backend import NUMPY, NumpyBackend
from anypad._checks import type_name
from anypad._layout import Layout
from anypad._spec.fills import Fills, Job, has_own_arithmetic
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array


def is_stored(x: object) -> bool:
    return all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))


class Stored:
    """Wraps an array in a store. Each slice is one read, and its result is checked."""

    def __init__(self, store: Array) -> None:
        self.store, self.shape = store, tuple(map(int, store.shape))
        self.ndim = len(self.shape)
        try:
            self.dtype = np.dtype(store.dtype)
        except TypeError:
            raise TypeError(
                f"a {type_name(store)} has dtype {store.dtype!r}, which is not one of NumPy's"
            ) from None
        if self.dtype.shape:
            raise TypeError(f"each cell of the {type_name(store)} is an array. Read it into memory")

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        spans = [span.indices(n)[:2] for span, n in zip(index, self.shape, strict=False)]
        shape = tuple(stop - start for start, stop in spans)
        if math.prod(shape) == 0:
            return np.empty(shape, self.dtype)
        found = self.store[tuple(slice(*span) for span in spans)]
        if np.ma.is_masked(found) or has_own_arithmetic(found):
            raise TypeError(
                f"the {type_name(self.store)} gave a {type_name(found)}, whose mask or unit would "
                "be lost. Read it into memory first, or have it give plain arrays"
            )
        cells = np.asarray(found) if shape else np.asarray(found, self.dtype)
        if cells.shape != shape or not np.can_cast(cells.dtype, self.dtype, "equiv"):
            raise TypeError(
                f"the {type_name(self.store)} gave {cells.dtype} of shape {cells.shape} for a "
                f"slice that should be {self.dtype} of shape {shape}. If it scales what it reads, "
                "turn that off, or read it into memory first"
            )
        return cells


class StoredBackend(NumpyBackend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = StoredFills(self)
        self.pads = StoredPads(self)

    def signature(self, x: object) -> Signature | None:
        return None


class StoredFills(FillAdopter):
    def adopt(self, fill: Array, x: Stored, kit: Toolkit) -> Array:
        return NUMPY.fills.adopt(fill, _like(x), kit)


class StoredPads(Pads):
    def prepare(
        self, action: str, x: Stored, plan: Plan, fills: Fills, out: Array | None = None
    ) -> Prepared:
        """Only `window` takes a stored array, so the action is a pad."""
        like = _like(x)
        if out is None:
            out = np.empty(plan.padded_shape, x.dtype)
        elif not NUMPY.is_own(out, like):
            raise TypeError(
                f"out is a {type_name(out)}, but a stored array needs a NumPy array as out"
            )
        NUMPY.check_out(like, plan, out)
        NUMPY.check_distinct_cells(out, "out")
        NUMPY.start_writing(out, "out")
        job, layout = Job.of(plan, fills), Layout(out.shape, out.strides, out.itemsize)
        write = NUMPY.prepare_write(like, job, None, layout)

        def read(x: Stored, _: Array | None) -> Array:
            write(x, np.asarray(out), *job.operands)
            return out

        return read


def _like(x: Stored) -> np.ndarray:
    return np.empty((0,) * x.ndim, x.dtype)


STORED = StoredBackend()
