"""The tensors of all the items, and the loop that takes them through their programs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anypad._backends.torch.private import BATCH_NORM, base_of
from anypad._types import Shape
from anypad.nn._clients.batching.joint import Joint, Slot, gathered
from anypad.nn._clients.batching.merging import rounds
from anypad.nn._clients.batching.operations import carry_out
from anypad.nn._clients.batching.ragged import Ragged, Workspace, repeated, stacked, view_of
from anypad.nn._clients.batching.steps import Row, are_equal, blanks_of, run_expanded
from anypad.nn._model.graph import storage_of
from anypad.nn._model.operations import is_random
from anypad.nn._model.recording.expansion import Expansion, Local, layout_of
from anypad.nn._model.recording.predicting import expand, layout_after
from anypad.nn._model.recording.program import (
    INPUT,
    InexactError,
    RecordedCall,
    Recording,
    Ref,
    SizeRead,
    SizesMatterError,
)


class StepError(Exception):
    def __init__(self, module: nn.Module | None, cause: Exception) -> None:
        self.module, self.cause = module, cause


class Batch:
    def __init__(self, items: Sequence[Tensor]) -> None:
        self._workspace = Workspace(len(items), items[0].device.type)
        data = stacked(items, self._workspace).data[:, None]
        x = Ragged(data, [(1, *item.shape) for item in items], self._workspace)
        self.layouts = [layout_of(items[0]).dense(shape) for shape in x.shapes]
        self._values: list[dict[Ref, Any]] = [
            {INPUT: Slot(x, *each)} for each in enumerate(self.layouts)
        ]
        self._shapes: list[dict[Ref, Shape]] = [{INPUT: shape} for shape in x.shapes]
        self._done: list[dict[int, RecordedCall]] = [{} for _ in items]
        # For memory that the items shared until one wrote to it: their copies, and views of those.
        self._copies, self._has_copies = WeakIdKeyDictionary(), False
        self._layouts: dict[Any, list[Any]] = {}  # What a template has made of a batch.
        self._repeated: dict[Tensor, Ragged] = {}

    def has(self, item: int, ref: Ref) -> bool:
        return ref in self._values[item]

    def value(self, item: int, leaf: Any) -> Any:
        """A `Slot` or a shared tensor for a leaf that names one. Any other leaf is itself."""
        x: Any = self._values[item].get(leaf) if type(leaf) is Ref else leaf
        if x is None and leaf is not None:
            raise InexactError("uses a tensor that a kernel makes for its own backward pass")
        is_suspect = self._has_copies and isinstance(x, Tensor)
        if is_suspect and x.requires_grad in self._copies.get(storage_of(x), ()):
            return Slot(self._in_copies(x), item, layout_of(x))
        return x

    def slot(self, item: int, ref: Ref) -> Slot:
        """The same, but each item has cells of its own."""
        if type(x := self.value(item, ref)) is Slot:
            return x
        if x not in self._repeated:
            self._repeated[x] = repeated(x, len(self._values), self._workspace)
        return Slot(self._repeated[x], item, layout_of(x))

    def advance(self, programs: Sequence[Recording]) -> None:
        """Runs each item's program to its end, from where that item stands."""
        pending = [*map(self._pending, programs, self._done)]
        for places in rounds([[step.key for step in steps] for steps in pending]):
            steps = {item: pending[item][place] for item, place in places.items()}
            for item, step in steps.items():
                self._check(item, step.size_reads)
            for item, step in steps.items():
                for ref in step.dropped:
                    self._values[item].pop(ref, None)
            self._run(programs, steps)
        for item, program in enumerate(programs):
            self._check(item, program.size_reads)

    def _pending(self, program: Recording, done: dict[int, RecordedCall]) -> list[RecordedCall]:
        names = {step.name for step in program.steps}
        for step in done.values():
            if not (step.is_constant or step.name in names):
                reason = "does something else when its code runs again, as it must for each size"
                raise StepError(step.module, InexactError(reason))
        return [step for step in program.steps if step.name not in done]

    def _check(self, item: int, reads: list[SizeRead]) -> None:
        for ref, lengths in reads:
            if any(self._shapes[item][ref][axis] != length for axis, length in lengths.items()):
                raise SizesMatterError

    def _run(self, programs: Sequence[Recording], steps: dict[int, RecordedCall]) -> None:
        first = next(iter(steps.values()))
        try:
            with first.context.entered(self._workspace.device_type):
                results = self._at_once(steps, first) or self._results(programs, steps, first)
        except SizesMatterError:
            raise
        except Exception as error:
            raise StepError(first.module, error) from None
        for (item, step), row in zip(steps.items(), results, strict=True):
            self._done[item][step.name] = step
            for nth, y in [each for each in enumerate(row) if each[1] is not None]:
                ref = Ref(step.name, nth)
                self._values[item][ref] = y
                self._shapes[item][ref] = y.layout.shape if type(y) is Slot else y.shape

    def _rows(self, steps: dict[int, RecordedCall]) -> list[Row]:
        return [[self.value(item, x) for x in step.leaves] for item, step in steps.items()]

    def _at_once(self, steps: dict[int, RecordedCall], step: RecordedCall) -> list[Row] | None:
        """The results of the commonest steps, with little work for each item. None for others."""
        operation, x = step.expansion.template, step.leaves[0] if step.leaves else None
        if operation is None or type(x) is not Ref or self._has_copies:
            return None
        if any(each.name != step.name for each in steps.values()):
            return None
        refs = [leaf for leaf in step.leaves if type(leaf) is Ref]
        columns = {ref: [self.value(item, ref) for item in steps] for ref in refs}
        if not all(type(each) is Slot for column in columns.values() for each in column):
            return None
        given = [tuple([slot.layout for slot in column]) for column in columns.values()]
        # A pointwise operation may have other operands of its shape, and any other has weights.
        has_weights = any(isinstance(leaf, Tensor) and leaf.ndim for leaf in step.leaves)
        if len({*given}) > 1 or (len(refs) > 1 if step.expansion.whole else has_weights):
            return None
        if (layouts := self._layouts.get((operation, given[0]))) is None:
            layouts = [layout_after(step.expansion, each) for each in given[0]]
            self._layouts[operation, given[0]] = layouts
        if None in layouts:
            return None
        batches = {ref: gathered(column, self._workspace) for ref, column in columns.items()}
        tensors = [
            batches[t] if type(t) is Ref else t for t in step.leaves if isinstance(t, (Ref, Tensor))
        ]
        leaves = [
            tensors[each.number] if type(each) is Local else each for each in operation.leaves
        ]
        shapes = [[each.shape for each in layouts]]
        self._workspace.is_batch_norm = _is_batch_norm(step)
        (y,) = carry_out(Joint([operation] * len(steps), leaves, shapes, self._workspace, True))
        return [[] if operation.is_write else [Slot(y, *each)] for each in enumerate(layouts)]

    def _results(
        self, programs: Sequence[Recording], steps: dict[int, RecordedCall], first: RecordedCall
    ) -> list[Row]:
        program, rows = programs[next(iter(steps))], self._rows(steps)
        written = first.expansion.written
        is_kept = any(first.memories[number].is_kept for number in written)
        # Each item draws its own noise. But a single number, which may skip a layer, is for all.
        is_noise = is_random(first.function) and first.name not in program.ledger.draws
        is_noise = is_noise and any(
            is_random(part.function) and part.made[0].layout.shape
            for part in first.expansion.operations
        )
        is_for_all = is_kept or not (is_noise or (written and len(steps) < len(self._values)))
        if is_for_all and are_equal(rows):
            self._workspace.writes += bool(written)
            return [program.run(first, rows[0])] * len(rows)
        if is_kept:
            raise InexactError(
                "writes to a tensor that it keeps, so each item would change the next"
            )
        expansions = [
            step.expansion
            if programs[item].input == self.layouts[item]
            else self._expansion(step, row)
            for (item, step), row in zip(steps.items(), rows, strict=True)
        ]
        if any(each.reached for each in expansions):
            for step, expansion, row in zip(steps.values(), expansions, rows, strict=True):
                self._copy_shared(step, expansion, row)
            rows = self._rows(steps) if self._has_copies else rows
        self._workspace.is_batch_norm = _is_batch_norm(first)
        return run_expanded(expansions, rows, self._workspace)

    def _expansion(self, step: RecordedCall, row: Row) -> Expansion:
        """That of a step which was recorded for another size."""
        try:
            expansion = expand(step.function, step.form, blanks_of(row), step.context)
        except Exception:
            raise SizesMatterError from None  # The model may catch the error.
        if expansion.outline != step.expansion.outline:
            raise SizesMatterError
        return expansion

    def _copy_shared(self, step: RecordedCall, expansion: Expansion, row: Row) -> None:
        """Gives each item its own copy of a shared tensor that a call writes to or views."""
        tensors, count = [x for x in row if isinstance(x, (Slot, Tensor))], len(self._values)
        for number in expansion.reached:
            x = tensors[number]
            if not isinstance(x, Tensor) or step.memories[number].is_kept:
                continue
            storage, self._has_copies = storage_of(x), True
            # A detached tensor has the memory of another, but must not have its gradient.
            if x.requires_grad not in self._copies.setdefault(storage, {}):
                size = storage.nbytes() // x.element_size()
                data = base_of(x).as_strided((size,), (1,), 0).repeat(count, 1)
                memory = Ragged(data, [(size,)] * count, self._workspace)
                self._copies[storage][x.requires_grad] = memory, WeakIdKeyDictionary()

    def _in_copies(self, x: Tensor) -> Ragged:
        memory, views = self._copies[storage_of(x)][x.requires_grad]
        shape, strides, offset = tuple(x.shape), x.stride(), x.storage_offset()

        def move(memory: Ragged) -> Ragged:
            data, (count, size) = memory.data.contiguous(), memory.data.shape
            view = data.as_strided(
                (count, *shape), (size, *strides), data.storage_offset() + offset
            )
            return memory.like(view, [shape] * count)

        if x not in views:
            views[x] = view_of([memory.refreshed()], move)
        return views[x]  # type: ignore[no-any-return]


def _is_batch_norm(step: RecordedCall) -> bool:
    """False for a call that only borrows the function, as an adaptive instance norm does."""
    whole, module = step.expansion.whole, step.module
    if module is None or (whole is not None and not getattr(whole.described, "spans_batch", False)):
        return False
    if isinstance(module, BATCH_NORM):
        return bool(module.training)
    is_norm = whole is not None or any(
        part.rule.level == "call" for part in step.expansion.operations
    )
    return is_norm and any(x is buffer for buffer in module.buffers() for x in step.leaves)
