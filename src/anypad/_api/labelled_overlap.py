"""`map_overlap` on xarray's types: the function works on the data, and the labels stay."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from anypad._api import requests
from anypad._api.fields import OnArray, OnDict, map_fields, read_array
from anypad._api.labelled import as_data_array, carry_out, read_dataset
from anypad._api.requests import Arguments, Request, read_field
from anypad._backends import recognise
from anypad._backends.stencil import Field, Stencil
from anypad._backends.xarray.backend import XarrayBackend, without_labels
from anypad._backends.xarray.dataset import DatasetPadding, fields_of, naming
from anypad._backends.xarray.encoding import without_ranges
from anypad._backends.xarray.fields import with_fill
from anypad._spec.modes.base import Mode
from anypad._spec.named import Names, for_variable, with_modes
from anypad._types import Array, Pair

BlockFunction: TypeAlias = Callable[[Array], Array]  # It may take, and return, a dict of blocks.
Labelled: TypeAlias = xr.DataArray | xr.Dataset | dict[Hashable, xr.DataArray]


def map_labelled(
    function: BlockFunction,
    x: xr.DataArray | xr.Dataset | Mapping[Hashable, xr.DataArray],
    arguments: Arguments,
    trims: bool,
) -> Labelled:
    """The function's one result has the key None, where several would have their names."""
    if isinstance(x, xr.DataArray):
        return _on_array(function, x, arguments, trims)
    if isinstance(x, xr.Dataset):
        found = _on_dataset(function, x, arguments, trims)
        return found[None] if None in found else xr.Dataset(found, attrs=x.attrs)
    others = [name for name, field in x.items() if not isinstance(field, xr.DataArray)]
    if others:
        raise TypeError(f"some fields are DataArrays, so all must be, but {others} are not")
    dataset = xr.Dataset(dict(zip(x, xr.align(*x.values(), join="exact", copy=False), strict=True)))
    found = _on_dataset(function, dataset, arguments, trims)
    return found.get(None, found)


def _on_array(
    function: BlockFunction, x: xr.DataArray, arguments: Arguments, trims: bool
) -> Labelled:
    backend, x = recognise(x)
    widths = read_array(backend.dimensions(x), x, arguments).widths
    field = Field(x, *requests.prepare(read_field, backend, x, arguments, None)(x, None))
    results = map_fields(*without_labels(Stencil(OnArray(function), widths, trims), [field]))
    found = {
        name: _labelled(y, name, x, x.dims, _unpadded(x.dims, widths))
        for name, y in results.items()
    }
    if None in found:
        return found[None].rename(x.name).assign_attrs(without_ranges(x.attrs))
    return found


def _on_dataset(
    function: BlockFunction, x: xr.Dataset, arguments: Arguments, trims: bool
) -> dict[Hashable, xr.DataArray]:
    names, grid = fields_of(x), _grid_of(x)
    _, shared, own = read_dataset(read_field, x, arguments)
    if unused := [dim for dim, each in shared.items() if any(each.widths) and dim not in grid]:
        raise ValueError(f"widths names {unused[0]!r}, which no variable of the Dataset has")
    padding, fields, first_axes = DatasetPadding(x, shared, own), [], {}
    for name in names:
        dims = x.variables[name].dims
        first_axes[name] = min(map(grid.index, dims), default=len(grid))
        with naming(name, dims):
            fields.append(_on_grid(x, name, grid, padding))
    widths = tuple(shared[dim].widths if dim in shared else (0, 0) for dim in grid)
    results = map_fields(
        *without_labels(Stencil(OnDict(function, first_axes), widths, trims), fields)
    )
    found = {}
    for name, result in results.items():
        y, dims = _without_broadcast_axes(result, x, grid)
        found[name] = _labelled(y, name, x, dims, _unpadded(grid, widths))
        found[name].attrs = without_ranges(x.variables[name].attrs) if name in names else {}
    return found


def _grid_of(x: xr.Dataset) -> Names:
    """The dimensions of the blocks: those of the first variable that has all."""
    each = {name: x.variables[name].dims for name in fields_of(x)}
    if not each:
        raise ValueError("map_overlap needs at least one variable, but the Dataset has none")
    grid = max(each.values(), key=len)
    for name, dims in each.items():
        if not {*dims} <= {*grid}:
            raise ValueError(
                f"the variables must lie on one grid, but {name!r} has the dimensions {dims}, "
                f"and another has {grid}. Select those that the function needs, as in "
                "x[['u', 'v']]. On a staggered grid, rename the dimensions to match"
            )
    return grid


def _on_grid(x: xr.Dataset, name: Hashable, grid: Names, padding: DatasetPadding) -> Field:
    """One variable, with the grid's dimensions in the grid's order."""
    variable = x.variables[name]

    def own(mode: Mode) -> Mode:
        operands = {f: _with_dimensions(o, variable.dims, grid) for f, o in mode.operands.items()}
        return with_fill(mode.with_operands(operands), variable)

    added, pairs, modes = for_variable(with_modes(padding.of_field(name), own), variable.dims)
    dims = *added, *variable.dims

    def in_grid(axis: Any, _: str = "") -> int:
        return grid.index(dims[axis])

    array = recognise(as_data_array(x, variable, grid))[1]
    sides = {
        in_grid(axis): (before.with_axis_numbers(in_grid), after.with_axis_numbers(in_grid))
        for axis, (before, after) in modes.items()
    }
    request = Request("plan", array.shape, {in_grid(a): pair for a, pair in pairs.items()}, sides)
    return Field(array, *carry_out(request, XarrayBackend(keeps_labels=False), array))


def _with_dimensions(operand: object, dims: Names, grid: Names) -> object:
    """A plain array is shaped for its variable, whose axes may lie otherwise in the blocks."""
    if not isinstance(operand, (list, np.ndarray)) or not 0 < np.ndim(operand) <= len(dims):
        return operand
    if dims == grid[-len(dims) :]:
        return operand
    return xr.DataArray(operand, dims=dims[-np.ndim(operand) :])


def _without_broadcast_axes(y: Array, x: xr.Dataset, grid: Names) -> tuple[Array, Names]:
    """A variable that lacks a dimension gets it with length 1. So a result loses such a one."""
    lengths = dict(zip(grid[::-1], y.shape[::-1], strict=False))
    dims = tuple(dim for dim in grid if lengths.get(dim) != 1 or x.sizes[dim] == 1)
    index = [slice(None) if dim in dims else 0 for dim in grid if dim in lengths]
    return y if dims == grid else y[(..., *index)], dims


def _unpadded(grid: Names, widths: tuple[Pair, ...]) -> list[Hashable]:
    return [dim for dim, pair in zip(grid, widths, strict=True) if not any(pair)]


def _labelled(
    y: Array, name: Hashable, x: xr.DataArray | xr.Dataset, grid: Names, unpadded: list[Hashable]
) -> xr.DataArray:
    """A result with the labels of `x`. A dimension that changed its length loses them.

    Results that have names may share a Dataset, so each gets its own name for such a dimension.
    """
    absent, own = grid[: max(0, len(grid) - y.ndim)], grid[max(0, len(grid) - y.ndim) :]
    is_variable = isinstance(x, xr.Dataset) and name in x and {*x.variables[name].dims} == {*own}
    for dim in [dim for dim in own if dim in unpadded and not is_variable]:
        if twins := [other for other in absent if x.sizes[other] == x.sizes[dim]]:
            raise ValueError(
                f"the function left out an axis, and {twins[0]!r} and {dim!r} have the same "
                "length, so it could be either. Keep it with length 1, as with keepdims=True"
            )
    prefix = "dim" if name is None else f"{name}_dim"
    unused = (new for n in range(y.ndim + len(x.sizes)) if (new := f"{prefix}_{n}") not in x.sizes)
    front = [next(unused) for _ in range(y.ndim - len(own))]
    kept = {
        dim for dim, size in zip(own, y.shape[len(front) :], strict=True) if x.sizes[dim] == size
    }
    dims = [*front, *[dim if dim in kept or name is None else f"{name}_{dim}" for dim in own]]
    stale = [each for each, labels in x.coords.variables.items() if not {*labels.dims} <= kept]
    return xr.DataArray(y, x.drop_vars(stale).coords, dims).rename(name)
