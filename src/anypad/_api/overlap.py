"""`map_overlap`, which calls a function on each block of an array together with its halo."""

# Calls pass through one cache for all libraries, which is not typed.
# mypy: warn-return-any=False

from __future__ import annotations  # So that `help` shows the aliases' names.

from collections.abc import Callable
from typing import Any

from anypad._api import calls
from anypad._api.requests import Arguments, plan_call, read_overlap
from anypad._backends import recognise
from anypad._backends.stencil import Stencil
from anypad._checks import check_flag, type_name
from anypad._spec.arguments import read_widths
from anypad._spec.modes.names import Modes
from anypad._types import Array, ArrayT, Axes, PlainData, Widths


def map_overlap(
    function: Callable[[Any], Any],
    x: ArrayT | PlainData,
    widths: Widths,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    trim: bool = True,
) -> ArrayT:
    """Apply a function to each block of an array, with a halo of its neighbours' cells.

    >>> map_overlap(lambda u: u[2:] - u[:-2], [1, 4, 9, 16], 1, "circular", trim=False)
    array([-12,   8,  12,  -8])

    If the function reads no further than the widths, this is `unpad(function(pad(x, ...)), ...)`.
    The blocks are the chunks of a Dask array, or the shards of a `DTensor` or a JAX array. They
    exchange only their halos. Any other array is one block.

    Args:
        function: Takes a block with its halo, as a plain local array. It may change the dtype,
            and the length of any axis that is neither padded nor split.
        x: Anything that `pad` takes. Of a `DataArray`, the function gets the data.
        widths: The widths of the halo, as for `pad`. They may exceed a block or the axis. On two
            axes an unequal flat pair is refused, since Dask would read it as one width per axis.
        mode: What lies beyond the ends of the whole array, as for `pad`.
        value: The fill of sides whose mode is "constant", as for `pad`.
        axes: The axes that `widths` and `mode` refer to. All of them by default.
        trim: True if the function keeps the halo, which is then cut off. False if it drops the
            halo itself, as a convolution without padding does.

    Returns:
        The results of all blocks as one array, which is split as `x` is.

    Raises:
        ValueError: If a width is negative, or the function returns another shape.
    """
    if not callable(function):
        raise TypeError(f"map_overlap takes the function first, but got a {type_name(function)}")
    check_flag(trim, "trim")
    (backend, array), arguments = recognise(x), (widths, mode, value, axes)
    pairs = read_widths(backend.dimensions(array), widths, axes, may_be_per_axis=True)
    stencil = Stencil(function, tuple(pairs.get(a, (0, 0)) for a in range(array.ndim)), bool(trim))
    if backend.is_one_block(array):
        return stencil(calls.run(read_overlap, array, arguments))
    return backend.eagerly(_map_blocks)(stencil, array, arguments)


def _map_blocks(stencil: Stencil, x: Array, arguments: Arguments) -> Array:
    planned = plan_call(x, read_overlap, arguments)
    assert planned is not None
    _, plan, fills = planned
    return recognise(x)[0].map_blocks(stencil, x, plan, fills)
