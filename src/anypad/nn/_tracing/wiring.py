"""The tensors of one run that depend on its input, and how each reads those before it."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import torch

from anypad._backends.torch.private import base_of, tree_leaves
from anypad._types import Shape
from anypad.nn._tracing.tracks import Track, joined

_MAX_NUMBERS = 8


class Value(NamedTuple):
    """A tensor, between one write to it and the next."""

    number: int
    shape: Shape
    strides: Shape


# By the length that an axis has had in a tensor, the input cells between two of that tensor's.
Steps: TypeAlias = dict[int, Fraction]
# From the tracks of a link's inputs to that of its outputs.
Follow: TypeAlias = Callable[[list[Track], Steps], Track]


class Link(NamedTuple):
    """One operation. It does the same to a tile only if its `settings` are the same there."""

    name: str
    inputs: list[Value]
    outputs: list[Value]
    follow: Follow
    settings: Any = None
    spreads: bool = False  # True if it only repeats its input along axes of length 1.
    key: Any = None  # What names the call in a later run, if a tile must do it in another way.
    what: Any = None  # Such a call's statistic or resizing.


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Wiring:
    def __init__(self, x: torch.Tensor) -> None:
        self.links: list[Link] = []
        self._values: dict[int, Value] = {}
        self._uniform: dict[int, Any] = {}  # Constants whose cells are all alike.
        self._alive: list[torch.Tensor] = []  # So that no id is used twice.
        self.start = self.new(x)

    def new(self, x: torch.Tensor) -> Value:
        self._alive.append(x)
        value = self._values[id(x)] = Value(len(self._alive), tuple(x.shape), _strides(x))
        return value

    def value(self, x: torch.Tensor) -> Value | None:
        """None if `x` does not depend on the input."""
        value, base = self._values.get(id(x)), self._values.get(id(base_of(x)))
        if base is not None and (value is None or value < base):  # Written since the view was made.
            value = self.new(x)
            self.links.append(Link("a view", [base], [value], _seen_as("a view", base, value)))
        return value

    def values(self, tensors: Iterable[torch.Tensor]) -> list[Value]:
        return [value for value in map(self.value, tensors) if value is not None]

    def set_uniform(self, x: torch.Tensor, numbers: Any) -> None:
        """`numbers` are what its one value was made from, or None if it no longer has just one."""
        self._alive.append(x)
        self._uniform[_memory(x)] = numbers

    def is_uniform(self, x: torch.Tensor) -> bool:
        return self._uniform.get(_memory(x)) is not None

    def constants(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """What is known of those that do not depend on the input. It must hold at any size."""
        return [self._description(x) for x in tensors if self.value(x) is None]

    def _description(self, x: torch.Tensor) -> Any:
        if self.is_uniform(x):
            return self._uniform[_memory(x)]
        if x.numel() <= _MAX_NUMBERS and not x.is_meta:  # The model may have put its size in it.
            return repr(x.tolist())
        return tuple(n if stride else 1 for n, stride in zip(x.shape, _strides(x), strict=True))

    def write_through(self, name: str, view: torch.Tensor, base: torch.Tensor) -> None:
        part, constants = self._values[id(view)], self.constants([base])
        inputs, whole = [part, *self.values([base])], self.new(base)
        lay = _seen_as(f"{name} writes to a part of the axis", part, whole)

        def follow(tracks: list[Track], steps: Steps) -> Track:
            return joined([lay(tracks[:1], steps), *tracks[1:]], whole.shape, name)

        self.links.append(Link(name, inputs, [whole], follow, constants))
        self.links.append(Link(name, [part], [self.new(view)], lambda tracks, _: tracks[0]))

    def leading_to(self, ends: Iterable[Value]) -> list[Link]:
        wanted, found = set(ends), []
        for link in reversed(self.links):
            if wanted.intersection(link.outputs):
                wanted.update(link.inputs)
                found.append(link)
        return found[::-1]

    def tracks(self, dim: int, *, for_tiles: bool = False) -> dict[Value, Track]:
        """Follows one axis of the input into every tensor."""
        size = self.start.shape[dim]
        found = {
            self.start: Track(size, dim - len(self.start.shape), dim, size, for_tiles=for_tiles)
        }
        steps = {size: Fraction(1)}
        for link in self.links:
            track = link.follow([found[value] for value in link.inputs], steps)
            if track.dim is not None:
                steps[track.length] = track.step
            for value in link.outputs:
                found[value] = track if _fits(track, value.shape) else _misfit(track, link.name)
        return found


def _memory(x: torch.Tensor) -> int:
    return id(x if base_of(x) is None else base_of(x))


def _strides(x: torch.Tensor) -> Shape:
    return x.stride() if x.layout == torch.strided else (0,) * x.ndim


def _seen_as(reason: str, old: Value, new: Value) -> Follow:
    return lambda tracks, _: tracks[0].in_view(
        old.strides, new.shape, new.strides, reason, may_split=False
    )


def _fits(track: Track, shape: Shape) -> bool:
    if track.dim is None:
        return True
    cells = track.length * track.inner
    return track.dim < len(shape) and cells > 0 and shape[track.dim] % cells == 0


def _misfit(track: Track, name: str) -> Track:
    return track.lost(f"{name} changes the axis in a way that anypad cannot follow")
