"""PyTorch tensors: eager calls with their gradients, and the portable engine for all else.

A job goes one of three ways. Under `torch.compile`, `compiled.py` chooses its operations. If
nothing in PyTorch has to see them, our engines write the tensor's memory, and the job is one
autograd node whose backward pass is the adjoint. Otherwise, as under `vmap` or an export,
`composed.py` builds it from PyTorch's own operations.
"""

# Prepared calls and PyTorch's operators are not typed.
# mypy: warn-return-any=False

from __future__ import annotations  # So that defining an inner function evaluates none.

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from anypad import _settings
from anypad._backends import native_filters
from anypad._backends.base import (
    Backend,
    Batches,
    Compiler,
    FillAdopter,
    Filters,
    OpenPads,
    PlannedCall,
    PreparedOpen,
    Signature,
    is_host_data,
)
from anypad._backends.kernels import holds
from anypad._backends.slots import Slots
from anypad._backends.torch import accelerated, builtin, compiled, composed, filters, gathers
from anypad._backends.torch.eager import EAGER
from anypad._backends.torch.private import is_plain, is_untraced, may_have_tangents
from anypad._backends.torch.toolkit import (
    TorchToolkit,
    for_addition,
    is_accelerated,
    is_static,
    needs_gradient,
)
from anypad._spec.arguments import SideModes
from anypad._spec.fills import Fills, Job, factors_of, operand_index, read_number, zero_fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Shape

# A trace sets this, to see each pad as one operation. The observer is called with x, the plan,
# the fills, and a function that does the pad.
PADDING_OBSERVER: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)
_Map: TypeAlias = Callable[[Tensor], Tensor]


class _Affine(torch.autograd.Function):
    """The autograd node of an affine map.

    Its backward pass is such a node too, so gradients of any order work.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: _Map, transpose: _Map) -> Tensor:
        ctx.transpose = transpose
        return apply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


class _Stack(torch.autograd.Function):
    """The autograd node that stacks items into a batch.

    `transpose` takes a slot's index and gradient, and returns the item's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        stack: Callable[[], Tensor],
        transpose: Callable[[int, Tensor], Tensor],
        *items: Tensor,
    ) -> Tensor:
        ctx.transpose = transpose
        return stack()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, _, *are_wanted = ctx.needs_input_grad
        slots = enumerate(zip(gradient.unbind(), are_wanted, strict=True))
        return None, None, *[ctx.transpose(i, y) if wanted else None for i, (y, wanted) in slots]


track: Callable[[Tensor, _Map, _Map], Tensor] = _Affine.apply
_stack: Callable[..., Tensor] = _Stack.apply


class TorchBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = TorchFills(self)
        self.pads = TorchPads(self)
        self.filters = TorchFilters(self)
        self.batches = TorchBatches(self)
        self.compiler = Dynamo()

    def signature(self, x: Tensor) -> Signature | None:
        if not is_plain(x):
            return None
        place = x.is_cpu or (x.device, torch.are_deterministic_algorithms_enabled())
        return (x.dtype, place, x.requires_grad and torch.is_grad_enabled()), x.shape, x.stride()

    def shape(self, x: Tensor) -> Shape:
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise TypeError(
                "sparse, nested and quantized tensors cannot be padded. Make a dense one first, "
                "with to_dense, to_padded_tensor or dequantize"
            )
        return tuple(x.shape)

    def device(self, x: Tensor) -> torch.device:
        return x.device

    def toolkit(self, x: Tensor) -> Toolkit:
        return TorchToolkit(x)

    def is_own(self, other: object, x: Tensor) -> bool:
        return isinstance(other, Tensor)

    def is_tracked(self, x: Tensor) -> bool:
        return needs_gradient(x)

    def overlaps(self, x: Tensor, out: Tensor) -> bool:
        return EAGER.overlaps(x, out) if is_plain(x, out) else x is out


class Dynamo(Compiler):
    def shortcut(
        self,
        x: Tensor,
        plan_call: Callable[..., PlannedCall | None],
        read: object,
        arguments: object,
    ) -> Tensor | None:
        if not compiled.is_compiling(x):
            return None
        return compiled.shortcut(x, plan_call, read, arguments)


class TorchFills(FillAdopter):
    def adopt(self, fill: Array, x: Tensor, kit: Toolkit) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and not isinstance(fill, Tensor):
            fill = _traced_fill(fill, kit)
        cells = super().adopt(fill, x, kit).to(x.device)
        return cells if hasattr(cells, "device_mesh") else TorchToolkit(x).adopt(cells)

    def check_device(self, fill: Array, x: Tensor) -> None:
        if fill.ndim > 0 or not fill.is_cpu:  # As in PyTorch, a CPU scalar goes anywhere.
            super().check_device(fill, x)

    def host_values(self, fill: Tensor) -> np.ndarray | None:
        if not (is_plain(fill) and fill.is_cpu):
            return None
        is_narrow = fill.is_floating_point() and fill.itemsize < 4
        values = fill.detach().float() if is_narrow else fill.detach().resolve_conj().resolve_neg()
        return np.from_dlpack(values)  # `numpy()` would bar the tensor from being resized.

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Tensor:
        native = values.astype(values.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native).to(kit.dtype).to(kit.device)


class TorchPads(OpenPads):
    def prepare_open(
        self, action: str, x: Tensor, job: Job, out: Tensor | None = None
    ) -> PreparedOpen:
        return _open(action, x, job, out)

    def unpad(self, y: Array, plan: Plan) -> Tensor:
        if is_static(*plan.shape, *plan.padded_shape):
            return y[plan.interior]
        for axis in plan.axes:  # A slice would be clamped to the size that a tracer saw.
            y = y.narrow(axis.number, axis.before, axis.size)
        return y


class TorchFilters(Filters):
    def adopt_kernel(self, kernel: Array, x: Tensor) -> Weights:
        is_traced = torch.compiler.is_dynamo_compiling() and is_host_data(kernel)
        if is_traced or isinstance(kernel, Tensor) or holds(kernel, Tensor):
            whole = kernel.full_tensor() if hasattr(kernel, "device_mesh") else kernel
            return filters.adopt(whole, x)
        return super().adopt_kernel(kernel, x)

    def prepare(
        self, x: Tensor, job: Job, filter: Filter, out: Tensor | None = None
    ) -> PreparedOpen:
        on_padded, one_call = super().prepare, _one_filter_call(x, job, filter, out)
        if one_call is None:
            return on_padded(x, job, filter, out)

        def correlate(
            x: Tensor, out: Tensor, weights: Sequence[Weights], *operands: Array | complex
        ) -> Tensor:
            if out is not None:
                kernels = [each.cells for each in weights if isinstance(each.cells, Tensor)]
                refuse_gradients("out=", [x, out, *kernels])
            if filters.is_one_call(weights):
                return one_call(x, out, weights, *operands)
            return on_padded(x, job.with_values(operands), filter, out)(x, out, weights, *operands)

        return correlate

    def slide(self, padded: Tensor, filter: Filter, weights: Sequence[Weights]) -> Tensor:
        y = TorchToolkit(padded).for_sums(padded)
        for own, kernel in zip(filter.passes(), weights, strict=True):
            job = Job.of(Plan.whole(tuple(y.shape)), {})
            call = _one_filter_call(y, job, own, None) if filters.is_one_call([kernel]) else None
            y = call(y, None, [kernel]) if call else super().slide(y, own, [kernel])
        return y.to(padded.dtype)


class TorchBatches(Batches):
    def stack(
        self, items: Sequence[Tensor], plans: Sequence[Plan], fills: Sequence[Fills]
    ) -> Tensor:
        if not _is_eager(items, plans, fills):
            return super().stack(items, plans, fills)

        def transpose(index: int, y: Tensor) -> Tensor:
            factors = factors_of(plans[index], fills[index])
            return self.backend.pads.prepare("pad_adjoint", y, plans[index], factors)(y, None)

        return _stack(lambda: EAGER.batches.stack(items, plans, fills), transpose, *items)

    def place(self, items: Sequence[Tensor], slots: Slots, fill: complex) -> Tensor | None:
        if not is_plain(*items):
            return None
        if not any(x.requires_grad for x in items):
            return EAGER.batches.place(items, slots, fill)
        items, slots = slots.cropped(items)
        return _stack(
            lambda: EAGER.batches.place(items, slots, fill),
            lambda index, y: y[slots.box(index)],
            *items,
        )

    def gather(
        self, items: Sequence[Tensor], slots: Slots, modes: dict[int, SideModes], fill: complex
    ) -> Tensor | None:
        return gathers.stack(items, slots, modes, fill) if _is_launched(items) else None

    def empty(self, items: Sequence[Tensor], shape: Shape) -> Tensor | None:
        return None if any(map(needs_gradient, items)) else EAGER.batches.empty(items, shape)

    def mask(self, items: Sequence[Tensor], slots: Slots, named: list[int]) -> Tensor:
        if _is_launched(items):
            return gathers.mask(slots, named, items[0].device)
        if is_plain(*items):
            return super().mask(items, slots, named)
        return slots.traced_mask(TorchToolkit(items[0]), named)


def _one_filter_call(
    x: Tensor, job: Job, filter: Filter, out: Tensor | None
) -> PreparedOpen | None:
    """A correlation by the native engine, if that can be called, now or from a compiled program."""
    if compiled.is_compiling(x):
        return compiled.prepare_filter(x, job, filter) if out is None else None
    if not (
        _is_eager([x], [job.plan], [job.fills]) and native_filters.takes(EAGER, x, job, filter)
    ):
        return None
    if out is not None:
        EAGER.check_out(x, filter.placed(job.plan), out)
        if not is_plain(out):
            return None
        EAGER.check_distinct_cells(out, "out")
    return filters.Correlator(TORCH, job, filter)


def _open(action: str, x: Tensor, job: Job, out: Tensor | None) -> PreparedOpen:
    """Chooses the way of a job, as the note at the top says."""
    plan, fills = job.plan, job.fills
    if action == "fill_halo" or out is not None:
        return _open_in_place(action, x, job, out)
    if action == "pad_adjoint" and for_addition(x) is not x:
        signed = _open(action, for_addition(x), job, None)
        return lambda y, _: signed(for_addition(y), None).view(y.dtype)
    if compiled.is_compiling(x):
        run = compiled.pad if action == "pad" else compiled.adjoint
        return lambda x, *_: run(x, plan, fills)
    if _is_eager([x], [plan], [fills]):
        if launch := _launch_of(action, x, job):
            launched = launch.run
            if launch.has_gradient or not needs_gradient(x):
                return lambda x, _, *fill: launched(x, *fill)
            return _tracked(action, job, lambda x, _, *fill: launched(x, *fill).detach())
        call = EAGER.pads.prepare_open(action, x, job, None)
        return _tracked(action, job, call) if needs_gradient(x) else call
    filled, compose = job.filler(), _composed if action == "pad" else composed.adjoint
    if _must_hide_weights(x, plan, fills):
        return _tracked(action, job, lambda x, _, *values: compose(x, plan, filled(values)).clone())
    # A dispatch mode may be active in only one of a checkpoint's runs, which must save alike.
    if action == "pad" and needs_gradient(x) and is_untraced(x) and is_accelerated(x):
        own = _launch_of(action, x, job)
        if own is not None and own.has_gradient:
            return lambda x, _, *fill: _observed(x, plan, fills, lambda: own.run(x, *fill))
    return lambda x, _, *values: compose(x, plan, filled(values))


def _launch_of(action: str, x: Tensor, job: Job) -> accelerated.Launch | None:
    """The one operation that does a job, where that is better than the native engine's program."""
    if _settings.engine == "portable":
        return None
    if is_accelerated(x) or _settings.engine == "triton":
        return accelerated.prepare_job(action, x, job)
    if action != "pad" or not needs_gradient(x) or not all(map(is_number, job.operands)):
        return None
    widths = builtin.constant_widths(job.plan, [*job.fills.values()])
    if widths and builtin.is_quicker(x, tuple(widths), math.prod(job.plan.padded_shape)):
        return accelerated.Launch(
            functools.partial(builtin.pad_constant, widths), has_gradient=True
        )
    return None


def _tracked(action: str, job: Job, call: PreparedOpen) -> PreparedOpen:
    """Makes a call one autograd node. Its transpose is prepared when the first gradient comes."""
    plan, factors = job.plan, factors_of(job.plan, job.fills)
    other = "pad_adjoint" if action == "pad" else "pad"
    back = Job.of(plan, factors if action == "pad" else zero_fills(plan) | factors)
    places = [operand_index(factor, job.operands) for factor in back.operands]
    latest: tuple[Hashable, PreparedOpen | None] = None, None

    def transpose(y: Tensor, values: Sequence[Array | complex]) -> Tensor:
        nonlocal latest
        signature, own = TORCH.signature(y), [values[i] for i in places]
        if signature is None:
            return _open(other, y, back.with_values(own), None)(y, None, *own)
        prepared_for, prepared = latest
        if prepared is None or prepared_for != signature:
            prepared = _open(other, y, back, None)
            latest = signature, prepared
        return prepared(y, None, *own)

    return lambda x, _, *values: track(
        x, lambda x: call(x, None, *values), lambda y: transpose(y, values)
    )


def _open_in_place(action: str, x: Tensor, job: Job, out: Tensor | None) -> PreparedOpen:
    plan, tensors = job.plan, [x] if out is None else [x, out]
    if out is not None:
        EAGER.check_out(x, plan, out)
    refuse_gradients("fill_halo" if out is None else "out=", [*tensors, *job.operands])
    if _is_eager(tensors, [plan] * len(tensors), [job.fills] * len(tensors)):
        return EAGER.pads.prepare_open(action, x, job, out)
    _check_distinct_cells(tensors[-1], "the array" if out is None else "out")
    filled = job.filler()
    if out is None:
        return lambda y, _, *values: y.copy_(
            _composed(TORCH.pads.unpad(y, plan), plan, filled(values))
        )
    return lambda x, out, *values: out.copy_(_composed(x, plan, filled(values)))


def _is_launched(items: Sequence[Tensor]) -> bool:
    return is_accelerated(items[0]) and _settings.engine != "portable" and is_plain(*items)


def _traced_fill(fill: Array, kit: Toolkit) -> Tensor:
    """Converts host data to a tensor, in operations that Dynamo can trace.

    Of an array, only the dtype is checked.
    """
    if isinstance(fill, (list, tuple)) and fill:
        return torch.stack([_traced_fill(item, kit) for item in fill])
    if not is_number(fill):
        return torch.as_tensor(fill, device=kit.device)
    kit.pin_sign(fill)
    return kit.as_array(read_number(fill, kit.info)).reshape(())


def _is_eager(items: Sequence[Tensor], plans: Sequence[Plan], fills: Sequence[Fills]) -> bool:
    """True if our engines may run the job out of PyTorch's sight.

    They may not if PyTorch is tracing, or if a gradient is needed that the adjoint does not give:
    that of a fill, or of a mode that is not linear.
    """
    arrays = [fill for each in fills for fill in each.values() if not is_number(fill)]
    return (
        is_plain(*items, *arrays)
        and not any(needs_gradient(fill) for fill in arrays)
        and all(
            plan.is_linear or not needs_gradient(x) for x, plan in zip(items, plans, strict=True)
        )
    )


def _must_hide_weights(x: Tensor, plan: Plan, fills: Fills) -> bool:
    """True if a composed pad must be one autograd node, so that it saves no weights.

    Under a dispatch mode autograd would save weights that an eager call does not. A checkpoint
    fails if its two runs save different tensors, and a mode may be active in only one of them.
    """
    arrays = [fill for fill in fills.values() if not is_number(fill)]
    return (
        is_untraced(x, *arrays)
        and needs_gradient(x)
        and plan.is_linear
        and not plan.only_copies
        and not any(needs_gradient(fill) for fill in arrays)
    )


def _check_distinct_cells(y: Tensor, what: str) -> None:
    if is_static(*y.shape, *y.stride()):
        EAGER.check_distinct_cells(y, what)


def _composed(x: Tensor, plan: Plan, fills: Fills) -> Tensor:
    return _observed(x, plan, fills, lambda: composed.pad(x, plan, fills))


def _observed(x: Tensor, plan: Plan, fills: Fills, pad: Callable[[], Tensor]) -> Tensor:
    observer = None if torch.compiler.is_dynamo_compiling() else PADDING_OBSERVER.get()
    return pad() if observer is None else observer(x, plan, fills, pad)


def refuse_gradients(what: str, operands: Sequence[Array | complex]) -> None:
    tensors = [operand for operand in operands if not is_number(operand)]
    is_dual = may_have_tangents() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
    if is_dual or any(needs_gradient(tensor) for tensor in tensors):
        raise ValueError(
            f"{what} writes in place, which autograd cannot follow, but a tensor requires grad. "
            "Use the tensor that is returned, or torch.no_grad()"
        )


TORCH = TorchBackend()
