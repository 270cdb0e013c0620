"""What an operation can do to one axis of an operand. `dim` is the axis of its output.

Fields that follow from the input's size are left out of comparisons, so that an operation has equal
items on a tile and on the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from anypad._api.convolution_sizes import Kernel
from anypad._types import Shape
from anypad.nn._layers.boundary import SidePair

ZERO_SIDES = "zeros", "zeros"
AS_CHANNELS = "takes the axis for its channels"  # A reason for a `Mix`.


@dataclass(frozen=True)
class Same:
    """Each cell stays in its place. An axis of length 1 may be broadcast."""

    dim: int
    is_reversed: bool = False
    # Set if the first operand replaces cells: one in so many along the axis, or 0 for just some.
    overwritten: int | None = None


@dataclass(frozen=True)
class Window:
    """Each output reads one window of the padded axis. A negative width crops."""

    dim: int
    kernel: Kernel
    sides: SidePair = field(default=(None, None), compare=False)
    has_overhang: bool = False  # True if the last window passes the padding too.
    is_joined: bool = False  # True if the padding is other operands, as in `cat`.


@dataclass(frozen=True)
class Spread:
    """The transpose of a `Window`: each input cell writes to one window of the output."""

    dim: int
    kernel: Kernel
    sides: SidePair = field(default=(None, None), compare=False)


@dataclass(frozen=True)
class Resample:
    """Output j samples the axis at `scale * j + offset`, through a filter of some radius."""

    dim: int
    method: Literal["nearest", "filter", "area", "bins"]
    ratio: Fraction | None = None  # Outputs per input, if the call states it.
    scale: Fraction = field(default=Fraction(1), compare=False)
    offset: Fraction = field(default=Fraction(0), compare=False)
    radius: Fraction = field(default=Fraction(0), compare=False)
    sides: SidePair = field(default=(None, None), compare=False)


@dataclass(frozen=True)
class Reduce:
    """A statistic over the axis. With a `dim`, it normalises each cell, and so the axis stays."""

    dim: int | None = None
    can_merge: bool = False  # True if the rule can put it together from those of parts.
    neutral: float | None = None  # Further cells of this value would not change it.


@dataclass(frozen=True)
class Scan:
    """Each output depends on all the cells up to its own."""

    dim: int


@dataclass(frozen=True)
class Regroup:
    """The same cells in another shape. The strides of both shapes count along one flat order."""

    given: Shape = field(compare=False)
    made: Shape = field(compare=False)
    offset: int = field(default=0, compare=False)  # Of the operand, from the output's first cell.


@dataclass(frozen=True)
class Mix:
    """An output may depend on any cell of the axis, or of its own group."""

    dim: int | None = None
    reason: str = "mixes cells along the whole axis"
    is_new: bool = False  # True if `dim` only takes this axis's place, as output channels do.
    copies: bool = False  # True if each output is one of the cells.
    groups: int = field(default=1, compare=False)
    is_known: bool = True
    neutral: float | None = None  # Further cells of this value, at the end, would change no output.
    # If set, it copies round the axis from this cell.
    start: int | None = field(default=None, compare=False)


Item: TypeAlias = Same | Window | Spread | Resample | Reduce | Scan | Regroup | Mix


class TensorRead(NamedTuple):
    """What an operation does to one operand: a tensor in a rule, and its node in a graph."""

    source: Any
    items: tuple[Item, ...]
    is_weight: bool = False


def read(x: torch.Tensor, changes: dict[int, Item] | None = None, *, shift: int = 0) -> TensorRead:
    """The items in `changes`, by axis, and `Same` on all others, which move up by `shift`."""
    changed = {axis % x.ndim: item for axis, item in (changes or {}).items() if x.ndim}
    return TensorRead(x, tuple(changed.get(axis) or Same(axis + shift) for axis in range(x.ndim)))


def removing(x: torch.Tensor, axes: set[int], item: Item, *, keepdim: bool = False) -> TensorRead:
    """`item` on these axes, which the output lacks, or with `keepdim` has at length 1."""
    kept = [axis for axis in range(x.ndim) if keepdim or axis not in axes]
    return TensorRead(x, tuple(item if a in axes else Same(kept.index(a)) for a in range(x.ndim)))


def axes_of(given: int | Sequence[int] | None, ndim: int) -> set[int]:
    """The axes that a `dim` argument names. As in PyTorch, None and an empty list mean all."""
    listed = [given] if isinstance(given, int) else given or range(ndim)
    return {axis % max(ndim, 1) for axis in listed}


def reshaping(given: Shape, made: Shape) -> tuple[Item, ...]:
    """The items of a reshape. An axis that it leaves whole is `Same`."""
    regroup = Regroup(dense_strides(given), dense_strides(made))
    free = [*zip(made, regroup.made, strict=True)]
    items: list[Item] = []
    for axis in reversed([*zip(given, regroup.given, strict=True)]):
        dims = [dim for dim, other in enumerate(free) if other == axis]
        items.append(Same(dims[-1]) if dims else regroup)
        free = free[: dims[-1]] if dims else free
    return tuple(reversed(items))


def dense_strides(shape: Shape) -> Shape:
    strides = [1]
    for length in reversed(shape):
        strides.append(strides[-1] * length)
    return tuple(strides[-2::-1])
