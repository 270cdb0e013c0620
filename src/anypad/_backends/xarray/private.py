"""Every private name of xarray's that anypad uses, each with a safe fallback."""

import numpy as np
import xarray as xr


def is_unread(x: xr.Variable) -> bool:
    """True if a variable's data is still in a file, and not behind Dask.

    If that cannot be told it returns False, and the variable is read whole.
    """
    if not hasattr(x, "_in_memory") or x._in_memory or x.chunks or not x.ndim:
        return False
    if x.dtype.kind in "OM":  # Only NumPy holds dates, and xarray cannot decode an empty slice.
        return True
    return type(x[(slice(0, 0),) * x.ndim].data) is np.ndarray
