"""Array-API operations on JAX arrays, in forms that follow shardings and symbolic sizes."""

import jax
import jax.numpy as jnp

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
