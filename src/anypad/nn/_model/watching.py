"""Sees the calls that a running model makes, for a trace or for a client that replaces some."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anypad._backends.torch.backend import PADDING_OBSERVER
from anypad._backends.torch.private import map_tensors
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad.nn._layers.sliding import CALL_OBSERVER, Call, Result
from anypad.nn._model.table import SPELLINGS, Args, Kwargs, Rule, read_call

CallKey: TypeAlias = tuple[str, int]  # A rule's name, and which of its calls this is.
Proceed: TypeAlias = Callable[[], Any]  # Runs a call as it was made.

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

    def inside(self, run: Callable[[], Result]) -> Result:
        """Runs something whose calls are not to be seen."""
        self._depth += 1
        try:
            return run()
        finally:
            self._depth -= 1

    def _key(self, rule: Rule) -> CallKey:
        """A key that identifies a call in every run."""
        self._counts[rule.name] += 1
        return rule.name, self._counts[rule.name]

    def _on_padding(
        self, x: torch.Tensor, plan: Plan, fills: Fills, run: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        return self.inside(run)

    def _on_own_layer(self, call: Call, run: Proceed) -> object:
        if self._depth:
            return run()
        return self._on_call(OWN_LAYER, lambda: call, (call.input, call.weight, call.bias), run)

    def _on_function(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        run, spelling = runner(function, args, kwargs), SPELLINGS.get(function)
        if spelling is None or spelling.rule.level != "call":
            return function(*args, **kwargs)
        if self._depth:
            return run()
        read = partial(read_call, function, args, kwargs)
        return self._on_call(spelling.rule, read, (args, kwargs), run)

    def _on_call(self, rule: Rule, read: Proceed, arguments: object, run: Proceed) -> object:
        """Runs or replaces a call. `read` gives its `Call` or `Statistic`, if it has one."""
        raise NotImplementedError


def runner(function: Callable[..., object], args: Args, kwargs: Kwargs) -> Proceed:
    """Runs a function, or on the meta device the stand-in that its rule may have."""
    if function not in SPELLINGS or not (args and getattr(args[0], "is_meta", False)):
        return partial(function, *args, **kwargs)

    def run() -> object:
        # Some functions check the devices of their weights. Whole numbers may be widths.
        given, named = map_tensors(
            lambda x: x.to("meta") if x.is_floating_point() else x, (args, kwargs)
        )
        on_meta = SPELLINGS[function].rule.on_meta
        return on_meta(function, *given, **named) if on_meta else function(*given, **named)

    return run


@contextlib.contextmanager
def hooked(
    model: nn.Module, after: Callable[..., None], before: Callable[..., None] | None = None
) -> Iterator[None]:
    """Gives each of a model's modules these hooks, around any of its own."""
    modules = {*model.modules()}

    def for_these(hook: Callable[..., None]) -> Callable[..., None]:
        # A copy that is made meanwhile gets the hooks too.
        return lambda module, *more: hook(module, *more) if module in modules else None

    with contextlib.ExitStack() as stack:
        for module in modules:  # A TorchScript module's own methods would refuse them.
            stack.enter_context(nn.Module.register_forward_hook(module, for_these(after)))
            if before is not None:
                register = nn.Module.register_forward_pre_hook
                stack.enter_context(register(module, for_these(before), prepend=True))
        yield


def eagerly() -> contextlib.AbstractContextManager[object]:
    """A context in which compiled parts run as plain Python. There are none without Dynamo."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


class Functions(TorchFunctionMode):
    """Has `handle(function, args, kwargs)` run each of PyTorch's functions."""

    def __init__(self, handle: Callable[..., object]) -> None:
        self._handle = handle

    def __torch_function__(
        self, func: object, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._handle(func, args, kwargs or {})
