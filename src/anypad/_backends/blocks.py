"""Gives the fields of a `map_overlap` to the library that holds their blocks."""

from collections.abc import Sequence

from anypad._backends.arrays import recognise_array
from anypad._backends.pint import map_magnitudes
from anypad._backends.stencil import Field, Results, Stencil
from anypad._spec.fills import is_pint


def map_fields(stencil: Stencil, fields: Sequence[Field]) -> Results:
    """The fields have no labels. If none is split, each is one block."""
    if any(is_pint(field.array) for field in fields):
        return map_magnitudes(map_fields, stencil, fields)
    backends = [recognise_array(field.array)[0] for field in fields]
    pairs = [*zip(backends, fields, strict=True)]
    for backend, field in pairs:
        if backend.is_split(field.array):
            return backend.map_blocks(stencil, fields)
    return stencil([backend.pads.pad(x, plan, fills) for backend, (x, plan, fills) in pairs])
