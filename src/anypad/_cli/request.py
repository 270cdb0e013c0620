"""What the flags ask for, and how that applies to one array."""

import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from anypad._api.pad_to import widths_up_to
from anypad._backends.packed import Paddings
from anypad._cli.mode_text import name_and_mode, number_or_text, read_mode, split
from anypad._spec.arguments import Dimensions, SideModes
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING, Constant, is_missing
from anypad._spec.named import Padding
from anypad._types import Pair, Shape

Flag = Sequence[str] | None  # A flag may be repeated, in place of commas.

_PAIRS = {"height": "y", "width": "x", "lat": "latitude", "lon": "longitude"}
_SYNONYMS = _PAIRS | {long: short for short, long in _PAIRS.items()}


class Typed(NamedTuple):
    """The text of --value, which each array reads in its own dtype."""

    text: str
    is_for_all: bool  # If so it names no variable, and is not meant for those of text.

    def read(self, dtype: np.dtype) -> Any:
        """A number or a list. Text, dates and colours like `rgb(...)` stay text."""
        if dtype.kind in "SUTMO" or re.match(r"\w+\(", self.text):
            return self.text
        text = re.sub("(?i)nodata", "nan", self.text.strip("()[] "))
        items = [number_or_text(entry) for entry in split(text, ",")]
        return items[0] if len(items) == 1 else items


class Request(NamedTuple):
    """The parsed flags. Each list has one entry, or one per axis, or none if its flag is absent."""

    widths: list[Pair]
    modes: list[SideModes]
    named_modes: dict[str, SideModes]  # By axis, variable or "variable.axis". "" is every axis.
    value: str | None
    axes: list[Any]
    size: list[int]
    multiple_of: list[int]
    side: Any
    crop: bool
    is_width_first: bool  # A size was typed as 640x480.

    @classmethod
    def parse(
        cls, *lengths: Flag, mode: Flag, value: str | None, axes: Flag, side: Any, crop: bool
    ) -> Self:
        """`lengths` has --width, --size and --multiple-of."""
        width, size, multiple_of = lengths
        if bool(width) == bool(size or multiple_of):
            raise ValueError("give either --width, or --size, --multiple-of or both")
        if width and side:
            raise ValueError("--side goes with --size and --multiple-of. Write --width 0:2 instead")
        if crop and not size:
            raise ValueError("--crop goes with --size. A negative --width crops too")
        modes = [(name, _modes(text)) for name, text in map(name_and_mode, _entries(mode))]
        shared = [sides for name, sides in modes if not name]
        if value is not None and shared and not any(is_missing(s) for _, m in modes for s in m):
            raise ValueError("--value is the fill of --mode constant, but no side has that mode")
        named, given, is_width_first = _entries(axes), [], False
        for entries in map(_entries, lengths):
            if entries and all("=" in entry for entry in entries):
                keys, entries = map(list, zip(*[split(e, "=")[:2] for e in entries], strict=True))
                if named not in ([], keys):
                    raise ValueError(f"the flags name the axes {named}, and also {keys}")
                named = keys
            elif len(entries) == 1 and len(parts := re.split(r"\s*[xX\u00d7]\s*", entries[0])) > 1:
                is_width_first |= len({*parts}) > 1
                entries = parts[::-1]
            given.append(entries)
        widths = [_sides(entry, "--width") for entry in given[0]]
        return cls(
            [(_integer(before, "--width"), _integer(after, "--width")) for before, after in widths],
            shared or [(MISSING, MISSING)],
            {name: sides for name, sides in modes if name},
            value,
            [int(entry) if re.fullmatch(r"[-+]?\d+", entry) else entry for entry in named],
            [_integer(entry, "--size") for entry in given[1]],
            [_integer(entry, "--multiple-of") for entry in given[2]],
            re.sub("^cent(er|re)$", "both", (side or "after").lower()),
            crop,
            is_width_first,
        )

    def job(
        self,
        shape: Shape,
        fill: Any,
        names: tuple[Any, ...] = (),
        usual: Sequence[list[int]] = (),
        is_plane: bool = False,
    ) -> Paddings:
        """Applies the flags to an array of this shape, whose axes may have `names`.

        `usual` has the axes to pad if --axes names none, in lists that share an entry of each flag.
        By default that is all of them. `is_plane` says that they are y and x.
        """
        dimensions = Dimensions(len(shape), names)

        def find(axis: Any, what: str = "--axes") -> int:
            spellings = axis, str(axis).lower(), _SYNONYMS.get(str(axis).lower(), "")
            if isinstance(axis, str) and not names:
                raise ValueError(f"{what} names {axis!r}, but this file's axes have only numbers")
            return dimensions.find(next((n for n in spellings if n in names), axis), what)

        if self.is_width_first and (self.axes or not is_plane):
            raise ValueError("WxH is for a picture's sides. Give lengths with commas, height first")
        groups = [[find(axis)] for axis in self.axes] or usual or [[a] for a in range(len(shape))]
        named = dimensions.find_all([axis for group in groups for axis in group], "--axes")

        def per_axis(entries: list[Any], flag: str) -> Any:
            if len(entries) not in (0, 1, len(groups)):
                hint = ". For before and after, write a colon" * (flag in ("--width", "--mode"))
                raise ValueError(
                    f"{flag} has {len(entries)} entries, but there are {len(groups)} axes to pad. "
                    f"Give one, or one per axis, or choose the axes with --axes{hint}"
                )
            pairs = zip(groups, itertools.cycle(entries))
            return [entry for group, entry in pairs for _ in group] if entries else None

        def located(side: Mode) -> Mode:
            mode = Constant(fill) if is_missing(side) else side.simplified()
            return mode.with_axis_numbers(find)

        widths = per_axis(self.widths, "--width")
        if widths is None:
            sizes = per_axis(self.size, "--size"), per_axis(self.multiple_of, "--multiple-of")
            widths = widths_up_to(shape, named, *sizes, self.side, has_axes=True, crop=self.crop)
        modes = dict(zip(named, per_axis(self.modes, "--mode"), strict=True))
        for key, sides in self.named_modes.items():
            modes |= {find(key, "--mode"): sides} if key else dict.fromkeys(modes, sides)
        return {
            axis: Padding(shape[axis], pair, (located(modes[axis][0]), located(modes[axis][1])))
            for axis, pair in zip(named, widths, strict=True)
        }

    def by_variable(self, variables: Collection[Hashable]) -> dict[Hashable, Self]:
        """The request for each variable that has a mode of its own, and under None for the rest."""
        owned: dict[Hashable, dict[str, SideModes]] = {None: {}}
        for key, sides in sorted(self.named_modes.items()):
            name, _, axis = (key, "", "") if key in variables else key.rpartition(".")
            owner, entry = (name, axis) if name in variables else (None, key)
            owned.setdefault(owner, {})[entry] = sides
        return {name: self._replace(named_modes=owned[None] | own) for name, own in owned.items()}

    def needs_order(self, *, has_plane: bool) -> bool:
        """True if the flags refer to axes by position, so that the axes must have an order."""
        if self.axes or has_plane:
            return any(isinstance(axis, int) for axis in self.axes)
        flags = self.widths, self.modes, self.size, self.multiple_of
        return any(entries[1:] for entries in flags)

    def fill(self, dtype: Any) -> Any:
        return None if self.value is None else Typed(self.value, True).read(dtype)

    def typed_fill(self) -> Typed | dict[str, Typed] | None:
        """The fill of a group's variables. A flag such as `--value t=280,u=0` gives one by name."""
        entries = [entry.partition("=") for entry in split(self.value or "", ",")]
        if all(equals for _, equals, _ in entries):
            return {name.strip(): Typed(text.strip(), False) for name, _, text in entries}
        return None if self.value is None else Typed(self.value, True)


def _entries(flag: Flag) -> list[str]:
    return [entry for text in flag or () for entry in split(text, ",")]


def _sides(entry: str, flag: str) -> tuple[str, str]:
    sides = split(entry, ":")
    if len(sides) > 2:
        raise ValueError(
            f"{flag} has {entry!r}, but an axis has only two sides. Separate axes with commas"
        )
    return sides[0], sides[-1]


def _modes(entry: str) -> SideModes:
    before, after = map(read_mode, _sides(entry, "--mode"))
    return before, after


def _integer(text: str, flag: str) -> int:
    number = number_or_text(text)
    if type(number) is int:
        return number
    raise ValueError(f"{flag} takes whole numbers separated by commas, but got {text!r}")
