"""Sees the calls that a running model makes, for a trace or for a client that replaces some."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anypad._backends.torch.backend import PADDING_OBSERVER
from anypad._backends.torch.private import map_tensors
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad.nn._layers.sliding import CALL_OBSERVER, Call
from anypad.nn._model.table import SPELLINGS, Rule, read_call

Proceed: TypeAlias = Callable[[], Any]  # Runs a call as it was made.
# The arguments of a function that is not ours.
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

# A frame with this code runs an `autograd.Function`.
APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
OWN_LAYER = Rule("layer", lambda call: call, "call")  # Of a call that anypad carries out.


class Watcher:
    """Sees each call that has a rule above ATen's level, and none of the calls inside it."""

    def __init__(self) -> None:
        self._depth = 0
        self._counts: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._counts.clear()
        with contextlib.ExitStack() as stack, eagerly():
            stack.callback(PADDING_OBSERVER.reset, PADDING_OBSERVER.set(self._on_padding))
            stack.callback(CALL_OBSERVER.reset, CALL_OBSERVER.set(self._on_own_layer))
            stack.enter_context(Functions(self._on_function))
            yield

    def inside(self, run: Proceed) -> Any:
        self._depth += 1
        try:
            return run()
        finally:
            self._depth -= 1

    def _key(self, rule: Rule) -> Any:
        """A key that identifies a call in every run."""
        self._counts[rule.name] += 1
        return rule.name, self._counts[rule.name]

    def _on_padding(self, x: Any, plan: Plan, fills: Fills, run: Proceed) -> Any:
        return self.inside(run)

    def _on_own_layer(self, call: Call, run: Proceed) -> Any:
        return run() if self._depth else self._on_call(OWN_LAYER, lambda: call, call[1:], run)

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        run, spelling = runner(function, args, kwargs), SPELLINGS.get(function)
        if spelling is None or spelling.rule.level != "call":
            return function(*args, **kwargs)
        if self._depth:
            return run()
        read = partial(read_call, function, args, kwargs)
        return self._on_call(spelling.rule, read, (args, kwargs), run)

    def _on_call(self, rule: Rule, read: Proceed, arguments: Any, run: Proceed) -> Any:
        raise NotImplementedError


def runner(function: Any, args: Any, kwargs: Any) -> Proceed:
    """Runs a function, or on the meta device the stand-in that its rule may have."""
    if function not in SPELLINGS or not (args and getattr(args[0], "is_meta", False)):
        return partial(function, *args, **kwargs)

    def run() -> Any:
        # Some functions check the devices of their weights. Whole numbers may be widths.
        given, named = map_tensors(
            lambda x: x.to("meta") if x.is_floating_point() else x, (args, kwargs)
        )
        on_meta = SPELLINGS[function].rule.on_meta
        return on_meta(function, *given, **named) if on_meta else function(*given, **named)

    return run


@contextlib.contextmanager
def hooked(model: nn.Module, after: Any, before: Any = None) -> Iterator[None]:
    """Gives each of a model's modules these hooks, around any of its own."""
    modules = {*model.modules()}

    def for_these(hook: Any) -> Any:  # A copy that is made meanwhile gets the hooks too.
        return lambda module, *more: hook(module, *more) if module in modules else None

    with contextlib.ExitStack() as stack:
        for module in modules:  # A TorchScript module's own methods would refuse them.
            stack.enter_context(nn.Module.register_forward_hook(module, for_these(after)))
            if before is not None:
                register = nn.Module.register_forward_pre_hook
                stack.enter_context(register(module, for_these(before), prepend=True))
        yield


def eagerly() -> Any:
    """A context in which compiled parts run as plain Python. There are none without Dynamo."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


class Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
