"""A tensor's size that notes which of its lengths the model's code reads.

`x.shape[1]` reads the channels, which all the items share, so one recording can serve them all.
`torch.Size` cannot be subclassed, so the code gets a tuple that passes for one.
"""

from collections.abc import Callable, Iterator, MutableSet
from functools import partial
from typing import Any, TypeAlias

import torch

Note: TypeAlias = Callable[[dict[int, int]], None]  # It takes lengths, by their axes.


class _Length:
    """What C code finds in the tuple. It is no int, so that it cannot be read unseen."""

    def __init__(self, read: Callable[[int], int], axis: int) -> None:
        self._read = partial(read, axis)

    def __index__(self) -> int:
        return self._read()

    def __eq__(self, other: object) -> bool:
        return bool(self._read() == other)

    def __hash__(self) -> int:
        return hash(self._read())


class _WatchedSize(tuple[object, ...]):
    """It passes for a `torch.Size`, and each way to get a length from it goes through `read`."""

    read: Callable[[int | slice], Any]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        return self.read(index)

    def __iter__(self) -> Iterator[int]:
        yield from self[:]

    def __radd__(self, other: tuple[int, ...]) -> object:
        return other + self[:]


def _on_all_lengths(name: str) -> Callable[..., object]:
    def method(self: _WatchedSize, *others: object) -> object:
        others = tuple(each[:] if type(each) is _WatchedSize else each for each in others)
        return getattr(self[:], name)(*others)

    return method


for _name in ("add", "mul", "rmul", "eq", "ne", "lt", "le", "gt", "ge", "hash", "repr", "reduce"):
    setattr(_WatchedSize, f"__{_name}__", _on_all_lengths(f"__{_name}__"))
_WatchedSize.numel = _on_all_lengths("numel")  # type: ignore[attr-defined]


def watched_size(
    size: torch.Size, note: Note, alive: MutableSet[Callable[[slice], object]]
) -> torch.Size:
    """`alive` is a weak set. It gets a function that reads the size, for as long as that lives."""

    def read(index: int | slice) -> Any:
        found, axes = size[index], range(len(size))[index]
        note({axis: size[axis] for axis in (axes if isinstance(axes, range) else [axes])})
        return found

    watched = _WatchedSize(_Length(read, axis) for axis in range(len(size)))
    watched.read = read
    alive.add(read)
    return watched  # type: ignore[return-value]
