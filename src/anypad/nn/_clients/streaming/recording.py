"""Records a model's calls on a clip of any length, and leaves the model as it is."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anypad._backends.torch.backend import PADDING_OBSERVER
from anypad._backends.torch.private import map_leaves, without_dispatch_modes
from anypad._spec.fills import Fills
from anypad._spec.modes.base import Mode
from anypad._spec.plan import Plan
from anypad._toolkit import resized
from anypad._types import Shape
from anypad.nn._clients.streaming.functions import Description, OwnCall
from anypad.nn._clients.streaming.graph import PureGraph, graph_of
from anypad.nn._clients.streaming.nodes import RefusalError
from anypad.nn._layers.boundary import tensor_operands, tensors_of
from anypad.nn._layers.sliding import CALL_OBSERVER, Call, Extending
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.recording.calls import InexactError, Ledger, StandIn, without_collection
from anypad.nn._model.recording.expansion import Context, TensorLayout, dense_layout
from anypad.nn._model.recording.forms import Form, Function
from anypad.nn._model.recording.recorder import REWRITES, Recorder, place_in
from anypad.nn._model.recording.state import Snapshot
from anypad.nn._model.subject import check_initialised, copy_of
from anypad.nn._model.table import SPELLINGS, read_call
from anypad.nn._model.watching import Proceed

_MAX_CALLS = 100_000
_KEPT = (
    "a hook or the model kept it while a stream was being planned, and neither runs at a push. "
    "Have the model return it, or wrap the model in a module that does"
)
# Copies of a stream share their copy of the model, and some of PyTorch's settings are global.
_ONE_AT_A_TIME = threading.RLock()


class ModelError(Exception):
    """The model itself fails on a clip of some length."""

    def __init__(self, module: nn.Module | None, cause: Exception) -> None:
        super().__init__(module, cause)
        self.module, self.cause = module, cause


class LoopError(RefusalError):
    """The model makes more calls on a longer clip."""


class ChunkKind(NamedTuple):
    """What all the chunks of a clip have in common."""

    shape: Shape  # With 0 on the axis.
    dtype: torch.dtype
    device: torch.device


class Recordings:
    """A copy of a model that shares its tensors, with all that it is called with but the length."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        kind: ChunkKind,
        dim: int,
    ) -> None:
        check_initialised(model)
        self.kind, self.dim, self.context = kind, dim, Context.present(kind.device.type)
        self.original, self._arguments = model, (args, kwargs)
        self._model = copy_of(model, lambda x: x, keeps_hooks=True)
        # A profiler's hooks follow whatever needs a gradient.
        for parameter in {*self._model.parameters()} - {*model.parameters()}:
            parameter.detach_()
        self._start, self._most_calls = Snapshot(self._model), _MAX_CALLS
        held = [self._arguments, *map(vars, self._model.modules())]
        self._held = {id(x): x for x in [*tensors_in(held), *self._model.parameters()]}

    def place(self, module: nn.Module | None) -> str:
        return place_in(self._model, module)

    def graph(self, length: int) -> PureGraph:
        shape, dtype, device = self.kind
        layout = dense_layout(resized(shape, self.dim, length), dtype, device)
        recorder = _StreamRecorder(Ledger(device.type, is_differentiated=False), self._most_calls)
        recording, context = recorder.recording, self.context._replace(has_gradient=False)
        with _ONE_AT_A_TIME, without_collection(), context.entered(device.type):
            try:
                self._run(recorder, layout)
                # Far more calls at another length mean a loop over the axis.
                self._most_calls = min(self._most_calls, len(recording.calls) * 2 + 200)
                return graph_of(recording, self._held)
            finally:
                recording.result = None
                self._start.restore_attributes()
                recording.hand_over(_KEPT, lambda _: None)

    def _run(self, recorder: "_StreamRecorder", layout: TensorLayout) -> None:
        args, kwargs = map_leaves(lambda leaf: leaf, self._arguments, torch.Size)
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(CALL_OBSERVER.reset, CALL_OBSERVER.set(recorder.on_own_call))
                stack.callback(PADDING_OBSERVER.reset, PADDING_OBSERVER.set(recorder.on_padding))
                recorder.run(lambda x: self._model(x, *args, **kwargs), layout)
        except InexactError as error:
            refusal = (
                LoopError if len(recorder.recording.calls) > self._most_calls else RefusalError
            )
            raise refusal(recorder.blamed(error), str(error)) from None
        except Exception as error:
            raise ModelError(recorder.blamed(error), error) from error
        if recorder.recording.question:
            raise RefusalError(recorder.culprit, "reads the clip's values into Python")


def _in_parts(function: Function, *args: object, **kwargs: object) -> object:
    """An STFT or its inverse, with its border in calls of their own."""
    if (call := read_call(function, args, kwargs)) is None:
        return NotImplemented
    what, x = call.what, call.input
    (window,), ((side, _),) = what.windows, what.sides
    if what.spreads:
        return _inverse_stft(call, **what.options)
    if not any(window.widths):
        return NotImplemented
    x = F.pad(x.unsqueeze(-2), window.widths, side).squeeze(-2)
    return torch.stft(x, window.kernel_size, window.stride, center=False, **what.options)


def _inverse_stft(
    call: Call,
    window: Tensor | None,
    win_length: int | None,
    normalized: bool,
    return_complex: bool,
    **_: object,
) -> Tensor:
    """The frames, overlapped and added, and divided by the same sum of the window's square."""
    (kernel,), (length,), x = call.what.windows, call.what.output_size, call.input
    size, start, count = kernel.kernel_size, kernel.widths[0], x.shape[-1]
    if window is None:
        window = torch.ones(win_length or size, dtype=x.dtype.to_real(), device=x.device)
    spare = size - len(window)
    window = F.pad(window, (spare // 2, spare - spare // 2))[:, None]

    def added(frames: Tensor) -> Tensor:
        whole = 1, kernel.covered(frames.shape[-1])
        return F.fold(frames, whole, (1, size), stride=(1, kernel.stride))[..., 0, 0, start:]

    few = min(count, 2 * size // kernel.stride + 2)
    least = added(window.square().expand(size, few))[: kernel.covered(few) - 2 * start]
    if least.numel() and least.abs().min() < 1e-11:
        raise RuntimeError("istft cannot invert these frames, since their windows add up to zero")
    invert = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = invert(x, size, -2, "ortho" if normalized else "backward") * window
    y = added(frames)[..., :length] / added(window.square().expand(size, count))[:length]
    return F.pad(y, (0, length - y.shape[-1]))


class _StreamRecorder(Recorder):
    """It keeps anypad's own calls whole, since their parts change with the length."""

    rewrites = REWRITES | {
        function: _in_parts
        for function, each in SPELLINGS.items()
        if each.rule.name in ("stft", "istft")
    }

    def __init__(self, ledger: Ledger, most_calls: int) -> None:
        super().__init__(ledger, {}, notes_sizes=False)
        self._most_calls = most_calls

    def _record(
        self,
        function: Function,
        form: Form,
        leaves: Sequence[object],
        *,
        is_above_autograd: bool = True,
    ) -> object:
        if len(self.recording.calls) > self._most_calls:
            raise InexactError("loops over the axis in Python, so its calls grow with the clip")
        return super()._record(function, form, leaves, is_above_autograd=is_above_autograd)

    def on_padding(self, x: Tensor, plan: Plan, fills: Fills, run: Proceed) -> object:
        if not self._can_keep_whole([*fills.values()]):
            return run()
        known = {key: self._paused(_evaluated, fill) for key, fill in fills.items()}
        return self._own(Extending.of_plan(plan, known, "zeros"), x)

    def on_own_call(self, call: Call, run: Proceed) -> object:
        what = call.what
        if not self._can_keep_whole(tensors_of(what.sides)):
            return run()
        sides = [
            (self._paused(_with_known_operands, first), self._paused(_with_known_operands, last))
            for first, last in what.sides
        ]
        return self._own(
            replace(what, sides=sides), *tensors_in((call.input, call.weight, call.bias))
        )

    def _can_keep_whole(self, fills: Sequence[object]) -> bool:
        return not self._is_paused and all(x.is_constant for x in fills if isinstance(x, StandIn))

    def _own(self, what: Description, *operands: Tensor) -> object:
        return self._on_function(OwnCall(what, self._paused(_text_of, what)), operands, {})


def _text_of(what: Description) -> str:
    with without_dispatch_modes():
        return repr(what)


def _evaluated(fill: object) -> object:
    with without_dispatch_modes():
        return fill.evaluated() if isinstance(fill, StandIn) else fill


def _with_known_operands(side: object) -> object:
    operands = {name: _evaluated(x) for name, x in tensor_operands(side).items()}
    return side.with_operands(operands) if isinstance(side, Mode) else side
