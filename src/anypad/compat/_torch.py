"""`torch.nn.functional.pad` on anypad's engines."""

import math
from collections.abc import Sequence
from typing import Any

from anypad import _calls
from anypad._arguments import read_modes
from anypad._backends.base import Backend, Call
from anypad._fills import read_number
from anypad._modes.copying import CIRCULAR
from anypad._modes.names import Modes, is_bare_number
from anypad._symbolic import holds_now, maximum, minimum
from anypad._toolkit import DType
from anypad._types import Array, Pair, as_integer, as_plain


def torch_pad(
    input: Array, pad: Sequence[int], mode: Modes = "constant", value: Any = None
) -> Array:
    """`torch.nn.functional.pad`, for every rank, width and mode of `anypad.pad`.

    >>> torch_pad(torch.tensor([[1, 2, 3]]), (4, 0), "circular")
    tensor([[3, 1, 2, 3, 1, 2, 3]])

    `pad` is flat, last axis first: (left, right, top, bottom, ...). A sequence of modes follows
    the same order, one per pair.
    """
    return _calls.run(_prepare, input, (pad, mode, value))


def read_flat(pad: Any) -> list[Pair]:
    flat = as_plain(pad)
    if not isinstance(flat, (list, tuple)) or len(flat) % 2 != 0:
        raise ValueError(
            f"pad must hold two widths per axis, last axis first, as in (left, right, top, "
            f"bottom), but got {pad!r}"
        )
    widths = [as_integer(width, "a width") for width in flat]
    return [(widths[i], widths[i + 1]) for i in range(0, len(widths), 2)]


def _prepare(backend: Backend, x: Array, arguments: tuple[Any, ...], _: None) -> Call:
    pad, mode, value = arguments
    shape, given = list(backend.shape(x)), read_flat(pad)
    if len(given) > len(shape):
        raise ValueError(f"pad {pad} covers {len(given)} axes, but the input has {len(shape)}")
    pairs = {len(shape) - 1 - i: pair for i, pair in enumerate(given)}
    if backend.is_own(value, x) and value.ndim == 0 and not getattr(value, "requires_grad", False):
        seen = backend.host_values(value)
        value = value if seen is None else seen.item()
    if is_bare_number(value):
        # PyTorch lets a zero pass with any mode.
        value = None if mode != "constant" and value == 0 else _cast(value, backend.toolkit(x).info)
    modes = read_modes(backend.dimensions(x), pairs, mode, value, by_dict=False)

    # PyTorch's circular crops first, and wraps what is left.
    kit, kept = backend.toolkit(x), []
    for axis, (before, after) in list(pairs.items()):
        if modes[axis] != (CIRCULAR, CIRCULAR):
            continue
        if not kit.can_branch(before, after) or before < 0 or after < 0:
            start, stop = maximum(0, -before), shape[axis] + minimum(0, after)
            pairs[axis] = maximum(0, before), maximum(0, after)
            if holds_now(start > stop) or (holds_now(start == stop) and sum(pairs[axis]) > 0):
                raise ValueError(
                    f"widths ({before}, {after}) crop all of axis {axis}, of length {shape[axis]}, "
                    "which leaves 'circular' nothing to wrap"
                )
            kept.append((axis, start, stop))
            shape[axis] = stop - start

    def crop(x: Array) -> Array:
        for axis, start, stop in kept:
            x = kit.part_or_whole(x, axis, start, stop)
        return x

    source = crop(x)
    plan, fills = _calls.plan_with_fills(backend, source, tuple(shape), pairs, modes)
    call = backend.prepare_pad(source, plan, fills, None)
    return (lambda x, _: call(crop(x), None)) if kept else call


def _cast(value: Any, dtype: DType) -> Any:
    """PyTorch takes the fill as a double, and drops what an integer cannot hold of its fraction."""
    if dtype.kind == "bool":
        return bool(value)
    if dtype.kind != "integer" or isinstance(value, complex):
        return value
    if not dtype.low <= value <= dtype.high:
        return read_number(float(value), dtype)
    return min(math.trunc(float(value)), dtype.high)
