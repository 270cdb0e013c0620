"""Every undocumented part of JAX that anypad reads. Any release may drop some of it."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.interpreters.mlir import LoweringRuleContext


def runs_whole_on_cpu(context: LoweringRuleContext) -> bool:
    """True if a lowering is for this process's CPU, and XLA will not partition its arrays.

    It is False wherever that cannot be told, which is safe, though slower.
    """
    try:
        module = context.module_context
        if module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",):
            return False
        axes: Any = module.axis_context
        if hasattr(axes, "manual_axes"):  # Within `shard_map`.
            return all(n == 1 or name in axes.manual_axes for name, n in axes.mesh.shape.items())
        return bool(axes.num_devices == 1)
    except AttributeError:
        return False


def is_sharding_error(error: Exception) -> bool:
    """True if JAX has no rule for how an operation's result is split over explicit mesh axes."""
    return type(error).__name__ == "ShardingTypeError"


def is_closure_error(error: Exception) -> bool:
    """True if `shard_map` refused a function that closes over an array on an explicit mesh."""
    return isinstance(error, NotImplementedError) and "Closing over" in str(error)


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The mesh axes along which an array differs, within `shard_map`."""
    kind = jax.typeof(x)
    manual = getattr(kind, "manual_axis_type", None)
    return frozenset(getattr(kind, "vma", ()) if manual is None else manual.varying)


def concrete_value(x: jax.Array) -> jax.Array | None:
    """The array itself, or the one that a tracer stands for, as under `grad` alone. Else None."""
    if not isinstance(x, jax.core.Tracer):
        return x
    value = x.to_concrete_value() if hasattr(x, "to_concrete_value") else None
    return value if isinstance(value, jax.Array) else None
