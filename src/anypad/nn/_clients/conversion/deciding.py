"""Works out from a trace which axes of each call are spatial, and which cells are padding already.

A mode applies once. After a pad, or a transposed convolution that is yet to be cropped, an axis is
longer than its data. The next call that reads past its end must leave that *margin* out.
"""

import math
from collections.abc import Container, Iterable
from fractions import Fraction
from typing import NamedTuple

from anypad._types import Pair
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.boundary import closing, is_plain
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.items import Item, Reduce, Resample, Spread, Window
from anypad.nn._model.places import Places


class CallAxes(NamedTuple):
    """What is known of one call. The first two have an entry for each axis of its input."""

    spatial: tuple[int | None, ...]  # Which spatial axis it is, counted from the end.
    margins: tuple[Pair, ...]
    causal: tuple[int, ...] = ()  # The spatial axes that a single mode leaves alone.
    fixes_widths: bool = False  # True for a pad that makes a later call's margin.
    is_exact: bool = False  # True if all this holds only at the size that was traced.
    problem: str = ""  # Why the call cannot be converted.


def causal_axes(pads: Iterable[tuple[int, Pair]]) -> tuple[int, ...]:
    """The spatial axes that are padded only before the data, if another is padded after it."""
    pads = list(pads)
    two_sided = {axis for axis, (_, after) in pads if after > 0}
    causal = {axis for axis, (before, _) in pads if before > 0} - two_sided
    return tuple(sorted(causal)) if two_sided else ()


class _Data(NamedTuple):
    """How much of a spatial axis is data, and the calls that have added the rest."""

    length: Fraction
    makers: frozenset[Node] = frozenset()


class Decisions:
    """The `CallAxes` of each call in one trace. `converted` are the calls that get a boundary."""

    def __init__(self, graph: Graph, places: Places, converted: Container[Node]) -> None:
        self._places = places
        calls = [node for node in graph.nodes if node.what is not None]
        self.causal = causal_axes(
            (axis, item.kernel.widths)
            for node in calls
            for dim, axis in places.axes(node.source).items()
            if isinstance(item := node.reads[0].items[dim], Window)
        )
        # Where each spatial axis lies on its way into a window.
        self._slid_over = Places(graph)
        windows = [node for node in calls if not node.is_padding]
        inputs = [
            (node.source, *each) for node in windows for each in places.axes(node.source).items()
        ]
        self._slid_over.spread(inputs, ahead=False, back=True)
        # An axis of length 1 is easily mistaken in a reshape, so no other size relies on it.
        self._is_thin = any(p.length == 1 for node in calls for p in places.of(node.source))
        self._is_flat = any(p.length == 1 for node in graph.inputs for p in places.of(node))
        self._data: dict[tuple[Node, int], _Data] = {}
        # Pads that round a length up to a multiple of a stride. What they add counts as data.
        self._rounding: set[Node] = set()
        self.unsettled: set[Node] = set()  # Those of them that may make a margin at another size.
        self.makers: set[Node] = set()  # Of the margins that have been handed out.
        for node in graph.nodes:
            self._measure(node, is_converted=node in converted)

    def _measure(self, node: Node, *, is_converted: bool) -> None:
        """Works out how much of each spatial axis of a node is data, from its operands."""
        for place, axis in self._places.of(node).items():
            whole = _Data(Fraction(place.length))
            of_inputs: list[_Data] = []
            of_constants: list[_Data] = []
            for source, items, _ in node.reads:
                for old in [p for p, a in self._places.of(source).items() if a == axis]:
                    data, item = self._data[source, axis], items[old.dim]
                    scale, makers = Fraction(place.length, old.length), data.makers
                    if isinstance(item, (Window, Spread)) and old.dim in self._places.axes(source):
                        stride = Fraction(item.kernel.stride)
                        scale = (stride if isinstance(item, Spread) else 1 / stride) * old.inner
                        scale /= place.inner
                    if place.length > old.length * scale:
                        if not is_converted:
                            continue
                        makers |= {node}
                    found = of_constants if source.is_constant else of_inputs
                    found.append(_Data(data.length * scale, makers))
            length, makers = max(of_inputs or of_constants or [whole], key=lambda d: d.length)
            if length < place.length and length % 1:
                self._rounding |= makers
                self.unsettled |= makers if place.length > math.ceil(length) else set()
            is_whole = length >= place.length or length % 1
            self._data[node, axis] = whole if is_whole else _Data(length, makers)

    def of(self, node: Node, setting: Setting) -> CallAxes:
        x, items = node.source, node.reads[0].items
        found = self._places.axes(x)
        if node.is_padding and (x.is_constant or not x.is_floating):
            # A mask or a table keeps its own padding, unless a window goes on to read it.
            found = found if self._slid_over.of(node) else {}
        margins, is_exact, problem = [(0, 0)] * len(items), self._is_flat, ""
        for dim in [dim for dim, item in enumerate(items) if _reads_border(item)]:
            if dim not in found:
                is_exact |= self._is_thin and x.shape[dim] == 1
                if self._places.is_hidden(x, dim):
                    problem = "an operation that anypad cannot follow hides its spatial axes"
                continue
            sides = setting.sides_at(found[dim], self.causal)
            (length,) = [p.length for p in self._places.of(x) if p.dim == dim]
            data = self._data[x, found[dim]]
            surplus = int((length - data.length) * x.shape[dim] / length)
            pads = [pad.reads[0].items[dim] for pad in node.feeding_pads()]
            widths = [pad.kernel.widths for pad in pads if isinstance(pad, Window)]
            direct = sum(max(a, 0) for a, _ in widths), sum(max(b, 0) for _, b in widths)
            is_direct = sum(direct) == surplus
            is_continued = is_direct and isinstance(items[dim], Window)
            if not surplus or any(map(is_plain, sides)):
                continue
            if closing(sides)[0] is not None or is_continued:
                is_exact = True
                if not data.makers & self._rounding:
                    margins[dim] = direct if is_direct else (surplus // 2, surplus - surplus // 2)
                    self.makers |= data.makers
        spatial = tuple(found.get(dim) for dim in range(len(items)))
        return CallAxes(spatial, tuple(margins), self.causal, is_exact=is_exact, problem=problem)


def _reads_border(item: Item) -> bool:
    if isinstance(item, Window):
        return max(item.kernel.widths) > 0 or item.has_overhang
    if isinstance(item, Spread):
        return item.kernel.span >= item.kernel.stride or any(item.kernel.widths)
    return isinstance(item, Resample) or (isinstance(item, Reduce) and item.dim is not None)
