"""What a mode is, and the kinds of mode. The scheduler knows these kinds, and no single mode.

A mode sees one side of one axis, from the edge. *Depth* counts data cells inwards, from 0 at the
edge cell. `k` counts border cells outwards, from 1; it is an array, so that a definition serves
the whole border at once, in any library.

Which depths a border reads is a *cycle*: a few runs that repeat, however wide the border is. On an
axis of 4 cells, "reflect" is `Run(1, 1, 3), Run(2, -1, 3)`:

    k       1 2 3 4 5 6 7 8 ...
    depth   1 2 3 2 1 0 1 2 ...

Cycles come first here, then `Mode`, and then its kinds. `FaceGrid` in `grids.py` is one more kind.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from anypad._spec.modes.pytrees import Pytree
from anypad._toolkit import DType, Toolkit
from anypad._types import Array, AxisName, Numeric


class Run(NamedTuple):
    """`length` consecutive cells that read `source`, `source + step`, ..."""

    source: int
    step: int
    length: int

    def last(self) -> int:
        return self.source + self.step * (self.length - 1)

    def span(self) -> tuple[int, int]:
        """The range of sources, as for a slice."""
        return (self.last(), self.source + 1) if self.step < 0 else (self.source, self.last() + 1)


# Runs that follow each other, and then start again.
Cycle: TypeAlias = tuple[Run, ...]


def cell_at(source: int) -> Cycle:
    return (Run(source, 0, 1),)


def period_of(cycle: Cycle) -> int:
    return sum(run.length for run in cycle)


def cut(cycle: Cycle, phase: int, count: int) -> list[Run]:
    """The runs of `count` cells that start `phase` cells into a cycle; one period at most."""
    period = period_of(cycle)
    if period == 1:
        return [Run(cycle[0].source, 0, count)]
    # A narrow border is told apart without a remainder, which is slow to trace.
    skipped = phase + period if phase < 0 else phase
    if not 0 <= skipped < period:
        skipped = phase % period
    wanted = count if count <= period else period
    runs = []
    for run in (*cycle, *cycle):
        if skipped >= run.length:
            skipped -= run.length
            continue
        length = wanted if wanted <= run.length - skipped else run.length - skipped
        runs.append(Run(run.source + skipped * run.step, run.step, length))
        skipped, wanted = 0, wanted - length
        if wanted == 0:
            break
    return runs


SIGNS = 1, -1
# The values of a field that select a variant of its mode, and so are not operands.
Choices: TypeAlias = tuple[int | str | None, ...]
# Gives an axis its number, or its name. It takes the axis, and what to call that in an error.
FindAxis: TypeAlias = Callable[[AxisName, str], AxisName]


class AnyNumber(float):
    """Stands for an operand that is a number, while a call is prepared for all its values.

    Operands are told apart by identity, which equal numbers may share.
    """


class _PublicSignature:
    """What `inspect` and `help` show of a mode's arguments: not the fields that a plan sets."""

    def __get__(self, mode: object, kind: type) -> inspect.Signature:
        _, *arguments = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
        return inspect.Signature([each for each in arguments if not each.name.startswith("_")])


@dataclass(frozen=True)
class Mode(Pytree):
    """A boundary.

    Its *operands* are the fields that a plan leaves out, so that one plan serves any values of
    them: fills, which are added to the border, a factor, which multiplies it, and a wall's
    coefficients, which decide its weights. A coefficient that is a Python number stays in the plan,
    where every engine is quickest with it, unless a cached call has put `AnyNumber` in its place.

    Only a subclass that adds fields repeats the decorator, since each use slows the import.
    """

    __signature__ = _PublicSignature()

    shortest_axis: ClassVar[int] = 1
    reads_data: ClassVar[bool] = True
    is_flat: ClassVar[bool] = False  # True if the border is the same at every distance.
    is_periodic: ClassVar[bool] = False  # True if it reads from the other end of the axis.
    takes_integers: ClassVar[bool] = False  # Asked only of a mode that computes.
    fill_field: ClassVar[str | None] = None
    factor_field: ClassVar[str | None] = None
    coefficient_fields: ClassVar[dict[str, Choices]] = {}

    # What it does.

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def only_copies(self) -> bool:
        """True if it moves bits and computes nothing, and so takes any dtype."""
        return False

    @property
    def arithmetic(self) -> tuple[str, str]:
        """For error messages: what it computes, and how to ask for a copy instead."""
        return "computes its cells", "use a mode that copies, such as 'reflect'"

    @property
    def wraps(self) -> bool:
        """True if the domain closes on itself there."""
        return False

    @property
    def has_complex_weights(self) -> bool:
        return False

    @property
    def has_real_weights(self) -> bool:
        """True if its weights are real, and depend on no operand."""
        return not (self.has_factor or self.coefficients or self.has_complex_weights)

    @property
    def is_linear(self) -> bool:
        """True if it is linear in the data once its fill is zero, and so has an adjoint."""
        return True

    # Its operands.

    @property
    def fill(self) -> Any:
        return getattr(self, self.fill_field) if self.fill_field else None

    @classmethod
    def operand_fields(cls) -> dict[str, Choices]:
        """The fields that may hold an operand, each with the values that select a variant."""
        fill: dict[str, Choices] = {cls.fill_field: ()} if cls.fill_field else {}
        factor: dict[str, Choices] = {cls.factor_field: (*SIGNS, None)} if cls.factor_field else {}
        return {**fill, **cls.coefficient_fields, **factor}

    @property
    def operands(self) -> dict[str, Any]:
        """Its operands, by the name of their field."""
        return {
            field: value
            for field, value in self.possible_operands.items()
            if field not in self.coefficient_fields or type(value) not in (int, float, complex)
        }

    @property
    def possible_operands(self) -> dict[str, Any]:
        """Its operands, and the coefficients that are numbers."""
        found = {}
        for field, choices in self.operand_fields().items():
            value = getattr(self, field)
            may_choose = value is None or isinstance(value, (int, str))
            if not (choices and may_choose and value in choices):
                found[field] = value
        return found

    @property
    def fills(self) -> dict[str, Any]:
        return {field: fill for field, fill in self.operands.items() if self.is_fill(field)}

    @property
    def coefficients(self) -> dict[str, Any]:
        """The coefficients that are operands."""
        return {f: value for f, value in self.operands.items() if f in self.coefficient_fields}

    def is_fill(self, field: str) -> bool:
        """False for an operand that multiplies the data, and so is part of the adjoint too."""
        return field != self.factor_field and field not in self.coefficient_fields

    @property
    def has_factor(self) -> bool:
        """True if its factor is an operand."""
        return self.factor_field is not None and self.factor_field in self.operands

    def _children(self) -> dict[str, object]:
        """Its operands. A list becomes an array, and a coefficient that is an integer is static."""
        operands = {
            field: value
            for field, value in self.possible_operands.items()
            if not isinstance(value, str)
            and not (type(value) is int and field in self.coefficient_fields)
        }
        return {f: np.asarray(v) if isinstance(v, list) else v for f, v in operands.items()}

    def with_operands(self, operands: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **operands) if operands else self

    def without_fills(self) -> Self:
        """Its linear part: the same mode with every fill set to zero."""
        return self.with_operands(dict.fromkeys(self.fills, 0))

    def without_operands(self) -> Self:
        """The mode as a plan holds it. `...` replaces all but fills, since 1 has a meaning."""
        blanks = {field: 0 if self.is_fill(field) else ... for field in self.operands}
        return self.with_operands(blanks)

    # Modes that are derived from it.

    def simplified(self) -> "Mode":
        """A mode that does the same with less work, if there is one."""
        return self

    def plain_copy(self, missing: object) -> "Mode | None":
        """The mode that copies the cells that this one copies, but with no sign or factor.

        Cells that are not copies get `missing`. Returns None if the mode copies no cell.
        """
        return self if self.only_copies and self.reads_data else None

    def within(self, axes: Sequence[AxisName]) -> Self:
        """The mode for an array that has only these axes."""
        return self

    # Its limits.

    def widest_border(self, size: int) -> int | None:
        return None

    def check_border(self, axis: int, width: int, is_after: bool) -> None:
        """Raises if it cannot make such a border, whatever the length of the axis."""

    # The other axes that it reads along, as a pole reads the longitudes.

    @property
    def other_axes(self) -> tuple[Any, ...]:
        """The axes, besides its own, along which a border cell's source is somewhere else."""
        return ()

    def with_axis_numbers(self, find: FindAxis) -> Self:
        """The same mode, with each of its other axes replaced by what `find` gives."""
        return self

    def beside(self, modes: Sequence["Mode"]) -> Self:
        """The same mode, told which modes one of its other axes has."""
        return self

    def check_other_axis(self, own: int, other: int, size: int, modes: Sequence["Mode"]) -> None:
        """Raises if one of the other axes, whose padded sides have `modes`, does not suit it."""

    # The corners of walls, which `_steps/operands.py` makes.

    @property
    def fill_per_level(self) -> Numeric | None:
        """For a wall, how much its fill rises when the whole field rises by 1. Else None."""
        return None

    def for_profile(self, size: int) -> "Mode | None":
        """The mode that continues a later wall's profile past this side. None repeats its edge."""
        return None

    def for_coefficients(self) -> "Mode | None":
        """Of a mode from `for_profile`: the one that continues the same wall's coefficients.

        None repeats their edge, since a straight line could take them to a zero divisor.
        """
        return self.plain_copy(0)


class Term(NamedTuple):
    """Each border cell gets the cell at the depth that the cycle names, times a weight."""

    cycle: Cycle
    weight: Array | float = 1


class Across(NamedTuple):
    """How a border reads another axis: position p reads the cycle's cell `p - anchor`."""

    cycle: Cycle
    anchor: int
    slack: int  # Negative where the mode refuses that axis, so that a traced program fails too.


class Map(Mode):
    """Each border cell is a sum of terms, plus a share of the fill if the mode has one."""

    def for_profile(self, size: int) -> Mode:
        return self

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        """The terms of the sum. A narrow `width` allows simpler ones; None means any width."""
        raise NotImplementedError

    def share(self, k: Array, outward: int) -> Array | float:
        """The fill's weight. `outward` is -1 before the data and 1 after it."""
        raise NotImplementedError

    def across(self, axis: int, size: int) -> Across:
        """How it reads one of its other axes."""
        raise NotImplementedError


class Copying(Map):
    """A map that copies one cell, bit for bit."""

    @property
    def only_copies(self) -> bool:
        return True

    def cycle(self, size: int) -> Cycle:
        raise NotImplementedError

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        return (Term(self.cycle(size)),)


class Scaled(Map):
    """A map that copies one cell, and takes it to `factor * cell + fill` at each edge it crosses.

    Its terms are those of a factor of 1 or -1. Any other is an operand, which the engine applies.
    If it is periodic, a crossing towards the start undoes one towards the end.
    """

    def cycle(self, size: int) -> Cycle:
        raise NotImplementedError

    def _children(self) -> dict[str, object]:
        """The integer 0 as an offset is static, since it selects what the mode does."""
        return {f: v for f, v in super()._children().items() if type(v) is not int or v != 0}

    def plain_copy(self, missing: object) -> Mode:
        return self.without_fills().with_operands({str(self.factor_field): 1}).simplified()

    def cells_per_crossing(self, size: int) -> int | None:
        """The distance between two edge crossings, or None if no border crosses twice."""
        return None

    def crossings(self, size: int, width: int | None, k: Array) -> Array | int:
        cells = self.cells_per_crossing(size)
        crosses_once = cells is None or (width is not None and width <= cells)
        return 1 if crosses_once else (k - 1) // cells + 1

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        if not self.has_sign(-1):
            return (Term(self.cycle(size)),)
        is_flipped = self.crossings(size, width, k) % 2
        return (Term(self.cycle(size), 1 - 2 * is_flipped),)

    def has_sign(self, sign: int) -> bool:
        factor = getattr(self, self.factor_field or "")
        return sign == 1 if factor is None else isinstance(factor, int) and factor == sign

    def check_factor(self, values: np.ndarray) -> None:
        """Raises if the mode refuses one of the values of its factor."""
        raise NotImplementedError


class Interpolation(Mode):
    """The border leads from the edge cell to the fill, which its outermost cell holds."""

    takes_integers: ClassVar[bool] = True
    # True if `interpolate` is `(width - k) * ((edge - fill) / width) + fill`, in float64.
    is_straight: ClassVar[bool] = False

    def interpolate(self, kit: Toolkit, edge: Array, width: int, k: Array, fill: Array) -> Array:
        raise NotImplementedError

    def weight(self, width: int, k: Array) -> Array:
        """The derivative of border cell `k` by the edge cell."""
        return (width - k) / width


class Reduction(Mode):
    """The whole border holds one summary of the cells nearest the edge."""

    is_flat: ClassVar[bool] = True
    takes_integers: ClassVar[bool] = True

    @property
    def averages(self) -> bool:
        """True if the summary is the mean, added up in any order."""
        return False

    def depth(self, size: int) -> int:
        """How many cells are summarised."""
        raise NotImplementedError

    def sorts(self, dtype: DType) -> bool:
        """True if the summary needs all the cells at once, and cannot be made from parts."""
        return False

    def summarise(self, kit: Toolkit, cells: Array, axis: int) -> Array:
        """One cell along `axis`."""
        raise NotImplementedError

    def share_of(self, gradient: Array, size: int) -> Array:
        """If it is linear, the part of the summary's gradient that reaches each of its cells."""
        raise NotImplementedError
