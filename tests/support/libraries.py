"""The array libraries that one test body runs over. A missing one is an error, never a skip."""

import array_api_strict
import dask
import dask.array as da
import jax
import numpy as np
import torch
import xarray as xr

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
dask.config.set(scheduler="synchronous")

CONVERTERS = {
    "numpy": np.array,
    "torch": lambda x: torch.from_numpy(np.array(x)),
    "jax": lambda x: jax.numpy.asarray(np.array(x)),
    "dask": lambda x: da.from_array(np.array(x), chunks=[max(2, n // 3) for n in np.shape(x)]),
    "xarray": lambda x: xr.DataArray(np.array(x)),
    "array_api_strict": lambda x: array_api_strict.asarray(np.array(x), device=STRICT_DEVICE),
}
MUTABLE = ["numpy", "torch"]
# Not the default device, so that an array made without its device is caught.
STRICT_DEVICE = array_api_strict.Device("device1")


def to_numpy(x):
    if isinstance(x, torch.Tensor):
        return x.detach().cpu().numpy()
    if getattr(x, "device", None) == STRICT_DEVICE:
        return np.from_dlpack(x.to_device(array_api_strict.Device("CPU_DEVICE")))
    return np.asarray(x.compute() if isinstance(x, da.Array) else x)


def assert_same(actual, expected):
    np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected), strict=True)


def assert_close(actual, expected, tolerance=1e-9):
    actual, expected = to_numpy(actual), to_numpy(expected)
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)
