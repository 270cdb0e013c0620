"""Runs a model on a clip that arrives in chunks, and gives the answer of the whole clip."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anypad._backends.torch.private import write_count
from anypad._checks import as_integer
from anypad._toolkit import resized
from anypad.nn._clients.streaming.plan import StreamPlan, UnlikeEndingError
from anypad.nn._clients.streaming.recording import ChunkKind, Recordings
from anypad.nn._clients.streaming.schedule import Tensors
from anypad.nn._model.graph import storage_of
from anypad.nn._model.recording.expansion import is_autocast_on
from anypad.nn._model.subject import check_further_arguments, check_model

_SAMPLES = 16  # Of the cells of each weight.
_CHANGED = (
    "a weight of the model, or one of its further arguments, was changed in place during the "
    "clip. Call reset() to start another clip. To go on changing the model, stream a "
    "copy.deepcopy of it"
)


def stream(
    model: nn.Module,
    *,
    axis: int = -1,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> "Stream":
    """Run a model chunk by chunk, with the answer that it gives the whole clip.

    >>> model = torch.nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect", bias=False)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> s = stream(model)
    >>> s.push(torch.tensor([[1.0, 2]])), s.push(torch.tensor([[4.0]])), s.flush()
    (tensor([[5.]]), tensor([[7.]]), tensor([[8.]]))
    >>> s.latency
    1

    The results of the pushes and the flush, joined, are the model's result for the joined chunks,
    to rounding. Nothing is computed twice, the model is not changed, and there are no gradients.

    Args:
        model: Any module whose operations are local along the axis, or recur forwards along it.
        axis: The axis of the input along which chunks follow each other.
        args: The model's further positional arguments, which hold for the whole clip.
        kwargs: Its keyword arguments, likewise.

    Returns:
        A stream. `push(chunk)` returns each output cell that is now certain, and `flush()` ends
        the clip and returns the rest. `reset()` drops the clip. From the first push on, `latency`
        is the most input cells that an output cell waits for. `copy.copy` gives a stream that goes
        on from the same place.

    Raises:
        TypeError: If `model` is no module, or `axis` no integer.
        ValueError: At the first push, if the model has a statistic, attention or wrapping along
            the axis. The message names the module. Later, if a weight is changed during a clip.
    """
    check_model(model)
    check_further_arguments(args, kwargs)
    return Stream(model, as_integer(axis, "axis"), tuple(args), dict(kwargs or {}))


class _Weights:
    """Notices a write to a tensor that a clip reads, which would mix two models in one result.

    PyTorch counts the writes to a tensor, and each push compares the counts. It does not count
    those through `.data` or to an inference tensor, so the flush also compares a few cells.
    """

    def __init__(self, plan: StreamPlan) -> None:
        self._read = [x for x in plan.weights if not x.is_meta]
        # The plan's parameters share their memory with the model's, but not their counts.
        storages = {storage_of(x) for x in self._read}
        own = [x for x in plan.recordings.original.parameters() if x.layout == torch.strided]
        watched = [*self._read, *[x for x in own if storage_of(x) in storages]]
        self._counted = [x for x in watched if not x.is_inference()]
        self._counts, self._samples = [*map(write_count, self._counted)], self._sampled()

    def __deepcopy__(self, memo: object) -> "_Weights":
        return self

    def were_written(self) -> bool:
        return [*map(write_count, self._counted)] != self._counts

    def have_changed(self) -> bool:
        return self.were_written() or self._sampled() != self._samples

    def _sampled(self) -> str:
        """As text, in which NaN equals itself."""
        cells = [x.detach().flatten() for x in self._read]
        return repr([x[:: len(x) // _SAMPLES + 1].tolist() for x in cells])


class _SoFar(NamedTuple):
    """All that has gone in and come out, joined."""

    input: Tensor
    outputs: list[Tensor]


class _Clip(NamedTuple):
    """The state of a stream. A push makes a new one, so one that fails has changed nothing."""

    plan: StreamPlan
    weights: _Weights
    cells: int
    tensors: Tensors
    so_far: _SoFar | None  # It is kept only while the clip is short.


class Stream:
    """A model, and how far it has come in one clip. `stream` makes one."""

    def __init__(
        self, model: nn.Module, axis: int, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._model, self._axis, self._args, self._kwargs = model, axis, args, kwargs
        self._plan: StreamPlan | None = None
        self._clip: _Clip | None = None

    @property
    def latency(self) -> int | None:
        """The most input cells that an output cell waits for. None before the first push."""
        return None if self._plan is None else self._plan.latency

    def push(self, chunk: Tensor) -> Any:
        """Take the next cells of the clip, and return each output cell that is now certain."""
        kind = self._kind_of(chunk)
        clip = self._clip
        if clip is not None and not clip.cells and clip.weights.have_changed():
            clip = None  # Its empty chunks have only had the plan made.
        plan, weights, cells, tensors, so_far = clip or self._started(chunk, kind)
        if weights.were_written():
            raise ValueError(_CHANGED)
        if kind != plan.recordings.kind:
            raise _mismatch(chunk, plan.recordings)
        more = chunk.shape[plan.recordings.dim]
        with torch.inference_mode(), _without_autocast(kind.device):
            outputs, tensors = plan.push(cells, more).run(tensors, chunk)
            so_far = _extended(plan, so_far, chunk, outputs) if cells + more < plan.long else None
        result, clip = _result(plan, outputs), _Clip(plan, weights, cells + more, tensors, so_far)
        self._plan, self._clip = plan, clip
        return result

    def flush(self) -> Any:
        """End the clip, and return the rest of the output. The next push starts a new clip."""
        if self._plan is None:
            return torch.empty(0)  # It joins with any tensor.
        clip = self._clip or _begun(self._plan)
        if clip.cells and clip.weights.have_changed():
            raise ValueError(_CHANGED)
        plan = clip.plan
        try:
            schedule = plan.flush(clip.cells)
        except UnlikeEndingError as error:
            outputs = _rest_of_short(clip, error.place)
        else:
            with torch.inference_mode(), _without_autocast(plan.recordings.kind.device):
                outputs, _ = schedule.run(clip.tensors, None)
        result, self._clip = _result(plan, outputs), None
        return result

    def reset(self) -> None:
        """Drop the clip. The next push starts a new one."""
        self._clip = None

    def _kind_of(self, chunk: Tensor) -> ChunkKind:
        if not isinstance(chunk, Tensor):
            raise TypeError(
                f"a chunk must be a tensor, but got a {type(chunk).__name__}. Convert it with "
                "torch.as_tensor"
            )
        shape = chunk.shape
        if not -len(shape) <= self._axis < len(shape):
            raise ValueError(f"axis is {self._axis}, but the chunk has shape {tuple(shape)}")
        return ChunkKind(resized((*shape,), self._axis % len(shape), 0), chunk.dtype, chunk.device)

    def _started(self, chunk: Tensor, kind: ChunkKind) -> _Clip:
        dim = self._axis % chunk.ndim
        recordings = Recordings(self._model, self._args, self._kwargs, kind, dim)
        plan = self._plan and self._plan.renewed(recordings)
        return _begun(plan or StreamPlan(recordings, chunk.shape[dim]))


def _begun(plan: StreamPlan) -> _Clip:
    with torch.inference_mode(), _without_autocast(plan.recordings.kind.device):
        return _Clip(plan, _Weights(plan), 0, plan.start(), so_far=None)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A plan has the casts that autocast made when it was recorded."""
    if is_autocast_on(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _result(plan: StreamPlan, outputs: list[Tensor]) -> object:
    """Copies are the caller's to change, and are no inference tensors."""
    return plan.result([y.detach().clone(memory_format=torch.contiguous_format) for y in outputs])


def _mismatch(chunk: Tensor, recordings: Recordings) -> Exception:
    shape, dtype, device = recordings.kind
    advice = "Call flush() or reset() to start another clip"
    if chunk.dtype != dtype:
        return TypeError(f"the chunk has dtype {chunk.dtype}, but the clip has {dtype}. {advice}")
    if chunk.device != device:
        return ValueError(f"the chunk is on {chunk.device}, but the clip is on {device}. {advice}")
    expected = ", ".join(map(str, resized(shape, recordings.dim, "n")))
    return ValueError(
        f"the chunk has shape {tuple(chunk.shape)}, but those of the clip have ({expected}). "
        + advice
    )


def _extended(
    plan: StreamPlan, so_far: _SoFar | None, chunk: Tensor, outputs: list[Tensor]
) -> _SoFar:
    if so_far is None:  # The caller may go on to change its chunk.
        return _SoFar(chunk.clone(), [y.clone() for y in outputs])
    joined = [
        new if dim is None else torch.cat([old, new], dim)
        for old, new, dim in zip(so_far.outputs, outputs, plan.dims, strict=True)
    ]
    return _SoFar(torch.cat([so_far.input, chunk], plan.recordings.dim), joined)


def _rest_of_short(clip: _Clip, place: str) -> list[Tensor]:
    """The end of a clip on which the model takes another path. A short one is run again, whole."""
    error = ValueError(
        f"{place} treats a clip of {clip.cells} cells unlike those that the stream was planned on, "
        "so the cells returned so far may not be those of the whole clip"
    )
    if clip.so_far is None:
        raise error
    x, returned = clip.so_far
    with torch.inference_mode(), _without_autocast(x.device):
        outputs, rest = clip.plan.whole(x), []
        if len(outputs) != len(returned):
            raise error
        for y, old, dim in zip(outputs, returned, clip.plan.dims, strict=True):
            if dim is not None and y.ndim == old.ndim:
                first, y = y.tensor_split([old.shape[dim]], dim)
                if not _is_close(first, old):
                    raise error
            elif not _is_close(y, old):
                raise error
            rest.append(y)
    return rest


def _is_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not (a.numel() and (a.is_floating_point() or a.is_complex())):
        return torch.equal(a, b)
    tolerance = torch.finfo(a.dtype).eps ** 0.5
    largest = float(a.abs().nan_to_num(posinf=0).max())
    return torch.allclose(a, b, tolerance, tolerance * largest, equal_nan=True)
