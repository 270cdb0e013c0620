"""JAX arrays: the portable engine, compiled as one program, with its adjoint as the gradient."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anypad._backends.base import Backend, Call
from anypad._backends.slots import Slots
from anypad._engines.portable.functional import Functional, crop
from anypad._engines.portable.held import Held
from anypad._spec.fills import Fills
from anypad._spec.plan import Axis, Plan
from anypad._steps.schedule import input_of
from anypad._toolkit import DType, Toolkit, describe, is_number, resized
from anypad._types import Array

_MAX_CUT_RATIO = 8  # How much larger than the result a part that is cut out first may be.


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
        whole, start = self.zeros(parts[0], resized(parts[0].shape, axis, length)), 0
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
        return (("jax", x.dtype), x.shape, ()) if is_static else None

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
        pad = _prepare(plan, operands)
        inside = _axes_to_cut_first(plan, operands)
        if not inside:
            return lambda x, _: pad(x)
        starts = [axis.span[0] if axis in inside else 0 for axis in plan.axes]
        rest = Plan(tuple(axis.cut_out() if axis in inside else axis for axis in plan.axes))
        pad_rest = _prepare(rest, operands)

        def cut_and_pad(x: Array, _: None) -> Array:
            if _is_traced(x) or len(x.devices()) > 1:
                return pad(x)
            return pad_rest(jax.lax.dynamic_slice(x, starts, rest.shape))

        return cut_and_pad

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


def _prepare(plan: Plan, fills: Fills) -> Callable[[Array], Array]:
    if not plan.is_linear or any(map(_is_traced, fills.values())):
        return lambda x: _pad_composed(plan, x, fills)
    is_uniform = _is_uniform(plan, fills)
    return lambda x: _pad_affine(plan, is_uniform, x, fills)


def _axes_to_cut_first(plan: Plan, fills: Fills) -> list[Axis]:
    """Each plan is compiled, but a slice's start is an operand. So windows can share programs."""
    if any(axis.is_symbolic for axis in plan.axes) or any(f.size > 1 for f in fills.values()):
        return []
    crossed = [number for border in plan.borders for number in border.mode.other_axes]
    inside = [a for a in plan.axes if a.crops and not a.borders and a.number not in crossed]
    kept = math.prod(axis.padded_size if axis in inside else axis.size for axis in plan.axes)
    return inside if 0 < kept <= _MAX_CUT_RATIO * math.prod(plan.padded_shape) else []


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
        plan.only_fills
        and all(isinstance(fill, np.ndarray) and fill.size == 1 for fill in fills.values())
        and len({fill.tobytes() for fill in fills.values()}) == 1
    )


def _pad(plan: Plan, x: Array, fills: Fills) -> Array:
    y = Functional(_toolkit(x)).pad(x, plan, fills)
    return y if plan.borders else jnp.copy(y)


_compiled = functools.partial(jax.jit, static_argnums=0)


@_compiled
def _adjoint(plan: Plan, y: Array) -> Array:
    return jnp.astype(Functional(_toolkit(y)).adjoint(y, plan), y.dtype, copy=True)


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
    if not (fills and plan.only_fills and all(fill.size == 1 for fill in fills.values())):
        return _pad(plan, x, fills)
    kit = _toolkit(x)
    data = Held(x, input_of(plan).box)
    x = data.part(kit, tuple(None if axis.is_symbolic else axis.inner for axis in plan.axes))
    for border in plan.borders:  # XLA fuses these into one pass.
        widths, width = [(0, 0, 0)] * x.ndim, border.span[1] - border.span[0] - border.spare
        widths[border.axis] = (0, width, 0) if border.is_after else (width, 0, 0)
        x = jax.lax.pad(x, jnp.reshape(fills[border.key], ()), widths)
    return crop(kit, x, plan)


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
