"""Subclasses of ndarray: their data is padded as a plain array, then wrapped again."""

from collections.abc import Hashable, Sequence

import numpy as np

from anypad._backends.base import Call, Slots
from anypad._backends.numpy import NUMPY, NumpyBackend
from anypad._fills import Fills, zero_fills
from anypad._plan import Plan
from anypad._types import Array, type_name


class SubclassBackend(NumpyBackend):
    def signature(self, x: Array) -> Hashable | None:
        return None

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is None:
            pad = NUMPY.prepare_pad(np.asarray(x), plan, fills, None)
            return lambda x, _: x.__array_wrap__(pad(np.asarray(x), None), None, False)
        return NUMPY.prepare_pad(x, plan, fills, out)

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        adjoint = NUMPY.prepare_adjoint(np.asarray(y), plan)
        return lambda y, _: y.__array_wrap__(adjoint(np.asarray(y), None), None, False)


class MaskedBackend(SubclassBackend):
    """The mask is padded with the data, and constant cells are unmasked."""

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        check_copies(plan)
        if out is not None and not isinstance(out, np.ma.MaskedArray):
            raise TypeError(f"out is a {type_name(out)}, but x is a masked array")
        pad = NUMPY.prepare_pad(x.data, plan, fills, None if out is None else out.data)

        def pad_masked(x: Array, out: Array | None) -> Array:
            mask = np.ma.getmaskarray(x)
            mask = NUMPY.prepare_pad(mask, plan, zero_fills(plan), None)(mask, None)
            if out is None:
                return _masked_like(x, pad(x.data, None), mask)
            pad(x.data, out.data)
            _mask_of(out)[...] = mask
            return out

        return pad_masked

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Call:
        check_copies(plan)
        fill_data = NUMPY.prepare_halo(y.data, plan, fills)

        def fill_halo(y: Array, _: None) -> Array:
            if y.mask is not np.ma.nomask:
                NUMPY.prepare_halo(y.mask, plan, zero_fills(plan))(y.mask, None)
            fill_data(y.data, None)
            return y

        return fill_halo

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        raise TypeError("pad_adjoint sums cells, so it cannot keep a mask. Use y.filled(0)")

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        return None

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        for plan in plans:
            check_copies(plan)
        data = NUMPY.stack([x.data for x in items], plans, fills)
        masks = [np.ma.getmaskarray(x) for x in items]
        return _masked_like(items[0], data, NUMPY.stack(masks, plans, list(map(zero_fills, plans))))


def _masked_like(x: Array, data: Array, mask: Array) -> Array:
    return np.ma.MaskedArray(data, mask, fill_value=x.fill_value, hard_mask=x.hardmask)


def _mask_of(y: Array) -> Array:
    """A mask that can be written, even where it is hard or was never made."""
    if y.mask is np.ma.nomask:
        y.mask = False
    return y.mask


def check_copies(plan: Plan) -> None:
    for border in plan.borders:
        if border.mode.takes != "anything":
            raise TypeError(
                f"mode {border.mode.name!r} computes its cells, so it cannot keep a mask. Use a "
                "mode that copies, such as 'reflect', or pad x.filled()"
            )


SUBCLASS = SubclassBackend()
MASKED = MaskedBackend()
