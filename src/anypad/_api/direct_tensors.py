"""Tensors at the direct entry. It copies those on the CPU that autograd does not follow.

For any other it only reads and checks the arguments, and hands them over to this module.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad import _settings
from anypad._api.direct import Cells, Library, fill_bytes
from anypad._api.requests import Dispatch, read_adjoint, read_pad
from anypad._backends.torch import accelerated, builtin, private, toolkit
from anypad._backends.torch.backend import TORCH, track
from anypad._backends.torch.eager import EAGER
from anypad._engines.native.teams import tensor_team
from anypad._spec.fills import read_number
from anypad._types import Array, Pair, Shape

_describe = functools.cache(toolkit.describe_dtype)


def tensors(run: Dispatch, remembered: Callable[..., Any]) -> Library:
    is_native = _settings.engine == "native"

    def take_over(
        x: Array, flat: Shape, padded_cells: int, modes: Any, fill: Any, is_adjoint: bool
    ) -> Array | None:
        """`flat` has the widths as PyTorch takes them. None leaves the call to the planner."""
        fills = () if fill is None else _as_number(fill, x.dtype)
        if fills is None:
            return None
        is_constant = modes == "constant" and is_native and not is_adjoint
        if is_constant and builtin.is_quicker(x, flat, padded_cells):
            return builtin.pad_constant(flat, x, *fills)
        forward, backward = (read_adjoint, read_pad) if is_adjoint else (read_pad, read_adjoint)
        if is_native and not toolkit.is_accelerated(x):
            pairs = _pairs(flat, x.ndim)
            apply = lambda x: run(forward, x, (pairs, modes, fill, None))  # noqa: E731
        else:
            key = TORCH.signature(x), flat, modes, is_adjoint
            launch: Any = key[0] and remembered(key, _launch, x, flat, modes, is_adjoint)
            if launch is None or launch.has_gradient or not toolkit.needs_gradient(x):
                return launch and launch.run(x, *fills)
            # Autograd forbids writing to a view that a custom node returns.
            pairs, apply = _pairs(flat, x.ndim), lambda x: launch.run(x, *fills).detach()
        return track(x, apply, lambda y: run(backward, y, (pairs, modes, None, None)))

    return Library(
        dtypes=Cells(_describe),
        allocate=torch.Tensor.new_empty_strided,
        start_writing=EAGER.start_writing,
        fill_bytes=functools.partial(fill_bytes, EAGER, _describe),
        team=tensor_team,
        export=to_dlpack,
        exchange=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        access=_access if is_native else _shape_of,
        strides=torch.Tensor.stride,
        take_over=take_over,
    )


def _access(x: Array) -> object:
    """DLPack refuses a tensor with no plain memory, but ignores a pending sign or conjugation."""
    if private.is_watched() or x.is_neg() or x.is_conj():
        return None
    if x.is_cpu and not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return x.shape if private.has_storage(x) else None


def _shape_of(x: Array) -> Shape | None:
    return x.shape if private.is_plain(x) else None


def _as_number(fill: Any, dtype: torch.dtype) -> tuple[complex] | None:
    try:
        return (read_number(fill, _describe(dtype)),) if type(fill) in (int, float) else None
    except (TypeError, ValueError):
        return None


def _pairs(flat: Shape, rank: int) -> tuple[Pair, ...]:
    return *[(0, 0)] * (rank - len(flat) // 2), *zip(flat[-2::-2], flat[::-2], strict=True)


def _launch(x: Array, flat: Shape, modes: Any, is_adjoint: bool) -> accelerated.Launch | None:
    return accelerated.prepare(x, _pairs(flat, x.ndim), modes, is_adjoint=is_adjoint)
