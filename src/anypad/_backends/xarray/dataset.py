"""xarray's Dataset, which only the functions that work variable by variable accept."""

from collections.abc import Hashable
from typing import Any, NoReturn

import xarray as xr

from anypad._backends.base import Backend
from anypad._backends.xarray.globe import warn_of_contradictions
from anypad._backends.xarray.labels import bounds_of, padded_labels
from anypad._spec.named import Names, Paddings
from anypad._types import Array


class DatasetBackend(Backend):
    has_variables = True

    def refuse(self, x: Array = None) -> NoReturn:
        raise TypeError(
            "only pad, pad_adjoint, unpad, pad_to and window take a Dataset, and without out=. "
            "Give one of its DataArrays"
        )

    shape = dimensions = device = toolkit = refuse


def dimensions_of(x: xr.Dataset) -> Names:
    """The dimensions of a Dataset, except those that count the vertices of cell bounds."""
    bounds = bounds_of(x)
    used = {dim for name, v in x.variables.items() if name not in bounds for dim in v.dims}
    return tuple(name for name in x.sizes if name in used)


def fields_of(x: xr.Dataset) -> list[Hashable]:
    """The variables that are padded by the mode, and not continued as labels."""
    bounds = bounds_of(x)
    return [name for name in x.data_vars if name not in bounds and name not in bounds.values()]


def assembled(x: xr.Dataset, fields: dict[Hashable, Any], paddings: Paddings) -> xr.Dataset:
    """The padded Dataset, from its padded `fields` and its continued labels."""
    warn_of_contradictions(x.coords.variables, paddings)
    labels = padded_labels(x, paddings)
    variables = {name: fields.get(name, labels.variables.get(name)) for name in x.data_vars}
    y = xr.Dataset(variables, labels.coords, dict(x.attrs))
    y.encoding = dict(x.encoding)
    return y


DATASET = DatasetBackend()
