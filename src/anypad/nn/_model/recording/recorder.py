"""Runs a model's code on a stand-in for one item, and records its calls as a program.

Nothing is computed, unless the code asks for the values of a tensor that no item has a part in. If
it asks for others, the recording ends there, and is made again once they are known.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from anypad._backends.torch import private
from anypad._toolkit import resized
from anypad.nn._model.operations import READS_VALUES, is_factory
from anypad.nn._model.recording.expansion import Context, Expansion, Layout, Local, NeedsNumberError
from anypad.nn._model.recording.forms import Form, call, flatten, key_of, rebuild
from anypad.nn._model.recording.predicting import expand
from anypad.nn._model.recording.program import (
    INPUT,
    InexactError,
    Ledger,
    Recording,
    Ref,
    SizeRead,
    SizesMatterError,
    StandIn,
    blank_of,
)
from anypad.nn._model.recording.rewrites import REWRITES
from anypad.nn._model.recording.sizes import watched_size
from anypad.nn._model.trace import NeedsValuesError, Operations
from anypad.nn._model.watching import APPLY, Functions, eagerly

_aten = torch.ops.aten
_NO_GRADIENTS = "If you need no gradients, use torch.no_grad()"
_ONE = flatten(((0,), {}), [])  # The form of a call with one argument.
_SIZES = Tensor.shape.__get__, Tensor.size  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_OTHER_GETTERS = {
    getattr(Tensor, name).__get__
    for name in ("T", "mT", "H", "mH", "data", "real", "imag", "nbytes")
}
_ASK_FOR_VALUES = READS_VALUES | {
    *(Tensor.__array__, Tensor.__contains__, Tensor.__complex__, _aten.equal.default),
    private.READS_A_NUMBER,
}
_NEED_NO_SIZE = {
    *("__get__", "__set__", "__repr__", "dim", "ndimension", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "result_type", "data_ptr"),
    *("requires_grad_", "register_hook", "retain_grad"),
}


class _WaitsForValues(BaseException):
    """Ends a recording. A model's own `except Exception` must not catch it."""


class Recorder:
    rewrites = REWRITES

    def __init__(self, ledger: Ledger, answers: dict[Any, Tensor], *, notes_sizes: bool) -> None:
        self.program = Recording(ledger)
        self._ledger, self._answers, self._notes_sizes = ledger, answers, notes_sizes
        self._sizes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._detached: set[Ref] = set()
        self._refusal: Exception | None = None
        self.culprit: nn.Module | None = None  # The module that was refused.
        self._is_busy = False
        self._wants_gradient = torch.is_grad_enabled()  # As the code itself has last set it.

    def run(self, function: Callable[[Tensor], Any], layout: Layout, needs_gradient: bool) -> None:
        self.program.input = layout
        x = self.program.adopt(StandIn(*layout), INPUT, layout, self.program.input_memory)
        x.requires_grad = needs_gradient
        try:
            with (
                torch.inference_mode(False),  # TorchScript's calls would come whole.
                torch.set_grad_enabled(self._wants_gradient),
                eagerly(),
                torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
                Functions(self._on_function),
                Operations(self._on_operation),
            ):
                self.program.result = function(x)
        except (Exception, _WaitsForValues):
            if not (self._refusal or self.program.question):  # TorchScript wraps these too.
                raise
        if self._refusal:  # Even if the model has caught it.
            raise self._refusal
        for read in self._sizes:  # The code has returned or kept these.
            read(slice(None))

    def blamed(self, error: Exception) -> nn.Module | None:
        """The module that was refused, or in which `run` has failed."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = [self.culprit, *map(private.called_module, reversed(frames))]
        return next((module for module in modules if module is not None), None)

    def _busy(self, function: Callable[..., Any], *args: Any, is_recorded: bool = False) -> Any:
        """Calls a function of our own. Its calls are no steps, unless `is_recorded`."""
        self._is_busy = not is_recorded
        try:
            return function(*args)
        except (InexactError, SizesMatterError) as refusal:
            self._refusal = self._refusal or refusal
            self.culprit = _running_module() if self.culprit is None else self.culprit
            raise
        finally:
            self._is_busy = False

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._is_busy:
            return function(*args, **kwargs)
        if function in self.rewrites:
            with Functions(self._on_function):
                rewrite = partial(self.rewrites[function], function, *args, **kwargs)
                if (result := self._busy(rewrite, is_recorded=True)) is not NotImplemented:
                    return result
        if function in _SIZES:
            return self._size(function(args[0]), *args, *kwargs.values())
        if function == _SET_DATA and args[0].shape == args[1].shape:
            with torch.no_grad():
                return self._on_function(Tensor.copy_, args, {})
        name = getattr(function, "__name__", "")
        if name in _NEED_NO_SIZE and function not in _OTHER_GETTERS:
            return self._busy(_without_size, function, args, kwargs)
        place = 0 if name.startswith("new") else 1 if name in ("to", "type_as") else len(args)
        if place < len(args) and isinstance(args[place], StandIn):
            args = resized(args, place, self._busy(self._template, args[place].blank))
        if isinstance(out := kwargs.get("out"), Tensor):
            y = self._on_function(function, args, {**kwargs, "out": None})
            return self._on_function(Tensor.copy_, (out, y), {})
        leaves: list[Any] = []
        form = flatten((args, kwargs), leaves)
        if any(isinstance(x, Tensor) for x in leaves):
            return self._busy(self._record, function, form, leaves)
        before, result = torch.is_grad_enabled(), call(function, form, leaves)
        if before != torch.is_grad_enabled():
            self._wants_gradient = not before
        return result  # If that has made a tensor, it is recorded as ATen's operation.

    def _on_operation(self, overload: Any, args: Any, kwargs: Any) -> Any:
        """Sees factories, and the operations of TorchScript, which reads sizes unseen."""
        if self._is_busy or overload.namespace == "profiler":
            return overload(*args, **kwargs)
        leaves: list[Any] = []
        form = flatten((args, kwargs), leaves)
        with private.without_function_modes():
            if overload is _aten.lift_fresh.default:
                self._busy(self._check_sizes_as_data, *leaves)
                leaves = [self._busy(self._literal, *leaves)]
            self._note_sizes(leaves)
            result = self._busy(self._record, overload, form, leaves, False)
        # Once optimised, TorchScript detaches its inputs, and adds a backward pass of its own.
        if overload is _aten.detach.default and leaves[0].requires_grad and torch.is_grad_enabled():
            self._detached.add(result.ref)
        return result

    def _literal(self, x: Tensor) -> Tensor:
        """One tensor for all that have these values, so that the items can share it."""
        with private.without_dispatch_modes():
            return self._ledger.constants.setdefault(key_of(x), x.clone())

    def _template(self, layout: Layout) -> Tensor:
        """In place of a tensor that gives only its dtype and device, so that no item has a part."""
        with private.without_dispatch_modes():
            return self._literal(torch.empty(0, dtype=layout.dtype, device=layout.device))

    def _check_sizes_as_data(self, x: Tensor) -> None:
        """`torch.Tensor(x.shape)` takes a watched size for its data, and not for its shape."""
        reads = self.program.size_reads
        if (
            reads
            and x.ndim == 1
            and x.is_floating_point()
            and x.tolist()[-1:] == [*reads[-1].lengths.values()][-1:]
        ):
            raise SizesMatterError

    def _is_watched(self, x: Any) -> bool:
        return self._notes_sizes and isinstance(x, StandIn) and x.program is self.program

    def _size(self, size: torch.Size, x: Any, dim: Any = None) -> Any:
        if self._is_watched(x):
            size = watched_size(size, partial(_note, self.program.size_reads, x.ref), self._sizes)
        return size if dim is None else size[dim]

    def _note_sizes(self, leaves: list[Any]) -> None:
        for x in filter(self._is_watched, leaves):
            _note(self.program.size_reads, x.ref, dict(enumerate(x.blank.shape)))

    def _record(
        self, function: Any, form: Form, leaves: list[Any], is_above_autograd: bool = True
    ) -> Any:
        if function in _ASK_FOR_VALUES:
            return _on_host(
                function, form, [self._values(x) if isinstance(x, Tensor) else x for x in leaves]
            )
        context = Context.present(self._ledger.device_type)
        blanks = [blank_of(x) if isinstance(x, Tensor) else x for x in leaves]
        try:
            expansion = expand(function, form, blanks, context)
        except NeedsNumberError as error:
            place = [p for p, x in enumerate(leaves) if isinstance(x, Tensor)][error.args[0]]
            number = _on_host(Tensor.item, _ONE, [self._values(leaves[place])])
            return self._record(function, form, [*resized((*leaves,), place, number)])
        except NeedsValuesError:
            return self._record_as_literal(function, form, leaves)
        except Exception:
            self._note_sizes(leaves)  # The code may catch it, and go on in another way.
            raise
        if not (expansion.written or any(type(x) is Local for x in expansion.results)):
            self._note_sizes(leaves)
            is_own = any(isinstance(x, StandIn) for x in leaves) and expansion.operations
            return (
                rebuild(expansion.form, expansion.results)
                if is_own
                else call(function, form, leaves)
            )
        if self._ledger.is_differentiated:
            self._check_gradients(leaves, context)
        step = self.program.append(function, form, leaves, expansion, context, _running_module())
        passes_gradient = (
            is_above_autograd and context.has_gradient and _passes_gradient(expansion, leaves)
        )
        return self.program.result_of(step, leaves, needs_gradient=passes_gradient)

    def _check_gradients(self, operands: list[Any], context: Context) -> None:
        """Refuses a backward pass that is not autograd's, since it would never be called."""
        if self._detached and any(getattr(x, "ref", None) in self._detached for x in operands):
            raise InexactError(f"detaches a tensor, as optimised TorchScript does. {_NO_GRADIENTS}")
        if self._wants_gradient and not context.has_gradient:
            for frame in filter(lambda frame: frame.f_code is APPLY, _frames()):
                if any(getattr(x, "requires_grad", False) for x in frame.f_locals["args"]):
                    raise InexactError(
                        f"calls {frame.f_locals['cls'].__name__}, whose own backward pass cannot "
                        f"follow the items. {_NO_GRADIENTS}"
                    )

    def _values(self, x: Tensor) -> Tensor:
        program = self.program
        name, memory, leaf = program.name_of(x), program.memory_of(x), program.leaf_of(x)
        if isinstance(leaf, Tensor) and (leaf is not x or memory.last_write is None):
            return leaf
        if self.program.is_constant(x):
            if name not in self._ledger.constants:
                with private.without_dispatch_modes():
                    self._ledger.constants[name] = (
                        self.program.evaluate(leaf, memory).detach().clone()
                    )
            return self._ledger.constants[name]
        if name not in self._answers:
            self.program.question, self.culprit = (name, leaf), _running_module()
            raise _WaitsForValues
        return self._answers[name].clone()

    def _record_as_literal(self, function: Any, form: Form, leaves: list[Any]) -> Any:
        """A call that cannot be made without values. It is made now, if they are constant."""
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if not all(self.program.is_constant(x) and not x.is_floating_point() for x in tensors):
            raise InexactError(f"calls {function.__name__}, whose work or size depends on values")
        result = _on_host(
            function, form, [self._values(x) if isinstance(x, Tensor) else x for x in leaves]
        )
        as_literal = partial(self._record, _aten.lift_fresh.default, _ONE)
        return private.map_tensors(
            lambda y: as_literal([self._literal(y.to(tensors[0].device))]), result
        )


def _passes_gradient(expansion: Expansion, leaves: list[Any]) -> bool:
    parts = expansion.operations
    is_cut = len(parts) == 1 and (parts[0].rule.stops_gradient or is_factory(parts[0].function))
    return not is_cut and any(isinstance(x, Tensor) and x.requires_grad for x in leaves)


def _frames() -> Iterator[FrameType]:
    """Those of the model's code, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back) and frame.f_code is not Recorder.run.__code__:
        yield frame


def _running_module() -> nn.Module | None:
    return next(
        (module for module in map(private.called_module, _frames()) if module is not None), None
    )


def _on_host(function: Any, form: Form, leaves: list[Any]) -> Any:
    with private.without_dispatch_modes():
        return call(function, form, [x.cpu() if isinstance(x, Tensor) else x for x in leaves])


def _note(reads: list[SizeRead], ref: Ref, lengths: dict[int, int]) -> None:
    reads.append(SizeRead(ref, lengths))


def _without_size(function: Any, args: Any, kwargs: Any) -> Any:
    x, name = args[0], function.__name__
    if function == _SET_DATA:
        raise InexactError("gives a tensor data of another shape")
    if isinstance(x, StandIn):
        if name in ("register_hook", "retain_grad") and x.requires_grad:
            raise InexactError(f"calls {name}, but the items share one gradient. {_NO_GRADIENTS}")
        if function == Tensor.grad_fn.__get__ and x.requires_grad:  # type: ignore[union-attr]
            return x.grad_fn or "a recorded step"
        if name == "__repr__":
            return f"tensor(..., size={tuple(x.shape)})"
    return function(*args, **kwargs)
