"""Items of different shapes in one tensor.

Each item lies in the first corner of its slot, and the slots are just large enough. The other cells
may hold anything, NaN included, so whatever would read them first gives them a value.

A view of an item is not always a view of the batch: the last cells of each lie at different places.
So a view keeps its `source`. It is made again after a write, and a write to it is passed back.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anypad._types import Shape
from anypad.nn._model.graph import storage_of


class Workspace:
    """What the tensors of one run share."""

    def __init__(self, items: int, device_type: str) -> None:
        self.items, self.device_type = items, device_type
        self.may_overwrite = not torch.is_grad_enabled()  # Or autograd may have saved a tensor.
        self.writes = 0  # A view that has seen fewer may be stale.
        self.is_batch_norm = False  # True while a call may take statistics over all the items.
        self.masks: dict[Hashable, Tensor] = {}


class ViewSource(NamedTuple):
    """How a view was made."""

    parents: list["Ragged"]
    move: Callable[..., "Ragged"]
    has_gradient: bool


class Ragged:
    """`data` has a first axis for the items. Other axes are numbered as in one item."""

    def __init__(self, data: Tensor, shapes: Sequence[Shape], workspace: Workspace) -> None:
        self.shapes, self.workspace = [*shapes], workspace
        self.lengths: list[Shape] = [*zip(*shapes, strict=True)]  # For each axis, of each item.
        self.room = tuple(map(max, self.lengths))  # The shape of a slot.
        for axis, length in enumerate(self.room, 1):
            data = data.narrow(axis, 0, length) if data.shape[axis] != length else data
        self.data = data
        self.source: ViewSource | None = None
        self.owns_padding = True  # False if its padding may be real cells of another tensor.
        self.is_detached = False  # True if it shares its source's cells, but not their gradient.
        self._writes = workspace.writes

    def like(self, data: Tensor, shapes: Sequence[Shape] | None = None) -> "Ragged":
        other = Ragged(data, self.shapes if shapes is None else shapes, self.workspace)
        other.owns_padding = not _shares_memory(other, self)
        return other

    @cached_property
    def varying(self) -> set[int]:
        """The axes on which the items differ."""
        return {axis for axis, each in enumerate(self.lengths) if min(each) != self.room[axis]}

    def ends(self, axis: int) -> np.ndarray:
        """The items' lengths on an axis, as a column."""
        return np.array(self.lengths[axis])[:, None]

    def along(self, axis: int, table: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        """An array with a row for each item, as a tensor that lies along one of their axes."""
        shape = [table.shape[1] if a == axis else 1 for a in range(len(self.room))]
        return torch.from_numpy(table.reshape(len(table), *shape)).to(self.data.device, dtype)

    def padding(self, axes: Collection[int] | None = None) -> Tensor:
        """A mask of the cells that lie past an item's end on any of these axes."""
        chosen = sorted(self.varying if axes is None else self.varying.intersection(axes))
        lengths = [(axis, self.lengths[axis]) for axis in chosen]
        key = self.data.device, len(self.room), len(self.shapes), *lengths
        if (mask := self.workspace.masks.get(key)) is None:
            parts = [self.along(a, np.arange(self.room[a]) >= self.ends(a)) for a in chosen]
            parts = parts or [self.along(0, np.zeros((len(self.shapes), 1), bool))]
            mask = self.workspace.masks[key] = reduce(torch.logical_or, parts)
        return mask

    def real_cells(self) -> Tensor:
        return (~self.padding()).expand(self.data.shape)

    def filled(self, value: float, axes: Collection[int] | None = None) -> "Ragged":
        """With this value in the padding of these axes. It may be overwritten by the next fill."""
        chosen = self.varying if axes is None else self.varying.intersection(axes)
        if not chosen:
            return self
        mask, value = self.padding(chosen), _in_range(value, self.data.dtype)
        if not self.is_writable():
            return self.like(self.data.masked_fill(mask, value))
        data = self.data
        for axis in sorted(chosen):  # Up to the shortest item's end, this axis needs nothing.
            start, stop = min(self.lengths[axis]), self.room[axis]
            tail = axis + 1, start, stop - start
            data.narrow(*tail).masked_fill_(mask.narrow(*tail), value)
            data, mask = data.narrow(axis + 1, 0, start), mask.narrow(axis + 1, 0, start)
        return self

    def finite(self) -> "Ragged":
        """With padding that cannot spoil a gradient: even 0 times NaN is NaN."""
        return self.filled(0) if torch.is_grad_enabled() else self

    def guarded(self) -> "Ragged":
        """Keeps the gradient of the padding from going any further back."""
        if self.varying and self.data.requires_grad and torch.is_grad_enabled():
            mask = self.padding()
            self.data.register_hook(lambda g: None if g is None else g.masked_fill(mask, 0))
        return self

    def taken(self, axis: int, cells: np.ndarray) -> Tensor:
        """For each item, the cells along an axis that its row of an array names."""
        shape = [*self.data.shape]
        shape[axis + 1] = cells.shape[1]
        if not self.room[axis]:
            return self.data.new_zeros(shape)
        index = self.along(axis, cells.clip(0, self.room[axis] - 1))
        return self.data.gather(axis + 1, index.expand(shape))

    def refreshed(self) -> "Ragged":
        """Makes a view again, if anything has been written since."""
        if self.source is not None and self._writes != self.workspace.writes:
            parents, move, has_gradient = self.source
            with torch.set_grad_enabled(has_gradient):
                data = view_of([each.refreshed() for each in parents], move).data
            has_history = self.is_detached and self.data.requires_grad
            self.data = _overwritten(self.data, data) if has_history else data
            self._writes = self.workspace.writes
        return self

    def is_writable(self) -> bool:
        """True if an operation may write to all of `data`."""
        return self.owns_padding and self.workspace.may_overwrite and not torch.is_grad_enabled()

    def assign(self, values: Tensor) -> None:
        """Gives the items new values, which all their views will see."""
        has_gradient = torch.is_grad_enabled()
        if self.is_writable():
            self.data.copy_(values)
        elif self.source is None:  # Autograd may have saved the old tensor.
            self.data = values if has_gradient else _overwritten(self.data, values)
        elif self.workspace.may_overwrite and not has_gradient and self._is_real_view():
            self.data.copy_(torch.where(self.padding(), self.data, values))
        else:
            with torch.set_grad_enabled(has_gradient and not self.is_detached):
                self._pass_back(values)
            self.data = values if has_gradient and self.is_detached else self.data
        self.workspace.writes += 1

    def _is_real_view(self) -> bool:
        parents = self.source.parents if self.source else []
        return all(_shares_memory(self, each) and each._is_real_view() for each in parents)

    def _pass_back(self, values: Tensor) -> None:
        """Finds where the cells came from, by moving their numbers in the same way."""
        assert self.source is not None
        parents, move, _ = self.source
        starts = np.cumsum([0, *[each.data.numel() for each in parents]]).tolist()
        numbers = [
            each.like(torch.arange(start, stop, device=values.device).view(each.data.shape))
            for each, start, stop in zip(parents, starts, starts[1:], strict=False)
        ]
        places, is_real = move(*numbers).data, self.real_cells()
        for parent, start, stop in zip(parents, starts, starts[1:], strict=False):
            old, chosen = parent.refreshed().data, is_real & (places >= start) & (places < stop)
            new = old.flatten().index_put((places[chosen] - start,), values[chosen])
            parent.assign(parent.like(new.view(old.shape)).guarded().data)


def _overwritten(x: Tensor, values: Tensor) -> Tensor:
    """Other values with the gradient of `x`, as a write leaves them that autograd does not see."""
    with torch.enable_grad():
        y = x.clone()
    y.detach().copy_(values.detach())
    return y


def view_of(parents: list[Ragged], move: Callable[..., Ragged]) -> Ragged:
    """The result of `move`, as a tensor that stands for the same cells as its parents."""
    view, parent = move(*parents), parents[0]
    is_whole = _shares_memory(view, parent) and _cells(view) == _cells(parent)
    view.source = ViewSource(parents, move, torch.is_grad_enabled())
    view.owns_padding = is_whole and parent.owns_padding
    return view if is_whole else view.guarded()


def _shares_memory(a: Ragged, b: Ragged) -> bool:
    return storage_of(a.data) is storage_of(b.data)


def _cells(x: Ragged) -> list[int]:
    return [x.data.numel(), *map(math.prod, x.shapes)]


def _in_range(value: float, dtype: torch.dtype) -> float:
    """The value, or for whole numbers their extreme in place of an infinity or NaN."""
    if dtype.is_floating_point or dtype.is_complex or math.isfinite(value):
        return value
    if dtype == torch.bool:
        return value != -math.inf
    return torch.iinfo(dtype).min if value == -math.inf else torch.iinfo(dtype).max


def repeated(x: Tensor, count: int, workspace: Workspace) -> Ragged:
    """One tensor for every item."""
    batch = Ragged(x.expand(count, *x.shape), [tuple(x.shape)] * count, workspace)
    batch.owns_padding = False
    return batch


def stacked(tensors: Sequence[Tensor], workspace: Workspace) -> Ragged:
    shapes, cells = [tuple(x.shape) for x in tensors], torch.cat([x.reshape(-1) for x in tensors])
    room = map(max, zip(*shapes, strict=True))
    batch = Ragged(cells.new_zeros(len(shapes), *room), shapes, workspace)
    batch.data.masked_scatter_(batch.real_cells(), cells)
    return batch


def unstacked(x: Ragged) -> list[Tensor]:
    """The cells of each item, flat and in memory of their own."""
    cells = x.data.masked_select(x.real_cells()) if x.varying else x.data.flatten()
    return [*torch.ops.aten.split_with_sizes_copy(cells, [*map(math.prod, x.shapes)])]


def chosen(slots: Sequence[tuple[Ragged, int]]) -> Ragged:
    """A batch of these items, each given as a batch and its place in it."""
    parents = [each.refreshed() for each in dict.fromkeys(batch for batch, _ in slots)]
    counts = np.cumsum([0, *[len(each.shapes) for each in parents]]).tolist()
    starts = dict(zip(parents, counts, strict=False))
    places = [starts[batch] + place for batch, place in slots]
    if len(parents) == 1 and places == [*range(counts[1])]:
        return parents[0]
    shapes = [batch.shapes[place] for batch, place in slots]
    room = tuple(map(max, zip(*shapes, strict=True)))

    def move(*batches: Ragged) -> Ragged:
        joined = torch.cat([with_room(each.data, room) for each in batches])
        return batches[0].like(joined[torch.tensor(places, device=joined.device)], shapes)

    return view_of(parents, move)


def with_room(data: Tensor, room: Shape) -> Tensor:
    """Cropped, or padded with zeros, at the end of each of its last axes."""
    extra = [new - old for new, old in zip(room[::-1], data.shape[::-1], strict=False)]
    if not any(extra):
        return data
    return torch.constant_pad_nd(data, [width for after in extra for width in (0, after)])
