"""`torch.nn.functional.pad` on anypad's engines."""

import math
from collections.abc import Sequence
from typing import Any

from anypad._api import calls, direct
from anypad._api.requests import Arguments, ArrayInfo, Request
from anypad._backends import recognise
from anypad._checks import as_integer, as_plain
from anypad._spec.arguments import read_modes
from anypad._spec.fills import read_number
from anypad._spec.modes.copying import CIRCULAR
from anypad._spec.modes.names import Modes, is_bare_number
from anypad._symbolic import holds_now, maximum, minimum
from anypad._toolkit import DType
from anypad._types import Array, ArrayT, Pair, PlainData


def torch_pad(
    input: ArrayT | PlainData, pad: Sequence[int], mode: Modes = "constant", value: Any = None
) -> ArrayT:
    """`torch.nn.functional.pad`, for every rank, width and mode of `anypad.pad`.

    >>> torch_pad(torch.tensor([[1, 2, 3]]), (4, 0), "circular")
    tensor([[3, 1, 2, 3, 1, 2, 3]])

    Args:
        input: A tensor, or any other array that `anypad.pad` takes.
        pad: Two widths per axis, last axis first: (left, right, top, bottom, ...). A negative width
            crops.
        mode: Any mode, or a sequence with one per pair of widths, in the same order.
        value: The fill of the "constant" mode, which is cast as PyTorch casts it. Zero by default.

    Returns:
        A new array with the type, dtype and device of `input`.

    Raises:
        ValueError: If `pad` has an odd length or covers too many axes, or an axis is too short for
            its mode.
    """
    if not (value is None or is_bare_number(value)):
        backend, input = recognise(input)
        is_scalar = backend.is_own(value, input) and value.ndim == 0
        if is_scalar and not getattr(value, "requires_grad", False):
            seen = backend.fills.host_values(value)
            value = value if seen is None else seen.item()
    # The value is an option, and no fill, because it is cast before it becomes one.
    return calls.dispatch(_read, input, pad, mode, options=value)  # type: ignore[no-any-return]


def read_flat(pad: object) -> list[Pair]:
    flat = as_plain(pad)
    if not isinstance(flat, (list, tuple)) or len(flat) % 2 != 0:
        raise ValueError(
            f"pad must hold two widths per axis, last axis first, as in (left, right, top, "
            f"bottom), but got {pad!r}"
        )
    widths = [as_integer(width, "a width") for width in flat]
    return [(widths[i], widths[i + 1]) for i in range(0, len(widths), 2)]


@direct.reads(direct.Form.TORCH_PAD)
def _read(array: ArrayInfo, arguments: Arguments) -> Request:
    pad, mode, _, value = arguments
    shape, given, kit = list(array.shape), read_flat(pad), array.kit
    if len(given) > len(shape):
        raise ValueError(f"pad {pad} covers {len(given)} axes, but the input has {len(shape)}")
    pairs = {len(shape) - 1 - i: pair for i, pair in enumerate(given)}
    if is_bare_number(value):
        # PyTorch lets a zero pass with any mode.
        value = None if mode != "constant" and value == 0 else _cast(value, kit.info)
    elif value is None and array.dimensions.names and mode == "constant":
        value = 0  # PyTorch's default, where anypad's for labelled data is missing.
    modes = read_modes(array.dimensions, pairs, mode, value, by_dict=False)

    # PyTorch's circular crops first, and wraps what is left.
    kept = []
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

    prelude = crop if kept else None
    return Request("pad", tuple(shape), pairs, modes, prelude=prelude, moves_affine=False)


def _cast(value: complex, dtype: DType) -> complex:
    """PyTorch takes the fill as a double, and drops what an integer cannot hold of its fraction."""
    if dtype.kind == "bool":
        return bool(value)
    if dtype.kind != "integer" or isinstance(value, complex):
        return value
    if not dtype.low <= value <= dtype.high:
        return read_number(float(value), dtype)
    return min(math.trunc(float(value)), dtype.high)
