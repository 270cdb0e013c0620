"""The tensors of one run that do not depend on the input's values, though they may on its size.

Each gets a fingerprint of how it was made. Where that is the same in a tile as in the whole run,
the tensor has the same values in both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_MAX_NUMBERS = 8  # Up to this many, the values of a tensor that came from Python are looked at.


class _Origin(NamedTuple):
    fingerprint: int
    is_uniform: bool = False  # True if all its cells are alike.


def memory_of(x: torch.Tensor) -> Any:
    """The storage of a tensor, which its views share, as do the results of `detach` and `data`."""
    return x.untyped_storage() if x.layout == torch.strided else x


class Constants:
    def __init__(self) -> None:
        self._made: dict[int, _Origin] = {}
        self._written: dict[int, _Origin] = {}  # By their memory.
        self._alive: list[Any] = []  # So that no id is used twice.

    def origin(self, x: torch.Tensor) -> _Origin:
        if found := self._written.get(id(memory_of(x))) or self._made.get(id(x)):
            return found
        if torch.nn.parameter.is_lazy(x):
            return _Origin(0)
        is_readable = x.numel() <= _MAX_NUMBERS and not x.is_meta
        return _Origin(hash(repr(x.tolist() if is_readable else x.shape)))

    def are_uniform(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(self.origin(x).is_uniform for x in tensors)

    def add_literal(self, y: torch.Tensor, data: Sequence[Any]) -> None:
        """Records a tensor that is made from Python numbers or NumPy arrays."""
        numbers = [hash(each.tobytes()) if isinstance(each, np.ndarray) else each for each in data]
        self.add([y], [numbers, y.shape])

    def add(
        self,
        outputs: Sequence[torch.Tensor],
        recipe: Any,
        inputs: Sequence[torch.Tensor] = (),
        *,
        is_uniform: bool = False,
        is_write: bool = False,
    ) -> None:
        """Records tensors that are made from the constants `inputs`, as `recipe` describes."""
        origin = _Origin(hash(repr([recipe, *map(self.origin, inputs)])), is_uniform)
        for y in outputs:
            self._alive += [y, memory_of(y)]
            if is_write:
                self._written[id(memory_of(y))] = origin
            else:
                self._made[id(y)] = origin
