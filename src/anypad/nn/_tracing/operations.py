"""How an axis passes through ATen's operations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from anypad._backends.torch.private import is_mutating, tree_leaves
from anypad._types import Shape
from anypad.nn._tracing.tracks import Track, joined, repeating_taps, window_taps
from anypad.nn._tracing.wiring import Link, Spacings, Value, Wiring, tensors_in

COPIES = {"_to_copy", "clone", "alias", "detach", "copy"}
# Each output cell of these comes from the cell in its place, but PyTorch does not tag them so.
_CELLWISE = COPIES | {
    *("_native_batch_norm_legit_no_training", "_batch_norm_no_update", "native_dropout"),
    *("_prelu_kernel", "rrelu_with_noise", "leaky_relu", "hardswish", "hardsigmoid", "hardtanh"),
    *("gelu", "elu", "celu", "silu", "mish", "softplus", "log_sigmoid_forward", "threshold"),
    *("softshrink", "hardshrink", "masked_fill", "fill", "zero", "floor_divide", "complex"),
}
_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"}
_LAYER_NORMS = {"native_layer_norm", "_fused_rms_norm"}
NORMS = {*_BATCH_NORMS, *_LAYER_NORMS, "native_group_norm"}
_VIEWS = {
    *("view", "_unsafe_view", "_reshape_alias", "permute", "transpose", "t", "squeeze"),
    *("unsqueeze", "expand"),
}
# By name, the position of the argument that names their axes, and its default.
_PARTS = {"select": (1, 0), "unbind": (1, 0), "split": (2, 0), "split_with_sizes": (2, 0)}
_ALONG = {
    **dict.fromkeys(("_softmax", "_log_softmax", "_safe_softmax", "cumsum", "cumprod"), (1, -1)),
    **dict.fromkeys(("flip", "glu", "sort", "index_select", "gather", "cat"), (1, None)),
    "topk": (2, -1),
}
_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin"), 1),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean", "logsumexp", "prod", "any", "all"), 1),
    "linalg_vector_norm": 2,
}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_UNIFORM = {"zeros", "ones", "full", "empty"}

# From an input's track, its value and its place among the tensor arguments, to the output's track.
_Move: TypeAlias = Callable[[Track, Value, int], Track]


def name_of(operation: Any) -> str:
    return str(operation.overloadpacket.__name__).removesuffix("_")


def is_cellwise(operation: Any) -> bool:
    return torch.Tag.pointwise in operation.tags or name_of(operation) in _CELLWISE


def is_write(operation: Any) -> bool:
    return is_mutating(operation) and torch.Tag.inplace_view not in operation.tags


def is_factory(operation: Any) -> bool:
    """True if an operation, such as `zeros_like`, reads only a tensor's shape and type."""
    return name_of(operation).endswith("_like") or name_of(operation).startswith("new_")


def record(wiring: Wiring, name: str, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Adds one ATen operation to the wiring, as a link or as the maker of a constant."""
    kind, tensors, outputs = name_of(operation), tensors_in((args, kwargs)), tensors_in(result)
    places = [i for i, x in enumerate(tensors) if wiring.value(x) is not None]
    if not places or is_factory(operation):
        _record_constant(wiring, operation, args, kwargs, outputs)
        return
    if not outputs:
        return
    inputs, shape = wiring.values(tensors), tuple(outputs[0].shape)
    move, settings = _rule(name, operation, args, inputs[0].shape, outputs[0])

    def follow(tracks: list[Track], _: Spacings) -> Track:
        moved = [
            track if track.dim is None else move(track, value, place)
            for track, value, place in zip(tracks, inputs, places, strict=True)
        ]
        return joined(moved, shape, f"{name}, as attention does," if kind in PRODUCTS else name)

    settings = settings, _numbers(kwargs), wiring.origins(tensors)
    spreads = _spreads(kind, inputs[0].shape, args)
    wiring.links.append(Link(name, inputs, [*map(wiring.new, outputs)], follow, settings, spreads))
    if is_write(operation):
        wiring.write_through(name, outputs[0])


def _record_constant(
    wiring: Wiring, operation: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]
) -> None:
    """Fingerprints the outputs of an operation that does not read the input's values.

    The fingerprint leaves out the sizes only where they cannot change the values.
    """
    kind = name_of(operation).removeprefix("new_").removesuffix("_like")
    tensors = [] if is_factory(operation) else tensors_in((args, kwargs))
    add, are_uniform = wiring.constants.add, wiring.constants.are_uniform(tensors)
    recipe = [kind, _numbers((args, kwargs))]
    shapes = [x.shape for x in (*tensors, *outputs) if not torch.nn.parameter.is_lazy(x)]
    for y in outputs:
        wiring.note(y)
    if is_write(operation):
        add(outputs, [recipe, shapes], tensors, is_write=True)
    elif kind in _UNIFORM:
        add(outputs, [kind, args[-1] if kind == "full" else None], is_uniform=True)
    elif is_cellwise(operation):
        add(outputs, recipe, tensors, is_uniform=are_uniform)
    elif tensors and (
        _spreads(kind, tensors[0].shape, args)
        or (are_uniform and kind in (*_VIEWS, *_PARTS, "slice"))
    ):
        add(outputs, kind, tensors, is_uniform=are_uniform)
    else:
        add(outputs, [recipe, shapes], tensors)


def _numbers(args: Any) -> list[str]:
    return [repr(each) for each in tree_leaves(args) if not isinstance(each, torch.Tensor)]


def _spreads(kind: str, shape: Shape, args: Any) -> bool:
    """True if an operation only repeats its input along axes of length 1."""
    if kind != "repeat":
        return kind == "expand"
    return all(1 in pair for pair in zip(shape[::-1], args[1][::-1], strict=False))


def axes_of(given: Any, ndim: int) -> set[int]:
    """The axes that a `dim` argument names. As in PyTorch, None and an empty list mean all."""
    listed = [given] if isinstance(given, int) else given or range(ndim)
    return {axis % max(ndim, 1) for axis in listed}


def without_axes(track: Track, axes: set[int]) -> Track:
    """The track after some other axes of its tensor have been removed."""
    assert track.dim is not None
    return track.moved(track.dim - sum(axis < track.dim for axis in axes))


def _rule(name: str, operation: Any, args: Any, given: Shape, y: torch.Tensor) -> tuple[_Move, Any]:
    """How an operation moves a track, and the arguments that must not change with the size."""
    kind, shape = name_of(operation), tuple(y.shape)
    mixes = f"{name} mixes cells along the whole axis"

    def argument(position: int, default: Any = None) -> Any:
        return args[position] if len(args) > position else default

    if (axes := _mixed_axes(kind, argument, len(given))) is not None:
        along, shift = axes, len(shape) - len(given)
        return lambda t, *_: t.blocked(mixes) if t.dim in along else t.moved(t.dim + shift), None
    if is_cellwise(operation) or kind in NORMS:
        return lambda track, value, _: _broadcast(track, value.shape, shape, mixes), _numbers(args)
    if kind in _VIEWS or kind in _PARTS:
        parted = axes_of(argument(*_PARTS[kind]), len(given)) if kind in _PARTS else set()
        return _viewed(name, parted, shape, y.stride()), None
    if kind in _REDUCTIONS:
        reduced = axes_of(argument(_REDUCTIONS[kind]), len(given))
        dropped = reduced if len(shape) < len(given) else set()
        return lambda t, *_: t.lost(mixes) if t.dim in reduced else without_axes(t, dropped), None
    if kind == "stack":
        new = argument(1, 0) % len(shape)
        return lambda track, *_: track.moved(track.dim + (new <= track.dim)), None
    if kind == "slice":
        dim = argument(1, 0) % len(given)
        start, _, step = slice(argument(2), argument(3), argument(4, 1)).indices(given[dim])
        return _sliced(name, dim, start, step, shape), (start, step)
    if kind == "roll" and argument(2):
        shifts = [(dim % len(given), shift) for dim, shift in zip(args[2], args[1], strict=True)]
        return _rolled(name, shifts), shifts
    if kind in ("pixel_shuffle", "pixel_unshuffle"):
        return _shuffled(name, kind == "pixel_shuffle", args[1], shape), args[1]
    if kind in PRODUCTS or kind.startswith("_scaled_dot_product"):
        return _multiplied(name, kind, shape), None
    unknown = f"anypad cannot follow {name}"
    return lambda t, value, _: t.blocked(unknown) if value.shape == shape else t.lost(unknown), None


def _mixed_axes(kind: str, argument: Callable[..., Any], ndim: int) -> set[int] | None:
    """The axes along which an operation such as softmax mixes cells, or None for other kinds.

    Such an operation leaves the remaining axes as they are.
    """
    if kind in _ALONG:
        position, default = _ALONG[kind]
        return axes_of(argument(position, 0 if kind == "cat" else default or -1), ndim)
    if kind in _LAYER_NORMS:
        return set(range(ndim - len(argument(1)), ndim))
    if kind in _BATCH_NORMS and any(argument(position) is True for position in (3, 5)):
        return set(range(ndim)) - {1}
    if kind == "repeat":
        return {ndim - 1 - i for i, count in enumerate(argument(1)[::-1]) if count != 1}
    if kind == "index" and [index.ndim for index in tensors_in(argument(1))] == [1]:
        return {len(argument(1)) - 1} if argument(0).ndim == ndim else None
    return {"native_group_norm": set(range(1, ndim)), "channel_shuffle": {1}}.get(kind)


def _broadcast(track: Track, given: Shape, shape: Shape, reason: str) -> Track:
    assert track.dim is not None
    dim = track.dim + len(shape) - len(given)
    return track.moved(dim) if shape[dim] == given[track.dim] else track.lost(reason)


def _viewed(name: str, parted: set[int], shape: Shape, strides: Shape) -> _Move:
    reason = f"{name} takes the axis apart"

    def move(track: Track, value: Value, _: int) -> Track:
        if (value.shape, value.strides) == (shape, strides):
            return track
        if track.dim in parted:
            return track.lost(reason)
        return track.in_view(value.strides, shape, strides, reason, may_split=True)

    return move


def _sliced(name: str, dim: int, start: int, step: int, shape: Shape) -> _Move:
    def move(track: Track, value: Value, _: int) -> Track:
        if track.dim != dim or value.shape == shape:
            return track
        track = track.alone(value.shape, f"{name} takes the axis apart")
        return track.through(window_taps(step, start, 0), shape[dim])

    return move


def _rolled(name: str, shifts: list[tuple[int, int]]) -> _Move:
    def move(track: Track, value: Value, _: int) -> Track:
        if not (shift := sum(shift for dim, shift in shifts if dim == track.dim)):
            return track
        track = wrapped(track.alone(value.shape, f"{name} takes the axis apart"), name)
        return track.through(window_taps(1, -shift, 0), track.length)

    return move


def wrapped(track: Track, name: str) -> Track:
    """Marks a track as wrapped by a layer, with an obstacle if tiles cannot reproduce that.

    A tile can wrap only the model's input, so the layer's axis must span exactly one period of it.
    """
    obstacle = track.obstacle
    if obstacle is None and not track.is_whole_period:
        obstacle = (
            f"{name} wraps {track.length} cells, {track.step} apart, which do not span the "
            f"input's {track.size}. Use a size that the stride divides"
        )
    return replace(track, obstacle=obstacle, wrapped_by=track.wrapped_by or name)


def _shuffled(name: str, is_finer: bool, factor: int, shape: Shape) -> _Move:
    taps = repeating_taps(factor) if is_finer else window_taps(factor, 0, factor - 1)
    reason = f"{name} takes the axis apart"

    def move(track: Track, value: Value, _: int) -> Track:
        assert track.dim is not None
        if track.dim < len(shape) - 2:
            return track.lost(reason) if track.dim == len(shape) - 3 else track
        return track.alone(value.shape, reason).through(taps, shape[track.dim])

    return move


def _multiplied(name: str, kind: str, shape: Shape) -> _Move:
    reason = f"{name} mixes cells along the whole axis, as attention does"
    rows, columns = len(shape) - 2, len(shape) - 1
    # For each operand, the axes that are summed over. None is a term that is added.
    summed: list[set[int] | None] = [None, {columns}, {rows}]
    if kind in ("mm", "bmm"):
        summed = summed[1:]
    elif kind not in PRODUCTS:
        summed = [{columns}, {rows, columns}, {rows, columns}, {rows, columns}]

    def move(track: Track, value: Value, place: int) -> Track:
        if (axes := summed[place]) is None:
            return _broadcast(track, value.shape, shape, reason)
        return track.lost(reason) if track.dim in axes else track

    return move
