"""What a run of a model's code may change in Python, so that each run can start alike."""

import operator
import random
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import nn

Container: TypeAlias = dict[Any, object] | list[object]


class Saved(NamedTuple):
    module: nn.Module
    container: Container  # The module's attributes, or a list or a dict among them.
    old: Container  # A copy of it.


class Snapshot:
    """The attributes of a model's modules, the lists and dicts among them, and the random state."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            Saved(module, x, {**x} if isinstance(x, dict) else [*x])
            for module in model.modules()
            for x in (vars(module), *vars(module).values())
            if isinstance(x, (dict, list))
        ]
        self._containers = [each.container for each in self._saved]
        self._entries = _entries(self._containers)
        self._python_random, self._numpy_random = random.getstate(), np.random.get_state()

    def changes(self) -> Iterator[Saved]:
        """Those whose container has changed."""
        if _differ(_entries(self._containers), self._entries):  # One pass clears most models.
            for saved in self._saved:
                if _differ(_entries([saved.container]), _entries([saved.old])):
                    yield saved

    def restore_attributes(self) -> None:
        for _, container, old in self.changes():
            container.clear()
            if isinstance(container, list):
                container.extend(old)
            elif isinstance(old, dict):
                container.update(old)

    def restore(self) -> None:
        self.restore_attributes()
        random.setstate(self._python_random)
        np.random.set_state(self._numpy_random)


def _entries(containers: Sequence[Container]) -> list[object]:
    """All their entries, keys and values."""
    full = [*filter(None, containers)]
    return [*chain(*full, *[x.values() for x in full if isinstance(x, dict)])]


def _differ(a: list[object], b: list[object]) -> bool:
    return len(a) != len(b) or any(map(operator.is_not, a, b))
