"""Dask arrays of NumPy chunks. Results are lazy, but arguments are checked at the call."""

import copy
import functools
import math
from collections.abc import Sequence

import dask.array as da
import numpy as np

from anypad._backends import split_filters
from anypad._backends.base import (
    Backend,
    Batches,
    FillAdopter,
    Filters,
    Pads,
    Prepared,
    PreparedOpen,
    is_host_data,
    refuse_out,
)
from anypad._backends.dask import tasks
from anypad._backends.dask.graph import chunk_length, is_masked, tidy, zeros
from anypad._backends.dask.overlap import map_chunks
from anypad._backends.dask.private import meta_of
from anypad._backends.dask.steps import OnDask
from anypad._backends.numpy.backend import NUMPY, numpy_toolkit
from anypad._backends.numpy.masked import MASKED
from anypad._backends.slots import Slots
from anypad._backends.stencil import Field, Results, Stencil
from anypad._checks import type_name
from anypad._spec.fills import MASKED_FILL, Fills, Job, check_kind, has_own_arithmetic, zero_fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._spec.planning import make_plan
from anypad._toolkit import Toolkit, is_number, resized
from anypad._types import Array, Shape


class DaskBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = DaskFills(self)
        self.pads = DaskPads(self)
        self.filters = DaskFilters(self)
        self.batches = DaskBatches(self)

    def shape(self, x: Array) -> Shape:
        if any(math.isnan(size) for size in x.shape):
            raise ValueError(
                f"padding needs the length of every axis, but the shape is {x.shape}. "
                "Call compute_chunk_sizes() first"
            )
        meta = meta_of(x)
        if not isinstance(meta, np.ndarray) or has_own_arithmetic(meta):
            raise TypeError(f"the chunks must be plain NumPy arrays, not {type_name(meta)}")
        return tuple(map(int, x.shape))

    def device(self, x: Array) -> None:
        return None

    def toolkit(self, x: Array) -> Toolkit:
        return numpy_toolkit(x.dtype, x.ndim)

    def is_split(self, x: Array) -> bool:
        return True

    def map_blocks(self, stencil: Stencil, fields: Sequence[Field]) -> Results:
        return map_chunks(stencil, fields)


class DaskFills(FillAdopter):
    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        if is_host_data(fill):
            return _of_chunks(x).fills.adopt(fill, meta_of(x), kit)
        self.check_library(fill, x)
        self.backend.shape(fill)  # It checks the chunks.
        if is_masked(fill) and not is_masked(x):
            raise ValueError(MASKED_FILL)
        if kit.info.kind != "other":
            check_kind(self.backend.toolkit(fill).info, kit.info)
        if fill.dtype == x.dtype:
            return fill
        # Its values are checked as on NumPy, when they are computed.
        convert = functools.partial(tasks.convert_fill, dtype=x.dtype)
        return fill.map_blocks(convert, dtype=x.dtype, meta=meta_of(fill).astype(x.dtype))

    def host_values(self, fill: Array) -> np.ndarray | None:
        return None


class DaskPads(Pads):
    def prepare_pad(self, x: Array, plan: Plan, fills: Fills) -> Prepared:
        return lambda x, _: _pad(x, plan, fills)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Prepared:
        if is_masked(y):
            return MASKED.pads.prepare("pad_adjoint", y, plan, factors)  # It refuses.
        return lambda y, _: _adjoint(y, plan, factors)


class DaskFilters(Filters):
    def adopt_kernel(self, kernel: Array, x: Array) -> Weights:
        """Every task needs the whole kernel, so a lazy one is computed."""
        is_lazy = self.backend.is_own(kernel, x)
        return super().adopt_kernel(kernel.compute() if is_lazy else kernel, x)

    def prepare(self, x: Array, job: Job, filter: Filter, out: Array | None = None) -> PreparedOpen:
        refuse_out(x, out)
        correlate = split_filters.prepare(self.backend, _of_chunks(x).filters, x, job, filter)
        if all(x.numblocks[axis] == 1 for axis in filter.channels):
            return correlate
        # A chunk does not know its place, so it must hold all the channels that have a kernel.
        chunks = {**dict.fromkeys(range(x.ndim), "auto"), **dict.fromkeys(filter.channels, -1)}
        return lambda x, *others: correlate(x.rechunk(chunks), *others)


class DaskBatches(Batches):
    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        return _stack(items, plans, fills, items[0].dtype.itemsize)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        """A batch's mask as a Dask array, since it may have as many cells as the batch."""
        masks, plans = [], []
        for index, x in enumerate(items):
            chunks = tuple(sizes if axis in named else (1,) for axis, sizes in enumerate(x.chunks))
            ones = da.ones(tuple(map(sum, chunks)), dtype=bool, chunks=chunks)
            masks.append(ones)
            plans.append(make_plan(ones.shape, slots.widths(index, named), {}, DASK.toolkit(ones)))
        return _stack(masks, plans, [zero_fills(plan) for plan in plans], items[0].dtype.itemsize)


def _of_chunks(x: Array) -> Backend:
    return MASKED if is_masked(x) else NUMPY


def _adjoint(y: Array, plan: Plan, factors: Fills) -> Array:
    if 0 in plan.shape or 0 in plan.padded_shape:
        wanted = -1 if 0 in plan.shape else "auto"  # Dask's choice divides by the number of cells.
        return zeros(y, da.core.normalize_chunks(wanted, plan.shape, dtype=y.dtype))
    kit, sums = DASK.toolkit(y), y
    if kit.info.is_inexact and kit.info.bits < 64 and plan.has_long_sums:
        sums = y.astype(kit.widest())
    elif kit.info.is_half:
        sums = y.astype(np.float32)
    sums = tidy(sums)
    wide = {key: f if is_number(f) else f.astype(sums.dtype) for key, f in factors.items()}
    return copy.copy(OnDask(sums).adjoint(sums, plan, wide).astype(y.dtype))


def _pad(x: Array, plan: Plan, fills: Fills, usual: Sequence[int] = ()) -> Array:
    x = tidy(x)
    y = OnDask(x, usual).pad(x, plan, fills)
    return copy.copy(y)  # Assigning to it must not change the input.


def _stack(
    items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills], itemsize: int
) -> Array:
    """Pads and stacks items, all with the largest chunk size among them.

    Otherwise the smallest item's chunks would fragment the others.
    """
    usual = [max(1, *[max(x.chunks[axis]) for x in items]) for axis in range(items[0].ndim)]
    for axis, length in enumerate(plans[0].padded_shape):
        count = max(x.numblocks[axis] for x in items)
        across = math.prod(resized(tuple(usual), axis, itemsize))
        usual[axis] = max(1, min(length, chunk_length(length, usual[axis], count, across)))
    jobs = zip(items, plans, fills, strict=True)
    return da.stack([_pad(*job, usual).rechunk(tuple(usual)) for job in jobs])


DASK = DaskBackend()
