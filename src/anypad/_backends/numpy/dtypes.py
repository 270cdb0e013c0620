"""NumPy's dtypes beyond the array API: dates, strings, objects, records and swapped bytes."""

import functools
from dataclasses import replace

import numpy as np

from anypad._spec.fills import read_values
from anypad._toolkit import DType, describe


@functools.lru_cache(64)
def describe_dtype(dtype: np.dtype) -> DType:
    if not issubclass(dtype.type, (np.number, np.bool_)) or dtype.kind == "m":
        return DType(str(dtype), "other", 8 * dtype.itemsize)
    # A byte-swapped dtype keeps a name of its own, such as ">f4", so no native sum takes it.
    return replace(describe(np, dtype.newbyteorder("=")), name=str(dtype))


def read_other(fill: object, dtype: np.dtype) -> np.ndarray:
    """Converts a fill to a dtype that is not numeric. Raises if that would change its value."""
    if isinstance(fill, np.ndarray) and fill.dtype == dtype:
        return fill.copy()
    if dtype.kind == "O" and not isinstance(fill, (list, np.ndarray)):
        cell = np.empty((), object)
        cell[()] = fill
        return cell
    try:
        converted = np.array(fill, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the fill {fill!r} is not a value of dtype {dtype}: {error}") from None
    if not _is_kept(fill, converted):
        raise ValueError(
            f"the fill {fill!r} does not fit in {dtype}: it would become {converted.tolist()!r}. "
            "Use another fill, or convert the array first"
        )
    return converted


def _is_kept(fill: object, converted: np.ndarray) -> bool:
    """True if converting `fill` to `converted` lost nothing."""
    dtype = converted.dtype
    if dtype.names:
        # Fields of objects hold the values as they were given.
        loose = np.array(fill, [(name, object, dtype[name].shape) for name in dtype.names])
        for name in dtype.names:
            field, values = dtype[name].base, loose[name].tolist()
            if describe_dtype(field).kind != "other":
                read_values(values, describe_dtype(field))
            elif not _is_kept(values, converted[name]):
                return False
        return True
    given = np.asarray(fill)
    if dtype.kind in "mM":
        if given.dtype.kind in "iuf":
            return bool((given == converted.astype(np.int64)).all())
        if np.isnat(converted).all():  # "NaT" alone has no unit to be read in.
            return True
        exact = np.asarray(fill, dtype.kind + "8")
        return bool(((exact == converted) | np.isnat(exact)).all())
    if dtype.kind in "SU":
        return given.dtype.kind in "SUT" and given.astype(dtype.kind).tolist() == converted.tolist()
    return dtype.kind != "T" or given.dtype.kind not in "biufc" or hasattr(dtype, "na_object")
