"""Lets `convert` change the calls in an FX graph, such as an exported program's.

A graph module makes its class anew whenever it is copied or recompiled, so no derived class would
last. Each call that has a boundary moves into a submodule, which is converted like any other. One
more submodule comes first, and has the graph traced.
"""

import copy
from collections.abc import Callable

from torch import fx, nn

from anypad.nn._clients.conversion.interception import present_invocation
from anypad.nn._model.table import SPELLINGS, at_path

ENTRY = "anypad_entry"


class _GraphCall(nn.Module):
    """A module that makes one call of one of PyTorch's functions, in place of a graph's node."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = function  # A name, since ATen's operators cannot be pickled.

    def forward(self, *args: object, **kwargs: object) -> object:
        return at_path(self.function)(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"torch.{self.function}"


class _GraphEntry(nn.Module):
    """Gets the graph's inputs. In a trace of its own, it runs a twin of the rest of the graph."""

    def __init__(self, twin: fx.GraphModule) -> None:
        super().__init__()
        vars(self)["twin"] = twin  # No submodule, since it shares the graph's parameters.

    def forward(self, *inputs: object) -> object:
        invocation, attributes = present_invocation(self, None), vars(self)
        if invocation.record is not None:
            return attributes["twin"](*inputs) if invocation.entry.module is self else None
        return attributes["_anypad_boundary"].answers.learn_graph(invocation)


def move_into_modules(module: nn.Module) -> None:
    if not isinstance(module, fx.GraphModule):
        return
    for node in module.graph.nodes:
        spelling = SPELLINGS.get(node.target) if node.op == "call_function" else None
        if spelling is not None and spelling.rule.has_border:
            name = f"{node.name}_call"
            module.add_module(name, _GraphCall(spelling.path).train(module.training))
            node.op, node.target = "call_module", name
    if any(node.op == "call_module" for node in module.graph.nodes):
        graph = copy.deepcopy(module.graph)
        graph.set_codegen(fx.graph.CodeGen())  # Its inputs are flat already.
        module.add_module(ENTRY, _GraphEntry(fx.GraphModule(module, graph)).train(module.training))
        inputs = module.graph.find_nodes(op="placeholder")
        with module.graph.inserting_after(inputs[-1] if inputs else None):
            module.graph.call_module(ENTRY, tuple(inputs))
    module.recompile()


def move_back(module: nn.Module) -> None:
    if not isinstance(module, fx.GraphModule):
        return
    for node in module.graph.find_nodes(op="call_module"):
        name, child = node.target, module.get_submodule(node.target)
        if isinstance(child, _GraphCall):
            node.op, node.target = "call_function", at_path(child.function)
            delattr(module, name)
        elif isinstance(child, _GraphEntry):
            module.graph.erase_node(node)
            delattr(module, name)
    module.recompile()


def snapshot(module: nn.Module) -> Callable[[], None]:
    """A function that gives a graph module back its present graph and submodules."""
    if not isinstance(module, fx.GraphModule):
        return lambda: None
    graph, children = copy.deepcopy(module.graph), dict(module.named_children())

    def restore() -> None:
        for name in {*dict(module.named_children())} - {*children}:
            delattr(module, name)
        for name, child in children.items():
            module.add_module(name, child)
        module.graph = graph

    return restore
