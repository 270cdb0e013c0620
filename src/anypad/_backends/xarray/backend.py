"""xarray's DataArray: its data goes to that library's backend, and its labels follow."""

from collections.abc import Callable, Sequence
from typing import Any

import xarray as xr

from anypad._backends.base import Backend, Call
from anypad._backends.numpy.stored import STORED, Stored
from anypad._backends.slots import Slots
from anypad._backends.stencil import Stencil
from anypad._backends.xarray.labels import aligned, labelled
from anypad._spec.arguments import Dimensions
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape, type_name

_BATCH = "batch"


class XarrayBackend(Backend):
    def __init__(self, recognise: Callable[[Any], tuple[Backend, Array]]) -> None:
        self._recognise = recognise

    def _inner(self, x: Array) -> Backend:
        return self._recognise(x.data)[0]

    def _data(self, x: Array) -> Array:
        return x.data

    def shape(self, x: Array) -> Shape:
        return self._inner(x).shape(self._data(x))

    def dimensions(self, x: Array) -> Dimensions:
        return Dimensions(x.ndim, x.dims)

    def device(self, x: Array) -> Any:
        return self._inner(x).device(x.data)

    def toolkit(self, x: Array) -> Toolkit:
        return self._inner(x).toolkit(self._data(x))

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if isinstance(fill, xr.DataArray):
            if not set(fill.dims) <= set(x.dims):
                raise ValueError(f"the fill has dimensions {fill.dims}, but the array has {x.dims}")
            cells = aligned(fill, x).variable.set_dims(x.dims)
            fill = cells.data if x.chunks is not None else cells.compute().data
        return self._inner(x).adopt_fill(fill, self._data(x), kit)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            raise self.immutable("out=", x)
        pad = self._inner(x).prepare_pad(self._data(x), plan, fills, None)
        return lambda x, _: labelled(x, pad(self._data(x), None), plan)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        adjoint = self._inner(y).prepare_adjoint(y.data, plan, factors)
        return lambda y, _: labelled(y, adjoint(y.data, None), plan.reversed(self.toolkit(y)))

    def is_one_block(self, x: Array) -> bool:
        return False

    def map_blocks(self, stencil: Stencil, x: Array, plan: Plan, fills: Fills) -> Array:
        """A dimension whose length the function changes loses its coordinates."""
        data = self._inner(x).map_blocks(stencil, x.data, plan, fills)
        sizes = zip(x.dims, x.shape, data.shape, strict=True)
        changed = {name for name, old, new in sizes if old != new}
        stale = [name for name, labels in x.coords.items() if changed & set(labels.dims)]
        coordinates = x.drop_vars(stale).coords
        return xr.DataArray(data, coordinates, x.dims, attrs=x.attrs).rename(x.name)

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        """The batch keeps the name, attributes and coordinates that all its items share."""
        if len({self._inner(x) for x in items}) > 1:
            kinds = sorted({type_name(x.data) for x in items})
            raise TypeError(f"the items hold {' and '.join(kinds)}. Give them all one kind of data")
        first, *others = padded = self.pad_each(items, plans, fills)
        if _BATCH in first.dims:
            raise ValueError(f"the new dimension is named {_BATCH!r}, so an item's cannot be")
        shared = {
            name: coordinate.variable
            for name, coordinate in first.coords.items()
            if all(
                name in x.coords and x[name].variable.equals(coordinate.variable) for x in others
            )
        }
        batch = xr.Variable.concat(
            [x.variable for x in padded], _BATCH, combine_attrs="drop_conflicts"
        )
        name = first.name if all(x.name == first.name for x in others) else None
        return xr.DataArray(batch, shared).rename(name)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        mask = self._inner(items[0]).mask([x.data for x in items], slots, named)
        return xr.DataArray(mask, dims=(_BATCH, *items[0].dims))


class UnreadBackend(XarrayBackend):
    """For a window of a variable that is still in its file."""

    def _inner(self, x: Array) -> Backend:
        return STORED

    def _data(self, x: Array) -> Array:
        return Stored(x.variable)
