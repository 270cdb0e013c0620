"""One backend per array library. A library's backend is imported when its first array arrives."""

import functools
import sys
from typing import Any

import numpy as np

from anypad._backends.base import ARRAY_API, Backend
from anypad._backends.numpy import NUMPY
from anypad._backends.numpy_subclasses import MASKED, SUBCLASS
from anypad._types import Array


def recognise(x: Any) -> tuple[Backend, Array]:
    """The backend for `x`, and `x` as its array: lists and numbers become NumPy arrays."""
    if type(x) is np.ndarray:
        return NUMPY, x
    if hasattr(x, "__torch_function__"):
        import anypad._backends.torch as torch_backend

        return torch_backend.TORCH, x
    if isinstance(x, np.ndarray):
        return (MASKED if isinstance(x, np.ma.MaskedArray) else SUBCLASS), x
    if isinstance(x, (list, tuple, range, int, float, complex, np.generic)):
        return NUMPY, np.asarray(x)
    if _is_instance(x, "jax", "Array"):
        from anypad._backends.jax import JAX

        return JAX, x
    if _is_instance(x, "dask.array", "Array"):
        from anypad._backends.dask import DASK

        return DASK, x
    if _is_instance(x, "xarray", "DataArray"):
        return _xarray_backend(), x
    if _is_instance(x, "xarray", "Dataset"):
        raise TypeError("cannot pad a Dataset. Pad each of its DataArrays")
    if hasattr(x, "__array_namespace__"):
        return ARRAY_API, x
    raise TypeError(
        f"cannot pad a {type(x).__name__}. Give a list, or an array of NumPy, PyTorch, JAX, Dask, "
        "xarray or an array-API library; numpy.asarray converts most other things"
    )


def _is_instance(x: Any, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


@functools.cache
def _xarray_backend() -> Backend:
    from anypad._backends.xarray import XarrayBackend

    return XarrayBackend(recognise)
