"""Plain NumPy arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from anypad import _settings
from anypad._backends import native_filters
from anypad._backends.base import FillAdopter, Filters, PreparedOpen, Signature, is_host_data
from anypad._backends.mutable import Allocate, MutableBackend, transposing_allocator
from anypad._backends.numpy.dtypes import describe_dtype, read_other
from anypad._checks import type_name
from anypad._engines.native.engine import BufferExport, array_team
from anypad._engines.native.filters import goal_of
from anypad._layout import Layout
from anypad._spec.fills import Job, has_own_arithmetic, is_zero
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._toolkit import HostToolkit, Toolkit
from anypad._types import Array, Shape


def _as_bytes(x: np.ndarray) -> np.ndarray:
    return x.view(np.dtype((np.void, x.itemsize)))


_NUMBERS = BufferExport(np.asarray, array_team)
_BYTES = _NUMBERS._replace(export=_as_bytes)  # The buffer protocol has no format for dates.


@functools.lru_cache(64)
def numpy_toolkit(dtype: np.dtype, rank: int) -> Toolkit:
    return HostToolkit(dtype, describe_dtype(dtype), rank)


class NumpyBackend(MutableBackend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = NumpyFills(self)
        self.filters = NumpyFilters(self)

    def signature(self, x: Array) -> Signature | None:
        # A cached call on objects would reuse one fill for all that equal it.
        dtype = x.dtype
        return None if dtype.hasobject else (dtype, x.shape, x.strides)

    def device(self, x: Array) -> None:
        return None

    def toolkit(self, x: Array) -> Toolkit:
        return numpy_toolkit(x.dtype, x.ndim)

    def is_own(self, other: object, x: Array) -> bool:
        return isinstance(other, np.ndarray) and not isinstance(other, np.ma.MaskedArray)

    def layout(self, x: Array) -> Layout:
        return Layout(x.shape, x.strides, x.itemsize)

    def allocator(self, order: Shape) -> Allocate:
        if order == tuple(sorted(order)):
            return lambda like, shape, _: np.empty(shape, like.dtype)
        if order == tuple(sorted(order, reverse=True)):
            return lambda like, shape, _: np.empty(shape, like.dtype, "F")
        return transposing_allocator(np.empty, order)

    def overlaps(self, x: Array, out: Array) -> bool:
        return np.shares_memory(x, out)

    def start_writing(self, y: Array, what: str) -> None:
        if not y.flags.writeable:
            raise ValueError(f"{what} is read-only. Copy it first")

    def exporter(self, x: Array) -> BufferExport | None:
        dtype = x.dtype
        if _settings.engine == "portable" or dtype.hasobject or dtype.itemsize == 0:
            return None
        return _NUMBERS if dtype.isnative and describe_dtype(dtype).kind != "other" else _BYTES

    def is_c_order(self, x: Array) -> bool:
        return bool(x.flags.c_contiguous)

    def fill_bytes(self, number: complex, dtype: Any) -> bytes:
        return bytes(dtype.itemsize) if is_zero(number) else np.array(number, dtype).tobytes()

    def check_out(self, x: Array, plan: Plan, out: Array) -> None:
        if has_own_arithmetic(out):
            raise TypeError(
                f"out is a {type_name(out)}, but x is a plain array. Give numpy.asarray(out)"
            )
        super().check_out(x, plan, out)


class NumpyFills(FillAdopter):
    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        if type(fill) is np.ndarray and fill.dtype == kit.dtype:
            return fill.copy()  # It may lie in the output.
        if kit.info.kind == "other" and is_host_data(fill):
            return read_other(fill, kit.dtype)
        return super().adopt(fill, x, kit)

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        return values.astype(kit.dtype)


class NumpyFilters(Filters):
    """The native engine reads the extension where its windows need it, with no padded copy."""

    backend: MutableBackend

    def prepare(self, x: Array, job: Job, filter: Filter, out: Array | None = None) -> PreparedOpen:
        backend, on_padded = self.backend, super().prepare
        if not (x.dtype.isnative and native_filters.takes(backend, x, job, filter)):
            return on_padded(x, job, filter, out)
        if out is not None:
            backend.check_out(x, filter.placed(job.plan), out)
            backend.check_distinct_cells(out, "out")
        native = native_filters.NativeFilter(backend, x, job, filter, out)

        def correlate(
            x: Array, out: Array, weights: Sequence[Weights], *operands: Array | complex
        ) -> Array:
            goal = goal_of(weights)
            if goal is None:
                return on_padded(x, job, filter, out)(x, out, weights, *operands)
            return native.result(goal, x, out, _joined(weights), operands)

        return correlate

    def slide(self, padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
        wide = padded.astype(np.promote_types(padded.dtype, np.float32), copy=False)
        job, goal = Job.of(Plan.whole(wide.shape), {}), goal_of(weights)
        if goal is None or not native_filters.takes(self.backend, wide, job, filter):
            with np.errstate(invalid="ignore", over="ignore"):  # The engine is silent too.
                return super().slide(padded, filter, weights)
        native = native_filters.NativeFilter(self.backend, wide, job, filter, None)
        y = native.result(goal, wide, None, _joined(weights), ())
        return y.astype(padded.dtype, copy=False)


def _joined(weights: Sequence[Weights]) -> Array:
    if len(weights) == 1:
        return weights[0].cells
    return np.concatenate([each.cells for each in weights])


NUMPY = NumpyBackend()
