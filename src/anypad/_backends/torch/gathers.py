"""Copies on an accelerator in a few gathers, whatever the modes, the rank and the batch.

A job's index is the same job, run on the numbers of the cells. It spans only the axes that the job
changes. A small job is one gather. A larger one copies its data plainly, and gathers its borders.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from anypad._backends.base import PreparedOpen
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.slots import Slots
from anypad._backends.torch.builtin import DTYPES, rounded
from anypad._layout import stride_order
from anypad._spec.arguments import SideModes
from anypad._spec.fills import Job, zero_fills
from anypad._spec.modes.base import Copying, Mode, period_of
from anypad._spec.plan import Plan, whole_axis
from anypad._toolkit import is_number, resized
from anypad._types import Shape

MAX_WHOLE_CELLS = 1 << 16  # Of the largest result that is one gather.
# Beyond these a job is bound by bandwidth and not by launches, and its index would be large.
_MAX_BLOCK_CELLS = 1 << 25
_MAX_BORDER_CELLS = 1 << 20
_MAX_CROP = 4  # A window's cost must follow its own size, and not the array's.
_DTYPES = *DTYPES, torch.bool, torch.complex64, torch.complex128
_FILLED, _COPIED = -1, -2  # In place of the number of a cell that is not gathered.
_captured: dict[int, object] = {}
_Kept = TypeVar("_Kept")


@functools.lru_cache(64)
def _recent(make: Callable[..., _Kept], *arguments: Hashable) -> _Kept:
    return make(*arguments)


def _kept(make: Callable[..., _Kept], device: torch.device, *arguments: Hashable) -> _Kept:
    """What `make` puts on a device. A CUDA graph holds only addresses, so its own stay for good."""
    found: _Kept = _recent(make, device, *arguments)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured[id(found)] = found
    return found


class _Index(NamedTuple):
    """Cells of one block, by their numbers. `targets` is None if the sources cover the result."""

    sources: Tensor
    targets: Tensor | None
    filled: Tensor | None


def prepare(action: str, x: Tensor, job: Job) -> PreparedOpen | None:
    """A pad or an adjoint that only copies, with one fill at most. None for any other job."""
    plan, fills = job.plan, [*job.fills.values()]
    is_adjoint = action == "pad_adjoint"
    if action == "fill_halo" or not plan.only_copies or plan.only_fills or x.dtype not in _DTYPES:
        return None
    if not all(fill is fills[0] and is_number(fill) for fill in fills) or 0 in plan.padded_shape:
        return None
    order = stride_order(tuple(x.shape), x.stride(), 1)
    changed = {a.number for a in plan.axes if a.borders or a.crops}
    changed |= {number for border in plan.borders for number in border.mode.other_axes}
    places = sorted(map(order.index, changed))
    block = order[places[0] : places[-1] + 1]
    cells = math.prod(plan.shape[a] for a in block)
    padded = math.prod(plan.padded_shape[a] for a in block)
    inner_cells = math.prod(plan.axes[a].inner[1] - plan.axes[a].inner[0] for a in block)
    is_whole = math.prod(plan.padded_shape) <= MAX_WHOLE_CELLS
    if max(cells, padded) > _MAX_BLOCK_CELLS or padded - inner_cells > _MAX_BORDER_CELLS:
        return None
    if cells > _MAX_CROP * padded or (not is_whole and len(plan.borders) == 1):
        return None  # Its steps cost less.

    def make_index(device: torch.device) -> _Index:
        return _index_of(plan, order, block, is_whole, device)

    outer = math.prod(plan.shape[a] for a in order[: places[0]])
    inner = math.prod(plan.shape[a] for a in order[places[-1] + 1 :])
    gather = _Gather(plan, order, (outer, -1, inner), is_whole, make_index)
    return gather.adjoint if is_adjoint else gather.pad


def _index_of(
    plan: Plan, order: Shape, block: Shape, is_whole: bool, device: torch.device
) -> _Index:
    one = Plan(tuple(a if a.number in block else whole_axis(a.number, 1) for a in plan.axes))
    numbers = np.arange(1, math.prod(one.shape) + 1, dtype=np.int32)  # So that 0 is the fill.
    numbers = numbers.reshape([one.shape[a] for a in order]).transpose(np.argsort(order))
    sources = NUMPY.pads.pad(numbers, one, zero_fills(one)) - 1
    if not is_whole:
        _, data = _data_in(one)
        sources[data] = _COPIED
    sources = sources.transpose(order).ravel()
    filled, targets = np.flatnonzero(sources == _FILLED), np.flatnonzero(sources >= 0)
    covers = is_whole and not len(filled)

    def on_device(numbers: np.ndarray) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=device)

    return _Index(
        sources=on_device(sources[targets]),
        targets=None if covers else on_device(targets),
        filled=on_device(filled) if len(filled) else None,
    )


def _data_in(plan: Plan) -> list[tuple[slice, ...]]:
    """Where the data that is kept lies: in the input, and in the result."""
    return [
        tuple(slice(*a.inner) if a.inner[0] < a.inner[1] else slice(0) for a in plan.axes),
        tuple(slice(a.inner[0] + a.before, a.inner[1] + a.before) for a in plan.axes),
    ]


class _Gather:
    """A job on tensors that are seen as (the axes outside its block, the block, those inside)."""

    def __init__(
        self,
        plan: Plan,
        order: Shape,
        view: Shape,
        is_whole: bool,
        make_index: Callable[..., _Index],
    ) -> None:
        self.view, self.is_whole, self.make_index = view, is_whole, make_index
        self.order = None if order == tuple(sorted(order)) else order
        self.back = [order.index(axis) for axis in range(len(order))]
        self.shape = [plan.shape[axis] for axis in order]
        self.padded_shape = [plan.padded_shape[axis] for axis in order]
        self.source, self.target = [tuple(box[a] for a in order) for box in _data_in(plan)]
        self.crops = plan.crops

    def pad(self, x: Tensor, _: None, fill: complex = 0) -> Tensor:
        index = _kept(self.make_index, x.device)
        x = x if self.order is None else x.permute(self.order)
        cells = x.reshape(self.view).index_select(1, index.sources)
        if index.targets is None:
            return self._result(cells.view(self.padded_shape))
        y = x.new_empty(self.padded_shape)
        if not self.is_whole:
            y[self.target] = x[self.source]
        y.view(self.view).index_copy_(1, index.targets, cells)
        if index.filled is not None:
            y.view(self.view).index_fill_(1, index.filled, rounded(fill, x.dtype))
        return self._result(y)

    def adjoint(self, y: Tensor, _: None) -> Tensor:
        """It adds in a fixed order if PyTorch is told to be deterministic."""
        index = _kept(self.make_index, y.device)
        y = y if self.order is None else y.permute(self.order)
        wide = torch.float32 if y.is_floating_point() and y.itemsize < 4 else y.dtype
        cells = y.reshape(self.view)
        cells = cells if index.targets is None else cells.index_select(1, index.targets)
        x = (y.new_zeros if self.is_whole or self.crops else y.new_empty)(self.shape, dtype=wide)
        if not self.is_whole:
            x[self.source] = y[self.target]
        x.view(self.view).index_add_(1, index.sources, cells.to(wide))
        return self._result(x.to(y.dtype))

    def _result(self, y: Tensor) -> Tensor:
        """It is detached, since autograd forbids writing to a view that a custom node returns."""
        return (y if self.order is None else y.permute(self.back)).detach()


def _bounds(device: torch.device, starts: tuple[Shape, ...], lengths: tuple[Shape, ...]) -> Tensor:
    """Each item's start, length and stride on each axis, and its place among all the cells."""
    sizes = np.array(lengths)
    cells = np.cumprod(sizes[::-1], 0)[::-1]
    offsets = np.broadcast_to(np.cumsum(cells[0]) - cells[0], sizes.shape)
    table = np.array([starts, sizes, cells // np.maximum(sizes, 1), offsets])
    with torch.inference_mode(False):  # Autograd may save what is made from it.
        return torch.tensor(table, device=device)


class _BatchAxis(NamedTuple):
    """One axis of all the items. Each tensor broadcasts against the batch."""

    positions: Tensor  # Of each cell in its item.
    sizes: Tensor
    strides: Tensor
    offsets: Tensor  # Of each item among all the cells.


def _batch_axes(slots: Slots, rank: int, device: torch.device) -> list[_BatchAxis]:
    """The first `rank` axes of the items."""
    key = [tuple(map(tuple, each[:rank])) for each in (slots.starts, slots.lengths)]
    table, found = _kept(_bounds, device, *key).view(4, rank, slots.items, *[1] * rank), []
    for axis, length in enumerate(slots.shape[:rank]):
        starts, sizes, strides, offsets = table[:, axis]
        line = torch.arange(length, device=device).view(resized((1,) * rank, axis, length))
        found.append(_BatchAxis(line - starts, sizes, strides, offsets))
    return found


def mask(slots: Slots, named: Sequence[int], device: torch.device) -> Tensor:
    rank = max(named, default=-1) + 1
    found = torch.ones((slots.items, *[1] * rank), dtype=torch.bool, device=device)
    for number, axis in enumerate(_batch_axes(slots, rank, device) if rank else []):
        if number in named:
            found = found & (axis.positions >= 0) & (axis.positions < axis.sizes)
    return found.view(*found.shape, *[1] * (len(slots.shape) - rank))


def stack(
    items: Sequence[Tensor], slots: Slots, modes: dict[int, SideModes], fill: complex
) -> Tensor | None:
    """A batch as one gather from all the items' cells, which autograd follows.

    Each mode copies or is the fill. None if an item is too short for one, as the planner will say.
    """
    rank, first = max(modes, default=-1) + 1, items[0]
    shortest = {axis: max(1, *[m.shortest_axis for m in sides]) for axis, sides in modes.items()}
    if not rank or first.dtype not in _DTYPES or 0 in slots.shape:
        return None
    if any(min(slots.lengths[axis]) < length for axis, length in shortest.items()):
        return None
    index, is_filled = None, None
    axes = _batch_axes(slots, rank, first.device)
    for axis, (positions, sizes, strides, offsets) in enumerate(axes):
        sources = positions
        for is_after, mode in zip((False, True), modes.get(axis, ()), strict=False):
            starts, lengths = slots.starts[axis], slots.lengths[axis]
            ends = zip(starts, lengths, strict=True)
            if not any(a + n < slots.shape[axis] if is_after else a > 0 for a, n in ends):
                continue
            beyond = positions - sizes if is_after else -1 - positions
            depths, is_border = _depths(mode, sizes, beyond), beyond >= 0
            sources = torch.where(is_border, sizes - 1 - depths if is_after else depths, sources)
            if not mode.reads_data:
                is_filled = is_border if is_filled is None else is_filled | is_border
        index = torch.addcmul(offsets if index is None else index, sources, strides)
    assert index is not None
    row = math.prod(slots.shape[rank:])
    rows = torch.cat([x.reshape(-1, row) for x in items])
    batch = rows.index_select(0, index.view(-1)).view(slots.items, *slots.shape)
    if is_filled is None:
        return batch
    is_filled = is_filled.view(*is_filled.shape, *[1] * (len(slots.shape) - rank))
    return batch.masked_fill(is_filled, rounded(fill, first.dtype))


def _depths(mode: Mode, sizes: Tensor, beyond: Tensor) -> Tensor:
    """The depth that each cell reads, from how far it lies beyond the first of the border.

    A fill reads each cell in turn, so that the zeros of its gradient do not all meet in one.
    """
    if not isinstance(mode, Copying):
        return beyond % sizes
    cycle = mode.cycle(sizes)  # type: ignore[arg-type]
    phase, depths = beyond % period_of(cycle), None
    for run in cycle:
        own = run.source + run.step * phase
        depths = own if depths is None else torch.where(phase >= 0, own, depths)
        phase = phase - run.length if run is not cycle[-1] else phase
    assert depths is not None
    return depths
