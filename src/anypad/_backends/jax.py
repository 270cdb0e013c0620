"""JAX arrays: the portable engine, compiled as one program, with its adjoint as the gradient."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anypad._backends.base import Backend, Call, Slots
from anypad._engines import portable
from anypad._fills import Fills
from anypad._modes.copying import Constant
from anypad._plan import Plan
from anypad._toolkit import DType, Toolkit, describe, is_number
from anypad._types import Array


class _JaxToolkit(Toolkit):
    def join(self, parts: list[Array], axis: int) -> Array:
        """Where sharding is part of the type, new cells must be given that of the data."""
        shardings = [jax.typeof(part).sharding for part in parts]
        wanted = max(shardings, key=lambda sharding: sum(map(bool, sharding.spec)))
        if any(wanted.spec):
            parts = [jax.sharding.reshard(part, wanted) for part in parts]
        return super().join(parts, axis)


class JaxBackend(Backend):
    def signature(self, x: Array) -> Hashable | None:
        is_static = all(isinstance(size, int) for size in x.shape)
        return ("jax", x.shape, x.dtype) if is_static else None

    def device(self, x: Array) -> Any:
        """A tracer has none, and a compiled program runs where its operands are."""
        return None

    def toolkit(self, x: Array) -> Toolkit:
        return _toolkit(x)

    def is_own(self, fill: Array, x: Array) -> bool:
        return isinstance(fill, jax.Array)

    def check_device(self, fill: Array, x: Array) -> None:
        if _is_placed(fill) and _is_placed(x) and fill.devices() != x.devices():
            super().check_device(fill, x)

    def host_values(self, fill: Array) -> np.ndarray | None:
        if _is_traced(fill) or any(device.platform != "cpu" for device in fill.devices()):
            return None
        return np.asarray(fill)

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        """It stays with NumPy: under jit a JAX array is a tracer, which no cached call may keep."""
        return values.astype(kit.dtype)

    def prepare_pad(self, x: Array, plan: Plan, fills: Fills, out: Array | None) -> Call:
        if out is not None:
            raise self.immutable("out=", x)
        if fills and _toolkit(x).info.kind == "other":
            raise TypeError(f"{x.dtype} has no constants. Use a mode that copies, such as 'edge'")
        # As operands, other fills need no other program.
        operands = {
            key: np.full((1,) * x.ndim, fill, x.dtype) if is_number(fill) else fill
            for key, fill in fills.items()
        }
        has_adjoint = plan.is_linear and not any(map(_is_traced, operands.values()))
        pad = _pad_affine if has_adjoint else _pad_composed
        return lambda x, _: pad(plan, x, operands)

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        return lambda y, _: _adjoint(plan, y)

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        devices = [*items[0].devices()] if _is_placed(items[0]) else []
        return jnp.asarray(slots.mask(named), device=devices[0] if len(devices) == 1 else None)


def _is_traced(x: Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_placed(x: Array) -> bool:
    return not _is_traced(x) and x.committed


def _toolkit(x: Array) -> Toolkit:
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.extended)
    info = DType(str(x.dtype), "other") if is_key else describe(jnp, x.dtype)
    return _JaxToolkit(jnp, x.dtype, info, None, x.ndim)


def _pad(plan: Plan, x: Array, fills: Fills) -> Array:
    y = portable.pad(_toolkit(x), x, plan, fills)
    return y if plan.borders else jnp.copy(y)


_compiled = functools.partial(jax.jit, static_argnums=0)


@_compiled
def _adjoint(plan: Plan, y: Array) -> Array:
    kit = _toolkit(y)
    return jnp.astype(portable.adjoint(kit, y, plan, kit.add_at), y.dtype, copy=True)


@_compiled
def _pad_composed(plan: Plan, x: Array, fills: Fills) -> Array:
    """JAX differentiates each operation. Half precision is widened, so that it is rounded once."""
    kit = _toolkit(x)
    widened = {key: kit.for_sums(fill) for key, fill in fills.items()}
    return kit.cast(_pad(plan, kit.for_sums(x), widened), x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _affine(plan: Plan, x: Array, fills: Fills) -> Array:
    is_constant = all(isinstance(border.mode, Constant) for border in plan.borders)
    if not (fills and is_constant and all(fill.size == 1 for fill in fills.values())):
        return _pad(plan, x, fills)
    for border in plan.borders:  # XLA fuses these into one pass.
        widths = [(0, 0, 0)] * x.ndim
        widths[border.axis] = (0, border.width, 0) if border.is_after else (border.width, 0, 0)
        x = jax.lax.pad(x, jnp.reshape(fills[border.key], ()), widths)
    return x[plan.kept]


@_affine.defjvp
def _affine_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Written as the adjoint's transpose, so that its own transpose is the adjoint again.

    That adds each border to the edge alone, where JAX's own would add whole arrays.
    """
    y = _affine(plan, *primals)
    (tangent,) = jax.linear_transpose(functools.partial(_adjoint, plan), y)(tangents[0])
    return y, tangent


@_compiled
def _pad_affine(plan: Plan, x: Array, fills: Fills) -> Array:
    return _affine(plan, x, fills)


JAX = JaxBackend()
