"""What a run of a model's code may change in Python, so that each run can start alike."""

import operator
import random
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from torch import nn


class Snapshot:
    """The attributes of a model's modules, the lists and dicts among them, and the random state."""

    def __init__(self, model: nn.Module) -> None:
        held = [(m, x) for m in model.modules() for x in (vars(m), *vars(m).values())]
        self._owned = [(module, x) for module, x in held if isinstance(x, (dict, list))]
        self._containers = [x for _, x in self._owned]
        self._copies = [{**x} if isinstance(x, dict) else [*x] for x in self._containers]
        self._entries = _entries(self._containers)
        self._random = random.getstate(), np.random.get_state()

    def changes(self) -> Iterator[tuple[nn.Module, Any, Any]]:
        """Each container that has changed, between its module and its old contents."""
        if _differ(_entries(self._containers), self._entries):
            for (module, container), old in zip(self._owned, self._copies, strict=True):
                if _differ(_entries([container]), _entries([old])):
                    yield module, container, old

    def restore_attributes(self) -> None:
        for _, container, old in self.changes():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(old)

    def restore(self) -> None:
        self.restore_attributes()
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])


def _entries(containers: list[Any]) -> list[Any]:
    full = [*filter(None, containers)]
    return [*chain(*full, *[x.values() for x in full if isinstance(x, dict)])]


def _differ(a: list[Any], b: list[Any]) -> bool:
    return len(a) != len(b) or any(map(operator.is_not, a, b))
