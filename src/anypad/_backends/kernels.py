"""Checks the kernel of a correlation, by one rule for every library."""

import numpy as np

from anypad._checks import check_depth, type_name
from anypad._spec.fills import as_plain_array, has_own_arithmetic, is_masked
from anypad._spec.filters import Weights
from anypad._toolkit import DType


def weights_dtype(is_complex: bool, data: DType) -> str:
    """The name of the dtype of a kernel for such data. Half precision is summed in float32."""
    if not data.is_inexact:
        raise TypeError(
            f"correlate sums weighted cells, which it cannot do in {data.name}. Convert x to a "
            "float dtype first"
        )
    if is_complex and data.kind != "complex":
        raise TypeError(
            f"the kernel is complex, so it needs complex data, but x is {data.name}. "
            "Convert it first"
        )
    bits = max(data.bits, 32)
    return f"complex{2 * bits}" if is_complex else f"float{bits}"


def host_weights(kernel: object, data: DType) -> Weights:
    """A list or a NumPy array, as a copy in C order."""
    if type(kernel) is not np.ndarray:
        kernel = as_kernel(kernel)
    if kernel.dtype.kind not in "biufc" and not (
        kernel.dtype.kind == "V" and np.can_cast(kernel.dtype, float)
    ):
        raise TypeError(f"the kernel must hold numbers, but its dtype is {kernel.dtype}")
    cells = kernel.astype(weights_dtype(kernel.dtype.kind == "c", data), "C")
    return Weights(cells, cells)


def holds(kernel: object, kind: type) -> bool:
    """True for an array of that kind, or for a list with one in it, such as a learned weight."""
    check_depth(kernel, "the kernel")
    level = [kernel]
    while level and not any(isinstance(item, kind) for item in level):
        level = [item for row in level if isinstance(row, (list, tuple)) for item in row]
    return bool(level)


def refuse_meanings(kernel: object) -> None:
    if has_own_arithmetic(kernel) or is_masked(kernel):
        raise TypeError(
            f"the kernel must be plain numbers, with no unit or mask, but it is a "
            f"{type_name(kernel)}. Multiply the result by a unit, and fill a mask with zeros"
        )


def as_kernel(kernel: object) -> np.ndarray:
    refuse_meanings(kernel)
    check_depth(kernel, "the kernel")
    try:
        return as_plain_array(kernel, "the kernel")
    except ValueError:
        raise ValueError(
            "the kernel's rows differ in length. For one 1-D kernel per axis, give separable=True"
        ) from None
