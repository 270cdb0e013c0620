"""Modules that run once, on all of their input. Their calls are replaced on a copy of the model."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from anypad._backends.torch.private import map_tensors
from anypad._types import Shape
from anypad.nn._model.graph import Node, tensors_in
from anypad.nn._model.items import Mix, TensorRead, read
from anypad.nn._model.operations import unknown
from anypad.nn._model.subject import first_weight, matching, valued
from anypad.nn._model.table import Args, Kwargs, Rule
from anypad.nn._model.trace import NeedsValuesError, Trace


class StoredCall(NamedTuple):
    """One call of such a module, as a trace saw it."""

    module: str
    arguments: tuple[Args, Kwargs]
    result: object
    inputs: list[Node]
    outputs: list[Node]


def names_in(model: nn.Module, patterns: str | Iterable[str]) -> list[str]:
    """The modules that the patterns name. A list of modules is never called, so its own are."""
    names, waiting = [], [*matching(model, patterns, "whole").items()]
    for name, module in waiting:
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            waiting += [
                (f"{name}.{key}".lstrip("."), each) for key, each in module.named_children()
            ]
        else:
            names.append(name)
    return names


class _Replaced:
    def __init__(self, forward: Callable[..., object], replacement: Callable[..., object]) -> None:
        self._forward, self._replacement = forward, replacement

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._replacement(self._forward, args, kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        """A converted model may have itself traced meanwhile, and must be whole for that."""
        return copy.deepcopy(self._forward, memo)


@contextlib.contextmanager
def replacing(
    model: nn.Module, names: Iterable[str], call: Callable[..., object]
) -> Iterator[None]:
    """Has these modules run `call(name, forward, args, kwargs)` in place of their `forward`."""
    modules = {model.get_submodule(name): name for name in names}
    own = {module: vars(module).get("forward") for module in modules}
    for module, name in modules.items():
        vars(module)["forward"] = _Replaced(module.forward, partial(call, name))
    try:
        yield
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


class StoringTrace(Trace):
    """A trace in which the results of some modules are stored.

    `outputs` gives the result of each call on a tile. Without it, the modules are traced too, or
    if they read values, those of the `original` model are run on ones.
    """

    def __init__(
        self,
        model: nn.Module,
        names: list[str],
        original: nn.Module,
        outputs: Callable[[int], object] | None = None,
    ) -> None:
        super().__init__(model)
        self.calls: list[StoredCall] = []
        self.inner: set[Node] = set()  # The nodes inside those modules.
        self._stored, self._original, self._outputs = names, original, outputs
        self._is_inside = False

    def run(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        with replacing(self.model, self._stored, self._store):
            super().run(function, args, kwargs)

    def _store(
        self, name: str, forward: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        if self._is_inside:
            return forward(*args, **kwargs)
        graph, arguments = self.graph, map_tensors(lambda x: x, (args, kwargs))
        inputs = [*map(graph.node, tensors_in(arguments))]
        start, counts, random = len(graph.nodes), self._counts.copy(), [*self.random]
        self._is_inside = True
        if self._outputs is None:
            result = self._traced(name, partial(forward, *args, **kwargs), arguments)
        else:
            result = self.inside(partial(self._outputs, len(self.calls)))
        self._is_inside, self._counts, self.random = False, counts, random
        inner = [read(y)._replace(source=graph.node(y)) for y in tensors_in(result)]
        self.inner.update(graph.nodes[start:])

        result = self.inside(lambda: map_tensors(torch.empty_like, result))
        reads = [TensorRead(node, (Mix(),) * len(node.shape)) for node in inputs]
        fields = {"name": name, "module": name, "is_stored": True}
        pairs = zip(tensors_in(result), inner, strict=True)
        nodes = [graph.add(y, [made, *reads], **fields) for y, made in pairs]
        self.calls.append(StoredCall(name, arguments, result, inputs, nodes))
        return result

    def _traced(
        self, name: str, run: Callable[[], object], arguments: tuple[Args, Kwargs]
    ) -> object:
        depth = len(self._modules)
        try:
            return run()
        except NeedsValuesError:
            del self._modules[depth:]

        def on_ones() -> object:
            device = getattr(first_weight(self._original), "device", "cpu")
            args, kwargs = map_tensors(partial(valued, device), arguments)
            result = self._original.get_submodule(name).forward(*args, **kwargs)
            return map_tensors(lambda y: y.to("meta"), result)

        rule = Rule(name, unknown)
        return self.record(name, rule, {"all": arguments}, partial(self.inside, on_ones))


def with_shapes(result: object, shapes: list[Shape]) -> object:
    """A traced result whose tensors have other shapes."""
    waiting = iter(shapes)
    return map_tensors(lambda y: y.new_empty(next(waiting)), result)
