"""What the flags ask for, and how that applies to one array."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from anypad._api.pad_to import widths_up_to
from anypad._spec.arguments import Dimensions, named_axes
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Sides, resolve
from anypad._spec.modes.pole import Pole
from anypad._spec.modes.reductions import STATISTICS, LinearRamp, Statistic
from anypad._spec.modes.walls import Dirichlet, Neumann
from anypad._types import Pair, Shape

_WITH_ARGUMENT: dict[str, Callable[[Any], Any]] = {
    "constant": Constant,
    "dirichlet": Dirichlet,
    "neumann": Neumann,
    "linear_ramp": LinearRamp,
    "pole": Pole,
    **{kind: functools.partial(Statistic, kind) for kind in STATISTICS},
}
Flag = Sequence[str] | None  # A flag may be repeated, in place of commas.


class Request(NamedTuple):
    """Each list has one entry, or one per axis; it is empty if its flag was not given."""

    widths: list[Pair]
    modes: list[Sides]
    value: str | None
    axes: list[Any]
    size: list[int]
    multiple_of: list[int]
    side: Any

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
    ) -> Self:
        if bool(width) == bool(size or multiple_of):
            raise ValueError("give either --width, or --size, --multiple-of or both")
        if width and side:
            raise ValueError("--side goes with --size and --multiple-of. Write --width 0:2 instead")
        modes = [Sides(*map(_mode, _sides(entry, "--mode"))) for entry in _entries(mode)]
        if value is not None and modes and not any("constant" in vars(m).values() for m in modes):
            raise ValueError("--value is the fill of --mode constant, which no side has")
        widths = [_sides(entry, "--width") for entry in _entries(width)]
        return cls(
            [(_integer(before, "--width"), _integer(after, "--width")) for before, after in widths],
            modes or [Sides("constant", "constant")],
            value,
            [number_or_text(entry) for entry in _entries(axes)],
            [_integer(entry, "--size") for entry in _entries(size)],
            [_integer(entry, "--multiple-of") for entry in _entries(multiple_of)],
            (side or "after").lower(),
        )

    def arguments(self, shape: Shape, names: tuple[Any, ...] = ()) -> tuple[dict[int, Pair], Any]:
        """The widths and the mode, as `pad` takes them."""
        dimensions = Dimensions(len(shape), names)
        named = named_axes(dimensions, self.axes or None)

        def per_axis(entries: list[Any], flag: str) -> Any:
            if len(entries) not in (0, 1, len(named)):
                hint = ". For before and after, write a colon" * (flag in ("--width", "--mode"))
                raise ValueError(
                    f"{flag} has {len(entries)} entries, but there are {len(named)} axes to pad. "
                    f"Give one, or one per axis, or choose the axes with --axes{hint}"
                )
            return (entries * len(named) if len(entries) == 1 else entries) if entries else None

        def located(side: Any) -> Any:
            is_mode = isinstance(side, Mode)
            return (
                side.with_axis_numbers(lambda a, _: dimensions.find(a, "pole")) if is_mode else side
            )

        widths = per_axis(self.widths, "--width")
        if widths is None:
            sizes = per_axis(self.size, "--size"), per_axis(self.multiple_of, "--multiple-of")
            widths = widths_up_to(shape, named, *sizes, self.side, has_axes=True)
        modes = [Sides(located(m.before), located(m.after)) for m in per_axis(self.modes, "--mode")]
        return dict(zip(named, widths, strict=True)), dict(zip(named, modes, strict=True))

    def fill(self, dtype: Any) -> Any:
        if self.value is None or dtype.kind in "SUTMO" or "(" in self.value:
            return self.value
        items = [number_or_text(entry) for entry in _entries([self.value])]
        return items[0] if len(items) == 1 else items


def number_or_text(text: str) -> Any:
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _entries(flag: Flag) -> list[str]:
    return [entry.strip() for text in flag or () for entry in text.split(",")]


def _sides(entry: str, flag: str) -> tuple[str, str]:
    sides = [side.strip() for side in entry.split(":")]
    if len(sides) > 2:
        raise ValueError(f"{flag} has {entry!r}, but an axis has two sides. Part axes with commas")
    return sides[0], sides[-1]


def _integer(text: str, flag: str) -> int:
    number = number_or_text(text)
    if type(number) is int:
        return number
    # 640x480 has the width first, and an array has the height first.
    hint = ", height first" if re.fullmatch(r"\d+\s*[xX]\s*\d+", text) else ""
    raise ValueError(f"{flag} takes whole numbers parted by commas{hint}, but got {text!r}")


def _mode(text: str) -> Any:
    name, has_argument, argument = (part.strip() for part in text.partition("="))
    name = name.lower()
    if has_argument and name in _WITH_ARGUMENT:
        return _WITH_ARGUMENT[name](number_or_text(argument))
    if name in ("dirichlet", "neumann", "pole"):
        raise ValueError(f"--mode {name} needs an argument, as in {name}=1")
    mode = number_or_text(text.lower())
    try:
        resolve(mode)
    except ValueError as error:
        raise ValueError(f"{str(error).partition(' The names')[0]} See anypad modes") from None
    return mode
