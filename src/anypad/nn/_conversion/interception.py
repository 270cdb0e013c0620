"""Puts a module's boundary in force while its own code runs, and at no other time.

A `TorchFunctionMode` sees each of PyTorch's functions as it is called. PyTorch keeps a stack of
them for each thread. At most one of ours is on it: that of the module which was entered last.

A mode costs each call some microseconds. So a method that had nothing to change runs without one
from then on, for as long as the model is called in the same way.
"""

import functools
import inspect
import operator
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from anypad._backends.torch import private
from anypad._backends.torch.private import function_modes, set_function_modes
from anypad._backends.torch.unconverted import Rewriter
from anypad._spec.modes.pole import OddLongitudesError
from anypad.nn._layer import in_network, is_proxy
from anypad.nn._model.table import SPELLINGS, read_call

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_BORDERS = {function for function, spelling in SPELLINGS.items() if spelling.rule.has_border}
# After one of these, a model may take another branch on the same shapes.
_READ_VALUES = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item),
    *(Tensor.tolist, Tensor.numpy, Tensor.equal, torch.equal, torch.allclose, torch.is_nonzero),
}
_SETTINGS = (bool, int, float, str, type(None))
_MAX_HABITS = 256


@dataclass
class _Habit:
    """The methods that have had calls to change, and those that never have, for one kind of call."""

    busy: set[Any] = field(default_factory=set)
    quiet: set[Any] = field(default_factory=set)


class Habits:
    """A module's habit for each way to call it: its arguments, its submodules and their settings."""

    def __init__(self) -> None:
        self._found: dict[Any, _Habit] = {}
        self._readers: list[tuple[Any, Any]] = []

    def of(self, module: nn.Module, signature: Any) -> _Habit:
        try:
            if self._readers[0][0]() is module:
                return self._found[signature, self._settings()]
        except (LookupError, TypeError):
            pass
        owners = [
            m for m in module.modules() if private.children(m) or "_anypad_boundary" in vars(m)
        ]
        self._readers = [(weakref.ref(each), _settings_reader(each)) for each in [module, *owners]]
        if len(self._found) > _MAX_HABITS:
            self._found = {}
        return self._found.setdefault((signature, self._settings()), _Habit())

    def _settings(self) -> int:
        modules = [(reference(), read) for reference, read in self._readers]
        return hash((*[(read(vars(m)), *private.children(m)) for m, read in modules],))


def _settings_reader(module: nn.Module) -> Any:
    names = [
        name for name, each in vars(module).items() if isinstance(each, _SETTINGS) or callable(each)
    ]
    return operator.itemgetter(*[n for n in names if type(vars(module)[n]).__hash__ is not None])


def signature_of(method: str, args: Any, kwargs: Any) -> Any:
    """What a model's branches may depend on in its arguments."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            return type(leaf), leaf.dtype, *map(private.example_size, leaf.shape)
        return leaf if isinstance(leaf, _SETTINGS) else type(leaf)

    return method, *kwargs, *map(of_leaf, private.tree_leaves((args, kwargs)))


class Run:
    """The outermost call of a converted module. `entry` has the module, method and arguments."""

    def __init__(self, entry: Any, record: Any = None) -> None:
        self.entry = entry
        self.record = record  # A trace sets it, to note each call and leave it unchanged.
        self.turns: dict[Any, int] = {}
        self.quiet: Any = ()
        self.habit: _Habit | None = None  # None where there is none to learn.
        self.watched: set[Any] = set()
        self.is_intercepting = False
        self.is_differentiated = True
        self.dice: Any = None

    def turn(self, boundary: Any, key: Any) -> int:
        """How many such calls the module has made before."""
        count = self.turns.get((boundary.name, key), 0)
        self.turns[boundary.name, key] = count + 1
        return count

    def on_change(self) -> None:
        """Refuses a new boundary in an `autograd.Function` whose backward pass would not get it."""
        is_checkpoint = False
        for frame in _callers() if self.is_differentiated and not is_dynamo_compiling() else ():
            if frame.f_code is not _APPLY:
                is_checkpoint |= private.repeated_function(frame) is not None
            elif is_checkpoint:
                is_checkpoint = False
            elif any(getattr(x, "requires_grad", False) for x in frame.f_locals["args"]):
                raise ValueError(
                    f"{frame.f_locals['cls'].__name__} has its own backward pass, which cannot get "
                    f"the boundary of {THREAD.caller}, so its gradients would be wrong. To train, "
                    "name that module in convert's skip"
                )


class _Thread(threading.local):
    run: Run | None = None
    caller = ""


THREAD = _Thread()


def present_run(layer: nn.Module, x: Tensor) -> Run:
    """The run that a layer's call is part of, or else one of its own."""
    if is_dynamo_compiling():
        runs = [mode.run for mode in function_modes() if isinstance(mode, _Interceptor)]
        return runs[0] if runs else Run((layer, "forward", (x,), {}))
    return THREAD.run or Run((layer, "forward", (x,), {}))


class _Interceptor(Rewriter):
    def __init__(self, boundary: Any, run: Run, method: Any = None) -> None:
        self.boundary, self.run, self.method = boundary, run, method

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BORDERS and self.boundary is not None:
            return self._on_border(func, args, kwargs or {})
        if isinstance(func, private.HIGHER_ORDER_OPERATOR):
            # PyTorch takes a mode off the stack until it returns. That would leave out the body of
            # a `cond`, or of a checkpoint under Dynamo.
            args = [self._entering(argument) for argument in args]
        elif not is_dynamo_compiling() and func in _READ_VALUES:
            self.run.habit = None
        return func(*args, **kwargs) if kwargs else func(*args)

    def _on_border(self, function: Any, args: Any, kwargs: Any) -> Any:
        def own(*x: Tensor) -> Any:
            if x and not args:
                return function(**{**kwargs, "input": x[0]})
            return function(*x, *args[len(x) :], **kwargs)

        if args and is_proxy(args[0]):
            _check_symbolic(self.boundary, function, args, kwargs)
            return own()
        call = read_call(function, args, kwargs)
        if call is None or not self.boundary.concerns(call, self.run, function):
            return own()
        if not is_dynamo_compiling() and not self._prepare():
            return own()
        return self.boundary.run_function(call, self.run, own)

    def _prepare(self) -> bool:
        """Makes checkpoints recompute under this boundary. False if the call has had it already.

        The backward pass runs outside the model. A checkpointed method restores its boundary by
        itself, but a closure must be wrapped.
        """
        run, THREAD.caller = self.run, self.boundary.name
        if run.habit is not None:
            run.habit.busy.add(self.method)
        for frame in _callers():
            if private.is_compiled_graph(frame):
                return False
            found = private.repeated_function(frame) if run.is_differentiated else None
            if found is not None and getattr(getattr(*found), "func", None) is not _again:
                setattr(*found, partial(_again, self, dict(run.turns), getattr(*found)))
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
    others = [mode for mode in modes if not isinstance(mode, _Interceptor)]
    return others if interceptor is None else [*others, interceptor]


def _under(interceptor: _Interceptor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    modes = function_modes()
    try:
        set_function_modes(_with(modes, interceptor))
        return function(*args, **kwargs)
    finally:
        set_function_modes(modes)


def _again(first: _Interceptor, turns: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Recomputes a checkpoint as a part of the run that it was in."""
    outer, run = THREAD.run, Run(first.run.entry)
    run.turns, run.is_intercepting = dict(turns), True
    try:
        THREAD.run = run
        return _under(_Interceptor(first.boundary, run), function, *args, **kwargs)
    finally:
        THREAD.run = outer


def _callers() -> Iterator[FrameType]:
    """The frames between an intercepted call and the method that put the boundary in force."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_globals is not globals():
            yield frame
        elif frame.f_code.co_name == "_again" or "wrapper" in frame.f_code.co_qualname:
            return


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
        if outer is not None and not outer.is_intercepting and (boundary, name) in outer.quiet:
            return method(self, *args, **kwargs)
        modes, was_intercepting = function_modes(), outer is not None and outer.is_intercepting
        try:
            run = _begin(boundary, (self, name, args, kwargs), modes)
            result = method(self, *args, **kwargs)
            if outer is None:
                _finish(run)
            return result
        except OddLongitudesError as error:
            raise in_network(error, self) from None
        finally:
            THREAD.run = outer
            set_function_modes(modes)
            if outer is not None:
                outer.is_intercepting = was_intercepting

    # Dynamo keeps only a few programs for each code object, so each method needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)
    return functools.wraps(method)(wrapper)


def _begin(boundary: Any, entry: Any, modes: list[Any]) -> Run:
    """Starts a run if none is under way, and puts a mode in force unless the method is quiet."""
    module, name, args, kwargs = entry
    if (run := THREAD.run) is None:
        # A model may change a list that it is given, before a trace needs it.
        THREAD.run = run = Run((module, name, *private.map_tensors(lambda x: x, (args, kwargs))))
        run.is_differentiated = torch.is_grad_enabled()
        if boundary is not None:
            run.habit = boundary.habits.of(module, signature_of(name, args, kwargs))
            run.quiet = run.habit.quiet
            run.dice = None if run.quiet else _dice()
    method = boundary, name
    run.is_intercepting = method not in run.quiet
    if run.is_intercepting:
        run.watched.add(method)
    set_function_modes(
        _with(modes, _Interceptor(boundary, run, method) if run.is_intercepting else None)
    )
    return run


def _finish(run: Run) -> None:
    if run.habit is not None and run.dice is not None and run.dice == _dice():
        run.habit.quiet = run.watched - run.habit.busy


def _dice() -> Any:
    """Changes when Python or NumPy draws a random number, on which a model may branch."""
    return random.getstate(), np.random.get_state(legacy=True)[2]  # type: ignore[index]


def _show_pads() -> None:
    """Dynamo would trace into `F.pad`, and show no function mode the call."""
    torch.compiler.allow_in_graph(F.pad)


private.run_while_compiling(_show_pads)
private.hide_from_dynamo(_begin)
private.hide_from_dynamo(_finish)
