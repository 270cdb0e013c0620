"""Tensors at the direct entry. It copies those on the CPU that autograd does not follow.

For any other it only reads and checks the arguments, and hands them over to this module.
"""

# Prepared calls and PyTorch's operators are not typed.
# mypy: warn-return-any=False

from __future__ import annotations  # So that defining an inner function evaluates none.

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad import _settings
from anypad._api.direct import CellFormats, Library, fill_bytes
from anypad._api.requests import Dispatch, read_adjoint, read_pad
from anypad._backends.torch import accelerated, builtin, private, toolkit
from anypad._backends.torch.backend import TORCH, track
from anypad._backends.torch.eager import EAGER
from anypad._engines.native.engine import tensor_team
from anypad._spec.fills import read_number
from anypad._types import Pair, Shape

_describe = functools.cache(toolkit.describe_dtype)


def tensors(dispatch: Dispatch, remembered: Callable[..., accelerated.Launch | None]) -> Library:
    is_native = _settings.engine == "native"

    def take_over(
        x: Tensor,
        flat: Shape,
        padded_cells: int,
        modes: object,
        fill: complex | None,
        is_adjoint: bool,
    ) -> Tensor | None:
        """`flat` has the widths as PyTorch takes them. None leaves the call to the planner."""
        fills = () if fill is None else _as_number(fill, x.dtype)
        if fills is None:
            return None
        is_constant = modes == "constant" and is_native and not is_adjoint
        if is_constant and builtin.is_quicker(x, flat, padded_cells):
            return builtin.pad_constant(flat, x, *fills)
        forward, backward = (read_adjoint, read_pad) if is_adjoint else (read_pad, read_adjoint)
        launch = None
        if not is_native or toolkit.is_accelerated(x):
            signature = TORCH.signature(x)
            if signature is None:
                return None
            key = signature, flat, modes, is_adjoint
            launch = remembered(key, _launch, x, flat, modes, is_adjoint)
            if launch is None:
                return None
            if launch.has_gradient or not toolkit.needs_gradient(x):
                return launch.run(x, *fills)
        pairs = _pairs(flat, x.ndim)

        def apply(x: Tensor) -> Tensor:
            if launch is None:
                return dispatch(forward, x, pairs, modes, fill)
            # Autograd forbids writing to a view that a custom node returns.
            return launch.run(x, *fills).detach()

        return track(x, apply, lambda y: dispatch(backward, y, pairs, modes))

    return Library(
        dtypes=CellFormats(_describe),
        allocate=Tensor.new_empty_strided,
        start_writing=EAGER.start_writing,
        fill_bytes=functools.partial(fill_bytes, EAGER, _describe),
        team=tensor_team,
        export=to_dlpack,
        exchange=getattr(Tensor, "__dlpack_c_exchange_api__", None),
        access=_access if is_native else _shape_of,
        strides=Tensor.stride,
        take_over=take_over,
    )


def _access(x: Tensor) -> object:
    """DLPack refuses a tensor with no plain memory, but ignores a pending sign or conjugation."""
    if private.is_watched() or x.is_neg() or x.is_conj():
        return None
    if x.is_cpu and not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return x.shape if private.has_storage(x) else None


def _shape_of(x: Tensor) -> Shape | None:
    return x.shape if private.is_plain(x) else None


def _as_number(fill: complex, dtype: torch.dtype) -> tuple[complex] | None:
    try:
        return (read_number(fill, _describe(dtype)),) if type(fill) in (int, float) else None
    except (TypeError, ValueError):
        return None


def _pairs(flat: Shape, rank: int) -> tuple[Pair, ...]:
    """A pair for every axis, from widths that start at the last axis."""
    befores, afters = flat[-2::-2], flat[::-2]
    return ((0, 0),) * (rank - len(befores)) + tuple(zip(befores, afters, strict=True))


def _launch(x: Tensor, flat: Shape, modes: object, is_adjoint: bool) -> accelerated.Launch | None:
    return accelerated.prepare(x, _pairs(flat, x.ndim), modes, is_adjoint=is_adjoint)
