"""`correlate`, which slides a kernel over an array that a boundary extends."""

# Calls pass through one cache for all libraries, which is not typed.
# mypy: warn-return-any=False

from __future__ import annotations  # So that `help` shows the aliases' names.

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anypad._api import calls
from anypad._api.convolution_sizes import RULES, Integers, Padding, read_windows
from anypad._api.requests import Arguments, ArrayInfo, Request
from anypad._backends import recognise
from anypad._checks import check_flag
from anypad._spec.arguments import named_axes, read_modes
from anypad._spec.filters import Filter, Weights
from anypad._spec.modes.names import Modes
from anypad._symbolic import fixed, holds_now, is_symbolic
from anypad._types import Array, ArrayT, Axes, PlainData, Shape

_SEPARABLE = "with separable=True, the kernel is a sequence of 1-D kernels, one for each axis"


def correlate(
    x: ArrayT | PlainData,
    kernel: Any,
    mode: Modes = "constant",
    *,
    value: Any = None,
    axes: Axes = None,
    padding: Padding = "same_lower",
    dilation: Integers = 1,
    separable: bool = False,
    out: ArrayT | None = None,
) -> ArrayT:
    """Slide a kernel over an array with any boundary, and make no padded copy.

    >>> correlate([1.0, 2.0, 4.0, 8.0], [1, 10, 100], "circular")
    array([218., 421., 842., 184.])

    It is the valid correlation of `pad(x, ...)` with the kernel. For a convolution, flip the
    kernel. Taps that are zero are skipped, unless the kernel is traced or needs a gradient.

    Args:
        x: Anything that `pad` takes, of floats or complex numbers.
        kernel: The weights: a list, a NumPy array or an array of the same library as `x`. Its last
            axes go with `axes`. Any before those broadcast against the other axes of `x`, which
            gives each channel its own kernel.
        mode: What lies beyond the data, as for `pad`.
        value: The fill of sides whose mode is "constant", as for `pad`.
        axes: The axes to filter. By default, as many of the last ones as the kernel has.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full". The default keeps the shape, and
            centres an even kernel as SciPy and OpenCV do.
        dilation: The step between two taps, for all filtered axes or for each.
        separable: True if `kernel` is a sequence of 1-D kernels, one for each filtered axis. The
            result is that of their outer product.
        out: An array of NumPy, PyTorch or CuPy to write the result into. It may not overlap `x`.

    Returns:
        A new array with the type, dtype and device of `x`, or `out`.

    Raises:
        ValueError: If the kernel is empty or does not fit the axes, no window fits in the padded
            array, or `out` has another shape or overlaps `x`.
        TypeError: If `x` holds integers, or is real while the kernel is complex.
    """
    backend, x = recognise(x)
    if backend.compiler.breaks_graph():
        options = {"axes": axes, "padding": padding, "dilation": dilation, "separable": separable}
        return backend.compiler.eagerly(correlate)(x, kernel, mode, value=value, out=out, **options)
    kernels = _as_kernels(kernel, separable)
    if backend.has_labels:
        from anypad._backends.xarray.kernels import aligned_kernels

        kernels, axes = aligned_kernels(x, kernels, axes)
    weights = [backend.filters.adopt_kernel(each, x) for each in kernels]
    if separable and any(each.cells.ndim != 1 for each in weights):
        shapes = [tuple(each.cells.shape) for each in weights]
        raise ValueError(f"{_SEPARABLE}, as in [k, k], but their shapes are {shapes}")
    return correlate_with(x, weights, mode, value, axes, padding, dilation, out)


def correlate_with(
    x: Array,
    weights: Sequence[Weights],
    mode: Modes,
    value: object,
    axes: Axes,
    padding: Padding,
    dilation: Integers,
    out: Array | None = None,
) -> Array:
    """`correlate`, with kernels that a backend has adopted."""
    sizes = padding, dilation, [each.cells.shape for each in weights]
    with_kernels = calls.dispatch(read_correlation, x, sizes, mode, value, axes, out)
    return with_kernels(weights)


def _as_kernels(kernel: Array, separable: bool) -> list[Array]:
    check_flag(separable, "separable")
    if not separable:
        return [kernel]
    if isinstance(kernel, (list, tuple)) and kernel:
        return [*kernel]
    if getattr(kernel, "ndim", 0) == 2 and kernel.shape[0] > 0:
        return [kernel[row, ...] for row in range(kernel.shape[0])]
    found = f"shape {tuple(kernel.shape)}" if hasattr(kernel, "shape") else repr(kernel)
    raise ValueError(f"{_SEPARABLE}, as in [k, k], but got {found}")


def read_correlation(array: ArrayInfo, arguments: Arguments) -> Request:
    (padding, dilation, given), mode, value, axes = arguments
    shapes = tuple([tuple([_fixed(length) for length in shape]) for shape in given])
    if isinstance(mode, str) and mode in RULES:  # NumPy's and SciPy's signal functions call it so.
        raise ValueError(
            f"mode is what lies beyond the data. For that shape, give padding={mode!r}"
        )
    named = _filtered_axes(array, shapes, axes)
    filter = Filter(len(array.shape), tuple(named), (), shapes)
    windows = read_windows(len(named), filter.taps, padding, 1, dilation)
    filter = replace(filter, dilations=tuple([_fixed(w.dilation) for w in windows]))
    for axis, length in filter.channels.items():
        if holds_now(array.shape[axis] != length) and holds_now(array.shape[axis] != 1):
            raise ValueError(
                f"the kernel has shape {shapes[0]}, whose leading axes do not broadcast against "
                f"the other axes of x: it has {length} kernels for axis {axis}, of length "
                f"{array.shape[axis]}"
            )
    pairs = {}
    for axis, window in zip(named, windows, strict=True):
        window.output_size(array.shape[axis], axis)  # It raises if no window fits.
        pairs[axis] = window.pair(array.shape[axis])
    modes = read_modes(array.dimensions, pairs, mode, value, by_dict=False)
    return Request("pad", array.shape, pairs, modes, filter=filter)


def _fixed(size: int) -> int:
    """A tracer must fix a kernel's shape, since each tap may be an operation."""
    return fixed(size) if is_symbolic(size) else operator.index(size)


def _filtered_axes(array: ArrayInfo, shapes: tuple[Shape, ...], axes: Axes) -> list[int]:
    rank, count = len(array.shape), max(len(shapes), len(shapes[0]))
    what = f"the kernel has shape {shapes[0]}" if len(shapes) == 1 else f"there are {count} kernels"
    for shape in shapes:
        if not shape or 0 in shape:
            cause = "is empty" if shape else "is a single number"
            raise ValueError(f"the kernel {cause}, with shape {shape}. It needs a tap on each axis")
    if count > rank:
        raise ValueError(f"{what}, but x has only {rank} axes, with shape {array.shape}")
    if axes is None:
        return list(range(rank - count, rank))
    named = named_axes(array.dimensions, axes)
    if not named or len(named) > count or (len(shapes) > 1 and len(named) != count):
        raise ValueError(
            f"{what}, but axes names {len(named)}. Name one axis for each that the kernel slides "
            "along. To use a 1-D kernel along several, give [k, k] and separable=True"
        )
    return named
