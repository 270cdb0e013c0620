"""A trace that also lists a model's layers, and records the paths through it."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import nn

from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad.audit import _layer_rules
from anypad.audit._graph import Graph
from anypad.audit._layers import Layer, describe, margins_of
from anypad.audit._paths import Node
from anypad.nn._sliding import Call, Sliding
from anypad.nn._tracing.trace import Run, Trace
from anypad.nn._tracing.wiring import tensors_in

# Takes the layers so far, and whether a head may start here.
IsEnough: TypeAlias = Callable[[list[Layer], bool], bool]

_HEADS = ("flatten", "view", "reshape", "linear")


class EmptyOutputError(Exception):
    """Says which layer's window is larger than its input."""


class _Enough(BaseException):
    """Ends a run early. A model's own `except Exception` does not stop it."""


class PathTrace(Trace):
    """A trace that also lists the layers, and records the graph on which paths are counted.

    `is_enough` may end the run after a layer, or before what may be the start of the model's head.
    """

    def __init__(
        self, model: nn.Module, x: torch.Tensor, is_enough: IsEnough = lambda *_: False
    ) -> None:
        super().__init__(model, x)
        self.graph = Graph(x)
        self.layers: list[Layer] = []
        self.ends: list[Node] = []  # The output of each layer.
        self.hidden: list[str] = []  # Layers that came as ATen's operations, as from TorchScript.
        self._is_enough = is_enough

    def run(self, args: Any, kwargs: Any) -> None:
        with contextlib.suppress(_Enough):
            super().run(args, kwargs)

    def _layer_name(self, name: str, module: nn.Module) -> str:
        return name or type(module).__name__

    def _on_padding(self, x: Any, plan: Plan, fills: Fills, run: Run) -> Any:
        y = super()._on_padding(x, plan, fills, run)
        pads = [*self.graph.pads_of(x), margins_of(plan, fills)]
        self.graph.add(self._name("pad"), [x], [y], _layer_rules.for_padding(plan), pads)
        return y

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if not self._is_paused and name in _HEADS and self._is_enough(self.layers, True):
            raise _Enough
        if function is not F.local_response_norm:
            return super()._on_function(function, args, kwargs)
        y = self._across_channels(partial(self._paused, partial(function, *args, **kwargs)), args)
        self.graph.add(self._name(name), args[:1], [y], lambda counts: counts)
        return y

    def _on_layer(self, call: Call, run: Run, function: str | None = None, key: Any = None) -> Any:
        if not _is_layer(call):
            return super()._on_layer(call, run, function, key)
        sliding, x = call.what, call.input
        name = self._name(function or sliding.function)
        _check_room(name, sliding, x)
        result = super()._on_layer(call, run, function, key)
        y = tensors_in(result)[0]
        if (end := self.graph.node(y)) is not None:  # Or else it works on weights or constants.
            shapes = tuple(x.shape), tuple(y.shape)
            self.layers.append(describe(name, sliding, shapes, self.graph.pads_of(x)))
            self.ends.append(end)
            if self._is_enough(self.layers, False):
                raise _Enough
        return result

    def _run_primitive(self, call: Call, run: Run) -> Any:
        if not _is_layer(call):
            return run()
        result = self._paused(run)
        x, y = call.input, tensors_in(result)[0]
        self.graph.add(self.place, [x], [y], _layer_rules.for_windows(call.what, x.shape, y.shape))
        return result

    def _record(self, name: str, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        super()._record(name, operation, args, kwargs, result)
        if re.match("_?convolution|max_pool|avg_pool", operation.__name__):
            self.hidden.append(name)
        self.graph.add_operation(name, operation, args, kwargs, result)


def _is_layer(call: Call) -> bool:
    return isinstance(call.what, Sliding) and call.what.kind != "unfold"


def _check_room(name: str, call: Sliding, x: torch.Tensor) -> None:
    """Raises EmptyOutputError if a layer's window is larger than its padded input."""
    if call.kind == "transposed":
        return
    sizes = tuple(call.sizes(x))
    try:
        for size, window in zip(sizes, call.windows, strict=False):
            window.output_size(size, ceil=call.ceil_mode)
    except ValueError:
        spans = tuple(window.span + 1 for window in call.windows)
        raise EmptyOutputError(
            f"{name} gets {sizes} cells, but its window covers {spans}"
        ) from None
