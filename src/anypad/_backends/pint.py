"""pint's quantities: the magnitude goes to its own library's backend, and the unit follows."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anypad._backends.base import Backend, Prepared, PreparedOpen
from anypad._backends.slots import Slots
from anypad._backends.stencil import Field, Results, Stencil
from anypad._checks import type_name
from anypad._spec.fills import Fills, Job, is_pint, read_fill
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array, Shape


class PintBackend(Backend):
    def __init__(self, recognise: Callable[[Any], tuple[Backend, Array]]) -> None:
        self._recognise = recognise

    def _inner(self, x: Array) -> Backend:
        return self._recognise(x.magnitude)[0]

    def shape(self, x: Array) -> Shape:
        return self._inner(x).shape(x.magnitude)

    def device(self, x: Array) -> Any:
        return self._inner(x).device(x.magnitude)

    def toolkit(self, x: Array) -> Toolkit:
        return self._inner(x).toolkit(x.magnitude)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        def adopt(cells: Any) -> Array:
            return self._inner(x).adopt_fill(cells, x.magnitude, kit)

        if not is_pint(fill):
            return adopt(fill)
        return read_fill(_in_unit_of(x, fill, "the fill"), kit, adopt)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Prepared:
        return _into(x, out, partial(self._inner(x).prepare_pad, x.magnitude, plan, fills))

    def adopt_kernel(self, kernel: Any, x: Array) -> Weights:
        return self._inner(x).adopt_kernel(kernel, x.magnitude)

    def prepare_filter(self, x: Array, job: Job, filter: Filter, out: Array | None) -> PreparedOpen:
        if type(x)(0.0, x.units).to_base_units().magnitude != 0:
            raise ValueError(
                f"a weighted sum of {x.units} has no one unit, since that does not start at zero. "
                "Convert x first, as with x.to_base_units()"
            )
        return _into(x, out, partial(self._inner(x).prepare_filter, x.magnitude, job, filter))

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Prepared:
        fill_magnitude = self._inner(y).prepare_halo(y.magnitude, plan, fills)

        def fill_halo(y: Array, _: None) -> Array:
            fill_magnitude(y.magnitude, None)
            return y

        return fill_halo

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Prepared:
        return _with_unit(self._inner(y).prepare_adjoint(y.magnitude, plan, factors))

    def unpad(self, y: Array, plan: Plan) -> Array:
        return type(y)(self._inner(y).unpad(y.magnitude, plan), y.units)

    def is_split(self, x: Array) -> bool:
        return self._inner(x).is_split(x.magnitude)

    def unify(self, items: list[Array]) -> list[Array]:
        first, unified = items[0], []
        for index, x in enumerate(items):
            cells = _in_unit_of(first, x, f"item {index}")
            if self._inner(x) is not self._inner(first) or cells.dtype != first.dtype:
                raise TypeError(
                    f"in {first.units}, item {index} is a {type_name(cells)} of {cells.dtype}, but "
                    f"item 0 is a {type_name(first.magnitude)} of {first.dtype}. Convert them first"
                )
            unified.append(type(first)(cells, first.units))
        return unified

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        batch = self._inner(items[0]).stack([x.magnitude for x in items], plans, fills)
        return type(items[0])(batch, items[0].units)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        return self._inner(items[0]).mask([x.magnitude for x in items], slots, named)


def as_array(x: Array) -> Array:
    """A quantity whose magnitude is an array, though that of `x` may be a number."""
    is_number = isinstance(x.magnitude, (int, float, complex, np.generic))
    return type(x)(np.asarray(x.magnitude), x.units) if is_number else x


def _with_unit(call: PreparedOpen) -> PreparedOpen:
    return lambda x, _, *others: type(x)(call(x.magnitude, None, *others), x.units)


def _into(x: Array, out: Array | None, prepare: Callable[[Array], PreparedOpen]) -> PreparedOpen:
    """`prepare` takes the magnitude of `out`, or None, and gives a call on magnitudes."""
    if out is None:
        return _with_unit(prepare(None))
    if not is_pint(out):
        raise TypeError(f"out is a {type_name(out)}, which cannot hold the unit of x, {x.units}")
    if out.units != x.units:
        raise ValueError(f"out has other units, {out.units}, than x, {x.units}. Convert x first")
    call = prepare(out.magnitude)

    def write(x: Array, out: Array, *others: Any) -> Array:
        call(x.magnitude, out.magnitude, *others)
        return out

    return write


def _in_unit_of(x: Array, other: Array, what: str) -> Any:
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
    units: dict[Hashable, Any] = {}  # Dask tries the function at once, so these are known in time.

    def on_magnitudes(blocks: Sequence[Array]) -> Results:
        results = function([*map(_as_quantity, blocks, given)])
        for name, y in results.items():
            units.setdefault(name, _unit_of(y))
        return {name: y.m_as(units[name][1]) if is_pint(y) else y for name, y in results.items()}

    plain = [f._replace(array=f.array.magnitude) if is_pint(f.array) else f for f in fields]
    results = map_fields(stencil._replace(function=on_magnitudes), plain)
    return {name: _as_quantity(y, units[name]) for name, y in results.items()}


def _unit_of(x: Any) -> tuple[type, Any] | None:
    """The class of a quantity, which belongs to a registry, and its unit."""
    return (type(x), x.units) if is_pint(x) else None


def _as_quantity(cells: Array, unit: tuple[type, Any] | None) -> Array:
    return cells if unit is None else unit[0](cells, unit[1])
