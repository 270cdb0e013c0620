"""Runs a model's code on a stand-in for one item, and records its calls.

Nothing is computed, unless the code asks for the values of a tensor that no item has a part in. If
it asks for others, the recording ends there, and is made again once they are known.

Calls are seen at two levels. A function mode sees those of Python, whole. A dispatch mode sees what
that misses: factories such as `zeros`, and the operations of TorchScript.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any, NoReturn, ParamSpec, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from anypad._backends.torch import private
from anypad._backends.torch.private import IS_LEFT_ALIGNED, PACK_SEQUENCE, UNPACK_SEQUENCE
from anypad._toolkit import resized
from anypad.nn._layers.base import label
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.operations import READS_VALUES, is_factory
from anypad.nn._model.recording.calls import (
    INPUT,
    InexactError,
    Ledger,
    Question,
    Recording,
    Ref,
    SizeRead,
    SizesMatterError,
    StandIn,
    recorded_layout_of,
)
from anypad.nn._model.recording.expansion import (
    Context,
    Expansion,
    Local,
    NeedsNumberError,
    TensorLayout,
    expand,
)
from anypad.nn._model.recording.forms import Form, Function, call_with, flatten, key_of, rebuild
from anypad.nn._model.recording.sizes import watched_size
from anypad.nn._model.table import SPELLINGS
from anypad.nn._model.trace import NeedsValuesError, Operations
from anypad.nn._model.watching import APPLY, Functions, eagerly

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_aten = torch.ops.aten
_NO_GRADIENTS = "If you need no gradients, use torch.no_grad()"
_ONE_ARGUMENT = flatten(((0,), {}), [])
_SIZES = Tensor.shape.__get__, Tensor.size  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Properties that make a tensor or read a size, unlike `dtype` and the rest.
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


def _pack(_: Function, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """One sequence, packed, is its own frames."""
    if len(lengths) != 1:
        raise InexactError("packs several sequences of one item")
    frames = x.select(0 if batch_first else 1, 0).narrow(0, 0, int(lengths))
    return frames.clone(), torch.ones(len(frames), dtype=torch.int64, device="cpu")


def _unpack(
    _: Function, x: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: int
) -> tuple[Tensor, Tensor]:
    y = torch.cat([x, x.new_full((max(total - len(x), 0), *x.shape[1:]), fill)])
    return y.unsqueeze(0 if batch_first else 1), torch.tensor([len(x)], device="cpu")


def _recur(function: Function, x: Tensor, sizes: object, *more: object) -> object:
    """A recurrence on a packed sequence, as one on a batch of one."""
    if not isinstance(sizes, Tensor) or sizes.is_floating_point():
        return NotImplemented
    if len(sizes) != len(x):
        raise InexactError("packs several sequences of one item")
    y, *states = function(x[:, None], *more, False)
    return y[:, 0], *states


def _from_numbers(
    function: Function, data: object = None, *more: object, **named: object
) -> object:
    """As in `torch.tensor([x.mean()])`."""
    if not isinstance(data, (list, tuple)) or not tensors_in(data):
        return NotImplemented

    def numbers(x: object) -> object:
        if isinstance(x, (list, tuple)):
            return [*map(numbers, x)]
        return x.item() if isinstance(x, Tensor) else x

    return function(numbers(data), *more, **{"dtype": tensors_in(data)[0].dtype, **named})


def _format(_: Function, x: Tensor, style: str) -> str:
    return format(x.item(), style) if not x.ndim else repr(x)


def _differentiate(*_: object, **__: object) -> NoReturn:
    raise InexactError("takes or changes gradients in its own code")


# Calls that are recorded as other calls, since they need values that a stand-in lacks. Each rewrite
# gets the function and its arguments, and returns NotImplemented to leave the call as it is.
REWRITES: dict[object, Function] = {
    **{f: _recur for f, spelling in SPELLINGS.items() if spelling.rule.family == "recurrence"},
    **dict.fromkeys([torch.tensor, torch.as_tensor], _from_numbers),
    **dict.fromkeys(
        [torch.autograd.grad, torch.autograd.backward, Tensor.backward], _differentiate
    ),
    PACK_SEQUENCE: _pack,
    UNPACK_SEQUENCE: _unpack,
    IS_LEFT_ALIGNED: lambda *_: False,  # That only lets a transformer take a fused path.
    Tensor.__format__: _format,
}


class _WaitsForValues(BaseException):
    """Ends a recording. A model's own `except Exception` must not catch it."""


class Recorder:
    """Makes one recording. `answers` has the values that earlier runs of this item waited for."""

    rewrites = REWRITES

    def __init__(
        self, ledger: Ledger, answers: Mapping[Hashable, Tensor], *, notes_sizes: bool
    ) -> None:
        self.recording = Recording(ledger)
        self._ledger, self._answers, self._notes_sizes = ledger, answers, notes_sizes
        self._live_sizes: weakref.WeakSet[Callable[[slice], object]] = weakref.WeakSet()
        self._detached: set[Ref] = set()
        self._refusal: Exception | None = None
        self.culprit: nn.Module | None = None  # The module that was refused.
        self._is_paused = False  # True while our own code runs.
        self._wants_gradient = torch.is_grad_enabled()  # As the code itself has last set it.

    def run(
        self,
        function: Callable[[Tensor], object],
        layout: TensorLayout,
        *,
        needs_gradient: bool = False,
    ) -> None:
        self.recording.input = layout
        x = self.recording.adopt(StandIn(*layout), INPUT, layout, self.recording.input_memory)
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
                self.recording.result = function(x)
        except (Exception, _WaitsForValues):
            if not (self._refusal or self.recording.question):  # TorchScript wraps these too.
                raise
        if self._refusal:
            raise self._refusal
        for read in self._live_sizes:  # The code has returned or kept these.
            read(slice(None))

    def blamed(self, error: Exception) -> nn.Module | None:
        """The module that was refused, or in which `run` has failed."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = [self.culprit, *map(private.called_module, reversed(frames))]
        return next((module for module in modules if module is not None), None)

    def _noting_refusals(
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Calls a function of our own. Its refusal stands even if the model catches it."""
        try:
            return function(*args, **kwargs)
        except (InexactError, SizesMatterError) as refusal:
            self._refusal = self._refusal or refusal
            self.culprit = _running_module() if self.culprit is None else self.culprit
            raise

    def _paused(
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """The same, and the calls that it makes are not recorded."""
        self._is_paused = True
        try:
            return self._noting_refusals(function, *args, **kwargs)
        finally:
            self._is_paused = False

    def _on_function(
        self, function: Function, args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> object:
        if self._is_paused:
            return function(*args, **kwargs)
        if function in self.rewrites:
            with Functions(self._on_function):
                rewrite = partial(self.rewrites[function], function, *args, **kwargs)
                if (result := self._noting_refusals(rewrite)) is not NotImplemented:
                    return result
        if function in _SIZES:
            return self._size(function(args[0]), *args, *kwargs.values())
        if function == _SET_DATA and args[0].shape == args[1].shape:
            with torch.no_grad():
                return self._on_function(Tensor.copy_, args, {})
        name = getattr(function, "__name__", "")
        if name in _NEED_NO_SIZE and function not in _OTHER_GETTERS:
            return self._paused(_without_size, function, args, kwargs)
        if name.startswith("new"):
            args = self._with_type_only(args, 0)
        elif name in ("to", "type_as"):
            args = self._with_type_only(args, 1)
        if isinstance(out := kwargs.get("out"), Tensor):
            y = self._on_function(function, args, {**kwargs, "out": None})
            return self._on_function(Tensor.copy_, (out, y), {})
        leaves: list[object] = []
        form = flatten((args, kwargs), leaves)
        if any(isinstance(x, Tensor) for x in leaves):
            return self._paused(self._record, function, form, leaves)
        had_gradient, result = torch.is_grad_enabled(), call_with(function, form, leaves)
        if had_gradient != torch.is_grad_enabled():
            self._wants_gradient = not had_gradient
        return result  # If that has made a tensor, it is recorded as ATen's operation.

    def _on_operation(
        self, overload: Any, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Sees factories, and the operations of TorchScript, which reads sizes unseen."""
        if self._is_paused or overload.namespace == "profiler":
            return overload(*args, **kwargs)
        leaves: list[Any] = []
        form = flatten((args, kwargs), leaves)
        with private.without_function_modes():
            if overload is _aten.lift_fresh.default:
                self._paused(self._check_sizes_as_data, *leaves)
                leaves = [self._paused(self._literal, *leaves)]
            self._note_sizes(leaves)
            result = self._paused(self._record, overload, form, leaves, is_above_autograd=False)
        # Once optimised, TorchScript detaches its inputs, and adds a backward pass of its own.
        if overload is _aten.detach.default and leaves[0].requires_grad and torch.is_grad_enabled():
            assert isinstance(result, StandIn)
            self._detached.add(result.ref)
        return result

    def _with_type_only(self, args: tuple[object, ...], place: int) -> tuple[object, ...]:
        """Replaces a stand-in that gives only its dtype and device, so that no item has a part."""
        if place < len(args) and isinstance(x := args[place], StandIn):
            return resized(args, place, self._paused(self._empty_like, x.recorded_layout))
        return args

    def _literal(self, x: Tensor) -> Tensor:
        """One tensor for all that have these values, so that the items can share it."""
        with private.without_dispatch_modes():
            return self._ledger.constants.setdefault(key_of(x), x.clone())

    def _empty_like(self, layout: TensorLayout) -> Tensor:
        with private.without_dispatch_modes():
            return self._literal(torch.empty(0, dtype=layout.dtype, device=layout.device))

    def _check_sizes_as_data(self, x: Tensor) -> None:
        """`torch.Tensor(x.shape)` takes a watched size for its data, and not for its shape."""
        reads = self.recording.size_reads
        if reads and x.ndim == 1 and x.is_floating_point():
            last_lengths = [*reads[-1].lengths.values()]
            if x.tolist()[-1:] == last_lengths[-1:]:
                raise SizesMatterError

    def _is_watched(self, x: object) -> TypeGuard[StandIn]:
        return self._notes_sizes and isinstance(x, StandIn) and x.recording is self.recording

    def _size(self, size: torch.Size, x: Tensor, dim: int | None = None) -> torch.Size | int:
        if self._is_watched(x):
            note = partial(_note, self.recording.size_reads, x.ref)
            size = watched_size(size, note, self._live_sizes)
        return size if dim is None else size[dim]

    def _note_sizes(self, leaves: Sequence[object]) -> None:
        """Takes all the lengths of these tensors as read."""
        for x in filter(self._is_watched, leaves):
            _note(self.recording.size_reads, x.ref, dict(enumerate(x.recorded_layout.shape)))

    def _record(
        self,
        function: Function,
        form: Form,
        leaves: Sequence[object],
        *,
        is_above_autograd: bool = True,
    ) -> object:
        if function in _ASK_FOR_VALUES:
            return self._on_values(function, form, leaves)
        context = Context.present(self._ledger.device_type)
        layouts = [recorded_layout_of(x) if isinstance(x, Tensor) else x for x in leaves]
        try:
            expansion = expand(function, form, layouts, context)
        except NeedsNumberError as error:
            place = [p for p, x in enumerate(leaves) if isinstance(x, Tensor)][error.operand]
            number = self._on_values(Tensor.item, _ONE_ARGUMENT, [leaves[place]])
            return self._record(function, form, resized((*leaves,), place, number))
        except NeedsValuesError:
            return self._record_as_literal(function, form, leaves)
        except Exception:
            self._note_sizes(leaves)  # The code may catch it, and go on in another way.
            raise
        if not (expansion.written or any(type(x) is Local for x in expansion.results)):
            self._note_sizes(leaves)  # It gives no tensor, but something such as `numel`.
            if expansion.operations and any(isinstance(x, StandIn) for x in leaves):
                return rebuild(expansion.form, expansion.results)
            return call_with(function, form, leaves)
        if self._ledger.is_differentiated:
            self._check_gradients(leaves, context)
        call = self.recording.append(function, form, leaves, expansion, context, _running_module())
        passes_gradient = (
            is_above_autograd and context.has_gradient and _passes_gradient(expansion, leaves)
        )
        return self.recording.result_of(call, leaves, needs_gradient=passes_gradient)

    def _check_gradients(self, operands: Sequence[object], context: Context) -> None:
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

    def _on_values(self, function: Function, form: Form, leaves: Sequence[object]) -> object:
        """Makes a call at once, on the host, with the values of its tensors."""
        known = [self._values(x) if isinstance(x, Tensor) else x for x in leaves]
        with private.without_dispatch_modes():
            return call_with(
                function, form, [x.cpu() if isinstance(x, Tensor) else x for x in known]
            )

    def _values(self, x: Tensor) -> Tensor:
        """Ends the run with a question, if they are the item's and not yet known."""
        recording, constants = self.recording, self._ledger.constants
        name, memory, leaf = recording.name_of(x), recording.memory_of(x), recording.leaf_of(x)
        if isinstance(leaf, Tensor) and (leaf is not x or memory.last_write is None):
            return leaf
        if recording.is_constant(x):
            if name not in constants:
                with private.without_dispatch_modes():
                    constants[name] = recording.evaluate(leaf, memory).detach().clone()
            return constants[name]
        if name not in self._answers:
            recording.question, self.culprit = Question(name, leaf), _running_module()
            raise _WaitsForValues
        return self._answers[name].clone()

    def _record_as_literal(
        self, function: Function, form: Form, leaves: Sequence[object]
    ) -> object:
        """A call that cannot be made without values. It is made at once, if they are constant."""
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if not all(self.recording.is_constant(x) and not x.is_floating_point() for x in tensors):
            raise InexactError(f"calls {function.__name__}, whose work or size depends on values")

        def as_literal(y: Tensor) -> object:
            literal = self._literal(y.to(tensors[0].device))
            return self._record(_aten.lift_fresh.default, _ONE_ARGUMENT, [literal])

        return private.map_tensors(as_literal, self._on_values(function, form, leaves))


def place_in(model: nn.Module, module: nn.Module | None) -> str:
    """A module's name for a message. None stands for the whole model."""
    names = {id(each): name for name, each in model.named_modules()}
    return label(names.get(id(module), ""), model if module is None else module)


def _passes_gradient(expansion: Expansion, leaves: Sequence[object]) -> bool:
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


def _note(reads: list[SizeRead], ref: Ref, lengths: dict[int, int]) -> None:
    reads.append(SizeRead(ref, lengths))


def _without_size(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Makes a call that tells nothing of a tensor's size, and is not recorded."""
    x, name = args[0], function.__name__
    if function == _SET_DATA:
        raise InexactError("gives a tensor data of another shape")
    if isinstance(x, StandIn):
        if name in ("register_hook", "retain_grad") and x.requires_grad:
            raise InexactError(f"calls {name}, but the items share one gradient. {_NO_GRADIENTS}")
        if function == Tensor.grad_fn.__get__ and x.requires_grad:  # type: ignore[union-attr]
            return x.grad_fn or "a recorded call"
        if name == "__repr__":
            return f"tensor(..., size={tuple(x.shape)})"
    return function(*args, **kwargs)
