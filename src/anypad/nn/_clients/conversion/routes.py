"""Notices when a converted model takes a branch that no trace has taken.

A trace's answers hold for the way that it went through the model's code, and the model may go
another way for any reason: an argument, a global variable, a random number. So each call of the
model notes its *events*, which are the calls that have a border and those that reorder axes. Each
event, with the one before it, is a *link*. A link that no trace has had calls for another trace.

Links are compared, and not whole routes, so that a loop or layers that are dropped at random need
only a few traces. A method other than `forward` is often a part of it, and shows less by itself. So
its route may start at any event that a trace has had.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeAlias

import torch
from torch import fx

_MAX_SCOPES = 1024
_START, _ANYWHERE = "the start", "anywhere"


class Reordering(NamedTuple):
    """The event of a call such as `transpose`."""

    function: Callable[..., object]
    arguments: tuple[int | str, ...]
    line: int
    ndim: int  # Of its input. 0 if that is not its first argument.

    def applied_to(self, x: torch.Tensor) -> torch.Tensor | None:
        """None if the call cannot be made again from these arguments."""
        for arguments in self.arguments, (self.arguments,):
            with contextlib.suppress(TypeError, RuntimeError, IndexError):
                y = self.function(x, *arguments)
                return y if isinstance(y, torch.Tensor) else None
        return None


def _cancel_out(reorderings: list[Reordering]) -> bool:
    """True if these calls, in turn, put every axis back where it was."""
    shape = tuple(range(2, 2 + reorderings[0].ndim))  # Each axis is known by its length.
    x: torch.Tensor | None = torch.empty(shape, device="meta")
    for reordering in reorderings:
        if x is None or not shape or reordering.ndim != len(shape):
            return False
        x = reordering.applied_to(x)
    return x is not None and x.shape == shape


# Any other is the name of a layer, or a module's name with a function and the line that calls it.
Event: TypeAlias = Hashable
Link: TypeAlias = tuple[Event, Event]
Scope: TypeAlias = Hashable  # The module and method that were called, and their inputs' shapes.


class Route:
    """The events of one call of a model, so far."""

    def __init__(self, *, is_whole: bool = True) -> None:
        self.is_whole = is_whole  # False for a method other than `forward`.
        self.events: list[Event] = [_START if is_whole else _ANYWHERE]
        self.checked = 0  # How many of its links are known to have been traced.
        self.nearest: Route | None = None  # That of a trace which has failed to go the same way.

    def links(self, start: int = 0) -> Iterable[Link]:
        return zip(self.events[start:], self.events[start + 1 :], strict=False)

    def begins(self, longer: "Route") -> bool:
        return longer.events[1 : len(self.events)] == self.events[1:]

    def reorderings_at(self, event: Event) -> list[list[Reordering]]:
        """For each time that the event came, the reorderings that had not been undone by then."""
        found, pending = [], list[Reordering]()
        for each in self.events:
            if each == event:
                found.append(pending)
            if isinstance(each, Reordering):
                pending = [*pending, each]
                if len(pending) > 1 and _cancel_out(pending[-2:]):
                    pending = pending[:-2]
        return found

    def reorders_as(self, traced: "Route") -> bool:
        """True if the last event meets the axes in the order in which a trace has them there."""
        last = self.events[-1]
        own = self.reorderings_at(last)
        theirs = traced.reorderings_at(last)[: len(own)]
        return own == theirs or not any(own + theirs)


class TracedRoutes:
    """The links for which the modules of one conversion have answers.

    While all traces agree, each answer serves all their routes. Once two differ, or an answer
    depends on the size, each scope has its own, which a trace of another route may replace.
    """

    def __init__(self) -> None:
        self.agree = True
        self.untraceable: set[Scope] = set()
        self.compiled: weakref.WeakSet[fx.Graph] = weakref.WeakSet()  # Each has had its own trace.
        self.input_orders: dict[Hashable, object] = {}  # By the input's rank and spatial axes.
        self._links: set[Link] = set()
        self._latest: dict[Scope, set[Link]] = {}

    def __reduce__(self) -> tuple[type["TracedRoutes"], tuple[()]]:
        """Events hold functions that cannot be pickled, so a copy is traced anew."""
        return TracedRoutes, ()

    def cover(self, route: Route, scope: Scope) -> bool:
        is_general = self.agree or not route.is_whole
        known = self._links if is_general else self._latest.get(scope, set())
        if not known.issuperset(route.links(route.checked)):
            return False
        route.checked = len(route.events) - 1
        return True

    def add_trace(self, route: Route, scope: Scope, *, replaces_answers: bool) -> None:
        if len(self._latest) > _MAX_SCOPES:
            self._latest = {}
        if replaces_answers:
            self._latest[scope] = set()
        self._links.update((_ANYWHERE, event) for event in route.events)
        self.accept(route, scope)

    def accept(self, route: Route, scope: Scope) -> None:
        """Lets the present answers serve a route."""
        self._links.update(route.links())
        self._latest.setdefault(scope, set()).update(route.links())
