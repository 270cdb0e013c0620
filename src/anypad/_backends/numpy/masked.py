"""NumPy's masked arrays.

Where every mode copies, the native engine pads the data and then the mask. Any other job runs on
the portable engine, which carries the mask through each step.
"""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.ma import getdata

from anypad._backends.base import Call
from anypad._backends.mutable import Allocate
from anypad._backends.numpy.backend import NUMPY, NumpyBackend
from anypad._backends.numpy.dtypes import describe_dtype
from anypad._backends.numpy.subclasses import SUBCLASS, as_batch_of, refuse_values_per_cell, wrapped
from anypad._backends.slots import Slots
from anypad._checks import type_name
from anypad._engines.portable.masked import MaskedToolkit
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


class _MaskedCells(NumpyBackend):
    """The portable engine on masked arrays of plain numbers, whose masks can be written."""

    def toolkit(self, x: Array) -> Toolkit:
        return masked_toolkit(x.dtype, x.ndim)

    def is_own(self, fill: Array, x: Array) -> bool:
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

    def signature(self, x: Array) -> Hashable | None:
        return None

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if fill is np.ma.masked:
            return np.ma.MaskedArray(np.zeros((), x.dtype), True)
        if not isinstance(fill, np.ma.MaskedArray):
            return SUBCLASS.adopt_fill(fill, getdata(x), kit)
        cells = fill.filled(0) if describe_dtype(fill.dtype).kind != "other" else getdata(fill)
        return np.ma.MaskedArray(SUBCLASS.adopt_fill(cells, getdata(x), kit), fill.mask.copy())

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None and not isinstance(out, np.ma.MaskedArray):
            raise TypeError(f"out is a {type_name(out)}, but x is a masked array")
        if not plan.only_copies:
            return self._prepare_computed(x, plan, fills, out)
        target = None if out is None else getdata(out)
        pad = SUBCLASS.prepare_pad(getdata(x), plan, _data_of(fills), target)

        def pad_masked(x: Array, out: Array | None) -> Array:
            # Do not build a full mask for a crop: it may be far larger than the result.
            is_plain = x.mask is np.ma.nomask and plan.crops
            mask = np.broadcast_to(x.mask, x.shape) if is_plain else np.ma.getmaskarray(x)
            mask = NUMPY.prepare_pad(mask, plan, _masks_of(fills), None)(mask, None)
            if out is None:
                return _masked_like(x, pad(getdata(x), None), mask)
            self._check_both_writable(out, "out")
            pad(getdata(x), getdata(out))
            _mask_of(out)[...] = mask
            return out

        return pad_masked

    def _prepare_computed(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            SUBCLASS.check_out(getdata(x), plan, getdata(out))
        pad = _CELLS.prepare_pad(_plain(x), plan, fills, None if out is None else _plain(out))

        def pad_masked(x: Array, out: Array | None) -> Array:
            if out is None:
                y = pad(_plain(x), None)
                return _masked_like(x, wrapped(getdata(x), y.data), y.mask)
            self._check_both_writable(out, "out")
            _mask_of(out)
            pad(_plain(x), _plain(out))
            return out

        return pad_masked

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Call:
        fill_data = SUBCLASS.prepare_halo(getdata(y), plan, _data_of(fills))

        def fill_halo(y: Array, _: None) -> Array:
            self._check_both_writable(y, "the array")
            if any(isinstance(fill, np.ma.MaskedArray) for fill in fills.values()):
                _mask_of(y)
            if y.mask is np.ma.nomask:
                fill_data(getdata(y), None)
            elif plan.only_copies:
                fill_data(getdata(y), None)
                NUMPY.prepare_halo(y.mask, plan, _masks_of(fills))(y.mask, None)
            else:
                _CELLS.prepare_halo(_plain(y), plan, fills)(_plain(y), None)
            return y

        return fill_halo

    def _check_both_writable(self, y: Array, what: str) -> None:
        """Checks the data and the mask before either is written, so an error changes nothing."""
        self.start_writing(getdata(y), what)
        if y.mask is not np.ma.nomask:
            self.start_writing(y.mask, f"the mask of {what}")
            self.check_distinct_cells(y.mask, f"the mask of {what}")

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        raise TypeError("pad_adjoint sums cells, so it cannot keep a mask. Use y.filled(0)")

    def unify(self, items: list[Array]) -> list[Array]:
        pairs = [(x, getdata(x)) for x in items]
        unified = SUBCLASS.unify([data for _, data in pairs])
        return [
            x if new is old else _masked_like(x, new, x.mask)
            for (x, old), new in zip(pairs, unified, strict=True)
        ]

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        return None

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        if not all(plan.only_copies for plan in plans):
            batch = _CELLS.stack([*map(_plain, items)], plans, fills)
            return _masked_like(items[0], as_batch_of(getdata(items[0]), batch.data), batch.mask)
        data = SUBCLASS.stack([getdata(x) for x in items], plans, [*map(_data_of, fills)])
        masks = [np.ma.getmaskarray(x) for x in items]
        return _masked_like(items[0], data, NUMPY.stack(masks, plans, [*map(_masks_of, fills)]))


def _plain(x: Array) -> Array:
    """A view of the numbers and the mask of `x`, with no subclass and no hard mask."""
    refuse_values_per_cell(getdata(x))
    return np.ma.MaskedArray(np.asarray(getdata(x)), x.mask)


def _data_of(fills: Fills) -> Fills:
    return {k: f.data if isinstance(f, np.ma.MaskedArray) else f for k, f in fills.items()}


def _masks_of(fills: Fills) -> Fills:
    masked = {key: fill for key, fill in fills.items() if isinstance(fill, np.ma.MaskedArray)}
    return dict.fromkeys(fills, 0) | {key: np.ma.getmaskarray(f) for key, f in masked.items()}


def _masked_like(x: Array, data: Array, mask: Array) -> Array:
    if x is np.ma.masked:
        return np.ma.MaskedArray(data, mask)
    result = np.ma.MaskedArray(data, mask, fill_value=x.fill_value, hard_mask=x.hardmask)
    if type(x) is not np.ma.MaskedArray:
        warnings.warn(f"the result is a MaskedArray, and not a {type_name(x)}", stacklevel=2)
    return result


def _mask_of(y: Array) -> Array:
    """The mask of `y` as an array that can be written, even if it is hard or was `nomask`."""
    if y.mask is np.ma.nomask:
        y.mask = False
    return y.mask


_CELLS, MASKED = _MaskedCells(), MaskedBackend()
