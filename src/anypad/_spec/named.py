"""A job by the names of its dimensions, for variables that each have only some of them.

A Dataset or a file is padded once, by name, and each variable then takes its own part of that:

    widths and modes by axis  --by_name-->  Paddings  --for_variable-->  one variable's, by axis
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from anypad._spec.arguments import SideModes
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import ZEROS, Constant
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Plan
from anypad._types import Pair, Shape, Span

Names: TypeAlias = tuple[Hashable, ...]
Dimension = TypeVar("Dimension")  # A name, or an axis's number.


class Padding(NamedTuple):
    """What happens to one dimension. Its modes refer to other dimensions by name."""

    size: int
    widths: Pair
    modes: SideModes = ZEROS, ZEROS

    @property
    def span(self) -> Span:
        return -self.widths[0], self.size + self.widths[1]

    @property
    def inner(self) -> Span:
        """The part of the span that is data."""
        start, stop = self.span
        return min(max(start, 0), self.size), min(max(stop, 0), self.size)

    @property
    def borders(self) -> list[tuple[Span, Mode]]:
        """The parts of the span before and after the data that have cells, with their modes."""
        start, stop = self.span
        spans = (start, min(stop, 0)), (max(start, self.size), stop)
        return [(s, mode) for s, mode in zip(spans, self.modes, strict=True) if s[0] < s[1]]

    def with_used_modes(self, change: Callable[[Mode, bool], Mode]) -> "Padding":
        """Changes the mode of each side that has a border. `change` is told if it lies after."""
        before, after = self.modes
        for (start, _), mode in self.borders:
            if start < 0:
                before = change(mode, False)
            else:
                after = change(mode, True)
        return self._replace(modes=(before, after))

    def over(self, span: Span) -> "Padding":
        """The padding that covers another span, in the same modes."""
        return self._replace(widths=(-span[0], span[1] - self.size))


Paddings: TypeAlias = Mapping[Hashable, Padding]


def by_name(
    names: Names, shape: Shape, pairs: Mapping[int, Pair], modes: Mapping[int, SideModes]
) -> Paddings:
    """Restates widths and modes that are keyed by axis number as paddings keyed by name."""
    return by_job(names, {axis: Padding(shape[axis], pairs[axis], modes[axis]) for axis in pairs})


def by_job(names: Names, job: Mapping[int, Padding]) -> Paddings:
    """Restates paddings that are keyed by axis number."""
    for axis, (size, pair, _) in job.items():
        if size + sum(pair) < 0:
            raise ValueError(f"widths {pair} crop more than the {size} cells of {names[axis]!r}")

    def name_of(axis: Any, _: str) -> Hashable:
        return names[int(axis)]

    named = with_modes(job, lambda mode: mode.with_axis_numbers(name_of))
    return {names[axis]: padding for axis, padding in named.items()}


def by_number(names: Names, paddings: Paddings) -> dict[int, Padding]:
    """Paddings, keyed by axis number again."""
    numbered = with_modes(
        paddings, lambda mode: mode.with_axis_numbers(lambda a, _: names.index(a))
    )
    return {names.index(name): padding for name, padding in numbered.items()}


def paddings_of(names: Names, plan: Plan, fills: Fills | None = None) -> Paddings:
    """A plan leaves out the operands of its modes. `fills` puts them back."""
    keys = itertools.product(range(len(plan.axes)), (False, True))
    sides = {key: mode or ZEROS for key, mode in zip(keys, plan.sides, strict=True)}
    for (axis, is_after, field), fill in (fills or {}).items():
        mode = sides[axis, is_after] = copy.copy(sides[axis, is_after])
        vars(mode)[field] = fill  # It has been checked, and may now be traced or lazy.
    pairs = {axis.number: (axis.before, axis.after) for axis in plan.axes}
    modes = {axis: (sides[axis, False], sides[axis, True]) for axis in pairs}
    return by_name(names, plan.shape, pairs, modes)


def with_modes(
    paddings: Mapping[Dimension, Padding], change: Callable[[Mode], Mode]
) -> dict[Dimension, Padding]:
    return {
        key: Padding(size, widths, (change(before), change(after)))
        for key, (size, widths, (before, after)) in paddings.items()
    }


def used_modes(paddings: Mapping[Dimension, Padding]) -> list[Mode]:
    """The mode of each side that has a border."""
    return [mode for padding in paddings.values() for _, mode in padding.borders]


def undone(paddings: Paddings) -> Paddings:
    """The paddings that crop what `paddings` pad, and pad with zeros what they crop."""
    return {
        name: Padding(size + before + after, (-before, -after))
        for name, (size, (before, after), _) in paddings.items()
    }


def placed(paddings: Paddings, names: Names, plan: Plan) -> Paddings:
    """The paddings with the widths of a plan, whose axes have these names."""
    widths = {names[axis.number]: (axis.before, axis.after) for axis in plan.axes}
    return {name: padding._replace(widths=widths[name]) for name, padding in paddings.items()}


def _lacking(paddings: Paddings, names: Names) -> list[Hashable]:
    """The dimensions that a variable lacks, though a face grid that pads it needs them."""
    grids = {name: mode for name, p in paddings.items() if isinstance(mode := p.modes[0], FaceGrid)}
    if not any(name in names and paddings[name].borders for name in grids):
        return []
    face_axis = next(iter(grids.values())).face_axis
    plane = [name for name in grids if len(grids) == 2 or any(paddings[name].widths)]
    return [name for name in dict.fromkeys([face_axis, *plane]) if name not in names]


class VariablePadding(NamedTuple):
    """The widths and modes of one variable, by axis."""

    added: Names  # Dimensions to put before its own. The axes' numbers count those.
    pairs: dict[int, Pair]
    modes: dict[int, SideModes]


def for_variable(paddings: Paddings, names: Names) -> VariablePadding:
    """Restates a job for a variable that has these dimensions.

    A variable with no longitude is the same at every longitude. So a fold gives it a longitude axis
    of length 1, which is dropped again afterwards.
    """
    if absent := _lacking(paddings, names):
        raise ValueError(
            f"a face grid needs {absent} too. Drop the variable, or make it a coordinate"
        )
    own = {name: padding for name, padding in paddings.items() if name in names}
    if not any(padding.borders for padding in own.values()):
        own = {name: padding._replace(modes=(ZEROS, ZEROS)) for name, padding in own.items()}
    sides = {name: [mode.within(names) for mode in p.modes] for name, p in own.items()}
    crossed = [name for pair in sides.values() for mode in pair for name in mode.other_axes]
    added = tuple(name for name in dict.fromkeys(crossed) if name not in names)
    axis_of = (*added, *names).index

    def numbered(mode: Mode) -> Mode:
        return mode.with_axis_numbers(lambda name, _: axis_of(name))

    return VariablePadding(
        added=added,
        pairs={axis_of(name): padding.widths for name, padding in own.items()},
        modes={
            axis_of(name): (numbered(before), numbered(after))
            for name, (before, after) in sides.items()
        },
    )


def for_labels(paddings: Paddings, names: Names, missing: object) -> Paddings:
    """The job that moves labels as the data moves. Cells that are not copies get `missing`."""
    is_whole = not _lacking(paddings, names)

    def moved(padding: Padding, mode: Mode) -> Mode:
        if is_whole or not isinstance(mode, FaceGrid):
            plain = mode.plain_copy(missing)
            if plain is not None:
                return plain
        is_used = any(mode is used for _, used in padding.borders)
        return Constant(missing if is_used else 0)

    return {
        name: p._replace(modes=(moved(p, p.modes[0]), moved(p, p.modes[1])))
        for name, p in paddings.items()
        if name in names
    }


def operands_for(mode: Mode, name: Hashable, constant: object) -> Mode:
    """With one variable's entry of each operand that is given by name.

    A variable with no entry gets the operand's default, which for a `Constant` is `constant`.
    """
    chosen = {}
    for field, operand in mode.operands.items():
        if isinstance(operand, Mapping):
            if name is None:
                raise ValueError(f"{field} is given by variable name, but the array has no name")
            chosen[field] = (
                operand[name] if name in operand else _default(mode, field, name, constant)
            )
    return mode.with_operands(chosen).simplified() if chosen else mode


def _default(mode: Mode, field: str, name: Hashable, constant: object) -> object:
    if isinstance(mode, Constant):
        return constant
    default = next(each.default for each in dataclasses.fields(mode) if each.name == field)
    if default is dataclasses.MISSING and not mode.is_fill(field):
        raise ValueError(f"{type(mode).__name__}'s {field} is given by name, but not for {name!r}")
    return 0 if default is dataclasses.MISSING else default


def check_operand_names(mode: Mode, names: Sequence[Hashable]) -> None:
    for field, operand in mode.operands.items():
        unknown = [n for n in operand if n not in names] if isinstance(operand, dict) else []
        if unknown:
            raise ValueError(f"{field} names {unknown[0]!r}, but the variables are {names}")


def has_fills(paddings: Paddings) -> bool:
    return any(mode.operands for mode in used_modes(paddings))
