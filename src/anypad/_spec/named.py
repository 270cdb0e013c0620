"""A job by the names of its dimensions, for variables that each have only some of them."""

import copy
import dataclasses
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
Key = TypeVar("Key")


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
        modes = [*self.modes]
        for (start, _), mode in self.borders:
            modes[start >= 0] = change(mode, start >= 0)
        return self._replace(modes=(modes[0], modes[1]))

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
    find: Any = lambda axis, _: names[axis]  # noqa: E731
    return {names[a]: p for a, p in with_modes(job, lambda m: m.with_axis_numbers(find)).items()}


def by_number(names: Names, paddings: Paddings) -> dict[int, Padding]:
    """Paddings, keyed by axis number again."""
    numbered = with_modes(
        paddings, lambda mode: mode.with_axis_numbers(lambda a, _: names.index(a))
    )
    return {names.index(name): padding for name, padding in numbered.items()}


def paddings_of(names: Names, plan: Plan, fills: Fills | None = None) -> Paddings:
    """A plan leaves out the operands of its modes. `fills` puts them back."""
    sides = [side or ZEROS for side in plan.sides]
    for (axis, is_after, field), fill in (fills or {}).items():
        place = 2 * axis + is_after
        sides[place] = copy.copy(sides[place])
        vars(sides[place])[field] = fill  # It has been checked, and may now be traced or lazy.
    pairs = {axis.number: (axis.before, axis.after) for axis in plan.axes}
    modes = {axis: (sides[2 * axis], sides[2 * axis + 1]) for axis in pairs}
    return by_name(names, plan.shape, pairs, modes)


def with_modes(
    paddings: Mapping[Key, Padding], change: Callable[[Mode], Mode]
) -> dict[Key, Padding]:
    return {
        key: Padding(size, widths, (change(before), change(after)))
        for key, (size, widths, (before, after)) in paddings.items()
    }


def used_modes(paddings: Mapping[Any, Padding]) -> list[Mode]:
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
    grids = [(name, p) for name, p in paddings.items() if isinstance(p.modes[0], FaceGrid)]
    if not any(name in names and padding.borders for name, padding in grids):
        return []
    grid: Any = grids[0][1].modes[0]
    plane = [name for name, padding in grids if len(grids) == 2 or any(padding.widths)]
    return [name for name in dict.fromkeys([grid.face_axis, *plane]) if name not in names]


def for_variable(
    paddings: Paddings, names: Names
) -> tuple[Names, dict[int, Pair], dict[int, SideModes]]:
    """Restates a job for one variable: dimensions to prepend, then widths and modes by axis.

    A variable with no longitude is the same at every longitude. So it gets a longitude axis of
    length 2, which is enough for a fold, and that axis is dropped again afterwards.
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
    find = (*added, *names).index
    modes = {
        find(name): (
            before.with_axis_numbers(lambda axis, _: find(axis)),
            after.with_axis_numbers(lambda axis, _: find(axis)),
        )
        for name, (before, after) in sides.items()
    }
    return added, {find(name): padding.widths for name, padding in own.items()}, modes


def for_labels(paddings: Paddings, names: Names, missing: Any) -> Paddings:
    """The job that moves labels as the data moves. Cells that are not copies get `missing`."""
    is_whole = not _lacking(paddings, names)

    def moved(padding: Padding, mode: Mode) -> Mode:
        is_usable = is_whole or not isinstance(mode, FaceGrid)
        is_used = any(mode is used for _, used in padding.borders)
        return (mode.plain_copy(missing) if is_usable else None) or Constant(
            missing if is_used else 0
        )

    return {
        name: p._replace(modes=(moved(p, p.modes[0]), moved(p, p.modes[1])))
        for name, p in paddings.items()
        if name in names
    }


def operands_for(mode: Mode, name: Hashable, constant: Any) -> Mode:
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


def _default(mode: Mode, field: str, name: Hashable, constant: Any) -> Any:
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
