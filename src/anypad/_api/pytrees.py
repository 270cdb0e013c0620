"""Makes the modes JAX pytrees, so that they pass through `jit`, `grad` and `vmap` as arguments.

A mode's leaves are its operands. The integers 1 and -1 as a factor are not leaves, and nor is the
integer 0 as an offset: those select what the mode does, so they must be static.
"""

import dataclasses
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from anypad._spec.fills import is_zero
from anypad._spec.modes.base import Mode, Scaled
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import is_bare_number


def _children(record: Any) -> dict[str, Any]:
    """A pytree's children, by field. A list becomes an array, and a bare number a `Constant`."""
    if not isinstance(record, Mode):
        sides = {field: side for field, side in vars(record).items() if not isinstance(side, str)}
        return {field: Constant(s) if is_bare_number(s) else s for field, s in sides.items()}
    return {
        field: np.asarray(value) if isinstance(value, list) else value
        for field, value in record.operands.items()
        if not (isinstance(value, str) or (isinstance(record, Scaled) and is_zero(value)))
    }


def _register(jax: ModuleType, kind: type) -> None:
    fields = [field.name for field in dataclasses.fields(kind)]

    def flatten(record: Any) -> tuple[list[Any], Any]:
        children = _children(record)
        rest = tuple((field, getattr(record, field)) for field in fields if field not in children)
        keyed = [(jax.tree_util.GetAttrKey(field), child) for field, child in children.items()]
        return keyed, ((*children,), rest)

    def unflatten(static: Any, values: Sequence[Any]) -> Any:
        record: Any = object.__new__(kind)  # JAX may give any objects, which a check would refuse.
        given = dict(static[1]) | dict(zip(static[0], values, strict=True))
        vars(record).update({field: given[field] for field in fields})
        return record

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


class _AfterJax:
    """An import hook that registers the modes once JAX loads. Importing it here takes a second."""

    def __init__(self, kinds: Sequence[type]) -> None:
        self.kinds, self.is_searching = kinds, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "jax" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                if module.__name__ == "jax":
                    kinds, self.kinds = self.kinds, ()
                    register(kinds)

            spec.loader.exec_module = run_and_register  # type: ignore[method-assign]
        return spec


def register(kinds: Sequence[type]) -> None:
    """Registers the classes as pytrees: at once if JAX is imported, and else as soon as it is."""
    if sys.modules.get("jax") is None:
        sys.meta_path.insert(0, _AfterJax(kinds))
        return
    for kind in kinds:
        _register(sys.modules["jax"], kind)
