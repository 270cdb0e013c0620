"""What the flags ask for, and how that applies to one array.

The first half reads a mode as it is typed: `reflect`, `dirichlet=1` or `pole(lon, sign={u: -1})`.
`Flags` holds the parsed flags, which know no file yet, and makes the paddings for each array.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from anypad._api.pad_to import widths_up_to
from anypad._backends.packed import AxisPaddings
from anypad._spec.arguments import Dimensions, SideModes
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING, Constant, is_missing
from anypad._spec.modes.faces import CubedSphere, Faces
from anypad._spec.modes.healpix import HEALPix
from anypad._spec.modes.names import ALIASES, NAMED, resolve
from anypad._spec.modes.pole import NorthFold, Pole
from anypad._spec.modes.reductions import STATISTICS, LinearRamp, Statistic
from anypad._spec.modes.scaled import Circular, Reflect, Symmetric
from anypad._spec.modes.walls import Dirichlet, Neumann, Robin
from anypad._spec.modes.weighted import Extrapolate, Linear
from anypad._spec.named import Padding, with_modes
from anypad._types import Pair, Shape

FlagTexts: TypeAlias = Sequence[str] | None  # A flag may be repeated, in place of commas.
Word: TypeAlias = complex | str
Fill: TypeAlias = Word | list[Word] | None
Entry = TypeVar("Entry")

WITH_OPTIONS: dict[str, Callable[..., Mode]] = {
    "constant": Constant,
    "circular": Circular,
    "reflect": Reflect,
    "symmetric": Symmetric,
    "linear_ramp": LinearRamp,
    **{kind: functools.partial(Statistic, kind) for kind in STATISTICS},
    "extrapolate": Extrapolate,
    "linear": Linear,
    "dirichlet": Dirichlet,
    "neumann": Neumann,
    "robin": Robin,
    "pole": Pole,
    "north_fold": NorthFold,
    "cubed_sphere": CubedSphere,
    "healpix": HEALPix,
    "faces": Faces,
}
# The names of the Python classes are accepted too.
_SPELLINGS = {name.replace("_", ""): name for name in WITH_OPTIONS} | ALIASES
_AXIS_NAMES = {"height": "y", "width": "x", "lat": "latitude", "lon": "longitude"}
_SYNONYMS = _AXIS_NAMES | {other: name for name, other in _AXIS_NAMES.items()}


def number_or_text(text: str) -> Word:
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def split(text: str, separator: str) -> list[str]:
    """Splits text at each separator that is outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def usage(name: str) -> str:
    """A mode's signature, such as `pole(longitude_axis, on_grid=none, sign=none)`."""
    options = [
        p.name if p.default is p.empty else f"{p.name}={str(p.default).lower()}"
        for p in inspect.signature(WITH_OPTIONS[name]).parameters.values()
    ]
    return f"{name}({', '.join(options)})"


def _name(word: str) -> str:
    return _SPELLINGS.get(re.sub("[_-]", "", word.lower()), word.lower())


def name_and_mode(text: str) -> tuple[str, str]:
    """Splits `mask=edge` into the name of an axis or a variable, if there is one, and its mode."""
    word, opener, rest = re.split(r"\s*([=(:]|$)\s*", text, maxsplit=1)
    return (word, rest) if opener == "=" and _name(word) not in WITH_OPTIONS else ("", text)


def read_mode(text: str) -> Mode:
    """Parses one mode. The bare word "constant" gives `MISSING`, whose fill comes from --value."""
    word, opener, rest = re.split(r"\s*([=(]|$)", text, maxsplit=1)
    name = _name(word)
    if opener and name in WITH_OPTIONS:
        try:
            arguments, options = _arguments(opener, rest)
            inspect.signature(WITH_OPTIONS[name]).bind(*arguments, **options)
        except (SyntaxError, TypeError, ValueError):
            raise ValueError(f"--mode has {text!r}, but its form is '{usage(name)}'") from None
        return WITH_OPTIONS[name](*arguments, **options)
    if name in WITH_OPTIONS and name not in NAMED:
        raise ValueError(f"--mode {name} needs an argument. Its form is '{usage(name)}'")
    return MISSING if text.lower() == "constant" else resolve(number_or_text(text.lower()))


def _arguments(opener: str, rest: str) -> tuple[list[object], dict[str, object]]:
    """Parses the arguments after "=" or an opening bracket, as Python that is never run."""
    if opener == "=":
        return [number_or_text(rest.strip())], {}
    call = ast.parse(f"mode({rest}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise SyntaxError
    return [*map(_literal, call.args)], {str(k.arg): _literal(k.value) for k in call.keywords}


def _literal(node: ast.expr) -> object:
    """The value of one parsed argument. A word without quotes is read as a string."""
    if isinstance(node, ast.Dict):
        keys = [key.id if isinstance(key, ast.Name) else _literal(key) for key in node.keys if key]
        return dict(zip(keys, map(_literal, node.values), strict=True))
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_literal, node.elts))
    text = ast.unparse(node)
    if text.lower().lstrip("-") in ("true", "false", "nan", "inf"):
        return number_or_text(text)
    if isinstance(node, ast.Name):
        return None if text.lower() == "none" else text
    return ast.literal_eval(node)


class FillText(NamedTuple):
    """The text of --value, which each array reads in its own dtype."""

    text: str
    is_for_all: bool  # If so it names no variable, and is not meant for those of text.

    def read(self, dtype: np.dtype) -> Fill:
        """A number or a list. Text, dates and colours like `rgb(...)` stay text."""
        if dtype.kind in "SUTMO" or re.match(r"\w+\(", self.text):
            return self.text
        text = re.sub("(?i)nodata", "nan", self.text.strip("()[] "))
        items = [number_or_text(entry) for entry in split(text, ",")]
        return items[0] if len(items) == 1 else items


class Flags(NamedTuple):
    """The parsed flags. Each list has one entry, or one per axis, or none if its flag is absent."""

    widths: list[Pair]
    modes: list[SideModes]
    named_modes: dict[str, SideModes]  # By axis, variable or "variable.axis". "" is every axis.
    value: str | None
    axes: list[int | str]
    size: list[int]
    multiple_of: list[int]
    side: Any
    crop: bool
    is_width_first: bool  # A size was typed as 640x480.

    @classmethod
    def parse(
        cls,
        *,
        width: FlagTexts,
        size: FlagTexts,
        multiple_of: FlagTexts,
        mode: FlagTexts,
        value: str | None,
        axes: FlagTexts,
        side: str | None,
        crop: bool,
    ) -> Self:
        if bool(width) == bool(size or multiple_of):
            raise ValueError("give either --width, or --size, --multiple-of or both")
        if width and side:
            raise ValueError("--side goes with --size and --multiple-of. Write --width 0:2 instead")
        if crop and not size:
            raise ValueError("--crop goes with --size. A negative --width crops too")
        modes = [(name, _modes(text)) for name, text in map(name_and_mode, _entries(mode))]
        shared = [sides for name, sides in modes if not name]
        has_constant = any(is_missing(each) for _, sides in modes for each in sides)
        if value is not None and shared and not has_constant:
            raise ValueError("--value is the fill of --mode constant, but no side has that mode")

        widths, sizes, multiples = lengths = [*map(_lengths, (width, size, multiple_of))]
        named = _entries(axes)
        for each in lengths:
            if named and each.axes and named != each.axes:
                raise ValueError(f"the flags name the axes {named}, and also {each.axes}")
            named = named or each.axes
        side = (side or "after").lower()
        return cls(
            widths=[*map(_pair_of_widths, widths.entries)],
            modes=shared or [(MISSING, MISSING)],
            named_modes={name: sides for name, sides in modes if name},
            value=value,
            axes=[int(entry) if re.fullmatch(r"[-+]?\d+", entry) else entry for entry in named],
            size=[_integer(entry, "--size") for entry in sizes.entries],
            multiple_of=[_integer(entry, "--multiple-of") for entry in multiples.entries],
            side="both" if side in ("center", "centre") else side,
            crop=crop,
            is_width_first=any(each.is_width_first for each in lengths),
        )

    def paddings(
        self,
        shape: Shape,
        fill: object,
        names: tuple[Hashable, ...] = (),
        usual: Sequence[list[int]] = (),
        is_plane: bool = False,
    ) -> AxisPaddings:
        """Applies the flags to an array of this shape, whose axes may have `names`.

        `usual` has the axes to pad if --axes names none, in lists that share an entry of each flag.
        By default that is all of them. `is_plane` says that they are y and x.
        """
        dimensions = Dimensions(len(shape), names)

        def find(axis: Hashable, what: str = "--axes") -> int:
            spellings = axis, str(axis).lower(), _SYNONYMS.get(str(axis).lower(), "")
            if isinstance(axis, str) and not names:
                raise ValueError(f"{what} names {axis!r}, but this file's axes have only numbers")
            return dimensions.find(next((n for n in spellings if n in names), axis), what)

        if self.is_width_first and (self.axes or not is_plane):
            raise ValueError("WxH is for a picture's sides. Give lengths with commas, height first")
        groups = [[find(axis)] for axis in self.axes] or usual or [[a] for a in range(len(shape))]
        named = dimensions.find_all([axis for group in groups for axis in group], "--axes")

        def per_axis(entries: list[Entry], flag: str) -> list[Entry]:
            if len(entries) not in (0, 1, len(groups)):
                hint = (
                    ". For before and after, write a colon" if flag in ("--width", "--mode") else ""
                )
                raise ValueError(
                    f"{flag} has {len(entries)} entries, but there are {len(groups)} axes to pad. "
                    f"Give one, or one per axis, or choose the axes with --axes{hint}"
                )
            pairs = zip(groups, itertools.cycle(entries))
            return [entry for group, entry in pairs for _ in group]

        def located(side: Mode) -> Mode:
            mode = Constant(fill) if is_missing(side) else side.simplified()
            return mode.with_axis_numbers(find)

        widths: Sequence[Pair] = per_axis(self.widths, "--width")
        if not self.widths:
            size = per_axis(self.size, "--size") or None
            multiple = per_axis(self.multiple_of, "--multiple-of") or None
            widths = widths_up_to(
                shape, named, size, multiple, self.side, has_axes=True, crop=self.crop
            )
        modes = dict(zip(named, per_axis(self.modes, "--mode"), strict=True))
        for key, sides in self.named_modes.items():
            modes |= {find(key, "--mode"): sides} if key else dict.fromkeys(modes, sides)
        pairs = zip(named, widths, strict=True)
        paddings = {axis: Padding(shape[axis], pair, modes[axis]) for axis, pair in pairs}
        return with_modes(paddings, located)

    def by_variable(self, variables: Collection[Hashable]) -> dict[Hashable, Self]:
        """The flags for each variable that has a mode of its own, and under None for the rest."""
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
        return max(len(self.widths), len(self.modes), len(self.size), len(self.multiple_of)) > 1

    def fill(self, dtype: np.dtype) -> Fill:
        return None if self.value is None else FillText(self.value, is_for_all=True).read(dtype)

    def typed_fill(self) -> FillText | dict[str, FillText] | None:
        """The fill of a group's variables. A flag such as `--value t=280,u=0` gives one by name."""
        entries = [entry.partition("=") for entry in split(self.value or "", ",")]
        if all(equals for _, equals, _ in entries):
            return {
                name.strip(): FillText(text.strip(), is_for_all=False) for name, _, text in entries
            }
        return None if self.value is None else FillText(self.value, is_for_all=True)


def _entries(flag: FlagTexts) -> list[str]:
    return [entry for text in flag or () for entry in split(text, ",")]


class _Lengths(NamedTuple):
    """The entries of --width, --size or --multiple-of, with the height's first."""

    entries: list[str]
    axes: list[str]  # If they were given by name, as in lat=1,lon=2.
    is_width_first: bool = False


def _lengths(flag: FlagTexts) -> _Lengths:
    entries = _entries(flag)
    if all("=" in entry for entry in entries):
        pairs = [split(entry, "=")[:2] for entry in entries]
        return _Lengths([length for _, length in pairs], [axis for axis, _ in pairs])
    if len(entries) == 1 and len(parts := re.split(r"\s*[xX\u00d7]\s*", entries[0])) > 1:
        return _Lengths(parts[::-1], [], is_width_first=len({*parts}) > 1)
    return _Lengths(entries, [])


def _pair_of_widths(entry: str) -> Pair:
    before, after = _sides(entry, "--width")
    return _integer(before, "--width"), _integer(after, "--width")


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
