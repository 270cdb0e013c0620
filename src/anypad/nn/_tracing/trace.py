"""Runs a model once, and records how its tensors read each other.

Pads, windows, interpolation and statistics are caught as functions, while their arguments still say
what was meant. All else is caught as ATen's operations, of which there are far fewer.
"""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from anypad._backends.torch.backend import PADDING_OBSERVER
from anypad._backends.torch.private import dispatch_mode_class, map_tensors, tree_leaves
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad.compat._torch import torch_pad
from anypad.nn._calls import READERS, FlatPadding
from anypad.nn._layer import label
from anypad.nn._resizing import Resizing
from anypad.nn._sliding import CALL_OBSERVER, Call, Sliding
from anypad.nn._tracing import layers, operations
from anypad.nn._tracing.statistics import STATISTICS, Statistic, pool_statistic, read_statistic
from anypad.nn._tracing.wiring import Follow, Link, Value, Wiring, tensors_in

Run = Callable[[], Any]

OWN_LAYER = "layer"  # Stands for a function in the key of a call that anypad carries out.
_FROM_PYTHON = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "native_dropout", "multinomial", "exponential")


class Watcher:
    """Sees the functions that a model calls, apart from those inside anypad's own layers."""

    def __init__(self) -> None:
        self._depth = 0
        self._counts: collections.Counter[Any] = collections.Counter()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._counts.clear()
        with contextlib.ExitStack() as stack:
            stack.callback(PADDING_OBSERVER.reset, PADDING_OBSERVER.set(self._on_padding))
            stack.callback(CALL_OBSERVER.reset, CALL_OBSERVER.set(self._on_own_layer))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_Functions(self._on_function))
            yield

    def _key(self, function: Any) -> Any:
        """A key that identifies, in every run, a call that tiling may replace. None for others."""
        if self._depth or not (function in STATISTICS or function in (F.interpolate, OWN_LAYER)):
            return None
        self._counts[function] += 1
        return function, self._counts[function]

    def _inside(self, run: Run) -> Any:
        self._depth += 1
        try:
            return run()
        finally:
            self._depth -= 1

    def _on_padding(self, x: Any, plan: Plan, fills: Fills, run: Run) -> Any:
        return self._inside(run)

    def _on_own_layer(self, call: Call, run: Run) -> Any:
        raise NotImplementedError

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Trace(Watcher):
    def __init__(self, model: nn.Module, x: torch.Tensor) -> None:
        super().__init__()
        self.wiring = Wiring(x)
        self.result: Any = None
        # For each call of a module, its name and its output's tensors. A constant has no value.
        self.exits: list[tuple[str, list[Value | None]]] = []
        self.random: list[str] = []  # The operations that draw random numbers.
        self._model, self._x = model, x
        self._names = {id(module): name for name, module in model.named_modules()}
        self._modules = [model]
        self._is_paused = False

    def run(self, args: Any, kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._on_enter))
            stack.enter_context(watching_outputs(self._on_exit))
            stack.enter_context(self.watching())
            stack.enter_context(_Operations(self._on_operation))
            self.result = self._model(self._x, *args, **kwargs)

    @property
    def place(self) -> str:
        """The name of the module that is running."""
        return self._names[id(self._modules[-1])] or "the model's forward"

    def _paused(self, run: Run) -> Any:
        before, self._is_paused = self._is_paused, True
        try:
            return run()
        finally:
            self._is_paused = before

    def _name(self, function: str) -> str:
        """Names a call after its layer, or else as `module.function()`."""
        module = self._modules[-1]
        name, kind = self._names[id(module)], type(module).__name__
        if hasattr(module, "kernel_size") or "Pool" in kind:
            return self._layer_name(name, module)
        return f"{name}.{function}()".lstrip(".")

    def _layer_name(self, name: str, module: nn.Module) -> str:
        return label(name, module)

    def _on_enter(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._names:
            self._modules.append(module)

    def _on_exit(self, module: nn.Module, args: Any, result: Any) -> None:
        if id(module) in self._names:
            self._modules.pop()
            values = [*map(self.wiring.value, tensors_in(result))]
            self.exits.append((self._names[id(module)], values))

    def _link(
        self,
        name: str,
        operands: Any,
        run: Run,
        describe: Callable[[Any, Any], tuple[Follow, Any]],
        **fields: Any,
    ) -> Any:
        """Records a call as one link. `describe` takes the shapes of its input and its output."""
        if self._depth:
            return run()
        wiring, tensors = self.wiring, tensors_in(operands)
        x, inputs = tensors[0], wiring.values(tensors)
        is_moved = wiring.value(x) is not None
        # Whole numbers are mostly sizes, which `describe` knows better.
        numbers = [repr(each) for each in tree_leaves(operands) if isinstance(each, float)]
        constants = numbers, wiring.origins(tensors)
        result = self._inside(run)
        y, *indices = outputs = tensors_in(result)
        follow, settings = describe(tuple(x.shape), tuple(y.shape))
        if not inputs:
            wiring.constants.add(outputs, [name, settings, constants, x.shape, y.shape])
            return result
        follow = follow if is_moved else layers.for_weights(name)
        made = [*map(wiring.new, outputs)]
        wiring.links.append(Link(name, inputs, made, follow, (settings, constants), **fields))
        for each in [each for each in indices if not each.is_floating_point()]:
            old = wiring.values([each])
            wiring.links.append(Link(name, old, [wiring.new(each)], layers.for_indices(name)))
        return result

    def _on_padding(self, x: Any, plan: Plan, fills: Fills, run: Run) -> Any:
        name, run = self._name("pad"), partial(self._paused, run)
        return self._link(
            name, [x, *fills.values()], run, lambda *_: layers.for_padding(name, plan, fills)
        )

    def _on_own_layer(self, call: Call, run: Run) -> Any:
        key = self._key(OWN_LAYER)
        run = partial(self._on_layer, call, run, None, key)
        statistic = pool_statistic(call)
        return (
            self._on_statistic(statistic, call.what.function, [], run, key) if statistic else run()
        )

    def _on_layer(self, call: Call, run: Run, function: str | None = None, key: Any = None) -> Any:
        what = call.what
        if isinstance(what, Sliding):
            name = self._name(function or what.function)
            return self._link(name, call[1:], run, partial(layers.for_sliding, name, what))
        assert isinstance(what, Resizing)
        name, spreads = self._name("interpolate"), set(call.input.shape[2:]) == {1}
        describe = partial(layers.for_resizing, name, what)
        return self._link(name, call.input, run, describe, spreads=spreads, key=key, what=what)

    def _on_statistic(self, call: Statistic, function: str, others: Any, run: Run, key: Any) -> Any:
        name = self._name(function)
        describe = partial(layers.for_statistic, name, call)
        return self._link(name, [call.input, *others], run, describe, key=key, what=call)

    def _across_channels(self, run: Run, args: Any) -> Any:
        name = self._name("local_response_norm")
        return self._link(name, args, run, lambda *_: layers.for_channels(name))

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        run: Run = partial(function, *args, **kwargs)
        if self._is_paused:
            return run()
        key, call = self._key(function), None
        if function in _FROM_PYTHON:
            result, data = run(), (args[function is torch.Tensor.new_tensor :], kwargs)
            if not tensors_in(data):  # On the meta device, the result no longer shows its values.
                self.wiring.constants.add_literal(result, tree_leaves(data))
            return result
        if function is F.local_response_norm:  # The pool inside it is no layer.
            return self._across_channels(run, args)
        if function in READERS:
            call = READERS[function](*args, **kwargs)
            if isinstance(call.what, FlatPadding):
                self._paused(run)  # What PyTorch refuses must fail here too.
                return torch_pad(call.input, call.what.widths, call.what.mode, call.what.value)
            run = partial(self._run_primitive, call, run)
        if key is not None and (statistic := read_statistic(function, args, kwargs)):
            if call is not None:
                run = partial(self._on_layer, call, run, function.__name__)
            others = [x for x in tree_leaves((args, kwargs)) if x is not statistic.input]
            return self._on_statistic(statistic, function.__name__, others, run, key)
        if call is None or self._depth:
            return run()
        return self._on_layer(call, run, function.__name__, key)

    def _run_primitive(self, call: Call, run: Run) -> Any:
        """Runs one of PyTorch's own convolutions, pools or resizings. Subclasses may record it.

        It sees both the model's calls and those inside anypad's layers.
        """
        return run()

    def _on_operation(self, operation: Any, args: Any, kwargs: Any) -> Any:
        given, named = args, kwargs
        if any(x.is_meta for x in tensors_in((args, kwargs))):  # A new constant may not be meta.
            given, named = map_tensors(lambda x: x.to("meta"), (args, kwargs))
        result = operation(*given, **named)
        if operations.is_write(operation) and isinstance(result, torch.Tensor):
            result = kwargs.get("out", args[0])  # And not the meta tensor that stood in for it.
        if not self._is_paused:
            self._record(
                f"{operation.overloadpacket} in {self.place}", operation, args, kwargs, result
            )
        return result

    def _record(self, name: str, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        if operation.__name__.startswith(_RANDOM):
            self.random.append(name)
        if not self._depth:
            operations.record(self.wiring, name, operation, args, kwargs, result)


@contextlib.contextmanager
def watching_outputs(hook: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    with register_module_forward_hook(hook), warnings.catch_warnings():
        # PyTorch warns that global hooks also see a compiled module's wrapper, as these should.
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        yield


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
