"""The fields of a `map_overlap`: reads their arguments, and hands them to their blocks' library."""

import contextlib
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anypad._api.requests import Arguments, refuse_crops
from anypad._backends import recognise
from anypad._backends.arrays import recognise_array
from anypad._backends.pint import map_magnitudes
from anypad._backends.stencil import Field, Results, Stencil, check_lengths, grid_shape
from anypad._spec.arguments import (
    Dimensions,
    mode_of_variable,
    read_modes,
    read_widths,
    value_of_variable,
)
from anypad._spec.fills import is_pint
from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import Sides, all_sides
from anypad._spec.named import check_operand_names, operands_for
from anypad._symbolic import holds_now
from anypad._types import Array, Pair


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


@dataclass(frozen=True)
class OnArray:
    """A user's function of one block, as a stencil calls it."""

    function: Callable[[Any], object]

    def __call__(self, blocks: Sequence[Array]) -> Results:
        return _as_results(self.function(blocks[0]))


@dataclass(frozen=True)
class OnDict:
    """A user's function of a dict of blocks, as a stencil calls it."""

    function: Callable[[Any], object]
    added: Mapping[Hashable, int]  # For each field, how many axes were put in front of its own.

    def __call__(self, blocks: Sequence[Array]) -> Results:
        given = {}
        for (name, count), block in zip(self.added.items(), blocks, strict=True):
            given[name] = block[(0,) * count + (...,)] if count else block
        return _as_results(self.function(given))


@dataclass(frozen=True)
class WithNumbers:
    """Passes a dict's plain numbers to the function as they are. Arrays would widen float32."""

    function: Callable[[Any], object]
    numbers: Mapping[Hashable, complex]

    def __call__(self, blocks: Mapping[Hashable, Array]) -> object:
        return self.function({**blocks, **self.numbers})


def _as_results(returned: object) -> Results:
    if not isinstance(returned, Mapping):
        return {None: returned}
    if not returned or None in returned:
        raise ValueError("the function must return at least one array, and a name for each")
    return dict(returned)


class UnplannedField(NamedTuple):
    """An array that has every axis of the grid, with the arguments that pad it."""

    name: Hashable  # None for a lone array.
    array: Array
    arguments: Arguments


class Fields(NamedTuple):
    members: list[UnplannedField]
    widths: tuple[Pair, ...]  # Of each axis of the grid.
    added: Mapping[Hashable, int]  # As in `OnDict`.


def read_array(dimensions: Dimensions, x: Array, arguments: Arguments) -> Fields:
    widths, _, _, axes = arguments
    pairs = read_widths(dimensions, widths, axes, may_be_per_axis=True)
    return Fields([UnplannedField(None, x, arguments)], _of_every_axis(pairs, x.ndim), {None: 0})


def read_dict(given: Mapping[Hashable, object], arguments: Arguments) -> Fields:
    """Fields are matched from their last axes, as in broadcasting."""
    widths, mode, _, axes = arguments
    names = [*given]
    _check_names(names, mode)
    arrays, shapes = [], []
    for name in names:
        with naming(name):
            backend, x = recognise(given[name])
            arrays.append(x)
            shapes.append(backend.shape(x))
    rank = max([len(shape) for shape in shapes])
    shapes = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    pairs = read_widths(Dimensions(rank), widths, axes, may_be_per_axis=True)
    refuse_crops(pairs, "map_overlap")
    padded = [axis for axis, pair in pairs.items() if holds_now(sum(pair) > 0)]
    check_lengths(shapes, padded, "padded")

    grid, members, added = grid_shape(shapes), [], {}
    for name, x, shape in zip(names, arrays, shapes, strict=True):
        count = added[name] = rank - x.ndim
        # A field gets no halo along an axis on which it is broadcast.
        full = [axis for axis in range(count, rank) if holds_now(shape[axis] == grid[axis])]
        with naming(name):
            own = _arguments_of(name, names, rank, pairs, full, arguments)
        members.append(UnplannedField(name, x[(None,) * count + (...,)] if count else x, own))
    return Fields(members, _of_every_axis(pairs, rank), added)


def _of_every_axis(pairs: Mapping[int, Pair], rank: int) -> tuple[Pair, ...]:
    return tuple([pairs.get(axis, (0, 0)) for axis in range(rank)])


def _arguments_of(
    name: Hashable,
    names: Sequence[Hashable],
    rank: int,
    pairs: Mapping[int, Pair],
    full: Sequence[int],
    arguments: Arguments,
) -> Arguments:
    """One field's part of a call's arguments. It is padded only along its `full` axes."""
    widths, all_modes, value, axes = arguments
    mode, padded = all_modes, [axis for axis in full if axis in pairs]
    if isinstance(mode, Mapping):
        without_others = {key: m for key, m in mode.items() if key == name or key not in names}
        mode = mode_of_variable(without_others, name)
    value = value_of_variable(value, all_modes, mode)
    if len(padded) == len(pairs) and not _has_operands_by_name(mode, value):
        return widths, mode, value, axes  # A cached call reads these.
    own = {axis: pair if axis in padded else (0, 0) for axis, pair in pairs.items()}
    modes = read_modes(Dimensions(rank), own, mode, value, by_dict=isinstance(widths, Mapping))

    def for_field(mode: Mode) -> Mode:
        check_operand_names(mode, names)
        return operands_for(mode, name, 0)

    sides = {axis: Sides(*[for_field(side) for side in modes[axis]]) for axis in padded}
    return {axis: pairs[axis] for axis in padded}, sides, None, None


def _has_operands_by_name(mode: object, value: object) -> bool:
    modes = [side for side in all_sides(mode) if isinstance(side, Mode)]
    operands = [value, *[operand for each in modes for operand in each.operands.values()]]
    return any(isinstance(operand, Mapping) for operand in operands)


def _check_names(names: Sequence[Hashable], mode: object) -> None:
    if not names:
        raise ValueError("map_overlap needs at least one field, but the dict has no array")
    for name in names:
        if name is None or isinstance(name, numbers.Number):
            raise TypeError(
                f"a field cannot be called {name!r}, since a number in a dict of modes is an "
                "axis. Name the fields with strings"
            )
    for key in mode if isinstance(mode, Mapping) else ():
        if isinstance(key, str) and key not in names:
            raise ValueError(f"mode names {key!r}, but the fields are {names}")


@contextlib.contextmanager
def naming(name: Hashable) -> Iterator[None]:
    """Notes on an error which field it is about. A lone array has no name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if name is not None:
            error.add_note(f"This is about the field {name!r}.")
        raise
