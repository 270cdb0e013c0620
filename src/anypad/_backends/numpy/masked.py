"""NumPy's masked arrays.

Where every mode copies, the native engine pads the data and then the mask. Any other job runs on
the portable engine, which carries the mask through each step.
"""

from collections.abc import Sequence

import numpy as np
from numpy.ma import getdata

from anypad._backends.base import Batches, Filters, OpenPads, PreparedOpen, Signature
from anypad._backends.mutable import Allocate
from anypad._backends.numpy.backend import NUMPY, NumpyBackend, NumpyFills
from anypad._backends.numpy.dtypes import describe_dtype
from anypad._backends.numpy.subclasses import (
    SUBCLASS,
    as_batch_of,
    check_same_attributes,
    moved_lengths,
    refuse_rows_of_items,
    refuse_values_per_cell,
    with_attributes_of,
    wrapped,
)
from anypad._checks import type_name
from anypad._engines.portable.masked import MaskedToolkit
from anypad._spec.fills import Fills, Job, is_zero
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


class _MaskedCells(NumpyBackend):
    """The portable engine on masked arrays of plain numbers, whose masks can be written."""

    def toolkit(self, x: Array) -> Toolkit:
        return masked_toolkit(x.dtype, x.ndim)

    def is_own(self, other: object, x: Array) -> bool:
        return True

    def exporter(self, x: Array) -> None:
        return None

    def allocator(self, order: Shape) -> Allocate:
        allocate = super().allocator(order)
        return lambda *arguments: np.ma.MaskedArray(allocate(*arguments), False)


def masked_toolkit(dtype: np.dtype, rank: int) -> Toolkit:
    return MaskedToolkit(dtype, describe_dtype(dtype), rank)


class MaskedBackend(NumpyBackend):
    """The data goes to the backend for subclasses, since it may carry more, such as a unit."""

    def __init__(self) -> None:
        super().__init__()
        self.fills = MaskedFills(self)
        self.pads = MaskedPads(self)
        self.filters = MaskedFilters(self)
        self.batches = MaskedBatches(self)

    def signature(self, x: Array) -> Signature | None:
        if x.dtype.hasobject:
            return None
        mask = np.ma.getmask(x)
        mask_strides = None if mask is np.ma.nomask else mask.strides
        return (x.__class__, x.dtype), x.shape, x.strides, mask_strides


class MaskedFills(NumpyFills):
    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        if fill is np.ma.masked:
            return np.ma.MaskedArray(np.zeros((), x.dtype), True)
        if not isinstance(fill, np.ma.MaskedArray):
            return SUBCLASS.fills.adopt(fill, getdata(x), kit)
        cells = fill.filled(0) if describe_dtype(fill.dtype).kind != "other" else getdata(fill)
        return np.ma.MaskedArray(SUBCLASS.fills.adopt(cells, getdata(x), kit), fill.mask.copy())


class MaskedPads(OpenPads):
    def prepare_open(
        self, action: str, x: Array, job: Job, out: Array | None = None
    ) -> PreparedOpen:
        if action == "pad_adjoint":
            raise TypeError("pad_adjoint sums cells, so it cannot keep a mask. Use y.filled(0)")
        if action == "fill_halo":
            return self._open_halo(x, job)
        if out is not None and not isinstance(out, np.ma.MaskedArray):
            raise TypeError(f"out is a {type_name(out)}, but x is a masked array")
        open_pad = self._open_copied if job.plan.only_copies else self._open_computed
        pad = open_pad(x, job, out)
        if type(x) is np.ma.MaskedArray and job.plan.only_copies:
            return pad  # The backend for subclasses checks its data.
        moved = moved_lengths(x, job.plan)

        def pad_subclass(x: Array, out: Array | None, *operands: Array | complex) -> Array:
            refuse_values_per_cell(x, moved)
            return pad(x, out, *operands)

        return pad_subclass

    def unpad(self, y: Array, plan: Plan) -> Array:
        return SUBCLASS.pads.unpad(y, plan)

    def _open_copied(self, x: Array, job: Job, out: Array | None) -> PreparedOpen:
        target, crops = None if out is None else getdata(out), job.plan.crops
        pad = SUBCLASS.pads.prepare_open(
            "pad", getdata(x), job.with_values(_data(job.operands)), target
        )

        def whole_mask(x: Array) -> Array:
            # Do not build a full mask for a crop: it may be far larger than the result.
            is_plain = x.mask is np.ma.nomask and crops
            return np.broadcast_to(x.mask, x.shape) if is_plain else np.ma.getmaskarray(x)

        pad_mask = NUMPY.pads.prepare_open("pad", whole_mask(x), _for_masks(job), None)

        def pad_masked(x: Array, out: Array | None, *operands: Array | complex) -> Array:
            mask = pad_mask(whole_mask(x), None, *_masks(operands))
            if out is None:
                return _masked_like(x, pad(getdata(x), None, *_data(operands)), mask)
            self._check_both_writable(out, "out")
            pad(getdata(x), getdata(out), *_data(operands))
            _mask_of(out)[...] = mask
            return out

        return pad_masked

    def _open_computed(self, x: Array, job: Job, out: Array | None) -> PreparedOpen:
        if out is not None:
            SUBCLASS.check_out(getdata(x), job.plan, getdata(out))
        plan = job.plan
        pad = _CELLS.pads.prepare_open("pad", _plain(x), job, None if out is None else _plain(out))

        def pad_masked(x: Array, out: Array | None, *operands: Array | complex) -> Array:
            if out is None:
                y = pad(_plain(x), None, *operands)
                return _masked_like(x, wrapped(getdata(x), y.data), y.mask)
            SUBCLASS.check_out(getdata(x), plan, getdata(out))
            self._check_both_writable(out, "out")
            _mask_of(out)
            pad(_plain(x), _plain(out), *operands)
            return out

        return pad_masked

    def _open_halo(self, y: Array, job: Job) -> PreparedOpen:
        numbers = job.with_values(_data(job.operands))
        fill_data = SUBCLASS.pads.prepare_open("fill_halo", getdata(y), numbers, None)
        has_mask = y.mask is not np.ma.nomask or len(_masks(job.operands)) > 0
        fill_mask = fill_cells = None
        if has_mask and job.plan.only_copies:
            fill_mask = NUMPY.pads.prepare_open(
                "fill_halo", np.ma.getmaskarray(y), _for_masks(job), None
            )
        elif has_mask:
            fill_cells = _CELLS.pads.prepare_open("fill_halo", _plain(y), job, None)

        def fill_halo(y: Array, _: None, *operands: Array | complex) -> Array:
            self._check_both_writable(y, "the array")
            mask = _mask_of(y) if has_mask else None
            if fill_cells is not None:
                fill_cells(_plain(y), None, *operands)
                return y
            fill_data(getdata(y), None, *_data(operands))
            if fill_mask is not None:
                fill_mask(mask, None, *_masks(operands))
            return y

        return fill_halo

    def _check_both_writable(self, y: Array, what: str) -> None:
        """Checks the data and the mask before either is written, so an error changes nothing."""
        NUMPY.start_writing(getdata(y), what)
        if y.mask is not np.ma.nomask:
            NUMPY.start_writing(y.mask, f"the mask of {what}")
            NUMPY.check_distinct_cells(y.mask, f"the mask of {what}")


class MaskedFilters(Filters):
    def slide(self, padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
        """A window is masked if a tap that is not zero reads a masked cell."""
        sums = NUMPY.filters.slide(_plain(padded).filled(0), filter, weights)
        taps = [(each.cells != 0).astype(np.float32) for each in weights]
        holes = np.ma.getmaskarray(padded).astype(np.float32)
        mask = NUMPY.filters.slide(holes, filter, [Weights(each, each) for each in taps]) > 0
        return _masked_like(padded, wrapped(getdata(padded), sums), mask)


class MaskedBatches(Batches):
    def unify(self, items: list[Array]) -> list[Array]:
        pairs = [(x, getdata(x)) for x in items]
        if any(type(x) is not np.ma.MaskedArray for x in items):
            first, *others = [_masked_like(x, data.copy(), x.mask) for x, data in pairs]
            for index, x in enumerate(others, 1):
                check_same_attributes(first, x, index)
        unified = SUBCLASS.batches.unify([data for _, data in pairs])
        return [
            x if new is old else _masked_like(x, new, x.mask)
            for (x, old), new in zip(pairs, unified, strict=True)
        ]

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        if not all(plan.only_copies for plan in plans):
            batch = _CELLS.batches.stack([*map(_plain, items)], plans, fills)
            refuse_rows_of_items(items, batch)
            data = as_batch_of([*map(getdata, items)], batch.data)
            return _masked_like(items[0], data, batch.mask)
        jobs = [*map(Job.of, plans, fills)]
        numbers = [job.filler()(_data(job.operands)) for job in jobs]
        data = SUBCLASS.batches.stack([getdata(x) for x in items], plans, numbers)
        masks = [np.ma.getmaskarray(x) for x in items]
        mask = NUMPY.batches.stack(masks, plans, [_for_masks(job).fills for job in jobs])
        refuse_rows_of_items(items, data)
        return _masked_like(items[0], data, mask)


def _plain(x: Array) -> Array:
    """A view of the numbers and the mask of `x`, with no subclass and no hard mask."""
    refuse_values_per_cell(getdata(x))
    return np.ma.MaskedArray(np.asarray(getdata(x)), x.mask)


def _is_masked_array(operand: object) -> bool:
    return isinstance(operand, np.ma.MaskedArray)


def _data(operands: Sequence[Array]) -> list[Array | complex]:
    return [each.data if _is_masked_array(each) else each for each in operands]


def _masks(operands: Sequence[Array | complex]) -> list[Array]:
    return [np.ma.getmaskarray(each) for each in operands if _is_masked_array(each)]


def _for_masks(job: Job) -> Job:
    """The job on the mask. Its operands are the masks of those that have one."""
    masks = [np.ma.getmaskarray(each) if _is_masked_array(each) else 0 for each in job.operands]
    return Job(job.plan, job.filler()(masks), [mask for mask in masks if not is_zero(mask)])


def _masked_like(x: Array, data: Array, mask: Array) -> Array:
    if x is np.ma.masked:
        return np.ma.MaskedArray(data, mask)
    if type(x) is np.ma.MaskedArray:
        return np.ma.MaskedArray(data, mask, fill_value=x.fill_value, hard_mask=x.hardmask)
    # A masked array's own `__array_wrap__` is for ufuncs, and would keep the old mask.
    result: Array = np.ndarray.__array_wrap__(x, np.asarray(data), None, False)
    result.soften_mask().mask = mask
    return with_attributes_of(x, result.harden_mask() if x.hardmask else result)


def _mask_of(y: Array) -> Array:
    """The mask of `y` as an array that can be written, even if it is hard or was `nomask`."""
    if y.mask is np.ma.nomask:
        y.mask = False
    return y.mask


_CELLS, MASKED = _MaskedCells(), MaskedBackend()
