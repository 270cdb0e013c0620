"""xarray's Dataset, which only the functions that work variable by variable accept."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NoReturn

import xarray as xr

from anypad._backends.base import Backend, Filters
from anypad._backends.kernels import as_kernel
from anypad._backends.xarray.fields import for_field
from anypad._backends.xarray.globe import Globe
from anypad._backends.xarray.labels import bounds_of, padded_labels
from anypad._backends.xarray.positions import Positions
from anypad._checks import AdvisedError
from anypad._spec.filters import Weights
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING
from anypad._spec.modes.pole import Fold, NorthFold, Pole
from anypad._spec.named import Names, Padding, Paddings, check_operand_names, undone, with_modes


class DatasetBackend(Backend):
    has_labels = True

    def __init__(self) -> None:
        super().__init__()
        self.filters = DatasetFilters(self)

    def refuse(self, x: xr.Dataset | None = None) -> NoReturn:
        raise TypeError(
            "only pad, pad_adjoint, unpad, pad_to, window, correlate and map_overlap take a "
            "Dataset, and without out=. Give one of its DataArrays"
        )

    shape = dimensions = device = toolkit = refuse


class DatasetFilters(Filters):
    def adopt_kernel(self, kernel: object, x: xr.Dataset) -> Weights:
        """Each variable adopts it in turn."""
        return Weights(as_kernel(kernel))


DATASET = DatasetBackend()


def dimensions_of(x: xr.Dataset) -> Names:
    """The dimensions of a Dataset, except those that count the vertices of cell bounds."""
    bounds = bounds_of(x)
    used = {dim for name, v in x.variables.items() if name not in bounds for dim in v.dims}
    return tuple(name for name in x.sizes if name in used)


def fields_of(x: xr.Dataset) -> list[Hashable]:
    """The variables that are padded by the mode, and not continued as labels."""
    bounds = bounds_of(x)
    labels = {*bounds, *bounds.values()}
    return [name for name in x.data_vars if name not in labels]


def check_names(paddings: Paddings, fields: list[Hashable]) -> None:
    for mode in [mode for padding in paddings.values() for mode in padding.modes]:
        check_operand_names(mode, fields)


@contextlib.contextmanager
def naming(name: Hashable, dimensions: Names, remedy: str = "") -> Iterator[None]:
    """Puts a variable's name into an error, with how to give that variable a mode of its own."""
    try:
        yield
    except (TypeError, ValueError) as error:
        where = f"variable {name!r}, with dimensions {dimensions}:"
        kind = TypeError if isinstance(error, TypeError) else ValueError
        if not remedy:
            raise kind(f"{where} {error}") from None
        own = f"A variable can have a mode of its own, as in {remedy}"
        if isinstance(error, AdvisedError):
            advice = f"{error.advice}. {own}", f"{error.for_command}. {own}"
            raise AdvisedError(f"{where} {error.finding}", *advice) from None
        raise kind(f"{where} {error}. {own}") from None


class DatasetPadding:
    """What each variable of a Dataset gets of a padding, once the labels have had their say."""

    def __init__(
        self,
        x: xr.Dataset,
        shared: Paddings,
        own: Mapping[Hashable, Paddings],
        *,
        is_reversed: bool = False,
    ) -> None:
        """`own` has the variables with modes of their own. If `is_reversed`, `x` is padded now."""
        self._x, self._own, self._given = x, own, shared
        self._by_dimensions: dict[Names, Paddings] = {}
        self._labels = padded_labels(x, undone(shared)) if is_reversed else None
        self._bounds = bounds = bounds_of(x)
        coordinates = (x if self._labels is None else self._labels).coords.variables
        grids = {} if is_reversed else {n: v for n, v in x.variables.items() if v.ndim == 2}
        known = {**grids, **coordinates}  # Some models write their longitudes as data.
        self._globe = Globe({name: v for name, v in known.items() if name not in bounds})
        self._sharing = {dim for n in fields_of(x) if n not in own for dim in x.variables[n].dims}
        self._grids = {v.dims for name, v in x.variables.items() if name not in bounds}
        self._shared = self._globe.decided(shared)

    def changes(self, dimensions: Names) -> bool:
        return any(any(self._given[name].widths) for name in dimensions if name in self._given)

    def of_field(self, name: Hashable) -> Paddings:
        """The padding of one variable. Its default border is still `MISSING`."""
        x = self._x.variables[name]
        if name in self._own:
            paddings = self._on_grid(self._own[name], x.dims)
        elif x.dims in self._by_dimensions:
            paddings = self._by_dimensions[x.dims]
        else:
            paddings = self._by_dimensions[x.dims] = self._on_grid(self._given, x.dims)
        return with_modes(paddings, lambda mode: for_field(mode, name, x.attrs))

    def _on_grid(self, paddings: Paddings, dimensions: Names) -> Paddings:
        turned = {
            name: padding.with_used_modes(partial(self._staggered, name, dimensions))
            for name, padding in paddings.items()
            if name in dimensions
        }
        if paddings is self._given:
            for name, padding in turned.items():
                self._check_one_row(name, padding)
        return {**paddings, **self._globe.decided(turned)}

    def _check_one_row(self, dimension: Hashable, padding: Padding) -> None:
        """One fold cannot serve two grids that are staggered along y, since their points differ."""
        folds = [m.without_operands() for _, m in padding.borders if isinstance(m, NorthFold)]
        if not folds:
            return
        for name, other in self._given.items():
            is_same = folds[0] in [mode.without_operands() for _, mode in other.borders]
            if is_same and name != dimension and name in self._sharing:
                raise ValueError(
                    f"{dimension!r} and {name!r} have the same NorthFold, but the rows of a "
                    "staggered grid fold at different points. Give each its point"
                )

    def _staggered(self, latitude: Hashable, dimensions: Names, mode: Mode, _: bool) -> Mode:
        """The fold for a variable that may lack the longitude that it names."""
        if not isinstance(mode, Fold) or mode.longitude_axis in dimensions:
            return mode
        own = [name for name in dimensions if self._globe.line("longitude", name) is not None]
        if len(own) == 1 and isinstance(mode, Pole):
            return replace(mode, longitude_axis=own[0])
        beside = {name for grid in self._grids if mode.longitude_axis in grid for name in grid}
        strange = own + [name for name in dimensions if name not in beside and name != latitude]
        if strange:
            raise ValueError(
                f"it lacks the longitudes {mode.longitude_axis!r} that {type(mode).__name__} "
                f"names, and may lie on a staggered grid along {strange[0]!r}"
            )
        return mode  # It is the same at every longitude, as a zonal mean is.

    def _of_labels(self, dimensions: Names) -> Paddings:
        """Labels move as a variable on their grid does. If no mode fits that, they are missing."""
        alike = [n for n in self._own if {*dimensions} <= {*self._x.variables[n].dims}]
        for paddings in self._given, *[self._own[name] for name in alike]:
            with contextlib.suppress(ValueError):
                return self._on_grid(paddings, dimensions)
        return with_modes(self._shared, lambda mode: MISSING if isinstance(mode, Fold) else mode)

    def assembled(self, fields: Mapping[Hashable, xr.Variable]) -> xr.Dataset:
        """The padded Dataset, from its padded `fields` and its continued labels."""
        x, labels, paddings = self._x, self._labels, self._shared
        if labels is None:
            labels = padded_labels(x, paddings, self._of_labels)
        else:
            paddings = undone(paddings)
        variables = {name: fields.get(name, labels.variables.get(name)) for name in x.data_vars}
        y = xr.Dataset(variables, labels.coords)
        old = {n: v for n, v in x.variables.items() if n not in fields and n not in self._bounds}
        positions, grids = Positions(x.sizes, paddings, old, y.variables), _mapped_grids(x)
        y.attrs, y.encoding = positions.moved(x.attrs, None), dict(x.encoding)
        for name, variable in y.variables.items():
            if variable.attrs:
                grid = variable.dims if variable.ndim > 1 else grids.get(name, ())
                variable.attrs = positions.moved(variable.attrs, name, grid)
        return y


def _mapped_grids(x: xr.Dataset) -> dict[Hashable, Names]:
    """The dimensions of a variable that uses each grid mapping."""
    grids: dict[Hashable, Names] = {}
    for variable in x.variables.values():
        names = variable.attrs.get("grid_mapping", variable.encoding.get("grid_mapping"))
        if variable.ndim > 1 and isinstance(names, str):
            grids |= dict.fromkeys(names.replace(":", " ").split(), variable.dims)
    return grids
