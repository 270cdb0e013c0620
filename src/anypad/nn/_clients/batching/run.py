"""Records the programs that a batch needs, has them run, and hands each item its result."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from anypad._backends.torch.private import has_backward_hooks, map_leaves
from anypad.nn._clients.batching.batch import Batch, StepError
from anypad.nn._clients.batching.joint import Slot
from anypad.nn._clients.batching.ragged import Ragged, unstacked
from anypad.nn._layers.base import label
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.recording.expansion import Layout
from anypad.nn._model.recording.forms import key_of
from anypad.nn._model.recording.program import (
    InexactError,
    Ledger,
    Memory,
    Recording,
    SizesMatterError,
    StandIn,
    Valueless,
    without_collection,
)
from anypad.nn._model.recording.recorder import Recorder
from anypad.nn._model.recording.state import Snapshot
from anypad.nn._model.subject import check_further_arguments, check_initialised, check_model

_KEPT = (
    "a hook or the model kept it under run_batch, where one tensor stands for all the items. Have "
    "the model return it, or wrap the model in a module that does, and each item gets its own"
)


class BatchRun:
    def __init__(self, model: nn.Module, items: Sequence[Tensor], arguments: Any) -> None:
        self._model, self._items, self._arguments = model, items, arguments
        self._given = [*tensors_in(arguments), *model.parameters()]
        needs_gradient = any(x.requires_grad for x in [*items, *self._given])
        self._ledger = Ledger(items[0].device.type, needs_gradient and torch.is_grad_enabled())
        self._items_need_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in items)
        self._batch, self._start = Batch(items), Snapshot(model)
        self._answers: list[dict[Any, Tensor]] = [{} for _ in items]  # What its code has asked for.
        self._programs: dict[Any, Recording] = {}
        self._recorded: dict[Recording, int] = {}  # Each with the item that it is of.
        self._cells: dict[Ragged, list[Tensor]] = {}
        self._sizes_matter = False

    def results(self) -> list[Any]:
        for module in self._model.modules() if self._ledger.is_differentiated else ():
            if has_backward_hooks(module):
                raise self._error(
                    module, InexactError("has backward hooks, but the items share one gradient")
                )
        try:
            programs = self._finished()
            return [
                self._changed(program.result, partial(self._output, item, program))
                for item, program in enumerate(programs)
            ]
        except BaseException:
            self._start.restore()
            raise
        finally:
            self._hand_over()

    def _finished(self) -> list[Recording]:
        while True:
            self._cells = {}
            try:
                programs = [*map(self._program, range(len(self._items)))]
                self._batch.advance(programs)
            except SizesMatterError:
                assert not self._sizes_matter
                self._sizes_matter = True
                continue
            except StepError as failure:
                raise self._error(failure.module, failure.cause) from failure.cause.__cause__
            questions = {item: each.question for item, each in enumerate(programs) if each.question}
            if not questions:
                return programs
            for item, (name, ref) in questions.items():
                self._answers[item][name] = self._tensor(item, ref).detach()

    def _program(self, item: int) -> Recording:
        """That of an earlier item is shared, if nothing that the code has read differs."""
        told = tuple((name, key_of(x)) for name, x in self._answers[item].items())
        layout = self._batch.layouts[item]
        found = self._programs.get((told, layout if self._sizes_matter else None))
        if found is None:
            found = self._programs[told, layout] = self._record(item, layout)
        return self._programs.setdefault((told, None), found) if not self._sizes_matter else found

    def _record(self, item: int, layout: Layout) -> Recording:
        if self._recorded:
            self._start.restore()
        recorder = Recorder(self._ledger, self._answers[item], notes_sizes=not self._sizes_matter)
        # The model may change a list that it is given.
        args, kwargs = map_leaves(lambda leaf: leaf, self._arguments, torch.Size)
        self._recorded[recorder.program] = item
        try:
            recorder.run(
                lambda x: self._model(x, *args, **kwargs), layout, self._items_need_gradient
            )
        except SizesMatterError:
            raise
        except Exception as error:
            raise self._error(recorder.blamed(error), error, item) from error
        self._check_state(recorder.program)
        return recorder.program

    def _check_state(self, program: Recording) -> None:
        """Refuses to replace a buffer, or a tensor that the model has read, from the item."""
        changes = [*self._start.changes()]
        read = {id(x) for step in program.steps for x in step.leaves} if changes else set()
        for module, new, old in changes:
            for key, x in old.items() if isinstance(old, dict) else ():
                y = new.get(key)
                if not isinstance(y, StandIn) or y.is_constant:
                    continue
                is_buffer = any(y is buffer for buffer in module.buffers(recurse=False))
                is_saved = is_buffer and len(self._items) > 1
                was_read = isinstance(x, Tensor) and id(x) in read
                if was_read or (is_saved and y.memory in program.memories_with_input()):
                    reason = f"updates {key} from the item, so each item would change the next"
                    raise self._error(module, InexactError(reason))

    def _error(
        self, module: nn.Module | None, cause: Exception, item: int | None = None
    ) -> Exception:
        names = {id(each): name for name, each in self._model.named_modules()}
        place = label(names.get(id(module), ""), self._model if module is None else module)
        if isinstance(cause, InexactError):
            return ValueError(f"run_batch cannot be exact: {place} {cause}")
        if item is None:
            cause.add_note(f"It arose in {place}, under run_batch.")
            return cause
        shape = tuple(self._items[item].shape)
        return ValueError(f"item {item}, of shape {shape}, fails in {place}: {cause}")

    def _tensor(self, item: int, leaf: Any, axis: int | None = None) -> Tensor:
        """One item's own tensor, without its batch `axis`."""
        if isinstance(leaf, Tensor):  # The model has returned one of its own.
            return leaf if axis is None else leaf.squeeze(axis)
        x = self._batch.slot(item, leaf)
        if x.batch not in self._cells:
            self._cells[x.batch] = unstacked(x.batch.refreshed())
        shape = [length for other, length in enumerate(x.layout.shape) if other != axis]
        return self._cells[x.batch][x.place].view(shape)

    def _output(self, item: int, program: Recording, nth: int, x: Tensor) -> Tensor:
        leaf = program.leaf_of(x)
        y = self._batch.value(item, leaf)
        shape = y.layout.shape if type(y) is Slot else tuple(y.shape)
        axis = 0 if shape[:1] == (1,) else self._batch_axes[nth] if 1 in shape else None
        return self._tensor(item, leaf, axis)

    @cached_property
    def _batch_axes(self) -> list[int | None]:
        """For each output, the axis that would have length 2 in a batch of two."""
        end, layout, outputs = Snapshot(self._model), self._batch.layouts[0], list[list[Tensor]]()
        for count in (1, 2):
            outputs.append([])
            try:
                program = self._record(0, layout.dense((count, *layout.shape[1:])))
            except ValueError as error:
                reason = "returns a tensor whose batch axis cannot be found. Put that axis first"
                raise self._error(None, InexactError(reason)) from error
            self._recorded[program] = -1
            self._changed(program.result, lambda _, x: outputs[-1].append(x))
        end.restore()
        lengths = [[*zip(a.shape, b.shape, strict=False)] for a, b in zip(*outputs, strict=True)]
        return [pairs.index((1, 2)) if (1, 2) in pairs else None for pairs in lengths]

    @cached_property
    def _uncopied(self) -> dict[Any, Any]:
        """A memo for `deepcopy`, so that a result keeps the model's and the caller's objects."""
        return {id(x): x for x in [*self._given, *self._model.modules()]}

    def _changed(self, result: Any, change: Callable[[int, Tensor], Any]) -> Any:
        """A copy of a result, of any type, with each tensor changed. They are numbered in order."""
        numbers = itertools.count()

        def on_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return change(next(numbers), leaf)
            if leaf is None:
                return None
            memo: dict[Any, Any] = {**self._uncopied, StandIn: on_leaf}
            return copy.deepcopy(leaf, memo)

        return map_leaves(on_leaf, result, torch.Size)

    def _hand_over(self) -> None:
        for program in self._recorded:
            program.result = None
        for program, item in self._recorded.items():
            if program.alive:
                # With several items, one item's values would pass for those of the batch.
                withheld = program.memories_with_input() if len(self._items) > 1 else set()
                program.hand_over(_KEPT, partial(self._kept, item, withheld))
        for _, container, _ in self._start.changes():
            for x in tensors_in(container):
                if isinstance(x, Valueless):
                    x.is_attribute = True

    def _kept(self, item: int, withheld: set[Memory], x: StandIn) -> Tensor | None:
        if item < 0 or x.memory in withheld or not self._batch.has(item, x.ref):
            return None
        return self._tensor(item, x.ref)


def run_batch(
    model: nn.Module,
    items: Iterable[torch.Tensor],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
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
    with without_collection():
        return BatchRun(model, given, (tuple(args), dict(kwargs or {}))).results() if given else []


def _check_item(index: int, x: Any, first: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"item {index} is a {type(x).__name__}. Convert it with torch.as_tensor")
    if x.dtype != first.dtype:
        raise TypeError(f"item {index} has dtype {x.dtype}, but item 0 has {first.dtype}")
    if x.ndim != first.ndim:
        raise ValueError(f"item {index} has {x.ndim} axes, but item 0 has {first.ndim}")
    if x.device != first.device:
        raise ValueError(f"item {index} is on {x.device}, but item 0 is on {first.device}")
