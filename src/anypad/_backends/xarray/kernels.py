"""The kernels of a correlation on labelled data. One that has dimensions goes by their names."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import xarray as xr

from anypad._backends.kernels import as_kernel
from anypad._backends.xarray.dataset import dimensions_of
from anypad._spec.arguments import Dimensions, as_list, named_axes
from anypad._types import Array, Axes


def aligned_kernels(
    x: xr.DataArray | xr.Dataset, kernels: list[Array], axes: Axes
) -> tuple[list[Array], Axes]:
    """The kernels' data and the axes to filter."""
    is_labelled = [isinstance(each, xr.DataArray) for each in kernels]
    for kernel in kernels:
        if isinstance(kernel, xr.DataArray) and not {*kernel.dims} <= {*x.dims}:
            raise ValueError(
                f"the kernel has dimensions {kernel.dims}, but x has {(*x.dims,)}. Rename them, or "
                "give kernel.values"
            )
    if axes is None and all(is_labelled):
        axes = [name for kernel in kernels for name in kernel.dims]
    if isinstance(x, xr.Dataset):
        count = max(len(kernels), as_kernel(kernels[0]).ndim)
        if axes is not None and len(as_list(axes)) < count:
            raise ValueError(
                f"the kernel has {count} axes, but slides along {len(as_list(axes))}. A kernel for "
                "each channel needs a DataArray, so filter the variables one by one"
            )
        if axes is None:
            raise ValueError(
                "a Dataset's dimensions have no order, so name one for each axis of the kernel, "
                f"as in axes={dimensions_of(x)[-count:]}"
            )
    if not any(is_labelled):
        return kernels, axes
    every = (*x.dims,)
    names = [every[axis] for axis in named_axes(Dimensions(len(every), every), axes)]
    each = [names] if len(kernels) == 1 else [[name] for name in names]
    if len(each) != len(kernels):
        return [*map(np.asarray, kernels)], axes  # The reader refuses them.
    return [*map(partial(_in_order_of, x), kernels, each)], names


def _in_order_of(x: xr.DataArray | xr.Dataset, kernel: Array, names: list[Hashable]) -> Array:
    """A kernel's data, with its channels in the order of x's, and then the axes that it filters."""
    if not isinstance(kernel, xr.DataArray):
        return kernel
    if not {*names} <= {*kernel.dims}:
        raise ValueError(f"the kernel has dimensions {kernel.dims}, but is to slide along {names}")
    channels = [name for name in kernel.dims if name not in names]
    kernel = kernel.sel(
        {n: x.indexes[n] for n in channels if n in x.indexes and n in kernel.indexes}
    )
    others = [name for name in x.dims if name not in names] if channels else []
    return kernel.variable.set_dims([*others, *names]).data
