"""Reads a mode as it is typed: `reflect`, `5`, `dirichlet=1` or `pole(lon, sign={u: -1})`."""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import MISSING, Constant
from anypad._spec.modes.faces import CubedSphere, Faces
from anypad._spec.modes.healpix import HEALPix
from anypad._spec.modes.names import ALIASES, NAMED, resolve
from anypad._spec.modes.pole import NorthFold, Pole
from anypad._spec.modes.reductions import STATISTICS, LinearRamp, Statistic
from anypad._spec.modes.scaled import Circular, Reflect, Symmetric
from anypad._spec.modes.walls import Dirichlet, Neumann, Robin
from anypad._spec.modes.weighted import Extrapolate, Linear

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


def number_or_text(text: str) -> Any:
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def split(text: str, separator: str) -> list[str]:
    """Splits text at each separator that is outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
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
            arguments, options = (
                ([number_or_text(rest.strip())], {}) if opener == "=" else _call(rest)
            )
            inspect.signature(WITH_OPTIONS[name]).bind(*arguments, **options)
        except (SyntaxError, TypeError, ValueError):
            raise ValueError(f"--mode has {text!r}, but its form is '{usage(name)}'") from None
        return WITH_OPTIONS[name](*arguments, **options)
    if name in WITH_OPTIONS and name not in NAMED:
        raise ValueError(f"--mode {name} needs an argument. Its form is '{usage(name)}'")
    return MISSING if text.lower() == "constant" else resolve(number_or_text(text.lower()))


def _call(rest: str) -> tuple[list[Any], dict[str, Any]]:
    """Parses the arguments that follow a mode's opening bracket, as Python that is never run."""
    call = ast.parse(f"mode({rest}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise SyntaxError
    return [*map(_literal, call.args)], {str(k.arg): _literal(k.value) for k in call.keywords}


def _literal(node: Any) -> Any:
    """The value of one parsed argument. A word without quotes is read as a string."""
    if isinstance(node, ast.Dict):
        keys = [key.id if isinstance(key, ast.Name) else _literal(key) for key in node.keys]
        return dict(zip(keys, map(_literal, node.values), strict=True))
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_literal, node.elts))
    text = ast.unparse(node)
    if text.lower().lstrip("-") in ("true", "false", "nan", "inf"):
        return number_or_text(text)
    if isinstance(node, ast.Name):
        return None if text.lower() == "none" else text
    return ast.literal_eval(node)
