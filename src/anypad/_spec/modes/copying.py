"""The boundaries that copy bits: a constant, and the ways to repeat the data."""

from dataclasses import dataclass
from typing import Any, ClassVar

from anypad._spec.modes.base import Copying, Cycle, Mode, Run, cell_at


@dataclass(frozen=True)
class Constant(Mode):
    """Fill the border with a number or an array.

    >>> pad([2, 3, 7, 20], (3, 0), Constant(9))
    array([ 9,  9,  9,  2,  3,  7, 20])

    Args:
        value: A number, or an array that broadcasts against the border, such as a colour.
    """

    value: Any = 0

    shortest_axis: ClassVar[int] = 0
    reads_data: ClassVar[bool] = False
    is_flat: ClassVar[bool] = True
    fill_field: ClassVar[str] = "value"

    @property
    def only_copies(self) -> bool:
        return True


class Replicate(Copying):
    def cycle(self, size: int) -> Cycle:
        return cell_at(0)


class PlainReflect(Copying):
    shortest_axis: ClassVar[int] = 2

    @property
    def name(self) -> str:
        return "reflect"

    def cycle(self, size: int) -> Cycle:
        return Run(1, 1, size - 1), Run(size - 2, -1, size - 1)


class PlainSymmetric(Copying):
    @property
    def name(self) -> str:
        return "symmetric"

    def cycle(self, size: int) -> Cycle:
        return Run(0, 1, size), Run(size - 1, -1, size)


class PlainCircular(Copying):
    is_periodic: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "circular"

    @property
    def wraps(self) -> bool:
        return True

    def cycle(self, size: int) -> Cycle:
        return (Run(size - 1, -1, size),)


class PlainCircularOnGrid(Copying):
    """The last cell repeats the first, so the period is one cell less than the axis."""

    shortest_axis: ClassVar[int] = 2
    is_periodic: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "circular"

    def cycle(self, size: int) -> Cycle:
        return (Run(size - 2, -1, size - 1),)


ZEROS = Constant(0)
# The default border of labelled data and of files. Each variable replaces it with its own fill.
MISSING = Constant(None)
REPLICATE = Replicate()
REFLECT = PlainReflect()
SYMMETRIC = PlainSymmetric()
CIRCULAR = PlainCircular()
CIRCULAR_ON_GRID = PlainCircularOnGrid()


def is_missing(mode: Mode) -> bool:
    return isinstance(mode, Constant) and mode.value is None
