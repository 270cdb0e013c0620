"""`window`, which reads any box of an array that a mode extends without end."""

from __future__ import annotations  # So that `help` shows the aliases' names.

from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from anypad._api import calls, direct
from anypad._api.requests import Arguments, ArrayInfo, Request, prepare
from anypad._backends import recognise_stored
from anypad._checks import as_integer
from anypad._spec.arguments import named_axes, per_named_axis, read_modes
from anypad._spec.modes.names import Modes
from anypad._symbolic import holds_now
from anypad._types import Array, ArrayT, Axes, PlainData, StoredArray

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


@overload
def window(
    x: ArrayT,
    start: Integers,
    size: Integers,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    out: ArrayT | None = None,
) -> ArrayT: ...
@overload
def window(
    x: StoredArray | PlainData,
    start: Integers,
    size: Integers,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]: ...
def window(
    x: Array,
    start: Integers,
    size: Integers,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    out: Array | None = None,
) -> Array:
    """Cut a box out of an array that a boundary extends without end.

    >>> window([3, 5, 9], -2, 4, "reflect")
    array([9, 5, 3, 5])
    >>> window([3, 5, 9], 7, 2, "circular")
    array([5, 9])

    It is `pad` with widths `(-start, start + size - n)` on each named axis of length n. The box
    may hang over any edge, or lie wholly outside. Time and memory follow the box, not the array.

    Args:
        x: Anything that `pad` takes, or a stored array with `shape`, `dtype` and slicing, such as
            one of Zarr or HDF5, or a memory map. Only the cells that are needed are read.
        start: The position of the box's first cell: one integer per named axis, or one for all.
            The data starts at 0, and a negative position lies before it.
        size: The box's length: one integer per named axis, or one for all.
        mode: What lies beyond the data, as for `pad`.
        value: The fill of sides whose mode is "constant", as for `pad`.
        axes: The axes that `start`, `size` and `mode` refer to. The others are kept whole.
        out: A NumPy array or a tensor to write the result into.

    Returns:
        A new array of the same library as `x`, or `out`. A stored array gives a NumPy array.

    Raises:
        ValueError: If a size is negative, or the box lies further out than its mode reaches. A
            wall, a pole or a face reaches one axis length past the edge.
    """
    if type(x) is np.memmap:
        x = np.asarray(x)
    elif type(x) is not np.ndarray and (found := recognise_stored(x)):
        backend, stored = found
        arguments = (start, size), mode, value, axes
        return prepare(_read_window, backend, stored, arguments, out)(stored, out)
    return calls.dispatch(_read_window, x, (start, size), mode, value, axes, out)


@direct.reads(direct.Form.WINDOW)
def _read_window(array: ArrayInfo, arguments: Arguments) -> Request:
    (start, size), mode, value, axes = arguments
    named, pairs = named_axes(array.dimensions, axes), {}
    starts, sizes = per_named_axis(start, named, "start"), per_named_axis(size, named, "size")
    for axis, first, length in zip(named, starts, sizes, strict=True):
        first, length = as_integer(first, "start"), as_integer(length, "size")
        if holds_now(length < 0):
            raise ValueError(f"size cannot be negative, but got {length} for axis {axis}")
        pairs[axis] = -first, first + length - array.shape[axis]
    modes = read_modes(array.dimensions, pairs, mode, value, by_dict=False)
    return Request("pad", array.shape, pairs, modes)
