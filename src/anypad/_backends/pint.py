"""pint's quantities: the magnitude goes to its own library's backend, and the unit follows."""

from __future__ import annotations  # So that defining an inner function evaluates none.

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from anypad._backends.base import (
    Backend,
    Batches,
    FillAdopter,
    Filters,
    Pads,
    Prepared,
    PreparedOpen,
)
from anypad._backends.slots import Slots
from anypad._backends.stencil import Field, Results, Stencil
from anypad._checks import type_name
from anypad._spec.fills import Fills, Job, is_pint, read_fill
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


class PintBackend(Backend):
    def __init__(self, recognise: Callable[[Array], tuple[Backend, Array]]) -> None:
        super().__init__()
        self._recognise = recognise
        self.fills = PintFills(self)
        self.pads = PintPads(self)
        self.filters = PintFilters(self)
        self.batches = PintBatches(self)

    def inner(self, x: Array) -> Backend:
        """The backend of the magnitude."""
        return self._recognise(x.magnitude)[0]

    def shape(self, x: Array) -> Shape:
        return self.inner(x).shape(x.magnitude)

    def device(self, x: Array) -> object:
        return self.inner(x).device(x.magnitude)

    def toolkit(self, x: Array) -> Toolkit:
        return self.inner(x).toolkit(x.magnitude)

    def is_split(self, x: Array) -> bool:
        return self.inner(x).is_split(x.magnitude)


class PintFills(FillAdopter):
    backend: PintBackend

    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        def adopt(cells: Array) -> Array:
            return self.backend.inner(x).fills.adopt(cells, x.magnitude, kit)

        if not is_pint(fill):
            return adopt(fill)
        return read_fill(_in_unit_of(x, fill, "the fill"), kit, adopt)


class PintPads(Pads):
    backend: PintBackend

    def prepare(
        self, action: str, x: Array, plan: Plan, fills: Fills, out: Array | None = None
    ) -> Prepared:
        prepare = partial(self.backend.inner(x).pads.prepare, action, x.magnitude, plan, fills)
        if action != "fill_halo":
            return _into(x, out, prepare)
        fill_magnitude = prepare()

        def fill_halo(y: Array, _: None) -> Array:
            fill_magnitude(y.magnitude, None)
            return y

        return fill_halo

    def unpad(self, y: Array, plan: Plan) -> Array:
        return type(y)(self.backend.inner(y).pads.unpad(y.magnitude, plan), y.units)


class PintFilters(Filters):
    backend: PintBackend

    def adopt_kernel(self, kernel: Array, x: Array) -> Weights:
        return self.backend.inner(x).filters.adopt_kernel(kernel, x.magnitude)

    def prepare(self, x: Array, job: Job, filter: Filter, out: Array | None = None) -> PreparedOpen:
        if type(x)(0.0, x.units).to_base_units().magnitude != 0:
            raise ValueError(
                f"a weighted sum of {x.units} has no one unit, since that does not start at zero. "
                "Convert x first, as with x.to_base_units()"
            )
        filters = self.backend.inner(x).filters
        return _into(x, out, partial(filters.prepare, x.magnitude, job, filter))


class PintBatches(Batches):
    backend: PintBackend

    def unify(self, items: list[Array]) -> list[Array]:
        inner, first, unified = self.backend.inner, items[0], []
        for index, x in enumerate(items):
            cells = _in_unit_of(first, x, f"item {index}")
            if inner(x) is not inner(first) or cells.dtype != first.dtype:
                raise TypeError(
                    f"in {first.units}, item {index} is a {type_name(cells)} of {cells.dtype}, but "
                    f"item 0 is a {type_name(first.magnitude)} of {first.dtype}. Convert them first"
                )
            unified.append(type(first)(cells, first.units))
        return unified

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        batch = self.backend.inner(items[0]).batches.stack(
            [x.magnitude for x in items], plans, fills
        )
        return type(items[0])(batch, items[0].units)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        return self.backend.inner(items[0]).batches.mask([x.magnitude for x in items], slots, named)


def as_array(x: Array) -> Array:
    """A quantity whose magnitude is an array, though that of `x` may be a number."""
    is_number = isinstance(x.magnitude, (int, float, complex, np.generic))
    return type(x)(np.asarray(x.magnitude), x.units) if is_number else x


def _into(x: Array, out: Array | None, prepare: Callable[[Array], PreparedOpen]) -> PreparedOpen:
    """`prepare` takes the magnitude of `out`, or None, and gives a call on magnitudes."""
    if out is None:
        make = prepare(None)
        return lambda x, _, *others: type(x)(make(x.magnitude, None, *others), x.units)
    if not is_pint(out):
        raise TypeError(f"out is a {type_name(out)}, which cannot hold the unit of x, {x.units}")
    if out.units != x.units:
        raise ValueError(f"out has other units, {out.units}, than x, {x.units}. Convert x first")
    call = prepare(out.magnitude)

    def write(x: Array, out: Array, *others: Array | complex) -> Array:
        call(x.magnitude, out.magnitude, *others)
        return out

    return write


def _in_unit_of(x: Array, other: Array, what: str) -> Array:
    """The magnitude of `other` in the unit of `x`."""
    own = type(x)(0.0, x.units)
    if other.units == (own - own).units:  # A slope in delta_degC, on a field in degC.
        return other.magnitude
    try:
        zero, cells = type(other)(0.0, other.units).m_as(x.units), other.m_as(x.units)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} cannot be converted to {x.units}: {error}") from error
    if zero != 0:  # A value would be shifted, but not a slope or an offset.
        raise ValueError(
            f"{what} is in {other.units}, whose zero is not that of {x.units}. Convert it first"
        )
    return cells


def map_magnitudes(
    map_fields: Callable[[Stencil, Sequence[Field]], Results],
    stencil: Stencil,
    fields: Sequence[Field],
) -> Results:
    """Gives the function each block with its unit. A result has the unit that it returns."""
    given, function = [_unit_of(field.array) for field in fields], stencil.function
    # Dask tries the function at once, so these are known in time.
    units: dict[Hashable, _Unit | None] = {}

    def on_magnitudes(blocks: Sequence[Array]) -> Results:
        results = function([*map(_as_quantity, blocks, given)])
        magnitudes = {}
        for name, y in results.items():
            unit = units.setdefault(name, _unit_of(y))
            magnitudes[name] = y.m_as(unit.units) if unit and is_pint(y) else y
        return magnitudes

    plain = [f._replace(array=f.array.magnitude) if is_pint(f.array) else f for f in fields]
    results = map_fields(stencil._replace(function=on_magnitudes), plain)
    return {name: _as_quantity(y, units[name]) for name, y in results.items()}


class _Unit(NamedTuple):
    quantity: type  # The class, which belongs to a registry.
    units: object


def _unit_of(x: Array) -> _Unit | None:
    return _Unit(type(x), x.units) if is_pint(x) else None


def _as_quantity(cells: Array, unit: _Unit | None) -> Array:
    return cells if unit is None else unit.quantity(cells, unit.units)
