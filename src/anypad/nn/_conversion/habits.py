"""Which of a model's methods have nothing to intercept, for each way in which it is called.

A function mode costs each of PyTorch's calls some microseconds. So a method that had nothing to
change runs without one from then on. That holds while nothing differs on which the model could
branch: its arguments, its submodules and their settings. A model that reads a tensor's values, or
draws a random number in Python, forms no habit.
"""

import operator
import random
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anypad._backends.torch.private import CHILDREN, example_size, tree_leaves

READS_VALUES = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item),
    *(Tensor.tolist, Tensor.numpy, Tensor.equal, torch.equal, torch.allclose, torch.is_nonzero),
}
_SETTINGS = (bool, int, float, str, type(None))
_MAX_HABITS = 256


@dataclass
class Habit:
    busy: dict[Any, int] = field(default_factory=dict)  # The most calls that a method has changed.
    quiet: set[Any] = field(default_factory=set)  # The methods that have run, and changed none.
    is_formed: bool = False  # True once one whole run has been watched.


class Habits:
    """Those of one module, when it is the outermost that is called."""

    def __init__(self) -> None:
        self._found: dict[Any, Habit] = {}
        self._modules: list[Any] = []  # Weak references to it, and to the modules that it may call.
        self._readers: list[Any] = []

    def __reduce__(self) -> Any:
        return Habits, ()

    def of(self, module: nn.Module, signature: Any) -> Habit:
        try:
            if self._modules[0]() is module:
                return self._found[signature, self._settings()]
        except (LookupError, TypeError):  # It is new, or an attribute has gone or become a list.
            pass
        owners = [
            m for m in module.modules() if CHILDREN(vars(m)) or is_intercepted(m) or m is module
        ]
        self._modules, self._readers = [*map(weakref.ref, owners)], [*map(_reader, owners)]
        if len(self._found) > _MAX_HABITS:
            self._found = {}
        return self._found.setdefault((signature, self._settings()), Habit())

    def _settings(self) -> int:
        attributes = [*map(vars, map(operator.call, self._modules))]  # Each call pays for this.
        children = chain.from_iterable(map(dict.values, map(CHILDREN, attributes)))
        return hash((*map(operator.call, self._readers, attributes), *children))


def is_intercepted(module: nn.Module) -> bool:
    return bool(getattr(getattr(type(module), "_anypad_origin", None), "is_intercepted", False))


def _reader(module: nn.Module) -> Any:
    """Reads the attributes that are settings or functions. Every module has `training`."""
    attributes = {name: each for name, each in vars(module).items() if isinstance(each, Hashable)}
    return operator.itemgetter(
        *[
            name
            for name, each in attributes.items()
            if isinstance(each, _SETTINGS) or callable(each)
        ]
    )


def signature_of(method: str, args: Any, kwargs: Any) -> Any:
    """What a model's branches may depend on in its arguments."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            return type(leaf), leaf.dtype, *map(example_size, leaf.shape)
        return leaf if isinstance(leaf, _SETTINGS) else type(leaf)

    is_flat = not kwargs and {*map(type, args)} == {Tensor}
    return method, *kwargs, *map(of_leaf, args if is_flat else tree_leaves((args, kwargs)))


def shapes_in(tree: Any) -> list[tuple[int, ...]]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return [(*map(example_size, x.shape),) for x in tensors if not x.is_nested]


def dice() -> Any:
    """It changes whenever Python or NumPy draws a random number."""
    return random.getstate(), np.random.get_state(legacy=False)["state"].get("pos")
