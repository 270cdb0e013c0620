"""Tensors at the direct entry. It copies those on the CPU that autograd does not follow.

For any other it only reads and checks the arguments, and hands them over to this module.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad import _settings
from anypad._api.direct import Formats, Library, fill_bytes
from anypad._api.requests import Run, read_adjoint, read_pad
from anypad._backends.torch import accelerated, builtin, private, toolkit
from anypad._backends.torch.backend import TORCH, track
from anypad._backends.torch.eager import EAGER
from anypad._engines.native.teams import tensor_team
from anypad._spec.fills import read_number
from anypad._types import Array, Pair, Shape

_describe = functools.cache(toolkit.describe_dtype)


def tensors(run: Run, remembered: Callable[..., Any]) -> Library:
    return Library(
        dtypes=Formats(_describe),
        strides=torch.Tensor.stride,
        counts_bytes=False,
        allocate=torch.Tensor.new_empty_strided,
        start_writing=EAGER.start_writing,
        fill_bytes=functools.partial(fill_bytes, EAGER, _describe),
        team=tensor_team,
        export=to_dlpack,
        expose=_expose,
        take_over=functools.partial(_take_over, run, remembered),
    )


def _expose(x: Array) -> object:
    """DLPack refuses a tensor with no plain memory, but ignores a pending sign or conjugation."""
    if private.is_watched() or x.is_neg() or x.is_conj():
        return None
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if is_tracked or toolkit.is_accelerated(x) or _settings.engine != "native":
        return x.shape if private.has_values(x) else None
    return to_dlpack(x)


def _take_over(
    run: Run,
    remembered: Callable[..., Any],
    x: Array,
    pairs: tuple[Pair, ...],
    flat: Shape,
    padded_cells: int,
    modes: Any,
    fill: Any,
    is_adjoint: bool,
) -> Array | None:
    """`flat` has the widths as PyTorch takes them. Returns None to leave a call to the planner."""
    fills: tuple[complex, ...] = ()
    if fill is not None:
        try:
            fills = (read_number(fill, _describe(x.dtype)),) if type(fill) in (int, float) else ()
        except ValueError:
            return None
        if not fills:
            return None
    forward, backward = (read_adjoint, read_pad) if is_adjoint else (read_pad, read_adjoint)
    if not toolkit.is_accelerated(x) and _settings.engine == "native":
        if modes == "constant" and not is_adjoint and builtin.is_quicker(x, flat, padded_cells):
            return builtin.pad_constant(flat, x, *fills)
        apply = lambda x: run(forward, x, (pairs, modes, fill, None))  # noqa: E731
    else:
        key = TORCH.signature(x), pairs, modes, is_adjoint
        found = remembered(key, lambda: accelerated.prepare(x, pairs, modes, is_adjoint=is_adjoint))
        if found is None or found.has_gradient or not toolkit.needs_gradient(x):
            return found and found.run(x, *fills)
        # Autograd forbids writing to a view that a custom node returns.
        apply = lambda x: found.run(x, *fills).detach()  # noqa: E731
    return track(x, apply, lambda y: run(backward, y, (pairs, modes, None, None)))
