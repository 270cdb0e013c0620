"""One operation for several items, and the way to call PyTorch's function on all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anypad._types import Shape
from anypad.nn._clients.batching.moves import moved, reshaped
from anypad.nn._clients.batching.ragged import Ragged, Workspace, chosen, repeated, stacked, view_of
from anypad.nn._model.items import Same
from anypad.nn._model.recording.expansion import Operation, TensorLayout, out_of_place
from anypad.nn._model.recording.forms import call_with, tensors_among


class UnlikeArgumentsError(Exception):
    """The items' arguments differ in a way that one call cannot follow."""


class Slot(NamedTuple):
    """One item's tensor. One that does not depend on the item is instead a plain tensor."""

    batch: Ragged
    place: int
    layout: TensorLayout


def gathered(values: Sequence[Slot | Tensor], workspace: Workspace) -> Ragged | Tensor:
    """The tensor that these items share, or else a batch of theirs."""
    first = values[0]
    if isinstance(first, Tensor) and all(x is first for x in values):
        return first
    plain, slots = {id(x): x for x in values if isinstance(x, Tensor)}, {}
    if plain:
        batch = stacked([*plain.values()], workspace).guarded()
        slots = {key: (batch, place) for place, key in enumerate(plain)}
    return chosen([(x.batch, x.place) if type(x) is Slot else slots[id(x)] for x in values])


@dataclass
class Joint:
    """One operation, for all the items that make it."""

    operations: list[Operation]  # That of each item.
    leaves: list[Any]  # The first one's, with each tensor shared or a `Ragged`.
    shapes: list[list[Shape]]  # For each output, that of each item.
    workspace: Workspace
    is_alike: bool  # True if the items differ only in their tensors.

    @property
    def first(self) -> Operation:
        return self.operations[0]

    def check_alike(self, *but: str) -> None:
        """Raises an error if the items differ in an argument that is not named here."""
        if not self.is_alike:
            settings = [each.named_settings | dict.fromkeys(but) for each in self.operations]
            if not but or any(each != settings[0] for each in settings):
                raise UnlikeArgumentsError

    def operand(self, blank: Tensor) -> Ragged | Tensor:
        """The operand that a tensor in the first item's description stands for."""
        operand: Ragged | Tensor = self.leaves[self.first.place_of(blank)]
        return operand

    def ragged(self, blank: Tensor) -> Ragged:
        """The same, with a slot for each item even if they share it."""
        return self.batch(self.operand(blank))

    def batch(self, x: Ragged | Tensor) -> Ragged:
        return x if isinstance(x, Ragged) else repeated(x, len(self.operations), self.workspace)

    def broadcast(self, operand: Ragged | Tensor, shapes: Sequence[Shape]) -> Ragged:
        """An operand with the rank of these shapes. Its gradient is summed over no padding."""
        x = self.batch(operand)
        if x.shapes == shapes:
            return x
        shift = len(shapes[0]) - len(x.room)
        is_ambiguous = any(1 in x.lengths[axis] for axis in x.varying)
        if is_ambiguous or (x.data.requires_grad and torch.is_grad_enabled()):
            items = tuple(Same(axis + shift) for axis in range(len(x.room)))
            return view_of([x], partial(moved, items=[items] * len(shapes), shapes=shapes))
        return view_of([x], partial(reshaped, shapes=[(1,) * shift + own for own in x.shapes]))

    def result(self, data: Tensor, nth: int = 0) -> Ragged:
        return Ragged(data.to(self.first.made[nth].layout.dtype), self.shapes[nth], self.workspace)

    def results(self, outputs: Sequence[Tensor]) -> list[Ragged]:
        return [self.result(data, nth) for nth, data in enumerate(outputs)]

    def replace(self, blank: Tensor, operand: Ragged | Tensor) -> None:
        self.leaves[self.first.place_of(blank)] = operand

    def run(self, *leaves: object) -> list[Tensor]:
        """Calls PyTorch's function, or its twin that does not work in place."""
        # `vmap` would run most operations that work in place on one slot at a time.
        function = out_of_place(self.first.function) if self.first.is_write else self.first.function
        return tensors_among(call_with(function, self.first.form, leaves))

    def folded(self) -> list[Tensor]:
        """Runs it with the items end to end along their first axis, which it only carries along."""
        leaves = [x.data.flatten(0, 1) if isinstance(x, Ragged) else x for x in self.leaves]
        rows = len(self.operations), max(shape[0] for shape in self.shapes[0])
        return [y.unflatten(0, rows) for y in self.run(*leaves)]

    def packed(self, x: Ragged) -> list[Tensor]:
        """Runs it on the real rows of its one batch, whose items differ only in their number."""
        is_real = (np.arange(x.room[0]) < np.array(x.lengths[0])[:, None]).ravel()
        rows = torch.from_numpy(is_real.nonzero()[0]).to(x.data.device)
        # A row of padding gets the result of the last real row before it.
        places = torch.from_numpy(np.maximum(is_real.cumsum() - 1, 0)).to(x.data.device)
        real_rows = x.data.flatten(0, 1).index_select(0, rows)
        outputs = self.run(*[real_rows if each is x else each for each in self.leaves])
        return [y.index_select(0, places).unflatten(0, x.data.shape[:2]) for y in outputs]

    def mapped(self, run: Callable[..., list[Tensor]] | None = None, *more: Ragged) -> list[Tensor]:
        """Runs it on each slot, as though the whole slot were the item.

        Another function may `run` in its place. That gets the slots of `more` before the leaves.
        """
        leaves = [*more, *self.leaves]
        places = [place for place, x in enumerate(leaves) if isinstance(x, Ragged)]

        def on_one_slot(*slots: Tensor) -> list[Tensor]:
            given = dict(zip(places, slots, strict=True))
            return (run or self.run)(*[given.get(place, x) for place, x in enumerate(leaves)])

        batches = [leaves[place].data for place in places]
        return [*torch.vmap(on_one_slot, randomness="different")(*batches)]
