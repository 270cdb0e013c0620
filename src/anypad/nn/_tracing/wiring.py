"""The tensors of one run that depend on its input, and how each reads those before it."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import torch

from anypad._backends.torch.private import tree_leaves
from anypad._types import Shape
from anypad.nn._tracing.constants import Constants, memory_of
from anypad.nn._tracing.tracks import Track, joined


class Value(NamedTuple):
    """A tensor, between one write to it and the next."""

    number: int
    shape: Shape
    strides: Shape


# For each length that an axis has had in some tensor, its `Track.step` there.
Spacings: TypeAlias = dict[int, Fraction]
# From the tracks of a link's inputs to that of its outputs.
Follow: TypeAlias = Callable[[list[Track], Spacings], Track]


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
    """The dataflow graph of one run: the tensors that depend on the input, and their links."""

    def __init__(self, x: torch.Tensor) -> None:
        self.links: list[Link] = []
        self.constants = Constants()
        self._values: dict[tuple[int, int], Value] = {}
        self._bases: dict[int, torch.Tensor] = {}  # The first tensor seen in each storage.
        self._alive: list[Any] = []  # So that no id is used twice.
        self.start = self.new(x)

    def new(self, x: torch.Tensor) -> Value:
        self.note(x)
        value = self._values[_key(x)] = Value(len(self._alive), tuple(x.shape), _strides(x))
        return value

    def note(self, x: torch.Tensor) -> None:
        self._alive.append((x, memory_of(x)))
        self._bases.setdefault(id(memory_of(x)), x)

    def value(self, x: torch.Tensor) -> Value | None:
        """The current value of a tensor, or None if it does not depend on the input."""
        value, base = self._values.get(_key(x)), self._values.get(_key(x, self._base(x)))
        if base is not None and (value is None or value < base):  # Written since the view was made.
            value = self.new(x)
            self.links.append(Link("a view", [base], [value], _seen_as("a view", base, value)))
        return value

    def values(self, tensors: Iterable[torch.Tensor]) -> list[Value]:
        return [value for value in map(self.value, tensors) if value is not None]

    def origins(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """The fingerprints of the constants among these tensors."""
        return [self.constants.origin(x) for x in tensors if self.value(x) is None]

    def write_through(self, name: str, view: torch.Tensor) -> None:
        """Records that a write to `view` also changes the tensor that it is a part of, if any."""
        if (base := self._base(view)) is view:
            return
        part, origins = self._values[_key(view)], self.origins([base])
        inputs, whole = [part, *self.values([base])], self.new(base)
        lay = _seen_as(f"{name} writes to a part of the axis", part, whole)

        def follow(tracks: list[Track], spacings: Spacings) -> Track:
            return joined([lay(tracks[:1], spacings), *tracks[1:]], whole.shape, name)

        self.links.append(Link(name, inputs, [whole], follow, origins))
        self.links.append(Link(name, [part], [self.new(view)], lambda tracks, _: tracks[0]))

    def _base(self, x: torch.Tensor) -> torch.Tensor:
        return self._bases.get(id(memory_of(x)), x)

    def leading_to(self, ends: Iterable[Value]) -> list[Link]:
        """The links that these values depend on, in the order that they ran."""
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
        spacings = {size: Fraction(1)}
        for link in self.links:
            track = link.follow([found[value] for value in link.inputs], spacings)
            if track.dim is not None:
                spacings[track.length] = track.step
            for value in link.outputs:
                found[value] = track if _fits(track, value.shape) else _misfit(track, link.name)
        return found


def _key(x: torch.Tensor, view: torch.Tensor | None = None) -> tuple[int, int]:
    """Identifies `x`, or a `view` of its memory, by both the tensor and the storage.

    Assigning to `data` gives the same tensor another storage.
    """
    return id(x if view is None else view), id(memory_of(x))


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
