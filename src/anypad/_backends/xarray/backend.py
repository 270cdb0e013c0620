"""xarray's DataArray: its data goes to that library's backend, and its labels follow."""

from __future__ import annotations  # So that defining an inner function evaluates none.

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from anypad._backends.arrays import recognise_array
from anypad._backends.base import (
    Backend,
    Batches,
    FillAdopter,
    Filters,
    Labels,
    Pads,
    Prepared,
    PreparedOpen,
    refuse_out,
)
from anypad._backends.numpy.stored import STORED, Stored
from anypad._backends.packed import pad_packed
from anypad._backends.slots import Slots
from anypad._backends.stencil import Field, Results, Stencil
from anypad._backends.xarray.batches import BATCH, check_same_labels, stacked
from anypad._backends.xarray.encoding import padded_variable, unpack_unless_held, without_ranges
from anypad._backends.xarray.fields import aligned, declared_packing, for_field, with_fill
from anypad._backends.xarray.globe import Globe
from anypad._backends.xarray.labels import padded_labels
from anypad._backends.xarray.positions import Positions
from anypad._checks import type_name
from anypad._packing import Packing
from anypad._spec.arguments import Dimensions, SideModes
from anypad._spec.fills import Fills, Job
from anypad._spec.filters import Filter, Weights
from anypad._spec.named import Paddings, by_name, by_number, paddings_of, placed, undone, with_modes
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Pair, Shape


class XarrayBackend(Backend):
    has_labels = True

    def __init__(self, *, keeps_labels: bool = True) -> None:
        """`keeps_labels` is False for a Dataset's variables, whose labels are padded only once."""
        super().__init__()
        self.keeps_labels = keeps_labels
        self.fills = XarrayFills(self)
        self.pads = XarrayPads(self)
        self.filters = XarrayFilters(self)
        self.batches = XarrayBatches(self)
        self.labels = XarrayLabels(self)

    def inner(self, x: xr.DataArray) -> Backend:
        """The backend of the data."""
        return recognise_array(x.data)[0]

    def data(self, x: xr.DataArray) -> Array:
        return x.data

    def shape(self, x: xr.DataArray) -> Shape:
        return self.inner(x).shape(self.data(x))

    def dimensions(self, x: xr.DataArray) -> Dimensions:
        return Dimensions(x.ndim, x.dims, x.name)

    def device(self, x: xr.DataArray) -> object:
        return self.inner(x).device(x.data)

    def toolkit(self, x: xr.DataArray) -> Toolkit:
        return self.inner(x).toolkit(self.data(x))

    def is_split(self, x: xr.DataArray) -> bool:
        return self.inner(x).is_split(x.data)

    def labelled(self, x: xr.DataArray, data: Array, paddings: Paddings) -> Array:
        variable = padded_variable(x.variable, data, paddings)
        coordinates = padded_labels(x, paddings).coords if self.keeps_labels and x.coords else None
        y = xr.DataArray(data, coordinates, x.dims, attrs=variable.attrs)
        y.name, y.encoding = x.name, variable.encoding
        if self.keeps_labels:
            positions = Positions(x.sizes, paddings, x.coords.variables, y.coords.variables)
            y.attrs = positions.moved(y.attrs, None)
            for name, labels in y.coords.variables.items():
                labels.attrs = positions.moved(labels.attrs, name)
        return y

    def labelled_sums(self, y: xr.DataArray, data: Array, paddings: Paddings) -> Array:
        x = self.labelled(y, data, undone(paddings))
        unpack_unless_held(x.variable, [x.data])
        x.attrs = without_ranges(x.attrs)
        return x


class XarrayLabels(Labels):
    backend: XarrayBackend

    def decided(
        self,
        x: xr.DataArray,
        shape: Shape,
        pairs: Mapping[int, Pair],
        modes: Mapping[int, SideModes],
    ) -> Mapping[int, SideModes]:
        if any(shape[axis] + sum(pair) < 0 for axis, pair in pairs.items()):
            return modes  # The plan refuses it.
        paddings = by_name(x.dims, shape, pairs, modes)
        if self.backend.keeps_labels:
            unpadded = x if shape == x.shape else padded_labels(x, undone(paddings))
            paddings = Globe(unpadded.coords.variables).decided(paddings)
        own = with_modes(paddings, lambda m: with_fill(for_field(m, x.name, x.attrs), x.variable))
        return {axis: padding.modes for axis, padding in by_number(x.dims, own).items()}

    def aligned(
        self, x: xr.DataArray, plan: Plan, modes: Mapping[int, SideModes]
    ) -> Mapping[int, SideModes]:
        return aligned(x, plan, modes)

    def check_same(self, items: Sequence[xr.DataArray], axes: Sequence[int]) -> None:
        check_same_labels(items, [items[0].dims[axis] for axis in axes])


class XarrayFills(FillAdopter):
    backend: XarrayBackend

    def adopt(self, fill: Array, x: xr.DataArray, kit: Toolkit) -> Array:
        if isinstance(fill, xr.DataArray):
            if not set(fill.dims) <= set(x.dims):
                raise ValueError(f"the fill has dimensions {fill.dims}, but the array has {x.dims}")
            cells = fill.variable.set_dims(x.dims)
            fill = cells.data if x.chunks is not None else cells.compute().data
        return self.backend.inner(x).fills.adopt(fill, self.backend.data(x), kit)


class XarrayPads(Pads):
    backend: XarrayBackend

    def prepare_pad(self, x: xr.DataArray, plan: Plan, fills: Fills) -> Prepared:
        backend = self.backend
        paddings, packing = paddings_of(x.dims, plan, fills), _packing_to_undo(x, plan)
        if packing is None:
            pad = backend.inner(x).pads.prepare("pad", backend.data(x), plan, fills)
            return lambda x, _: backend.labelled(x, pad(backend.data(x), None), paddings)
        by_axis = by_number(x.dims, paddings)

        def pad_values(x: xr.DataArray, _: None) -> Array:
            y, kept = pad_packed(x.data, packing, by_axis)
            if kept is not packing:
                raise ValueError(
                    f"a cell of the border is {packing.markers[0]}, which marks missing ones. "
                    "Decode the array first, so that those are NaN"
                )
            return backend.labelled(x, y, paddings)

        return pad_values

    def prepare_adjoint(self, y: xr.DataArray, plan: Plan, factors: Fills) -> Prepared:
        adjoint = self.backend.inner(y).pads.prepare("pad_adjoint", y.data, plan, factors)
        paddings = paddings_of(y.dims, plan)
        return lambda y, _: self.backend.labelled_sums(y, adjoint(y.data, None), paddings)

    def unpad(self, y: xr.DataArray, plan: Plan) -> Array:
        return self.backend.labelled(
            y, y.variable[plan.interior].data, undone(paddings_of(y.dims, plan))
        )


class XarrayFilters(Filters):
    backend: XarrayBackend

    def adopt_kernel(self, kernel: Array, x: xr.DataArray) -> Weights:
        return self.backend.inner(x).filters.adopt_kernel(kernel, x.data)

    def prepare(
        self, x: xr.DataArray, job: Job, filter: Filter, out: Array | None = None
    ) -> PreparedOpen:
        """Cells that an undecoded marker calls missing are NaN meanwhile."""
        refuse_out(x, out)
        if filter.widens(job.plan):
            raise ValueError(
                "several kernels meet one channel, which has no labels for them. Broadcast x first"
            )
        packing = declared_packing(x.variable)
        if not (packing.is_plain or x.chunks or isinstance(x.data, np.ndarray)):
            raise ValueError(f"cells of {packing.markers[0]} are missing. Make them NaN first")

        def correlate(
            x: xr.DataArray, _: None, weights: Sequence[Weights], *operands: Array | complex
        ) -> Array:
            data, fills = x.data, job.filler()(operands)
            paddings = placed(paddings_of(x.dims, job.plan, fills), x.dims, filter.placed(job.plan))
            if not packing.is_plain:
                data, fills = packing.unpack(data), _as_values(fills, packing)
            own = Job.of(job.plan, fills)
            on_data = self.backend.inner(x).filters.prepare(data, own, filter)
            data = on_data(data, None, weights, *own.operands)
            y = self.backend.labelled(x, data if packing.is_plain else packing.pack(data), paddings)
            unpack_unless_held(y.variable, [None])  # Sums may be finer than the packing's steps.
            y.attrs = without_ranges(y.attrs)
            return y

        return correlate


class XarrayBatches(Batches):
    backend: XarrayBackend

    def stack(
        self, items: Sequence[xr.DataArray], plans: Sequence[Plan], fills: Sequence[Fills]
    ) -> Array:
        if len({self.backend.inner(x) for x in items}) > 1:
            kinds = sorted({type_name(x.data) for x in items})
            raise TypeError(f"the items hold {' and '.join(kinds)}. Give them all one kind of data")
        return stacked(self.pad_each(items, plans, fills))

    def mask(self, items: Sequence[xr.DataArray], slots: Slots, named: list[int]) -> Array:
        mask = self.backend.inner(items[0]).batches.mask([x.data for x in items], slots, named)
        return xr.DataArray(mask, dims=(BATCH, *items[0].dims))


def without_labels(stencil: Stencil, fields: Sequence[Field]) -> tuple[Stencil, list[Field]]:
    """The same job on the data. Markers of missing cells are NaN while a mode computes."""
    packings = [_packing_to_undo(x, plan) for x, plan, _ in fields]
    plain = [
        Field(x.data, plan, fills)
        if p is None
        else Field(p.unpack(x.data), plan, _as_values(fills, p))
        for (x, plan, fills), p in zip(fields, packings, strict=True)
    ]
    function = stencil.function

    def on_packed(blocks: Sequence[Array]) -> Results:
        return function(
            [b if p is None else p.pack(b) for b, p in zip(blocks, packings, strict=True)]
        )

    is_packed = any(packing is not None for packing in packings)
    return stencil._replace(function=on_packed) if is_packed else stencil, plain


def _packing_to_undo(x: xr.DataArray, plan: Plan) -> Packing | None:
    """The variable's markers of missing cells, if a mode would compute with them as numbers."""
    if all(border.mode.only_copies for border in plan.borders):
        return None
    packing = declared_packing(x.variable)
    is_usable = not packing.is_plain and (x.chunks or isinstance(x.data, np.ndarray))
    return packing if is_usable else None


def _as_values(fills: Fills, packing: Packing) -> Fills:
    """The operands for the unpacked array, where a constant that is a marker is NaN."""

    def unpacked(field: str, fill: Array) -> Array:
        if not is_number(fill):
            return fill.astype(packing.unpacked)
        return np.nan if field == "value" and fill and fill in packing.markers else fill

    return {
        (axis, side, field): unpacked(field, fill) for (axis, side, field), fill in fills.items()
    }


class UnreadBackend(XarrayBackend):
    """The backend for a window of a variable that is still in its file."""

    def inner(self, x: xr.DataArray) -> Backend:
        return STORED

    def data(self, x: xr.DataArray) -> Array:
        return Stored(x.variable)
