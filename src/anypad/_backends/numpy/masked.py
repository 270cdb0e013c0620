"""NumPy's masked arrays. The mask is padded with the data, and constant cells are unmasked."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.ma import getdata

from anypad._backends.base import Call
from anypad._backends.numpy.backend import NUMPY, NumpyBackend
from anypad._backends.numpy.subclasses import SUBCLASS
from anypad._backends.slots import Slots
from anypad._checks import type_name
from anypad._spec.fills import Fills, zero_fills
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array


class MaskedBackend(NumpyBackend):
    """Pads the data and the mask separately.

    The data goes to the backend for subclasses, since it may carry more, such as a unit.
    """

    def signature(self, x: Array) -> Hashable | None:
        return None

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        return SUBCLASS.adopt_fill(fill, getdata(x), kit)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        check_copies(plan)
        if out is not None and not isinstance(out, np.ma.MaskedArray):
            raise TypeError(f"out is a {type_name(out)}, but x is a masked array")
        pad = SUBCLASS.prepare_pad(getdata(x), plan, fills, None if out is None else getdata(out))

        def pad_masked(x: Array, out: Array | None) -> Array:
            # Do not build a full mask for a crop: it may be far larger than the result.
            is_plain = x.mask is np.ma.nomask and plan.crops
            mask = np.broadcast_to(x.mask, x.shape) if is_plain else np.ma.getmaskarray(x)
            mask = NUMPY.prepare_pad(mask, plan, zero_fills(plan), None)(mask, None)
            if out is None:
                return _masked_like(x, pad(getdata(x), None), mask)
            self._check_both_writable(out, "out")
            pad(getdata(x), getdata(out))
            _mask_of(out)[...] = mask
            return out

        return pad_masked

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Call:
        check_copies(plan)
        fill_data = SUBCLASS.prepare_halo(getdata(y), plan, fills)

        def fill_halo(y: Array, _: None) -> Array:
            self._check_both_writable(y, "the array")
            fill_data(getdata(y), None)
            if y.mask is not np.ma.nomask:
                NUMPY.prepare_halo(y.mask, plan, zero_fills(plan))(y.mask, None)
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
        for plan in plans:
            check_copies(plan)
        data = SUBCLASS.stack([getdata(x) for x in items], plans, fills)
        masks = [np.ma.getmaskarray(x) for x in items]
        return _masked_like(items[0], data, NUMPY.stack(masks, plans, list(map(zero_fills, plans))))


def _masked_like(x: Array, data: Array, mask: Array) -> Array:
    result = np.ma.MaskedArray(data, mask, fill_value=x.fill_value, hard_mask=x.hardmask)
    if type(x) is not np.ma.MaskedArray and x is not np.ma.masked:
        warnings.warn(f"the result is a MaskedArray, and not a {type_name(x)}", stacklevel=2)
    return result


def _mask_of(y: Array) -> Array:
    """The mask of `y` as an array that can be written, even if it is hard or was `nomask`."""
    if y.mask is np.ma.nomask:
        y.mask = False
    return y.mask


def check_copies(plan: Plan) -> None:
    """Raises unless every mode only copies, since computed cells have no mask."""
    for border in plan.borders:
        if not border.mode.only_copies:
            work, remedy = border.mode.arithmetic
            raise TypeError(
                f"mode {border.mode.name!r} {work}, so it cannot keep a mask. Pad x.filled(), or "
                f"{remedy}"
            )


MASKED = MaskedBackend()
