"""Records the programs that a batch needs, has them run, and hands each item its result."""

import contextlib
import copy
import gc
import operator
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anypad._backends.torch.private import called_module, map_leaves
from anypad.nn._batching.batch import Batch, SizesMatterError, StepError
from anypad.nn._batching.expansion import Layout
from anypad.nn._batching.forms import key_of
from anypad.nn._batching.joint import InexactError, Slot
from anypad.nn._batching.program import Ledger, Program, StandIn
from anypad.nn._batching.ragged import Ragged, unstacked
from anypad.nn._batching.recording import Recorder
from anypad.nn._layer import label
from anypad.nn._model.graph import tensors_in


class _Snapshot:
    """What a run may change in Python: the attributes of modules, and the random state."""

    def __init__(self, model: nn.Module) -> None:
        held = [x for module in model.modules() for x in (vars(module), *vars(module).values())]
        self._containers = [x for x in held if isinstance(x, (dict, list))]
        self._copies = [{**x} if isinstance(x, dict) else [*x] for x in self._containers]
        self._entries = _entries(self._containers)
        self._random = random.getstate(), np.random.get_state()

    def has_changed(self) -> bool:
        return _differ(_entries(self._containers), self._entries)

    def restore(self) -> None:
        for container, old in (
            zip(self._containers, self._copies, strict=True) if self.has_changed() else ()
        ):
            if _differ(_entries([container]), _entries([old])):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(old)
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])


def _entries(containers: list[Any]) -> list[Any]:
    full = [*filter(None, containers)]
    return [*chain(*full, *[x.values() for x in full if isinstance(x, dict)])]


def _differ(a: list[Any], b: list[Any]) -> bool:
    return len(a) != len(b) or any(map(operator.is_not, a, b))


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Programs are many small objects in no cycle. Each batch would set off a full collection."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class BatchRun:
    def __init__(self, model: nn.Module, items: Sequence[Tensor], arguments: Any) -> None:
        self._model, self._items, self._arguments = model, items, arguments
        tensors = [*items, *tensors_in(arguments), *model.parameters()]
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        self._ledger = Ledger(items[0].device.type, is_differentiated)
        self._batch, self._start = Batch(items), _Snapshot(model)
        self._answers: list[dict[Any, Tensor]] = [{} for _ in items]  # What its code has asked for.
        self._programs: dict[Any, tuple[Program, int]] = {}  # Each with the item that it is of.
        self._recorded: list[Program] = []
        self._cells: dict[Ragged, list[Tensor]] = {}
        self._sizes_matter = False

    def results(self) -> list[Any]:
        try:
            programs = self._finished()
            results = [
                self._result(item, program, programs) for item, program in enumerate(programs)
            ]
        except BaseException:
            self._start.restore()
            self._hand_over(is_complete=False)
            raise
        self._hand_over(is_complete=True)
        return results

    def _finished(self) -> list[Program]:
        while True:
            programs = [*map(self._program, range(len(self._items)))]
            self._cells = {}
            try:
                self._batch.advance(programs)
            except SizesMatterError:
                assert not self._sizes_matter
                self._sizes_matter = True
                continue
            except StepError as failure:
                raise self._error(
                    failure.module, failure.item, failure.__cause__
                ) from failure.__cause__
            questions = {item: each.question for item, each in enumerate(programs) if each.question}
            if not questions:
                return programs
            for item, (name, ref) in questions.items():
                self._answers[item][name] = self._tensor(item, ref).detach()

    def _program(self, item: int) -> Program:
        """One that an earlier item has is shared, if nothing that the code reads differs."""
        told = tuple((name, key_of(x)) for name, x in self._answers[item].items())
        layout = self._batch.layouts[item]
        found = self._programs.get((told, layout)) or (
            None if self._sizes_matter else self._programs.get((told, None))
        )
        if found is None:
            found = self._programs[told, layout] = self._programs[told, None] = (
                self._record(item, layout),
                item,
            )
        return found[0]

    def _record(self, item: int, layout: Layout) -> Program:
        if self._recorded:
            self._start.restore()
        recorder = Recorder(self._ledger, self._answers[item], notes_sizes=not self._sizes_matter)
        args, kwargs = map_leaves(lambda leaf: leaf, self._arguments)  # It may change a list.
        self._recorded.append(recorder.program)
        try:
            recorder.run(lambda x: self._model(x, *args, **kwargs), layout)
        except Exception as error:
            modules = [called_module(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
            module = next((m for m in [recorder.culprit, *modules[::-1]] if m is not None), None)
            raise self._error(module, item, error) from error
        for module in self._model.modules() if self._start.has_changed() else ():
            if any(
                isinstance(x, StandIn) and not x.memory.is_constant for x in module.buffers(False)
            ):
                reason = "sets a buffer from the item, so each item would change the next"
                raise self._error(module, item, InexactError(reason))
        return recorder.program

    def _error(self, module: nn.Module | None, item: int | None, cause: Any) -> Exception:
        names = {id(each): name for name, each in self._model.named_modules()}
        place = label(names.get(id(module), ""), self._model if module is None else module)
        if isinstance(cause, InexactError):
            return ValueError(f"run_batch cannot be exact: {place} {cause}")
        if item is None:
            cause.add_note(f"It arose in {place}, under run_batch.")
            return cause  # type: ignore[no-any-return]
        return ValueError(
            f"item {item}, of shape {tuple(self._items[item].shape)}, fails in {place}: {cause}"
        )

    def _tensor(self, item: int, leaf: Any, axis: int | None = None) -> Tensor:
        """One item's own tensor, without its batch `axis`."""
        x = self._batch.value(item, leaf.ref if isinstance(leaf, StandIn) else leaf)
        if type(x) is not Slot:
            x = x.clone() if isinstance(leaf, StandIn) else x  # All the items share it.
            return x if axis is None else x.squeeze(axis)  # type: ignore[no-any-return]
        if x.batch not in self._cells:
            self._cells[x.batch] = unstacked(x.batch.refreshed())
        return self._cells[x.batch][x.place].view(
            [n for a, n in enumerate(x.layout.shape) if a != axis]
        )

    def _result(self, item: int, program: Program, programs: list[Program]) -> Any:
        def change(nth: int, x: Tensor) -> Tensor:
            x = x.evaluated() if isinstance(x, StandIn) and x.program is not program else x
            y = self._batch.value(item, x.ref if isinstance(x, StandIn) else x)
            shape = y.layout.shape if type(y) is Slot else tuple(y.shape)
            axis = 0 if shape[:1] == (1,) else self._batch_axis(nth) if 1 in shape else None
            return self._tensor(item, x, axis)

        return _with_tensors(program.result, change)

    def _batch_axis(self, nth: int) -> int | None:
        """The axis of an output that would have length 2 in a batch of two."""
        if not hasattr(self, "_shapes"):
            end, layout, self._shapes = _Snapshot(self._model), self._batch.layouts[0], list[Any]()
            for count in (1, 2):
                shapes: list[Any] = []
                result = self._record(0, layout.dense((count, *layout.shape[1:]))).result
                _with_tensors(result, lambda _, x, shapes=shapes: shapes.append(x.shape) or x)  # type: ignore[misc]
                self._shapes.append(shapes)
            end.restore()
        one, two = (shapes[nth] for shapes in self._shapes)
        if len(one) != len(two):
            return None
        return next(
            (axis for axis, pair in enumerate(zip(one, two, strict=True)) if pair == (1, 2)), None
        )

    def _hand_over(self, *, is_complete: bool) -> None:
        """Turns each stand-in that the model or a hook has kept into a real tensor."""
        items = dict(self._programs.values())
        for program in self._recorded:
            program.result = None
        for program in self._recorded:
            kept = [x for ref in [*program.alive.values()] if (x := ref()) is not None]
            program.alive.clear()
            for x in kept:
                try:
                    real = self._tensor(items[program], x)
                except KeyError:
                    real = x.evaluated() if x.memory.is_constant else x.blank.on_meta()
                with contextlib.suppress(RuntimeError):  # Then it raises an error where it is used.
                    torch.utils.swap_tensors(x, real[...])


def _with_tensors(result: Any, change: Callable[[int, Tensor], Tensor]) -> Any:
    """A copy of a result, of any type, with each tensor changed. They are numbered in order."""
    count = 0

    def changed(x: Tensor) -> Tensor:
        nonlocal count
        count += 1
        return change(count - 1, x)

    def on_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return changed(leaf)
        memo: dict[Any, Any] = {StandIn: changed}
        return copy.deepcopy(leaf, memo)

    return map_leaves(on_leaf, result)
