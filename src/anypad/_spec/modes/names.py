"""The names and aliases of modes, and the forms that a `mode` argument may take."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anypad._checks import AdvisedError, check_nesting
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import CIRCULAR, REFLECT, REPLICATE, SYMMETRIC, ZEROS, Constant
from anypad._spec.modes.pytrees import Pytree
from anypad._spec.modes.reductions import STATISTICS, LinearRamp, Statistic
from anypad._spec.modes.scaled import Circular
from anypad._spec.modes.weighted import Antireflect, Antisymmetric, Extrapolate

NAMED: dict[str, Mode] = {
    mode.name: mode
    for mode in (
        *(ZEROS, REPLICATE, REFLECT, SYMMETRIC, CIRCULAR),
        *(Antireflect(), Antisymmetric(), Circular(-1), Extrapolate(), LinearRamp()),
        *(Statistic(kind) for kind in STATISTICS),
    )
}
ALIASES = {
    "zeros": "constant",
    "edge": "replicate",
    "nearest": "replicate",
    "replication": "replicate",
    "reflection": "reflect",
    "mirror": "reflect",
    "wrap": "circular",
    "periodic": "circular",
    "min": "minimum",
    "max": "maximum",
}

SideMode: TypeAlias = str | complex | Mode


@dataclass(frozen=True)
class Sides(Pytree):
    """One mode before the data and another after it.

    >>> pad([2, 3, 7, 20], 2, Sides("replicate", 9))
    array([ 2,  2,  2,  3,  7, 20,  9,  9])

    Args:
        before: The mode at the start of the axis: a name, a number or a mode object.
        after: The mode at its end.
    """

    before: SideMode
    after: SideMode

    def _children(self) -> dict[str, object]:
        """The sides that are not names. A bare number becomes a `Constant`."""
        sides = {field: side for field, side in vars(self).items() if not isinstance(side, str)}
        return {field: Constant(s) if is_bare_number(s) else s for field, s in sides.items()}


AxisMode: TypeAlias = SideMode | Sides
# Entries are Any, since mypy infers `object` for a list that mixes names and classes.
Modes: TypeAlias = AxisMode | Sequence[Any] | Mapping[Any, Any]


def is_bare_number(mode: object) -> bool:
    return isinstance(mode, (int, float, complex, numbers.Number, np.bool_))


def sides_of(entry: object) -> tuple[Any, Any]:
    return (entry.before, entry.after) if isinstance(entry, Sides) else (entry, entry)


def map_sides(mode: object, change: Callable[[Any], Any]) -> Any:
    """A mode argument of the same form, with each side's mode changed."""
    if isinstance(mode, Mapping):
        return {axis: map_sides(entry, change) for axis, entry in mode.items()}
    if isinstance(mode, (list, tuple)):
        return [map_sides(entry, change) for entry in mode]
    if isinstance(mode, Sides):
        return Sides(change(mode.before), change(mode.after))
    return change(mode)


def all_sides(mode: object) -> list[Any]:
    check_nesting(mode, "mode")
    sides: list[Any] = []
    map_sides(mode, sides.append)
    return sides


def resolve(mode: object) -> Mode:
    """The mode of one side."""
    if isinstance(mode, Mode):
        return mode.simplified()
    if is_bare_number(mode):
        return Constant(mode)
    if isinstance(mode, type) and issubclass(mode, Mode):
        raise TypeError(f"mode is the class {mode.__name__}. Call it, as in {mode.__name__}(...)")
    if not isinstance(mode, str):
        check_nesting(mode, "mode")
        raise TypeError(
            f"the mode of one side must be a name such as 'reflect', a number or a mode such as "
            f"Dirichlet(0), but got {mode!r}. Use Sides(before, after) for two modes on one axis, "
            "and Constant(array) or value= to fill with an array"
        )
    name = mode.lower()
    if name not in NAMED and name not in ALIASES:
        import difflib  # Here, to keep the import of the package quick.

        close = difflib.get_close_matches(name, [*NAMED, *ALIASES], n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise AdvisedError(
            f"unknown mode {mode!r}.{hint}",
            f"The names are {', '.join(NAMED)}; walls, poles and spheres are classes, such as "
            "Dirichlet, Pole and HEALPix",
            "See anypad modes",
        )
    return NAMED[ALIASES.get(name, name)]
