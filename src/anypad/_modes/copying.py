"""The boundaries that copy bits: a constant, and four ways to repeat the data."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from anypad._modes.base import Copy, Cycle, Mode, Run


@dataclass(frozen=True)
class Constant(Mode):
    """Fill the border with a number or an array.

    >>> pad([2, 3, 7, 20], (3, 0), Constant(9))
    array([ 9,  9,  9,  2,  3,  7, 20])
    """

    value: Any = 0

    shortest_axis: ClassVar[int] = 0
    is_flat: ClassVar[bool] = True
    fill_field: ClassVar[str] = "value"

    @property
    def takes(self) -> Literal["anything"]:
        return "anything"


def cell_at(depth: int) -> Cycle:
    return (Run(depth, 0, 1),)


@dataclass(frozen=True)
class Replicate(Copy):
    def cycle(self, size: int) -> Cycle:
        return cell_at(0)


@dataclass(frozen=True)
class Reflect(Copy):
    shortest_axis: ClassVar[int] = 2

    def cycle(self, size: int) -> Cycle:
        return Run(1, 1, size - 1), Run(size - 2, -1, size - 1)


@dataclass(frozen=True)
class Symmetric(Copy):
    def cycle(self, size: int) -> Cycle:
        return Run(0, 1, size), Run(size - 1, -1, size)


@dataclass(frozen=True)
class Circular(Copy):
    def cycle(self, size: int) -> Cycle:
        return (Run(size - 1, -1, size),)


ZEROS = Constant(0)
REPLICATE = Replicate()
REFLECT = Reflect()
SYMMETRIC = Symmetric()
CIRCULAR = Circular()
