"""The operators `anypad::pad` and `anypad::pad_adjoint`, which a compiled program calls.

Each is an eager call on CPU tensors. It takes two widths for every axis, and the modes as text.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anypad._api import calls
from anypad._api.requests import read_adjoint, read_pad
from anypad._backends.torch import private
from anypad._backends.torch.toolkit import needs_gradient
from anypad._layout import stride_order
from anypad._spec.modes.text import read_sides
from anypad._types import Array

_LIBRARY = torch.library.Library("anypad", "FRAGMENT")
# Inductor keeps a CNN's activations channels-last, and would otherwise transpose them for us.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout


def _run(name: str, x: Array, widths: list[int], modes: str, fills: Sequence[Array] = ()) -> Array:
    pairs = [*zip(widths[::2], widths[1::2], strict=True)]
    read = read_pad if name == "pad" else read_adjoint
    return calls.run(read, x, (pairs, read_sides(modes, fills), None, None))


def _describe(name: str, x: Array, widths: list[int], *_: Any) -> Array:
    """The operators' fake implementation: an empty tensor with the result's shape and strides."""
    sign = 1 if name == "pad" else -1
    shape = [n + sign * (widths[2 * a] + widths[2 * a + 1]) for a, n in enumerate(x.shape)]
    order = stride_order(tuple(x.shape), x.stride(), 1)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


class _Traced(torch.autograd.Function):
    """The autograd node of both operators. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Array, widths: list[int], modes: str, *fills: Any) -> Array:
        ctx.name, ctx.job = name, (widths, modes)
        with private.below_autograd():
            return getattr(torch.ops.anypad, name)(x, widths, modes, *fills)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        if ctx.name == "pad":
            return None, torch.ops.anypad.pad_adjoint(gradient, *ctx.job), None, None, None
        return None, torch.ops.anypad.pad(gradient, *ctx.job, []), None, None


def _run_with_gradient(name: str, x: Array, *arguments: Any) -> Array:
    """The operators' autograd kernel.

    It is written out because the one that `register_autograd` makes takes longer than a small pad.
    """
    if private.is_plain(x):
        return _run(name, x, *arguments)
    if any(map(needs_gradient, arguments[2] if len(arguments) > 2 else ())):
        raise ValueError("anypad::pad has no gradient for its fills. Use anypad.pad")
    return _Traced.apply(name, x, *arguments)  # type: ignore[no-untyped-call]


for _name, _fills in [("pad", ", Tensor[] fills"), ("pad_adjoint", "")]:
    _LIBRARY.define(f"{_name}(Tensor x, SymInt[] widths, str modes{_fills}) -> Tensor", tags=_TAGS)
    _LIBRARY.impl(_name, partial(_run, _name), "CPU")
    _LIBRARY.impl(_name, partial(_run_with_gradient, _name), "Autograd")
    torch.library.register_fake(f"anypad::{_name}", partial(_describe, _name), lib=_LIBRARY)
