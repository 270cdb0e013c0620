"""Makes the modes JAX pytrees, so that they pass through `jit`, `grad` and `vmap` as arguments.

Only JAX can register a class, and importing it takes a second. So the classes wait until the
program has imported JAX, and then makes or unpickles a mode, or pads a JAX array.
"""

import dataclasses
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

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

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        register()

    def _children(self) -> dict[str, object]:
        raise NotImplementedError


def register() -> None:
    """Registers the classes that are waiting, if JAX is imported."""
    while _waiting and (trees := getattr(sys.modules.get("jax"), "tree_util", None)):
        _register(trees, _waiting.pop())


class _Static(NamedTuple):
    """What JAX keeps of a record besides its children, and compares between calls."""

    children: tuple[str, ...]  # The names of those fields.
    others: tuple[tuple[str, object], ...]  # Each other field's name and value.


def _register(trees: ModuleType, kind: type) -> None:
    def flatten(record: Pytree) -> tuple[list[tuple[object, object]], _Static]:
        children = record._children()
        names = [field.name for field in dataclasses.fields(kind) if field.name not in children]
        others = tuple((name, getattr(record, name)) for name in names)
        keyed = [(trees.GetAttrKey(name), child) for name, child in children.items()]
        return keyed, _Static(tuple(children), others)

    def unflatten(static: _Static, children: Sequence[object]) -> object:
        # JAX may give any objects as children, which the constructor's checks would refuse.
        record: object = object.__new__(kind)
        given = dict(static.others) | dict(zip(static.children, children, strict=True))
        vars(record).update({field.name: given[field.name] for field in dataclasses.fields(kind)})
        return record

    trees.register_pytree_with_keys(kind, flatten, unflatten)
