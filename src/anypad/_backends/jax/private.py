"""Every undocumented part of JAX that anypad reads. Any release may drop some of it."""

from typing import Any

import jax


def runs_whole_on_cpu(context: Any) -> bool:
    """True if a lowering is for this process's CPU, and XLA will not partition its arrays.

    It is False wherever that cannot be told, which is safe, though slower.
    """
    try:
        module = context.module_context
        if module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",):
            return False
        axes = module.axis_context
        if hasattr(axes, "manual_axes"):  # Within `shard_map`.
            return all(n == 1 or name in axes.manual_axes for name, n in axes.mesh.shape.items())
        return bool(axes.num_devices == 1)
    except AttributeError:
        return False


def is_sharding_error(error: Exception) -> bool:
    """True if JAX has no rule for how an operation's result is split over explicit mesh axes."""
    return type(error).__name__ == "ShardingTypeError"


def varying_axes(kind: Any) -> frozenset[Any]:
    """The mesh axes along which an array of this type differs, within `shard_map`."""
    manual = getattr(kind, "manual_axis_type", None)
    return frozenset(getattr(kind, "vma", ()) if manual is None else manual.varying)


def concrete_value(x: Any) -> Any:
    """The array itself, or the one that a tracer stands for, as under `grad` alone. Else None."""
    if not isinstance(x, jax.core.Tracer):
        return x
    value = x.to_concrete_value() if hasattr(x, "to_concrete_value") else None
    return value if isinstance(value, jax.Array) else None
