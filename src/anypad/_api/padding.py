"""pad and its kin."""

from collections.abc import Sequence
from typing import Any

from anypad._api import calls, requests
from anypad._backends import reentry
from anypad._checks import as_plain
from anypad._spec.arguments import as_list
from anypad._spec.modes.names import Modes
from anypad._types import Array, Axes, Widths


def pad(
    x: Array,
    widths: Widths,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    out: Array | None = None,
) -> Array:
    """Extend an array with any boundary on any side of any axis.

    >>> pad([[1, 2, 3], [4, 5, 6]], 1, ["zeros", "circular"])
    array([[0, 0, 0, 0, 0],
           [3, 1, 2, 3, 1],
           [6, 4, 5, 6, 4],
           [0, 0, 0, 0, 0]])

    Args:
        x: A list, or an array of NumPy, PyTorch, JAX, CuPy, Dask, xarray or an array-API
            library, or an xarray Dataset.
        widths: An integer or one (before, after) pair for all axes, a pair per axis, or a dict
            `{axis: width}`. A width may exceed its axis; a negative one crops.
        mode: One mode, one per named axis, or a dict `{axis: mode}`. `Sides(before, after)`
            gives an axis two modes.
        value: The fill of sides whose mode is "constant": a number or an array. Zero by default.
            For a Dataset it may be a dict by variable name.
        axes: The axes that `widths` and `mode` refer to. All of them by default.
        out: An array of NumPy, PyTorch or CuPy to write the result into.

    Returns:
        A new array with the type, dtype, device and stride order of `x`, or `out`.
    """
    return calls.run(requests.read_pad, x, (widths, mode, value, axes), out)


def pad_adjoint(y: Array, widths: Widths, mode: Modes = "constant", *, axes: Axes = None) -> Array:
    """The transpose of `pad`: add each border cell to the cells that it was made from.

    >>> pad_adjoint([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], 2, "reflect")
    array([2., 3., 2.])

    This is the gradient of `pad`. Fills play no part in it, and modes that are not linear
    (median, minimum, maximum) have none.
    """
    return calls.run(requests.read_adjoint, y, (widths, mode, None, axes))


reentry.FUNCTIONS.update(pad=pad, pad_adjoint=pad_adjoint, run=calls.run)


def unpad(y: Array, widths: Widths, *, axes: Axes = None) -> Array:
    """The interior of a padded array, as a view where the library has views.

    >>> unpad([0, 1, 2, 3, 0, 0], (1, 2))
    array([1, 2, 3])
    """
    return calls.run(requests.read_unpad, y, (widths, "constant", None, axes))


def fill_halo(
    y: Array, widths: Widths, mode: Modes = "constant", *, value: Any = None, axes: Axes = None
) -> Array:
    """Rewrite the border of an array in place, from its interior, and return the array.

    >>> grid = np.array([0, 1, 2, 3, 0])
    >>> fill_halo(grid, 1, "circular")
    array([3, 1, 2, 3, 1])

    It touches only the border, so a solver can keep one buffer for all its steps.
    """
    if isinstance(y, (list, tuple)):
        raise TypeError("fill_halo writes in place, so it needs an array, but got a list")
    return calls.run(requests.read_halo, y, (widths, mode, value, axes))


def pad_with_constant(x: Array, paddings: Sequence[Sequence[int]], pad_value: Any) -> Array:
    """Pad with a constant, given one (before, after) pair per axis.

    >>> pad_with_constant([1, 2, 3], [(1, 2)], 0)
    array([0, 1, 2, 3, 0, 0])
    """
    return pad(x, _pairs(paddings), value=pad_value)


def pad_with_reflection(x: Array, paddings: Sequence[Sequence[int]]) -> Array:
    """Pad by mirroring about the edge cell, given one (before, after) pair per axis.

    >>> pad_with_reflection([1, 2, 3], [(1, 2)])
    array([2, 1, 2, 3, 2, 1])
    """
    return pad(x, _pairs(paddings), "reflect")


def pad_with_replication(x: Array, paddings: Sequence[Sequence[int]]) -> Array:
    """Pad by repeating the edge cell, given one (before, after) pair per axis.

    >>> pad_with_replication([1, 2, 3], [(1, 2)])
    array([1, 1, 2, 3, 3, 3])
    """
    return pad(x, _pairs(paddings), "replicate")


def pad_with_circular(x: Array, paddings: Sequence[Sequence[int]]) -> Array:
    """Pad by wrapping round, given one (before, after) pair per axis.

    >>> pad_with_circular([1, 2, 3], [(1, 2)])
    array([3, 1, 2, 3, 1, 2])
    """
    return pad(x, _pairs(paddings), "circular")


def _pairs(paddings: Any) -> list[Any]:
    pairs = [as_plain(pair) for pair in as_list(paddings)]
    if not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            f"paddings must hold one (before, after) pair per axis, as in [(1, 1), (0, 2)], but "
            f"got {paddings!r}. anypad.pad takes shorter forms"
        )
    return pairs
