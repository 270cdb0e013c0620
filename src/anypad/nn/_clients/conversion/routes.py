"""Notices when a converted model takes a branch that no trace has taken.

A trace's answers hold for the way that it went through the model's code, and the model may go
another way for any reason: an argument, a global variable, a random number. So each call of the
model notes its *events*, which are the calls that have a border and those that reorder axes. Each
event, with the one before it, is a *link*. A link that no trace has had calls for another trace.

Links are compared, and not whole routes, so that a loop or layers that are dropped at random need
only a few traces.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeAlias

from torch import fx

_MAX_SCOPES = 1024


class Reordering(NamedTuple):
    """The event of a call such as `transpose`."""

    function: Hashable
    arguments: tuple[int | str, ...]
    line: int


# Any other is the name of a layer, or a module's name with a function and the line that calls it.
Event: TypeAlias = Hashable
Link: TypeAlias = tuple[Event, Event]
Scope: TypeAlias = Hashable  # The module and method that were called, and their inputs' shapes.


class Route:
    """The events of one call of a model, so far."""

    def __init__(self) -> None:
        self.events: list[Event] = ["the start"]
        self.checked = 0  # How many of its links are known to have been traced.
        self.nearest: Route | None = None  # That of a trace which has failed to go the same way.

    def links(self, start: int = 0) -> Iterable[Link]:
        return zip(self.events[start:], self.events[start + 1 :], strict=False)

    @property
    def reorders(self) -> bool:
        return any(isinstance(event, Reordering) for event in self.events)

    def begins(self, longer: "Route") -> bool:
        return longer.events[: len(self.events)] == self.events

    def reorders_as(self, traced: "Route") -> bool:
        """True if a trace reorders axes as this route does, on its way to the same last event."""
        last = self.events[-1]

        def outline(route: Route) -> list[Event]:
            return [each for each in route.events if isinstance(each, Reordering) or each == last]

        own = outline(self)
        return outline(traced)[: len(own)] == own or not (self.reorders or traced.reorders)


class TracedRoutes:
    """The links for which the modules of one conversion have answers.

    While all traces agree, each answer serves all their routes. Once two differ, or an answer
    depends on the size, each scope has only the answers of its latest trace.
    """

    def __init__(self) -> None:
        self.agree = True
        self.untraceable: set[Scope] = set()
        self.compiled: weakref.WeakSet[fx.Graph] = weakref.WeakSet()  # Each has had its own trace.
        self._links: set[Link] = set()
        self._latest: dict[Scope, set[Link]] = {}

    def __reduce__(self) -> tuple[type["TracedRoutes"], tuple[()]]:
        """Events hold functions that cannot be pickled, so a copy is traced anew."""
        return TracedRoutes, ()

    def cover(self, route: Route, scope: Scope) -> bool:
        known = self._links if self.agree else self._latest.get(scope, set())
        if not known.issuperset(route.links(route.checked)):
            return False
        route.checked = len(route.events) - 1
        return True

    def add_trace(self, route: Route, scope: Scope) -> None:
        if len(self._latest) > _MAX_SCOPES:
            self._latest = {}
        self._latest[scope] = set()
        self.accept(route, scope)

    def accept(self, route: Route, scope: Scope) -> None:
        """Lets the present answers serve a route."""
        self._links.update(route.links())
        self._latest.setdefault(scope, set()).update(route.links())
