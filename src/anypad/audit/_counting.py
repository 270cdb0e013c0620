"""How paths pass back through each kind of item.

A tensor's counts say how many paths lead from each of its cells to the end. They have length 1 on
axes along which they do not vary, as is usual for batch and channels.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anypad._api.convolution_sizes import Kernel
from anypad._backends.torch.toolkit import TorchToolkit
from anypad._engines.portable.functional import Functional
from anypad._spec.modes.base import Across, Interpolation, Map, Mode, Reduction, Term
from anypad._spec.modes.copying import ZEROS
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._spec.planning import make_plan
from anypad._toolkit import resized
from anypad._types import Array, Shape
from anypad.nn._layers.boundary import is_plain
from anypad.nn._model.graph import Node
from anypad.nn._model.items import Item, Mix, Read, Regroup, Resample, Same, Scan, Spread, Window


def zeros(shape: Shape) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def paths_to(read: Read, node: Node, counts: Tensor) -> Tensor:
    """The counts of one operand of a node, given those of the node."""
    shape, items = read.source.shape, read.items
    if regroups := [item for item in items if isinstance(item, Regroup)]:
        return _regrouped(counts.expand(node.shape), regroups[0], shape)
    if any(isinstance(item, Same) and item.overwritten is not None for item in items):
        written = zeros(node.source.shape) + 1
        regroup = node.reads[0].items[0] if written.ndim else None
        if isinstance(regroup, Regroup):
            back = Regroup(regroup.made, regroup.given, -regroup.offset)
            counts = counts * (_regrouped(written, back, shape) == 0)
    if node.replay is not None:
        sizes = (*counts.shape[:2], *shape[2:]) if isinstance(items[-1], Resample) else shape
        return _transposed(node.replay, sizes, counts).clamp(min=0)  # A cubic has negative weights.

    # Each of the operand's axes takes the counts of the axis that it becomes.
    dims: list[Any] = [getattr(item, "dim", None) for item in items]
    for dim in {*range(counts.ndim)} - {*dims}:
        counts = _full(counts, dim, node.shape[dim]).sum(dim, keepdim=True)
    order = [dim for dim in dims if dim is not None]
    lengths = [1 if dim is None else counts.shape[dim] for dim in dims]
    counts = counts.permute([*order, *{*range(counts.ndim)} - {*order}]).reshape(lengths)
    made = [1 if dim is None else node.shape[dim] for dim in dims]

    spreads = {axis: item for axis, item in enumerate(items) if isinstance(item, Spread)}
    counts = _extended(counts, spreads, made)
    for axis, item in enumerate(items):
        counts = _along(counts, item, axis, shape[axis], made[axis])
    windows = {axis: item for axis, item in enumerate(items) if isinstance(item, Window)}
    return _folded(counts, windows, shape)


def _along(counts: Tensor, item: Item, axis: int, size: int, length: int) -> Tensor:
    """The counts of one axis of `size` cells, which becomes one of `length`. Padding stays on."""
    match item:
        case Same():
            if size != length:
                return _full(counts, axis, length).sum(axis, keepdim=True)
            return counts.flip(axis) if item.is_reversed else counts
        case Scan():
            return _full(counts, axis, length).flip(axis).cumsum(axis).flip(axis)
        case Mix():
            counts = _full(counts, axis, length).unflatten(axis, (item.groups, -1)).sum(axis + 1)
            if item.groups > 1:
                counts = counts.repeat_interleave(size // item.groups, axis)
            return counts / size if item.copies else counts
        case Window():
            padded = max(size + sum(item.kernel.widths), 0)
            cells, outputs = _taps(item.kernel, padded, length)
            counts = _full(counts, axis, length)
        case Spread():
            padded = size
            outputs, cells = _taps(item.kernel, length + sum(item.kernel.widths), size)
        case Resample():  # Of an adaptive pool.
            bins, padded = _range(length)[:, None], size
            cells = bins * size // length + _range(math.ceil(size / length) + 1)
            is_inside = cells * length < (bins + 1) * size
            cells, outputs = cells[is_inside], is_inside.nonzero()[:, 0]
            counts = _full(counts, axis, length)
        case _:  # A statistic reads each cell once, and a norm passes each straight on.
            return counts
    read = counts.index_select(axis, outputs)
    return zeros(resized(counts.shape, axis, padded)).index_add(axis, cells, read)


def _full(counts: Tensor, axis: int, length: int) -> Tensor:
    return counts.expand(resized(counts.shape, axis, length))


def _range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _taps(kernel: Kernel, padded: int, count: int) -> tuple[Tensor, Tensor]:
    """For each tap that falls on the padded axis, its cell there and its window."""
    starts = kernel.cells(_range(count)[:, None], count)[0] + kernel.widths[0]
    cells = starts + _range(kernel.kernel_size) * kernel.dilation
    return cells[cells < padded], (cells < padded).nonzero()[:, 0]


def _regrouped(counts: Tensor, regroup: Regroup, shape: Shape) -> Tensor:
    """The counts of a view, laid on another view of the same memory."""
    views = (
        (counts.shape, regroup.made, max(0, -regroup.offset)),
        (shape, regroup.given, max(0, regroup.offset)),
    )
    ends = [start + sum((n - 1) * s for n, s in zip(*view, strict=True)) for *view, start in views]
    memory = zeros((max(ends) + 1,))
    if 0 in regroup.made:
        return _transposed(lambda x: x.as_strided(*views[0]), memory.shape, counts).as_strided(
            *views[1]
        )
    memory.as_strided(*views[0]).copy_(counts)
    return memory.as_strided(*views[1])


def _transposed(function: Callable[[Tensor], Tensor], shape: Shape, counts: Tensor) -> Tensor:
    """Applies the transpose of a linear function on tensors of this shape."""
    with torch.inference_mode(False), torch.enable_grad():
        y = function(x := zeros(shape).requires_grad_())
        return torch.autograd.grad(y, x, counts.expand(y.shape).clone())[0]


def _folded(counts: Tensor, items: dict[int, Any], shape: Shape) -> Tensor:
    """Adds the counts of a border to the cells that it was made from."""
    pairs = {axis: item.kernel.widths for axis, item in items.items()}
    if not any(map(any, pairs.values())):
        return counts
    modes = {
        axis: tuple(_counted(side, counts.ndim) for side in item.sides)
        for axis, item in items.items()
    }
    for axis in {a for pair in modes.values() for mode in pair for a in mode.other_axes} - {*pairs}:
        counts = _full(counts, axis, shape[axis])
    sizes = tuple(shape[axis] if axis in pairs else n for axis, n in enumerate(counts.shape))
    kit = TorchToolkit(counts)
    return Functional(kit).adjoint(counts, make_plan(sizes, pairs, modes, kit), {})  # type: ignore[arg-type,no-any-return]


def _extended(counts: Tensor, items: dict[int, Spread], shape: list[int]) -> Tensor:
    """Gives a border the counts of the cells that it is added to."""
    if not items:
        return counts
    is_crossed = any(
        not is_plain(s) and resolve(s).other_axes for i in items.values() for s in i.sides
    )
    lengths = [shape[a] if is_crossed or a in items else n for a, n in enumerate(counts.shape)]
    padded = [n + sum(items[a].kernel.widths) if a in items else n for a, n in enumerate(lengths)]
    return _transposed(lambda y: _folded(y, items, tuple(lengths)), tuple(padded), counts)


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


def _counted(side: Any, ndim: int) -> Mode:
    """A mode that reads the same cells as that of a side, but whose adjoint counts paths."""
    if is_plain(side) or not resolve(side).reads_data:
        return ZEROS
    mode = resolve(side).with_axis_numbers(lambda axis, _: axis % ndim)  # type: ignore[operator]
    if isinstance(mode, Reduction):
        return _CountedReduction(mode)
    if isinstance(mode, FaceGrid) and mode.components is not None:
        return dataclasses.replace(mode, vector_axis=None)  # type: ignore[call-arg]
    if isinstance(mode, Interpolation):
        return _CountedInterpolation(mode)
    return _CountedMap(mode) if isinstance(mode, Map) and not mode.only_copies else mode
