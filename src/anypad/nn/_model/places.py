"""Finds a model's spatial axes, and where each lies in each of its tensors.

They are the axes along which its convolutions of highest rank slide. From there they are followed
forwards and backwards, so it does not matter what comes first, or whether the input has them.
"""

import collections
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from anypad._types import Shape
from anypad.nn._layers.sliding import Resizing, Sliding
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.items import Item, Mix, Reduce, Regroup, Same, TensorRead

UNKNOWN = 0  # In place of a spatial axis: one may lie here, but an unknown operation hides it.


class Place(NamedTuple):
    """An axis lies in a tensor's axis `dim`, which is (outer, length, inner) flattened."""

    dim: int
    length: int
    inner: int = 1


def regrouped(place: Place, given: Shape, shape: Shape, strides: Shape) -> Place | None:
    """The place in another view of the same memory. A split axis keeps its outer part."""
    gap = given[place.dim] * place.inner
    for dim, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if min(length, place.length) < 2 or not (gap and stride):
            continue
        if length * stride % (place.length * gap):
            continue
        if gap % stride == 0:
            return Place(dim, place.length, gap // stride)
        count = stride // gap
        if stride % gap == 0 and count < place.length and not place.length % count:
            return Place(dim, place.length // count)
    return None


class Places:
    """For each node, the spatial axis at each place. Those axes are counted from the end."""

    def __init__(self, graph: Graph) -> None:
        self._found: dict[Node, dict[Place, int]] = collections.defaultdict(dict)
        self._readers: dict[Node, list[tuple[Node, TensorRead]]] = collections.defaultdict(list)
        for node in graph.nodes:
            for read in node.reads:
                self._readers[read.source].append((node, read))
        # What ends up only as a weight is a kernel, however like an image it looks.
        self.kernels: set[Node] = set()
        for node in reversed(graph.nodes):
            uses = [read.is_weight or user in self.kernels for user, read in self._readers[node]]
            if uses and all(uses) and node not in graph.outputs:
                self.kernels.add(node)
        self.rank = 0  # How many spatial axes were found.

    def of(self, node: Node) -> dict[Place, int]:
        return {place: axis for place, axis in self._found[node].items() if axis != UNKNOWN}

    def axes(self, node: Node) -> dict[int, int]:
        """For each of a tensor's axes that is one spatial axis and no more, which it is."""
        found = self.of(node)
        dims = [place.dim for place in found]
        return {
            place.dim: axis
            for place, axis in found.items()
            if dims.count(place.dim) == 1 and place.length * place.inner == node.shape[place.dim]
        }

    def is_hidden(self, node: Node, dim: int) -> bool:
        """True if an unknown operation hides whether this is a spatial axis."""
        is_marked = any(p.dim == dim and a == UNKNOWN for p, a in self._found[node].items())
        return is_marked and len({*self.of(node).values()}) < self.rank

    def spread(self, seeds: Iterable[tuple[Node, int, int]], *, ahead: bool, back: bool) -> None:
        """Follows each seed, which is a node, one of its axes and the spatial axis that it is."""
        waiting = [(node, Place(dim, node.shape[dim]), axis) for node, dim, axis in seeds]
        flattened: list[tuple[Node, Place, int]] = []
        while waiting or flattened:
            found: list[tuple[Node, Place, int]] = []
            for node, place, axis in waiting:
                taken = self._found[node]
                if (
                    place.length
                    and node not in self.kernels
                    and not any(_overlap(place, each) for each in taken)
                ):
                    taken[place] = axis
                    (flattened if place.inner > 1 else found).append((node, place, axis))
            if not found:  # These wait, since their inner cells may yet prove to be another axis.
                found, flattened = flattened, []
            waiting = [
                (other, moved, axis)
                for node, place, axis in found
                for other, moved in (
                    *(self._ahead(node, place) if ahead else ()),
                    *(self._back(node, place) if back else ()),
                )
                if moved is not None
            ]

    def _ahead(self, node: Node, place: Place) -> Iterator[tuple[Node, Place | None]]:
        for user, read in self._readers[node]:
            if isinstance(item := read.items[place.dim], Regroup):
                yield user, regrouped(place, item.given, user.shape, item.made)
            elif item.dim is not None:
                yield user, self._moved(item, node, place, item.dim, user.shape[item.dim])

    def _back(self, node: Node, place: Place) -> Iterator[tuple[Node, Place | None]]:
        for source, items, _ in node.reads:
            dims = [dim for dim, i in enumerate(items) if getattr(i, "dim", None) == place.dim]
            regroups = [item for item in items if isinstance(item, Regroup)]
            if dims:
                dim = dims[0]
                yield source, self._moved(items[dim], node, place, dim, source.shape[dim])
            elif regroups:
                yield source, regrouped(place, regroups[0].made, source.shape, regroups[0].given)

    def _moved(self, item: Item, node: Node, place: Place, dim: int, length: int) -> Place | None:
        """The place on the other side of an item, where the tensor's axis has this length."""
        size = node.shape[place.dim]
        if isinstance(item, Mix) and (item.is_new or size != length):
            return None
        if size == length or isinstance(item, Same):
            return place._replace(dim=dim) if size == length else None
        if place.dim in self.axes(node) or self._found[node][place] == UNKNOWN:
            return Place(dim, length)
        # Tokens keep their places while others, such as a class token, are put beside them.
        return place._replace(dim=dim) if length >= place.length * place.inner else None


def _overlap(a: Place, b: Place) -> bool:
    apart = a.inner >= b.inner * b.length or b.inner >= a.inner * a.length
    return a.dim == b.dim and (a == b or not apart)


def rank_of(node: Node) -> int:
    assert node.what is not None
    return len(node.shape) - 2 if isinstance(node.what, Resizing) else node.what.rank


def _is_convolution(node: Node) -> bool:
    return isinstance(node.what, Sliding) and node.what.kind in ("convolution", "transposed")


def _slides(node: Node) -> bool:
    assert isinstance(node.what, Sliding)
    return any(window.span or window.stride > 1 for window in node.what.windows)


def _seeds(x: Node, places: Places, channels: Container[object]) -> list[tuple[Node, int, int]]:
    """The axes that a call slides along and that are not yet known, unless they are channels.

    An earlier call may have met some of them, in another order.
    """
    last = {len(x.shape) + axis: axis for axis in range(-places.rank, 0)}
    known = {dim: axis for dim, axis in places.axes(x).items() if dim in last}
    free = [axis for axis in last.values() if axis not in known.values()]
    seeds = []
    for dim in [dim for dim in last if dim not in known and (x, dim) not in channels]:
        seeds.append((x, dim, last[dim] if last[dim] in free else free[0]))
        free.remove(seeds[-1][2])
    return seeds


def _channels(graph: Graph, convolutions: list[Node]) -> set[tuple[Node, int]]:
    """The axes of tensors that are the output channels of these convolutions, carried along."""
    found = {(node, len(node.shape) - rank_of(node) - 1) for node in convolutions}
    for node in graph.nodes:
        for source, items, _ in node.reads:
            carried = [
                (axis, i.dim) for axis, i in enumerate(items) if isinstance(i, (Same, Reduce))
            ]
            found |= {(node, dim) for axis, dim in carried if dim and (source, axis) in found}
    return found


def spatial_places(graph: Graph, *, rank: int = 0, dims: Sequence[int] = ()) -> Places:
    """Where the spatial axes lie.

    Args:
        graph: One run of a model, or of a part of it.
        rank: That of the model's convolution layers, which this run may not have called.
        dims: The spatial axes of the first input, if they are known.
    """
    places = Places(graph)
    calls = [node for node in graph.nodes if node.what is not None and node not in places.kernels]
    convolutions = [node for node in calls if _is_convolution(node)]
    places.rank = max([rank, *map(rank_of, convolutions)])
    # With no convolution, pools and resizes stand in, and with none of those, pads.
    others = [node for node in calls if not node.is_constant]
    chosen = [node for node in convolutions if rank_of(node) == places.rank]
    if not chosen:
        found = [node for node in others if not node.is_padding]
        places.rank = places.rank or max(map(rank_of, found), default=0)
        if not places.rank:
            found, places.rank = others, max(map(rank_of, others), default=0)
        chosen = [node for node in found if rank_of(node) == places.rank]

    start = [(graph.inputs[0], dim, axis) for axis, dim in enumerate(dims, -len(dims))]
    places.spread(start, ahead=True, back=True)
    channels = _channels(graph, [node for node in chosen if _is_convolution(node)])
    for node in chosen:
        # A pointwise convolution may serve as a linear layer, as on tokens.
        if not _is_convolution(node) or _slides(node) or not places.of(node.source):
            places.spread(_seeds(node.source, places, channels), ahead=True, back=True)
    places.rank = max(places.rank, len(dims)) if chosen or dims else 0

    for node in graph.nodes:
        for source, items, _ in node.reads:
            lost = [items[place.dim] for place in places.of(source)]
            if any(
                isinstance(item, Mix) and not item.is_known and item.dim is None for item in lost
            ):
                hidden = [(node, dim, UNKNOWN) for dim in range(len(node.shape))]
                places.spread(hidden, ahead=True, back=False)
    return places
