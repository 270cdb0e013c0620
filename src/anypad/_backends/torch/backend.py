"""PyTorch tensors: eager calls with their gradients, and the portable engine for all else."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from anypad import _settings
from anypad._backends.base import Backend, Call
from anypad._backends.slots import Slots
from anypad._backends.torch import builtin, compiled, composed
from anypad._backends.torch.eager import EAGER
from anypad._backends.torch.private import (
    is_plain,
    is_untraced,
    may_have_tangents,
)
from anypad._backends.torch.toolkit import (
    TorchToolkit,
    for_addition,
    is_accelerated,
    is_static,
    needs_gradient,
)
from anypad._layout import Layout
from anypad._spec.fills import Fills, factors_of, read_number, zero_fills
from anypad._spec.plan import Plan
from anypad._toolkit import DType, Toolkit, is_number
from anypad._types import Array, Shape

# Below this, PyTorch's constant pad is quicker, since its gradient does not pass through Python.
_MAX_OWN_BYTES = 3 << 19
# A trace sets this, to see each pad as one operation. The observer is called with x, the plan,
# the fills, and a function that does the pad.
PADDING_OBSERVER: ContextVar[Callable[..., Array] | None] = ContextVar("observer", default=None)


class _Affine(torch.autograd.Function):
    """The autograd node of an affine map.

    Its backward pass is such a node too, so gradients of any order work.
    """

    @staticmethod
    def forward(ctx: Any, x: Array, call: Call, transpose: Callable[[Array], Array]) -> Array:
        ctx.transpose = transpose
        return call(x, None)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array, None, None]:
        return ctx.transpose(gradient), None, None


class _Stack(torch.autograd.Function):
    """The autograd node that stacks items into a batch.

    `transpose` takes a slot's index and gradient, and returns the item's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        stack: Callable[[], Array],
        transpose: Callable[[int, Array], Array],
        *items: Array,
    ) -> Array:
        ctx.transpose = transpose
        return stack()

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        slots = enumerate(zip(gradient.unbind(), ctx.needs_input_grad[2:], strict=True))
        return None, None, *[ctx.transpose(i, y) if wanted else None for i, (y, wanted) in slots]


_affine: Callable[..., Array] = _Affine.apply
_stack: Callable[..., Array] = _Stack.apply


class TorchBackend(Backend):
    def signature(self, x: Array) -> Hashable | None:
        if not is_plain(x):
            return None
        place = x.is_cpu or x.device
        return (x.dtype, place, x.requires_grad and torch.is_grad_enabled()), x.shape, x.stride()

    def shortcut(self, x: Array, plan_call: Callable[..., Any], *call: Any) -> Array | None:
        return compiled.shortcut(x, plan_call, *call) if compiled.is_compiling(x) else None

    def in_memory(self) -> Backend:
        return EAGER

    def is_tracked(self, x: Array) -> bool:
        return needs_gradient(x)

    def track(self, x: Array, call: Call, transpose: Callable[[Array], Array]) -> Array:
        return _affine(x, call, transpose)

    def tracked_constant(
        self, x: Layout, dtype: DType, plan: Plan, fills: Fills
    ) -> tuple[Callable[[Array, Sequence[int], bytes], Array], Sequence[int]] | None:
        widths = builtin.constant_widths(plan, [*fills.values()])
        # With nothing to fill, PyTorch's pad clones, which may change the stride of an axis of
        # length 1.
        if not (widths and any(width > 0 for width in widths) and builtin.keeps_order(*x)):
            return None
        is_float = dtype.kind == "float" and dtype.bits >= 16
        return (builtin.pad_constant, widths) if is_float and _is_small(plan, x.itemsize) else None

    def shape(self, x: Array) -> Shape:
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise TypeError(
                "sparse, nested and quantized tensors cannot be padded. Make a dense one first, "
                "with to_dense, to_padded_tensor or dequantize"
            )
        return tuple(x.shape)

    def device(self, x: Array) -> Any:
        return x.device

    def toolkit(self, x: Array) -> Toolkit:
        return TorchToolkit(x)

    def is_own(self, fill: Array, x: Array) -> bool:
        return isinstance(fill, torch.Tensor)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if torch.compiler.is_dynamo_compiling() and not isinstance(fill, torch.Tensor):
            fill = _traced_fill(fill, kit)
        cells = super().adopt_fill(fill, x, kit).to(x.device)
        return cells if hasattr(cells, "device_mesh") else TorchToolkit(x).adopt(cells)

    def check_device(self, fill: Array, x: Array) -> None:
        if fill.ndim > 0 or not fill.is_cpu:  # As in PyTorch, a CPU scalar goes anywhere.
            super().check_device(fill, x)

    def host_values(self, fill: Array) -> np.ndarray | None:
        if not (is_plain(fill) and fill.is_cpu):
            return None
        is_narrow = fill.is_floating_point() and fill.itemsize < 4
        values = fill.detach().float() if is_narrow else fill.detach().resolve_conj().resolve_neg()
        return np.from_dlpack(values)  # `numpy()` would bar the tensor from being resized.

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        native = values.astype(values.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native).to(kit.dtype).to(kit.device)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            return self._prepare_into(x, plan, fills, out)
        if compiled.is_compiling(x):
            return lambda x, _: compiled.pad(x, plan, fills)
        if _is_eager([x], [plan], [fills]):
            if needs_gradient(x) and _prefers_own_gradient(x, plan):
                constant = EAGER.prepare_constant(x, plan, fills)
                if constant is not None:
                    return constant
            pad = EAGER.prepare_pad(x, plan, fills, None)
        elif _must_hide_weights(x, plan, fills):
            pad = lambda x, _: _composed(x, plan, fills).clone()  # noqa: E731
        else:
            return lambda x, _: _composed(x, plan, fills)
        if not needs_gradient(x):
            return pad
        factors = factors_of(plan, fills)
        transpose = self.reprepared(lambda y: self.prepare_adjoint(y, plan, factors))
        return lambda x, _: _affine(x, pad, transpose)

    def _prepare_into(self, x: Array, plan: Plan, fills: Fills, out: Array) -> Call:
        EAGER.check_out(x, plan, out)
        refuse_gradients("out=", [x, out, *fills.values()])
        if not (_is_eager([x], [plan], [fills]) and is_plain(out)):
            _check_distinct_cells(out, "out")
            return lambda x, out: out.copy_(_composed(x, plan, fills))
        return EAGER.prepare_pad(x, plan, fills, out)

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Call:
        refuse_gradients("fill_halo", [y, *fills.values()])
        if not _is_eager([y], [plan], [fills]):
            _check_distinct_cells(y, "the array")
            return lambda y, _: y.copy_(_composed(self.unpad(y, plan), plan, fills))
        return EAGER.prepare_halo(y, plan, fills)

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Call:
        if for_addition(y) is not y:
            signed = self.prepare_adjoint(for_addition(y), plan, factors)
            return lambda y, _: signed(for_addition(y), None).view(y.dtype)
        if compiled.is_compiling(y):
            return lambda y, _: compiled.adjoint(y, plan, factors)
        if _is_eager([y], [plan], [factors]):
            adjoint = EAGER.prepare_adjoint(y, plan, factors)
        elif _must_hide_weights(y, plan, factors):
            adjoint = lambda y, _: composed.adjoint(y, plan, factors).clone()  # noqa: E731
        else:
            return lambda y, _: composed.adjoint(y, plan, factors)
        if not needs_gradient(y):
            return adjoint
        fills = zero_fills(plan) | factors
        transpose = self.reprepared(lambda x: self.prepare_pad(x, plan, fills, None))
        return lambda y, _: _affine(y, adjoint, transpose)

    def unpad(self, y: Array, plan: Plan) -> Array:
        if is_static(*plan.shape, *plan.padded_shape):
            return y[plan.interior]
        for axis in plan.axes:  # A slice would be clamped to the size that a tracer saw.
            y = y.narrow(axis.number, axis.before, axis.size)
        return y

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        if is_plain(*items):
            return super().mask(items, slots, named)
        return slots.traced_mask(TorchToolkit(items[0]), named)

    def reprepared(self, prepare: Callable[[Array], Call]) -> Callable[[Array], Array]:
        """A function that prepares its call on first use, and again when the signature changes."""
        latest: tuple[Hashable, Call] | None = None

        def call(x: Array) -> Array:
            nonlocal latest
            signature, known = self.signature(x), latest
            if signature is None:
                return prepare(x)(x, None)
            if known is None or known[0] != signature:
                known = latest = signature, prepare(x)
            return known[1](x, None)

        return call

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        if not _is_eager(items, plans, fills):
            return super().stack(items, plans, fills)

        def transpose(index: int, y: Array) -> Array:
            plan = plans[index]
            return self.prepare_adjoint(y, plan, factors_of(plan, fills[index]))(y, None)

        return _stack(lambda: EAGER.stack(items, plans, fills), transpose, *items)

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        if not is_plain(*items):
            return None
        if not any(x.requires_grad for x in items):
            return EAGER.place(items, slots, fill)
        items, slots = slots.cropped(items)
        return _stack(
            lambda: EAGER.place(items, slots, fill), lambda index, y: y[slots.box(index)], *items
        )


def _traced_fill(fill: Any, kit: Toolkit) -> Array:
    """Converts host data to a tensor, in operations that Dynamo can trace.

    Of an array, only the dtype is checked.
    """
    if isinstance(fill, (list, tuple)) and fill:
        return torch.stack([_traced_fill(item, kit) for item in fill])
    if not is_number(fill):
        return torch.as_tensor(fill, device=kit.device)
    kit.pin_sign(fill)
    return kit.as_array(read_number(fill, kit.info)).reshape(())


def _is_eager(items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> bool:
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


def _is_small(plan: Plan, itemsize: int) -> bool:
    return math.prod(plan.padded_shape) * itemsize < _MAX_OWN_BYTES


def _prefers_own_gradient(x: Array, plan: Plan) -> bool:
    return _settings.engine == "native" and (_is_small(plan, x.itemsize) or is_accelerated(x))


def _must_hide_weights(x: Array, plan: Plan, fills: Fills) -> bool:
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


def _check_distinct_cells(y: Array, what: str) -> None:
    if is_static(*y.shape, *y.stride()):
        EAGER.check_distinct_cells(y, what)


def _composed(x: Array, plan: Plan, fills: Fills) -> Array:
    observer = None if torch.compiler.is_dynamo_compiling() else PADDING_OBSERVER.get()
    if observer is None:
        return composed.pad(x, plan, fills)
    return observer(x, plan, fills, lambda: composed.pad(x, plan, fills))


def refuse_gradients(what: str, operands: Sequence[Any]) -> None:
    tensors = [operand for operand in operands if not is_number(operand)]
    is_dual = may_have_tangents() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
    if is_dual or any(needs_gradient(tensor) for tensor in tensors):
        raise ValueError(
            f"{what} writes in place, which autograd cannot follow, but a tensor requires grad. "
            "Use the tensor that pad returns, or torch.no_grad()"
        )


TORCH = TorchBackend()
