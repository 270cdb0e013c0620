"""What the flags ask for, and how that applies to one array."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from anypad._api.pad_to import widths_up_to
from anypad._cli.jobs import Job
from anypad._cli.mode_text import number_or_text, read_mode, split
from anypad._spec.arguments import Dimensions
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.named import Padding
from anypad._types import Pair, Shape

Flag = Sequence[str] | None  # A flag may be repeated, in place of commas.

_SYNONYMS = {"height": "y", "width": "x", "y": "height", "x": "width"}


class Request(NamedTuple):
    """The parsed flags. Each list has one entry, or one per axis, or none if its flag is absent."""

    widths: list[Pair]
    modes: list[list[Mode | None]]
    value: str | None
    axes: list[Any]
    size: list[int]
    multiple_of: list[int]
    side: Any
    crop: bool

    @classmethod
    def parse(
        cls,
        width: Flag,
        mode: Flag,
        value: str | None,
        axes: Flag,
        size: Flag,
        multiple_of: Flag,
        side: str | None,
        crop: bool,
    ) -> Self:
        if bool(width) == bool(size or multiple_of):
            raise ValueError("give either --width, or --size, --multiple-of or both")
        if width and side:
            raise ValueError("--side goes with --size and --multiple-of. Write --width 0:2 instead")
        if crop and not size:
            raise ValueError("--crop goes with --size. A negative --width crops too")
        modes = [[*map(read_mode, _sides(entry, "--mode"))] for entry in _entries(mode)]
        if value is not None and modes and not any(None in sides for sides in modes):
            raise ValueError("--value is the fill of --mode constant, but no side has that mode")
        widths = [_sides(entry, "--width") for entry in _entries(width)]
        return cls(
            [(_integer(before, "--width"), _integer(after, "--width")) for before, after in widths],
            modes or [[None, None]],
            value,
            [int(entry) if re.fullmatch(r"[-+]?\d+", entry) else entry for entry in _entries(axes)],
            [_integer(entry, "--size") for entry in _entries(size)],
            [_integer(entry, "--multiple-of") for entry in _entries(multiple_of)],
            (side or "after").lower(),
            crop,
        )

    def job(
        self, shape: Shape, fill: Any, names: tuple[Any, ...] = (), usual: Sequence[int] = ()
    ) -> Job:
        """Applies the flags to an array of this shape, whose axes may have `names`.

        `usual` has the axes to pad if --axes names none. By default, that is all of them.
        """
        dimensions = Dimensions(len(shape), names)

        def spelled(axis: Any) -> Any:
            lower = str(axis).lower()
            return next((n for n in (axis, lower, _SYNONYMS.get(lower, "")) if n in names), axis)

        named = dimensions.find_all(
            [*map(spelled, self.axes or usual or range(len(shape)))], "--axes"
        )

        def per_axis(entries: list[Any], flag: str) -> Any:
            if len(entries) not in (0, 1, len(named)):
                hint = ". For before and after, write a colon" * (flag in ("--width", "--mode"))
                raise ValueError(
                    f"{flag} has {len(entries)} entries, but there are {len(named)} axes to pad. "
                    f"Give one, or one per axis, or choose the axes with --axes{hint}"
                )
            return (entries * len(named) if len(entries) == 1 else entries) if entries else None

        def located(side: Mode | None) -> Mode:
            mode = Constant(fill) if side is None else side.simplified()
            return mode.with_axis_numbers(lambda axis, what: dimensions.find(spelled(axis), what))

        widths = per_axis(self.widths, "--width")
        if widths is None:
            sizes = per_axis(self.size, "--size"), per_axis(self.multiple_of, "--multiple-of")
            widths = widths_up_to(shape, named, *sizes, self.side, has_axes=True, crop=self.crop)
        sides = zip(named, widths, per_axis(self.modes, "--mode"), strict=True)
        return {a: Padding(shape[a], pair, (located(m[0]), located(m[1]))) for a, pair, m in sides}

    @property
    def needs_order(self) -> bool:
        """True if the flags refer to axes by position, so that the axes must have an order."""
        if self.axes:
            return any(isinstance(axis, int) for axis in self.axes)
        return any(
            entries[1:] for entries in (self.widths, self.modes, self.size, self.multiple_of)
        )

    def fill(self, dtype: Any) -> Any:
        return None if self.value is None else parse_fill(self.value, dtype)

    def fills_by_name(self) -> dict[str, str] | None:
        """Each variable's fill, from a flag such as `--value t=280,u=0`. None for other forms."""
        entries = [entry.partition("=") for entry in split(self.value or "", ",")]
        if not all(equals for _, equals, _ in entries):
            return None
        return {name.strip(): text.strip() for name, _, text in entries}


def parse_fill(text: str, dtype: Any) -> Any:
    """Parses --value as a number or a list. Text, dates and colours like `rgb(...)` stay text."""
    if dtype.kind in "SUTMO" or "(" in text:
        return text
    items = [number_or_text(entry) for entry in split(text, ",")]
    return items[0] if len(items) == 1 else items


def _entries(flag: Flag) -> list[str]:
    return [entry for text in flag or () for entry in split(text, ",")]


def _sides(entry: str, flag: str) -> tuple[str, str]:
    sides = split(entry, ":")
    if len(sides) > 2:
        raise ValueError(
            f"{flag} has {entry!r}, but an axis has only two sides. Separate axes with commas"
        )
    return sides[0], sides[-1]


def _integer(text: str, flag: str) -> int:
    number = number_or_text(text)
    if type(number) is int:
        return number
    # 640x480 has the width first, and an array has the height first.
    hint = ", height first" if re.fullmatch(r"\d+\s*[xX]\s*\d+", text) else ""
    advice = ". Name the axes with --axes" if "=" in text else ""
    raise ValueError(
        f"{flag} takes whole numbers separated by commas{hint}, but got {text!r}{advice}"
    )
