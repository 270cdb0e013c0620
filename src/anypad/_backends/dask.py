"""Dask arrays of NumPy chunks. Every call is lazy, and every check is made at once."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from anypad._backends.base import Backend, Call, Slots, is_host_data
from anypad._backends.dask_graph import fold_axis, pad_axis
from anypad._backends.numpy import NUMPY, numpy_toolkit
from anypad._backends.numpy_subclasses import MASKED, check_copies
from anypad._engines import portable
from anypad._fills import Fills, zero_fills
from anypad._plan import Plan, make_plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


class DaskBackend(Backend):
    def shape(self, x: Array) -> Shape:
        if any(math.isnan(size) for size in x.shape):
            raise ValueError(
                f"padding needs every length, but the shape is {x.shape}. "
                "Call compute_chunk_sizes() first"
            )
        if not isinstance(x._meta, np.ndarray):
            raise TypeError(f"the chunks must be NumPy arrays, not {type(x._meta).__name__}")
        return tuple(map(int, x.shape))

    def device(self, x: Array) -> Any:
        return None

    def toolkit(self, x: Array) -> Toolkit:
        return numpy_toolkit(x.dtype, x.ndim)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if is_host_data(fill):
            return NUMPY.adopt_fill(fill, x, kit)
        return super().adopt_fill(fill, x, kit)

    def check_device(self, fill: Array, x: Array) -> None:
        self.shape(fill)
        if _is_masked(fill):
            raise ValueError("a fill cannot be masked: constant cells are always unmasked")

    def host_values(self, fill: Array) -> np.ndarray | None:
        return None

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            raise self.immutable("out=", x)
        return lambda x, _: _pad(x, plan, fills)

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        if _is_masked(y):
            return MASKED.prepare_adjoint(y, plan)
        uncrop = plan.reversed()

        def adjoint(y: Array, _: None) -> Array:
            sums = _tidy(y.astype(np.float32) if self.toolkit(y).info.is_half else y)
            for axis in portable.adjoint_order(plan):
                sums = pad_axis(sums, uncrop, uncrop.axes[axis.number], zero_fills(uncrop))
                sums = fold_axis(sums, axis.uncropped())
            return sums.astype(y.dtype).copy()

        return adjoint

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        return _stack(items, plans, fills)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        """As lazy as the batch, since it may have as many cells."""
        masks, plans = [], []
        for x, pairs in zip(items, slots.widths(), strict=True):
            chunks = tuple(sizes if axis in named else (1,) for axis, sizes in enumerate(x.chunks))
            masks.append(da.ones(tuple(map(sum, chunks)), dtype=bool, chunks=chunks))
            plans.append(make_plan(masks[-1].shape, pairs, {}, self.toolkit(masks[-1])))
        return _stack(masks, plans, [zero_fills(plan) for plan in plans])


def _is_masked(x: Array) -> bool:
    return isinstance(x._meta, np.ma.MaskedArray)


def _tidy(x: Array) -> Array:
    """Without empty chunks, which Dask's own operations trip over."""
    return x.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))


def _pad(x: Array, plan: Plan, fills: Fills, usual: Sequence[int] = ()) -> Array:
    if _is_masked(x):
        check_copies(plan)
        mask = _pad(da.ma.getmaskarray(x), plan, zero_fills(plan), usual)
        data = _pad(da.ma.getdata(x), plan, fills, usual)
        return da.ma.masked_array(data, mask, x._meta.fill_value)
    x = _tidy(x)
    for axis in plan.axes:
        x = pad_axis(x, plan, axis, fills, usual[axis.number] if usual else 0)
    return (x[plan.kept] if plan.crops else x).copy()


def _stack(items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
    """All items get the largest chunks, or the smallest item would shred the others."""
    usual = tuple(max(1, *sizes) for sizes in zip(*[x.chunksize for x in items], strict=True))
    jobs = zip(items, plans, fills, strict=True)
    return da.stack([_pad(*job, usual).rechunk(usual) for job in jobs])


DASK = DaskBackend()
