"""Runs a model once, and records its layers and its graph.

Pads, convolutions and pools are caught as functions, while their arguments still say what was
meant. All else is caught as ATen's operations, of which there are far fewer.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from anypad._backends.torch.backend import PADDING_OBSERVER
from anypad._backends.torch.private import dispatch_mode_class, map_tensors
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad.audit import _layer_rules
from anypad.audit._graph import Graph, tensors_in
from anypad.audit._layers import Layer, describe, margins_of, mode_name
from anypad.audit._paths import Node
from anypad.audit._windows import Sliding, read_call
from anypad.compat._torch import torch_pad
from anypad.nn._windowed import Windowed

# Takes the layers so far, and whether a head may start here.
IsEnough: TypeAlias = Callable[[list[Layer], bool], bool]

_HEADS = ("flatten", "view", "reshape", "linear")


class EmptyOutputError(Exception):
    """Says which layer's window is larger than its input."""


class _Enough(BaseException):
    """Ends a run early. A model's own `except Exception` does not stop it."""


class Trace:
    """`is_enough` may end the run after a layer, or before what may be the start of a head."""

    def __init__(self, model: nn.Module, x: torch.Tensor, is_enough: IsEnough) -> None:
        self.graph = Graph(x)
        self.layers: list[Layer] = []
        self.ends: list[Node] = []  # The output of each layer.
        self.hidden: list[str] = []  # Layers that came as ATen's operations, as from TorchScript.
        self._is_enough = is_enough
        self._names = {id(module): name for name, module in model.named_modules()}
        self._modules: list[tuple[nn.Module, torch.Tensor | None]] = [(model, None)]
        self._is_paused = False
        with contextlib.ExitStack() as stack:
            stack.callback(PADDING_OBSERVER.reset, PADDING_OBSERVER.set(self._on_padding))
            stack.enter_context(register_module_forward_pre_hook(self._on_enter))
            stack.enter_context(register_module_forward_hook(self._on_exit))
            stack.enter_context(_Functions(self._on_function))
            stack.enter_context(_Operations(self._on_operation))
            stack.enter_context(contextlib.suppress(_Enough))
            # PyTorch warns that global hooks also see a compiled module's wrapper, as these should.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
            model(x)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _name(self, function: str) -> str:
        """A layer goes by its own name, and a function by that of the module that calls it."""
        module = self._modules[-1][0]
        name = self._names[id(module)]
        if hasattr(module, "kernel_size") or "Pool" in type(module).__name__:
            return name or type(module).__name__
        return f"{name}.{function}()".lstrip(".")

    def _on_enter(self, module: nn.Module, args: Any) -> None:
        if id(module) not in self._names:
            return
        x = next(iter(tensors_in(args)), None)
        self._modules.append((module, x))
        if isinstance(module, Windowed) and x is not None:
            _check_room(self._name(""), _own_call(module), x, getattr(module, "ceil_mode", False))

    def _on_exit(self, module: nn.Module, args: Any, result: Any) -> None:
        """Our layers choose how to pad, so their own description is the one to report."""
        if id(module) not in self._names:
            return
        name, (_, x) = self._name(""), self._modules.pop()
        if isinstance(module, Windowed) and x is not None:
            modes = [(mode_name(before), mode_name(after)) for before, after in module._sides()]
            self._add_layer(name, _own_call(module), modes, x, result)

    def _on_padding(self, x: Any, plan: Plan, fills: Fills, pad: Callable[[], Any]) -> Any:
        with self._paused():
            y = pad()
        pads = [*self.graph.pads_of(x), margins_of(plan, fills)]
        self.graph.add(self._name("pad"), [x], [y], _layer_rules.for_padding(plan), pads)
        return y

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if self._is_paused:
            return function(*args, **kwargs)
        if name in _HEADS and self._is_enough(self.layers, True):
            raise _Enough
        if function is F.local_response_norm:  # The pool inside it is no layer.
            with self._paused():
                y = function(*args, **kwargs)
            self.graph.add(self._name(name), args[:1], [y], lambda counts: counts)
            return y
        if function is F.pad:
            with self._paused():
                function(*args, **kwargs)  # What PyTorch refuses must fail here too.
            return torch_pad(*args, **kwargs)
        call = read_call(name, args, kwargs)
        if call is None:
            return function(*args, **kwargs)
        x, name = args[0] if args else kwargs["input"], self._name(name)
        try:
            with self._paused():
                result = function(*args, **kwargs)
        except RuntimeError:
            _check_room(name, call, x)
            raise
        y = tensors_in(result)[0]
        if y.numel() == 0:  # On the meta device, PyTorch 2.10 and earlier may not raise.
            _check_room(name, call, x)
        self.graph.add(name, [x], [y], _layer_rules.for_windows(call, x.shape, y.shape))
        module, given = self._modules[-1]
        if not isinstance(module, Windowed) or given is None:
            self._add_layer(name, call, [(call.mode, call.mode)] * len(call.windows), x, y)
        return result

    def _on_operation(self, operation: Any, args: Any, kwargs: Any) -> Any:
        given, named = args, kwargs
        if any(x.is_meta for x in tensors_in((args, kwargs))):  # A constant made in forward is not.
            given, named = map_tensors(lambda x: x.to("meta"), (args, kwargs))
        result = operation(*given, **named)
        if not self._is_paused:
            module = self._names[id(self._modules[-1][0])] or "the model's forward"
            name = f"{operation.overloadpacket} in {module}"
            if re.match("_?convolution|max_pool|avg_pool", operation.__name__):
                self.hidden.append(name)
            self.graph.add_operation(name, operation, args, kwargs, result)
        return result

    def _add_layer(
        self, name: str, call: Sliding, modes: Any, x: torch.Tensor, result: Any
    ) -> None:
        y = tensors_in(result)[0]
        if (end := self.graph.node(y)) is None:
            return  # It works on weights or constants.
        shapes = tuple(x.shape), tuple(y.shape)
        self.layers.append(describe(name, call, modes, shapes, self.graph.pads_of(x)))
        self.ends.append(end)
        if self._is_enough(self.layers, False):
            raise _Enough


def _own_call(module: Windowed) -> Sliding:
    is_transposed = getattr(module, "transposed", False)
    return Sliding("transposed" if is_transposed else "pool", module._windows())


def _check_room(name: str, call: Sliding, x: torch.Tensor, ceil: bool = False) -> None:
    if call.kind == "transposed":
        return
    sizes = tuple(x.shape[-len(call.windows) :])
    try:
        for size, window in zip(sizes, call.windows, strict=False):
            window.output_size(size, ceil=ceil)
    except ValueError:
        spans = tuple(window.span + 1 for window in call.windows)
        raise EmptyOutputError(
            f"{name} gets {sizes} cells, but its window covers {spans}"
        ) from None


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class _Operations(dispatch_mode_class()):  # type: ignore[misc]
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
