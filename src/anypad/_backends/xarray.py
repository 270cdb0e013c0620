"""xarray's DataArray: its data goes to that library's backend, and its labels follow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from anypad._arguments import Dimensions
from anypad._backends.base import Backend, Call, Slots
from anypad._fills import Fills
from anypad._plan import Axis, Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape

_BATCH = "batch"


class XarrayBackend(Backend):
    def __init__(self, recognise: Callable[[Any], tuple[Backend, Array]]) -> None:
        self._recognise = recognise

    def _inner(self, x: Array) -> Backend:
        return self._recognise(x.data)[0]

    def shape(self, x: Array) -> Shape:
        return self._inner(x).shape(x.data)

    def dimensions(self, x: Array) -> Dimensions:
        return Dimensions(x.ndim, x.dims)

    def device(self, x: Array) -> Any:
        return self._inner(x).device(x.data)

    def toolkit(self, x: Array) -> Toolkit:
        return self._inner(x).toolkit(x.data)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if isinstance(fill, xr.DataArray):
            if not set(fill.dims) <= set(x.dims):
                raise ValueError(f"the fill has dimensions {fill.dims}, but the array has {x.dims}")
            fill = fill.variable.set_dims(x.dims).data
        return self._inner(x).adopt_fill(fill, x.data, kit)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            raise self.immutable("out=", x)
        pad = self._inner(x).prepare_pad(x.data, plan, fills, None)
        return lambda x, _: _labelled(x, pad(x.data, None), plan)

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        adjoint = self._inner(y).prepare_adjoint(y.data, plan)
        return lambda y, _: _labelled(y, adjoint(y.data, None), plan.reversed())

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        """The batch keeps the name, attributes and coordinates that all its items share."""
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
        bare = [xr.DataArray(x.variable, name=x.name) for x in padded]
        return xr.concat(bare, _BATCH, combine_attrs="drop_conflicts").assign_coords(shared)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        mask = self._inner(items[0]).mask([x.data for x in items], slots, named)
        return xr.DataArray(mask, dims=(_BATCH, *items[0].dims))


def _labelled(x: xr.DataArray, data: Array, plan: Plan) -> xr.DataArray:
    axes = dict(zip(x.dims, plan.axes, strict=True))
    grown = [name for name, axis in axes.items() if axis.borders]
    crops = {name: axis.kept for name, axis in axes.items() if name not in grown}
    kept = (
        x.coords.to_dataset().drop_dims(grown, errors="ignore").isel(crops, missing_dims="ignore")
    )
    y = xr.DataArray(data, kept.coords, x.dims, attrs=dict(x.attrs)).rename(x.name)
    for name, old in x.coords.items():
        if old.ndim == 1 and old.dims[0] in grown:
            new = _continued(old.to_numpy(), axes[old.dims[0]])
            if new is not None:
                y.coords[name] = old.dims, new, old.attrs
    return y


def _continued(values: np.ndarray, axis: Axis) -> np.ndarray | None:
    """Evenly spaced numbers or times, carried on through the padding. None for anything else."""
    is_time = values.dtype.kind in "mM" or (len(values) and hasattr(values[0], "timetuple"))
    if len(values) < 2 or not (is_time or values.dtype.kind in "iuf"):
        return None
    exact = values if is_time else values.astype(values.dtype.kind.replace("u", "i") + "8")
    count = np.arange(len(values))
    if values.dtype.kind == "f":
        step = (exact[-1] - exact[0]) / count[-1]
        # Grids are often computed by repeated sums, or in single precision.
        slack = max(4 * np.finfo(values.dtype).eps * np.abs(exact).max(), 1e-4 * abs(step))
        is_even = np.abs(exact[0] + step * count - exact) <= slack
    else:
        step = exact[1] - exact[0]
        is_even = np.diff(exact) == step
    if not is_even.all():
        return None
    before = exact[0] + step * np.arange(-axis.before, 0)
    after = exact[-1] + step * np.arange(1, axis.after + 1)
    whole = np.concatenate([before, exact, after])[axis.kept]
    narrow = whole.astype(values.dtype)
    return whole if values.dtype.kind in "iu" and (narrow != whole).any() else narrow
