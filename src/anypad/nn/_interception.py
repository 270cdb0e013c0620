"""Puts a boundary in force while a model's own code runs, and at no other time.

A `TorchFunctionMode` sees each of PyTorch's functions as it is called. PyTorch keeps a stack of
them for each thread. At most one of ours is on it: that of the module which was entered last.
"""

import inspect
import warnings
from collections.abc import Callable, Container, Iterator
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from anypad._backends.torch import private

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


class Rewriter(Protocol):
    @property
    def functions(self) -> Container[Any]:
        """The functions whose calls it may rewrite."""

    def rewritten(self, function: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """What to run in place of a call, or None to leave it."""


class _Interceptor(TorchFunctionMode):
    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, self._functions = rewriter, rewriter.functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._functions:  # Nearly every call ends here, so this path is kept short.
            # PyTorch takes a mode off the stack until it returns. That would leave out the body of
            # a `cond`, or of a checkpoint under Dynamo.
            if isinstance(func, private.HIGHER_ORDER_OPERATOR):
                args = [self._entering(argument) for argument in args]
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if (run := self.rewriter.rewritten(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            frames = list(_callers(inspect.currentframe()))
            if any(map(private.is_compiled_graph, frames)):  # It was rewritten as it was traced.
                return func(*args, **kwargs)
            _keep_gradients_right(self.rewriter, frames)
        return run()

    def _entering(self, function: Any) -> Any:
        """Wraps an argument that is a function, so that it runs with the rewriter in force."""
        if not isinstance(function, (FunctionType, MethodType, partial)):
            return function
        return lambda *args, **kwargs: call_under(self.rewriter, function, *args, **kwargs)


def is_in_force(rewriter: Rewriter | None) -> bool:
    """True if this rewriter is the active one. With None, True if none is active."""
    for depth in range(private.count_function_modes()):
        if isinstance(mode := private.function_mode_at(depth), _Interceptor):
            return mode.rewriter is rewriter
    return rewriter is None


def call_under(
    rewriter: Rewriter | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a function with `rewriter` in force. With None, no call inside it is rewritten."""
    if is_in_force(rewriter):
        return function(*args, **kwargs)
    modes, wanted = [], []
    for depth in range(private.count_function_modes()):
        modes.append(private.function_mode_at(depth))
        if not isinstance(modes[-1], _Interceptor):
            wanted.append(modes[-1])
    try:
        private.set_function_modes(
            wanted if rewriter is None else [*wanted, _Interceptor(rewriter)]
        )
        return function(*args, **kwargs)
    finally:
        private.set_function_modes(modes)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames between an intercepted call and the method that put the boundary in force.

    `frame` is left out: it stores the result, and that cycle would keep the tensors alive.
    """
    while frame and (frame := frame.f_back) and frame.f_code is not call_under.__code__:
        yield frame


def _keep_gradients_right(rewriter: Rewriter, frames: list[FrameType]) -> None:
    """Makes checkpoints recompute under the same boundary, and warns of custom backward passes.

    The backward pass runs outside the model, where no boundary is in force. A checkpointed module
    or method restores the boundary by itself, but a closure must be wrapped.
    """
    is_checkpoint = False
    for frame in frames:
        if (found := private.repeated_function(frame)) is not None:
            function, is_checkpoint = getattr(*found), True
            if getattr(function, "func", None) is not call_under:
                setattr(*found, partial(call_under, rewriter, function))
        elif frame.f_code is _APPLY:
            inputs = frame.f_locals["args"]
            if not is_checkpoint and any(getattr(x, "requires_grad", False) for x in inputs):
                warnings.warn(
                    f"the forward pass of {frame.f_locals['cls'].__name__} got a new boundary, but "
                    "its own backward pass did not, so its gradients are wrong at the border. To "
                    "train it, name the module that calls it in convert's skip=",
                    stacklevel=3,
                )
            is_checkpoint = False
