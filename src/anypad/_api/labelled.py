"""A call on xarray's types: the labels decide the job, and each variable's data takes its part.

Where it can, a variable's data goes back through `calls.run` as a plain array, and so gets the
cache and the direct entry. The rest needs its labels or its markers of missing cells, and is
prepared anew as a DataArray.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from anypad._api.requests import (
    Arguments,
    ArrayInfo,
    Dispatch,
    Reader,
    Request,
    prepare,
    read_adjoint,
    read_pad,
    request_of,
)
from anypad._backends import recognise
from anypad._backends.base import Backend
from anypad._backends.numpy.backend import numpy_toolkit
from anypad._backends.xarray.backend import UnreadBackend, XarrayBackend
from anypad._backends.xarray.dataset import (
    DATASET,
    DatasetPadding,
    check_names,
    dimensions_of,
    fields_of,
    naming,
)
from anypad._backends.xarray.encoding import padded_variable
from anypad._backends.xarray.fields import check_summable, declared_packing, with_fill
from anypad._backends.xarray.private import is_unread
from anypad._spec.arguments import Dimensions, mode_of_variable, value_of_variable
from anypad._spec.filters import Filter, Weights
from anypad._spec.modes.copying import ZEROS
from anypad._spec.modes.names import Sides
from anypad._spec.named import (
    Names,
    Paddings,
    by_name,
    for_variable,
    placed,
    used_modes,
    with_modes,
)
from anypad._spec.planning import make_plan
from anypad._toolkit import is_number
from anypad._types import Array

_ANY_DTYPE = numpy_toolkit(np.dtype(float), 1)  # Readers ask it only about sizes.


def run(
    run_call: Dispatch,
    read: Reader,
    backend: Any,
    x: Array,
    arguments: Arguments,
    out: Array | None,
) -> Any:
    """`run_call` runs a call on one variable's data."""
    if backend is DATASET:
        return _on_dataset(run_call, read, x, arguments, out)
    data = x.data
    if read is read_adjoint and x.attrs:
        request = request_of(read, backend, x, backend.toolkit(x), arguments)
        paddings = by_name(x.dims, request.shape, request.pairs, request.modes)
        check_summable(x.variable, used_modes(paddings))
    if out is None and recognise(data)[0].signature(data) is not None:
        request = request_of(read, backend, x, backend.toolkit(x), arguments)
        found = _on_data(run_call, backend, x, request)
        if found is not None:
            return found
    return prepare(read, backend, x, arguments, out)(x, out)


def _on_data(
    run_call: Dispatch, backend: XarrayBackend, x: xr.DataArray, request: Request
) -> object:
    """None if the data cannot be padded as any array is."""
    action, shape, pairs, modes = request.action, request.shape, request.pairs, request.modes
    if action not in ("pad", "pad_adjoint") or request.prelude or request.filter:
        return None
    if any(shape[axis] + sum(pair) < 0 for axis, pair in pairs.items()):
        return None  # The plan refuses it.
    all_pairs = {axis: pairs.get(axis, (0, 0)) for axis in range(x.ndim)}
    all_modes = {axis: modes.get(axis, (ZEROS, ZEROS)) for axis in range(x.ndim)}
    paddings = by_name(x.dims, shape, all_pairs, all_modes)
    if not _is_plain(x.variable, paddings):
        return None
    arguments = dict(pairs), {axis: Sides(*modes[axis]) for axis in pairs}, None, None
    if action == "pad_adjoint":
        return backend.labelled_sums(x, run_call(read_adjoint, x.data, arguments), paddings)
    y = backend.labelled(x, run_call(read_pad, x.data, arguments), paddings)
    reported = request.reported
    return y if reported is None else (y, {name: pairs[axis] for name, axis in reported.items()})


def _on_dataset(
    run_call: Dispatch, read: Reader, x: xr.Dataset, arguments: Arguments, out: Array | None
) -> object:
    names, fields = dimensions_of(x), fields_of(x)
    request, shared, own = read_dataset(read, x, arguments)
    if out is not None or request.action == "fill_halo":
        DATASET.refuse()
    padding = DatasetPadding(x, shared, own, is_reversed=request.action != "pad")
    if (filter := request.filter) is not None:
        result = filter.placed(make_plan(request.shape, request.pairs, {}, _ANY_DTYPE))
        moved = {name: placed(each, names, result) for name, each in own.items()}
        labels = DatasetPadding(x, placed(shared, names, result), moved)
        along = [names[axis] for axis in filter.axes]
        return lambda weights: labels.assembled(
            {name: _filtered_field(x, name, along, filter, weights, padding) for name in fields}
        )
    y = padding.assembled(
        {name: _padded_field(run_call, x, name, request.action, padding) for name in fields}
    )
    return y if request.reported is None else (y, {n: p.widths for n, p in shared.items()})


class DatasetRequest(NamedTuple):
    request: Request
    shared: Paddings
    own: dict[Hashable, Paddings]  # For the variables that have modes of their own.


def read_dataset(read: Reader, x: xr.Dataset, arguments: Arguments) -> DatasetRequest:
    names, fields = dimensions_of(x), fields_of(x)
    sizes, mode, value, options = arguments
    shared_mode, own_modes = _split_modes(mode, x, fields)

    def read_with(own: object) -> tuple[Request, Paddings]:
        own_value = value_of_variable(value, mode, own) if own_modes else value
        request, paddings = _read(read, x, names, (sizes, own, own_value, options))
        check_names(paddings, fields)
        return request, paddings

    request, shared = read_with(shared_mode)
    own_paddings = {}
    for name, own_mode in own_modes.items():
        _, own_paddings[name] = read_with(own_mode)
    return DatasetRequest(request, shared, own_paddings)


def _split_modes(
    mode: object, x: xr.Dataset, fields: list[Hashable]
) -> tuple[object, dict[Hashable, object]]:
    """The mode that the variables share, and those that a dict gives to single ones."""
    if not isinstance(mode, Mapping) or not any(name in mode for name in fields):
        return mode, {}
    given = {name: mode[name] for name in fields if name in mode}
    shared = {key: entry for key, entry in mode.items() if key not in given}
    # If all the variables along a dimension have their own mode, its labels follow the first.
    needed = {dim for name in fields if name not in given for dim in x.variables[name].dims}
    for name, own in given.items():
        for dim in {*x.variables[name].dims} - needed - shared.keys():
            if not isinstance(own, Mapping) or dim in own:
                shared[dim] = own[dim] if isinstance(own, Mapping) else own
    return shared, {n: mode_of_variable({**shared, n: own}, n) for n, own in given.items()}


def _read(
    read: Reader, x: xr.Dataset, names: Names, arguments: Arguments
) -> tuple[Request, Paddings]:
    def in_order(names: Names) -> tuple[Request, Paddings]:
        shape = tuple(x.sizes[name] for name in names)
        request = read(ArrayInfo(shape, Dimensions(len(names), names), _ANY_DTYPE), arguments)
        return request, by_name(names, request.shape, request.pairs, request.modes)

    # Its dimensions have no order, so the arguments must mean the same in another.
    request, paddings = in_order(names)
    for other in names[::-1], names[1:] + names[:1]:
        _, reordered = in_order(other)
        if _meaning(reordered) != _meaning(paddings):
            raise ValueError(
                f"a Dataset's dimensions have no order, so name them, as in {{{names[0]!r}: 1}} "
                f"or axes={names[:2]}"
            )
    return request, paddings


def _meaning(paddings: Paddings) -> dict[Hashable, object]:
    """The paddings in a form that `==` compares. Operands may be arrays, so `id` stands in."""
    return {
        name: (widths, [(m.without_operands(), [*map(id, m.operands.values())]) for m in modes])
        for name, (_, widths, modes) in paddings.items()
    }


def _padded_field(
    run_call: Dispatch, x: xr.Dataset, name: Hashable, action: Any, padding: DatasetPadding
) -> xr.Variable:
    field = x.variables[name]
    if not padding.changes(field.dims):
        return field.copy(deep=False)
    with naming(name, field.dims, f"mode={{..., {name!r}: 'replicate'}}"):
        paddings = _own_paddings(padding, name, field)
        added, pairs, modes = for_variable(paddings, field.dims)
        if action == "pad_adjoint":
            check_summable(
                field, used_modes({d: p for d, p in paddings.items() if d in field.dims})
            )
        crops = action == "pad" and any(min(pair) < 0 for pair in pairs.values())
        reads_part = crops and is_unread(field)
        if action == "pad" and not (added or reads_part) and _is_plain(field, paddings):
            sides = {axis: Sides(*modes[axis]) for axis in pairs}
            data = run_call(read_pad, field.data, (pairs, sides, None, None))
            return padded_variable(field, data, paddings)

        array = _with_added(as_data_array(x, field, has_labels=_has_labels(paddings)), added)
        sizes = [paddings[d].size if d in paddings else n for d, n in field.sizes.items()]
        request = Request(action, (*array.shape[: len(added)], *sizes), pairs, modes)
        backend: XarrayBackend = UnreadBackend(keeps_labels=False)
        if not reads_part:
            backend, array = XarrayBackend(keeps_labels=False), recognise(array)[1]
        return _without_added(carry_out(request, backend, array), added)


def _filtered_field(
    x: xr.Dataset,
    name: Hashable,
    names: list[Hashable],
    filter: Filter,
    weights: Sequence[Weights],
    padding: DatasetPadding,
) -> xr.Variable:
    """One variable, filtered along the dimensions `names`."""
    field = x.variables[name]
    lacking = [each for each in names if each not in field.dims]
    if lacking == names:
        return field.copy(deep=False)
    with naming(name, field.dims):
        if lacking:
            raise ValueError(
                f"it lacks {lacking}, along which the kernel slides too. Drop it first"
            )
        added, pairs, modes = for_variable(_own_paddings(padding, name, field), field.dims)
        backend = XarrayBackend(keeps_labels=False)
        array = recognise(_with_added(as_data_array(x, field), added))[1]
        own = replace(filter, rank=array.ndim, axes=array.get_axis_num(names))
        request = Request("pad", array.shape, pairs, modes, filter=own)
        kernels = [backend.filters.adopt_kernel(each.cells, array) for each in weights]
        return _without_added(carry_out(request, backend, array)(kernels), added)


def _own_paddings(padding: DatasetPadding, name: Hashable, field: xr.Variable) -> Paddings:
    return with_modes(padding.of_field(name), lambda mode: with_fill(mode, field))


def as_data_array(
    x: xr.Dataset, field: xr.Variable, grid: Names | None = None, *, has_labels: bool = True
) -> xr.DataArray:
    """A variable with the labels of its dimensions. `x[name]` would visit every other variable.

    With `grid`, it has those dimensions in that order, and a length of 1 on any that it lacked.
    """
    labels = {dim: x.variables[dim] for dim in field.dims if dim in x.variables}
    array = xr.DataArray(field.set_dims(grid) if grid else field, labels if has_labels else None)
    array.encoding = field.encoding
    return array


def _with_added(array: xr.DataArray, added: Names) -> xr.DataArray:
    """Puts in front the dimensions that a fold needs, as `for_variable` lists them."""
    if not added:
        return array
    expanded = array.expand_dims(dict.fromkeys(added, 1))
    expanded.encoding = array.encoding
    return expanded


def _without_added(y: xr.DataArray, added: Names) -> xr.Variable:
    return y.variable[(0,) * len(added)]


def carry_out(request: Request, backend: Backend, array: xr.DataArray) -> Any:
    """Prepares and runs a request that has been read already."""
    return prepare(lambda *_: request, backend, array, (None,) * 4, None)(array, None)


def _is_plain(field: xr.Variable, paddings: Paddings) -> bool:
    """True if its data can be padded as any array is, and so by a cached call."""
    operands = [o for p in paddings.values() for mode in p.modes for o in mode.operands.values()]
    only_copies = all(mode.only_copies for mode in used_modes(paddings))
    return all(map(is_number, operands)) and (only_copies or declared_packing(field).is_plain)


def _has_labels(paddings: Paddings) -> bool:
    operands = [o for mode in used_modes(paddings) for o in mode.operands.values()]
    return any(isinstance(operand, xr.DataArray) for operand in operands)
