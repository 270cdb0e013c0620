"""Which of a model's methods have nothing to intercept, for each way in which it is called.

A function mode costs each of PyTorch's calls some microseconds. So a method that had nothing to
change runs without one from then on. That holds while nothing differs on which the model could
branch: its arguments, its submodules and their settings. A model that reads a tensor's values, or
draws a random number in Python, or is given an opaque object, forms no habit.
"""

import operator
import random
import weakref
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anypad._backends.torch.private import CHILDREN, example_size, map_leaves, tree_leaves

_SETTINGS = (Number, str, type(None), Enum, torch.dtype, torch.device, torch.Size)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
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
        self._seen: list[Any] = []  # What they read when the habits were begun.

    def __reduce__(self) -> Any:
        return Habits, ()

    def of(self, module: nn.Module, signature: Any) -> Habit:
        try:
            is_same = self._modules[0]() is module and self._settings() == self._seen
        except Exception:  # It is new, or an attribute has gone or become a tensor.
            is_same = False
        if not is_same or len(self._found) > _MAX_HABITS:
            owners = [m for m in module.modules() if CHILDREN(vars(m)) or is_intercepted(m)]
            self._modules = [*map(weakref.ref, [module, *owners])]
            self._readers, self._found = [*map(_reader, [module, *owners])], {}
            self._seen = [map_leaves(lambda leaf: leaf, each) for each in self._settings()]
        return self._found.setdefault(signature, Habit())

    def _settings(self) -> list[Any]:
        attributes = [*map(vars, map(operator.call, self._modules))]  # Each call pays for this.
        children = chain.from_iterable(map(dict.values, map(CHILDREN, attributes)))
        return [*map(operator.call, self._readers, attributes), *map(len, attributes), *children]


def is_intercepted(module: nn.Module) -> bool:
    return bool(getattr(getattr(type(module), "_anypad_origin", None), "is_intercepted", False))


def _reader(module: nn.Module) -> Any:
    """Reads the attributes that are functions, settings, or lists of those."""

    def is_setting(attribute: Any) -> bool:
        return all(isinstance(each, _SETTINGS) or callable(each) for each in tree_leaves(attribute))

    attributes = vars(module).items()
    return operator.itemgetter(
        *[n for n, a in attributes if n not in _OF_EVERY_MODULE and is_setting(a)]
    )


def signature_of(method: str, args: Any, kwargs: Any) -> Any:
    """What a model's branches may depend on in its arguments. None if that cannot be told."""
    is_flat = not kwargs and {*map(type, args)} == {Tensor}
    signature = [method, *kwargs]
    for leaf in args if is_flat else tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            signature += [type(leaf), leaf.dtype, *map(example_size, leaf.shape)]
        elif isinstance(leaf, _SETTINGS):
            signature.append(leaf)
        else:
            return None
    return tuple(signature)


def shapes_in(tree: Any) -> list[tuple[int, ...]]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return [(*map(example_size, x.shape),) for x in tensors if not x.is_nested]


def dice() -> Any:
    """It changes whenever Python or NumPy draws a random number."""
    return random.getstate(), np.random.get_state(legacy=False)["state"].get("pos")
