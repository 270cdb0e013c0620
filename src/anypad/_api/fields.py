"""Reads the arguments of a `map_overlap` on a dict of fields, which lie on one grid."""

import contextlib
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anypad._api.requests import Arguments, refuse_crops
from anypad._backends import recognise
from anypad._backends.stencil import Results, check_lengths, grid_shape
from anypad._spec.arguments import (
    Dimensions,
    mode_of_variable,
    read_modes,
    read_widths,
    value_of_variable,
)
from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import Sides, all_sides
from anypad._spec.named import check_operand_names, operands_for
from anypad._symbolic import holds_now
from anypad._types import Array, Pair, Shape


@dataclass(frozen=True)
class OnArray:
    """A user's function of one block, as a stencil calls it."""

    function: Callable[[Any], Any]

    def __call__(self, blocks: Sequence[Array]) -> Results:
        return _as_results(self.function(blocks[0]))


@dataclass(frozen=True)
class OnDict:
    """A user's function of a dict of blocks, as a stencil calls it."""

    function: Callable[[Any], Any]
    added: Mapping[Hashable, int]  # For each field, how many axes were put in front of its own.

    def __call__(self, blocks: Sequence[Array]) -> Results:
        pairs = zip(self.added.items(), blocks, strict=True)
        given = {
            name: block[(*[0] * count, ...)] if count else block for (name, count), block in pairs
        }
        return _as_results(self.function(given))


@dataclass(frozen=True)
class WithNumbers:
    """Passes a dict's plain numbers to the function as they are. Arrays would widen float32."""

    function: Callable[[Any], Any]
    numbers: Mapping[Hashable, complex]

    def __call__(self, blocks: Mapping[Hashable, Array]) -> Any:
        return self.function({**blocks, **self.numbers})


def _as_results(returned: Any) -> Results:
    if not isinstance(returned, Mapping):
        return {None: returned}
    if not returned or None in returned:
        raise ValueError("the function must return at least one array, and a name for each")
    return dict(returned)


class Fields(NamedTuple):
    """The arrays of a call, all of one rank, and the arguments that pad each."""

    arrays: list[Array]
    arguments: list[Arguments]
    widths: tuple[Pair, ...]  # Of each axis of the grid.
    added: Mapping[Hashable, int]  # As in `OnDict`. A lone array is called None.


def read_array(dimensions: Dimensions, x: Array, arguments: Arguments) -> Fields:
    pairs = read_widths(dimensions, arguments[0], arguments[3], may_be_per_axis=True)
    widths = tuple([pairs.get(axis, (0, 0)) for axis in range(x.ndim)])
    return Fields([x], [arguments], widths, {None: 0})


def read_dict(given: Mapping[Hashable, Any], arguments: Arguments) -> Fields:
    """Fields are matched from their last axes, as in broadcasting."""
    widths, mode, _, axes = arguments
    _check_names([*given], mode)
    arrays, shapes = {}, []
    for name, x in given.items():
        with naming(name):
            backend, arrays[name] = recognise(x)
            shapes.append(backend.shape(arrays[name]))
    rank = max([len(shape) for shape in shapes])
    added = {name: rank - x.ndim for name, x in arrays.items()}
    shapes = [(*[1] * (rank - len(shape)), *shape) for shape in shapes]
    pairs = read_widths(Dimensions(rank), widths, axes, may_be_per_axis=True)
    refuse_crops(pairs, "map_overlap")
    check_lengths(
        shapes, [axis for axis, pair in pairs.items() if holds_now(sum(pair) > 0)], "padded"
    )
    own, grid = [], grid_shape(shapes)
    for name, shape in zip(given, shapes, strict=True):
        with naming(name):
            padded = [axis for axis in _own_axes(shape, grid, added[name]) if axis in pairs]
            own.append(_arguments_of(name, [*given], rank, pairs, padded, arguments))
    whole = [x[(*[None] * added[name], ...)] if added[name] else x for name, x in arrays.items()]
    return Fields(whole, own, tuple([pairs.get(axis, (0, 0)) for axis in range(rank)]), added)


def _own_axes(shape: Shape, grid: Shape, added: int) -> list[int]:
    """The axes along which a field is not broadcast. Only those get a halo."""
    return [axis for axis in range(added, len(grid)) if holds_now(shape[axis] == grid[axis])]


def _arguments_of(
    name: Hashable,
    names: Sequence[Hashable],
    rank: int,
    pairs: Mapping[int, Pair],
    padded: Sequence[int],
    arguments: Arguments,
) -> Arguments:
    widths, shared, value, axes = arguments
    mode = shared
    if isinstance(mode, Mapping):
        mode = mode_of_variable(
            {k: m for k, m in mode.items() if k == name or k not in names}, name
        )
    value = value_of_variable(value, shared, mode)
    if len(padded) == len(pairs) and not _has_operands_by_name(mode, value):
        return widths, mode, value, axes  # A cached call reads these.
    own = {axis: pair if axis in padded else (0, 0) for axis, pair in pairs.items()}
    modes = read_modes(Dimensions(rank), own, mode, value, by_dict=isinstance(widths, Mapping))

    def for_field(mode: Mode) -> Mode:
        check_operand_names(mode, names)
        return operands_for(mode, name, 0)

    sides = {axis: Sides(for_field(modes[axis][0]), for_field(modes[axis][1])) for axis in padded}
    return {axis: pairs[axis] for axis in padded}, sides, None, None


def _has_operands_by_name(mode: Any, value: Any) -> bool:
    modes = [side for side in all_sides(mode) if isinstance(side, Mode)]
    operands = [value, *[operand for each in modes for operand in each.operands.values()]]
    return True in [isinstance(operand, Mapping) for operand in operands]


def _check_names(names: Sequence[Hashable], mode: Any) -> None:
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
