"""The checked geometry of a correlation, and its kernels. The padding before it is a plan."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from anypad._spec.arguments import SideModes
from anypad._spec.modes.base import Copying, Run
from anypad._spec.modes.copying import ZEROS
from anypad._spec.plan import Axis, Plan, whole_axis
from anypad._types import Array, Pair, Shape

Cell = TypeVar("Cell")


class Weights(NamedTuple):
    """One kernel, in the precision of the sums."""

    cells: Array  # An array of NumPy, or of the data's library.
    # The same values, as a flat sequence or as an array that can be read. If they are None, as for
    # a kernel that is traced or needs a gradient, no tap is skipped.
    known: Any = None

    @property
    def is_complex(self) -> bool:
        """For an array of NumPy or JAX, or a tensor."""
        dtype = self.cells.dtype
        return bool(dtype.is_complex if hasattr(dtype, "is_complex") else dtype.kind == "c")

    def nonzero(self) -> tuple[bool, ...] | None:
        """For each cell in C order, whether it takes part."""
        if self.known is None:
            return None
        is_flat = isinstance(self.known, (list, tuple))
        cells = self.known if is_flat else self.known.ravel().tolist()
        return tuple([cell != 0 for cell in cells])


class Transpose(NamedTuple):
    """A correlation's transpose: pad like this, and correlate with the flipped kernel."""

    pairs: dict[int, Pair]
    modes: dict[int, SideModes]
    is_padded: bool  # True if that gives the gradient of the padded array, which needs the adjoint.


@dataclass(frozen=True)
class Filter:
    """With several kernels it is separable, and each has one axis."""

    rank: int  # Of the data.
    axes: Shape
    dilations: Shape
    shapes: tuple[Shape, ...]  # Of the kernels.

    @property
    def is_separable(self) -> bool:
        return len(self.shapes) > 1

    @property
    def needs_passes(self) -> bool:
        """True if it is separable along more axes than the native engine keeps apart."""
        return len(self.shapes) > 3

    @property
    def taps(self) -> Shape:
        if self.is_separable:
            return tuple([shape[0] for shape in self.shapes])
        return self.shapes[0][-len(self.axes) :]

    @property
    def spans(self) -> dict[int, int]:
        """For each filtered axis, the distance from the first tap to the last."""
        axes = zip(self.axes, self.taps, self.dilations, strict=True)
        return {axis: (taps - 1) * dilation for axis, taps, dilation in axes}

    @property
    def leading(self) -> dict[int, int]:
        """The axes of the data that the kernel's leading axes go with, and the kernel's lengths."""
        lengths = self.shapes[0][: -len(self.axes)]
        others = [axis for axis in range(self.rank) if axis not in self.axes]
        return dict(zip(others[len(others) - len(lengths) :], lengths, strict=True))

    @property
    def channels(self) -> dict[int, int]:
        """The axes along which the kernel varies, and their lengths."""
        return {axis: length for axis, length in self.leading.items() if length != 1}

    def result_shape(self, plan: Plan) -> Shape:
        spans, channels = self.spans, self.channels
        return tuple(
            [channels.get(a.number, a.padded_size - spans.get(a.number, 0)) for a in plan.axes]
        )

    def widens(self, plan: Plan) -> bool:
        """True if several kernels meet one channel."""
        return any(plan.shape[axis] != length for axis, length in self.channels.items())

    def placed(self, plan: Plan) -> Plan:
        """Where the result lies, as a plan with no borders. Labels move by its widths.

        A result as long as the data lies on it. Any other has each cell at its window's centre.
        """
        axes, spans = [], self.spans
        for axis, length in zip(plan.axes, self.result_shape(plan), strict=True):
            span = spans.get(axis.number, 0)
            before = 0 if axis.before + axis.after == span else axis.before - (span + 1) // 2
            after = length - axis.size - before
            axes.append(replace(whole_axis(axis.number, axis.size), before=before, after=after))
        return Plan(tuple(axes))

    def passes(self) -> list["Filter"]:
        """A filter for each kernel."""
        if not self.is_separable:
            return [self]
        each = zip(self.axes, self.dilations, self.shapes, strict=True)
        return [Filter(self.rank, (axis,), (dilation,), (shape,)) for axis, dilation, shape in each]

    def batched(self) -> "Filter":
        """The same filter on each item along a new first axis."""
        return replace(self, rank=self.rank + 1, axes=tuple(axis + 1 for axis in self.axes))

    def flipped(self, cells: tuple[Cell, ...] | None) -> tuple[Cell, ...] | None:
        """A kernel's cells in C order, reversed along the filtered axes."""
        if not cells:
            return cells
        count = math.prod(self.taps)
        channels = [cells[start : start + count] for start in range(0, len(cells), count)]
        return tuple([cell for channel in channels for cell in channel[::-1]])

    def transposed(self, plan: Plan) -> Transpose:
        """Zeros and rings are their own transposes, and need no gradient of the padded size."""
        spans, pairs, modes = self.spans, {}, {}
        for axis in [plan.axes[number] for number in self.axes]:
            span = spans[axis.number]
            is_ring = axis.before + axis.after == span and _wraps(axis)
            is_fill = not any(border.mode.reads_data for border in axis.borders)
            if not (is_ring or is_fill) or max(axis.before, axis.after) > span:
                return Transpose({a: (n, n) for a, n in spans.items()}, modes={}, is_padded=True)
            mode = axis.borders[0].mode if is_ring and axis.borders else ZEROS
            pairs[axis.number] = span - axis.before, span - axis.after
            modes[axis.number] = mode, mode
        return Transpose(pairs, modes, is_padded=False)


def _wraps(axis: Axis) -> bool:
    whole_turn = (Run(axis.size - 1, -1, axis.size),)
    modes = [border.mode for border in axis.borders]
    return all(
        isinstance(m, Copying) and m.is_periodic and m.cycle(axis.size) == whole_turn for m in modes
    )
