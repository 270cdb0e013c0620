"""A call on an xarray Dataset: its arguments are read once, and each variable takes its part."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from anypad._api.requests import Arguments, Reader, Request, Subject, prepare
from anypad._backends import recognise
from anypad._backends.numpy.backend import numpy_toolkit
from anypad._backends.xarray.backend import UnreadBackend, XarrayBackend
from anypad._backends.xarray.dataset import DATASET, assembled, dimensions_of, fields_of
from anypad._backends.xarray.private import is_unread
from anypad._spec.arguments import Dimensions
from anypad._spec.modes.base import Mode
from anypad._spec.named import Names, Paddings, by_name, for_variable, undone
from anypad._types import Array

_ANY_DTYPE = numpy_toolkit(np.dtype(float), 1)  # Readers ask it only about sizes.


def run(read: Reader, x: xr.Dataset, arguments: Arguments, out: Array | None) -> Any:
    request, paddings = read_by_name(read, x, arguments)
    if out is not None or request.action == "fill_halo":
        DATASET.refuse()
    fields = {name: padded_field(x, name, request.action, paddings) for name in fields_of(x)}
    y = assembled(x, fields, paddings if request.action == "pad" else undone(paddings))
    return y if request.reported is None else (y, {n: p.widths for n, p in paddings.items()})


def read_by_name(read: Reader, x: xr.Dataset, arguments: Arguments) -> tuple[Request, Paddings]:
    def in_order(names: Names) -> tuple[Request, Paddings]:
        shape = tuple(x.sizes[name] for name in names)
        request = read(Subject(shape, Dimensions(len(names), names), _ANY_DTYPE), arguments)
        return request, by_name(names, request.shape, request.pairs, request.modes)

    # Its dimensions have no order, so the arguments must mean the same in another.
    names = dimensions_of(x)
    request, paddings = in_order(names)
    for other in names[::-1], names[1:] + names[:1]:
        if _meaning(in_order(other)[1]) != _meaning(paddings):
            raise ValueError(
                f"a Dataset's dimensions have no order, so name them, as in {{{names[0]!r}: 1}} "
                f"or axes={names[:2]}"
            )
    check_names(paddings, fields_of(x))
    return request, paddings


def _meaning(paddings: Paddings) -> dict[Hashable, Any]:
    """The paddings in a form that `==` compares. Operands may be arrays, so `id` stands in."""
    return {
        name: (widths, [(m.without_operands(), [*map(id, m.operands.values())]) for m in modes])
        for name, (_, widths, modes) in paddings.items()
    }


def check_names(paddings: Paddings, fields: list[Hashable]) -> None:
    for mode in [mode for padding in paddings.values() for mode in padding.modes]:
        for field, operand in mode.operands.items():
            unknown = [n for n in operand if n not in fields] if isinstance(operand, dict) else []
            if unknown:
                raise ValueError(f"{field} names {unknown[0]!r}, but the variables are {fields}")


def own_mode(mode: Mode, name: Hashable) -> Mode:
    """With this variable's entry in place of each operand that is given by variable name."""
    defaults = {field.name: field.default for field in dataclasses.fields(mode)}
    chosen = {
        field: operand.get(name, 0 if defaults[field] is dataclasses.MISSING else defaults[field])
        for field, operand in mode.operands.items()
        if isinstance(operand, Mapping)
    }
    return mode.with_operands(chosen).simplified()


def padded_field(x: xr.Dataset, name: Hashable, action: Any, paddings: Paddings) -> xr.Variable:
    field = x[name]
    if not any(any(paddings[dim].widths) for dim in field.dims if dim in paddings):
        return field.variable.copy(deep=False)
    try:
        return _padded(field, action, paddings)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"variable {name!r}, with dimensions {field.dims}: {error}") from None


def _padded(field: xr.DataArray, action: Any, paddings: Paddings) -> xr.Variable:
    added, pairs, shared = for_variable(paddings, field.dims)
    modes = {
        axis: (own_mode(before, field.name), own_mode(after, field.name))
        for axis, (before, after) in shared.items()
    }
    sizes = [paddings[dim].size if dim in paddings else n for dim, n in field.sizes.items()]
    request = Request(action, (*[2] * len(added), *sizes), pairs, modes)
    if added:
        encoding, field = field.encoding, field.expand_dims(dict.fromkeys(added, 2))
        field.encoding = encoding
    crops = any(min(pair) < 0 for pair in pairs.values())
    backend: XarrayBackend = UnreadBackend(recognise, keeps_labels=False)
    if not (action == "pad" and crops and is_unread(field.variable)):
        backend, field = XarrayBackend(recognise, keeps_labels=False), recognise(field)[1]
    y = prepare(lambda *_: request, backend, field, (None,) * 4, None)(field, None)
    return y.variable[(0,) * len(added)]  # type: ignore[no-any-return]
