"""Runs a model once, and records each operation in a graph, as its rule describes it.

Calls are seen at two depths. A function mode sees those that are best described whole, such as a
convolution or a group norm. A dispatch mode sees all the others, once they have come down to ATen's
operations. While a call is recorded whole, nothing inside it is.

The model mostly runs on the meta device. Constants that it makes get real values all the same,
since it may keep them in a cache that the real model reads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from anypad._backends.torch.private import (
    HIGHER_ORDER_OPERATOR,
    dispatch_mode_class,
    is_transforming,
    map_tensors,
    schema_of,
    tree_leaves,
)
from anypad._spec.fills import Fills
from anypad._spec.modes.copying import Constant
from anypad._spec.plan import Plan
from anypad.nn._layers.base import label
from anypad.nn._layers.sliding import Call, Extending, Sliding
from anypad.nn._model import operations
from anypad.nn._model.borders import items_of
from anypad.nn._model.graph import Graph, Node, inputs_in, storage_of, tensors_in
from anypad.nn._model.items import Mix, TensorRead, reshaping
from anypad.nn._model.statistics import statistic_of
from anypad.nn._model.table import SPELLINGS, Args, Kwargs, Rule, bind, signature_of
from anypad.nn._model.watching import (
    OWN_LAYER,
    CallKey,
    Functions,
    Proceed,
    Watcher,
    hooked,
    runner,
)

_FROM_PYTHON = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_TO_PYTHON = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# The arguments that may follow the input's size, and that items describe better.
_SIZES = {
    *("size", "shape", "output_size", "normalized_shape", "stride", "kernel_size", "repeats"),
    *("start", "end", "split_size", "split_sizes", "length", "N", "C", "HxW"),
}


class NeedsValuesError(RuntimeError):
    """The model reads the values of a tensor, which a trace on the meta device does not have."""


class EmptyOutputError(ValueError):
    """Says which layer's window is larger than its input."""


class Exit(NamedTuple):
    """One call of a module, with the nodes of the tensors that it returned."""

    module: str
    nodes: list[Node]


class Trace(Watcher):
    """One run of a model: its `graph`, its `result`, and what each module returned."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.graph = model, Graph()
        self.result: object = None
        self.exits: list[Exit] = []
        self.random: list[str] = []  # The operations that draw random numbers.
        self._names = {id(module): name for name, module in model.named_modules()}
        self._modules = [model]
        # A model may keep a constant in a global cache. With a device here, that gets real values.
        self.device: torch.device | str | None = None
        self._voided = WeakIdKeyDictionary()  # Real memory that a meta tensor has been written to.

    def run(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        graph = self.graph
        inputs = inputs_in((args, kwargs))
        graph.inputs = [graph.add(x, name="the input", is_constant=False) for x in inputs]
        hooks = hooked(self.model, self._on_exit, self._on_enter)
        with hooks, self.watching(), Operations(self._on_operation):
            self.result = function(*args, **kwargs)
        # The last operation stands in for an output that is an opaque object.
        graph.outputs = [*map(graph.node, tensors_in(self.result))] or graph.nodes[-1:]

    @property
    def module(self) -> str:
        """The name of the module that is running."""
        return str(self._names[id(self._modules[-1])])

    @property
    def place(self) -> str:
        return self.module or "the model's forward"

    def _name(self, function: str) -> str:
        """Names a call after its layer, or else as `module.function()`."""
        module = self._modules[-1]
        if hasattr(module, "kernel_size") or "Pool" in type(module).__name__:
            return self._layer_name(module)
        return f"{self.module}.{function}()".lstrip(".")

    def _layer_name(self, module: nn.Module) -> str:
        return label(self.module, module)

    def _on_enter(self, module: nn.Module, args: Args) -> None:
        self._modules.append(module)

    def _on_exit(self, module: nn.Module, args: Args, result: object) -> None:
        self.exits.append(Exit(self.module, [*map(self.graph.node, tensors_in(result))]))
        self._modules.pop()

    def _on_padding(self, x: torch.Tensor, plan: Plan, fills: Fills, run: Proceed) -> Any:
        if self._depth or is_transforming():
            return run()
        call = Call(_described_pad(plan, fills), x)
        return self._record_call(self._name("pad"), call, [x, *fills.values()], run)

    def _on_function(self, function: Any, args: Args, kwargs: Kwargs) -> object:
        spelling = None if self._depth or is_transforming() else SPELLINGS.get(function)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            args = args[0], tuple(map(_with_its_values, args[1]))
        if function in _TO_PYTHON and (args[0].is_meta or storage_of(args[0]) in self._voided):
            raise NeedsValuesError(function.__name__)
        if function is torch.Tensor.numpy and not self._depth:  # NumPy may write to a constant.
            x = self.graph.node(args[0])
            self.graph.write(args[0], self.graph.add(args[0], [_as_weight(x)], name="numpy()"))
        if function is torch.ops.higher_order.cond:
            condition, if_true, if_false, operands = args
            is_true = bool(condition)
            with Functions(self._on_function):  # Both branches are traced.
                first, second = if_true(*operands), if_false(*operands)
            return first if is_true else second
        if function in _FROM_PYTHON and self.device and args and not tensors_in(args[-1]):
            is_meta = str(kwargs.get("device", getattr(args[0], "device", None))) == "meta"
            kwargs = {**kwargs, "device": self.device} if is_meta else kwargs
        if spelling and spelling.rule.level == "whole":
            rule, bound = spelling.rule, bind(spelling.signatures, args, kwargs) or {}
            run = partial(self.inside, runner(function, args, kwargs))
            return self.record(self._name(rule.name), rule, bound, run)
        result = super()._on_function(function, args, kwargs)
        data = (args[1:] if function is torch.Tensor.new_tensor else args), kwargs
        if function in _FROM_PYTHON and not (self._depth or tensors_in(data)):
            # On the meta device, the result no longer shows its values.
            for constant in tensors_in(result):
                self.graph.add(constant, name="a constant", settings=_numbers(data))
        return result

    def _on_call(self, rule: Rule, read: Proceed, arguments: object, run: Proceed) -> object:
        key, call = self._key(rule), read()
        if call is None or is_transforming():  # Under `vmap`, only ATen sees the real tensors.
            return run()
        name = call.what.function if rule is OWN_LAYER else rule.name
        return self._record_call(self._name(name), call, arguments, run, key)

    def _record_call(
        self, name: str, call: Any, arguments: object, run: Proceed, key: CallKey | None = None
    ) -> object:
        """Records a `Call` or a `Statistic`."""
        graph, statistic, what = self.graph, statistic_of(call), getattr(call, "what", None)
        _check_room(name, what, call.input)
        x = graph.node(call.input)
        others = [each for each in tensors_in(arguments) if each is not call.input]
        # Whole numbers are mostly sizes. A fill is in the description.
        settings = _numbers(arguments, (float, complex)), getattr(what or call, "settings", None)
        result = self.inside(run)
        # A pad's widths may be tensors too.
        weights = [_as_weight(n) for n in map(graph.node, others) if n.is_floating or key is None]
        fields: dict[str, Any] = {"name": name, "module": self.module}
        for nth, y in enumerate(tensors_in(result)):
            source, made, replay = x, tuple(y.shape), None
            if statistic:
                items = statistic.read(nth).items
            else:
                given, items, made, replay = items_of(call, made, nth)
                if given != x.shape:
                    reshaped = TensorRead(x, reshaping(x.shape, given))
                    source = graph.append(Node(given, x.dtype, [reshaped], **fields))
            reads = [TensorRead(source, items), *weights]
            own: dict[str, Any] = {"settings": settings, "key": key, "what": None if nth else what}
            own |= {"replay": replay, **fields}
            if made == y.shape:
                node = graph.add(y, reads, **own)
            else:
                node = graph.append(Node(made, y.dtype, reads, **own))
                graph.add(y, [TensorRead(node, reshaping(made, y.shape))], **fields)
            self._on_node(node)
        return result

    def _on_node(self, node: Node) -> None:
        """Sees the node of each `Call` or `Statistic`, so that a subclass can end the run."""

    def _on_operation(self, overload: Any, args: Args, kwargs: Kwargs) -> object:
        if isinstance(overload, HIGHER_ORDER_OPERATOR):
            name = f"{overload.name()} in {self.place}"
            run = partial(self.inside, partial(overload, *args, **kwargs))
            return self.record(name, Rule(name, operations.unknown), {"all": (args, kwargs)}, run)
        run = partial(self._run_operation, overload, args, kwargs)
        name = f"{overload.overloadpacket} in {self.place}"
        rule, bound = operations.rule_of(overload), bind((signature_of(overload),), args, kwargs)
        assert bound is not None
        if operations.is_random(overload, bound):
            self.random.append(name)
        if self._depth:
            return run()
        if rule.level == "call":
            if (call := rule.describe(**bound)) is not None:
                return self._record_call(name, call, bound, run)
            rule = rule._replace(describe=operations.unknown)
        result = self.record(name, rule, bound, run, is_write=writes(overload))
        rest = args[1:]
        if rule.is_linear and not any(x.is_meta for x in tensors_in(rest)):
            for nth, y in enumerate(tensors_in(result)):
                self.graph.node(y).replay = partial(_replay, overload, rest, kwargs, nth)
        return result

    def _run_operation(self, overload: Any, args: Args, kwargs: Kwargs) -> object:
        """Runs an operation on the meta device if it reads any tensor that has no values."""
        tensors = tensors_in((args, kwargs))
        read = [] if operations.is_factory(overload) else tensors
        is_void = not overload.is_view and any(storage_of(x) in self._voided for x in read)
        if not (is_void or any(x.is_meta for x in read)):
            is_meant = str(kwargs.get("device") or (tensors and tensors[0].device)) == "meta"
            if is_meant and self.device and not (self._depth or operations.is_random(overload)):
                kwargs = {**kwargs, "device": self.device}
            return overload(*args, **kwargs)
        given, named = map_tensors(lambda x: x.to("meta"), (args, kwargs))
        if "device" in named and operations.rule_of(overload).is_copy:
            named["device"] = torch.device("meta")
        try:
            result = overload(*given, **named)
        except Exception as error:
            if isinstance(error, NotImplementedError) or NEEDS_VALUES.intersection(overload.tags):
                raise NeedsValuesError(str(overload)) from error
            raise
        if writes(overload) and result is named.get("out", given[0]):
            result = kwargs.get("out", args[0])  # And not the meta tensor that stood in for it.
            self._voided[storage_of(result)] = True
        return result

    def record(
        self, name: str, rule: Rule, bound: dict[str, Any], run: Proceed, *, is_write: bool = False
    ) -> object:
        """Runs an operation, and records each output as its rule describes it."""
        graph, tensors = self.graph, tensors_in(bound)
        if any(map(nn.parameter.is_lazy, tensors)):
            return run()
        # An operation such as `squeeze_` changes its operand's shape, so rules get stand-ins.
        nodes = {id(x): graph.node(x) for x in tensors}
        result = run()
        # One such as `_foreach_add_` returns nothing.
        outputs = bound.get("input") if is_write and result is None else result
        for nth, y in enumerate(tensors_in(outputs)):
            arguments, sources = _as_they_were(bound, nodes)
            reads = rule.describe(y=y, nth=nth, **arguments)
            reads = operations.unknown(y, **arguments) if reads is None else reads
            used = {id(each.source) for each in reads}
            unused = [] if is_write or not reads else [i for i in sources if i not in used]
            is_general = rule.is_uniform or (reads and rule.describe is not operations.unknown)
            node = graph.add(
                y,
                [each._replace(source=sources[id(each.source)]) for each in reads]
                + [_as_weight(sources[i]) for i in unused],
                name=name,
                module=self.module,
                settings=_numbers(
                    [v for k, v in bound.items() if not is_general or k not in _SIZES]
                ),
                is_copy=rule.is_copy,
                is_uniform=rule.is_uniform,
            )
            if is_write and id(y) in nodes:
                graph.write(y, node)
        return result


def _replay(overload: Any, rest: Args, kwargs: Kwargs, nth: int, x: torch.Tensor) -> torch.Tensor:
    return tensors_in(overload(x, *map_tensors(torch.Tensor.cpu, rest), **kwargs))[nth]


def _as_they_were(bound: dict[str, Any], nodes: dict[int, Node]) -> tuple[Kwargs, dict[int, Node]]:
    """The arguments, with a stand-in for a tensor that was reshaped in place, and their nodes."""
    x = bound.get("input")
    if not isinstance(x, torch.Tensor) or x.shape == nodes[id(x)].shape:
        return bound, nodes
    old = torch.empty(nodes[id(x)].shape, device="meta")
    return bound | {"input": old}, {id(old): nodes[id(x)]}


def _with_its_values(index: object) -> object:
    """PyTorch would put a list of indices on the meta device."""
    is_listed = isinstance(index, list) and {*map(type, index)} == {int}
    return torch.tensor(index, device="cpu") if is_listed else index


def _as_weight(node: Node) -> TensorRead:
    return TensorRead(
        node, (Mix(None, "takes its weights from along the axis"),) * len(node.shape), True
    )


def _numbers(tree: object, kinds: type | tuple[type, ...] = object) -> list[int | str]:
    """The leaves of these kinds that are no tensors, in a form that two runs can compare."""
    leaves = [each for each in tree_leaves(tree) if not isinstance(each, torch.Tensor)]
    found = [each for each in leaves if isinstance(each, kinds)]
    return [hash(each.tobytes()) if isinstance(each, np.ndarray) else repr(each) for each in found]


def _described_pad(plan: Plan, fills: Fills) -> Extending:
    """The description of a call of `anypad.pad`, from its first padded axis on."""
    constants = [(*b.key, "value") for b in plan.borders if isinstance(b.mode, Constant)]
    whole = Extending.of_plan(plan, {key: fills[key] for key in constants})
    first = next((axis.number for axis in plan.axes if axis.before or axis.after), -1)
    return Extending(whole.pairs[first:], whole.sides[first:])


def _check_room(name: str, what: object, x: torch.Tensor) -> None:
    if not isinstance(what, Sliding) or what.spreads or x.ndim < what.rank:
        return
    sizes = tuple(what.sizes(x))
    try:
        what.counts(sizes)
    except ValueError:
        spans = tuple(window.span + 1 for window in what.windows)
        raise EmptyOutputError(
            f"{name} gets {sizes} cells, but its window covers {spans}"
        ) from None


def writes(overload: Any) -> bool:
    return bool(schema_of(overload).is_mutable) and torch.Tag.inplace_view not in overload.tags


class Operations(dispatch_mode_class()):  # type: ignore[misc]
    """Has `handle(overload, args, kwargs)` run each of ATen's operations."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[..., object]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self, func: object, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._handle(func, args, kwargs or {})
