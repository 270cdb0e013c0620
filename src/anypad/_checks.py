"""Checks and conversions of the plainest arguments: integers, flags and sequences."""

import operator
import warnings
from typing import Any

from anypad._symbolic import holds_now, is_jax_tracer, is_symbolic

_MAX_DEPTH = 64  # The most axes that NumPy takes.
_MAX_LISTED_CELLS = 2**34


def as_integer(number: Any, what: str) -> int:
    """A Python integer; a tracer's symbolic size passes through, so that it stays symbolic."""
    if not isinstance(number, bool):
        if isinstance(number, int) or is_symbolic(number):
            return number  # type: ignore[no-any-return]
        try:
            return operator.index(number)
        except TypeError:
            pass
    check_nesting(number, what)
    kind = "a static integer" if is_jax_tracer(number) else "an integer"
    raise TypeError(f"{what} must be {kind}, but got {number!r}")


def as_positive(number: object, what: str) -> int:
    result = as_integer(number, what)
    if holds_now(result < 1):
        raise ValueError(f"{what} must be at least 1, but got {result}")
    return result


def check_flag(flag: object, what: str) -> None:
    if flag not in (True, False):
        check_nesting(flag, what)
        raise TypeError(f"{what} must be True or False, but got {flag!r}")


def type_name(x: object) -> str:
    """The name of a type for a message. It includes the library, since several have an `Array`."""
    return f"{type(x).__module__.partition('.')[0]}.{type(x).__name__}".removeprefix("builtins.")


def check_depth(cells: object, what: str) -> None:
    """Raises for a list of cells that no array could hold, on which NumPy would use up the memory.

    The first item of each level tells the shape.
    """
    count = 1
    for _ in range(_MAX_DEPTH + 1):
        if not (isinstance(cells, (list, tuple)) and cells):
            if count <= _MAX_LISTED_CELLS:
                return
            raise ValueError(f"{what} has {count} cells, and the limit is {_MAX_LISTED_CELLS}")
        count, cells = count * len(cells), cells[0]
    raise _too_deep(what)


def check_nesting(argument: object, what: str, depth: int = 0) -> None:
    """Raises for an argument that is nested too deeply even to be quoted in a message."""
    if depth > _MAX_DEPTH:
        raise _too_deep(what)
    if isinstance(argument, (list, tuple, dict)):
        for item in argument.values() if isinstance(argument, dict) else argument:
            if isinstance(item, (list, tuple, dict)):
                check_nesting(item, what, depth + 1)


def _too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested more than {_MAX_DEPTH} deep, or holds itself")


def as_plain(argument: Any) -> Any:
    """Integer arrays and ranges become lists; all else is left as it is."""
    if isinstance(argument, range):
        return list(argument)
    check_nesting(argument, "an argument")
    if isinstance(argument, (int, list, tuple)) or not hasattr(argument, "tolist"):
        return argument
    has_unit = hasattr(argument, "units")
    return argument if has_unit or is_symbolic(argument) else argument.tolist()


class AdvisedError(ValueError):
    """An error whose advice a caller may replace, as the command does with that for its flags."""

    def __init__(self, finding: str, advice: str, for_command: str | None = None) -> None:
        super().__init__(finding, advice, for_command)
        self.finding = finding
        self.advice = advice
        self.for_command = for_command or advice

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


class NotKept(UserWarning):
    """Its one argument names a piece of metadata that the result lacks."""

    def __str__(self) -> str:
        return f"not kept: {self.args[0]}"


def not_kept(*things: str) -> None:
    for thing in things:
        warnings.warn(NotKept(thing), stacklevel=1)
