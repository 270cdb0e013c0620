"""A recording as a graph of pure functions: no write, no copy, and no size that a chunk would lack.

What a model does at the end of a clip changes which tensors are views, and so which calls copy.
None of that is left here. A write to a view becomes a new node for its base, made by a join, and
the other views of that base are then made again.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anypad._backends.torch.private import map_leaves
from anypad._toolkit import resized
from anypad.nn._clients.streaming.functions import (
    OwnCall,
    unchanged,
)
from anypad.nn._clients.streaming.nodes import NodeMaker, PureNode, RefusalError, on_a_copy
from anypad.nn._model.items import Mix, Same, Window
from anypad.nn._model.parts import parts_of
from anypad.nn._model.recording.calls import INPUT, RecordedCall, Recording, Ref
from anypad.nn._model.recording.expansion import (
    Context,
    Expansion,
    Local,
    Operation,
    expand,
    layout_of,
    out_of_place,
)
from anypad.nn._model.recording.forms import Form, Function, flatten

_aten = torch.ops.aten


class PureGraph(NamedTuple):
    input: PureNode
    nodes: list[PureNode]  # Those that lead to the result, each after its operands.
    result: object  # What the model returns, with a node for each tensor.
    outputs: list[PureNode]

    @property
    def outline(self) -> object:
        """Graphs with equal outlines compute the same."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        nodes = [(n.settings, n.layout, [numbers[x] for x in n.operands]) for n in self.nodes]
        return nodes, repr(
            map_result(lambda x: numbers[x] if type(x) is PureNode else x, self.result)
        )


def map_result(change: Callable[[object], object], result: object) -> object:
    """A model's result, with each leaf changed. PyTorch's trees do not look into dataclasses."""

    def on_leaf(leaf: object) -> object:
        if type(leaf) is PureNode or isinstance(leaf, type) or not is_dataclass(leaf):
            return change(leaf)
        twin = copy.copy(leaf)
        for each in fields(leaf):
            object.__setattr__(twin, each.name, map_leaves(on_leaf, getattr(leaf, each.name)))
        return twin

    return map_leaves(on_leaf, result)


def leaves_of(result: object) -> list[object]:
    leaves: list[object] = []

    def noted(leaf: object) -> object:
        leaves.append(leaf)
        return leaf

    map_result(noted, result)
    return leaves


class _View(NamedTuple):
    base: "_Variable"
    of: Callable[[PureNode], PureNode]  # Makes the view's node from one of the base.


@dataclass(eq=False)
class _Variable:
    """One of the model's tensors, whose node changes with each write to it or to its base."""

    latest: PureNode
    view: _View | None = None
    seen: PureNode | None = None  # The node of the base that `latest` follows from.

    @property
    def node(self) -> PureNode:
        if self.view is not None and (base := self.view.base.node) is not self.seen:
            self.latest, self.seen = self.view.of(base), base
        return self.latest


def graph_of(recording: Recording, held: Mapping[int, Tensor]) -> PureGraph:
    """`held` has the tensors that are the same objects in every recording."""
    builder = _GraphBuilder(recording, held)
    leaves = leaves_of(recording.result)
    for leaf in leaves:
        if not (leaf is None or isinstance(leaf, (Tensor, Number, str))):
            raise TypeError(
                f"the model returns a {type(leaf).__name__}, whose chunks cannot be joined. Wrap "
                "it in a module that returns tensors"
            )
    ends = [recording.leaf_of(x) for x in leaves if isinstance(x, Tensor)]
    for call in _calls_to(ends, recording.calls):
        builder.add(call)
    outputs = [builder.tensor(end).node for end in ends]
    wanted, found = {*outputs}, iter(outputs)
    for node in reversed(builder.nodes):
        if node in wanted:
            wanted.update(node.operands)
    result = map_result(lambda x: next(found) if isinstance(x, Tensor) else x, recording.result)
    return PureGraph(builder.input, [n for n in builder.nodes if n in wanted], result, outputs)


def _calls_to(ends: Sequence[Ref | Tensor], calls: list[RecordedCall]) -> list[RecordedCall]:
    """Leaves out calls that only work out a size, or a tensor that is never used."""
    wanted, kept = {end.call for end in ends if type(end) is Ref}, []
    for call in reversed(calls):
        if call.name in wanted or call.expansion.written:
            wanted.update(leaf.call for leaf in call.leaves if type(leaf) is Ref)
            kept.append(call)
    return kept[::-1]


class _GraphBuilder(NodeMaker):
    """Goes through a recording's calls, and turns each write into new nodes."""

    def __init__(self, recording: Recording, held: Mapping[int, Tensor]) -> None:
        super().__init__()
        assert recording.input is not None
        self._held, self._device_type = held, recording.ledger.device_type
        self.input = self.listed(PureNode(recording.input, unchanged, "the input"))
        # A real tensor's key is its `id`.
        self._variables: dict[Ref | int, _Variable] = {INPUT: _Variable(self.input)}

    def tensor(self, leaf: Ref | Tensor) -> _Variable:
        if isinstance(leaf, Ref):
            return self._variables[leaf]
        if id(leaf) not in self._variables:
            self._variables[id(leaf)] = _Variable(self.real(leaf, is_held=id(leaf) in self._held))
        return self._variables[id(leaf)]

    def add(self, call: RecordedCall) -> None:
        self.module, expansion = call.module, call.expansion
        operands = [self.tensor(x) for x in call.leaves if isinstance(x, (Ref, Tensor))]
        if isinstance(call.function, OwnCall):
            layouts = [each.layout for each in expansion.made]
            nodes = self.own(call.function, self._autocast(operands, call), layouts)
            made = [*map(_Variable, nodes)]
        elif expansion.whole and expansion.whole.described:
            made = [*map(_Variable, self.applied(expansion.whole, self._autocast(operands, call)))]
        elif len(expansion.operations) > 1 and not expansion.reached:
            # The parts of a function such as `linear` depend on the strides.
            given = iter(operands)
            leaves = [next(given).node if isinstance(x, (Ref, Tensor)) else x for x in call.leaves]
            with call.context.entered(self._device_type):
                results = self._results(call.function, call.form, leaves)
            found = dict(zip(expansion.results, results, strict=True))
            made = [_Variable(found[each]) for each in expansion.made]
        else:
            tensors = self._inlined(expansion, operands)
            made = [tensors[each.number] for each in expansion.made]
        self._variables |= {Ref(call.name, nth): y for nth, y in enumerate(made)}

    def _autocast(self, operands: list[_Variable], call: RecordedCall) -> list[PureNode]:
        """A stream runs with autocast off, so each cast must be a node."""
        nodes = [x.node for x in operands]
        if not call.context.autocast:
            return nodes
        dtype = call.expansion.made[0].layout.dtype.to_real()
        return [
            self._call(Tensor.to, x, dtype) if x.layout.dtype.is_floating_point else x
            for x in nodes
        ]

    def _call(self, function: Function, *args: object) -> PureNode:
        """The node of a call that the model has not made itself."""
        leaves: list[object] = []
        form = flatten((args, {}), leaves)
        return self._results(function, form, leaves)[0]  # type: ignore[no-any-return]

    def _expanded(self, function: Function, form: Form, leaves: Sequence[object]) -> Expansion:
        leaves = [layout_of(x) if isinstance(x, Tensor) else x for x in leaves]
        layouts = [x.layout if isinstance(x, (PureNode, Local)) else x for x in leaves]
        return expand(function, form, layouts, Context.present(self._device_type))

    def _results(self, function: Function, form: Form, leaves: Sequence[object]) -> list[Any]:
        expansion = self._expanded(function, form, leaves)
        tensors = self._inlined(
            expansion, [_Variable(x) for x in leaves if isinstance(x, PureNode)]
        )
        return [tensors[x.number].node if type(x) is Local else x for x in expansion.results]

    def _inlined(self, expansion: Expansion, operands: list[_Variable]) -> dict[int, _Variable]:
        """Adds the operations of a call, and returns all its tensors by their numbers."""
        tensors = dict(enumerate(operands))
        for part in expansion.operations:
            given = [
                tensors[x.number] if isinstance(x, Local) else self.tensor(x)
                for x in part.leaves
                if isinstance(x, (Local, Tensor))
            ]
            nodes = [x.node for x in given]
            if part.is_write and (parts := _parts_of_masked(part)):
                self._inlined(self._expanded(parts, part.form, part.leaves), given)
                continue
            if part.is_write:
                self._write(given[0], self._written(part, nodes))
                continue
            for nth, node in enumerate(self.applied(part, nodes)):
                y = tensors[part.made[nth].number] = _Variable(node)
                if part.is_view:
                    y.view = _View(given[0], partial(self._view, part, nth, nodes[1:]))
                    y.seen = nodes[0]
        return tensors

    def _view(
        self, operation: Operation, nth: int, others: list[PureNode], base: PureNode
    ) -> PureNode:
        return self.applied(operation, [base, *others])[nth]

    def _written(self, operation: Operation, operands: list[PureNode]) -> PureNode:
        """The new node of the tensor that an operation changes in place."""
        target, function = operands[0].layout, operation.function
        if len(operands) == 2 and (operation.rule.is_copy or operation.rule.is_uniform):
            source = self._call(Tensor.to, operands[1], target.device, target.dtype)
            return self.moved(source, target.shape)
        twin = out_of_place(function)
        is_alike = all(x.layout.dtype == target.dtype for x in operands)
        if not (is_alike and twin.__name__ == function.__name__.replace("_.", ".")):
            twin = partial(on_a_copy, function)
        pure = replace(operation, made=[Local(-1, target)])
        return self.applied(pure, operands, twin)[0]

    def _write(self, tensor: _Variable, new: PureNode) -> None:
        if tensor.view is not None and 0 not in new.shape:
            self._write(tensor.view.base, self._restored(tensor.view, new))
            tensor.seen = tensor.view.base.node
        tensor.latest = new

    def _restored(self, written: _View, new: PureNode) -> PureNode:
        """The base of a view, once the view has new cells."""
        base = written.base.node
        plain = replace(base, shaping=None)  # So that no move of the base merges with the view's.
        view = written.of(plain)
        if view.is_reshape or view is plain:
            return self.moved(new, base.shape)
        items = view.items[0] if plain in view.operands[:1] else None
        changed = [(a, item) for a, item in enumerate(items or ()) if not isinstance(item, Same)]
        match changed:
            case [] if items and new.layout.dtype == base.layout.dtype and view.resized is None:
                return self._call(
                    _aten.permute.default,
                    new,
                    [each.dim for each in items if isinstance(each, Same)],
                )
            case [(dim, Mix(start=int(start)))]:
                return self._replaced(base, dim, start % base.shape[dim], new)
            case [(dim, Window(kernel=kernel))] if not kernel.span and view.is_move:
                start, step = -kernel.widths[0], kernel.stride
                if step == 1:
                    return self._replaced(base, dim, start, new)
                if new.shape[dim] == len(range(start, base.shape[dim], step)) and start < step:
                    return self._interleaved(base, dim, start, step, new)
        raise RefusalError(self.module, "writes in place to a view that anypad cannot follow")

    def _interleaved(
        self, base: PureNode, dim: int, start: int, step: int, new: PureNode
    ) -> PureNode:
        """Replaces one cell in each block of `step`."""
        size = base.shape[dim]
        count = -(-size // step)
        whole = self._extended(base, dim, count * step)
        blocks = self.moved(whole, resized(base.shape, dim, count, step))
        blocks = self._replaced(blocks, dim + 1, start, self._extended(new, dim, count))
        return self._call(torch.narrow, self.moved(blocks, whole.shape), dim, 0, size)

    def _extended(self, x: PureNode, dim: int, size: int) -> PureNode:
        if x.is_uniform:
            return self.moved(x, resized(x.shape, dim, size))
        widths = [0, 0] * (len(x.shape) - dim - 1) + [0, size - x.shape[dim]]
        return self._call(nn.functional.pad, x, widths)

    def _replaced(self, base: PureNode, dim: int, start: int, new: PureNode) -> PureNode:
        """Replaces consecutive cells along one axis, by a join."""
        new = new if len(new.shape) == len(base.shape) else self._call(torch.unsqueeze, new, dim)
        stop, size = start + new.shape[dim], base.shape[dim]
        if new.shaping == "expand":  # A fill has its cells only where the base has some.
            old = self._call(torch.narrow, base, dim, start, stop - start)
            items = (*map(Same, range(len(new.shape))),)
            new = self.listed(PureNode(new.layout, _second, "a fill", [old, new], [items, items]))
        before = [self._call(torch.narrow, base, dim, 0, start)] if start else []
        after = [self._call(torch.narrow, base, dim, stop, size - stop)] if stop < size else []
        return self._call(torch.cat, [*before, new, *after], dim)


def _parts_of_masked(operation: Operation) -> Function | None:
    """For a write such as `x[x < 0] = 0`, which the table of operations knows only in parts."""
    tensors = [x for x in operation.blanks if isinstance(x, Tensor)]
    is_masked = len(tensors) == 3 and tensors[1].dtype == torch.bool and tensors[2].numel() == 1
    if not is_masked or all(type(x) is Same for x in operation.described[0][0].items):
        return None
    return parts_of(operation.function)


def _second(_: Tensor, x: Tensor) -> Tensor:
    return x
