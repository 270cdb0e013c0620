"""Puts a module's boundary in force while its own code runs, and at no other time.

A `TorchFunctionMode` sees each of PyTorch's functions as it is called. PyTorch keeps a stack of
them for each thread. At most one of ours is on it: that of the module which was entered last.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from anypad._backends.torch import private
from anypad._backends.torch.private import function_modes, set_function_modes
from anypad._backends.torch.unconverted import Rewriter
from anypad._spec.modes.pole import OddLongitudesError
from anypad.nn._clients.conversion.habits import Habit, dice, shapes_in, signature_of
from anypad.nn._layers.base import in_network, is_proxy
from anypad.nn._model.operations import READS_VALUES, REORDERS
from anypad.nn._model.table import SPELLINGS, read_call
from anypad.nn._model.watching import APPLY

_BORDERS = {function for function, spelling in SPELLINGS.items() if spelling.rule.has_border}
_NOTED = READS_VALUES | REORDERS


class Run:
    """The outermost call of a converted module. `entry` has the module, method and arguments."""

    def __init__(self, entry: Any, record: Any = None) -> None:
        self.entry = entry
        self.record = record  # A trace sets it, to note each call and leave it unchanged.
        self.turns: dict[Any, int] = {}
        self.quiet: Any = ()
        self.habit: Habit | None = None  # None where there is none to learn.
        self.is_habitual = False  # True if it repeats a run that has formed a habit.
        self.watched: set[Any] = set()
        self.interceptor: _Interceptor | None = None  # The mode that is in force.
        self.is_differentiated = True
        self.is_reordered = False  # True once the model has put some axes in another order.
        self.dice: Any = None

    def turn(self, module: str, key: Any) -> int:
        """How many such calls the module has made before."""
        count = self.turns.get((module, key), 0)
        self.turns[module, key] = count + 1
        return count

    @functools.cached_property
    def scope(self) -> Any:
        """What the answers of a trace may depend on, if they are not general."""
        module, method, *arguments = self.entry
        return type(module).__name__, method, *shapes_in(arguments)

    def keep_in_checkpoints(self, frames: list[FrameType], boundary: Any = None) -> None:
        """Has the checkpoints in these frames recompute as a part of this run.

        The backward pass runs outside the model. A checkpointed method restores its boundary by
        itself, but a closure must be given the `boundary` of the method that it is in.
        """
        for frame in frames:
            if (found := private.repeated_function(frame)) is not None:
                if not isinstance(again := getattr(*found), _Again):
                    setattr(*found, again := _Again(again, self))
                again.boundary = boundary or again.boundary

    def keep_in_all_checkpoints(self) -> None:
        if self.is_differentiated:
            self.keep_in_checkpoints(_callers(to_the_root=True))

    def key_of(self, x: Any, *arguments: Any) -> Any:
        """A key for a call that a later one with the same arguments may repeat. None in a trace."""
        if is_dynamo_compiling() or self.record is not None or type(x) is not Tensor:
            return None
        return x.ndim, x.dtype, x.device, *arguments

    def check_backward_pass(self, module: str) -> None:
        """Refuses a new boundary in an `autograd.Function` whose backward pass would not get it."""
        is_checkpoint = False
        for frame in _callers() if self.is_differentiated and not is_dynamo_compiling() else ():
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


class _Thread(threading.local):
    run: Run | None = None
    graph_scope: Any = None  # That of the last FX graph to start. Its calls are runs of their own.


THREAD = _Thread()


def present_run(layer: nn.Module, x: Any) -> Run:
    """The run that a layer's call is part of, or else one of its own."""
    if is_dynamo_compiling():
        runs = [mode.run for mode in function_modes() if isinstance(mode, _Interceptor)]
        return runs[0] if runs else Run((layer, "forward", (x,), {}))
    return THREAD.run or Run((layer, "forward", (x,), {}))


class _Interceptor(Rewriter):
    def __init__(self, boundary: Any, run: Run, method: Any = None) -> None:
        self.boundary, self.run, self.method = boundary, run, method
        self.calls, self.usual = 0, -1  # Those that it has had to change, and will have by habit.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BORDERS and self.boundary is not None:
            if func is F.pad and len(args) == 2 and not (is_dynamo_compiling() or self.run.record):
                return self._on_pad(*args, **kwargs or {})
            return self._on_border(func, args, kwargs or {})
        if isinstance(func, private.HIGHER_ORDER_OPERATOR):
            # PyTorch takes a mode off the stack until it returns. That would leave out the body of
            # a `cond`, or of a checkpoint under Dynamo.
            args = [self._entering(argument) for argument in args]
        elif not is_dynamo_compiling() and func in _NOTED:
            self.run.is_reordered |= func in REORDERS
            self.run.habit = None if func in READS_VALUES else self.run.habit
        return func(*args, **kwargs) if kwargs else func(*args)

    def end(self) -> None:
        self.run.interceptor = None
        set_function_modes(_with(function_modes(), None))

    def _on_pad(self, x: Tensor, widths: Any, mode: str = "constant", value: Any = None) -> Any:
        """Some models pad before each layer, so a call that repeats another takes a short cut."""
        key = None
        if {*map(type, widths)} == {int} and not isinstance(value, Tensor):
            if max(widths) <= 0:
                return F.pad(x, widths, mode, value)
            key = self.run.key_of(x, mode, value, *widths)
            if (pad := self.boundary.calls.prepared.get(key)) is not None and self._prepare():
                if self.run.is_differentiated:
                    self.run.check_backward_pass(self.boundary.name)
                return pad(x)
        return self._on_border(F.pad, (x, widths), {"mode": mode, "value": value}, key)

    def _on_border(self, function: Any, args: Any, kwargs: Any, key: Any = None) -> Any:
        def own(*x: Tensor) -> Any:
            if x and not args:
                return function(**{**kwargs, "input": x[0]})
            return function(*x, *args[len(x) :], **kwargs)

        boundary, run = self.boundary, self.run
        if args and is_proxy(args[0]):
            _check_symbolic(boundary, function, args, kwargs)
            return own()
        call = read_call(function, args, kwargs)
        if call is None or not boundary.concerns(call, run, function):
            return own()
        if not is_dynamo_compiling() and not self._prepare():
            return own()
        return boundary.run_function(call, run, own, key)

    def _prepare(self) -> bool:
        """Notes a call that may change. False if a compiled graph makes it, and has changed it."""
        run, self.calls = self.run, self.calls + 1
        if run.habit is not None and self.calls > run.habit.busy.get(self.method, 0):
            run.habit.busy[self.method] = self.calls
        frames = _callers() if run.is_differentiated or private.has_compiled() else []
        if frames and any(map(private.is_compiled_graph, frames)):
            return False
        if run.is_differentiated:
            run.keep_in_checkpoints(frames, self.boundary)
        return True

    def _entering(self, function: Any) -> Any:
        if not isinstance(function, (FunctionType, MethodType, partial)):
            return function
        return lambda *args, **kwargs: _under(self, function, *args, **kwargs)


def _check_symbolic(boundary: Any, function: Any, args: Any, kwargs: Any) -> None:
    name = SPELLINGS[function].rule.name
    is_readable = "pool" in name or name == "interpolate"
    if "norm" in name or (
        is_readable and not boundary.may_change(read_call(function, args, kwargs).what)
    ):
        return
    raise TypeError(
        f"torch.fx.symbolic_trace has no shapes, so it cannot follow the boundary of "
        f"{boundary.name}. Trace the model before you convert it, or export it"
    )


def _with(modes: list[Any], interceptor: _Interceptor | None) -> list[Any]:
    others = [mode for mode in modes if not isinstance(mode, _Interceptor)] if modes else []
    return others if interceptor is None else [*others, interceptor]


def _under(interceptor: _Interceptor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    modes = function_modes()
    try:
        set_function_modes(_with(modes, interceptor))
        return function(*args, **kwargs)
    finally:
        set_function_modes(modes)


class _Again:
    """A checkpoint's function, which recomputes as a part of the run that it was in."""

    def __init__(self, function: Any, run: Run) -> None:
        self.boundary: Any = None
        self._function, self._entry, self._turns = function, run.entry, dict(run.turns)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer, run = THREAD.run, Run(self._entry)
        run.turns, run.interceptor = dict(self._turns), _Interceptor(self.boundary, run)
        try:
            THREAD.run = run
            return _under(run.interceptor, self._function, *args, **kwargs)
        finally:
            THREAD.run, run.interceptor = outer, None


def _callers(*, to_the_root: bool = False) -> list[FrameType]:
    """The frames between a call and the method that it is in, or the outermost one of its run."""
    frames, frame, ours, count = [], inspect.currentframe(), globals(), 0
    while frame and (frame := frame.f_back):
        if frame.f_globals is not ours:
            frames.append(frame)
        elif frame.f_code.co_qualname in ("_Again.__call__", "intercepted.<locals>.wrapper"):
            count = len(frames)
            if not to_the_root or frame.f_code.co_qualname == "_Again.__call__":
                break
    return frames[:count]


def intercepted(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wraps a method so that it runs with its module's boundary in force."""

    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        boundary = getattr(self, "_anypad_boundary", None)
        if is_dynamo_compiling():  # Its stack is too short for another frame in each module.
            _show_pads()
            modes = function_modes()
            runs = [mode.run for mode in modes if isinstance(mode, _Interceptor)]
            run = runs[0] if runs else Run((self, name, args, kwargs))
            try:
                set_function_modes(_with(modes, _Interceptor(boundary, run)))
                return method(self, *args, **kwargs)
            finally:
                set_function_modes(modes)

        outer = THREAD.run
        if outer is not None and outer.interceptor is None and (boundary, name) in outer.quiet:
            return method(self, *args, **kwargs)
        modes, interceptor = function_modes(), None if outer is None else outer.interceptor
        try:
            run = _begin(boundary, (self, name, args, kwargs), modes)
            result = method(self, *args, **kwargs)
            if run is not outer:
                _finish(run)
            return result
        except OddLongitudesError as error:
            raise in_network(error, self) from None
        finally:
            if THREAD.run is not None:
                THREAD.run.interceptor = interceptor if THREAD.run is outer else None
            THREAD.run = outer
            set_function_modes(modes)

    # Dynamo keeps only a few programs for each code object, so each method needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)
    return functools.wraps(method)(wrapper)


def intercepted_generator(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wraps a method that yields, so that its boundary is in force only while it runs."""

    @functools.wraps(method)
    def steps(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        generator, sent = method(self, *args, **kwargs), None

        def step(*_: Any, **__: Any) -> Any:
            if THREAD.run is not None:
                THREAD.run.habit = None  # Each step may do something else.
            return generator.send(sent)

        with contextlib.closing(generator):
            try:
                while True:
                    sent = yield intercepted(step, name)(self, *args, **kwargs)
            except StopIteration as stop:
                return stop.value

    return steps


def _begin(boundary: Any, entry: Any, modes: list[Any]) -> Run:
    """Starts a run if none is under way, and puts a mode in force unless the method is quiet."""
    module, name, args, kwargs = entry
    run, is_whole = THREAD.run, name == "forward" and boundary is not None and boundary.is_root
    # Another method may call the whole model, as to train it. Each such call is a run of its own.
    if run is None or (
        is_whole and run.record is None and run.entry[0] is module and run.entry[1] != name
    ):
        THREAD.run = run = Run(entry)
        run.is_differentiated = torch.is_grad_enabled()
        if boundary is not None and (signature := signature_of(name, args, kwargs)):
            run.habit = boundary.habits.of(module, signature)
            run.quiet = run.habit.quiet
            run.is_habitual = run.habit.is_formed
            run.dice = None if run.is_habitual else dice()
        if not run.is_habitual:
            # A model may change a list or a shape that it is given, before a trace needs it.
            run.entry = module, name, *private.map_tensors(_as_it_is_now, (args, kwargs))
    method, run.interceptor = (boundary, name), None
    if method not in run.quiet:
        run.interceptor = _Interceptor(boundary, run, method)
        run.watched.add(method)
        if run.habit is not None and run.is_habitual:
            run.interceptor.usual = run.habit.busy.get(method, -1)
    set_function_modes(_with(modes, run.interceptor))
    return run


def _as_it_is_now(x: Tensor) -> Tensor:
    return x.detach() if private.is_plain(x) else x


def _finish(run: Run) -> None:
    if run.habit is not None and not run.is_habitual and run.dice == dice():
        run.habit.quiet, run.habit.is_formed = run.watched - run.habit.busy.keys(), True


def _show_pads() -> None:
    """Dynamo would trace into `F.pad`, and show no function mode the call."""
    torch.compiler.allow_in_graph(F.pad)


private.run_while_compiling(_show_pads)
# Dynamo may trace into these. Where a graph break leaves one to Python, it is not compiled in bits.
private.hide_from_dynamo(_begin, _finish, _Interceptor.__torch_function__)
