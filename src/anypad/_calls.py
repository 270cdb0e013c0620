"""Prepares calls from their arguments, and remembers them: a repeat skips all parsing."""

import contextlib
import marshal
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from anypad._arguments import SideModes, read_modes, read_widths
from anypad._backends import recognise
from anypad._backends.base import Backend, Call
from anypad._fills import Fills, read_fills
from anypad._modes.base import Mode
from anypad._modes.names import Sides
from anypad._plan import Plan, make_plan, unpadded_shape
from anypad._symbolic import holds_now
from anypad._types import Array, Pair, Shape

# Arguments are keyed by their marshalled form: that is quick, takes lists and dicts, and tells
# apart 1, 1.0 and True, or 0.0 and -0.0, which are all equal.
_NO_REFERENCES = 2  # The last version whose output does not depend on reference counts.
_MAX_CALLS = 1024
_calls: dict[Hashable, Call] = {}

# Takes the backend, the array, (widths, mode, value, axes) and out.
Prepare: TypeAlias = Callable[[Backend, Array, tuple[Any, ...], Array | None], Call]


def run(prepare: Prepare, x: Any, arguments: tuple[Any, ...], out: Array | None = None) -> Array:
    backend, x = recognise(x)
    signature = backend.signature(x)
    if signature is not None and out is not None:
        target = backend.signature(out) if type(out) is type(x) else None
        signature = target and (signature, target)
    if signature is None:
        return prepare(backend, x, arguments, out)(x, out)
    try:
        call = _calls[prepare, signature, marshal.dumps(arguments, _NO_REFERENCES)]
    except (KeyError, ValueError):
        call = None
    return (call or _recall(prepare, backend, x, arguments, out, signature))(x, out)


def _recall(
    prepare: Prepare,
    backend: Backend,
    x: Array,
    arguments: tuple[Any, ...],
    out: Array | None,
    signature: Hashable,
) -> Call:
    try:
        key = prepare, signature, marshal.dumps(_as_builtins(arguments), _NO_REFERENCES)
    except _NotConstantError:
        return prepare(backend, x, arguments, out)
    call = _calls.get(key)
    if call is None:
        call = prepare(backend, x, arguments, out)
        if len(_calls) >= _MAX_CALLS:
            with contextlib.suppress(KeyError, RuntimeError):  # Another thread is evicting too.
                del _calls[next(iter(_calls))]
        _calls[key] = call
    return call


class _NotConstantError(Exception):
    """An argument holds an array or an object that may change, so its call is not kept."""


def _as_builtins(item: Any) -> Any:
    """What marshal can write exactly. It writes any array as bare bytes, so no key holds bytes."""
    kind = type(item)
    if item is None or kind in (int, str, float, bool, complex):
        return item
    if kind is tuple or kind is list:
        return kind(map(_as_builtins, item))
    if kind is dict:
        return {_as_builtins(key): _as_builtins(entry) for key, entry in item.items()}
    if isinstance(item, (Mode, Sides)):
        return ..., id(kind), *map(_as_builtins, vars(item).values())
    if isinstance(item, np.number):
        return ..., item.dtype.str, item.tobytes().hex()
    raise _NotConstantError


def plan_with_fills(
    backend: Backend,
    x: Array,
    shape: Shape,
    pairs: Mapping[int, Pair],
    modes: Mapping[int, SideModes],
) -> tuple[Plan, Fills]:
    kit = backend.toolkit(x)
    plan = make_plan(shape, pairs, modes, kit)
    return plan, read_fills(plan, modes, kit, lambda fill: backend.adopt_fill(fill, x, kit))


def _read(
    backend: Backend, x: Array, arguments: tuple[Any, ...]
) -> tuple[dict[int, Pair], dict[int, SideModes]]:
    widths, mode, value, axes = arguments
    dimensions = backend.dimensions(x)
    pairs = read_widths(dimensions, widths, axes)
    return pairs, read_modes(dimensions, pairs, mode, value, by_dict=isinstance(widths, Mapping))


def _refuse_crops(pairs: Mapping[int, Pair], function: str) -> None:
    for axis, (before, after) in pairs.items():
        if holds_now(before < 0) or holds_now(after < 0):
            raise ValueError(
                f"{function} needs widths of 0 or more, but axis {axis} has ({before}, {after}): "
                "cells that were cropped are gone. Only pad and pad_adjoint take negative widths"
            )


def prepare_pad(backend: Backend, x: Array, arguments: tuple[Any, ...], out: Array | None) -> Call:
    shape = backend.shape(x)
    plan, fills = plan_with_fills(backend, x, shape, *_read(backend, x, arguments))
    return backend.prepare_pad(x, plan, fills, out)


def prepare_halo(backend: Backend, y: Array, arguments: tuple[Any, ...], _: None) -> Call:
    pairs, modes = _read(backend, y, arguments)
    _refuse_crops(pairs, "fill_halo")
    shape = unpadded_shape(backend.shape(y), pairs)
    return backend.prepare_halo(y, *plan_with_fills(backend, y, shape, pairs, modes))


def prepare_unpad(backend: Backend, y: Array, arguments: tuple[Any, ...], _: None) -> Call:
    pairs, modes = _read(backend, y, arguments)
    _refuse_crops(pairs, "unpad")
    plan = make_plan(unpadded_shape(backend.shape(y), pairs), pairs, modes, backend.toolkit(y))
    return lambda y, _: backend.unpad(y, plan)


def prepare_adjoint(backend: Backend, y: Array, arguments: tuple[Any, ...], _: None) -> Call:
    pairs, modes = _read(backend, y, arguments)
    kit = backend.toolkit(y)
    plan = make_plan(unpadded_shape(backend.shape(y), pairs), pairs, modes, kit)
    for border in plan.borders:
        if not border.mode.is_linear:
            raise ValueError(
                f"mode {border.mode.name!r} is not linear, so it has no adjoint. "
                "Differentiate pad with PyTorch or JAX instead"
            )
    if not (kit.info.is_inexact or (kit.info.kind == "integer" and plan.only_copies)):
        raise TypeError(
            f"pad_adjoint sums cells, which it cannot do in {kit.info.name} with these modes. "
            "Convert the array to a float dtype first"
        )
    return backend.prepare_adjoint(y, plan)
