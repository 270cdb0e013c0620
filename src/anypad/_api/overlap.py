"""`map_overlap`, which calls a function on each block of an array together with its halo."""

# Calls pass through one cache for all libraries, which is not typed.
# mypy: warn-return-any=False

from __future__ import annotations  # So that `help` shows the aliases' names.

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from anypad._api import calls
from anypad._api.fields import (
    OnArray,
    OnDict,
    UnplannedField,
    WithNumbers,
    map_fields,
    naming,
    read_array,
    read_dict,
)
from anypad._api.requests import read_field, read_overlap
from anypad._backends import recognise
from anypad._backends.arrays import is_instance
from anypad._backends.base import Backend
from anypad._backends.stencil import Field, Results, Stencil
from anypad._checks import check_depth, check_flag, type_name
from anypad._spec.modes.names import Modes
from anypad._toolkit import is_number
from anypad._types import ArrayT, Axes, PlainData, Widths


@overload
def map_overlap(
    function: Callable[[Any], Any],
    x: Mapping[Any, Any],
    widths: Widths,
    mode: Modes = ...,
    *,
    value: Any = ...,
    axes: Axes = ...,
    trim: bool = ...,
) -> Any: ...
@overload
def map_overlap(
    function: Callable[[Any], dict[Any, Any]],
    x: ArrayT | PlainData,
    widths: Widths,
    mode: Modes = ...,
    *,
    value: Any = ...,
    axes: Axes = ...,
    trim: bool = ...,
) -> dict[Any, ArrayT]: ...
@overload
def map_overlap(
    function: Callable[[Any], Any],
    x: ArrayT | PlainData,
    widths: Widths,
    mode: Modes = ...,
    *,
    value: Any = ...,
    axes: Axes = ...,
    trim: bool = ...,
) -> ArrayT: ...
def map_overlap(
    function: Callable[[Any], Any],
    x: Any,
    widths: Widths,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    trim: bool = True,
) -> Any:
    """Apply a function to each block of an array, with a halo of its neighbours' cells.

    >>> map_overlap(lambda u: u[2:] - u[:-2], [1, 4, 9, 16], 1, "circular", trim=False)
    array([-12,   8,  12,  -8])

    Several fields go in a dict or a `Dataset`, and may have their own modes:

    >>> fields = {"u": [1, 4, 9], "k": [2, 2, 3]}
    >>> modes = {"u": "constant", "k": "replicate"}
    >>> map_overlap(lambda b: b["k"][2:] * b["u"][:-2], fields, 1, modes, trim=False)
    array([ 0,  3, 12])

    If the function reads no further than the widths, this is `unpad(function(pad(x, ...)), ...)`.
    The blocks are the chunks of a Dask array, or the shards of a `DTensor` or a JAX array. They
    exchange only their halos. Any other array is one block.

    Args:
        function: Takes a block with its halo, as a plain local array, or a dict of such blocks.
            It returns one array or a dict. It may change the dtype, add axes in front, and change
            the length of any axis that is neither padded nor split.
        x: Anything that `pad` takes, or a dict of fields. Those are matched from their last axes,
            and get no halo along an axis that they lack or on which they have length 1. Of
            xarray's types, the function gets the data.
        widths: The widths of the halo, as for `pad`. They may exceed a block or the axis. On two
            axes an unequal flat pair is refused, since Dask would read it as one width per axis.
        mode: What lies beyond the ends of the whole array, as for `pad`. In a dict of modes, or
            of a mode's values, a key that names a field gives that field its own.
        value: The fill of sides whose mode is "constant", as for `pad`.
        axes: The axes that `widths` and `mode` refer to. All of them by default.
        trim: True if the function keeps the halo, which is then cut off. False if it drops the
            halo itself, as a convolution without padding does.

    Returns:
        The results of all blocks as one array, which is split as `x` is, or as a dict of
        such arrays. For a `Dataset`, that dict is a `Dataset`.

    Raises:
        ValueError: If a width is negative, or the function returns another shape.
        TypeError: If `x` is a list of arrays that are split.
    """
    if not callable(function):
        raise TypeError(f"map_overlap takes the function first, but got a {type_name(function)}")
    check_flag(trim, "trim")
    arguments = widths, mode, value, axes
    if isinstance(x, dict) and (numbers := {name: n for name, n in x.items() if is_number(n)}):
        function = WithNumbers(function, numbers)
        x = {name: field for name, field in x.items() if name not in numbers}
    if _has_labels(x):
        from anypad._api.labelled_overlap import map_labelled

        return map_labelled(function, x, arguments, bool(trim))
    if isinstance(x, Mapping):
        fields = read_dict(x, arguments)
        stencil = Stencil(OnDict(function, fields.added), fields.widths, bool(trim))
    else:
        _refuse_list_of_split_arrays(x)
        backend, array = recognise(x)
        fields = read_array(backend.dimensions(array), array, arguments)
        stencil = Stencil(OnArray(function), fields.widths, bool(trim))
    results = _map(stencil, fields.members)
    return results.get(None, results)  # A lone result has no name.


def _has_labels(x: object) -> bool:
    if is_instance(x, "xarray", "Dataset") or is_instance(x, "xarray", "DataArray"):
        return True
    return isinstance(x, Mapping) and any(_has_labels(each) for each in x.values())


def _refuse_list_of_split_arrays(x: object) -> None:
    """NumPy would gather them, to make one array of the list."""
    if not isinstance(x, (list, tuple)):
        return
    check_depth(x, "the list")
    items = x
    while items and isinstance(items[0], (list, tuple)):
        items = [item for row in items if isinstance(row, (list, tuple)) for item in row]
    for item in items:
        if hasattr(item, "ndim") and item.ndim and _backend_of(item).is_split(item):
            raise TypeError(
                "map_overlap takes several fields as a dict, as in {'u': u, 'v': v}, and not as "
                "a list. The function then gets a dict of blocks"
            )


def _map(stencil: Stencil, fields: Sequence[UnplannedField]) -> Results:
    """If no field is split, each is padded as one block."""
    backends = [_backend_of(field.array) for field in fields]
    for backend, field in zip(backends, fields, strict=True):
        if backend.is_split(field.array):
            return backend.compiler.eagerly(_map_split)(stencil, fields)
    blocks = []
    for field in fields:
        with naming(field.name):
            blocks.append(calls.run(read_overlap, field.array, field.arguments))
    results = stencil(blocks)
    for backend, field in zip(backends, fields, strict=True):
        results = {name: backend.labels.in_place_of(y, field.array) for name, y in results.items()}
    return results


def _map_split(stencil: Stencil, fields: Sequence[UnplannedField]) -> Results:
    planned = []
    for name, x, arguments in fields:
        with naming(name):
            plan, fills = calls.planned(read_field, _backend_of(x), x, arguments)
        planned.append(Field(x, plan, fills))
    return map_fields(stencil, planned)


def _backend_of(x: object) -> Backend:
    backend, _ = recognise(x)
    return backend
