"""How paths pass through windows and through padding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from anypad._api.convolution_sizes import Kernel
from anypad._backends.torch.toolkit import TorchToolkit
from anypad._engines.portable.functional import Functional
from anypad._spec.modes.base import Across, Interpolation, Map, Mode, Reduction, Term
from anypad._spec.modes.copying import ZEROS
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.plan import Plan
from anypad._spec.planning import make_plan, unpadded_shape
from anypad._toolkit import resized
from anypad._types import Array, Shape
from anypad.audit._paths import Rule, zeros
from anypad.nn._sliding import Sliding


def for_windows(call: Sliding, given: Shape, made: Shape) -> Rule:
    """The rule that counts paths back through a convolution or a pool, given its shapes."""
    channels = len(given) - len(call.windows) - 1

    def rule(outputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        counts = outputs[0]
        if call.kind in ("convolution", "transposed"):
            counts = counts.expand(resized(counts.shape, channels, made[channels]))
            counts = counts.unflatten(channels, (call.groups, -1)).sum(channels + 1)
            if (counts != counts.narrow(channels, 0, 1)).any():
                counts = counts.repeat_interleave(given[channels] // call.groups, channels)
            else:
                counts = counts.narrow(channels, 0, 1)
        for axis, window in enumerate(call.windows, channels + 1):
            if call.kind == "transposed":
                targets, sources = _taps(window, made[axis], given[axis])
            elif call.kind == "adaptive":
                sources, targets = _adaptive_taps(given[axis], made[axis])
            else:
                sources, targets = _taps(window, given[axis], made[axis])
            read = counts.expand(resized(counts.shape, axis, made[axis])).index_select(
                axis, targets
            )
            counts = zeros(resized(counts.shape, axis, given[axis])).index_add(axis, sources, read)
        return [counts]

    return rule


def _range(count: int) -> torch.Tensor:
    return torch.arange(count, device="cpu")


def _taps(window: Kernel, size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tap that falls on the data, its cell and its window."""
    starts = _range(count)[:, None] * window.stride - window.pair(size)[0]
    cells = starts + _range(window.kernel_size) * window.dilation
    is_data = (cells >= 0) & (cells < size)
    return cells[is_data], is_data.nonzero()[:, 0]


def _adaptive_taps(size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    windows = _range(count)[:, None]
    cells = windows * size // count + _range(math.ceil(size / count) + 1)
    is_inside = cells * count < (windows + 1) * size
    return cells[is_inside], is_inside.nonzero()[:, 0]


@dataclasses.dataclass(frozen=True)
class _CountedMap(Map):
    """A map in which each term is one path, whatever its weight."""

    mode: Map

    def terms(self, size: int, width: int | None, k: Array) -> tuple[Term, ...]:
        terms = self.mode.terms(size, width, k)
        return tuple(Term(cycle, 1 * (weight != 0)) for cycle, weight in terms)

    @property
    def other_axes(self) -> tuple[Any, ...]:
        return self.mode.other_axes

    def across(self, axis: int, size: int) -> Across:
        return self.mode.across(axis, size)


@dataclasses.dataclass(frozen=True)
class _CountedInterpolation(Interpolation):
    mode: Interpolation

    def weight(self, width: int, k: Array) -> Array:
        return 1 * (self.mode.weight(width, k) != 0)


@dataclasses.dataclass(frozen=True)
class _CountedReduction(Reduction):
    mode: Reduction

    def depth(self, size: int) -> int:
        return self.mode.depth(size)

    def share_of(self, gradient: Array, size: int) -> Array:
        return gradient


def _counted(mode: Mode) -> Mode:
    """A mode that reads the same cells as `mode`, but whose adjoint counts paths."""
    if isinstance(mode, Reduction):
        return _CountedReduction(mode)
    if isinstance(mode, FaceGrid) and mode.components is not None:
        return dataclasses.replace(mode, vector_axis=None)  # type: ignore[call-arg]
    if isinstance(mode, Interpolation):
        return _CountedInterpolation(mode)
    return _CountedMap(mode) if isinstance(mode, Map) and not mode.only_copies else mode


def for_padding(plan: Plan) -> Rule:
    modes = [ZEROS if mode is None else _counted(mode) for mode in plan.sides]
    crossed = [axis for border in plan.borders for axis in border.mode.other_axes]
    pairs = {axis.number: (axis.before, axis.after) for axis in plan.axes}
    sides = {a: (modes[2 * a], modes[2 * a + 1]) for a in pairs}

    def rule(outputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        counts = outputs[0].expand(
            [a.padded_size if a.before or a.after or a.number in crossed else -1 for a in plan.axes]
        )
        # Counts are the same along some axes that are not padded, and have one cell there.
        kit, shape = TorchToolkit(counts), unpadded_shape(tuple(counts.shape), pairs)
        return [Functional(kit).adjoint(counts, make_plan(shape, pairs, sides, kit), {})]

    return rule
