"""The tensors of all the items, and the loop that takes them through their recordings.

An item's tensor is a `Slot` of a ragged one. One that no item has a part in is plain, and is made
once and shared. Before a call writes to a shared tensor for some item, each item gets a copy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anypad._backends.torch.private import BATCH_NORM, base_of
from anypad._types import Shape
from anypad.nn._clients.batching.calls import Row, are_equal, layouts_in, rounds, run_expanded
from anypad.nn._clients.batching.joint import Joint, Slot, gathered
from anypad.nn._clients.batching.operations import carry_out
from anypad.nn._clients.batching.ragged import Ragged, Workspace, repeated, stacked, view_of
from anypad.nn._model.graph import storage_of
from anypad.nn._model.operations import is_random
from anypad.nn._model.recording.calls import (
    INPUT,
    InexactError,
    RecordedCall,
    Recording,
    Ref,
    SizeRead,
    SizesMatterError,
)
from anypad.nn._model.recording.expansion import (
    Expansion,
    Local,
    Operation,
    TensorLayout,
    expand,
    layout_after,
    layout_of,
)


class CallError(Exception):
    """A recorded call cannot be carried out."""

    def __init__(self, module: nn.Module | None, cause: Exception) -> None:
        self.module, self.cause = module, cause


class _Copies(NamedTuple):
    """Each item's copy of some memory that they shared."""

    memory: Ragged
    views: WeakIdKeyDictionary  # For each shared tensor on that memory, its `Ragged`.


class Batch:
    def __init__(self, items: Sequence[Tensor]) -> None:
        self._workspace = Workspace(len(items), items[0].device.type)
        data = stacked(items, self._workspace).data[:, None]
        x = Ragged(data, [(1, *item.shape) for item in items], self._workspace)
        self.layouts = [layout_of(items[0]).dense(shape) for shape in x.shapes]
        self._values: list[dict[Ref, Slot | Tensor]] = [
            {INPUT: Slot(x, place, layout)} for place, layout in enumerate(self.layouts)
        ]
        self._shapes: list[dict[Ref, Shape]] = [{INPUT: shape} for shape in x.shapes]
        self._done: list[dict[int, RecordedCall]] = [{} for _ in items]
        # By storage, and then by `requires_grad`: a detached tensor must not have the gradient.
        self._copies, self._has_copies = WeakIdKeyDictionary(), False
        self._predicted: dict[tuple[Operation, tuple[TensorLayout, ...]], list[TensorLayout]] = {}
        self._repeated: dict[Tensor, Ragged] = {}

    def has(self, item: int, ref: Ref) -> bool:
        return ref in self._values[item]

    def value(self, item: int, leaf: object) -> Any:
        """A `Slot` or a shared tensor for a leaf that names one. Any other leaf is itself."""
        x = self._values[item].get(leaf) if type(leaf) is Ref else leaf
        if x is None and leaf is not None:
            raise InexactError("uses a tensor that a kernel makes for its own backward pass")
        if self._has_copies and isinstance(x, Tensor) and (copies := self._copies_of(x)):
            return Slot(_in_copies(x, copies), item, layout_of(x))
        return x

    def slot(self, item: int, ref: Ref) -> Slot:
        """The same, but each item has cells of its own."""
        if type(x := self.value(item, ref)) is Slot:
            return x
        if x not in self._repeated:
            self._repeated[x] = repeated(x, len(self._values), self._workspace)
        return Slot(self._repeated[x], item, layout_of(x))

    def advance(self, recordings: Sequence[Recording]) -> None:
        """Runs each item's recording to its end, from where that item stands."""
        pending = [*map(self._pending, recordings, self._done)]
        for places in rounds([[call.key for call in calls] for calls in pending]):
            calls = {item: pending[item][place] for item, place in places.items()}
            for item, call in calls.items():
                self._check_sizes(item, call.size_reads)
            for item, call in calls.items():
                for ref in call.dropped:
                    self._values[item].pop(ref, None)
            self._run(recordings, calls)
        for item, recording in enumerate(recordings):
            self._check_sizes(item, recording.size_reads)

    def _pending(self, recording: Recording, done: dict[int, RecordedCall]) -> list[RecordedCall]:
        """The calls that an item has yet to make. Its recording must have those that it made."""
        names = {call.name for call in recording.calls}
        for call in done.values():
            if not (call.is_constant or call.name in names):
                reason = "does something else when its code runs again, as it must for each size"
                raise CallError(call.module, InexactError(reason))
        return [call for call in recording.calls if call.name not in done]

    def _check_sizes(self, item: int, reads: list[SizeRead]) -> None:
        for ref, lengths in reads:
            if any(self._shapes[item][ref][axis] != length for axis, length in lengths.items()):
                raise SizesMatterError

    def _run(self, recordings: Sequence[Recording], calls: dict[int, RecordedCall]) -> None:
        first = next(iter(calls.values()))
        try:
            with first.context.entered(self._workspace.device_type):
                results = self._by_template(calls, first) or self._results(recordings, calls, first)
        except SizesMatterError:
            raise
        except Exception as error:
            raise CallError(first.module, error) from None
        for (item, call), row in zip(calls.items(), results, strict=True):
            self._done[item][call.name] = call
            for nth, y in enumerate(row):
                if y is not None:
                    ref = Ref(call.name, nth)
                    self._values[item][ref] = y
                    self._shapes[item][ref] = y.layout.shape if type(y) is Slot else y.shape

    def _rows(self, calls: dict[int, RecordedCall]) -> list[Row]:
        return [[self.value(item, x) for x in call.leaves] for item, call in calls.items()]

    def _by_template(self, calls: dict[int, RecordedCall], call: RecordedCall) -> list[Row] | None:
        """The results of the commonest calls, with little work for each item. None for others."""
        operation, x = call.expansion.template, call.leaves[0] if call.leaves else None
        if operation is None or type(x) is not Ref or self._has_copies:
            return None
        if any(each.name != call.name for each in calls.values()):
            return None
        refs = [leaf for leaf in call.leaves if type(leaf) is Ref]
        columns = {ref: [self.value(item, ref) for item in calls] for ref in refs}
        if not all(type(each) is Slot for column in columns.values() for each in column):
            return None
        given = {tuple([slot.layout for slot in column]) for column in columns.values()}
        # A pointwise operation may have other operands of its shape, and any other has weights.
        has_weights = any(isinstance(leaf, Tensor) and leaf.ndim for leaf in call.leaves)
        if len(given) > 1 or (len(refs) > 1 if call.expansion.whole else has_weights):
            return None
        (inputs,) = given
        if (layouts := self._predicted.get((operation, inputs))) is None:
            layouts = [made for each in inputs if (made := layout_after(call.expansion, each))]
            self._predicted[operation, inputs] = layouts
        if len(layouts) < len(inputs):
            return None
        batches = {ref: gathered(column, self._workspace) for ref, column in columns.items()}
        tensors = [
            batches[t] if type(t) is Ref else t for t in call.leaves if isinstance(t, (Ref, Tensor))
        ]
        leaves = [
            tensors[each.number] if type(each) is Local else each for each in operation.leaves
        ]
        shapes = [[each.shape for each in layouts]]
        self._workspace.is_batch_norm = _is_batch_norm(call)
        joint = Joint([operation] * len(calls), leaves, shapes, self._workspace, is_alike=True)
        (y,) = carry_out(joint)
        if operation.is_write:
            return [[] for _ in layouts]
        return [[Slot(y, place, layout)] for place, layout in enumerate(layouts)]

    def _results(
        self, recordings: Sequence[Recording], calls: dict[int, RecordedCall], first: RecordedCall
    ) -> list[Row]:
        recording, rows = recordings[next(iter(calls))], self._rows(calls)
        written = first.expansion.written
        is_kept = any(first.memories[number].is_kept for number in written)
        is_noise = _is_noise(first) and first.name not in recording.ledger.draws
        is_written_for_some = written and len(calls) < len(self._values)
        is_for_all = is_kept or not (is_noise or is_written_for_some)
        if is_for_all and are_equal(rows):
            if written:
                self._workspace.writes += 1
            return [recording.run(first, rows[0])] * len(rows)
        if is_kept:
            raise InexactError(
                "writes to a tensor that it keeps, so each item would change the next"
            )
        expansions = [
            call.expansion
            if recordings[item].input == self.layouts[item]
            else self._expansion(call, row)
            for (item, call), row in zip(calls.items(), rows, strict=True)
        ]
        if any(each.reached for each in expansions):
            for call, expansion, row in zip(calls.values(), expansions, rows, strict=True):
                self._copy_shared(call, expansion, row)
            rows = self._rows(calls) if self._has_copies else rows
        self._workspace.is_batch_norm = _is_batch_norm(first)
        return run_expanded(expansions, rows, self._workspace)

    def _expansion(self, call: RecordedCall, row: Row) -> Expansion:
        """That of a call which was recorded for another size."""
        try:
            expansion = expand(call.function, call.form, layouts_in(row), call.context)
        except Exception:
            raise SizesMatterError from None  # The model may catch the error.
        if expansion.outline != call.expansion.outline:
            raise SizesMatterError
        return expansion

    def _copy_shared(self, call: RecordedCall, expansion: Expansion, row: Row) -> None:
        """Gives each item its own copy of a shared tensor that a call writes to or views."""
        tensors, count = [x for x in row if isinstance(x, (Slot, Tensor))], len(self._values)
        for number in expansion.reached:
            x = tensors[number]
            if not isinstance(x, Tensor) or call.memories[number].is_kept or self._copies_of(x):
                continue
            storage, self._has_copies = storage_of(x), True
            size = storage.nbytes() // x.element_size()
            data = base_of(x).as_strided((size,), (1,), 0).repeat(count, 1)
            copies = _Copies(
                Ragged(data, [(size,)] * count, self._workspace), WeakIdKeyDictionary()
            )
            self._copies.setdefault(storage, {})[x.requires_grad] = copies

    def _copies_of(self, x: Tensor) -> _Copies | None:
        found: dict[bool, _Copies] = self._copies.get(storage_of(x), {})
        return found.get(x.requires_grad)


def _in_copies(x: Tensor, copies: _Copies) -> Ragged:
    """A shared tensor, as a view of each item's copy of its memory."""
    shape, strides, offset = tuple(x.shape), x.stride(), x.storage_offset()

    def move(memory: Ragged) -> Ragged:
        data, (count, size) = memory.data.contiguous(), memory.data.shape
        view = data.as_strided((count, *shape), (size, *strides), data.storage_offset() + offset)
        return memory.like(view, [shape] * count)

    if x not in copies.views:
        copies.views[x] = view_of([copies.memory.refreshed()], move)
    return copies.views[x]  # type: ignore[no-any-return]


def _is_noise(call: RecordedCall) -> bool:
    """Each item draws its own noise. But a single number, which may skip a layer, is for all."""
    return is_random(call.function) and any(
        is_random(part.function) and part.made[0].layout.shape for part in call.expansion.operations
    )


def _is_batch_norm(call: RecordedCall) -> bool:
    """False for a call that only borrows the function, as an adaptive instance norm does."""
    whole, module = call.expansion.whole, call.module
    if module is None or (whole is not None and not getattr(whole.described, "spans_batch", False)):
        return False
    if isinstance(module, BATCH_NORM):
        return bool(module.training)
    is_norm = whole is not None or any(
        part.rule.level == "call" for part in call.expansion.operations
    )
    return is_norm and any(x is buffer for buffer in module.buffers() for x in call.leaves)
