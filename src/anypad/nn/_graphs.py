"""Lets `convert` change the calls in an FX graph, such as an exported program's.

A graph module makes its class anew whenever it is copied or recompiled, so no derived class would
last. Each call that has a boundary moves into a submodule, which is converted like any other.
"""

import re
from typing import Any

from torch import fx, nn

from anypad.nn._calls import FUNCTIONS

_NAMES = {function: name for name, function in FUNCTIONS.items() if "adaptive" not in name}


class _GraphCall(nn.Module):
    """A module that makes one call of one of PyTorch's functions, in place of a graph's node."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = function  # A name, since ATen's operators cannot be pickled.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[self.function](*args, **kwargs)

    def extra_repr(self) -> str:
        return f"torch.{self.function}"


def calls_in(module: nn.Module) -> dict[fx.Node, _GraphCall]:
    """The nodes that have a boundary, each with the module that would take its place."""
    nodes: Any = module.graph.nodes if isinstance(module, fx.GraphModule) else []
    return {
        node: _GraphCall(_NAMES[node.target])
        for node in nodes
        if node.op == "call_function" and node.target in _NAMES
    }


def convolution_rank(call: _GraphCall) -> int | None:
    match = re.search(r"conv\w*([123])d", call.function)
    return int(match[1]) if match else None


def name_of(node: fx.Node) -> str:
    return f"{node.name}_call"


def move_into_modules(module: Any, calls: dict[fx.Node, _GraphCall]) -> None:
    for node, call in calls.items():
        module.add_module(name_of(node), call.train(module.training))
        node.op, node.target = "call_module", name_of(node)
    module.recompile()
