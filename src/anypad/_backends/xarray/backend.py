"""xarray's DataArray: its data goes to that library's backend, and its labels follow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xarray as xr

from anypad._backends.base import Backend, Call
from anypad._backends.numpy.stored import STORED, Stored
from anypad._backends.slots import Slots
from anypad._backends.stencil import Stencil
from anypad._backends.xarray.batches import BATCH, check_same_labels, stacked
from anypad._backends.xarray.encoding import for_any_shape, for_computed, warn_if_unpackable
from anypad._backends.xarray.globe import warn_of_contradictions
from anypad._backends.xarray.labels import padded_labels
from anypad._backends.xarray.operands import aligned
from anypad._checks import type_name
from anypad._spec.arguments import Dimensions, SideModes
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Reduction
from anypad._spec.named import paddings_of
from anypad._spec.plan import Plan
from anypad._spec.planning import reversed_plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Shape


class XarrayBackend(Backend):
    def __init__(
        self, recognise: Callable[[Any], tuple[Backend, Array]], *, keeps_labels: bool = True
    ) -> None:
        """`keeps_labels` is False for a Dataset's variables, whose labels are padded only once."""
        self._recognise, self._keeps_labels = recognise, keeps_labels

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

    def aligned(
        self, x: Array, plan: Plan, modes: Mapping[int, SideModes]
    ) -> Mapping[int, SideModes]:
        return aligned(x, plan, modes)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if isinstance(fill, xr.DataArray):
            if not set(fill.dims) <= set(x.dims):
                raise ValueError(f"the fill has dimensions {fill.dims}, but the array has {x.dims}")
            cells = fill.variable.set_dims(x.dims)
            fill = cells.data if x.chunks is not None else cells.compute().data
        return self._inner(x).adopt_fill(fill, self._data(x), kit)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            raise self.immutable("out=", x)
        pad = self._inner(x).prepare_pad(self._data(x), plan, fills, None)
        constants = [fills[*b.key, "value"] for b in plan.borders if not b.mode.reads_data]
        warn_if_unpackable(x.name, [*filter(is_number, constants)], x.encoding)
        return lambda x, _: self._labelled(x, pad(self._data(x), None), plan)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        adjoint = self._inner(y).prepare_adjoint(y.data, plan, factors)

        def pad_adjoint(y: Array, _: None) -> Array:
            x = self._labelled(y, adjoint(y.data, None), reversed_plan(plan, self.toolkit(y)))
            x.encoding = for_computed(x.data, x.encoding)
            return x

        return pad_adjoint

    def unpad(self, y: Array, plan: Plan) -> Array:
        return self._labelled(
            y, y.variable[plan.interior].data, reversed_plan(plan, self.toolkit(y))
        )

    def _labelled(self, x: Array, data: Array, plan: Plan) -> Array:
        coordinates = None
        if self._keeps_labels and x.coords:
            paddings = paddings_of(x.dims, plan)
            warn_of_contradictions(x.coords.variables, paddings)
            coordinates = padded_labels(x, paddings).coords
        y = xr.DataArray(data, coordinates, x.dims, attrs=dict(x.attrs))
        y.name, y.encoding = x.name, for_any_shape(x.encoding)
        if not all(b.mode.only_copies or isinstance(b.mode, Reduction) for b in plan.borders):
            y.encoding = for_computed(data, y.encoding)
        return y

    def is_one_block(self, x: Array) -> bool:
        return False

    def map_blocks(self, stencil: Stencil, x: Array, plan: Plan, fills: Fills) -> Array:
        """Runs `map_overlap` on the data. A dimension that changes length loses its coordinates."""
        data = self._inner(x).map_blocks(stencil, x.data, plan, fills)
        sizes = zip(x.dims, x.shape, data.shape, strict=True)
        changed = {name for name, old, new in sizes if old != new}
        stale = [name for name, labels in x.coords.items() if changed & set(labels.dims)]
        coordinates = x.drop_vars(stale).coords
        return xr.DataArray(data, coordinates, x.dims, attrs=x.attrs).rename(x.name)

    def check_labels(self, items: Sequence[Array], axes: Sequence[int]) -> None:
        check_same_labels(items, [items[0].dims[axis] for axis in axes])

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        if len({self._inner(x) for x in items}) > 1:
            kinds = sorted({type_name(x.data) for x in items})
            raise TypeError(f"the items hold {' and '.join(kinds)}. Give them all one kind of data")
        return stacked(self.pad_each(items, plans, fills))

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        mask = self._inner(items[0]).mask([x.data for x in items], slots, named)
        return xr.DataArray(mask, dims=(BATCH, *items[0].dims))


class UnreadBackend(XarrayBackend):
    """The backend for a window of a variable that is still in its file."""

    def _inner(self, x: Array) -> Backend:
        return STORED

    def _data(self, x: Array) -> Array:
        return Stored(x.variable)
