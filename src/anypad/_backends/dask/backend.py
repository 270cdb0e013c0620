"""Dask arrays of NumPy chunks. Results are lazy, but arguments are checked at the call."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from anypad._backends.base import Backend, Call, is_host_data
from anypad._backends.dask import tasks
from anypad._backends.dask.graph import chunk_length, tidy, zeros
from anypad._backends.dask.overlap import map_chunks
from anypad._backends.dask.private import meta_of
from anypad._backends.dask.steps import OnDask
from anypad._backends.numpy.backend import NUMPY, numpy_toolkit
from anypad._backends.numpy.masked import MASKED, check_copies
from anypad._backends.slots import Slots
from anypad._backends.stencil import Stencil
from anypad._checks import type_name
from anypad._spec.fills import Fills, check_kind, has_own_arithmetic, zero_fills
from anypad._spec.plan import Plan
from anypad._spec.planning import make_plan
from anypad._toolkit import Toolkit, is_number, resized
from anypad._types import Array, Shape


class DaskBackend(Backend):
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

    def device(self, x: Array) -> Any:
        return None

    def toolkit(self, x: Array) -> Toolkit:
        return numpy_toolkit(x.dtype, x.ndim)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if is_host_data(fill):
            return NUMPY.adopt_fill(fill, x, kit)
        self.check_library(fill, x)
        self.shape(fill)
        if _is_masked(fill):
            raise ValueError("a fill cannot be masked: constant cells are always unmasked")
        if kit.info.kind != "other":
            check_kind(self.toolkit(fill).info, kit.info)
        if fill.dtype == x.dtype:
            return fill
        # Its values are checked as on NumPy, when they are computed.
        convert = functools.partial(tasks.convert_fill, dtype=x.dtype)
        return fill.map_blocks(convert, dtype=x.dtype, meta=np.empty((0,) * fill.ndim, x.dtype))

    def host_values(self, fill: Array) -> np.ndarray | None:
        return None

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            raise self.immutable("out=", x)
        return lambda x, _: _pad(x, plan, fills)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        if _is_masked(y):
            return MASKED.prepare_adjoint(y, plan, factors)

        def adjoint(y: Array, _: None) -> Array:
            kit = self.toolkit(y)
            if 0 in plan.shape or 0 in plan.padded_shape:
                chunks = da.core.normalize_chunks("auto", plan.shape, dtype=y.dtype)
                return zeros(y, chunks)
            is_long = kit.info.is_inexact and kit.info.bits < 64 and plan.has_long_sums
            sums = tidy(
                y.astype(kit.widest()) if is_long else y.astype("f4") if kit.info.is_half else y
            )
            wide = {key: f if is_number(f) else f.astype(sums.dtype) for key, f in factors.items()}
            return copy.copy(OnDask(sums).adjoint(sums, plan, wide).astype(y.dtype))

        return adjoint

    def is_one_block(self, x: Array) -> bool:
        return False

    def map_blocks(self, stencil: Stencil, x: Array, plan: Plan, fills: Fills) -> Array:
        if _is_masked(x):
            check_copies(plan)
        return map_chunks(stencil, x, plan, fills)

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        return _stack(items, plans, fills, items[0].dtype.itemsize)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        """A batch's mask as a Dask array, since it may have as many cells as the batch."""
        masks, plans = [], []
        for index, x in enumerate(items):
            chunks = tuple(sizes if axis in named else (1,) for axis, sizes in enumerate(x.chunks))
            masks.append(da.ones(tuple(map(sum, chunks)), dtype=bool, chunks=chunks))
            plans.append(
                make_plan(masks[-1].shape, slots.widths(index, named), {}, self.toolkit(masks[-1]))
            )
        return _stack(masks, plans, [zero_fills(plan) for plan in plans], items[0].dtype.itemsize)


def _is_masked(x: Array) -> bool:
    return isinstance(meta_of(x), np.ma.MaskedArray)


def _pad(x: Array, plan: Plan, fills: Fills, usual: Sequence[int] = ()) -> Array:
    if _is_masked(x):
        check_copies(plan)
        meta = meta_of(x)
        mask = x.map_blocks(np.ma.getmaskarray, meta=np.ma.getmaskarray(meta))
        data = x.map_blocks(np.ma.getdata, meta=np.ma.getdata(meta))
        join = functools.partial(np.ma.MaskedArray, fill_value=meta.fill_value)
        padded = _pad(data, plan, fills, usual), _pad(mask, plan, zero_fills(plan), usual)
        return da.map_blocks(join, *padded, meta=meta)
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
