"""Compares the trace of a tile with that of the whole, since a model may branch on a size."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from anypad.nn._clients.tiling.stored import StoringTrace
from anypad.nn._model.graph import Node
from anypad.nn._model.items import Item, Regroup, Resample, Same, Window


class Origin(NamedTuple):
    """How a tensor that is not cut was made. If it is the same in two runs, so are the values."""

    fingerprint: int
    is_uniform: bool  # True if all its cells are alike.


class Outline:
    """The operations on the inputs that are cut, with all that must not change with the size."""

    def __init__(self, trace: StoringTrace, cut: Iterable[int]) -> None:
        graph = trace.graph
        moving = {graph.inputs[index] for index in cut}
        self._origins: dict[Node, Origin] = {}
        for node in graph.nodes:
            if (
                node in moving
                or node.is_stored
                or any(read.source in moving for read in node.reads)
            ):
                moving.add(node)
            else:
                self._origins[node] = self._origin(node)
        self.nodes = [
            n for n in graph.leading_to(graph.outputs) if n in moving and n not in trace.inner
        ]
        self._numbers = {node: number for number, node in enumerate(self.nodes)}
        self.outputs = [*map(self._reference, graph.outputs)]

    def _origin(self, node: Node) -> Origin:
        """The fingerprint leaves out the sizes only where they cannot change the values."""
        origins = [self._origins[read.source] for read in node.reads]
        items = [item for read in node.reads for item in read.items]
        is_uniform = node.is_uniform or (
            bool(origins) and all(each.is_uniform for each in origins) and all(map(_picks, items))
        )
        is_cellwise = bool(origins) and all(item == Same(getattr(item, "dim", 0)) for item in items)
        shapes = [node.shape, *[read.source.shape for read in node.reads]]
        sizes = None if is_uniform else items if is_cellwise else (items, shapes)
        return Origin(hash(repr([node.name, node.settings, origins, sizes])), is_uniform)

    def _reference(self, node: Node) -> Any:
        return self._origins.get(node, self._numbers.get(node))

    def describe(self, node: Node) -> Any:
        reads = node.reads[1:] if node.is_stored else node.reads
        return node.name, node.key, node.settings, [self._reference(read.source) for read in reads]


def has_same_items(whole: Node, part: Node) -> bool:
    """A reshape is judged by its shapes, since at some sizes it leaves more axes whole."""
    items = [[item for read in node.reads for item in read.items] for node in (whole, part)]
    return items[0] == items[1] or any(isinstance(item, Regroup) for each in items for item in each)


def only_broadcasts(node: Node) -> bool:
    """True if it has one operand, and at most repeats that along axes of length 1."""
    return len(node.reads) == 1 and all(
        isinstance(item, (Same, Resample)) and length in (1, node.shape[item.dim])
        for item, length in zip(node.reads[0].items, node.source.shape, strict=True)
    )


def _picks(item: Item) -> bool:
    """True if each output is one of the operand's cells, or computed from that alone."""
    if isinstance(item, Window):
        return not item.kernel.span and max(item.kernel.widths) <= 0
    is_kept = isinstance(item, Same) and item.overwritten is None
    return is_kept or isinstance(item, Regroup) or getattr(item, "copies", False)
