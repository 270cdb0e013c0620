"""`run_batch`: makes the recordings that the items need, and hands each item its result."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from anypad._backends.torch.private import has_backward_hooks, map_leaves
from anypad.nn._clients.batching.batch import Batch, CallError
from anypad.nn._clients.batching.joint import Slot
from anypad.nn._clients.batching.ragged import Ragged, unstacked
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.recording.calls import (
    InexactError,
    Ledger,
    Recording,
    Ref,
    SizesMatterError,
    StandIn,
    TensorMemory,
    Valueless,
    without_collection,
)
from anypad.nn._model.recording.expansion import TensorLayout
from anypad.nn._model.recording.forms import key_of
from anypad.nn._model.recording.recorder import Recorder, place_in
from anypad.nn._model.recording.state import Snapshot
from anypad.nn._model.subject import check_further_arguments, check_initialised, check_model

_KEPT = (
    "a hook or the model kept it under run_batch, where one tensor stands for all the items. Have "
    "the model return it, or wrap the model in a module that does, and each item gets its own"
)


def run_batch(
    model: nn.Module,
    items: Iterable[Tensor],
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> list[Any]:
    """Return what a model gives each item alone, to rounding, from one padded batch.

    >>> model = torch.nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect", bias=False)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> items = torch.tensor([[1.0, 2, 4]]), torch.tensor([[1.0, 2, 4, 8, 16]])
    >>> [y.tolist() for y in run_batch(model, items)]
    [[[5.0, 7.0, 8.0]], [[5.0, 7.0, 14.0, 28.0, 32.0]]]

    Each item meets its boundary at its own end. Statistics, attention and recurrences see only its
    cells, and code that reads a size gets the item's own. Gradients are those of a loop over the
    items. In training, a batch norm takes its statistics over the real cells of all of them.

    Args:
        model: Any module.
        items: Tensors of one rank, dtype and device, with no batch axis. They may differ in length
            on any axes.
        args: The model's further positional arguments, as for a batch of one. All items share them.
        kwargs: Its keyword arguments, likewise.

    Returns:
        For each item, `model(item[None])`, with the batch axis taken from each tensor in it.

    Raises:
        ValueError: If an item does not fit the model, or the items differ in rank or device. The
            message names the item. Also if a result would not be exact, and then it names the
            module.
        TypeError: If an item is no tensor, or the items differ in dtype.
    """
    check_model(model)
    check_further_arguments(args, kwargs)
    given = [*items]
    for index, x in enumerate(given):
        _check_item(index, x, given[0])
    check_initialised(model)
    if not given:
        return []
    with without_collection():
        return _BatchRun(model, given, tuple(args), dict(kwargs or {})).results()


def _check_item(index: int, x: object, first: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"item {index} is a {type(x).__name__}. Convert it with torch.as_tensor")
    if x.dtype != first.dtype:
        raise TypeError(f"item {index} has dtype {x.dtype}, but item 0 has {first.dtype}")
    if x.ndim != first.ndim:
        raise ValueError(f"item {index} has {x.ndim} axes, but item 0 has {first.ndim}")
    if x.device != first.device:
        raise ValueError(f"item {index} is on {x.device}, but item 0 is on {first.device}")


class _BatchRun:
    """One call of `run_batch`."""

    def __init__(
        self,
        model: nn.Module,
        items: Sequence[Tensor],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> None:
        self._model, self._items, self._arguments = model, items, (args, kwargs)
        self._given = [*tensors_in(self._arguments), *model.parameters()]
        needs_gradient = any(x.requires_grad for x in [*items, *self._given])
        self._ledger = Ledger(items[0].device.type, needs_gradient and torch.is_grad_enabled())
        self._items_need_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in items)
        self._batch, self._start = Batch(items), Snapshot(model)
        # For each item, the values that the code has asked for.
        self._answers: list[dict[Hashable, Tensor]] = [{} for _ in items]
        self._shared: dict[Hashable, Recording] = {}  # By all that the code has read.
        self._item_of: dict[Recording, int | None] = {}  # None for one that is never carried out.
        self._unstacked: dict[Ragged, list[Tensor]] = {}
        self._sizes_matter = False  # True once the code has read a length that differs.

    def results(self) -> list[object]:
        if self._ledger.is_differentiated:
            for module in filter(has_backward_hooks, self._model.modules()):
                raise self._refusal(module, "has backward hooks, but the items share one gradient")
        try:
            recordings = self._finished()
            return [
                self._map_result(recording.result, partial(self._output, item, recording))
                for item, recording in enumerate(recordings)
            ]
        except BaseException:
            self._start.restore()
            raise
        finally:
            self._hand_over()

    def _finished(self) -> list[Recording]:
        """Records and runs in turn, until each item has reached the end of the model's code."""
        while True:
            self._unstacked = {}
            try:
                recordings = [*map(self._recording, range(len(self._items)))]
                self._batch.advance(recordings)
            except SizesMatterError:
                assert not self._sizes_matter
                self._sizes_matter = True
                continue
            except CallError as failure:
                raise self._error(failure.module, failure.cause) from failure.cause.__cause__
            questions = {
                item: each.question for item, each in enumerate(recordings) if each.question
            }
            if not questions:
                return recordings
            for item, question in questions.items():
                self._answers[item][question.name] = self._tensor(item, question.tensor).detach()

    def _recording(self, item: int) -> Recording:
        """That of an earlier item is shared, if nothing that the code has read differs."""
        answers = tuple((name, key_of(x)) for name, x in self._answers[item].items())
        layout = self._batch.layouts[item]
        key = answers, layout if self._sizes_matter else None
        if key not in self._shared:
            # If sizes turn out to matter, it still serves its own.
            self._shared[key] = self._shared[answers, layout] = self._record(item, layout)
        return self._shared[key]

    def _record(self, item: int, layout: TensorLayout) -> Recording:
        if self._item_of:
            self._start.restore()
        recorder = Recorder(self._ledger, self._answers[item], notes_sizes=not self._sizes_matter)
        # The model may change a list that it is given.
        args, kwargs = map_leaves(lambda leaf: leaf, self._arguments, torch.Size)
        self._item_of[recorder.recording] = item
        try:
            recorder.run(
                lambda x: self._model(x, *args, **kwargs),
                layout,
                needs_gradient=self._items_need_gradient,
            )
        except SizesMatterError:
            raise
        except Exception as error:
            raise self._error(recorder.blamed(error), error, item) from error
        self._check_state(recorder.recording)
        return recorder.recording

    def _check_state(self, recording: Recording) -> None:
        """Refuses to replace a buffer, or a tensor that the model has read, from the item."""
        changes = [*self._start.changes()]
        read = {id(x) for call in recording.calls for x in call.leaves} if changes else set()
        for module, new, old in changes:
            if not (isinstance(old, dict) and isinstance(new, dict)):
                continue
            for key, x in old.items():
                y = new.get(key)
                if not isinstance(y, StandIn) or y.is_constant:
                    continue
                was_read = isinstance(x, Tensor) and id(x) in read
                is_buffer = any(y is buffer for buffer in module.buffers(recurse=False))
                if was_read or (is_buffer and y.memory in self._withheld(recording)):
                    reason = f"updates {key} from the item, so each item would change the next"
                    raise self._refusal(module, reason)

    def _withheld(self, recording: Recording) -> set[TensorMemory]:
        """Those in which one item's values would pass for the values of the batch."""
        return recording.memories_with_input() if len(self._items) > 1 else set()

    def _refusal(self, module: nn.Module | None, reason: str) -> Exception:
        return self._error(module, InexactError(reason))

    def _error(
        self, module: nn.Module | None, cause: Exception, item: int | None = None
    ) -> Exception:
        place = place_in(self._model, module)
        if isinstance(cause, InexactError):
            return ValueError(f"run_batch cannot be exact: {place} {cause}")
        if item is None:
            cause.add_note(f"It arose in {place}, under run_batch.")
            return cause
        shape = tuple(self._items[item].shape)
        return ValueError(f"item {item}, of shape {shape}, fails in {place}: {cause}")

    def _tensor(self, item: int, leaf: Ref | Tensor, axis: int | None = None) -> Tensor:
        """One item's own tensor, without its batch `axis`."""
        if isinstance(leaf, Tensor):  # The model has returned one of its own.
            return leaf if axis is None else leaf.squeeze(axis)
        x = self._batch.slot(item, leaf)
        if x.batch not in self._unstacked:
            self._unstacked[x.batch] = unstacked(x.batch.refreshed())
        shape = [length for other, length in enumerate(x.layout.shape) if other != axis]
        return self._unstacked[x.batch][x.place].view(shape)

    def _output(self, item: int, recording: Recording, nth: int, x: Tensor) -> Tensor:
        leaf = recording.leaf_of(x)
        y = self._batch.value(item, leaf)
        shape = y.layout.shape if type(y) is Slot else tuple(y.shape)
        if 1 not in shape:
            return self._tensor(item, leaf)
        return self._tensor(item, leaf, 0 if shape[0] == 1 else self._batch_axes[nth])

    @cached_property
    def _batch_axes(self) -> list[int | None]:
        """For each output, the axis that would have length 2 in a batch of two."""
        end = Snapshot(self._model)
        for_one, for_two = self._output_shapes(1), self._output_shapes(2)
        end.restore()
        lengths = [[*zip(a, b, strict=False)] for a, b in zip(for_one, for_two, strict=True)]
        return [pairs.index((1, 2)) if (1, 2) in pairs else None for pairs in lengths]

    def _output_shapes(self, count: int) -> list[torch.Size]:
        """Those for a batch of so many copies of the first item."""
        layout = self._batch.layouts[0]
        try:
            recording = self._record(0, layout.dense((count, *layout.shape[1:])))
        except ValueError as error:
            reason = "returns a tensor whose batch axis cannot be found. Put that axis first"
            raise self._refusal(None, reason) from error
        self._item_of[recording] = None
        shapes: list[torch.Size] = []
        self._map_result(recording.result, lambda _, x: shapes.append(x.shape))
        return shapes

    @cached_property
    def _uncopied(self) -> dict[int, object]:
        """A memo for `deepcopy`, so that a result keeps the model's and the caller's objects."""
        return {id(x): x for x in [*self._given, *self._model.modules()]}

    def _map_result(self, result: object, change: Callable[[int, Tensor], object]) -> object:
        """A copy of a result, of any type, with each tensor changed. They are numbered in order."""
        numbers = itertools.count()

        def on_leaf(leaf: object) -> object:
            if isinstance(leaf, Tensor):
                return change(next(numbers), leaf)
            if leaf is None:
                return None
            memo: dict[Any, object] = {**self._uncopied, StandIn: on_leaf}
            return copy.deepcopy(leaf, memo)

        return map_leaves(on_leaf, result, torch.Size)

    def _hand_over(self) -> None:
        for recording in self._item_of:
            recording.result = None
        for recording, item in self._item_of.items():
            if recording.alive:
                recording.hand_over(_KEPT, partial(self._kept, item, self._withheld(recording)))
        for change in self._start.changes():
            for x in tensors_in(change.container):
                if isinstance(x, Valueless):
                    x.is_attribute = True

    def _kept(self, item: int | None, withheld: set[TensorMemory], x: StandIn) -> Tensor | None:
        if item is None or x.memory in withheld or not self._batch.has(item, x.ref):
            return None
        return self._tensor(item, x.ref)
