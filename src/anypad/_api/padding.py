"""`pad`, its adjoint and its inverse, and its forms for one mode and for writing in place."""

# Calls pass through one cache for all libraries, which is not typed.
# mypy: warn-return-any=False

from __future__ import annotations  # So that `help` shows the aliases' names.

from collections.abc import Sequence
from typing import Any

from anypad._api.calls import dispatch
from anypad._api.requests import (
    read_adjoint,
    read_halo,
    read_layer_adjoint,
    read_layer_pad,
    read_pad,
    read_unpad,
)
from anypad._checks import as_plain
from anypad._spec.arguments import as_list
from anypad._spec.modes.names import Modes
from anypad._types import ArrayT, Axes, PlainData, Widths


def pad(
    x: ArrayT | PlainData,
    widths: Widths,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Extend an array with any boundary on any side of any axis.

    >>> pad([[1, 2, 3], [4, 5, 6]], 1, ["zeros", "circular"])
    array([[0, 0, 0, 0, 0],
           [3, 1, 2, 3, 1],
           [6, 4, 5, 6, 4],
           [0, 0, 0, 0, 0]])

    Args:
        x: A list, an array of NumPy, PyTorch, JAX, CuPy, Dask, xarray or an array-API library, or
            an xarray `Dataset`.
        widths: How many cells to add: an integer or one (before, after) pair for all axes, a pair
            per axis, or a dict `{axis: width}`. A width may exceed its axis, and a negative one
            crops.
        mode: What lies beyond the data: a name such as "constant", "replicate", "reflect",
            "symmetric" or "circular", a number, or an object such as `Dirichlet(0)`. Give one mode,
            one per named axis, or a dict `{axis: mode}`. `Sides(before, after)` gives an axis two.
        value: The fill of sides whose mode is "constant": a number or an array. By default it
            is zero, and missing for xarray's data, which also takes a dict by variable name.
        axes: The axes that `widths` and `mode` refer to. All of them by default.
        out: An array of NumPy, PyTorch or CuPy to write the result into.

    Returns:
        A new array with the type, dtype, device and stride order of `x`, or `out`. A list gives a
            NumPy array.

    Raises:
        ValueError: If the widths are ambiguous, an axis is too short for its mode, the dtype cannot
            hold a fill, or `out` has another shape or overlaps `x`.
        TypeError: If `x` is not an array, or its dtype does not suit the mode, as integers do not
            suit a wall.
    """
    return dispatch(read_pad, x, widths, mode, value, axes, out)


def pad_in_layer(
    x: ArrayT, widths: Widths, mode: Modes = "constant", *, value: Any = None, axes: Axes = None
) -> ArrayT:
    """`pad`, which leaves a MetaTensor's affine alone, as the rest of a model's layers do."""
    return dispatch(read_layer_pad, x, widths, mode, value, axes)


def pad_adjoint(
    y: ArrayT | PlainData, widths: Widths, mode: Modes = "constant", *, axes: Axes = None
) -> ArrayT:
    """The transpose of `pad`: add each border cell to the cells that it was made from.

    >>> pad_adjoint([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], 2, "reflect")
    array([2., 3., 2.])

    This is the gradient of `pad` with respect to its input. With complex weights it is the
    conjugate transpose.

    Args:
        y: An array of the padded shape, such as the gradient of a loss with respect to `pad`'s
            result.
        widths: The widths that were given to `pad`.
        mode: The mode that was given to `pad`. Its fills are ignored.
        axes: The axes that `widths` and `mode` refer to. All of them by default.

    Returns:
        A new array of the shape before padding, with the type, dtype and device of `y`.

    Raises:
        ValueError: If the widths exceed `y`, or the mode is not linear (median, minimum or
            maximum).
        TypeError: If `y` is masked, or its dtype cannot hold the sums.
    """
    return dispatch(read_adjoint, y, widths, mode, options=axes)


def adjoint_in_layer(y: ArrayT, widths: Widths, mode: Modes, *, axes: Axes) -> ArrayT:
    """The transpose of `pad_in_layer`."""
    return dispatch(read_layer_adjoint, y, widths, mode, options=axes)


def unpad(y: ArrayT | PlainData, widths: Widths, *, axes: Axes = None) -> ArrayT:
    """The interior of a padded array, as a view where the library has views.

    >>> unpad([0, 1, 2, 3, 0, 0], (1, 2))
    array([1, 2, 3])

    Args:
        y: A padded array, of any kind that `pad` takes.
        widths: The widths that it was padded with, in any form that `pad` takes.
        axes: The axes that `widths` refers to. All of them by default.

    Returns:
        `y` without its border.

    Raises:
        ValueError: If a width is negative, or the widths exceed `y`.
    """
    return dispatch(read_unpad, y, widths, options=axes)


def fill_halo(
    y: ArrayT, widths: Widths, mode: Modes = "constant", *, value: Any = None, axes: Axes = None
) -> ArrayT:
    """Rewrite the border of an array in place, from its interior, and return the array.

    >>> grid = np.array([0, 1, 2, 3, 0])
    >>> fill_halo(grid, 1, "circular")
    array([3, 1, 2, 3, 1])

    It touches only the border, so a solver can keep one buffer for all its steps.

    Args:
        y: A writable array of NumPy or CuPy, or a tensor that needs no gradient. It includes the
            border.
        widths: The widths of the border, in any form that `pad` takes.
        mode: The boundary, as for `pad`.
        value: The fill of sides whose mode is "constant". Zero by default.
        axes: The axes that `widths` and `mode` refer to. All of them by default.

    Returns:
        `y` itself.

    Raises:
        ValueError: If a width is negative, or `y` is read-only or needs a gradient. Nothing is
            written then.
        TypeError: If `y` is a list, or its library cannot write in place.
    """
    if isinstance(y, (list, tuple)):
        raise TypeError("fill_halo writes in place, so it needs an array, but got a list")
    return dispatch(read_halo, y, widths, mode, value, axes)


def pad_with_constant(
    x: ArrayT | PlainData, paddings: Sequence[Sequence[int]], pad_value: Any
) -> ArrayT:
    """Pad with a constant, given one (before, after) pair per axis.

    >>> pad_with_constant([1, 2, 3], [(1, 2)], 0)
    array([0, 1, 2, 3, 0, 0])

    Args:
        x: Any array that `pad` takes.
        paddings: One (before, after) pair for each axis, first axis first.
        pad_value: The fill: a number or an array.

    Returns:
        A new array with the type, dtype and device of `x`.

    Raises:
        ValueError: If `paddings` has another form, or the dtype cannot hold the fill.
    """
    return pad(x, _pairs(paddings), value=pad_value)


def pad_with_reflection(x: ArrayT | PlainData, paddings: Sequence[Sequence[int]]) -> ArrayT:
    """Pad by mirroring about the edge cell, given one (before, after) pair per axis.

    >>> pad_with_reflection([1, 2, 3], [(1, 2)])
    array([2, 1, 2, 3, 2, 1])

    Args:
        x: Any array that `pad` takes.
        paddings: One (before, after) pair for each axis, first axis first.

    Returns:
        A new array with the type, dtype and device of `x`.

    Raises:
        ValueError: If `paddings` has another form, or a padded axis has fewer than two cells.
    """
    return pad(x, _pairs(paddings), "reflect")


def pad_with_replication(x: ArrayT | PlainData, paddings: Sequence[Sequence[int]]) -> ArrayT:
    """Pad by repeating the edge cell, given one (before, after) pair per axis.

    >>> pad_with_replication([1, 2, 3], [(1, 2)])
    array([1, 1, 2, 3, 3, 3])

    Args:
        x: Any array that `pad` takes.
        paddings: One (before, after) pair for each axis, first axis first.

    Returns:
        A new array with the type, dtype and device of `x`.

    Raises:
        ValueError: If `paddings` has another form, or a padded axis is empty.
    """
    return pad(x, _pairs(paddings), "replicate")


def pad_with_circular(x: ArrayT | PlainData, paddings: Sequence[Sequence[int]]) -> ArrayT:
    """Pad by wrapping round, given one (before, after) pair per axis.

    >>> pad_with_circular([1, 2, 3], [(1, 2)])
    array([3, 1, 2, 3, 1, 2])

    Args:
        x: Any array that `pad` takes.
        paddings: One (before, after) pair for each axis, first axis first.

    Returns:
        A new array with the type, dtype and device of `x`.

    Raises:
        ValueError: If `paddings` has another form, or a padded axis is empty.
    """
    return pad(x, _pairs(paddings), "circular")


def _pairs(paddings: object) -> list[Sequence[int]]:
    pairs = [as_plain(pair) for pair in as_list(paddings)]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            f"paddings must hold one (before, after) pair per axis, as in [(1, 1), (0, 2)], but "
            f"got {paddings!r}. anypad.pad takes shorter forms"
        )
    return pairs
