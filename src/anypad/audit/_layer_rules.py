"""How paths pass through windows and through padding."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from anypad._backends.torch_toolkit import TorchToolkit
from anypad._engines import portable
from anypad._modes.base import Map, Mode, Reduction, Term
from anypad._modes.pole import Pole
from anypad._plan import Plan
from anypad._rules import Window
from anypad._toolkit import resized
from anypad._types import Array, Shape
from anypad.audit._paths import Rule, zeros
from anypad.audit._windows import Sliding


def for_windows(call: Sliding, given: Shape, made: Shape) -> Rule:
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


def _taps(window: Window, size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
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
        return tuple(Term(cycle, 1 if w is None else 1 * (w != 0)) for cycle, w in terms)


@dataclasses.dataclass(frozen=True)
class _CountedReduction(Reduction):
    mode: Reduction

    def depth(self, size: int) -> int:
        return self.mode.depth(size)

    def weight(self, size: int, width: int, k: Array) -> Array:
        return 1 * (self.mode.weight(size, width, k) != 0)


def _counted(mode: Mode) -> Mode:
    if isinstance(mode, Pole):
        return dataclasses.replace(mode, sign=1)
    if isinstance(mode, Reduction):
        return _CountedReduction(mode)
    return _CountedMap(mode) if isinstance(mode, Map) else mode


def for_padding(plan: Plan) -> Rule:
    counted = Plan(
        tuple(
            replace(axis, borders=tuple(replace(b, mode=_counted(b.mode)) for b in axis.borders))
            for axis in plan.axes
        )
    )

    def rule(outputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        counts = outputs[0].expand(
            [a.padded_size if a.before or a.after else -1 for a in plan.axes]
        )
        kit = TorchToolkit(counts)
        return [portable.adjoint(kit, counts, counted, kit.add_at)]

    return rule
