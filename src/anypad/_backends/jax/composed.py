"""Padding in JAX's own operations, which run on any device, and can be sharded and exported."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from anypad._engines.portable.functional import Functional, crop
from anypad._engines.portable.held import Held
from anypad._spec.fills import Fills, Key
from anypad._spec.plan import Plan
from anypad._steps.schedule import input_of
from anypad._toolkit import DType, Toolkit, describe, resized
from anypad._types import Array


class _JaxToolkit(Toolkit):
    def join(self, parts: list[Array], axis: int) -> Array:
        """Concatenates, first giving new cells the data's sharding where that is in the type."""
        shardings = [jax.typeof(part).sharding for part in parts]
        most_split = max(shardings, key=lambda sharding: len([*filter(None, sharding.spec)]))
        if any(most_split.spec):
            parts = [jax.sharding.reshard(part, most_split) for part in parts]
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
        """A plain sum suffices: XLA sums in a tree, which stays accurate at any length."""
        return self.cast(jnp.sum(array, axis, keepdims=True), array.dtype)

    def add_at(self, array: Array, axis: int, start: int, addend: Array) -> Array:
        if jax.device_count() == 1:
            return super().add_at(array, axis, start, addend)
        # Slower, but XLA's partitioner mistakes a concatenation of one array's slices for a roll.
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = start, array.shape[axis] - start - addend.shape[axis], 0
        return array + jax.lax.pad(addend, jnp.zeros((), addend.dtype), widths)


def toolkit_of(x: Array) -> Toolkit:
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.extended)
    info = DType(str(x.dtype), "other") if is_key else describe(jnp, x.dtype)
    return _JaxToolkit(jnp, x.dtype, info, None, x.ndim)


@dataclass(frozen=True)
class StaticPad:
    """The static argument of a compiled pad.

    Fills are operands, so new values need no recompilation.
    """

    plan: Plan
    places: tuple[tuple[Key, int], ...] = ()  # Each fill's key, and which operand it is.

    def fills(self, operands: Sequence[object]) -> Fills:
        return {key: operands[place] for key, place in self.places}

    def batched(self, size: int) -> "StaticPad":
        """The same pad on each item along a new first axis."""
        places = tuple(
            ((axis + 1, side, field), place) for (axis, side, field), place in self.places
        )
        return StaticPad(self.plan.batched(size, is_symbolic=not isinstance(size, int)), places)


def pad(static: StaticPad, x: Array, *operands: Array) -> Array:
    """Pads with `lax.pad` if all fills are single numbers, and else by concatenation."""
    plan, fills, kit = static.plan, static.fills(operands), toolkit_of(x)
    if not (fills and plan.only_fills and all(fill.size == 1 for fill in operands)):
        return _concatenated(static, x, *operands)
    if len(operands) == 1 and (not plan.crops or any(jax.typeof(x).sharding.spec)):
        # A single `lax.pad` fuses best. Also, explicit sharding must divide every intermediate
        # shape.
        widths = [(axis.before, axis.after, 0) for axis in plan.axes]
        return jax.lax.pad(x, jnp.reshape(operands[0], ()), widths)
    data = Held(x, input_of(plan).box)
    x = data.part(kit, tuple(None if axis.is_symbolic else axis.inner for axis in plan.axes))
    for border in plan.borders:
        (start, stop), widths = border.span, [(0, 0, 0)] * x.ndim
        width = stop - start - border.spare
        widths[border.axis] = (0, width, 0) if border.is_after else (width, 0, 0)
        fill = fills[(*border.key, str(border.mode.fill_field))]
        x = jax.lax.pad(x, jnp.reshape(fill, ()), widths)
    return crop(kit, x, plan)


def _concatenated(static: StaticPad, x: Array, *operands: Array) -> Array:
    y = Functional(toolkit_of(x)).pad(x, static.plan, static.fills(operands))
    return y if static.plan.borders else jnp.copy(y)


def differentiable_pad(static: StaticPad, x: Array, *operands: Array) -> Array:
    """A pad for JAX to differentiate. Half precision is widened, so that sums are rounded once.

    It avoids `lax.pad`, which finds a fill's gradient as the difference of two large sums.
    """
    kit = toolkit_of(x)
    return kit.cast(_concatenated(static, *map(kit.for_sums, (x, *operands))), x.dtype)


def adjoint(static: StaticPad, y: Array, *factors: Array) -> Array:
    sums = Functional(toolkit_of(y)).adjoint(y, static.plan, static.fills(factors))
    return jnp.astype(sums, y.dtype, copy=True)
