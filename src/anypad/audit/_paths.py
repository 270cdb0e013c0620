"""Counts the paths from each cell of the input to a layer's output, backwards through a trace.

A tensor's counts say how many paths lead from each of its cells to the end. They have length 1 on
axes along which they do not vary, as is usual for batch and channels. `foveation` walks the graph,
and `_paths_to` takes the counts back through each kind of item.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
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
from anypad.audit._trace import Geometry
from anypad.nn._layers.boundary import Side, is_plain
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.items import (
    Item,
    Mix,
    Regroup,
    Resample,
    Same,
    Scan,
    Spread,
    TensorRead,
    Window,
)


class _Counts(NamedTuple):
    """`cells * 2 ** exponent`, because a deep network has more paths than a float can hold."""

    cells: torch.Tensor
    exponent: int

    def scaled_to(self, exponent: int) -> torch.Tensor:
        return self.cells * math.ldexp(1, self.exponent - exponent)

    def plus(self, other: "_Counts") -> "_Counts":
        exponent = max(self.exponent, other.exponent)
        return _Counts(self.scaled_to(exponent) + other.scaled_to(exponent), exponent)


def _compact(cells: torch.Tensor) -> torch.Tensor:
    """Shrinks to length 1 each axis along which the counts do not vary."""
    for axis, length in enumerate(cells.shape):
        if length > 1 and (cells == cells.narrow(axis, 0, 1)).all():
            cells = cells.narrow(axis, 0, 1)
    return cells


def _is_followed(read: TensorRead, geometry: Geometry) -> bool:
    """False if an operation is unknown, or picks cells along a spatial axis."""
    unknown = {
        a for a, item in enumerate(read.items) if isinstance(item, Mix) and not item.is_known
    }
    spatial = {footprints[read.source].dim for footprints in geometry.footprints}
    return not unknown & spatial and not (unknown and None in spatial)


def foveation(graph: Graph, end: Node, geometry: Geometry) -> tuple[np.ndarray | None, list[str]]:
    """The foveation map: the paths from each cell of the input to `end`, scaled to at most 1.

    Returns the map and an empty list, or None and the operations that cannot be followed.
    """
    counts, unfollowed = {end: _Counts(_zeros((1,) * len(end.shape)) + 1, 0)}, []
    start, reached = graph.inputs[0], geometry.footprints[0]
    for node in reversed(graph.nodes):
        if not node.reads or (own := counts.pop(node, None)) is None:
            continue
        for read in node.reads:  # Masks, indices and weights carry no paths.
            source = read.source
            if (
                read.is_weight
                or source not in reached
                or not source.is_floating
                or 0 in source.shape
            ):
                continue
            if node.replay is not None or _is_followed(read, geometry):
                cells = _paths_to(read, node, own.cells)
            else:
                unfollowed.append(node.name)
                cells = _zeros((1,) * len(source.shape)) + 1
            if cells.any():
                shift = math.frexp(cells.max().item())[1]
                new = _Counts(_compact(cells) * math.ldexp(1, -shift), own.exponent + shift)
                counts[source] = counts[source].plus(new) if source in counts else new
    if unfollowed:
        return None, [*dict.fromkeys(reversed(unfollowed))]
    space = [footprints[start].dim or 0 for footprints in geometry.footprints]
    size = [start.shape[dim] for dim in space]
    if start not in counts:
        return np.zeros(size), []
    cells = counts[start].cells
    if others := [dim for dim in range(cells.ndim) if dim not in space]:
        cells = cells.sum(others)
    return (cells / cells.max()).expand(size).contiguous().numpy(), []


def _zeros(shape: Shape) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def _paths_to(read: TensorRead, node: Node, counts: Tensor) -> Tensor:
    """The counts of one operand of a node, given those of the node."""
    shape, items = read.source.shape, read.items
    if regroups := [item for item in items if isinstance(item, Regroup)]:
        return _regrouped(counts.expand(node.shape), regroups[0], shape)
    if any(isinstance(item, Same) and item.overwritten is not None for item in items):
        written = _zeros(node.source.shape) + 1
        regroup = node.reads[0].items[0] if written.ndim else None
        if isinstance(regroup, Regroup):
            back = Regroup(regroup.made, regroup.given, -regroup.offset)
            counts = counts * (_regrouped(written, back, shape) == 0)
    if node.replay is not None:
        sizes = (*counts.shape[:2], *shape[2:]) if isinstance(items[-1], Resample) else shape
        return _transposed(node.replay, sizes, counts).clamp(min=0)  # A cubic has negative weights.

    # Each of the operand's axes takes the counts of the axis that it becomes.
    dims: list[int | None] = [getattr(item, "dim", None) for item in items]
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
    return _zeros(resized(counts.shape, axis, padded)).index_add(axis, cells, read)


def _full(counts: Tensor, axis: int, length: int) -> Tensor:
    return counts.expand(resized(counts.shape, axis, length))


def _range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _taps(kernel: Kernel, padded: int, count: int) -> tuple[Tensor, Tensor]:
    """For each tap that falls on the padded axis, its cell there and its window."""
    starts = kernel.cells(_range(count)[:, None], count)[0] + kernel.widths[0]
    cells = starts + _range(kernel.kernel_size) * kernel.dilation
    return cells[cells < padded], (cells < padded).nonzero()[:, 0]


class _StridedView(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int

    @property
    def last(self) -> int:
        """The place of its last cell in memory."""
        return self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    def of(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.shape, self.strides, self.offset)


def _regrouped(counts: Tensor, regroup: Regroup, shape: Shape) -> Tensor:
    """The counts of a view, laid on another view of the same memory."""
    made = _StridedView(counts.shape, regroup.made, max(0, -regroup.offset))
    given = _StridedView(shape, regroup.given, max(0, regroup.offset))
    memory = _zeros((max(made.last, given.last) + 1,))
    if 0 in made.strides:  # Several cells share one place, where their counts must add up.
        memory = _transposed(made.of, memory.shape, counts)
    else:
        made.of(memory).copy_(counts)
    return given.of(memory)


def _transposed(function: Callable[[Tensor], Tensor], shape: Shape, counts: Tensor) -> Tensor:
    """Applies the transpose of a linear function on tensors of this shape."""
    with torch.inference_mode(False), torch.enable_grad():
        y = function(x := _zeros(shape).requires_grad_())
        return torch.autograd.grad(y, x, counts.expand(y.shape).clone())[0]


def _folded(counts: Tensor, items: Mapping[int, Window | Spread], shape: Shape) -> Tensor:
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


def _counted(side: Side, ndim: int) -> Mode:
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
