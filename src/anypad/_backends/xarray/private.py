"""Every private name of xarray's that anypad uses, each with a stand-in that is safe."""

import numpy as np
import xarray as xr


def is_unread(x: xr.DataArray) -> bool:
    """True if its data is still in a file, and not behind Dask. If unsure, it is read whole."""
    variable = x.variable
    if not hasattr(variable, "_in_memory") or variable._in_memory or x.chunks or not x.ndim:
        return False
    return type(variable[(slice(0, 0),) * x.ndim].data) is np.ndarray
