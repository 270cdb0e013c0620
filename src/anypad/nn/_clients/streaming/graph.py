"""A recording as a graph of pure functions: no write, no copy, and no size that a chunk would lack.

What a model does at the end of a clip changes which tensors are views, and so which calls copy.
None of that is left here.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from numbers import Number
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anypad._backends.torch.private import map_leaves
from anypad._toolkit import resized
from anypad._types import Shape
from anypad.nn._clients.streaming.calls import (
    Function,
    OwnCall,
    function_of,
    padded_sides,
    unchanged,
    with_pairs,
    with_shape,
)
from anypad.nn._layers.resizing import Resizing
from anypad.nn._layers.sliding import Call, Extending, Sliding
from anypad.nn._model.borders import items_of
from anypad.nn._model.items import ZERO_SIDES, Item, Mix, Regroup, Same, Window, reshaping
from anypad.nn._model.operations import RANDOM_SWITCHES
from anypad.nn._model.parts import parts_of
from anypad.nn._model.recording.expansion import (
    Context,
    Expansion,
    Layout,
    Local,
    Operation,
    layout_of,
    out_of_place,
)
from anypad.nn._model.recording.forms import Form, call, flatten, key_of
from anypad.nn._model.recording.predicting import expand
from anypad.nn._model.recording.program import INPUT, RecordedCall, Recording, Ref
from anypad.nn._model.statistics import Statistic, statistic_of

_aten = torch.ops.aten
_RESHAPE, _EXPAND = "reshape", "expand"


class RefusalError(Exception):
    """A model cannot be streamed. The arguments are the module, and what it does."""


@dataclass(eq=False)
class Node:
    layout: Layout
    function: Function  # It takes the operands' tensors.
    operands: Sequence["Node"]
    items: Sequence[tuple[Item, ...] | None]  # For each operand. None for a weight.
    settings: str  # All else that its values depend on, but for its shape.
    module: nn.Module | None
    # If the function holds a size, this gives the function for another shape of the result.
    resized: Callable[[Shape], Function] | None = None
    what: Any = None  # The description of a pad, a window, a spread or a resize.
    operation: Operation | None = None
    ramp: tuple[Any, Any] | None = None  # Its first value and its step.
    tensor: Tensor | None = None  # The weight, or other real tensor, that it stands for.
    is_random: bool = False
    is_further_result: bool = False  # Such as the indices of a maximum.

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def is_move(self) -> bool:
        return self.operation is not None and self.operation.rule.family == "move"

    @property
    def is_reshape(self) -> bool:
        return self.settings == _RESHAPE

    @property
    def is_uniform(self) -> bool:
        return self.settings == _EXPAND and not self.operands[0].shape


class Graph(NamedTuple):
    input: Node
    nodes: list[Node]  # Those that lead to the result, each after its operands.
    result: Any  # What the model returns, with a node for each tensor.
    outputs: list[Node]

    @property
    def outline(self) -> Any:
        """Graphs with equal outlines compute the same."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        nodes = [(n.settings, n.layout, [numbers[x] for x in n.operands]) for n in self.nodes]
        return nodes, repr(map_result(lambda x: numbers[x] if type(x) is Node else x, self.result))


def map_result(change: Callable[[Any], Any], result: Any) -> Any:
    """A model's result, with each leaf changed. PyTorch's trees do not look into dataclasses."""

    def on_leaf(leaf: Any) -> Any:
        if type(leaf) is Node or not is_dataclass(type(leaf)):
            return change(leaf)
        twin = copy.copy(leaf)
        for each in fields(leaf):
            object.__setattr__(twin, each.name, map_leaves(on_leaf, getattr(leaf, each.name)))
        return twin

    return map_leaves(on_leaf, result)


def leaves_of(result: Any) -> list[Any]:
    leaves: list[Any] = []
    map_result(lambda leaf: leaves.append(leaf) or leaf, result)  # type: ignore[func-returns-value]
    return leaves


@dataclass(eq=False)
class _Tensor:
    """One of the model's tensors, whose node changes with each write to it or to its base."""

    latest: Node
    base: "_Tensor | None" = None
    view_of: Any = None  # Makes its node from that of the base.
    seen: Node | None = None  # The node of the base that `latest` follows from.

    @property
    def node(self) -> Node:
        if self.base is not None and (base := self.base.node) is not self.seen:
            self.latest, self.seen = self.view_of(base), base
        return self.latest


def graph_of(program: Recording, held: Mapping[int, Tensor]) -> Graph:
    """`held` has the tensors that are the same objects in every recording."""
    builder = _Builder(program, held)
    leaves = leaves_of(program.result)
    for leaf in leaves:
        if not (leaf is None or isinstance(leaf, (Tensor, Number, str))):
            raise TypeError(
                f"the model returns a {type(leaf).__name__}, whose chunks cannot be joined. Wrap "
                "it in a module that returns tensors"
            )
    ends = [program.leaf_of(x) for x in leaves if isinstance(x, Tensor)]
    for step in _steps_to(ends, program.steps):
        builder.add(step)
    outputs = [builder.tensor(end).node for end in ends]
    wanted, found = {*outputs}, iter(outputs)
    for node in reversed(builder.nodes):
        wanted.update(node.operands if node in wanted else ())
    result = map_result(lambda x: next(found) if isinstance(x, Tensor) else x, program.result)
    return Graph(builder.nodes[0], [n for n in builder.nodes if n in wanted], result, outputs)


def _steps_to(ends: list[Any], steps: list[RecordedCall]) -> list[RecordedCall]:
    """Leaves out steps that only work out a size, or a tensor that is never used."""
    wanted, kept = {end.step for end in ends if type(end) is Ref}, []
    for step in reversed(steps):
        if step.name in wanted or step.expansion.written:
            wanted.update(leaf.step for leaf in step.leaves if type(leaf) is Ref)
            kept.append(step)
    return kept[::-1]


class _Builder:
    def __init__(self, program: Recording, held: Mapping[int, Tensor]) -> None:
        assert program.input is not None
        self._held, self._device_type = held, program.ledger.device_type
        self._module: nn.Module | None = None
        self.nodes: list[Node] = []
        x = self._node(program.input, unchanged, [], [], "the input")
        self._tensors: dict[Any, _Tensor] = {INPUT: _Tensor(x)}

    def _node(self, layout: Layout, *given: Any, **named: Any) -> Node:
        function, operands, items, settings = given
        dense = layout.dense(layout.shape)
        self.nodes.append(Node(dense, function, operands, items, settings, self._module, **named))
        return self.nodes[-1]

    def tensor(self, leaf: Ref | Tensor) -> _Tensor:
        key = leaf if type(leaf) is Ref else id(leaf)
        if isinstance(leaf, Tensor) and key not in self._tensors:
            layout, ramp = layout_of(leaf), None if key in self._held else _as_ramp(leaf)
            if key in self._held:  # Another copy of the model has other tensors on this memory.
                settings = f"the tensor at {leaf.data_ptr() or key} {layout}"
            else:
                settings = f"a ramp {ramp}" if ramp else f"the values {hash(key_of(leaf))}"
            node = self._node(layout, leaf.detach, [], [], settings, ramp=ramp, tensor=leaf)
            self._tensors[key] = _Tensor(node)
        return self._tensors[key]

    def add(self, step: RecordedCall) -> None:
        self._module, expansion = step.module, step.expansion
        operands = [self.tensor(x) for x in step.leaves if isinstance(x, (Ref, Tensor))]
        is_own = isinstance(step.function, OwnCall)
        if is_own or (expansion.whole and expansion.whole.described):
            nodes = self._as_autocast_has_them([x.node for x in operands], step)
            layouts = [each.layout for each in expansion.made]
            made = [
                _Tensor(node)
                for node in (
                    self._own(step.function, nodes, layouts)
                    if is_own
                    else self._applied(expansion.whole, nodes)
                )
            ]
        elif len(expansion.operations) > 1 and not expansion.reached:
            # The parts of a function such as `linear` depend on the strides.
            given = iter(operands)
            leaves = [next(given).node if isinstance(x, (Ref, Tensor)) else x for x in step.leaves]
            with step.context.entered(self._device_type):
                results = self._results(step.function, step.form, leaves)
            found = dict(zip(expansion.results, results, strict=True))
            made = [_Tensor(found[each]) for each in expansion.made]
        else:
            tensors = self._inlined(expansion, operands)
            made = [tensors[each.number] for each in expansion.made]
        self._tensors |= {Ref(step.name, nth): y for nth, y in enumerate(made)}

    def _as_autocast_has_them(self, operands: list[Node], step: RecordedCall) -> list[Node]:
        """A stream runs with autocast off, so each cast must be a node."""
        if not step.context.autocast:
            return operands
        dtype = step.expansion.made[0].layout.dtype.to_real()
        return [self._cast(x, dtype) if x.layout.dtype.is_floating_point else x for x in operands]

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return self._call(Tensor.to, x, dtype)

    def _call(self, function: Function, *args: Any) -> Node:
        leaves: list[Any] = []
        form = flatten((args, {}), leaves)
        return self._results(function, form, leaves)[0]  # type: ignore[no-any-return]

    def _expanded(self, function: Function, form: Form, leaves: list[Any]) -> Expansion:
        leaves = [layout_of(x) if isinstance(x, Tensor) else x for x in leaves]
        layouts = [x.layout if isinstance(x, (Node, Local)) else x for x in leaves]
        return expand(function, form, layouts, Context.present(self._device_type))

    def _results(self, function: Function, form: Form, leaves: list[Any]) -> list[Any]:
        expansion = self._expanded(function, form, leaves)
        tensors = self._inlined(expansion, [_Tensor(x) for x in leaves if isinstance(x, Node)])
        return [tensors[x.number].node if type(x) is Local else x for x in expansion.results]

    def _inlined(self, expansion: Expansion, operands: list[_Tensor]) -> dict[int, _Tensor]:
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
            for nth, node in enumerate(self._applied(part, nodes)):
                y = tensors[part.made[nth].number] = _Tensor(node)
                if part.is_view:
                    y.base, y.seen = given[0], nodes[0]
                    y.view_of = partial(self._view, part, nth, nodes[1:])
        return tensors

    def _view(self, operation: Operation, nth: int, others: list[Node], base: Node) -> Node:
        return self._applied(operation, [base, *others])[nth]

    def _written(self, operation: Operation, operands: list[Node]) -> Node:
        """The new node of the tensor that an operation changes in place."""
        target, function = operands[0].layout, operation.function
        if len(operands) == 2 and (operation.rule.is_copy or operation.rule.is_uniform):
            source = self._call(Tensor.to, operands[1], target.device, target.dtype)
            return self._moved(source, target.shape)
        twin = out_of_place(function)
        is_alike = all(x.layout.dtype == target.dtype for x in operands)
        if not (is_alike and twin.__name__ == function.__name__.replace("_.", ".")):
            twin = partial(_on_a_copy, function)
        pure = replace(operation, made=[Local(-1, target)])
        return self._applied(pure, operands, twin)[0]

    def _write(self, tensor: _Tensor, new: Node) -> None:
        if tensor.base is not None and 0 not in new.shape:
            self._write(tensor.base, self._restored(tensor, new))
            tensor.seen = tensor.base.node
        tensor.latest = new

    def _restored(self, tensor: _Tensor, new: Node) -> Node:
        """The base of a view, once the view has new cells."""
        assert tensor.base is not None
        base = tensor.base.node
        plain = replace(base, settings="")  # So that no move of the base merges with the view's.
        view = tensor.view_of(plain)
        if view.is_reshape or view is plain:
            return self._moved(new, base.shape)
        items = view.items[0] if plain in view.operands[:1] else None
        changed = [(a, item) for a, item in enumerate(items or ()) if not isinstance(item, Same)]
        match changed:
            case [] if items and new.layout.dtype == base.layout.dtype and view.resized is None:
                return self._call(_aten.permute.default, new, [each.dim for each in items])
            case [(dim, Mix(start=int(start)))]:
                return self._replaced(base, dim, start % base.shape[dim], new)
            case [(dim, Window(kernel=kernel))] if not kernel.span and view.is_move:
                start, step = -kernel.widths[0], kernel.stride
                if step == 1:
                    return self._replaced(base, dim, start, new)
                if new.shape[dim] == len(range(start, base.shape[dim], step)) and start < step:
                    return self._interleaved(base, dim, start, step, new)
        raise RefusalError(self._module, "writes in place to a view that anypad cannot follow")

    def _interleaved(self, base: Node, dim: int, start: int, step: int, new: Node) -> Node:
        """Replaces one cell in each block of `step`."""
        size = base.shape[dim]
        count = -(-size // step)
        whole = self._extended(base, dim, count * step)
        blocks = self._moved(whole, resized(base.shape, dim, count, step))
        blocks = self._replaced(blocks, dim + 1, start, self._extended(new, dim, count))
        return self._call(torch.narrow, self._moved(blocks, whole.shape), dim, 0, size)

    def _extended(self, x: Node, dim: int, size: int) -> Node:
        if x.is_uniform:
            return self._moved(x, resized(x.shape, dim, size))
        widths = [0, 0] * (len(x.shape) - dim - 1) + [0, size - x.shape[dim]]
        return self._call(nn.functional.pad, x, widths)

    def _replaced(self, base: Node, dim: int, start: int, new: Node) -> Node:
        new = new if len(new.shape) == len(base.shape) else self._call(torch.unsqueeze, new, dim)
        stop, size = start + new.shape[dim], base.shape[dim]
        if new.settings == _EXPAND:  # A fill has its cells only where the base has some.
            old, items = self._call(torch.narrow, base, dim, start, stop - start), _all_same(new)
            new = self._node(new.layout, _second, [old, new], [items, items], "a fill")
        before = [self._call(torch.narrow, base, dim, 0, start)] if start else []
        after = [self._call(torch.narrow, base, dim, stop, size - stop)] if stop < size else []
        return self._call(torch.cat, [*before, new, *after], dim)

    def _moved(self, x: Node, shape: Shape) -> Node:
        """A reshape, or else a broadcast."""
        if x.shape == shape:
            return x
        if x.is_uniform:
            return self._moved(x.operands[0], shape)
        settings, made = _RESHAPE, x.layout._replace(shape=shape)
        items = reshaping(x.shape, shape)
        if math.prod(shape) != math.prod(x.shape):
            settings, items = _EXPAND, (*map(Same, range(len(shape) - len(x.shape), len(shape))),)
        to_shape = partial(with_shape, getattr(Tensor, settings))
        return self._node(made, to_shape(shape), [x], [items], settings, resized=to_shape)

    def _applied(self, operation: Any, operands: list[Node], function: Any = None) -> list[Node]:
        """The node of each result of an operation."""
        given = iter(operands)
        leaves = [
            Local(0, next(given).layout) if isinstance(x, (Local, Tensor)) else x
            for x in operation.leaves
        ]
        operation = replace(operation, leaves=leaves)  # It may have been of another size.
        rule, layouts = operation.rule, [each.layout for each in operation.made]
        filled = [x for x in operands if 0 not in x.shape]
        is_one = len(filled) == len(layouts) == 1 and filled[0].layout[2:] == layouts[0][2:]
        if is_one and (rule.is_copy or (len(operands) > 1 and rule.family == "move")):
            return filled
        function = of_tensors(function or operation.function, operation.form, leaves)
        if operation.is_view and "storage_offset" in operation.signatures[0].names:
            raise RefusalError(self._module, "reads a tensor by its strides. Use unfold instead")
        if operation.is_view and layouts and layouts[0].dtype != operands[0].layout.dtype:
            function = partial(_on_a_copy, function)  # It needs the strides that the model had.
        if rule.is_uniform and len(operands) < 2:
            return [self._moved(self._one_cell(operation, layouts[0]), layouts[0].shape)]
        if rule.is_ramp:
            bound = operation.bound(leaves)
            ramp = bound.get("start", 0), bound.get("step", 1)
            return [self._node(layouts[0], function, [], [], f"a ramp {ramp}", ramp=ramp)]
        blanks = [x for x in operation.blanks if isinstance(x, Tensor)]
        named = [x for x in leaves if type(x) is not Local]
        settings, nodes = repr((operation.name, operation.form, named)), []
        for nth, layout in enumerate(layouts):
            described = operation.described
            part = (
                partial(_nth, function, nth) if len(layouts) > 1 or operation.is_view else function
            )
            if isinstance(described, Call):
                place = dict(zip(map(id, blanks), operands, strict=True))
                ordered = [place[id(x)] for x in described[1:] if x is not None]
                ordered += [x for x in operands if x not in ordered]
                nodes.append(self._border(described, ordered, layout, nth, part, settings))
                continue
            if isinstance(described, Statistic):
                reads = [described.read(nth)]
            else:
                reads = described[nth] if described else []
            by_blank = {id(each.source): each.items for each in reads}
            items = [by_blank.get(id(x)) for x in blanks]
            if _only_moves(operation, operands, items, layout):
                nodes.append(self._moved(operands[0], layout.shape))
                continue
            if not _takes_any_strides(operation, items):
                part = partial(_on_contiguous, part)
            node = self._node(layout, part, operands, items, f"{settings} {nth}")
            node.operation, node.is_random = operation, _draws(operation)
            node.is_further_result = nth > 0
            nodes.append(node)
        return nodes

    def _one_cell(self, operation: Operation, layout: Layout) -> Node:
        """The value that a factory such as `full_like` gives all its cells."""
        bound = operation.bound(operation.leaves)
        default = "ones" in operation.name
        value = next(
            (bound[name] for name in ("fill_value", "value", "s") if name in bound), default
        )
        cell = partial(torch.full, (), value, dtype=layout.dtype, device=layout.device)
        return self._node(layout._replace(shape=()), cell, [], [], f"the number {value!r}")

    def _own(self, own: OwnCall, operands: list[Node], layouts: list[Layout]) -> list[Node]:
        described = Call(own.what, operands[0].layout.on_meta())
        parts = [partial(_nth, own, nth) for nth in range(2)] if len(layouts) > 1 else [own]
        return [
            self._border(described, operands, layout, nth, parts[nth], own.text)
            for nth, layout in enumerate(layouts)
        ]

    def _border(
        self, call: Call, operands: list[Node], made: Layout, nth: int, function: Any, settings: str
    ) -> Node:
        """The node of a pad, a window, a spread or a resize."""
        what, weights, (x, *others) = call.what, [None] * (len(operands) - 1), operands
        given, items, shape, _ = items_of(call, made.shape, nth)
        to_shape = None
        if statistic := statistic_of(call):
            items = statistic.read(nth).items
        if isinstance(what, Extending):
            lead = len(given) - what.rank
            pairs = [*[(0, 0)] * lead, *what.pairs]
            if not any(map(any, pairs)):
                return x
            what = Extending(pairs, padded_sides(pairs, [*[ZERO_SIDES] * lead, *what.sides]))
            function, settings = function_of(what), repr(what)
        elif isinstance(what, Resizing):
            to_shape = partial(_resizing, what)
            settings = repr(replace(what, size=None))
        elif what.kind == "adaptive":
            to_shape = None if what.return_indices else partial(_binning, what)
            settings = settings if to_shape is None else repr(replace(what, output_size=None))
        elif what.kind in ("convolution", "transposed", "fold", "unfold"):
            what = _with_widths(what, items[-what.rank :], given, shape)
            function, settings = function_of(what), repr(what)
        node = self._node(
            made._replace(shape=shape),
            function,
            [self._moved(x, given), *others],
            [items, *weights],
            f"{settings} {nth}",
            resized=to_shape,
            what=what,
        )
        return self._moved(node, made.shape)


def _with_widths(what: Sliding, items: Sequence[Any], given: Shape, made: Shape) -> Sliding:
    """A call with its rules worked out, such as "same"."""
    what = with_pairs(what, [item.kernel.widths for item in items])
    if what.kind != "transposed":
        return what
    axes = zip(what.windows, given[-what.rank :], made[-what.rank :], strict=True)
    extras = [length + sum(window.widths) - window.covered(size) for window, size, length in axes]
    return replace(what, output_padding=extras, output_size=None)


def _only_moves(operation: Operation, operands: list[Node], items: Any, made: Layout) -> bool:
    """True for a reshape or a broadcast under any name, and for a move of cells that are alike."""
    if len(operands) != 1 or items[0] is None or operands[0].layout.dtype != made.dtype:
        return False
    x, family = operands[0], operation.rule.family
    if not (family == "move" or (operation.is_view and family is None)):
        return False
    if x.is_uniform:
        return True
    kept = [item for item, length in zip(items[0], x.shape, strict=True) if length != 1]
    dims = [item.dim for item in kept if isinstance(item, Same) and not item.is_reversed]
    regroups = sum(isinstance(item, Regroup) for item in kept)
    return dims == sorted(dims) and len(dims) + regroups == len(kept)


def _parts_of_masked(operation: Operation) -> Function | None:
    """For a write such as `x[x < 0] = 0`, which the table of operations knows only in parts."""
    tensors = [x for x in operation.blanks if isinstance(x, Tensor)]
    is_masked = len(tensors) == 3 and tensors[1].dtype == torch.bool and tensors[2].numel() == 1
    if not is_masked or all(type(x) is Same for x in operation.described[0][0].items):
        return None
    return parts_of(operation.function)


def _as_ramp(x: Tensor) -> tuple[Any, Any] | None:
    """The first value and the step of a vector that has even steps, as from NumPy's `arange`."""
    if x.ndim != 1 or len(x) < 2 or x.dtype not in (torch.int64, torch.float32, torch.float64):
        return None
    first, second = x[:2].tolist()
    ramp = first + (second - first) * np.arange(len(x))
    return (first, second - first) if np.array_equal(ramp, x.numpy(force=True)) else None


def _draws(operation: Operation) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(operation.function, "tags", ())
    if not (is_seeded or operation.rule.family == "recurrence"):
        return False
    return all(operation.named_settings.get(name, True) for name in RANDOM_SWITCHES)


def _takes_any_strides(operation: Operation, items: Sequence[Any]) -> bool:
    """Some of ATen's kernels rely on the function that calls them to lay out their operands."""
    is_product = any(getattr(item, "neutral", None) == 0 for each in items for item in each or ())
    is_kernel = hasattr(operation.function, "overloadpacket") and not operation.is_view
    return not is_kernel or is_product or operation.rule.family in ("pointwise", "move")


def of_tensors(function: Function, form: Form, leaves: list[Any]) -> Function:
    """The function of its tensors alone."""
    places = [place for place, leaf in enumerate(leaves) if type(leaf) is Local]
    assert form is not None
    positional = form[1][0]
    assert positional is not None
    if places == [*range(len(places))] and positional[1][: len(places)] == (None,) * len(places):
        args, kwargs = call(lambda *args, **kwargs: (args, kwargs), form, leaves)
        rest = args[len(places) :]
        if not (rest or kwargs):
            return function
        return lambda *tensors: function(*tensors, *rest, **kwargs)

    def with_tensors(*tensors: Tensor) -> Any:
        filled = [*leaves]
        for place, x in zip(places, tensors, strict=True):
            filled[place] = x
        return call(function, form, filled)

    return with_tensors


def _second(_: Tensor, x: Tensor) -> Tensor:
    return x


def _all_same(x: Node) -> tuple[Item, ...]:
    return (*map(Same, range(len(x.shape))),)


def _nth(function: Function, nth: int, *operands: Tensor) -> Any:
    result = function(*operands)
    return result if isinstance(result, Tensor) else getitem(result, nth)


def _on_contiguous(function: Function, *operands: Tensor) -> Any:
    return function(*map(Tensor.contiguous, operands))


def _on_a_copy(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(x.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _resizing(what: Resizing, shape: Shape) -> Function:
    is_sized = what.size is not None or what.recompute_scale_factor
    return function_of(replace(what, size=shape[2:], scale_factor=None) if is_sized else what)


def _binning(what: Sliding, shape: Shape) -> Function:
    name = f"adaptive_{'max' if what.options else 'avg'}_pool{what.rank}d"
    return partial(getattr(nn.functional, name), output_size=shape[-what.rank :])
