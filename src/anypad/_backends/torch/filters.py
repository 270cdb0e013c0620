"""Correlations on tensors: their kernels, and the native engine with both of its gradients."""

# Prepared calls and PyTorch's operators are not typed.
# mypy: warn-return-any=False

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anypad._backends.base import Backend, PreparedOpen
from anypad._backends.kernels import weights_dtype
from anypad._backends.native_filters import NativeFilter
from anypad._backends.torch.eager import EAGER
from anypad._backends.torch.private import is_ordinary, is_plain
from anypad._backends.torch.toolkit import TorchToolkit, describe_dtype, needs_gradient
from anypad._engines.native.filters import Goal, goal_of
from anypad._engines.portable import filters
from anypad._spec.fills import Job, factors_of, operand_index, zero_fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.planning import make_plan
from anypad._toolkit import is_number
from anypad._types import Array

_MAX_LAYOUTS = 8
_Part = TypeVar("_Part")


def adopt(kernel: Any, x: Tensor) -> Weights:
    """A tensor, or a list with some in it. Under Dynamo it takes any kernel, and knows a list."""
    known = _numbers(kernel) if isinstance(kernel, (list, tuple)) or is_number(kernel) else None
    if known is None and isinstance(kernel, (list, tuple)):
        kernel = torch.stack([adopt(row, x).cells for row in kernel])
    elif isinstance(kernel, (np.ndarray, np.generic)):
        kernel = torch.as_tensor(kernel)
    is_complex = kernel.is_complex() if known is None else complex in [type(n) for n in known]
    dtype = getattr(torch, weights_dtype(is_complex, describe_dtype(x.dtype)))
    if known is not None:
        return Weights(torch.tensor(kernel, dtype=dtype, device=x.device), known)
    if is_complex:
        kernel = kernel.resolve_conj()
    is_known = not (needs_gradient(kernel) or kernel.is_meta) and is_plain(kernel)
    is_ready = kernel.dtype == dtype and kernel.device == x.device
    return Weights(kernel if is_ready else kernel.to(x.device, dtype), kernel if is_known else None)


def _numbers(kernel: Array) -> list[complex] | None:
    if not isinstance(kernel, (list, tuple)):
        return [kernel] if is_number(kernel) else None
    rows = [_numbers(row) for row in kernel]
    return None if None in rows else [number for row in rows for number in row or ()]


def are_tracked(weights: Sequence[Weights]) -> bool:
    return any(isinstance(w.cells, Tensor) and needs_gradient(w.cells) for w in weights)


def is_one_call(weights: Sequence[Weights]) -> bool:
    """True if one call of the engine takes these kernels, now or from a compiled program."""
    tensors = [each.cells for each in weights if isinstance(each.cells, Tensor)]
    if torch.compiler.is_dynamo_compiling():
        if not all(is_ordinary(each) and not each.is_complex() for each in tensors):
            return False
    elif tensors and not is_plain(*tensors):
        return False
    # It has no gradient for the kernels of a separable filter.
    return goal_of(weights) is not None and not (len(weights) > 1 and are_tracked(weights))


class Correlator:
    """One job on plain CPU tensors. Each part is prepared when a tensor of its layout first comes.

    `backend` is that of tensors. Through it, gradients are differentiable in turn.
    """

    def __init__(self, backend: Backend, job: Job, filter: Filter) -> None:
        self.backend, self.job, self.filter = backend, job, filter
        self.prepared: dict[Hashable, Any] = {}

    def __call__(
        self, x: Tensor, out: Tensor | None, weights: Sequence[Weights], *operands: Array | complex
    ) -> Tensor:
        if not (needs_gradient(x) or are_tracked(weights)):
            return self.result(x, out, weights, operands)
        kernels = [torch.as_tensor(each.cells, device="cpu") for each in weights]
        return _tracked(self, [each.known for each in weights], operands, x, *kernels)

    def result(
        self,
        x: Tensor,
        out: Tensor | None,
        weights: Sequence[Weights],
        operands: Sequence[Array | complex],
    ) -> Tensor:
        cells = weights[0].cells
        if len(weights) > 1:
            cells = torch.cat([torch.as_tensor(each.cells, device="cpu") for each in weights])
        if isinstance(cells, Tensor):  # `out` may hold the kernel.
            cells = to_dlpack(cells.contiguous() if out is None else cells.flatten().clone())
        goal = goal_of(weights)
        assert goal is not None
        return self._native(x, out).result(goal, x, out, cells, operands)

    def input_gradient(
        self, gradient: Tensor, weights: Sequence[Weights], operands: Sequence[Array | complex]
    ) -> Tensor:
        backend, filter, plan = self.backend, self.filter, self.job.plan

        def prepare_transpose() -> tuple[PreparedOpen, bool]:
            pairs, modes, is_padded = filter.transposed(plan)
            back = make_plan(tuple(gradient.shape), pairs, modes, TorchToolkit(gradient))
            job = Job.of(back, zero_fills(back))
            return backend.filters.prepare(gradient, job, filter), is_padded

        transpose, is_padded = self._once("transpose", gradient, prepare_transpose)
        sums = transpose(gradient, None, [*map(_transposed, filter.passes(), weights)])
        if filter.channels:  # Several kernels may have read one channel.
            sums = sums.sum_to_size(plan.padded_shape if is_padded else plan.shape)
        if not is_padded:
            return sums
        back = Job.of(plan, factors_of(plan, self.job.fills))
        factors = [operands[operand_index(factor, self.job.operands)] for factor in back.operands]
        prepare = partial(backend.pads.prepare_open, "pad_adjoint", sums, back.with_values(factors))
        return self._once("adjoint", sums, prepare)(sums, None, *factors)

    def weight_gradient(
        self, x: Tensor, gradient: Tensor, operands: Sequence[Array | complex]
    ) -> Tensor:
        if not is_plain(x, gradient) or needs_gradient(x) or needs_gradient(gradient):
            job = self.job.with_values(operands)
            padded = self.backend.pads.pad(x, job.plan, job.fills)
            return filters.weight_gradient(TorchToolkit(x), padded, gradient, self.filter)
        sums = np.zeros(self.filter.shapes[0])
        self._native(x, gradient).run(Goal.WEIGHT_GRADIENT, x, gradient, sums, operands)
        return torch.from_numpy(sums).to(x.dtype.to_real())

    def _native(self, x: Tensor, y: Tensor | None) -> NativeFilter:
        key = x.stride(), None if y is None else y.stride()
        native: NativeFilter | None = self.prepared.get(key)
        return native or self._keep(key, NativeFilter(EAGER, x, self.job, self.filter, y))

    def _once(self, name: str, y: Tensor, prepare: Callable[[], _Part]) -> _Part:
        signature = self.backend.signature(y)
        if signature is None:
            return prepare()
        known: _Part | None = self.prepared.get((name, signature))
        return known or self._keep((name, signature), prepare())

    def _keep(self, key: Hashable, prepared: _Part) -> _Part:
        if len(self.prepared) >= _MAX_LAYOUTS:
            self.prepared.clear()
        self.prepared[key] = prepared
        return prepared


def _transposed(filter: Filter, weights: Weights) -> Weights:
    cells = weights.cells.conj().flip(tuple(range(-len(filter.axes), 0)))
    return Weights(cells.resolve_conj(), filter.flipped(weights.nonzero()))


class _Correlation(torch.autograd.Function):
    """It saves its input, where a convolution after a pad would save the padded copy."""

    @staticmethod
    def forward(
        ctx: Any,
        correlator: Correlator,
        known: list[object],
        operands: Sequence[Array | complex],
        x: Tensor,
        *kernels: Tensor,
    ) -> Tensor:
        ctx.correlator, ctx.known, ctx.operands = correlator, known, operands
        # A layer's kernel is never known, so a layer saves alike whether or not it is frozen.
        _, _, _, _, kernel_is_tracked, *_ = ctx.needs_input_grad
        is_learned = kernel_is_tracked or known[0] is None
        ctx.save_for_backward(x if is_learned else None, *kernels)
        return correlator.result(x, None, [*map(Weights, kernels, known)], operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *kernels = ctx.saved_tensors
        _, _, _, x_is_tracked, kernel_is_tracked, *others = ctx.needs_input_grad
        to_x = to_kernel = None
        if x_is_tracked:
            weights = [*map(Weights, kernels, ctx.known)]
            to_x = ctx.correlator.input_gradient(gradient, weights, ctx.operands)
        if kernel_is_tracked:
            to_kernel = ctx.correlator.weight_gradient(x, gradient, ctx.operands)
        return None, None, None, to_x, to_kernel, *[None for _ in others]


_tracked: Callable[..., Tensor] = _Correlation.apply
