"""Makes the modes JAX pytrees, so that they pass through `jit`, `grad` and `vmap` as arguments.

Only JAX can register a class, and importing it takes a second. So the classes wait until the
program has imported JAX, and then makes or unpickles a mode, or pads a JAX array.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from anypad._symbolic import is_compiling

_waiting: list[type] = []


class _LateJax:
    """JAX looks for `__jax_array__` on what it does not know, just before its own vague error."""

    def __get__(self, record: object, kind: type) -> None:
        if record is None or kind not in _waiting or sys.modules.get("jax") is None:
            raise AttributeError("__jax_array__")
        register()
        raise ValueError(
            f"this {kind.__name__} was made before JAX was imported, so JAX did not know it as a "
            "pytree. Import jax before anypad, or before you make the mode"
        )


class Pytree:
    """A frozen dataclass, some of whose fields are the children of a pytree."""

    __jax_array__ = _LateJax()

    def __init_subclass__(cls) -> None:
        _waiting.append(cls)

    def __post_init__(self) -> None:
        if not is_compiling() and "jax" in sys.modules:
            register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register()

    def _children(self) -> dict[str, Any]:
        raise NotImplementedError


def register() -> None:
    """Registers the classes that are waiting, if JAX is imported."""
    while _waiting and (trees := getattr(sys.modules.get("jax"), "tree_util", None)):
        _register(trees, _waiting.pop())


def _register(trees: Any, kind: type) -> None:
    def flatten(record: Any) -> tuple[list[Any], Any]:
        children, fields = record._children(), [each.name for each in dataclasses.fields(kind)]
        rest = tuple((field, getattr(record, field)) for field in fields if field not in children)
        keyed = [(trees.GetAttrKey(field), child) for field, child in children.items()]
        return keyed, ((*children,), rest)

    def unflatten(static: Any, values: Sequence[Any]) -> Any:
        record: Any = object.__new__(kind)  # JAX may give any objects, which a check would refuse.
        given = dict(static[1]) | dict(zip(static[0], values, strict=True))
        vars(record).update({each.name: given[each.name] for each in dataclasses.fields(kind)})
        return record

    trees.register_pytree_with_keys(kind, flatten, unflatten)
