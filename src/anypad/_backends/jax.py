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
        length = sum(part.shape[axis] for part in parts)
        if not self.is_static(length) or self.can_branch(*[part.shape[axis] for part in parts]):
            return super().join(parts, axis)
        # JAX 0.8 cannot concatenate symbolic lengths whose sum is a constant.
        whole, start = self.zeros(parts[0], axis, length), 0
        for part in parts:
            whole = jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis)
            start += part.shape[axis]
        return whole

    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        if self.can_branch(start, stop, array.shape[axis]):
            return super().part(array, axis, start, stop)
        # A slice needs a proof that it lies within the axis, and JAX can prove little.
        return self.take(array, axis, start + jnp.arange(stop - start))

    def take(self, array: Array, axis: int, indices: Array) -> Array:
        return jnp.take(array, indices, axis, mode="clip")

    def arange(self, start: int, stop: int) -> Array:
        return jnp.arange(stop - start) + start

    def sum(self, array: Array, axis: int) -> Array:
        """XLA sums in a tree, which stays accurate at any length."""
        return self.cast(jnp.sum(array, axis, keepdims=True), array.dtype)

    def add_at(self, array: Array, axis: int, start: int, addend: Array) -> Array:
        if jax.device_count() == 1:
            return super().add_at(array, axis, start, addend)
        # Slower, but XLA's partitioner mistakes a concatenation of one array's slices for a roll.
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = start, array.shape[axis] - start - addend.shape[axis], 0
        return array + jax.lax.pad(addend, jnp.zeros((), addend.dtype), widths)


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
        if not plan.is_linear or any(map(_is_traced, operands.values())):
            return lambda x, _: _pad_composed(plan, x, operands)
        is_uniform = _is_uniform(plan, operands)
        return lambda x, _: _pad_affine(plan, is_uniform, x, operands)

    def prepare_adjoint(self, y: Array, plan: Plan) -> Call:
        return lambda y, _: _adjoint(plan, y)

    def unpad(self, y: Array, plan: Plan) -> Array:
        kit = _toolkit(y)
        for axis in plan.axes:
            if axis.before != 0 or axis.after != 0:
                y = kit.part(y, axis.number, axis.before, axis.before + axis.size)
        return y

    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        if any(self.signature(x) is None for x in items):
            return slots.traced_mask(_toolkit(items[0]), named)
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


def _is_uniform(plan: Plan, fills: Fills) -> bool:
    """True if one number fills every border."""
    return (
        all(isinstance(border.mode, Constant) for border in plan.borders)
        and all(isinstance(fill, np.ndarray) and fill.size == 1 for fill in fills.values())
        and len({fill.tobytes() for fill in fills.values()}) == 1
    )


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _affine(plan: Plan, is_uniform: bool, x: Array, fills: Fills) -> Array:
    if is_uniform and any(jax.typeof(x).sharding.spec):
        # One operation, though slower: explicit sharding must divide every shape on the way.
        fill = jnp.reshape(next(iter(fills.values())), ())
        return jax.lax.pad(x, fill, [(axis.before, axis.after, 0) for axis in plan.axes])
    is_constant = all(isinstance(border.mode, Constant) for border in plan.borders)
    if not (fills and is_constant and all(fill.size == 1 for fill in fills.values())):
        return _pad(plan, x, fills)
    for border in plan.borders:  # XLA fuses these into one pass.
        widths = [(0, 0, 0)] * x.ndim
        widths[border.axis] = (0, border.width, 0) if border.is_after else (border.width, 0, 0)
        x = jax.lax.pad(x, jnp.reshape(fills[border.key], ()), widths)
    return portable.crop(_toolkit(x), x, plan)


@_affine.defjvp
def _affine_jvp(plan: Plan, is_uniform: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Written as the adjoint's transpose, so that its own transpose is the adjoint again.

    That adds each border to the edge alone, where JAX's own would add whole arrays.
    """
    y = _affine(plan, is_uniform, *primals)
    (tangent,) = jax.linear_transpose(functools.partial(_adjoint, plan), y)(tangents[0])
    return y, tangent


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pad_affine(plan: Plan, is_uniform: bool, x: Array, fills: Fills) -> Array:
    return _affine(plan, is_uniform, x, fills)


JAX = JaxBackend()
