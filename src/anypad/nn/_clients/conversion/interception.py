"""Puts a module's boundary in force while its own code runs, and at no other time.

A `TorchFunctionMode` sees each of PyTorch's functions as it is called. PyTorch keeps a stack of
them for each thread, and at most one of ours is on it. That one has the boundary of the module that
was entered last.

Every method runs under the mode at every call, since nothing shows beforehand that it will not pad.
So the way through `_Interceptor.__torch_function__` is kept short.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from anypad._backends.torch import private
from anypad._backends.torch.private import (
    HIGHER_ORDER_OPERATOR,
    count_function_modes,
    example_size,
    function_mode_at,
    function_modes,
    set_function_modes,
)
from anypad._backends.torch.unconverted import Rewriter
from anypad._spec.modes.pole import OddLongitudesError
from anypad.nn._clients.conversion.routes import Reordering, Route, Scope, TracedRoutes
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.base import in_network, is_proxy
from anypad.nn._layers.sliding import Call, Resizing, Sliding
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.operations import REORDERS, RESHAPES
from anypad.nn._model.statistics import StatisticCall
from anypad.nn._model.table import SPELLINGS, Args, Kwargs, read_call
from anypad.nn._model.watching import APPLY, Proceed

_BORDERS = {function for function, spelling in SPELLINGS.items() if spelling.rule.has_border}
_NORMS = {function for function in _BORDERS if SPELLINGS[function].rule.name.endswith("_norm")}
_MOVES = REORDERS | RESHAPES


class Entry(NamedTuple):
    """A call of one of a module's methods."""

    module: nn.Module
    method: str
    args: Args
    kwargs: Kwargs


class Invocation:
    """The outermost call of a converted module, while it runs."""

    def __init__(self, entry: Entry, record: Callable[..., object] | None = None) -> None:
        self.entry = entry
        self.record = record  # A trace sets it, to note each call and leave it unchanged.
        self.turns: dict[tuple[str, Hashable], int] = {}
        self.is_differentiated = True
        self.has_moved_axes = False  # True once a layer's last axes may be other ones.
        # Both are None for a part of a model, whose own trace would show less than the whole's.
        self.route: Route | None = None
        self.traced: TracedRoutes | None = None

    def turn(self, module: str, key: Hashable) -> int:
        """Counts a call, and says how many such calls the module has made before."""
        count = self.turns.get((module, key), 0)
        self.turns[module, key] = count + 1
        return count

    @functools.cached_property
    def scope(self) -> Scope:
        """What the answers of a trace may depend on, if they are not general."""
        entry = self.entry
        tensors = [x for x in tensors_in((entry.args, entry.kwargs)) if not x.is_nested]
        shapes = [tuple(map(example_size, x.shape)) for x in tensors]
        return type(entry.module).__name__, entry.method, *shapes

    def is_on_traced_route(self) -> bool:
        if self.route is None or self.traced is None:
            return True
        return self.traced.cover(self.route, None if self.traced.agree else self.scope)

    def pad_key(self, x: Tensor, *arguments: Hashable) -> Hashable | None:
        """A key for a pad that a later one with the same arguments may repeat. None in a trace."""
        if is_dynamo_compiling() or self.record is not None or type(x) is not Tensor:
            return None
        return x.ndim, x.dtype, x.device, *arguments

    def keep_in_checkpoints(
        self, frames: list[FrameType], boundary: "_Handler | None" = None
    ) -> None:
        """Has the checkpoints in these frames recompute as a part of this invocation.

        The backward pass runs outside the model. A checkpointed method restores its boundary by
        itself, but a closure must be given the `boundary` of the method that it is in.
        """
        for frame in frames:
            if (found := private.repeated_function(frame)) is not None:
                owner, attribute = found
                if not isinstance(function := getattr(owner, attribute), _Recomputing):
                    function = _Recomputing(function, self)
                    setattr(owner, attribute, function)
                function.boundary = boundary or function.boundary

    def keep_in_all_checkpoints(self) -> None:
        if self.is_differentiated:
            self.keep_in_checkpoints(_callers(to_the_root=True))

    def check_backward_pass(self, module: str) -> None:
        """Refuses a new boundary in an `autograd.Function` whose backward pass would not get it."""
        if not self.is_differentiated or is_dynamo_compiling():
            return
        is_checkpoint = False
        for frame in _callers():
            if frame.f_code is not APPLY:
                is_checkpoint |= private.repeated_function(frame) is not None
            elif is_checkpoint:
                is_checkpoint = False
            elif any(getattr(x, "requires_grad", False) for x in frame.f_locals["args"]):
                raise ValueError(
                    f"{frame.f_locals['cls'].__name__} has its own backward pass, which cannot get "
                    f"the boundary of {module}, so its gradients would be wrong. To train, "
                    "name that module in convert's skip"
                )


class _Handler(Protocol):
    """What this module needs of a `Boundary`, whose own module imports this one."""

    name: str
    is_root: bool
    setting: Setting

    @property
    def has_norms(self) -> bool: ...

    def kept_pad(self, key: Hashable) -> Callable[[Tensor], Tensor] | None: ...

    def may_change(self, what: Sliding | Resizing) -> bool: ...

    def concerns(
        self, call: Call | StatisticCall, invocation: Invocation, function: Hashable
    ) -> bool: ...

    def run_function(
        self,
        call: Call | StatisticCall,
        invocation: Invocation,
        own: Proceed,
        pad_key: Hashable | None,
    ) -> object: ...


class _Thread(threading.local):
    invocation: Invocation | None = None
    graph_scope: Scope = None  # That of the last FX graph to start, whose calls are invocations.


THREAD = _Thread()


def present_invocation(layer: nn.Module, x: Tensor | None) -> Invocation:
    """The invocation that a layer's call is part of, or else one of its own."""
    found = _invocation_in(function_modes()) if is_dynamo_compiling() else THREAD.invocation
    return Invocation(Entry(layer, "forward", (x,), {})) if found is None else found


def _invocation_in(modes: list[TorchFunctionMode]) -> Invocation | None:
    """Compiled code may not write to `THREAD`, so it finds its invocation in the mode."""
    for mode in modes:
        if isinstance(mode, _Interceptor):
            return mode.invocation
    return None


class _Interceptor(Rewriter):
    """Hands each call that has a border to a boundary. With none, it leaves them as they are."""

    def __init__(self, boundary: "_Handler | None", invocation: Invocation) -> None:
        self.boundary, self.invocation = boundary, invocation

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func in _BORDERS:
            if self.boundary is not None:
                return self._on_border(self.boundary, func, args, kwargs or {})
        elif not is_dynamo_compiling() and func in _MOVES:
            self._note_move(func, args, kwargs)
        elif isinstance(func, HIGHER_ORDER_OPERATOR):
            # PyTorch takes a mode off the stack until it returns. That would leave out the body of
            # a `cond`, or of a checkpoint under Dynamo.
            args = [self._entering(argument) for argument in args]
        return func(*args, **kwargs) if kwargs else func(*args)

    def _note_move(
        self, function: Callable[..., object], args: Args, kwargs: Kwargs | None
    ) -> None:
        invocation = self.invocation
        invocation.has_moved_axes = True
        if invocation.route is not None and function in REORDERS:
            arguments = _axes_among([*args, *kwargs.values()] if kwargs else args)
            ndim = args[0].ndim if args and isinstance(args[0], Tensor) else 0
            invocation.route.events.append(Reordering(function, arguments, _calling_line(), ndim))

    def _on_border(
        self, boundary: "_Handler", function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        invocation = self.invocation
        if not is_dynamo_compiling():
            if invocation.route is not None:
                invocation.route.events.append((boundary.name, function, _calling_line()))
            if invocation.record is None:
                if function in _NORMS and not boundary.has_norms:
                    return function(*args, **kwargs)
                if function is F.pad and len(args) == 2:
                    return self._on_pad(boundary, *args, **kwargs)
        return self._convert(boundary, function, args, kwargs)

    def _on_pad(
        self,
        boundary: "_Handler",
        x: Tensor,
        widths: Sequence[int],
        mode: str = "constant",
        value: float | None = None,
    ) -> object:
        """Some models pad before each layer, so a call that repeats another takes a short cut."""
        invocation, key = self.invocation, None
        if {*map(type, widths)} == {int} and not isinstance(value, Tensor):
            if max(widths) <= 0:
                return F.pad(x, widths, mode, value)
            key = invocation.pad_key(x, mode, value, *widths)
            pad = boundary.kept_pad(key)
            if pad is not None and invocation.is_on_traced_route() and self._may_change_call():
                invocation.check_backward_pass(boundary.name)
                return pad(x)
        return self._convert(boundary, F.pad, (x, widths), {"mode": mode, "value": value}, key)

    def _convert(
        self,
        boundary: "_Handler",
        function: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        pad_key: Hashable | None = None,
    ) -> object:
        def own(x: Tensor | None = None) -> object:
            """Runs the call unchanged, but on `x` if that is given."""
            if x is None:
                return function(*args, **kwargs)
            if args:
                return function(x, *args[1:], **kwargs)
            return function(**{**kwargs, "input": x})

        if args and is_proxy(args[0]):
            _check_symbolic(boundary, function, args, kwargs)
            return own()
        call = read_call(function, args, kwargs)
        if call is None or not boundary.concerns(call, self.invocation, function):
            return own()
        if not is_dynamo_compiling() and not self._may_change_call():
            return own()
        return boundary.run_function(call, self.invocation, own, pad_key)

    def _may_change_call(self) -> bool:
        """False if a compiled graph makes the call, and so has changed it already.

        Otherwise, any checkpoint that it is in gets the boundary too.
        """
        invocation = self.invocation
        frames = _callers() if invocation.is_differentiated or private.has_compiled() else []
        if frames and any(map(private.is_compiled_graph, frames)):
            return False
        if invocation.is_differentiated:
            invocation.keep_in_checkpoints(frames, self.boundary)
        return True

    def _entering(self, function: object) -> object:
        if not isinstance(function, (FunctionType, MethodType, partial)):
            return function
        return lambda *args, **kwargs: _under(self, function, args, kwargs)


def _axes_among(arguments: Args) -> tuple[int | str, ...]:
    """The arguments that say how a call reorders axes."""
    found = []
    for argument in arguments:
        if isinstance(argument, (int, str)):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found.extend(_axes_among(argument))
    return tuple(found)


def _calling_line() -> int:
    """The line of the model's code that has called one of PyTorch's functions."""
    frame, ours = inspect.currentframe(), globals()
    while frame is not None and frame.f_globals is ours:
        frame = frame.f_back
    # If the model is all PyTorch's code, this ends at a method's wrapper, and not at its caller.
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return 0 if frame is None else frame.f_lineno


def _check_symbolic(boundary: "_Handler", function: Hashable, args: Args, kwargs: Kwargs) -> None:
    """Refuses a call that `torch.fx.symbolic_trace` makes, unless the boundary would leave it."""
    name = SPELLINGS[function].rule.name
    if function in _NORMS:
        return
    if "pool" in name or name == "interpolate":  # The other rules read shapes.
        call = read_call(function, args, kwargs)
        if isinstance(call, Call) and not boundary.may_change(call.what):
            return
    raise TypeError(
        f"torch.fx.symbolic_trace has no shapes, so it cannot follow the boundary of "
        f"{boundary.name}. Trace the model before you convert it, or export it"
    )


def _with(modes: list[TorchFunctionMode], interceptor: _Interceptor) -> list[TorchFunctionMode]:
    return [*[mode for mode in modes if not isinstance(mode, _Interceptor)], interceptor]


def _under(
    interceptor: _Interceptor, function: Callable[..., object], args: Args, kwargs: Kwargs
) -> object:
    modes = function_modes()
    try:
        set_function_modes(_with(modes, interceptor))
        return function(*args, **kwargs)
    finally:
        set_function_modes(modes)


class _Recomputing:
    """A checkpoint's function, which recomputes as a part of the invocation that it was in."""

    def __init__(self, function: Callable[..., object], invocation: Invocation) -> None:
        self.boundary: _Handler | None = None
        self._function, self._entry = function, invocation.entry
        self._turns = dict(invocation.turns)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        outer, invocation = THREAD.invocation, Invocation(self._entry)
        invocation.turns = dict(self._turns)
        try:
            THREAD.invocation = invocation
            return _under(_Interceptor(self.boundary, invocation), self._function, args, kwargs)
        finally:
            THREAD.invocation = outer


def _callers(*, to_the_root: bool = False) -> list[FrameType]:
    """The frames between a call and the method that it is in, or the outermost such method."""
    frames, frame, ours, count = [], inspect.currentframe(), globals(), 0
    while frame and (frame := frame.f_back):
        if frame.f_globals is not ours:
            frames.append(frame)
        elif frame.f_code is _Recomputing.__call__.__code__:
            return frames
        elif frame.f_code.co_qualname == "intercepted.<locals>.wrapper":
            count = len(frames)
            if not to_the_root:
                break
    return frames[:count]


def intercepted(method: Callable[..., object], name: str) -> Callable[..., object]:
    """Wraps a method so that it runs with its module's boundary in force."""

    def wrapper(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        boundary: _Handler | None = getattr(self, "_anypad_boundary", None)
        if is_dynamo_compiling():  # Its stack is too short for another frame in each module.
            _show_pads()
            modes = function_modes()
            invocation = _invocation_in(modes)
            if invocation is None:
                invocation = Invocation(Entry(self, name, args, kwargs))
            try:
                set_function_modes(_with(modes, _Interceptor(boundary, invocation)))
                return method(self, *args, **kwargs)
            finally:
                set_function_modes(modes)

        # Inside a model, the mode is mostly in force already, and only its boundary must change.
        outer, depth = THREAD.invocation, count_function_modes()
        mode = function_mode_at(depth - 1) if depth else None
        is_root = boundary is not None and boundary.is_root
        if isinstance(mode, _Interceptor) and mode.invocation is outer and not is_root:
            callers = mode.boundary
            try:
                mode.boundary = boundary
                return method(self, *args, **kwargs)
            except OddLongitudesError as error:
                raise in_network(error, self) from None
            finally:
                mode.boundary = callers

        modes = function_modes()
        try:
            _begin(boundary, Entry(self, name, args, kwargs), modes)
            return method(self, *args, **kwargs)
        except OddLongitudesError as error:
            raise in_network(error, self) from None
        finally:
            THREAD.invocation = outer
            set_function_modes(modes)

    # Dynamo keeps only a few programs for each code object, so each method needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)
    return functools.wraps(method)(wrapper)


def intercepted_generator(
    method: Callable[..., Generator[object, object, object]], name: str
) -> Callable[..., object]:
    """Wraps a method that yields, so that its boundary is in force only while it runs."""

    @functools.wraps(method)
    def steps(
        self: nn.Module, /, *args: object, **kwargs: object
    ) -> Generator[object, object, object]:
        generator, sent = method(self, *args, **kwargs), None

        def step(*_: object, **__: object) -> object:
            return generator.send(sent)

        with contextlib.closing(generator):
            try:
                while True:
                    sent = yield intercepted(step, name)(self, *args, **kwargs)
            except StopIteration as stop:
                return stop.value

    return steps


def _begin(boundary: "_Handler | None", entry: Entry, modes: list[TorchFunctionMode]) -> None:
    """Puts a boundary in force, and starts an invocation unless the call is a part of one."""
    invocation = THREAD.invocation
    root = boundary if boundary is not None and boundary.is_root else None
    if invocation is None or (root is not None and _is_called_by_own_method(entry, invocation)):
        THREAD.invocation = invocation = Invocation(_as_it_is_now(entry))
        invocation.is_differentiated = torch.is_grad_enabled()
        # In a backward pass it is a checkpoint, whose route the forward pass has checked.
        if root is not None and not private.is_in_backward_pass():
            invocation.route = Route(is_whole=entry.method in ("forward", "__call__"))
            invocation.traced = root.setting.traced
    set_function_modes(_with(modes, _Interceptor(boundary, invocation)))


def _is_called_by_own_method(entry: Entry, outer: Invocation) -> bool:
    """A method such as `fit` may call the whole model. Each such call is an invocation."""
    is_forward = entry.method == "forward" and outer.entry.method != "forward"
    return is_forward and outer.entry.module is entry.module and outer.record is None


def _as_it_is_now(entry: Entry) -> Entry:
    """A model may change a list or a shape that it is given, before a trace needs it."""

    def view(x: Tensor) -> Tensor:
        return x.detach() if private.is_plain(x) else x

    if not entry.kwargs and all(type(each) is Tensor for each in entry.args):
        return Entry(entry.module, entry.method, tuple(map(view, entry.args)), {})
    args, kwargs = private.map_tensors(view, (entry.args, entry.kwargs))
    return Entry(entry.module, entry.method, args, kwargs)


def _show_pads() -> None:
    """Dynamo would trace into `F.pad`, and show no function mode the call."""
    torch.compiler.allow_in_graph(F.pad)


private.run_while_compiling(_show_pads)
# Dynamo may trace into these. Where a graph break leaves one to Python, it is not compiled in bits.
private.hide_from_dynamo(_begin, _Interceptor.__torch_function__)
