"""Reads widths, modes and axes, in every form that users may give them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from anypad._checks import as_integer, as_plain, check_nesting
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING, ZEROS, Constant
from anypad._spec.modes.names import all_sides, is_bare_number, resolve, sides_of
from anypad._symbolic import holds_now
from anypad._types import Axes, Pair, Widths

SideModes = tuple[Mode, Mode]


class Dimensions(NamedTuple):
    """The axes that arguments may refer to."""

    rank: int
    names: tuple[Hashable, ...] = ()
    variable: Hashable = None  # The array's own name, which may be a key in a dict of modes.

    def find(self, axis: object, what: str) -> int:
        if self.names and axis in self.names:
            return self.names.index(axis)
        if self.names and isinstance(axis, str):
            raise ValueError(f"{what} names {axis!r}, but the dimensions are {self.names}")
        index = as_integer(axis, f"an axis in {what}")
        if not -self.rank <= index < self.rank:
            valid = f"; use {-self.rank} to {self.rank - 1}" if self.rank else ""
            raise ValueError(
                f"{what} names axis {index}, but the array has {self.rank} axes{valid}"
            )
        return index % self.rank

    def find_all(self, axes: Sequence[object], what: str) -> list[int]:
        found = [self.find(axis, what) for axis in axes]
        for position, axis in enumerate(found):
            if axis in found[:position]:
                raise ValueError(f"{what} names axis {axis} twice, in {list(axes)}")
        return found


def as_list(argument: object) -> list[Any]:
    """The items of a sequence, or a list of one item for any other argument."""
    plain = as_plain(argument)
    return list(plain) if isinstance(plain, (list, tuple)) else [plain]


def named_axes(dimensions: Dimensions, axes: Axes) -> list[int]:
    if axes is None:
        return list(range(dimensions.rank))
    return dimensions.find_all(as_list(axes), "axes")


def per_named_axis(given: object, named: list[int], what: str) -> list[Any]:
    """One entry for each named axis, from a sequence of them or from one that serves them all."""
    plain = as_plain(given)
    if isinstance(plain, dict):
        raise TypeError(f"{what} cannot be a dict. Give {[*plain.values()]}, and axes={[*plain]}")
    if not isinstance(plain, (list, tuple)):
        return [plain] * len(named)
    if len(plain) != len(named):
        raise ValueError(
            f"{what} has {len(plain)} entries, but there are {len(named)} axes to pad. Give one "
            "for each, or choose the axes with axes="
        )
    return list(plain)


def read_pair(width: object, what: str = "a width") -> Pair:
    items = as_list(width)
    if len(items) not in (1, 2):
        raise ValueError(f"{what} must be an integer or a (before, after) pair, but got {width!r}")
    return as_integer(items[0], what), as_integer(items[-1], what)


def read_widths(
    dimensions: Dimensions, widths: Widths, axes: Axes, *, may_be_per_axis: bool = False
) -> dict[int, Pair]:
    """The (before, after) of each named axis, in the order that they were named.

    A flat pair may be meant as one width per axis if `axes` names two, or with `may_be_per_axis`.
    """
    if isinstance(widths, Mapping):
        if axes is not None:
            raise ValueError("widths is a dict, which names its own axes: leave out axes=")
        keys = dimensions.find_all(list(widths), "widths")
        return dict(zip(keys, [read_pair(width) for width in widths.values()], strict=True))

    named = named_axes(dimensions, axes)
    items = [as_plain(item) for item in as_list(widths)]
    if items and not any(isinstance(item, (list, tuple)) for item in items):
        pair = _read_flat(items, named, may_be_per_axis=may_be_per_axis or axes is not None)
        return dict.fromkeys(named, pair)
    if len(items) != len(named):
        owner = "the array has" if axes is None else "axes names"
        raise ValueError(
            f"widths has {len(items)} pairs, but {owner} {len(named)} axes. Give one pair per "
            "axis, first axis first, or name the axes, as in {-1: (1, 2)}"
        )
    return dict(zip(named, [read_pair(item) for item in items], strict=True))


def _read_flat(items: list[object], named: list[int], *, may_be_per_axis: bool) -> Pair:
    """Reads a flat sequence of widths as one (before, after) pair, unless it is ambiguous."""
    flat = [as_integer(item, "a width") for item in items]
    if len(flat) > 2:
        readings = []
        if len(flat) % 2 == 0:
            pairs = {-1 - i: (flat[2 * i], flat[2 * i + 1]) for i in range(len(flat) // 2)}
            readings.append(f"{pairs} for PyTorch's order, last axis first")
        readings.append(f"{[(width, width) for width in flat]} for one width per axis")
        raise ValueError(
            f"widths {tuple(flat)} is a flat sequence of {len(flat)}, which is ambiguous. "
            f"Write it in (before, after) pairs: {', or '.join(readings)}"
        )
    before, after = flat[0], flat[-1]
    if may_be_per_axis and len(named) == len(flat) == 2 and holds_now(before != after):
        raise ValueError(
            f"widths ({before}, {after}) with two axes is ambiguous. Write it in pairs: "
            f"{[(before, before), (after, after)]} for one width per axis, or "
            f"{[(before, after)] * 2} for the same on both"
        )
    return before, after


def read_modes(
    dimensions: Dimensions, pairs: Mapping[int, Pair], mode: object, value: object, *, by_dict: bool
) -> dict[int, SideModes]:
    """The two modes of each named axis. `by_dict` says that the widths were a dict."""
    check_nesting(mode, "mode")
    if dimensions.variable is not None and dimensions.variable not in dimensions.names:
        mode = mode_of_variable(mode, dimensions.variable)
    entries = _entries(dimensions, pairs, mode, by_dict=by_dict)
    given = list(entries.values()) if isinstance(mode, (Mapping, list, tuple)) else [mode]
    sides = [side for entry in given for side in sides_of(entry)]
    for side in sides:
        resolve(side)  # A bad mode is an error even where no axis uses it.
    if value is not None and not any(_is_open_constant(side) for side in sides):
        raise ValueError(
            f"value= is the fill of sides whose mode is 'constant', but mode is {mode!r}. "
            "Leave out value=, or use mode='constant'"
        )

    def read_side(side: object) -> Mode:
        if value is not None and _is_open_constant(side):
            return Constant(value)
        if dimensions.names and _is_open_constant(side):
            return MISSING
        return resolve(side).with_axis_numbers(dimensions.find)

    modes = {}
    for axis in pairs:
        before, after = sides_of(entries.get(axis, ZEROS))
        modes[axis] = read_side(before), read_side(after)
    return modes


def mode_of_variable(mode: object, name: Hashable) -> Any:
    """The mode for one variable, from a dict that may give it a mode or a dict of its own."""
    if not (isinstance(mode, Mapping) and name in mode):
        return mode
    shared = {key: entry for key, entry in mode.items() if key != name}
    return {**shared, **mode[name]} if isinstance(mode[name], Mapping) else mode[name]


def takes_value(mode: object) -> bool:
    return any(_is_open_constant(side) for side in all_sides(mode))


def value_of_variable(value: Any, given: object, own: object) -> Any:
    """The `value` for a variable with its own mode. None if it is meant for the others alone."""
    return None if takes_value(given) and not takes_value(own) else value


def _is_open_constant(side: object) -> bool:
    """True for the bare word "constant", which takes its fill from `value=`."""
    return isinstance(side, str) and side.lower() == "constant"


def _entries(
    dimensions: Dimensions, pairs: Mapping[int, Pair], mode: object, *, by_dict: bool
) -> dict[int, object]:
    """What the mode argument says of each axis: one mode, or `Sides`."""
    if isinstance(mode, Mapping):
        entries = dict(zip(dimensions.find_all(list(mode), "mode"), mode.values(), strict=True))
        for axis, (before, after) in pairs.items():
            if axis not in entries and (before > 0 or after > 0):
                raise ValueError(
                    f"mode has no entry for axis {axis}, which is padded by {(before, after)}. "
                    "A dict must cover every axis with a positive width"
                )
        return entries
    if not isinstance(mode, (list, tuple)):
        return dict.fromkeys(pairs, mode)
    if by_dict:
        raise ValueError(
            "widths is a dict, so mode cannot be a sequence. Give one mode, or a dict with the "
            "same keys, or Sides(before, after) for two modes on one axis"
        )
    if mode and all(is_bare_number(entry) for entry in mode):
        raise ValueError(
            f"mode {mode!r} is ambiguous. For a colour, pass value={list(mode)!r}; for one "
            f"constant per axis, pass a dict, as in mode={dict(enumerate(mode))!r}"
        )
    if len(mode) != len(pairs):
        raise ValueError(
            f"mode has {len(mode)} entries, but there are {len(pairs)} axes to pad. Give one per "
            "axis, or choose the axes with axes=. Sides(before, after) gives one axis two modes"
        )
    return dict(zip(pairs, mode, strict=True))
