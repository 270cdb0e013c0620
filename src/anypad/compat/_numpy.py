"""`numpy.pad` on anypad's engines."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from anypad._api.padding import pad
from anypad._api.unplanned import BYTES_BEFORE_PLAN
from anypad._spec.modes.base import Interpolation, Mode
from anypad._spec.modes.copying import REPLICATE, Constant
from anypad._spec.modes.names import Modes, Sides, resolve
from anypad._spec.modes.reductions import STATISTICS, Statistic
from anypad._spec.modes.weighted import Antireflect
from anypad._toolkit import Toolkit
from anypad._types import Array

# Each mode's one keyword.
_KEYWORDS = {
    "constant": "constant_values",
    "edge": None,
    "wrap": None,
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    "linear_ramp": "end_values",
    **dict.fromkeys(STATISTICS, "stat_length"),
}


@dataclass(frozen=True)
class _WrappingAntireflect(Antireflect):
    """NumPy reflects integers too, and lets them overflow."""

    takes_integers: ClassVar[bool] = True


@dataclass(frozen=True)
class _NumpyStatistic(Statistic):
    """NumPy sums a long line of float32 in float32."""

    @property
    def averages(self) -> bool:
        return False  # The order of the sum is NumPy's own.

    def mean(self, kit: Toolkit, cells: Array, axis: int) -> Array:
        return np.mean(cells, axis=axis, keepdims=True)


@dataclass(frozen=True)
class _Linspace(Interpolation):
    """NumPy's ramp takes any end, and the end's own type decides how it is rounded."""

    end: complex | np.number

    def interpolate(self, kit: Toolkit, edge: Array, width: int, k: Array, fill: Array) -> Array:
        dtype = np.result_type(self.end, edge, 1.0)
        rise, inward = np.subtract(edge, self.end, dtype=dtype), (width - k).astype(dtype)
        step = rise / width
        ramp = (inward / width * rise if (step == 0).any() else inward * step) + self.end
        return ramp if kit.info.is_inexact else np.floor(ramp)


def numpy_pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> NDArray[Any]:
    """`numpy.pad`, with its results, keywords and exception types.

    >>> numpy_pad([1, 2, 3], (2, 1), "reflect", reflect_type="odd")
    array([-1,  0,  1,  2,  3,  4])

    What no engine can speed up goes to NumPy itself: a callable, "empty", odd symmetric, sums of
    things that are not numbers, empty arrays, and arrays of other libraries that override
    `numpy.pad`. Under 16 MB, so do the modes that compute, and constants that differ by side.

    Args:
        array: Anything that `numpy.pad` takes.
        pad_width: The widths, in any of NumPy's forms.
        mode: One of NumPy's modes, or a function.
        **kwargs: NumPy's keywords: `constant_values`, `end_values`, `stat_length` or
            `reflect_type`.

    Returns:
        The array that `numpy.pad` would return.

    Raises:
        ValueError: Where NumPy does, as for an unknown mode or a negative width.
        TypeError: If the widths are not integers.
    """
    overrides = getattr(type(array), "__array_function__", np.ndarray.__array_function__)
    if overrides is not np.ndarray.__array_function__ or callable(mode) or mode == "empty":
        return np.pad(array, pad_width, mode, **kwargs)
    x = np.asarray(array)
    if x.nbytes < BYTES_BEFORE_PLAN and not _only_copies(mode, kwargs):
        return np.pad(x, pad_width, mode, **kwargs)  # It is done before a plan could be.
    widths = _read_widths(pad_width, x.ndim)
    if mode not in _KEYWORDS:
        raise ValueError(f"mode {mode!r} is not one of NumPy's: {', '.join(_KEYWORDS)}, empty")
    if unknown := set(kwargs) - {_KEYWORDS[mode]}:
        raise ValueError(f"mode {mode!r} does not take the keywords {sorted(unknown)}")

    option = kwargs.get(_KEYWORDS[mode] or "", None if mode in STATISTICS else 0)
    is_odd = mode in ("reflect", "symmetric") and option == "odd"
    modes = _read_modes(x, mode, option, is_odd=is_odd)
    if modes is None:
        return np.pad(x, pad_width, mode, **kwargs)
    order: Literal["C", "F"] = "F" if x.flags.fnc else "C"
    if is_odd and x.dtype.kind in "iu":
        return pad(x.astype(np.int64), widths, modes).astype(x.dtype, order)
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return pad(x, widths, modes, out=np.empty(shape, x.dtype, order))


def _only_copies(mode: object, options: dict[str, object]) -> bool:
    """True if the direct entry takes it: it copies, or fills with one value."""
    if mode == "constant":
        return isinstance(options.get("constant_values", 0), (int, float, np.number))
    return mode in ("edge", "wrap", "reflect", "symmetric") and options.get("reflect_type") != "odd"


def _read_modes(x: np.ndarray, mode: str, option: Any, *, is_odd: bool) -> Modes | None:
    """anypad's mode for each axis, or None for a case that is left to NumPy."""
    if mode == "constant" and np.ndim(option) == 0:
        return _constant(_pairs(option, 1)[0][0], x.dtype)
    if mode == "constant":
        return [Sides(*[_constant(v, x.dtype) for v in pair]) for pair in _pairs(option, x.ndim)]
    if x.size == 0:
        return None
    if mode in ("edge", "wrap", "reflect", "symmetric") and not is_odd:
        return [REPLICATE if size == 1 else resolve(mode) for size in x.shape]
    if x.dtype.kind not in "iufc" or mode == "symmetric":
        return None
    if is_odd:
        return [REPLICATE if size == 1 else _WrappingAntireflect() for size in x.shape]
    if mode == "linear_ramp":
        ends = _pairs(option, x.ndim)
        is_numeric = np.asarray(option).dtype.kind in "biuf"
        return [Sides(*map(_Linspace, pair)) for pair in ends] if is_numeric else None
    lengths = _pairs(option, x.ndim, as_sizes=True)
    if any(0 in pair for pair in lengths):
        return None
    return [Sides(*[_NumpyStatistic(mode, length) for length in pair]) for pair in lengths]


def _constant(value: object, dtype: np.dtype) -> Mode:
    """NumPy casts a constant as an assignment does."""
    cell = np.empty(1, dtype)
    cell[:] = value
    return Constant(cell[0] if dtype.kind in "biufc" and dtype.isbuiltin == 1 else cell.reshape(()))


def _read_widths(pad_width: Any, rank: int) -> list[list[int]]:
    if type(pad_width) is int and 0 <= pad_width < 2**63:
        return [[pad_width, pad_width]] * rank
    if isinstance(pad_width, dict):
        named, pad_width = pad_width, [(0, 0)] * rank
        for axis, width in named.items():
            pair = (width, width) if isinstance(width, int) else width
            if not isinstance(pair, tuple) or [isinstance(w, int) for w in pair] != [True, True]:
                raise AssertionError(f"a width in a dict must be an int or a pair, not {width!r}")
            pad_width[axis] = pair
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError(f"pad_width must hold signed integers, but got {pad_width!r}")
    return [[int(before), int(after)] for before, after in _pairs(widths, rank, as_sizes=True)]


def _pairs(argument: object, rank: int, *, as_sizes: bool = False) -> list[Any]:
    """One pair per axis. A lone value or pair stays NumPy scalars, which cast freely."""
    if argument is None:
        return [(None, None)] * rank
    values = np.asarray(argument)
    if as_sizes:
        values = np.round(values).astype(np.intp)
        if values.min() < 0:
            raise ValueError(f"widths and lengths cannot be negative, but got {argument!r}")
    if values.ndim < 3 and values.size in (1, 2) and values.shape != (2, 1):
        return [(values.flat[0], values.flat[-1])] * rank
    return np.broadcast_to(values, (rank, 2)).tolist()  # type: ignore[no-any-return]
