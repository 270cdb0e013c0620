"""Finds the backend of an array that has no labels."""

import sys

import array_api_compat
import numpy as np

from anypad._backends.base import ARRAY_API, Backend
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.numpy.stored import is_stored
from anypad._backends.numpy.subclasses import SUBCLASS
from anypad._backends.pint import PintBackend, as_array
from anypad._checks import check_depth, type_name
from anypad._spec.fills import as_plain_array, is_pint
from anypad._types import Array


def recognise_array(x: object) -> tuple[Backend, Array]:
    """The backend for `x`, and `x` as its array: lists and numbers become NumPy arrays."""
    if type(x) is np.ndarray:
        return NUMPY, x
    # Check the type too, since older versions of Dynamo do not always see the attribute.
    if hasattr(x, "__torch_function__") or is_instance(x, "torch", "Tensor"):
        import anypad._backends.torch.backend as torch_backend

        if hasattr(x, "device_mesh"):
            import anypad._backends.dtensor.backend as dtensor_backend

            return dtensor_backend.backend_of_dtensors(), x
        if hasattr(x, "applied_operations") and is_instance(x, "monai.data", "MetaTensor"):
            import anypad._backends.torch.monai as monai_backend

            return monai_backend.META_TENSOR, x
        return torch_backend.TORCH, x
    if is_instance(x, "numpy.ma", "MaskedArray"):
        from anypad._backends.numpy.masked import MASKED

        return MASKED, x
    if isinstance(x, np.ndarray):
        return SUBCLASS, x
    if isinstance(x, (list, tuple, range, int, float, complex, np.generic)):
        return NUMPY, from_list(x)
    if is_instance(x, "jax", "Array"):
        from anypad._backends.jax.backend import JAX

        return JAX, x
    if is_instance(x, "cupy", "ndarray"):
        from anypad._backends.cupy.backend import CUPY

        return CUPY, x
    if is_instance(x, "dask.array", "Array"):
        from anypad._backends.dask.backend import DASK

        return DASK, x
    if is_pint(x):
        return _PINT, as_array(x)
    if array_api_compat.is_array_api_obj(x):
        return ARRAY_API, x
    advice = "numpy.asarray converts most others"
    if is_stored(x):
        advice += ", and anypad.window reads part of a stored array"
    raise TypeError(
        f"cannot pad a {type_name(x)}. Give a list, or an array of NumPy, PyTorch, JAX, CuPy, "
        f"Dask, xarray or an array-API library; {advice}"
    )


def from_list(x: object) -> np.ndarray:
    """Converts a list or a number to an array, unless NumPy would drop its units or masks."""
    if isinstance(x, tuple) and len(x) == 2 and isinstance(x[1], dict):
        raise TypeError(
            "expected an array, but got a pair such as pad_to returns. Unpack it first: "
            "y, widths = pad_to(...)"
        )
    check_depth(x, "the list")
    return as_plain_array(x, "the list")


def is_instance(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


_PINT = PintBackend(recognise_array)
