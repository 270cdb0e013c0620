"""One backend per array library. A library's backend is imported when its first array arrives."""

import functools

import array_api_compat
import numpy as np

from anypad._backends.arrays import is_instance, recognise_array
from anypad._backends.base import Backend
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.numpy.stored import STORED, Stored, is_stored
from anypad._spec.fills import is_pint
from anypad._types import Array


def recognise(x: Array) -> tuple[Backend, Array]:
    """The backend for `x`, and `x` as its array. It may have labels."""
    if type(x) is np.ndarray:
        return NUMPY, x
    if hasattr(x, "__torch_function__"):
        return recognise_array(x)
    if is_instance(x, "xarray", "DataArray"):
        # A variable that is read lazily from a file may be read again at each use of `data`.
        return _xarray_backend(), x.copy(deep=False, data=x.data)
    if is_instance(x, "xarray", "Dataset"):
        from anypad._backends.xarray.dataset import DATASET

        return DATASET, x
    return recognise_array(x)


def recognise_stored(x: Array) -> tuple[Backend, Array] | None:
    """Like `recognise`, for an array in a store, which is read only in part. None for any other."""
    if hasattr(x, "__torch_function__") or isinstance(x, (np.ndarray, np.generic)):
        return None
    if is_instance(x, "xarray", "Dataset") or is_pint(x):
        return None
    if is_instance(x, "xarray", "DataArray"):
        from anypad._backends.xarray.backend import UnreadBackend
        from anypad._backends.xarray.private import is_unread

        return (UnreadBackend(), x) if is_unread(x.variable) else None
    libraries = [("torch", "Tensor"), ("jax", "Array"), ("dask.array", "Array")]
    if any(is_instance(x, *library) for library in libraries) or not is_stored(x):
        return None
    return None if array_api_compat.is_array_api_obj(x) else (STORED, Stored(x))


@functools.cache
def _xarray_backend() -> Backend:
    from anypad._backends.xarray.backend import XarrayBackend

    return XarrayBackend()
