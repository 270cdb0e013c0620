"""`pad_matrix` and `correlate_matrix`, which give an implicit solver its system."""

from __future__ import annotations  # So that `help` shows the aliases' names.

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anypad._api import requests
from anypad._api.convolution_sizes import Integers, Padding
from anypad._api.correlate import correlate, read_correlation
from anypad._api.padding import pad
from anypad._backends.kernels import as_kernel, host_weights
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.operands import fills_of
from anypad._checks import as_integer, as_plain
from anypad._spec.fills import Fills, factors_of, is_pint
from anypad._spec.filters import Filter
from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import Modes, all_sides
from anypad._spec.plan import Plan
from anypad._types import Axes, Widths

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def pad_matrix(
    shape: int | Sequence[int],
    widths: Widths,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
) -> tuple[csr_array, np.ndarray]:
    """Give `pad` as a sparse matrix and a vector.

    >>> A, b = pad_matrix((2,), 1, Sides("replicate", Dirichlet(5)))
    >>> A.toarray().tolist(), b.tolist()
    ([[1.0, 0.0], [1.0, 0.0], [0.0, 1.0], [0.0, -1.0]], [0.0, 0.0, 0.0, 10.0])

    It needs SciPy. The other arguments are those of `pad`.

    Args:
        shape: The shape of the array that would be padded.
        widths: The cells to add.
        mode: Any mode that is linear: all but the median, the minimum and the maximum.
        value: The fill of sides whose mode is "constant".
        axes: The axes to pad.

    Returns:
        `(A, b)`, where `A @ x.ravel() + b` is `pad(x, ...).ravel()`. `A` is a sparse array in CSR
        form. Both are of float64, or of complex128 if any argument is complex.

    Raises:
        ValueError: If a mode is not linear, or `pad` would refuse the arguments.
    """
    engine, zeros = _engine(), _zeros(shape, [value, *all_sides(mode)])
    part = _linear_part(requests.read_pad, zeros, (widths, mode, value, axes))
    b = pad(zeros, widths, mode, value=value, axes=axes).ravel()
    return engine.pad_matrix(NUMPY.toolkit(zeros), part.plan, part.factors), b


def correlate_matrix(
    shape: int | Sequence[int],
    kernel: Any,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    padding: Padding = "same_lower",
    dilation: Integers = 1,
) -> tuple[csr_array, np.ndarray]:
    """Give `correlate` as a sparse matrix and a vector: a stencil with its boundaries.

    >>> A, b = correlate_matrix((3,), [1, -2, 1], Dirichlet(5))
    >>> A.toarray().tolist(), b.tolist()
    ([[-3.0, 1.0, 0.0], [1.0, -2.0, 1.0], [0.0, 1.0, -3.0]], [10.0, 0.0, 10.0])

    It needs SciPy. The other arguments are those of `correlate`.

    Args:
        shape: The shape of the array that would be filtered.
        kernel: The weights, as a list or a NumPy array.
        mode: Any mode that is linear: all but the median, the minimum and the maximum.
        value: The fill of sides whose mode is "constant".
        axes: The axes to filter. By default, as many of the last ones as the kernel has.
        padding: An integer, one integer or pair per axis, or a rule. The default keeps the shape.
        dilation: The step between two taps, for all filtered axes or for each.

    Returns:
        `(A, b)`, where `A @ x.ravel() + b` is `correlate(x, ...).ravel()`. `A` is a sparse array in
        CSR form. Both are of float64, or of complex128 if any argument is complex.

    Raises:
        ValueError: If a mode is not linear, or `correlate` would refuse the arguments.
    """
    engine, kernel = _engine(), as_kernel(kernel)
    zeros = _zeros(shape, [kernel, value, *all_sides(mode)])
    kit = NUMPY.toolkit(zeros)
    weights, sizes = host_weights(kernel, kit.info).cells, (padding, dilation, [kernel.shape])
    part = _linear_part(read_correlation, zeros, (sizes, mode, value, axes))
    b = correlate(zeros, weights, mode, value=value, axes=axes, padding=padding, dilation=dilation)
    return engine.correlation_matrix(kit, part.plan, part.factors, part.filter, weights), b.ravel()


def _engine() -> ModuleType:
    try:
        from anypad._engines import sparse
    except ModuleNotFoundError as error:
        error.add_note('The matrices need SciPy: pip install "anypad[scipy]"')
        raise
    return sparse


def _zeros(shape: int | Sequence[int], arguments: Sequence[object]) -> np.ndarray:
    """The field whose result is `b`. It takes no memory."""
    lengths = as_plain(shape)
    lengths = lengths if isinstance(lengths, (list, tuple)) else [lengths]
    lengths = [as_integer(length, "each length of shape") for length in lengths]
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape must have no negative length, but got {shape}")
    return np.broadcast_to(0j if any(map(_is_complex, arguments)) else 0.0, lengths)


def _is_complex(argument: Any) -> bool:
    if isinstance(argument, Mode):
        return argument.has_complex_weights or any(map(_is_complex, argument.operands.values()))
    if isinstance(argument, (list, tuple)):
        return any(map(_is_complex, argument))
    return bool(np.iscomplexobj(argument.magnitude if is_pint(argument) else argument))


class _LinearPart(NamedTuple):
    plan: Plan
    factors: Fills
    filter: Filter | None


def _linear_part(
    read: requests.Reader, x: np.ndarray, arguments: requests.Arguments
) -> _LinearPart:
    kit = NUMPY.toolkit(x)
    request = requests.request_of(read, NUMPY, x, kit, arguments)
    plan = requests.plan_of(request, kit)
    for border in plan.borders:
        if not border.mode.is_linear:
            raise ValueError(f"mode {border.mode.name!r} is not linear, so it has no matrix")
    fills = fills_of(NUMPY, x, plan, request.modes, kit)
    return _LinearPart(plan, factors_of(plan, fills), request.filter)
