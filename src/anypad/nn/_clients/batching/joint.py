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
from anypad.nn._model.recording.expansion import Layout, Operation, out_of_place
from anypad.nn._model.recording.forms import call, flatten


class UnlikeError(Exception):
    """The items' arguments differ in a way that one call cannot follow."""


class Slot(NamedTuple):
    """One item's tensor. One that does not depend on the item is instead a plain tensor."""

    batch: Ragged
    place: int
    layout: Layout


def gathered(values: Sequence[Any], workspace: Workspace) -> Any:
    """The tensor that these items share, or else a batch of theirs."""
    if all(isinstance(x, Tensor) and x is values[0] for x in values):
        return values[0]
    plain = {id(x): x for x in values if isinstance(x, Tensor)}
    batch = stacked([*plain.values()], workspace).guarded() if plain else None
    places = {key: place for place, key in enumerate(plain)}
    return chosen([x[:2] if type(x) is Slot else (batch, places[id(x)]) for x in values])  # type: ignore[misc]


@dataclass
class Joint:
    operations: list[Operation]  # That of each item.
    leaves: list[Any]  # The first one's, with each tensor shared or a `Ragged`.
    shapes: list[list[Shape]]  # For each output, that of each item.
    workspace: Workspace
    is_alike: bool  # True if the items differ only in their tensors.

    @property
    def first(self) -> Operation:
        return self.operations[0]

    def check_alike(self, *but: str) -> None:
        """Raises `UnlikeError` if the items differ in an argument that is not named here."""
        if not self.is_alike:
            settings = [each.named_settings | dict.fromkeys(but) for each in self.operations]
            if not but or any(each != settings[0] for each in settings):
                raise UnlikeError

    def operand(self, blank: Tensor) -> Any:
        """The operand that a tensor in the first item's description stands for."""
        return self.leaves[self.first.place_of(blank)]

    def batch(self, x: Any) -> Ragged:
        return x if isinstance(x, Ragged) else repeated(x, len(self.operations), self.workspace)

    def broadcast(self, operand: Any, shapes: Sequence[Shape]) -> Ragged:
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

    def replace(self, blank: Tensor, operand: Any) -> None:
        self.leaves[self.first.place_of(blank)] = operand

    def run(self, *leaves: Any) -> list[Tensor]:
        returned: list[Any] = []
        # `vmap` would run most operations that work in place on one slot at a time.
        function = out_of_place(self.first.function) if self.first.is_write else self.first.function
        flatten(call(function, self.first.form, leaves), returned)
        return [y for y in returned if isinstance(y, Tensor)]

    def folded(self) -> list[Tensor]:
        """Runs it with the items end to end along their first axis, which it only carries along."""
        leaves = [x.data.flatten(0, 1) if isinstance(x, Ragged) else x for x in self.leaves]
        rows = len(self.operations), max(shape[0] for shape in self.shapes[0])
        return [y.unflatten(0, rows) for y in self.run(*leaves)]

    def packed(self, x: Ragged) -> list[Tensor]:
        """Runs it on the real rows of its one batch, whose items differ only in their number."""
        is_real = (np.arange(x.room[0]) < np.array(x.lengths[0])[:, None]).ravel()
        rows, places = (
            torch.from_numpy(each).to(x.data.device)
            for each in (is_real.nonzero()[0], np.maximum(is_real.cumsum() - 1, 0))
        )
        outputs = self.run(
            *[
                x.data.flatten(0, 1).index_select(0, rows) if each is x else each
                for each in self.leaves
            ]
        )
        return [y.index_select(0, places).unflatten(0, x.data.shape[:2]) for y in outputs]

    def mapped(self, run: Callable[..., Any] | None = None, *more: Ragged) -> list[Tensor]:
        """Runs it on each slot, as though the whole slot were the item."""
        leaves = [*more, *self.leaves]
        places = [place for place, x in enumerate(leaves) if isinstance(x, Ragged)]

        def on_one_slot(*slots: Tensor) -> Any:
            given = dict(zip(places, slots, strict=True))
            return (run or self.run)(*[given.get(place, x) for place, x in enumerate(leaves)])

        batches = [leaves[place].data for place in places]
        return [*torch.vmap(on_one_slot, randomness="different")(*batches)]
