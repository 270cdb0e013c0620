"""Sizes that a tracer keeps symbolic, so that its program also serves other inputs.

They come as PyTorch's SymInt, as JAX's symbolic dimensions, and as the 0-d tensors of
`torch.jit.trace`. `torch.compile` checks at each call that every branch on a size still goes the
same way, and compiles again if not. The other tracers record one side of the branch for good. So
code that they see does arithmetic where it would branch, with the functions here.
"""

import sys
import warnings
from typing import Any, SupportsInt


def is_symbolic(size: object) -> bool:
    """True for a symbolic size. Dynamo shows one as an int, so there use `Toolkit.is_static`."""
    if isinstance(size, int):
        return False
    return _is_sym_int(size) or _is_traced_tensor(size) or _is_jax_dimension(size)


def is_compiling() -> bool:
    """True while Dynamo traces, when even a NumPy array's values cannot be read."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def is_jax_tracer(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def maximum(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    if _is_sym_int(a) or _is_sym_int(b):
        return sys.modules["torch"].sym_max(a, b)
    if _is_jax_dimension(a) or _is_jax_dimension(b):
        return sys.modules["jax"].core.max_dim(a, b)
    return (a + b + abs(a - b)) // 2


def minimum(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    if _is_sym_int(a) or _is_sym_int(b):
        return sys.modules["torch"].sym_min(a, b)
    if _is_jax_dimension(a) or _is_jax_dimension(b):
        return sys.modules["jax"].core.min_dim(a, b)
    return (a + b - abs(a - b)) // 2


def holds_now(condition: object) -> bool:
    """A condition on sizes, for the input in hand. Use it only to check arguments.

    A traced program does not repeat the check. So where a later input could fail it, some
    operation must fail too: one that does by itself, or `Toolkit.require`.
    """
    if isinstance(condition, bool) or not hasattr(condition, "shape"):
        return bool(condition)
    with warnings.catch_warnings(action="ignore"):  # That a value is read while tracing.
        return bool(condition)


def fixed(size: SupportsInt) -> int:
    """A traced size as a plain int. Use it only for one that cannot change, such as a kernel's."""
    with warnings.catch_warnings(action="ignore"):
        return int(size)


def _is_sym_int(size: object) -> bool:
    return type(size).__name__ == "SymInt"


def _is_traced_tensor(size: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(size, torch.Tensor) or not torch.jit.is_tracing():
        return False
    return bool(size.ndim == 0 and size.dtype in (torch.int32, torch.int64))


def _is_jax_dimension(size: object) -> bool:
    is_jax = type(size).__module__.startswith("jax.")
    return is_jax and bool(sys.modules["jax"].export.is_symbolic_dim(size))
