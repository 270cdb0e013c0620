"""PyTorch tensors: eager calls with their gradients, and the portable engine for all else."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from anypad._backends.base import Backend, Call, Slots
from anypad._backends.torch_eager import EAGER
from anypad._backends.torch_toolkit import TorchToolkit, is_static
from anypad._engines import portable
from anypad._fills import Fills, zero_fills
from anypad._layout import stride_order
from anypad._plan import Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array, Shape

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_is_compiling = torch.compiler.is_compiling
_is_jit_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_storage = torch._C._has_storage

# The audit sets this, to see each pad whole. It gets x, the plan, the fills and the call to make.
PADDING_OBSERVER: ContextVar[Callable[..., Array] | None] = ContextVar("observer", default=None)


def is_plain(*tensors: Array) -> bool:
    """True if nothing is watching the operations, and each tensor's memory holds its values."""
    if _is_compiling() or _is_transforming() or _dispatch_modes() or _is_jit_tracing():
        return False
    for x in tensors:
        if type(x) not in _PLAIN_TYPES or not _has_storage(x):
            return False
        if x.is_conj() or x.is_neg() or x.is_nested or x._is_zerotensor():
            return False
    return forward_ad._current_level < 0


def is_jit_tracing() -> bool:
    return not _is_compiling() and _is_jit_tracing()


def needs_gradient(x: Any) -> bool:
    return not is_number(x) and x.requires_grad and torch.is_grad_enabled()


class _Affine(torch.autograd.Function):
    """An affine map and its transpose. The transpose is one too, so any order of gradient works."""

    @staticmethod
    def forward(ctx: Any, x: Array, call: Call, transpose: Callable[[Array], Array]) -> Array:
        ctx.transpose = transpose
        return call(x, None)

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array, None, None]:
        return ctx.transpose(gradient), None, None


class _Stack(torch.autograd.Function):
    """Items that each fill a slot of a batch. `transpose` takes a slot's index and gradient."""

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
        return x.shape, x.stride(), x.dtype, place, x.requires_grad and torch.is_grad_enabled()

    def shape(self, x: Array) -> Shape:
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise TypeError(
                "sparse, nested and quantized tensors cannot be padded. Make a dense one first, "
                "with to_dense, to_padded_tensor or dequantize"
            )
        return tuple(map(int, x.shape) if is_jit_tracing() else x.shape)

    def device(self, x: Array) -> Any:
        return x.device

    def toolkit(self, x: Array) -> Toolkit:
        return TorchToolkit(x)

    def is_own(self, fill: Array, x: Array) -> bool:
        return isinstance(fill, torch.Tensor)

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if torch.compiler.is_dynamo_compiling() and not isinstance(fill, torch.Tensor):
            fill = torch.as_tensor(fill, device=x.device)  # Traced, so checked by dtype only.
        return super().adopt_fill(fill, x, kit).to(x.device)

    def check_device(self, fill: Array, x: Array) -> None:
        if fill.ndim > 0 or not fill.is_cpu:  # As in PyTorch, a CPU scalar goes anywhere.
            super().check_device(fill, x)

    def host_values(self, fill: Array) -> np.ndarray | None:
        if not (is_plain(fill) and fill.is_cpu):
            return None
        is_narrow = fill.is_floating_point() and fill.itemsize < 4
        return (fill.float() if is_narrow else fill.clone()).numpy(force=True)  # type: ignore[no-any-return]

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        native = values.astype(values.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native).to(kit.dtype).to(kit.device)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            return self._prepare_into(x, plan, fills, out)
        if not _is_eager([x], [plan], [fills]):
            return lambda x, _: _composed(x, plan, fills)
        pad = EAGER.prepare_pad(x, plan, fills, None)
        if not needs_gradient(x):
            return pad
        transpose = self.reprepared(lambda y: self.prepare_adjoint(y, plan))
        return lambda x, _: _affine(x, pad, transpose)

    def _prepare_into(self, x: Array, plan: Plan, fills: Fills, out: Array) -> Call:
        EAGER.check_out(x, plan, out)
        _refuse_gradients("out=", [x, out, *fills.values()])
        if not (_is_eager([x], [plan], [fills]) and is_plain(out)):
            return lambda x, out: out.copy_(_composed(x, plan, fills))
        pad_into = EAGER.prepare_pad(x, plan, fills, out)
        return lambda x, out: _written(pad_into(x, out))

    def prepare_halo(self, y: Array, plan: Plan, fills: Fills) -> Call:
        _refuse_gradients("fill_halo", [y, *fills.values()])
        if not _is_eager([y], [plan], [fills]):
            return lambda y, _: y.copy_(_composed(y[plan.interior], plan, fills))
        fill_halo = EAGER.prepare_halo(y, plan, fills)
        return lambda y, _: _written(fill_halo(y, None))

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        if not is_plain(y):
            kit = TorchToolkit(y)
            return lambda y, _: _like(y, portable.adjoint(kit, y, plan, kit.add_at), copy=True)
        adjoint = EAGER.prepare_adjoint(y, plan)
        if not needs_gradient(y):
            return adjoint
        transpose = self.reprepared(lambda x: self.prepare_pad(x, plan, zero_fills(plan), None))
        return lambda y, _: _affine(y, adjoint, transpose)

    def reprepared(self, prepare: Callable[[Array], Call]) -> Callable[[Array], Array]:
        """A call for tensors not seen yet, prepared again whenever their signature changes."""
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
        return _stack(
            lambda: EAGER.stack(items, plans, fills),
            lambda index, y: self.prepare_adjoint(y, plans[index])(y, None),
            *items,
        )

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        if not is_plain(*items):
            return None
        if not any(x.requires_grad for x in items):
            return EAGER.place(items, slots, fill)
        return _stack(
            lambda: EAGER.place(items, slots, fill), lambda index, y: y[slots.box(index)], *items
        )


def _is_eager(items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> bool:
    """False if PyTorch must see the operations: it traces them, or no adjoint is the gradient."""
    arrays = [fill for each in fills for fill in each.values() if not is_number(fill)]
    return (
        is_plain(*items, *arrays)
        and not any(needs_gradient(fill) for fill in arrays)
        and all(
            plan.is_linear or not needs_gradient(x) for x, plan in zip(items, plans, strict=True)
        )
    )


def _composed(x: Array, plan: Plan, fills: Fills) -> Array:
    observer = None if _is_compiling() else PADDING_OBSERVER.get()
    if observer is None:
        return _compose(x, plan, fills)
    return observer(x, plan, fills, lambda: _compose(x, plan, fills))


def _compose(x: Array, plan: Plan, fills: Fills) -> Array:
    """Padding in PyTorch's own operations, which it can differentiate, batch and export."""
    kit, data = TorchToolkit(x), x
    operands = [x, *fills.values()]
    if kit.info.is_half and (_is_transforming() or any(needs_gradient(t) for t in operands)):
        data = x.float()  # So that gradients are summed in float32 and rounded once.
        fills = {key: kit.as_array(fill).float() for key, fill in fills.items()}
    return _like(x, portable.pad(TorchToolkit(data), data, plan, fills), copy=not plan.borders)


def _like(x: Array, result: Array, *, copy: bool) -> Array:
    """The result with the dtype and the stride order of `x`."""
    strides = tuple(x.stride())
    if is_jit_tracing() or not is_static(*x.shape, *strides):
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        is_last = x.ndim in formats and not is_jit_tracing() and strides[1] < strides[-1]
        memory_format = formats[x.ndim] if is_last else torch.contiguous_format
        return result.to(x.dtype, copy=copy).contiguous(memory_format=memory_format)
    order = stride_order(tuple(x.shape), strides, 1)
    if order == tuple(range(x.ndim)):
        return result.to(x.dtype, copy=copy).contiguous()
    stored = result.to(x.dtype, copy=copy).permute(order).contiguous()
    return stored.permute([order.index(axis) for axis in range(x.ndim)])


def _refuse_gradients(what: str, operands: Sequence[Any]) -> None:
    tensors = [operand for operand in operands if not is_number(operand)]
    is_dual = forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
    if is_dual or any(needs_gradient(tensor) for tensor in tensors):
        raise ValueError(
            f"{what} writes in place, which autograd cannot follow, but a tensor requires grad. "
            "Use the tensor that pad returns, or torch.no_grad()"
        )


def _written(y: Array) -> Array:
    """Autograd must learn of the write, in case it has saved the old values."""
    torch.autograd.graph.increment_version(y)
    return y


TORCH = TorchBackend()
